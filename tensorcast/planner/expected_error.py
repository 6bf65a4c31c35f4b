"""How far a serving estimate may be off, from the errors on measured servers whose model was left out of the fit."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from tensorcast.config.hardware import Hardware
from tensorcast.config.parallel import PARTS, ParallelConfig
from tensorcast.cost.model.fit_selection import built_in_namesake
from tensorcast.cost.model.kernels import OURS
from tensorcast.planner.engine_overheads import fits
from tensorcast.planner.steps import Scenario

COVERAGE = 0.8  # the share of measured servers that a range holds
UNMEASURED_WIDENING = 1.5  # assumed: the power to which a range's factors are raised for what was never measured
OWN_ENGINE = {"gpus": ["h100", "h200"], "features": []}  # what our own engine has been timed with
FEATURES = {
    "TP": "tensor parallelism",
    "DP attention": "data-parallel attention",
    "EP": "expert parallelism",
    "PP": "pipeline parallelism",
    "parts": "layers that are split in groups of other sizes",
    "SP": "sequence parallelism",
    "nodes": "a layout that spans nodes",
    "split": "separate prefill and decode pools",
    "mixed GPUs": "pools of different GPUs",
    "prefix": "cached prefixes",
    "speculation": "speculative decoding",
}


class Range(NamedTuple):
    """The factors on an estimate between which a measurement is expected."""

    low: float
    high: float

    def around(self, estimate: float) -> tuple[float, float]:
        return self.low * estimate, self.high * estimate


class ExpectedError(NamedTuple):
    median: float  # of the time per output token, as a share of it
    tpot: Range
    ttft: Range
    throughput: Range
    unmeasured: tuple[str, ...]  # a sentence for each thing that no measured server had

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()

    def __str__(self) -> str:
        if self.unmeasured:
            return f"about {self.median:.0%} on TPOT; the ranges are widened for what was never measured"
        return f"about {self.median:.0%} on TPOT; the ranges hold {COVERAGE:.0%} of measured servers"


def features_of(layout: ParallelConfig, gpu: Hardware, scenario: Scenario) -> set[str]:
    """Return the keys of FEATURES that one pool has."""
    tp_size = layout.tensor_parallel_size
    has = {
        "TP": tp_size > 1,
        "DP attention": layout.stage_size > tp_size,
        "EP": layout.expert_parallel_size > 1,
        "PP": layout.pipeline_parallel_size > 1,
        "parts": any(getattr(layout, part) != tp_size for part in PARTS),
        "SP": layout.sequence_parallel,
        "nodes": layout.replica_size > gpu.gpus_per_node,
        "prefix": scenario.cached_len > 0,
        "speculation": scenario.speculative is not None,
    }
    return {name for name, present in has.items() if present}


def _unmeasured(engine: str, gpus: Sequence[Hardware], features: Collection[str]) -> Iterator[str]:
    measured = OWN_ENGINE if engine == OURS else fits()["measured"][engine]
    rates = "bandwidth", "bf16", "fp8", "sms"
    for gpu in {gpu.name: gpu for gpu in gpus}.values():
        is_edited = any(getattr(gpu, rate) != getattr(built_in_namesake(gpu), rate) for rate in rates)
        if is_edited or gpu.name not in measured["gpus"]:
            yield f"The engine {engine} was never measured on {'this' if is_edited else 'the'} {gpu.name}."
    missing = [text for name, text in FEATURES.items() if name in features and name not in measured["features"]]
    if missing:
        yield f"The engine {engine} was never measured with {' or '.join(missing)}."


def expected_error(engine: str, gpus: Sequence[Hardware], features: Collection[str]) -> ExpectedError:
    """Return the error to expect of a deployment with these keys of FEATURES."""
    errors = fits()["error"]["split" if "split" in features else "aggregated"]
    unmeasured = tuple(_unmeasured(engine, gpus, features))
    power = UNMEASURED_WIDENING if unmeasured else 1
    ranges = [Range(*(round(factor**power, 2) for factor in errors[name])) for name in ("tpot", "ttft", "throughput")]
    tpot, ttft, throughput = ranges
    return ExpectedError(round(errors["median"] * power, 3), tpot, ttft, throughput, unmeasured)
