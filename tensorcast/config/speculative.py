"""How speculative decoding drafts its tokens. Nothing here imports torch."""

from dataclasses import dataclass
from typing import Any

from tensorcast.config.parallel import ParallelConfig
from tensorcast.utils.errors import TensorcastError, require_choice, require_count

METHODS = "ngram", "draft", "mtp", "dflash"
METHODS_WITH_MODEL = "draft", "dflash"
MAX_DRAFT_TOKENS = 64


@dataclass(frozen=True)
class Speculative:
    """Each step drafts `tokens` tokens for each request, and the model verifies them at once.

    "ngram" looks them up in the request's own text, and "mtp" uses the model's multi-token prediction layer. "draft"
    runs a smaller `model` once for each token, and "dflash" runs a block-diffusion `model` once for all of them.
    If `adaptive`, the engine drafts fewer tokens, or none, where the cost model expects that to be faster.
    """

    method: str
    tokens: int = 4
    model: Any = None
    adaptive: bool = True

    def __post_init__(self) -> None:
        require_choice("speculative method", self.method, METHODS)
        require_count("the number of draft tokens", self.tokens, most=MAX_DRAFT_TOKENS)
        if not isinstance(self.adaptive, bool):
            raise TensorcastError(f"adaptive must be True or False, not {self.adaptive!r}")
        if self.method == "draft" and self.model is None:
            raise TensorcastError("the speculative method 'draft' needs a draft model: Speculative('draft', model=...)")
        if self.method not in METHODS_WITH_MODEL and self.model is not None:
            raise TensorcastError(f"the speculative method {self.method!r} takes no draft model")


def why_no_speculation(parallel: ParallelConfig) -> str | None:
    """Say why the engine cannot speculate in a layout, or return None if it can."""
    if parallel.pipeline_parallel_size > 1:
        return "speculative decoding does not work in a pipeline, whose first stage would need the last one's tokens"
    if parallel.dp_ranks_share_layers:
        return (
            "speculative decoding does not work where data-parallel ranks share layers, as each would draft at other "
            "times; use tensor parallelism"
        )
    return None


def check_runnable(config: Speculative, parallel: ParallelConfig) -> None:
    """Raise for speculation that can be estimated, but that the engine cannot run."""
    reason = why_no_speculation(parallel)
    if reason is not None:
        raise TensorcastError(reason)
    if config.method == "dflash" and config.model is None:
        raise TensorcastError("the speculative method 'dflash' needs a draft model: Speculative('dflash', model=...)")


def as_speculative(given: object) -> Speculative | None:
    """Return the config for a `speculative` argument, which may also be a method's name."""
    if isinstance(given, str):
        return Speculative(given)
    if not isinstance(given, Speculative | None):
        raise TensorcastError(f"speculative must be a tensorcast.Speculative or a method's name, not {given!r}")
    return given
