"""Checks a model's tokens and logprobs under the engine against those of transformers, however its requests meet."""

import copy

import torch

import tensorcast as tc
from tensorcast.testing import run_ranks
from tests.engine.test_engine import Results
from tests.helpers import each_alone, layout, random_prompts


def paged_report(model):
    """Return the report of the engine's step. There is none if the model ran on transformers' cache."""
    (report,) = model._tensorcast_for_generate.backend.reports
    assert any(op.startswith("tensorcast.paged_") or "sparse" in op for op in report.ops())
    return report


def reference_logits(model, prompt, count, next_logits):
    """Return the logits of each greedy token: those of `generate`, or those that `next_logits` gives for a text."""
    if next_logits is None:
        ids = torch.tensor([prompt], device=model.device)
        settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **settings).logits
        )
    rows = []
    for _ in range(count):
        rows.append(next_logits(model, prompt + [int(row.argmax()) for row in rows]))
    return torch.stack(rows)


def check_engine(model, count=8, next_logits=None):
    """Run requests alone and together, in chunks, from cached prefixes and through preemption. Return the report."""
    reference = copy.deepcopy(model)
    engine = tc.Engine(model, max_batch=4, prefill_chunk=7, cache_tokens=48, block_size=4)
    params = tc.SamplingParams(max_new_tokens=count, logprobs=1, stop_tokens=[], temperature=0)
    (text,) = random_prompts(30)
    results = Results(engine)
    prompts = {}
    for batch in (
        [text],
        [text[:13], text[:1]],
        [text[:22], text[:9], text[:16], *random_prompts(17, 14, 3, 12, 19, 15)],
    ):
        prompts |= {engine.add(prompt, params): prompt for prompt in batch}
        results.drain()
    assert engine.stats.cached_tokens and engine.stats.preemptions
    for request, prompt in prompts.items():
        best = reference_logits(reference, prompt, count, next_logits).log_softmax(-1).cpu().max(-1)
        result = results[request]
        assert result.tokens == best.indices.tolist()
        found = [logprobs[token] for token, logprobs in zip(result.tokens, result.logprobs, strict=True)]
        torch.testing.assert_close(torch.tensor(found), best.values, rtol=1e-3, atol=1e-3)
    return paged_report(model)


def check_two_ranks(model):
    """Generate with the heads split over two ranks, and return the first rank's report."""
    prompts = random_prompts(21, 3, 14)

    def rank(number):
        own = tc.prepare(copy.deepcopy(model), parallel=layout(2, 2))
        return tc.generate(own, prompts, 6, prefill_chunk=8), tc.reports(own)[-1]

    (first, report), (second, _) = run_ranks(2, rank)
    assert first == second == each_alone(model, prompts, 6)
    return report
