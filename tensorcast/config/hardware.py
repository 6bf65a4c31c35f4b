"""GPUs as data: the `Hardware` record, its file format, and the built-in profiles in cost/profiles."""

import functools
import importlib.util
import json
import os
import re
from dataclasses import MISSING, Field, dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from tensorcast.config.kernel_fits import Fit, checked_fit, is_positive_number
from tensorcast.utils.errors import TensorcastError, require_choice, require_count
from tensorcast.utils.files import read_json, write_text


def _profile_folder() -> Path:
    """Locate the cost package without importing it. In an editable install it is not inside this package's folder."""
    spec = importlib.util.find_spec("tensorcast.cost")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).with_name("profiles")


FOLDER = _profile_folder()
FORMAT_VERSION = 2  # version 1 had no kernels
ASSUMED_NETWORK = 12.5e9  # 100 Gb/s for each GPU, where a profile gives no link between nodes
FASTEST_PCIE = 128e9  # PCIe 6.0 x16; a faster link is a GPU fabric such as NVLink
# These are written only when they are set, so that earlier releases can read a profile that does not use them.
LATER_FIELDS = "capability", "other_variants", "link_to_peer", "runtime_memory"


class Unit(NamedTuple):
    """`least` lies below any GPU's figure, and above any figure that was typed in a datasheet's larger units."""

    name: str
    least: float
    example: str


