"""From a checkpoint's `quantization_config` to the scheme of each linear. No tensor is read here."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorcast.errors import TensorcastError, require_choice
from tensorcast.formats import FP8, MXFP4, NVFP4, SCHEMES, Format, Scheme

Config = dict[str, Any]
STATIC_FP8 = Format("fp8", 0, 0)


class Declared(NamedTuple):
    scheme: Scheme
    bits: int = 8  # of a stored integer code; other widths than 4 and 8 are held in the next of those


def _size(what: str, value: Any, whole: bool = False) -> int:
    if whole and value == -1:
        return 0
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise TensorcastError(f"{what} must be a positive whole number, not {value!r}")
    return value


def _integers(bits: Any) -> str:
    if _size("the number of bits", bits) > 8:
        raise TensorcastError(f"{bits}-bit integers are not read; up to 8 bits are")
    return "int4" if bits <= 4 else "int8"


def _fine_grained(config: Config, _: str) -> Declared:
    require_choice("FP8 kind", str(config.get("fmt") or "e4m3").lower(), ("e4m3", "float8_e4m3fn"))
    block = config.get("weight_block_size")
    rows, group = (_size("weight_block_size", size) for size in block) if block else (0, 0)
    weights = Format("fp8", rows, group)
    if str(config.get("activation_scheme")).lower() == "static":
        return Declared(Scheme(weights, STATIC_FP8, static=0))
    return Declared(Scheme(weights, Format("fp8", 1, weights.group, pow2=config.get("scale_fmt") == "ue8m0")))


def _matches(pattern: str, module: str) -> bool:
    return bool(re.match(pattern[3:], module)) if pattern.startswith("re:") else pattern == module


def config_group(config: Config, module: str) -> tuple[str, Config] | None:
    """The group that names a module, or else one that matches it, or else one that takes every linear."""
    groups = (config.get("config_groups") or {}).items()
    tests: list[Callable[[str], bool]] = [module.__eq__, lambda target: _matches(target, module), "Linear".__eq__]
    return next((group for test in tests for group in groups if any(map(test, group[1].get("targets") or ()))), None)


def _group_format(args: Config) -> Format:
    bits, size, kind = args.get("num_bits", 8), args.get("group_size"), str(args.get("type", "int")).lower()
    strategy = str(args.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")).lower()
    require_choice("strategy", strategy, ("tensor", "channel", "token", "group", "tensor_group", "block"))
    rows, group = args["block_structure"] if strategy == "block" else (1, size if "group" in strategy else -1)
    tile = 0 if strategy == "tensor" else _size("a block's height", rows), _size("the group size", group, True)
    if kind == "int":
        return Format(_integers(bits), *tile, zeros=not args.get("symmetric", True))
    if (kind, bits) == ("float", 8):
        return Format("fp8", *tile, pow2="uint8" in str(args.get("scale_dtype")))
    if (kind, bits) == ("float", 4) and tile in ((1, 16), (1, 32)):
        return Format("nvfp4" if tile[1] == 16 else "mxfp4", *tile)
    raise TensorcastError(f"{bits}-bit {kind} codes with strategy {strategy} and group size {size} are not read")


def _compressed(config: Config, module: str) -> Declared | None:
    for key in "sparsity_config", "transform_config":
        if config.get(key) and config[key].get("format") != "dense":
            raise TensorcastError(f"its {key} is not supported")
    _, group = config_group(config, module) or ("", {})
    if not group.get("weights"):
        return None
    if group.get("output_activations"):
        raise TensorcastError("quantized output_activations are not supported")
    inputs: Any = group.get("input_activations")
    activations = _group_format(inputs) if inputs else Format()
    static = bool(inputs) and inputs.get("dynamic") is not True
    if inputs and (
        inputs.get("num_bits", 8) not in (4, 8) or (static and activations.rows and activations.element != "nvfp4")
    ):
        raise TensorcastError("activations must have 4 or 8 bits, and static ones a single scale")
    scheme = Scheme(_group_format(group["weights"]), activations, 0 if static else None)
    return Declared(scheme, group["weights"].get("num_bits", 8))


MODELOPT = {
    "FP8": Scheme(STATIC_FP8, STATIC_FP8, static=0),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, FP8),
    "FP8_PB_WO": Scheme(SCHEMES["fp8_block"].weights),
    "NVFP4": Scheme(NVFP4, NVFP4, static=0),
    "W4A16_NVFP4": Scheme(NVFP4),
}


def _modelopt(config: Config, module: str) -> Declared | None:
    own = config["quantized_layers"].get(module) if config.get("quantized_layers") else config
    if own is None:
        return None
    if not own.get("quant_algo") and own.get("config_groups"):
        return _compressed(own, module)
    algorithm = str(own.get("quant_algo")).upper()
    require_choice("ModelOpt quant_algo", algorithm, MODELOPT)
    return Declared(MODELOPT[algorithm])


def _gptq(config: Config, module: str) -> Declared | None:
    """The first `dynamic` pattern that matches a module leaves it out ("-:") or changes its settings."""
    require_choice("GPTQ checkpoint_format", gptq_format(config), ("gptq", "gptq_v2"))
    for pattern, changes in (config.get("dynamic") or {}).items():
        if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
            if pattern.startswith("-:"):
                return None
            config = config | changes
            break
    group = _size("group_size", config.get("group_size", 128), True)
    weights = Format(_integers(config["bits"]), 1, group, zeros=not config.get("sym", True), scale_type="float16")
    return Declared(Scheme(weights, ordered=bool(config.get("desc_act")) and group > 0), config["bits"])


def gptq_format(config: Config) -> str:
    return str(config.get("checkpoint_format") or config.get("format") or "gptq").lower()


def _awq(config: Config, _: str) -> Declared:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if (version, config.get("bits", config.get("w_bit"))) != ("gemm", 4):
        raise TensorcastError("AWQ is read in its 4-bit GEMM layout only")
    group = _size("group_size", config.get("group_size", config.get("q_group_size", 128)), True)
    return Declared(Scheme(Format("int4", 1, group, zeros=True, scale_type="float16")), 4)


def _mxfp4(_: Config, module: str) -> Declared | None:
    """gpt-oss's, which quantizes experts alone."""
    return Declared(Scheme(MXFP4), 4) if ".experts." in module else None


METHODS: dict[str, Callable[[Config, str], Declared | None]] = {
    "fp8": _fine_grained,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}


def method_of(config: Config) -> str:
    return str(config.get("quant_method")).lower().replace("_", "-")


def declared_scheme(config: Config, module: str, origin: object) -> Declared | None:
    """A module's scheme if it is quantized at all. `origin` names the config in a refusal."""
    try:
        require_choice("quantization method", method_of(config), METHODS)
        return METHODS[method_of(config)](config, module)
    except TensorcastError as error:
        raise TensorcastError(f"{origin}: {error}") from error
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise TensorcastError(f"{origin}: its quantization_config is malformed ({error!r})") from error


def quantizes_cache(config: Config) -> bool:
    return bool(config.get("kv_cache_quant_algo") or config.get("kv_cache_scheme"))


def is_left_out(config: Config, module: str, is_head: bool) -> bool:
    """For when there are no tensors to tell."""
    patterns = [p for key in ("ignore", "modules_to_not_convert", "exclude_modules") for p in config.get(key) or ()]
    named = any(_matches(p, module) or fnmatch.fnmatchcase(f".{module}.", f"*.{p}.*") for p in map(str, patterns))
    return named or (is_head and method_of(config) != "compressed-tensors" and not config.get("lm_head"))
