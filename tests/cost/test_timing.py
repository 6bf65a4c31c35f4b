"""An estimate times the kernels that the shared kernel choice picks."""

import dataclasses

import pytest

from tensorcast.config import kernel_choice
from tensorcast.config.hardware import find_hardware
from tensorcast.cost.model import timing
from tensorcast.cost.model.work import KernelCall, LinearSizes

H100 = find_hardware("h100")
GATED = LinearSizes(tokens=4096, k=4096, norm=1, activation=1, gated=1)
WIDTHS = 14336, 14336


def launched(call, gpu=H100, engine="tensorcast"):
    """Return the kind of each kernel that a call is timed as."""
    kinds = []

    class Spy(timing.Timer):
        def kernel(self, kind, *args, **kwargs):
            kinds.append(kind)
            return super().kernel(kind, *args, **kwargs)

    assert Spy(gpu, engine).time([call]).seconds > 0
    return kinds


def linear(sizes, widths=WIDTHS, format="bf16"):
    return KernelCall("linear", format, (*sizes, *widths))


def test_hopper_runs_a_gated_prefill_linear_as_one_gemm_and_other_gpus_as_two_with_an_epilogue():
    assert launched(linear(GATED)) == ["stream", "gemm"]
    for gpu in "a100", "b200", "mi300x":
        assert launched(linear(GATED), find_hardware(gpu)) == ["stream", "gemm", "gemm", "stream"]
    assert launched(linear(GATED), engine="vllm") == ["stream", "gemm", "stream"]


def test_a_saved_copy_of_a_built_in_profile_without_a_capability_keeps_its_kernels():
    assert launched(linear(GATED), dataclasses.replace(H100, capability=None)) == ["stream", "gemm"]


def test_only_the_gemv_includes_the_norm():
    assert launched(linear(GATED._replace(tokens=1))) == ["gemm"]
    assert launched(linear(GATED._replace(tokens=2))) == ["stream", "gemm"]


def test_cublas_adds_a_residual_itself_except_in_fp8():
    sizes = LinearSizes(tokens=4096, k=4096, residual=1)
    assert launched(linear(sizes, [4096])) == ["gemm"]
    assert launched(linear(sizes, [4096], "fp8")) == ["gemm", "stream"]


def test_another_choice_changes_the_estimate(monkeypatch):
    monkeypatch.setattr(timing, "choose_linear", lambda *_: kernel_choice.CUBLAS)
    assert launched(linear(GATED)) == ["stream", "gemm", "gemm", "stream"]


@pytest.mark.parametrize(("kv_heads", "kind"), [(32, "decode"), (8, "prefill")])
def test_our_attention_takes_its_tiles_by_the_queries_of_one_kv_head(kv_heads, kind):
    call = KernelCall("attention", "bf16", (1, 16, 1000, 1008, 32, kv_heads, 256))
    assert (launched(call), launched(call, engine="vllm")) == ([kind], ["prefill"])


@pytest.mark.parametrize("kind", ["quantize", "rows"])
def test_our_quantizers_take_longer_where_few_rows_leave_sms_idle(kind):
    def seconds(rows, engine="tensorcast"):
        return timing.Timer(H100, engine).time([KernelCall(kind, "bf16", (1e6, rows))]).seconds

    streamed = timing.Timer(H100, "tensorcast").kernel("stream", "bf16", 1e6).seconds
    assert seconds(8) > seconds(32) > seconds(H100.sms) == seconds(4096) == streamed
    assert seconds(8, "vllm") == seconds(4096, "vllm")


@pytest.mark.parametrize("cache", ["fp8", "w8a8"])
def test_our_attention_pays_for_dequantizing_its_cache(cache):
    timer = timing.Timer(H100, "tensorcast")
    quantized, plain = (timer.kernel("decode", name, 64, 8000, 64, 8, 256, 256).seconds for name in (cache, "bf16"))
    assert 0.6 < quantized / plain < 0.9
