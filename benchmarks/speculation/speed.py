"""Times Qwen3-8B's engine with and without drafts. The acceptance is forced, which only this module can do."""

import contextlib
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from unittest import mock

import torch
import transformers
from torch import Tensor

import tensorcast as tc
from benchmarks.engine.bench import Bench, Model, now
from tensorcast.engine.speculation.draft_length import AdaptiveDraftLength
from tensorcast.engine.speculation.methods import LongestDrafts
from tensorcast.engine.speculation.sampler import VerifyingSampler
from tensorcast.kernels.speculation_state import NO_DRAFT

METHODS = "ngram", "dflash"
MODEL = Model("Qwen/Qwen3-8B")
DRAFT_TOKENS = 7
FORCED_TOKENS = 4  # a step's accepted drafts, and its own token
DFLASH_LAYERS = 5
CONTEXT = 1024  # of a lone request
BATCH_CONTEXT = 64  # short, so that a step's overhead weighs most
STEPS = 128  # that are timed
PREFILL_CHUNK = 256
MAX_VERIFYING, MAX_WASTED, MIN_SPEED_UP = 1.1, 1.03, 2.8  # the targets, against a plain step

Times = dict[int, float]  # the seconds of a plain step, by batch


@contextlib.contextmanager
def forcing_acceptance(count: int) -> Iterator[None]:
    """Have exactly the first `count` drafts of each step accepted, by rewriting them once the model has sampled."""
    accept = VerifyingSampler.accept

    def forced(sampler: VerifyingSampler, sampled: Tensor, req_indices: Tensor, num_drafts: Tensor, run: int) -> Tensor:
        if run > 1:
            drafts = sampler._texts.drafts
            kept = min(count, run - 1)
            drafts[:, kept:].fill_(NO_DRAFT)
            if kept:
                drafts[:, :kept].index_copy_(0, req_indices[::run], sampled.view(-1, run)[:, :kept])
        return accept(sampler, sampled, req_indices, num_drafts, run)

    with mock.patch.object(VerifyingSampler, "accept", forced):
        yield


def dflash_sized(model: transformers.PreTrainedModel) -> transformers.PreTrainedModel:
    """Return a random draft with the sizes of a released one: five of the model's layers, and a block of 16."""
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    last = model.config.num_hidden_layers - 1
    config = transformers.MuseGlimmerAssistantConfig(
        **{name: getattr(model.config, name) for name in names},
        num_hidden_layers=DFLASH_LAYERS,
        layer_types=["full_attention"] * DFLASH_LAYERS,
        target_layer_ids=[min(1 + 8 * number, last) for number in range(DFLASH_LAYERS)],
        block_size=16,
        mask_token_id=0,
    )
    with torch.device(model.device):
        return transformers.AutoModel.from_config(config, dtype=model.dtype).eval()


