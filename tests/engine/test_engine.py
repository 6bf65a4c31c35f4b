"""`tc.Engine` and `tc.score` on whole models, against transformers."""

import copy
import gc
import itertools
import sys
import threading
import time
import weakref
from collections import defaultdict
from inspect import CO_GENERATOR
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import tensorcast as tc
from tensorcast.engine.model_input import padded_shapes
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.hf.configs import find_config
from tensorcast.testing import run_ranks
from tests.helpers import CLOSE, SMOL, each_alone, layout, random_prompts, tiny_model, varied_model

pytestmark = pytest.mark.keeps_compiled
ENGINE_FOLDER = str(Path(tc.__file__).with_name("engine"))
SMALL = {"max_batch": 4, "prefill_chunk": 12, "cache_tokens": 256}


class Results(defaultdict):
    """What each request of an engine has got so far."""

    def __init__(self, engine):
        super().__init__(lambda: SimpleNamespace(tokens=[], logprobs=[], finish=None, error=None, prompt=None))
        self.engine = engine

    def step(self):
        for output in self.engine.step():
            result = self[output.request]
            assert result.finish is None
            result.tokens += output.tokens
            result.logprobs += output.logprobs or []
            result.finish, result.error = output.finish, output.error
            result.prompt = result.prompt or output.prompt_logprobs
        return self

    def drain(self):
        while self.engine.has_work():
            self.step()
        return self


def run(engine, prompts, count, **settings):
    requests = [engine.add(prompt, tc.SamplingParams(max_new_tokens=count, **settings)) for prompt in prompts]
    results = Results(engine).drain()
    return [results[request] for request in requests]


def tokens_of(engine, prompts, count, **settings):
    return [result.tokens for result in run(engine, prompts, count, **settings)]


