"""Tensor parallelism: rewrites a graph into one rank's part of a plan. Collectives follow from the placements."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from tensorcast.errors import TensorcastError
from tensorcast.formats import parse_format
from tensorcast.graph.aliasing import is_constant, root_of, weight_source
from tensorcast.graph.nodes import args_of, aten, inputs_of, is_op, is_tensor, val
from tensorcast.graph.rewrite import emit, evaluate, substitute
from tensorcast.ops.collectives import all_gather, all_reduce
from tensorcast.ops.moe import Mixture, Stack, moe
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.passes.context import Context
from tensorcast.passes.linears import Linear, quantize_input, read_linear, unquantized_input, weight_bytes, write_linear
from tensorcast.passes.shard.placement import PARTIAL, Split, locate
from tensorcast.passes.shard.plan import Plan, code_readers, plan_sharding
from tensorcast.weights.recipes import Runs, take, take_nibbles

LARGE_WEIGHT = 2**20  # bytes; a larger weight that stays whole is named in the report
Weights = TypeVar("Weights", Linear, Stack)


@dataclass
class Rank:
    """Gives each node of one rank's graph the parts of its inputs that it needs."""

    plan: Plan
    context: Context
    whole: dict[Node, Any]  # the fake values before sharding
    escaping: set[Node]
    gathers: dict[Node, Node] = field(default_factory=dict)

    def _cut(self, x: Node, dim: int, runs: Runs, before: Node) -> Node:
        if runs == ((0, val(x).shape[dim]),):
            return x
        tied = dim == 0 and any(is_op(user, aten.embedding) for user in x.users)  # stays whole, so a view is enough
        if is_constant(x) and not (tied and len(runs) == 1):
            return emit(before, take, x, dim, runs)
        parts = [emit(before, aten.slice.Tensor, x, dim, start, stop, 1) for start, stop in runs]
        return parts[0] if len(parts) == 1 else emit(before, aten.cat.default, parts, dim)

    def _gathered(self, x: Node, before: Node) -> Node:
        split = self.plan.held[x]
        everything = ((0, self.whole[x].shape[split.dim]),)
        if x not in self.gathers:
            result = x
            if any(runs != everything for runs in split.runs):
                result = emit(before, all_gather, x, split.dim, split.sizes)
                result = self._cut(result, split.dim, locate(everything, split.gathered) or (), before)
                self.context.applied["all_gather"] += 1
                if before.op != "output" and x.meta.get("part") != "head":
                    self.context.skip(before, "it needs a split value whole, so the ranks gather it")
            if x in self.escaping:
                result.meta["pinned"] = self.whole[x]
            self.gathers[x] = result
        return self.gathers[x]

    def part_of(self, x: Node, wanted: Split | None, before: Node) -> Node:
        if held := self.plan.held.get(x):
            if wanted and wanted.dim == held.dim:
                places = [locate(*pair) for pair in zip(wanted.runs, held.runs, strict=True)]
                if None not in places:
                    return self._cut(x, held.dim, places[self.context.rank] or (), before)
            x = self._gathered(x, before)
        return self._cut(x, wanted.dim, wanted.runs[self.context.rank], before) if wanted else x

    def localize(self, node: Node) -> None:
        needs, split = self.plan.needs.get(node, {}), self.plan.held.get(node)
        parts = {x: self.part_of(x, needs.get(x), node) for x in node.all_input_nodes}
        node.args, node.kwargs = map_arg(node.args, parts.__getitem__), map_arg(node.kwargs, parts.__getitem__)
        if split is None:
            return
        size = split.sizes[self.context.rank]
        if is_op(node, aten.reshape, aten.expand):
            node.update_arg(1, [size if dim == split.dim else n for dim, n in enumerate(args_of(node)[1])])
        elif is_op(node, aten.slice) and args_of(node)[1] % val(node).ndim == split.dim:
            node.args = (node.args[0], split.dim, 0, size, 1)
        elif (layer := read_linear(node)) and (format := parse_format(layer.format)).rows > 1:
            node.update_arg(Linear._fields.index("format"), str(format._replace(rows=split.tiles(0, format.rows)[1])))
        node.meta.pop("pinned", None)
        node.meta["placement"] = split
        evaluate(node)

    def own_cache(self, cache: Node, start: Node) -> None:
        split = self.plan.held.pop(cache)
        local = emit(start, take, cache, split.dim, split.runs[self.context.rank])
        cache.replace_all_uses_with(local, lambda user: user is not local)
        local.meta["placement"] = self.plan.held[local] = split
        for user in local.users:
            self.plan.needs[user][local] = self.plan.needs[user].pop(cache)

    def _columns(self, node: Node, layer: Weights, split: Split) -> Weights:
        """This rank's columns of a weight or a stack, with the scales and zero points of their groups."""
        format, runs, last = parse_format(layer.format), split.runs[self.context.rank], val(layer.weight).ndim - 1
        weight = (
            emit(node, take_nibbles, layer.weight, runs)
            if format.nibbles
            else self.part_of(layer.weight, split.on(last), node)
        )
        if not format.group:
            return layer._replace(weight=weight)
        tiles, group = split.tiles(last, format.group)
        scale, zero = (table and self.part_of(table, tiles, node) for table in (layer.scale, layer.zero))
        return layer._replace(weight=weight, scale=scale, zero=zero, format=str(format._replace(group=group)))

    def _rows(self, node: Node, stack: Stack, split: Split) -> Stack:
        format = parse_format(stack.format)
        tiles, height = split.tiles(1, max(format.rows, 1))
        cuts = {"weight": split, "outer": split, "bias": split, "scale": tiles, "zero": tiles}
        parts: Any = {name: self.part_of(x, cut, node) for name, cut in cuts.items() if (x := getattr(stack, name))}
        return stack._replace(**parts, format=str(format._replace(rows=min(format.rows, height))))

    def sum_over_widths(self, node: Node) -> None:
        """Each rank has some of every expert's inner channels, and the first one the last bias."""
        self.localize(node)
        m, split = Mixture.read(node.args), self.plan.widths[node]
        inner, rows = sum(split.sizes), split.on(1)
        if m.gate.pairing == "neighbours":
            rows = split.moved(1, lambda index: 2 * index)
        elif m.gate.pairing == "halves":
            rows = Split(1, tuple((*runs, *((a + inner, b + inner) for a, b in runs)) for runs in split.runs))
        down = self._columns(node, m.down, split)._replace(bias=None if self.context.rank else m.down.bias)
        partial = emit(node, moe, *m._replace(up=self._rows(node, m.up, rows), down=down).flat())
        partial.meta["placement"] = PARTIAL
        substitute(node, emit(node, all_reduce, partial, len(split.runs)))
        self.context.applied.update(["split_experts", "all_reduce"])

    def sum_over_ranks(self, node: Node, layer: Linear) -> None:
        """The bias is added once, after the sum."""
        split = self.plan.rows[node]
        x = self.part_of(unquantized_input(layer), split, node)
        quantizer = layer.x_scale and layer.x.args[0]
        inputs: Any = quantize_input(node, quantizer.target, x, *quantizer.args[1:]) if quantizer else {"x": x}
        partial = write_linear(node, self._columns(node, layer, split)._replace(bias=None, **inputs))
        partial.meta["placement"] = PARTIAL
        total = emit(node, all_reduce, partial, len(split.runs))
        substitute(node, total if layer.bias is None else emit(node, aten.add.Tensor, total, layer.bias))
        self.context.applied["all_reduce"] += 1


