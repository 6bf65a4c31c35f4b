"""Lists the recurrent ops, for the code that treats them alike."""

from typing import Any

from torch.fx import Node

from tensorcast.ops.recurrent_conv import causal_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import gated_delta_rule, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import paged_ssd_scan, ssd_scan
from tensorcast.ops.registry import op_spec

PLAIN_RECURRENT = causal_conv, gated_delta_rule, ssd_scan
PAGED_RECURRENT = paged_causal_conv, paged_gated_delta_rule, paged_ssd_scan  # each writes its argument `state`


def recurrent_args(node: Node) -> Any:
    """Read a node that calls any of these ops. Each view has `inputs`, and those of the scans have `decay`."""
    view = op_spec(node.target).args
    assert view is not None
    return view.of(node)


def state_of(args: Any) -> Node | None:
    """Return the state that a call starts from: its state slots, or its optional initial state."""
    return args.state if hasattr(args, "sequences") else args.initial
