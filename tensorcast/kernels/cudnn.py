"""Runs long unmasked attention on cuDNN, whose Hopper kernels overlap the softmax with the matrix products."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tensorcast.kernels.gpu import gpu_of
from tensorcast.ops.attention import AttentionArgs

MIN_CAPABILITY = 90
# cuDNN builds a plan for each new shape, so short inputs, whose lengths vary most, stay on our kernel.
MIN_QUERIES = 1024
MIN_KEYS = 256
MAX_HEAD_SIZE = 128


def _is_plain(args: AttentionArgs[Tensor]) -> bool:
    """Tell whether a call has nothing but queries, keys, values and a scale."""
    extras = args.replace(q=None, k=None, v=None, scale=0.0).flat()
    return not any(isinstance(extra, Tensor) or extra for extra in extras)


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.stride(-1) == 1 and all(stride % 8 == 0 < stride for stride in x.stride()[:-1])


def suits_cudnn(args: AttentionArgs[Tensor]) -> bool:
    """Tell whether cuDNN should have a call. `torch.backends.cuda.enable_cudnn_sdp(False)` keeps all calls from it."""
    q, k, v = args.q, args.k, args.v
    if q.shape[2] < MIN_QUERIES or k.shape[2] < MIN_KEYS or not q.is_cuda or q.itemsize != 2 or not _is_plain(args):
        return False
    same_heads = k.shape == v.shape and q.shape[1] == k.shape[1]
    if not same_heads or q.shape[-1] > MAX_HEAD_SIZE or gpu_of(q).capability < MIN_CAPABILITY:
        return False
    if q.numel() == 0 or not all(map(_is_aligned, (q, k, v))):
        return False
    backend = torch.backends.cuda
    return backend.can_use_cudnn_attention(backend.SDPAParams(q, k, v, None, 0.0, False, False))


def cudnn_attention(args: AttentionArgs[Tensor]) -> Tensor:
    """Return [B, heads, T, D] with the tokens first in memory. cuDNN gives that without a copy if q has that layout."""
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(args.q, args.k, args.v, scale=args.scale)
    return out.transpose(1, 2).contiguous().transpose(1, 2)
