"""`PagedStep`: the engine's step for one model, from memory, from the cache on disk, or from a new trace."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from tensorcast.compiler.report_costs import new_report
from tensorcast.config.engine_defaults import PrefillChunks
from tensorcast.cost.analysis.prefill_chunk import default_prefill_chunks
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.engine.image_step import IMAGE_DATA
from tensorcast.engine.kv_cache import KVCacheLayout
from tensorcast.engine.step_trace import TraceSizes, trace_step
from tensorcast.graph.nodes import fake_tensor, inputs_of, outputs_of
from tensorcast.graph.program import Program
from tensorcast.graph.report import Report
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.model_state import ModelState
from tensorcast.hf.model_trace import ModelTrace
from tensorcast.hf.stored_traces import StoredTraces
from tensorcast.lowering.checked import checked
from tensorcast.lowering.step import CompiledStep
from tensorcast.lowering.warmup import SizeValues, start_triton_early
from tensorcast.utils import progress
from tensorcast.utils.gc_utils import gc_paused

MAX_KEPT_STEPS = 16  # for one model, such as those with and without an adapter

Tracer = Callable[[], tuple[ModelTrace, KVCacheLayout]]


class StepArtifact(NamedTuple):
    """What is stored on disk."""

    program: Program
    report: Report
    layout: KVCacheLayout
    hidden_layers: tuple[int, ...] = ()  # the entries of transformers' `hidden_states` that follow the logits


class PagedStep:
    """A traced step, and the state of the model for which it holds. It is lowered at its first use."""

    def __init__(
        self, artifact: StepArtifact, key: str, sizes: TraceSizes | None, state: ModelState, unnamed: dict[str, Tensor]
    ) -> None:
        self.program, self.report, self.layout, self.hidden_layers = artifact
        self.key = key
        self.sizes = sizes
        self.state = state
        self.unnamed = unnamed
        self.compiled: CompiledStep | None = None
        logits = fake_tensor(outputs_of(self.program.top.graph)[0])
        self.vocab_size = int(logits.shape[-1])
        self.logits_dtype = logits.dtype
        self.device = logits.device
        self._sources = [node.meta.get("source") for node in inputs_of(self.program.top.graph)]
        self.takes_images = IMAGE_DATA in self._sources
        self._with_checks: dict[int, Callable[..., object]] = {}

    def weights(self) -> list[Tensor]:
        """Return the model's tensors that the step reads."""
        tensors = self.state.tensors() | self.unnamed
        return [tensors[source] for source in self._sources if source in tensors]

    @functools.cached_property
    def _own_prefill_chunks(self) -> PrefillChunks:
        return default_prefill_chunks(self.program, self.device)

    def prefill_chunks(self, prepared: Prepared, given: int | None) -> PrefillChunks:
        """Return the user's chunk, or those that suit this model and GPU. A DP rank takes its first rank's."""
        if given is not None:
            return PrefillChunks(given, given)
        chunks = self._own_prefill_chunks
        return PrefillChunks(*gather_in_dp_rank(list(chunks), prepared.options.parallel)[0])

    def with_checks(self, prepared: Prepared, run_length: int = 1) -> Callable[..., object]:
        """Return the lowered step inside the checks of `torch.compile`. Each run length has its own CUDA graphs."""
        assert self.compiled is not None
        if run_length not in self._with_checks:
            self._with_checks[run_length] = checked(self.compiled, prepared.backend.pools)
        return self._with_checks[run_length]

    def lower(self, prepared: Prepared, inputs: Sequence[object], first_sizes: Sequence[SizeValues]) -> CompiledStep:
        """Choose the kernels, once. Those for `first_sizes` are compiled in threads meanwhile."""
        if self.compiled is None:
            self.compiled = prepared.backend.lower_directly(self.program, inputs, self.report, first_sizes)
        return self.compiled


def _from_memory(prepared: Prepared, steps: list[PagedStep], key: str) -> PagedStep | None:
    """Find a step that was traced for an equal model. Objects may have been replaced since, such as the weights."""
    for step in steps:
        if step.key == key and not step.unnamed:
            state = prepared.state(step.state.reads)
            if state.digest == step.state.digest:
                step.state = state
                return step
    return None


def _load_or_trace(
    prepared: Prepared, stored: StoredTraces, sizes: TraceSizes | None, tracer: Tracer, hidden_layers: tuple[int, ...]
) -> PagedStep:
    start_triton_early()
    with progress.shown("looking for the compiled step"):
        found = stored.load()
    unnamed: dict[str, Tensor] = {}
    if found is None:
        trace, layout = tracer()
        assert trace.program is not None
        artifact = StepArtifact(trace.program, trace.report, layout, hidden_layers)
        unnamed = trace.unnamed
        found = artifact if unnamed else stored.store(artifact, trace.state), trace.state
    else:
        found[0].report.seconds.update(dict.fromkeys(found[0].report.seconds, 0.0))  # no pass has run
    artifact, state = found
    artifact.report.cost_model = new_report(prepared.options, prepared.model).cost_model
    return PagedStep(artifact, stored.key, sizes, state, unnamed)


def current_step(
    steps: list[PagedStep], block_size: int, takes_images: bool = False, hidden_layers: tuple[int, ...] = ()
) -> PagedStep | None:
    """Return the step for a model in which nothing has changed since it was last used. This is quick."""
    wanted = block_size, None, takes_images, hidden_layers
    for step in steps:
        if (step.layout.block_size, step.sizes, step.takes_images, step.hidden_layers) == wanted:
            return step if step.state.is_current() else None
    return None


@gc_paused()
def find_traced(
    prepared: Prepared,
    steps: list[PagedStep],
    stored: StoredTraces,
    sizes: TraceSizes | None,
    tracer: Tracer,
    hidden_layers: tuple[int, ...] = (),
) -> PagedStep:
    """Return what `tracer` would give, from `steps` or from the cache on disk if one has it. It moves up in `steps`."""
    step = _from_memory(prepared, steps, stored.key) or _load_or_trace(prepared, stored, sizes, tracer, hidden_layers)
    step.state.watch()
    steps[:] = [step, *(other for other in steps if other is not step)][:MAX_KEPT_STEPS]
    return step


def find_step(
    prepared: Prepared,
    steps: list[PagedStep],
    block_size: int,
    sizes: TraceSizes | None = None,
    takes_images: bool = False,
    hidden_layers: tuple[int, ...] = (),
) -> PagedStep:
    """Return the step of a model as it is now, or raise `Unpageable`. `steps` are those in memory, latest first.

    `sizes` asks for a graph that holds for these sizes, where the usual one does not.
    """
    facts = block_size, sizes, takes_images, hidden_layers
    stored = StoredTraces(prepared, "paged step", *facts, prepared.requires_quantized_cache)
    return find_traced(prepared, steps, stored, sizes, functools.partial(trace_step, prepared, *facts), hidden_layers)
