"""Compares the kernels of speculative decoding with PyTorch, on a GPU or, as a script, in Triton's interpreter."""

import copy
import random
import sys

import torch

from tensorcast.engine.sampling import SampledRows
from tensorcast.engine.settings import GenerationSettings
from tensorcast.engine.speculation import reference
from tensorcast.engine.speculation.sampler import VerifyingSampler
from tensorcast.engine.transfer import Transfers
from tensorcast.kernels import speculation as kernels
from tensorcast.kernels.launch import poisoned_outputs
from tensorcast.kernels.registry import kernels_of
from tensorcast.kernels.speculation_state import NUM_NEW, Paging, ScratchStates, StepRows, Texts
from tensorcast.ops import paged
from tensorcast.ops.recurrent import Sequences
from tensorcast.ops.recurrent_conv import PagedConvArgs, paged_causal_conv
from tensorcast.ops.recurrent_delta import PagedDeltaRuleArgs, paged_gated_delta_rule
from tensorcast.ops.recurrent_ssd import PagedSSDArgs, paged_ssd_scan
from tensorcast.ops.registry import op_spec
from tensorcast.tools.verify.cases import Source, attention, recurrent
from tensorcast.tools.verify.errors import relative_error
from tests.engine.sampling import resolved

VOCAB_SIZE = 40
EDITS = {"repetition_penalty": 1.5, "frequency_penalty": 1.0, "min_new_tokens": 2, "stop_tokens": [1]}
SETTINGS = [{}, EDITS, {"temperature": 0.8, "top_p": 0.9, "top_k": 9}, {"temperature": 1.0, **EDITS}]


def calls_with_runs(draw):
    """Yield each op with a step of two runs and some padding, and the length of a run."""
    for length, heads in (3, attention.Heads(4, 2, 32, 32, cache="fp8")), (9, attention.Heads(8, 2, 64, 64)):
        pages = pages_with_runs(draw, length)
        q = draw(1, len(pages.positions), heads.heads, heads.size).transpose(1, 2)
        (k, k_scales), (v, v_scales) = (
            attention.draw_paged_cache(draw, pages, heads.cache, heads.kv_heads, heads.size) for _ in range(2)
        )
        yield paged.paged_attention, paged.PagedAttentionArgs(q, k, v, pages, 0.2, 0.0, k_scales, v_scales), length

    pages, heads = pages_with_runs(draw, 3), attention.LatentHeads(6, 16, 32)
    q, q_rope = attention.draw_latent_queries(draw, 1, len(pages.positions), heads)
    latent, k_rope = (attention.draw_paged_cache(draw, pages, heads.cache, 1, size)[0] for size in (32, 8))
    projection = attention.draw_projection(draw, heads)
    latent_args = paged.PagedLatentAttentionArgs(q, latent, k_rope, pages, 0.2, q_rope, None, None, projection)
    yield paged.paged_latent_attention, latent_args, 3

    rows = [1, 3, 4, 2, 6, 7, 0], [3, 4, 5, 6, 7, 8, 0], [5, 6, 7, 2, 3, 3, 3], [0, 7]
    sequences = Sequences._make(torch.tensor(row, device=draw.device) for row in rows)
    heads = recurrent.Heads(1, 2, 16, 16)
    inputs = recurrent.delta_rule_inputs(draw, 1, 7, heads)
    yield paged_gated_delta_rule, PagedDeltaRuleArgs(*inputs, draw(9, 2, 16, 16, std=0.1).float(), sequences), 3
    inputs = recurrent.mamba_inputs(draw, 1, 7, heads)
    yield paged_ssd_scan, PagedSSDArgs(*inputs, draw(9, 2, 16, 16, std=0.1).float(), sequences, None), 3
    yield paged_causal_conv, PagedConvArgs(recurrent.conv_inputs(draw, 1, 7, 48, 4), draw(9, 3, 48), sequences), 3


def pages_with_runs(draw, length):
    pages = attention.draw_pages(draw, attention.PagedStep([], [(78, length), (2, length)], window=50))
    rows = torch.arange(2 * length + 2, device=draw.device).clamp(max=2 * length - 1)
    query_start_loc = torch.tensor([0, len(rows)], device=draw.device)
    return paged.Pages(pages.block_tables, *(column[rows] for column in pages[1:4]), query_start_loc, 16)


def check_runs(device, dtype):
    for op, args, length in calls_with_runs(Source(dtype, "none", torch.device(device))):
        exact = [x.double() if torch.is_tensor(x) and x.dtype in (dtype, torch.float32) else x for x in args.flat()]
        with paged.decode_runs(length), poisoned_outputs():
            expected = op_spec(op).body(*exact)
            found = kernels_of(op)[0].run(*args.flat())
        assert relative_error(found, expected, dtype) <= 1, op
        if hasattr(args, "state"):
            assert relative_error(args.state.flatten(2), type(args).from_flat(exact).state.flatten(2), dtype) <= 1, op


