"""The options of the backend. Every value is checked when it is set, and nothing here imports torch."""

import fnmatch
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tensorcast.config.formats import HEADS, KV_CACHES, SCHEMES, QuantFormat, Scheme
from tensorcast.config.hardware import find_hardware
from tensorcast.config.parallel import ParallelConfig
from tensorcast.utils.errors import TensorcastError, require_choice, require_count

ENGINES = ("tensorcast", "vllm", "sglang", "trtllm")
MAX_GROUP = 2**16  # rows are padded to whole groups while they are quantized
DEFAULT_GROUP = 128
GRANULARITIES = ("tensor", "channel", "group", "block")
# The fields of a QuantConfig that adjust a scheme, each with a test of whether it applies to a scheme.
ADJUSTABLE: dict[str, Callable[[Scheme], bool]] = {
    "granularity": lambda scheme: not scheme.weights.info.group_size,  # some dtypes fix their groups
    "group_size": lambda scheme: not scheme.weights.info.group_size,
    "symmetric": lambda scheme: scheme.weights.info.is_integer,
    "static": lambda scheme: scheme.activations.info.takes_static_scale,
}

# What `QuantConfig.modules` maps a glob to: a scheme's name, a QuantConfig that adjusts one, or a checkpoint's Scheme.
ModuleScheme: TypeAlias = "str | QuantConfig | Scheme"


def _names(what: str, value: object) -> tuple[str, ...]:
    """Return None, one name or several names as a tuple."""
    if value is None:
        return ()
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TensorcastError(f"{what} takes a name or a list of names, not {value!r}")
    return tuple(map(str, names))


