"""The metrics of `/metrics`. Each has the name and the meaning of one of vLLM's, under the prefix `tensorcast:`."""

from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from tensorcast.server.link import EngineLoad

PREFIX = "tensorcast:"
FINISH_REASONS = "stop", "length", "abort", "error"
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 1.5, 2.5, 4, 6)]
TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


class Metrics:
    """Totals over all DP ranks. As in vLLM, a "request" is one sequence, so that a request with `n` counts n times."""

    def __init__(self, model_name: str, has_prefix_cache: bool) -> None:
        self._has_prefix_cache = has_prefix_cache
        self._registry = CollectorRegistry()

        def add(kind: Any, name: str, meaning: str, **settings: Any) -> Any:
            return kind(PREFIX + name, meaning, ["model_name"], registry=self._registry, **settings).labels(model_name)

        def seconds(name: str, meaning: str) -> Histogram:
            return add(Histogram, f"{name}_seconds", meaning, buckets=SECONDS)

        self.running = add(Gauge, "num_requests_running", "Requests in the engine's batch.")
        self.waiting = add(Gauge, "num_requests_waiting", "Requests that wait to start, or to resume.")
        self.cache_usage = add(Gauge, "kv_cache_usage_perc", "Share of the KV cache that requests hold, from 0 to 1.")
        self.prompt_tokens = add(Counter, "prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = add(Counter, "generation_tokens", "Generated tokens.")
        self.cache_queries = add(Counter, "prefix_cache_queries", "Tokens that were looked up in the prefix cache.")
        self.cache_hits = add(Counter, "prefix_cache_hits", "Tokens that were found in the prefix cache.")
        self.preemptions = add(Counter, "num_preemptions", "Times that a running request has lost its blocks.")
        self.drafted = add(Counter, "spec_decode_num_draft_tokens", "Draft tokens that were verified.")
        self.accepted = add(Counter, "spec_decode_num_accepted_tokens", "Draft tokens that were accepted.")
        labels = ["model_name", "finished_reason"]
        finished = Counter(f"{PREFIX}request_success", "Finished requests.", labels, registry=self._registry)
        self.finished = {reason: finished.labels(model_name, reason) for reason in FINISH_REASONS}
        self.time_to_first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.inter_token_latency = seconds("inter_token_latency", "From one output of a request to its next.")
        self.time_per_token = seconds("request_time_per_output_token", "A request's mean time between tokens.")
        self.latency = seconds("e2e_request_latency", "From a request's arrival to its last token.")
        self.queue_time = seconds("request_queue_time", "From a request's being queued to its first step.")
        self.prefill_time = seconds("request_prefill_time", "From a request's first step to its first token.")
        self.decode_time = seconds("request_decode_time", "From a request's first token to its last.")
        self.inference_time = seconds("request_inference_time", "From a request's first step to its last token.")
        self.prompt_lengths = add(Histogram, "request_prompt_tokens", "Tokens in a prompt.", buckets=TOKENS)
        self.output_lengths = add(Histogram, "request_generation_tokens", "Tokens in an answer.", buckets=TOKENS)

    def record_load(self, all_loads: Sequence[EngineLoad], load: EngineLoad, previous: EngineLoad) -> None:
        """Record a step that has taken one DP rank from `previous` to `load`."""
        self.running.set(sum(each.running for each in all_loads))
        self.waiting.set(sum(each.waiting for each in all_loads))
        self.cache_usage.set(sum(each.cache_usage for each in all_loads) / len(all_loads))
        self.prompt_tokens.inc(load.prompt_tokens - previous.prompt_tokens)
        if self._has_prefix_cache:
            self.cache_queries.inc(load.prompt_tokens - previous.prompt_tokens)
        self.cache_hits.inc(load.cached_tokens - previous.cached_tokens)
        self.preemptions.inc(load.preemptions - previous.preemptions)
        self.drafted.inc(load.drafted - previous.drafted)
        self.accepted.inc(load.accepted - previous.accepted)

    def render(self) -> bytes:
        return generate_latest(self._registry)


class SequenceTimer:
    """Records the metrics of one sequence. Times are those of `time.perf_counter`."""

    def __init__(self, metrics: Metrics, arrived: float, queued: float) -> None:
        self._metrics = metrics
        self._arrived = arrived
        self._scheduled = queued
        self._first: float | None = None
        self._last = 0.0

    def record_output(self, num_tokens: int, queue_s: float | None, now: float) -> None:
        metrics = self._metrics
        metrics.generation_tokens.inc(num_tokens)
        if self._first is None:
            self._first = now
            self._scheduled += queue_s or 0.0
            metrics.time_to_first_token.observe(now - self._arrived)
            metrics.queue_time.observe(queue_s or 0.0)
            metrics.prefill_time.observe(now - self._scheduled)
        else:
            metrics.inter_token_latency.observe(now - self._last)
        self._last = now

    def record_end(self, reason: str, num_prompt_tokens: int, num_tokens: int) -> None:
        metrics = self._metrics
        metrics.finished[reason].inc()
        if self._first is None or reason in ("abort", "error"):
            return
        metrics.latency.observe(self._last - self._arrived)
        metrics.decode_time.observe(self._last - self._first)
        metrics.inference_time.observe(self._last - self._scheduled)
        metrics.prompt_lengths.observe(num_prompt_tokens)
        metrics.output_lengths.observe(num_tokens)
        if num_tokens > 1:
            metrics.time_per_token.observe((self._last - self._first) / (num_tokens - 1))
