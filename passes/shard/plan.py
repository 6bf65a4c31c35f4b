"""Decides how each linear and each layer of experts is split. It changes nothing in the graph.

A plan holds the slices of all ranks, so every rank reaches the same one.
"""

from dataclasses import dataclass, field
from typing import NoReturn

from torch.fx import Graph, Node

from tensorcast.config.formats import parse_format
from tensorcast.config.options import Options
from tensorcast.config.parallel import divisors
from tensorcast.graph.aliasing import is_free, root_of, written_by, written_storages
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import aten, fake_tensors, first_input, is_op, ndim_of, shape_of
from tensorcast.ops.attention import ATTENTIONS
from tensorcast.ops.linear import Linear
from tensorcast.ops.moe import MoEArgs, moe
from tensorcast.ops.norm import layer_norm, rms_norm
from tensorcast.ops.quantize import QUANTIZERS
from tensorcast.ops.recurrent_ops import PAGED_RECURRENT, PLAIN_RECURRENT
from tensorcast.passes.linears import read_linear, unquantized_input
from tensorcast.passes.shard.placement import Misaligned, Split
from tensorcast.passes.shard.regions import (
    Region,
    find_region,
    has_rank_specific_bias,
    is_channel_permutation,
    shardable_linear,
    treats_tokens_independently,
)
from tensorcast.passes.shard.rules import input_splits
from tensorcast.utils.errors import TensorcastError

ALIGNMENT = 16  # kernels use vector loads where this divides a width
MISALIGNMENT_PENALTY = 0.025  # as a share of a GEMM's time
MAX_LISTED_SIZES = 16  # in an error
# The fields of ParallelConfig that hold the group size of each part of a model.
ATTENTION = "tensor_parallel_size"
O_PROJ = "o_proj_tensor_parallel_size"
MLP = "mlp_tensor_parallel_size"
HEAD = "lmhead_tensor_parallel_size"
EXPERT = "expert_tensor_parallel_size"
EXPERT_PARALLEL = "expert_parallel_size"


@dataclass
class ShardingPlan(Region):
    """All regions of a graph together. The linears among its `splits` are column-parallel."""

    row_parallel: dict[Node, Split] = field(default_factory=dict)  # linears, with the split of their input features
    expert_splits: dict[Node, Split] = field(default_factory=dict)  # MoE ops, with that of their intermediate size
    group_sizes: dict[Node, int] = field(default_factory=dict)  # for each planned node, how many ranks run it together
    unsplit: dict[Node, str] = field(default_factory=dict)  # why a node's weights stay whole
    keeps_part_local: bool = False  # a part that the layout shares between DP ranks has to stay in its TP group


def is_head(node: Node) -> bool:
    return meta_of(node).get("part") == "head"


