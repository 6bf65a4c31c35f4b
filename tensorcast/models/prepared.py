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
from tensorcast.formats import Scheme
from tensorcast.models import lockstep
from tensorcast.models.calibration import calibrate
from tensorcast.models.checks import check_effect, check_globs
from tensorcast.options import Options
from tensorcast.ranks import groups
from tensorcast.report import Report, Skip
from tensorcast.weights import store
from tensorcast.weights.packed import Packed
from tensorcast.weights.recipes import Recipe
from tensorcast.weights.released import Released, Slot, release, standing_in

_more_graphs = _torch.recompile_limit(256)  # prefill and decode at several sizes; after a graph break, each layer


class _Planned(_torch.PassesThroughDynamo):
    """Ends a trial capture before anything runs."""


class Prepared:
    """A prepared model's `forward`."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], options: Options) -> None:
        self.model, self.__wrapped__, self.options = model, forward, options
        self.backend = Backend(options, owner=model)
        self.slots: list[Slot] = []
        self.planned = not options.repacks_weights
        self.whole = False  # whether it is known to be one graph, which may then read stand-ins
        self.note: str | None = None
        self.paged: dict[Any, Any] = {}  # for `generate`: its compiled steps, or why there can be none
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

    def find_recipes(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, list[Recipe]]:
        recipes = {}
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            self.note = "they stay beside the packed ones, because generate runs the encoder uncompiled, on them"
        else:
            _install_output_hooks(self.model)
            with torch.no_grad():
                recipes = self._trial(args, kwargs)
        if self.options.shards:
            groups.join(self.options.parallel, self.model.parameters())
        gc.collect()  # the trial's frames hold the originals
        return recipes

    def release(self, recipes: dict[str, list[Recipe]]) -> None:
        self.slots += release(self.model, recipes)
        if self.slots:
            self.model._apply = types.MethodType(_refuse_conversion, self.model)  # type: ignore[method-assign]

    def plan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.release(self.find_recipes(args, kwargs))
        self.planned = True

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ids = lockstep.empty_ids(self.model, args, kwargs) if self.options.parallel._has_several_groups else None
        if ids is not None:
            return lockstep.step_without_tokens(self.model, ids)
        with self.lock:
            if not self.planned:
                with torch.no_grad(), _more_graphs():
                    self.plan(args, kwargs)
            try:
                return self.run(self.compiled, args, kwargs)
            except _torch.GraphBreak as error:
                raise TensorcastError(
                    f"this call is not one graph ({first_line(error)}), so it needs the weights that prepare() freed; "
                    "torch.compile(backend='tensorcast') keeps them"
                ) from error

    def run(self, compiled: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function that was compiled with this model's backend. The caller holds the lock."""
        first = not self.backend.reports
        try:
            with torch.no_grad(), _more_graphs(), standing_in(self.slots):
                result = compiled(*args, **kwargs)
        except _torch.RecompileLimit as error:
            raise TensorcastError(
                "this model keeps compiling; pass changing numbers as tensors, not as Python values"
            ) from error
        if first:
            check_effect(self.backend.reports, self.options)
        return result


def _install_output_hooks(model: nn.Module) -> None:
    """transformers adds these at the first request for hidden states, which would then not be one graph."""
    for module in model.modules():
        if getattr(module, "_can_record_outputs", None):
            from transformers.utils.output_capturing import maybe_install_capturing_hooks

            maybe_install_capturing_hooks(module)


def _repack_unversioned(model: nn.Module, _: Any) -> None:
    """After `load_state_dict`. Torch counts no writes to tensors that were made in inference mode."""
    for parameter in model.parameters():
        if not isinstance(parameter, Released) and parameter.is_inference():
            store.repack(parameter, parameter)


