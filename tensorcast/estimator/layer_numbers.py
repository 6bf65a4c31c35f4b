"""Finds model code that depends on a layer's number, or on the count of layers. Such a model cannot be cut down."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterator

from torch import nn

RESHAPES = "reshape", "view", "unflatten"


def _variables(node: ast.AST) -> Iterator[str]:
    """Yield the variables of an arithmetic expression. List indices are skipped, as lists are compared anyway."""
    if isinstance(node, ast.BinOp):
        yield from _variables(node.left)
        yield from _variables(node.right)
    elif isinstance(node, ast.Name | ast.Attribute):
        yield ast.unparse(node)


def _tested_expressions(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare) and not isinstance(node.ops[0], ast.Is | ast.IsNot):
        return [node.left, *node.comparators]
    if isinstance(node, ast.If | ast.IfExp):
        return [node.test]
    return []


def _loop_index(node: ast.AST, list_name: str) -> str | None:
    """Return the variable that counts the layers, if this node is the loop over them."""
    if not isinstance(node, ast.For):
        return None
    iterated = ast.unparse(node.iter)
    if f"self.{list_name}" not in iterated or not iterated.startswith(("enumerate(", "range(")):
        return None
    return ast.unparse(node.target.elts[0] if isinstance(node.target, ast.Tuple) else node.target)


@functools.cache
def _syntax_nodes(forward: Callable[..., object]) -> tuple[ast.AST, ...]:
    try:
        return tuple(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(forward)))))
    except (OSError, TypeError, SyntaxError):
        return ()


def _matches_no_layer(node: ast.AST, module: nn.Module, layer_count: int) -> bool:
    """Tell whether a test compares with a number that no layer has, as it does when a feature is turned off."""
    if not isinstance(node, ast.Compare) or not isinstance(node.ops[0], ast.Eq):
        return False
    wanted = vars(module).get(ast.unparse(node.comparators[0]).removeprefix("self."))
    return isinstance(wanted, int) and wanted >= layer_count


def _branches_on(module: nn.Module, variables: Collection[str | None], layer_count: int) -> bool:
    """Tell whether a module's `forward` tests one of the variables."""
    for node in _syntax_nodes(type(module).forward):
        tests_variable = any(name in variables for test in _tested_expressions(node) for name in _variables(test))
        if tests_variable and not _matches_no_layer(node, module, layer_count):
            return True
    return False


def branches_on_layer_number(model: nn.Module, path: str, number_attributes: Collection[str]) -> bool:
    """Tell whether the loop over the layers at `path`, or a module in them, tests a layer's number.

    `number_attributes` are the attributes, such as `layer_idx`, in which modules keep that number.
    """
    parent_path, _, list_name = path.rpartition(".")
    parent = model.get_submodule(parent_path)
    layers = model.get_submodule(path)
    layer_count = len(list(layers.children()))
    loop_indices = {_loop_index(node, list_name) for node in _syntax_nodes(type(parent).forward)}
    if _branches_on(parent, loop_indices, layer_count):
        return True

    variables = {f"self.{name}" for name in number_attributes}
    numbered = [module for module in layers.modules() if not vars(module).keys().isdisjoint(number_attributes)]
    one_of_each_class = {type(module): module for module in numbered}
    return any(_branches_on(module, variables, layer_count) for module in one_of_each_class.values())


def splits_by_layer(decoder: nn.Module) -> bool:
    """Tell whether a decoder splits a tensor into a part for each layer, as with per-layer embeddings."""
    methods = filter(inspect.isfunction, vars(type(decoder)).values())
    calls = [node for method in methods for node in _syntax_nodes(method) if isinstance(node, ast.Call)]
    reshapes = [call for call in calls if isinstance(call.func, ast.Attribute) and call.func.attr in RESHAPES]
    shapes = [[ast.unparse(size).removeprefix("self.") for size in call.args] for call in reshapes]
    by_layer = [shape for shape in shapes if any("num_hidden_layers" in size for size in shape)]
    # A size of 0 or None turns the feature off.
    return any(all(vars(decoder).get(size, True) for size in shape) for shape in by_layer)
