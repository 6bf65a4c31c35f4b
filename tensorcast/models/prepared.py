"""`prepare`: the way in that owns a model's forward calls, its weights and its KV cache."""

import functools
import gc
import inspect
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from tensorcast import _torch
from tensorcast.backend import Backend
from tensorcast.cost.memory import resident_forms
from tensorcast.errors import TensorcastError, first_line
from tensorcast.models.checks import check_effect, check_globs
from tensorcast.ops.collectives import join_group
from tensorcast.options import Options
from tensorcast.report import Report, Skip
from tensorcast.weights import store
from tensorcast.weights.recipes import Recipe
from tensorcast.weights.released import Released, Slot, release, standing_in

_more_graphs = _torch.recompile_limit(64)  # prefill and decode, for one sequence or more, with fixed or dynamic sizes


class _Planned(_torch.PassesThroughDynamo):
    """Ends a trial capture before anything runs."""


class Prepared:
    """A prepared model's `forward`."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], options: Options) -> None:
        self.model, self.__wrapped__, self.options = model, forward, options
        self.backend = Backend(options, prepared=True)
        self.slots: list[Slot] = []
        self.planned = not options.repacks_weights
        self.whole = False  # whether it is known to be one graph, which may then read stand-ins
        self.note: str | None = None
        self.lock = threading.RLock()

    def __reduce__(self) -> Any:
        """A copy of the model gets a forward of its own."""
        return Prepared, (self.model, self.__wrapped__, self.options)

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            compiled = self.backend(module, inputs)
            if self.note:
                self.backend.reports[-1].skipped.append(Skip("capture", "", "the original weights", self.note))
            return compiled

        return _torch.compile_afresh(self.__wrapped__, backend, fullgraph=self.whole)

    def _trial(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, list[Recipe]]:
        """The parameters that the model reads through recipes alone."""
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        found: dict[str, list[Recipe]] = {}

        def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
            with _torch.refusals_pass_through():
                report = Report()
                forms = resident_forms(self.backend.rewrite(module, inputs, report)).values()
                check_effect([report], self.options)
            pairs = zip(map(id, inputs), forms, strict=True)
            found.update({names[key]: list(form) for key, form in pairs if key in names and form and () not in form})
            raise _Planned

        try:
            _torch.compile_afresh(self.__wrapped__, backend, fullgraph=True)(*args, **kwargs)
        except _Planned:
            self.whole = True
        except _torch.GraphBreak as error:
            self.note = f"they stay beside the packed ones, because the model is not one graph: {first_line(error)}"
        return found

    def plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        recipes = {}
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            self.note = "they stay beside the packed ones, because generate runs the encoder uncompiled, on them"
        else:
            with torch.no_grad():
                recipes = self._trial(args, kwargs)
        if self.options.ranks > 1:
            join_group(self.options.parallel.world_size, list(self.model.parameters()))
        gc.collect()  # the trial's frames hold the originals
        self.slots, self.planned = release(self.model, recipes), True
        if self.slots:
            self.model._apply = types.MethodType(_refuse_conversion, self.model)  # type: ignore[method-assign]

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.lock, torch.no_grad(), _more_graphs():
            if not self.planned:
                self.plan(args, kwargs)
            first = not self.backend.reports
            try:
                with standing_in(self.slots):
                    result = self.compiled(*args, **kwargs)
            except _torch.GraphBreak as error:
                raise TensorcastError(
                    f"this call is not one graph ({first_line(error)}), so it needs the weights that prepare() freed; "
                    "torch.compile(backend='tensorcast') keeps them"
                ) from error
            if first:
                check_effect(self.backend.reports, self.options)
            return result


def _refuse_conversion(model: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Stands in for `_apply`, which is behind `.to()`, so that a refused conversion changes nothing."""
    probe = model._tensorcast.slots[0].stand_in.new_empty(0)
    if convert(probe) is not probe:
        raise TensorcastError("prepare() packed this model's weights; move or convert a model before preparing it")
    return model


def _example(model: Any) -> tuple[Any, ...] | None:
    takes_ids = getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "device")
    first = next(iter(inspect.signature(model.forward).parameters), None)
    return (torch.zeros((2, 3), dtype=torch.long, device=model.device),) if takes_ids and first == "input_ids" else None


def prepare(model: Any, *, example_inputs: Sequence[Any] | None = None, **options: Any) -> Any:
    """Make the model's `forward` and `generate` run compiled, without gradients. Takes the backend's options.

    Weights that are quantized or sharded are packed and their originals freed: now for a model of token ids or with
    `example_inputs`, and otherwise at the first call.
    """
    if not isinstance(model, nn.Module):
        raise TensorcastError(
            f"prepare takes a torch.nn.Module, not a {type(model).__name__}; torch.compile takes functions"
        )
    settings = Options.parse(options)
    if settings.target != "triton":
        raise TensorcastError("a prepared model runs; to price one, use tensorcast.estimate or estimate_step")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise TensorcastError(
            "this model's weights are on the meta device, or an earlier prepare() freed them; load it again"
        )
    check_globs(model, settings)
    earlier = getattr(model, "_tensorcast", None)
    prepared = Prepared(model, earlier.__wrapped__ if earlier else model.forward, settings)
    example = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs or _example(model)
    if example is not None and not prepared.planned:
        prepared.plan(example, {})
    model.forward = model._tensorcast = prepared  # type: ignore[assignment]
    if hasattr(model, "_prepare_cache_for_generation"):
        from tensorcast.models import caches

        model._prepare_cache_for_generation = types.MethodType(caches.prepare_cache, model)  # type: ignore[assignment]
        model._valid_auto_compile_criteria = types.MethodType(caches.never_compile, model)  # type: ignore[assignment]
    return model


def refresh(model: nn.Module | Tensor) -> None:
    """Repack a model's weights, or one weight, after a change that torch does not count: a write through `.data`."""
    if not isinstance(model, nn.Module | Tensor):
        raise TensorcastError(f"refresh takes a torch.nn.Module or a tensor, not a {type(model).__name__}")
    tensors = [model] if isinstance(model, Tensor) else [*model.parameters(), *model.buffers()]
    if any(isinstance(tensor, Released) for tensor in tensors):
        raise TensorcastError("prepare() freed the weights that refresh would repack from; use model.load_state_dict()")
    for tensor in tensors:
        store.repack(tensor, tensor)
