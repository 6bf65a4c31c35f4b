"""A graph with its repeated layers outlined as blocks. Passes, lowering and the cost model visit each block once."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from tensorcast._compat.fake_tensors import is_plain_fake
from tensorcast._compat.fx import LazyGraphModule
from tensorcast._compat.tensors import storage_id
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import as_node, fake_value, first_input, inputs_of, item_index, node_inputs, tensors_in
from tensorcast.graph.repeat import RepeatedLayers
from tensorcast.graph.rewrite import copy_graph, eliminate_dead_code, emit, evaluate
from tensorcast.graph.trace import layout_of


def module_path(path: str, call: Node | None) -> str:
    """Translate a module path inside a block, which is that of the first layer, to the layer that `call` runs."""
    known = meta_of(call)["modules"] if call else {}
    if path in known or not path:
        return known.get(path, path)
    # A fused op may name the parent of the modules that it came from.
    child = next((key for key in known if key.startswith(f"{path}.")), None)
    if child is None:
        return path
    levels = child.count(".") - path.count(".")
    return known[child].rsplit(".", levels)[0]


@dataclass
class Program:
    """A top graph, whose `call_module` nodes call the blocks that are its submodules."""

    top: GraphModule
    # Estimates trace a shortened model. This has the path of each layer kept, and how many layers it stands for.
    copies: dict[str, int] = field(default_factory=dict)
    # The layers that a trace has left out, until the capture stage writes them out.
    repeated: RepeatedLayers | None = None
    # The modules whose results the capture stage adds to the outputs.
    returned_modules: Sequence[str] = ()
    # In a pipeline: the stage of each layer by its path, and whether the other stages go without the graph's results.
    stages: dict[str, int] = field(default_factory=dict)
    last_stage_keeps_results: bool = False
    # What each node's fake value was last computed from. Fake evaluation is slow, and most stages change little.
    _evaluated: dict[Node, tuple[object, ...]] = field(default_factory=dict, init=False, repr=False)

    def _layer(self, path: str) -> int | None:
        return next((index for index, layer in enumerate(self.copies) if f"{path}.".startswith(f"{layer}.")), None)

    def layer_of(self, node: Node) -> int | None:
        """Return the index in `copies` of the layer that a node runs in, or None."""
        return self._layer(module_of(node))

    def copies_of(self, path: str) -> int:
        """Return how many modules of the full model the module with this path stands for."""
        layer = self._layer(path)
        return 1 if layer is None else list(self.copies.values())[layer]

    @property
    def blocks(self) -> dict[str, GraphModule]:
        return {name: child for name, child in self.top.named_children() if isinstance(child, GraphModule)}

    def calls(self, name: str) -> list[Node]:
        """Return the nodes that call a block."""
        return [node for node in self.top.graph.find_nodes(op="call_module") if node.target == name]

    def modules(self) -> Iterator[tuple[GraphModule, list[Node | None]]]:
        """Yield each block with the nodes that call it, and last the top graph, whose one caller is None."""
        for name, block in self.blocks.items():
            yield block, [*self.calls(name)]
        yield self.top, [None]

    def nodes(self) -> list[Node]:
        """Return the nodes of each distinct graph, so those of a repeated block only once."""
        return [node for module, _ in self.modules() for node in module.graph.nodes]

    def walk(self) -> Iterator[tuple[Node, Node | None]]:
        """Yield every op in running order, with the call of the block that it runs in, or None."""
        blocks = self.blocks
        for node in self.top.graph.nodes:
            if node.op == "call_module":
                yield from ((inner, node) for inner in blocks[node.target].graph.nodes if inner.op == "call_function")
            elif node.op == "call_function":
                yield node, None

    def copy(self) -> "Program":
        blocks = {name: LazyGraphModule(block, copy_graph(block.graph)) for name, block in self.blocks.items()}
        copy = Program(LazyGraphModule(self._constants() | blocks, copy_graph(self.top.graph)), self.copies)
        copy.stages = self.stages
        copy.last_stage_keeps_results = self.last_stage_keeps_results
        for node, copied in zip(self.nodes(), copy.nodes(), strict=True):
            if _is_current(node, self._evaluated.get(node, ())):
                copy._evaluated[copied] = _evaluation_state(copied)
        return copy

    def _constants(self) -> dict[str, object]:
        names = [str(node.target) for node in self.top.graph.find_nodes(op="get_attr")]
        return {name: operator.attrgetter(name)(self.top) for name in names}

    def cleanup(self) -> None:
        """Clean up after a pass: hoist shared work out of the blocks, remove dead code and update fake values."""
        for name, block in self.blocks.items():
            _hoist_shared(block.graph, self.calls(name))
        previous = self._evaluated
        self._evaluated = {}
        for module, _ in self.modules():
            eliminate_dead_code(module.graph)
            for node in module.graph.nodes:
                if node.op == "call_function":
                    self._evaluated[node] = _evaluate_if_changed(node, previous.get(node, ()))
            module.graph.lint()
            module.recompile()

    def inlined(self, wanted: Callable[[GraphModule], bool] = lambda block: True) -> GraphModule:
        """Return one graph with the wanted blocks inlined. A block's nodes keep the fake values of its first call."""
        graph = Graph()
        blocks = self.blocks
        copies: dict[Node, Node] = {}
        results: dict[Node, Sequence[Node]] = {}  # of the inlined calls
        for node in self.top.graph.nodes:
            if node.op == "call_module" and wanted(blocks[node.target]):
                inputs = [copies[source] for source in node_inputs(node)]
                results[node] = _inline(graph, blocks[node.target].graph, inputs, node)
            elif node.target is operator.getitem and first_input(node) in results:
                copies[node] = results[first_input(node)][item_index(node)]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return LazyGraphModule(self._constants() | blocks, graph)

    def inlined_calls(self) -> list[Node | None]:
        """Return for each op of `inlined()`, in order, the call of the block that it comes from, or None."""
        return [call for node, call in self.walk() if not _is_result_of_block(node)]

    def inline(self, names: Collection[str]) -> None:
        """Write some blocks out in the top graph, in place. A fake mode must be active."""
        blocks = [self.blocks[name] for name in names]
        self.top.graph = self.inlined(blocks.__contains__).graph
        for name in names:
            self.top.delete_submodule(name)
        self.cleanup()


