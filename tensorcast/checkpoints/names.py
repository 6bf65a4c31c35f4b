"""Matches a checkpoint's tensor names to a model's."""

import os
from collections.abc import Sequence
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from tensorcast.checkpoints.stacks import ExpertStack
from tensorcast.checkpoints.tensors import Tensors


def rename_tensors(tensors: Tensors, model: Any, stacks: Sequence[ExpertStack]) -> bool:
    """Key the tensors by the model's names. False if some must be merged or split in a way that transformers alone can.

    Experts keep their own linears' names. Tensors that the model has no place for are passed over.
    """
    experts = [own for stack in stacks for i in range(len(stack.spellings)) for own in stack.parts(i)]
    modules = {name for name, _ in model.named_modules(remove_duplicate=False)}.union(*experts)
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    rules, base = get_model_conversion_mapping(model), f"{model.base_model_prefix}."

    def spellings(name: str) -> tuple[str, ...]:
        return name, base + name, name.replace("language_model.", "", 1)

    renamed, plain = {}, True
    for key, entry in tensors.entries.items():
        name, targets = key, list[str]()
        for rule in rules if key.rpartition(".")[0] not in modules else ():
            new, matched = rule.rename_source_key(name)
            name = new if isinstance(rule, WeightRenaming) else name
            targets += spellings(new) if matched is not None and not isinstance(rule, WeightRenaming) else ()
        found = next((own for own in spellings(name) if os.path.splitext(own)[0] in modules), None)
        renamed[found or name] = entry
        plain &= found is not None or parameters.isdisjoint(targets)
    tensors.entries = renamed
    return plain
