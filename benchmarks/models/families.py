"""The models of the sweep, and how one is built with random weights.

families.json gives each model's layers in the sweep, which include one of each kind. A model without a "config" there
is in tensorcast's catalog. The others are the default config of their type, with those fields changed. "tiny" has the
fields that a tiny model would otherwise lose.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from tensorcast.hf.configs import _first_layers, build_model, find_config

FAMILIES: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
TINY_SHARE = 32  # a tiny model's prompts are this many times shorter


class Model(NamedTuple):
    name: str
    is_whole: bool = False
    is_tiny: bool = False
    layers: int | None = None  # in place of those of the sweep

    def config(self) -> PreTrainedConfig:
        """Return the config in bf16, whatever format the published checkpoint has."""
        family = FAMILIES[self.name]
        if "config" in family:
            config = transformers.AutoConfig.for_model(**family["config"], dtype=torch.bfloat16)
        else:
            config = find_config(self.name)
            vars(config).pop("quantization_config", None)
        if self.is_tiny:
            from benchmarks.breadth.tiny import shrunk  # this imports the tests' helpers

            flags = {name: value for name, value in config.to_diff_dict().items() if type(value) is bool}
            fields = flags | family.get("tiny", {})
            return shrunk(_first_layers(config, family["layers"]), **fields, dtype=torch.bfloat16)
        return config if self.is_whole else _first_layers(config, self.layers or family["layers"])

    def build(self, device: str | None = None) -> PreTrainedModel:
        torch.manual_seed(0)
        model = build_model(self.config(), device or ("cpu" if self.is_tiny else "cuda")).requires_grad_(False)
        model.generation_config.eos_token_id = model.config.eos_token_id = None
        return model

    def weight_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.build("meta").parameters())

    def scaled(self, count: int) -> int:
        return max(count // TINY_SHARE, min(count, 4)) if self.is_tiny else count
