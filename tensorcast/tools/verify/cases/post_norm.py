"""Test inputs for the end of a post-norm block."""

from collections.abc import Iterator

from torch import Tensor

from tensorcast.ops.post_norm import PostNormArgs, post_norm
from tensorcast.tools.verify.cases.source import Source, cases_for


@cases_for(post_norm)
def _post_norm(draw: Source) -> Iterator[PostNormArgs[Tensor]]:
    for tokens, width, style in (1, 2816, "gemma"), (5, 200, "llama"), (3, 64, "unweighted"), (0, 64, "llama"):
        x, other = draw(2, tokens, 2 * width, std=3).chunk(2, -1)
        args = PostNormArgs(x, draw(2, tokens, width), draw.norm(width, style))
        yield args
        x_weight, other_weight = (draw.norm(width, style).weight for _ in range(2))
        yield args.replace(other=other, x_weight=x_weight, other_weight=other_weight, scale=draw(1))
