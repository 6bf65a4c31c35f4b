import re

import pytest
import torch
from torch import nn

import tensorcast as tc
from tensorcast.testing import assert_matches_eager, assert_op_counts, assert_op_order, compile_and_report
from tests.helpers import ROOT


def test_the_examples_in_the_docs_run():
    examples, scope = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "testing.md").read_text(), re.DOTALL), {}
    assert len(examples) == 3
    for example in examples:
        exec(example, scope)


def test_a_failed_assertion_prints_the_graph():
    model, x = nn.Sequential(nn.LayerNorm(8), nn.Tanh()), torch.randn(2, 8)
    _, report = compile_and_report(model, x)
    with pytest.raises(AssertionError, match=r"(?s)1 x aten.tanh in place of 0.*tensorcast.layer_norm\("):
        assert_op_counts(report, {"aten.tanh": 0})
    with pytest.raises(AssertionError, match=r"(?s)no tensorcast.layer_norm follows aten.tanh.*def forward"):
        assert_op_order(report, ["aten.tanh", "tensorcast.layer_norm"])


def test_a_pass_that_changes_the_result_is_caught():
    @tc.register_pass(after="fuse")
    def sabotage(module):
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
            node.target = torch.ops.aten.cos.default

    try:
        with pytest.raises(AssertionError, match=r"(?s)differs from eager.*aten.cos"):
            assert_matches_eager(lambda x: x.sin(), torch.randn(3))
    finally:
        tc.unregister_pass("sabotage")
