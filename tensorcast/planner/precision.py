"""Names the number formats that a plan really runs in, whether they come from the checkpoint or from `quant`."""

from typing import NamedTuple

from tensorcast.config.formats import QUANT_DTYPES, SCHEMES
from tensorcast.config.options import QuantConfig
from tensorcast.estimator.model_spec import ModelSpec
from tensorcast.planner.serving_model import ServingModel

Quant = str | QuantConfig | None  # as the backend's `quant` option takes it

UNQUANTIZED = "bf16", "fp32"  # of the cost model's formats, in which bf16 stands for fp16 too
QUANT_SETTINGS = "granularity", "group_size", "symmetric", "static", "head"


class Precision(NamedTuple):
    weights: str  # of the linears, as a scheme's name or a dtype's
    experts: str | None
    kv_cache: str
    details: tuple[str, ...] = ()  # the other quantization settings, so that two different plans never look alike

    def __str__(self) -> str:
        experts = [f"{self.experts} experts"] if self.experts not in (None, self.weights) else []
        cache = [f"{self.kv_cache} KV"] if self.kv_cache != self.weights else []
        return ", ".join([self.weights, *experts, *self.details, *cache])


def as_quant_config(quant: Quant) -> QuantConfig:
    return quant if isinstance(quant, QuantConfig) else QuantConfig(quant)


def _details(config: QuantConfig) -> tuple[str, ...]:
    changed = [name for name in QUANT_SETTINGS if getattr(config, name) != getattr(QuantConfig, name)]
    exceptions = ["with exceptions" if config.scheme else "by module"] if config.globs else []
    return (*exceptions, *(f"{name}={getattr(config, name)}" for name in changed))


def precision_of(model: ServingModel, quant: Quant) -> Precision:
    """Read the formats from a model's graph. The output head and the routers, which stay in 16 bits, do not count."""
    calls = [call for op in model.trace.graph.ops for call in op.work.calls]
    is_fp16 = model.spec.text_field("dtype", "torch_dtype") == "float16"

    def format_of(*kinds: str) -> str | None:
        formats = [call.format for call in calls if call.kind in kinds]
        found = min(formats, key=UNQUANTIZED.__contains__, default=None)
        return "fp16" if found == "bf16" and is_fp16 else found

    weights = format_of("linear") or format_of("gemm") or "bf16"
    kv_cache = model.kv_cache or format_of("attention", "latent_decode") or weights
    return Precision(weights, format_of("experts"), kv_cache, _details(as_quant_config(quant)))


def checkpoint_scheme(spec: ModelSpec) -> str | None:
    """Return the scheme of a quantized checkpoint, "other" if it has none of the usual ones, or None for 16 bits."""
    declared = spec.fields.get("quantization_config")
    if not declared:
        return None
    method = str(declared.get("quant_algo") or declared.get("quant_method")).lower()
    if method == "fp8" and declared.get("weight_block_size"):
        return "fp8_block"
    if method == "awq":
        return "w4a16"
    return method if method in QUANT_DTYPES and method in SCHEMES else "other"
