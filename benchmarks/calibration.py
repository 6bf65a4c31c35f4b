"""Times `calibrate_model` on a few layers of a model's shapes, with random weights and tokens, and multiplies it out.

Usage: python -m benchmarks.calibration          Qwen3-8B's shapes and 128 x 2,048 tokens, on this GPU
       python -m benchmarks.calibration --tiny   a tiny model on the CPU, which only shows that the script runs

The model is in host memory, as one that is larger than the GPU would be. The last layer's steps give the time of a
layer, and the time outside the steps is multiplied out too. Tracing counts once, as it visits one layer of each kind.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest import mock

import torch
from transformers import PreTrainedConfig

from tensorcast.calibration import api
from tensorcast.calibration.journal import Journal
from tensorcast.hf.compiled_forward import Prepared
from tensorcast.hf.configs import build_model, find_config

TINY = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_attention_heads": 4, "vocab_size": 128}


class Timing(NamedTuple):
    layers: int
    total_s: float
    tracing_s: float
    steps_s: dict[str, list[float]]  # the time of each step of each pass
    peak_bytes: int  # that torch has reserved on the GPU

    def layer_s(self, name: str) -> float:
        """Return the last layer's time in one pass. The first layer also pays for warming up."""
        steps = self.steps_s[name]
        return sum(steps[-len(steps) // self.layers :])

    @property
    def other_s(self) -> float:
        return self.total_s - self.tracing_s - sum(map(sum, self.steps_s.values()))

    def projected_s(self, layers: int) -> float:
        each = sum(map(self.layer_s, self.steps_s)) + self.other_s / self.layers
        return self.total_s + (layers - self.layers) * each


def measure(config: PreTrainedConfig, shape: tuple[int, int], quant: str, method: str, device: str) -> Timing:
    torch.manual_seed(0)
    model = build_model(config, device).cpu()
    ids = torch.randint(config.vocab_size, shape)
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(owner: object, name: str, label: Callable[..., str]) -> AbstractContextManager[object]:
        function = getattr(owner, name)

        def call(*args: object) -> object:
            start = time.perf_counter()
            result = function(*args)  # a step ends with a copy to the host, which waits for the GPU
            seconds[label(*args)].append(time.perf_counter() - start)
            return result

        return mock.patch.object(owner, name, call)

    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with (
        timed(Journal, "step", lambda _, name, __: name.rpartition("-")[0]),
        timed(api, "trace_batches", lambda *_: "tracing"),
        timed(Prepared, "find_transforms", lambda *_: "tracing"),
    ):
        start = time.perf_counter()
        api.calibrate_model(model, ids, quant, method, device=device)
        total_s = time.perf_counter() - start
    peak_bytes = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    return Timing(config.num_hidden_layers, total_s, sum(seconds.pop("tracing")), seconds, peak_bytes)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="Qwen/Qwen3-8B")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--quant", default="w4a16")
    parser.add_argument("--method", default="gptq")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(arguments)
    all_layers = find_config(options.model).num_hidden_layers
    config = find_config(options.model, options.layers)
    if options.tiny:
        config.update(TINY | {"num_key_value_heads": 2})
    elif not torch.cuda.is_available():
        parser.error("this needs a GPU; --tiny runs on a CPU")
    shape, device = ((4, 64), "cpu") if options.tiny else ((128, 2048), "cuda")
    timing = measure(config, shape, options.quant, options.method, device)
    where = "a CPU, with tiny sizes" if options.tiny else torch.cuda.get_device_name()
    print(f"{options.model}, {options.quant}, {options.method}, {shape[0]} x {shape[1]:,} tokens, on {where}")
    print(f"{timing.layers} layers: {timing.total_s:.1f} s")
    print(f"tracing: {timing.tracing_s:.1f} s; other work outside the steps: {timing.other_s:.1f} s")
    for name, steps in timing.steps_s.items():
        print(f"{name}: {timing.layer_s(name):.2f} s for a layer; steps", *(f"{seconds:.2f}" for seconds in steps))
    print(f"{all_layers} layers, multiplied out: {timing.projected_s(all_layers) / 60:.1f} min")
    if not options.tiny:
        print(f"peak GPU memory reserved: {timing.peak_bytes / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
