"""Fuses the end of a post-norm block: the norms of its branches, the residual add, and a scaling of the stream."""

from torch.fx import Node

from tensorcast.graph.nodes import alike, aten, dtype_of, fake_tensor, first_input, ndim_of, same, sole_user
from tensorcast.graph.rewrite import replace
from tensorcast.ops.norm import Norm
from tensorcast.ops.post_norm import PostNormArgs, post_norm
from tensorcast.passes.matchers import other_operand, residual_terms, single_use_norm, tensor_orders
from tensorcast.passes.registry import node_rewrite


def _rms_norm(node: Node) -> Norm[Node] | None:
    """Match an RMSNorm with one user, and at most one row of weights."""
    norm = single_use_norm(node)
    if norm is None or norm.kind != "rms":
        return None
    return norm if norm.weight is None or ndim_of(norm.weight) == 1 else None


def _with_two_branches(args: PostNormArgs[Node]) -> PostNormArgs[Node]:
    """Absorb a sum of two norms that `args.x` is, if they differ from the outer one only in their weights."""
    terms = tensor_orders(args.x, aten.add.Tensor)
    if not terms or not sole_user(args.x):
        return args
    x, other = terms[0]
    x_norm, other_norm = _rms_norm(x), _rms_norm(other)
    if x_norm is None or other_norm is None or x is other or not alike(x, other):
        return args
    if len({norm._replace(weight=None) for norm in (args.norm, x_norm, other_norm)}) > 1:
        return args
    return args.replace(
        x=first_input(x), other=first_input(other), x_weight=x_norm.weight, other_weight=other_norm.weight
    )


def _scaling(total: Node) -> tuple[Node, Node | None]:
    """Match the product of a sum and a tensor of one number. Return it and that tensor, or else the sum and None."""
    product = sole_user(total)
    scale = other_operand(product, aten.mul.Tensor, total)
    if product is None or scale is None or not alike(product, total) or dtype_of(scale) != dtype_of(total):
        return total, None
    value = fake_tensor(scale)
    is_number = same(value.numel(), 1) and value.device == fake_tensor(total).device
    return (product, scale) if is_number else (total, None)


# It takes the norms that no other op has absorbed. `add_norm` would split the sum of two branches from the rest.
@node_rewrite("post_norm", stage="fuse", after=("linear_norm", "norm_fold", "norm_quantize"), before="add_norm")
def fuse_post_norm(node: Node) -> Node | None:
    """Fuse a residual add with the RMSNorm of its branch."""
    for branch, stream in residual_terms(node):
        norm = _rms_norm(branch)
        if norm is None or _rms_norm(stream) is not None:  # a sum of two norms belongs to the norm that follows it
            continue
        result, scale = _scaling(node)
        args = _with_two_branches(PostNormArgs(first_input(branch), stream, norm, scale=scale))
        return replace(result, post_norm, *args.flat())
    return None
