"""Packed weights never go stale."""

import gc
import weakref

import pytest
import torch
from torch import nn

import tensorcast as tc
from tensorcast.weights import store
from tensorcast.weights.recipes import Step, take


class Chain(nn.Module):
    """Gives 2 w for inputs of 1, through enough kernels to be replayed on a GPU."""

    def __init__(self, value, device):
        super().__init__()
        self.layer = nn.Linear(2, 1, bias=False, device=device)
        self.layer.weight.data.fill_(value)

    def forward(self, x):
        return self.layer(x.abs().sqrt()).abs().clamp(max=100)


def answers(compiled, device):
    return [compiled(torch.ones(1, 2, device=device)).item() for _ in range(3)]


@pytest.mark.parametrize("quant", [None, "fp8", "fp8_w8a16"])
def test_each_model_and_each_change_is_seen_by_one_graph(quant, device):
    backend, models = tc.get_backend(quant=quant), [Chain(1, device), Chain(2, device)]
    first, second = (torch.compile(model, backend=backend) for model in models)
    assert answers(first, device) + answers(second, device) == pytest.approx([2] * 3 + [4] * 3)
    for value, assign in (3, False), (4, True):
        models[0].load_state_dict(Chain(value, device).state_dict(), assign=assign)
        assert answers(first, device) == pytest.approx([2 * value] * 3)
    models[0].layer.weight.data.fill_(5)
    tc.refresh(first)
    assert answers(first, device) == pytest.approx([10] * 3)
    assert len(backend.reports) == 1
    assert backend.reports[0].replays > 0 or device == "cpu"


def test_weights_made_in_inference_mode_pack_and_refresh():
    with torch.inference_mode():
        model = Chain(1, "cpu")
        compiled = torch.compile(model, backend=tc.get_backend(quant="fp8"))
        assert answers(compiled, "cpu") == pytest.approx([2] * 3)
        model.layer.weight.fill_(2)
        tc.refresh(model)
        assert answers(compiled, "cpu") == pytest.approx([4] * 3)


def test_results_keep_their_buffers_and_die_with_their_source():
    source, recipe = torch.arange(6.0), (Step(take, (0, ((1, 3),))),)
    binding = store.Binding({0: [recipe]})
    made = weakref.ref(binding([source]).tensors[0])
    source += 1
    assert binding([source]).tensors[0] is made() and made().tolist() == [2, 3]
    del source
    gc.collect()
    assert made() is None
