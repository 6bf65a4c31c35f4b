"""`load`: captures a model whose weights are still hollow, and then fills them one tensor at a time."""

import dataclasses
import math
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tensorcast.checkpoints import plan
from tensorcast.checkpoints.experts import read_plain, stored_parts
from tensorcast.checkpoints.names import rename_tensors
from tensorcast.checkpoints.readers import FLOAT_TYPES, is_quantized
from tensorcast.checkpoints.stacks import ExpertStack, stacks_of
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.errors import TensorcastError, first_line, require_choice
from tensorcast.files import find_file, folder_of, read_json
from tensorcast.formats import Scheme
from tensorcast.models.checks import check_globs
from tensorcast.models.configs import build_model, find_config
from tensorcast.models.prepared import Prepared, check_options, example_inputs_of, install, prepare
from tensorcast.options import Options, overrides_declared
from tensorcast.ranks.groups import own_device
from tensorcast.weights import store
from tensorcast.weights.owned import hollow
from tensorcast.weights.packed import Packed
from tensorcast.weights.recipes import Recipe
from tensorcast.weights.released import owners_of

DTYPES = ("bfloat16", "float16", "float32")


def _working_type(dtype: Any, default: Any) -> torch.dtype:
    name = str(default if dtype in (None, "auto") else dtype).removeprefix("torch.")
    require_choice("dtype", name, DTYPES)
    return getattr(torch, name)


