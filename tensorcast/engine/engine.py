"""`Engine`: a long-lived engine to which requests are added, and from which they are aborted, at any time."""

import dataclasses
import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tensorcast.config.engine_defaults import BLOCK_SIZE, MAX_BATCH, MAX_LENGTH, MAX_REQUESTS, check_engine_sizes
from tensorcast.config.sampling import SamplingParams
from tensorcast.config.speculative import Speculative
from tensorcast.distributed.groups import gather_in_dp_rank
from tensorcast.engine import memory
from tensorcast.engine.cache_sizes import CacheDemand
from tensorcast.engine.core import EngineCore
from tensorcast.engine.inbox import LABEL, Command, Inbox
from tensorcast.engine.intake import Intake, check_time_limit
from tensorcast.engine.kept import kept_state
from tensorcast.engine.model_input import StepShape, padded_shapes
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.models import check_model, paged_step, prepared_for
from tensorcast.engine.pageable import Unpageable
from tensorcast.engine.paged_step import PagedStep
from tensorcast.engine.request import Output
from tensorcast.engine.sampling import Sampler
from tensorcast.engine.scheduler import StepLimits
from tensorcast.engine.speculation.core import SpeculativeCore
from tensorcast.engine.speculation.setup import Speculation
from tensorcast.engine.weight_watch import WeightWatch
from tensorcast.hf.vision import tower_settings, tower_weights
from tensorcast.utils.errors import TensorcastError, require_count

GENERATE_ADVICE = "tensorcast.generate runs it more slowly"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineStats:
    """Totals since the engine was made, and its present load."""

    prompt_tokens: int  # of the requests that have started
    cached_tokens: int  # those of them that came from the prefix cache
    generated_tokens: int
    preemptions: int
    drafted: int  # the draft tokens that speculative decoding has verified
    accepted: int  # those of them that are in the output
    running: int
    waiting: int
    free_blocks: int  # over all KV cache groups and state slots; one that only the prefix cache holds counts as free
    total_blocks: int


def _count_blocks(
    runner: ModelRunner, sampler: Sampler, max_length: int, cache_tokens: int | None, prefix_cache: bool
) -> list[int]:
    """Return the blocks of each KV cache group: `cache_tokens`, or a full batch of full length, if memory allows."""
    layout = runner.layout
    demand = CacheDemand.of_engine(
        runner.cache_specs, layout.block_size, runner.limits, max_length, cache_tokens, prefix_cache
    )
    budget, block_bytes = memory.cache_budget(runner, demand.blocks, runner.largest_shape, sampler.reserved_bytes())
    num_blocks = demand.fill(block_bytes, budget)
    if not all(num_blocks):
        raise TensorcastError("no memory is left for the KV cache; lower max_batch or prefill_chunk, or quantize")
    logger.info("the KV cache has %s blocks of %d tokens", num_blocks, layout.block_size)
    return num_blocks