def _is_result_of_block(node: Node) -> bool:
    return node.target is operator.getitem and first_input(node).op == "call_module"


def _evaluation_state(node: Node) -> tuple[object, ...]:
    """Return the objects that decide a node's fake value. FX makes new `args` and `kwargs` at every edit."""
    return node.target, node.args, node.kwargs, *map(fake_value, (node, *node.all_input_nodes))


def _is_current(node: Node, previous: tuple[object, ...]) -> bool:
    """Tell whether a node's state is made of the very same objects as before."""
    state = _evaluation_state(node)
    return len(state) == len(previous) and all(map(operator.is_, state, previous))


def _fresh_layouts(value: object, operands: Sequence[object]) -> list[object] | None:
    """Describe a result that is only tensors, each in new memory. Return None for any other."""
    if not all(map(is_plain_fake, value if isinstance(value, list | tuple) else [value])):
        return None
    tensors = tensors_in(value)
    memory = set(map(storage_id, tensors))
    is_fresh = len(memory) == len(tensors) and memory.isdisjoint(map(storage_id, tensors_in(list(operands))))
    return [type(value), *map(layout_of, tensors)] if is_fresh else None


def _evaluate_if_changed(node: Node, previous: tuple[object, ...]) -> tuple[object, ...]:
    """Update a node's fake value if its state has changed, and return that state.

    A result in new memory keeps its earlier value if that has the same layout, so its users need no update.
    """
    if _is_current(node, previous):
        return previous
    is_own_value = bool(previous) and previous[3] is fake_value(node)
    evaluate(node)
    if is_own_value:
        earlier, *earlier_operands = previous[3:]
        value, *operands = _evaluation_state(node)[3:]
        layouts = _fresh_layouts(value, operands)
        if layouts and layouts == _fresh_layouts(earlier, earlier_operands):
            meta_of(node)["val"] = earlier
    return _evaluation_state(node)


def _inline(graph: Graph, block: Graph, inputs: list[Node], call: Node) -> list[Node]:
    """Append a copy of a block to a graph, and return its results."""
    copies = dict(zip(inputs_of(block), inputs, strict=True))
    results = graph.graph_copy(block, copies)
    for node, copy in copies.items():
        if node.op != "placeholder":
            meta_of(copy)["module"] = module_path(module_of(node), call)
    assert isinstance(results, list | tuple)
    return [as_node(result) for result in results]


def _hoist_shared(block: Graph, calls: list[Node]) -> None:
    """Move each node that is marked `shared`, and reads only the block's inputs, to the top graph."""
    for node in [node for node in block.nodes if meta_of(node).get("shared")]:
        inputs = inputs_of(block)
        if not all(source in inputs for source in node.args):
            continue
        for call in calls:
            args = tuple(call.args[inputs.index(source)] for source in node_inputs(node))
            hoisted = _earlier_equal(node, args, call) or emit(call, node.target, *args)
            meta_of(hoisted)["module"] = ""
            call.args += (hoisted,)
        with block.inserting_after(inputs[-1]):
            new_input = block.placeholder(node.name)
        node.replace_all_uses_with(new_input)
        new_input.meta = {"val": fake_value(node)}


def _earlier_equal(node: Node, args: tuple[Argument, ...], call: Node) -> Node | None:
    """Return a node before `call` that applies `node`'s op to these arguments."""
    earlier = (user for user in as_node(args[0]).users if user < call)
    return next((user for user in earlier if user.target == node.target and user.args == args), None)
