"""The figures of docs/performance.md, in one run on one 80 GB GPU. Usage: python benchmarks/targets.py [CASE ...]"""

import sys

from tabulate import tabulate

from tensorcast.bench.compare import Case, compare, show_results
from tensorcast.bench.norm import WIDTHS, compare_norm

JOBS = {
    "decode": (Case("Qwen/Qwen3-8B"), ["eager", "inductor", "tuned"]),
    "batch": (Case("Qwen/Qwen3-8B", batch=32), ["eager", "inductor"]),
    "prefill": (Case("Qwen/Qwen3-8B", tokens=2048, context=0), ["eager", "inductor"]),
    "small": (Case("Qwen/Qwen3-0.6B"), ["eager", "inductor", "tuned"]),
    "fp8": (Case("Qwen/Qwen3-8B", quant="fp8_w8a16"), []),
}


def main() -> None:
    wanted = sys.argv[1:] or [*JOBS, "norm"]
    for result in compare([JOBS[name] for name in wanted if name != "norm"]):
        print(show_results(result), end="\n\n", flush=True)
    if "norm" in wanted:
        print(tabulate(map(compare_norm, WIDTHS), "keys", floatfmt=".3g"))


if __name__ == "__main__":
    main()
