"""A model's stacks of experts, and the names under which checkpoints store them one expert at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

MERGES = [("MergeModulelist", 0), ("Concatenate", 1)]


@dataclass(frozen=True)
class ExpertStack:
    name: str  # of the parameter
    shape: tuple[int, int, int]  # [E, N, K]
    transposed: bool  # the model holds it as [E, K, N]
    spellings: tuple[tuple[str, ...], ...]  # the linears whose rows make up an expert, with * for its number
    mergeable: bool  # transformers can read it from the linears of the first spelling

    def parts(self, spelling: int = 0) -> list[list[str]]:
        return [[name.replace("*", str(e)) for name in self.spellings[spelling]] for e in range(self.shape[0])]

    def upright(self, held: Tensor) -> Tensor:
        """Between the model's layout and [E, N, K], either way."""
        return held.mT if self.transposed else held


def _merged_from(name: str, rules: list[Any]) -> Iterator[tuple[str, ...]]:
    for rule in rules:
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(rule, "operations", ())]
        target, sources = rule.target_patterns[0], [source.removesuffix("$") for source in rule.source_patterns]
        if steps and steps == MERGES[: len(steps)] and name.endswith(target):
            patterns = tuple(name.removesuffix(target) + source.removesuffix(".weight") for source in sources)
            yield tuple(pattern.replace("\\", "") for pattern in patterns)
            yield patterns  # saved models of format version 1 may have a pattern's backslashes in their names


def _is_upright(up: Any, down: Any) -> bool:
    return up[2] == down[1] and up[1] in (down[2], 2 * down[2])


def stacks_of(model: nn.Module) -> list[ExpertStack]:
    """Experts are a module with two 3-D parameters, of which the second leads back from the first."""
    found, rules = [], None
    for path, module in model.named_modules():
        stacks = {name: x.shape for name, x in module.named_parameters(recurse=False) if x.ndim == 3}
        if len(stacks) != 2 or len({shape[0] for shape in stacks.values()}) != 1:
            continue
        transposed = getattr(module, "is_transposed", not _is_upright(*stacks.values()))
        shapes: Any = {name: (e, k, n) if transposed else (e, n, k) for name, (e, n, k) in stacks.items()}
        if not _is_upright(*shapes.values()):
            continue
        rules = get_model_conversion_mapping(model) if rules is None else rules  # type: ignore[arg-type]
        for name, shape in shapes.items():
            halves = name.startswith("gate_up") and getattr(module, "is_concatenated", True)
            plain = [*[(f"{path}.*.gate_proj", f"{path}.*.up_proj")] * halves, (f"{path}.*.{name}",)]
            merged = list(_merged_from(f"{path}.{name}", rules))
            spellings = tuple(dict.fromkeys([*merged, *plain]))
            mergeable = bool(merged) or type(module).__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION
            found.append(ExpertStack(f"{path}.{name}", shape, transposed, spellings, mergeable))
    return found
