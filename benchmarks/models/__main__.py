"""Measures models with random bf16 weights through `generate`, on one idle H100.

Usage: python -m benchmarks.models sweep|targets [MODEL ...] [--timeout SECONDS] [--no-inductor] [--tiny]

    sweep     a few layers of each of the most used families: a check against eager, and decode over its floor
    targets   five whole models: agreement with fp32, decode at batches of 1 and 32, and a prefill of 4,096 tokens

Decode follows a prompt of 1,024 tokens. Its floor is the time to move the weights that it reads, the live KV cache and
the recurrent states at 3.05 TB/s. Models compile side by side in processes, and are timed one at a time. One that is
not ready within the timeout fails. `--tiny` runs small models on the CPU, where the times mean nothing.

The command fails if a model crashes, is wrong or misses its target.
"""

import argparse
import os
import sys

import torch

from benchmarks.models import sweep, targets
from benchmarks.models.families import FAMILIES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=["sweep", "targets"])
    parser.add_argument("names", nargs="*", metavar="MODEL")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each wave of processes")
    parser.add_argument("--no-inductor", action="store_true", help="compare the prefill only with eager's")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_intermixed_args()
    known = FAMILIES if args.suite == "sweep" else targets.TARGETS
    if not set(args.names) <= set(known):
        parser.error(f"the models are {', '.join(known)}")
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU; --tiny runs without one")

    # The processes share the cores, so none starts a pool of its own.
    os.environ |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if args.suite == "sweep":
        return sweep.main(args.names, args.tiny, args.timeout)
    return targets.main(args.names, args.tiny, args.timeout, not args.no_inductor)


if __name__ == "__main__":
    sys.exit(main())
