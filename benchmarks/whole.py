"""Tokens per second of a whole prepared model with random weights, in bf16 and then at four bits."""

import time

import torch

import tensorcast as tc
from tensorcast.bench.contenders import Case, Step
from tensorcast.bench.timing import time_calls
from tensorcast.models.configs import build_model, find_config

PROMPT, NEW = 128, 128


@torch.no_grad()
def main(name: str) -> None:
    """The step is at context 1,024. `generate` is transformers' loop, with its prefill, for one sequence."""
    torch.manual_seed(0)
    model = build_model(find_config(name), "cuda").requires_grad_(False)
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")
    for quant in None, "w4a16":
        tc.prepare(model, quant=quant)
        step = Step(model, Case(name))
        call = step.through(model)
        if not torch.from_numpy(step.logits(call)).isfinite().all():
            raise SystemExit("the logits are not finite")
        seconds = min(time_calls(call, step.reset) for _ in range(2))
        for _ in range(2):  # the first compiles
            start = time.perf_counter()
            model.generate(prompt, do_sample=False, min_new_tokens=NEW, max_new_tokens=NEW).cpu()
            rate = NEW / (time.perf_counter() - start)
        held = torch.cuda.memory_allocated() / 1e9
        print(f"{name} {quant}: step {1 / seconds:.0f} tokens/s, generate {rate:.0f}, {held:.1f} GB", flush=True)
