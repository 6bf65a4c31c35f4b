"""`DraftGraph`: one compiled graph of a drafter, which runs as the engine's own step does."""

import functools
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from tensorcast.config.hardware import Hardware
from tensorcast.engine.bound_step import BoundStep
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.model_runner import MAX_GRAPHS, MAX_SHAPES
from tensorcast.engine.pageable import Unpageable
from tensorcast.engine.paged_step import PagedStep
from tensorcast.engine.speculation.prices import GraphPrices
from tensorcast.engine.step_trace import BLOCK_TABLE, QUERY_START_LOC, TraceSizes
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.lru import LRUCache

Tensors = Mapping[str, Tensor]  # by source


class DraftGraph:
    """`find` returns the graph as it is now: the usual one, or one that holds for the given sizes."""

    def __init__(self, prepared: Prepared, find: Callable[[TraceSizes | None], PagedStep]) -> None:
        self.prepared = prepared
        self._find_unlocked = find
        self.step = self._find(None)
        self.shapes: Sequence[StepShape] = ()  # every one that a padded step can have, largest first
        self._bound: list[BoundStep] = []
        self._by_shape: LRUCache[StepShape, BoundStep] = LRUCache(MAX_SHAPES)
        self._keeps_memory = False
        self.prices_on = functools.cache(self._prices_on)

    def _find(self, sizes: TraceSizes | None) -> PagedStep:
        try:
            with self.prepared.lock:
                return self._find_unlocked(sizes)
        except Unpageable as error:
            raise TensorcastError(f"the engine cannot page this drafter, because {error.reason}") from None

    def _prices_on(self, gpu: Hardware) -> GraphPrices:
        return GraphPrices(self.step, self.prepared.options, gpu)

    def attach(self, fixed: Tensors, varying: Callable[[StepShape], Tensors], shapes: Sequence[StepShape]) -> None:
        """Lower the graph for these inputs. `fixed` holds the drafter's present cache at any time."""
        self._fixed = fixed
        self._varying = varying
        self.shapes = sorted(set(shapes), reverse=True)
        self._start_with(self.step)

    def _start_with(self, step: PagedStep) -> None:
        self.step = step
        self._by_shape.clear()
        with self.prepared.lock:
            self._bound = [BoundStep(self.prepared, step, self._fixed, [self._varying(self.shapes[-1])])]

    def bind(self, keeps_memory: bool) -> None:
        """Look up the weights, and take up a model that has changed."""
        self._keeps_memory = keeps_memory
        if not all(bound.step.state.is_current() for bound in self._bound):
            step = self._find(None)
            if step.layout != self.step.layout or step.device != self.step.device:
                raise TensorcastError("the drafter's device, dtype or sizes have changed; make a new Engine")
            if [bound.step for bound in self._bound] != [step]:
                self._start_with(step)
        for bound in self._bound:
            bound.bind(self._varying(self.shapes[0]), keeps_memory)

    def unbind(self) -> None:
        for bound in self._bound:
            bound.unbind()

    def drop_cuda_graphs(self) -> None:
        for bound in self._bound:
            bound.drop_cuda_graphs()

    def compile_kernels(self) -> None:
        """Compile the kernels of all shapes, in threads."""
        by_shape = {shape: self._bound_for(shape) for shape in self.shapes}
        for bound in self._bound:
            bound.compile_kernels({shape: self._varying(shape) for shape, own in by_shape.items() if own is bound})

    def __call__(self, shape: StepShape) -> Tensor:
        """Launch the graph on the inputs that have been written for a shape. The result lasts until its next launch."""
        varying = self._varying(shape)
        bound = self._by_shape.get(shape)
        if bound is None:
            bound = self._bound_for(shape)
            bound.compile_kernels({shape: varying})
        return bound(shape, varying)

    def _bound_for(self, shape: StepShape) -> BoundStep:
        bound = self._by_shape.get(shape)
        if bound is None:
            varying = self._varying(shape)
            bound = next((bound for bound in self._bound if bound.holds_for(varying)), None)
            bound = self._by_shape[shape] = bound or self._trace_again(shape)
        return bound

    def _trace_again(self, shape: StepShape) -> BoundStep:
        """Add a graph for sizes at which the drafter's code, or a kernel's limits, take another path."""
        varying = self._varying(shape)
        requests, table_width = self._fixed[f"{BLOCK_TABLE}.0"].shape
        sizes = shape.tokens, len(varying[QUERY_START_LOC]), shape.logits, requests, table_width
        if len(self._bound) < MAX_GRAPHS:
            step = self._find(TraceSizes(*(max(size, 2) for size in sizes)))  # type: ignore[arg-type]
            with self.prepared.lock:
                bound = BoundStep(self.prepared, step, self._fixed, [varying])
                bound.bind(varying, self._keeps_memory)
            if bound.holds_for(varying):
                self._bound.append(bound)
                return bound
        raise TensorcastError(f"the drafter needs a graph of its own for each size of step, such as {shape.tokens}")
