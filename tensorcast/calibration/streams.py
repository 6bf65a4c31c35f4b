"""Runs all batches through a graph in step, from one site to the next.

Between sites a batch keeps only its live values, so the device holds one block's weights at a time.
"""

import bisect
import copy
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from tensorcast.calibration.activations import as_quantized
from tensorcast.calibration.samples import Batch
from tensorcast.calibration.sites import Matrix
from tensorcast.calibration.tracing import Trace
from tensorcast.calibration.values import Weights
from tensorcast.graph.aliasing import is_constant, written_by
from tensorcast.graph.blocks import cut_at_residuals
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import aten, fake_tensors, is_op, is_ours
from tensorcast.ops.moe import ExpertWeights, MoEArgs, moe
from tensorcast.ops.registry import op_spec
from tensorcast.weights.quantized import QuantizedWeight

# A stream waits inside a block only if its live values take no more than this. Otherwise it waits at the block's
# start, and computes the way to each site again.
WAITING_BYTES = 2**30

Values = dict[Node, Any]


class _Schedule:
    """A graph's ops in running order. A position is the number of ops that have run."""

    def __init__(self, trace: Trace, waiting_bytes: int) -> None:
        graph = trace.module.graph
        self.trace = trace
        # A view of a weight is made where it is read, so that no batch keeps a weight alive.
        self.ops = [node for node in graph.nodes if node.op == "call_function" and not is_constant(node)]
        self.position = {node: index for index, node in enumerate(self.ops)}
        last_reads = {source: index for index, node in enumerate(self.ops) for source in (node, *node.all_input_nodes)}
        self.dead_after: list[list[Node]] = [[] for _ in self.ops]
        for node, index in last_reads.items():
            self.dead_after[index].append(node)
        block_ends = {self.position[run[-1]] + 1 for run in cut_at_residuals(graph) if run[-1] in self.position}
        changes = (_size(node) - sum(map(_size, dead)) for node, dead in zip(self.ops, self.dead_after, strict=True))
        live_bytes = enumerate(itertools.accumulate(changes, initial=0))
        self.stops = [at for at, size in live_bytes if size <= waiting_bytes or at in block_ends or not block_ends]

    def stop_before(self, position: int) -> int:
        """Return the last position up to this one at which a batch may wait."""
        return self.stops[bisect.bisect_right(self.stops, position) - 1]


def _size(node: Node) -> int:
    """Return the bytes of a value. A view counts in full, because it keeps its base alive."""
    if node.op != "call_function" or is_constant(node):
        return 0
    return sum(tensor.numel() * tensor.itemsize for tensor in fake_tensors(node))


@dataclass
class _Cursor:
    """One batch on its way through its graph."""

    schedule: _Schedule
    tensors: Sequence[Tensor]  # the batch's
    position: int = 0
    values: Values = field(default_factory=dict)


def expert_weights(record: QuantizedWeight, matrix: Matrix, bias: Tensor | None) -> ExpertWeights[Tensor]:
    """Return a quantized stack as the op `moe` takes it."""
    formats = str(matrix.scheme.weights), str(matrix.scheme.inputs)
    return ExpertWeights(record.qweight, record.scales, record.zeros, record.global_scale, None, bias, *formats)


