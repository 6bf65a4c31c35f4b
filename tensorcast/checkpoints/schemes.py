"""Reads the scheme of each linear from a checkpoint's `quantization_config`. No tensor is read here."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tensorcast.checkpoints import auto_round
from tensorcast.checkpoints.matching import Module, Patterns
from tensorcast.checkpoints.quant_fields import SKIP_LISTS, unknown_fields
from tensorcast.checkpoints.zero_points import gptq_format
from tensorcast.config.formats import FP8, INT8, MXFP4, NVFP4, SCHEMES, QuantFormat, Scheme, default_format, fp4_dtype
from tensorcast.utils.errors import TensorcastError, require_choice

Config = dict[str, Any]
STATIC_FP8 = QuantFormat("fp8", 0, 0)
BLOCK_EXPERTS = Scheme(MXFP4)  # how gpt-oss and DeepSeek-V4 store their experts
COMPRESSED_FORMATS = (
    *("dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "fakequant"),
)


class Declared(NamedTuple):
    """What a config says about one quantized module."""

    scheme: Scheme
    bits: int = 8  # of a stored integer code; other widths than 4 and 8 are held in the next of those
    group: str = ""  # the config group that it comes from
    layout: str = ""  # that group's compressed-tensors format


def _size(what: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise TensorcastError(f"{what} must be a positive whole number, not {value!r}")
    return value


def _group_size(what: str, value: object) -> int:
    """Check a group size. Configs write -1 for a whole row, and formats write 0."""
    return 0 if value == -1 else _size(what, value)


def _integer_dtype(bits: object) -> str:
    """Return the narrowest integer dtype that holds codes of so many bits."""
    width = _size("the number of bits", bits)
    if width > 8:
        raise TensorcastError(f"{bits}-bit integers are not read; up to 8 bits are")
    return "int4" if width <= 4 else "int8"


def _fp8(declaration: "Declaration", module: Module) -> Declared:
    """Read the "fp8" method of transformers and vLLM, with block or per-tensor scales."""
    config = declaration.config
    activations = str(config.get("activation_scheme") or "dynamic").lower()
    experts = str(config.get("expert_dtype") or "fp8").lower()
    require_choice("FP8 kind", str(config.get("fmt") or "e4m3").lower(), ("e4m3", "float8_e4m3fn"))
    require_choice("activation_scheme", activations, ("dynamic", "static"))
    require_choice("scale_fmt", config.get("scale_fmt") or "float", ("float", "float32", "ue8m0"))
    require_choice("expert_dtype", experts, ("fp8", "fp4"))
    if module.is_expert and experts == "fp4":
        return Declared(BLOCK_EXPERTS, 4)
    if "Embedding" in module.classes:
        return Declared(Scheme(STATIC_FP8))
    block = config.get("weight_block_size")
    rows, group = (_size("weight_block_size", size) for size in block) if block else (0, 0)
    weights = QuantFormat("fp8", rows, group)
    if activations == "static":
        return Declared(Scheme(weights, STATIC_FP8, static=0))
    return Declared(Scheme(weights, QuantFormat("fp8", 1, weights.group, pow2=config.get("scale_fmt") == "ue8m0")))


def _group_format(args: Config) -> QuantFormat:
    """Read compressed-tensors' QuantizationArgs."""
    bits = args.get("num_bits", 8)
    size = args.get("group_size")
    kind = str(args.get("type", "int")).lower()
    strategy = str(args.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")).lower()
    require_choice("strategy", strategy, ("tensor", "channel", "token", "group", "tensor_group", "block"))
    if strategy == "block":
        height, width = args["block_structure"]
        rows = _size("a block's height", height)
        group = _group_size("the group size", width)
    else:
        rows = 0 if strategy == "tensor" else 1
        group = _group_size("the group size", size) if "group" in strategy else 0
    if kind == "int":
        return QuantFormat(_integer_dtype(bits), rows, group, zeros=not args.get("symmetric", True))
    if (kind, bits) == ("float", 8):
        return QuantFormat("fp8", rows, group, pow2="uint8" in str(args.get("scale_dtype")))
    fp4 = fp4_dtype(group)
    if (kind, bits, rows) == ("float", 4, 1) and fp4 is not None:
        return default_format(fp4)
    raise TensorcastError(f"{bits}-bit {kind} codes with strategy {strategy} and group size {size} are not read")


def _compressed(declaration: "Declaration", module: Module) -> Declared | None:
    """Read a module's config group of compressed-tensors."""
    config = declaration.config
    for key in "sparsity_config", "transform_config":
        if config.get(key) and config[key].get("format") != "dense":
            raise TensorcastError(f"its {key} is not supported")
    name = declaration.group_of(module)
    if name is None:
        return None
    group = config["config_groups"][name]
    layout = group.get("format") or config.get("format") or ""
    if layout:
        require_choice("compressed-tensors format", layout, COMPRESSED_FORMATS)
    if group.get("output_activations"):
        raise TensorcastError("quantized output_activations are not supported")
    inputs = group.get("input_activations")
    activations = _group_format(inputs) if inputs else QuantFormat()
    static = bool(inputs) and inputs.get("dynamic") is not True
    has_many_static_scales = static and activations.rows and not activations.info.has_global_scale
    if inputs and (inputs.get("num_bits", 8) not in (4, 8) or has_many_static_scales):
        raise TensorcastError("activations must have 4 or 8 bits, and static ones a single scale")
    scheme = Scheme(_group_format(group["weights"]), activations, 0 if static else None)
    scheme = scheme._replace(ordered=group["weights"].get("actorder") in (True, "group", "dynamic"))
    return Declared(scheme, group["weights"].get("num_bits", 8), name, layout)


MODELOPT = {
    "FP8": Scheme(STATIC_FP8, STATIC_FP8, static=0),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, FP8),
    "FP8_PB_WO": Scheme(SCHEMES["fp8_block"].weights),
    "W8A8_SQ_PER_CHANNEL": Scheme(INT8, QuantFormat("int8", 0, 0), static=0),
    "NVFP4": Scheme(NVFP4, NVFP4, static=0),
    "NVFP4_AWQ": Scheme(NVFP4, NVFP4, static=0),
    "W4A16_NVFP4": Scheme(NVFP4),
}


