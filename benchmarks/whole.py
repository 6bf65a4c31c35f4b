"""Tokens per second of a whole prepared model with random weights, in bf16 and then at four bits."""

import time

import torch

import tensorcast as tc
from tensorcast.bench.contenders import Case, Step
from tensorcast.models.configs import build_model, find_config

TOKENS = 256


def tokens_per_second(model: torch.nn.Module, name: str) -> float:
    """A greedy loop for one sequence from context 1,024, with its host time. The first run compiles and records."""
    step = Step(model, Case(name))
    for count in 4, TOKENS:
        step.reset()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            logits = step.through(model)()
            step.ids.copy_(logits.argmax(-1))
        if not logits.isfinite().all():
            raise SystemExit("the logits are not finite")
    return TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def main(name: str) -> None:
    torch.manual_seed(0)
    model = build_model(find_config(name), "cuda").requires_grad_(False)
    for quant in None, "w4a16":
        rate = tokens_per_second(tc.prepare(model, quant=quant), name)
        print(f"{name} {quant}: {rate:.0f} tokens/s, {torch.cuda.memory_allocated() / 1e9:.1f} GB held", flush=True)
