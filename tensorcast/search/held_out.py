"""Holds some samples out of calibration. GPTQ fits its own samples best, so those would flatter it."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from tensorcast.calibration.api import tokens_needed
from tensorcast.calibration.samples import Batch
from tensorcast.utils.errors import TensorcastError

PARTS = 4  # one sample in so many is held out
MAX_HELD_OUT = 32  # each takes a backward pass


def tokens_needed_to_search(model: nn.Module) -> int:
    """Return the fewest tokens that leave enough to calibrate on. The model may be on the meta device."""
    return PARTS * math.ceil(tokens_needed(model) / (PARTS - 1))


def _is_text(batch: Batch) -> bool:
    if batch.kwargs or len(batch.args) != 1 or not isinstance(batch.args[0], Tensor):
        return False
    return batch.args[0].ndim == 2 and not batch.args[0].is_floating_point()


def _windows(model: nn.Module, batches: Sequence[Batch]) -> list[Batch]:
    """Return each row of token ids as a call. A few long rows are cut, so that the right share can be held out."""
    rows = [row for batch in batches for row in batch.args[0]]
    given, needed = sum(map(len, rows)), tokens_needed_to_search(model)
    if given < needed:
        raise TensorcastError(
            f"the search needs at least {needed:,} tokens for this model, as it holds some out of calibration, and "
            f"the samples have {given:,}; {32 * needed:,} or more give better results"
        )
    if len(rows) < PARTS:
        rows = [part for row in rows for part in row[: len(row) // PARTS * PARTS].chunk(PARTS)]
    return [Batch((row[None],), {}) for row in rows]


def _parts(batch: Batch) -> list[Batch]:
    """Cut one call along the first axis of its tensors."""
    sizes = {len(value) if value.ndim else 1 for value in batch.tensors}
    values = [*batch.args, *batch.kwargs.values()]
    if len(sizes) > 1 or min(sizes) < 2 or sum(isinstance(value, Tensor) for value in values) < len(batch.tensors):
        raise TensorcastError("the search needs at least two samples, as it holds some out of calibration")
    count = min(PARTS, *sizes)

    def part(index: int) -> Batch:
        cut = [value.tensor_split(count)[index] if isinstance(value, Tensor) else value for value in values]
        return Batch(tuple(cut[: len(batch.args)]), dict(zip(batch.kwargs, cut[len(batch.args) :], strict=True)))

    return [part(index) for index in range(count)]


def hold_out(model: nn.Module, batches: Sequence[Batch]) -> tuple[list[object], list[Batch]]:
    """Return the samples to calibrate on, and the calls to measure on, which are spread evenly over the samples."""
    if all(map(_is_text, batches)):
        batches = _windows(model, batches)
    elif len(batches) == 1:
        batches = _parts(batches[0])
    count = min(max(len(batches) // PARTS, 1), MAX_HELD_OUT)
    held = [(index + 1) * len(batches) // count - 1 for index in range(count)]
    # Calibration batches rows of token ids again, and takes any other call as it is.
    fitted: list[object] = [
        batch.args if _is_text(batch) else batch for index, batch in enumerate(batches) if index not in held
    ]
    return fitted, [batches[index] for index in held]
