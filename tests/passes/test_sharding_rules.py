"""Sharding rules, ours and users': the slice of a result equals the op on the slices of its inputs."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Graph

import tensorcast as tc
from tensorcast.graph.nodes import aten, fake_tensors
from tensorcast.ops.attention import AttentionArgs
from tensorcast.ops.recurrent_ops import PAGED_RECURRENT, PLAIN_RECURRENT, recurrent_args, state_of
from tensorcast.ops.registry import all_specs, register_sharding
from tensorcast.passes.shard.placement import Misaligned, Split, indices
from tensorcast.passes.shard.rules import input_splits
from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report, run_ranks
from tests.helpers import CLOSE, ROOT, layout, randomize
from tests.ops.test_recurrent import calls, paged_call

ours = torch.ops.tensorcast


def rule_cases():
    """Return a call of each op with a built-in rule, and the axes of its result that the rule must split."""
    x = torch.randn(2, 6, 3, 4)
    q, k, v = torch.randn(1, 6, 2, 4), torch.randn(1, 2, 5, 4), torch.randn(1, 2, 5, 4)
    attention = AttentionArgs(q, k, v, torch.randn(1, 6, 2, 5), None, 0.5, False, sinks=torch.randn(6))
    return {
        aten.reshape.default: ((torch.randn(2, 3, 24), [2, 3, 6, 4]), {1, 2}),
        aten.unsqueeze.default: ((x, 2), {1, 3, 4}),
        aten.expand.default: ((x[:, :, :1], [2, 6, 3, 4]), {0, 1, 2, 3}),
        aten.clone.default: ((x,), {0, 1, 2, 3}),
        aten.transpose.int: ((x, 1, -1), {0, 1, 2, 3}),
        aten.permute.default: ((x, [2, 0, 3, 1]), {0, 1, 2, 3}),
        aten.t.default: ((x[0, 0],), {0, 1}),
        aten.slice.Tensor: ((x, 1, 2, 6, 1), {0, 1, 2, 3}),
        aten.select.int: ((x, 1, 4), {0, 1, 2}),
        aten.cat.default: (([x, x + 1], -2), {0, 1, 3}),
        aten.pad.default: ((x, [1, 0], "constant", None), {0, 1, 2}),
        aten.softmax.int: ((x, 1), {0, 2, 3}),
        aten.matmul.default: ((x, torch.randn(6, 4, 2)), {0, 1}),
        aten.index_copy_.default: ((x.clone(), 2, torch.tensor([1]), torch.randn(2, 6, 1, 4)), {0, 1, 3}),
        aten.linear.default: ((x, torch.randn(5, 4), torch.randn(5)), {3}),
        ours.attention.default: (attention.flat(), {1}),
        ours.gated_activation.default: ((x, x + 1, "silu"), {0, 1, 2, 3}),
        ours.rms_norm.default: ((x, torch.rand(4), 1e-6, 0.0, False), {0, 1, 2}),
        ours.layer_norm.default: ((x, torch.rand(4), torch.rand(4), 1e-6), {0, 1, 2}),
        ours.rope.default: ((x, torch.randn(3, 4), torch.randn(3, 4), 4, False), {0, 1, 2}),
    }


def as_node(op, args):
    """Return a node that calls the op, with real tensors in place of the fake values."""
    graph = Graph()

    def placeholder(value):
        if not torch.is_tensor(value):
            return value
        node = graph.placeholder("x")
        node.meta["val"] = value
        return node

    node = graph.call_function(op, torch.fx.node.map_aggregate(tuple(args), placeholder))
    node.meta["val"] = op(*args)
    return node


def take(tensor, split, rank):
    return tensor.index_select(split.dim, torch.tensor(list(indices(split.ranges[rank]))))


def on_slices(node, split, splits, rank):
    args = list(
        torch.fx.map_arg(node.args, lambda x: take(x.meta["val"], splits[x], rank) if x in splits else x.meta["val"])
    )
    size = split.sizes[rank]
    if node.target in (aten.reshape.default, aten.expand.default):
        args[1] = [size if dim == split.dim else other for dim, other in enumerate(args[1])]
    if node.target is aten.slice.Tensor and args[1] == split.dim:
        args[2:4] = 0, size
    return node.target(*args)


def test_every_built_in_rule_gives_slices_of_the_whole_result():
    cases = rule_cases()
    for op, (args, expected_axes) in cases.items():
        node = as_node(op, args)
        whole = node.meta["val"]
        axes = set()
        for axis, size in enumerate(whole.shape):
            split = Split.even(axis, size, min(size, 4))
            try:
                splits = input_splits(node, split) if size > 1 else None
            except Misaligned:
                continue
            if splits is None:
                continue
            axes.add(axis)
            for rank in range(split.ranks):
                torch.testing.assert_close(on_slices(node, split, splits, rank), take(whole, split, rank), msg=str(op))
        assert axes == expected_axes, op
    # test_layouts.py checks the quantized linears, in every scheme.
    with_rules = {spec.op for spec in all_specs() if spec.sharding and spec.traits.category != "linear"}
    assert with_rules <= {*cases, *PLAIN_RECURRENT, *PAGED_RECURRENT}


@pytest.mark.parametrize("op", [*PLAIN_RECURRENT, *PAGED_RECURRENT], ids=str)
def test_a_recurrent_op_is_split_by_head_with_its_state(op):
    """Three ranks share four heads, so two of them need the same group."""
    is_paged = op in PAGED_RECURRENT
    args = paged_call(op) if is_paged else calls(op)[1]
    before = state_of(args).clone()
    node = as_node(op, args.flat())
    state = state_of(recurrent_args(node))
    after, state.meta["val"] = state.meta["val"], before
    whole = fake_tensors(node)[0]
    split = Split.even(2, whole.shape[2], 3)
    splits = input_splits(node, split)
    for rank in range(split.ranks):
        local = {
            x: take(x.meta["val"], splits[x], rank) if x in splits else x.meta["val"] for x in node.all_input_nodes
        }
        result = op(*torch.fx.map_arg(node.args, local.__getitem__))
        torch.testing.assert_close(result[0] if isinstance(result, tuple) else result, take(whole, split, rank))
        torch.testing.assert_close(local[state], take(after, splits[state], rank))
    assert input_splits(node, Split.even(1, whole.shape[1], 1)) is None


@torch.library.custom_op("rules_test::gate", mutates_args=())
def gate(x: Tensor, scale: Tensor, token_scale: Tensor) -> Tensor:
    return x.tanh() * scale * token_scale


@torch.library.custom_op("rules_test::center", mutates_args=())
def center(x: Tensor) -> Tensor:
    return (x - x.mean(-1, keepdim=True)).contiguous()


@torch.library.custom_op("rules_test::mix_heads", mutates_args=())
def mix_heads(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("thd,hde->the", x, weight).contiguous()


@torch.library.custom_op("rules_test::count", mutates_args=("total",))
def count(x: Tensor, total: Tensor) -> Tensor:
    total += x
    return x.tanh()


for custom_op in gate, center, mix_heads, count:
    custom_op.register_fake(lambda x, *_: x.new_empty(x.shape))


class Between(nn.Module):
    """Two linears around a user's op. Its 12 channels are 3 heads, which 2 ranks split unevenly."""

    def __init__(self, body):
        super().__init__()
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)
        self.scale, self.one = nn.Parameter(torch.rand(12)), nn.Parameter(torch.rand(1))
        self.mixer = nn.Parameter(torch.randn(3, 4, 4))
        self.body = body

    def forward(self, x):
        return self.down(self.body(self, self.up(x)))


