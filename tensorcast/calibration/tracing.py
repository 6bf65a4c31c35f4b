"""Traces a model to the graph that calibration runs: flat, with its ops recognized and its schemes planned."""

import dataclasses
import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from tensorcast._compat.fake_tensors import fake_mode_of, faking
from tensorcast._compat.frames import Untraceable
from tensorcast._compat.fx import tree_leaves, tree_map_only
from tensorcast.calibration.samples import Batch, takes_token_ids
from tensorcast.calibration.sites import Matrix, Site, find_matrices, find_sites
from tensorcast.config.options import Options, QuantConfig
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import fake_value, inputs_of, shape_of
from tensorcast.graph.program import Program
from tensorcast.hf.capture_setup import install_output_hooks, use_grouped_experts
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.model_trace import DataDependentError, DynamoIsOff, ModelTrace, trace_model
from tensorcast.hf.weight_plan import call_forward, trace_one_layer_of_each_kind
from tensorcast.utils.errors import TensorcastError, first_line

MAX_SHAPES = 16  # each takes a trace of its own


@dataclass(eq=False)
class Trace:
    """The graph for the batches of one shape."""

    module: GraphModule
    tensors: dict[Node, Tensor]  # the inputs that belong to the model
    sample_inputs: dict[Node, int]  # the other inputs, each with its index in `Batch.tensors`
    matrices: dict[Node, list[Matrix | None]]
    sites: list[Site]


class NotOneGraph(TensorcastError):
    """Raised for a model whose call cannot be captured as a whole."""


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and the like for a while."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def on_model_device(model: nn.Module, batch: Batch) -> Batch:
    """Copy a batch to the model's device. A tensor that it holds twice stays one, as attention may test for that."""
    device = next(model.parameters()).device
    copies = {id(tensor): tensor.detach().to(device, copy=True) for tensor in batch.tensors}
    return Batch(*tree_map_only(Tensor, lambda tensor: copies[id(tensor)], (batch.args, batch.kwargs)))


def _capture(prepared: Prepared, batch: Batch) -> tuple[ModelTrace, list[str]]:
    """Trace one call. Also return the names that the batch's tensors have in the trace."""
    model = prepared.model
    tensors = batch.tensors
    kwargs = batch.kwargs
    if takes_token_ids(model) and batch.is_text:
        trace = trace_one_layer_of_each_kind(prepared, *tensors)
        if trace is not None:
            return trace, ["input_ids"]
    if hasattr(model, "save_pretrained") and "use_cache" in inspect.signature(prepared.__wrapped__).parameters:
        kwargs = {"use_cache": False} | kwargs
    named = {f"<sample>.{index}": tensor for index, tensor in enumerate(tensors)}
    return trace_model(prepared, None, call_forward, (batch.args, kwargs), named), list(named)


def _flatten(program: Program) -> GraphModule:
    """Inline the blocks, and give each layer fake values of its own, from which aliases are read."""
    flat = Program(program.inlined())
    with faking(fake_mode_of([fake_value(node) for node in inputs_of(flat.top.graph)])):
        flat.cleanup()
    return flat.top


def _trace(prepared: Prepared, batch: Batch, with_caches: bool) -> Trace:
    try:
        captured, names = _capture(prepared, on_model_device(prepared.model, batch))
    except DynamoIsOff as error:
        raise TensorcastError("calibration traces the model, and Dynamo is turned off here") from error
    except (*Untraceable, DataDependentError) as error:  # if the samples are at fault, running the model will say so
        raise NotOneGraph(f"the model is not one graph ({first_line(error)})") from error
    assert captured.program is not None  # with quantization, the backend has raised an error
    module = _flatten(captured.program)
    known = captured.state.tensors() | captured.unnamed
    sources = {node: meta_of(node)["source"] for node in inputs_of(module.graph) if node.users}
    tensors = {node: known[source] for node, source in sources.items() if source not in names}
    sample_inputs = {node: names.index(source) for node, source in sources.items() if source in names}
    matrices = find_matrices(module.graph)
    return Trace(module, tensors, sample_inputs, matrices, find_sites(matrices, with_caches))


def _signature(batch: Batch) -> str:
    """Describe what a graph depends on: the tensors' layouts, which of them are the same, and the other values."""
    leaves = tree_leaves((batch.args, batch.kwargs))
    ids = list(map(id, leaves))
    described = [(x.shape, x.dtype, ids.index(id(x))) if isinstance(x, Tensor) else x for x in leaves]
    return repr([list(batch.kwargs), described])


def trace_batches(model: nn.Module, batches: Sequence[Batch], quant: QuantConfig) -> list[Trace]:
    """Return the trace of each batch. Batches of one shape share theirs, and all traces have the same sites."""
    earlier: Prepared | None = vars(model).get("_tensorcast")
    options = Options(quant=dataclasses.replace(quant, kv_cache=None), disable=("quantize", "shard", "fuse"))
    prepared = Prepared(model, earlier.__wrapped__ if earlier else model.forward, options)
    examples = {_signature(batch): batch for batch in batches}
    if len(examples) > MAX_SHAPES:
        raise TensorcastError(
            f"the samples have {len(examples)} different shapes, and each would be traced; give at most {MAX_SHAPES}"
        )
    use_grouped_experts(model)
    install_output_hooks(model)
    with evaluating(model), torch.no_grad():
        traces = {key: _trace(prepared, batch, bool(quant.kv_cache)) for key, batch in examples.items()}
    paths = {tuple((site.name, len(site.matrices)) for site in trace.sites) for trace in traces.values()}
    if len(paths) > 1:
        raise TensorcastError("these samples run through different linears of the model; give samples of one kind")
    return [traces[_signature(batch)] for batch in batches]


def rows_at(traces: Sequence[Trace], index: int) -> int:
    """Return how many rows, such as tokens, all batches together bring to a site."""
    return sum(math.prod(shape_of(trace.sites[index].inputs[0])[:-1]) for trace in traces)