class Engine:
    """Generates for many requests at once, each with its own sampling settings.

    Making one compiles the model's step or loads it from disk, allocates the KV cache, and captures every CUDA graph.
    With `speculative`, a step may give a request several tokens, and they are the same as without it.
    `add` and `abort` may be called from any thread. With a sharded model, every rank calls `has_work` and `step`
    together and gets the same outputs, and only the first rank's `add` and `abort` count.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        max_batch: int = MAX_BATCH,
        cache_tokens: int | None = None,
        prefill_chunk: int | None = None,
        prefix_cache: bool = True,
        speculative: Speculative | str | None = None,
        *,
        block_size: int = BLOCK_SIZE,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> None:
        check_model(model, "Engine")
        check_engine_sizes(max_batch, cache_tokens, prefill_chunk, block_size, prefix_cache)
        require_count("max_batch", max_batch, 1, MAX_REQUESTS)
        self._model = model
        self._prepared = prepared_for(model)
        self._intake = Intake(model, tokenizer, "Engine")
        self._parallel = self._prepared.options.parallel
        check_time_limit(self._intake.settings, self._parallel.ranks_per_dp_rank)
        self._block_size = block_size
        self._inbox = Inbox(self._parallel, self._intake)
        self._ids = itertools.count()
        self._step_lock = threading.RLock()
        self._needs_model_check = False
        self._needs_tower_check = False
        self._is_warm = False
        self._max_length = min(self._intake.max_positions or MAX_LENGTH, MAX_LENGTH)

        with self._prepared.lock, torch.inference_mode(False), torch.no_grad():
            kept_state(self._prepared).runner = None  # free the KV cache of an earlier `generate`
            speculation = Speculation.of(speculative, self._prepared, block_size)
            self._hidden_layers = speculation.drafter.hidden_layers if speculation else ()
            self._why_no_images = self._try_step_with_images()
            step = self._find_step()
            chunks = step.prefill_chunks(self._prepared, prefill_chunk)
            limits = StepLimits.of_engine(max_batch, chunks, self._max_length)
            limits = speculation.widen(limits) if speculation else limits
            new_runner = speculation.new_runner if speculation else ModelRunner
            runner = new_runner(self._prepared, step, limits, self._max_length, padded_shapes(limits))
            sampler = runner.new_sampler(self._intake.settings, max_batch, self._max_length)
            num_blocks = _count_blocks(runner, sampler, self._max_length, cache_tokens, prefix_cache)
            runner.allocate(num_blocks)
            new_core = SpeculativeCore if speculation else EngineCore
            self._core = new_core(runner, sampler, limits, num_blocks, prefix_cache, expects_more_requests=True)
            self._max_length = self._core.scheduler.longest_request(self._max_length)
            self._warm_up()

    @property
    def max_length(self) -> int:
        """The most tokens that a request can have, in its prompt and its output together."""
        return self._max_length

    @property
    def end_tokens(self) -> frozenset[int]:
        """The model's own stop tokens, which a request's `stop_tokens` replace."""
        return self._intake.end_tokens()

    @property
    def stats(self) -> EngineStats:
        core = self._core
        pools = core.scheduler.kv_cache.all_pools
        num_waiting = len(core.scheduler.waiting)
        return EngineStats(
            **vars(core.counters),
            running=len(core.requests) - num_waiting,
            waiting=num_waiting + self._inbox.count_requests(),
            free_blocks=sum(pool.num_free for pool in pools),
            total_blocks=sum(pool.num_blocks for pool in pools),
        )

    def add(
        self,
        prompt: Sequence[int] | Mapping[str, object],
        params: SamplingParams | None = None,
        *,
        cache_salt: str = "",
    ) -> int:
        """Queue a prompt and return the request's id, or raise if it is invalid or can never fit.

        A prompt is a list of token ids, or the output of the model's processor for one text with its images.
        Requests share cached prefixes and image features only with those that have the same `cache_salt`.
        A constraint is compiled here, in the caller's thread, while another thread may go on calling `step`.
        """
        if not isinstance(params, SamplingParams | None):
            raise TensorcastError(f"params must be a tensorcast.SamplingParams, not a {type(params).__name__}")
        if not isinstance(cache_salt, str):
            raise TensorcastError(f"cache_salt must be a string, not a {type(cache_salt).__name__}")
        token_ids, images = self._intake.prompt(prompt, "the prompt")
        refusal = images and (self._why_no_images or images.why_unpageable)
        if refusal:
            raise TensorcastError(f"the engine cannot page this prompt's images, because {refusal}; {GENERATE_ADVICE}")
        params = self._intake.resolve(params or SamplingParams(), config_sampling=True)
        if params.max_new_tokens is None:
            params = dataclasses.replace(params, max_new_tokens=max(self._max_length - len(token_ids), 1))
        if params.seed is None:
            seed = int(torch.randint(2**62, (), device="cpu")) if params.temperature else 0
            params = dataclasses.replace(params, seed=seed)

        request = self._intake.request(-1, LABEL, token_ids, params, cache_salt=cache_salt, images=images)
        self._core.scheduler.check_fits(request)
        if request.max_computed_tokens >= MAX_LENGTH:
            raise TensorcastError(f"the request can never fit: the engine takes at most {MAX_LENGTH} tokens in one")
        request.id = next(self._ids)
        self._inbox.put(request)
        return request.id

    def prepare_constraints(self) -> None:
        """Index the tokenizer's tokens now, so that the first request with a constraint does not wait for that."""
        self._intake.grammar_compiler()

    def abort(self, request: int) -> None:
        """End a request. The next step gives its last output, unless it has finished already."""
        if isinstance(request, bool) or not isinstance(request, int) or request < 0:
            raise TensorcastError(f"abort takes an id that add has returned, not {request!r}")
        self._inbox.put(request)

    def has_work(self) -> bool:
        """Tell whether a request has yet to give its last output."""
        with self._step_lock:
            core = self._core
            return bool(core.requests or core.outputs) or self._inbox.has_commands() or core.has_work()

    def step(self) -> list[Output]:
        """Run one step, and return an output for each request that got a token or ended.

        If it raises an error, or is interrupted, no request is lost: the next call computes them again.
        """
        with self._step_lock:
            try:
                with torch.inference_mode(False), torch.no_grad():
                    self._core.runner.transfers.follow_stream()
                    self._inbox.drain(self._apply)
                    if self._needs_model_check:
                        self._launch_on_current_model()
                    else:
                        self._core.launch()
                return self._core.collect()
            except BaseException:
                self._core.restart()
                raise

    def reset_prefix_cache(self) -> None:
        """Empty the prefix cache. Running requests are computed again. All ranks of a group must call it."""
        with self._step_lock:
            self._core.restart()

    def _apply(self, command: Command) -> None:
        if isinstance(command, int):
            self._core.abort(command)
        elif not command.was_added:
            self._needs_model_check = True
            self._needs_tower_check |= command.images is not None
            self._core.add(command)

    def _try_step_with_images(self) -> str | None:
        """Compile a step that takes images, or return why the model has none. Its text may still be paged."""
        reason = self._intake.images.why_no_image_step()
        if reason is not None:
            return reason
        try:
            paged_step(self._model, self._prepared, self._block_size, True, self._hidden_layers)
        except Unpageable as error:
            return error.reason
        return None

    def _watched_weights(self, step: PagedStep) -> list[Tensor]:
        return step.weights() + (tower_weights(self._prepared.model) if step.takes_images else [])

    def _find_step(self) -> PagedStep:
        if prepared_for(self._model) is not self._prepared:
            raise TensorcastError("the model has been prepared again, or has another forward; make a new Engine")
        try:
            if self._intake.settings.unpageable_field:
                raise Unpageable(f"its generation config sets {self._intake.settings.unpageable_field}")
            takes_images = self._why_no_images is None
            return paged_step(self._model, self._prepared, self._block_size, takes_images, self._hidden_layers)
        except Unpageable as error:
            raise TensorcastError(
                f"the engine cannot page this model, because {error.reason}; {GENERATE_ADVICE}"
            ) from None

    def _warm_up(self) -> None:
        """Bind the weights, and do now whatever a request would otherwise wait for."""
        core = self._core
        runner = core.runner
        runner.bind(keeps_memory=True)
        self._weights = WeightWatch(self._watched_weights(runner.step), self._prepared.store)
        self._tower_settings = tower_settings(self._prepared.model) if runner.step.takes_images else None
        runner.warm_up(padded_shapes(core.limits))
        logits = runner.run_dummy(StepShape.padded(1, False, core.limits))
        if runner.has_logits:
            core.sampler.warm_up(logits)
        self._is_warm = True

    def _on_any_rank(self, flag: bool) -> bool:
        return any(other for (other,) in gather_in_dp_rank([flag], self._parallel))

    def _launch_on_current_model(self) -> None:
        """Launch steps for new requests, which must see the model as it is now, and no prefix from before a change.

        The check takes the host a few milliseconds, so the GPU starts first if that is safe. A change drops its work.
        """
        has_other_values = self._weights.start_sample()
        if self._is_warm and self._core.runner.only_replays:
            self._core.launch()
        with self._prepared.lock:
            step = self._find_step()
        is_same = (
            self._is_warm and step is self._core.runner.step and self._weights.matches(self._watched_weights(step))
        )
        has_other_tower = self._needs_tower_check and tower_settings(self._prepared.model) != self._tower_settings
        if self._on_any_rank(has_other_values() or not is_same or has_other_tower):
            self._follow_model(step)
        self._core.launch()
        self._needs_model_check = self._needs_tower_check = False

    def _follow_model(self, step: PagedStep) -> None:
        """Take up a model that has changed, and compute the unfinished requests again."""
        core = self._core
        self._is_warm = False  # so that the next step finishes this one's work if it is interrupted
        with self._prepared.lock:
            if step is not core.runner.step:
                core.runner.switch_to(step)
            core.restart()
            self._warm_up()
