"""Binds a compiled step to its weights and its KV cache once, so that a step is only the replay of a CUDA graph."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import sympy
import torch
from torch import Tensor

from tensorcast._compat.shape_env import original_expression
from tensorcast._compat.tensors import without_ownership
from tensorcast.distributed.cuda_graph_sync import CAPTURE, EAGER
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.paged_step import PagedStep
from tensorcast.graph.nodes import expression, fake_tensor, inputs_of
from tensorcast.graph.size_conditions import size_conditions
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.lowering import warmup
from tensorcast.lowering.cuda_graph_pools import CudaGraphPools
from tensorcast.lowering.cuda_graphs import TOO_FEW_KERNELS, report_no_cuda_graph
from tensorcast.lowering.user_ops import nodes_of_users
from tensorcast.lowering.warmup import SizeValues
from tensorcast.ops.paged import decode_runs
from tensorcast.utils.errors import first_line
from tensorcast.weights.input_utils import addresses_of

Tensors = Mapping[str, Tensor]  # by source


class _CudaGraph(NamedTuple):
    replay: Callable[[], None]
    logits: Tensor  # in the pool of the graphs, so the next replay of any of them may overwrite it
    number: int  # the same on all ranks that captured together
    hidden_states: list[Tensor]


def _least_size(condition: sympy.Basic, shards: int) -> sympy.Integer:
    """Return the size whose path smaller ones take. Under sequence parallelism, so do shards of less than 2 tokens."""
    terms = sympy.preorder_traversal(condition)
    is_about_shard = any(type(term).__name__ == "FloorDiv" and term.args[1] == shards for term in terms)
    return sympy.Integer(2 * shards if is_about_shard else 2)


class BoundStep:
    """Runs one `PagedStep`. `fixed` are its KV cache and block tables, and `varying` the inputs of one shape.

    A shape's varying inputs must always lie at the same addresses, which its CUDA graph holds.
    """

    def __init__(self, prepared: Prepared, step: PagedStep, fixed: Tensors, first: Sequence[Tensors]) -> None:
        """Lower the step if it is new. The kernels for the varying inputs in `first` are compiled meanwhile."""
        self.step = step
        self.hidden_states: list[Tensor] = []  # of the last call, [1, tokens, width] for each of `step.hidden_layers`
        self._fixed = fixed
        nodes = inputs_of(step.program.top.graph)
        self._sources: list[str | None] = [node.meta.get("source") for node in nodes]
        self._sizes: list[tuple[int, sympy.Expr]] = []  # the inputs that are numbers, by position
        self._varying: list[tuple[int, str]] = []
        self._symbols: dict[sympy.Symbol, tuple[str, int]] = {}  # the source and the axis that give each its value
        self._constants: list[tuple[str, int, int]] = []  # the sizes of the step's own tensors that have no symbol
        for position, node in enumerate(nodes):
            source = node.meta.get("source")
            if source is None:
                self._sizes.append((position, expression(node.meta["val"])))
            elif source in first[0] or source in fixed:
                self._note_sizes(source, fake_tensor(node))
                if source in first[0]:
                    self._varying.append((position, source))

        inputs = self._program_inputs(first[0])
        self._compiled = step.lower(prepared, inputs, [self._size_values(varying) for varying in first])
        parallel = prepared.options.parallel
        shards = parallel.tensor_parallel_size if parallel.sequence_parallel else 1
        self._conditions = [(each, _least_size(each, shards)) for each in size_conditions(step.program)]
        self._inputs: list[object] = []  # with the derived weights, once they are bound
        self._addresses = b""

        self._pools = CudaGraphPools()  # of its own, because no graph keeps its result
        self._graphs: dict[StepShape, _CudaGraph] = {}
        self._has_run: set[StepShape] = set()
        self._has_kernels: set[StepShape] = set()  # those whose kernels were compiled in advance
        # Other DP ranks' token counts and the Python state of users' ops must be looked at in every step.
        self.has_checks = self._compiled.counts is not None or bool(nodes_of_users(self._compiled.module.graph))
        self._checked = functools.partial(step.with_checks, prepared) if self.has_checks else None
        self._sync = self._compiled.cuda_graph_sync() if self._compiled.wants_cuda_graphs else None
        reason = self._compiled.why_no_cuda_graph() if self._compiled.wants_cuda_graphs else None
        if reason is not None and reason != TOO_FEW_KERNELS:  # as has the output head that a drafter borrows
            self._give_up_cuda_graphs(reason)
        self.uses_cuda_graphs = self._compiled.wants_cuda_graphs and reason is None
        self._may_capture = self.uses_cuda_graphs

    def _note_sizes(self, source: str, fake: Tensor) -> None:
        for axis, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt):
                self._symbols.setdefault(original_expression(size), (source, axis))
            else:
                self._constants.append((source, axis, size))

    def _size_values(self, varying: Tensors) -> SizeValues:
        return {
            symbol: sympy.Integer((varying[source] if source in varying else self._fixed[source]).shape[axis])
            for symbol, (source, axis) in self._symbols.items()
        }

    def holds_for(self, varying: Tensors) -> bool:
        """Tell whether the graph is right for these sizes. A size of 1 takes the path of 2, as any other token does."""
        tensors = {**self._fixed, **varying}
        if any(tensors[source].shape[axis] != size for source, axis, size in self._constants):
            return False
        sizes = self._size_values(varying)
        leasts = {least for _, least in self._conditions}
        values = {least: {symbol: max(size, least) for symbol, size in sizes.items()} for least in leasts}
        return all(condition.xreplace(values[least]) is not sympy.false for condition, least in self._conditions)

    def _program_inputs(self, varying: Tensors) -> list[object]:
        tensors = {**self.step.state.tensors(), **self.step.unnamed, **self._fixed, **varying}
        return self._with_sizes([None if source is None else tensors[source] for source in self._sources], varying)

    def _with_sizes(self, inputs: Sequence[object], varying: Tensors) -> list[object]:
        inputs = list(inputs)
        values = self._size_values(varying)
        for index, size in self._sizes:
            inputs[index] = int(size.xreplace(values))
        for index, source in self._varying:
            inputs[index] = varying[source]
        return inputs

    def bind(self, varying: Tensors, keeps_memory: bool) -> None:
        """Look up the weights, and bring their quantized and sharded forms up to date.

        With `keeps_memory`, the step goes on reading the same memory even if the model is moved or converted.
        """
        inputs = self._program_inputs(varying)
        if self._compiled.derive is not None:
            derived = self._compiled.derive(inputs)
            derived.repack()
            inputs += derived.tensors if self._checked is None else ()
        for index, _ in (*self._sizes, *self._varying):
            inputs[index] = None
        addresses = addresses_of([value for value in inputs if isinstance(value, Tensor)])
        if addresses != self._addresses:
            self.drop_cuda_graphs()
        if keeps_memory and self._checked is None:
            inputs = [value.detach() if isinstance(value, Tensor) else value for value in inputs]
        self._inputs = inputs
        self._addresses = addresses

    def unbind(self) -> None:
        """Let go of the weights. The CUDA graphs serve again if the next `bind` finds them in the same places."""
        self._inputs = []

    def drop_cuda_graphs(self) -> None:
        """Forget the graphs. They hold the sizes of the KV cache, so a new one at the same address cannot use them."""
        self._graphs.clear()
        self._has_run.clear()
        self.hidden_states = []

    def compile_kernels(self, by_shape: Mapping[StepShape, Tensors]) -> None:
        """Compile the kernels for new shapes in threads. Their first launches would compile them one by one."""
        new = [shape for shape in by_shape if shape not in self._has_kernels and shape not in self._has_run]
        if new and self._compiled.on_gpu:
            launches = []
            for run_length in {shape.run_length for shape in new}:
                sizes = [self._size_values(by_shape[shape]) for shape in new if shape.run_length == run_length]
                with decode_runs(run_length):
                    launches += warmup.first_launches(self.step.program, self._compiled.options, sizes)
            with warmup.compiling_launches(launches):
                self._has_kernels.update(new)

    def __call__(self, shape: StepShape, varying: Tensors) -> Tensor:
        """Run a step, and return its logits. A shape runs eagerly at its first use, and is captured at its second."""
        if self._checked is not None:
            with decode_runs(shape.run_length):
                outputs = self._checked(shape.run_length)(*self._with_sizes(self._inputs, varying))
            logits, *self.hidden_states = cast(Sequence[Tensor], outputs)
            return logits
        report = self.step.report
        report.calls += 1
        graph = self._graphs.get(shape)
        mode = CAPTURE if self._may_capture and shape in self._has_run else EAGER
        if graph is not None:
            mode = graph.number
        mode, number = self._sync.agree(mode) if self._sync else (mode, 0)
        if mode == CAPTURE:
            graph = self._capture(shape, varying, number)
        if graph is None or mode == EAGER:
            logits, *self.hidden_states = self._forward(shape, self._with_sizes(self._inputs, varying))
            if self.uses_cuda_graphs:  # otherwise steps are not padded, and have any shape
                self._has_run.add(shape)  # only now, because a capture cannot finish an interrupted autotuning
            return logits
        graph.replay()
        report.replays += 1
        if self._sync:
            self._sync.watch(graph.logits.device)
        self.hidden_states = graph.hidden_states
        return graph.logits

    def _forward(self, shape: StepShape, inputs: Sequence[object]) -> Sequence[Tensor]:
        with decode_runs(shape.run_length):
            return self._compiled.module.forward(*inputs)

    def _capture(self, shape: StepShape, varying: Tensors, number: int) -> _CudaGraph | None:
        inputs = self._with_sizes(self._inputs, varying)
        capture = self._pools.current(next(iter(varying.values())).device)
        if capture is None:
            return None
        try:
            replay, outputs = capture(lambda: self._forward(shape, inputs))
        except Exception as error:  # nothing has run, and the eager call that follows raises any error of an op's own
            self._may_capture = False
            self._give_up_cuda_graphs(f"capture failed: {first_line(error)}")
            return None
        if self._sync:
            self._sync.keep(replay)
        logits, *hidden_states = map(without_ownership, cast(Sequence[Tensor], outputs))
        self._graphs[shape] = _CudaGraph(replay, logits, number, hidden_states)
        return self._graphs[shape]

    def _give_up_cuda_graphs(self, reason: str) -> None:
        report_no_cuda_graph(self.step.report, reason)
        warnings.warn(f"tensorcast's engine runs without CUDA graphs, which is slower, because {reason}", stacklevel=1)
