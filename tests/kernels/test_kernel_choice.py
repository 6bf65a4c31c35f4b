"""`config.kernel_choice`, which the cost model asks, predicts what the launchers launch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytest.importorskip("triton")

from tensorcast.config import kernel_choice
from tensorcast.config.kernel_choice import ALL_SCHEMES, LinearShape, choose_linear, needs_epilogue_kernel
from tensorcast.kernels.gpu import example_gpu, launching_for
from tensorcast.kernels.registry import FORMATS, implementation_for
from tensorcast.ops.linear import FusedLinearArgs, Linear, fused_linear
from tensorcast.ops.norm import Norm
from tensorcast.ops.quantize import like_quantized
from tensorcast.weights.quantized import QuantizedWeight, empty_quantized

PRODUCT_KERNELS = {
    kernel_choice.GEMV: {"gemv_kernel"},
    kernel_choice.SMALL_GEMM: {"gemm_kernel"},
    kernel_choice.WIDE_GEMM: {"gemm_kernel"},
    kernel_choice.TMA_GEMM: {"gemm_tma_kernel"},
    kernel_choice.CUBLAS: set(),
}


@st.composite
def shapes(draw):
    widths = draw(st.sampled_from([(1024,), (4096,), (4096, 4096), (4096, 1024, 1024), (1000, 24)]))
    gated = widths in [(4096,), (4096, 4096)] and draw(st.booleans())
    has_one_result = gated or len(widths) == 1
    activation = gated or (has_one_result and draw(st.booleans()))
    return LinearShape(
        tokens=draw(st.sampled_from([1, 2, 64, 65, 200, 2048, 3000])),
        k=draw(st.sampled_from([256, 4096])),
        widths=widths,
        scheme=draw(st.sampled_from(["none", *ALL_SCHEMES])),
        fp32=draw(st.sampled_from([False, False, True])),
        activation=activation,
        gated=gated,
        bias=draw(st.booleans()),
        residual=has_one_result and draw(st.booleans()),
        tanh_gelu=activation and draw(st.booleans()),
    )


def meta_call(shape):
    """Return a call of this shape on the meta device. It has a norm unless its input is quantized."""
    scheme = FORMATS[shape.scheme]
    dtype = torch.float32 if shape.fp32 else torch.bfloat16

    def empty(*sizes):
        return torch.empty(sizes, dtype=dtype, device="meta")

    x = empty(shape.tokens, shape.k)
    x, x_scale = like_quantized(x, str(scheme.inputs)) if scheme.activations.qdtype else (x, None)
    linears = []
    for width in shape.widths:
        weight = empty(width, shape.k)
        record = empty_quantized(weight, scheme) if scheme.weights.qdtype else QuantizedWeight(weight, None)
        tables = record.scales, record.zeros, record.global_scale, empty(width) if shape.bias else None
        linears.append(Linear(x, x_scale, record.qweight, *tables, str(scheme.weights), str(scheme.inputs)))
    result_width = sum(shape.widths) // 2 if shape.gated else shape.widths[0]
    return FusedLinearArgs.from_linears(linears, dtype).replace(
        norm=Norm(empty(shape.k), None, "rms", 1e-6) if x_scale is None else Norm(),
        activation="gelu_tanh" if shape.tanh_gelu else "silu" if shape.activation else "none",
        gated=shape.gated,
        residual=empty(shape.tokens, result_width) if shape.residual else None,
    )


@settings(max_examples=200)
@given(shapes(), st.sampled_from([80, 89, 90, 90, 100]))
def test_the_choice_for_a_linear_is_what_its_launchers_launch(shape, capability):
    gpu = example_gpu(capability)
    args = meta_call(shape)
    launched = set()
    with launching_for(gpu, lambda launch: launched.add(launch.kernel.__name__)):
        implementation_for(fused_linear, args.flat())(*args.flat())

    choice = choose_linear(shape, capability, gpu.sms)
    assert launched & set().union(*PRODUCT_KERNELS.values()) == PRODUCT_KERNELS[choice]
    assert ("row_kernel" in launched) == (args.norm.kind == "rms" and not choice.fuses_norm)
    if shape.scheme != kernel_choice.CUBLAS_FP8_SCHEME:  # cuBLAS's FP8 GEMM takes only CUDA tensors
        assert ("epilogue_kernel" in launched) == (not choice.fuses_epilogue and needs_epilogue_kernel(shape))
        assert ("dequantize_kernel" in launched) == (choice.dequantizes and shape.scheme != "none")
