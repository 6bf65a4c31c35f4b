"""GPUs as data: the built-in profiles, and the file format for others."""

import json
import math
import os
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from tensorcast.errors import TensorcastError, require_choice, require_count
from tensorcast.files import read_json, write_text

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One GPU. Rates are dense operations or bytes a second, and None where the GPU has no such unit or link."""

    name: str
    memory: int
    bandwidth: float
    bf16: float
    fp32: float
    fp8: float | None = None
    fp4: float | None = None
    int8: float | None = None
    sms: int
    l2: int
    link_in_node: float  # one direction, for each GPU
    link_between_nodes: float | None = None
    gpus_per_node: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TensorcastError(f"a hardware profile's name must be text, not {self.name!r}")
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if field.type is int:
                whole = int(value) if isinstance(value, float) and value.is_integer() else value  # as in 80e9
                require_count(field.name, whole)
                object.__setattr__(self, field.name, whole)
            elif not (value is None and field.default is None) and not _is_rate(value):
                raise TensorcastError(f"{field.name} must be a positive number, not {value!r}")

    def save(self, path: str | os.PathLike[str]) -> None:
        write_text(path, json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")


def _is_rate(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


# TFLOP/s in bf16, fp32, fp8, fp4 and int8; MiB; TB/s; SMs; MiB of L2; GB/s in a node and between nodes
_DATASHEETS: dict[str, tuple[Any, ...]] = {
    "a100": (312, 19.5, None, None, 624, 81920, 2.039, 108, 40, 300, 25),
    "h100": (989, 67, 1979, None, 1979, 81559, 3.35, 132, 50, 450, 50),
    "h200": (989, 67, 1979, None, 1979, 143771, 4.8, 132, 60, 450, 50),
    "b200": (2250, 75, 4500, 9000, 4500, 183359, 7.7, 148, 126, 900, 100),
    "l40s": (362, 91.6, 733, None, 733, 46068, 0.864, 142, 96, 32, 50),
    "rtx4090": (165, 82.6, 330, None, 661, 24564, 1.008, 128, 72, 32, None),
    "mi300x": (1307, 163.4, 2615, None, 2615, 196608, 5.3, 304, 32, 448, None),
}
_UNITS = {
    "bf16": 1e12, "fp32": 1e12, "fp8": 1e12, "fp4": 1e12, "int8": 1e12, "memory": 2**20, "bandwidth": 1e12, "sms": 1,
    "l2": 2**20, "link_in_node": 1e9, "link_between_nodes": 1e9,
}  # fmt: skip
PROFILES = {
    name: Hardware(name=name, **{key: x and x * unit for (key, unit), x in zip(_UNITS.items(), row, strict=True)})
    for name, row in _DATASHEETS.items()
}


def _read_profile(path: Path) -> Hardware:
    values = read_json(path, "hardware profile")
    version = values.pop("version", None)
    if version != FORMAT_VERSION:
        raise TensorcastError(f"{path} has format version {version!r}; this release reads version {FORMAT_VERSION}")
    for key in values:
        require_choice(f"field in {path}:", key, [field.name for field in fields(Hardware)])
    if missing := [field.name for field in fields(Hardware) if field.default is MISSING and field.name not in values]:
        raise TensorcastError(f"the hardware profile {path} lacks {', '.join(missing)}")
    return Hardware(**values)


def find_hardware(wanted: Any) -> Hardware:
    """A profile, from its name, its file or itself."""
    if isinstance(wanted, Hardware):
        return wanted
    if wanted is None:
        raise TensorcastError(f"an estimate needs hardware: a profile's file, or one of {', '.join(PROFILES)}")
    name = str(wanted).strip().lower()
    if name not in PROFILES and (
        isinstance(wanted, os.PathLike) or name.endswith(".json") or os.path.isfile(str(wanted))
    ):
        return _read_profile(Path(wanted))
    require_choice("hardware", name, PROFILES)
    return PROFILES[name]