def _modelopt(declaration: "Declaration", module: Module) -> Declared | None:
    own = declaration.config
    if own.get("quantized_layers"):
        key = declaration.overrides.best(module)
        if key is None:
            return None
        own = own["quantized_layers"][key]
    elif not own.get("quant_algo"):
        return _compressed(declaration, module)
    algorithm = str(own.get("quant_algo")).upper()
    require_choice("ModelOpt quant_algo", algorithm, MODELOPT)
    return Declared(MODELOPT[algorithm])


def _overridden(declaration: "Declaration", module: Module) -> Config | None:
    """Return a module's GPTQ or AWQ settings. The first `dynamic` pattern that matches changes them, or is "-:"."""
    config = declaration.config
    key = declaration.overrides.best(module)
    if key is None:
        return config
    changes = declaration.changes[key]
    if changes is None or changes.get("bits") in (16, 32):
        return None
    return config | changes


def _gptq(declaration: "Declaration", module: Module) -> Declared | None:
    require_choice("GPTQ checkpoint_format", gptq_format(declaration.config), ("gptq", "gptq_v2"))
    require_choice("pack_dtype", str(declaration.config.get("pack_dtype") or "int32").removeprefix("torch."), ["int32"])
    config = _overridden(declaration, module)
    if config is None:
        return None
    group = _group_size("group_size", config.get("group_size", 128))
    weights = QuantFormat(
        _integer_dtype(config["bits"]), 1, group, zeros=not config.get("sym", True), scale_type="float16"
    )
    return Declared(Scheme(weights, ordered=bool(config.get("desc_act")) and group > 0), config["bits"])


def _awq(declaration: "Declaration", module: Module) -> Declared | None:
    config = _overridden(declaration, module)
    if config is None:
        return None
    layouts = {str(config[key]).lower() for key in ("version", "format", "checkpoint_format") if config.get(key)}
    if layouts - {"gemm"} or config.get("bits", config.get("w_bit")) != 4 or config.get("backend") == "llm-awq":
        raise TensorcastError("AWQ is read in its 4-bit GEMM layout only")
    group = _group_size("group_size", config.get("group_size", config.get("q_group_size", 128)))
    return Declared(Scheme(QuantFormat("int4", 1, group, zeros=True, scale_type="float16")), 4)


def _mxfp4(_: "Declaration", module: Module) -> Declared | None:
    """Read gpt-oss's method, which quantizes only the experts."""
    return Declared(BLOCK_EXPERTS, 4) if module.is_expert else None


METHODS: dict[str, Callable[["Declaration", Module], Declared | None]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}


def _listed(value: str | list[Any] | None) -> list[str]:
    """Flatten a config's list of modules, which may be nested, or be one name."""
    if isinstance(value, str):
        return [value]
    return [name for item in value or () for name in _listed(item)]


