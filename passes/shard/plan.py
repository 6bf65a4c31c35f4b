"""Chooses what each rank computes. Every rank reaches the same plan, because it holds the runs of all of them.

A linear whose input is split gives a partial sum. From each such linear, the wish for a split travels back through
the graph until it meets linears that can make it from their own rows. Whatever lies between is split with them.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from tensorcast.errors import TensorcastError
from tensorcast.formats import parse_format
from tensorcast.graph.aliasing import storages, weight_source, written_by, written_storages
from tensorcast.graph.nodes import args_of, aten, is_op, val
from tensorcast.ops.attention import attention
from tensorcast.ops.moe import Mixture, moe
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.passes.linears import Linear, read_linear, unquantized_input
from tensorcast.passes.shard.placement import Misaligned, Split, locate, union
from tensorcast.passes.shard.rules import needs_of

ALIGNMENT = 16  # kernels load whole vectors from widths that this divides


@dataclass
class Plan:
    held: dict[Node, Split] = field(default_factory=dict)  # values that are computed in parts
    needs: dict[Node, dict[Node, Split]] = field(default_factory=dict)  # the parts of inputs that those nodes read
    rows: dict[Node, Split] = field(default_factory=dict)  # linears that give partial sums, by their input's split
    widths: dict[Node, Split] = field(default_factory=dict)  # experts that do, by the split of their inner channels


def _shardable(node: Node) -> Linear | None:
    layer = read_linear(node)
    fixed = layer is not None and weight_source(layer.weight) and node.meta.get("part") != "router"
    return layer if fixed and all(isinstance(size, int) for size in val(layer.weight).shape) else None  # type: ignore[union-attr]


def _is_owned_cache(node: Node, split: Split) -> bool:
    plain = all(is_op(user, aten.index_copy_, attention) for user in node.users)
    return node.meta.get("role") == "cache" and split.dim == 1 and plain


def _follow(start: Node, first: Split, row: Node, plan: Plan, written: set[int]) -> Plan:
    """The region that a wish for `first` of `start` reaches. It is empty if no linear there can make the split."""
    wishes: defaultdict[Node, dict[Node, Split]] = defaultdict(dict)
    wishes[start] = {user: first for user in start.users if user is row or row in code_readers(user)}
    region, pending = Plan(), {start}
    while pending:
        node = max(pending)
        pending.remove(node)
        split = union(wishes[node].values())
        if split is None or node in plan.held or node in plan.rows:
            continue
        needs = {} if _is_owned_cache(node, split) else needs_of(node, split)
        if needs is None or (read_linear(node) and not _shardable(node)):
            continue
        escapes = any(user not in region.held and user not in wishes[start] for user in node.users)
        if escapes and locate(((0, val(node).shape[split.dim]),), split.gathered) is None:
            continue
        # A cache that the caller can see stays whole: the wish passes on, and only new keys and values are gathered.
        cache = args_of(node)[0] if written_by(node) else node
        if _is_owned_cache(cache, split) or not (storages(node) & written or (escapes and is_op(node, aten.cat))):
            region.held[node], region.needs[node] = split, needs
        elif not is_op(node, aten.cat, aten.index_copy_):
            continue
        for source, part in needs.items() if not read_linear(node) else ():
            writers = [user for user in source.users if source in written_by(user) and user < node]
            for wished in (source, *writers):
                wishes[wished][node] = part
                pending.add(wished)
    return _rooted(region)


def code_readers(node: Node) -> list[Node]:
    """Two steps on: from a quantizer to the linears that read its codes."""
    quantizes = is_op(node, *QUANTIZERS)
    return [second for first in node.users for second in first.users] if quantizes else []


def _rooted(region: Plan) -> Plan:
    """Keep what follows from a split linear or cache. The rest is cheaper computed whole, and cut afterwards."""
    kept = Plan()
    for node in sorted(region.held):
        if read_linear(node) or node.op == "placeholder" or any(source in kept.held for source in region.needs[node]):
            kept.held[node], kept.needs[node] = region.held[node], region.needs[node]
    return kept if any(map(read_linear, kept.held)) else Plan()


def _cuts(dim: int, size: int, ranks: int, group: int = 0) -> list[Split]:
    """Ways to cut an axis into whole units, the best balanced and aligned first."""
    units = [unit for unit in range(1, size // ranks + 1) if size % unit == 0]
    cuts = dict.fromkeys(Split.even(dim, size, ranks, unit) for unit in units)

    def slowest(cut: Split) -> float:
        ragged = sum(any(n % unit for n in cut.sizes[:-1]) for unit in (ALIGNMENT, group or ALIGNMENT))
        return max(cut.sizes) * (1 + 0.025 * ragged)

    return sorted(cuts, key=slowest)


def _pair_up(row: Node, x: Node, ranks: int, plan: Plan, written: set[int]) -> tuple[Split, Plan] | None:
    group = parse_format(layer.format).group if (layer := read_linear(row)) else 0
    for cut in _cuts(val(x).ndim - 1, val(x).shape[-1], ranks, group):
        try:
            return cut, _follow(x, cut, row, plan, written)
        except Misaligned:
            continue
    return None


def _refuse(row: Node, x: Node, ranks: int, plan: Plan, written: set[int]) -> Any:
    most = next(count for count in range(ranks - 1, 0, -1) if _pair_up(row, x, count, plan, written))
    works = "only 1 works" if most == 1 else f"sizes that work: {', '.join(map(str, range(1, most + 1)))}"
    raise TensorcastError(
        f"tensor_parallel_size {ranks} cannot work: the input of {row.meta['module'] or row.name} has only {most} "
        f"heads or channels to share out; {works}"
    )


def plan_sharding(graph: Graph, ranks: int) -> Plan:
    plan, written = Plan(), written_storages(graph)
    layers = [(node, layer) for node in reversed(graph.nodes) if (layer := _shardable(node))]
    for node, layer in layers:
        x = unquantized_input(layer)
        if node in plan.held or node.meta.get("part") == "head":
            continue
        if (alone := _pair_up(node, x, 1, plan, written)) and alone[1].held:
            plan.rows[node], region = _pair_up(node, x, ranks, plan, written) or _refuse(node, x, ranks, plan, written)
            plan.held |= region.held
            plan.needs |= region.needs
    for node, layer in layers:
        rows, width, last = val(layer.weight).shape[0], val(layer.x).shape[-1], val(node).ndim - 1
        if node in plan.held or node in plan.rows:
            continue
        if rows >= ranks:
            plan.held[node] = Split.even(last, rows, ranks, ALIGNMENT if rows >= 64 * ALIGNMENT * ranks else 1)
            plan.needs[node] = needs_of(node, plan.held[node]) or {}
        elif width >= ranks:
            plan.rows[node] = _cuts(last, width, ranks)[0]
    for node in graph.find_nodes(op="call_function", target=moe):
        m = Mixture.read(node.args)
        inner = m.gate.channels(val(m.up.weight).shape[1])
        if m.down.order is None and m.residual is None and inner >= ranks:
            plan.widths[node] = _cuts(2, inner, ranks, parse_format(m.down.format).group)[0]
    return plan
