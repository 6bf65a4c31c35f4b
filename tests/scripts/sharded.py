"""Run under torchrun: each rank checks sharded results against its own unsharded ones.

Arguments name cases or model families. Without any, every family runs.
"""

import copy
import gc
import os
import sys
import tempfile

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file
from torch import nn

import tensorcast as tc
from tensorcast.distributed import groups
from tensorcast.distributed.groups import gather_numbers
from tensorcast.hf.caches import cache_keyword, static_cache
from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report
from tensorcast.utils.extensions import track
from tensorcast.weights.owned import OwnedCache
from tests.helpers import (
    CLOSE,
    FAMILIES,
    MIXTURES,
    SMOL,
    each_alone,
    greedy,
    layout,
    padded_batch,
    random_prompts,
    randomize,
    round_weights,
    tiny_model,
)

RANKS, RANK = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
LOGITS = {"output_logits": True, "return_dict_in_generate": True}
ALL = tc.ParallelConfig(tensor_parallel_size=RANKS)


def family_matches(family):
    """Prefill and cached decode. Families take turns at the layouts, and groups at the lengths of their texts."""
    half, turn = RANKS // 2, list(FAMILIES | MIXTURES).index(family)
    placed = {"expert_parallel_size": 2} if family in MIXTURES else {}
    config = [
        layout(RANKS, RANKS, embedding_parallel="row", sequence_parallel=True),
        layout(RANKS, half, RANKS, RANKS, RANKS, **placed),
        layout(RANKS, RANKS, half, half, half, embedding_parallel="col", **placed),
    ][turn % 3]
    model, (ids, mask), group = tiny_model(family), padded_batch(), RANK // config.tensor_parallel_size
    given = ids[group:, group:], mask[group:, group:], 2 + group
    expected, found = greedy(model, *given, **LOGITS), greedy(tc.prepare(model, parallel=config), *given, **LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
    assert torch.equal(found.sequences, expected.sequences)
    assert all(report.applied["shard"]["split_linear"] for report in tc.reports(model))


def loaded():
    """A rank holds its slice of the weights, and the tied table once."""
    model, (ids, mask) = tiny_model("qwen3", vocab_size=2000), padded_batch()
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)  # the model's own method writes on the first rank alone
        save_file(dict(model.named_parameters()), f"{folder}/model.safetensors")
        sharded = tc.load(folder, parallel=layout(RANKS, RANKS, embedding_parallel="row"))
    assert torch.equal(greedy(sharded, ids, mask, 1), greedy(model, ids, mask, 1))
    placeholders = {id(slot.placeholder): slot.placeholder for slot in sharded._tensorcast.freed.refs}.values()
    held = [
        *(made for x in placeholders for made in sharded._tensorcast.store._entries[x].made.values()),
        *sharded.parameters(),
    ]
    whole = sum(x.nbytes for x in model.parameters())
    assert whole / RANKS < sum(x.nbytes for x in held if not x.is_meta) < 1.01 * whole / RANKS


def callers_cache():
    model = tiny_model("qwen3")
    cache = {cache_keyword(model): static_cache(model, 2, 8)}
    for tokens in 4, 1:
        assert_matches_eager(model, torch.randint(101, (2, tokens)), kwargs=cache, parallel=ALL, **CLOSE)


