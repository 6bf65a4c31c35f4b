"""Importing this module registers every built-in kernel. It needs Triton."""

from tensorcast.kernels import (
    attention,
    concat,
    conv,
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
    scan,
)

__all__ = [
    "attention",
    "concat",
    "conv",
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
    "scan",
]
