"""Fake tensors and symbolic sizes, from torch's private modules."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

import sympy
import torch
import torch._dynamo
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, fake_tensor_tls, unset_fake_temporarily
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

__all__ = ["FakeTensorMode", "unset_fake_temporarily"]


@contextlib.contextmanager
def meta_constants_allowed() -> Iterator[None]:
    """Let real tensors meet fake ones in this thread.

    `torch.tensor(..., device="meta")` is never made fake, which would stop Dynamo at transformers' default cache.
    """
    before = fake_tensor_tls.allow_non_fake_inputs_override
    fake_tensor_tls.allow_non_fake_inputs_override = True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def hints(sizes: Sequence[int | torch.SymInt]) -> list[int]:
    """Return the values that sizes had in the call that was captured."""
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def fake_mode_of(inputs: Sequence[object]) -> FakeTensorMode:
    """Return the fake mode of the running compilation or of these inputs, or else a new one."""
    return detect_fake_mode(inputs) or FakeTensorMode()


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Make ops compute shapes and no data."""
    with torch.inference_mode(False), torch.no_grad(), mode, enable_python_dispatcher():
        yield


def is_faking() -> bool:
    """Tell whether a fake mode is active in this thread."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_plain_fake(tensor: object) -> bool:
    """Tell whether a value is a fake tensor that its dtype, device, layout and storage describe fully."""
    return type(tensor) is FakeTensor and tensor.constant is None and not (tensor.is_conj() or tensor.is_neg())


def is_symbolic(tensor: torch.Tensor) -> bool:
    """Tell whether any size or stride of a tensor is symbolic."""
    return tensor._has_symbolic_sizes_strides  # type: ignore[attr-defined]


def size_key(size: int | torch.SymInt) -> Hashable:
    """Return a key that is equal only for equal sizes. It simplifies nothing, so equal sizes may get two keys."""
    return size if isinstance(size, int) else size.node._expr


def is_data_dependent(tensor: torch.Tensor) -> bool:
    """Tell whether a fake tensor has a size that depends on values."""
    return is_symbolic(tensor) and bool(free_unbacked_symbols(tensor))


def fake_like(fake: torch.Tensor, sharing: torch.Tensor | None) -> torch.Tensor:
    """Return a fake tensor with the same layout, in new memory or in that of `sharing`. This adds no guard."""
    assert isinstance(fake, FakeTensor)
    if sharing is None:
        sharing = torch.empty(fake.untyped_storage().nbytes(), dtype=torch.uint8, device="meta")
    meta = torch.empty(0, dtype=fake.dtype, device="meta")
    shape_env = fake.fake_mode.shape_env
    with shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
        meta.set_(sharing.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
    return FakeTensor(fake.fake_mode, meta, fake.device)


def without_fake_cache() -> contextlib.AbstractContextManager[object]:
    """Give new fake modes no cache. With symbolic sizes, caching an op's result costs more than computing it again."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


def make_dynamic(tensor: torch.Tensor, axes: Sequence[int]) -> None:
    """Have Dynamo make these axes symbolic, unless the code needs their values."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))


def fake_inputs(module: GraphModule) -> list[object]:
    """Return the fake inputs of Dynamo's graph.

    Call this during the compilation, because torch 2.16 empties the graph of one that ends in an exception.
    """
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def symbol_facts(
    values: Sequence[object], axes: Sequence[Sequence[str | None]]
) -> tuple[dict[sympy.Symbol, str], list[sympy.Basic], set[str]]:
    """Return the names of the symbols, the guards on them, and the names of the sizes that became constants.

    `axes` has, for each of the fake `values`, a name or None for each axis.
    """
    names: dict[sympy.Symbol, str] = {}
    constants = set()
    guards = []
    for value, axis_names in zip(values, axes, strict=True):
        for size, name in zip(getattr(value, "shape", ()), axis_names, strict=False):
            if not name:
                continue
            if isinstance(size, int) or size.node.expr.is_number:
                constants.add(name)
            if not isinstance(size, int):
                names |= {term: name for term in (size.node.expr, size.node._expr) if term.is_Symbol}
                guards = size.node.shape_env.guards
    return names, [guard.expr for guard in guards if guard.expr.free_symbols <= names.keys()], constants


def init_fake_devices() -> None:
    """Enter a fake mode once in this thread, before other threads do.

    Without a GPU, torch's first fake mode installs a dummy CUDA device, which lives only as long as its thread.
    """
    with FakeTensorMode():
        pass
