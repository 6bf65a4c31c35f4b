"""The last layer computes only the rows that the output head reads."""

import pytest
import torch

import tensorcast as tc
from tensorcast.testing import assert_matches_eager
from tests.helpers import CLOSE, random_prompts, tiny_model


@pytest.mark.parametrize(
    ("asked", "layers", "narrowed"), [({}, 2, 3), ({"output_hidden_states": True}, 1, 0), ({"logits_to_keep": 0}, 1, 0)]
)
def test_the_last_layer_finishes_only_the_tokens_whose_logits_are_kept(asked, layers, narrowed, device):
    model, ids = tiny_model("qwen3", num_hidden_layers=layers).to(device), torch.randint(50, (2, 9), device=device)
    report = assert_matches_eager(model, ids, kwargs={"use_cache": False, "logits_to_keep": 2} | asked, **CLOSE)
    assert report.applied.get("lower", {}).get("narrowed_linear", 0) == narrowed


def test_the_engine_finishes_only_the_tokens_that_it_samples_from_or_scores(device):
    model, prompts = tiny_model("qwen3").to(device), random_prompts(9, 1, 5)
    results = tc.generate(tc.prepare(model), prompts, 2, logprobs=0, stop_tokens=[])
    (report,) = tc.reports(model)
    assert report.applied["lower"]["narrowed_linear"] == 3
    for prompt, result in zip(prompts, results, strict=True):
        logits = type(model).forward(model, torch.tensor([prompt + result], device=device)).logits[0, -3:-1]
        found = [logprobs[token] for token, logprobs in zip(result, result.logprobs, strict=True)]
        torch.testing.assert_close(torch.tensor(found), logits.log_softmax(-1).amax(-1).cpu(), **CLOSE)
