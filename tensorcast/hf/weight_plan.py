"""Finds out how a model's graph quantizes and shards each weight, by a trial capture that runs nothing."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from tensorcast._compat.frames import Untraceable
from tensorcast.compiler.checks import check_effect
from tensorcast.cost.analysis.memory import resident_forms
from tensorcast.graph.nodes import ndim_of, scale_groups
from tensorcast.graph.repeat import NotRepeatable
from tensorcast.hf.model_trace import ModelTrace, trace_model
from tensorcast.hf.stored_traces import StoredTraces
from tensorcast.utils.errors import first_line
from tensorcast.utils.libraries import traces_user_code
from tensorcast.weights.transforms import NO_ROWS, WeightTransform

if TYPE_CHECKING:
    from tensorcast.hf.compiled_forward import Prepared

Transforms = dict[str, list[WeightTransform]]  # by the name of a parameter

logger = logging.getLogger(__name__)


class WeightPlan(NamedTuple):
    transforms: Transforms  # of the parameters that the graph reads only transformed
    scale_groups: list[list[str]]  # the names of weights that share a global scale


def call_forward(forward: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return forward(*args, **kwargs)


def _plan_of(prepared: "Prepared", trace: ModelTrace) -> WeightPlan:
    assert trace.program is not None  # with quantization or sharding, the backend has raised an error
    check_effect([trace.report], prepared.options)
    forms = resident_forms(trace.program)
    parameters = {name for name, _ in prepared.model.named_parameters()}
    named = {node: node.meta["source"] for node in forms if node.meta.get("source") in parameters}
    transforms = {name: list(forms[node]) for node, name in named.items() if forms[node] and () not in forms[node]}
    elsewhere = [node for node in named if node.meta.get("in_other_stage")]
    transforms |= {named.pop(node): [NO_ROWS] for node in elsewhere if ndim_of(node)}
    return WeightPlan(transforms, [[named[node] for node in group] for group in scale_groups(named)])


def trace_one_layer_of_each_kind(prepared: "Prepared", input_ids: Tensor) -> ModelTrace | None:
    """Trace a language model without a KV cache, which changes no weight's use where the cache is a plain one."""
    from tensorcast.hf.caches import has_plain_cache  # these import transformers, which other models do not need
    from tensorcast.hf.short_model import ShortModel

    def reject_user_code(module: GraphModule, _: object) -> None:
        if traces_user_code(module):
            raise NotRepeatable("code of the user's may do something else with a KV cache")

    short = ShortModel.of(prepared.model, prepared.__wrapped__, prepared.options)
    if short is None or not has_plain_cache(prepared.model):
        return None
    try:
        arguments = (input_ids,), {"use_cache": False}
        return trace_model(prepared, short, call_forward, arguments, {"input_ids": input_ids}, reject_user_code)
    except (NotRepeatable, *Untraceable) as error:
        logger.info("every layer is traced, because %s", first_line(error))
        return None


def plan_weights(prepared: "Prepared", args: Sequence[Any], kwargs: Mapping[str, object]) -> WeightPlan:
    """Capture a call, which must be one graph. The plan for a transformers model and its token ids is kept on disk."""
    model = prepared.model
    takes_ids = getattr(model, "main_input_name", None) == "input_ids" and hasattr(model, "save_pretrained")
    if not (takes_ids and len(args) == 1 and not kwargs and type(args[0]) is Tensor):
        return _plan_of(prepared, trace_model(prepared, None, call_forward, (args, kwargs), {}))

    (input_ids,) = args
    stored = StoredTraces(prepared, "weight plan", input_ids.shape, input_ids.dtype)
    found = stored.load()
    if found is not None:
        return found[0]
    trace = trace_one_layer_of_each_kind(prepared, input_ids)
    trace = trace or trace_model(prepared, None, call_forward, (args, kwargs), {"input_ids": input_ids})
    return stored.store(_plan_of(prepared, trace), trace.state)
