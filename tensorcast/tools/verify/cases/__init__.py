"""Seeded test inputs for our ops, in any compute dtype and format. Importing this package registers them."""

from tensorcast.tools.verify.cases import (
    attention,
    diffusion,
    experts,
    linears,
    post_norm,
    recurrent,
    rope,
    rows,
    sparse,
)
from tensorcast.tools.verify.cases.source import Source

__all__ = ["Source", "attention", "diffusion", "experts", "linears", "post_norm", "recurrent", "rope", "rows", "sparse"]
