"""From each family's stored tensors to the packed record. Codes and scales change layout, never value."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensorcast.checkpoints.bits import unpack_bits, word_count
from tensorcast.checkpoints.schemes import Config, Declared, gptq_format, method_of
from tensorcast.checkpoints.tensors import Tensors
from tensorcast.formats import Scheme
from tensorcast.ops import codes
from tensorcast.weights.packed import REMAINDER_FIELDS, empty_packed, row_chunks

FLOAT_TYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float32"}
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of a word's eight columns


def is_quantized(tensors: Tensors, module: str) -> bool:
    plain = tensors.entries.get(f"{module}.weight")
    return any(f"{module}.{name}" in tensors for name in ("qweight", "weight_packed")) or bool(
        plain and plain.dtype not in FLOAT_TYPES
    )


@dataclass
class Layer:
    """One quantized linear of a checkpoint."""

    tensors: Tensors
    config: Config
    module: str
    shape: tuple[int, int]  # [N, K]
    declared: Declared

    def _has(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.tensors

    def _read(self, name: str, *shape: int) -> Tensor:
        return self.tensors.read(f"{self.module}.{name}", *shape)

    def _name(self, *names: str) -> str:
        """The spelling that the checkpoint has, or else the first, for the refusal."""
        return next(filter(self._has, names), names[0])

    @property
    def _method(self) -> str:
        return method_of(self.config)

    @property
    def _tiles(self) -> tuple[int, int]:
        format, (rows, width) = self.declared.scheme.weights, self.shape
        return -(-rows // (format.rows or rows)), -(-width // (format.group or width))

    @property
    def _scale_name(self) -> str:
        usual = {"gptq": "scales", "awq": "scales", "fp8": "weight_scale_inv"}.get(self._method, "weight_scale")
        return self._name(usual, "weight_scale")

    def scheme(self) -> Scheme:
        """The declared scheme, corrected by the small tensors: the scales' type, the order and the zero points."""
        if self._has("pre_quant_scale"):
            raise self.tensors.problem(f"{self.module}.pre_quant_scale", "scales the input, which is not supported")
        scheme = self.declared.scheme
        weights, kind = scheme.weights, self.tensors.entry(f"{self.module}.{self._scale_name}").dtype
        if weights.group and weights.rows == 1 and "fp4" not in weights.element:
            weights = weights._replace(scale_type=FLOAT_TYPES.get(kind, "float32"))
        if self._method == "gptq" and not weights.zeros:
            weights = weights._replace(zeros=bool(self._zeros().any()))
        return scheme._replace(weights=weights, ordered=self._order() is not None)

    def _order(self) -> Tensor | None:
        """Act-order scatters a group over the columns. Sorting them brings it together."""
        name, width = self._name("g_idx", "weight_g_idx"), self.shape[1]
        if not self._has(name) and not self.declared.scheme.ordered:
            return None
        groups = self._read(name, width).long()
        plain = torch.arange(width) // (self.declared.scheme.weights.group or width)
        if torch.equal(groups, plain) or (groups == -1).all():
            return None
        if not torch.equal(groups.sort().values, plain):
            raise self.tensors.problem(f"{self.module}.{name}", "does not put group_size columns in each group")
        return groups.argsort(stable=True)

    def _unpacked(self, name: str, rows: int, count: int, transposed: bool = False) -> Tensor:
        """Unsigned values [rows, count] from int32 words along the second axis, stored `transposed` or not."""
        bits = self.declared.bits
        shape = (rows, word_count(count, bits))
        words = self._read(name, *(shape[::-1] if transposed else shape))
        if words.dtype != torch.int32:
            raise self.tensors.problem(f"{self.module}.{name}", f"is {words.dtype}, not int32")
        if name == "qzeros" and self._subtracts_one() == "words":
            words = words + torch.tensor(sum(1 << bit for bit in range(0, 32, bits))).int()
        values = unpack_bits(words.t() if transposed else words, bits, count)
        return values.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) if self._method == "awq" else values

    def _subtracts_one(self) -> str:
        """GPTQ's first format stores z - 1. GPTQModel subtracts from whole words, so that a zero borrows."""
        if self._method != "gptq" or gptq_format(self.config) != "gptq":
            return ""
        return (
            "words"
            if "gptqmodel" in str(self.config.get("meta")).lower() and 32 % self.declared.bits == 0
            else "values"
        )

    def _signed(self, values: Tensor) -> Tensor:
        return (values - (1 << self.declared.bits - 1)).view(torch.int8)

    def _zeros(self) -> Tensor:
        rows, groups = self._tiles
        if self._method in ("gptq", "awq"):
            stored = self._unpacked("qzeros", groups, rows).t()
            return self._signed((stored + (self._subtracts_one() == "values")) & (1 << self.declared.bits) - 1)
        if self.tensors.entry(f"{self.module}.weight_zero_point").dtype == "I32":
            return self._signed(self._unpacked("weight_zero_point", groups, rows, transposed=True).t())
        return self._read("weight_zero_point", rows, groups).to(torch.int8)

    def _codes(self) -> Tensor:
        """[N, K]: E4M3, signed integers, or FP4's nibbles."""
        (rows, width), element = self.shape, self.declared.scheme.weights.element
        if self._method == "awq":
            return self._signed(self._unpacked("qweight", width, rows).t())
        if self._method == "gptq" or (element.startswith("int") and self._has("weight_packed")):
            return self._signed(
                self._unpacked(self._name("qweight", "weight_packed"), rows, width, self._method == "gptq")
            )
        name = self._name("weight", "weight_packed")
        wanted = "U8" if "fp4" in element else "F8_E4M3" if element == "fp8" else "I8"
        if (found := self.tensors.entry(f"{self.module}.{name}").dtype) != wanted:
            raise self.tensors.problem(
                f"{self.module}.{name}", f"is {found}, where {element} weights are stored as {wanted}"
            )
        return (
            unpack_bits(self._read(name, rows, -(-width // 2)), 4, width)
            if "fp4" in element
            else self._read(name, rows, width)
        )

    def _scales(self, name: str, *shape: int, exponents: bool = False) -> Tensor:
        """In fp32, unless MXFP4's `exponents` are wanted as they are."""
        stored = self._read(name, *shape)
        if not stored.is_floating_point() and stored.dtype != torch.uint8:
            raise self.tensors.problem(f"{self.module}.{name}", f"is {stored.dtype}, which is no type for scales")
        stored = stored.view(torch.uint8) if stored.dtype == torch.float8_e8m0fnu else stored
        values = codes.read_scales(stored)
        if not values.isfinite().all():
            raise self.tensors.problem(f"{self.module}.{name}", "holds NaN or infinity")
        return (values.log2() + 127).round() if exponents else values

    def _outer(self, inverse: str, direct: str) -> Tensor:
        """compressed-tensors stores what ModelOpt's scale divides into 1."""
        name = direct if self._method == "modelopt" else inverse
        return self._scales(name, 1) if name == direct else self._scales(name, 1).reciprocal()

    def input_scales(self) -> dict[str, Tensor]:
        inputs = self.declared.scheme.activations
        if self.declared.scheme.static is None:
            return {}
        if inputs.element == "nvfp4":
            return {"input_scale": self._outer("input_global_scale", "input_scale")}
        name = self._name(*(["activation_scale"] * (self._method == "fp8")), "input_scale")
        zero = {"input_zero": self._read("input_zero_point", 1).float()} if inputs.zeros else {}
        return {"input_scale": self._scales(name, 1).clamp(min=codes.MIN_SCALE), **zero}

    def record(self, scheme: Scheme, like: Tensor) -> dict[str, Any]:
        """The fields of `Packed`, for `scheme` and on the device of `like`. Tiles may be wider than the stored ones."""
        out, format, stored = empty_packed(like.new_empty(()).expand(self.shape), scheme), scheme.weights, self._codes()
        order, step = self._order(), format.group // (self.declared.scheme.weights.group or 1) or 1
        for rows in row_chunks(*self.shape):
            part = stored[rows] if order is None else stored[rows].view(torch.int8)[:, order].view(stored.dtype)
            if format.element == "fp8" and (part.view(torch.uint8) & 127).max() == 127:  # kernels would read 480
                raise self.tensors.problem(f"{self.module}.{self._name('weight', 'weight_packed')}", "holds NaN")
            nibbles = part if "fp4" in format.element else part.view(torch.uint8) + 8
            out.codes[rows] = codes.pack_nibbles(nibbles.contiguous()) if format.nibbles else part
        transposed = self._method in ("gptq", "awq")
        scales = self._scales(
            self._scale_name, *self._tiles[:: -1 if transposed else 1], exponents=format.element == "mxfp4"
        )
        out.scales.copy_((scales.t() if transposed else scales)[:, ::step])
        if format.zeros:
            out.zeros.copy_(self._zeros()[:, ::step])
        if format.element == "nvfp4":
            out.outer.copy_(self._outer("weight_global_scale", "weight_scale_2"))
        if scheme.ordered:
            out.order.copy_(torch.arange(self.shape[1]) if order is None else order)
        for name in REMAINDER_FIELDS if scheme.head == "residual" else ():
            getattr(out, name).copy_(self._read(name, *getattr(out, name).shape))
        inputs = self.input_scales() if scheme.static is not None else {}
        return out._asdict() | {name: value.to(like.device) for name, value in inputs.items()}
