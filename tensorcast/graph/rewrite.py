"""Graph edits that keep a graph's meaning: every new node gets a fake value, and no read moves across a write.

Graphs are not functionalized, so only a node's position orders it against an in-place op. Use `replace` to swap a
pattern for one op, since it checks that.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument, map_arg

from tensorcast._compat.fx import is_erased
from tensorcast._compat.fx_nodes import OpOverload, base_name, returns_nothing, written_parameters
from tensorcast.graph.aliasing import is_free, nodes_between, storages, weight_source, written_by
from tensorcast.graph.fake_memo import fake_call
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import fake_value, is_tensor, op_name

Callee = Callable[..., object]
_DESCRIBE_THE_VALUE = ("pinned", "placement", "replaced_by")  # the keys of node.meta that `substitute` moves


class Declined(Exception):
    """Raised by a rewrite that nearly matches, or that matches but is not safe. The message goes into the report."""


def evaluate(node: Node) -> None:
    """Compute a node's fake value from those of its inputs. A fake mode must be active."""
    assert callable(node.target)
    args = map_arg(node.args, lambda source: source.meta.get("val"))
    kwargs = map_arg(node.kwargs, lambda source: source.meta.get("val"))
    meta_of(node)["val"] = fake_call(node.target, args, kwargs)


