"""Finds the sites of a graph: the places where calibration stops, reads some values, and quantizes what uses them."""

from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torch.fx import Graph, Node

from tensorcast.config.formats import Scheme
from tensorcast.graph.aliasing import aliased_input, weight_source
from tensorcast.graph.meta import meta_of, module_of
from tensorcast.graph.nodes import alike, arg, aten, fake_tensor, first_input, is_op, shape_of, sole_user
from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.ops.moe import MoEArgs, moe
from tensorcast.passes.linears import read_linear
from tensorcast.passes.quantize import usable_scheme
from tensorcast.weights.transforms import TransformStep, WeightTransform, quantize_weight, read_transform


@dataclass(frozen=True)
class Matrix:
    """A weight [N, K] to calibrate, or a stack of them."""

    name: str  # the parameter's, with the place of the matrix in it if that is only a part
    parameter: str
    view: WeightTransform  # from the parameter to the matrix, such as a transpose
    shape: tuple[int, ...]
    scheme: Scheme
    scale_group: int | None  # matrices with one number share a global scale

    @property
    def width(self) -> int:
        return self.shape[-1]

    @property
    def transform(self) -> WeightTransform:
        """Return the steps from the parameter to the record."""
        return *self.view, TransformStep(quantize_weight, self.scheme.as_arguments())


@dataclass
class LinearSite:
    """The linears that read one input, such as q, k and v."""

    node: Node  # the first of them
    x: Node
    matrices: list[Matrix]
    residual: Node | None = None  # the residual stream that the result is added to
    reuses: list[int] = field(default_factory=list)  # the later sites at which these weights multiply other inputs

    @property
    def inputs(self) -> list[Node | None]:
        return [self.x, self.residual]

    @property
    def name(self) -> str:
        return self.matrices[0].name


@dataclass
class ReuseSite:
    """A further input of the weights of an earlier site, as in a model whose layers share their weights."""

    node: Node
    x: Node
    name: str

    @property
    def matrices(self) -> list[Matrix]:
        return []

    @property
    def inputs(self) -> list[Node | None]:
        return [self.x, None]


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


Site: TypeAlias = LinearSite | ReuseSite | ExpertSite | CacheSite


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
    part = fake_tensor(weight)
    is_whole = part.numel() == fake_tensor(source).numel()
    label = name if is_whole else f"{name}[{'x'.join(map(str, part.shape))} from {part.storage_offset()}]"
    return Matrix(label, name, view, tuple(shape_of(weight)), scheme, meta_of(source).get("scale_group"))


def _stack(weight: Node) -> Matrix | None:
    source = weight_source(weight)
    scheme = meta_of(source).get("scheme") if source else None
    return _matrix(weight, scheme.dynamic) if isinstance(scheme, Scheme) else None


def _matrices_of(node: Node) -> list[Matrix | None]:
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


class _Sites:
    """Collects sites in running order. Each matrix belongs to the site of its first use."""

    def __init__(self) -> None:
        self.found: list[Site] = []
        self._homes: dict[str, Site] = {}
        self._by_input: dict[Node, LinearSite] = {}

    def add_linear(self, node: Node, x: Node, matrix: Matrix) -> None:
        home = self._homes.get(matrix.name)
        if isinstance(home, LinearSite):
            if x not in (home.x, *(self.found[index].inputs[0] for index in home.reuses)):
                home.reuses.append(len(self.found))
                self.found.append(ReuseSite(node, x, matrix.name))
            return
        if x not in self._by_input:
            self._by_input[x] = LinearSite(node, x, [])
            self.found.append(self._by_input[x])
        site = self._homes[matrix.name] = self._by_input[x]
        site.matrices.append(matrix)
        site.residual = _residual_of(node) if len(site.matrices) == 1 else None

    def add_experts(self, node: Node, up: Matrix | None, down: Matrix | None) -> None:
        site = ExpertSite(node, up, down)
        if site.name not in self._homes:
            self._homes[site.name] = site
            self.found.append(site)


def _distinct(matrix: Matrix | None, known: dict[Matrix, Matrix]) -> Matrix | None:
    """Give another name to a second view of the same values, such as a transpose, which needs a record of its own."""
    if matrix is None:
        return None
    if matrix not in known:
        is_taken = any(other.name == matrix.name for other in known)
        known[matrix] = replace(matrix, name=f"{matrix.name}[view {len(known)}]") if is_taken else matrix
    return known[matrix]


def find_matrices(graph: Graph) -> dict[Node, list[Matrix | None]]:
    """Return each linear's matrix, and the two of each mixture of experts. One that stays unquantized is None."""
    known: dict[Matrix, Matrix] = {}
    return {node: [_distinct(matrix, known) for matrix in _matrices_of(node)] for node in graph.nodes}


def find_sites(matrices: dict[Node, list[Matrix | None]], with_caches: bool) -> list[Site]:
    """Return the sites in running order, given the result of `find_matrices`."""
    sites = _Sites()
    for node, own in matrices.items():
        if with_caches and is_op(node, attention):
            sites.found.append(CacheSite(node))
        elif is_op(node, moe) and any(own):
            sites.add_experts(node, *own)
        elif own and own[0] is not None:
            sites.add_linear(node, first_input(node), own[0])
    return sites.found
