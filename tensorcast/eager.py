"""Handles the ops that a compiled call runs outside its graphs: their linears are quantized, or their work is counted.

Dynamo leaves a frame to eager PyTorch when a loop in it has a graph break, when it is disabled, under a dispatch mode,
and once any backend has reached the recompile limit on it.
"""

import bisect
import functools
import inspect
import operator
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tensorcast import _dynamo, _torch
from tensorcast.cost.results import open_runtimes
from tensorcast.errors import TensorcastError
from tensorcast.formats import REFINED_LOGITS, REMAINDER, Scheme
from tensorcast.graph.nodes import aten, op_name, tensors_in
from tensorcast.models.roles import WeightRole, sibling_weights, weight_roles
from tensorcast.ops.linear import product, refine_logits
from tensorcast.ops.quantize import quantize_rows
from tensorcast.options import Options
from tensorcast.passes.quantize import NOT_FIXED
from tensorcast.report import Choice, Report, Skip
from tensorcast.weights.binding import Binding
from tensorcast.weights.packed import Packed, empty_packed
from tensorcast.weights.recipes import Recipe, Step, pack
from tensorcast.weights.store import WeightStore

ADVICE = "TORCH_LOGS=graph_breaks shows why"
# Under inference mode these arrive whole. Otherwise autograd has already split them into the products below.
COMPOSITES = aten.linear, aten.matmul, aten.einsum, aten.tensordot
# For each product: the positions of its input, its matrix [..., K, N] and its bias.
PRODUCTS = {
    aten.mm.default: (0, 1, None),
    aten.bmm.default: (0, 1, None),
    aten.addmm.default: (1, 2, 0),
    aten.baddbmm.default: (1, 2, 0),
}
# These multiply by a weight too, and a graph leaves them unquantized as well.
OTHER_PRODUCTS = aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.mv, aten.addmv
CASTS = aten._to_copy, aten.to, aten.clone, aten.contiguous


def _launches_work(op: Any, args: Any, result: Any) -> bool:
    """Views and bare allocations do not."""
    given = [t for t in tensors_in(args) if t.numel() and t.layout == torch.strided]
    made = [t for t in tensors_in(result) if t.numel() and t.layout == torch.strided]
    if isinstance(op, _torch.OpOverload) and op._schema.is_mutable:
        return bool(given) and torch.Tag.inplace_view not in op.tags
    return "empty" not in op_name(op) and bool(set(map(_torch.storage_id, made)) - set(map(_torch.storage_id, given)))


class UnpricedOps(_dynamo.EagerMode):
    """Tells the open `Runtime`s of the ops that launch work, which no figure of theirs includes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if _launches_work(func, (args, kwargs), result):
            note = f"Dynamo left work outside its graphs, which no time, FLOP or memory figure includes. {ADVICE}."
            for runtime in open_runtimes():
                if op_name(func) not in runtime.unpriced_ops:
                    bisect.insort(runtime.unpriced_ops, op_name(func))
                if note not in runtime.notes:
                    runtime.notes.append(note)
        return result


def quantized_linear(x: Tensor, scheme: Scheme, record: Packed, bias: Tensor | None) -> Tensor:
    """Compute what the quantize pass writes for a linear, on the ops' PyTorch bodies."""
    codes, x_scale = x if record.order is None else x[..., record.order], None
    if scheme.activations.element:
        codes, x_scale = quantize_rows(codes, str(scheme.inputs), record.input_scale, record.input_zero)
    weight = record.codes, record.scales, record.zeros, record.outer
    y = product(codes, x_scale, *weight, bias, str(scheme.weights), str(scheme.inputs), x.dtype)
    if scheme.head == "residual":
        remainder = record.remainder_codes, record.remainder_scales, None, None
        y = y + product(x, None, *remainder, None, str(REMAINDER), "", x.dtype)
    return y


def _is_plain_float(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_nested:
        return False
    return value.is_floating_point() and value.itemsize >= 2 and value.numel() > 0


def _same_view(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.stride()) == (b.shape, b.stride())


def _locate(weight: Tensor, parameter: Tensor) -> tuple[Recipe, int | None]:
    """Return the views that lead from a parameter to what is packed, and the expert if that is a stack.

    Whole matrices and stacks get the recipes that a graph gives them, so that both share one packed form.
    """
    offset = weight.storage_offset() - parameter.storage_offset()
    if parameter.ndim == 2 and offset == 0 and _same_view(weight, parameter):
        return (), None
    if parameter.ndim == 2 and offset == 0 and _same_view(weight, parameter.t()):
        return (Step(aten.t.default, ()),), None
    if parameter.ndim == 3 and parameter.stride(0) and offset % parameter.stride(0) == 0:
        expert = offset // parameter.stride(0)
        if _same_view(weight, parameter[0]):
            return (), expert
        if _same_view(weight, parameter[0].t()):
            return (Step(aten.transpose.int, (1, 2)),), expert
    return (Step(aten.as_strided.default, (tuple(weight.shape), weight.stride(), weight.storage_offset())),), None


def _running_model(parameter: Tensor) -> nn.Module | None:
    """Return the outermost module on the stack that holds a parameter. A compiled function names no model itself."""
    running = []
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1] and isinstance(frame.f_locals.get("self"), nn.Module):
            running.append(frame.f_locals["self"])
        frame = frame.f_back
    return next((module for module in reversed(running) if any(own is parameter for own in module.parameters())), None)


