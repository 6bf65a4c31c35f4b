import copy

import pytest

from tensorcast.engine import core
from tensorcast.lowering.cuda_graph_pools import CudaGraphPools
from tensorcast.lowering.step import CompiledStep
from tests.helpers import varied_model
from tests.lowering.test_cuda_graphs import simulated_capture


@pytest.fixture(scope="session")
def varied_models():
    return {}


@pytest.fixture
def shared_model(varied_models, request):
    """A `varied_model` whose paged step is compiled once. Its generation config and weights are restored afterwards.

    A test that uses it needs the mark `keeps_compiled`, and must keep the model's config and the default block size.
    """
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "cpu"
    fresh = varied_model()  # built in any case, so that a test draws the same prompts whichever test came first
    model = varied_models.setdefault(device, fresh.to(device))
    generation_config = copy.deepcopy(model.generation_config)
    weights = copy.deepcopy(model.state_dict())
    yield model
    model.generation_config = generation_config
    model.load_state_dict(weights)


@pytest.fixture
def as_on_gpu(device, monkeypatch):
    """On a CPU, pad the steps, run a step ahead, and replay simulated CUDA graphs. Use it before a model is lowered."""
    if device == "cpu":
        monkeypatch.setattr(CompiledStep, "wants_cuda_graphs", property(lambda step: step.options.cuda_graphs))
        monkeypatch.setattr(CudaGraphPools, "current", lambda self, device: simulated_capture)
        monkeypatch.setattr(core, "STEPS_IN_FLIGHT", {"cpu": core.STEPS_IN_FLIGHT["cuda"]})
    return device
