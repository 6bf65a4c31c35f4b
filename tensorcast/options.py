"""What users ask of the backend. Every value is checked when it is set, and nothing here imports torch."""

import fnmatch
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from tensorcast.cost.hardware import Hardware, find_hardware
from tensorcast.errors import TensorcastError, require_choice, require_count
from tensorcast.weights.schemes import SCHEMES

ENGINES = ("tensorcast", "vllm", "sglang", "trtllm")


def _names(what: str, value: Any) -> tuple[str, ...]:
    """One name or several, as a tuple."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if value is not None and not all(isinstance(name, str) for name in names):
        raise TensorcastError(f"{what} takes a name or a list of names, not {value!r}")
    return () if value is None else names


def _require_type(what: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise TensorcastError(f"{what} must be {wanted}, not {value!r}")


def glob_matches(glob: str, module: str) -> bool:
    """A glob names a module, and with it everything inside that module."""
    return fnmatch.fnmatchcase(module, glob) or fnmatch.fnmatchcase(module, f"{glob}.*")


@dataclass(frozen=True)
class QuantConfig:
    """`scheme` for every linear, but the first match in `modules` (glob to scheme) wins, and `exclude` wins over both.

    The output head and routers are quantized only when `modules` matches them.
    """

    scheme: str = "none"
    modules: Any = ()
    exclude: Any = ()

    def __post_init__(self) -> None:
        _require_type("modules", self.modules, (Mapping, tuple), "a dict from module globs to schemes")
        object.__setattr__(self, "modules", tuple(dict(self.modules).items()))
        object.__setattr__(self, "exclude", _names("exclude", self.exclude))
        _names("the keys of modules", self.globs)
        for scheme in (self.scheme, *(scheme for _, scheme in self.modules)):
            require_choice("quantization scheme", scheme, [*SCHEMES, "none"])

    @property
    def globs(self) -> list[str]:
        return [*(glob for glob, _ in self.modules), *self.exclude]

    def named_scheme(self, module: str) -> str | None:
        """The scheme that a glob gives this module, if one matches."""
        rules = [*((glob, "none") for glob in self.exclude), *self.modules]
        return next((scheme for glob, scheme in rules if glob_matches(glob, module)), None)


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    """How the ranks share a model. Ranks beyond one tensor-parallel group hold data-parallel copies.

    `world_size` defaults to the tensor-parallel size, and each part's size to `tensor_parallel_size`.
    """

    world_size: Any = None
    tensor_parallel_size: int = 1
    o_proj_tensor_parallel_size: Any = None
    mlp_tensor_parallel_size: Any = None
    lmhead_tensor_parallel_size: Any = None
    expert_parallel_size: int = 1
    embedding_parallel: str | None = None

    def __post_init__(self) -> None:
        size = self.tensor_parallel_size
        require_count("tensor_parallel_size", size)
        require_count("expert_parallel_size", self.expert_parallel_size)
        parts = [f"{part}_tensor_parallel_size" for part in ("o_proj", "mlp", "lmhead")]
        for name in ("world_size", *parts):
            if getattr(self, name) is None:
                object.__setattr__(self, name, size)
            require_count(name, getattr(self, name))
        if self.world_size % size:
            sizes = ", ".join(str(n) for n in range(1, min(self.world_size, 4096) + 1) if self.world_size % n == 0)
            raise TensorcastError(
                f"tensor_parallel_size {size} does not divide world_size {self.world_size}; sizes that do: {sizes}"
            )
        if self.embedding_parallel is not None:
            require_choice("embedding_parallel", self.embedding_parallel, ("col", "row"))
        for name, works in {
            **dict.fromkeys(parts, size),
            "expert_parallel_size": 1,
            "embedding_parallel": None,
        }.items():
            if getattr(self, name) != works:
                raise TensorcastError(f"{name}={getattr(self, name)!r} is not supported; {works} works")


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that compiling depends on besides the graph. docs/backend.md describes the fields."""

    target: str = "triton"
    quant: Any = None
    parallel: Any = None
    hardware: Any = None
    engine: str = "tensorcast"
    admit: Any = ()
    cuda_graphs: bool = True
    disable: Any = ()
    dump_dir: Any = None

    def __post_init__(self) -> None:
        require_choice("target", self.target, ("triton", "cost"))
        require_choice("engine", self.engine, ENGINES)
        _require_type("cuda_graphs", self.cuda_graphs, bool, "True or False")
        _require_type("parallel", self.parallel, (ParallelConfig, type(None)), "a tensorcast.ParallelConfig")
        _require_type("dump_dir", self.dump_dir, (str, os.PathLike, type(None)), "a folder's path")
        quant = self.quant if self.quant is None or isinstance(self.quant, QuantConfig) else QuantConfig(self.quant)
        hardware: Hardware | None = None
        if self.hardware is not None or self.target == "cost":
            hardware = find_hardware(self.hardware)
        settled = {
            "quant": None if quant == QuantConfig() else quant,
            "parallel": self.parallel or ParallelConfig(),
            "hardware": hardware,
            "admit": _names("admit", self.admit),
            "disable": _names("disable", self.disable),
        }
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        for kind in self.admit:
            require_choice("kind of kernel to admit", kind, ("experimental", "approximate"))

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Options":
        for name in options:
            require_choice("option", name, [field.name for field in fields(cls)])
        return cls(**options)

    @property
    def ranks(self) -> int:
        """The size of a tensor-parallel group."""
        return self.parallel.tensor_parallel_size

    @property
    def repacks_weights(self) -> bool:
        return self.quant is not None or self.ranks > 1
