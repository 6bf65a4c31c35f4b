"""Splits a recurrent op's tokens into launches: one for a batch, or one each for a step's decodes and prefills."""

from typing import NamedTuple

from torch import Tensor

from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.ops.paged import PREFILL_MULTIPLE, run_length
from tensorcast.ops.recurrent import Sequences


class SequenceGroup(NamedTuple):
    """The sequences of one launch. kernels/triton/sequences.py finds them on the device."""

    kind: str  # "batch", "decodes", "runs" or "prefills"
    sequences: int  # the most that there could be
    tokens: int  # of each sequence, but of all prefills together
    indices: tuple[Tensor | None, ...] = (None,) * len(Sequences._fields)

    @property
    def arguments(self) -> tuple[object, ...]:
        """Return the kernel's arguments, which make a `Batch`."""
        return *self.indices, self.sequences, self.tokens

    @property
    def constants(self) -> dict[str, object]:
        prefills = max(next_power_of_2(self.sequences), PREFILL_MULTIPLE) if self.kind == "prefills" else 0
        return {"KIND": self.kind, "PREFILLS": prefills}

    @property
    def is_counted_on_device(self) -> bool:
        return self.indices[-1] is not None and self.kind != "runs"

    def chunks(self, size: int) -> int:
        """Return how many chunks of tokens the sequences could have, as `first_chunk` numbers them."""
        if self.kind == "prefills":
            return self.tokens // size + self.sequences
        return self.sequences * cdiv(self.tokens, size)


def batch_of(x: Tensor) -> list[SequenceGroup]:
    """Return the launch for x [batch, tokens, ...]."""
    return [SequenceGroup("batch", x.shape[0], x.shape[1])]


def step_of(x: Tensor, sequences: Sequences[Tensor], slots: int) -> list[SequenceGroup]:
    """Return the launches for an engine step's row x [1, tokens, ...]."""
    tokens = x.shape[1]
    indices = tuple(index.contiguous() for index in sequences)
    prefills = sequences.query_start_loc.shape[0] - 2
    run = run_length.get()
    if run > 1:
        return [SequenceGroup("runs", cdiv(tokens, run), run, indices)]
    if not prefills:
        return [SequenceGroup("decodes", tokens, 1, (*indices[:-1], None))]
    # Beside prefills, each decode has a state slot of its own.
    return [
        SequenceGroup("decodes", min(tokens, slots), 1, indices),
        SequenceGroup("prefills", prefills, tokens, indices),
    ]
