"""What tensorcast records in `node.meta`."""

from typing import Literal, TypedDict, cast

import sympy
from torch import Tensor
from torch.fx import Node

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast.config.formats import Scheme
from tensorcast.weights.roles import WeightRole

# "buffer" has a fixed address, "cache" is a KV cache that `prepare` owns, and "derived" comes from the weight store.
Role = Literal["parameter", "buffer", "cache", "input", "derived"]


class NodeMeta(TypedDict, total=False):
    """Every key of `node.meta`, grouped by the stage that first sets it. Any key may be absent."""

    # Capture, on every node
    val: object  # the fake value; read it with `fake_tensor` or `fake_value`
    module: str  # the path of the module that made the node

    # Capture, on graph inputs
    role: Role
    name: str  # the name in the model, such as "layers.0.mlp.up_proj.weight"
    source: str  # the name under which a caller other than Dynamo finds the tensor: see hf/model_trace.py
    owned: WeightRole  # what the whole model says about a parameter, if the model is known
    written: bool  # whether the graph writes to the input
    scale_group: int  # weights with the same number share a global scale

    # Capture, on ops
    adapter: bool  # the linear runs inside one of peft's adapters
    part: Literal["head", "router"] | None  # what a linear is in the model
    scheme: Scheme | str  # the quantization planned for a linear or for expert weights, or why there is none
    pinned: Tensor  # the captured fake value, if someone can observe its strides
    modules: dict[str, str]  # on a call of a block: from the block's module paths to this call's

    # Passes
    declined: tuple[tuple[str, str], ...]  # the name and the reason of each rewrite that nearly matched here
    replaced_by: str  # the pattern rewrite whose replacement gives this value, and which must not match it again
    absorbed: tuple[str, ...]  # the names of the ops that a fused op replaced
    user_kernel: str  # the name of the user's kernel that will run the op, which no built-in fusion may then absorb
    made_by: str  # the rewrite that made or last changed the node
    shared: bool  # compute the node once for all blocks that give it the same inputs
    placement: object  # how ranks share the value: see passes/shard/placement.py; absent if it is replicated
    in_other_stage: bool  # on a parameter or an owned KV cache: only other stages of a pipeline use it

    # Lowering
    op: OpOverload  # the op that the node's kernel implements
    kernels: object  # the kernels that may run it: see lowering/kernel_selection.py

    # Cost analysis
    cost: object  # FLOPs, bytes and time: see cost/analysis/annotate.py
    eager_work: object  # only in the copy of an uncaptured graph: see graph/viewer/uncaptured.py
    paged: bool  # sparse attention is in a paged step
    causal: bool  # the mask of an attention op is causal
    window: int | sympy.Expr  # the sliding window of an attention op, a call of a block, or an input of block tables


def meta_of(node: Node) -> NodeMeta:
    """Return `node.meta` itself, typed so that mypy checks keys and values."""
    return cast(NodeMeta, node.meta)


def module_of(node: Node) -> str:
    """Return the path of the module that made a node, or "" if there is none."""
    return node.meta.get("module", "")
