"""The gates of a scan: how much of the state each token keeps, and how strongly it writes to it."""

from typing import NamedTuple

import triton
import triton.language as tl

NORM_EPS = tl.constexpr(1e-6)  # of the L2 norm of queries and keys


class Gates(NamedTuple):
    """Pointers, strides and numbers. The delta rule has `beta`, and Mamba 2 may have limits for its time step."""

    dt: tl.tensor  # [tokens, heads]
    a: tl.tensor | None  # [heads]
    dt_bias: tl.tensor | None  # [heads]
    beta: tl.tensor | None  # [tokens, heads]
    clamped: tl.tensor | None  # [tokens]: where the limits apply
    dt_t: tl.tensor
    dt_h: tl.tensor
    beta_t: tl.tensor
    beta_h: tl.tensor
    beta_scale: tl.tensor
    dt_min: tl.tensor | None
    dt_max: tl.tensor | None


@triton.jit
def _softplus(x):
    """Compute log(1 + e^x). The quotient undoes the rounding of the sum, which would swamp a small time step."""
    power = tl.exp(tl.minimum(x, 20.0))
    total = 1.0 + power
    rounded_power = total - 1.0
    is_tiny = rounded_power == 0
    log = tl.where(is_tiny, power, tl.log(total) * (power / tl.where(is_tiny, 1.0, rounded_power)))
    return tl.where(x <= 20.0, log, x)


@triton.jit
def load_gates(gates, token, head, live, SOFTPLUS: tl.constexpr, A_IS_LOG: tl.constexpr, BETA_SIGMOID: tl.constexpr):
    """Return the log of the decay and the strength of the write, in fp32. Both are 0 for tokens that are not `live`."""
    # All loads come first, so that their latencies overlap.
    step = tl.load(gates.dt + token * gates.dt_t + head * gates.dt_h, live, 0.0).to(tl.float32)
    if gates.beta is not None:
        beta = tl.load(gates.beta + token * gates.beta_t + head * gates.beta_h, live, 0.0).to(tl.float32)
    rate = 1.0
    if gates.a is not None:
        rate = tl.load(gates.a + head).to(tl.float32)
    if gates.dt_bias is not None:
        step += tl.load(gates.dt_bias + head).to(tl.float32)

    if gates.a is not None and A_IS_LOG:
        rate = -tl.exp(rate)
    if SOFTPLUS:
        step = _softplus(step)
    limited = step
    if gates.dt_min is not None:
        limited = tl.where(limited < gates.dt_min, gates.dt_min, limited)
    if gates.dt_max is not None:
        limited = tl.where(limited > gates.dt_max, gates.dt_max, limited)
    if gates.clamped is not None:
        limited = tl.where(tl.load(gates.clamped + token, live, 0) != 0, limited, step)

    strength = limited
    if gates.beta is not None:
        if BETA_SIGMOID:
            beta = tl.sigmoid(beta)
        strength = beta * gates.beta_scale
    return tl.where(live, limited * rate, 0.0), tl.where(live, strength, 0.0)
