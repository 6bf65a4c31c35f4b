"""RoPE, modulated norms, gated residuals and concatenations, as diffusion transformers write them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorcast as tc
from tensorcast.testing import assert_op_counts, compile_and_report
from tests.helpers import CLOSE, randomize

BF16 = torch.bfloat16
WIDTH, HEADS, SIZE = 64, 2, 32
TEXT, IMAGE = 3, 5


def by_unbind(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    rotated = torch.stack([-imaginary, real], -1).flatten(3)
    return (x.float() * cos + rotated.float() * sin).to(x.dtype)


def by_unbound_halves(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], 2, -1).unbind(-2)
    return (x * cos + torch.cat([-imaginary, real], -1) * sin).to(x.dtype)


def by_complex_product(x, cos, sin):
    numbers = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(numbers * torch.complex(cos[..., ::2], sin[..., ::2])).flatten(3).type_as(x)


def by_strided_writes(x, cos, sin):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = first * cos - second * sin
    out[..., 1::2] = first * sin + second * cos
    return out


class JointAttention(nn.Module):
    """Attention over a text and an image stream. `where` says on which tokens, and when, RoPE is applied."""

    def __init__(self, rotate, where):
        super().__init__()
        self.rotate, self.where = rotate, where
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norms = nn.ModuleList(nn.RMSNorm(SIZE) for _ in range(4))

    def operand(self, index, text, image, cos, sin):
        text = self.linears[index](text).unflatten(-1, (HEADS, SIZE))
        image = self.linears[index + 3](image).unflatten(-1, (HEADS, SIZE))
        if index == 2:
            return torch.cat([text, image], 1).transpose(1, 2)
        if self.where == "in place":
            heads = self.norms[index](torch.cat([text, image], 1).transpose(1, 2))
            heads[:, :, TEXT:] = self.rotate(heads[:, :, TEXT:], cos[TEXT:, 0], sin[TEXT:, 0])
            return heads
        text, image = self.norms[index](text), self.norms[index + 2](image)
        if self.where == "joined":
            return self.rotate(torch.cat([text, image], 1), cos, sin).permute(0, 2, 1, 3)
        return torch.cat([text, self.rotate(image, cos[TEXT:], sin[TEXT:])], 1).permute(0, 2, 1, 3)

    def forward(self, *inputs):
        q, k, v = (self.operand(index, *inputs) for index in range(3))
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def in_dtype(value, dtype):
    return copy.deepcopy(value).to(dtype)


def error(found, exact):
    return float((found.float() - exact).norm() / exact.norm())


def joint_inputs(dtype, image=IMAGE):
    angles = torch.randn(TEXT + image, 1, SIZE // 2).repeat_interleave(2, -1)
    return torch.randn(2, TEXT, WIDTH).to(dtype), torch.randn(2, image, WIDTH).to(dtype), angles.cos(), angles.sin()


@torch.no_grad()
@pytest.mark.parametrize(
    ("rotate", "where", "dtype"),
    [
        (by_unbind, "joined", BF16),
        (by_unbind, "in place", BF16),
        (by_unbound_halves, "joined", torch.float32),
        (by_complex_product, "image", BF16),
        (by_strided_writes, "image", BF16),
    ],
)
def test_the_heads_of_joint_attention_take_one_op_for_each_operand(rotate, where, dtype):
    model = randomize(JointAttention(rotate, where)).to(dtype)
    inputs = joint_inputs(dtype)
    found, report = compile_and_report(model, *inputs)
    assert_op_counts(report, {"tensorcast.joint_heads": 3, "tensorcast.rope": 0, "tensorcast.rms_norm": 0})
    assert report.count("aten.cat") == (2 if where == "in place" else 0)
    torch.testing.assert_close(found, model(*inputs), **(CLOSE if dtype == torch.float32 else {}))


@torch.no_grad()
def test_joint_attention_fuses_for_any_number_of_tokens():
    model = randomize(JointAttention(by_unbind, "joined"))
    backend = tc.get_backend()
    compiled = torch.compile(model, backend=backend)
    for image in 5, 7, 11:
        inputs = joint_inputs(torch.float32, image)
        torch.testing.assert_close(compiled(*inputs), model(*inputs), **CLOSE)
    assert [report.count("tensorcast.joint_heads") for report in backend.reports] == [3, 3]


def test_heads_that_are_also_returned_keep_their_value():
    def step(q, k, v, cos, sin):
        q, k = F.rms_norm(q, (SIZE,)), F.rms_norm(k, (SIZE,))
        rotated = [by_unbind(x, cos, sin).transpose(1, 2) for x in (q, k)]
        return F.scaled_dot_product_attention(*rotated, v.transpose(1, 2)), q, rotated[1]

    inputs = *torch.randn(3, 2, TEXT + IMAGE, HEADS, SIZE, dtype=BF16), *joint_inputs(BF16)[2:]
    found, report = compile_and_report(step, *inputs)
    assert report.count("tensorcast.rope") == 0
    torch.testing.assert_close(found, step(*inputs))


class Block(nn.Module):
    """A gated residual, a modulated norm, and two branches that one linear reads side by side."""

    def __init__(self, wide):
        super().__init__()
        self.wide = wide
        self.first, self.up = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.side, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x, vectors):
        widen = (lambda value: value.float()) if self.wide else (lambda value: value)
        gate, scale, shift, last_gate = widen(vectors).chunk(4, -1)
        x = (widen(x) + gate[:, None] * (self.first(x) / 1.0)).type_as(x)
        y = (F.layer_norm(widen(x), (WIDTH,)) * (1 + scale)[:, None] + shift[:, None]).type_as(x)
        y = self.down(torch.cat([self.side(y), F.gelu(self.up(y), approximate="tanh")], -1))
        return (widen(x) + widen(y) * last_gate[:, None]).type_as(x)


@torch.no_grad()
@pytest.mark.parametrize(("wide", "dtype"), [(False, torch.float32), (False, BF16), (True, BF16)])
def test_a_block_leaves_no_pointwise_op_and_no_cat(wide, dtype):
    model = randomize(Block(wide)).to(dtype)
    x, vectors = torch.randn(2, IMAGE, WIDTH).to(dtype), torch.randn(2, 4 * WIDTH).to(dtype)
    found, report = compile_and_report(model, x, vectors)
    assert_op_counts(report, {"tensorcast.modulated_norm": 1, "tensorcast.gated_add": 1, "tensorcast.fused_linear": 5})
    assert not {"aten.cat", "aten.mul", "aten.add", "aten.div", "aten.gelu"} & set(report.ops())
    exact = in_dtype(model, torch.float32)(x.float(), vectors.float())
    assert error(found, exact) <= max(1.1 * error(model(x, vectors), exact), 1e-6)


@pytest.mark.parametrize("role", ["scale", "shift"])
def test_a_residual_add_stays_apart_from_a_norm_that_its_sum_modulates(role):
    def step(x, branch, gate, vector):
        total = x + gate * branch
        scale, shift = (total, vector) if role == "scale" else (vector, total)
        return F.layer_norm(total, (WIDTH,)) * (1 + scale) + shift

    inputs = *torch.randn(2, 2, IMAGE, WIDTH), *torch.randn(2, 2, 1, WIDTH)
    found, report = compile_and_report(step, *inputs)
    assert_op_counts(report, {"tensorcast.modulated_norm": 1, "aten.add": 1})
    torch.testing.assert_close(found, step(*inputs), **CLOSE)


@pytest.mark.parametrize("quant", ["fp8", "w8a8"])
def test_quantizers_join_the_norm_and_the_cat_before_them(quant):
    model = randomize(Block(wide=False))
    inputs = torch.randn(2, IMAGE, WIDTH), torch.randn(2, 4 * WIDTH)
    found, report = compile_and_report(model, *inputs, quant=quant)
    assert_op_counts(report, {"tensorcast.modulated_norm": 1, "tensorcast.activation_quantize": 1, "aten.cat": 0})
    assert sum("dynamic_quantize" in op for op in report.ops()) == 1  # of the block's input
    torch.testing.assert_close(found, compile_and_report(model, *inputs, quant=quant, disable="fuse")[0], **CLOSE)


@pytest.mark.parametrize(("order", "writes", "cats"), [(1, False, 0), (-1, False, 1), (1, True, 1)])
def test_a_cat_is_dropped_only_where_it_undoes_a_split(order, writes, cats):
    def step(x):
        joined = torch.cat([x[:, :TEXT], x[:, TEXT:]][::order], 1)
        if writes:
            x.zero_()
        return joined.cumsum(1)

    x = torch.randn(2, TEXT + IMAGE, WIDTH)
    found, report = compile_and_report(step, x.clone())
    assert report.count("aten.cat") == cats
    torch.testing.assert_close(found, step(x))


# For each family: its joint_heads, its modulated norms, and the norms that stay on their own.
FAMILY_OPS = {
    "flux": (14, 13, 0),
    "wan": (8, 13, 16),
    "qwen-image": (12, 16, 0),
    "sd3": (12, 16, 0),
    "pixart": (0, 9, 0),
    "hunyuan-video": (10, 12, 0),
    "cogvideox": (8, 18, 0),
}


@torch.no_grad()
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in FAMILY_OPS])
def test_a_family_of_diffusers_is_fused_and_as_accurate_as_eager(name):
    pytest.importorskip("diffusers")
    from benchmarks.diffusion_models import build, cast

    model, inputs = build(name, tiny=True)
    (exact,) = model(**inputs)
    torch.testing.assert_close(compile_and_report(model, kwargs=inputs)[0][0], exact, **CLOSE)
    inputs = cast(model, inputs, BF16)
    (found,), report = compile_and_report(model, kwargs=inputs)
    heads, modulated, plain = FAMILY_OPS[name]
    counts = {"joint_heads": heads, "modulated_norm": modulated, "rms_norm": plain, "layer_norm": 0, "rope": 0}
    assert_op_counts(report, {f"tensorcast.{op}": count for op, count in counts.items()})
    assert error(found, exact) <= 1.1 * error(model(**inputs)[0], exact)


@pytest.mark.slow
def test_the_benchmark_checks_tiny_models():
    pytest.importorskip("diffusers")
    from benchmarks.diffusion import main

    assert main(["--tiny", "flux"])


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("quant", [None, "fp8"])
def test_long_joint_attention_and_a_block_run_on_the_gpu(quant, monkeypatch):
    from tensorcast.kernels import attention

    def only_compile(inputs, *others, attend=attention.attend):
        assert inputs.q.is_meta, "cuDNN must run it"
        return attend(inputs, *others)

    if torch.cuda.get_device_capability()[0] >= 9:
        monkeypatch.setattr(attention, "attend", only_compile)
    cases = [
        (JointAttention(by_unbind, "joined"), joint_inputs(BF16, image=1500)),
        (Block(wide=False), (torch.randn(2, 1500, WIDTH).to(BF16), torch.randn(2, 4 * WIDTH).to(BF16))),
    ]
    for model, inputs in cases:
        model, inputs = randomize(model).to("cuda", BF16), [x.cuda() for x in inputs]
        exact = in_dtype(model, torch.float32)(*(x.float() for x in inputs))
        baseline = compile_and_report(model, *inputs, quant=quant, disable=("fuse", "kernels", "inductor"))[0]
        backend = tc.get_backend(quant=quant)
        compiled = torch.compile(model, backend=backend)
        for _ in range(3):  # the last call replays a CUDA graph
            assert error(compiled(*inputs), exact) <= 1.5 * error(baseline, exact)
        assert "PyTorch body" not in {choice.kernel for choice in backend.reports[-1].kernels}
