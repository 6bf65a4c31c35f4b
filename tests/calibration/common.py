"""Models with outlier channels, which is where calibration gains, and ways to compare them."""

import copy

import torch
from torch import nn

from tests.helpers import randomize


def with_outliers(model):
    """Make a few channels of every norm much larger than the others, as they are in trained models."""
    for name, parameter in model.named_parameters():
        if "norm" in name and name.endswith("weight") and parameter.ndim == 1:
            parameter.data[3::17] *= 6
    return model


def token_ids(rows=8, tokens=64):
    return torch.randint(2, 101, (rows, tokens))


def relative_error(result, exact):
    return float((result.float() - exact.float()).norm() / exact.float().norm())


def smoothed_copy(model, result):
    """Return the model with a calibration's smoothing, and no rounding."""
    rescaled = copy.deepcopy(model)
    for name, parameter in rescaled.named_parameters():
        parameter.data = result.smoothed(name, parameter.data)
    return rescaled


def same_records(one, other):
    fields = [zip(record, other.records[name], strict=True) for name, record in one.records.items()]
    pairs = [pair for pairs in fields for pair in pairs if pair[0] is not None]
    return one.records.keys() == other.records.keys() and all(torch.equal(a.float(), b.float()) for a, b in pairs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.wide = nn.Linear(64, 128)
        self.narrow = nn.Linear(128, 64)

    def forward(self, x):
        return x + self.narrow(self.wide(self.norm(x)).relu())


def plain_model(blocks=2):
    return with_outliers(randomize(nn.Sequential(*(Block() for _ in range(blocks)))))


def plain_inputs(*rows):
    """Batches of inputs that lie near one subspace."""
    mixing = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))
    return [torch.randn(count, 8) @ mixing + 0.3 * torch.randn(count, 64) for count in rows]
