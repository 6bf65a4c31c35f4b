"""Checks and times the delta rule's kernels at the shapes of a table of vLLM's times, and compares the medians.

Usage: python -m benchmarks.delta_rule TABLE [--rows N] [--save FILE]

TABLE is a delta_rule.csv, which docs/cost-model.md describes. Like its rows, a call is replayed from a CUDA graph
without flushing L2. Ours are the engine's calls: they also compute the gates and the L2 norms, and a prefill includes
the launch for the step's decodes, of which it has none. The chunked scan is also timed as a plain batch.

The command fails if a result is wrong, or if a median time is above vLLM's.
"""

import argparse
import csv
import itertools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor

from tensorcast._compat.fx_nodes import OpOverload
from tensorcast._compat.triton import compile_without_launch
from tensorcast.config.hardware import name_of_card
from tensorcast.kernels.gpu import gpu_of, launching_for
from tensorcast.kernels.registry import kernels_of
from tensorcast.ops.recurrent_conv import ConvArgs, PagedConvArgs, apply_conv, paged_causal_conv
from tensorcast.ops.recurrent_delta import (
    DeltaRuleArgs,
    PagedDeltaRuleArgs,
    apply_delta_rule,
    gated_delta_rule,
    paged_gated_delta_rule,
)
from tensorcast.tools.bench import samples
from tensorcast.tools.bench.recurrent_calls import Draw, Heads, Step, conv_call, delta_rule_call
from tensorcast.tools.bench.timing import time_in_graph
from tensorcast.tools.verify.errors import relative_error

CHECKED_TOKENS = 512  # of the last sequence; its state is checked too if it has no more
GRAPH_US = 200  # shorter calls are repeated in their graph, to about this time

Args = PagedConvArgs[Tensor] | PagedDeltaRuleArgs[Tensor] | DeltaRuleArgs[Tensor]


class Case(NamedTuple):
    kernel: str  # "conv", "scan" or "plain scan"
    phase: str
    batch: int
    tokens: int
    heads: Heads
    width: int
    their_us: float


