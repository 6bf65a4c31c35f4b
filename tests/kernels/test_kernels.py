"""Every built-in kernel matches its op's body, and compiles for each GPU."""

import dataclasses
import itertools
import json

import pytest
import torch

pytest.importorskip("triton")

from tensorcast import ops
from tensorcast.config.formats import SCHEMES
from tensorcast.kernels import cublas, gemm_tma
from tensorcast.kernels.gpu import example_gpu
from tensorcast.ops.moe import ExpertWeights, Gate, MaskedGroupedLinearArgs, MoEArgs
from tensorcast.ops.norm import RMSNormArgs
from tensorcast.ops.registry import op_spec
from tensorcast.ops.route import RouteArgs, Routing
from tensorcast.testing import compile_and_report
from tensorcast.tools.bench.norm import norm_gelu, ulp_error
from tensorcast.tools.verify.errors import relative_error
from tensorcast.tools.verify.kernels import all_kernels, compile_kernel, op_label, verify_kernel
from tensorcast.weights.quantized import quantize_weight
from tests.helpers import run_python
from tests.kernels.common import kernel_named, plain_linear

KERNELS = [kernel for kernel in all_kernels() if kernel.is_builtin]
OPS = list(dict.fromkeys(map(op_label, KERNELS)))
CAPABILITIES = [80, 90, 100]


@pytest.mark.starts_first
def test_every_kernel_matches_its_body_in_the_interpreter():
    """The script starts with the command, which must turn the interpreter on by itself where there is no GPU."""
    found = json.loads(run_python("-m", "tests.scripts.verified", *OPS).stdout)
    assert found["command"]["status"] == 0
    assert {row["dtype"] for row in found["command"]["rows"] if row["status"] == "passed"} == {"float16", "float32"}
    assert found["activation"] <= 1
    assert set(found["verdicts"]) == {
        f"passed {op_label(k)} {k.name} {format}" for k in KERNELS for format in k.formats
    }


@pytest.mark.slow
def test_a_model_decodes_on_the_kernels_in_the_interpreter():
    chosen = run_python("-m", "tests.scripts.interpreted", TRITON_INTERPRET="1").stdout.splitlines()
    assert chosen == ["flash", "gemv, then gemm, then cublas", "rope", "spans"]


def kernels_and_gpus():
    """Yield every pair. `make test` compiles each kernel for one GPU, in turns."""
    for (number, kernel), (turn, capability) in itertools.product(enumerate(KERNELS), enumerate(CAPABILITIES)):
        is_quick = capability == 90 if kernel.name == "dense" else number % len(CAPABILITIES) == turn
        name = f"{op_label(kernel)}-{kernel.name}-{capability}"
        yield pytest.param(kernel, capability, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("kernel", "capability"), list(kernels_and_gpus()))
def test_every_kernel_compiles(kernel, capability, monkeypatch):
    """Where a kernel takes many quantized formats, each GPU gets a sample, and another for each kernel."""
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    turn = CAPABILITIES.index(capability)
    formats = kernel.formats
    if len(formats) > len(CAPABILITIES):
        first = 1 + (turn + KERNELS.index(kernel)) % len(CAPABILITIES)
        formats = formats[:1] + formats[first :: 2 * len(CAPABILITIES)]
    binaries = compile_kernel(dataclasses.replace(kernel, formats=formats), example_gpu(capability), turn, parts=8)
    assert bool(binaries) == (kernel.name != "dense" or capability == 90)
    assert all(binary.asm["cubin"] and binary.metadata.enable_fp_fusion for binary in binaries)
    assert all(("griddepcontrol.wait" in binary.asm["ptx"]) == (capability >= 90) for binary in binaries)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kernel",
    [dataclasses.replace(k, formats=(f,), dtypes=(t,)) for k in KERNELS for f in k.formats for t in k.dtypes],
    ids=lambda kernel: f"{op_label(kernel)}-{kernel.name}-{kernel.formats[0]}-{kernel.dtypes[0]}",
)
def test_every_kernel_matches_its_body_on_the_gpu(kernel):
    verdicts = list(verify_kernel(kernel, torch.device("cuda")))
    assert verdicts and all(verdict.status == "passed" for verdict in verdicts), verdicts


