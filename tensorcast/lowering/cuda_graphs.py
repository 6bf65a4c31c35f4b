"""Replays a graph's kernels from a CUDA graph, once a call's shapes and addresses have been seen before."""

import contextlib
import logging
import math
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from tensorcast._compat.fake_tensors import hints
from tensorcast._compat.tensors import copy_all, is_dense
from tensorcast.distributed.cuda_graph_sync import CAPTURE, EAGER, CudaGraphSync
from tensorcast.distributed.groups import uses_nccl
from tensorcast.graph.aliasing import is_free, storages
from tensorcast.graph.nodes import (
    fake_tensor,
    fake_value,
    inputs_of,
    is_tensor,
    op_name,
    symbols_in,
    tensors_in,
)
from tensorcast.graph.program import Program
from tensorcast.graph.report import Report, Skip
from tensorcast.lowering.cuda_graph_pools import Capture
from tensorcast.ops.registry import traits_of
from tensorcast.utils.errors import first_line
from tensorcast.weights.binding import never_stale
from tensorcast.weights.input_utils import tuple_getter

MIN_OPS = 4  # fewer are launched as fast as a CUDA graph's inputs and outputs are copied
TOO_FEW_KERNELS = "it has too few kernels to gain from one"
MAX_COPIED_INPUT = 2**22  # bytes; a larger input is read in place
# A call is captured if it copies at most MAX_OUTPUTS bytes, or OUTPUTS_AN_OP for each op, or a fiftieth of its inputs.
MAX_OUTPUTS = 2**24
OUTPUTS_AN_OP = 2**23  # copied in a small part of the time that the host takes for a launch
MAX_FOR_OPS = 2**29  # the limit however many ops there are, because a CUDA graph holds its outputs
MAX_HELD = 2**31  # bytes of outputs in one runner's CUDA graphs, besides the latest one's
MAX_CUDA_GRAPHS = 48  # enough for each padded size of a generation step, with and without prefill
MAX_SEEN = 8  # recent call signatures that are remembered; one that does not recur within them is never captured

Inputs = Sequence[Any]  # tensors, sizes and token counts; the graph says which is where
Repack = Callable[[], bool]  # `Derived.repack`
Value = TypeVar("Value")

logger = logging.getLogger(__name__)


def why_not_capturable(program: Program, has_user_ops: bool = False) -> str | None:
    """Return why a program gets no CUDA graph, or None. user_ops.py judges the ops and kernels of users."""
    nodes = program.nodes()
    if len({tensor.device for node in nodes for tensor in tensors_in(fake_value(node))}) > 1:
        return "its tensors are on more than one device"
    for node in nodes:
        traits = traits_of(node.target)
        if traits.cudagraph_safe is False:
            return f"{op_name(node.target)} is registered with cudagraph_safe=False"
        if traits.is_collective and not uses_nccl():
            return f"{op_name(node.target)} may work on the host"
    memory = list(storages(*inputs_of(program.top.graph)))
    for output in program.top.graph.output_node().all_input_nodes:
        memory += storages(output)
    if len(set(memory)) < len(memory):
        return "an output shares memory with an input or another output"
    # One custom op costs the host as much as several launches.
    if not has_user_ops and sum(not is_free(node) for node, _ in program.walk()) < MIN_OPS:
        return TOO_FEW_KERNELS
    return None


def report_no_cuda_graph(report: Report, reason: str) -> None:
    """Say in a report, once, why its graph is not replayed."""
    skip = Skip("lower", "", "", f"no CUDA graph: {reason}")
    if skip not in report.skipped:
        report.skipped.append(skip)
        logger.info("%s", skip.reason)


@dataclass
class CudaGraphEntry:
    """One captured CUDA graph, and the static tensors that it reads and writes."""

    replay: Callable[[], None]
    buffers: list[Tensor]  # for the inputs that are copied
    saved: list[Tensor]  # copies of the inputs from before the last replay, which a second run restores
    outputs: Sequence[object]
    number: int  # the same on all ranks that captured together


def _is_copied(node: Node) -> bool:
    """Tell whether an input is copied into a static buffer, so that its address may change from call to call."""
    value = fake_tensor(node)
    if node.meta["role"] != "input" or node.meta["written"] or not is_dense(value):
        return False
    return math.prod(hints(value.shape)) * value.itemsize <= MAX_COPIED_INPUT


