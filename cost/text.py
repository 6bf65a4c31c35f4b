"""An estimate as text: its summary and its table."""

import math
from typing import TYPE_CHECKING

from tabulate import tabulate

from tensorcast.cost.formatting import show_bytes, show_seconds
from tensorcast.cost.model.memory import Memory
from tensorcast.utils.errors import require_choice

if TYPE_CHECKING:
    from tensorcast.cost.model.estimate import Estimate

NO_STEPS = (
    "Incomplete: no call ran in a graph of the cost target, so nothing is estimated. Call the compiled model inside "
    "the Runtime; if Dynamo skips it, TORCH_LOGS=graph_breaks shows why."
)
COLUMNS = {
    "calls": "right",
    "total": "right",
    "average": "right",
    "share": "right",
    "GFLOP": "right",
    "moved": "right",
    "bound": "left",
    "absorbed": "left",
}
ABSORBED_WIDTH = 44
FEWEST_BITS_PERCENT = 25  # no format has less than a quarter of bf16's bits


def _what_would_fit(memory: Memory, smaller_sizes: list[str]) -> str:
    """List the changes that would make a step fit. The number of GPUs assumes an even split, so it is a lower bound."""
    room = memory.capacity - memory.reserve.runtime - memory.reserve.nccl  # a split leaves these on every GPU
    if room <= 0:
        return "Nothing would fit, as the CUDA runtime and NCCL leave no room."
    divisible = memory.used + memory.reserve.cuda_graphs + memory.reserve.cache_padding
    changes = list(smaller_sizes)
    bits_percent = 100 * (room - divisible + memory.weights) // max(memory.weights, 1)
    if bits_percent >= FEWEST_BITS_PERCENT:
        changes.append(f"weights in {bits_percent}% of their bits")
    changes.append(f"a split over at least {math.ceil(divisible / room)} times as many GPUs")
    return f"What would fit: {', or '.join(changes)}."


def _time_line(estimate: "Estimate", gpu: str) -> str:
    carried_over = estimate.carried_over
    source = f"measured on the {gpu}" if carried_over < 0.005 else f"carried over for {carried_over:.0%} of the time"
    return (
        f"Time    {show_seconds(estimate.latency_s)}, give or take {estimate.expected_error:.0%} "
        f"(parameters {source}); the roofline is {show_seconds(estimate.roofline_s)}"
    )


def _verdict_lines(estimate: "Estimate", gpu: str) -> list[str]:
    memory = estimate.memory
    lines = [f"{memory._verdict(gpu)} ({memory._parts()})"]
    if memory.needed > memory.capacity:
        lines.append(f"        {_what_would_fit(memory, estimate._sizes_that_fit())}")
    lines.append(_time_line(estimate, gpu))
    if estimate.latency_s:
        slowest = estimate.ops[0]
        share = slowest.latency_s / estimate.latency_s
        lines.append(f"Limit   {slowest.bound}: {slowest.name} takes {share:.0%} of the time")
    for number, stage in enumerate(estimate.stages):
        layers = f"layers {stage.layers[0]} to {stage.layers[-1]}"
        lines.append(f"Stage {number} {layers}: {show_seconds(stage.latency_s)}, {show_bytes(stage.memory.needed)}")
    return lines


def summary(estimate: "Estimate") -> str:
    if estimate.hardware is None or not estimate._steps:
        lines = [NO_STEPS]
    else:
        lines = _verdict_lines(estimate, estimate.hardware.name)
    if estimate.unknown_ops:
        lines.append(f"Incomplete: no formula for {', '.join(estimate.unknown_ops)}")
    if estimate.unpriced_ops:
        lines.append(f"Incomplete: no cost for {', '.join(estimate.unpriced_ops)}")
    return "\n".join([*lines, *estimate.notes])


def table(estimate: "Estimate", by: str) -> str:
    require_choice("grouping", by, ("op", "module"))
    total_s = estimate.latency_s or 1.0
    rows = [
        (
            op.name,
            op.calls,
            show_seconds(op.latency_s),
            show_seconds(op.latency_s / op.calls),
            f"{op.latency_s / total_s:.1%}",
            f"{op.flops / 1e9:.2f}",
            show_bytes(op.bytes),
            op.bound,
            ", ".join(op.absorbed),
        )
        for op in (estimate.ops if by == "op" else estimate.modules)
    ]
    headers = [by, *COLUMNS]
    if not rows:  # tabulate cannot align or wrap an empty table
        return tabulate(rows, headers, disable_numparse=True)
    widths = [ABSORBED_WIDTH if header == "absorbed" else None for header in headers]
    return tabulate(rows, headers, disable_numparse=True, colalign=["left", *COLUMNS.values()], maxcolwidths=widths)