def draw(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 320, 4800, 6144])
def test_norm_and_gelu_are_within_the_ulp_bounds(width):
    weight = draw(width)
    for rows in 0, 1, 7, 1200, 38400:
        x = draw(rows, width)
        result, report = compile_and_report(norm_gelu, x, weight)
        assert [(choice.op, choice.kernel) for choice in report.kernels] == [("tensorcast.norm_activation", "rows")]
        assert result.shape == x.shape and ulp_error(result, x, weight) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("widths", "gated", "has_residual"),
    [((4112, 4112), True, False), ((8224,), True, True), ((6144, 1040, 1024), False, False), ((8208,), False, True)],
)
def test_the_widest_tma_tiles_match_the_body_whichever_weight_lies_first(widths, gated, has_residual, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the kernel is for Hopper")
    monkeypatch.delattr(gemm_tma, "cublas")
    op = ops.linear.fused_linear
    x = draw(2500, 328)
    weights = [draw(width, 328) / 18 for width in widths]
    for order in weights, weights[::-1]:
        residual = draw(2500, sum(widths) // 2 if gated else sum(widths)) if has_residual else None
        biases = [draw(len(weight)) for weight in order]
        args = plain_linear(x, order, biases, activation="silu" if gated else "none", gated=gated, residual=residual)
        for found, expected in zip(kernel_named(op, "dense").run(*args), op_spec(op).body(*args), strict=True):
            assert relative_error(found, expected, torch.bfloat16) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4096, 50])
def test_cublas_applies_the_tanh_gelu_itself(width, monkeypatch):
    monkeypatch.delattr(cublas, "run_epilogue")
    op = ops.linear.fused_linear
    args = plain_linear(draw(700, 328), [draw(width, 328) / 9], [draw(width)], activation="gelu_tanh")
    (found,), (expected,) = kernel_named(op, "dense").run(*args), op_spec(op).body(*args)
    assert relative_error(found, expected, torch.bfloat16) <= 1


@pytest.mark.gpu
def test_rows_beyond_two_to_the_31_are_addressed():
    x = torch.ones(32769, 65536, dtype=torch.bfloat16, device="cuda")
    x[-1] = torch.randn(65536, device="cuda")
    found = kernel_named(ops.norm.rms_norm, "rows").run(*RMSNormArgs(x, None, 1e-6).flat())
    torch.testing.assert_close(found[-1], ops.norm.rms_norm(*RMSNormArgs(x[-1], None, 1e-6).flat()))
    del x, found
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_beyond_two_to_the_31_are_addressed(tokens):
    """Only the last expert's weights are numbers."""
    up = torch.full((66, 8192, 4096), torch.nan, dtype=torch.bfloat16, device="cuda")
    down = torch.full((66, 4096, 8192), torch.nan, dtype=torch.bfloat16, device="cuda")
    up[-1].normal_(0, 1 / 64)
    down[-1].normal_(0, 1 / 90)
    ids = torch.full((tokens, 1), 65, device="cuda")
    weights = torch.ones(tokens, 1, device="cuda")
    args = MoEArgs(
        draw(tokens, 4096), ids, weights, ExpertWeights(up), ExpertWeights(down), Gate("silu", "none")
    ).flat()
    assert up[-1].storage_offset() > 2**31
    assert relative_error(kernel_named(ops.moe.moe, "experts").run(*args), ops.moe.moe(*args), torch.bfloat16) <= 1
    del up, down, args
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("routing", [Routing(8, "softmax", weighing="sum"), Routing(4, weighing="softmax")])
def test_tied_scores_choose_the_experts_that_torch_chooses(routing):
    logits = (torch.randn(500, 128, device="cuda") * 3).round().bfloat16()
    args = RouteArgs(logits, routing, torch.float32).flat()
    weights, ids = kernel_named(ops.route.route, "route").run(*args)
    expected_weights, expected_ids = ops.route.route(*args)
    assert torch.equal(ids.sort().values, expected_ids.sort().values)
    torch.testing.assert_close(weights, expected_weights)


@pytest.mark.gpu
def test_a_direct_call_of_the_masked_ops_runs_their_kernels_in_a_cuda_graph():
    x = draw(4, 50, 256)
    counts = torch.tensor([50, 0, 7, 1], device="cuda")
    record = quantize_weight(torch.randn(4, 128, 256, device="cuda") / 16, SCHEMES["fp8_block"])
    direct_ops = torch.ops.tensorcast.masked_per_token_quant, torch.ops.tensorcast.masked_grouped_linear

    def product(quantize, multiply):
        codes, scales = quantize(x, counts)
        args = MaskedGroupedLinearArgs(
            codes, scales, counts, record.qweight, record.scales, None, None, None, "fp8 128x128", "fp8 1x128", x.dtype
        )
        return multiply(*args.flat())

    product(*direct_ops)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = product(*direct_ops)
    counts[1] = 20
    graph.replay()
    expected = product(*(op_spec(op).body for op in direct_ops))
    is_counted = torch.arange(50, device="cuda") < counts[:, None]
    assert relative_error(found[is_counted], expected[is_counted], torch.bfloat16) <= 1
