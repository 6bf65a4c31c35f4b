"""Checks a model's tokens, and times its decode steps and its prefill, all through `generate`."""

import contextlib
import random
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import tensorcast as tc
from benchmarks.engine.bench import now
from benchmarks.models import floor
from benchmarks.models.families import Model
from tensorcast.engine.kept import kept_state
from tensorcast.engine.models import prepared_for
from tensorcast.hf.configs import position_limit

CONTEXT = 1024
PREFILL = 4096
WARM_STEPS = 8  # in which a CUDA graph is captured
WINDOWS = 5
WINDOW_STEPS = 8
CHECKED_PROMPT = 100  # more than a chunk of a scan
MIN_CORRELATION = 0.9  # unrelated logprobs have 0


class Decode(NamedTuple):
    batch: int
    seconds: float
    floor_s: float

    @property
    def ratio(self) -> float:
        return self.seconds / self.floor_s


class Agreement(NamedTuple):
    """How a run compares with fp32 on the same text."""

    same_top: float  # the share of positions with the same most likely token
    error: float  # the median distance of a token's logprob


class Sampled(NamedTuple):
    """Texts that `generate` has continued, with what it found at each new token."""

    texts: Tensor  # [sequences, prompt + new]
    logprobs: Tensor  # [sequences, new]
    tops: Tensor


def median_seconds(call: Callable[[], object], warmups: int, runs: int = 3) -> float:
    times = []
    for _ in range(warmups + runs):
        start = now()
        call()
        times.append(now() - start)
    return statistics.median(times[warmups:])


