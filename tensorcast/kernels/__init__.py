"""Triton kernels for the ops. Importing this fills the registry."""

from tensorcast.kernels import attention, linear, rope, rows
from tensorcast.kernels.registry import KERNELS

__all__ = ["KERNELS", "attention", "linear", "rope", "rows"]
