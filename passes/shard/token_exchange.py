"""Moves tokens between the TP groups and the groups of a layer that has another TP size.

With attention at TP 2 and an MLP at TP 8, four DP ranks all-gather their tokens before the MLP, and each keeps its own
afterwards. With an MLP at TP 1, each rank of a TP group takes half of the tokens, and they all-gather the results.
"""

import math
from collections.abc import Sequence

from torch.fx import Graph, Node

from tensorcast.graph.aliasing import storages, written_storages
from tensorcast.graph.nodes import (
    Size,
    aten,
    dtype_of,
    fake_tensor,
    first_input,
    is_op,
    ndim_of,
    op_of,
    same,
    same_shape,
    shape_of,
)
from tensorcast.graph.rewrite import emit, substitute
from tensorcast.graph.sizes import Sizes
from tensorcast.ops import tokens as token_ops
from tensorcast.ops.collectives import all_gather
from tensorcast.ops.dispatch import pack_rows, padded_bytes
from tensorcast.ops.linear import Linear
from tensorcast.ops.quantize import QuantizeArgs
from tensorcast.passes.context import PassContext
from tensorcast.passes.linears import quantize_input, unquantized_input
from tensorcast.utils.errors import TensorcastError


def is_token_reshape(node: Node) -> bool:
    """Tell whether a node is a reshape that keeps the last axis, and so each token's row."""
    if not is_op(node, aten.reshape):
        return False
    before = shape_of(first_input(node))
    after = shape_of(node)
    return len(before) > 0 and len(after) > 0 and same(after[-1], before[-1])


def flatten_tokens(x: Node, before: Node, ndim: int = 2) -> Node:
    """Reshape a value to [1, ..., tokens, width]. It names no token count, which other DP ranks decide at run time."""
    if ndim_of(x) == ndim == 2:
        return x
    leading = [1] * (ndim - 2)
    return emit(before, aten.reshape.default, x, [*leading, -1, int(shape_of(x)[-1])])


def unpack_rows(packed: Node, like: Sequence[Node], before: Node) -> list[Node]:
    """Undo `pack_rows(like)`, for any number of rows."""
    parts = []
    start = 0
    for x in like:
        parts.append(emit(before, token_ops.columns, packed, start, int(shape_of(x)[1]), dtype_of(x)))
        start += padded_bytes(fake_tensor(x))
    return parts


def with_input(linear: Linear[Node], x: Node, before: Node) -> Linear[Node]:
    """Return the linear with another input, which is quantized in the same way as its own."""
    if linear.x_scale is None:
        return linear._replace(x=x)
    quantizer = first_input(linear.x)
    quantized = quantize_input(before, op_of(quantizer), x, *QuantizeArgs.of(quantizer).quantizer)
    return linear._replace(x=quantized["x"], x_scale=quantized["x_scale"])


class TokenExchange:
    """Inserts the collectives that move tokens, once for each value and group size."""

    def __init__(self, graph: Graph, context: PassContext) -> None:
        self.config = context.options.parallel
        self.rank = context.rank % self.config.stage_size
        self.tp_size = self.config.tensor_parallel_size
        self.written = written_storages(graph)
        self._sizes = Sizes(graph)
        self._sent: dict[tuple[Node, int], Node] = {}  # by the value and the group size
        self._linears: dict[tuple[Node, Node], Linear[Node]] = {}  # by a linear's input here and the tokens there

    def substitute(self, old: Node, new: Node) -> None:
        """Replace a value. Whatever wrote to the old one now writes to the new one."""
        if storages(old) & self.written:
            self.written |= storages(new)
        substitute(old, new)

    def size_argument(self, size: Size, before: Node) -> Node | int:
        """Return a size as an argument for a node: an integer, or a node that computes it from the graph's inputs."""
        if not self._sizes.can_build(size):
            raise TensorcastError(f"ranks cannot share {size} tokens, because no input of the graph gives that number")
        return self._sizes.build(size, before)

    def reshape(self, x: Node, shape: Sequence[Size], before: Node) -> Node:
        return emit(before, aten.reshape.default, x, [self.size_argument(size, before) for size in shape])

    def token_counts(self, shape: Sequence[Size], group_size: int, groups: int, before: Node) -> Node:
        """Return the token counts of `groups` neighbouring groups of this size, one of which is this rank's.

        `shape` is that of the value in this rank's TP group.
        """
        own_count = self.size_argument(math.prod(shape[:-1]), before)
        by_dp_rank = emit(before, token_ops.token_counts, own_count, self.tp_size, self.config.stage_size)
        own_group = self.rank // group_size
        first = own_group - own_group % groups
        return emit(before, token_ops.shares, by_dp_rank, self.tp_size, group_size, first, first + groups)

    def _move(self, rows: Node, shape: Sequence[Size], source_size: int, target_size: int, before: Node) -> Node:
        """All-gather over the fewest ranks that hold whole groups of both sizes, and keep the target group's share."""
        span = math.lcm(source_size, target_size)
        sources = span // source_size
        targets = span // target_size
        if sources > 1:
            counts = self.token_counts(shape, source_size, sources, before)
            rows = emit(before, all_gather, rows, 0, counts, source_size)
        if targets > 1:
            counts = self.token_counts(shape, target_size, targets, before)
            rows = emit(before, token_ops.own_tokens, rows, counts, self.rank // target_size % targets)
        return rows

    def send(self, x: Node, group_size: int, before: Node) -> Node:
        """Return the [tokens, width] that this rank's group of this size works on."""
        # A value that is written to may change between two uses, and may later be copied apart from its source.
        is_written = bool(storages(x) & self.written)
        while is_token_reshape(x) and not is_written:
            x = first_input(x)
        if (x, group_size) not in self._sent or is_written:
            rows = flatten_tokens(x, before)
            self._sent[x, group_size] = self._move(rows, shape_of(x), self.tp_size, group_size, before)
        return self._sent[x, group_size]

    def send_together(self, values: list[Node], group_size: int, before: Node) -> list[Node]:
        """Send several values in one all-gather."""
        if self.tp_size % group_size == 0:  # which needs no collective
            return [self.send(value, group_size, before) for value in values]
        packed = self.send(emit(before, pack_rows, values), group_size, before)
        return unpack_rows(packed, values, before)

    def send_linear_input(self, linear: Linear[Node], x: Node, group_size: int, before: Node) -> Linear[Node]:
        """Send `x` and return the linear with that as its input. Linears that shared a quantized input still do."""
        rows = self.send(x, group_size, before)
        if (linear.x, rows) not in self._linears:
            tokens = flatten_tokens(rows, before, ndim_of(unquantized_input(linear)))
            self._linears[linear.x, rows] = with_input(linear, tokens, before)
        first = self._linears[linear.x, rows]
        return linear._replace(x=first.x, x_scale=first.x_scale)

    def bring_back(self, y: Node, group_size: int, shape: Sequence[Size], before: Node) -> Node:
        """Return a result of a group of this size to this rank's TP group, where it has this shape."""
        if group_size != self.tp_size:
            y = self._move(flatten_tokens(y, before), shape, group_size, self.tp_size, before)
        elif same_shape(shape_of(y), shape):
            return y
        return self.reshape(y, shape, before)
