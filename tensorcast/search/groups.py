"""Finds the groups of weights that must have one scheme.

Linears that read the same input, such as q, k and v, run as one kernel here and as one matrix in vLLM. The two
projections of a layer's experts run as one op, and transformers gives the experts of all layers one format.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import networkx as nx
import torch
from torch import Tensor, nn

from tensorcast.checkpoints.misreads import FUSED_WITH
from tensorcast.config.formats import Scheme
from tensorcast.search.products import Product, ProductWatcher
from tensorcast.utils.module_paths import without_numbers
from tensorcast.weights.quantized import empty_quantized

UNQUANTIZED_DTYPE = torch.bfloat16  # sizes and times are those of a 16-bit model, whatever the search computes in


class Weight(NamedTuple):
    name: str  # the parameter's
    shape: tuple[int, ...]  # [N, K], or [E, N, K] for a stack of experts
    transposed: bool  # whether the model holds the last two axes the other way round
    input_rows: int  # the tokens that it multiplies in one sample

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def module(self) -> str:
        """Return the name that a QuantConfig's globs see."""
        return self.name if self.is_stack else self.name.rpartition(".")[0]

    def as_rows(self, values: Tensor) -> Tensor:
        """View the parameter, or its gradient, in `shape`."""
        return values.mT if self.transposed else values

    def bytes_in(self, scheme: Scheme | None) -> int:
        like = torch.empty(self.shape, dtype=UNQUANTIZED_DTYPE, device="meta")
        return sum(part.nbytes for part in (empty_quantized(like, scheme) if scheme else [like]) if part is not None)


Group = tuple[Weight, ...]


def kind_of(group: Group) -> Hashable:
    """Return what is equal for the groups that differ only in their layer, and so take the same time."""
    return tuple((without_numbers(weight.name), weight.shape) for weight in group)


def _required_ties(weight: Weight, mix_experts: bool) -> list[Hashable]:
    """Return keys that a weight shares with those that other engines give the same scheme."""
    parent, _, name = weight.module.rpartition(".")
    if weight.is_stack:
        return [("experts", parent if mix_experts else "")]
    return [(parent, FUSED_WITH[name])] if name in FUSED_WITH else []


def find_groups(model: nn.Module, names: Iterable[str], run: Callable[[], object], mix_experts: bool) -> list[Group]:
    """Group the named parameters, in the model's order. `run` calls the model once."""
    wanted = set(names)
    parameters = {name: parameter for name, parameter in model.named_parameters() if name in wanted}
    products: list[Product] = []  # they keep the inputs alive, so that no two have one id

    def record(product: Product) -> Tensor:
        products.append(product)
        return product.x

    with torch.no_grad(), ProductWatcher(parameters, record):
        run()
    transposed = {product.weight for product in products if product.transposed}
    input_rows = {product.weight: product.x.shape[:-1].numel() for product in products}
    weights = {}
    for name, parameter in parameters.items():
        rows = parameter.mT if name in transposed else parameter
        weights[name] = Weight(name, tuple(rows.shape), name in transposed, input_rows.get(name, 0))

    ties: nx.utils.UnionFind[Hashable] = nx.utils.UnionFind(weights)
    for name, weight in weights.items():
        ties.union(name, *_required_ties(weight, mix_experts))
    for product in products:
        if not weights[product.weight].is_stack:
            ties.union(product.weight, id(product.x))
    groups: dict[Hashable, list[Weight]] = {}
    for name, weight in weights.items():
        groups.setdefault(ties[name], []).append(weight)
    return [tuple(group) for group in groups.values()]