def _require_type(what: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if not isinstance(value, kinds):
        raise TensorcastError(f"{what} must be {wanted}, not {value!r}")


def is_pattern(glob: str) -> bool:
    """Tell whether a glob has wildcards, or is one module's name."""
    return any(special in glob for special in "*?[")


def enclosing(module: str) -> list[str]:
    """Return the paths of the modules around a module, and its own: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    return list(itertools.accumulate(module.split("."), "{}.{}".format))


def glob_matches(glob: str, module: str) -> bool:
    """Tell whether a glob matches a module, or any module around it."""
    return fnmatch.fnmatchcase(module, glob) or fnmatch.fnmatchcase(module, f"{glob}.*")


def overrides_declared(quant: object) -> bool:
    """Tell whether a `quant` option is the scheme "none", which overrides a checkpoint's own quantization."""
    scheme = quant.scheme if isinstance(quant, QuantConfig) else quant
    return scheme == "none"


def _module_rules(modules: object) -> tuple[tuple[str, ModuleScheme], ...]:
    """Return `modules` as pairs of a glob and a scheme, from a dict or from the pairs that JSON gives back."""
    pairs = list(modules.items()) if isinstance(modules, Mapping) else modules
    if not isinstance(pairs, list | tuple) or not all(_is_pair(pair) for pair in pairs):
        raise TensorcastError(f"modules must be a dict from module globs to schemes, not {modules!r}")
    _names("the keys of modules", [glob for glob, _ in pairs])
    rules: dict[str, ModuleScheme] = {}
    for glob, scheme in pairs:
        if isinstance(scheme, Mapping):
            scheme = _nested_config(glob, scheme)
        rules.setdefault(glob, scheme)  # the first match wins
    return tuple(rules.items())


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _nested_error(glob: str) -> TensorcastError:
    return TensorcastError(f"the QuantConfig for {glob!r} may set only a scheme and how it is rounded")


def _nested_config(glob: str, values: Mapping[str, Any]) -> "QuantConfig":
    """Rebuild the QuantConfig of one glob from the dict that `dataclasses.asdict` made of it."""
    for name in values:
        require_choice(f"field in the QuantConfig for {glob!r}:", name, [field.name for field in fields(QuantConfig)])
    if values.get("modules"):
        raise _nested_error(glob)
    return QuantConfig(**values)


class _Rule(NamedTuple):
    position: int  # the first rule that matches wins
    glob: str
    scheme: ModuleScheme


@dataclass(frozen=True)
class QuantConfig:
    """Quantizes every linear but the output head and the routers with `scheme`. docs/quantization.md has the fields.

    A scheme of None leaves a checkpoint's own quantization in force, while "none" asks for 16-bit weights.
    """

    scheme: str | None = None
    _: KW_ONLY
    modules: Any = ()  # given as a dict, and kept as pairs of a glob and a ModuleScheme
    exclude: Any = ()  # given as one glob or several, and kept as a tuple
    granularity: str | None = None
    group_size: int | None = None
    symmetric: bool = True
    static: bool = False
    head: str | Scheme | None = None
    kv_cache: str | None = None
    frontier: ClassVar[Any] = None  # `search_quant` gives its result one, which is no field and changes no model

    def __post_init__(self) -> None:
        object.__setattr__(self, "modules", _module_rules(self.modules))
        object.__setattr__(self, "exclude", _names("exclude", self.exclude))
        for glob, inner in self.modules:
            if isinstance(inner, QuantConfig) and (inner.globs or inner.head or inner.kv_cache):
                raise _nested_error(glob)
        names = [scheme for _, scheme in self.modules if not isinstance(scheme, QuantConfig | Scheme)]
        if self.scheme is not None:
            names.append(self.scheme)
        for name in names:
            require_choice("quantization scheme", name, [*SCHEMES, "none"])
        self._check_values()
        self._check_adjustments([*names, self.head])

    def _check_values(self) -> None:
        choices = {"granularity": GRANULARITIES, "head": (*HEADS, *SCHEMES), "kv_cache": tuple(KV_CACHES)}
        for field, names in choices.items():
            value = getattr(self, field)
            if not isinstance(value, Scheme | None):
                require_choice(field, value, names)
        if self.group_size is not None:
            require_count("group_size", self.group_size, 2, MAX_GROUP)
            if self.granularity in ("tensor", "channel"):
                raise TensorcastError(f"granularity={self.granularity!r} has no groups; leave out group_size")
        _require_type("symmetric", self.symmetric, bool, "True or False")
        _require_type("static", self.static, bool, "True or False")

    def _check_adjustments(self, used: Sequence[object]) -> None:
        """Raise an error for a field that is set but applies to none of the schemes in use."""
        for field, applies in ADJUSTABLE.items():
            schemes = [name for name, scheme in SCHEMES.items() if applies(scheme)]
            is_set = getattr(self, field) != getattr(QuantConfig, field)
            if is_set and not any(name in used for name in schemes):
                raise TensorcastError(f"{field} would change nothing here; it applies to {', '.join(schemes)}")

    @property
    def globs(self) -> list[str]:
        return [*(glob for glob, _ in self.modules), *self.exclude]

    @property
    def needs_calibration(self) -> bool:
        return self.static or any(isinstance(scheme, QuantConfig) and scheme.static for _, scheme in self.modules)

    def with_static_global_scales(self) -> "QuantConfig":
        """Make static the activations that have a global scale, which checkpoints must store."""

        def has_global_scale(named: object) -> bool:
            return isinstance(named, str) and named in SCHEMES and SCHEMES[named].activations.info.has_global_scale

        becomes_static = has_global_scale(self.scheme) and not self.static

        def changed(named: Any) -> Any:
            if isinstance(named, QuantConfig):
                return named.with_static_global_scales()
            if has_global_scale(named):
                return named if self.static or becomes_static else QuantConfig(named, static=True)
            stays_dynamic = becomes_static and named in SCHEMES and ADJUSTABLE["static"](SCHEMES[named])
            return self._adjusted(named) if stays_dynamic else named

        modules = {glob: changed(named) for glob, named in self.modules}
        head = self.head if has_global_scale(self.head) else changed(self.head)
        # A field that applied only to the schemes which are now written out would be rejected as having no effect.
        named = [SCHEMES[name] for name in (self.scheme, head, *modules.values()) if name in SCHEMES]
        unused = {
            field: getattr(QuantConfig, field) for field, applies in ADJUSTABLE.items() if not any(map(applies, named))
        }
        changes: dict[str, Any] = {"modules": modules, "head": head, "static": self.static or becomes_static}
        return replace(self, **changes | unused)

    def _regrouped(self, weights: QuantFormat) -> QuantFormat:
        """Apply `granularity` and `group_size` to a scheme's weights."""
        size = self.group_size or weights.group or DEFAULT_GROUP
        tiles = {"tensor": (0, 0), "channel": (1, 0), "group": (1, size), "block": (size, size)}
        default = "block" if weights.rows > 1 else "group"
        return QuantFormat(weights.qdtype, *tiles[self.granularity or default])

    def _adjusted(self, named: "ModuleScheme | None") -> Scheme | None:
        """Return a scheme with this config's adjustments, or None for no quantization."""
        if isinstance(named, QuantConfig):
            return named._adjusted(named.scheme)
        if isinstance(named, Scheme):
            return named
        if named is None or named == "none":
            return None
        scheme = SCHEMES[named]
        weights = scheme.weights
        activations = scheme.activations
        if ADJUSTABLE["granularity"](scheme) and (self.granularity or self.group_size):
            weights = self._regrouped(weights)
        weights = weights._replace(zeros=not self.symmetric and ADJUSTABLE["symmetric"](scheme))
        if not (self.static and ADJUSTABLE["static"](scheme)):
            return Scheme(weights, activations)
        if not activations.info.has_global_scale:  # or else the global scale is the static one, and the groups stay
            activations = QuantFormat(activations.qdtype, 0, 0)
        return Scheme(weights, activations, static=0)

    @functools.cached_property
    def _rules(self) -> tuple[dict[str, _Rule], list[_Rule]]:
        """Return the rules for single modules by name, as a checkpoint has thousands, and the rules with wildcards."""
        pairs = [*((glob, "none") for glob in self.exclude), *self.modules]
        by_name: dict[str, _Rule] = {}
        patterns = []
        for position, (glob, scheme) in enumerate(pairs):
            if is_pattern(glob):
                patterns.append(_Rule(position, glob, scheme))
            else:
                by_name.setdefault(glob, _Rule(position, glob, scheme))
        return by_name, patterns

    def rule_for(self, module: str) -> "ModuleScheme | None":
        """Return the scheme of the first glob that matches a module."""
        by_name, patterns = self._rules
        matches = [by_name[name] for name in enclosing(module) if name in by_name]
        matches += [rule for rule in patterns if glob_matches(rule.glob, module)]
        return min(matches).scheme if matches else None

    def scheme_of(self, module: str, part: str | None) -> Scheme | str:
        """Return a linear's scheme, or the reason why it has none. `part` is "head", "router" or None."""
        named = self.rule_for(module)
        if named is None and part == "head" and self.head:
            named = HEADS.get(self.head, self.head) if isinstance(self.head, str) else self.head
        if named is None and part:
            field = "head" if part == "head" else "modules"
            return f"the {part} is quantized only when QuantConfig.{field} says so"
        return self._adjusted(named or self.scheme) or "the QuantConfig leaves it out"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that compiling depends on besides the graph. docs/backend.md describes the fields."""

    target: str = "triton"
    quant: Any = None  # given as a scheme's name or a QuantConfig, and kept as a QuantConfig or None
    parallel: Any = None  # always kept as a ParallelConfig
    hardware: Any = None  # given as a name, a path or a Hardware, and kept as a Hardware or None
    engine: str = "tensorcast"
    admit: Sequence[str] = ()
    cuda_graphs: bool = True
    disable: Sequence[str] = ()
    dump_dir: str | os.PathLike[str] | None = None
    passes: Sequence[Callable[..., object]] = ()

    def __post_init__(self) -> None:
        require_choice("target", self.target, ("triton", "cost"))
        require_choice("engine", self.engine, ENGINES)
        _require_type("cuda_graphs", self.cuda_graphs, bool, "True or False")
        _require_type("parallel", self.parallel, (ParallelConfig, type(None)), "a tensorcast.ParallelConfig")
        _require_type("dump_dir", self.dump_dir, (str, os.PathLike, type(None)), "a folder's path")
        if not isinstance(self.passes, list | tuple) or not all(map(callable, self.passes)):
            raise TensorcastError(f"passes must be a list of functions, not {self.passes!r}")
        quant = self.quant if isinstance(self.quant, QuantConfig) else QuantConfig(self.quant)
        if quant.scheme == "none":
            quant = replace(quant, scheme=None)  # the two differ only while a checkpoint is read, before the passes
        needs_hardware = self.hardware is not None or self.target == "cost"
        normalized = {
            "quant": None if quant == QuantConfig() else quant,
            "parallel": self.parallel or ParallelConfig(),
            "hardware": find_hardware(self.hardware) if needs_hardware else None,
            "admit": _names("admit", self.admit),
            "disable": _names("disable", self.disable),
            "passes": tuple(self.passes),
        }
        for name, value in normalized.items():
            object.__setattr__(self, name, value)
        if self.has_pipeline and {"shard", "pipeline"} & set(self.disable):
            raise TensorcastError(
                "a pipeline needs the stages 'shard' and 'pipeline'; use a pipeline_parallel_size of 1"
            )
        for kind in self.admit:
            require_choice("kind of kernel to admit", kind, ("experimental", "approximate"))

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Options":
        """Build the options from a user's keywords, with a helpful error for an unknown one."""
        for name in options:
            require_choice("option", name, [field.name for field in fields(cls)])
        return cls(**options)

    @property
    def dumps(self) -> str | os.PathLike[str] | None:
        """Return the folder for graph dumps, if there is one."""
        return self.dump_dir or os.environ.get("TENSORCAST_DUMP_DIR")

    @property
    def shards(self) -> bool:
        """Tell whether a rank runs only a part of the model."""
        return self.splits_tensors or self.has_pipeline

    @property
    def splits_tensors(self) -> bool:
        """Tell whether the ranks of a stage, or of a model without a pipeline, split its weights."""
        return self.parallel.stage_size > 1 or self.keeps_single_rank_collectives

    @property
    def has_pipeline(self) -> bool:
        return self.parallel.pipeline_parallel_size > 1

    @property
    def keeps_single_rank_collectives(self) -> bool:
        """Tell whether a group of one rank keeps its collectives, which lets one GPU test them.

        They are normally left out, and `disable="lone_ranks"` turns that optimization off.
        """
        return "lone_ranks" in self.disable

    @property
    def kv_cache(self) -> str | None:
        """Return the dtype of the KV cache if it is quantized."""
        return None if self.quant is None else self.quant.kv_cache

    @property
    def changes_cache(self) -> bool:
        """Tell whether a rank's KV cache differs from the one that the model sees: it is split or quantized."""
        return self.parallel.ranks_per_dp_rank > 1 or bool(self.kv_cache)

    @property
    def repacks_weights(self) -> bool:
        """Tell whether the graph reads quantized or sharded copies in place of the model's weights."""
        return self.quant is not None or self.shards


def cost_options(options: Mapping[str, object]) -> Options:
    """Build the options of an estimate, whose target is always "cost"."""
    if options.get("target", "cost") != "cost":
        raise TensorcastError(f"an estimate's target is 'cost', not {options['target']!r}")
    return Options.parse({**options, "target": "cost"})