def owned_cache():
    model, (ids, mask) = tiny_model(), padded_batch()
    expected = greedy(round_weights(copy.deepcopy(model)), ids, mask, **LOGITS)
    found = greedy(tc.prepare(model, parallel=ALL, quant="fp8_w8a16"), ids, mask, **LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
    assert_op_counts(tc.reports(model)[-1], {"tensorcast.all_gather": 1, "tensorcast.qk_rope_cache": 2})
    if RANKS != 3:
        held = OwnedCache.of(found[cache_keyword(model)].layers[0].keys.placeholder).buffers[0]
        whole = expected[cache_keyword(model)].layers[0].keys
        torch.testing.assert_close(held[:, :, :12], whole[:, [RANK * 2 // RANKS]], **CLOSE)


def paged():
    """Ranks that sample agree without a seed, and groups that share experts may have texts of any length."""
    prompts, half = random_prompts(9, 1, 20), RANKS // 2
    for family, config in ("qwen3", ALL), ("qwen3_moe", layout(RANKS, half, expert_parallel_size=2)):
        model, group = tiny_model(family, num_hidden_layers=1), RANK // config.tensor_parallel_size
        expected = each_alone(model, prompts[group:], 6 - 3 * group)
        tc.prepare(model, parallel=config)
        assert tc.generate(model, prompts[group:], 6 - 3 * group, prefill_chunk=7, cache_tokens=32) == expected
        assert_op_counts(tc.reports(model)[-1], {"tensorcast.paged_attention": 1})
        torch.manual_seed(RANK)
        drawn = gather_numbers(tc.generate(model, prompts[:1], 4, temperature=2.0)[0], RANKS)
        assert len(set(map(tuple, drawn))) == RANKS // config.tensor_parallel_size
        torch.manual_seed(0)


def pipelined():
    """Two stages, each with tensor and expert parallelism over half of the ranks."""
    model, (ids, mask), prompts = tiny_model("qwen3_moe"), padded_batch(), random_prompts(9, 1, 20)
    half = RANKS // 2
    config = tc.ParallelConfig(tensor_parallel_size=half, expert_parallel_size=half, pipeline_parallel_size=2)
    logits, expected = model(ids, attention_mask=mask).logits, each_alone(model, prompts, 5)
    tc.prepare(model, parallel=config)
    torch.testing.assert_close(model(ids, attention_mask=mask).logits[mask == 1], logits[mask == 1], **CLOSE)
    engine = tc.Engine(model, max_batch=4, cache_tokens=64, prefill_chunk=7)
    tokens = [[] for _ in prompts]
    for prompt in prompts if RANK == 0 else ():
        engine.add(prompt, tc.SamplingParams(max_new_tokens=5, temperature=0))
    while engine.has_work():
        for output in engine.step():
            tokens[output.request] += output.tokens
    assert tokens == expected
    stage = config.stage_of(RANK)
    assert_op_counts(tc.reports(model)[-1], {"tensorcast.send": 1 - stage, "tensorcast.receive": stage})


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed, self.down = nn.Linear(4, 10), nn.Linear(5, 3)

    def forward(self, x):
        gate, up = self.packed(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def small_cases():
    layer = nn.Linear(2, 1)
    layer.weight.fill_(1), layer.bias.fill_(10)
    result, report = compile_and_report(layer, torch.ones(1, 2), parallel=ALL)
    assert (result.item(), report.count("tensorcast.all_reduce")) == (12, 1)
    head = nn.Linear(1, 5, bias=False)
    head.weight.copy_(torch.arange(-5.0, 0)[:, None])
    assert compile_and_report(head, torch.ones(1, 1), parallel=ALL)[0].tolist() == [[-5, -4, -3, -2, -1]]
    for rows in 3, 0:
        report = assert_matches_eager(randomize(Gate()), torch.randn(rows, 4), parallel=ALL)
        assert_op_counts(report, {"tensorcast.all_reduce": 1, "tensorcast.all_gather": 0})
    no_rule = randomize(nn.Sequential(nn.Linear(4, 6), nn.Softmax(-1), nn.Linear(6, 4)))
    assert any(
        "gather" in skip.reason for skip in assert_matches_eager(no_rule, torch.randn(3, 4), parallel=ALL).skipped
    )


def different_extensions():
    """Equal extensions run, even if they collect state that differs by rank. A rank with other ones gets an error."""
    layer, x, seen = nn.Linear(4, 6), torch.ones(1, 4), []
    config = tc.ParallelConfig(tensor_parallel_size=RANKS, timeout_s=100)
    with track("pass", "collects", (lambda: seen,), lambda: None):
        for _ in range(2):
            assert_matches_eager(layer, x, parallel=config)
            seen.append(RANK)
    with track("pass", "scales", (lambda factor=RANK: factor,), lambda: None):
        try:
            groups.join(config, [])
            error = ""
        except tc.TensorcastError as raised:
            error = str(raised)
    assert not error or ("different extensions" in error and "pass 'scales'" in error), error
    assert sum(failed for (failed,) in gather_numbers([bool(error)], RANKS)) == RANKS - 1  # all but the first to arrive


def quantized_activations():
    model, ids = tiny_model(), torch.randint(101, (2, 5))
    whole, split = (compile_and_report(model, ids, quant="fp8", parallel=p)[0].logits for p in (None, ALL))
    assert (split - model(ids).logits).norm() < 1.5 * (whole - model(ids).logits).norm()


def quantized_weights():
    """Cuts go through groups and tiles, and the weights still dequantize as they do on one rank."""
    model, ids = tiny_model(num_hidden_layers=1, intermediate_size=200), torch.randint(101, (2, 5))
    configs = "nvfp4_w4a16", tc.QuantConfig("w4a16", symmetric=False, group_size=48, head="refined")
    for quant in *configs, tc.QuantConfig("fp8_w8a16", granularity="block", group_size=24, head="residual"):
        whole, split = (compile_and_report(model, ids, quant=quant, parallel=p) for p in (None, ALL))
        torch.testing.assert_close(split[0].logits, whole[0].logits, **CLOSE)
        assert_op_counts(split[1], {"tensorcast.all_reduce": 2})


def unlike_seeds():
    """transformers' `generate` samples one text on all ranks, and the unsharded model's if they are seeded alike."""
    model, (ids, mask) = tiny_model(), padded_batch()
    sharded = tc.prepare(copy.deepcopy(model), parallel=ALL)

    def sample(sampler, seed):
        torch.manual_seed(seed)
        return sampler.generate(ids, attention_mask=mask, do_sample=True, max_new_tokens=6).flatten().tolist()

    first, *others = gather_numbers(sample(sharded, RANK), RANKS)
    assert all(other == first for other in others)
    assert sample(sharded, 7) == sample(model, 7) != first


def smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(SMOL)(
        "The three primary colours are", return_tensors="pt"
    ).input_ids
    expected = greedy(model, ids, tokens=12)
    assert torch.equal(greedy(tc.prepare(model, parallel=ALL), ids, tokens=12), expected)
    assert_op_counts(tc.reports(model)[-1], {"tensorcast.all_reduce": 60, "tensorcast.all_gather": 1})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    gc.freeze()
    gc.set_threshold(50_000)
    for name in sys.argv[1:] or FAMILIES | MIXTURES:
        torch.manual_seed(0)
        family_matches(name) if name in FAMILIES | MIXTURES else globals()[name]()
        print("passed", name, flush=True)