def _candidate_splits(dim: int, size: int, ranks: int, scale_group: int = 0) -> list[Split]:
    """Return the ways to split an axis into whole units, with the best balanced and aligned first."""
    units = [unit for unit in range(1, size // ranks + 1) if size % unit == 0]
    splits = dict.fromkeys(Split.even(dim, size, ranks, unit) for unit in units)

    def slowest_rank(split: Split) -> float:
        alignments = ALIGNMENT, scale_group or ALIGNMENT
        missed = sum(any(part % alignment for part in split.sizes[:-1]) for alignment in alignments)
        return max(split.sizes) * (1 + MISALIGNMENT_PENALTY * missed)

    return sorted(splits, key=slowest_rank)


def split_weight_rows(dim: int, rows: int, ranks: int) -> Split:
    """Split a weight's rows evenly. A head and its tied embedding both use this, so a rank holds their slice once."""
    is_large = rows >= 64 * ALIGNMENT * ranks
    return Split.even(dim, rows, ranks, ALIGNMENT if is_large else 1)


def _is_latent_projection(node: Node, plan: ShardingPlan) -> bool:
    """Tell whether a linear's result is only normalized and cached on its way into column-parallel linears."""
    seen = {node}
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if read_linear(user) and user in plan.splits:
                return any(is_op(step, rms_norm, layer_norm) for step in seen)
            if user.op != "call_function":
                continue
            if (
                is_free(user)
                or written_by(user)
                or is_op(user, rms_norm, layer_norm, aten.cat, aten.clone, *QUANTIZERS)
            ):
                reached = {user, *written_by(user)}
                pending += reached - seen
                seen |= reached
    return False


class _Planner:
    """Builds the plan. A `part` is one of the names of sizes above, such as MLP."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.options = options
        self.config = options.parallel
        self.plan = ShardingPlan()
        self.written = written_storages(graph)
        self.moe_nodes = graph.find_nodes(op="call_function", target=moe)

    def _group_size(self, part: str, node: Node) -> int:
        """Return how many ranks run a node. Without a token axis, or with its own bias, it stays in its TP group."""
        can_move = fake_tensors(node)[0].ndim > 1 and not has_rank_specific_bias(node)
        return getattr(self.config, part if can_move else ATTENTION)

    def _keep_local(self, part: str) -> None:
        """Record that a part stays in its TP group, if the layout would share it between DP ranks."""
        if self.config.tensor_parallel_size % getattr(self.config, part):
            self.plan.keeps_part_local = True

    def _is_split(self, part: str, node: Node) -> bool:
        """Tell whether a node's group has ranks to split it over, and record the reason if it has not."""
        if self._group_size(part, node) > 1 or self.options.keeps_single_rank_collectives:
            return True
        self.plan.unsplit[node] = f"{part} is 1"
        return False

    def _raise_too_many_ranks(self, part: str, what: str, most: int) -> NoReturn:
        asked = getattr(self.config, part)
        ranks = self.config.world_size // self.config.pipeline_parallel_size
        if part != EXPERT_PARALLEL and asked == self.config.tensor_parallel_size:
            part = ATTENTION  # the size that the user has set, which is this one's default
        if most == 1:
            works = "only 1 works"
        elif asked >= ranks and most > MAX_LISTED_SIZES:
            works = f"sizes that work: 1 to {most}"
        else:
            sizes = divisors(ranks) if asked < ranks else range(1, most + 1)
            works = f"sizes that work: {', '.join(str(size) for size in sizes if size <= most)}"
        raise TensorcastError(f"{part} {asked} cannot work: there are only {most} {what} to share out; {works}")

    def _try_region(self, last: Node, linear: Linear[Node], ranks: int) -> tuple[Split, Region] | None:
        """Return the best split of a linear's input that cuts through no head, and the region that produces it."""
        reader = last
        x = unquantized_input(linear)
        if is_channel_permutation(x):  # the slices will be gathered, permuted and split again
            reader = x
            x = first_input(x)
        for split in _candidate_splits(ndim_of(x) - 1, shape_of(x)[-1], ranks, parse_format(linear.format).group):
            try:
                return split, find_region(x, split, reader, self.plan.group_sizes, self.written)
            except Misaligned:
                continue
        return None

    def _region(self, last: Node, linear: Linear[Node], part: str) -> tuple[Split, Region]:
        ranks = self._group_size(part, last)
        found = self._try_region(last, linear, ranks)
        if found is None:
            most = next(count for count in range(ranks - 1, 0, -1) if self._try_region(last, linear, count))
            self._raise_too_many_ranks(part, f"heads or channels before {module_of(last) or last.name}", most)
        return found

    def _mlp_part(self, region: Region) -> str:
        """Return MLP, or EXPERT for a shared expert. That is split like the routed ones, to share their all-reduce."""
        inputs = {root_of(unquantized_input(linear)) for linear in map(read_linear, region.splits) if linear}
        is_shared_expert = any(root_of(MoEArgs.of(node).x) in inputs for node in self.moe_nodes)
        return EXPERT if is_shared_expert else MLP

    def plan_region(self, last: Node, linear: Linear[Node]) -> None:
        """Make a linear row-parallel if column-parallel linears can produce its input."""
        on_one_rank = self._try_region(last, linear, 1)
        if on_one_rank is None or not on_one_rank[1].splits:
            return
        _, whole_region = on_one_rank
        is_recurrent = any(is_op(node, *PLAIN_RECURRENT, *PAGED_RECURRENT) for node in whole_region.splits)
        if is_recurrent and self._try_region(last, linear, self._group_size(ATTENTION, last)) is None:
            return  # it has fewer groups of heads than there are ranks, so only its linears are split
        if treats_tokens_independently(whole_region, last):
            part = self._mlp_part(whole_region)
            split, region = self._region(last, linear, part)
            if treats_tokens_independently(region, last):
                self._record_region(last, split, region, part, part)
                return
        self._plan_attention(last, linear, whole_region)

    def _plan_attention(self, last: Node, linear: Linear[Node], whole_region: Region) -> None:
        """Plan a region that mixes tokens. It stays in its TP group, and only its last linear may have another size."""
        split, region = self._region(last, linear, ATTENTION)
        if not any(is_op(node, *ATTENTIONS, *PLAIN_RECURRENT, *PAGED_RECURRENT, aten.matmul) for node in region.splits):
            self._keep_local(self._mlp_part(whole_region))  # it is an MLP that reads its own DP rank's values
        elif has_rank_specific_bias(last):
            self._keep_local(O_PROJ)
        width = sum(split.sizes)
        ranks = self._group_size(O_PROJ, last)
        if ranks > width:
            self._raise_too_many_ranks(O_PROJ, f"input channels of {module_of(last) or last.name}", width)
        if ranks != split.ranks:
            split = _candidate_splits(split.dim, width, ranks, parse_format(linear.format).group)[0]
        self._record_region(last, split, region, ATTENTION, O_PROJ)

    def _record_region(self, last: Node, split: Split, region: Region, part: str, last_part: str) -> None:
        self._is_split(last_part, last)
        self.plan.row_parallel[last] = split
        self.plan.group_sizes[last] = split.ranks
        for node, own_split in region.splits.items():
            self.plan.group_sizes[node] = own_split.ranks
            if self._is_split(part, node):
                self.plan.add(node, own_split, region.input_splits[node])

    def plan_single_linear(self, node: Node, linear: Linear[Node], graph_has_regions: bool) -> None:
        """Split a linear outside every region, such as the output head, where that is worth a collective."""
        plan = self.plan
        part = HEAD if is_head(node) else ATTENTION
        ranks = self._group_size(part, node)
        rows = shape_of(linear.weight)[0]
        width = shape_of(linear.x)[-1]
        last_axis = ndim_of(node) - 1
        min_rows = max(ranks, ALIGNMENT) if graph_has_regions and part != HEAD else ranks
        if has_rank_specific_bias(node):
            self._keep_local(part)
        if not self._is_split(part, node):
            plan.group_sizes[node] = ranks
        elif part != HEAD and _is_latent_projection(node, plan):
            plan.unsplit[node] = "each rank needs all of its narrow result, so a split would cost a collective"
        elif rows >= min_rows:
            split = split_weight_rows(last_axis, rows, ranks)
            plan.add(node, split, input_splits(node, split) or {})
            plan.group_sizes[node] = ranks
        elif width >= ranks and not graph_has_regions:
            plan.row_parallel[node] = _candidate_splits(last_axis, width, ranks)[0]
            plan.group_sizes[node] = ranks

    def plan_experts(self, node: Node) -> None:
        """Split the experts' intermediate size. Expert parallelism needs no plan, as it splits the experts evenly."""
        args: MoEArgs[Node] = MoEArgs.of(node)
        if args.residual is not None or ndim_of(node) < 2:
            return
        ranks = self.config.expert_tensor_parallel_size
        ep_size = self.config.expert_parallel_size
        experts, rows, _ = shape_of(args.up.weight)
        channels = args.gate.channels(rows)
        if ep_size > experts:
            self._raise_too_many_ranks(EXPERT_PARALLEL, f"experts in {module_of(node) or node.name}", experts)
        if ranks > 1 and (args.down.perm is not None or channels < ranks):
            self.plan.unsplit[node] = "its experts' channels are too few or in another order, so each keeps its width"
            self.plan.group_sizes[node] = ranks if ep_size > 1 else self.config.tensor_parallel_size
            return
        self.plan.group_sizes[node] = ranks
        if ranks > 1 or (ep_size == 1 and self._is_split(MLP, node)):
            scale_group = parse_format(args.down.format).group
            self.plan.expert_splits[node] = _candidate_splits(2, channels, ranks, scale_group)[0]


def plan_sharding(graph: Graph, options: Options) -> ShardingPlan:
    """Plan the regions, from the graph's end backwards, then the experts, and then the remaining linears."""
    planner = _Planner(graph, options)
    planned = planner.plan.group_sizes
    linears = []
    for node in reversed(graph.nodes):
        linear = shardable_linear(node)
        if linear is not None:
            linears.append((node, linear))
    for node, linear in linears:
        if node not in planned and not is_head(node):
            planner.plan_region(node, linear)
    for node in planner.moe_nodes:
        planner.plan_experts(node)
    graph_has_regions = bool(planned)
    for node, linear in linears:
        if node not in planned:
            planner.plan_single_linear(node, linear, graph_has_regions)
    return planner.plan
