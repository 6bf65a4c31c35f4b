"""The schemes that each group of weights may take, and the QuantConfig of one choice for each group."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from tensorcast.config.formats import QUANT_DTYPES, SCHEMES, Scheme
from tensorcast.config.hardware import Hardware
from tensorcast.config.options import ADJUSTABLE, ModuleScheme, QuantConfig, glob_matches
from tensorcast.search.groups import Group
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.module_paths import without_numbers

FOUR_BITS = QuantConfig("w4a16"), QuantConfig("w4a16", group_size=32)
ON_FP4_CORES = tuple(dtype.full_scheme for dtype in QUANT_DTYPES.values() if dtype.has_global_scale)
EIGHT_BITS = "w8a16", "fp8_w8a16", "w8a8"


class Choice(NamedTuple):
    rule: ModuleScheme  # as `QuantConfig.modules` takes it
    scheme: Scheme | None

    @property
    def label(self) -> str:
        """Name the scheme, with its group size if the dtype does not fix that."""
        if self.scheme is None:
            return "none"
        weights = self.scheme.weights
        has_own_groups = weights.rows == 1 and weights.group and not weights.info.group_size
        return self.scheme.name + (f" g{weights.group}" if has_own_groups else "") + (" zeros" if weights.zeros else "")


UNQUANTIZED = Choice("none", None)


def _scheme_under(config: QuantConfig, rule: ModuleScheme) -> Scheme | None:
    """Return what a rule means in a config, whose own adjustments apply to a scheme's name."""
    scheme = dataclasses.replace(config, modules=[("*", rule), *config.modules], exclude=()).scheme_of("", None)
    return scheme if isinstance(scheme, Scheme) else None


def _choice(base: QuantConfig, candidate: str | QuantConfig) -> Choice:
    """Return a candidate with the shortest rule that keeps its meaning in `base`."""
    config = candidate if isinstance(candidate, QuantConfig) else QuantConfig(candidate)
    scheme = _scheme_under(base, config)
    name = config.scheme or "none"
    means_the_same = _scheme_under(base, name) == _scheme_under(QuantConfig(), name) == scheme
    return Choice(name if means_the_same else config, scheme)


def _transformers_reads_experts_in(scheme: Scheme) -> bool:
    return not scheme.weights.info.has_global_scale and not scheme.activations.info.is_integer


class Candidates:
    """The schemes of one search. `base` is the user's config, whose `modules` and `exclude` the search keeps."""

    def __init__(self, base: QuantConfig, schemes: Iterable[str | QuantConfig] | None, gpu: Hardware) -> None:
        self.base = base
        named = [] if base.scheme in (None, "none") else [Choice(base.scheme, _scheme_under(base, base.scheme))]
        defaults: list[str | QuantConfig] = []
        if schemes is None:
            if not named:
                defaults += [*FOUR_BITS, *ON_FP4_CORES] if gpu.fp4 else FOUR_BITS
            defaults += [*EIGHT_BITS, "fp8"] if gpu.fp8 else EIGHT_BITS
        else:
            named += [_choice(base, scheme) for scheme in schemes]
        self.named = {choice.scheme for choice in named}
        by_scheme = {choice.scheme: choice for choice in [*named, *(_choice(base, scheme) for scheme in defaults)]}
        self.choices = [choice for choice in by_scheme.values() if choice.scheme]
        if not self.choices:
            raise TensorcastError("schemes names nothing to quantize with")

    @property
    def schemes(self) -> list[Scheme]:
        """List every scheme that a weight may get, the user's own rules included."""
        own = (_scheme_under(self.base, rule) for _, rule in self.base.modules)
        return [scheme for scheme in (*(choice.scheme for choice in self.choices), *own) if scheme]

    @property
    def coarsest(self) -> QuantConfig:
        """Return the config that is calibrated to find sensitivities, which has the candidate with the fewest bits.

        It covers the modules that the user leaves alone too, because their siblings must follow them.
        """
        choice = min(self.choices, key=lambda choice: choice.scheme.weights.bytes_per_value if choice.scheme else 2)
        exact_rules = [(glob, _scheme_under(self.base, rule)) for glob, rule in self.base.modules]
        rules = [(glob, scheme) for glob, scheme in exact_rules if scheme]
        return dataclasses.replace(self._by_itself(choice), modules=rules)

    def _by_itself(self, choice: Choice) -> QuantConfig:
        """Return a config with one candidate for all linears, and only the adjustments that apply to it."""
        if isinstance(choice.rule, QuantConfig):
            return choice.rule
        name = str(choice.rule)
        fields = [field for field, applies in ADJUSTABLE.items() if applies(SCHEMES[name])]
        return QuantConfig(name, **{field: getattr(self.base, field) for field in fields})

    def _suits(self, scheme: Scheme | None, group: Group) -> bool:
        """Tell whether a checkpoint can hold a group in a scheme. The user's own schemes may be ours alone."""
        if scheme is None:
            return True
        if any(weight.shape[-1] % (scheme.weights.info.group_size or 1) for weight in group):
            return False
        return scheme in self.named or not group[0].is_stack or _transformers_reads_experts_in(scheme)

    def pinned(self, modules: Iterable[str]) -> Choice | None:
        """Return the user's rule for one of a group's modules, which then holds for the others too."""
        rules = (self.base.rule_for(module) for module in modules)
        rule = next((rule for rule in rules if rule is not None), None)
        return None if rule is None else Choice(rule, _scheme_under(self.base, rule))

    def choices_for(self, group: Group, useless: Container[Choice]) -> list[Choice]:
        pinned = self.pinned(weight.module for weight in group)
        if pinned:
            return [pinned]
        suited = [choice for choice in self.choices if choice not in useless and self._suits(choice.scheme, group)]
        return [*suited, UNQUANTIZED]


def _as_globs(rules: dict[str, ModuleScheme], modules: Sequence[str]) -> dict[str, ModuleScheme]:
    """Replace the rules of a module in every layer with one glob, where they agree and it matches nothing else."""
    by_glob = defaultdict(list)
    for module in rules:
        by_glob[without_numbers(module)].append(module)
    shortened: dict[str, ModuleScheme] = {}
    for glob, members in by_glob.items():
        matched = {module for module in modules if glob_matches(glob, module)}
        is_exact = matched == set(members) and len({rules[module] for module in members}) == 1
        shortened |= {glob: rules[members[0]]} if is_exact else {module: rules[module] for module in members}
    return shortened


def config_of(base: QuantConfig, picks: Iterable[tuple[Group, Choice]], modules: Sequence[str]) -> QuantConfig:
    """Add each group's choice to the user's config. `modules` names all modules that have a weight."""
    chosen = {weight.module: choice for group, choice in picks for weight in group}
    open_choices = {module: choice for module, choice in chosen.items() if base.rule_for(module) is None}
    if base.scheme in (None, "none"):
        names = Counter(choice.rule for choice in open_choices.values() if choice.scheme)
        commonest = next((rule for rule, _ in names.most_common() if isinstance(rule, str)), None)
        base = dataclasses.replace(base, scheme=commonest)
    usual = _scheme_under(base, base.scheme or "none")
    rules = {module: choice.rule for module, choice in open_choices.items() if choice.scheme != usual}
    if not base.modules and not any(choice.scheme for choice in chosen.values()):
        return QuantConfig("none", head=base.head, kv_cache=base.kv_cache)
    return dataclasses.replace(base, modules=[*base.modules, *_as_globs(rules, modules).items()])
