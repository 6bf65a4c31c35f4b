"""The scale search and GPTQ, on single matrices."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tensorcast.calibration.gptq import factorize, gptq_codes
from tensorcast.calibration.rounding import round_matrices
from tensorcast.calibration.scale_search import NEAREST, nearest_codes, scale_dtype, search_scales, to_record
from tensorcast.config.options import QuantConfig
from tensorcast.ops import codes
from tensorcast.weights.quantized import quantize_weight

CONFIGS = [
    *map(QuantConfig, ("w4a16", "w8a8", "fp8", "fp8_block", "mxfp4", "nvfp4")),
    QuantConfig("w4a16", group_size=32, symmetric=False),
    QuantConfig("w8a16", granularity="tensor", symmetric=False),
    QuantConfig("w4a16", granularity="block", group_size=16),
]
SCHEMES = [config.scheme_of("linear", None) for config in CONFIGS]


def correlated(rows, width):
    """Inputs with a few strong directions, and channels of unequal size."""
    mixing = torch.randn(width // 8, width)
    return (torch.randn(rows, width // 8) @ mixing + torch.randn(rows, width)) * torch.randn(width).exp()


@given(
    st.sampled_from(SCHEMES),
    st.tuples(st.integers(1, 3), st.integers(1, 150), st.integers(1, 150)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_without_a_search_the_record_is_that_of_rounding_to_nearest(scheme, shape, dtype):
    stack = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight = stack.float()
    stored = scale_dtype(scheme, dtype)
    importance = torch.ones(shape[0], shape[2])
    grid, _ = search_scales(weight, importance, scheme.weights, stored, weight.abs().amax((1, 2)), NEAREST)
    ours = to_record(nearest_codes(weight, grid, scheme.weights), grid, scheme.weights, stored)
    for own, wanted in zip(ours, quantize_weight(stack, scheme), strict=True):
        assert (own is None) == (wanted is None)
        if own is not None:
            assert own.dtype == wanted.dtype and own.is_contiguous()
            assert torch.equal(own.float(), wanted.float())


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: str(scheme.weights))
def test_each_step_lowers_the_error_on_unseen_inputs(scheme):
    x, unseen = correlated(3000, 160).split(2000)
    weight = torch.randn(48, 160)
    gram = (x.T @ x)[None]

    def error(record):
        return (unseen @ (record.dequantize(scheme.weights, 160) - weight).T).norm()

    def rounded(inputs):
        amax = weight.abs().amax()[None]
        (stack,) = round_matrices([weight[None]], scheme, torch.float32, [amax], inputs)
        return error(stack.expert(0))

    searched = rounded(gram.diagonal(0, 1, 2))
    assert searched <= error(quantize_weight(weight, scheme))
    assert rounded(factorize(gram, torch.tensor([2000.0]))) < 0.8 * searched


def test_the_codes_are_those_of_the_papers_update_with_the_inverse_hessian():
    x = correlated(600, 140)
    weight = torch.randn(8, 140)
    format = SCHEMES[0].weights
    hessian = factorize((x.T @ x)[None], torch.tensor([600.0]))
    grid, _ = search_scales(weight[None], torch.ones(1, 140), format, torch.float32, torch.ones(1), NEAREST)

    order = hessian.order[0].flip(0)
    lower = hessian.lower[0].double()
    inverse = torch.linalg.inv((lower @ lower.T).flip(0, 1))
    remaining = weight[:, order].double()
    wanted = torch.empty_like(weight)
    for position, column in enumerate(order):
        scale = grid.scales[0, :, column // format.group]
        wanted[:, column] = codes.find_codes(remaining[:, position].float(), codes.Scales(scale), "int4")
        row = inverse[position] / inverse[position, position]
        remaining -= (remaining[:, position] - wanted[:, column] * scale)[:, None] * row
        inverse -= inverse[:, position, None].clone() * row

    assert torch.equal(gptq_codes(weight[None], grid, hessian, format)[0], wanted)


def test_experts_in_one_stack_are_rounded_as_each_would_be_alone():
    grams = torch.stack([x.T @ x for x in (correlated(300, 64), correlated(300, 64), torch.zeros(1, 64))])
    weights = torch.randn(3, 16, 64)
    scheme = SCHEMES[6]

    def values(some):
        hessian = factorize(grams[some], torch.full((3,), 300.0)[some])
        amax = weights[some].abs().amax((1, 2))
        (record,) = round_matrices([weights[some]], scheme, torch.float32, [amax], hessian)
        return record.dequantize(scheme.weights, 64)

    together = values(slice(None))
    torch.testing.assert_close(together, torch.cat([values(slice(index, index + 1)) for index in range(3)]))
    assert (together[2] - weights[2]).norm() < 0.1 * weights[2].norm()  # it had no inputs at all
