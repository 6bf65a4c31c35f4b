"""Finds the engine's default prefill chunk from its compiled step. Estimates of the engine use the same functions."""

from collections import Counter
from collections.abc import Collection, Iterator

import sympy
import torch
from torch.fx import Node

from tensorcast.config.engine_defaults import SMALLEST_CHUNKS, MatrixWork, PrefillChunks, choose_prefill_chunks
from tensorcast.config.hardware import nearest_profile
from tensorcast.cost.analysis.formulas.common import aten_ops
from tensorcast.cost.analysis.op_work import built_in_formula
from tensorcast.cost.model.collectives import Quantity
from tensorcast.graph.meta import module_of
from tensorcast.graph.nodes import is_op, shape_of, symbols_in
from tensorcast.graph.program import Program
from tensorcast.ops.paged import PAGED, paged_args
from tensorcast.ops.registry import traits_of
from tensorcast.ops.sparse import SPARSE, sparse_args

MANY_TOKENS = 2**16  # from here on every expert is read, and work grows in proportion to the tokens
ATEN_LINEARS = aten_ops("linear addmm mm _grouped_mm")


def _matrix_products(program: Program) -> Iterator[tuple[Node, int]]:
    """Yield each distinct linear and mixture of experts, with the number of times that the whole model runs it."""
    for module, calls in program.modules():
        for node in module.graph.nodes:
            if is_op(node, *ATEN_LINEARS) or traits_of(node.target).category in ("linear", "experts"):
                yield node, sum(program.copies_of(module_of(call or node)) for call in calls)


def _as_line(size: Quantity, token_symbols: Collection[sympy.Symbol]) -> tuple[int, int]:
    """Return the constant part of a size, and its part for each token. Any other symbol counts as 1."""
    expression = sympy.sympify(size)

    def at(tokens: int) -> float:
        values = {symbol: sympy.Integer(tokens if symbol in token_symbols else 1) for symbol in expression.free_symbols}
        return float(expression.xreplace(values))

    first = at(MANY_TOKENS)
    growth = at(2 * MANY_TOKENS) - first
    return round(first - growth), round(growth / MANY_TOKENS)


def matrix_work(program: Program) -> MatrixWork:
    """Sum the cost formulas of the linears and experts in a paged step, whose token count is symbolic."""
    queries = [paged_args(node).q for node in program.nodes() if is_op(node, *PAGED)]
    queries += [sparse_args(node).q for node in program.nodes() if is_op(node, *SPARSE)]
    token_symbols = {symbol for q in queries for symbol in symbols_in(shape_of(q)[2])}

    weight_bytes = 0
    dequantized_bytes = 0
    working_bytes = 0
    flops = Counter[str]()
    for node, runs in _matrix_products(program):
        formula = built_in_formula(node)
        if formula is None:  # a user's op
            continue
        work = formula(node)
        weights, activations = _as_line(work.bytes, token_symbols)
        dequantized, intermediates = _as_line(work.scratch, token_symbols)
        _, token_flops = _as_line(work.flops, token_symbols)
        weight_bytes += runs * weights
        dequantized_bytes += runs * dequantized
        working_bytes = max(working_bytes, activations + intermediates)
        flops[work.tensor_core] += runs * token_flops
    return MatrixWork(weight_bytes, weight_bytes + 2 * dequantized_bytes, dict(+flops), working_bytes)


def prefill_chunks_on(device: torch.device, work: MatrixWork) -> PrefillChunks:
    """Return the default prefill chunks on a GPU."""
    card = torch.cuda.get_device_properties(device)
    return choose_prefill_chunks(work, nearest_profile(card.name, card.major * 10 + card.minor, card.total_memory))


def default_prefill_chunks(program: Program, device: torch.device) -> PrefillChunks:
    """Return the default prefill chunks of a paged step. Unevenly sharded ranks may differ, and must use rank 0's."""
    return prefill_chunks_on(device, matrix_work(program)) if device.type == "cuda" else SMALLEST_CHUNKS