def read_cases(table: Path, gpu: str, rows: int) -> list[Case]:
    """Return about this many of vLLM's rows for each kernel, evenly spread over their times."""
    cases = []
    with table.open(newline="") as file:
        for row in csv.DictReader(file):
            if row["gpu"] == gpu and row["source"].startswith("vllm"):
                heads = Heads(*(int(row[name]) for name in ("num_v_heads", "num_k_heads", "head_k_dim", "head_v_dim")))
                kernel = "conv" if "conv" in row["kernel"] else "scan"
                phase = "prefill" if row["phase"] == "context" else "decode"
                sizes = int(row["batch_size"]), int(row["seq_len"]), heads, int(row["d_conv"])
                cases.append(Case(kernel, phase, *sizes, float(row["latency_us"])))
    cases += [case._replace(kernel="plain scan") for case in cases if case[:2] == ("scan", "prefill")]
    cases.sort(key=lambda case: (case.kernel, case.phase, case.their_us))
    chosen = []
    for _, group in itertools.groupby(cases, lambda case: case[:2]):
        members = list(group)
        stride = max(len(members) // rows, 1)
        chosen += members[stride // 2 :: stride]
    return chosen


def _map_tokens(group: tuple, change: Callable[[Tensor], Tensor]) -> tuple:
    """Change those tensors of some inputs that have an axis of tokens."""
    return group._make(change(x) if isinstance(x, Tensor) and x.ndim > 2 else x for x in group)


def build(case: Case, draw: Draw) -> tuple[OpOverload, Args]:
    step = Step.of(case.batch, case.tokens)
    if case.kernel == "conv":
        return paged_causal_conv, conv_call(draw, step, case.heads.channels, case.width)
    args = delta_rule_call(draw, step, case.heads)
    if case.kernel == "scan":
        return paged_gated_delta_rule, args
    batched = (_map_tokens(group, lambda x: x[0].unflatten(0, (case.batch, -1))) for group in (args.inputs, args.decay))
    return gated_delta_rule, DeltaRuleArgs(*batched, args.state[1:])


def _launcher(op: OpOverload) -> Callable[..., object]:
    return next(kernel.run for kernel in kernels_of(op) if kernel.is_builtin)


def error_of(case: Case, op: OpOverload, args: Args) -> float:
    """Run the kernel, and return the error of the last sequence against the body in fp64. Up to 1 passes."""

    def checked(x: Tensor) -> Tensor:
        return x.flatten(0, 1)[None, -case.tokens :][:, :CHECKED_TOKENS].double()

    inputs = _map_tokens(args.inputs, checked)
    initial = (args.initial if isinstance(args, DeltaRuleArgs) else args.state)[-1:].double()
    if isinstance(args, PagedConvArgs):
        expected, expected_state = apply_conv(ConvArgs(inputs, initial))
    else:
        expected, expected_state = apply_delta_rule(DeltaRuleArgs(inputs, _map_tokens(args.decay, checked), initial))
    result = _launcher(op)(*args.flat())
    found, state = result if isinstance(args, DeltaRuleArgs) else (result, args.state)
    # A head's result may nearly cancel, so the error is set against the results of all heads.
    error = relative_error(checked(found).flatten(2), expected.flatten(2), torch.bfloat16)
    if case.tokens > CHECKED_TOKENS:
        return error if state[-1].isfinite().all() else torch.inf
    return max(error, relative_error(state[-1:].flatten(2), expected_state.flatten(2), torch.bfloat16))


def _compile(case: Case) -> None:
    """Leave a case's kernels in Triton's cache on disk. Its tensors take no memory here."""
    op, args = build(case, lambda *shape: torch.empty(shape, dtype=torch.bfloat16, device="meta"))
    gpu = gpu_of(torch.empty(0, device="cuda"))
    with launching_for(gpu, lambda launch: compile_without_launch(launch.kernel, launch.args, launch.settings)):
        _launcher(op)(*args.flat())


def measure(case: Case) -> tuple[float, float]:
    """Return a case's error, and its time in microseconds."""
    op, args = build(case, samples.draw)
    error = error_of(case, op, args)
    run = _launcher(op)
    repeats = min(max(int(GRAPH_US / case.their_us), 1), 20)

    def work() -> None:
        for _ in range(repeats):
            run(*args.flat())

    return error, time_in_graph(work) / repeats * 1e6


def summary(results: Sequence[tuple[Case, float, float]]) -> Iterator[list[object]]:
    """Yield for each kernel its rows, its worst error, and the quartiles of its time over vLLM's."""
    for name, group in itertools.groupby(results, lambda result: " ".join(result[0][:2])):
        members = list(group)
        ratios = sorted(our_us / case.their_us for case, _, our_us in members)
        quartiles = ratios[len(ratios) // 4], statistics.median(ratios), ratios[len(ratios) * 3 // 4]
        yield [name, len(members), max(error for _, error, _ in members), *quartiles, ratios[-1]]


def main(table: Path, rows: int, save: Path | None) -> int:
    cases = read_cases(table, name_of_card(torch.cuda.get_device_name()) or "", rows)
    if not cases:
        raise SystemExit(f"{table} has no rows of vLLM on this GPU")
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 15)) as pool:
        pool.map(_compile, cases, chunksize=2)
    torch.manual_seed(0)
    results = []
    for case in cases:
        results.append((case, *measure(case)))
        if case.their_us > GRAPH_US:
            torch.cuda.empty_cache()
    if save:
        lines = [[*case[:4], *case.heads, case.their_us, our_us, error] for case, error, our_us in results]
        with save.open("w", newline="") as file:
            csv.writer(file).writerows([[*Case._fields[:4], *Heads._fields, "their_us", "our_us", "error"], *lines])
    lines = list(summary(results))
    print(
        tabulate(lines, ["kernel", "rows", "error", "25%", "median of ours / vLLM's", "75%", "worst"], floatfmt=".2f")
    )
    return int(any(error > 1 or median > 1 for _, _, error, _, median, _, _ in lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--rows", type=int, default=25, metavar="N", help="for each kernel")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write each row's times")
    sys.exit(main(**vars(parser.parse_args())))