class EagerLinears:
    """Quantizes the linears of one compiled function that run outside its graphs. They get one report together."""

    def __init__(
        self, options: Options, store: WeightStore, model: nn.Module | None, add_report: Callable[[Report], None]
    ) -> None:
        self.options = options
        self.store = store
        self.model = model
        self.add_report = add_report
        self.report: Report | None = None
        self.reported: set[str] = set()
        self.bindings: dict[tuple[Recipe, ...], dict[int, Binding]] = {}  # by the recipes, then the parameter's id

    def _start_report(self) -> Report:
        if self.report is None:
            self.report = Report()
            self.report.seconds["quantize"] = 0.0
            self.report.applied["quantize"] = Counter()
            self.add_report(self.report)
            how = "are quantized on PyTorch's ops, which is many times slower" if self.options.quant else "run there"
            whole = ", and every rank holds them whole" if self.options.shards else ""
            warnings.warn(f"Dynamo leaves linears outside its graphs. They {how}{whole}; {ADVICE}", stacklevel=1)
        return self.report

    def record(self, role: WeightRole, parameter: Tensor, scheme: Scheme | str) -> None:
        report = self._start_report()
        name = role.name or f"a weight of shape {list(parameter.shape)}"
        if name in self.reported:
            return
        self.reported.add(name)
        if isinstance(scheme, str):
            report.skipped.append(Skip("quantize", name, "aten.linear", scheme, parameter.nbytes))
        else:
            report.applied["quantize"][scheme.name] += 1
            report.kernels.append(Choice("aten.linear", name, "eager", "Dynamo left it outside its graphs"))

    def scheme_of(self, parameter: Tensor, role: WeightRole) -> Scheme | None:
        quant = self.options.quant
        if quant is None or "quantize" in self.options.disable:
            scheme: Scheme | str = "nothing is quantized"
        elif self.model is None and (quant.globs or quant.head):
            raise unnamed_weights("Dynamo leaves a linear outside its graphs")
        else:
            scheme = role.scheme(quant)
        self.record(role, parameter, scheme)
        return None if isinstance(scheme, str) else scheme

    def _share_outer_scale(self, parameter: Tensor) -> None:
        """No graph shows which linears read the same input, so all of one width in a module share a scale."""
        model = _running_model(parameter) if self.model is None else self.model
        siblings = [] if model is None else sibling_weights(model, parameter)
        if len(siblings) > 1:
            self.store.share_scale(siblings)

    def run(self, x: Tensor, weight: Tensor, parameter: Tensor, scheme: Scheme, bias: Tensor | None) -> Tensor:
        """Return x times the transpose of `weight`, which is a view of `parameter`, plus the bias."""
        views, expert = _locate(weight, parameter)
        scheme = scheme if expert is None else scheme.dynamic
        layout = empty_packed(weight.new_empty(weight.shape, device="meta"), scheme)
        fields = [index for index, part in enumerate(layout) if part is not None]
        packing = Step(pack, scheme.as_arguments())
        recipes = tuple((*views, packing, Step(operator.getitem, (index,))) for index in fields)
        bindings = self.bindings.setdefault(recipes, {})
        if id(parameter) not in bindings:
            if scheme.weights.element == "nvfp4":
                self._share_outer_scale(parameter)
            bindings[id(parameter)] = Binding(self.store, {0: recipes})
        derived = bindings[id(parameter)]([parameter])
        derived.repack()
        record = Packed(**{Packed._fields[index]: part for index, part in zip(fields, derived.tensors, strict=True)})
        y = quantized_linear(x, scheme, record if expert is None else record.expert(expert), bias)
        return refine_logits(y, x, weight, bias, REFINED_LOGITS) if scheme.head == "refined" else y

    def mode(self) -> "QuantizingMode":
        return QuantizingMode(self)


def unnamed_weights(cause: str) -> TensorcastError:
    return TensorcastError(
        f"{cause}, and in a compiled function its module's name is then unknown, which the QuantConfig's globs and "
        "head need; compile the module itself, or use tensorcast.prepare"
    )


