"""A recipe says how to derive a tensor from a graph input, without touching data.

Passes write its steps as graph nodes, so every stage's graph runs as it stands. Lowering lifts those nodes out, and
the store runs them once.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tensorcast.ops.quantize import to_fp8_rows

Runs = tuple[tuple[int, int], ...]  # (start, stop) ranges along one axis
PACKERS: dict[str, Callable[[Tensor], tuple[Tensor, ...]]] = {"fp8": to_fp8_rows}


def pack(weight: Tensor, format: str) -> tuple[Tensor, ...]:
    """Codes and scales."""
    return PACKERS[format](weight)


def take(source: Tensor, dim: int, runs: Runs) -> Tensor:
    """A dense copy of some runs of an axis."""
    out = source.new_empty((*source.shape[:dim], sum(stop - start for start, stop in runs), *source.shape[dim + 1 :]))
    for part, (start, stop) in zip(out.split([stop - start for start, stop in runs], dim), runs, strict=True):
        part.copy_(source.narrow(dim, start, stop - start))
    return out


class Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


Recipe = tuple[Step, ...]


def is_step(node: Node) -> bool:
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target is pack
    return node.target is pack or node.target is take


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def read_recipe(node: Node) -> tuple[Node, Recipe]:
    """The input that `node` derives from, and the steps. Views of the input count as steps."""
    steps: list[Step] = []
    while node.op != "placeholder":
        assert callable(node.target)
        steps.append(Step(node.target, _frozen(node.args[1:])))
        (node,) = node.all_input_nodes
    return node, tuple(reversed(steps))


def recipe_results(graph: Graph) -> dict[Node, dict[Recipe, list[Node]]]:
    """For each input, the recipes whose results the graph uses, and the nodes that stand for each."""
    found: dict[Node, dict[Recipe, list[Node]]] = {}
    for node in filter(is_step, graph.nodes):
        if not all(map(is_step, node.users)):
            source, recipe = read_recipe(node)
            found.setdefault(source, {}).setdefault(recipe, []).append(node)
    return found


def cook(source: Tensor, recipes: Sequence[Recipe]) -> list[Tensor]:
    """Run recipes on one source. Steps that they share run once."""
    made: dict[Recipe, Any] = {(): source}
    with torch.inference_mode(False), torch.no_grad():
        for recipe in recipes:
            for count, step in enumerate(recipe, 1):
                if recipe[:count] not in made:
                    made[recipe[:count]] = step.function(made[recipe[: count - 1]], *step.args)
    return [made[recipe] for recipe in recipes]
