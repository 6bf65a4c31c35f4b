"""Reads from the ops that build an attention mask whether it is causal, and whether it has a sliding window."""

from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from tensorcast.cost.analysis.sizes import NO_WINDOW, WINDOW
from tensorcast.graph.aliasing import aliased_input, root_of
from tensorcast.graph.nodes import arg, aten, inputs_of, is_op, node_arg, node_inputs, optional_node_arg
from tensorcast.graph.program import Program
from tensorcast.ops.attention import ATTENTIONS, attention_args
from tensorcast.ops.paged import PAGED, paged_args
from tensorcast.ops.sparse import SPARSE, paged_top_keys
from tensorcast.weights.transforms import origin_of

CONJUNCTIONS = aten.__and__, aten.bitwise_and, aten.logical_and


class AttentionOperands(NamedTuple):
    """What SDPA and our attention ops have in common. For latent attention, `k` and `v` are its two caches."""

    q: Node
    k: Node
    v: Node
    mask: Node | None
    causal: bool


def is_attention(node: Node) -> bool:
    """Tell whether a node is attention over dense keys and values, as opposed to paged ones."""
    return is_op(node, *ATTENTIONS, aten.scaled_dot_product_attention)


def attention_operands(node: Node) -> AttentionOperands:
    if is_op(node, *ATTENTIONS):
        args = attention_args(node)
        k, v = args.caches
        return AttentionOperands(args.q, k, v, args.mask, args.causal)
    q, k, v = (node_arg(node, name) for name in ("query", "key", "value"))
    return AttentionOperands(q, k, v, optional_node_arg(node, "attn_mask"), bool(arg(node, "is_causal")))


def _mask_or_block_tables(node: Node) -> Node | None:
    return paged_args(node).pages.block_tables if is_op(node, *PAGED) else attention_operands(node).mask


def _caches(node: Node) -> Sequence[Node]:
    """Return the keys and values that a node attends to, which are none for any other op than attention."""
    if is_op(node, *PAGED):
        return paged_args(node).caches
    if not is_attention(node):
        return ()
    operands = attention_operands(node)
    return operands.k, operands.v


def _is_positions(value: object) -> bool:
    """Tell whether a value is an `arange`, perhaps shifted, indexed or reshaped."""
    while isinstance(value, Node) and (aliased_input(value) or is_op(value, aten.add, aten.index)):
        value = value.args[0]
    return is_op(value, aten.arange)


def _converted_from(mask: Node) -> object:
    """Return the mask that this one is a view or a conversion of, or None."""
    return mask.args[0] if aliased_input(mask) or is_op(mask, aten.where, aten.to) else None


def _is_causal(mask: object) -> bool:
    """Tell whether a mask compares key and query positions, perhaps together with other conditions."""
    if not isinstance(mask, Node):
        return False
    if is_op(mask, aten.le.Tensor, aten.ge.Tensor):
        return all(map(_is_positions, mask.args))
    if is_op(mask, *CONJUNCTIONS):
        return any(map(_is_causal, mask.args))
    return is_op(mask, aten.tril) or _is_causal(_converted_from(mask))


def _window(mask: object) -> int:
    """Return the window in `key > query - window`, or the chunk size in `key // size == query // size`.

    A chunk counts as a window of its size, which is the most that a query sees. A paged step's windows are in its
    inputs' values, so whoever knows them notes each one on the input that holds its block tables.
    """
    if not isinstance(mask, Node):
        return NO_WINDOW
    if mask.op == "placeholder":
        return mask.meta.get("window", NO_WINDOW)
    if is_op(mask, aten.gt.Tensor, aten.eq.Tensor):
        bound = arg(mask, "other")
        size = arg(bound, "other") if is_op(bound, aten.sub if is_op(mask, aten.gt) else aten.floor_divide) else None
        return size if type(size) is int and size > 0 else NO_WINDOW
    if is_op(mask, *CONJUNCTIONS):
        return min(map(_window, mask.args))
    return _window(_converted_from(mask))


def _outer_values(graph: Graph, call: Node | None) -> dict[Node, Node]:
    """Map a block's inputs to what one call passes for them. The top graph has no call."""
    return {} if call is None else dict(zip(inputs_of(graph), node_inputs(call), strict=True))


def mark_masks(graph: Graph, calls: Sequence[Node | None]) -> None:
    """Set `meta["causal"]` and `meta["window"]` on a graph's attention ops.

    Calls of one block may have different windows. The op then gets the symbol WINDOW, and each call gets its value.
    """
    masks = {node: _mask_or_block_tables(node) for node in graph.nodes if _caches(node)}
    for call in calls:
        outer = _outer_values(graph, call)
        windows = []
        for node, mask in masks.items():
            source = None if mask is None else outer.get(mask, mask)
            windows.append(_window(source))
            node.meta["causal"] = _is_causal(source)
            node.meta["window"] = WINDOW if mask in outer and len(masks) == 1 else windows[-1]
        if call is not None:
            call.meta["window"] = min(windows, default=NO_WINDOW)


def mark_paged_selections(program: Program) -> None:
    """Set `meta["paged"]` on sparse attention, whose op is the same in a paged step. Its indexer's op is not."""
    nodes = program.nodes()
    is_paged = any(is_op(node, paged_top_keys) for node in nodes)
    for node in nodes:
        if is_op(node, *SPARSE):
            node.meta["paged"] = is_paged


def cache_windows(program: Program) -> dict[Node, int]:
    """Return the inputs whose keys or values are only ever read through a sliding window, with the widest one."""
    widest: dict[Node, int] = {}
    for node, call in program.walk():
        if not _caches(node):
            continue
        outer = _outer_values(node.graph, call)
        window = call.meta["window"] if call and node.meta["window"] is WINDOW else node.meta["window"]
        for operand in _caches(node):
            cache = origin_of(root_of(operand))
            source = outer.get(cache, cache)
            widest[source] = max(widest.get(source, 0), window)
    return {source: window for source, window in widest.items() if window < NO_WINDOW}
