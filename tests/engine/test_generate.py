"""Whole models over the paged cache."""

import copy

import numpy as np
import pytest
import torch
import transformers

import tensorcast as tc
from benchmarks.breadth.tiny import tiny_causal_model
from tensorcast.engine.sampling import Sampler
from tensorcast.hf.caches import probe_kv_shapes
from tensorcast.hf.configs import find_config
from tensorcast.testing import assert_op_counts
from tests.helpers import CLOSE, MIXTURES, SMOL, each_alone, random_prompts, randomize, slow_except, tiny_model

pytestmark = pytest.mark.keeps_compiled
UNPAGED = {"tensorcast.attention": 0, "tensorcast.latent_attention": 0, "tensorcast.paged_mask": 0}


@pytest.fixture
def logits_of(monkeypatch):
    """Generate, and return each prompt's logits. With `forced`, those tokens are fed back in place of the best."""

    def run(model, prompts, count, forced=None, **settings):
        seen = {}
        started = {}  # each row's prompt index and length
        start, sample = Sampler.start, Sampler.sample

        def watch_start(sampler, req_index, params, prompt, outputs, stream):
            started[req_index] = stream, len(prompt)
            start(sampler, req_index, params, prompt, outputs, stream)

        def watch_sample(sampler, logits, rows):
            pairs = zip(rows.req_indices, rows.lengths, strict=True)
            keys = [(started[row][0], length - started[row][1]) for row, length in pairs]
            seen.update(zip(keys, logits.to(torch.float32, copy=True), strict=True))
            if forced is not None:
                tokens = torch.tensor([forced[turn] for _, turn in keys], device=logits.device)
                logits = torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)
            return sample(sampler, logits, rows)

        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "start", watch_start)
            patch.setattr(Sampler, "sample", watch_sample)
            tc.generate(model, prompts, count, **settings)
        return torch.stack([torch.stack([seen[i, turn] for turn in range(count)]) for i in range(len(prompts))])

    return run


@pytest.mark.parametrize(
    "family",
    slow_except(["qwen3", "gemma2", "deepseek_v3", "gpt_oss", "llama4_text"], "qwen3", "deepseek_v3", "gpt_oss"),
)
def test_chunks_of_any_size_give_the_logits_of_eager_in_any_batch_and_cache(family, logits_of, device):
    model, prompts = tiny_model(family).to(device), random_prompts(21, 1, 9, 16)
    pairs = zip(prompts, each_alone(model, prompts, 5), strict=True)
    expected = torch.stack([model(torch.tensor([old + new[:-1]], device=device)).logits[0, -5:] for old, new in pairs])
    tc.prepare(model)
    for chunk, more in (512, {}), (1, {}), (3, {"max_batch": 2}), (4, {"cache_tokens": 28}), (7, {"cache_tokens": 36}):
        found = logits_of(model, prompts, 5, prefill_chunk=chunk, block_size=4, **more)
        torch.testing.assert_close(found, expected, **CLOSE)
    (report,) = tc.reports(model)
    attention = "tensorcast.paged_latent_attention" if family == "deepseek_v3" else "tensorcast.paged_attention"
    assert_op_counts(report, {attention: 2, "tensorcast.moe": 2 * (family in MIXTURES)} | UNPAGED)
    assert report.replays > 0 or device == "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "scheme", "cache"), [("llama", "w4a16", "fp8"), ("deepseek_v3", "w8a16", "int8")])
