"""The cost graph: a graph's work as serializable data, with sizes as symbolic expressions.

It stores each unique block of ops once, and the order in which the blocks run. Every size is a term: an index into
`expressions`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorcast.cost.model.events import BlockCall
from tensorcast.cost.model.expressions import ExprProgram, Term
from tensorcast.cost.model.work import KernelCall, Work


class CostOp(NamedTuple):
    name: str
    category: str  # from the op's traits, such as "attention"
    absorbed: tuple[str, ...]  # the ops that were fused into it
    work: Work
    waits_for: tuple[int, ...]  # the indices in its block of the collectives whose results it needs

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "CostOp":
        name, category, absorbed, work_fields, waits_for = fields
        work = Work(*work_fields)
        calls = tuple(map(KernelCall._make, work.calls))
        return cls(name, category, tuple(absorbed), work._replace(calls=calls), tuple(waits_for))


class ResidentTensor(NamedTuple):
    """Memory that exists before the graph runs."""

    kind: str  # "weights", "kv_cache" or "activations"
    source: int | str  # the index of a graph input, or a label for a sum of tensors
    size: Term
    transform: object = None  # for a graph input: how it is quantized or sharded


class CostGraph(NamedTuple):
    expressions: ExprProgram
    blocks: Sequence[Sequence[CostOp]]
    calls: Sequence[BlockCall]
    resident: Sequence[ResidentTensor]
    returned_cache: Term  # bytes of keys and values that a call allocates and returns
    peak: Term  # bytes of activations
    outputs: Term  # bytes of everything that a call allocates and returns
    emulated_tensor_cores: Sequence[str]  # those that other engines use for some GEMM, where our kernels use bf16
    notes: Sequence[str]
    own_engine_notes: Sequence[str]  # further notes for estimates of tensorcast's own engine
    fallback_notes: Sequence[str]  # name the ops that it would run without a kernel, which makes its time too low

    @property
    def ops(self) -> list[CostOp]:
        """The ops of all blocks, each block once."""
        return [op for block in self.blocks for op in block]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "CostGraph":
        expressions, blocks, calls, resident, *rest = fields
        return cls(
            expressions,
            [list(map(CostOp.from_json, block)) for block in blocks],
            list(map(BlockCall._make, calls)),
            list(map(ResidentTensor._make, resident)),
            *rest,
        )