BYTES_A_SECOND = Unit("bytes a second", 1e7, "450 GB/s is 4.5e11")
OPERATIONS = Unit("operations a second", 1e10, "989 TFLOPS is 9.89e14")
UNITS = {
    "memory": Unit("bytes", 2**20, "80 GiB is 85899345920"),
    "bandwidth": Unit("bytes a second", 1e9, "3,350 GB/s is 3.35e12"),
    "l2": Unit("bytes", 2**18, "50 MiB is 52428800"),
    "workspace": Unit("bytes", 2**17, "64 MiB is 67108864"),
    "runtime_memory": Unit("bytes", 2**20, "2 GiB is 2147483648"),
    "capability": Unit("tenths of a version", 30, "compute capability 9.0 is 90"),
    **dict.fromkeys(("bf16", "fp32", "fp8", "fp4", "int8"), OPERATIONS),
    **dict.fromkeys(("link_in_node", "link_to_peer", "link_between_nodes"), BYTES_A_SECOND),
}


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """One GPU. Rates are dense operations or bytes a second, and None where the GPU has no such tensor core or link."""

    name: str
    capability: int | None = None  # CUDA's compute capability, as 90 for sm90; it decides which of our kernels run
    other_variants: tuple[str, ...] = ()  # words in a device's name that mark a card of this name with other rates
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
    link_to_peer: float | None = None  # where a node is a mesh without a switch: the link between two of its GPUs
    link_between_nodes: float | None = None
    gpus_per_node: int = 8
    workspace: float | None = None  # bytes that cuBLAS holds for a prepared model's two streams
    runtime_memory: float | None = None  # bytes for the driver, the context, loaded kernels and the allocator
    kernels: tuple[Fit, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TensorcastError(f"a hardware profile's name must be text, not {self.name!r}")
        for field in fields(self):
            if field.name not in ("name", "other_variants", "kernels"):
                object.__setattr__(self, field.name, _checked_number(field, getattr(self, field.name)))
        variants = self.other_variants
        if not isinstance(variants, list | tuple) or not all(isinstance(word, str) for word in variants):
            raise TensorcastError(f"other_variants must be a list of words, not {variants!r}")
        if not isinstance(self.kernels, list | tuple):
            raise TensorcastError(f"kernels must be a list, not {self.kernels!r}")
        object.__setattr__(self, "other_variants", tuple(variants))
        object.__setattr__(self, "kernels", tuple(map(checked_fit, self.kernels)))

    def __str__(self) -> str:
        return f"the hardware profile {self.name}, with {len(self.kernels)} fitted kernels"

    def peak_flops(self, tensor_core: str) -> float:
        """Return the rate of one kind of tensor core, such as "fp8". A GPU without it multiplies in bf16."""
        return getattr(self, tensor_core) or self.bf16

    def ranks_in_node(self, ranks: int, stride: int) -> int:
        """Count how many of a group's ranks, which lie `stride` apart, share one node."""
        return min(max(self.gpus_per_node // stride, 1), ranks)

    def link_among(self, ranks: float) -> float:
        """Return the rate at which one of so many GPUs in a node sends to the others. In a mesh, each adds a link."""
        if self.link_to_peer is None:
            return self.link_in_node
        return min(self.link_to_peer * max(ranks - 1, 1), self.link_in_node)

    @property
    def network(self) -> float:
        """The rate at which a GPU sends to other nodes, which is never above the rate within its own."""
        return min(self.link_between_nodes or ASSUMED_NETWORK, self.link_in_node)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the profile as JSON, with one line for each field and for each fit."""
        lines = [f'  "version": {FORMAT_VERSION},']
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name != "kernels" and (value or field.name not in LATER_FIELDS):
                lines.append(f'  "{field.name}": {json.dumps(value)},')
        fits = [json.dumps(fit._asdict() | {"parameters": dict(fit.parameters)}) for fit in self.kernels]
        lines.append('  "kernels": [' + ",".join(f"\n    {fit}" for fit in fits))
        write_text(path, "\n".join(["{", *lines, "  ]", "}", ""]))


def _checked_number(field: Field[object], value: object) -> object:
    """Return the value of a numeric field, as an int where the field is one."""
    if value is None and field.default is None:
        return None
    unit = UNITS.get(field.name)
    if unit and is_positive_number(value) and value < unit.least:
        raise TensorcastError(f"{field.name} is in {unit.name}, and no GPU has as few as {value!r}; {unit.example}")
    if field.type in (int, int | None):
        if isinstance(value, float) and value.is_integer():  # as in 80e9
            value = int(value)
        require_count(field.name, value)
    elif not is_positive_number(value):
        raise TensorcastError(f"{field.name} must be a positive number, not {value!r}")
    return value


def _read_profile(path: Path) -> Hardware:
    values = read_json(path, "hardware profile")
    for key in values:
        if key.strip().lower() == "version":  # so that a misspelled key is not reported as a missing version
            require_choice(f"field in {path}:", key, ["version"])
    version = values.pop("version", None)
    if version not in range(1, FORMAT_VERSION + 1):
        raise TensorcastError(
            f"{path} has format version {version!r}; this release reads versions 1 to {FORMAT_VERSION}"
        )
    for key in values:
        require_choice(f"field in {path}:", key, [field.name for field in fields(Hardware)])
    missing = [field.name for field in fields(Hardware) if field.default is MISSING and field.name not in values]
    if missing:
        raise TensorcastError(f"the hardware profile {path} lacks {', '.join(missing)}")
    try:
        return Hardware(**values)
    except TensorcastError as error:
        raise TensorcastError(f"in the hardware profile {path}, {error}") from error


def _listing_order(path: Path) -> tuple[bool, bool, float, str]:
    """Sort CUDA GPUs with NVLink first, then CUDA cards on PCIe, then the rest, each by memory bandwidth."""
    values = json.loads(path.read_bytes())
    return "capability" not in values, values["link_in_node"] <= FASTEST_PCIE, values["bandwidth"], path.stem


@functools.cache
def built_in_names() -> tuple[str, ...]:
    """Return the names of the built-in profiles, which are the files in FOLDER."""
    return tuple(path.stem for path in sorted(FOLDER.glob("*.json"), key=_listing_order))


@functools.cache
def _built_in(name: str) -> Hardware:
    return _read_profile(FOLDER / f"{name}.json")


def name_of_card(device_name: str) -> str | None:
    """Return the name of the built-in profile for a device name that CUDA reports, or None if there is none."""
    words = device_name.lower().replace("-", " ").split()
    # "RTX 4090" is the profile rtx4090, and "RTX PRO 6000" is rtxpro6000.
    joined_words = ["".join(words[start : start + count]) for count in (2, 3) for start in range(len(words))]
    for name in built_in_names():
        if name in (*words, *joined_words) and set(words).isdisjoint(_built_in(name).other_variants):
            return name
    return None


def nearest_profile(device_name: str, capability: int, memory: int) -> Hardware:
    """Return a card's built-in profile. A card without one gets that of the nearest capability, with its memory."""
    name = name_of_card(device_name)
    if name is not None:
        return _built_in(name)

    def distance(gpu: Hardware) -> tuple[int, bool, int]:
        return abs((gpu.capability or 0) - capability), not gpu.kernels, abs(gpu.memory - memory)

    return replace(min(map(_built_in, built_in_names()), key=distance), memory=memory)


def find_hardware(wanted: object) -> Hardware:
    """Return a profile, given its name, its file or the profile itself."""
    if isinstance(wanted, Hardware):
        return wanted
    names = built_in_names()
    if wanted is None:
        raise TensorcastError(f"an estimate needs hardware: a profile's file, or one of {', '.join(names)}")
    name = str(wanted).strip().lower()
    for spelling in name, re.sub(r"[ _-]", "", name):  # as in "RTX PRO 6000"
        if spelling in names:
            return _built_in(spelling)
    path = os.fspath(wanted) if isinstance(wanted, os.PathLike) else str(wanted)
    is_file = isinstance(wanted, os.PathLike) or name.endswith(".json") or os.path.isfile(path)
    if not is_file:
        require_choice("hardware", name, names)
    return _read_profile(Path(path))
