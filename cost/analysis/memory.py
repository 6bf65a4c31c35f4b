"""What a graph keeps in memory: weights as `prepare` would hold them, the KV cache, and its live activations."""

from collections.abc import Callable, Collection

import sympy
from torch.fx import Graph, Node

from tensorcast.cost.analysis.masks import attention_operands, is_attention
from tensorcast.cost.analysis.sizes import node_bytes
from tensorcast.cost.model.expressions import Term
from tensorcast.graph.aliasing import aliased_input, is_free, root_of
from tensorcast.graph.nodes import inputs_of, is_op, is_tensor, item_of, ndim_of, node_inputs, outputs_of
from tensorcast.graph.program import Program
from tensorcast.ops.sparse import SPARSE, sparse_args
from tensorcast.weights.transforms import WeightTransform, is_transform, transform_results

UNTRANSFORMED: WeightTransform = ()
Forms = dict[WeightTransform, sympy.Expr]  # the bytes of each form in which a graph reads one input


def _is_read_directly(node: Node) -> bool:
    """Tell whether anything but a weight transform reads a value. Blocks answer for their own inputs."""
    for user in node.users:
        if node.op == "placeholder" and user.op == "call_module":
            continue
        is_view = is_free(user) and aliased_input(user) is node
        if _is_read_directly(user) if is_view else not is_transform(user):
            return True
    return False


def _forms(graph: Graph) -> dict[Node, Forms]:
    transformed = transform_results(graph)
    forms: dict[Node, Forms] = {}
    for node in inputs_of(graph):
        forms[node] = {transform: node_bytes(results[0]) for transform, results in transformed.get(node, {}).items()}
        if _is_read_directly(node):
            forms[node][UNTRANSFORMED] = node_bytes(node)
    return forms


def resident_forms(program: Program) -> dict[Node, Forms]:
    """Return, for each input of a program, the forms in which it is read: as it is, quantized, sharded and so on."""
    forms = _forms(program.top.graph)
    for name, block in program.blocks.items():
        block_forms = _forms(block.graph).values()
        for call in program.calls(name):
            for source, inner in zip(node_inputs(call), block_forms, strict=True):
                if source in forms:
                    forms[source] |= inner
                    if UNTRANSFORMED in inner:  # the block has the sizes of its first call
                        forms[source][UNTRANSFORMED] = node_bytes(source)
    return forms


def is_weight(source: Node) -> bool:
    return source.meta["role"] in ("parameter", "buffer") and not source.meta["written"]


def kind_of(source: Node) -> str:
    """Classify a graph input as "weights", "kv_cache" or "activations"."""
    if source.meta["written"] and ndim_of(source) >= 3:
        return "kv_cache"
    return "weights" if is_weight(source) else "activations"


def _keys_and_values(graph: Graph) -> set[Node]:
    attentions = [attention_operands(node) for node in graph.nodes if is_attention(node)]
    caches = [(attention.k, attention.v) for attention in attentions]
    caches += [sparse_args(node).caches for node in graph.nodes if is_op(node, *SPARSE)]
    return {root_of(operand) for pair in caches for operand in pair}


def allocated_outputs(program: Program) -> set[Node]:
    """Return the tensors that a graph allocates and returns."""
    returned = {root_of(node) for node in program.top.graph.output_node().all_input_nodes if is_tensor(node)}
    return {node for node in returned if node.op != "placeholder"}


def returned_cache(program: Program) -> set[Node]:
    """Return the keys and values that a graph allocates and returns, as it does for a dynamic KV cache."""
    found = _keys_and_values(program.top.graph)
    for name, block in program.blocks.items():
        inner = _keys_and_values(block.graph)
        indices = [index for index, output in enumerate(outputs_of(block.graph)) if root_of(output) in inner]
        results = [item_of(call, index) for call in program.calls(name) for index in indices]
        found |= {root_of(result) for result in results if result is not None}
    return found & allocated_outputs(program)


def live_bytes(
    graph: Graph, excluded: Collection[Node], term_of: Callable[[sympy.Expr], Term]
) -> dict[Node, list[Term]]:
    """Return, for each node, the sizes of the activations that are alive while it runs."""
    roots = {node: root_of(node) for node in graph.nodes}
    last_reader = {roots[source]: node for node in graph.nodes for source in node.all_input_nodes}
    live: dict[Node, list[Term]] = {}
    alive: dict[Node, Term] = {}
    for node in graph.nodes:
        cost = node.meta["cost"]
        is_call = node.op == "call_function"
        allocates = is_call and roots[node] is node and is_tensor(node) and not is_transform(node)
        if allocates and node not in excluded and cost.stored:
            alive[node] = term_of(node_bytes(node))
        # The results of an op that has several are alive here already, although their getitems own them.
        has_several_results = is_call and not is_tensor(node) and cost.name
        results = node_bytes(node) if has_several_results else 0
        live[node] = [*alive.values(), term_of(cost.work.scratch), term_of(results)]
        alive = {value: size for value, size in alive.items() if last_reader.get(value, value) > node}
    return live
