"""Triton kernels for the ops. Importing this fills the registry."""

from tensorcast.kernels import attention, head, linear, rope, rows
from tensorcast.kernels.registry import KERNELS

__all__ = ["KERNELS", "attention", "head", "linear", "rope", "rows"]
