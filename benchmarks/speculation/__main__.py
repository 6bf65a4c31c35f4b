"""Measures speculative decoding against its targets.

Usage: python -m benchmarks.speculation speed [--methods ngram dflash] [--batches 1 32] [--tiny]
       python -m benchmarks.speculation acceptance [--tiny]

`speed` needs one idle 80 GB GPU. It runs Qwen3-8B with random weights, so it FORCES the acceptance, and the text means
nothing. Each method has a process. They compile side by side, and are then timed in turn. A missed target fails it.

`acceptance` downloads SmolLM2, and runs on the GPU if there is one. It fails if speculation changes a text.

`--tiny` runs small models with random weights on the CPU, where the figures mean nothing.
"""

import argparse
import sys

from benchmarks.speculation import acceptance, speed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["speed", "acceptance"])
    parser.add_argument("--methods", nargs="+", choices=speed.METHODS, default=speed.METHODS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32], help="at which nothing is accepted")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(argv)
    if args.mode == "acceptance":
        return 0 if acceptance.run(args.tiny) else 1
    return 0 if speed.run(list(dict.fromkeys(args.methods)), args.batches, args.tiny) else 1


if __name__ == "__main__":
    sys.exit(main())
