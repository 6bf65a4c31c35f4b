"""`plan`: checks what the user asks for, and runs the search under a progress bar."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NoReturn, TypeAlias, TypeVar

from tensorcast.config.formats import KV_CACHES
from tensorcast.config.hardware import Hardware, find_hardware
from tensorcast.config.options import cost_options
from tensorcast.config.parallel import MAX_WORLD, ParallelConfig
from tensorcast.config.speculative import METHODS_WITH_MODEL, Speculative, as_speculative
from tensorcast.cost.model.kernels import OURS
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.hf.hub import at_revision
from tensorcast.planner.batches import Limits
from tensorcast.planner.candidates import Candidates, Layouts
from tensorcast.planner.designs import Candidate
from tensorcast.planner.launch.server import ModelNames, name_for_command
from tensorcast.planner.plans import Plans
from tensorcast.planner.precision import Quant, as_quant_config
from tensorcast.planner.question import DEFAULT_MARGIN, Question
from tensorcast.planner.search import Search
from tensorcast.planner.serving import check_scenario
from tensorcast.planner.steps import Scenario
from tensorcast.planner.summary import search_notes
from tensorcast.utils.errors import TensorcastError, require_choice, require_count, require_positive

if TYPE_CHECKING:
    from tqdm import tqdm

MIN_PERCENTILE = 50  # the search starts from the plans that meet the limits on average
MAX_PERCENTILE = 99.9  # a simulation has a few thousand requests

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
    return dataclasses.replace(as_quant_config(quant), kv_cache=kv_cache)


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


def _check_choices(margin: float, percentile: float | None, disaggregate: bool, prefill_layouts: object) -> None:
    if isinstance(margin, bool) or not isinstance(margin, int | float) or not 0 <= margin < 1:
        raise TensorcastError(f"margin is a share of each limit from 0 to below 1, such as 0.1, not {margin!r}")
    if percentile is not None:
        require_positive("percentile", percentile, MAX_PERCENTILE)
        if percentile < MIN_PERCENTILE:
            raise TensorcastError(f"percentile must be from {MIN_PERCENTILE} to {MAX_PERCENTILE}, not {percentile:g}")
    if not isinstance(disaggregate, bool):
        raise TensorcastError(f"disaggregate must be True or False, not {disaggregate!r}")
    if prefill_layouts is not None and not disaggregate:
        raise TensorcastError("a prefill pool's layout is for split serving, so it needs disaggregate too")


def _names(model: object, speculative: Speculative | None) -> ModelNames:
    draft = None
    if speculative is not None and speculative.method in METHODS_WITH_MODEL:
        draft = "DRAFT_MODEL" if speculative.model is None else name_for_command(speculative.model)
    return ModelNames(name_for_command(model), draft)


def _progress_bar(description: str, progress: bool | None) -> "tqdm[NoReturn]":
    from tqdm import tqdm

    hidden = None if progress is None else not progress  # for None, tqdm shows it only in a terminal
    return tqdm(total=0, desc=description, unit=" layouts", leave=False, disable=hidden)


def _traced(
    candidates: Candidates,
    kinds: Sequence[Hardware],
    precisions: Sequence[Quant],
    layouts: Layouts,
    progress: bool | None,
) -> list[Candidate]:
    """Trace every layout under a progress bar. Precisions that come to the same formats are kept once."""
    distinct: dict[object, Candidate] = {}
    with _progress_bar("tracing", progress) as bar:
        for quant in precisions:
            listed = [(gpu, layout) for gpu in kinds for layout in candidates.layouts(gpu, quant, layouts)]
            bar.total = bar.n + len(listed)
            bar.set_description("estimating")
            for gpu, layout in listed:
                if found := candidates.make(gpu, quant, layout):
                    globs = as_quant_config(quant).modules, as_quant_config(quant).exclude
                    distinct.setdefault((gpu.name, layout, found.precision, repr(globs)), found)
                bar.update()
    if not distinct:
        raise TensorcastError(f"no layout works for this model: {candidates.errors[-1]}")
    return list(distinct.values())


def plan(
    model: object,
    *,
    hardware: OneOrMore[str | os.PathLike[str] | Hardware],
    input_len: int,
    output_len: int,
    gpus: int | None = None,
    max_tpot_s: float | None = None,
    max_ttft_s: float | None = None,
    percentile: float | None = None,
    margin: float = DEFAULT_MARGIN,
    request_rate: float | None = None,
    price: float | Mapping[str, float] | None = None,
    quant: OneOrMore[Quant] = None,
    kv_cache: OneOrMore[str | None] = None,
    layouts: OneOrMore[ParallelConfig] | Literal["all"] | None = None,
    disaggregate: bool = False,
    prefill_layouts: OneOrMore[ParallelConfig] | Literal["all"] | None = None,
    cached_len: int = 0,
    speculative: Speculative | str | None = None,
    acceptance: float | None = None,
    memory_fraction: float = 0.95,
    engine: str = OURS,
    prefill_chunk: int | None = None,
    max_batch: int | None = None,
    layers: int | None = None,
    progress: bool | None = None,
    revision: str | None = None,
) -> Plans:
    """Return the ways to serve a model within the limits, best first. docs/planning.md describes the arguments."""
    if gpus is None and request_rate is None:
        raise TensorcastError("a plan needs a number of gpus, or request_rate to find the fewest that keep up")
    if gpus is not None:
        require_count("gpus", gpus, most=MAX_WORLD)
    for name, value in {"max_tpot_s": max_tpot_s, "max_ttft_s": max_ttft_s, "request_rate": request_rate}.items():
        if value is not None:
            require_positive(name, value)
    _check_in_seconds(max_tpot_s)
    _check_choices(margin, percentile, disaggregate, prefill_layouts)
    require_positive("memory_fraction", memory_fraction, 1)
    kinds = list(dict.fromkeys(map(find_hardware, _as_list("hardware", hardware))))
    precisions = _precisions(quant, kv_cache)
    for precision in precisions:
        cost_options({"hardware": kinds[0], "quant": precision, "engine": engine})  # raises before anything is traced
    checked_layouts = _checked_layouts(layouts, gpus, uses_all_gpus=not (request_rate or disaggregate))
    checked_prefills = _checked_layouts(prefill_layouts, gpus, uses_all_gpus=False)
    drafting = as_speculative(speculative)
    scenario = Scenario(
        input_len, output_len, prefill_chunk, max_batch, cached_len, drafting, acceptance, sizes_cache=True
    )
    check_scenario(scenario)
    tpot_limit = max_tpot_s if output_len > 1 else None  # a single output token has no time per output token
    model = at_revision(model, revision)
    question = Question(
        names=_names(model, drafting),
        engine=engine,
        scenario=scenario,
        hardware=tuple(gpu.name for gpu in kinds),
        gpus=gpus,
        request_rate=request_rate,
        limits=Limits(tpot_limit or math.inf, max_ttft_s or math.inf),
        percentile=percentile,
        margin=margin,
        prices=_prices(price, kinds),
        memory_fraction=memory_fraction,
        disaggregate=disaggregate,
    )

    candidates = Candidates(question, ModelSpec.find(model, layers, None))
    mains = _traced(candidates, kinds, precisions, checked_layouts, progress)
    prefills: list[Candidate] = []
    if disaggregate and engine != OURS and output_len > 1:
        prefills = _traced(candidates, kinds, precisions, checked_prefills, progress) if checked_prefills else mains
    search = Search(question, mains, prefills)
    with _progress_bar("simulating", percentile is not None and progress) as bar:
        found = search.run(on_simulated=bar.update)
    return Plans(found, question, search_notes(found, question, candidates.errors, search.binding_limit))
