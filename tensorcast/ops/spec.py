"""The records that describe an op: its traits, its kernels, its cost, and the `OpSpec` that holds them all."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias

import sympy
import torch
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload, OpOverloadPacket, parameters_of
from tensorcast.config.formats import QuantFormat, parse_format
from tensorcast.config.kernel_choice import ANY_TOKENS
from tensorcast.ops.arguments import OpArgs
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.extensions import Registration

# Sharding rules that need no code. A "pointwise" op may be split along any axis and a "rowwise" one along any but the
# last. A "replicated" op needs its inputs whole, as does an op without a rule.
NAMED_SHARDING_RULES = ("pointwise", "rowwise", "replicated")

Category = Literal["attention", "linear", "experts", "quantize", "other"]
ShardingRule = str | Callable[..., object]
Amount: TypeAlias = int | float | torch.SymInt | torch.SymFloat | sympy.Expr


@dataclass(frozen=True)
class Traits:
    """What shared mechanisms need to know about an op, so that none of them keeps a list of ops."""

    category: Category = "other"
    # Whether the op launches only GPU work that a CUDA graph can replay. None means that nobody has said.
    cudagraph_safe: bool | None = True
    # The PyTorch body reads tensor values on the host, so without a kernel it runs between two CUDA graphs.
    body_syncs: bool = False
    # The PyTorch body is how the op is meant to run on a GPU too, so nothing warns about it.
    needs_no_kernel: bool = False
    # Each result is a new allocation that shares no memory, so its last reader may overwrite it.
    fresh_output: bool = False
    # The op replaces the rows that its integer operands name, and reads nothing from the tensors that it writes.
    overwrites_rows: bool = False
    # For a collective: the function that takes the op's arguments, starts it, and returns a function that waits.
    begin: Callable[..., Callable[[], Tensor]] | None = None
    # The arguments that hold the formats of the weights and of the activations in the op's first matrix product.
    weight_format_arg: str | None = None
    input_format_arg: str | None = None
    # The argument whose rows are the tokens. By default it is the first.
    token_arg: str | None = None

    @property
    def is_collective(self) -> bool:
        return self.begin is not None


@dataclass(frozen=True)
class Cost:
    """The work of one call. Sizes of fake tensors may be symbolic, and so may these amounts."""

    flops: Amount = 0
    bytes: Amount | None = None  # moved to and from GPU memory; by default, each operand and each result once

    def __post_init__(self) -> None:
        for name, amount in ("flops", self.flops), ("bytes", 0 if self.bytes is None else self.bytes):
            is_symbolic = isinstance(amount, torch.SymInt | torch.SymFloat | sympy.Expr)
            is_number = isinstance(amount, int | float) and not isinstance(amount, bool)
            if not is_symbolic and not (is_number and 0 <= amount < float("inf")):
                raise TensorcastError(f"a Cost's {name} must be a finite number of at least 0, not {amount!r}")


def memory_bound(*args: object) -> Cost:
    """Return the cost of an op that reads each operand once, writes each result once, and has no matrix product."""
    return Cost()


@dataclass(frozen=True)
class Kernel:
    """One implementation of an op. It must give the results of the op's body, with the same strides."""

    op: OpOverload
    name: str
    run: Callable[..., Any]  # takes the op's arguments
    # Takes the op's arguments, whose tensors may be fake. Returns True, or else False or the reason why not.
    supports: Callable[..., bool | str | None] | None = None
    priority: int = 0
    # Like `supports`, for built-in kernels that depend on the GPU. `kernels.registry` calls it, and gets a reason.
    declines: Callable[..., str | None] | None = None
    dtypes: tuple[torch.dtype, ...] | None = None  # the compute dtypes that it takes; None is any
    formats: tuple[str, ...] | None = None  # the schemes whose kinds of operands it takes; None is any
    tokens: range = ANY_TOKENS  # checked at each call, so that a graph with dynamic shapes can switch kernels
    stable: bool = True  # an unstable kernel runs only with `admit="experimental"`
    exact: bool = True  # an inexact kernel runs only with `admit="approximate"`
    dequantizes: bool = False  # for unquantized inputs, it first rounds the weights' values to the compute dtype
    cudagraph_safe: bool | None = None  # None means that nobody has said
    is_builtin: bool = False

    def unsupported_reason(self, args: Sequence[object]) -> str | None:
        """Ask `supports` about a call. Return why the kernel cannot run it, or None if it can."""
        answer = True if self.supports is None else self.supports(*args)
        if isinstance(answer, str) and answer:
            return answer
        return None if answer else "it does not support these arguments"


