"""Declares rewrites: each one's name, its stage, and which others it must run before or after.

    @node_rewrite("rms_norm", stage="recognize", after="layer_norm")
    def recognize_rms_norm(node: Node) -> Node | None: ...

Declaring a rewrite runs nothing. Each backend's PassManager reads the declarations whenever it compiles a graph.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch.fx import GraphModule, Node

from tensorcast._compat.fx import is_erased
from tensorcast.config.options import Options
from tensorcast.graph.canonicalize import fill_defaults
from tensorcast.graph.program import Program
from tensorcast.graph.rewrite import Declined, eliminate_dead_code
from tensorcast.passes.context import PassContext
from tensorcast.utils.errors import TensorcastError, require_choice
from tensorcast.utils.extensions import Registration, track

# compiler/pipeline.py says what each stage is for. Users' rewrites and passes go with those in the middle.
MIDDLE_STAGES = ("recognize", "quantize", "shard", "quantize_cache", "fuse", "pipeline")
STAGES = ("capture", *MIDDLE_STAGES, "finish", "schedule", "lower")
ALL_OTHERS = "*"  # in `before` or `after`: every rewrite of the stage that does not say the same

# Returns the node that it made, or None if its pattern does not end at the given node. It may raise Declined.
NodeFunction = Callable[[Node], Node | None]
# Edits the graph in place. It returns how often it applied, or None if it counts in `context.applied` itself.
GraphFunction = Callable[[GraphModule, PassContext], int | None]
# Returns the names of the blocks that must be inlined, because the rewrite matches across their edges.
BlockFinder = Callable[[Program, PassContext], set[str]]
Names = str | Iterable[str]
NodeFunctionT = TypeVar("NodeFunctionT", bound=NodeFunction)
GraphFunctionT = TypeVar("GraphFunctionT", bound=GraphFunction)


@dataclass(frozen=True)
class Rewrite:
    """One named step of a stage. `before` and `after` name other rewrites."""

    name: str
    stage: str
    run: GraphFunction
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    when: Callable[[Options], object] | None = None  # it runs only with options for which this is true
    required: str | None = None  # why it cannot be disabled, if right results depend on it
    builtin: bool = True
    again: GraphFunction | None = None  # runs under the same name after all other rewrites of the stage
    crossed_blocks: BlockFinder | None = None


_declared: list[Rewrite] = []


def declared_rewrites() -> list[Rewrite]:
    """Return every declared rewrite, oldest first."""
    return list(_declared)


def as_names(names: Names | None) -> tuple[str, ...]:
    """Return one name, several or none as a tuple."""
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if names is not None and not all(isinstance(name, str) for name in found):
        raise TensorcastError(f"before and after take a name or a list of names, not {names!r}")
    return tuple(name for name in found if name is not None)


def declare(rewrite: Rewrite) -> None:
    """Add a rewrite for all backends. A name may occur in several stages, and `disable` then turns off each."""
    require_choice("stage", rewrite.stage, STAGES)
    if rewrite.name in STAGES:
        raise TensorcastError(f"{rewrite.name!r} is the name of a stage; give the rewrite another name")
    if any((other.name, other.stage) == (rewrite.name, rewrite.stage) for other in _declared):
        raise TensorcastError(f"there is a rewrite named {rewrite.name!r} already; give another name, or remove it")
    _declared.append(rewrite)


def add_user_rewrite(
    name: str,
    run: GraphFunction,
    *,
    stage: str,
    before: Names | None = None,
    after: Names | None = None,
    values: tuple[object, ...] = (),
    again: GraphFunction | None = None,
    crossed_blocks: BlockFinder | None = None,
) -> Registration:
    """Declare a user's rewrite and return its handle. `values` decide what it does, and so key the caches."""
    require_choice("stage", stage, ("capture", *MIDDLE_STAGES))
    rewrite = Rewrite(
        name, stage, run, as_names(before), as_names(after), builtin=False, again=again, crossed_blocks=crossed_blocks
    )
    if any(other.name == name for other in _declared):
        raise TensorcastError(f"there is a rewrite named {name!r} already; give another name, or remove it")
    order_rewrites([*_declared, rewrite], stage)  # a cycle or an unknown name is an error here, not at the next compile
    declare(rewrite)
    settings = (*values, stage, rewrite.before, rewrite.after)
    return track("rewrite", name, settings, lambda: _withdraw(rewrite))


def _withdraw(rewrite: Rewrite) -> None:
    """Remove a user's rewrite, and its name from the declarations of those that were placed relative to it."""

    def without_it(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in names if name != rewrite.name)

    others = [other for other in _declared if other.name != rewrite.name]
    _declared[:] = [replace(other, before=without_it(other.before), after=without_it(other.after)) for other in others]


def sweep(function: NodeFunction, module: GraphModule, context: PassContext) -> int:
    """Try a one-node rewrite on each op of a graph in order, and return how often it applied."""
    count = 0
    for node in list(module.graph.nodes):
        if node.op != "call_function" or is_erased(node):
            continue
        try:
            count += bool(function(node))
        except Declined as reason:
            context.decline(node, str(reason))
    eliminate_dead_code(module.graph)
    return count


