"""Turns attention over a whole paged KV cache, masked by the block tables, into attention that follows the tables."""

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from tensorcast.graph.aliasing import nodes_between, storages, written_by, written_storages
from tensorcast.graph.nodes import (
    arg,
    aten,
    first_input,
    is_last_axis,
    is_number,
    is_op,
    is_tensor,
    ndim_of,
    same,
    shape_of,
)
from tensorcast.graph.rewrite import Declined, emit, emit_on, erase_dead, replace
from tensorcast.ops.attention import ATTENTIONS, AttentionArgs, LatentAttentionArgs, attention
from tensorcast.ops.paged import (
    PagedAttentionArgs,
    PagedBiasArgs,
    PagedLatentAttentionArgs,
    PagedMaskArgs,
    Pages,
    paged_attention,
    paged_bias,
    paged_latent_attention,
    paged_mask,
)
from tensorcast.passes.mask_sources import NEGATIONS, VIEWS, mask_source
from tensorcast.passes.registry import node_rewrite

MASK_STEPS = *VIEWS, *NEGATIONS, aten.to, aten.lt, aten.eq, aten.where, aten.masked_fill, aten.mul, aten.div


def _made_from_pages(graph: Graph) -> set[Node]:
    """Return the paged masks and biases, and the views and elementwise ops that a model applies to those alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        operands = [source for source in node.all_input_nodes if is_tensor(source) and not _is_number(source)]
        is_step = is_op(node, *MASK_STEPS) and operands and found.issuperset(operands)
        if is_step or is_op(node, paged_mask, paged_bias):
            found.add(node)
    return set() if storages(*found) & written_storages(graph) else found


def _is_number(node: Node) -> bool:
    return is_op(node, aten.full, aten.scalar_tensor) and not ndim_of(node)


def _copy_before(user: Node, node: Node, movable: set[Node], copies: dict[Node, Node]) -> Node:
    """Emit a node again, and first those of its sources that are movable."""
    if node not in movable and not _is_number(node):
        return node
    if node not in copies:
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: _copy_before(user, source, movable, copies))
        copies[node] = emit(user, node.target, *args, **kwargs)
    return copies[node]


def sink_paged_masks(graph: Graph) -> int:
    """Give each user of a paged mask or bias its own copy, so that a repeated block holds it with its attention.

    Return the number of copies.
    """
    movable = _made_from_pages(graph)
    if not movable:
        return 0
    read = storages(*(source for node in movable for source in node.all_input_nodes))
    users = sorted({user for node in movable for user in node.users} - movable)
    if not users or any(storages(*written_by(node)) & read for node in nodes_between(min(movable), users[-1])):
        return 0
    count = 0
    for user in users:
        for source in [source for source in user.all_input_nodes if source in movable]:
            user.replace_input_with(source, _copy_before(user, source, movable, {}))
            count += 1
    erase_dead(movable)
    return count


def _bias_by_position(bias: Node, pages: Pages[Node], before: Node) -> Node:
    """Emit a bias that is made from a `paged_bias` once more, from that op's table."""
    if is_op(bias, paged_bias) and PagedBiasArgs[Node].of(bias).pages == pages:
        return first_input(bias)
    is_scaling = is_op(bias, aten.mul, aten.div) and is_number(arg(bias, "other"))
    is_view = is_op(bias, aten.reshape, aten.unsqueeze, aten.slice)
    if not (is_scaling or is_view or is_op(bias, aten.to.dtype)):
        raise Declined("its position bias does not follow the block tables")
    *outer, keys = shape_of(bias)
    if not same(keys, shape_of(first_input(bias))[-1]) or not all(isinstance(size, int) for size in outer):
        raise Declined("its position bias moves its keys")
    table = _bias_by_position(first_input(bias), pages, before)
    if is_op(bias, aten.reshape):
        return emit(before, aten.reshape.default, table, [*outer, -1])
    return table if is_op(bias, aten.slice) and is_last_axis(bias, arg(bias, "dim")) else emit_on(bias, table, before)


def _paged(args: AttentionArgs[Node], pages: Pages[Node], before: Node) -> PagedAttentionArgs[Node]:
    return PagedAttentionArgs(
        q=args.q,
        k=args.k,
        v=args.v,
        pages=pages,
        scale=args.scale,
        softcap=args.softcap,
        k_scales=args.k_scales,
        v_scales=args.v_scales,
        sinks=args.sinks,
        key_bias=None if args.key_bias is None else _bias_by_position(args.key_bias, pages, before),
    )


def _paged_latent(args: LatentAttentionArgs[Node], pages: Pages[Node]) -> PagedLatentAttentionArgs[Node]:
    return PagedLatentAttentionArgs(
        q=args.q,
        latent=args.latent,
        k_rope=args.k_rope,
        pages=pages,
        scale=args.scale,
        q_rope=args.q_rope,
        latent_scales=args.latent_scales,
        rope_scales=args.rope_scales,
        projection=args.projection,
    )


# Those two match only the unpaged op.
@node_rewrite("paged_attention", stage="fuse", after=("attention_operands", "latent_attention"))
def fuse_paged_attention(node: Node) -> Node | None:
    """Turn attention under a `paged_mask` into `paged_attention` or `paged_latent_attention`."""
    mask = mask_source(arg(node, "mask"), paged_mask) if is_op(node, *ATTENTIONS) else None
    if mask is None:
        return None
    batch, _, tokens, _ = shape_of(first_input(node))
    if not same(batch, 1) or not same(tokens, shape_of(mask)[2]):
        raise Declined("its queries are not the one row of tokens that its mask describes")
    pages = PagedMaskArgs[Node].of(mask).pages
    if is_op(node, attention):
        return replace(node, paged_attention, *_paged(AttentionArgs[Node].of(node), pages, node).flat())
    return replace(node, paged_latent_attention, *_paged_latent(LatentAttentionArgs[Node].of(node), pages).flat())
