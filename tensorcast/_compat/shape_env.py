"""Reads and builds ShapeEnvs, symbolic sizes and fake tensors, all of which are private to torch."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._guards import ShapeGuard, SLoc
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, ValueRangesSLoc
from torch.utils._sympy import functions as torch_functions
from torch.utils._sympy import numbers as torch_numbers
from torch.utils._sympy.value_ranges import ValueRanges

from tensorcast._compat.fx import tree_leaves

__all__ = ["FakeTensor", "ShapeEnv"]

Size = int | torch.SymInt
SymScalar = torch.SymInt | torch.SymFloat | torch.SymBool
SYMPY_MODULES = torch_functions, torch_numbers  # they define torch's own classes of expressions, such as FloorDiv
_PLAIN_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_RESTORED = SLoc("a stored program", None)  # where torch's logs say that a guard comes from


class ShapeFacts(NamedTuple):
    """The part of a ShapeEnv that decides what it answers. The rest only explains its answers."""

    settings: dict[str, bool]
    hints: dict[sympy.Symbol, sympy.Number]
    hint_overrides: dict[sympy.Symbol, int]
    ranges: dict[sympy.Symbol, tuple[sympy.Expr, sympy.Expr]]
    replacements: dict[sympy.Symbol, sympy.Expr]
    guards: list[tuple[sympy.Basic, bool]]  # each with its `size_oblivious`
    axioms: dict[sympy.Basic, sympy.Basic]  # what follows from the guards
    divisible: set[sympy.Expr]
    size_like: set[sympy.Symbol]
    used_ids: set[int]  # the numbers in the symbols' names
    unbacked_counts: tuple[int, int]


def facts_of(env: ShapeEnv) -> ShapeFacts | None:
    """Return a ShapeEnv's facts, or None if it has assertions that only a tensor's values can check."""
    if env.num_deferred_runtime_asserts:
        return None
    return ShapeFacts(
        dataclasses.asdict(env.settings),
        dict(env.backed_var_to_val),
        dict(env.var_to_hint_override),
        {symbol: (bounds.lower, bounds.upper) for symbol, bounds in env.var_to_range.items()},
        dict(env.replacements),
        [(guard.expr, guard.size_oblivious) for guard in env.guards],
        dict(env.axioms),
        set(env.divisible),
        set(env.size_like),
        set(env.unique_ids),
        (env.unbacked_symint_counter, env.unbacked_symfloat_counter),
    )


def shape_env_from(facts: ShapeFacts) -> ShapeEnv:
    """Return a new ShapeEnv with these facts. It takes further guards."""
    env = ShapeEnv(**facts.settings)  # type: ignore[arg-type]
    # To find the line that a new guard comes from, torch would import much of its compiler.
    env._get_sloc = lambda framework_loc=None: _RESTORED  # type: ignore[method-assign]
    env.backed_var_to_val.update(facts.hints)
    env.var_to_hint_override.update(facts.hint_overrides)
    for symbol, bounds in facts.ranges.items():
        env.var_to_range[symbol] = ValueRanges(*bounds)
        env.var_to_range_sloc[symbol] = ValueRangesSLoc(_RESTORED, _RESTORED)
        env.var_to_sources[symbol] = [ConstantSource(symbol.name)]
    env.replacements.update(facts.replacements)
    env.replacements_slocs.update(dict.fromkeys(facts.replacements, _RESTORED))
    env.guards.extend(ShapeGuard(guard, _RESTORED, oblivious) for guard, oblivious in facts.guards)
    env.axioms.update(facts.axioms)
    env.divisible.update(facts.divisible)
    env.size_like.update(facts.size_like)
    env.unique_ids.update(facts.used_ids)
    env.unbacked_symint_counter, env.unbacked_symfloat_counter = facts.unbacked_counts
    env._replacements_version_counter = len(facts.replacements)  # at 0, a size would ignore the replacements
    env._update_version_counter()
    return env


def shape_env_of(values: Iterable[object]) -> ShapeEnv | None:
    """Return the ShapeEnv of the first fake tensor or symbolic number among some nested values."""
    for value in values:
        for leaf in tree_leaves(value):
            if isinstance(leaf, FakeTensor):
                return leaf.fake_mode.shape_env
            if isinstance(leaf, SymScalar):
                return leaf.node.shape_env
    return None


def conditions_of(env: ShapeEnv) -> list[sympy.Basic]:
    """Return the guards, the replacements and the bounds of the ranges, each once."""
    conditions = guards_of(env)
    conditions += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    conditions += [sympy.Eq(symbol, value, evaluate=False) for symbol, value in env.replacements.items()]
    for symbol, bounds in env.var_to_range.items():
        if bounds.lower not in (-sympy.oo, -torch_numbers.int_oo):
            conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if bounds.upper not in (sympy.oo, torch_numbers.int_oo):
            conditions.append(sympy.Le(symbol, bounds.upper, evaluate=False))
    return list(dict.fromkeys(conditions))


def known_about(env: ShapeEnv, symbols: Collection[sympy.Symbol]) -> list[str]:
    """Describe all that a compiler may assume about some symbols, in a way that is equal in every process."""
    facts = {str((symbol, sorted(symbol.assumptions0.items()), env.var_to_range.get(symbol))) for symbol in symbols}
    for guard in env.guards:
        if any(not env.replace(symbol).free_symbols.isdisjoint(symbols) for symbol in guard.expr.free_symbols):
            facts.add(str(env.replace(guard.expr)))
    return sorted(facts)


def guards_of(env: ShapeEnv) -> list[sympy.Basic]:
    """Return the guards, oldest first."""
    return [guard.expr for guard in env.guards]


def add_guards(env: ShapeEnv, guards: Sequence[sympy.Basic]) -> bool:
    """Add guards if all of them hold for the sizes of the captured call, and tell whether they do."""
    if not all(guard.xreplace(env.backed_var_to_val) is sympy.true for guard in guards):
        return False
    for guard in guards:
        env.evaluate_expr(guard)
    return True


def original_expression(value: SymScalar) -> sympy.Basic:
    """Return a number's expression as it was made, before any guard replaced a symbol in it."""
    return value.node._expr