def _stored_type(name: str, config: Any, tensors: Tensors) -> Any:
    """The config's type, or where it names none to work in, that of the largest unquantized tensor."""
    fields = read_json(find_file(name, "config.json") or Path(name, "config.json"), "config")
    parts = fields, fields.get("text_config") or {}
    named = any(part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    floats = [entry for entry in tensors.entries.values() if entry.dtype in FLOAT_TYPES]
    if not floats or (named and str(config.dtype).removeprefix("torch.") in DTYPES):
        return config.dtype
    return FLOAT_TYPES[max(floats, key=lambda entry: math.prod(entry.shape)).dtype]


def _device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise TensorcastError(f"cannot use the device {device!r}: {first_line(error)}") from error


def _hollow_model(config: Any, device: torch.device) -> Any:
    """Buffers such as RoPE's frequencies are real. Each parameter has its shape over one element."""
    model = build_model(config, "meta")
    for glob, dtype in model._get_dtype_plan(config.dtype).items():  # such as a router's bias, which stays fp32
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if re.search(glob.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)
    for module in model.modules():
        module._is_hf_initialized = False
        module._buffers |= {n: torch.empty_like(b, device=device) for n, b in module._buffers.items() if b is not None}
    model.initialize_weights()
    for owners in owners_of(model).values():
        old = owners[0][0]._parameters[owners[0][1]]
        new = nn.Parameter(hollow(old.shape, torch.empty(0, dtype=old.dtype, device=device), torch.nan), False)
        for module, name in owners:
            module._parameters[name] = new
    return model


def _untie_stored_head(model: Any, tensors: Tensors) -> None:
    """A config may tie a head that the checkpoint holds quantized, or with values of its own. The tensors decide."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is None or head.weight is not table.weight:
        return
    names, shape = {module: name for name, module in model.named_modules()}, head.weight.shape
    keys = [f"{names[module]}.weight" for module in (head, table)]
    if is_quantized(tensors, names[head]) or (
        all(key in tensors for key in keys)
        and not torch.equal(*(tensors.read(key, *shape, dtype=head.weight.dtype) for key in keys))
    ):
        head.weight = nn.Parameter(hollow(shape, head.weight, torch.nan), False)
        model.config.tie_word_embeddings = False


def _stored_name(tensors: Tensors, names: list[str]) -> str:
    """A tied parameter may be stored under any of its names."""
    name = next((name for name in names if name in tensors), names[0])
    if tensors.entry(name).dtype not in FLOAT_TYPES:
        kind = tensors.entry(name).dtype
        raise tensors.problem(name, f"is {kind}, but only linears, and experts stored as linears, are read quantized")
    return name


def _fill_plain(parameter: nn.Parameter, values: Tensor, name: str, recipes: list[Recipe] | None) -> None:
    """A weight that the model reads through recipes alone stays hollow, and only their results are kept."""
    if recipes:
        store.fetch(values, recipes)
        store.hand_over(values, parameter, name)
    else:
        parameter.data = values


def _fill(
    parameter: nn.Parameter, layer: plan.Stored, scheme: Scheme, transposed: bool, recipes: list[Recipe] | None
) -> None:
    """A weight that the model also reads as it is gets its dequantized values."""
    record = layer.record(scheme, parameter)
    if not recipes:
        values = Packed(**record).dequantize(scheme.weights, parameter.shape[-1 - transposed]).to(parameter.dtype)
        parameter.data = values.mT.contiguous() if transposed else values
    store.give(parameter, record, recipes or ())


def _read_weights(
    prepared: Prepared, tensors: Tensors, stacks: Sequence[ExpertStack], layers: dict[str, plan.Stored],
    schemes: dict[str, Scheme],
) -> None:  # fmt: skip
    model = prepared.model
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    merged = {stack.name: (stack, parts) for stack in stacks if (parts := stored_parts(stack, tensors))}
    whole = [own for own in names.values() if own[0].removesuffix(".weight") not in layers and own[0] not in merged]
    plain = {own[0]: _stored_name(tensors, own) for own in whole}
    transposed = {stack.name for stack in stacks if stack.transposed}
    transposed |= {name for name, module in model.named_modules() if isinstance(module, Conv1D)}
    recipes = prepared.find_recipes(example_inputs_of(model) or (), {}) if prepared.options.repacks_weights else {}
    for name, *_ in names.values():
        parameter, module = model.get_parameter(name), name.removesuffix(".weight")
        if module in layers:
            _fill(parameter, layers[module], schemes[module], module in transposed, recipes.get(name))
        elif name in merged:
            _fill_plain(parameter, read_plain(*merged[name], tensors, parameter), name, recipes.get(name))
        else:
            like: Any = {"dtype": parameter.dtype, "device": parameter.device}
            _fill_plain(parameter, tensors.read(plain[name], *parameter.shape, **like), name, recipes.get(name))
    persistent = set(model.state_dict())
    prepared.release(recipes)
    for name, buffer in model.named_buffers():
        if name in tensors and name in persistent:
            buffer.copy_(tensors.read(name, *buffer.shape))
    prepared.planned = True


def _through_transformers(name: str, label: object, config: Any, device: torch.device, options: dict[str, Any]) -> Any:
    warnings.warn(f"{name} stores tensors that the model merges, so transformers loads it whole first", stacklevel=3)
    try:
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=config.dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise TensorcastError(f"transformers cannot load {name}: {first_line(error)[:240]}") from error
    if missing := problems["missing_keys"]:  # transformers fills these with random values
        raise TensorcastError(f"{label} lacks the tensor {min(missing)}")
    if mismatched := problems["mismatched_keys"]:
        key, found, wanted = min(mismatched)
        raise TensorcastError(f"{label} gives {key} the shape {list(found)}, where the config implies {list(wanted)}")
    return prepare(model.to(device).eval(), **options)


def load(model: str | os.PathLike[str], *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """A prepared causal language model from a Hub id or a folder of safetensors. Takes the backend's options.

    16-bit weights are quantized as `quant` says while they are read, and a quantized checkpoint keeps its codes. The
    defaults are the checkpoint's dtype, and the GPU if there is one: under torchrun, this rank's.
    """
    settings = check_options(options)
    device = _device(own_device() if device is None and settings.parallel.world_size > 1 else device)
    if not isinstance(model, str | os.PathLike):
        raise TensorcastError(f"load takes a Hub id or a folder, not a {type(model).__name__}; prepare takes a model")
    if settings.quant and settings.quant.needs_calibration:
        raise TensorcastError(
            "static activations need calibrating; load the model without quant, then prepare it with example_inputs"
        )
    name = folder_of(model)
    config = find_config(name, built_in=False)
    origin, tensors = os.path.join(name, "config.json"), Tensors(name)
    config.dtype, own = _working_type(dtype, _stored_type(name, config, tensors)), plan.own_section(config, origin)
    declared = vars(config).pop("quantization_config", None)
    vars(config).pop("tensorcast", None)
    built = _hollow_model(config, device)
    stacks = stacks_of(built)
    if not rename_tensors(tensors, built, stacks):
        if declared:
            raise TensorcastError(
                f"{tensors.label} has quantized tensors that the model merges or splits; those are not read"
            )
        return _through_transformers(name, tensors.label, config, device, options)
    _untie_stored_head(built, tensors)
    layers = plan.find_layers(built, stacks, tensors, declared, origin)
    schemes = plan.stored_schemes(layers, own)
    if (layers or (own and settings.quant is None)) and not overrides_declared(options.get("quant")):
        settings = dataclasses.replace(settings, quant=plan.combine(schemes, own, settings.quant))
    _note_cache_scales(declared, settings)
    check_globs(built, settings)
    prepared = Prepared(built, built.forward, settings)
    with torch.no_grad():
        _read_weights(prepared, tensors, stacks, layers, schemes)
    built.name_or_path = name
    if path := find_file(name, "generation_config.json"):
        try:
            built.generation_config = transformers.GenerationConfig.from_dict(read_json(path, "generation config"))
        except (TypeError, ValueError) as error:
            raise TensorcastError(f"{path} is not valid: {first_line(error)}") from error
    return install(prepared)


def _note_cache_scales(declared: Any, settings: Options) -> None:
    if declared and (declared.get("kv_cache_quant_algo") or declared.get("kv_cache_scheme")) and not settings.kv_cache:
        warnings.warn(
            "this checkpoint's KV cache scales are not used; QuantConfig(kv_cache='fp8') finds its own", stacklevel=3
        )