def graph_rewrite(
    name: str,
    *,
    stage: str,
    before: Names | None = None,
    after: Names | None = None,
    when: Callable[[Options], object] | None = None,
    required: str | None = None,
) -> Callable[[GraphFunctionT], GraphFunctionT]:
    """Declare `function(module, context)`, which is called once for each distinct graph, and return it unchanged."""

    def decorate(function: GraphFunctionT) -> GraphFunctionT:
        declare(Rewrite(name, stage, function, as_names(before), as_names(after), when, required))
        return function

    return decorate


def node_rewrite(
    name: str,
    *,
    stage: str,
    before: Names | None = None,
    after: Names | None = None,
    when: Callable[[Options], object] | None = None,
) -> Callable[[NodeFunctionT], NodeFunctionT]:
    """Declare `function(node)`, which is tried on every op, and return it unchanged."""

    def decorate(function: NodeFunctionT) -> NodeFunctionT:
        declare(Rewrite(name, stage, functools.partial(sweep, function), as_names(before), as_names(after), when))
        return function

    return decorate


def order_rewrites(rewrites: Sequence[Rewrite], stage: str) -> list[Rewrite]:
    """Return one stage's rewrites in running order.

    Where the declarations leave a choice, users' rewrites go first, oldest first, and built-in ones follow by name. So
    the order never depends on which module was imported first.
    """
    own = {rewrite.name: rewrite for rewrite in rewrites if rewrite.stage == stage}
    edges = []
    for name, rewrite in own.items():
        edges += [(name, later) for later in _neighbours(rewrite, "before", rewrites)]
        edges += [(earlier, name) for earlier in _neighbours(rewrite, "after", rewrites)]
    # Lowering's rewrites form a plain chain. A process that only loads a stored step then need not import networkx.
    is_chain = set(edges) == set(itertools.pairwise(own))
    ordered = [own[name] for name in (own if is_chain else _sorted_names(own, edges, stage))]
    return ordered + [replace(rewrite, run=rewrite.again) for rewrite in ordered if rewrite.again]


def _sorted_names(own: dict[str, Rewrite], edges: list[tuple[str, str]], stage: str) -> list[str]:
    import networkx

    graph: networkx.DiGraph[str] = networkx.DiGraph()
    graph.add_nodes_from(own)
    graph.add_edges_from(edges)
    if not networkx.is_directed_acyclic_graph(graph):
        cycle = [edge[0] for edge in networkx.find_cycle(graph)]
        raise TensorcastError(f"the rewrites of stage {stage!r} form a cycle: {' before '.join([*cycle, cycle[0]])}")
    users = [name for name, rewrite in own.items() if not rewrite.builtin]
    preferred = [*users, *sorted(own.keys() - users)]
    return list(networkx.lexicographical_topological_sort(graph, key=preferred.index))


def _neighbours(rewrite: Rewrite, side: str, rewrites: Sequence[Rewrite]) -> list[str]:
    """Return the rewrites of its own stage that `rewrite.before` or `rewrite.after` names. Check the others."""
    siblings = [other for other in rewrites if other.stage == rewrite.stage]
    found = []
    for name in getattr(rewrite, side):
        if name == ALL_OTHERS:
            found += [other.name for other in siblings if ALL_OTHERS not in getattr(other, side)]
        elif any(other.name == name for other in siblings):
            found.append(name)
        else:
            _check_other_stage(rewrite, side, name, rewrites)
    return found


def _check_other_stage(rewrite: Rewrite, side: str, name: str, rewrites: Sequence[Rewrite]) -> None:
    """Raise unless `name` is a rewrite whose stage already puts it on the declared side."""
    stages = {other.name: other.stage for other in rewrites}
    require_choice(f"rewrite for {rewrite.name!r} to run {side}:", name, stages)
    runs_earlier = STAGES.index(rewrite.stage) < STAGES.index(stages[name])
    if runs_earlier != (side == "before"):
        raise TensorcastError(
            f"{rewrite.name!r} of stage {rewrite.stage!r} cannot run {side} {name!r} of stage {stages[name]!r}"
        )


def run_rewrite(rewrite: Rewrite, module: GraphModule, context: PassContext) -> int:
    """Run one rewrite on one graph, mark the nodes that it made, and return how often it applied."""
    targets = {node: node.target for node in module.graph.nodes}
    counted = context.applied.total()
    context.rewrite = rewrite.name
    count = rewrite.run(module, context)
    if count:
        context.applied[rewrite.name] += count
    for node in module.graph.nodes:
        if node.op == "call_function" and targets.get(node) is not node.target:
            node.meta["made_by"] = rewrite.name
            if not rewrite.builtin:
                fill_defaults(node)  # the rewrites that follow read arguments by position
    return context.applied.total() - counted
