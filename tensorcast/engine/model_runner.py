"""Runs scheduled steps on the device. It owns the KV cache, the block tables and the static inputs of the graphs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast.distributed import groups
from tensorcast.engine import step_trace
from tensorcast.engine.bound_step import BoundStep
from tensorcast.engine.image_runner import ImageRunner
from tensorcast.engine.kept import kept_state
from tensorcast.engine.kv_cache_manager import TableEntry
from tensorcast.engine.model_input import ModelInput, StepShape, dummy_input, prepare_inputs
from tensorcast.engine.paged_step import PagedStep, find_step
from tensorcast.engine.sampling import Sampled, Sampler
from tensorcast.engine.scheduler import ScheduledRequest, ScheduledStep, StepLimits
from tensorcast.engine.settings import GenerationSettings
from tensorcast.engine.transfer import Transfers
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.kernels.gpu import Launch
from tensorcast.lowering.warmup import compiling_launches
from tensorcast.utils import progress
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.lru import LRUCache
from tensorcast.weights.owned import OwnedCache

MAX_SHAPES = 256  # that are remembered; only steps that are not padded have more
MAX_GRAPHS = 8  # for a model whose code takes different paths at different sizes
MIN_TABLE_WIDTH = 4  # so that each group's table begins at a multiple of 16 bytes


class _Shaped(NamedTuple):
    """The views of the static inputs for one shape of step, and the graph that holds for it."""

    step: BoundStep
    packed: Tensor
    varying: dict[str, Tensor]
    sampled_rows: Tensor


class ModelRunner:
    """Starts with a KV cache of a few blocks, on which a step can be profiled. `allocate` gives it its real size."""

    def __init__(
        self, prepared: Prepared, step: PagedStep, limits: StepLimits, max_length: int, first: Sequence[StepShape]
    ) -> None:
        """No request may be longer than `max_length`. The kernels for the `first` shapes are compiled at once."""
        self.prepared = prepared
        self.step = step
        self.layout = step.layout
        self.cache_specs = self.layout.specs  # the groups whose blocks the requests hold
        self.limits = limits
        self.parallel = prepared.options.parallel
        self.device = step.device
        self.transfers = Transfers(self.device)
        self._num_groups = len(self.layout.specs)
        self._keeps_memory = False

        width = max(1 << ((max_length - 1) // self.layout.block_size).bit_length(), MIN_TABLE_WIDTH)
        self.max_length = width * self.layout.block_size
        self._host_tables = np.zeros((self._num_groups, limits.max_num_reqs, width), np.int32)
        most_tokens = max(limits.max_num_reqs - 1 + max(limits.prefill_chunk, 2), limits.max_verified_tokens)
        self.largest_shape = StepShape.padded(most_tokens, True, limits)
        with torch.inference_mode(False):
            self._tables = torch.zeros(self._host_tables.shape, dtype=torch.int32, device=self.device)
            self.last_token_ids = torch.zeros(limits.max_num_reqs, dtype=torch.long, device=self.device)
            most_logits = max(self.largest_shape.logits, limits.max_verified_tokens)
            length = self.largest_shape._replace(logits=most_logits).packed_length(self._num_groups)
            self._packed = torch.zeros(length, dtype=torch.long, device=self.device)

        self._fixed = {f"{step_trace.BLOCK_TABLE}.{group}": table for group, table in enumerate(self._tables)}
        self._fixed[step_trace.LAST_TOKEN_IDS] = self.last_token_ids
        self._images = None
        if step.takes_images:
            sizes = self.largest_shape.tokens, limits.max_num_reqs
            self._images = ImageRunner(prepared, self.layout, *sizes, self.transfers)
            self._fixed |= self._images.fixed
        self._shapes: LRUCache[StepShape, _Shaped] = LRUCache(MAX_SHAPES)
        self.num_blocks = [1] * self._num_groups
        self._fixed |= self.layout.allocate(self.num_blocks, self.device)
        needs_kernels = self.device.type == "cuda" and step.compiled is None
        with compiling_launches(self._sampler_launches() if needs_kernels else []):
            self._steps = [BoundStep(prepared, step, self._fixed, [self._views(shape)[1] for shape in first])]
        self.pads_steps = self._steps[0].uses_cuda_graphs
        self.num_stages = self.parallel.pipeline_parallel_size
        self.has_logits = self.parallel.stage_of(groups.rank()) == self.num_stages - 1  # other stages' hold no values
        if self.num_stages > 1:  # one stage may have an op that rules out CUDA graphs, and all need the same shapes
            self.pads_steps = all(pads for (pads,) in groups.gather_in_dp_rank([self.pads_steps], self.parallel))

    @property
    def only_replays(self) -> bool:
        """Whether a step reads only the memory that was bound, so that it is safe even if the model has changed."""
        may_differ = self.num_stages > 1  # each stage has its own ops, and all must launch the same steps
        has_checks = may_differ or any(bound.has_checks for bound in self._steps)
        return self._keeps_memory and self.pads_steps and not has_checks

    def new_sampler(self, settings: GenerationSettings, max_num_reqs: int, max_length: int) -> Sampler:
        sizes = max_num_reqs, max_length, self.step.vocab_size
        use_kernels = "kernels" not in self.prepared.options.disable
        return Sampler(settings, *sizes, self.last_token_ids, self.transfers, use_kernels=use_kernels)

    def _sampler_launches(self) -> list[tuple[torch.device, Launch]]:
        logits = torch.empty((1, self.step.vocab_size), dtype=self.step.logits_dtype, device=self.device)
        return [(self.device, launch) for launch in self.new_sampler(GenerationSettings(), 1, 2).launches(logits)]

    def switch_to(self, step: PagedStep) -> None:
        """Run the step of a model that has changed, as after switching its adapter. `bind` must follow."""
        if (step.layout, step.vocab_size, step.device) != (self.layout, self.step.vocab_size, self.device):
            raise TensorcastError("the model's device, dtype or sizes have changed; make a new Engine")
        self._steps = [BoundStep(self.prepared, step, self._fixed, [self._views(self.largest_shape)[1]])]
        self._shapes.clear()
        self.step = step

    def block_bytes(self) -> list[int]:
        """Return the bytes that a block of each of `cache_specs` takes on this rank."""
        return self.layout.block_bytes()

    def reserved_bytes(self) -> int:
        """Return the device memory that it will take besides the cache and the working memory of `largest_shape`."""
        return 0

    def allocate(self, num_blocks: Sequence[int]) -> None:
        """Replace the KV cache by an empty one with this many blocks in each group. `bind` must follow."""
        self.free_cache()
        self._fixed |= self.layout.allocate(num_blocks, self.device)
        self.num_blocks = list(num_blocks)

    def free_cache(self) -> None:
        """Free the KV cache, and the CUDA graphs that use it."""
        for bound in self._steps:
            bound.unbind()
            bound.drop_cuda_graphs()
        self._shapes.clear()
        self.num_blocks = [0] * self._num_groups
        self._fixed |= self.layout.placeholders(self.num_blocks, self.device)

    def bind(self, keeps_memory: bool = False) -> None:
        """Look up the model's weights. See `BoundStep.bind`."""
        self._keeps_memory = keeps_memory
        if self._images is not None:
            self._images.forget()
        if not all(bound.step.state.is_current() for bound in self._steps[1:]):
            del self._steps[1:]  # the graphs for other sizes are looked up again
            self._shapes.clear()
        _, varying, _ = self._views(self.largest_shape)
        for bound in self._steps:
            bound.bind(varying, keeps_memory)

    def unbind(self) -> None:
        if self._images is not None:
            self._images.forget()
        for bound in self._steps:
            bound.unbind()

    def execute(self, step: ScheduledStep) -> tuple[ModelInput, Tensor, Tensor]:
        """Launch a step. Return its layout, its logits and the sampler's rows, which last until the next launch."""
        if step.table_entries:
            self._write_tables(step.table_entries)
        pad_within = self.limits if self.pads_steps else None
        model_input = prepare_inputs(
            step.parts, self._host_tables, self.layout.specs, self.layout.block_size, pad_within
        )
        if self._images is not None:
            self._images.admit(step.admitted)
        return model_input, *self._run(model_input, step.parts)

    def state_tensors(self) -> list[Tensor]:
        """Return this rank's recurrent states, each with its slots along the first axis."""
        specs = self.layout.specs
        sources = [source for source, tensor in self.layout.tensors().items() if specs[tensor.group].recurrent]
        caches = [OwnedCache.of(self._fixed[source]) for source in sources]
        return [buffer for cache in caches if cache is not None for buffer in cache.buffers]

    def run_dummy(self, shape: StepShape) -> Tensor:
        """Launch a step that touches no request's blocks, and return its logits."""
        logits, _ = self._run(dummy_input(shape, self._num_groups))
        return logits

    def hidden_states(self, shape: StepShape) -> list[Tensor]:
        """Return the hidden states of the step that has just been launched. They last until the next launch."""
        return self._shaped(shape).step.hidden_states

    def run_idle_step(self) -> None:
        self.run_dummy(StepShape.padded(1, False, self.limits))

    def mark_progress(self) -> Callable[[], list[Sampled]]:
        """Return a function that waits for the work launched so far, in place of a sampler's for a step without any."""
        download = self.transfers.download(self.last_token_ids[:1])

        def wait() -> list[Sampled]:
            download()
            return []

        return wait

    def compile_kernels(self, shapes: Sequence[StepShape]) -> None:
        """Compile the kernels of those shapes that have not run, in threads."""
        by_shape = {shape: self._shaped(shape) for shape in shapes}
        for bound in self._steps:
            bound.compile_kernels({shape: shaped.varying for shape, shaped in by_shape.items() if shaped.step is bound})

    def warm_up(self, shapes: Sequence[StepShape]) -> None:
        """Do now what the first steps of these shapes would wait for."""
        if self.pads_steps:
            self.capture(shapes)

    def capture(self, shapes: Sequence[StepShape]) -> None:
        """Capture the CUDA graph of each shape. If the largest comes first, the others fit in its memory."""
        self.compile_kernels(shapes)
        torch.cuda.empty_cache()  # the pool of earlier graphs may be unused by now, and a capture cannot free it
        for shape in progress.counted(shapes, "capturing CUDA graphs"):
            self.run_dummy(shape)
            self.run_dummy(shape)

    def _write_tables(self, entries: list[TableEntry]) -> None:
        *place, blocks = np.array(entries, np.int64).T
        positions = np.ravel_multi_index(place, self._host_tables.shape)
        self._host_tables.reshape(-1)[positions] = blocks
        on_device = self.transfers.upload(np.stack([positions, blocks]))
        self._tables.view(-1).index_copy_(0, on_device[0], on_device[1].int())

    def _run(self, model_input: ModelInput, parts: Sequence[ScheduledRequest] = ()) -> tuple[Tensor, Tensor]:
        shaped = self._upload(model_input, parts)
        return shaped.step(model_input.shape, shaped.varying), shaped.sampled_rows

    def _upload(self, model_input: ModelInput, parts: Sequence[ScheduledRequest]) -> _Shaped:
        shaped = self._shaped(model_input.shape)
        if self._images is not None:
            token_data, *_ = model_input.shape.unpack(model_input.packed, self._num_groups)
            self._images.fill(token_data, parts)
        self.transfers.upload(model_input.packed, shaped.packed)
        return shaped

    def _views(self, shape: StepShape) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        packed = self._packed[: shape.packed_length(self._num_groups)]
        token_data, query_start_loc, logits_indices, sampled_rows = shape.unpack(packed, self._num_groups)
        varying = {
            step_trace.TOKEN_DATA: token_data,
            step_trace.QUERY_START_LOC: query_start_loc,
            step_trace.LOGITS_INDICES: logits_indices,
        }
        if self._images is not None:
            varying |= self._images.varying(shape.tokens)
        return packed, varying, sampled_rows

    def _shaped(self, shape: StepShape) -> _Shaped:
        shaped = self._shapes.get(shape)
        if shaped is None:
            packed, varying, sampled_rows = self._views(shape)
            bound = next((bound for bound in self._steps if bound.holds_for(varying)), None)
            shaped = _Shaped(bound or self._trace_again(shape, varying), packed, varying, sampled_rows)
            self._shapes[shape] = shaped
        return shaped

    def _trace_again(self, shape: StepShape, varying: dict[str, Tensor]) -> BoundStep:
        """Add a graph for sizes at which the model's code, or a kernel's limits, take another path."""
        _, requests, table_width = self._host_tables.shape
        sizes = shape.tokens, len(varying[step_trace.QUERY_START_LOC]), shape.logits, requests, table_width
        wanted = step_trace.TraceSizes._make([*(max(size, 2) for size in sizes), tuple(self.num_blocks)])
        if len(self._steps) < MAX_GRAPHS:
            with self.prepared.lock:
                steps = kept_state(self.prepared).steps
                kind = self.step.takes_images, self.step.hidden_layers
                step = find_step(self.prepared, steps, self.layout.block_size, wanted, *kind)
                bound = BoundStep(self.prepared, step, self._fixed, [varying])
                bound.bind(varying, self._keeps_memory)
            if bound.holds_for(varying):
                self._steps.append(bound)
                return bound
        raise TensorcastError(
            f"this model's code needs a graph of its own for each size of step, such as {shape.tokens}"
        )
