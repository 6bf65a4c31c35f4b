"""Sizes and byte counts of fake tensors, as sympy expressions."""

import math
from collections.abc import Sequence

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from tensorcast.graph.nodes import Size, expression, fake_tensors, same, shape_of

# The tokens that a KV cache holds already. That is a tensor's value, so the graph has no size for it.
CONTEXT = sympy.Symbol("context", integer=True, nonnegative=True)
# How a paged step's tokens divide is in tensors' values too. PREFILLS prompts, each with PREFILL_CONTEXT tokens in the
# cache, bring PREFILL_TOKENS in all. Every other token is a decode, after CONTEXT tokens.
PREFILLS = sympy.Symbol("prefills", nonnegative=True)  # a mean over steps, so it may be a fraction
PREFILL_TOKENS = sympy.Symbol("prefill_tokens", integer=True, nonnegative=True)
PREFILL_CONTEXT = sympy.Symbol("prefill_context", integer=True, nonnegative=True)
ONLY_DECODES = dict.fromkeys((PREFILLS, PREFILL_TOKENS, PREFILL_CONTEXT), sympy.Integer(0))
# How many keys back a block's mask lets a query see. Layers with and without a sliding window share one block.
WINDOW = sympy.Symbol("window", integer=True, positive=True)
NO_WINDOW = 2**40


def product(*sizes: Size) -> sympy.Expr:
    return math.prod(map(expression, sizes), start=sympy.Integer(1))


def tensor_bytes(tensor: Tensor) -> sympy.Expr:
    """Return the bytes of a tensor's distinct elements, so an expanded axis counts once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if not same(stride, 0)]
    return product(*sizes) * tensor.itemsize


def node_bytes(*nodes: Node | None) -> sympy.Expr:
    """Return the bytes of all tensors that the nodes give. An optional argument that is absent counts as 0."""
    tensors = [tensor for node in nodes if node is not None for tensor in fake_tensors(node)]
    return sum(map(tensor_bytes, tensors), sympy.Integer(0))


def operand_bytes(node: Node) -> sympy.Expr:
    """Return the bytes that an op moves if it reads each operand once and writes each result once."""
    return node_bytes(node, *node.all_input_nodes)


def sizes_of(value: object) -> Sequence[Size]:
    """Return the sizes that a graph input brings: a tensor's shape, or an integer itself."""
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        return [value]
    return []


def rows_of(node: Node) -> sympy.Expr:
    """Return the number of a tensor's vectors along its last dimension."""
    return product(*shape_of(node)[:-1])