class InputSource(Protocol):
    """What a function of test inputs draws its tensors from."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def device(self) -> torch.device: ...

    def __call__(self, *shape: int, std: float = 1.0) -> Tensor:
        """Return a seeded random tensor of the source's dtype, on its device."""


TestInputs = Callable[[Any], Iterable[Sequence[object]]]  # takes an InputSource, and yields the arguments of calls


@dataclass(eq=False)
class Attachment:
    """Something that was registered for an op."""

    kind: str
    value: Any  # a Kernel, a cost function, a sharding rule, test inputs or changes of traits, as `kind` says
    registration: Registration
    number: int  # counts all registrations, so that a later one wins

    @property
    def is_builtin(self) -> bool:
        return self.registration.is_builtin


@dataclass(eq=False)
class OpSpec:
    """Everything that tensorcast knows about one op, which may be its own, ATen's or a user's.

    Where several things of one kind are registered, a user's wins over a built-in one, and then the latest wins.
    So it does not matter that the built-in ones are imported lazily.
    """

    op: OpOverload | OpOverloadPacket
    body: Callable[..., Any]  # takes the op's arguments; for an op that is not ours, it is the op itself
    fake: Callable[..., Any] | None = None
    args: type[OpArgs] | None = None  # the typed view of its arguments, if it has one
    declared_traits: Traits = Traits()
    packet: "OpSpec | None" = None  # holds what was registered for all overloads of the op at once
    attachments: list[Attachment] = field(default_factory=list)

    def _attached(self, kind: str) -> list[Attachment]:
        """Return the attachments of one kind, with the winner last."""
        shared = [] if self.packet is None else self.packet.attachments
        found = [attachment for attachment in (*shared, *self.attachments) if attachment.kind == kind]
        return sorted(found, key=lambda attachment: (not attachment.is_builtin, attachment.number))

    def _winner(self, kind: str) -> Any:
        found = self._attached(kind)
        return found[-1].value if found else None

    @property
    def traits(self) -> Traits:
        traits = self.declared_traits
        for attachment in self._attached("traits"):
            traits = replace(traits, **attachment.value)
        return traits

    @property
    def cost(self) -> Callable[..., Any] | None:
        return self._winner("cost")

    @property
    def sharding(self) -> ShardingRule | None:
        return self._winner("sharding")

    @property
    def test_inputs(self) -> TestInputs | None:
        return self._winner("test_inputs")

    @property
    def kernels(self) -> list[Kernel]:
        """Return the kernels in the order in which they are tried: by priority, and then the latest first.

        Users' kernels come before all built-in ones, or after them all if their priority is negative.
        """

        def rank(kernel: Kernel) -> tuple[int, int]:
            if kernel.is_builtin:
                return 1, -kernel.priority
            return 0 if kernel.priority >= 0 else 2, -kernel.priority

        return sorted((attachment.value for attachment in reversed(self._attached("kernel"))), key=rank)

    @property
    def argument_names(self) -> tuple[str, ...]:
        """Return the names in the op's schema. A packet of several overloads has none."""
        return tuple(parameters_of(self.op)) if isinstance(self.op, OpOverload) else ()

    @property
    def token_position(self) -> int:
        """Return the position of the argument whose rows are the tokens."""
        name = self.traits.token_arg
        return 0 if name is None else self.argument_names.index(name)

    def formats(self, args: Sequence[object]) -> tuple[QuantFormat, QuantFormat]:
        """Return the formats of the weights and of the activations in the first matrix product of a call."""
        traits = self.traits

        def format_in(name: str | None) -> QuantFormat:
            return parse_format("" if name is None else args[self.argument_names.index(name)])

        return format_in(traits.weight_format_arg), format_in(traits.input_format_arg)
