"""The models, and the harness that runs one through `generate` or `Engine` and checks its outputs."""

import gc
import itertools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from transformers import PreTrainedModel

import tensorcast as tc
from tensorcast.engine import models
from tensorcast.engine.kept import kept_state
from tensorcast.engine.model_runner import ModelRunner
from tensorcast.hf.configs import build_model, find_config

OnToken = Callable[[int, int, bool], object]


class Model(NamedTuple):
    name: str
    quant: str | tc.QuantConfig | None = None


SMALL = Model("Qwen/Qwen3-0.6B")
LLAMA = Model("meta-llama/Llama-3.1-8B")
LARGE = Model("Qwen/Qwen3-32B", "fp8")
LARGE_SERVED = Model("Qwen/Qwen3-32B", tc.QuantConfig("fp8", kv_cache="fp8"))
EXPERTS = Model("Qwen/Qwen3-30B-A3B", "w4a16")
SAMPLING = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.5}
TINY_SIZES = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "vocab_size": 512}
TINY_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
RUNS = 5
# Quantization changes a deep model with random weights a lot. Unrelated outputs have a correlation of 0 and a gap of 1.
MIN_CORRELATION = {"exact": 0.9, "quantized": 0.25}
MAX_GAP = {"exact": 0.1, "quantized": 0.5}


