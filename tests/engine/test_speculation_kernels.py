"""The kernels of speculative decoding match PyTorch, compile for GPUs, and have one binary each in an engine."""

import contextlib

import pytest
import torch
import transformers

pytest.importorskip("triton")

import triton

import tensorcast as tc
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.hf.configs import find_config
from tensorcast.kernels.gpu import example_gpu, launching_for
from tensorcast.kernels.launch import compiling_for
from tensorcast.kernels.registry import kernels_of
from tensorcast.lowering import lower, warmup
from tensorcast.ops.paged import decode_runs
from tensorcast.tools.verify.cases import Source
from tests.engine.drafting import fixed
from tests.engine.test_engine import Results
from tests.engine.test_sampling_kernels import variant_of
from tests.helpers import random_prompts, run_python
from tests.hybrids import hybrid_model
from tests.scripts import speculation_kernels

OWN_KERNELS = {"ngram_kernel", "place_tokens_kernel", "accept_kernel", "keep_states_kernel"}
KINDS = [{}, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}, {"logprobs": 5}, {"prompt_logprobs": 1}]


def test_the_kernels_match_pytorch_in_the_interpreter():
    assert run_python("-m", "tests.scripts.speculation_kernels", TRITON_INTERPRET="1").stdout == "equal"


@pytest.mark.gpu
def test_the_kernels_match_pytorch_on_the_gpu():
    speculation_kernels.check_all("cuda", torch.bfloat16)


@pytest.mark.slow
def test_a_hybrid_speculates_on_the_kernels_in_the_interpreter():
    code = """if True:
        import torch
        import tensorcast as tc
        from tensorcast.engine import core
        from tests.engine.drafting import fixed, scripted
        from tests.engine.test_engine import tokens_of
        from tests.helpers import each_alone
        from tests.hybrids import hybrid_model
        torch.manual_seed(0)
        core.STEPS_IN_FLIGHT = {"cpu": 2}
        model, prompts = hybrid_model(), [[5], [6, 7, 8]]
        expected = each_alone(model, prompts, 9)
        with scripted(prompts, expected, errors=0.45):
            engine = tc.Engine(model, max_batch=2, cache_tokens=64, block_size=4, speculative=fixed(2))
        assert tokens_of(engine, prompts, 9) == expected
        assert 0 < engine.stats.accepted < engine.stats.drafted
    """
    run_python("-c", code, TRITON_INTERPRET="1")


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile(capability):
    with compiling_for(example_gpu(capability)) as binaries:
        for op, args, length in speculation_kernels.calls_with_runs(
            Source(torch.bfloat16, "none", torch.device("cpu"))
        ):
            with decode_runs(length):
                kernels_of(op)[0].run(*args.flat())
        logits = torch.zeros(2, 5, 151936, dtype=torch.bfloat16)
        speculation_kernels.verify("cpu", True, logits, torch.zeros(2, 4), speculation_kernels.GenerationSettings())
        for name in "check_placing", "check_ngrams", "check_keeping_states":
            with contextlib.suppress(AssertionError):  # nothing has run
                getattr(speculation_kernels, name)("cpu")
    assert {binary.name for binary in binaries} >= OWN_KERNELS | {"scan_step_kernel", "summarize_kernel"}


def add_mixed_requests(engine, count, new_tokens):
    for index, prompt in enumerate(random_prompts(*range(1, 7 * count, 7))):
        engine.add(prompt * 2, tc.SamplingParams(max_new_tokens=new_tokens + index, stop_tokens=[], **KINDS[index % 4]))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
def test_no_step_needs_a_binary_that_warming_up_has_not_compiled(as_on_gpu, monkeypatch):
    monkeypatch.setattr(lower, "_on_gpu", lambda values: True)
    monkeypatch.setattr(warmup, "compiling_launches", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(ModelRunner, "capture", lambda runner, shapes: list(map(runner.run_dummy, shapes)))
    launches = []

    def record(launch):
        launches.append(launch)
        if launch.kernel.__name__ == "accept_kernel":
            launch.args[0].fill_(1)
        if launch.kernel.__name__ == "top_logprobs_kernel":
            launch.args[4].zero_()

    model = tc.prepare(hybrid_model().bfloat16(), disable=["inductor"])
    with launching_for(example_gpu(90), record):
        engine = tc.Engine(model, max_batch=5, prefill_chunk=16, cache_tokens=512, speculative=fixed(4))
        warmed = set(map(variant_of, launches))
        launches.clear()
        add_mixed_requests(engine, 7, 12)
        Results(engine).drain()
    assert {launch.kernel.__name__ for launch in launches} >= OWN_KERNELS
    assert set(map(variant_of, launches)) <= warmed


@pytest.mark.gpu
def test_after_warm_up_no_step_compiles_captures_or_waits_for_the_gpu(monkeypatch):
    config = find_config("Qwen3-0.6B", 2)
    model = tc.prepare(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval())
    engine = tc.Engine(model, max_batch=4, prefill_chunk=32, cache_tokens=4096, speculative=fixed(3))
    (report,) = tc.reports(model)
    eager_calls, compiled = report.calls - report.replays, []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name))
    add_mixed_requests(engine, 9, 30)
    results = Results(engine).step()
    torch.cuda.set_sync_debug_mode("error")  # it lets the wait for an event pass
    try:
        results.drain()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [len(results[request].tokens) for request in range(9)] == list(range(30, 39))
    assert engine.stats.drafted and not compiled and report.calls - report.replays == eager_calls
