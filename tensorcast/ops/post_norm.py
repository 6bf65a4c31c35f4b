"""The end of a block whose branch is normalized before it joins the residual stream (post-norm, or sandwich norm)."""

from dataclasses import dataclass
from typing import Generic

from torch import Tensor

from tensorcast.ops.arguments import OpArgs, T
from tensorcast.ops.common import like_input
from tensorcast.ops.norm import Norm, normalize
from tensorcast.ops.registry import Traits, define


@dataclass(slots=True)
class PostNormArgs(OpArgs, Generic[T]):
    """The arguments of `post_norm`. Its norms are RMSNorms that differ only in their weights."""

    x: T
    residual: T
    norm: Norm[T]
    other: T | None = None  # a second branch beside x, such as the experts beside a dense MLP
    x_weight: T | None = None  # of the two branches' own norms
    other_weight: T | None = None
    scale: T | None = None  # one number


@define(like_input, traits=Traits(fresh_output=True))
def post_norm(args: PostNormArgs[Tensor]) -> Tensor:
    """Compute (residual + norm(x)) * scale. With a second branch, the norm takes norm(x) + norm(other) instead."""
    branch = args.x
    if args.other is not None:
        first = normalize(args.x, args.norm._replace(weight=args.x_weight))
        branch = first + normalize(args.other, args.norm._replace(weight=args.other_weight))
    total = args.residual + normalize(branch, args.norm)
    return (total if args.scale is None else total * args.scale.reshape(())).contiguous()