@contextlib.contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Hold a layer's weights in fp32 while it runs, and all others throughout. A whole copy would not fit the GPU.

    A layer is converted as a whole, because a recurrent one reads its convolution's weight without calling that module.
    """
    stored = {parameter: parameter.data for parameter in model.parameters()}
    layers = max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)

    def widen(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter].float()

    def restore(parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.data = stored[parameter]

    with contextlib.ExitStack() as undo:
        undo.callback(restore, stored)
        widen(set(stored) - set(layers.parameters()))
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(lambda layer, _: widen(layer.parameters())))
            undo.enter_context(layer.register_forward_hook(lambda layer, *_: restore(layer.parameters())))
        yield


class Run:
    """One model with random weights. It stays unprepared, so that eager can still run it, unless it is not paged."""

    def __init__(self, spec: Model) -> None:
        self.spec = spec
        self.model = spec.build()
        self.notes: dict[str, None] = {}  # the first sentence of each of tensorcast's warnings
        self.is_paged = True
        self._random = random.Random(0)
        self._shares: dict[int, float] = {}

    def _prompts(self, count: int, length: int) -> list[list[int]]:
        """Return random tokens, so that no two prompts share a prefix."""
        return [self._random.choices(range(self.model.config.vocab_size), k=length) for _ in range(count)]

    def _generate(self, prompts: list[list[int]], count: int, **settings: object) -> list:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = tc.generate(self.model, prompts, count, seed=0, **settings)
        for message in (str(warning.message) for warning in caught):
            if "cannot page" in message:
                self.is_paged = False
                self.notes[f"not paged: {message.partition(', because ')[2]}"] = None
            elif "tensorcast" in message:
                self.notes[message.partition(". ")[0]] = None
        return results

    def sample(self, sequences: int, count: int) -> Sampled:
        """Sample, because a greedy random model soon repeats one token, which checks little."""
        prompts = self._prompts(sequences, self.spec.scaled(CHECKED_PROMPT))
        results = self._generate(prompts, self.spec.scaled(count), temperature=1.0, logprobs=1)
        texts = [prompt + result for prompt, result in zip(prompts, results, strict=True)]
        logprobs = [[next(iter(row.values())) for row in result.logprobs] for result in results]
        tops = [[max(row, key=row.get) for row in result.logprobs] for result in results]
        return Sampled(*map(torch.tensor, (texts, logprobs, tops)))

    def _in_eager(self, sampled: Sampled) -> Sampled:
        """Score the same texts with transformers' forward."""
        count = sampled.tops.shape[1]
        logprobs, tops = [], []
        for texts in sampled.texts.to(self.model.device).split(4):
            rows = self.model(texts[:, :-1], use_cache=False).logits[:, -count:].float().log_softmax(-1)
            logprobs.append(rows.gather(2, texts[:, -count:, None])[..., 0].cpu())
            tops.append(rows.argmax(-1).cpu())
        return Sampled(sampled.texts, torch.cat(logprobs), torch.cat(tops))

    def correlation(self, sampled: Sampled) -> float:
        """Return how the decode steps' logprobs correlate with eager's."""
        return float(np.corrcoef(sampled.logprobs.flatten(), self._in_eager(sampled).logprobs.flatten())[0, 1])

    def agreements(self, sampled: Sampled) -> tuple[Agreement, Agreement]:
        """Return how our decode steps, and then how eager in the model's dtype, agree with eager in fp32."""
        eager = self._in_eager(sampled)
        torch.cuda.empty_cache()
        with _in_fp32(self.model):
            exact = self._in_eager(sampled)
        torch.cuda.empty_cache()
        ours, eagers = (
            Agreement(
                (run.tops == exact.tops).float().mean().item(), (run.logprobs - exact.logprobs).abs().median().item()
            )
            for run in (sampled, eager)
        )
        return ours, eagers

    def get_ready_to_time(self, batches: Sequence[int]) -> None:
        """Call this after the checks, because it changes the embeddings."""
        floor.spread_routing(self.model)
        self._shares = floor.expert_shares(self.model, batches)
        if not self.is_paged:
            tc.prepare(self.model)

    def decode(self, batch: int) -> Decode:
        """Time the steps in which all sequences decode: the median of five runs of eight steps.

        A batch is sampled, so that its sequences have different tokens and choose different experts.
        """
        timed_steps = WINDOWS * self.spec.scaled(WINDOW_STEPS)
        count = 1 + WARM_STEPS + timed_steps + 2 * (batch - 1)  # the first sequence decodes while the others prefill
        limit = position_limit(self.model.config) or 2 * CONTEXT
        length = min(self.spec.scaled(CONTEXT), limit - count)
        arrivals = []  # of the last sequence's tokens: the time, and the tokens of all sequences until then
        delivered = 0

        def on_token(index: int, token: int, finished: bool) -> None:
            nonlocal delivered
            delivered += 1
            if index == batch - 1:
                arrivals.append((time.perf_counter(), delivered))

        self._generate(self._prompts(batch, length), count, temperature=float(batch > 1), on_token=on_token)
        times, totals = zip(*arrivals[WARM_STEPS : WARM_STEPS + timed_steps + 1], strict=True)
        if totals[-1] - totals[0] < 0.98 * batch * timed_steps:
            raise RuntimeError(f"the timed steps had {(totals[-1] - totals[0]) / timed_steps:.1f} of {batch} sequences")
        window = timed_steps // WINDOWS
        seconds = float(np.median(np.diff(times[::window]))) / window

        moved = floor.weight_bytes(self.model, self._shares[batch])
        if self.is_paged:
            layout = kept_state(prepared_for(self.model)).steps[0].layout
            moved += batch * floor.cache_bytes(layout, length + totals[timed_steps // 2] // batch)
        return Decode(batch, seconds, moved / floor.BANDWIDTH)

    def prefill_seconds(self) -> float:
        """Time the first token of a long prompt. `generate` captures a prefill's graph in its second call."""
        prompts = iter(self._prompts(5, self.spec.scaled(PREFILL)))
        return median_seconds(lambda: self._generate([next(prompts)], 1), warmups=2)

    def prefill_through(self, forward: Callable[..., object]) -> Callable[[], object]:
        """Return a prefill by transformers' forward, or its compiled form. It keeps no cache, which favours it."""
        ids = torch.tensor(self._prompts(1, self.spec.scaled(PREFILL)), device=self.model.device)
        return lambda: forward(ids, use_cache=False, logits_to_keep=1)

    def eager_prefill_seconds(self) -> float | None:
        """Return None if eager runs out of memory."""
        try:
            return median_seconds(self.prefill_through(self.model), warmups=1, runs=1)
        except torch.OutOfMemoryError:
            return None
        finally:
            torch.cuda.empty_cache()
