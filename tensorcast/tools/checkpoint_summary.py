"""Describes a checkpoint that `tensorcast quantize` has written: its size, its schemes, and what was left alone."""

import dataclasses
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate
from torch import nn
from transformers import PreTrainedModel

from tensorcast.checkpoints.layout import Layout
from tensorcast.checkpoints.tensors import EXTRA
from tensorcast.config.options import QuantConfig
from tensorcast.cost.formatting import show_bytes
from tensorcast.utils.module_paths import without_numbers
from tensorcast.weights.adapters import base_model, plain_name
from tensorcast.weights.roles import WeightRole, weight_roles

NOT_A_LINEAR = "only linears and recognized experts are quantized"


class LeftAlone(NamedTuple):
    module: str  # with a star for the layer's number, if there are several
    weights: int
    bytes: int
    reason: str


@dataclasses.dataclass(frozen=True)
class CheckpointSummary:
    folder: str
    bytes: int  # of the files of weights
    original_bytes: int
    schemes: dict[str, int]  # the number of linears in each; an expert's projections count as linears
    left_alone: list[LeftAlone]

    def __str__(self) -> str:
        share = self.bytes / self.original_bytes
        schemes = ", ".join(f"{count} x {name}" for name, count in self.schemes.items())
        lines = [
            f"Wrote {self.folder}",
            f"Size             {show_bytes(self.bytes)}, from {show_bytes(self.original_bytes)} ({share:.0%})",
            f"Linears          {schemes or 'none is quantized'}",
        ]
        rows = [(entry.module, entry.weights, show_bytes(entry.bytes), entry.reason) for entry in self.left_alone]
        if rows:
            lines += ["", tabulate(rows, ("left alone", "weights", "size", "why"), disable_numparse=True)]
        return "\n".join(lines)


def _reason(role: WeightRole, owner: nn.Module, quant: QuantConfig) -> str:
    if isinstance(owner, nn.Embedding):
        return "embeddings stay unquantized" + (", and the head shares this one" if role.head else "")
    scheme = role.scheme(quant)
    return scheme if isinstance(scheme, str) else NOT_A_LINEAR


def _left_alone(model: PreTrainedModel, layout: Layout) -> list[LeftAlone]:
    quant = model._tensorcast.options.quant or QuantConfig()
    quantized = {f"{module}.weight" for module in layout.records} | {stack.name for stack in layout.quantized_stacks}
    roles = weight_roles(model)
    kinds = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and plain_name(name) not in quantized:
            reason = _reason(roles[id(parameter)], model.get_submodule(name.rpartition(".")[0]), quant)
            module = name.removesuffix(".weight")
            kinds[without_numbers(module), reason].append((module, parameter.nbytes))
    entries = []
    for (glob, reason), members in kinds.items():
        modules, sizes = zip(*members, strict=True)
        entries.append(LeftAlone(glob if len(modules) > 1 else modules[0], len(modules), sum(sizes), reason))
    return sorted(entries, key=lambda entry: -entry.bytes)


def summarize(model: PreTrainedModel, folder: str) -> CheckpointSummary:
    """Describe the checkpoint that a prepared model was saved to."""
    model = base_model(model)
    layout = Layout(model)
    path = Path(folder).expanduser()
    files = [*path.glob("model*.safetensors"), *path.glob("adapter_model.safetensors"), *path.glob(EXTRA)]
    return CheckpointSummary(
        folder=folder,
        bytes=sum(file.stat().st_size for file in files),
        original_bytes=sum(parameter.nbytes for parameter in model.parameters()),
        schemes=dict(Counter(record.scheme.name for record in layout.records.values()).most_common()),
        left_alone=_left_alone(model, layout),
    )
