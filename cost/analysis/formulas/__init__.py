"""The built-in cost formulas. Each gives an op's `Work` as sympy expressions. FLOPs count matrix products only.

Importing this package attaches them to the op records with `register_cost`.
"""

from tensorcast.cost.analysis.formulas import (
    attention,
    collectives,
    experts,
    linear,
    matmul,
    memory_bound,
    recurrent,
    sparse,
)

__all__ = ["attention", "collectives", "experts", "linear", "matmul", "memory_bound", "recurrent", "sparse"]