def now() -> float:
    """Return the time once the GPU is idle."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def median_seconds(call: Callable[[], object], count: int, reset: Callable[[], object] = lambda: None) -> float:
    """Return the median time of a call, in runs of `count` calls without a pause."""
    runs = []
    for _ in range(RUNS):
        reset()
        start = now()
        for _ in range(count):
            call()
        runs.append((now() - start) / count)
    return statistics.median(runs)


class Bench:
    """One case's model, its checks and its verdict."""

    def __init__(self, spec: Model, through: Sequence[str], tiny: bool, layers: int | None = None) -> None:
        self.spec = spec
        self.through = through
        self.tiny = tiny
        self.is_right = True
        self.is_fast = True
        self.engine: tc.Engine | None = None
        self._random = random.Random(0)
        self._kind = "quantized" if spec.quant else "exact"
        self._outputs: list[tuple[list[int], list[int]]] = []  # greedy ones that have yet to be checked
        config = find_config(spec.name, 2 if tiny else layers)
        if tiny:
            config.update(TINY_SIZES | {"dtype": torch.float32, "bos_token_id": None, "eos_token_id": None})
            config.update({"num_experts": 16} if hasattr(config, "num_experts") else {})
        torch.manual_seed(0)
        self.model: PreTrainedModel = build_model(config, "cpu" if tiny else "cuda").requires_grad_(False)
        self.model.generation_config.eos_token_id = self.model.config.eos_token_id = None
        self._text = self.prompt(256)

    def scaled(self, count: int) -> int:
        return max(count // 32, min(count, 3)) if self.tiny else count

    def prompt(self, length: int) -> list[int]:
        """Return random tokens, so that no two prompts share a prefix."""
        return self._random.choices(range(self.model.config.vocab_size), k=self.scaled(length))

    def show(self, text: str, is_met: bool | None = None) -> None:
        self.is_fast &= is_met is not False
        verdict = {None: "", True: "  [met]", False: "  [MISSED]"}[is_met]
        print(f"  {text}{verdict}", flush=True)

    def require(self, is_right: bool, text: str) -> None:
        self.is_right &= bool(is_right)
        self.show(text if is_right else f"{text}  [WRONG]")

    def eager_logprobs(self) -> list[float]:
        """Score a text with the model as it was built. `prepare` may free those weights."""
        ids = torch.tensor([self._text], device=self.model.device)
        logprobs = self.model(ids, use_cache=False).logits[0, :-1].float().log_softmax(-1)
        return logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()

    def check_prefill(self, eager_logprobs: list[float]) -> None:
        correlation = np.corrcoef(eager_logprobs, tc.score(self.model, [self._text])[0])[0, 1]
        self.require(correlation > MIN_CORRELATION[self._kind], f"logprobs correlate with eager's by {correlation:.3f}")

    def keep(self, prompt: list[int], tokens: list[int]) -> None:
        self._outputs.append((prompt, tokens))

    def check_outputs(self) -> None:
        """Check that the kept tokens are about the most likely in a prefill of their text. Near ties may flip.

        A token's gap is its distance from the best logprob, as a share of that of the prompt's random tokens.
        """
        gaps = []
        for prompt, tokens in self._outputs:
            (result,) = tc.generate(self.model, [prompt + tokens], 0, prompt_logprobs=1)
            behind = [max(row.values()) - next(iter(row.values())) for row in result.prompt_logprobs]
            gaps.append(statistics.mean(behind[-len(tokens) :]) / statistics.mean(behind[: -len(tokens)]))
        if gaps:
            self.require(max(gaps) < MAX_GAP[self._kind], f"{len(gaps)} greedy outputs: gap up to {max(gaps):.3f}")
        self._outputs.clear()
        kept_state(models.prepared_for(self.model)).runner = None  # a timed call must not inherit its sizes

    def prepare(self) -> None:
        """Prepare the model, and check a prefill and some decode steps."""
        eager_logprobs = self.eager_logprobs()
        tc.prepare(self.model, quant=self.spec.quant)
        self.check_prefill(eager_logprobs)
        self.keep(self._text, tc.generate(self.model, [self._text], 16)[0])
        self.check_outputs()

    def interfaces(self) -> Iterator[str]:
        """Yield the name of each interface that `run` then goes through. The engine has its default settings."""
        for name in self.through:
            if name == "Engine":
                start = now()
                self.engine = tc.Engine(self.model)
                self.show(f"Engine is ready in {now() - start:.1f} s, with {self.engine.stats.total_blocks} blocks")
            yield name
            self.engine = None
            gc.collect()
            self.check_outputs()

    def run(self, prompts: list[list[int]], count: int, in_flight: int, on_token: OnToken, **sampling: Any) -> None:
        """Generate `count` tokens for each prompt. A request starts when one of the `in_flight` others ends."""
        if self.engine is None:
            tc.generate(self.model, prompts, count, max_batch=in_flight, on_token=on_token, **sampling)
            return
        params = tc.SamplingParams(max_new_tokens=count, **{"temperature": 0.0} | sampling)
        waiting = enumerate(prompts)
        running: dict[int, int] = {}
        try:
            while True:
                for index, prompt in itertools.islice(waiting, in_flight - len(running)):
                    running[self.engine.add(prompt, params)] = index
                if not running:
                    return
                for output in self.engine.step():
                    if output.error:
                        raise tc.TensorcastError(output.error)
                    index = running.pop(output.request) if output.finish else running[output.request]
                    on_token(index, output.tokens[0], output.finish is not None)
        finally:
            for request in running:
                self.engine.abort(request)
            while self.engine.has_work():
                self.engine.step()

    def arrivals(self, prompt: list[int], count: int, **sampling: Any) -> tuple[list[float], list[int]]:
        """Run one request alone. Return the seconds from the call to each token, and the tokens."""
        times = []
        tokens = []

        def on_token(_: int, token: int, __: bool) -> None:
            times.append(time.perf_counter() - start)
            tokens.append(token)

        start = now()
        self.run([prompt], count, 1, on_token, **sampling)
        if len(tokens) != count:
            self.require(False, f"{len(tokens)} tokens came, not {count}")
        return times, tokens

    def step_seconds(self, prompt: list[int], count: int) -> tuple[float, float]:
        """Return the GPU's time for a request's prefill and for its middle decode step, by replaying those steps."""
        with mock.patch.object(ModelRunner, "_run", autospec=True, side_effect=ModelRunner._run) as recorded:
            self.arrivals(prompt, count)
        steps = [call.args[:2] for call in recorded.call_args_list]
        recorded.reset_mock()  # or it would keep the KV cache alive

        def replayed(runner: ModelRunner, model_input: Any, repeats: int) -> float:
            runner.bind(keeps_memory=self.engine is not None)
            for _ in range(2):  # this uploads its inputs, and captures it if that is still to do
                runner._run(model_input)
            shaped = runner._shaped(model_input.shape)
            return median_seconds(lambda: shaped.step(model_input.shape, shaped.varying), repeats)

        prefill = sum(replayed(*step, 1) for step in steps[: 1 - count])
        return prefill, replayed(*steps[-(count // 2)], self.scaled(100))
