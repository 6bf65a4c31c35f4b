"""Formulas for ops without a matrix product, whose time follows the bytes that they move."""

import sympy
from torch.fx import Node

from tensorcast import ops
from tensorcast.cost.analysis.formulas.common import aten_ops, cost_of
from tensorcast.cost.analysis.sizes import node_bytes, operand_bytes, product, rows_of
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.graph.aliasing import written_by
from tensorcast.graph.nodes import dtype_of, expression, shape_of
from tensorcast.ops.norm import EmbedSumNormArgs
from tensorcast.ops.rope import QKRopeCacheArgs


@cost_of(
    ops.norm.rms_norm,
    ops.norm.layer_norm,
    ops.norm.norm_activation,
    ops.norm.add_norm,
    ops.modulation.gated_add,
    ops.modulation.modulated_norm,
    ops.concat.activation_quantize,
    ops.concat.joint_heads,
    ops.activation.gated_activation,
    ops.post_norm.post_norm,
    ops.rope.rope,
    ops.rope.qk_rope,
    ops.attention.mask_spans,
    ops.paged.paged_mask,
    ops.paged.paged_bias,
    ops.sparse.top_keys,
    ops.sparse.distinct_keys,
    ops.sparse.selection_mask,
    ops.route.route,
    ops.quantize.masked_per_token_quant,
    ops.dispatch.pack_rows,
    ops.dispatch.dispatch,
    ops.dispatch.combine,
    ops.dispatch.dequantize_rows,
    *aten_ops("sort argsort topk cumsum cumprod cummax cummin histc bincount searchsorted bucketize multinomial"),
    *aten_ops("scatter scatter_add scatter_reduce index_add index_copy index_put masked_scatter _foreach_add_"),
    *aten_ops("_assert_async _assert_tensor_metadata"),
)
def one_pass(node: Node) -> Work:
    """Each operand is read once, and each result is written once."""
    return Work(operand_bytes(node))


@cost_of(ops.norm.norm_quantize, ops.norm.add_norm_quantize, ops.activation.gated_quantize)
def one_pass_by_rows(node: Node) -> Work:
    """A row's scale needs the whole row, so the rows bound the number of programs."""
    moved = operand_bytes(node)
    return Work(moved, calls=(KernelCall("rows", "bf16", (moved, rows_of(node.all_input_nodes[0]))),))


@cost_of(ops.cache.cache_write, ops.cache.kv_cache_write)
@cost_of(*aten_ops("index_copy_ index_put_ index_add_ scatter_ scatter_add_ copy_"))
def write_in_place(node: Node) -> Work:
    """A write of a few rows into a large buffer, such as the KV cache, moves only those rows."""
    destinations = written_by(node)
    sources = [source for source in node.all_input_nodes if source not in destinations]
    return Work(2 * node_bytes(*sources))


@cost_of(ops.rope.qk_rope_cache)
def rope_and_cache_write(node: Node) -> Work:
    args = QKRopeCacheArgs.of(node)
    return Work(2 * node_bytes(args.q, args.k, args.v) + node_bytes(args.cos, args.sin))


@cost_of(ops.norm.embed_sum_norm)
def embedding_sum(node: Node) -> Work:
    """Only the rows of the table that the ids name are read."""
    args = EmbedSumNormArgs.of(node)
    table_rows, width = map(expression, shape_of(args.table))
    rows = sympy.Min(product(*shape_of(args.ids)), table_rows)
    return Work(rows * width * dtype_of(args.table).itemsize + node_bytes(args.ids, node))