def _changes(config: Config) -> dict[str, Config | None]:
    """Return GPTQ's and AWQ's settings for single modules by pattern, with None for those that are left out."""
    changes: dict[str, Config | None] = {}
    for pattern, settings in (config.get("dynamic") or {}).items():
        expression = pattern.removeprefix("-:").removeprefix("+:")
        changes.setdefault(f"re:{expression}", None if pattern.startswith("-:") else dict(settings))
    return changes or dict(config.get("extra_config") or {})


class Declaration:
    """A `quantization_config`, which is asked about one module at a time. `origin` names it in errors."""

    def __init__(self, config: Config, origin: object) -> None:
        self.config = config
        self.origin = origin
        self.method = str(config.get("quant_method")).lower().replace("_", "-")
        if self.method.startswith("modelopt-"):  # vLLM's and SGLang's names add the algorithm
            self.method = "modelopt"
        with self._errors_with_origin():
            if self.method in auto_round.METHOD_NAMES:
                config = self.config = auto_round.as_gptq_or_awq(config)
                self.method = config["quant_method"]
            require_choice("quantization method", self.method, METHODS)
            self.unknown_fields = unknown_fields(config, self.method)
            groups = config.get("config_groups") or {}
            self._groups = self._targets({name: group for name, group in groups.items() if group.get("weights")})
            self._targeted = Patterns(sorted(self._groups))  # compressed-tensors tries them in this order
            inputs_only = {name: group for name, group in groups.items() if self._rounds_inputs_only(group)}
            self._inputs_only = Patterns(self._targets(inputs_only))
            self.changes = _changes(config)
            self.overrides = Patterns(config.get("quantized_layers") or self.changes)
            self._skipped = Patterns(_listed([config.get(key) for key in SKIP_LISTS]))
            blocks = ",".join(_listed(config.get("block_name_to_quantize"))).split(",")
            scopes = _listed(config.get("modules_in_block_to_quantize")), list(filter(None, blocks))
            self._scopes = [Patterns(scope) for scope in scopes if scope]

    @staticmethod
    def _targets(groups: dict[str, Config]) -> dict[str, str]:
        return {target: name for name, group in groups.items() for target in _listed(group.get("targets"))}

    @staticmethod
    def _rounds_inputs_only(group: Config) -> bool:
        return not group.get("weights") and bool(group.get("input_activations") or group.get("output_activations"))

    @contextlib.contextmanager
    def _errors_with_origin(self) -> Iterator[None]:
        try:
            yield
        except TensorcastError as error:
            raise TensorcastError(f"{self.origin}: {error}") from error
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise TensorcastError(f"{self.origin}: its quantization_config is malformed ({error!r})") from error

    def check_fields(self) -> None:
        """Raise for a field that is not read, and not known to be harmless."""
        if self.unknown_fields:
            raise TensorcastError(
                f"{self.origin}: its quantization_config sets {self.unknown_fields[0]}, which is not supported and may "
                "change the model; remove it if it only records how the checkpoint was made"
            )

    def group_of(self, module: Module) -> str | None:
        """Return the name of the config group whose weights a module has."""
        target = self._targeted.best(module)
        return None if target is None else self._groups[target]

    def scheme(self, module: Module) -> Declared | None:
        """Return the scheme that a module has if it is quantized at all, whatever the skip lists say."""
        with self._errors_with_origin():
            found = METHODS[self.method](self, module)
            if found is None and self._inputs_only.names_itself(module) and not self.leaves_out(module):
                raise TensorcastError(f"it quantizes the activations of {module.names[0]} but not its weights")
            return found

    def leaves_out(self, module: Module) -> bool:
        """Tell whether a module is meant to stay unquantized. Where there are tensors, they decide."""
        if self._skipped.best(module):
            return True
        if module.is_head and self.method != "compressed-tensors":
            named = self.config.get("quantized_layers") and self.overrides.best(module)
            return not (named or self.config.get("lm_head"))
        return any(scope.best(module) is None for scope in self._scopes)

    @property
    def quantizes_weights(self) -> bool:
        """Tell whether any weight is quantized. A config may only declare a KV cache, or only stop other tools."""
        grouped = self.method in ("compressed-tensors", "modelopt")
        return not grouped or bool(self._groups or self.config.get("quant_algo"))

    @property
    def kv_cache(self) -> str | None:
        """Return our dtype for the declared KV cache. Floats of fewer bits get FP8, which is our narrowest."""
        declared = self.config.get("kv_cache_scheme") or self.config.get("kv_cache_quant_algo")
        kind = declared.get("type", "int") if isinstance(declared, dict) else declared
        if not declared or str(kind).lower() in ("none", "auto"):
            return None
        return "int8" if str(kind).lower().startswith("int") else "fp8"
