"""Helpers that all kernels share: programmatic dependent launch, cache hints, rounding and activations."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret)  # Triton's interpreter cannot run inline assembly
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Let the next kernel start, then wait until the previous one has finished (programmatic dependent launch).

    Before this call a kernel may read weights. It must read nothing else, and store nothing.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_inputs_for_both(PDL: tl.constexpr):
    """Wait for the previous kernel, and only then let the next one start.

    The next kernel may then read anything but this kernel's results before its own `await_inputs`.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Prefetch into L2. Unlike a load, this is safe for any data before `await_inputs`."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def prefetch_row(row, WIDTH: tl.constexpr):
    """Prefetch the WIDTH elements at an optional pointer."""
    if row is not None:
        prefetch(row + tl.minimum(16 * tl.arange(0, triton.next_power_of_2(triton.cdiv(WIDTH, 16))), WIDTH - 1))


@triton.jit
def load_streaming(pointers, mask):
    """Load weights that are read only once, so that they do not evict activations and the KV cache from L2."""
    return tl.load(pointers, mask, 0.0, eviction_policy="evict_first")


@triton.jit
def rounded(x, dtype: tl.constexpr):
    """Round to `dtype`, and return the result in fp32."""
    return x.to(dtype).to(tl.float32)


@triton.jit
def rounded_before_activation(x, ACT: tl.constexpr, dtype: tl.constexpr):
    """Do as `rounded`, but keep the special function unit free for the activation's exp2.

    Converting one value to bf16 runs on that unit, and converting a pair does not.
    """
    if HAS_PTX and ACT != "none" and dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.float32, True, 1)
    else:
        x = rounded(x, dtype)
    return x


@triton.jit
def _times_sigmoid(x, exponent):
    """Compute x / (1 + 2^exponent). A squared rsqrt takes half the instructions of a division."""
    root = tl.rsqrt(1.0 + tl.exp2(exponent))
    return x * root * root


@triton.jit
def activate(x, ACT: tl.constexpr, dtype: tl.constexpr):
    """Apply an activation to fp32 x. The result is not rounded; `dtype` only says how exact it must be."""
    if ACT == "silu":
        x = _times_sigmoid(x, x * -LOG2E)
    elif ACT == "sigmoid":
        x = tl.sigmoid(x)
    elif ACT == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACT == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACT == "gelu_tanh":
        x = _times_sigmoid(x, x * (-2.302208198 - 0.1029432396 * x * x))
    elif ACT == "gelu":
        if dtype == tl.float32:
            x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
        else:
            # erf would cost more than the memory traffic. This fit of the normal CDF's logit is off by under 4e-6.
            s = x * x
            odd = -2.30206772 + s * (-0.105192746 + s * (3.45587876e-4 + s * (9.05025737e-5 - s * 3.33803669e-6)))
            x = _times_sigmoid(x, x * odd)
    return x


@triton.jit
def apply_gain(normalized, weight, offset, ROUND_FIRST: tl.constexpr, dtype: tl.constexpr):
    """Multiply normalized fp32 values by weight + offset. ROUND_FIRST rounds both factors, but never the product."""
    gain = weight.to(tl.float32) + offset
    if ROUND_FIRST:
        normalized = rounded(normalized, dtype)
        gain = rounded(gain, dtype)
    return normalized * gain
