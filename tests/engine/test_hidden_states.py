"""The engine's step can return the hidden states that a drafter reads."""

import pytest
import torch

from tensorcast.engine.kv_cache_manager import KVCacheManager
from tensorcast.engine.model_input import StepShape
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.engine.models import paged_step, prepared_for
from tensorcast.engine.scheduler import Counters, Scheduler, StepLimits
from tests.engine.simulated import new_request
from tests.helpers import CLOSE, random_prompts, tiny_model
from tests.hybrids import hybrid_model

HYBRID_LAYERS = ["linear_attention", "full_attention"] * 2 + ["linear_attention"]
MODELS = {
    "dense": lambda: tiny_model("qwen3", num_hidden_layers=5),
    "experts": lambda: tiny_model("deepseek_v3", num_hidden_layers=5, first_k_dense_replace=1),
    "post_norms": lambda: tiny_model("gemma3_text", num_hidden_layers=5, layer_types=["full_attention"] * 5),
    "hybrid": lambda: hybrid_model(num_hidden_layers=5, layer_types=HYBRID_LAYERS),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_a_step_returns_transformers_hidden_states_also_of_layers_that_were_not_traced(kind):
    model = MODELS[kind]()
    (prompt,) = random_prompts(9)
    expected = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    wanted = 3, 1, 4, 5

    prepared = prepared_for(model)
    step = paged_step(model, prepared, 16, hidden_layers=wanted)
    limits = StepLimits(2, 16, 2)
    runner = ModelRunner(prepared, step, limits, 16, [StepShape(9, True, 1)])
    num_blocks = [2] * len(step.layout.specs)
    runner.allocate(num_blocks)
    runner.bind()
    scheduler = Scheduler(KVCacheManager(step.layout.specs, num_blocks, 16, False), limits, Counters())
    scheduler.add(new_request(0, prompt, 1))
    model_input, *_ = runner.execute(scheduler.schedule(16))

    torch.testing.assert_close(runner.hidden_states(model_input.shape), [expected[n] for n in wanted], **CLOSE)
    applied = step.report.applied["capture"]
    assert applied["repeat_layers"] >= 2 and applied["hidden_states"] == 4
