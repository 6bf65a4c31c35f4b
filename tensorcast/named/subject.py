"""Which model an estimate is of."""

from typing import Any, NamedTuple

from tensorcast.errors import require_count
from tensorcast.models.fields import find_fields
from tensorcast.options import overrides_declared


class Subject(NamedTuple):
    fields: dict[str, Any]  # of its config
    layers: int | None = None  # the first so many
    unquantized: bool = False  # whatever the config declares

    @classmethod
    def find(cls, model: Any, layers: int | None, quant: Any, revision: str | None = None) -> "Subject":
        if layers is not None:
            require_count("layers", layers)
        return cls(find_fields(model, revision=revision), layers, overrides_declared(quant))
