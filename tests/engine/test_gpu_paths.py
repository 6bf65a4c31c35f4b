"""What the engine does only on a GPU, as far as a CPU can show it."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

import tensorcast as tc
from tensorcast.engine import bound_step
from tensorcast.engine.model_input import padded_shapes
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.kernels.gpu import example_gpu, launching_for
from tensorcast.lowering import cuda_graph_pools, lower, warmup
from tests.helpers import each_alone, random_prompts, run_python, tiny_model, varied_model

on_cpu = pytest.mark.parametrize("device", ["cpu"])


def test_a_larger_cache_at_the_same_address_gets_new_cuda_graphs(as_on_gpu, monkeypatch):
    monkeypatch.setattr(bound_step, "addresses_of", lambda _: b"the allocator gives the same memory again")
    model = varied_model().to(as_on_gpu)
    runners = set()
    for prompt in random_prompts(3, 40):
        assert tc.generate(model, [prompt], 5) == each_alone(model, [prompt], 5)
        runners.add(model._tensorcast_for_generate.engine_state.runner)
    assert len(runners) == 1
    (report,) = model._tensorcast_for_generate.backend.reports
    assert report.calls - report.replays == 4  # in each call, the prefill and the first decode step


def test_no_garbage_is_collected_in_a_capture(monkeypatch):
    for name in ("CUDAGraph", "stream", "graph_pool_handle"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: mock.MagicMock())
    monkeypatch.setattr(cuda_graph_pools, "_capture_stream", lambda device, stream: None)
    pool = cuda_graph_pools.CudaGraphPool(torch.device("cuda", 0), 0)
    _, collects = pool(lambda: [gc.isenabled()])
    assert collects == [False] and gc.isenabled()
    with pytest.raises(ZeroDivisionError):
        pool(lambda: [1 / 0])
    assert gc.isenabled()


@on_cpu
def test_kernels_are_looked_for_once(as_on_gpu, monkeypatch):
    searched = []
    monkeypatch.setattr(lower, "_on_gpu", lambda values: True)
    monkeypatch.setattr(warmup, "first_launches", lambda *args: searched.append(args) or [])
    model = tc.prepare(varied_model(), disable=["inductor"])
    prompts = random_prompts(40) * 2  # they share a prefix, so the first step is smaller than was expected
    for _ in range(3):
        searched.clear()
        tc.generate(model, prompts, 3)
    assert not searched


def binary_of(launch):
    """Describe what Triton compiles a launch for."""
    described = []
    for parameter, value in zip(launch.kernel.params, launch.args, strict=False):
        is_specialized = not parameter.do_not_specialize
        if isinstance(value, torch.Tensor):
            value = value.dtype, is_specialized and value.data_ptr() % 16 == 0
        elif type(value) is int and not parameter.is_constexpr:
            value = value >= 2**31, is_specialized and (value == 1, value % 16 == 0)
        described.append(getattr(value, "block_shape", value))
    return launch.kernel.__name__, repr(described), repr(sorted(launch.settings.items()))


@on_cpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quant"),
    [("llama", None), ("qwen3", tc.QuantConfig("fp8", kv_cache="fp8")), ("qwen3_moe", "w4a16")],
    ids=["bf16", "fp8", "experts"],
)
def test_the_kernels_that_are_compiled_ahead_are_those_that_each_shape_launches(as_on_gpu, monkeypatch, family, quant):
    pytest.importorskip("triton")
    monkeypatch.setattr(lower, "_on_gpu", lambda values: True)
    monkeypatch.setattr(warmup, "compiling_launches", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(ModelRunner, "capture", lambda *_: None)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256, "head_dim": 128}
    model = tiny_model(family, **sizes, vocab_size=1024, max_position_embeddings=4096).bfloat16()
    launches = []
    all_ahead = set()
    with launching_for(example_gpu(90), launches.append):
        engine = tc.Engine(tc.prepare(model, quant=quant), prefill_chunk=512, cache_tokens=4096)
        runner = engine._core.runner
        (bound,) = runner._steps
        for shape in reversed(padded_shapes(runner.limits)):
            values = bound._size_values(runner._shaped(shape).varying)
            ahead = warmup.first_launches(runner.step.program, runner.prepared.options, [values])
            bound.drop_cuda_graphs()
            launches.clear()
            runner.run_dummy(shape)
            ahead = {binary_of(launch) for _, launch in ahead}
            all_ahead |= ahead  # the last layer keeps only the rows of the logits, and so runs as in a smaller step
            assert launches and ahead <= set(map(binary_of, launches)) <= all_ahead, shape


@pytest.mark.slow
def test_the_engine_runs_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = """if True:
        import tensorcast as tc
        from tests.helpers import each_alone, varied_model
        model = varied_model()
        prompts = [[5], [6, 7, 8, 9, 3], [6, 7, 8, 9, 4]]
        assert tc.generate(model, prompts, 2, block_size=2) == each_alone(model, prompts, 2)
    """
    run_python("-c", code, TRITON_INTERPRET="1")
