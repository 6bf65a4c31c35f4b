"""Lowering gives any op its kernels, reports why, and falls back to the op's own implementation."""

import dataclasses

import pytest
import torch

import tensorcast as tc
from tensorcast import ops
from tensorcast.kernels import gpu
from tensorcast.kernels.registry import Call, unsupported_reason
from tensorcast.ops.norm import RMSNormArgs
from tensorcast.ops.registry import op_spec
from tensorcast.testing import compile_and_report
from tests.kernels.common import kernel_named


@torch.library.custom_op("selected::scale", mutates_args=())
def scale(factor: int, x: torch.Tensor, shift: int = 1, *, negate: bool = False) -> torch.Tensor:
    return (-x if negate else x) * factor + shift


scale.register_fake(lambda factor, x, shift=1, *, negate=False: torch.empty_like(x))


def marked(mark):
    """Return a kernel of `scale` whose result shows that it ran."""
    return lambda factor, x, shift, *, negate: (-x if negate else x) * factor + shift + mark


def run_scale(x, **options):
    """Return what a compiled call adds to the op's own result, and the report's choice."""
    result, report = compile_and_report(lambda x: scale(3, x, negate=True), x, **options)
    (choice,) = report.kernels
    (mark,) = (result - scale(3, x, negate=True)).unique().tolist()
    return mark, choice


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setattr(gpu, "has_triton", lambda: False)
    monkeypatch.setattr(gpu, "_describe", gpu._describe.__wrapped__)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.slow
def test_the_best_supporting_kernel_of_a_users_op_runs_on_a_cpu_in_any_dtype():
    def supports(factor, x, shift, *, negate):
        assert (factor, shift, negate) == (3, 1, True)
        return x.ndim == 2 or "it takes matrices"

    with (
        tc.register_kernel(scale, marked(10), supports, priority=1, name="matrices"),
        tc.register_kernel(scale, marked(20), name="general"),
    ):
        mark, choice = run_scale(torch.arange(6).view(2, 3))
        assert (mark, choice.op, choice.kernel) == (10, "selected.scale", "matrices")
        assert "not general: matrices comes first" in choice.reason
        mark, choice = run_scale(torch.tensor(5))
        assert (mark, choice.kernel) == (20, "general") and "not matrices: it takes matrices" in choice.reason


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"supports": lambda *args, negate: False}, {}, "not mine: it does not support these arguments"),
        ({"dtypes": [torch.float16]}, {}, "not mine: it does not take torch.int64"),
        ({}, {"disable": "kernels"}, "kernels are disabled"),
    ],
)
def test_a_users_op_falls_back_to_its_own_implementation(settings, options, reason):
    with tc.register_kernel(scale, marked(10), name="mine", **settings):
        mark, choice = run_scale(torch.arange(6), **options)
    assert (mark, choice.kernel, choice.reason) == (0, "the op's own implementation", reason)


def test_an_error_in_supports_names_the_kernel():
    call = Call.bind(op_spec(scale).op, (3, torch.ones(2)))
    with (
        tc.register_kernel(scale, marked(10), lambda *args, negate: 1 / 0, name="mine"),
        pytest.raises(tc.TensorcastError, match=r"kernel 'mine'.*ZeroDivisionError"),
    ):
        unsupported_reason(op_spec(scale).kernels[0], call, "no GPU")


def test_a_users_kernel_for_our_op_takes_only_its_token_counts_within_one_graph():
    def norm(x):
        return torch.nn.functional.rms_norm(x, (8,), eps=1e-6)

    backend = tc.get_backend()
    compiled = torch.compile(norm, backend=backend, dynamic=True)
    few, many = torch.randn(3, 8), torch.randn(9, 8)
    with tc.register_kernel(ops.norm.rms_norm, lambda x, *_: torch.zeros_like(x), name="mine", tokens=range(1, 5)):
        assert not compiled(few).any()
        torch.testing.assert_close(compiled(many), norm(many))
    ((choice,),) = [report.kernels for report in backend.reports]
    assert choice.kernel == "mine" and choice.reason.startswith("up to 4 tokens")


def test_an_aten_op_takes_a_kernel_only_where_it_is_supported():
    def function(x, y):
        return torch.cumsum(x, 0), torch.cumsum(y, 0)

    def kernel(x, dim, *, dtype):
        return x + 100

    x, y = torch.ones(3), torch.ones(3, 2)
    with tc.register_kernel(torch.ops.aten.cumsum.default, kernel, lambda x, dim, *, dtype: x.ndim == 1):
        found, report = compile_and_report(function, x, y)
    torch.testing.assert_close(found, (x + 100, y.cumsum(0)))
    assert [(choice.op, choice.kernel) for choice in report.kernels] == [("aten.cumsum", "kernel")]


@pytest.mark.parametrize(("change", "kind"), [({"stable": False}, "experimental"), ({"exact": False}, "approximate")])
def test_a_kernel_that_is_not_stable_and_exact_must_be_admitted(change, kind):
    pytest.importorskip("triton")
    kernel = dataclasses.replace(kernel_named(ops.norm.rms_norm, "rows"), **change)
    call = Call.bind(kernel.op, RMSNormArgs(torch.ones(2, 4), None, 1e-6).flat())
    assert kind in unsupported_reason(kernel, call, gpu.example_gpu(90))
    assert unsupported_reason(kernel, call, gpu.example_gpu(90), [kind]) is None
