"""The result of evaluating a cost graph: one timed event for each op, and the memory of the step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorcast.cost.model.reserve import Collective, CudaGraphMemory


class Event(NamedTuple):
    """One run of one op."""

    name: str
    module: str
    latency_s: float
    flops: int
    bytes: int
    message_bytes: int
    group_size: int  # the ranks of a collective, or 1
    bound: str  # "memory", "compute" or "communication"
    absorbed: tuple[str, ...]
    known: bool  # False if the op has no formula
    roofline_s: float = 0.0
    uncertainty_s: float = 0.0  # the error to expect
    extrapolated_s: float = 0.0  # the time whose parameters were fitted for another GPU, engine or format
    start_s: float = 0.0
    category: str = "other"  # from the op's traits, such as "attention" or "experts"

    @property
    def end_s(self) -> float:
        return self.start_s + self.latency_s

    @property
    def is_collective(self) -> bool:
        return self.group_size > 1


def duration(events: Sequence[Event]) -> float:
    return max((event.end_s for event in events), default=0.0)


class BlockCall(NamedTuple):
    """One run of a block of ops."""

    block: int  # an index into the blocks
    modules: Sequence[str]  # the module that each op belongs to in this run
    layer: int | None = None  # in a model that is cut to one layer of each kind: the kind


class BlockEvents(NamedTuple):
    events: list[Event]  # timed from the start of the block
    runs: int


class InputMemory(NamedTuple):
    """The memory of one input of a graph."""

    kind: str  # "weights", "kv_cache" or "activations"
    storage: object  # equal for inputs that are the same tensor
    transform: object  # how a weight is quantized or sharded; each form takes memory of its own
    bytes: int


class StepCost(NamedTuple):
    """The cost of one call of one graph."""

    blocks: Sequence[BlockEvents]
    calls: Sequence[BlockCall]
    inputs: Sequence[InputMemory] = ()
    returned_cache: int = 0  # bytes of keys and values that the graph allocates and returns
    peak: int = 0  # bytes of activations
    notes: Sequence[str] = ()
    cuda_graph: CudaGraphMemory | None = None  # None if no CUDA graph would replay this call
    collectives: frozenset[Collective] = frozenset()
    has_fallbacks: bool = False  # whether an op would run its PyTorch body, which a note then names
    stages: Sequence[tuple[range, "StepCost"]] = ()  # of a pipeline in a compiled call: their layers and their parts

    @property
    def runs(self) -> list[tuple[Event, int]]:
        """Return each distinct event with the number of times that it runs."""
        return [(event, runs) for events, runs in self.blocks for event in events]

    @property
    def seconds(self) -> float:
        return sum(duration(events) * runs for events, runs in self.blocks)


def timeline(steps: Sequence[StepCost]) -> Iterator[Event]:
    """Yield every event of the steps in running order, with its module and its absolute start time."""
    now = 0.0
    for step in steps:
        for call in step.calls:
            events = step.blocks[call.block].events
            for event, module in zip(events, call.modules, strict=True):
                yield event._replace(module=module, start_s=now + event.start_s)
            now += duration(events)
