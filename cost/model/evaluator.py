"""Evaluates a cost graph for given sizes, GPU and engine. This needs neither torch nor sympy."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tensorcast.cost.model.cost_graph import CostGraph, CostOp
from tensorcast.cost.model.events import BlockEvents, Event, InputMemory, StepCost
from tensorcast.cost.model.expressions import evaluator
from tensorcast.cost.model.kernels import OURS
from tensorcast.cost.model.reserve import Collective, CudaGraphMemory, fits_cuda_graph
from tensorcast.cost.model.timing import Time, Timer
from tensorcast.cost.model.work import InvalidCost, roofline

Values = Sequence[float]  # of every term


class StepMemory(NamedTuple):
    weights: int
    kv_cache: int
    activations: int  # at their peak


def _event(op: CostOp, values: Values, timer: Timer, start_s: float) -> Event:
    work = op.work.map_sizes(lambda term: values[int(term)])
    flops = round(work.flops)
    moved = round(work.bytes + work.side_bytes)
    message = round(work.message)
    if flops < 0 or moved < 0:
        raise InvalidCost(f"the cost of {op.name} is negative at these sizes: {flops} FLOPs and {moved} bytes")
    time = timer.time(work.kernel_calls()) if flops or moved or message else Time()
    limits = roofline(work, timer.gpu)
    return Event(
        name=op.name,
        module="",
        latency_s=round(time.seconds, 9),  # Perfetto counts nanoseconds, and drops a slice that overlaps the last one
        flops=flops,
        bytes=moved,
        message_bytes=message,
        group_size=work.group,
        bound=limits.bound,
        absorbed=op.absorbed,
        known=work.known,
        roofline_s=limits.total,
        uncertainty_s=time.uncertainty_s,
        extrapolated_s=time.extrapolated_s,
        start_s=start_s,
        category=op.category,
    )


def _schedule(block: Sequence[CostOp], usual: Values, timer: Timer, by_category: Mapping[str, Values]) -> list[Event]:
    """Time a block's ops on two streams: one for compute and one for collectives."""
    events: list[Event] = []
    compute_free_s = 0.0
    link_free_s = 0.0
    for op in block:
        values = by_category.get(op.category, usual)
        for index in op.waits_for:
            compute_free_s = max(compute_free_s, events[index].end_s)
        if op.work.is_collective:
            event = _event(op, values, timer, max(compute_free_s, link_free_s))
            link_free_s = event.end_s
        else:
            event = _event(op, values, timer, compute_free_s)
            compute_free_s = event.end_s
        events.append(event)
    return events


class CostEvaluator:
    """Evaluates one cost graph. `values(sizes)` computes all terms, and the other methods take its result."""

    def __init__(self, graph: CostGraph) -> None:
        self.graph = graph
        self.values = evaluator(graph.expressions)
        self._runs = Counter(call.block for call in graph.calls)
        works = [op.work for op in graph.ops]
        self._tensor_cores = sorted({work.tensor_core for work in works})
        self._widest_group = max((work.group * work.stride for work in works), default=1)
        self.collectives = frozenset(
            Collective(work.calls[0].kind, work.group, work.stride) for work in works if work.is_collective
        )

    def memory(self, values: Values) -> StepMemory:
        used = {"weights": 0.0, "kv_cache": values[self.graph.returned_cache], "activations": values[self.graph.peak]}
        for tensor in self.graph.resident:
            used[tensor.kind] += values[tensor.size]
        return StepMemory(**{kind: round(size) for kind, size in used.items()})

    def step(self, values: Values, timer: Timer, by_category: Mapping[str, Values] | None = None) -> StepCost:
        """Time one call. The ops of some categories may take other values, as where padding costs them nothing."""
        graph = self.graph
        blocks = [
            BlockEvents(_schedule(block, values, timer, by_category or {}), self._runs[index])
            for index, block in enumerate(graph.blocks)
        ]
        inputs = [
            InputMemory(tensor.kind, tensor.source, tensor.transform, round(values[tensor.size]))
            for tensor in graph.resident
        ]
        return StepCost(
            blocks=blocks,
            calls=graph.calls,
            inputs=inputs,
            returned_cache=round(values[graph.returned_cache]),
            peak=round(values[graph.peak]),
            notes=list(self._notes(timer)),
            cuda_graph=self._cuda_graph(values),
            collectives=self.collectives,
            has_fallbacks=timer.engine == OURS and bool(graph.fallback_notes),
        )

    def _cuda_graph(self, values: Values) -> CudaGraphMemory | None:
        """Return what a CUDA graph of one call would hold, or None if the outputs are too large for one."""
        output_bytes = round(values[self.graph.outputs])
        input_bytes = round(sum(values[tensor.size] for tensor in self.graph.resident))
        if not fits_cuda_graph(output_bytes, input_bytes):
            return None
        return CudaGraphMemory(round(values[self.graph.peak]), output_bytes)

    def _notes(self, timer: Timer) -> Iterator[str]:
        gpu = timer.gpu
        for tensor_core in self._tensor_cores:
            dtype = tensor_core.upper()
            if getattr(gpu, tensor_core) is None:
                yield f"The {gpu.name} has no {dtype} tensor cores, so those GEMMs are estimated as bf16."
            elif timer.engine == OURS and tensor_core in self.graph.emulated_tensor_cores:
                yield (
                    f"tensorcast's kernels unpack {dtype} to 16 bits, and are estimated that way. Other engines use "
                    f"the {dtype} tensor cores."
                )
        if self._widest_group > gpu.gpus_per_node:
            source = "which nothing here has measured" if gpu.link_between_nodes else "as the profile gives none"
            yield f"A group spans nodes. The link between them is taken to be {gpu.network / 1e9:g} GB/s, {source}."
        if timer.engine == OURS:
            yield from self.graph.fallback_notes
            yield from self.graph.own_engine_notes
        yield from self.graph.notes
