"""Checks that a call which was promised a quantized KV cache gets one. Nothing here imports transformers."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeGuard

from torch import Tensor

from tensorcast.graph.report import Report
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.cache_view import placeholder_of
from tensorcast.weights.owned import OwnedCache

if TYPE_CHECKING:
    from transformers import StaticCache


def raise_unquantizable(cause: str, remedy: str = "") -> NoReturn:
    """Raise the error for a call whose KV cache cannot be quantized."""
    remedies = filter(None, (remedy, "prepare or load the model without kv_cache"))
    raise TensorcastError(f"kv_cache cannot be applied, because {cause}; {', or '.join(remedies)}")


def is_cache(value: object) -> bool:
    """Tell whether a value is one of transformers' caches."""
    return hasattr(type(value), "get_seq_length")


def is_owned_cache(value: object) -> "TypeGuard[StaticCache]":
    """Tell whether a value is a cache whose keys and values a prepared model quantizes or shards."""
    return getattr(value, "_tensorcast_owned", False)


def check_caches_are_owned(arguments: Iterable[object]) -> None:
    """Raise if a call's arguments have a cache that the caller made, whose tensors have the model's dtype."""
    for value in arguments:
        if is_cache(value) and not is_owned_cache(value):
            raise_unquantizable(
                f"this call passes a {type(value).__name__}, which holds unquantized keys and values",
                "let generate make the cache (return_dict_in_generate=True returns it for later calls)",
            )


def check_quantized(tensors: Iterable[Tensor], report: Report) -> None:
    """Raise if the graph of `report` left some of an owned cache's keys or values unquantized."""
    for tensor in tensors:
        owned = OwnedCache.of(placeholder_of(tensor))
        if owned and owned.buffers and all(buffer.numel() and buffer.itemsize > 1 for buffer in owned.buffers):
            raise_cache_not_quantized(report)


def raise_cache_not_quantized(report: Report) -> None:
    reasons = [skip.reason for skip in report.skipped if skip.stage == "quantize_cache"]
    cause = reasons[0] if reasons else "its attention is not recognized"
    raise_unquantizable(f"a layer cannot read a quantized cache: {cause}")


def check_caches_are_quantized(arguments: Iterable[object], reports: Sequence[Report]) -> None:
    """Check each owned cache among a call's arguments after that call, until it has passed once."""
    for value in arguments:
        if is_owned_cache(value) and not value.is_checked:
            check_quantized(value.key_value_tensors(), reports[-1])
            value.is_checked = True
