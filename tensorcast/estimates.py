"""Estimates in one call: of any module or function, or of one step of a language model that is only named."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorcast import _torch
from tensorcast.backend import get_backend
from tensorcast.cost.results import Estimate, Runtime
from tensorcast.errors import TensorcastError, first_line, require_count
from tensorcast.models.checks import check_effect, check_globs
from tensorcast.models.meta import meta_copies

MAX_TOKENS = 2**32
_more_graphs = _torch.recompile_limit(1024)  # after a graph break, each layer may be a graph of its own


def _cost_backend(options: Mapping[str, Any]) -> Any:
    if options.get("target", "cost") != "cost":
        raise TensorcastError(f"an estimate's target is 'cost', not {options['target']!r}")
    return get_backend(**{**options, "target": "cost"})


def _price(function: Any, args: Any, kwargs: Any, backend: Any, context: int | None) -> Estimate:
    if isinstance(function, torch.nn.Module):
        check_globs(function, backend.options)
    with Runtime(context=context) as runtime, torch.no_grad(), _more_graphs():
        try:
            _torch.compile_afresh(function, backend)(*args, **kwargs)
        except (TensorcastError, _torch.BackendCompilerFailed):
            raise
        except (RuntimeError, NotImplementedError) as error:
            raise TensorcastError(
                f"this cannot run on the meta device ({first_line(error)[:200]}); if it needs tensors' values, "
                "call it on real inputs through get_backend(target='cost') inside a Runtime"
            ) from error
    check_effect(backend.reports, backend.options)
    runtime.hardware = backend.options.hardware
    if len(backend.reports) > 1:
        runtime.notes.append(f"It breaks into {len(backend.reports)} graphs. Work between them is not priced.")
    runtime.notes += _whole_weights(backend.reports)
    return runtime


def _whole_weights(reports: Any) -> list[str]:
    """Names the reasons that leave more than a fifth of the weights unquantized or unsharded."""
    left: dict[tuple[str, str], float] = {}
    total = sum(report.weight_bytes for report in reports) or 1
    for skip in (skip for report in reports for skip in report.skipped):
        left[skip.stage, skip.reason] = left.get((skip.stage, skip.reason), 0) + skip.weight_bytes / total
    return [
        f"The {stage} pass left {share:.0%} of the weights: {why}."
        for (stage, why), share in left.items()
        if share > 0.2
    ]


def estimate(
    function: Callable[..., Any], *args: Any, kwargs: Mapping[str, Any] | None = None, context: int | None = None,
    **options: Any,
) -> Estimate:  # fmt: skip
    """The cost of `function(*args, **kwargs)`, from meta copies of it and them. Takes the backend's options."""
    backend = _cost_backend(options)
    if not callable(function):
        raise TensorcastError(
            f"estimate takes a module or a function, not {function!r}; estimate_step takes a model's name"
        )
    twin, (args, kwargs) = meta_copies(_torch.uncompiled(function), (args, dict(kwargs or {})))
    return _price(twin, args, kwargs, backend, context)


def check_step(batch: int, tokens: int, context: int) -> None:
    require_count("batch", batch)
    require_count("tokens", tokens)
    require_count("context", context, 0)
    if batch * (tokens + context) > MAX_TOKENS or batch * tokens * (tokens + context) > MAX_TOKENS * 2**20:
        raise TensorcastError(f"batch x (tokens + context) may be at most {MAX_TOKENS}, and that times tokens 2**52")


def price_step(config: Any, batch: int, tokens: int, context: int, backend: Any) -> Estimate:
    from tensorcast.models import caches, configs

    model = configs.build_model(config, "meta")
    cache = caches.static_cache(model, batch, context + tokens, owned=backend.options.changes_cache)
    ids = torch.zeros((batch, tokens), dtype=torch.long, device="meta")
    kwargs = {caches.cache_keyword(model): cache, "use_cache": True, "logits_to_keep": 1}
    return _price(model, (ids,), kwargs, backend, context)


def estimate_step(
    model: Any, *, batch: int = 1, tokens: int = 1, context: int = 0, layers: int | None = None, **options: Any
) -> Estimate:
    """One forward pass of a prepared language model: `tokens` new ones for each of `batch` sequences, after `context`.

    `model` is a Hub id, a folder, a config.json or a transformers config. Takes the backend's options.
    """
    backend = _cost_backend(options)
    check_step(batch, tokens, context)
    from tensorcast.models import configs

    config = configs.find_config(model, layers)
    declared = getattr(config, "quantization_config", None)
    result = price_step(config, batch, tokens, context, backend)
    if declared and options.get("quant") is None:
        method = declared.get("quant_method", "some") if isinstance(declared, dict) else "some"
        result.notes.append(
            f"The config declares {method} quantization, which is not read: these figures are for {config.dtype}."
        )
    if (limit := getattr(config, "max_position_embeddings", None)) and context + tokens > limit:
        result.notes.append(f"The config allows {limit} positions, and this step has {context + tokens}.")
    return result
