"""Formulas for the gated delta rule, Mamba 2's scan and the causal convolution.

A paged op reads and writes one state slot for each sequence of the step, however many slots there are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import sympy
from torch.fx import Node

from tensorcast.config.kernel_choice import SCAN_CHUNK, SCAN_STEP_TOKENS
from tensorcast.cost.analysis.formulas.common import cost_of, unquantized_format
from tensorcast.cost.analysis.sizes import PREFILL_TOKENS, PREFILLS, node_bytes, operand_bytes
from tensorcast.cost.model.work import KernelCall, Work
from tensorcast.graph.nodes import dtype_of, expression, shape_of
from tensorcast.ops import recurrent_conv, recurrent_delta, recurrent_ssd
from tensorcast.ops.recurrent_conv import ConvArgs, PagedConvArgs
from tensorcast.ops.recurrent_delta import DeltaRuleArgs, PagedDeltaRuleArgs
from tensorcast.ops.recurrent_ssd import PagedSSDArgs, SSDArgs


class Part(NamedTuple):
    """Sequences of one length that share a launch."""

    sequences: sympy.Expr
    tokens: sympy.Expr  # of each


def _step_parts(x: Node) -> tuple[Part, Part]:
    """Return the decodes and the prefills of an engine step."""
    tokens = sympy.Max(PREFILL_TOKENS / sympy.Max(PREFILLS, 1, evaluate=False), 1, evaluate=False)
    return Part(expression(shape_of(x)[1]) - PREFILL_TOKENS, sympy.Integer(1)), Part(PREFILLS, tokens)


def _batch_parts(x: Node, most_steps: int) -> tuple[Part, Part]:
    """Return a batch as sequences of up to `most_steps` tokens and as longer ones. One of the two has none."""
    batch, tokens = map(expression, shape_of(x)[:2])
    short = sympy.Piecewise((batch, tokens <= most_steps), (0, True))
    return Part(short, tokens), Part(batch - short, tokens)


def _paged_bytes(node: Node, state: Node, parts: Sequence[Part]) -> sympy.Expr:
    slot_bytes = node_bytes(state) / expression(shape_of(state)[0])
    operands = [source for source in node.all_input_nodes if source is not state]
    return node_bytes(node, *operands) + 2 * slot_bytes * sum(part.sequences for part in parts)


def _scan(name: str, k: Node, v: Node, moved: sympy.Expr, stepped: Part, chunked: Part) -> Work:
    """Return the work of the scan "delta" or "ssd". Its FLOPs are the products that the chunks take."""
    key_heads, key_size = map(expression, shape_of(k)[2:])
    heads, value_size = map(expression, shape_of(v)[2:])
    sizes = heads, key_heads, key_size, value_size
    format = unquantized_format(dtype_of(v))
    if format == "fp32":
        return Work(
            moved, calls=tuple(KernelCall(f"{name}_step", format, (*part, *sizes)) for part in (stepped, chunked))
        )

    matrices = 2 if name == "delta" else 1  # of [chunk, chunk], for each chunk and head
    tokens = chunked.sequences * chunked.tokens
    state_products = (1 + matrices) * key_size * value_size
    chunk_products = matrices * SCAN_CHUNK * (key_size + value_size)
    scratch = tokens * heads * matrices * SCAN_CHUNK * dtype_of(v).itemsize
    calls = (
        KernelCall(f"{name}_step", format, (*stepped, *sizes)),
        KernelCall(f"{name}_chunks", format, (*chunked, *sizes)),
    )
    flops = 2 * tokens * heads * (state_products + chunk_products)
    return Work(moved, flops, side_bytes=2 * scratch, scratch=scratch, calls=calls)


@cost_of(recurrent_delta.gated_delta_rule)
def delta_rule(node: Node) -> Work:
    inputs = DeltaRuleArgs.of(node).inputs
    return _scan("delta", inputs.k, inputs.v, operand_bytes(node), *_batch_parts(inputs.v, SCAN_STEP_TOKENS))


@cost_of(recurrent_delta.paged_gated_delta_rule)
def paged_delta_rule(node: Node) -> Work:
    args = PagedDeltaRuleArgs.of(node)
    parts = _step_parts(args.inputs.v)
    return _scan("delta", args.inputs.k, args.inputs.v, _paged_bytes(node, args.state, parts), *parts)


@cost_of(recurrent_ssd.ssd_scan)
def ssd(node: Node) -> Work:
    inputs = SSDArgs.of(node).inputs
    return _scan("ssd", inputs.b, inputs.x, operand_bytes(node), *_batch_parts(inputs.x, SCAN_STEP_TOKENS))


@cost_of(recurrent_ssd.paged_ssd_scan)
def paged_ssd(node: Node) -> Work:
    args = PagedSSDArgs.of(node)
    parts = _step_parts(args.inputs.x)
    return _scan("ssd", args.inputs.b, args.inputs.x, _paged_bytes(node, args.state, parts), *parts)


def _conv(x: Node, weight: Node, moved: sympy.Expr, decodes: Part, prefills: Part) -> Work:
    sizes = tuple(map(expression, shape_of(weight)))
    format = unquantized_format(dtype_of(x))
    calls = KernelCall("conv_step", format, (*decodes, *sizes)), KernelCall("conv", format, (*prefills, *sizes))
    return Work(moved, calls=calls)


@cost_of(recurrent_conv.causal_conv)
def conv(node: Node) -> Work:
    inputs = ConvArgs.of(node).inputs
    return _conv(inputs.x, inputs.weight, operand_bytes(node), *_batch_parts(inputs.x, 1))


@cost_of(recurrent_conv.paged_causal_conv)
def paged_conv(node: Node) -> Work:
    args = PagedConvArgs.of(node)
    parts = _step_parts(args.inputs.x)
    return _conv(args.inputs.x, args.inputs.weight, _paged_bytes(node, args.state, parts), *parts)
