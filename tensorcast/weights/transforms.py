"""Weight transforms: chains of steps, such as quantizing and sharding, that derive a tensor from a graph input.

Passes write the steps as graph nodes, so every stage's graph runs as it stands. Lowering lifts those nodes out of the
graph, and the `WeightStore` runs them once.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from tensorcast._compat.fx_nodes import is_fake
from tensorcast.config.formats import Scheme
from tensorcast.ops.codes import CODE_TYPES, pack_nibbles, unpack_nibbles
from tensorcast.utils.errors import TensorcastError
from tensorcast.weights import quantized
from tensorcast.weights.quantized import QuantizedWeight

Runs = tuple[tuple[int, int], ...]  # (start, stop) ranges along one axis
# Fields of a `QuantizedWeight` that do not follow from the weight's values. A weight that is calibrated in several
# parts has only the key PARTS, with each part's record by the transform that would make it.
GivenFields = Mapping[str, Any]
PARTS = "parts"


def quantize_weight(weight: Tensor, *scheme: Any) -> tuple[Tensor | None, ...]:
    """Quantize a weight, and return the fields of its `QuantizedWeight`. `scheme` is from `Scheme.as_arguments`."""
    return tuple(quantized.quantize_weight(weight, Scheme.from_arguments(*scheme)))


def take(source: Tensor, dim: int, runs: Runs) -> Tensor:
    """Copy some ranges of an axis into a dense tensor. This is how a rank gets its shard."""
    lengths = [stop - start for start, stop in runs]
    out = source.new_empty((*source.shape[:dim], sum(lengths), *source.shape[dim + 1 :]))
    if runs and not is_fake(source):
        for part, (start, stop) in zip(out.split(lengths, dim), runs, strict=True):
            part.copy_(source.narrow(dim, start, stop - start))
    return out


def take_nibbles(words: Tensor, runs: Runs) -> Tensor:
    """Copy some ranges of the columns of packed four-bit codes, and pack them again."""
    nibbles = unpack_nibbles(words.flatten(0, -2), 4 * words.shape[-1])
    return pack_nibbles(take(nibbles, 1, runs)).unflatten(0, words.shape[:-1])


def cache_codes(cache: Tensor, qdtype: str) -> Tensor:
    """Allocate the codes of an empty quantized KV cache."""
    return cache.new_zeros(cache.shape, dtype=CODE_TYPES[qdtype])


def cache_scales(cache: Tensor) -> Tensor:
    """Allocate the scales of an empty quantized KV cache: one for each head of each token."""
    return cache.new_zeros((*cache.shape[:-1], 1), dtype=torch.float32)


_STEP_FUNCTIONS = quantize_weight, take, take_nibbles, cache_codes, cache_scales


class TransformStep(NamedTuple):
    """One call in a transform: `function(previous result, *args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


WeightTransform = tuple[TransformStep, ...]
# What a rank holds of a weight or a KV cache that only other stages of a pipeline use: no rows, and no heads.
NO_ROWS: WeightTransform = (TransformStep(take, (0, ())),)
NO_HEADS: WeightTransform = (TransformStep(take, (1, ())),)


def is_transform(node: Node) -> bool:
    """Tell whether a node is a step of a weight transform, and so runs once and not at each call."""
    if node.target is operator.getitem:
        return node.all_input_nodes[0].target is quantize_weight
    return any(node.target is function for function in _STEP_FUNCTIONS)


def _frozen(value: object) -> Hashable:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def read_transform(node: Node) -> tuple[Node, WeightTransform]:
    """Return the graph input that a node derives from, and the steps from it. Views of the input count as steps."""
    steps: list[TransformStep] = []
    while node.op != "placeholder":
        assert callable(node.target)
        steps.append(TransformStep(node.target, tuple(map(_frozen, node.args[1:]))))
        (node,) = node.all_input_nodes
    return node, tuple(reversed(steps))


def origin_of(node: Node) -> Node:
    """Return the graph input that a transform's result derives from. Any other node is returned as it is."""
    return read_transform(node)[0] if is_transform(node) else node


def transform_results(graph: Graph) -> dict[Node, dict[WeightTransform, list[Node]]]:
    """Return, for each graph input, the transforms whose results the graph uses, with the nodes that give each."""
    found: dict[Node, dict[WeightTransform, list[Node]]] = {}
    for node in filter(is_transform, graph.nodes):
        if not all(map(is_transform, node.users)):
            source, transform = read_transform(node)
            found.setdefault(source, {}).setdefault(transform, []).append(node)
    return found


def _quantize_with(
    source: Tensor, step: TransformStep, given: GivenFields, shared_amax: Tensor | None
) -> QuantizedWeight:
    scheme = Scheme.from_arguments(*step.args)
    if scheme.static is not None and "input_scale" not in given:
        raise TensorcastError(
            "static activations need calibrating; use calibrate_model, or prepare with example_inputs"
        )
    if "qweight" in given:
        return QuantizedWeight(**given)
    return quantized.quantize_weight(source, scheme, shared_amax)._replace(**given)


def apply_transforms(
    source: Tensor,
    transforms: Sequence[WeightTransform],
    given: GivenFields | None = None,
    shared_amax: Tensor | None = None,
) -> list[Tensor]:
    """Run several transforms on one source. Steps that they share run once.

    `given` holds static input scales, or all fields of a checkpoint's weight. If it has the codes, the source's values
    are never read. `shared_amax` is the largest magnitude among the weights that share a global scale with the source.
    """
    results: dict[WeightTransform, Any] = {(): source, **(given or {}).get(PARTS, {})}
    with torch.inference_mode(False), torch.no_grad():
        for transform in transforms:
            for count, step in enumerate(transform, 1):
                if transform[:count] in results:
                    continue
                previous = results[transform[: count - 1]]
                if step.function is quantize_weight:
                    results[transform[:count]] = _quantize_with(previous, step, given or {}, shared_amax)
                else:
                    results[transform[:count]] = step.function(previous, *step.args)
    return [results[transform] for transform in transforms]
