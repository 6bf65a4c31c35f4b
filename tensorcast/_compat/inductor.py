"""What tensorcast takes from Inductor, all of which is private to torch. The compiler is imported on first use."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import SkipFrame
from torch._dynamo.symbolic_convert import TensorifyState
from torch._functorch import config as functorch_config
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._inductor import config
from torch._inductor.exc import InductorError
from torch._inductor.utils import align_inputs_from_check_idxs
from torch.fx import GraphModule, Node
from torch.utils._ordered_set import OrderedSet
from torch.utils._triton import get_triton_version, has_triton_package, triton_backend

from tensorcast._compat.fake_tensors import FakeTensorMode, fake_mode_of, unset_fake_temporarily
from tensorcast._compat.fx import tree_leaves
from tensorcast._compat.shape_env import shape_env_of, with_current_expression

FAILURES = InductorError, SkipFrame  # it raises the second for a dtype that the GPU lacks
TRITON_FOLDER = "TRITON_CACHE_DIR"
FEW_NODES = 100  # Inductor compiles fewer before its worker processes have started
NO_WORKERS = {"compile_threads": 1}


class Generated(NamedTuple):
    """A Python module whose `call` takes a list of the graph's inputs, and returns its outputs."""

    source: str
    aligned: list[int]  # the inputs that it assumes to start at a multiple of 16 bytes


def is_small(module: GraphModule) -> bool:
    """Tell whether a graph compiles faster without Inductor's worker processes."""
    return len(module.graph.nodes) < FEW_NODES


@contextlib.contextmanager
def _same_triton_cache() -> Iterator[None]:
    """Keep Inductor from changing where Triton looks for kernels, which it does through two environment variables.

    Threads compile our kernels meanwhile. In a later process Inductor's code loads sooner, so they would miss.
    """
    if not (torch.cuda.is_initialized() and has_triton_package()):
        yield
        return
    from tensorcast._compat.triton import cache_folder

    # Every key has the version of ptxas, which Triton reads once. Inductor may then point it to torch's own ptxas.
    with contextlib.suppress(RuntimeError):  # Triton cannot work here, which Inductor will report
        triton_backend().hash()
    if TRITON_FOLDER in os.environ:
        yield
        return
    os.environ[TRITON_FOLDER] = cache_folder()
    try:
        yield
    finally:
        os.environ.pop(TRITON_FOLDER, None)


@contextlib.contextmanager
def _as_under_dynamo(inputs: Sequence[object]) -> Iterator[None]:
    """Set up what Inductor takes from a running compilation, for a program that is lowered outside of one."""
    grad_enabled = torch.is_grad_enabled()  # leaving inference mode would enable it
    context = TracingContext.try_get()
    if context is None:  # if all inputs are sizes, there is no fake mode to detect
        context = TracingContext(detect_fake_mode(inputs) or FakeTensorMode(shape_env=shape_env_of(inputs)))
    with compile_lock, tracing(context), torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> tuple[Callable[..., object], Generated | None]:
    """Compile a graph. Also return the code, if it is at hand and has the graph's own inputs and outputs.

    `specialize_floats` has dealt with every float. Unless Inductor is told so, it restarts Dynamo endlessly.
    """
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    # Inductor defines a size under its original symbol, but uses the one that a guard has replaced it with.
    inputs = [with_current_expression(value) if isinstance(value, torch.SymInt) else value for value in inputs]
    signature = _signature(module)
    generated = []

    def inner(lowered: GraphModule, *args: Any, **settings: Any) -> Any:
        same = _signature(lowered) == signature
        graph: Any = compile_fx_inner(lowered, *args, **settings)
        if same and getattr(graph, "source_code", None):
            held = graph.constants or graph.frozen_param_names or graph.torchbind_constants or graph.mutated_input_idxs
            if not held:
                generated.append(Generated(graph.source_code, list(graph.inputs_to_check)))
        return graph

    with _as_under_dynamo(inputs), _same_triton_cache(), config.patch(NO_WORKERS if is_small(module) else {}):
        shape_env = fake_mode_of(inputs).shape_env
        for symbol in shape_env.backed_var_to_val if shape_env else ():
            TensorifyState.specialize(str(symbol))
        try:
            compiled: Any = compile_fx(module, inputs, inner)
        finally:
            TensorifyState.clear()
    return compiled, generated[0] if len(generated) == 1 else None


def _signature(module: GraphModule) -> tuple[int, int]:
    return len(module.graph.find_nodes(op="placeholder")), len(tree_leaves(module.graph.output_node().args))


def state() -> str | None:
    """Describe what the code depends on besides a graph, its inputs and its devices. None forbids caching it."""
    if not config.fx_graph_cache or config.force_disable_caches or config.triton.cudagraphs or config.cpp_wrapper:
        return None
    modes = json.loads(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())  # type: ignore[arg-type]
    versions = torch.__version__, torch.version.git_version, get_triton_version(), torch.compiler.config.cache_key_tag
    try:
        settings = {name: value for name, value in config.get_config_copy().items() if not name.endswith("_dir")}
        return json.dumps([versions, modes, settings | NO_WORKERS])
    except TypeError:  # a setting is code, such as a pass of the user's
        return None


@contextlib.contextmanager
def caching_under(key: str) -> Iterator[None]:
    """Add `key` to Inductor's keys, or a hit would bring along the guards of whichever program came first.

    Code must be loaded under the key that it was compiled under, to find the results of its kernels' autotuning.
    AOTAutograd's cache is off meanwhile, because a hit there would hide the code from `compile_graph`.
    """
    tagged = torch.compiler.config.patch(cache_key_tag=key)  # type: ignore[attr-defined]
    with compile_lock, tagged, functorch_config.patch(enable_autograd_cache=False):
        yield


def run_source(source: str) -> Callable[[list[Any]], object]:
    """Run a module that Inductor generated, and return its `call`. Its kernels are loaded from their own caches."""
    names: dict[str, Any] = {"__name__": "inductor_code"}
    with compile_lock, _same_triton_cache(), config.patch(NO_WORKERS), unset_fake_temporarily():
        exec(compile(source, "<code from Inductor>", "exec"), names)
    return names["call"]


def realigning(call: Callable[[list[Any]], object], aligned: Sequence[int]) -> Callable[[list[Any]], object]:
    """Wrap a `call`, so that it gets aligned copies of those of these inputs that are not aligned."""
    return align_inputs_from_check_idxs(call, aligned, OrderedSet())


def fuse_outer_product(node: Node) -> None:
    """Turn a matrix product with an inner size of 1 into a multiplication, which Inductor fuses with its neighbours.

    Inductor of torch 2.11 would call cuBLAS between two kernels that could be one. Delete this with support for 2.11.
    """
    node.target = torch.ops.aten.mul.Tensor
    with node.graph.inserting_after(node):
        dense = node.graph.call_function(torch.ops.aten.contiguous.default, (node,))
    node.replace_all_uses_with(dense, lambda user: user is not dense)
