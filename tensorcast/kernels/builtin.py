"""Importing this module registers every built-in kernel. It needs Triton."""

from tensorcast.kernels import (
    attention,
    cublas,
    gemm_tma,
    latent,
    linear,
    moe,
    paged,
    post_norm,
    refine_logits,
    rope,
    route,
    rows,
)

__all__ = [
    "attention",
    "cublas",
    "gemm_tma",
    "latent",
    "linear",
    "moe",
    "paged",
    "post_norm",
    "refine_logits",
    "rope",
    "route",
    "rows",
]
