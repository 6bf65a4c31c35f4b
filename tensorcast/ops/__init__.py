"""The ops that rewritten graphs are made of. Importing this package registers `torch.ops.tensorcast.*`."""

from tensorcast.ops import (
    activation,
    attention,
    cache,
    collectives,
    dispatch,
    linear,
    moe,
    norm,
    paged,
    post_norm,
    quantize,
    recurrent_conv,
    recurrent_delta,
    recurrent_ssd,
    rope,
    route,
)

__all__ = [
    "activation",
    "attention",
    "cache",
    "collectives",
    "dispatch",
    "linear",
    "moe",
    "norm",
    "paged",
    "post_norm",
    "quantize",
    "recurrent_conv",
    "recurrent_delta",
    "recurrent_ssd",
    "rope",
    "route",
]