def test_quantized_weights_and_caches_give_what_they_give_in_a_static_cache(family, scheme, cache, logits_of, device):
    model = tiny_model(family, num_hidden_layers=1).to(device)
    tc.prepare(model, quant=tc.QuantConfig(scheme, group_size=16 if scheme == "w4a16" else None, kv_cache=cache))
    prompts, logits = random_prompts(19, 19), {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(torch.tensor(prompts, device=device), max_new_tokens=1, do_sample=False, **logits).logits
    found = logits_of(model, prompts, 1, prefill_chunk=5)
    assert (found[:, 0] - expected[0]).norm() < 0.01 * expected[0].norm()  # rounding may flip a code of the cache
    assert_op_counts(tc.reports(model)[-1], UNPAGED)
    (step,) = model._tensorcast.engine_state.steps
    assert step.layout.block_bytes() == [16 * ((16 + 4) * 2 * 2 if family == "llama" else 32 + 4 + 8 + 4)]


def test_stops_seeds_limits_an_interrupt_and_a_later_hook(shared_model, device):
    model, prompts = shared_model, random_prompts(5, 30, 2)
    expected, forward = each_alone(model, prompts, 12), model.forward
    assert tc.generate(model, prompts, [12, 0, 3]) == [expected[0], [], expected[2][:3]]
    assert model.forward == forward and tc.generate(model, []) == []
    model.generation_config.eos_token_id = stop = expected[1][2]
    assert tc.generate(model, prompts, 12) == [x[: x.index(stop) + 1] if stop in x else x for x in expected]
    assert tc.generate(model, prompts, 12, stop_tokens=[]) == expected

    def sample(**settings):
        return tc.generate(model, prompts, 12, temperature=1.0, top_p=0.95, stop_tokens=[], **settings)

    assert expected != sample(seed=1) == sample(seed=1, max_batch=2, cache_tokens=48) != sample(seed=2)
    first, again = ((torch.manual_seed(3), sample())[1] for _ in range(2))
    assert first == again != sample()

    def interrupt(index, _, finished):
        if finished:
            raise KeyboardInterrupt

    with pytest.raises(tc.Interrupted) as caught:
        tc.generate(model, prompts, [12, 12, 2], stop_tokens=[], on_token=interrupt)
    assert caught.value.results == [None, None, expected[2][:2]]
    assert tc.generate(model, prompts, 12, stop_tokens=[]) == expected
    with pytest.raises(tc.TensorcastError, match="prompt 1 can never fit"):
        tc.generate(model, prompts, 12, cache_tokens=32)
    with pytest.raises(tc.TensorcastError, match="pass the original"):
        tc.generate(torch.compile(model), prompts)
    with model.lm_head.register_forward_hook(lambda _, __, logits: -logits):
        assert expected != tc.generate(model, prompts, 12, stop_tokens=[])


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[1], []], {}, "prompt 1 has no tokens"),
        ([[1], [101]], {}, "prompt 1 has token 101"),
        ([[1], [1] * 500], {}, "prompt 1 can never fit.*512 positions"),
        ([1, 2], {}, "prompt 0 must be a list of token ids"),
        (["Hello"], {}, "prompt 0 must be a list of token ids"),
        ([[1.5]], {}, "prompt 0 must be a list of token ids"),
        ([[1]], {"max_new_tokens": [1, 2]}, "2 counts for 1 prompts"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 0}, "top-p"),
        ([[1]], {"prefill_chunk": 0}, "prefill_chunk"),
        ([[1]], {"seed": np.int64(3)}, "plain Python number"),
    ],
)
def test_bad_input_is_an_error_before_anything_compiles(prompts, settings, message):
    model = tc.prepare(tiny_model(num_hidden_layers=1))
    with pytest.raises(tc.TensorcastError, match=message):
        tc.generate(model, prompts, **settings)
    assert not tc.reports(model)


