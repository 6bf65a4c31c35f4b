"""Inductor runs only on a GPU, so here a mock checks what it would be given."""

import shutil

import pytest
import torch

import tensorcast as tc
from tensorcast._compat import inductor
from tensorcast.lowering import lower
from tensorcast.testing import assert_matches_eager, compile_and_report
from tests.helpers import greedy, padded_batch, tiny_model


@pytest.fixture
def subgraphs(monkeypatch):
    """Return the list of the subgraphs that Inductor is given."""
    found = []

    def compile_graph(module, inputs):
        found.append(module)
        return module, None

    monkeypatch.setattr(lower, "_on_gpu", lambda values: True)
    monkeypatch.setattr(inductor, "state", lambda: None)
    monkeypatch.setattr(inductor, "compile_graph", compile_graph)
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quant"), [("qwen3", "fp8_w8a16"), ("gemma2", None)])
def test_ops_between_kernels_are_compiled_in_subgraphs(family, quant, subgraphs):
    model, (ids, mask) = tiny_model(family), padded_batch()
    found = greedy(tc.prepare(model, quant=quant, cuda_graphs=False), ids, mask)
    targets = {str(node.target) for module in subgraphs for node in module.graph.nodes if node.op == "call_function"}
    assert "aten.cos.default" in targets and "aten.matmul.default" not in targets
    assert not any("tensorcast" in target or "quantize_weight" in target or "_foreach" in target for target in targets)
    torch.manual_seed(0)
    assert torch.equal(
        found, greedy(tc.prepare(tiny_model(family), quant=quant, disable="inductor", cuda_graphs=False), ids, mask)
    )


@pytest.mark.parametrize(
    ("left", "right", "dtype", "outer"),
    [
        ((3, 1), (1, 4), torch.float32, True),
        ((3, 1), (2, 1, 4), torch.float32, True),
        ((2, 3, 1), (1, 4), torch.float32, True),
        ((2, 3, 1), (1,), torch.float32, False),
        ((2, 1, 3), (2, 3, 1), torch.float32, False),
        ((3, 1), (1, 4), torch.bfloat16, False),
        ((3, 1), (1, 4), torch.float16, False),
    ],
)
def test_an_outer_product_reaches_inductor_as_a_multiplication(left, right, dtype, outer, subgraphs):
    x, y = torch.randn(left[::-1], dtype=dtype).permute(*reversed(range(len(left)))), torch.randn(right, dtype=dtype)
    found, _ = compile_and_report(lambda x, y: (x @ y).cos(), x, y, cuda_graphs=False)
    torch.testing.assert_close(found, (x @ y).cos(), check_stride=True)
    assert [node.target for node in subgraphs[0].graph.nodes].count(torch.ops.aten.mul.Tensor) == outer


def test_inductor_does_not_restart_a_capture_whose_floats_are_constants(monkeypatch):
    attempts = []

    def through_aot_autograd(module, inputs, inner):
        attempts.append(module)
        assert len(attempts) == 1, "the capture was started again"
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    monkeypatch.setattr(lower, "_on_gpu", lambda values: True)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", through_aot_autograd)
    assert_matches_eager(lambda x, by: (x * by).sin().cos(), torch.randn(3, 5), 0.3, dynamic=True, cuda_graphs=False)
    assert attempts


def test_a_negated_view_keeps_its_sign_and_reaches_no_kernel(subgraphs):
    x = torch.randn(4, 4, dtype=torch.complex64).conj().imag
    with pytest.warns(UserWarning, match="negated view"):
        report = assert_matches_eager(lambda x: (x * 2).sin(), x, cuda_graphs=False)
    assert not subgraphs and [choice.kernel for choice in report.kernels] == ["eager"]


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler on a CPU")
@pytest.mark.parametrize("reads_rows", [False, True])
def test_inductors_code_gets_a_size_under_the_name_that_has_replaced_its_own(reads_rows, monkeypatch):
    """The add makes two sizes one. No tensor gives the subgraph after the norm that size, so only its input does."""

    def function(x, y):
        normed = torch.nn.functional.rms_norm((x + y).reshape(-1, 2), (2,))
        return normed, (normed if reads_rows else torch.arange(x.shape[0])).sin().cos()

    monkeypatch.setattr(lower, "_on_gpu", lambda values: True)
    backend = tc.get_backend(cuda_graphs=False)
    compiled = torch.compile(function, backend=backend)
    for rows in 5, 7:
        x, y = torch.randn(rows, 6), torch.randn(rows, 6)
        for tensor in x, y:
            torch._dynamo.mark_dynamic(tensor, 0)
        torch.testing.assert_close(compiled(x, y), function(x, y))
    (report,) = backend.reports
    assert "inductor" in [choice.kernel for choice in report.kernels]
