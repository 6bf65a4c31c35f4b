"""What we take from torch's private modules. A new torch breaks only this file, `_dynamo` or `_inductor`."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._C._dynamo import eval_frame as _eval_frame
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.exc import (
    BackendCompilerFailed,
    ShortenTraceback,
    TensorifyScalarRestartAnalysis,
    TorchRuntimeError,
    Unsupported,
    UserError,
)
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import CompileContext, detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, fake_tensor_tls, unset_fake_temporarily
from torch.fx import GraphModule, Node, Proxy
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tensorcast import progress
from tensorcast.errors import TensorcastError

__all__ = [
    "BackendCompilerFailed",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
    "unset_fake_temporarily",
]

LazyGraphModule = _LazyGraphModule  # it writes its code when that is first needed
RecompileLimit = torch._dynamo.exc.FailOnRecompileLimitHit
ARITHMETIC = operator.add, operator.sub, operator.mul, operator.truediv
CALL_SETTINGS = "assume_static_by_default", "automatic_dynamic_shapes"  # a compiled call sets them
FLOAT_VALUES = 5  # compiles of a function in which its floats are constants
GraphBreak = (Unsupported, UserError)
Untraceable = (*GraphBreak, TorchRuntimeError)  # also where the code fails on these inputs
MODE_SWITCHES = {
    torch._C._set_grad_enabled: "grad",
    torch.amp.autocast_mode._enter_autocast: "autocast",
    torch.amp.autocast_mode._exit_autocast: "other",
    torch.autograd.grad_mode._enter_inference_mode: "other",
    torch.autograd.grad_mode._exit_inference_mode: "other",
}
copy_all = torch._foreach_copy_
make_wrapper = torch.Tensor._make_wrapper_subclass
_numbers = itertools.count()


class PassesThroughDynamo(ShortenTraceback):
    """Dynamo wraps any other error from a backend in one of its own."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args, first_useful_frame=None)


class Refusal(PassesThroughDynamo, TensorcastError):
    """Keeps its own message, to which Dynamo would add advice on debugging Dynamo."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message

    def __str__(self) -> str:
        return self.message


@contextlib.contextmanager
def refusals_pass_through() -> Iterator[None]:
    try:
        yield
    except TensorcastError as error:
        raise Refusal(str(error)) from error


@contextlib.contextmanager
def meta_constants_allowed() -> Iterator[None]:
    """`torch.tensor(..., device="meta")` is never made fake, which stops Dynamo at transformers' default cache."""
    before, fake_tensor_tls.allow_non_fake_inputs_override = fake_tensor_tls.allow_non_fake_inputs_override, True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def current_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether no two elements can share an address. It adds no guard."""
    expected: Any = 1
    for size, stride in sorted(zip(hints(tensor.shape), hints(tensor.stride()), strict=True), key=lambda axis: axis[1]):
        if size > 1 and stride < expected:
            return False
        expected = max(expected, size * stride) if size > 1 else expected
    return True


def with_code(module: GraphModule) -> GraphModule:
    """A lazy module's `forward`, if taken before its code is written, would go the long way at every call."""
    _LazyGraphModule.force_recompile(module)
    return module


def hints(sizes: Sequence[Any]) -> list[int]:
    """The values that sizes had in the call that was captured."""
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def fake_mode_of(inputs: Sequence[Any]) -> Any:
    return detect_fake_mode(inputs) or FakeTensorMode()


@contextlib.contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Inside, ops compute shapes and no data."""
    with torch.inference_mode(False), torch.no_grad(), mode, enable_python_dispatcher():
        yield


def is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def current_tracer() -> Any:
    return proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Inside a trace: what happens here is neither traced nor faked."""
    with torch._C.DisableTorchFunction(), _disable_current_modes(), no_python_dispatcher():
        yield


def is_plain_fake(tensor: Any) -> bool:
    """Whether its type, device, layout and memory are all that there is to know of it."""
    return type(tensor) is FakeTensor and tensor.constant is None and not (tensor.is_conj() or tensor.is_neg())


def starts_forward_ad(target: Any) -> bool:
    """Releases of torch record this call as different functions of one name."""
    return getattr(target, "__name__", None) == "_enter_dual_level"


