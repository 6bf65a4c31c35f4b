"""KV caches that `prepare` owns, and the placeholders that the model sees in place of them and of freed weights.

A placeholder has the full shape and no real data. The real cache may be quantized, or hold only one rank's heads.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from tensorcast.utils.errors import TensorcastError
from tensorcast.weights.transforms import WeightTransform, apply_transforms

# The one matrix behind all placeholder stacks of a shape, dtype, device and fill value.
_matrices: weakref.WeakValueDictionary[tuple[object, ...], torch.UntypedStorage] = weakref.WeakValueDictionary()


@dataclass
class OwnedCache:
    """The real tensors behind one placeholder. The first graph that uses the cache decides its sharding and dtype."""

    buffers: Sequence[Tensor] = ()  # the cache, or its codes and their scales
    transforms: Sequence[WeightTransform] = ()

    @staticmethod
    def of(tensor: object) -> "OwnedCache | None":
        """Return the cache behind a placeholder, or None for anything else."""
        return getattr(tensor, "_tensorcast_cache", None)

    def attach(self, placeholder: Tensor) -> Tensor:
        """Put this cache behind a placeholder, and return the placeholder."""
        placeholder._tensorcast_cache = self  # type: ignore[attr-defined]
        return placeholder


def local_cache(placeholder: Tensor, transforms: Sequence[WeightTransform]) -> Sequence[Tensor]:
    """Return this rank's real tensors behind a placeholder. The first call allocates them."""
    owned = OwnedCache.of(placeholder)
    if owned is None:
        raise TensorcastError("this graph was compiled for a cache that prepare() owns, and got another tensor")
    if not owned.buffers:
        buffers = [buffer.zero_() for buffer in apply_transforms(placeholder, transforms)]
        owned.transforms = transforms
        owned.buffers = buffers
    if owned.transforms != transforms:
        raise TensorcastError("two graphs of this model cut its KV cache differently; pass a cache of your own")
    return owned.buffers


def placeholder_tensor(shape: Sequence[int], like: Tensor, fill: float) -> Tensor:
    """Make a tensor of any shape in the memory of one element, with the dtype and device of `like`.

    Tracing a grouped GEMM checks the strides of its matrices, so all stacks of one shape share one whole matrix.
    """
    with torch.inference_mode(False):
        if like.is_meta:  # an estimate reads sizes from strides too
            return like.new_empty(shape)
        if len(shape) != 3:
            return torch.full((), fill, dtype=like.dtype, device=like.device).expand(shape)
        key = *shape[1:], like.dtype, like.device, str(fill)
        matrix = _matrices.get(key)
        if matrix is None:
            whole = torch.full(shape[1:], fill, dtype=like.dtype, device=like.device)
            matrix = _matrices[key] = whole.untyped_storage()
        return torch.empty(0, dtype=like.dtype, device=like.device).set_(matrix, 0, shape, (0, shape[2], 1))


def placeholder_weight(shape: Sequence[int], like: Tensor, strides: tuple[int, ...] | None = None) -> nn.Parameter:
    """Make the placeholder of a weight with these strides, or a contiguous one. What reads it by mistake gets NaN."""
    placeholder = nn.Parameter(placeholder_tensor(shape, like, torch.nan), requires_grad=False)
    placeholder._tensorcast_strides = strides or torch.empty(shape, device="meta").stride()  # type: ignore[attr-defined]
    return placeholder


def original_strides(tensor: object) -> tuple[int, ...] | None:
    """Return the strides of the weight that a placeholder stands for, or None for anything else."""
    has_no_data = isinstance(tensor, Tensor) and 0 in tensor.stride()  # loading may have filled it since
    return getattr(tensor, "_tensorcast_strides", None) if has_no_data else None