class QuantizingMode(_dynamo.EagerMode):
    """Finds the products with a parameter in one call, and hands them to `EagerLinears`."""

    def __init__(self, linears: EagerLinears) -> None:
        super().__init__()
        self.linears = linears
        self.autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        self.parameters: dict[int, Tensor] = {}  # by their storage, through which a view is known as theirs
        self.copies: Any = WeakIdKeyDictionary()  # from the storage of a cast or gathered copy to its parameter
        self.casts: Any = WeakIdKeyDictionary()  # the same for the casts that the model makes itself

    @functools.cached_property
    def roles(self) -> dict[int, WeightRole]:
        if self.linears.model is None:
            return {}
        buffers = {id(buffer): WeightRole(name) for name, buffer in self.linears.model.named_buffers()}
        return buffers | weight_roles(self.linears.model)

    def _is_weight(self, tensor: Any) -> bool:
        if not _is_plain_float(tensor) or tensor.ndim < 2:
            return False
        return type(tensor) is nn.Parameter or (tensor.ndim == 2 and id(tensor) in self.buffers)

    @functools.cached_property
    def buffers(self) -> dict[int, Tensor]:
        return {} if self.linears.model is None else {id(buffer): buffer for buffer in self.linears.model.buffers()}

    def _learn_parameters(self, args: Any) -> None:
        for tensor in args:
            parameter = tensor if self._is_weight(tensor) else getattr(tensor, "_base", None)
            if parameter is not None and self._is_weight(parameter):
                self.parameters[_torch.storage_id(parameter)] = parameter

    def _parameter_behind(self, value: Any) -> Tensor | None:
        return self.parameters.get(_torch.storage_id(value)) if _is_plain_float(value) else None

    def _role_of(self, parameter: Tensor) -> WeightRole:
        if id(parameter) not in self.roles and self.linears.model is None:
            model = _running_model(parameter)
            self.roles.update({} if model is None else weight_roles(model))
        return self.roles.get(id(parameter), WeightRole(""))

    def _scheme_of(self, parameter: Tensor) -> Scheme | None:
        return self.linears.scheme_of(parameter, self._role_of(parameter))

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Return the quantized result, or None where the product stays as it is."""
        x, matrix, bias = (None if position is None else args[position] for position in PRODUCTS[func])
        parameter = self._parameter_behind(matrix)
        scheme = None if parameter is None else self._scheme_of(parameter)
        if parameter is None or scheme is None:
            return None
        assert x is not None and matrix is not None
        if torch.is_grad_enabled() and (parameter.requires_grad or x.requires_grad):
            raise TensorcastError("a linear cannot be quantized, because it needs gradients; use torch.no_grad()")
        fuses_bias = not kwargs and (bias is None or bias.shape == matrix.shape[-1:])
        own_bias = bias if fuses_bias else None
        if matrix.ndim == 2 or matrix.stride(0) == 0 or len(matrix) == 1:
            weight = matrix.t() if matrix.ndim == 2 else matrix[0].t()
            y = self.linears.run(x, weight, parameter, scheme, own_bias)
        else:
            pairs = zip(x, matrix, strict=True)
            y = torch.stack([self.linears.run(rows, one.t(), parameter, scheme, own_bias) for rows, one in pairs])
        if fuses_bias or bias is None:
            return y
        return torch.add(bias * kwargs.get("beta", 1), y, alpha=kwargs.get("alpha", 1))

    def _note_copy(self, func: Any, args: Any, result: Any) -> None:
        """Autocast multiplies by a cast copy of each weight, and batched experts by a gathered copy of their stack."""
        packet = getattr(func, "overloadpacket", None)
        parameter = self._parameter_behind(args[0]) if packet in (aten.index, aten.index_select, *CASTS) else None
        if parameter is None or not _is_plain_float(result) or self._parameter_behind(result) is parameter:
            return
        if packet in CASTS and not self.autocast:
            self.casts[result.untyped_storage()] = parameter
        elif packet in CASTS or parameter.ndim == 3:
            self.copies[result.untyped_storage()] = parameter

    def _report_other_product(self, args: Any) -> None:
        """List the weights of a product that stays as it is, as the quantize pass does."""
        for operand in filter(_is_plain_float, args):
            parameter, reason = self._parameter_behind(operand), "only linears and recognized experts are quantized"
            if parameter is None:
                parameter, reason = self.casts.get(operand.untyped_storage()), NOT_FIXED
            if parameter is not None:
                self.linears.record(self._role_of(parameter), parameter, reason)

    def _refuse_hidden_weights(self, func: Any, args: Any) -> None:
        for operand in filter(_is_plain_float, args):
            parameter = self.copies.get(operand.untyped_storage())
            if parameter is None and func not in PRODUCTS:
                parameter = self._parameter_behind(operand)
            if parameter is None or self._scheme_of(parameter) is None:
                continue
            if self.autocast:
                raise TensorcastError("a linear cannot be quantized under autocast; convert the model with .to(dtype)")
            raise TensorcastError(
                f"Dynamo leaves a stack of experts to eager {op_name(func)}, where it cannot be quantized; {ADVICE}"
            )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._learn_parameters(args)
        if getattr(func, "overloadpacket", None) in COMPOSITES:
            _dynamo.swap_eager_mode(self)
            try:
                result = func.decompose(*args, **kwargs)
            finally:
                _dynamo.swap_eager_mode(None)
            if result is not NotImplemented:
                return result
        if func in PRODUCTS:
            result = self._product(func, args, kwargs)
            if result is not None:
                return result
        if func in PRODUCTS or "grouped_mm" in op_name(func):
            self._refuse_hidden_weights(func, args)
        if getattr(func, "overloadpacket", None) in OTHER_PRODUCTS:
            self._report_other_product(args)
        result = func(*args, **kwargs)
        self._note_copy(func, args, result)
        return result
