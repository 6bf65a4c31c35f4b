"""Finds the work of a node. The first of these that exists for its op decides:

1. a cost function from `register_cost`;
2. a built-in formula;
3. a formula from `torch.utils.flop_counter.register_flop_formula`;
4. for pointwise ops and reductions, the fused kernel that Inductor would put them in.

Any other op counts only the bytes of its operands, which is a lower bound, and makes the estimate incomplete.
"""

from collections.abc import Callable, Iterable

from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils.flop_counter import flop_registry

from tensorcast.cost.analysis import formulas
from tensorcast.cost.analysis.cost_functions import Amounts, from_cost_function, from_flop_formula
from tensorcast.cost.analysis.formulas.common import Formula, NodeFormula, aten_ops, tensor_core_of
from tensorcast.cost.analysis.sizes import operand_bytes
from tensorcast.cost.model.work import Work
from tensorcast.graph.aliasing import is_free
from tensorcast.graph.nodes import fake_tensors, fake_value, is_op, is_ours, is_pointwise, op_name, op_of
from tensorcast.ops.kernel_limits import why_no_kernel
from tensorcast.ops.registry import all_specs, find_spec
from tensorcast.ops.spec import Amount, Attachment, OpSpec

# Ops that other libraries define when they are first needed, so that no cost can be registered at import.
LAZILY_DEFINED: dict[str, Formula] = {"transformers.grouped_mm_fallback": formulas.matmul.grouped_matmul}
LOOKUPS = aten_ops("embedding index index_select gather take_along_dim")  # they read no more than they return
# What Inductor fuses besides pointwise ops.
FUSIBLE = LOOKUPS + aten_ops(
    "arange zeros ones full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty "
    "scalar_tensor linspace eye rand randn rand_like randn_like fill_ zero_ masked_fill_ _to_copy type_as clone "
    "reshape cat stack repeat repeat_interleave tile roll flip pad constant_pad_nd tril triu diff one_hot outer polar "
    "isin sum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp linalg_vector_norm norm "
    "softmax log_softmax _softmax layer_norm rms_norm group_norm batch_norm instance_norm dropout glu softplus mish "
    "elu leaky_relu hardswish hardsigmoid hardtanh relu6 relu_ silu_ log_sigmoid floor_divide __and__ __or__ "
    "max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d upsample_nearest2d "
    "upsample_bilinear2d upsample_bicubic2d multiply divide subtract true_divide negative greater greater_equal less "
    "less_equal not_equal absolute clip __xor__ __iand__ __ior__ tril_ triu_ "
)


def _costs(spec: OpSpec | None) -> list[Attachment]:
    """Return every cost that is registered for an op, including those that another one overrides."""
    if spec is None:
        return []
    return _costs(spec.packet) + [attachment for attachment in spec.attachments if attachment.kind == "cost"]


def _has_users_cost(spec: OpSpec | None) -> bool:
    return any(not cost.is_builtin for cost in _costs(spec))


def _cost_function(node: Node) -> Callable[..., object] | None:
    spec = find_spec(node.target)
    cost = None if spec is None else spec.cost
    return None if isinstance(cost, NodeFormula) else cost


def built_in_formula(node: Node) -> Formula | None:
    for cost in _costs(find_spec(node.target)):
        if isinstance(cost.value, NodeFormula):
            return cost.value
    return LAZILY_DEFINED.get(op_name(node.target))


def _flop_formula(node: Node) -> Callable[..., Amount] | None:
    return flop_registry.get(getattr(node.target, "overloadpacket", None))


def is_fusible(node: Node) -> bool:
    """Tell whether a node counts as part of one Inductor kernel together with its neighbours."""
    if not (is_pointwise(node) or is_op(node, *FUSIBLE)):
        return False
    return not (_cost_function(node) or built_in_formula(node) or _flop_formula(node))


def _plain_work(node: Node, amounts: Amounts) -> Work:
    """Return work whose FLOPs run at the rate for the dtype of the first floating-point or INT8 operand."""
    dtypes = [tensor.dtype for source in (*node.all_input_nodes, node) for tensor in fake_tensors(source)]
    operand_dtypes = [dtype for dtype in dtypes if dtype.is_floating_point or tensor_core_of(dtype) == "int8"]
    if not operand_dtypes or amounts.flops == 0:
        return Work(amounts.bytes, amounts.flops)
    return Work(amounts.bytes, amounts.flops, tensor_core_of(operand_dtypes[0]))


def _overridden(built_in: Work, amounts: Amounts) -> Work:
    """Replace the FLOPs and bytes of a built-in formula. Its memory, and a collective's traffic, still apply."""
    work = Work(amounts.bytes, amounts.flops, built_in.tensor_core, scratch=built_in.scratch)
    if built_in.is_collective:
        return built_in._replace(bytes=work.bytes, flops=work.flops, calls=built_in.calls + work.kernel_calls())
    return work


def work_of(node: Node) -> Work:
    """Return the work of a node that is neither free nor fusible."""
    cost_function = _cost_function(node)
    formula = built_in_formula(node)
    if cost_function is not None:
        amounts = from_cost_function(node, cost_function)
        return _plain_work(node, amounts) if formula is None else _overridden(formula(node), amounts)
    if formula is not None:
        return formula(node)
    flop_formula = _flop_formula(node)
    if flop_formula is not None:
        return _plain_work(node, from_flop_formula(node, flop_formula))
    return Work(operand_bytes(node), known=False)


def user_kernel_notes(nodes: Iterable[Node]) -> list[str]:
    """Name the ops that may run a user's kernel, but whose cost describes the built-in one."""
    notes = {}
    for node in nodes:
        spec = find_spec(node.target)
        kernels = [] if spec is None else [kernel.name for kernel in spec.kernels if not kernel.is_builtin]
        if not kernels or _has_users_cost(spec) or is_free(node):
            continue
        if _costs(spec) or is_fusible(node):
            name = op_name(node.target)
            notes[name] = (
                f"{name} may run your kernel {', '.join(kernels)}, but is estimated as the built-in one; give it a "
                "cost with tensorcast.register_cost."
            )
    return list(notes.values())


def fallback_notes(nodes: Iterable[Node]) -> list[str]:
    """Name the ops that no kernel takes. Their formulas describe a kernel, and not the PyTorch body that would run."""
    notes = {}
    for node in filter(is_ours, nodes):
        reason = why_no_kernel(op_of(node), map_arg(node.args, fake_value))  # type: ignore[arg-type]
        if reason is not None and not _has_users_cost(find_spec(node.target)):
            notes[node.target, reason] = (
                f"Incomplete: {op_name(node.target)} has no kernel here, because {reason}. It is timed as if it had "
                "one, but runs in plain PyTorch, which can be many times slower."
            )
    return list(notes.values())


def absorbed_cost_notes(nodes: Iterable[Node]) -> list[str]:
    """Name the ops whose user's cost does not apply, because they were fused into another op."""
    costed = {op_name(spec.op) for spec in all_specs() if _has_users_cost(spec)}
    fusions = [(absorbed, op_name(node.target)) for node in nodes for absorbed in node.meta.get("absorbed", ())]
    return [
        f"Your cost for {absorbed} does not apply where that op is fused into {fused}."
        for absorbed, fused in dict.fromkeys(fusions)
        if absorbed in costed and absorbed != fused
    ]
