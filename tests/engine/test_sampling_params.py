"""A request's settings: their checks, and what the generation config fills in."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tensorcast as tc
from tensorcast.config.constraints import CONSTRAINTS
from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.settings import NEUTRAL, resolve

SAMPLING_CONFIG = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 7}
PENALTIES = {"repetition_penalty": 1.1, "min_new_tokens": 2, "stop_strings": ["."]}


@pytest.mark.parametrize("value", [math.nan, math.inf, -3, True, "1", [1], 10**5000], ids=lambda _: "")
def test_no_number_takes_a_value_of_the_wrong_kind(value):
    numbers = vars(SamplingParams()).keys() - {"stop_tokens", "stop_strings", "logit_bias", *CONSTRAINTS}
    for name in numbers - ({"seed"} if value == 10**5000 else set()):
        with pytest.raises(tc.TensorcastError, match=name.replace("_", ".")):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"top_p": 0}, "top-p must be a number above 0 and up to 1"),
        ({"top_k": 1.5}, "top-k must be a whole number"),
        ({"min_p": 1.5}, "min-p must be a number from 0 to 1"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"presence_penalty": 2.5}, "from -2 to 2"),
        ({"logprobs": 21}, "at most 20"),
        ({"seed": np.int64(3)}, "plain Python number"),
        ({"seed": -(10**5000)}, "negative seed"),
        ({"stop_tokens": 3}, "list of token ids, not a value of type int"),
        ({"stop_tokens": "ab"}, "list of token ids"),
        ({"stop_tokens": [1.0]}, "list of token ids"),
        ({"stop_tokens": [True]}, "has token True"),
        ({"stop_tokens": [-1]}, "has token -1"),
        ({"stop_strings": ["a", ""]}, "empty"),
        ({"stop_strings": [1]}, "list of strings"),
        ({"logit_bias": [(1, 2)]}, "must be a dict"),
        ({"logit_bias": {"1": 2}}, "from token ids"),
        ({"logit_bias": {1: math.nan}}, "logit_bias of token 1"),
        ({"logit_bias": {1: math.inf}}, "logit_bias of token 1"),
        ({"logit_bias": dict.fromkeys(range(1001), 1)}, "at most 1000 tokens"),
    ],
)
def test_a_bad_value_is_an_error_that_says_what_would_work(given, message):
    with pytest.raises(tc.TensorcastError, match=message):
        SamplingParams(**given)


def test_settings_are_copied_and_survive_json():
    biases = {np.int64(4): -math.inf, 5: 1}
    params = SamplingParams(seed=10**5000, stop_tokens=torch.tensor([1, 2]), logit_bias=biases, stop_strings="end")
    biases.clear()
    assert (params.stop_tokens, params.stop_strings, params.logit_bias) == ((1, 2), ("end",), {4: -math.inf, 5: 1})
    assert {SamplingParams.from_json(json.loads(json.dumps(params.to_json())))} == {params}


@pytest.mark.parametrize(
    ("config", "given", "config_sampling", "inherited"),
    [
        ({}, {}, True, {}),
        ({"do_sample": True}, {}, True, {"temperature": 1}),
        ({"temperature": 0.6, "top_k": -1, "typical_p": 0.5}, {}, True, {}),
        ({"temperature": 0.6, "top_k": 20, "typical_p": 1.0}, {"temperature": 2}, True, {"top_k": 20}),
        (SAMPLING_CONFIG, {"top_k": 0}, True, {"temperature": 0.6, "top_p": 0.9, "min_p": 0.1, "max_new_tokens": 7}),
        (SAMPLING_CONFIG, {"temperature": 0, "max_new_tokens": 0}, True, {}),
        (SAMPLING_CONFIG | PENALTIES, {}, False, PENALTIES),
        (SAMPLING_CONFIG | {"top_h": 0.5}, {"temperature": 1, "seed": 3}, False, {}),
        (PENALTIES, {"repetition_penalty": 1, "min_new_tokens": 0, "stop_strings": [], "stop_tokens": []}, True, {}),
    ],
)
def test_what_is_not_given_comes_from_the_generation_config(config, given, config_sampling, inherited):
    ends = frozenset({2, 50})
    found = resolve(SamplingParams(**given), SimpleNamespace(**config), 10, ends, config_sampling=config_sampling)
    assert found == SamplingParams(**NEUTRAL | {"stop_tokens": [2]} | inherited | given)


@pytest.mark.parametrize(
    ("config", "given", "message"),
    [
        ({}, {"stop_tokens": [10]}, "stop_tokens has token 10, but the model's ids run from 0 to 9"),
        ({}, {"logit_bias": {10: 1}}, "logit_bias has token 10"),
        ({"do_sample": True, "typical_p": 0.5}, {}, "sets typical_p"),
        ({"eta_cutoff": 0.01}, {"temperature": 1}, "sets eta_cutoff"),
        ({"do_sample": True, "top_p": 2}, {}, "generation config is not valid: top-p"),
        ({"do_sample": True, "top_k": "a"}, {}, "top_k in the model's generation config"),
    ],
)
def test_what_the_model_cannot_take_is_an_error(config, given, message):
    with pytest.raises(tc.TensorcastError, match=message):
        resolve(SamplingParams(**given), SimpleNamespace(**config), 10, frozenset())
