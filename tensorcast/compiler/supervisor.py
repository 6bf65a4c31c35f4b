"""Runs around each call of a compiled function, so that the options apply outside its graphs too."""

import contextlib
import functools
import inspect
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Protocol

import torch
from torch import nn
from torch.fx import GraphModule

from tensorcast._compat import dynamo
from tensorcast._compat.frames import reads_parameters_of_self
from tensorcast.compiler.eager.linears import EagerLinears, unnamed_weights
from tensorcast.compiler.eager.products import QuantizingMode
from tensorcast.compiler.eager.unestimated import UnestimatedOps
from tensorcast.compiler.forward_hooks import hooked_modules, user_hooks
from tensorcast.compiler.recurrent import tracing_recurrent_ops
from tensorcast.config.options import Options
from tensorcast.distributed import groups
from tensorcast.graph.report import Report
from tensorcast.lowering.warmup import capturing
from tensorcast.utils.extensions import user_extensions
from tensorcast.weights.store import WeightStore

MAX_GRAPHS = 256  # for one function of one `torch.compile`; after a graph break, each layer may have its own
MANY_GRAPHS = 8  # Dynamo's own limit
HOOK_ADVICE = (
    "a hook that appends to a list or counts its calls makes every call compile again, so have it write to a dict or "
    "a tensor"
)


class SupervisedBackend(Protocol):
    """What a supervisor needs of its backend."""

    owner: nn.Module | None
    store: WeightStore

    def add_report(self, report: Report) -> None: ...