GATED = Between(lambda m, h: gate(h, m.scale, m.one))
CENTERED = Between(lambda m, h: center(h.view(-1, 3, 4)).flatten(1))
MIXED = Between(lambda m, h: mix_heads(h.view(-1, 3, 4), m.mixer).flatten(1))


def by_head(axis, x, weight):
    return {"x": 1, "weight": 0} if axis == 1 else None


def on_two_ranks(model, parallel=None):
    x = torch.randn(5, 8)
    parallel = parallel or layout(2, 2)
    return run_ranks(2, lambda rank: assert_matches_eager(model, x, parallel=parallel, **CLOSE))[0]


def estimated(model):
    return compile_and_report(model, torch.randn(5, 8), target="cost", hardware="h100", parallel=layout(2, 2))[1]


@pytest.mark.parametrize(
    ("model", "op", "rule"), [(GATED, gate, "pointwise"), (CENTERED, center, "rowwise"), (MIXED, mix_heads, by_head)]
)
def test_a_users_rule_replaces_the_all_gathers_by_one_all_reduce(model, op, rule):
    with register_sharding(op, rule):
        report = on_two_ranks(randomize(model))
    assert_op_counts(report, {"tensorcast.all_reduce": 1, "tensorcast.all_gather": 0})


def test_a_pointwise_op_may_run_on_the_tokens_of_other_dp_ranks():
    model, inputs = randomize(GATED), [torch.randn(3, 8), torch.randn(6, 8)]
    with register_sharding(gate, "pointwise"):
        reports = run_ranks(2, lambda rank: assert_matches_eager(model, inputs[rank], parallel=layout(2, 1, mlp=2)))
    assert_op_counts(reports[0], {"tensorcast.all_reduce": 1})


