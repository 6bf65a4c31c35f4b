import math

import pytest
import torch
import torch.nn.functional as F
from parameterized import parameterized

from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report


def inverse_rms(x, eps=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


SPELLINGS = {
    "round then multiply": lambda x, w: w * (x.float() * inverse_rms(x.float())).to(x.dtype),
    "multiply then round": lambda x, w: (w * (x.float() * inverse_rms(x.float()))).to(x.dtype),
    "one plus": lambda x, w: (x.float() * inverse_rms(x.float()) * (1 + w.float())).type_as(x),
    "power": lambda x, w: (x.float() * (x.float().square().mean(-1, True) + 1e-6).pow(-0.5) * w.float()).type_as(x),
    "divide": lambda x, w: (x.float() / torch.sqrt((x.float() ** 2).sum(-1, True) / 32 + 1e-5)).to(x.dtype) * w,
    "weightless": lambda x, w: (x.float() * inverse_rms(x.float())).to(x.dtype),
    "mixed": lambda x, w: w * (x * inverse_rms(x.float())).to(x.dtype),
    "built in": lambda x, w: F.rms_norm(x, (32,), w, 1e-6),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_of_rms_norm_is_one_op_with_the_same_rounding(spelling, dtype):
    exact = {"rtol": 0, "atol": 0} if dtype == torch.bfloat16 else {}
    report = assert_matches_eager(SPELLINGS[spelling], torch.randn(5, 32).to(dtype), torch.randn(32).to(dtype), **exact)
    assert report.ops() == ["tensorcast.rms_norm"]


@parameterized.expand([("one plus", [0.8485, 1.1314]), ("round then multiply", [0, 0])])
def test_the_offset_of_the_gain_is_carried(spelling, expected):
    result, _ = compile_and_report(SPELLINGS[spelling], torch.tensor([3.0, 4.0]), torch.zeros(2))
    assert result.tolist() == pytest.approx(expected, abs=1e-4)


def test_fp16_is_squared_in_fp32(device):
    x = torch.full((1, 2), 300.0, dtype=torch.float16, device=device)
    assert compile_and_report(SPELLINGS["round then multiply"], x, torch.ones_like(x[0]))[0].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6), "last axis"),
        (lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6), "last axis"),
        (lambda x: (y := x.half()) * inverse_rms(y), "16 bits"),
        (lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6), None),
        (lambda x: (x + 1) * inverse_rms(x), None),
    ],
)
def test_a_look_alike_is_not_a_norm(function, reason):
    report = assert_matches_eager(function, torch.randn(4, 4))
    assert report.count("tensorcast.rms_norm", after="recognize") == 0
    assert reason is None or reason in report.skipped[0].reason


def test_an_intermediate_with_another_user_stays():
    report = assert_matches_eager(lambda x: (x * (scale := inverse_rms(x)), scale), torch.randn(3, 8))
    assert_op_counts(report, {"tensorcast.rms_norm": 1, "aten.rsqrt": 1})


def halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def neighbours(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def partial(x, cos, sin):
    return torch.cat((halves(x[..., :8], cos[..., :8], sin[..., :8]), x[..., 8:]), -1)


def half_tables(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def turned_the_other_way(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((b, -a), -1) * sin


@pytest.mark.parametrize("function", [halves, neighbours, partial, half_tables, turned_the_other_way])
def test_rope(function, device):
    x, cos, sin = (torch.randn(shape, device=device) for shape in ((2, 3, 5, 16), (5, 16), (5, 16)))
    report = assert_matches_eager(function, x, cos, sin)
    found = function is not turned_the_other_way
    assert_op_counts(report, {"tensorcast.rope": int(found), "aten.cat": int(not found)})


def written_out(q, k, v, mask):
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    return (q @ k.transpose(-1, -2) / math.sqrt(8)).masked_fill(~mask, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [
        written_out,
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True),
    ],
)
def test_attention_reads_grouped_heads_unrepeated(function, device):
    q, k, v = (torch.randn(2, heads, 6, 8, device=device) for heads in (4, 2, 2))
    window = torch.ones(6, 6, dtype=torch.bool, device=device).tril().triu(-2)
    report = assert_matches_eager(function, q, k, v, window)
    assert_op_counts(report, {"tensorcast.attention": 1, "aten.repeat_interleave": 0, "aten.matmul": 0})


def test_heads_tiled_in_another_order_are_not_taken_for_groups():
    def tiled(q, k):
        k = k[:, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)
        return F.scaled_dot_product_attention(q, k, k)

    report = assert_matches_eager(tiled, torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8))
    assert_op_counts(report, {"tensorcast.attention": 1, "aten.expand": 1})


@pytest.mark.parametrize(("cubic", "found"), [(0.044715, 1), (0.05, 0)])
def test_a_written_out_gelu_is_known_by_its_values(cubic, found):
    report = assert_matches_eager(
        lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3))), torch.randn(4, 8)
    )
    assert report.count("aten.gelu") == found
