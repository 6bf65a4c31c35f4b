"""GPU architectures as data: which features the kernels may use, and their tuned launch settings.

Each architecture is one JSON file in kernels/tuning, named after its compute capability. docs/kernels.md describes the
format. This module does not import torch, so the cost model reads the same files as the kernels.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent.parent / "kernels" / "tuning"
INTERPRETER_CAPABILITY = 0  # stands for Triton's interpreter, which runs kernels on a CPU

TableRow = Mapping[str, int]


class ExampleGpu(NamedTuple):
    """A GPU of an architecture. Kernels can be compiled for it on a machine that has none."""

    name: str
    sms: int
    shared_memory: int  # bytes that one program may use


class Features(NamedTuple):
    tensor_cores: Sequence[str]  # the operand types narrower than 16 bits that its tensor cores multiply
    fp8_conversion: bool  # it has instructions that convert FP8; otherwise kernels decode the bytes
    dependent_launch: bool  # programmatic dependent launch (PDL): a kernel starts while the previous one ends
    tma_gemm: bool  # the persistent GEMM that loads by TMA is worth using


class Limits(NamedTuple):
    """Tuned values that do not depend on a shape. A step is one `block_k` of a GEMM's mainloop."""

    gemm_max_block_m: int
    split_k_min_steps: int  # the fewest steps that one split of K takes
    split_k_short_steps: int  # up to this many steps a split, one program an SM beats several shorter ones
    split_k_min_fill: float  # the share of the SMs that those programs must then cover
    split_k_max_resident: int  # programs that one SM holds at once
    gemm_tma_min_fill: float  # how full the waves of the largest tile must be to beat cuBLAS
    scan_step_programs_per_sm: int  # in a mixed step, about this many programs take the decodes of a scan in turn
    chunk_scan_programs_per_sm: int  # and this many take its prefills
    attention_max_splits: int  # of the keys
    shared_split_programs_per_sm: int  # the decodes beside prefills are split until they have about this many programs
    shared_max_splits: int  # of one such decode
    attention_combine_values: int  # partial results that one warp combines; more warps would wait for each other
    masked_quantize_programs: int  # about this many programs share the rows


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    gpu: ExampleGpu
    features: Features
    limits: Limits
    tables: Mapping[str, Sequence[TableRow]]


def _read(name: str) -> dict[str, Any]:
    """Read a file, and fill in each feature, limit and table that it leaves to the file that it inherits from."""
    own = json.loads((FOLDER / f"{name}.json").read_bytes())
    inherited = _read(own["inherits"]) if "inherits" in own else {}
    sections = "gpu", "features", "limits", "tables"
    return {section: inherited.get(section, {}) | own.get(section, {}) for section in sections}


@functools.cache
def load_architecture(name: str) -> Architecture:
    data = _read(name)
    gpu = ExampleGpu(**data["gpu"])
    return Architecture(name, gpu, Features(**data["features"]), Limits(**data["limits"]), data["tables"])


@functools.cache
def known_capabilities() -> tuple[int, ...]:
    """Return the compute capabilities that have a file, in ascending order: 90 for sm90.json."""
    return tuple(sorted(int(path.stem.removeprefix("sm")) for path in FOLDER.glob("sm*.json")))


@functools.cache
def find_architecture(capability: int) -> Architecture | None:
    """Return the data for a compute capability, or None if it is older than every file.

    A capability without a file uses the newest file below it, so sm86 uses sm80.json and sm120 uses sm100.json.
    """
    if capability == INTERPRETER_CAPABILITY:
        return load_architecture("interpreter")
    older = [known for known in known_capabilities() if known <= capability]
    return load_architecture(f"sm{older[-1]}") if older else None
