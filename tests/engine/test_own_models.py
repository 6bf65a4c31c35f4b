"""A user's own modules are paged where their structure keeps a step's sequences apart, and nowhere else."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import Qwen3ForCausalLM

import tensorcast as tc
from tests.engine.own_model import WIDTH, OwnModel
from tests.helpers import each_alone, random_prompts, varied_model

pytestmark = pytest.mark.keeps_compiled
slow = pytest.mark.slow
SEEN = []


def paged_graphs(model):
    state = getattr(model, "_tensorcast", None) or model._tensorcast_for_generate
    return sum("tensorcast.paged_attention" in report.ops() for report in state.backend.reports)


def within_tokens(model, x, cache):
    best = x.topk(3, -1)
    x = x.scatter(-1, best.indices, best.values.softmax(-1)) + functional.normalize(x, dim=-1).roll(1, -1)
    x = functional.pad(x[..., 1:], (0, 1)) + torch.einsum("btd,ed->bte", x, model.attention.out.weight)
    x[..., :4] *= 2
    return functional.layer_norm(x, (WIDTH,)) + x.new_ones(*x.shape[:2], 1)


@pytest.mark.filterwarnings("error:tensorcast cannot page")
@pytest.mark.parametrize("extras", [(), pytest.param((within_tokens,), marks=slow)])
def test_a_users_own_model_is_paged(extras):
    model, prompts = OwnModel(*extras), random_prompts(4, 7, 1)
    assert tc.generate(model, prompts, 5, prefill_chunk=3) == each_alone(model, prompts, 5)
    assert paged_graphs(model) == 1


@slow
@pytest.mark.filterwarnings("error:tensorcast cannot page")
def test_a_single_sequence_of_a_users_model_runs_its_one_graph_on_one_token():
    model, prompts = OwnModel(), random_prompts(4)
    assert tc.generate(model, prompts, 5) == each_alone(model, prompts, 5)
    assert paged_graphs(model) == 1


class Delegating(Qwen3ForCausalLM):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class Squashed(nn.Module):
    def forward(self, x):
        return torch.tanh(x - x.mean(-1, keepdim=True))


@slow
@pytest.mark.filterwarnings("error:tensorcast cannot page")
@pytest.mark.parametrize("options", [{}, {"quant": "fp8"}])
def test_a_subclass_with_a_norm_of_its_own_is_paged(options):
    model, prompts = varied_model(), random_prompts(4, 7, 4)
    model.__class__, model.model.norm = Delegating, Squashed()
    model = tc.prepare(model, **options)
    assert tc.generate(model, prompts, 5) == each_alone(model, prompts, 5)
    assert paged_graphs(model) == 1


def count_calls(model, x, cache):
    model.calls += 1
    return x.roll(model.calls, -1)


def append_to_a_global(model, x, cache):
    SEEN.append(None)
    return x.roll(len(SEEN), -1)


def remember_in_the_cache(model, x, cache):
    is_first = not hasattr(cache, "started")
    cache.started = True
    return -x if is_first else x


def number_after_the_write(model, x, cache):
    return x * (torch.arange(x.shape[1]) + cache.get_seq_length()).cos()[:, None]


def case(name, extra, cause, marks=slow):
    return pytest.param(extra, cause, id=name, marks=marks)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        case("first token", lambda m, x, c: x + 2 * x[:, :1], "slice in it may mix", marks=()),
        case("last token", lambda m, x, c: x.flip(-1) * x[:, -1], "select in it may mix"),
        case("mean", lambda m, x, c: x - 0.9 * x.mean(1, keepdim=True), "mean in it mix"),
        case("integer sum", lambda m, x, c: x * (x > 0).long().cumsum(1), "cumsum in it may mix"),
        case("shift", lambda m, x, c: x + functional.pad(x, (0, 0, 1, -1)), "pad in it may mix"),
        case("product", lambda m, x, c: x @ x.mT @ x, "in it may mix"),
        case("reshape", lambda m, x, c: x.mT.reshape(x.shape), "reshape in it may mix"),
        case("gather", lambda m, x, c: x.gather(1, torch.zeros_like(x).long()), "gather in it may mix"),
        case("count", lambda m, x, c: (x * x.shape[1]).sin(), "count of tokens as a number"),
        case("arange", lambda m, x, c: x * torch.arange(x.shape[1]).cos()[:, None], "arange"),
        case("length after a write", number_after_the_write, "arange"),
        case("noise", lambda m, x, c: x + torch.randn(WIDTH), "random numbers"),
        case("python noise", lambda m, x, c: (x + random.uniform(0, 9)).sin(), "random numbers"),
        case("decode branch", lambda m, x, c: -x if x.shape[1] == 1 else x, "branches", marks=()),
        case("constant", lambda m, x, c: x * (1.0 if x.shape[1] > 1 else -1.0), "branches"),
        case("weight", lambda m, x, c: m.norms[0 if x.shape[1] > 1 else 1](x), "branches"),
        case("long branch", lambda m, x, c: -x if x.shape[1] > 8 else x, "branches"),
        case("counter", count_calls, "outlives a step"),
        case("global list", append_to_a_global, "outlives a step", marks=()),
        case("first call", lambda m, x, c: x if c.is_initialized else -x, "that have begun"),
        case("cache attribute", remember_in_the_cache, "only keys, values and recurrent states"),
    ],
)
def test_code_that_depends_on_the_rest_of_a_step_gets_transformers_calls(extra, cause):
    model, prompts = OwnModel(extra), random_prompts(4, 9, 4)

    def from_the_start(generate):
        own = copy.deepcopy(model)
        SEEN.clear()
        torch.manual_seed(0)
        random.seed(0)
        return own, generate(own, prompts, 5)

    _, expected = from_the_start(each_alone)
    with pytest.warns(match=f"cannot page.*{cause}"):
        own, tokens = from_the_start(tc.generate)
    assert tokens == expected
    assert paged_graphs(own) == 0