def is_symbolic(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides  # type: ignore[attr-defined]


def traced_node(tracer: Any, tensor: torch.Tensor) -> Any:
    """The node that stands for a plain fake tensor, or None."""
    slot = tracer.tensor_tracker.get(tensor) if is_plain_fake(tensor) else None
    return slot.proxy.node if slot and slot.constant is None else None


def track(tracer: Any, tensor: torch.Tensor, node: Node) -> None:
    proxy_tensor.track_tensor(tensor, Proxy(node, tracer), constant=None, tracer=tracer)


def fake_like(fake: Any, sharing: torch.Tensor | None) -> torch.Tensor:
    """Another with the same layout, in new memory or in that of `sharing`. It adds no guard."""
    if sharing is None:
        sharing = torch.empty(fake.untyped_storage().nbytes(), dtype=torch.uint8, device="meta")
    meta, sizes = torch.empty(0, dtype=fake.dtype, device="meta"), fake.fake_mode.shape_env
    with sizes.suppress_guards() if sizes else contextlib.nullcontext():
        meta.set_(sharing.untyped_storage(), fake.storage_offset(), fake.shape, fake.stride())
    return FakeTensor(fake.fake_mode, meta, fake.device)


def _compiles_so_far() -> int:
    found = CompileContext.current_compile_id()
    return (found and found.frame_compile_id) or 0


def guard_identity(placeholder: Node) -> None:
    """Have Dynamo compile again for another tensor in this input."""
    install_guard(placeholder._dynamo_source.make_guard(GuardBuilder.ID_MATCH))  # type: ignore[attr-defined]


def _carry(placeholder: Node) -> bool:
    """Use a float's 0-d tensor in its place, if it only meets floating tensors in plain arithmetic."""
    items = list(placeholder.users)
    for item in items:
        for user in item.users:
            others = [source.meta.get("example_value") for source in user.all_input_nodes if source is not item]
            tensors = [x for x in others if isinstance(x, torch.Tensor) and x.is_floating_point() and x.ndim]
            if item.target != "item" or user.target not in ARITHMETIC or not tensors:
                return False
    for item in items:
        item.replace_all_uses_with(placeholder)
        item.graph.erase_node(item)
    return True


def specialize_floats(module: GraphModule, always: bool) -> None:
    """Where Dynamo made a Python float an input, have it capture again with the float a guarded constant.

    Patterns need constants. But a float that keeps changing stays an input, or it would use up Dynamo's recompiles.
    Ranks need them `always`, because they must reach one plan however often each has compiled.
    """
    fresh = []
    for node in module.graph.find_nodes(op="placeholder"):
        memo = getattr(node.meta.get("example_value"), "item_memo", None)
        name = getattr(memo.node._expr, "name", None) if isinstance(memo, torch.SymFloat) else None
        if name and not TensorifyState.should_specialize(name):
            fresh += [] if not always and _compiles_so_far() >= FLOAT_VALUES and _carry(node) else [name]
    for name in fresh:
        TensorifyState.specialize(name)
    if fresh:
        raise TensorifyScalarRestartAnalysis
    TensorifyState.clear()  # or it would hold for every later compile, of any function


def without_fake_cache() -> contextlib.AbstractContextManager[Any]:
    """For fake modes made inside. With symbols, keeping an op's result costs more than working it out again."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


def make_dynamic(tensor: torch.Tensor, axes: Sequence[int]) -> None:
    """Have Dynamo take these axes for symbols, unless the code needs their values."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))


def fake_inputs(module: GraphModule) -> list[Any]:
    """To be read during the compile, as torch 2.16 empties the graph of one that ends in an exception."""
    return [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]


def symbol_facts(
    values: Sequence[Any], axes: Sequence[Sequence[str | None]]
) -> tuple[dict[Any, str], list[Any], set[str]]:
    """From a name for some axes of each input: the symbols' names, the guards on them, and the names made constant."""
    sizes = [
        (size, name)
        for value, names in zip(values, axes, strict=True)
        for size, name in zip(getattr(value, "shape", ()), names, strict=False)
        if name
    ]
    fixed = {name for size, name in sizes if isinstance(size, int) or size.node.expr.is_number}
    nodes = [(size.node, name) for size, name in sizes if not isinstance(size, int)]
    named = {term: name for node, name in nodes for term in (node.expr, node._expr) if term.is_Symbol}
    guards = nodes[0][0].shape_env.guards if nodes else []
    return named, [guard.expr for guard in guards if guard.expr.free_symbols <= named.keys()], fixed


def source_name(placeholder: Node) -> str:
    """The Python expression that Dynamo reads an input from."""
    source = getattr(placeholder, "_dynamo_source", None)
    return placeholder.name if source is None else source.name


def has_static_address(placeholder: Node) -> bool:
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def tensor_at(address: int, size: int, device: torch.device) -> torch.Tensor:
    """Return `size` bytes from an address. The tensor owns no memory, and keeps none alive."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def versions_of(tensors: Iterable[torch.Tensor]) -> list[int]:
    """`version_of` for many, none of which was made in inference mode."""
    return list(map(operator.attrgetter("_version"), tensors))


def settle_fake_devices() -> None:
    """Without a GPU, torch's first fake mode installs a stand-in for one, which lives only as long as its thread."""
    with FakeTensorMode():
        pass


def _swap_call_state(state: dict[str, Any]) -> dict[str, Any]:
    before = {name: getattr(_eval_frame, name)(value) for name, value in state.items() if name not in CALL_SETTINGS}
    for name in CALL_SETTINGS:
        before[name] = getattr(torch._dynamo.config, name)
        setattr(torch._dynamo.config, name, state[name])
    return before


def outside_compiled_calls() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes contexts in which Dynamo's process-wide state is what it is now.

    A compiled call sets that state and restores it, which goes wrong when calls in several threads interleave.
    """
    override = getattr(_eval_frame, "_EvalFrameOverride", None)
    neutral = {
        "set_eval_frame_override": override and override.NONE,
        "set_fullgraph_error_on_nested_compile": False,
        "set_fullgraph_compiled_frame_count": -1,
    }
    state = {name: value for name, value in neutral.items() if hasattr(_eval_frame, name)}
    state |= {name: getattr(torch._dynamo.config, name) for name in CALL_SETTINGS}

    @contextlib.contextmanager
    def set_aside() -> Iterator[None]:
        own = _swap_call_state(state)
        try:
            yield
        finally:
            _swap_call_state(own)

    return set_aside


@torch.compiler.assume_constant_result
def _announce() -> bool:
    """Dynamo calls this when it starts to capture, and leaves it out of the graph."""
    progress.show("Dynamo captures the model")
    return True


def compile_afresh(function: Callable[..., Any], backend: Any, **settings: Any) -> Callable[..., Any]:
    """`torch.compile`, with a cache of its own. Dynamo keeps graphs, their limit and what it learned by code object."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _announce()
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_name=f"compiled{next(_numbers)}")
    call.compiled_function = function  # type: ignore[attr-defined]
    return torch.compile(call, backend=backend, **settings)


def uncompiled(function: Any) -> Any:
    """What `torch.compile` was given, if it made `function`."""
    return getattr(function, "_orig_mod", getattr(function, "_torchdynamo_orig_callable", function))
