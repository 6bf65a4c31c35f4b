"""Keeps a KV cache that `prepare` owns in 8 bits. It follows sharding, so that a rank quantizes only its own heads."""

from torch.fx import GraphModule, Node

from tensorcast.graph.nodes import args_of, aten, is_op
from tensorcast.graph.rewrite import emit
from tensorcast.ops.attention import attention
from tensorcast.ops.cache import cache_write
from tensorcast.passes.context import Context
from tensorcast.weights.recipes import blank, is_step, read_recipe


def _is_owned(cache: Node) -> bool:
    return (read_recipe(cache)[0] if is_step(cache) else cache).meta.get("role") == "cache"


def _is_plain_use(cache: Node, user: Node) -> bool:
    writes = is_op(user, aten.index_copy_) and user.args[0] is cache and user.args[1] in (2, -2)
    return writes or is_op(user, attention)


def _split(cache: Node, element: str) -> tuple[Node, Node]:
    """Codes and scales in place of a cache, with its writes turned into writes of those."""
    users = sorted(cache.users)
    codes, scales = emit(users[0], blank, cache, element), emit(users[0], blank, cache, "")
    for write in users:
        if is_op(write, aten.index_copy_):
            _, _, positions, new = args_of(write)
            emit(write, cache_write, new, codes, scales, positions)
            write.graph.erase_node(write)
    return codes, scales


def quantize_caches(module: GraphModule, context: Context) -> None:
    parts: dict[Node, tuple[Node, Node]] = {}
    for node in module.graph.find_nodes(op="call_function", target=attention):
        caches = args_of(node)[1:3]
        if not all(map(_is_owned, caches)):
            context.skip(node, "its cache is not one that a prepared model's generate made")
        elif not all(cache in parts or all(_is_plain_use(cache, user) for user in cache.users) for cache in caches):
            context.skip(node, "something besides attention uses its cache")
        else:
            parts |= {cache: _split(cache, context.options.quant.kv_cache) for cache in caches if cache not in parts}
            (k, k_scales), (v, v_scales) = (parts[cache] for cache in caches)
            node.args = (node.args[0], k, v, *node.args[3:-2], k_scales, v_scales)
            context.applied[context.options.quant.kv_cache] += 1
