"""Every op has what the other packages need, and a number format stays in its few files."""

import pytest
import torch

import tensorcast.cost.analysis.formulas
import tensorcast.tools.verify.cases  # noqa: F401
from tensorcast.config.formats import QUANT_DTYPES
from tensorcast.ops import collectives, dispatch, paged, sparse
from tensorcast.ops.registry import op_spec, our_specs
from tensorcast.testing import run_ranks
from tests.helpers import ROOT


class Draw:
    """The least that test inputs may ask of their source."""

    dtype = torch.float32
    device = torch.device("cpu")

    def __call__(self, *shape, std=1.0):
        return torch.randn(shape) * std


def assert_body_agrees_with_fake(op):
    spec = op_spec(op)
    calls = list(spec.test_inputs(Draw()))
    assert calls
    for args in calls:
        found, expected = (function(*args) for function in (spec.body, spec.fake))
        pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
        for result, fake in pairs:
            assert (result.shape, result.stride(), result.dtype) == (fake.shape, fake.stride(), fake.dtype)


def test_every_op_has_a_cost_and_test_inputs():
    assert [spec.op for spec in our_specs() if spec.cost is None] == []
    assert [spec.op for spec in our_specs() if spec.test_inputs is None] == []


@pytest.mark.parametrize(
    "op",
    [
        paged.paged_mask,
        paged.paged_bias,
        sparse.top_keys,
        sparse.distinct_keys,
        sparse.selection_mask,
        dispatch.pack_rows,
        dispatch.dispatch,
        dispatch.combine,
    ],
    ids=str,
)
def test_an_op_without_a_kernel_agrees_with_its_fake(op):
    assert_body_agrees_with_fake(op)


@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all"])
def test_a_collective_agrees_with_its_fake(name):
    op = getattr(collectives, name)
    assert op_spec(op).traits.is_collective
    run_ranks(2, lambda rank: assert_body_agrees_with_fake(op))


@pytest.mark.parametrize("name", [name for name, dtype in QUANT_DTYPES.items() if dtype.is_fp4])
def test_at_most_four_source_files_name_an_fp4_format(name):
    sources = {path.resolve() for folder in ("tensorcast", "passes", "cost") for path in (ROOT / folder).rglob("*.py")}
    naming = sorted(str(path) for path in sources if name in path.read_text(encoding="utf-8").lower())
    assert 1 <= len(naming) <= 4, naming
