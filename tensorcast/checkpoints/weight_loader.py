"""Builds a model with placeholders for weights, and streams a checkpoint into it one tensor at a time."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.checkpoints.readers import is_quantized
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.checkpoints.weights import StoredWeight
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.loading import build_with_buffers
from tensorcast.hf.prepared import example_inputs_of
from tensorcast.weights.owned import placeholder_weight
from tensorcast.weights.store import WeightStore
from tensorcast.weights.transforms import NO_ROWS, WeightTransform, quantize_weight


def placeholder_model(config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    """Build a model in which each parameter is a placeholder: it has its shape, but only one element of storage."""
    return fill_with_placeholders(build_with_buffers(config, device), device)


def fill_with_placeholders(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Replace each parameter of a model, which is on the meta device, by a placeholder."""
    placeholders = {}  # by the id of the meta parameter, so that tied weights stay tied
    parameters = list(model.named_parameters(remove_duplicate=False))
    for name, parameter in parameters:
        if id(parameter) not in placeholders:
            like = torch.empty(0, dtype=parameter.dtype, device=device)
            placeholders[id(parameter)] = placeholder_weight(parameter.shape, like)
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, placeholders[id(parameter)])
    return model


def untie_stored_head(model: PreTrainedModel, tensors: Tensors) -> None:
    """Untie a head that the checkpoint holds quantized or with values of its own, whatever its config says."""
    head = model.get_output_embeddings()
    table = model.get_input_embeddings()
    if not hasattr(head, "weight") or not hasattr(table, "weight") or head.weight is not table.weight:
        return
    names = {module: name for name, module in model.named_modules()}
    shape = head.weight.shape
    keys = [f"{names[module]}.weight" for module in (head, table)]
    if is_quantized(tensors, names[head]):
        differs = True
    elif is_quantized(tensors, names[table]) or f"{names[table]}.weight_scale" in tensors:
        differs = keys[0] in tensors
    elif all(key in tensors for key in keys):
        differs = not torch.equal(*(tensors.read(key, *shape, dtype=head.weight.dtype) for key in keys))
    else:
        differs = False
    if differs:
        head.weight = placeholder_weight(shape, head.weight)
        model.config.tie_word_embeddings = False


def _fill(
    store: WeightStore, weight: StoredWeight, name: str, transforms: list[WeightTransform], stays_quantized: bool
) -> None:
    """Load one weight. If the model reads only its quantized or sharded form, keep that and leave a placeholder."""
    parameter = weight.parameter
    if transforms == [NO_ROWS]:  # another stage of a pipeline holds it, so this rank does not read it
        store.transform_into(parameter, parameter, transforms, name)
        return
    gets_quantized = any(step.function is quantize_weight for transform in transforms for step in transform)
    if not transforms:
        parameter.data = weight.values()
    if stays_quantized and (gets_quantized or not transforms):
        store.give(parameter, weight.quantized()._asdict(), transforms)
    elif transforms:
        store.transform_into(parameter, weight.values(), transforms, name)


def read_weights(prepared: Prepared, weights: Sequence[StoredWeight], kept: set[str]) -> None:
    """Trace a model of placeholders, and then load its weights. Those named in `kept` stay quantized as stored."""
    model = prepared.model
    names = {id(parameter): name for name, parameter in model.named_parameters()}  # an adapter changes them
    transforms = (
        prepared.find_transforms(example_inputs_of(model) or (), {}) if prepared.options.repacks_weights else {}
    )
    unquantized = {names[id(weight.parameter)]: weight for weight in weights if weight.name not in kept}
    prepared.share_scales(lambda name: unquantized[name].values() if name in unquantized else None)
    for weight in weights:
        name = names[id(weight.parameter)]
        _fill(prepared.store, weight, name, transforms.get(name, []), weight.name in kept)
    prepared.release(transforms)
    prepared.planned = True
