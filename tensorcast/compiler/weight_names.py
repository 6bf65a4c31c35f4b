"""Names a graph's weights as the whole model does."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule

from tensorcast._compat.frames import guard_identity
from tensorcast.config.options import Options
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import inputs_of
from tensorcast.graph.program import Program
from tensorcast.graph.repeat import RepeatedLayers, check_writes
from tensorcast.weights.roles import weight_roles


class Sources(NamedTuple):
    """Where a graph's inputs come from, for a caller that will run the graph without Dynamo."""

    names: Sequence[str | None]  # for each input; a size has none
    repeated: RepeatedLayers | None  # the layers that the trace has left out
    last_stage_keeps_results: bool = False  # in a pipeline; the other stages' results then hold no values
    returned_modules: Sequence[str] = ()  # whose results the graph must return too

    def attach(self, program: Program) -> None:
        """Record the names on the inputs of a program that has just been traced."""
        for node, name in zip(inputs_of(program.top.graph), self.names, strict=True):
            if name is not None:
                meta_of(node)["source"] = name
        program.last_stage_keeps_results = self.last_stage_keeps_results
        program.returned_modules = self.returned_modules
        if self.repeated is not None:
            check_writes(program.top.graph, self.repeated)
            program.repeated = self.repeated
            program.copies = self.repeated.copies


def name_weights(
    top: GraphModule, source: GraphModule, inputs: Sequence[object], owner: nn.Module, options: Options
) -> None:
    """Give each parameter among the inputs of `top` its name and role in `owner`. `source` is Dynamo's graph.

    After a graph break, Dynamo's names start at the resumed frame, and one graph may serve many modules. Where globs
    could treat those modules differently, the graph is tied to these very tensors.
    """
    roles = weight_roles(owner)
    has_globs = bool(options.quant and options.quant.globs)
    for node, original, real in zip(inputs_of(top.graph), inputs_of(source.graph), inputs, strict=True):
        role = roles.get(id(real))
        if role is None or not isinstance(real, Tensor):
            continue
        if has_globs and real.ndim > 1 and node.meta["name"] != role.name:
            guard_identity(original)
        node.meta |= {"name": role.name, "owned": role}
