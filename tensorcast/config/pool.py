"""The prefill pool of split (disaggregated) serving. Nothing here imports torch."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from tensorcast.config.hardware import find_hardware
from tensorcast.config.options import QuantConfig
from tensorcast.config.parallel import ParallelConfig
from tensorcast.utils.errors import TensorcastError, require_count

MAX_WORKERS = 2**20


@dataclass(frozen=True)
class Pool:
    """Workers that only prefill, each with the layout `parallel`. What is None is as in the decode pool."""

    parallel: ParallelConfig | None = None
    workers: int = 1
    _: KW_ONLY
    batch: int | None = None  # the most prompts in one step of a data-parallel rank; by default as many as fill a chunk
    hardware: Any = field(default=None, repr=False)  # a name, a path or a Hardware, and kept as a Hardware or None
    quant: QuantConfig | str | None = None
    prefill_chunk: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.parallel, ParallelConfig | None):
            raise TensorcastError(f"a pool's layout must be a tensorcast.ParallelConfig, not {self.parallel!r}")
        require_count("a pool's workers", self.workers, most=MAX_WORKERS)
        for name in "batch", "prefill_chunk":
            if getattr(self, name) is not None:
                require_count(f"a pool's {name}", getattr(self, name))
        if self.hardware is not None:
            object.__setattr__(self, "hardware", find_hardware(self.hardware))
        if not isinstance(self.quant, QuantConfig):
            QuantConfig(self.quant)  # this checks the name