def exact_logprobs(model, text):
    return model(torch.tensor([text], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def assert_logprobs(found, exact, tokens, count):
    """Each dict has its token first, and then the `count` most likely."""
    assert len(found) == len(exact) == len(tokens)
    for logprobs, row, token in zip(found, exact, tokens, strict=True):
        assert list(logprobs) == list(dict.fromkeys([token, *row.topk(count).indices.tolist()]))
        torch.testing.assert_close(torch.tensor(list(logprobs.values())), row[list(logprobs)], **CLOSE)


def assert_like_transformers(result, model, prompt, count):
    assert [result.tokens] == each_alone(model, [prompt], count)
    exact = exact_logprobs(model, prompt + result.tokens[:-1])
    assert_logprobs(result.logprobs, exact[len(prompt) - 1 :], result.tokens, 2)


def exercise(engine, reference, text, count):
    """Alone, in a batch, joining midway, with any share cached, and after a preemption."""
    params = tc.SamplingParams(max_new_tokens=count, logprobs=2, stop_tokens=[], temperature=0)
    results = Results(engine)
    prompts = {engine.add(text, params): text}
    results.drain()
    for length in 1, 7, 16, 17, len(text) - 1, len(text):
        cached = engine.stats.cached_tokens
        prompt = text[:length] + text[:3] * (length < len(text))
        prompts[engine.add(prompt, params)] = prompt
        results.drain()
        assert engine.stats.cached_tokens - cached == min(length, len(prompt) - 1) // 16 * 16
    for start in range(1, 7):
        prompts[engine.add(text[start : start + 14], params)] = text[start : start + 14]
        results.step()
    results.drain()
    stats = engine.stats
    assert stats.preemptions and stats.free_blocks == stats.total_blocks and stats.running == stats.waiting == 0
    assert (stats.prompt_tokens, stats.generated_tokens) == (sum(map(len, prompts.values())), count * len(prompts))
    for request, prompt in prompts.items():
        assert results[request].finish == "length"
        assert_like_transformers(results[request], reference, prompt, count)


def test_tokens_and_logprobs_are_those_of_transformers_however_requests_meet(as_on_gpu):
    model = varied_model().to(as_on_gpu)
    engine = tc.Engine(model, max_batch=4, prefill_chunk=12, cache_tokens=80)
    (report,) = model._tensorcast_for_generate.backend.reports
    eager_calls = report.calls - report.replays
    assert eager_calls == len(padded_shapes(engine._core.limits))
    exercise(engine, model, random_prompts(40)[0], 8)
    assert report.calls - report.replays == eager_calls  # warm-up has captured every shape


@pytest.mark.slow
@pytest.mark.hub
def test_smollm_gives_transformers_tokens_and_logprobs():
    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    reference.generation_config.eos_token_id = None
    story = "A compiler turns a program into another that does the same work in less time, and it may do so " * 2
    text = transformers.AutoTokenizer.from_pretrained(SMOL)(story).input_ids[:40]
    model = tc.load(SMOL, dtype="float32", device="cpu")
    exercise(tc.Engine(model, max_batch=4, prefill_chunk=12, cache_tokens=80), reference, text, 8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "cache"), [("gemma2", None), ("llama4_text", None), ("deepseek_v3", None), ("llama", "fp8")]
)
def test_windows_latents_and_quantized_caches_reuse_prefixes(family, cache, device):
    model = tc.prepare(tiny_model(family).to(device), quant=tc.QuantConfig(kv_cache=cache))
    (text,) = random_prompts(43)
    prompts = [text, [*text[:37], 5], text[:22], text]
    engine = tc.Engine(model, **SMALL, block_size=4)
    reused = [run(engine, [prompt], 4, logprobs=0)[0] for prompt in prompts]
    assert engine.stats.cached_tokens == 36 + 20 + 40
    plain = run(tc.Engine(model, **SMALL, block_size=4, prefix_cache=False), prompts, 4, logprobs=0)
    for found, expected in zip(reused, plain, strict=True):
        torch.testing.assert_close(found.logprobs, expected.logprobs, rtol=0, atol=0.02 if cache else 2e-4)


def test_each_request_has_its_own_settings_whatever_else_is_in_the_batch(shared_model, device):
    prompts = random_prompts(5, 9, 3, 14, 6)
    settings = [
        {"temperature": 1.3, "top_p": 0.9, "seed": 4},
        {"repetition_penalty": 3.0},
        {"logit_bias": {7: 50.0}, "stop_tokens": [7], "min_new_tokens": 3},
        {"temperature": 1.0, "top_k": 5, "frequency_penalty": 1.0, "seed": 5},
        {},
    ]
    expected = [tc.generate(shared_model, [x], 9, **own)[0] for x, own in zip(prompts, settings, strict=True)]
    assert expected[2][3:] == [7] and expected[1] != each_alone(shared_model, prompts[1:2], 9)[0]
    engine = tc.Engine(shared_model, **SMALL)
    for prompt, own in zip(prompts, settings, strict=True):
        engine.add(prompt, tc.SamplingParams(max_new_tokens=9, **own))
    results = Results(engine).drain()
    assert [results[request].tokens for request in range(5)] == expected
    assert [results[request].finish for request in range(5)] == ["length", "length", "stop", "length", "length"]


def test_what_a_request_does_not_give_comes_from_the_generation_config(shared_model):
    (prompt,) = random_prompts(6)
    shared_model.generation_config.update(do_sample=True, temperature=1.5, top_k=3, max_new_tokens=7)
    engine = tc.Engine(shared_model, **SMALL)
    engine.add(prompt, tc.SamplingParams(seed=2))
    assert [Results(engine).drain()[0].tokens] == tc.generate(
        shared_model, [prompt], 7, temperature=1.5, top_k=3, seed=2
    )

    shared_model.generation_config.update(do_sample=False, temperature=None, top_k=None, max_new_tokens=None)
    engine = tc.Engine(shared_model, cache_tokens=32)
    engine.add(prompt)
    assert len(prompt) + len(Results(engine).drain()[0].tokens) == engine.max_length == 33


def test_tokens_come_one_a_step_and_an_abort_ends_only_its_request(shared_model, device):
    prompts = random_prompts(4, 5, 6)
    engine = tc.Engine(shared_model, max_batch=2, prefill_chunk=16)
    running, kept, waiting = (engine.add(prompt, tc.SamplingParams(max_new_tokens=6)) for prompt in prompts)
    assert (engine.stats.running, engine.stats.waiting) == (0, 3)
    results = Results(engine).step().step()
    assert (len(results[running].tokens), engine.stats.running, engine.stats.waiting) == (2, 2, 1)
    for request in running, waiting, waiting:
        engine.abort(request)
    results.drain()
    engine.abort(kept)
    assert [results[request].finish for request in (running, kept, waiting)] == ["abort", "length", "abort"]
    assert [results[kept].tokens] == each_alone(shared_model, prompts[1:2], 6) and not results[waiting].tokens
    assert engine.step() == [] and engine.stats.free_blocks == engine.stats.total_blocks


def test_a_request_whose_logits_are_not_finite_fails_alone(shared_model, device):
    shared_model.get_input_embeddings().weight[1] = torch.nan
    shared_model.lm_head.weight[1] = 0
    (text,) = random_prompts(20)
    good = [[*text, 5], text[:9]]
    engine = tc.Engine(shared_model, max_batch=4, prefill_chunk=64, cache_tokens=96)
    for _ in range(2):  # the second time, blocks that held NaN are used again
        failed, *others = run(engine, [[*text, 1], *good], 4, logit_bias={1: -100.0})
        assert (failed.finish, failed.tokens) == ("error", []) and "not finite" in failed.error
        assert [other.tokens for other in others] == each_alone(shared_model, good, 4)


def test_outputs_tell_when_their_request_started_and_what_was_cached(shared_model):
    (prompt,) = random_prompts(35)
    engine = tc.Engine(shared_model, max_batch=1, cache_tokens=256)
    before = time.monotonic()
    requests = [engine.add(prompt, tc.SamplingParams(max_new_tokens=2), cache_salt=salt) for salt in "aaba"]
    after = time.monotonic()
    engine.abort(requests[-1])
    all_stats = defaultdict(set)
    while engine.has_work():
        for output in engine.step():
            all_stats[output.request].add(output.stats)
    (first,), (second,), (other_salt,), (aborted,) = (all_stats[request] for request in requests)
    assert [stats[:2] for stats in (first, second, other_salt)] == [(35, 0), (35, 32), (35, 0)] and aborted is None
    assert before <= first.queued_at <= second.queued_at <= after <= first.started_at < second.started_at


def test_the_end_tokens_are_those_at_which_a_request_stops_by_default(shared_model):
    prompts = random_prompts(5)
    (plain,) = each_alone(shared_model, prompts, 4)
    shared_model.generation_config.eos_token_id = [plain[0], 500]
    engine = tc.Engine(shared_model, **SMALL)
    assert engine.end_tokens == {plain[0]}
    assert tokens_of(engine, prompts, 4) == [plain[:1]] and tokens_of(engine, prompts, 4, stop_tokens=[]) == [plain]


def test_an_interrupted_step_loses_no_request(shared_model, monkeypatch):
    prompts = random_prompts(20, 3)
    engine = tc.Engine(shared_model, **SMALL)
    requests = [engine.add(prompt, tc.SamplingParams(max_new_tokens=5)) for prompt in prompts]
    results = Results(engine)
    for _ in range(3):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ModelRunner, "_run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            results.step()
        results.step().step()
    results.drain()
    assert [results[request].tokens for request in requests] == each_alone(shared_model, prompts, 5)


def step_with_interrupt(results, call_number):
    """Raise KeyboardInterrupt where Python would for a signal: as one of the engine's own functions is called."""
    calls = itertools.count()

    def trace(frame, *_):
        is_own = frame.f_code.co_filename.startswith(ENGINE_FOLDER) and not frame.f_code.co_flags & CO_GENERATOR
        if is_own and next(calls) == call_number:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        results.step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("changes_model", [False, True])
def test_an_interrupt_at_any_point_of_a_step_loses_no_output(as_on_gpu, changes_model):
    model = varied_model().to(as_on_gpu)
    engine = tc.Engine(model, max_batch=2, prefill_chunk=2, cache_tokens=64)
    prompts = random_prompts(1, 1, 2, 1, 1)
    counts = [1, 2, 0, 0, 9]
    expected = [tokens[:count] for tokens, count in zip(each_alone(model, prompts, 2), counts, strict=True)]
    for call_number in itertools.count(0, 5 if changes_model else 1):
        if changes_model:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        requests = []
        for prompt, count in zip(prompts, counts, strict=True):
            requests.append(engine.add(prompt, tc.SamplingParams(max_new_tokens=count, prompt_logprobs=0)))
        engine.abort(requests[-1])
        results = Results(engine)
        was_interrupted = step_with_interrupt(results, call_number)
        results.drain()
        assert [results[request].tokens for request in requests] == [*expected[:-1], []]
        assert [results[request].finish for request in requests] == ["length"] * 4 + ["abort"]
        assert len(results[requests[2]].prompt) == 1
        if not was_interrupted:
            break
    assert call_number > 100


def test_two_engines_and_generate_take_turns_on_one_model(shared_model):
    prompts = random_prompts(20, 1, 33)
    expected = each_alone(shared_model, prompts, 4)
    engines = [tc.Engine(shared_model, **SMALL), tc.Engine(shared_model, max_batch=1, prefill_chunk=1, cache_tokens=48)]
    all_results = list(map(Results, engines))
    for prompt, tokens in zip(prompts, expected, strict=True):
        for results in all_results:
            results.engine.add(prompt, tc.SamplingParams(max_new_tokens=4))
            with torch.inference_mode():
                results.step()
        assert tc.generate(shared_model, [prompt], 4) == [tokens]
    for results in all_results:
        assert [results.drain()[request].tokens for request in range(3)] == expected


def test_other_threads_add_while_one_steps(shared_model):
    prompts = random_prompts(*range(1, 13))
    engine = tc.Engine(shared_model, **SMALL)
    requests = {}

    def add(index):
        requests[index] = engine.add(prompts[index], tc.SamplingParams(max_new_tokens=3))

    threads = [threading.Thread(target=add, args=(index,)) for index in range(len(prompts))]
    results = Results(engine)
    for thread in threads:
        thread.start()
        results.step()
    for thread in threads:
        thread.join()
    results.drain()
    assert [results[requests[index]].tokens for index in range(12)] == each_alone(shared_model, prompts, 3)


def test_resetting_the_prefix_cache_forgets_every_prefix_and_loses_no_request():
    model, (prompt,) = varied_model(), random_prompts(40)
    engine = tc.Engine(model, **SMALL)
    (expected,) = tokens_of(engine, [prompt], 6)
    request, results = engine.add(prompt, tc.SamplingParams(max_new_tokens=6)), Results(engine)
    assert results.step()[request].tokens == expected[:1] and engine.stats.cached_tokens == 32
    engine.reset_prefix_cache()
    assert results.drain()[request].tokens == expected
    engine.reset_prefix_cache()
    assert tokens_of(engine, [prompt], 6) == [expected] and engine.stats.cached_tokens == 32


def test_no_prefix_outlives_a_change_of_the_weights(as_on_gpu):
    model, prompts = varied_model().to(as_on_gpu), random_prompts(40)
    engine = tc.Engine(model, **SMALL)
    values = model.model.layers[0].self_attn.v_proj

    def write_one_row():
        values.weight.data[3] += 30
        tc.refresh(model)

    changes = [
        lambda: values.weight.normal_(),
        lambda: values.weight.data.normal_(),
        lambda: setattr(values, "weight", torch.nn.Parameter(torch.randn_like(values.weight))),
        write_one_row,
    ]
    run(engine, prompts, 1)
    for change in changes:
        change()
        cached = engine.stats.cached_tokens
        assert_like_transformers(run(engine, prompts, 3, logprobs=2)[0], model, prompts[0], 3)
        assert engine.stats.cached_tokens == cached
    model.note = "an attribute that no code reads"
    assert_like_transformers(run(engine, prompts, 3, logprobs=2)[0], model, prompts[0], 3)
    assert engine.stats.cached_tokens == cached + 32


def test_bad_requests_and_models_are_errors_that_leave_the_engine_as_it_was(shared_model):
    engine = tc.Engine(shared_model, cache_tokens=32)
    bad = [
        (([],), "no tokens"),
        (([101],), "has token 101"),
        (("Hello",), "list of token ids"),
        (([1], {"temperature": 1}), "must be a tensorcast.SamplingParams"),
        (([1], tc.SamplingParams(max_new_tokens=40)), "can never fit.*the cache has 2"),
        (([1] * 600,), "can never fit.*512 positions"),
        (([1], tc.SamplingParams(stop_strings=["x"])), "Engine needs tokenizer="),
    ]
    for arguments, message in bad:
        with pytest.raises(tc.TensorcastError, match=message):
            engine.add(*arguments)
    assert not engine.has_work()
    with pytest.raises(tc.TensorcastError, match="max_batch"):
        tc.Engine(shared_model, max_batch=0)
    with pytest.raises(tc.TensorcastError, match="block_size may be at most"):
        tc.Engine(shared_model, block_size=10**9)
    with pytest.raises(tc.TensorcastError, match=r"cannot page this model.*other state than keys, values"):
        tc.Engine(tiny_model("mamba"))

    engine.add([3, 4], tc.SamplingParams(max_new_tokens=2))
    hook = shared_model.lm_head.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(tc.TensorcastError, match="lm_head has a forward hook"):
        engine.step()
    assert [Results(engine).drain()[0].tokens] == each_alone(shared_model, [[3, 4]], 2)


def test_an_engine_frees_its_cache_when_it_is_dropped(shared_model):
    engine = tc.Engine(shared_model, **SMALL)
    run(engine, [[3, 4]], 2)
    runner = weakref.ref(engine._core.runner)
    gc.disable()
    try:
        del engine
        assert runner() is None
    finally:
        gc.enable()


def test_prompt_logprobs_and_scores_come_in_chunks(shared_model, device, monkeypatch):
    texts = random_prompts(300, 1, 2, 19)
    exact = [exact_logprobs(shared_model, text)[:-1] for text in texts]
    engine = tc.Engine(shared_model, max_batch=2, cache_tokens=512)
    for _ in range(2):  # a cached prefix has no logits
        for result, text, rows in zip(run(engine, texts, 1, prompt_logprobs=2), texts, exact, strict=True):
            assert_logprobs(result.prompt, rows, text[1:], 2)
    (completion,) = tc.generate(shared_model, texts[3:], 2, logprobs=2, prompt_logprobs=1)
    assert_logprobs(completion.prompt_logprobs, exact[3], texts[3][1:], 1)
    assert_like_transformers(
        SimpleNamespace(tokens=completion, logprobs=completion.logprobs), shared_model, texts[3], 2
    )

    num_logits = []
    execute = ModelRunner.execute
    monkeypatch.setattr("tensorcast.engine.job.MAX_SCORED_LOGITS", 32 * 101)
    monkeypatch.setattr(ModelRunner, "execute", lambda *x: num_logits.append(len((y := execute(*x))[1])) or y)
    shared_model._tensorcast_for_generate.engine_state.runner = None
    for found, text, rows in zip(tc.score(shared_model, texts), texts, exact, strict=True):
        torch.testing.assert_close(torch.tensor(found), rows[range(len(rows)), text[1:]], **CLOSE)
    assert max(num_logits) == 32 and len(num_logits) <= 12


@pytest.mark.filterwarnings("ignore:tensorcast cannot page")
def test_a_model_that_cannot_be_paged_takes_the_same_settings(shared_model):
    prompts = random_prompts(7, 7, 3)
    settings = {"logit_bias": {9: 2.0}, "repetition_penalty": 1.4, "presence_penalty": 0.5, "min_new_tokens": 2}
    settings |= {"temperature": 0.9, "min_p": 0.05, "seed": 1, "logprobs": 1, "prompt_logprobs": 1}

    def results():
        completions = tc.generate(shared_model, prompts, [6, 4, 5], **settings)
        return [(list(x), x.logprobs, x.prompt_logprobs) for x in completions], tc.score(shared_model, prompts)

    paged = results()
    with shared_model.lm_head.register_forward_hook(lambda *_: None), pytest.warns(match="cannot page"):
        torch.testing.assert_close(results(), paged, **CLOSE)


@pytest.mark.slow
def test_the_first_rank_of_a_group_admits_and_all_get_the_same_outputs():
    model, prompts = varied_model(), random_prompts(20, 5, 9)
    expected = each_alone(model, prompts, 5)

    def rank(number):
        own = tc.prepare(copy.deepcopy(model), parallel=layout(2, 2))
        engine = tc.Engine(own, **SMALL)
        results = Results(engine)
        for prompt in prompts:
            if number == 0:
                engine.add(prompt, tc.SamplingParams(max_new_tokens=5))
            results.step()
        engine.abort(number + 1)
        results.drain()
        with pytest.raises(tc.TensorcastError, match="must pass the same prompts"):
            tc.generate(own, [prompts[number]])
        return [(results[request].tokens, results[request].finish) for request in range(3)]

    first, second = run_ranks(2, rank)
    assert first == second and first[::2] == [(expected[0], "length"), (expected[2], "length")]
    assert first[1] == (expected[1][: len(first[1][0])], "abort")


@pytest.mark.slow
def test_dp_ranks_that_share_layers_step_until_all_have_finished():
    model, prompts = varied_model(), random_prompts(20, 5, 9)
    expected = each_alone(model, prompts, 5)

    def rank(number):
        engine = tc.Engine(tc.prepare(copy.deepcopy(model), parallel=layout(2, 1, mlp=2, head=2)), **SMALL)
        return tokens_of(engine, prompts[: 3 * number], 5), tokens_of(engine, prompts[number : number + 1], 5)

    assert run_ranks(2, rank) == [([], expected[:1]), (expected, expected[1:2])]


@pytest.mark.gpu
def test_after_warm_up_mixed_requests_neither_compile_nor_capture_nor_grow(monkeypatch):
    import triton

    config = find_config("Qwen3-0.6B", 2)
    model = tc.prepare(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval())
    engine = tc.Engine(model, max_batch=32, prefill_chunk=512, cache_tokens=8192)
    (report,) = tc.reports(model)
    eager_calls, compiled = report.calls - report.replays, []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name))
    kinds = [{}, {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1}, {"logprobs": 5}, {"prompt_logprobs": 1}]
    reserved = []
    for _ in range(4):
        for index, prompt in enumerate(random_prompts(*torch.randint(1, 700, (100,)).tolist())):
            engine.add(prompt, tc.SamplingParams(max_new_tokens=1 + index % 20, **kinds[index % 4]))
        assert {result.finish for result in Results(engine).drain().values()} <= {"length", "stop"}
        reserved.append(torch.cuda.memory_reserved())
    assert not compiled and report.calls - report.replays == eager_calls
    assert reserved[-1] - reserved[0] <= 2**22
