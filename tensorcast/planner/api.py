"""`plan`: checks what the user asks for, and runs the search under a progress bar."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

from tensorcast.config.formats import KV_CACHES
from tensorcast.config.hardware import Hardware, find_hardware
from tensorcast.config.options import QuantConfig, cost_options
from tensorcast.config.parallel import MAX_WORLD, ParallelConfig
from tensorcast.cost.model.kernels import OURS
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.hf.hub import at_revision
from tensorcast.planner.batches import Limits
from tensorcast.planner.commands import Quant, name_for_command
from tensorcast.planner.plans import Plans
from tensorcast.planner.search import Layouts, Search
from tensorcast.planner.serving import check_scenario
from tensorcast.planner.steps import Scenario
from tensorcast.utils.errors import TensorcastError, require_choice, require_count, require_positive

T = TypeVar("T")
OneOrMore: TypeAlias = T | list[T] | tuple[T, ...]


def _as_list(name: str, value: OneOrMore[T]) -> list[T]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values:
        raise TensorcastError(f"{name} is an empty list; give one or more")
    return values


def _with_kv_cache(quant: Quant, kv_cache: str | None) -> Quant:
    require_choice("kv_cache", kv_cache or "auto", ("auto", *KV_CACHES))
    if kv_cache in (None, "auto"):
        return quant
    config = quant if isinstance(quant, QuantConfig) else QuantConfig(quant)
    return dataclasses.replace(config, kv_cache=kv_cache)


def _precisions(quant: OneOrMore[Quant], kv_cache: OneOrMore[str | None]) -> list[Quant]:
    """List the distinct combinations of a scheme and a KV cache dtype."""
    precisions: list[Quant] = []
    for scheme in _as_list("quant", quant):
        for cache in _as_list("kv_cache", kv_cache):
            precision = _with_kv_cache(scheme, cache)
            if precision not in precisions:
                precisions.append(precision)
    return precisions


def _prices(price: float | Mapping[str, float] | None, gpus: Sequence[Hardware]) -> dict[str, float]:
    """Return the hourly price of each kind of GPU by its name, or nothing if no price is given."""
    names = [gpu.name for gpu in gpus]
    if len(set(names)) < len(names):
        raise TensorcastError(f"the GPUs to compare need different names, not {', '.join(names)}")
    if price is None:
        return {}
    if not isinstance(price, Mapping):
        if len(gpus) > 1:
            raise TensorcastError(f"price needs a number for each of {', '.join(names)}")
        price = {names[0]: price}
    given = {str(name).lower(): value for name, value in price.items()}
    for name in names:
        if name.lower() not in given:
            raise TensorcastError(f"there is no price for one {name}")
        require_positive(f"the price of an hour on one {name}", given[name.lower()])
    return {name: given[name.lower()] for name in names}


def _checked_layouts(
    layouts: OneOrMore[ParallelConfig] | Literal["all"] | None, gpus: int | None, uses_all_gpus: bool
) -> Layouts:
    if layouts is None or layouts == "all":
        return layouts
    listed = _as_list("layouts", layouts)
    for layout in listed:
        if not isinstance(layout, ParallelConfig):
            raise TensorcastError(f"layouts takes 'all' or a list of tensorcast.ParallelConfig, not {layout!r}")
        if gpus and (uses_all_gpus or layout.replica_size > gpus):
            dataclasses.replace(layout, world_size=gpus)  # raises if the layout's sizes do not divide the GPUs
    return listed


def _check_in_seconds(max_tpot_s: float | None) -> None:
    """Raise for a limit that looks as if it was typed in milliseconds, because every plan would meet it."""
    if max_tpot_s is not None and 10 < max_tpot_s <= 1000:
        raise TensorcastError(
            f"max_tpot_s is in seconds, and no token takes {max_tpot_s:g} of them; for {max_tpot_s:g} ms pass "
            f"{max_tpot_s / 1e3:g}, and for no limit leave it out"
        )


def plan(
    model: object,
    *,
    hardware: OneOrMore[str | os.PathLike[str] | Hardware],
    input_len: int,
    output_len: int,
    gpus: int | None = None,
    max_tpot_s: float | None = None,
    max_ttft_s: float | None = None,
    request_rate: float | None = None,
    price: float | Mapping[str, float] | None = None,
    quant: OneOrMore[Quant] = None,
    kv_cache: OneOrMore[str | None] = None,
    layouts: OneOrMore[ParallelConfig] | Literal["all"] | None = None,
    memory_fraction: float = 0.95,
    engine: str = OURS,
    prefill_chunk: int | None = None,
    max_batch: int | None = None,
    layers: int | None = None,
    progress: bool | None = None,
    revision: str | None = None,
) -> Plans:
    """Return the ways to serve a model within the limits, best first. docs/planning.md describes the arguments."""
    from tqdm import tqdm

    if gpus is None and request_rate is None:
        raise TensorcastError("a plan needs a number of gpus, or request_rate to find the fewest that keep up")
    if gpus is not None:
        require_count("gpus", gpus, most=MAX_WORLD)
    for name, value in {"max_tpot_s": max_tpot_s, "max_ttft_s": max_ttft_s, "request_rate": request_rate}.items():
        if value is not None:
            require_positive(name, value)
    _check_in_seconds(max_tpot_s)
    require_positive("memory_fraction", memory_fraction, 1)
    kinds = list(dict.fromkeys(map(find_hardware, _as_list("hardware", hardware))))
    precisions = _precisions(quant, kv_cache)
    for precision in precisions:
        cost_options({"hardware": kinds[0], "quant": precision, "engine": engine})  # raises before anything is traced
    checked_layouts = _checked_layouts(layouts, gpus, uses_all_gpus=not request_rate)
    prices = _prices(price, kinds)
    scenario = Scenario(input_len, output_len, prefill_chunk, max_batch, sizes_cache=True)
    check_scenario(scenario)
    tpot_limit = max_tpot_s if output_len > 1 else None  # a single output token has no time per output token
    model = at_revision(model, revision)
    search = Search(
        model_name=name_for_command(model),
        spec=ModelSpec.find(model, layers, None),
        scenario=scenario,
        limits=Limits(tpot_limit or math.inf, max_ttft_s or math.inf),
        engine=engine,
        gpus=gpus,
        request_rate=request_rate,
        prices=prices,
        memory_fraction=memory_fraction,
    )
    hide_bar = None if progress is None else not progress  # for None, tqdm shows it only in a terminal
    with tqdm(total=0, desc="tracing", unit=" layouts", leave=False, disable=hide_bar) as bar:
        for precision in precisions:
            candidates = [found for gpu in kinds for found in search.candidates(gpu, precision, checked_layouts)]
            bar.total = bar.n + len(candidates)
            bar.set_description("estimating")
            for candidate in candidates:
                search.add(candidate)
                bar.update()
    return search.run()