class _FastPathSwitch:
    """Keeps `torch.nn`'s fused attention layers off while any thread needs that, because they hide their linears.

    Dynamo guards on torch's process-wide flag, so it must be off in every call and not only during capture.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._was_enabled = True

    def turn_off(self) -> None:
        with self._lock:
            if not self._calls:
                self._was_enabled = torch.backends.mha.get_fastpath_enabled()
                torch.backends.mha.set_fastpath_enabled(False)
            self._calls += 1

    def restore(self) -> None:
        with self._lock:
            self._calls -= 1
            if not self._calls:
                torch.backends.mha.set_fastpath_enabled(self._was_enabled)


_fast_path = _FastPathSwitch()  # one for the process, like the flag


def module_behind(function: object) -> nn.Module | None:
    """Return the module that a function given to `torch.compile` is a method or a wrapper of."""
    function = getattr(function, "compiled_function", function)
    if callable(function):
        function = inspect.unwrap(function, stop=lambda inner: hasattr(inner, "__self__"))
    candidate = getattr(function, "__self__", function)
    return candidate if isinstance(candidate, nn.Module) else None


def _is_method(function: object) -> bool:
    function = getattr(function, "compiled_function", function)
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    return code is not None and code.co_varnames[:1] == ("self",)


def _state_for_estimates(*modules: nn.Module) -> object:
    return hooked_modules(*modules), user_extensions()


def _state_for_running(*modules: nn.Module) -> object:
    extensions = user_extensions()
    if extensions:
        extensions = [extension for extension in extensions if extension.kind != "cost"]
    return hooked_modules(*modules), extensions


def _state_for_one_rank(*modules: nn.Module) -> object:
    """The ranks of `run_ranks` are threads, which share Dynamo's cache and must not run each other's graphs."""
    return _state_for_running(*modules), groups.rank()


class Supervisor:
    """Belongs to one `torch.compile` of one backend, or to one prepared model.

    `model` is the module that was compiled, if a module was. `eager_mode` makes the dispatch mode that handles the ops
    outside the graphs of a call, if the options need one.
    """

    def __init__(self, backend: SupervisedBackend, options: Options, function: object, model: nn.Module | None) -> None:
        self.backend = backend
        self.options = options
        self.key = sys.intern(f"{id(backend.store)} {options!r} {list(map(id, options.passes))}")
        self.model = model
        self.eager_mode: Callable[[], dynamo.EagerMode] | None = None
        if options.target == "cost":
            self.eager_mode = UnestimatedOps
        elif options.repacks_weights:
            linears = EagerLinears(options, backend.store, model, backend.add_report)
            self.eager_mode = functools.partial(QuantizingMode, linears)
        may_fuse = model is None or any(isinstance(module, nn.MultiheadAttention) for module in model.modules())
        self._stops_fast_path = self.eager_mode is not None and may_fuse
        self._is_method = _is_method(function)
        self._graph_counts: Counter[CodeType] = Counter()
        self._reopened: set[CodeType] = set()

    @staticmethod
    def of_running_call() -> "Supervisor | None":
        """Return the supervisor of this thread's innermost compiled call."""
        supervisor = dynamo.current.supervisor
        return supervisor if isinstance(supervisor, Supervisor) else None

    @staticmethod
    def guard_frame(options: Options) -> None:
        """Have Dynamo compile its current frame again when forward hooks, users' extensions or the rank change."""
        if options.target == "cost":
            dynamo.guard_frame(_state_for_estimates)
        else:
            dynamo.guard_frame(_state_for_one_rank if options.shards else _state_for_running)

    def check_names(self, graph: GraphModule, options: Options) -> None:
        """Raise if there are globs, and a graph starts inside a submodule whose name is unknown."""
        knows_names = self.model is not None or self._is_method
        if not knows_names and options.quant and options.quant.globs and reads_parameters_of_self(graph):
            raise unnamed_weights("a graph break splits this function's model")

    def may_be_inlined(self, outer: object) -> bool:
        """Tell whether the function may become part of a graph that is captured under the supervisor `outer`.

        A prepared model and an estimate decide for everything that they call.
        """
        if self.options.target == "triton" and not self.options.repacks_weights:
            return True
        if not isinstance(outer, Supervisor):
            return False
        return outer.backend.owner is not None or outer.options.target == "cost" or outer.options == self.options

    def enter_call(self) -> Callable[[], None]:
        """Set up one call, and return the function that ends it."""
        dynamo.reopen_used_up_code(self.key, self._reopened)
        # Under torch's "force_eager" stance a model runs as it is, but a Runtime must still learn of the work.
        is_off = dynamo.is_forced_eager() and self.options.target == "triton"
        mode = None if self.eager_mode is None or is_off else self.eager_mode()
        outer = dynamo.current.supervisor
        dynamo.current.supervisor = self
        outer_mode = dynamo.swap_eager_mode(mode)
        if self._stops_fast_path:
            _fast_path.turn_off()

        def leave() -> None:
            if self._stops_fast_path:
                _fast_path.restore()
            dynamo.swap_eager_mode(outer_mode)
            dynamo.current.supervisor = outer

        return leave

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Supervise a call of a function that was compiled with a wrapper around the backend."""
        leave = self.enter_call()
        try:
            yield
        finally:
            leave()

    @contextlib.contextmanager
    def capturing(self, code: CodeType) -> Iterator[None]:
        """Apply our limit on recompilations, and bind the recurrent ops, while Dynamo captures a frame of this code."""
        self._graph_counts[code] += 1
        count = self._graph_counts[code]
        if count == MANY_GRAPHS + 1 and self.model is not None and user_hooks(self.model):
            warnings.warn(f"this model keeps compiling, which is many times slower; {HOOK_ADVICE}", stacklevel=1)
        may_compile = count <= dynamo.graph_limit(MAX_GRAPHS)
        with dynamo.capture_settings(may_compile), capturing(), tracing_recurrent_ops(self.options):
            yield


def without_eager_mode(graph: Callable[..., object]) -> Callable[..., object]:
    """Wrap a compiled graph, so that the mode for the ops outside the graphs does not see its ops."""

    def run(*inputs: object) -> object:
        dynamo.current.graphs_run += 1
        mode = dynamo.swap_eager_mode(None)
        try:
            return graph(*inputs)
        finally:
            dynamo.swap_eager_mode(mode)

    return run
