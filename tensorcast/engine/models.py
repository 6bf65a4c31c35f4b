"""Checks the model that a user gives to the engine, and finds its step or the reason why it cannot be paged."""

import json

import torch
from transformers import PreTrainedModel

from tensorcast._compat import dynamo
from tensorcast._compat.frames import uncompiled
from tensorcast.config.options import Options
from tensorcast.engine.kept import kept_state
from tensorcast.engine.pageable import Unpageable
from tensorcast.engine.paged_step import PagedStep, current_step, find_step
from tensorcast.engine.user_code import (
    ModelScan,
    describe_interception,
    describe_wrapper,
    overridden_generation_method,
    scan_model,
)
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.introspection import attention_implementation
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.libraries import is_library_module
from tensorcast.weights.adapters import adapter_layers, base_model


def check_model(model: PreTrainedModel, caller: str) -> None:
    """Raise unless this is a transformers model that generates text, or a `PeftModel` around one."""
    if uncompiled(model) is not model:
        raise TensorcastError(f"{caller} compiles the model itself; pass the original, and give its options to prepare")
    base: PreTrainedModel = base_model(model)
    if not (isinstance(base, torch.nn.Module) and hasattr(base, "config") and hasattr(type(base), "generate")):
        raise TensorcastError(
            f"{caller} takes a transformers model that generates text, as tensorcast.load gives, not a "
            f"{type(base).__name__}"
        )
    head = getattr(base, "get_output_embeddings", lambda: None)()
    if isinstance(head, torch.nn.ModuleList):
        raise TensorcastError("this model writes tokens of several codebooks at once, not text; use its own generate")
    if base.device.type == "meta":
        raise TensorcastError("this model's weights are on the meta device; to estimate it, use estimate_serving")


def prepared_for(model: PreTrainedModel) -> Prepared:
    """Return a model's `Prepared`. An unprepared model gets one with the default options, and keeps its `forward`."""
    model = base_model(model)
    if hasattr(model, "_tensorcast"):
        return model._tensorcast
    earlier = getattr(model, "_tensorcast_for_generate", None)
    if earlier is None or earlier.__wrapped__ != model.forward:
        model._tensorcast_for_generate = Prepared(model, model.forward, Options())
    return model._tensorcast_for_generate


def unchanged_step(
    model: PreTrainedModel,
    prepared: Prepared,
    block_size: int,
    takes_images: bool = False,
    hidden_layers: tuple[int, ...] = (),
) -> PagedStep | None:
    """Return the model's step if nothing has changed since it was last found. This takes about a millisecond."""
    if dynamo.is_forced_eager() or describe_wrapper(model) or overridden_generation_method(prepared.model):
        return None
    return current_step(kept_state(prepared).steps, block_size, takes_images, hidden_layers)


def paged_step(
    model: PreTrainedModel,
    prepared: Prepared,
    block_size: int,
    takes_images: bool = False,
    hidden_layers: tuple[int, ...] = (),
) -> PagedStep:
    """Return the step of a model as it is now, or raise `Unpageable`. The caller holds the model's lock."""
    prepared.finish_plan()
    step = unchanged_step(model, prepared, block_size, takes_images, hidden_layers)
    if step is not None:
        return step
    scan = scan_model(prepared.model)
    _unmerge_disabled_adapters(prepared.model, scan)
    reason = describe_interception(prepared.model, scan) or describe_wrapper(model) or _describe_bypassed(prepared)
    if reason is not None:
        raise Unpageable(reason, one_at_a_time=True)
    if dynamo.is_forced_eager():
        raise Unpageable("Dynamo is turned off", one_at_a_time=bool(scan.user_forwards))

    kept = kept_state(prepared)
    key = None if kept.unpageable is None else (takes_images, *_refusal_key(prepared.model, scan))
    if kept.unpageable is None or kept.unpageable[0] != key:
        try:
            step = find_step(prepared, kept.steps, block_size, takes_images=takes_images, hidden_layers=hidden_layers)
        except Unpageable as error:
            refusal = Unpageable(error.reason, error.one_at_a_time)  # without the traceback, which holds the trace
            kept.unpageable = (takes_images, *_refusal_key(prepared.model, scan)), refusal
        else:
            kept.unpageable = None
            return step
    _, refusal = kept.unpageable
    raise Unpageable(refusal.reason, refusal.one_at_a_time)


def _describe_bypassed(prepared: Prepared) -> str | None:
    """Describe code of the user's that sees the model's calls, and would not see the same in a compiled step."""
    if hasattr(prepared.model, "_tensorcast") and prepared.model.forward is not prepared:
        return "its forward was replaced after prepare()"
    modes = [type(mode) for mode in dynamo.function_modes() if not is_library_module(type(mode).__module__)]
    return f"the function mode {modes[0].__name__} is active" if modes else None


def _refusal_key(model: PreTrainedModel, scan: ModelScan) -> tuple[object, ...]:
    """Return what may make a model pageable after all, so that it is not traced in vain at every call."""
    device = model.device
    config = json.dumps(model.config.to_dict(), skipkeys=True, default=lambda value: type(value).__name__)
    attention = attention_implementation(model.config)
    autocast = torch.is_autocast_enabled(device.type)
    return model.dtype, device, model.training, attention, config, autocast, scan.hook_ids, scan.user_forwards


def _unmerge_disabled_adapters(model: PreTrainedModel, scan: ModelScan) -> None:
    """Unmerge the adapters that are merged and disabled. peft would do so inside the step, which is compiled."""
    if any(hasattr(module_class, "merged") for module_class in scan.module_classes):
        for _, layer in adapter_layers(model):
            if getattr(layer, "merged", False) and layer.disable_adapters:
                layer.unmerge()
