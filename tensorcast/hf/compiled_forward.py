"""`Prepared`: the compiled `forward` of a prepared model, which also owns its backend and its freed weights."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from tensorcast._compat import dynamo
from tensorcast._compat.frames import (
    GraphBreak,
    RecompileLimit,
    compile_afresh,
)
from tensorcast.compiler.backend import Backend
from tensorcast.compiler.checks import check_effect
from tensorcast.compiler.forward_hooks import user_hooks
from tensorcast.compiler.supervisor import HOOK_ADVICE, Supervisor
from tensorcast.config.options import Options
from tensorcast.distributed import groups
from tensorcast.graph.report import Skip
from tensorcast.hf import lockstep
from tensorcast.hf.cache_checks import check_caches_are_owned, check_caches_are_quantized
from tensorcast.hf.capture_setup import install_output_hooks, use_grouped_experts
from tensorcast.hf.describe import Reads
from tensorcast.hf.encoders import Encoders
from tensorcast.hf.model_state import ModelState
from tensorcast.hf.model_trace import DataDependentError, DynamoIsOff, marking_data_dependence
from tensorcast.hf.weight_guards import guard_freed_weights
from tensorcast.hf.weight_plan import Transforms, plan_weights
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.text_fingerprint import TextFingerprint
from tensorcast.weights.cache_view import caches_as_placeholders
from tensorcast.weights.freed import FreedWeights
from tensorcast.weights.quantized import largest_magnitude

Result = TypeVar("Result")
ORIGINALS_STAY = "they stay beside the quantized or sharded ones, because"


class Prepared:
    """A prepared model's `forward`.

    With quantization or sharding, it first makes a plan. A trial capture finds how the graph transforms each weight.
    The transforms are then applied, and the original weights freed.
    """

    def __init__(self, model: nn.Module, forward: Callable[..., Any], options: Options) -> None:
        self.model = model
        self.__wrapped__ = forward
        self.options = options
        self.backend = Backend(options, owner=model)
        self.store = self.backend.store
        self.freed = FreedWeights(model, self.store)
        self.lock = threading.RLock()
        self.transforms: Transforms | None = None  # of the weights to free, once a trial has found them
        self.scale_groups: list[list[str]] = []  # the names of weights that share a global scale
        self.planned = not options.repacks_weights
        self.whole = False  # whether the model is known to be one graph, which may then read placeholders
        self.why_originals_stay: str | None = None
        self.engine_state: Any = None  # what the engine keeps with the model: see engine/kept.py
        # Calibration leaves these two for `save`: static scales of keys and values by attention module, and the text.
        self.cache_scales: dict[str, tuple[Tensor, Tensor]] = {}
        self.calibration_text: TextFingerprint | None = None
        # `load` turns this off for a scheme from the checkpoint's config, which the user did not ask for. A call that
        # cannot have a quantized cache then gets an exact one.
        self.requires_quantized_cache = bool(options.kv_cache) and "quantize_cache" not in options.disable

    def __reduce__(self) -> tuple[object, ...]:
        """Give a copy of the model a `Prepared` of its own, which compiles again."""
        state = {"requires_quantized_cache": self.requires_quantized_cache}
        return Prepared, (self.model, self.__wrapped__, self.options), state

    @functools.cached_property
    def supervisor(self) -> Supervisor:
        """Made on first use, because a copy's model is still empty when its `Prepared` is made."""
        return self.backend.supervise(self.__wrapped__)

    @functools.cached_property
    def encoders(self) -> Encoders:
        return Encoders(self.model, self.backend)

    @functools.cached_property
    def compiled(self) -> Callable[..., object]:
        prepared = weakref.proxy(self)  # Dynamo keeps a backend for good, and must not keep the model with it

        def backend(module: GraphModule, inputs: Sequence[object]) -> Callable[..., object]:
            with marking_data_dependence():
                compiled = prepared.backend(module, inputs)
            if prepared.why_originals_stay:
                skip = Skip("capture", "", "the original weights", prepared.why_originals_stay)
                prepared.backend.reports[-1].skipped.append(skip)
            return compiled

        return compile_afresh(self.__wrapped__, backend, fullgraph=self.whole)

    @torch.compiler.disable
    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.options.parallel.has_several_dp_ranks:
            empty_ids = lockstep.empty_ids(self.model, args, kwargs)
            if empty_ids is not None:
                return lockstep.step_without_tokens(self.model, empty_ids)
        with self.lock:
            if not self.planned:
                self.plan(args, kwargs)
            try:
                if self.options.changes_cache:
                    return self._run_with_owned_caches(args, kwargs)
                return self.run(self.compiled, args, kwargs)
            except (*GraphBreak, DataDependentError) as error:
                has_hooks = bool(user_hooks(self.model))
                if isinstance(error, DataDependentError) and not (self.whole and has_hooks):
                    raise
                advice = "; so does prepare() if a hook that is the cause is registered first" if has_hooks else ""
                raise TensorcastError(
                    f"this call is not one graph ({first_line(error)}), so it needs the weights that prepare() freed; "
                    f"torch.compile(backend='tensorcast') keeps them{advice}"
                ) from error

    def _run_with_owned_caches(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        arguments = (*args, *kwargs.values())
        if self.requires_quantized_cache:
            check_caches_are_owned(arguments)
        with caches_as_placeholders(arguments):
            result = self.run(self.compiled, args, kwargs)
        if self.requires_quantized_cache:
            check_caches_are_quantized(arguments, self.backend.reports)
        return result

    def run(self, compiled: Callable[..., Result], args: Sequence[object], kwargs: Mapping[str, object]) -> Result:
        """Call a function that was compiled with this model's backend. The caller holds the lock."""
        self.finish_plan()
        is_first_call = not self.backend.reports
        graphs_run = dynamo.current.graphs_run
        leave_call = self.supervisor.enter_call()  # cheaper than its context manager, and this is on every step
        try:
            with torch.no_grad(), self.freed.as_placeholders() if self.freed.refs else contextlib.nullcontext():
                result = compiled(*args, **kwargs)
        except RecompileLimit as error:
            raise TensorcastError(
                f"this model keeps compiling; pass changing numbers as tensors, not as Python values; {HOOK_ADVICE}"
            ) from error
        finally:
            leave_call()
        if self.whole and dynamo.current.graphs_run == graphs_run:
            raise TensorcastError(
                "Dynamo is turned off here, by a stance, a setting or a dispatch mode, and a model that prepare() "
                "quantized or sharded runs only compiled"
            )
        self.freed.check_result(result)
        if is_first_call:
            check_effect(self.backend.reports, self.options)
        return result

    def plan(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Find the weights' transforms from a call with these arguments, apply them, and free the originals."""
        if self.transforms is None:
            self.transforms = self.find_transforms(args, kwargs)
        self.finish_plan()

    def finish_plan(self) -> None:
        """Transform and free the weights that remain, if a trial has found them. An interrupt may have left some."""
        if not self.planned and self.transforms is not None:
            self.release(self.transforms)
            self.planned = True

    def find_transforms(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Transforms:
        """Return the transforms of the weights whose originals no call will need."""
        transforms = {}
        use_grouped_experts(self.model)
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            self.why_originals_stay = f"{ORIGINALS_STAY} generate runs the encoder by itself, on them"
        else:
            install_output_hooks(self.model)
            transforms = self._trial_capture(args, kwargs)
        if self.options.shards:
            groups.join(self.options.parallel, self.model.parameters())
        return transforms

    def _trial_capture(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Transforms:
        """Return the transforms of the parameters that the model reads only transformed, if it is one graph."""
        try:
            transforms, self.scale_groups = plan_weights(self, args, kwargs)
        except DynamoIsOff:
            return {}
        except (*GraphBreak, DataDependentError) as error:
            # A hook's `.item()` is an error when the model must be one graph, and otherwise only a graph break.
            if isinstance(error, DataDependentError) and not user_hooks(self.model):
                raise
            self.why_originals_stay = f"{ORIGINALS_STAY} the model is not one graph: {first_line(error)}"
            return {}
        self.whole = True
        self.supervisor.eager_mode = None
        return transforms

    def state(self, reads: Reads) -> ModelState:
        """Describe the model as far as a trace has read it."""
        return ModelState(self.model, self.__wrapped__, self.freed, reads)

    def share_scales(self, read: Callable[[str], Tensor | None]) -> None:
        """Find the shared global scales of weights that are not loaded yet. `read` gives None for a quantized one."""
        for names in self.scale_groups:
            magnitudes = []
            for name in names:
                values = read(name)
                if values is not None:
                    magnitudes.append(largest_magnitude([values]))
            if len(magnitudes) == len(names):
                self.store.share_scale([self.model.get_parameter(name) for name in names], max(magnitudes))

    def release(self, transforms: Transforms) -> None:
        """Apply these transforms, and free the weights that they read."""
        try:
            self.freed.free(transforms, self.scale_groups)
        finally:
            if self.freed.refs:
                guard_freed_weights(self.model)
