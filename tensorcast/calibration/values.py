"""Holds what calibration has decided so far, and gives the weights that follow from it. The model stays as it is."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from tensorcast.calibration.sites import Matrix
from tensorcast.config.formats import Scheme
from tensorcast.weights.quantized import QuantizedWeight
from tensorcast.weights.transforms import apply_transforms


class Factor(NamedTuple):
    """One change that smoothing makes to a parameter p: offset + p is multiplied by `values`, which broadcast."""

    values: Tensor
    offset: float = 0.0


@dataclass
class Calibration:
    """The result of calibrating, on the CPU. The keys are the names of parameters, or of attention modules."""

    factors: dict[str, list[Factor]] = field(default_factory=dict)
    schemes: dict[str, Scheme] = field(default_factory=dict)
    records: dict[str, QuantizedWeight] = field(default_factory=dict)  # of the weights after smoothing
    parts: dict[str, list[Matrix]] = field(default_factory=dict)  # of a parameter that has several records
    cache_scales: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # of the keys and of the values

    def smoothed(self, name: str, parameter: Tensor) -> Tensor:
        """Return a parameter's values after smoothing, in its own dtype."""
        if name not in self.factors:
            return parameter
        values = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
        for factor, offset in self.factors[name]:
            factor = factor.to(values.device)
            values = (values + offset) * factor - offset if offset else values * factor
        return values.to(parameter.dtype)


def record_to(record: QuantizedWeight, device: torch.device | str) -> QuantizedWeight:
    return QuantizedWeight._make(None if part is None else part.to(device) for part in record)


class Weights:
    """Copies weights to the device that computes, and keeps only those that the present block has asked for."""

    def __init__(self, parameters: dict[str, Tensor], device: torch.device, widens: bool) -> None:
        self.parameters = parameters
        self.device = device
        self.widens = widens  # whether 16-bit values are computed in fp32
        self.result = Calibration()
        self._values: dict[int, Tensor] = {}  # by the id of the model's tensor
        self._records: dict[str, QuantizedWeight] = {}
        self._dequantized: dict[str, Tensor] = {}
        self._names = {id(parameter): name for name, parameter in parameters.items()}

    def release(self) -> None:
        """Drop the copies on the device."""
        self._values.clear()
        self._records.clear()
        self._dequantized.clear()

    def compute_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.widens and dtype in (torch.bfloat16, torch.float16) else dtype

    def place(self, tensor: Tensor, copy: bool = False) -> Tensor:
        """Return a tensor on the device and in the dtype of the computation."""
        return tensor.detach().to(self.device, self.compute_dtype(tensor.dtype), copy=copy)

    def value(self, tensor: Tensor) -> Tensor:
        """Return one of the model's tensors, smoothed and unquantized."""
        if id(tensor) not in self._values:
            smoothed = self.result.smoothed(self._names.get(id(tensor), ""), tensor.detach().to(self.device))
            self._values[id(tensor)] = self.place(smoothed)
        return self._values[id(tensor)]

    def matrix(self, matrix: Matrix) -> Tensor:
        """Return a matrix, smoothed and unquantized."""
        (values,) = apply_transforms(self.value(self.parameters[matrix.parameter]), [matrix.view])
        return values

    def dtype(self, matrix: Matrix) -> torch.dtype:
        """Return the dtype that a matrix has in the model, which decides that of its scales."""
        return self.parameters[matrix.parameter].dtype

    def record(self, matrix: Matrix) -> QuantizedWeight:
        """Return the record of a matrix that has been quantized."""
        if matrix.name not in self._records:
            self._records[matrix.name] = record_to(self.result.records[matrix.name], self.device)
        return self._records[matrix.name]

    def dequantized(self, matrix: Matrix) -> Tensor:
        """Return the values of a matrix that has been quantized."""
        if matrix.name not in self._dequantized:
            values = self.record(matrix).dequantize(matrix.scheme.weights, matrix.width)
            self._dequantized[matrix.name] = values.to(self.compute_dtype(self.dtype(matrix)))
        return self._dequantized[matrix.name]
