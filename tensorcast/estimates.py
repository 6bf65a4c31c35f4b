"""Estimates in one call: of any module or function, or of one step of a language model that is only named."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensorcast import _torch
from tensorcast.backend import get_backend
from tensorcast.cost.results import Estimate, Runtime
from tensorcast.errors import TensorcastError, first_line, require_count
from tensorcast.graph.nodes import op_name, tensors_in
from tensorcast.models.checks import check_effect, check_globs
from tensorcast.models.meta import MetaOperands, meta_copies
from tensorcast.options import QuantConfig

MAX_TOKENS = 2**32
_more_graphs = _torch.recompile_limit(1024)  # after a graph break, each layer may be a graph of its own


def _cost_backend(options: Mapping[str, Any]) -> Any:
    if options.get("target", "cost") != "cost":
        raise TensorcastError(f"an estimate's target is 'cost', not {options['target']!r}")
    return get_backend(**{**options, "target": "cost"})


class _OutsideGraphs(_torch.TorchDispatchMode):
    """Counts the ops that launch work outside a backend's graphs, as all do in a frame that Dynamo skips."""

    def __init__(self, backend: Any) -> None:
        super().__init__()
        self.backend, self.in_graph = backend, False
        self.ops: Counter[str] = Counter()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # under any other mode, Dynamo compiles nothing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.in_graph and _launches_work(func, (args, kwargs), result):
            self.ops[op_name(func)] += 1
        return result

    def compile(self, module: Any, inputs: Any) -> Callable[..., Any]:
        compiled = self.backend(module, inputs)

        def run(*args: Any) -> Any:
            self.in_graph = True
            try:
                return compiled(*args)
            finally:
                self.in_graph = False

        return run


def _launches_work(op: Any, args: Any, result: Any) -> bool:
    """Views and bare allocations do not."""
    given, made = (
        [t for t in tensors_in(value) if t.numel() and t.layout == torch.strided] for value in (args, result)
    )
    if op._schema.is_mutable:
        return bool(given) and torch.Tag.inplace_view not in op.tags
    return "empty" not in op_name(op) and bool(set(map(_torch.storage_id, made)) - set(map(_torch.storage_id, given)))


def _cause(error: BaseException) -> str:
    """Dynamo wraps an op's own error in an account of the call, which is too long to quote."""
    while type(error).__module__.startswith("torch.") and (inner := error.__cause__ or error.__context__):
        error = inner
    while type(error) is RuntimeError and error.__cause__ and first_line(error.__cause__) in str(error):
        error = error.__cause__
    return first_line(error)[:240]


def _price(function: Any, args: Any, kwargs: Any, backend: Any, context: int | None) -> Estimate:
    if isinstance(function, torch.nn.Module):
        check_globs(function, backend.options)
        backend.owner = function
    outside = _OutsideGraphs(backend)
    with Runtime(context=context) as runtime, torch.no_grad(), _more_graphs(), outside:
        try:
            _torch.compile_afresh(function, outside.compile)(*args, **kwargs)
        except (TensorcastError, _torch.BackendCompilerFailed):
            raise
        except Exception as error:
            cause = _cause(error)
            advice = (
                "; if it needs tensors' values, call it on real inputs through get_backend(target='cost') inside a "
                "Runtime"
            )
            on_meta = "meta" in cause.lower() or isinstance(error, NotImplementedError)
            raise TensorcastError(
                f"this cannot run on the meta device ({cause}){advice}" if on_meta else f"the call fails: {cause}"
            ) from error
    check_effect(backend.reports, backend.options)
    runtime.hardware = backend.options.hardware
    runtime.unpriced_ops = sorted(outside.ops)
    if len(backend.reports) > 1:
        runtime.notes.append(f"It breaks into {len(backend.reports)} graphs, and nothing is fused across them.")
    if outside.ops:
        calls = ", ".join(f"{name} x {count}" for name, count in outside.ops.most_common())
        runtime.notes.append(
            f"Dynamo left work outside its graphs, which no time, FLOP or memory figure includes: {calls}. "
            "TORCH_LOGS=graph_breaks shows why."
        )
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

    def attempt() -> Estimate:
        twin, copies = meta_copies(_torch.uncompiled(function), (args, dict(kwargs or {})))
        return _price(twin, copies[0], copies[1], backend, context)

    try:
        return attempt()
    except TensorcastError as error:
        if error.__cause__ is None or "device" not in _cause(error.__cause__).lower():
            raise
    # It may make a tensor without naming a device. This comes second, because such a tensor's values may be read.
    backend = _cost_backend(options)
    with torch.device("meta"), MetaOperands():
        return attempt()