def _only_feeds_sums(node: Node, plan: Plan) -> bool:
    """A quantizer whose linears will each quantize their own part."""
    return is_op(node, *QUANTIZERS) and all(reader in plan.rows for reader in code_readers(node))


def shard_tensors(module: GraphModule, context: Context) -> None:
    graph = module.graph
    if context.options.ranks == 1:
        return
    plan, nodes = plan_sharding(graph, context.options.ranks), list(graph.nodes)
    escaping = {node for node in plan.held if "pinned" in root_of(node).meta}
    rank = Rank(plan, context, {node: val(node) for node in plan.held}, escaping)
    _report_whole_weights(graph, plan, context)
    inputs = inputs_of(graph)
    for cache in [node for node in inputs if node in plan.held]:
        rank.own_cache(cache, inputs[-1].next)
    for node in nodes:
        if node in plan.rows:
            rank.sum_over_ranks(node, read_linear(node))  # type: ignore[arg-type]
        elif node in plan.widths:
            rank.sum_over_widths(node)
        elif node.op != "placeholder" and not _only_feeds_sums(node, plan):
            context.applied.update(["split_linear"] if node in plan.held and read_linear(node) else [])
            rank.localize(node)


def _report_whole_weights(graph: Graph, plan: Plan, context: Context) -> None:
    for node in graph.nodes:
        if node.op != "call_function" or node in plan.held or node in plan.rows | plan.widths or weight_source(node):
            continue
        if layer := read_linear(node):
            context.skip(node, "a router, or a weight too small or not fixed, stays whole", weight_bytes(layer.weight))
            continue
        for weight in filter(is_constant, filter(is_tensor, node.all_input_nodes)):
            if weight_bytes(weight) >= LARGE_WEIGHT:
                context.skip(node, "no sharding rule fits this op, so its weight stays whole", weight_bytes(weight))


def check_placements(graph: Graph) -> None:
    """A partial sum may go nowhere but into an all-reduce."""
    for node in graph.nodes:
        if node.meta.get("placement") == PARTIAL:
            for user in node.users:
                if not is_op(user, all_reduce):
                    where = "the graph's output" if user.op == "output" else user.name
                    raise TensorcastError(f"the partial sum {node.name} reaches {where} before an all-reduce")
