"""Writes a checkpoint's `quantization_config`, which tells transformers, vLLM and `load` how each linear is stored."""

import json
import re
from collections.abc import Iterable

from tensorcast.checkpoints.cache_scales import kv_cache_scheme
from tensorcast.checkpoints.compressed import config_group_for, layout_of
from tensorcast.checkpoints.layout import Layout, linears_in
from tensorcast.checkpoints.misreads import misread_by_transformers, misread_by_vllm
from tensorcast.checkpoints.schemes import Config
from tensorcast.checkpoints.stacks import ExpertStack
from tensorcast.config.formats import SCHEMES, Scheme


def _experts_pattern(layout: Layout, stack: ExpertStack) -> str:
    """Return one pattern for all of a stack's linears, of which a large model has tens of thousands.

    It starts at the list of layers, because vLLM gives a multimodal model another prefix. vLLM also looks up any
    family's experts as gate_proj, up_proj and down_proj.
    """
    first_expert = stack.linears()[0]
    linears = [*first_expert, *map(layout.stored_name, first_expert)]
    paths = {re.sub(r"^.*?(\w+\.\d+\.)", r"\1", name.rsplit(".", 2)[0]) for name in linears}
    names = {name.rpartition(".")[2] for name in linears}
    names |= {"down_proj"} if stack.name.endswith("down_proj") else {"gate_proj", "up_proj"}
    return rf"re:(.*\.)?({'|'.join(map(re.escape, sorted(paths)))})\.\d+\.({'|'.join(sorted(names))})$"


def _both_names(layout: Layout, modules: Iterable[str]) -> list[str]:
    """List modules by the model's names, which transformers matches, and by the stored ones, which vLLM matches."""
    return list(dict.fromkeys(name for module in modules for name in (module, layout.stored_name(module))))


def _ignored(layout: Layout) -> list[str]:
    experts = [_experts_pattern(layout, stack) for stack in layout.plain_stacks]
    return _both_names(layout, layout.plain_matrices()) + experts


def _targets(layout: Layout, modules: list[str], is_only_group: bool) -> list[str]:
    if is_only_group:  # vLLM's head is no Linear, and neither is a router here
        named = [module for module in modules if module == layout.head or layout.records[module].is_private]
        return ["Linear", *_both_names(layout, named)]
    members = set(modules)
    stacks = [stack for stack in layout.quantized_stacks if linears_in(stack)[0] in members]
    experts = {name for stack in stacks for name in linears_in(stack)}
    patterns = [_experts_pattern(layout, stack) for stack in stacks]
    return patterns + _both_names(layout, (module for module in modules if module not in experts))


def _group_for_plain_experts(layout: Layout) -> Config | None:
    """Return an FP8 group for experts that are all unquantized, where transformers needs one to read them.

    It unpacks experts in the format of the group that names them, or else of the first, even if `ignore` lists them.
    Only FP8 lets unquantized weights through.
    """
    stacks = [stack for stack in layout.split_stacks if not layout.is_unfused(stack)]
    first = next(iter(layout.records.values()), None)
    if not stacks or first is None or first.scheme.weights.qdtype == "fp8":
        return None
    return {"targets": [_experts_pattern(layout, stacks[0])], **config_group_for(SCHEMES["fp8_w8a16"], 1, "")}


def _stop_misreaders(layout: Layout, groups: Config) -> None:
    """Make a tool raise an error where it would misread the weights. Neither mark disturbs the other tool or `load`.

    transformers forbids unknown keys in a group, and vLLM forbids a group without weights.
    """
    reason = misread_by_transformers(layout)
    if reason:
        first = groups.setdefault("group_0", {"targets": []})
        first["open_with_tensorcast_load"] = reason
    reason = misread_by_vllm(layout)
    if reason:
        groups["not_for_vllm"] = {"targets": [reason]}


def declare(layout: Layout) -> tuple[Config, dict[str, Scheme]]:
    """Return a layout's `quantization_config`, and the exact scheme of each group.

    An unquantized model with an adapter gets one too, which only stops the tools that would misread it.
    """
    kinds: dict[tuple[Scheme, str], list[str]] = {}
    for module, record in layout.records.items():
        scheme = record.scheme
        unnumbered = scheme._replace(static=None if scheme.static is None else 0)
        arguments = json.dumps(config_group_for(scheme, record.divisor, module))
        kinds.setdefault((unnumbered, arguments), []).append(module)
    groups, schemes = {}, {}
    for index, ((scheme, arguments), modules) in enumerate(kinds.items()):
        groups[f"group_{index}"] = {"targets": _targets(layout, modules, len(kinds) == 1), **json.loads(arguments)}
        schemes[f"group_{index}"] = scheme
    plain_experts = _group_for_plain_experts(layout)
    if plain_experts:
        groups["unquantized_experts"] = plain_experts
    _stop_misreaders(layout, groups)
    formats = {layout_of(scheme) for scheme in schemes.values()} or {"dense"}
    declared: Config = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "ignore": _ignored(layout),
        "config_groups": groups,
    }
    cache = kv_cache_scheme(layout.model)
    if cache:
        declared["kv_cache_scheme"] = cache
    return declared, schemes