def check_step(batch: int, tokens: int, context: int) -> None:
    require_count("batch", batch)
    require_count("tokens", tokens)
    require_count("context", context, 0)
    if batch * (tokens + context) > MAX_TOKENS or batch * tokens * (tokens + context) > MAX_TOKENS * 2**20:
        raise TensorcastError(f"batch x (tokens + context) may be at most {MAX_TOKENS}, and that times tokens 2**52")


def _with_declared(model: Any, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The backend, under the quantization that the config declares unless the options name a scheme or "none"."""
    from tensorcast.checkpoints.plan import declared_quant

    backend, declared = _cost_backend(options), getattr(model.config, "quantization_config", None)
    asked = backend.options.quant or QuantConfig()
    if not declared or options.get("quant") == "none" or asked != QuantConfig(head=asked.head, kv_cache=asked.kv_cache):
        return backend, []
    try:
        quant = declared_quant(model, "the config", asked)
    except TensorcastError as error:
        return backend, [f"The declared quantization is not priced, so linears count as {model.dtype}; {error}."]
    names = ", ".join(dict.fromkeys(scheme.name for _, scheme in quant.modules)) or "no linear"
    return _cost_backend({**options, "quant": quant}), [
        f"The config quantizes {'to ' * bool(quant.modules)}{names}; quant='none' overrides it."
    ]


def price_step(config: Any, batch: int, tokens: int, context: int, options: Mapping[str, Any]) -> tuple[Estimate, Any]:
    """The estimate, and its graphs' reports."""
    from tensorcast.models import caches, configs

    model = configs.build_model(config, "meta")
    backend, notes = _with_declared(model, options)
    try:
        cache = caches.static_cache(model, batch, context + tokens, owned=backend.options.changes_cache)
        if context:
            caches.start_states(model, cache, batch)
    except Exception as error:
        raise TensorcastError(f"transformers cannot build a static cache for this model: {_cause(error)}") from error
    ids = torch.zeros((batch, tokens), dtype=torch.long, device="meta")
    kwargs = {caches.cache_keyword(model): cache, "use_cache": True, "logits_to_keep": 1}
    result = _price(model, (ids,), kwargs, backend, context)
    result.notes += notes
    return result, backend.reports


def estimate_step(
    model: Any, *, batch: int = 1, tokens: int = 1, context: int = 0, layers: int | None = None, **options: Any
) -> Estimate:
    """One forward pass of a prepared language model: `tokens` new ones for each of `batch` sequences, after `context`.

    `model` is a Hub id, a folder, a config.json or a transformers config. Takes the backend's options.
    """
    _cost_backend(options)
    check_step(batch, tokens, context)
    from tensorcast.models import configs

    config = configs.find_config(model, layers)
    try:
        result, _ = price_step(config, batch, tokens, context, options)
    except TensorcastError as error:
        whole = getattr(configs.find_config(model), "layer_types", None) if layers and error.__cause__ else None
        if lost := [kind for kind in dict.fromkeys(whole or ()) if kind not in config.layer_types]:
            enough = max(map(list(whole or ()).index, lost)) + 1
            raise TensorcastError(
                f"layers={layers} keeps no {' or '.join(lost)} layer, and layers={enough} would; {error}"
            ) from error
        raise
    if (limit := getattr(config, "max_position_embeddings", None)) and context + tokens > limit:
        result.notes.append(f"The config allows {limit} positions, and this step has {context + tokens}.")
    return result
