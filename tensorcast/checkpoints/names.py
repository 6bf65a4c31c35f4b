"""Matches a checkpoint's tensor names to a model's."""

import os
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from tensorcast.checkpoints.tensors import Tensors


def rename_tensors(tensors: Tensors, model: Any) -> bool:
    """Key the tensors by the model's names. False if some must be merged or split, which transformers alone can do."""
    modules = dict(model.named_modules(remove_duplicate=False))
    rules, base = get_model_conversion_mapping(model), f"{model.base_model_prefix}."
    renamed, plain = {}, True
    for key, entry in tensors.entries.items():
        name, converted = key, False
        for rule in rules if key.rpartition(".")[0] not in modules else ():
            new, matched = rule.rename_source_key(name)
            name = new if isinstance(rule, WeightRenaming) else name
            converted |= matched is not None and not isinstance(rule, WeightRenaming)
        spellings = name, base + name, name.replace("language_model.", "", 1)
        found = next((own for own in spellings if os.path.splitext(own)[0] in modules), None)
        renamed[found or name] = entry
        plain &= found is not None or not converted
    tensors.entries = renamed
    return plain
