"""Which model an estimate is for."""

from typing import Any, NamedTuple

from tensorcast.config.options import QuantConfig, overrides_declared
from tensorcast.hf.fields import find_fields
from tensorcast.utils.errors import require_count

EXPERT_COUNTS = "n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"


class ModelSpec(NamedTuple):
    fields: dict[str, Any]  # of its config.json
    layers: int | None = None  # keep only this many of the first layers
    unquantized: bool = False  # ignore any quantization that the config declares

    @classmethod
    def find(
        cls, model: object, layers: int | None, quant: QuantConfig | str | None, revision: str | None = None
    ) -> "ModelSpec":
        """Look up a Hub id, a folder, a config.json or a transformers config."""
        if layers is not None:
            require_count("layers", layers)
        return cls(find_fields(model, revision=revision), layers, overrides_declared(quant))

    def text_field(self, *names: str) -> Any:
        """Return the first of some fields that the language model's config sets, or None."""
        fields = self.fields | (self.fields.get("text_config") or {})
        return next((fields[name] for name in names if fields.get(name)), None)

    def size(self, *names: str) -> int | None:
        """Return such a field if it is one number for all layers."""
        value = self.text_field(*names)
        return value if isinstance(value, int) else None

    @property
    def num_experts(self) -> int | None:
        return self.size(*EXPERT_COUNTS)
