"""With `kv_cache`, a call either reads a quantized cache or raises. The reference rounds each key and value."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer

import tensorcast as tc
from tensorcast.hf.caches import cache_keyword
from tests.helpers import CLOSE, greedy, through_fp8, tiny_model, varied_model

pytestmark = pytest.mark.keeps_compiled
FP8_CACHE = tc.QuantConfig(kv_cache="fp8")
IDS = torch.tensor([[5, 9, 2, 77, 5, 9]])
LOGITS = {"output_logits": True, "return_dict_in_generate": True}


@contextlib.contextmanager
def rounded_caches():
    update = DynamicLayer.update

    def rounding_update(layer, keys, values, *args, **kwargs):
        return update(layer, through_fp8(keys), through_fp8(values), *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DynamicLayer, "update", rounding_update)
        yield


def assert_reads_rounded_cache(prepared, eager, **settings):
    ids = IDS.to(eager.device)
    exact = greedy(eager, ids, **LOGITS, **settings)
    with rounded_caches():
        expected = greedy(eager, ids, **LOGITS, **settings)
    found = greedy(prepared, ids, **LOGITS, **settings)
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
    assert not torch.allclose(found.logits[0], exact.logits[0], **CLOSE)
    return found


@pytest.fixture(scope="module")
def models():
    torch.manual_seed(0)
    eager = varied_model()
    return tc.prepare(copy.deepcopy(eager), quant=FP8_CACHE), eager


def test_beam_search_reorders_the_quantized_cache(device):
    eager = varied_model().to(device)
    found = assert_reads_rounded_cache(tc.prepare(copy.deepcopy(eager), quant=FP8_CACHE), eager, num_beams=3)
    assert found.beam_indices.unique().numel() > 1


def test_assisted_decoding_rolls_the_quantized_cache_back(models):
    assert_reads_rounded_cache(*models, prompt_lookup_num_tokens=3)


@pytest.mark.slow
def test_a_draft_model_may_have_a_quantized_cache(models):
    draft, target = models[0], varied_model()
    assert torch.equal(greedy(target, IDS, assistant_model=draft), greedy(target, IDS))


@pytest.mark.parametrize("name", ["static", "dynamic"])
def test_a_named_layout_gets_the_quantized_cache(name, models):
    prepared, eager = models
    with rounded_caches():
        expected = greedy(eager, IDS, tokens=1, **LOGITS).logits
    found = greedy(prepared, IDS, tokens=1, cache_implementation=name, **LOGITS).logits
    torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("beams", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_attention_layers_of_a_hybrid_model_are_quantized(beams, device):
    eager = tiny_model("lfm2", layer_types=["conv", "full_attention"]).to(device)
    prepared = tc.prepare(copy.deepcopy(eager), quant=FP8_CACHE)
    assert_reads_rounded_cache(prepared, eager, tokens=3, num_beams=beams)
    assert all(report.applied["quantize_cache"] == {"fp8": 1} for report in tc.reports(prepared))


@pytest.mark.slow
def test_a_model_with_linear_attention_has_its_attention_layers_quantized():
    eager = tiny_model("qwen3_5_moe_text")
    assert_reads_rounded_cache(tc.prepare(copy.deepcopy(eager), quant=FP8_CACHE), eager, tokens=3)


def test_a_cache_that_cannot_be_quantized_is_an_error(models):
    prepared, _ = models
    for cache in DynamicCache(), StaticCache(config=prepared.config, max_cache_len=16):
        given = {cache_keyword(prepared): cache}
        with pytest.raises(tc.TensorcastError, match=f"passes a {type(cache).__name__}.*let generate make the cache"):
            greedy(prepared, IDS, **given)
        with pytest.raises(tc.TensorcastError, match=f"passes a {type(cache).__name__}"):
            prepared(IDS, **given)
    with pytest.raises(tc.TensorcastError, match=r"cache_implementation='offloaded'.*without kv_cache"):
        greedy(prepared, IDS, cache_implementation="offloaded")
    with pytest.raises(tc.TensorcastError, match="generate, which this model does not have"):
        tc.prepare(nn.Linear(4, 4), quant=FP8_CACHE)


def test_a_model_that_cannot_read_a_static_cache_is_an_error(models, monkeypatch):
    prepared, _ = models
    monkeypatch.setattr(type(prepared), "_can_compile_fullgraph", False)
    monkeypatch.setattr(type(prepared), "_supports_attention_backend", False)
    with pytest.raises(tc.TensorcastError, match="does not declare that Qwen3ForCausalLM can read a static cache"):
        greedy(prepared, IDS)


def test_attention_that_is_not_recognized_is_an_error_in_every_call():
    model = tc.prepare(varied_model(), quant=FP8_CACHE, disable="recognize")
    for _ in range(2):
        with pytest.raises(tc.TensorcastError, match="cannot read a quantized cache"):
            greedy(model, IDS, tokens=1)


def test_a_scheme_from_the_checkpoint_gives_an_exact_cache_where_it_cannot_be_applied(models, monkeypatch):
    prepared, eager = models
    monkeypatch.setattr(prepared._tensorcast, "requires_quantized_cache", False)  # as `load` does
    found = greedy(prepared, IDS, tokens=1, **LOGITS, **{cache_keyword(prepared): DynamicCache(config=eager.config)})
    torch.testing.assert_close(found.logits, greedy(eager, IDS, tokens=1, **LOGITS).logits, **CLOSE)