class CudaGraphRunner:
    """Runs a lowered graph eagerly at first, captures a CUDA graph when a call repeats, and then replays that.

    Small inputs are copied into static buffers. The addresses of all others are part of a CUDA graph's key.
    `find_pool` and `lock` come from `CudaGraphPools`, and `saved` from `redo.inputs_to_save`.
    """

    def __init__(
        self,
        module: GraphModule,
        report: Report,
        find_pool: Callable[[torch.device], Capture | None],
        sync: CudaGraphSync | None = None,
        saved: Sequence[int] | None = None,
        lock: contextlib.AbstractContextManager[object] | None = None,
    ) -> None:
        self.module = module
        self.run: Callable[..., Sequence[object]] = module.forward
        self.report = report
        self.find_pool = find_pool
        self.sync = sync
        self.saved = saved
        self.lock = lock or threading.RLock()
        report._cuda_graphs = weakref.ref(self)
        self.device = next(tensor.device for node in module.graph.nodes for tensor in tensors_in(fake_value(node)))

        # The positions of the inputs, by what they contribute to the key.
        inputs = list(enumerate(inputs_of(module.graph)))
        tensors = [(index, node) for index, node in inputs if node.users and is_tensor(node)]
        self.numbers = [index for index, node in inputs if not is_tensor(node)]
        self.shaped = [index for index, node in tensors if symbols_in(fake_value(node))]
        self.copied = [index for index, node in tensors if _is_copied(node)]
        self.read_in_place = tuple_getter(
            index for index, node in tensors if node.meta["role"] != "derived" and not _is_copied(node)
        )

        self.seen: OrderedDict[Hashable, bool] = OrderedDict()  # whether each recent key is worth capturing
        self.entries: OrderedDict[Hashable, CudaGraphEntry] = OrderedDict()
        ops = sum("op" in node.meta for node in module.graph.nodes)
        self.max_outputs = max(MAX_OUTPUTS, min(OUTPUTS_AN_OP * ops, MAX_FOR_OPS))
        self.disabled = False

    def __call__(
        self, inputs: Inputs, derived: bytes = b"", repack: Repack = never_stale, capturable: bool = True
    ) -> Sequence[object]:
        """Run one call. `derived` holds the addresses of the quantized and sharded weights."""
        pool = self.find_pool(self.device) if capturable and not self.disabled else None
        if pool is None:
            return run_eagerly(self.run, self.sync, inputs, derived, repack)
        key: tuple[object, ...] = pool, derived, *map(Tensor.data_ptr, self.read_in_place(inputs))
        if self.numbers or self.shaped:
            key += (
                *[inputs[index] for index in self.numbers],
                *[(inputs[index].shape, inputs[index].stride()) for index in self.shaped],
            )
        entry = self.entries.get(key)
        if entry:
            mode = entry.number
        elif self.seen.get(key):
            mode = CAPTURE
        else:
            mode = EAGER
        mode, number = self.sync.agree(mode) if self.sync else (mode, 0)
        with self.lock:
            if mode == CAPTURE:
                self._make_room()
                entry = self._capture(pool, inputs, number)
            if entry and mode != EAGER:
                outputs = self._replay(entry, inputs, repack)
                _remember(self.entries, key, entry, MAX_CUDA_GRAPHS)
                return outputs
        repack()
        outputs = self.run(*inputs)
        with self.lock:
            _remember(self.seen, key, self._is_worth_capturing(inputs, outputs), MAX_SEEN)
        return outputs

    def disable(self, reason: str) -> None:
        """Run every later call eagerly, and report why."""
        self.disabled = True
        report_no_cuda_graph(self.report, reason)

    @contextlib.contextmanager
    def launching(self, run: Callable[..., Sequence[object]]) -> Iterator[None]:
        """Call `run` in place of the graph, and capture and replay nothing, as a profiler needs."""
        own_run = self.run
        was_disabled = self.disabled
        self.run = run
        self.disabled = True
        try:
            yield
        finally:
            self.run = own_run
            self.disabled = was_disabled

    def _is_worth_capturing(self, inputs: Inputs, outputs: Sequence[object]) -> bool:
        copied = _bytes([*outputs, *(inputs[index] for index in self.copied)])
        if copied <= self.max_outputs or copied <= _bytes(inputs) / 50:
            return True
        report_no_cuda_graph(self.report, "its inputs and outputs are too large to copy at each call")
        return False

    def _make_room(self) -> None:
        while sum(_bytes(entry.outputs) for entry in self.entries.values()) > MAX_HELD:
            self.entries.popitem(last=False)

    def _capture(self, pool: Capture, inputs: Inputs, number: int) -> CudaGraphEntry | None:
        static = list(inputs)
        originals = [inputs[index] for index in self.saved or ()]
        with torch.inference_mode(False):
            for index in self.copied:
                static[index] = inputs[index].new_empty_strided(inputs[index].shape, inputs[index].stride())
            saved = [torch.empty_like(original) for original in originals]

        def work() -> Sequence[object]:
            if saved:
                copy_all(saved, originals)
            return self.run(*static)

        try:
            replay, outputs = pool(work)
        except Exception as error:  # nothing has run, and the eager call that follows raises any error of the op's own
            self.disable(f"capture failed: {first_line(error)}")
            return None
        if self.sync:
            self.sync.keep(replay)
        return CudaGraphEntry(replay, [static[index] for index in self.copied], saved, outputs, number)

    def _launch(self, entry: CudaGraphEntry) -> tuple[object, ...]:
        entry.replay()
        if self.sync:
            self.sync.watch(self.device)
        return tuple([output.clone() if isinstance(output, Tensor) else output for output in entry.outputs])

    def _replay(self, entry: CudaGraphEntry, inputs: Inputs, repack: Repack) -> Sequence[object]:
        if self.copied:
            copy_all(entry.buffers, [inputs[index] for index in self.copied])
        self.report.replays += 1
        if self.saved is None:
            repack()
            return self._launch(entry)
        # The step can be run twice, so launch it before the check of the weights has finished. See redo.py.
        outputs = self._launch(entry)
        if not repack():
            return outputs
        if self.saved:
            copy_all([inputs[index] for index in self.saved], entry.saved)
        return self._launch(entry)


def run_eagerly(
    run: Callable[..., Sequence[object]],
    sync: CudaGraphSync | None,
    inputs: Inputs,
    derived: bytes,
    repack: Repack,
    capturable: bool = True,
) -> Sequence[object]:
    """Launch a graph's kernels from Python, and have the other ranks do the same. It is called like a runner."""
    if sync:
        sync.agree(EAGER)
    repack()
    return run(*inputs)


def _bytes(values: Sequence[object]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def _remember(recent: OrderedDict[Hashable, Value], key: Hashable, value: Value, limit: int) -> None:
    """Put an entry into a least-recently-used cache."""
    recent[key] = value
    recent.move_to_end(key)
    if len(recent) > limit:
        recent.popitem(last=False)