def test_the_report_names_the_op_without_a_rule_behind_a_view():
    report = on_two_ranks(randomize(CENTERED))
    assert_op_counts(report, {"tensorcast.all_reduce": 0, "tensorcast.all_gather": 2})
    (skip,) = [skip for skip in report.skipped if "all-gather" in skip.reason]
    assert (skip.op, skip.reason) == ("rules_test.center", "it has no sharding rule, so the ranks all-gather its input")


def test_a_rowwise_op_is_not_split_along_its_rows():
    with register_sharding(center, "rowwise"):
        report = on_two_ranks(randomize(Between(lambda m, h: center(h))))
    assert_op_counts(report, {"tensorcast.all_reduce": 0})


def test_replicated_overrides_the_rule_of_an_aten_op():
    with register_sharding(aten.gelu, "replicated"):
        report = estimated(Between(lambda m, h: F.gelu(h)))
    assert_op_counts(report, {"tensorcast.all_reduce": 0})
    assert any("'replicated'" in skip.reason for skip in report.skipped)


def test_an_op_that_writes_to_an_argument_is_never_split():
    model, x = randomize(Between(None)), torch.randn(5, 8)

    def function(x, total):
        return model.down(count(model.up(x), total))

    with register_sharding(count, "pointwise"):
        reports = run_ranks(2, lambda _: assert_matches_eager(function, x, torch.zeros(5, 12), parallel=layout(2, 2)))
    assert any("write to an argument" in skip.reason for skip in reports[0].skipped)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x, weight: None, r"failed as rule\(axis, x, weight\): TypeError"),
        (lambda axis, x, weight: (1, 0), "must return None or a dict"),
        (lambda axis, x, weight: {"w": 0}, "names 'w', but the op's arguments are x, weight"),
        (lambda axis, x, weight: {"x": 3}, "axis 3 of x, which has 3 axes"),
        (lambda axis, x, weight: {"x": 1, "weight": 1}, "whose size is 4 and not 3"),
    ],
)
def test_a_wrong_rule_is_an_error_that_names_the_op(rule, message):
    node = as_node(torch.ops.rules_test.mix_heads.default, (torch.randn(5, 3, 4), torch.randn(3, 4, 4)))
    with register_sharding(mix_heads, rule), pytest.raises(tc.TensorcastError, match=f"mix_heads .*{message}"):
        input_splits(node, Split.even(1, 3, 2))


def test_a_wrong_name_is_an_error_that_lists_the_right_ones():
    with pytest.raises(tc.TensorcastError, match=r"did you mean 'pointwise'.*rowwise, replicated"):
        register_sharding(gate, "point-wise")


def test_the_examples_in_the_docs_print_what_they_show(capsys):
    page, scope = (ROOT / "docs" / "sharding.md").read_text(), {}
    examples = re.findall(r"```python\n((?:(?!```).)*)```\n\n```text\n(.*?)```", page, re.DOTALL)
    assert len(examples) == 3
    for code, output in examples:
        exec(code, scope)
        assert capsys.readouterr().out == output