@pytest.mark.parametrize(
    ("family", "sizes", "reason"),
    [
        ("mamba", {}, "other state than keys, values"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("llama", {"sliding_window": 3}, "sliding_attention, for which its code makes no mask"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "RoPE, of type dyn"),
        ("rwkv", None, "does not run on a plain cache"),
        ("blt", None, "does not run on a plain cache"),
        ("xlnet", None, "takes no KV cache"),
    ],
)
def test_a_model_that_cannot_be_paged_says_so_and_is_right(family, sizes, reason):
    model = tiny_causal_model(family) if sizes is None else tiny_model(family, **sizes)
    prompts = random_prompts(4, 2, 4)
    expected = each_alone(copy.deepcopy(model), prompts, 3)
    with pytest.warns(UserWarning, match=f"transformers' cache.*({reason})"):
        assert tc.generate(model, prompts, [3, 3, 2]) == [*expected[:2], expected[2][:2]]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:tensorcast cannot page")
def test_a_call_follows_the_config_and_the_autocast_of_its_own_time(logits_of):
    model = tiny_model("mixtral", num_hidden_layers=1, sliding_window=3, output_router_logits=True)
    model.generation_config.eos_token_id = torch.tensor(2)
    prompts = random_prompts(9)
    with torch.autocast("cpu"), pytest.warns(match="under autocast"):
        tc.generate(model, prompts, 1)
    for window in 3, 6:
        model.config.sliding_window = window
        expected = model(torch.tensor(prompts)).logits[:, -1:]
        torch.testing.assert_close(logits_of(model, prompts, 1), expected, **CLOSE)


@pytest.mark.filterwarnings("ignore:tensorcast cannot page")
@pytest.mark.parametrize(("paged", "temperature"), [(True, 0.0), (True, 0.7), (False, 0.7)])
def test_logits_that_are_not_finite_are_an_error_that_names_the_prompt(paged, temperature, shared_model, device):
    model = shared_model if paged else tiny_model("mamba", num_hidden_layers=1, tie_word_embeddings=False).to(device)
    model.get_input_embeddings().weight[7] = torch.nan
    with pytest.raises(tc.TensorcastError, match="logits of prompt 1 are not finite after 0 new tokens"):
        tc.generate(model, [[3, 4], [3, 7]], 1, temperature=temperature, max_batch=1)


def test_a_config_may_require_its_padding_token_or_name_its_length_otherwise():
    assert len(probe_kv_shapes(tiny_model("modernbert-decoder", eos_token_id=2, cls_token_id=1, sep_token_id=2))) == 2
    config = transformers.MptConfig(d_model=16, n_heads=2, n_layers=1, vocab_size=9, max_seq_len=16)
    with pytest.raises(tc.TensorcastError, match=r"prompt 0 can never fit.*16 positions"):
        tc.generate(transformers.MptForCausalLM(config), [[1, 2]], 15)


@pytest.mark.filterwarnings("ignore:tensorcast cannot page")
@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_scaled_rope_reaches_past_the_positions_of_training(kind):
    rope = {"rope_type": kind, "factor": 2.0, "rope_theta": 1e4}
    model = tiny_model("llama", num_hidden_layers=1, max_position_embeddings=8, rope_parameters=rope)
    prompts = random_prompts(13)
    expected = each_alone(copy.deepcopy(model), prompts, 3)
    assert tc.generate(model, prompts, 3) == expected
    with pytest.raises(tc.TensorcastError, match="16 positions"):
        tc.generate(model, prompts, 4)


@pytest.mark.slow
def test_a_hybrid_model_gets_a_quantized_kv_cache_beside_its_states():
    model = tc.prepare(tiny_model("qwen3_5_moe_text"), quant=tc.QuantConfig(kv_cache="fp8"))
    tc.generate(model, [[3, 4]], 1)
    assert tc.reports(model)[-1].applied["quantize_cache"]["fp8"] == 1


@pytest.mark.hub
@pytest.mark.slow
def test_smollm_gives_transformers_tokens_alone_and_in_a_batch():
    model, tokenizer = tc.load(SMOL, dtype="float32", device="cpu"), transformers.AutoTokenizer.from_pretrained(SMOL)
    prompts = tokenizer(["The three primary colours are", "def", "Once upon a time, " * 7]).input_ids
    expected = each_alone(transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), prompts, 14)
    assert tc.generate(model, prompts, 14, prefill_chunk=11) == expected
    assert tc.generate(model, prompts[:1], 14) == expected[:1]
    (report,) = tc.reports(model)
    assert_op_counts(report, {"tensorcast.paged_attention": 30} | UNPAGED)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", ["nvfp4", tc.QuantConfig(modules={"*.experts": "nvfp4"})], ids=["all", "experts"])
def test_an_nvfp4_mixture_from_disk_prefills_as_it_decodes(quant, logits_of, tmp_path):
    """Real widths and routing. With two of eight experts, bf16 rounding alone moves NVFP4 logits by over 0.1."""
    config = find_config("Qwen3-30B-A3B", 2)
    config.update({"vocab_size": 101, "bos_token_id": None, "eos_token_id": None})
    with torch.device("cuda"):
        model = randomize(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
    tc.save(tc.prepare(model, quant=quant), tmp_path)
    model, (text,) = tc.load(tmp_path, dtype="bfloat16", device="cuda"), random_prompts(70)
    decoded = logits_of(model, [text[:1]], 70, forced=[*text[1:], 0])[0]
    errors = {}
    for chunk in 5, 16, 23, 512:
        found = logits_of(model, [text[:stop] for stop in range(1, 71)], 1, prefill_chunk=chunk, prefix_cache=False)[
            :, 0
        ]
        errors[chunk] = ((found - decoded).norm() / decoded.norm()).item()
    print(errors)
    assert all(error < 0.1 for error in errors.values())
    assert_op_counts(tc.reports(model)[-1], {"tensorcast.moe": model.config.num_hidden_layers} | UNPAGED)


@pytest.mark.gpu
def test_a_long_run_neither_grows_nor_compiles_nor_waits_for_each_token():
    config = find_config("Qwen3-0.6B", 2)
    model = tc.prepare(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda().eval())
    prompts, held = random_prompts(40, 7, 300), []

    def watch(index, *_):
        if index == 0:
            held.append((torch.cuda.memory_reserved(), len(tc.reports(model))))
            torch.cuda.set_sync_debug_mode("error")  # waiting for an event, as each step does, is allowed

    try:
        tc.generate(model, prompts, 10_100, temperature=0.8, top_p=0.9, stop_tokens=[], on_token=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(held) == 10_100 and len(set(held[100:])) == 1
    assert tc.reports(model)[-1].replays > 10_000
