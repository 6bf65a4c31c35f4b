"""Measures how long estimates and plans keep a user waiting, for docs/estimates.md and docs/planning.md.

Usage: python -m benchmarks.waits [estimate | plan]

Run it on an idle machine. Each line gives the seconds that passed, the CPU seconds, and the peak memory.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tensorcast as tc
from tensorcast.hf.catalog import look_up

IMPORTS = "import torch._dynamo; from transformers import Qwen3Model"
WORKLOAD = "--input-len 1024 --output-len 256 --hardware h100"
SPLIT = f"{WORKLOAD} --engine sglang --disaggregate"
# The second command for a model finds the trace that the first one cached.
COMMANDS = [
    "estimate Qwen3-32B --hardware h100 --batch 32 --context 4096",
    "estimate Qwen3-32B --hardware h200 --context 40000",
    "estimate DeepSeek-V3.1 --hardware h100 --batch 32 --context 4096",
    "estimate DeepSeek-V3.1 --hardware h200 --context 40000",
    "estimate {deep_model} --hardware h100 --batch 32 --context 40000",
    f"plan Qwen3-32B --gpus 8 {WORKLOAD} --max-tpot-ms 50",
    f"plan Qwen3-32B --gpus 8 {WORKLOAD} --max-tpot-ms 200",
    f"plan DeepSeek-V3.1 --gpus 64 {WORKLOAD} --max-tpot-ms 50",
    f"plan DeepSeek-V3.1 --gpus 64 {WORKLOAD} --max-tpot-ms 200",
    f"plan DeepSeek-V3.1 --gpus 64 {SPLIT} --max-tpot-ms 50",
    f"plan DeepSeek-V3.1 --gpus 64 {SPLIT} --max-tpot-ms 200",
]


def time_process(label: str, *args: str) -> None:
    """Run Python with these arguments in a new process, and print what it took."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *args], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"{label} failed")
    cpu_seconds = usage.ru_utime + usage.ru_stime
    print(f"{label}: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


def seconds_within_a_process(model: str) -> float:
    """Return the median time of an estimate whose trace is cached, over several sizes and GPUs."""
    times = []
    for batch, gpu in enumerate(("h100", "h200", "a100", "b200") * 5, 1):
        start = time.perf_counter()
        estimate = tc.estimate_step(model, batch=batch, context=999 * batch, hardware=gpu)
        assert estimate.latency_s and estimate.memory  # both are computed when they are read
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(only: str = "") -> None:
    time_process("importing torch and transformers", "-c", IMPORTS)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORCAST_CACHE_DIR"] = folder
        deep_model = Path(folder, "640-layers.json")
        deep_model.write_text(json.dumps((look_up("Qwen3-32B") or {}) | {"num_hidden_layers": 640}))
        for command in COMMANDS:
            if command.startswith(only):
                words = [word.format(deep_model=deep_model) for word in command.split()]
                time_process(command, "-m", "tensorcast", *words)
        if only != "plan":
            for model in "Qwen3-32B", "DeepSeek-V3.1", str(deep_model):
                print(f"{Path(model).name} within a process: {seconds_within_a_process(model) * 1e3:.2f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:2])
