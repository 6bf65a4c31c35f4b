"""The functions that Dynamo traces in a paged step, in place of those of transformers that assume one text in a row.

They build ALiBi's bias, LongRoPE's tables, and the selection of sparse attention's keys. transformers passes them
nothing about the step, so they read it from `traced_steps`. The step is only ever traced, so that list stays empty.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from tensorcast._compat.substitution import Function, ReadArguments, substituting
from tensorcast.hf.long_rope import LongRope, long_rope_modules
from tensorcast.ops.paged import paged_bias
from tensorcast.ops.sparse import top_keys

MODELS = "transformers.models."


class TracedStep:
    """What the substitutes need of the step that is being traced, and which of them it has called."""

    def __init__(self, pages: tuple[object, ...], slots: int, long_rope: LongRope | None, is_long: Tensor) -> None:
        self.pages = pages  # the fields of `Pages`, for the first KV cache group
        self.slots = slots
        self.long_rope = long_rope
        self.is_long = is_long
        self.has_alibi = False
        self.has_rotated = False

    def count_positions(self) -> int:
        """Return how many positions the block tables have room for."""
        return self.pages[0].shape[1] * self.pages[-1]  # type: ignore[attr-defined]

    def by_slot(self, table: Tensor) -> Tensor:
        self.has_alibi = True
        return paged_bias(table, *self.pages, self.slots)


traced_steps: list[TracedStep] = []


@functools.cache
def _alibi_of_mask(build: Function) -> Function:
    def alibi(attention_mask: Tensor, num_heads: int, dtype: torch.dtype) -> Tensor:
        step = traced_steps[-1]
        one_text = torch.ones(1, step.count_positions(), dtype=torch.long, device=attention_mask.device)
        return step.by_slot(build(one_text, num_heads, dtype))  # type: ignore[arg-type]

    return alibi


@functools.cache
def _alibi_of_length(build: Function) -> Function:
    """This bias counts back from the last position, which shifts all of a query's scores alike."""

    def alibi(num_heads: int, sequence_length: int, alibi_bias_max: int = 8, device: object = None) -> Tensor:
        step = traced_steps[-1]
        last_two = build(num_heads=num_heads, sequence_length=2, alibi_bias_max=alibi_bias_max, device=device)
        slopes = last_two[..., 1:] - last_two[..., :1]  # type: ignore[index]
        return step.by_slot(slopes * torch.arange(step.count_positions(), device=slopes.device))

    return alibi


def _long_rope(self: nn.Module, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    step = traced_steps[-1]
    assert step.long_rope is not None
    step.has_rotated = True
    cos, sin = step.long_rope.tables(position_ids, step.is_long[None] != 0)
    return cos.to(x.dtype), sin.to(x.dtype)


def _keep_indexer_keys(keys: Tensor, attention_mask: Tensor, **_: object) -> Tensor:
    """transformers moves the keys of padding to the end here, and a paged step has none."""
    return keys


def _select_indexer_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: object) -> Tensor:
    return top_keys(scores, attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0, budget)


@functools.cache
def _selects_top_keys(select: Callable[..., Tensor]) -> bool:
    """Tell whether a function selects the causal top-k of a sample, given its mask of cumulative token counts."""
    tokens, budget = 6, 3
    with torch.device("cpu"):
        scores = torch.randn(1, tokens, tokens, generator=torch.Generator().manual_seed(0))
        expected = top_keys(scores, torch.ones(1, 1, tokens, tokens, dtype=torch.bool).tril(), budget)
        try:
            return torch.equal(select(scores, torch.arange(tokens + 1)[None], budget).sort()[0], expected.sort()[0])
        except Exception:  # a function of the same name may take anything
            return False


def _has_paged_mask(read_arguments: ReadArguments) -> bool:
    args, kwargs = read_arguments()
    return any(isinstance(value, Tensor) and value.ndim == 4 for value in (*args, *kwargs.values()))


def _find_substitute(function: Function, read_arguments: ReadArguments, *, rotations: set[Function]) -> Function | None:
    """Find a function by its name and its parameters. A substitute's own call of it gets none."""
    if function in rotations:
        return _long_rope
    name = getattr(function, "__name__", "")
    if not ("alibi" in name or "indexer" in name) or not str(function.__module__).startswith(MODELS):
        return None
    parameters = tuple(inspect.signature(function).parameters)
    if parameters == ("attention_mask", "num_heads", "dtype"):
        return _alibi_of_mask(function) if _has_paged_mask(read_arguments) else None
    if parameters == ("num_heads", "sequence_length", "alibi_bias_max", "device"):
        return None if read_arguments()[1].get("sequence_length") == 2 else _alibi_of_length(function)
    if (name, parameters) == ("prepare_indexer_keys", ("keys", "attention_mask", "kwargs")):
        return _keep_indexer_keys
    if (name, parameters) == ("select_indexer_tokens", ("scores", "attention_mask", "budget", "kwargs")):
        return _select_indexer_tokens if _selects_top_keys(function) else None
    return None


def tracing_paged_calls(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return the context in which Dynamo traces a model's paged step."""
    rotations: set[Function] = {type(module).forward for module in long_rope_modules(model)}
    return substituting(functools.partial(_find_substitute, rotations=rotations))
