"""Importing this module registers every built-in kernel. It needs Triton."""

from tensorcast.kernels import (
    attention,
    concat,
    cublas,
    gemm_tma,
    latent,
    linear,
    modulation,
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
    "concat",
    "cublas",
    "gemm_tma",
    "latent",
    "linear",
    "modulation",
    "moe",
    "paged",
    "post_norm",
    "refine_logits",
    "rope",
    "route",
    "rows",
]
