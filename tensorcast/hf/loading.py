"""The private parts of transformers' weight loading that `load` and `save` use."""

import re
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming, revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from tensorcast.hf.configs import build_model, takes_images

# The operations, with their axes, by which transformers stacks experts' linears and then joins gate and up.
STACKING_OPERATIONS = [("MergeModulelist", 0), ("Concatenate", 1)]


class ConversionRule(Protocol):
    """One rule by which transformers renames, merges, splits or permutes a checkpoint's tensors as it loads them."""

    source_patterns: list[str]
    target_patterns: list[str]

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        """Return the new name, and the pattern that matched or None."""

    def reverse_transform(self) -> "ConversionRule": ...


def conversion_rules(model: nn.Module) -> list[ConversionRule]:
    """Return the rules that transformers applies to a checkpoint of this model. Other modules have none."""
    return get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []


def saving_rules(model: PreTrainedModel) -> list[ConversionRule]:
    """Return the rules that `save_pretrained` applies, which undo those of loading."""
    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule.reverse_transform() for rule in reversed(rules) if not isinstance(rule, PrefixChange)]


def only_renames(rule: ConversionRule) -> bool:
    return isinstance(rule, WeightRenaming)


def in_saved_layout(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert some of a model's tensors to the names and layouts that `save_pretrained` gives them."""
    return revert_weight_conversion(model, tensors)


def stacked_from(parameter: str, rules: list[ConversionRule]) -> Iterator[tuple[str, ...]]:
    """Yield the patterns of the linears that transformers stacks into a parameter of experts, once for each rule."""
    for rule in rules:
        operations = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(rule, "operations", ())]
        target = rule.target_patterns[0]
        if operations and operations == STACKING_OPERATIONS[: len(operations)] and parameter.endswith(target):
            parent = parameter.removesuffix(target)
            yield tuple(parent + source.removesuffix("$").removesuffix(".weight") for source in rule.source_patterns)


def methods_that_unfuse(experts: nn.Module) -> list[str]:
    """List the quantization methods under which transformers replaces a module of experts by real linears."""
    return list(MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts).__name__, {}).get("quantization_methods", ()))


def _patterns_in(model: nn.Module, attribute: str) -> list[re.Pattern[str]]:
    patterns = {pattern for module in model.modules() for pattern in getattr(module, attribute, None) or ()}
    return [re.compile(pattern) for pattern in patterns]


def ignored_keys(model: nn.Module) -> list[re.Pattern[str]]:
    """Return the patterns of the stored tensors that transformers passes over without a warning."""
    return _patterns_in(model, "_keys_to_ignore_on_load_unexpected")


def optional_keys(model: nn.Module) -> list[re.Pattern[str]]:
    """Return the patterns of the tensors that transformers lets a checkpoint lack."""
    return _patterns_in(model, "_keys_to_ignore_on_load_missing")


def commit_of(config: PreTrainedConfig) -> str | None:
    """Return the Hub commit that some releases of `from_pretrained` record in a config."""
    return getattr(config, "_commit_hash", None)


def build_with_buffers(config: PreTrainedConfig, device: torch.device) -> PreTrainedModel:
    """Build a model with its parameters on the meta device and real buffers, such as RoPE's frequencies."""
    model = build_model(config, "meta", AutoModelForImageTextToText if takes_images(config) else AutoModelForCausalLM)
    for glob, dtype in model._get_dtype_plan(config.dtype).items():  # such as a router's bias, which stays fp32
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if re.search(glob.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)
    for module in model.modules():
        module._is_hf_initialized = False
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, torch.empty_like(buffer, device=device))
    model.initialize_weights()
    return model
