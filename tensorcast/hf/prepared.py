"""`prepare`, which takes over a model's forward calls, its weights and its KV cache, and the functions around it."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor, nn

from tensorcast.compiler.checks import check_globs
from tensorcast.config.formats import Scheme
from tensorcast.config.options import Options
from tensorcast.distributed import groups
from tensorcast.hf.cache_checks import raise_unquantizable
from tensorcast.hf.calibration import calibrate
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.patches import apply_patches, uninstall
from tensorcast.lowering.warmup import start_triton_early
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.adapters import base_model
from tensorcast.weights.freed import FreedParameter
from tensorcast.weights.quantized import QuantizedWeight
from tensorcast.weights.store import invalidate_everywhere

if TYPE_CHECKING:
    from transformers import PreTrainedModel

Model = TypeVar("Model", bound=nn.Module)


def prepare(model: Model, *, example_inputs: Sequence[object] | Tensor | None = None, **options: object) -> Model:
    """Make a model's `forward` and `generate` run compiled, without gradients. It takes the backend's options.

    Weights are quantized or sharded, and their originals freed. That happens now for a model that takes token ids or
    is given `example_inputs`, and otherwise at the first call.
    """
    if not isinstance(model, nn.Module):
        raise TensorcastError(
            f"prepare takes a torch.nn.Module, not a {type(model).__name__}; torch.compile takes functions"
        )
    settings = check_options(options)
    start_triton_early()
    base = base_model(model)
    if finish_interrupted(base, settings):
        return model

    prepared = new_prepared(base, settings)
    example = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
    if settings.quant and settings.quant.needs_calibration:
        if not example:
            raise TensorcastError("static activations are calibrated on example_inputs; pass some typical ones")
        calibrate(base, prepared.__wrapped__, example, settings.quant, prepared.store)
    plan_and_install(prepared, example or (), {})
    return model


def finish_interrupted(model: nn.Module, options: Options) -> bool:
    """Free the weights that an interrupted `prepare` has left, and tell whether there was one."""
    earlier: Prepared | None = vars(model).get("_tensorcast")
    if earlier is None or not earlier.freed.refs or earlier.planned:
        return False
    if earlier.options != options:
        raise TensorcastError(
            "an interrupted prepare() has freed some of this model's weights; prepare it with the same options, "
            "or call it, to finish"
        )
    earlier.finish_plan()
    return True


def new_prepared(model: nn.Module, options: Options) -> Prepared:
    """Check that a model can be prepared with these options, and return its `Prepared`, which is not installed yet."""
    earlier: Prepared | None = vars(model).get("_tensorcast")
    prepared = Prepared(model, earlier.__wrapped__ if earlier else model.forward, options)
    _check_model(prepared)
    return prepared


def plan_and_install(prepared: Prepared, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Transform and free a model's weights as a call with these arguments reads them, and install its `forward`.

    Without arguments, that is done now for a model that takes token ids, and otherwise at the first call.
    """
    try:
        if not prepared.planned:
            args = args if args or kwargs else example_inputs_of(prepared.model) or ()
            if args or kwargs:
                prepared.plan(args, kwargs)
        install(prepared)
    except BaseException:
        if prepared.freed.refs:  # only the prepared forward can run the model now, and its next call frees the rest
            install(prepared)
        raise


def check_options(options: Mapping[str, object]) -> Options:
    """Parse the options of `prepare` or `load`."""
    settings = Options.parse(options)
    if settings.target != "triton":
        raise TensorcastError("a prepared model runs; to estimate one, use tensorcast.estimate or estimate_step")
    return settings


def _check_model(prepared: Prepared) -> None:
    model = prepared.model
    options = prepared.options
    if any(tensor.is_meta for tensor in model.parameters()):
        raise TensorcastError(
            "this model's weights are on the meta device, or an earlier prepare() freed them; load it again"
        )
    check_globs(model, options)
    if prepared.requires_quantized_cache and not _has_transformers_generate(model):
        raise_unquantizable("the quantized cache is made by transformers' generate, which this model does not have")
    if options.parallel.world_size > 1 and not options.shards:
        groups.check_world(options.parallel)


def _has_transformers_generate(model: nn.Module) -> bool:
    return hasattr(model, "_prepare_cache_for_generation")


def example_inputs_of(model: "PreTrainedModel") -> tuple[Tensor] | None:
    """Return inputs with which to capture a model that takes token ids, or None for any other model."""
    takes_ids = getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "device")
    first_parameter = next(iter(inspect.signature(model.forward).parameters), None)
    if not takes_ids or first_parameter != "input_ids":
        return None
    return (torch.zeros((2, 3), dtype=torch.long, device=model.device),)


def install(prepared: Prepared) -> nn.Module:
    """Make `prepared` its model's `forward`, adapt the model's `generate` to it, and return the model."""
    model = prepared.model
    patches: dict[str, object] = {"forward": prepared, "_tensorcast": prepared}
    if _has_transformers_generate(model):
        from tensorcast.hf.generate_patches import (
            generate_patches,  # it imports transformers, which other models do not need
        )

        patches |= generate_patches(model, prepared.options)
    if hasattr(model, "_tensorcast"):
        uninstall(model)
    else:
        model.register_load_state_dict_post_hook(_invalidate_inference_tensors)
    apply_patches(model, patches)
    vars(model).pop("_tensorcast_for_generate", None)  # what `generate` compiled before, and its KV cache
    return model


def _invalidate_inference_tensors(model: nn.Module, _: object) -> None:
    """Mark weights as changed after `load_state_dict`, if they were made in inference mode and so have no version."""
    kept = [parameter for parameter in model.parameters() if not isinstance(parameter, FreedParameter)]
    invalidate_everywhere([parameter for parameter in kept if parameter.is_inference()])


def quantized_weight(model: "PreTrainedModel", module: str) -> tuple[Scheme, QuantizedWeight] | None:
    """Return the scheme and the quantized weight of a prepared model's linear or stack of experts, if it has them."""
    prepared: Prepared = model._tensorcast
    found = functools.reduce(getattr, module.split("."), model) if module else model
    weight = found if isinstance(found, Tensor) else found.weight
    with prepared.lock:
        prepared.finish_plan()
        return prepared.store.quantized_weight_of(prepared.freed.placeholder_for(weight))


def refresh(model: nn.Module | Tensor) -> None:
    """Have a model's weights, or one weight, quantized or sharded again after a partial write that torch misses."""
    if not isinstance(model, nn.Module | Tensor):
        raise TensorcastError(f"refresh takes a torch.nn.Module or a tensor, not a {type(model).__name__}")
    tensors = [model] if isinstance(model, Tensor) else [*model.parameters(), *model.buffers()]
    if any(isinstance(tensor, FreedParameter) for tensor in tensors):
        raise TensorcastError("prepare() freed the weights that refresh would read; use model.load_state_dict()")
    invalidate_everywhere(tensors)
