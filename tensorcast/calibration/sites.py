"""Finds the sites of a graph: the places where calibration stops, reads some values, and quantizes what uses them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from torch.fx import Graph, Node

from tensorcast.config.formats import Scheme
from tensorcast.graph.aliasing import aliased_input, weight_source
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import alike, arg, aten, fake_tensor, is_op, shape_of, sole_user
from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.ops.moe import MoEArgs, moe
from tensorcast.passes.linears import read_linear
from tensorcast.passes.quantize import usable_scheme
from tensorcast.weights.transforms import WeightTransform, read_transform


@dataclass(frozen=True)
class Matrix:
    """A weight [N, K] to calibrate, or a stack of them."""

    name: str  # the parameter's
    view: WeightTransform  # from the parameter to the matrix, such as a transpose
    shape: tuple[int, ...]
    scheme: Scheme
    scale_group: int | None  # matrices with one number share a global scale

    @property
    def width(self) -> int:
        return self.shape[-1]


@dataclass
class LinearSite:
    """The linears that read one input, such as q, k and v."""

    node: Node  # the first of them
    x: Node
    matrices: list[Matrix]
    residual: Node | None = None  # the residual stream that the result is added to
    is_reused: bool = False  # one of the weights also multiplies other inputs

    @property
    def inputs(self) -> list[Node | None]:
        return [self.x, self.residual]

    @property
    def name(self) -> str:
        return self.matrices[0].name


@dataclass
class ExpertSite:
    """One mixture of experts. A projection that stays unquantized has no matrix."""

    node: Node
    up: Matrix | None
    down: Matrix | None

    @property
    def matrices(self) -> list[Matrix]:
        return [matrix for matrix in (self.up, self.down) if matrix is not None]

    @property
    def x(self) -> Node:
        return MoEArgs.of(self.node).x

    @property
    def inputs(self) -> list[Node | None]:
        args = MoEArgs.of(self.node)
        return [args.x, args.ids, args.weights]

    @property
    def name(self) -> str:
        return self.matrices[0].name


@dataclass
class CacheSite:
    """An attention op, whose keys and values a KV cache would hold."""

    node: Node

    @property
    def matrices(self) -> list[Matrix]:
        return []

    @property
    def inputs(self) -> list[Node | None]:
        return list(AttentionArgs.of(self.node).caches)

    @property
    def name(self) -> str:
        """Return the path of the attention module. Dynamo's paths may lead through a layer's `forward`."""
        return ".".join(part for part in module_of(self.node).split(".") if part != "forward")


Site: TypeAlias = LinearSite | ExpertSite | CacheSite


def parameter_name(value: object) -> str | None:
    """Return the name of the parameter that a value is a fixed view of, if it is one."""
    source = weight_source(value)
    if source is None or meta_of(source)["role"] != "parameter" or "owned" not in source.meta:
        return None
    return meta_of(source)["name"]


def _matrix(weight: Node, scheme: object) -> Matrix | None:
    name = parameter_name(weight)
    if name is None or not isinstance(scheme, Scheme):
        return None
    source, view = read_transform(weight)
    return Matrix(name, view, tuple(shape_of(weight)), scheme, meta_of(source).get("scale_group"))


def _stack(weight: Node) -> Matrix | None:
    source = weight_source(weight)
    scheme = meta_of(source).get("scheme") if source else None
    return _matrix(weight, scheme.dynamic) if isinstance(scheme, Scheme) else None


def matrices_of(node: Node) -> list[Matrix | None]:
    """Return a linear's matrix, or the two of a mixture of experts, with None for one that stays unquantized."""
    layer = read_linear(node)
    if layer is not None:
        return [_matrix(layer.weight, usable_scheme(node, layer))]
    if is_op(node, moe):
        args = MoEArgs.of(node)
        return [_stack(args.up.weight), _stack(args.down.weight)]
    return []


def _keeps_rows(node: Node) -> bool:
    """Tell whether a node is a view that leaves every row whole and in its place."""
    source = aliased_input(node)
    if source is None or not is_op(node, aten.view, aten.reshape, aten.dropout, aten.contiguous):
        return False
    return shape_of(node)[-1:] == shape_of(source)[-1:] and fake_tensor(node).is_contiguous()


def _residual_of(linear: Node) -> Node | None:
    """Return the value that a linear's result is added to, if the graph has computed that before the linear."""
    result = linear
    user = sole_user(result)
    while user is not None and _keeps_rows(user):
        result, user = user, sole_user(user)
    if not is_op(user, aten.add.Tensor) or arg(user, "alpha") != 1 or len(user.all_input_nodes) != 2:
        return None
    (other,) = (operand for operand in user.all_input_nodes if operand is not result)
    return other if alike(other, result) and other < linear and parameter_name(other) is None else None


def find_sites(graph: Graph, with_caches: bool) -> tuple[list[Site], list[str]]:
    """Return the sites in running order, and the names of the weights that cannot be calibrated.

    Those are quantized in several parts or ways. A weight that is only used several times belongs to its first use.
    """
    found = {node: matrices_of(node) for node in graph.nodes}
    uses: dict[str, list[Matrix]] = defaultdict(list)
    for matrices in found.values():
        for matrix in filter(None, matrices):
            uses[matrix.name].append(matrix)
    in_parts = [name for name, matrices in uses.items() if len(set(matrices)) > 1]
    seen = set(in_parts)
    sites: list[Site] = []
    by_input: dict[Node, LinearSite] = {}
    for node, matrices in found.items():
        if with_caches and is_op(node, attention):
            sites.append(CacheSite(node))
        new = [None if matrix is None or matrix.name in seen else matrix for matrix in matrices]
        seen.update(matrix.name for matrix in filter(None, new))
        if not any(new):
            continue
        layer = read_linear(node)
        if layer is None:
            sites.append(ExpertSite(node, *new))
            continue
        (matrix,) = filter(None, new)
        if layer.x not in by_input:
            by_input[layer.x] = LinearSite(node, layer.x, [])
            sites.append(by_input[layer.x])
        site = by_input[layer.x]
        site.matrices.append(matrix)
        site.residual = _residual_of(node) if len(site.matrices) == 1 else None
        site.is_reused |= len(uses[matrix.name]) > 1
    return sites, in_parts