class Stream:
    """All batches' values in the original model, or with `quantized` in the model as it is quantized so far."""

    def __init__(self, traces: Sequence[Trace], batches: Sequence[Batch], weights: Weights, quantized: bool) -> None:
        self.weights = weights
        self.quantized = quantized
        schedules = {trace: _Schedule(trace, WAITING_BYTES // len(batches)) for trace in dict.fromkeys(traces)}
        self._cursors = [_Cursor(schedules[trace], batch.tensors) for trace, batch in zip(traces, batches, strict=True)]
        self._reached = 0  # how many sites the cursors have been moved up to

    def move_to(self, index: int) -> None:
        """Move every batch as near to a site as it may wait. All earlier sites must be finished."""
        for site in range(self._reached, index + 1):
            for cursor in self._cursors:
                self._run(cursor, cursor.schedule.stop_before(_position_of(cursor, site)))
            self.weights.release()
        self._reached = max(self._reached, index + 1)

    def inputs(self, index: int) -> Iterator[list[Any]]:
        """Yield each batch's values of a site's inputs."""
        self.move_to(index)
        for waiting in self._cursors:
            schedule = waiting.schedule
            end = _position_of(waiting, index)
            writes = any(map(written_by, schedule.ops[waiting.position : end]))
            values = copy.deepcopy(list(waiting.values.values())) if writes else waiting.values.values()
            cursor = _Cursor(
                schedule, waiting.tensors, waiting.position, dict(zip(waiting.values, values, strict=True))
            )
            self._run(cursor, end)
            yield [self._read(cursor, node) for node in schedule.trace.sites[index].inputs]

    def read_constant(self, value: object) -> Any:
        """Return the value of an argument that is the same for all batches, such as a bias."""
        return self._read(self._cursors[0], value)

    def _run(self, cursor: _Cursor, end: int) -> None:
        schedule = cursor.schedule
        for position in range(cursor.position, end):
            node = schedule.ops[position]
            cursor.values[node] = self._compute(cursor, node)
            for dead in schedule.dead_after[position]:
                cursor.values.pop(dead, None)
            cursor.position = position + 1

    def _read(self, cursor: _Cursor, argument: object) -> Any:
        """Return an argument's value. The graph names the model's own device and dtype, and gets those used here."""
        weights = self.weights
        if isinstance(argument, torch.device):
            return weights.device
        if isinstance(argument, torch.dtype):
            return weights.compute_dtype(argument)
        if not isinstance(argument, Node):
            return argument
        if argument in cursor.values:
            return cursor.values[argument]
        trace = cursor.schedule.trace
        if argument.op == "get_attr":
            return weights.place(operator.attrgetter(str(argument.target))(trace.module), copy=True)
        if argument.op == "call_function":
            return self._call(cursor, argument)
        is_written = meta_of(argument).get("written", False)
        if argument in trace.sample_inputs:
            value = weights.place(cursor.tensors[trace.sample_inputs[argument]], copy=is_written)
        elif is_written:  # such as a KV cache, of which each batch gets its own
            value = weights.place(trace.tensors[argument], copy=True)
        else:
            return weights.value(trace.tensors[argument])
        cursor.values[argument] = value
        return value

    def _call(self, cursor: _Cursor, node: Node) -> Any:
        args, kwargs = map_aggregate((node.args, node.kwargs), functools.partial(self._read, cursor))
        function: Any = op_spec(node.target).body if is_ours(node) else node.target
        return function(*args, **kwargs)

    def _compute(self, cursor: _Cursor, node: Node) -> Any:
        records = self.weights.result.records
        matrices = [x if x is not None and x.name in records else None for x in cursor.schedule.trace.matrices[node]]
        if not self.quantized or not any(matrices):
            return self._call(cursor, node)
        if is_op(node, moe):
            return self._quantized_experts(cursor, node, *matrices)
        assert is_op(node, aten.linear)
        (matrix,) = filter(None, matrices)
        x, _, *bias = node.args
        x = as_quantized(self._read(cursor, x), matrix.scheme, self.weights.record(matrix).input_scale)
        return F.linear(x, self.weights.dequantized(matrix), *(self._read(cursor, value) for value in bias))

    def _quantized_experts(self, cursor: _Cursor, node: Node, up: Matrix | None, down: Matrix | None) -> Tensor:
        args: MoEArgs[Any] = MoEArgs.of(node)
        stacks = {}
        for name, matrix, stack in ("up", up, args.up), ("down", down, args.down):
            if matrix is not None:
                stacks[name] = expert_weights(self.weights.record(matrix), matrix, stack.bias)
        return op_spec(moe).body(*(self._read(cursor, value) for value in args.replace(**stacks).flat()))


def _position_of(cursor: _Cursor, index: int) -> int:
    return cursor.schedule.position[cursor.schedule.trace.sites[index].node]
