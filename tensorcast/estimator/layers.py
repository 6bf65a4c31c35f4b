"""Cuts a model down to one layer of each kind. Layers are of one kind if they are built, set and quantized alike."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.config.options import QuantConfig
from tensorcast.estimator.layer_numbers import branches_on_layer_number, splits_by_layer
from tensorcast.hf.layer_list import (
    find_number_attributes,
    layer_list_path,
    lists_every_layer,
    per_layer_lists,
    weight_names,
)

SETTING_TYPES = bool, int, float, str, tuple, type(None)
LAYER_TYPE_FIELDS = "layer_types", "layers_block_type"


class LayerKinds(NamedTuple):
    """The kind of each layer of the whole model. In the cut model, the module `path`.i stands for those of kind i."""

    path: str = ""
    kinds: tuple[int, ...] = ()

    @property
    def copies(self) -> dict[str, int]:
        """The number of layers that each kept layer stands for, by its module path."""
        return {f"{self.path}.{kind}": self.kinds.count(kind) for kind in dict.fromkeys(self.kinds)}


def _structure(layer: nn.Module, number_attributes: Collection[str]) -> Iterator[object]:
    """Describe each module of a layer by its class, its tensors and its settings, apart from the layer's number."""
    for name, module in layer.named_modules():
        tensors = itertools.chain(
            module.named_parameters(recurse=False, remove_duplicate=False),
            module.named_buffers(recurse=False, remove_duplicate=False),
        )
        settings = [
            (attribute, value)
            for attribute, value in vars(module).items()
            if isinstance(value, SETTING_TYPES) and attribute not in number_attributes
        ]
        shapes = tuple((tensor_name, tensor.shape, tensor.dtype) for tensor_name, tensor in tensors)
        yield name, type(module), shapes, repr(settings)


def _computed_layer_types(config: PreTrainedConfig) -> dict[str, list[str]]:
    """Return the lists of layer types that a config computes from other fields, as Bamba's and Jamba's do."""
    names = [name for name in LAYER_TYPE_FIELDS if isinstance(getattr(type(config), name, None), property)]
    computed = {name: list(getattr(config, name) or ()) for name in names}
    return {name: values for name, values in computed.items() if len(values) == config.num_hidden_layers}


def _first_of_same_kind(
    model: PreTrainedModel, path: str, number_attributes: Collection[str], quant: QuantConfig | None
) -> list[int]:
    """Return, for each layer, the number of the first layer of its kind."""
    config_lists = [values for values in per_layer_lists(model.config).values() if not lists_every_layer(values)]
    config_lists += map(tuple, _computed_layer_types(model.config).values())
    first_with_signature: dict[object, int] = {}
    firsts = []
    for number, layer in enumerate(model.get_submodule(path)):
        structure = tuple(_structure(layer, number_attributes))
        config_entries = tuple(repr(values[number]) for values in config_lists)
        schemes = tuple(map(quant.rule_for, weight_names(layer, f"{path}.{number}"))) if quant else ()
        firsts.append(first_with_signature.setdefault((structure, config_entries, schemes), number))
    return firsts


def _renumbered_quant(quant: QuantConfig, model: PreTrainedModel, path: str, kept: Sequence[int]) -> QuantConfig:
    """Replace a QuantConfig's globs by one rule for each weight, under the numbers that the kept layers will have."""
    rules = {name: quant.rule_for(name) for name in weight_names(model, "") if not name.startswith(f"{path}.")}
    for new_number, old_number in enumerate(kept):
        layer = model.get_submodule(f"{path}.{old_number}")
        new_names = weight_names(layer, f"{path}.{new_number}")
        old_names = weight_names(layer, f"{path}.{old_number}")
        rules |= {new: quant.rule_for(old) for new, old in zip(new_names, old_names, strict=True)}
    return dataclasses.replace(quant, modules={name: rule for name, rule in rules.items() if rule}, exclude=())


def _pin_layer_types(config: PreTrainedConfig, wanted: dict[str, list[str]]) -> None:
    """Give a cut config these layer types, where it would compute others from the layers' new numbers."""
    pinned = {name: layer_types for name, layer_types in wanted.items() if getattr(config, name) != layer_types}
    if pinned:
        config_class = type(config)
        config.__class__ = type(config_class.__name__, (config_class,), {"__module__": config_class.__module__})
        for name, layer_types in pinned.items():
            setattr(type(config), name, layer_types)


def _keep_layers(model: PreTrainedModel, path: str, kept: Sequence[int], number_attributes: Collection[str]) -> None:
    """Drop all other layers from a model and its config, and number the kept ones from 0."""
    layers = nn.ModuleList(model.get_submodule(f"{path}.{number}") for number in kept)
    for number, layer in enumerate(layers):
        for module in layer.modules():
            attributes = vars(module)
            attributes.update({name: number for name in number_attributes if type(attributes.get(name)) is int})
    model.set_submodule(path, layers)
    computed = _computed_layer_types(model.config)
    for name, values in per_layer_lists(model.config).items():
        entries = range(len(kept)) if lists_every_layer(values) else [values[number] for number in kept]
        vars(model.config)[name] = type(values)(entries)
    model.config.num_hidden_layers = len(kept)
    _pin_layer_types(model.config, {name: [values[number] for number in kept] for name, values in computed.items()})


def keep_one_of_each(model: PreTrainedModel, quant: QuantConfig | None) -> tuple[LayerKinds, QuantConfig | None]:
    """Cut a model in place, where that is safe. Return its layers' kinds, and a QuantConfig for the cut model."""
    path = layer_list_path(model, model.config.num_hidden_layers)
    shares_caches = getattr(model.config, "num_kv_shared_layers", 0)  # transformers' caches count those from the end
    if path is None or shares_caches or splits_by_layer(model.get_submodule(path.rpartition(".")[0])):
        return LayerKinds(), quant
    number_attributes = find_number_attributes(model.get_submodule(path))
    firsts = _first_of_same_kind(model, path, number_attributes, quant)
    kept = list(dict.fromkeys(firsts))
    if len(kept) == len(firsts) or branches_on_layer_number(model, path, number_attributes):
        return LayerKinds(), quant
    if quant is not None:
        quant = _renumbered_quant(quant, model, path, kept)
    _keep_layers(model, path, kept, number_attributes)
    return LayerKinds(path, tuple(map(kept.index, firsts))), quant