def _refuse_conversion(model: Any, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Stands in for `_apply`, which is behind `.to()`, so that a refused conversion changes nothing."""
    probe = model._tensorcast.slots[0].stand_in.new_empty(0)
    if convert(probe) is not probe:
        raise TensorcastError("prepare() packed this model's weights; move or convert a model before preparing it")
    return model


def example_inputs_of(model: Any) -> tuple[Any, ...] | None:
    takes_ids = getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "device")
    first = next(iter(inspect.signature(model.forward).parameters), None)
    return (torch.zeros((2, 3), dtype=torch.long, device=model.device),) if takes_ids and first == "input_ids" else None


def check_options(options: dict[str, Any]) -> Options:
    settings = Options.parse(options)
    if settings.target != "triton":
        raise TensorcastError("a prepared model runs; to price one, use tensorcast.estimate or estimate_step")
    return settings


def install(prepared: Prepared) -> Any:
    model: Any = prepared.model
    if not hasattr(model, "_tensorcast"):
        model.register_load_state_dict_post_hook(_repack_unversioned)
    model.forward = model._tensorcast = prepared
    vars(model).pop("_tensorcast_aside", None)  # what `generate` compiled before, and its cache
    if hasattr(model, "_prepare_cache_for_generation"):
        from tensorcast.models import hooks

        model._prepare_cache_for_generation = types.MethodType(hooks.prepare_cache, model)
        model._valid_auto_compile_criteria = types.MethodType(hooks.never_compile, model)
        if hooks.needs_own_masks(model):
            model.create_masks_for_generate = hooks.own_masks
        if prepared.options.parallel._has_several_groups:
            model.generate = types.MethodType(lockstep.generate, model)
    return model


def uninstall(model: Any) -> Any:
    """Give a model whose originals are all there its own forward back."""
    model.forward = vars(model).pop("_tensorcast").__wrapped__
    for name in "_prepare_cache_for_generation", "_valid_auto_compile_criteria", "create_masks_for_generate":
        vars(model).pop(name, None)
    if getattr(vars(model).get("generate"), "__func__", None) is lockstep.generate:
        del model.generate
    return model


def prepare(model: Any, *, example_inputs: Sequence[Any] | None = None, **options: Any) -> Any:
    """Make the model's `forward` and `generate` run compiled, without gradients. Takes the backend's options.

    Weights that are quantized or sharded are packed and their originals freed: now for a model of token ids or with
    `example_inputs`, and otherwise at the first call.
    """
    if not isinstance(model, nn.Module):
        raise TensorcastError(
            f"prepare takes a torch.nn.Module, not a {type(model).__name__}; torch.compile takes functions"
        )
    settings = check_options(options)
    if any(tensor.is_meta for tensor in model.parameters()):
        raise TensorcastError(
            "this model's weights are on the meta device, or an earlier prepare() freed them; load it again"
        )
    earlier = getattr(model, "_tensorcast", None)
    prepared = Prepared(model, earlier.__wrapped__ if earlier else model.forward, settings)
    example = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
    check_globs(model, settings)
    if settings.parallel.world_size > 1 and not settings.shards:
        groups.check_world(settings.parallel)
    if settings.quant and settings.quant.needs_calibration:
        if not example:
            raise TensorcastError("static activations are calibrated on example_inputs; pass some typical ones")
        calibrate(model, prepared.__wrapped__, example, settings.quant)
    if not prepared.planned and (example := example or example_inputs_of(model)):
        prepared.plan(example, {})
    return install(prepared)


def packed_weight(model: Any, module: str) -> tuple[Scheme, Packed] | None:
    """How a linear, or a stack of experts, is quantized, whether its original has been freed or not."""
    weight = functools.reduce(getattr, module.split("."), model) if module else model
    weight = weight if isinstance(weight, Tensor) else weight.weight
    slots = model._tensorcast.slots if isinstance(weight, Released) else ()
    return store.packed_of(next((slot.stand_in for slot in slots if slot.shown is weight), weight))


def refresh(model: nn.Module | Tensor) -> None:
    """Repack a model's weights, or one weight, after a change that torch does not count: a write through `.data`."""
    if not isinstance(model, nn.Module | Tensor):
        raise TensorcastError(f"refresh takes a torch.nn.Module or a tensor, not a {type(model).__name__}")
    tensors = [model] if isinstance(model, Tensor) else [*model.parameters(), *model.buffers()]
    if any(isinstance(tensor, Released) for tensor in tensors):
        raise TensorcastError("prepare() freed the weights that refresh would repack from; use model.load_state_dict()")
    for tensor in tensors:
        store.repack(tensor, tensor)
