"""Measures what HTTP with streaming costs beside the engine's own loop.

Usage: python -m benchmarks.server 8b|32b|cpu-time [--cycles N] [--tiny]

    8b, 32b    the served loads of Llama-3.1-8B or of Qwen3-32B in FP8, on one idle 80 GB GPU, with random weights
    cpu-time   the server's CPU time for a token, with 128 streams at 6,000 tokens a second; it needs no GPU

A load must reach 97% of the engine's own rate, and a lone request's first token may come 5 ms later. On an H100, `8b`
should take about 5 minutes and `32b` about 3. `--tiny` runs a small model on the CPU, where the figures mean nothing.
"""

import argparse
import faulthandler
import sys

from benchmarks.server.client import CYCLES

TIMEOUT_S = 570


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["8b", "32b", "cpu-time"])
    parser.add_argument("--cycles", type=int, default=CYCLES, help="that are timed in each load")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    faulthandler.dump_traceback_later(TIMEOUT_S, exit=True)
    if args.case == "cpu-time":
        from benchmarks.server.paced import measure_cpu_time

        measure_cpu_time()
        return 0

    import torch

    from benchmarks.engine.bench import LARGE_SERVED, LLAMA
    from benchmarks.server.loads import measure_loads

    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs without one")
    return measure_loads(LLAMA if args.case == "8b" else LARGE_SERVED, args.cycles, args.tiny)


if __name__ == "__main__":
    sys.exit(main())