def scalar_parts(value: SymScalar) -> tuple[ShapeEnv, sympy.Basic, float | None]:
    """Return a symbolic number's ShapeEnv, its expression and its value in the captured call."""
    return value.node.shape_env, value.node._expr, value.node.hint


def scalar_from(kind: type[SymScalar], env: ShapeEnv, expression: sympy.Basic, hint: float | None) -> SymScalar:
    return kind(SymNode(expression, env, _PLAIN_TYPES[kind], hint))


def with_current_expression(value: SymScalar) -> SymScalar:
    """Return an equal number that was made from its present expression, with the symbols that guards have replaced."""
    node = value.node
    return (
        value
        if node.expr == original_expression(value)
        else scalar_from(type(value), node.shape_env, node.expr, node.hint)
    )


def fake_mode_parts(mode: FakeTensorMode) -> tuple[ShapeEnv | None, bool, bool]:
    return mode.shape_env, mode.static_shapes, mode.allow_non_fake_inputs


def fake_mode_from(env: ShapeEnv | None, static_shapes: bool, allow_non_fake_inputs: bool) -> FakeTensorMode:
    return FakeTensorMode(shape_env=env, static_shapes=static_shapes, allow_non_fake_inputs=allow_non_fake_inputs)


class TensorLayout(NamedTuple):
    """Everything about a strided tensor but its storage."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    requires_grad: bool
    is_inference: bool
    is_conj: bool
    is_neg: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "TensorLayout":
        flags = x.requires_grad, x.is_inference(), x.is_conj(), x.is_neg()
        return cls(x.dtype, x.device, tuple(x.shape), x.stride(), x.storage_offset(), *flags)

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Return a tensor of this layout in a storage, and on that storage's device."""
        with self.creating():
            empty = torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, 0, (0,), (1,))
            # `set_` would check symbolic sizes against the storage, which is slow. `data` is no view of `empty`.
            tensor = empty.as_strided(self.shape, self.strides, self.offset).data
            torch._C._set_conj(tensor, self.is_conj)
            torch._C._set_neg(tensor, self.is_neg)
            return tensor.requires_grad_(self.requires_grad)

    def creating(self) -> contextlib.AbstractContextManager[object]:
        """Return the context that gives a new tensor `is_inference`. Inference mode must be off."""
        return torch.inference_mode() if self.is_inference else contextlib.nullcontext()


def fake_tensor_parts(fake: FakeTensor) -> tuple[object, ...]:
    """Return the arguments from which `fake_tensor_from` makes an equal fake tensor."""
    is_parameter = getattr(fake, "_is_param", False)
    return fake.fake_mode, TensorLayout.of(fake), fake.untyped_storage(), fake.constant, fake.item_memo, is_parameter


def fake_tensor_from(
    mode: FakeTensorMode,
    layout: TensorLayout,
    storage: torch.UntypedStorage,
    constant: torch.Tensor | None,
    item: Any,
    is_parameter: bool,
) -> FakeTensor:
    """Return a fake tensor in a meta storage. This adds no guard.

    `constant` is its value if that is known, and `item` is what `.item()` has returned for it.
    """
    env = mode.shape_env
    is_symbolic = torch.SymInt in map(type, (*layout.shape, *layout.strides, layout.offset))
    with layout.creating(), env.suppress_guards() if env and is_symbolic else contextlib.nullcontext():
        fake = FakeTensor(mode, layout.on(storage), layout.device, constant)
    if constant is not None:
        mode.fake_tensor_converter.add_constant_storage_mapping(fake)
    if item is not None:
        fake.item_memo = item
    if is_parameter:
        fake._is_param = True
    return fake