def random_texts(device, lengths, max_drafts, num_tokens=VOCAB_SIZE):
    texts = Texts.allocate(len(lengths), max(lengths) + 2 * max_drafts, max_drafts, torch.device(device))
    texts.token_ids.random_(num_tokens)
    texts.lengths.copy_(torch.tensor(lengths))
    texts.drafts.random_(-1, VOCAB_SIZE + 9)
    return texts


def assert_same_effect(name, *args):
    """Call a function of the kernels and of the reference, each on its own copy of the tensors."""
    own_args = copy.deepcopy(args)
    getattr(kernels, name)(*args)
    getattr(reference, name)(*own_args)
    for found, expected in zip(args, own_args, strict=True):
        pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else ()
        assert all(torch.equal(a, b) for a, b in pairs if torch.is_tensor(a)), name


def check_placing(device):
    texts = random_texts(device, [1, 9, 14, 30], 3)
    tokens = 130

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, device=device)

    tables = integers(1, 99, 3, 4, 16).int()
    for run_length, long_from, image_rows in (4, 12, integers(0, 9, 5, tokens)), (1, None, None):
        columns = integers(-4, 3, tokens), integers(0, 9, tokens), integers(0, 4, tokens), integers(0, 1, tokens)
        rows = StepRows(*columns, integers(0, 9, 8, tokens), image_rows, integers(0, 4, 2, 12), run_length)
        paging = Paging(tables, torch.tensor([[0, 0], [5, 0], [8, 1]], device=device), 4, long_from)
        assert_same_effect("place_tokens", rows, texts, paging, VOCAB_SIZE)


def check_ngrams(device):
    for num_tokens in 2, 30:
        texts = random_texts(device, [1, 2, 7, 40, 2100], 5, num_tokens)
        assert_same_effect("draft_ngrams", torch.tensor([4, 0, 1, 3, 2], device=device), texts, 2100)


def check_keeping_states(device):
    for width in 8, 3:
        tensors = [torch.randn(9, 2, width, device=device).half(), torch.randn(9, 5000, device=device)]
        expected = copy.deepcopy(tensors)
        results = torch.tensor([[3, 0, 0, 0, 0], [1, 0, 0, 0, 0]], device=device)
        state_slots = torch.tensor([2, 1], device=device)
        kernels.keep_states(results, state_slots, ScratchStates.of(tensors, 3))
        reference.keep_states(results, state_slots, ScratchStates.of(expected, 3))
        assert all(map(torch.equal, tensors, expected)) and torch.equal(tensors[1][[2, 1]], tensors[1][[5, 6]])


def verify(device, use_kernels, logits, drafts, settings):
    """Return all that one step of a sampler leaves. `logits` are [requests, run, vocabulary]."""
    count, run_length, vocab_size = logits.shape
    texts = Texts.allocate(count, 16, run_length - 1, torch.device(device))
    last_token_ids = torch.zeros(count, dtype=torch.long, device=device)
    transfers = Transfers(last_token_ids.device)
    sampler = VerifyingSampler(settings, count, vocab_size, last_token_ids, transfers, texts, use_kernels)
    sampler._table.state.token_state.zero_()
    for index in range(count):
        sampler.start(index, resolved(seed=index, **SETTINGS[index % len(SETTINGS)]), [0, 0], [], 0)
    texts.lengths.fill_(2)
    texts.drafts.copy_(drafts)
    req_indices = torch.arange(count).repeat_interleave(run_length)
    on_device = torch.stack([req_indices, 2 + torch.arange(run_length).repeat(count)]).to(device)
    sampled = sampler.choose(logits.flatten(0, 1), SampledRows(req_indices.tolist(), [2] * len(req_indices), on_device))
    num_drafts = torch.tensor([run_length - 1] * (count - 1) + [1], device=device)
    results = sampler.accept(sampled, on_device[0], num_drafts, run_length)
    return results, *texts, last_token_ids, sampler._table.state.token_state


def check_accepting(device):
    """Few tokens are likely, so that drafts are often accepted, repeat and change the penalties."""
    counts = set()
    for settings in GenerationSettings(), GenerationSettings(no_repeat_ngram_size=2):
        logits = torch.randn(5, 4, VOCAB_SIZE, device=device)
        logits[..., 1:4] += 5
        drafts = torch.zeros(5, 3, dtype=torch.long)
        for column in range(3):
            drafts[:, column] = verify(device, False, logits, drafts, settings)[0][:, 2 + column]
        drafts[random.randrange(4), 1] = -1
        found, expected = (verify(device, use_kernels, logits, drafts, settings) for use_kernels in (True, False))
        assert all(map(torch.equal, found, expected))
        counts.update(found[0][:, NUM_NEW].tolist())
    assert counts == {2, 4}


def check_all(device, dtype):
    torch.manual_seed(0)
    random.seed(0)
    check_runs(device, dtype)
    for check in check_placing, check_ngrams, check_keeping_states, check_accepting:
        check(device)


if __name__ == "__main__":
    check_all("cpu", torch.float16)
    sys.stdout.write("equal")
