"""Watches the matrix products of a model that runs eagerly, to see which input meets which weight."""

import bisect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

# The positions of the input and of the weight, by the function's name. Only `linear` takes its weight as [N, K].
OPERANDS = {
    **dict.fromkeys(("linear", "matmul", "mm", "bmm", "grouped_mm", "grouped_mm_fallback"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm"), (1, 2)),
}


class Product(NamedTuple):
    weight: str  # the parameter's name
    x: Tensor
    transposed: bool  # whether the parameter is held as [K, N]


class ProductWatcher(TorchFunctionMode):
    """Shows `watch` each product with one of `weights`, or with a view of one. It returns the input to use."""

    def __init__(self, weights: Mapping[str, Tensor], watch: Callable[[Product], Tensor]) -> None:
        super().__init__()
        self.weights = weights
        self.starts = sorted((weight.data_ptr(), name) for name, weight in weights.items())
        self.watch = watch

    def _weight_at(self, address: int) -> str | None:
        """Find a weight by its memory, because several may be views of one buffer."""
        index = bisect.bisect_right(self.starts, address, key=operator.itemgetter(0)) - 1
        start, name = self.starts[index]
        return name if 0 <= address - start < self.weights[name].nbytes else None

    def _product(self, function: str, x: object, view: object) -> Product | None:
        if not (isinstance(x, Tensor) and isinstance(view, Tensor) and view.ndim >= 2):
            return None
        name = self._weight_at(view.data_ptr())
        if name is None:
            return None
        input_axis = -1 if function == "linear" else -2
        return Product(name, x, view.stride(input_axis) != self.weights[name].stride(-1))

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        function = getattr(func, "__name__", "").strip("_").partition(".")[0]
        at_input, at_weight = OPERANDS.get(function, (0, len(args)))
        product = self._product(function, args[at_input], args[at_weight]) if at_weight < len(args) else None
        if product is not None:
            args = [*args[:at_input], self.watch(product), *args[at_input + 1 :]]
        return func(*args, **kwargs or {})
