"""The shard pass: applies a sharding plan to a graph, which leaves the graph of one rank with its collectives."""

from torch.fx import Graph, GraphModule, Node

from tensorcast.graph.aliasing import is_constant, weight_source
from tensorcast.graph.meta import meta_of
from tensorcast.graph.nodes import aten, inputs_of, is_op, is_tensor, ndim_of, op_name, set_arg, shape_of
from tensorcast.graph.rewrite import eliminate_dead_code, evaluate
from tensorcast.ops.linear import Linear
from tensorcast.ops.moe import moe
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.ops.registry import traits_of
from tensorcast.passes.context import PassContext
from tensorcast.passes.linears import read_linear, unquantized_input, weight_bytes, write_linear
from tensorcast.passes.shard.all_reduce import AllReduceInserter, LocalResult
from tensorcast.passes.shard.embeddings import shard_embeddings
from tensorcast.passes.shard.experts import shard_experts
from tensorcast.passes.shard.local_graph import LocalGraph
from tensorcast.passes.shard.plan import ShardingPlan, is_head, plan_sharding
from tensorcast.passes.shard.regions import linears_after_quantizer
from tensorcast.passes.shard.sequence import shard_sequences
from tensorcast.passes.shard.shared_parts import record_shared_parts
from tensorcast.passes.shard.token_exchange import TokenExchange, flatten_tokens, with_input

LARGE_WEIGHT_BYTES = 2**20  # the report names every weight of this size that stays whole


def _row_parallel_linear(node: Node, linear: Linear[Node], local: LocalGraph, exchange: TokenExchange) -> LocalResult:
    """Multiply this rank's slice of the input by its slice of the weight, which gives a partial sum."""
    plan = local.plan
    split = plan.row_parallel[node]
    x = unquantized_input(linear)
    if plan.group_sizes.get(x, exchange.tp_size) != split.ranks:  # a group of another size has computed the input
        rows = exchange.send(local.whole(x, node, planned=True), split.ranks, node)
        x = flatten_tokens(rows, node, ndim_of(x))
    linear = with_input(linear, local.slice_of(x, split, node), node)
    partial = write_linear(node, local.row_parallel_weights(node, linear, split))
    is_split = node not in plan.unsplit
    if is_split:
        local.context.applied["split_linear"] += 1
    return LocalResult(partial, split.ranks, is_partial=is_split)


def _run_in_other_group(node: Node, local: LocalGraph, exchange: TokenExchange) -> None:
    """Shard a node whose group is not the TP group. Tokens enter such a group through a linear."""
    group_size = local.plan.group_sizes[node]
    shape = shape_of(node)
    linear = read_linear(node)
    if linear is not None:
        x = local.whole(unquantized_input(linear), node, planned=True)
        moved = exchange.send_linear_input(linear, x, group_size, node)
        node.update_arg(0, moved.x)
        if moved.x_scale is not None:
            set_arg(node, "x_scale", moved.x_scale)
    pinned = meta_of(node).pop("pinned", None)
    users = list(node.users)
    local.localize(node)
    evaluate(node)
    if is_head(node):  # no row-parallel linear follows it that would bring the tokens back
        after = node.next
        whole = exchange.bring_back(local.whole(node, after, planned=True), group_size, shape, after)
        if pinned is not None:
            meta_of(whole)["pinned"] = pinned
        for user in users:
            user.replace_input_with(node, whole)


def _quantizes_for_row_parallel(node: Node, plan: ShardingPlan) -> bool:
    """Tell whether a node is a quantizer that will be dead, as each of its linears will quantize its own slice."""
    return is_op(node, *QUANTIZERS) and all(linear in plan.row_parallel for linear in linears_after_quantizer(node))


def _report_unsplit_weights(graph: Graph, plan: ShardingPlan, context: PassContext) -> None:
    for node in graph.nodes:
        is_split = node in plan.group_sizes and node not in plan.unsplit
        if node.op != "call_function" or is_split or weight_source(node):
            continue
        linear = read_linear(node)
        if linear is not None:
            reason = plan.unsplit.get(node, "a router, or a weight too small or not fixed, stays whole")
            context.skip(node, reason, weight_bytes(linear.weight))
            continue
        is_lookup = is_op(node, aten.embedding)
        reason = plan.unsplit.get(node, "no sharding rule fits this op, so its weight stays whole")
        if is_lookup:
            reason = "only the largest table is split, and only with embedding_parallel"
        for weight in node.all_input_nodes:
            is_split_table = is_lookup and weight.op != "placeholder"
            is_whole = is_tensor(weight) and is_constant(weight) and not is_split_table
            if is_whole and weight_bytes(weight) >= LARGE_WEIGHT_BYTES:
                context.skip(node, reason, weight_bytes(weight))


def _shard_node(node: Node, local: LocalGraph, exchange: TokenExchange, all_reduces: AllReduceInserter) -> None:
    plan = local.plan
    linear = read_linear(node)
    if linear and node in plan.splits:  # a column-parallel linear
        local.context.applied["split_linear"] += 1
    if linear and node in plan.row_parallel:
        all_reduces.insert_all_reduce(_row_parallel_linear(node, linear, local, exchange), node)
    elif is_op(node, moe) and node in plan.group_sizes:
        local.localize(node)
        all_reduces.insert_all_reduce(shard_experts(node, local, exchange), node)
    elif plan.group_sizes.get(node, exchange.tp_size) != exchange.tp_size:
        _run_in_other_group(node, local, exchange)
    elif node.op != "placeholder" and not _quantizes_for_row_parallel(node, plan):
        local.localize(node)
        if node not in plan.splits:
            all_reduces.delay_past(node)


def shard_tensors(module: GraphModule, context: PassContext) -> None:
    """Keep this rank's slice of each weight and op, and insert the all-reduces and other collectives."""
    options = context.options
    if not options.splits_tensors:
        return
    graph = module.graph
    shard_embeddings(graph, context)

    plan = plan_sharding(graph, options)
    if options.parallel.dp_ranks_share_layers and options.target == "triton":
        record_shared_parts(module, plan, options.parallel, context.repeated)
    _report_unsplit_weights(graph, plan, context)

    nodes = list(graph.nodes)
    inputs = inputs_of(graph)
    local = LocalGraph(plan, context)
    exchange = TokenExchange(graph, context)
    all_reduces = AllReduceInserter(exchange)
    for cache in [node for node in inputs if node in plan.splits]:
        local.split_cache(cache, inputs[-1].next)
    for node in nodes:
        _shard_node(node, local, exchange, all_reduces)
    eliminate_dead_code(graph)

    if options.parallel.sequence_parallel:
        shard_sequences(module, all_reduces.sources, exchange, context.repeated)
        eliminate_dead_code(graph)
    for node in graph.nodes:
        if traits_of(node.target).is_collective:
            context.applied[op_name(node.target).partition(".")[2]] += 1