def _insert(before: Node, target: Callee | str, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Node:
    name = op_name(target).split(".")[-1]
    with before.graph.inserting_before(before):
        node = before.graph.create_node("call_function", target, tuple(args), dict(kwargs), name)
    meta_of(node)["module"] = module_of(before)
    return node


def emit(before: Node, target: Callee | str, *args: Argument, **kwargs: Argument) -> Node:
    """Insert a call just before a node, in that node's module, and compute its fake value."""
    node = _insert(before, target, args, kwargs)
    evaluate(node)
    return node


def emit_on(step: Node, x: Node, before: Node) -> Node:
    """Insert the same call as `step`, with x as its first argument."""
    return emit(before, step.target, x, *step.args[1:], **step.kwargs)


def emit_equal(old: Node, target: Callee, *args: Argument) -> Node:
    """Insert a call that is known to give `old`'s value in the same memory. This skips the slow fake evaluation."""
    node = _insert(old, target, args, {})
    meta_of(node)["val"] = fake_value(old)
    return node


def has_effect(node: Node) -> bool:
    """Tell whether a node must stay even without users: it writes, draws random numbers, or is an input or output."""
    if node.op != "call_function":
        return node.op != "get_attr"
    op = node.target
    if not isinstance(op, OpOverload):
        return False
    # Attention ops carry the tag because of their dropout, which inference does not use.
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in base_name(op)
    return bool(written_parameters(op)) or returns_nothing(op) or is_random


def erase_dead(nodes: Iterable[Node]) -> None:
    """Erase those of the nodes that nothing uses, and then whatever only they used."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not node.users and not is_erased(node) and not has_effect(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def eliminate_dead_code(graph: Graph) -> None:
    erase_dead(graph.nodes)


def _update_views(node: Node, stale: set[int]) -> None:
    """Evaluate again the views of a node whose fake values still point into a stale storage."""
    for user in node.users:
        if user.op == "call_function" and storages(user) & stale:
            evaluate(user)
            _update_views(user, stale)


def substitute(old: Node, new: Node, users: Collection[Node] | None = None) -> None:
    """Make all users of `old`, or the given ones, read `new`. Metadata about the value moves to `new`."""
    if users is None:
        users = [user for user in old.users if user is not new]
    old.replace_all_uses_with(new, users.__contains__)
    _update_views(new, storages(old) - storages(new))
    for key in _DESCRIBE_THE_VALUE:
        if key in old.meta:
            new.meta[key] = old.meta.pop(key)


def nodes_in(args: Argument) -> list[Node]:
    """Return the nodes in nested arguments, in order and with repeats."""
    found: list[Node] = []
    map_arg(args, found.append)
    return found


class Replacement:
    """The steps of replacing the computation of `olds` from `inputs` by new nodes.

    Construct it, which checks for writes in the way. Then emit the new nodes before `position()`, and `commit` them.
    `writes` are in-place ops whose work the new nodes do too.
    """

    def __init__(self, olds: Sequence[Node], inputs: Sequence[Node], writes: Sequence[Node] = ()) -> None:
        self.olds = olds
        self.inputs = inputs
        self.writes = writes
        self.removed = [*olds, *writes]
        sources = _with_new_sources(inputs)
        self.work = _computation(self.removed, sources)
        self._check_writes(sources)

    def _check_writes(self, sources: Sequence[Node]) -> None:
        read = storages(*sources, *self.work)
        written = storages(*(target for write in self.writes for target in written_by(write)))
        first = min(self.removed)
        for node in nodes_between(min(self.work), max(self.removed)):
            overwrites = node not in self.removed and storages(*written_by(node)) & read
            if overwrites and (len(self.removed) > 1 or self._changes_earlier_work(node)):
                raise Declined("an operand is overwritten partway through")
            if written and node not in self.work and node > first and storages(*node.all_input_nodes) & written:
                raise Declined("a buffer is read between two writes")

    def _changes_earlier_work(self, write: Node) -> bool:
        """Tell whether a write changes what the work before it has read or made, which the new nodes read later."""
        earlier = [used for node in self.work if node < write for used in (node, *node.all_input_nodes)]
        return write in self.work or bool(storages(*written_by(write)) & storages(*earlier))

    def check_user_kernels(self, target: Callee | str | None = None) -> None:
        """Decline to absorb an op that runs on a user's kernel, unless the new call is of that same op."""
        for node in sorted(self.work):
            kernel = meta_of(node).get("user_kernel")
            if kernel is not None and node.target is not target:
                raise Declined(f"{op_name(node.target)} runs on your kernel {kernel}")

    def position(self, dying: Collection[Node] = ()) -> Node:
        """Return the node to insert before: the last one replaced if no result is needed earlier, else the first.

        Users that are in `dying` do not count, because they will be erased.
        """
        first, last = min(self.removed), max(self.removed)
        users = (user for node in self.removed for user in node.users)
        if all(user > last or user in self.removed or user in dying for user in users):
            return last
        if any(node > first and not weight_source(node) for node in self.inputs):
            raise Declined("one result is used before another's inputs are ready")
        for node in self.inputs:
            _lift_above(node, first)
        return first

    @property
    def module(self) -> str:
        """The innermost module that holds all the replaced results."""
        common = []
        for names in zip(*(module_of(old).split(".") for old in self.olds), strict=False):
            if len(set(names)) > 1:
                break
            common.append(names[0])
        return ".".join(common)

    def commit(self, results: Sequence[Node], main: Node | None) -> None:
        """Substitute one result for each of `olds`, and erase what is then dead.

        `main` is the new node that does the work. It records the ops that it absorbed, and why rewrites declined them.
        """
        for old, result in zip(self.olds, results, strict=True):
            substitute(old, result)
        sources = [source for write in self.writes for source in write.all_input_nodes]
        work = sorted(self.work)
        computed = [node for node in work if not is_free(node)]
        for write in self.writes:
            write.graph.erase_node(write)
        erase_dead([*sources, *self.olds])
        if main is None:
            return
        absorbed: list[str] = []
        for node in filter(is_erased, computed):
            absorbed += meta_of(node).get("absorbed", [op_name(node.target)])
        meta_of(main)["absorbed"] = tuple(absorbed)
        declined = [entry for node in filter(is_erased, work) for entry in meta_of(node).get("declined", ())]
        if declined:
            meta_of(main)["declined"] = tuple(dict.fromkeys(declined))


def replace(
    olds: Node | Sequence[Node],
    target: Callee | str,
    *args: Argument,
    writes: Sequence[Node] = (),
    dying: Collection[Node] = (),
) -> Node:
    """Compute `olds`, one for each result, by a single new call, and return it. Raises Declined if that is not safe.

    The new call also does the work of the in-place ops in `writes`, which are erased. `dying` are users of `olds`
    that are erased with them, and so may come before the call.
    """
    olds = [olds] if isinstance(olds, Node) else list(olds)
    replacement = Replacement(olds, nodes_in(args), writes)
    replacement.check_user_kernels(target)
    position = replacement.position(dying)
    new = emit(position, target, *args)
    meta_of(new)["module"] = replacement.module
    results = [new if is_tensor(new) else emit(position, operator.getitem, new, index) for index in range(len(olds))]
    replacement.commit(results, new)
    return new


def _with_new_sources(inputs: Sequence[Node]) -> list[Node]:
    """Return the inputs, and the sources of those that were just emitted for this rewrite and so have no other user."""
    found = list(inputs)
    for node in found:
        if node.op == "call_function" and all(user in found for user in node.users):
            found += [source for source in node.all_input_nodes if source not in found]
    return found


def _computation(olds: Sequence[Node], inputs: Sequence[Node]) -> set[Node]:
    """Return the nodes that compute `olds` from the memory of `inputs`."""
    given = storages(*inputs)
    found = set(olds)
    pending = list(olds)
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in found and source.op == "call_function" and storages(source) - given:
                found.add(source)
                pending.append(source)
    return found


def _lift_above(node: Node, anchor: Node) -> None:
    """Move a node and its sources above the anchor."""
    if node > anchor:
        for source in node.all_input_nodes:
            _lift_above(source, anchor)
        anchor.prepend(node)


def copy_graph(graph: Graph) -> Graph:
    """Copy a graph. Each node gets its own `meta` dict, with the same values."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy
