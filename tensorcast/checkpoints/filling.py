"""Builds a model whose weights are hollow, and fills them from a checkpoint one tensor at a time."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tensorcast.checkpoints import plan
from tensorcast.checkpoints.experts import read_plain, stored_parts
from tensorcast.checkpoints.readers import FLOAT_TYPES, is_quantized
from tensorcast.checkpoints.stacks import ExpertStack
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.formats import Scheme
from tensorcast.models.configs import build_model
from tensorcast.models.prepared import Prepared, example_inputs_of
from tensorcast.weights import store
from tensorcast.weights.owned import hollow_weight
from tensorcast.weights.packed import Packed
from tensorcast.weights.recipes import Recipe
from tensorcast.weights.released import owners_of


def hollow_model(config: Any, device: torch.device) -> Any:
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
        new = hollow_weight(old.shape, torch.empty(0, dtype=old.dtype, device=device))
        for module, name in owners:
            module._parameters[name] = new
    return model


def untie_stored_head(model: Any, tensors: Tensors) -> None:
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
        head.weight = hollow_weight(shape, head.weight)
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


def read_weights(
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