class Timings:
    """One method's engine. The first process also has a plain one, against which all are measured."""

    def __init__(self, method: str, batches: Sequence[int], tiny: bool, has_plain: bool) -> None:
        start = time.perf_counter()
        self.method = method
        self.bench = bench = Bench(MODEL, (), tiny)
        self.batches = sorted({1, *batches})
        self.steps = max(bench.scaled(STEPS), 12)
        cache_tokens = max(self.batches[-1] * (BATCH_CONTEXT + 2 * STEPS), 2 * (CONTEXT + FORCED_TOKENS * STEPS))
        sizes = self.batches[-1], cache_tokens, bench.scaled(PREFILL_CHUNK)
        self.plain = tc.Engine(bench.model, *sizes) if has_plain else None
        draft = dflash_sized(bench.model) if method == "dflash" else None
        self.engine = tc.Engine(bench.model, *sizes, speculative=tc.Speculative(method, DRAFT_TOKENS, draft))
        self.times = self.engine._core.runner.policy.times
        print(f"{method}: ready after {now() - start:.0f} s", flush=True)

    def decode(self, engine: tc.Engine, batch: int, tokens_per_step: int = 1) -> tuple[float, float]:
        """Return the seconds of a decode step once all of a batch's prompts are in, and its tokens for each request."""
        context = CONTEXT if batch == 1 else BATCH_CONTEXT
        prefill_steps = 2 * batch * context // PREFILL_CHUNK  # decodes may take half of a chunk
        count = tokens_per_step * (self.steps + prefill_steps + 8)
        params = tc.SamplingParams(max_new_tokens=count, temperature=0)
        requests = [engine.add(self.bench.prompt(context), params) for _ in range(batch)]
        waiting = set(requests)
        while waiting:
            waiting.difference_update(output.request for output in engine.step())
        start = time.perf_counter()
        num_tokens = sum(len(output.tokens) for _ in range(self.steps) for output in engine.step())
        seconds = time.perf_counter() - start
        for request in requests:
            engine.abort(request)
        while engine.has_work():
            engine.step()
        return seconds / self.steps, num_tokens / self.steps / batch

    def use_policy(self, is_adaptive: bool) -> None:
        """Start with a policy that has seen nothing."""
        drafter = self.engine._core.runner.drafter
        policy = AdaptiveDraftLength(self.times, drafter, DRAFT_TOKENS) if is_adaptive else LongestDrafts()
        self.engine._core.scheduler.policy = policy

    def time_plain(self) -> Times:
        assert self.plain is not None
        self.decode(self.plain, 1)  # until the GPU's clock has settled
        times = {batch: self.decode(self.plain, batch)[0] for batch in self.batches}
        for batch, seconds in times.items():
            print(f"plain, batch {batch}: {seconds * 1e3:.3f} ms a step", flush=True)
        return times

    def time_verifying(self, plain: Times) -> None:
        self.use_policy(is_adaptive=False)
        with forcing_acceptance(0):
            seconds, _ = self.decode(self.engine, 1)
        expected = self.times.at(1, CONTEXT)[1]
        self.bench.show(
            f"a step that drafts and verifies {DRAFT_TOKENS + 1} tokens: {seconds * 1e3:.3f} ms, "
            f"{seconds / plain[1]:.3f}x a plain one; the cost model says {expected[DRAFT_TOKENS] / expected[0]:.3f}x",
            seconds <= MAX_VERIFYING * plain[1] if self.method == "ngram" else None,
        )

    def time_forced(self, plain: Times) -> None:
        for is_adaptive in False, True:
            self.use_policy(is_adaptive)
            with forcing_acceptance(FORCED_TOKENS - 1):
                seconds, tokens = self.decode(self.engine, 1, FORCED_TOKENS)
            speed_up = plain[1] * tokens / seconds
            length = "the policy's length" if is_adaptive else f"{DRAFT_TOKENS} drafts"
            self.bench.require(tokens > 0.95 * FORCED_TOKENS, f"acceptance FORCED: {tokens:.2f} tokens a step")
            self.bench.show(f"with {length}: {seconds * 1e3:.3f} ms, {speed_up:.2f}x as fast", speed_up >= MIN_SPEED_UP)

    def time_wasted(self, plain: Times) -> None:
        """Time a new policy, which has yet to learn that nothing is accepted, and then the same one again."""
        for batch in self.batches:
            self.use_policy(is_adaptive=True)
            with forcing_acceptance(0):
                first, later = (self.decode(self.engine, batch)[0] / plain[batch] for _ in range(2))
            self.bench.show(
                f"nothing accepted, batch {batch}: {later:.3f}x the plain time; {first:.3f}x in the first steps",
                later <= MAX_WASTED,
            )

    def run(self, plain: Times | None) -> tuple[Times, bool]:
        """Return the plain times, and whether the results are right and meet their targets."""
        plain = plain or self.time_plain()
        print(f"{self.method}:", flush=True)
        self.time_verifying(plain)
        if self.method == "dflash":
            self.time_forced(plain)
        self.time_wasted(plain)
        return plain, self.bench.is_right and (self.bench.is_fast or self.bench.tiny)


def _serve(parent: Connection, method: str, batches: Sequence[int], tiny: bool, has_plain: bool) -> None:
    with torch.no_grad():
        timings = Timings(method, batches, tiny, has_plain)
        parent.send(None)
        parent.send(timings.run(parent.recv()))


def run(methods: Sequence[str], batches: Sequence[int], tiny: bool) -> bool:
    """Time each method in a process of its own, once all have compiled. If one fails, the others go on."""
    spawning = multiprocessing.get_context("spawn")
    children, processes = {}, {}
    for method in methods:
        has_plain = method == methods[0]
        children[method], parent = spawning.Pipe()
        processes[method] = spawning.Process(target=_serve, args=(parent, method, batches, tiny, has_plain))
        processes[method].start()
        parent.close()
    for child in children.values():
        child.poll(None)
    plain, is_met = None, True
    for method, child in children.items():
        try:
            child.recv()
            child.send(plain)
            plain, is_own_met = child.recv()
        except (EOFError, OSError):
            print(f"{method}: FAILED", flush=True)
            is_own_met = False
        is_met &= is_own_met
        processes[method].join()  # freeing its memory would disturb the next one's times
    return is_met
