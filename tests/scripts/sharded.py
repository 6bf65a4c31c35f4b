"""Run under torchrun: each rank checks sharded results against its own unsharded ones."""

import copy
import gc
import os
import sys

import torch
import torch.nn.functional as F
import transformers
from torch import nn

import tensorcast as tc
from tensorcast.models.caches import cache_keyword, static_cache
from tensorcast.testing import assert_matches_eager, assert_op_counts, compile_and_report
from tensorcast.weights.owned import OwnedCache
from tests.helpers import CLOSE, SMOL, greedy, padded_batch, randomize, round_weights, tiny_model

RANKS, RANK = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
ALL = tc.ParallelConfig(tensor_parallel_size=RANKS)


def families():
    for family in "qwen3", "phi3", "gemma2":
        report = assert_matches_eager(tiny_model(family), torch.randint(101, (2, 5)), parallel=ALL, **CLOSE)
        assert_op_counts(report, {"tensorcast.all_reduce": 4})
    report = assert_matches_eager(
        tiny_model(), torch.randint(101, (2, 5)), kwargs={"use_cache": False}, parallel=ALL, dynamic=True, **CLOSE
    )
    assert_op_counts(report, {"tensorcast.all_reduce": 4, "tensorcast.all_gather": 1})


def mixtures():
    for family in "deepseek_v3", "gpt_oss":
        report = assert_matches_eager(tiny_model(family), torch.randint(101, (2, 5)), parallel=ALL, **CLOSE)
        assert_op_counts(report, {"tensorcast.moe": 2, "tensorcast.latent_attention": 2 * (family == "deepseek_v3")})
        assert report.applied["shard"]["split_experts"] == 2
    block, x = tiny_model("mixtral", intermediate_size=200).model.layers[0].mlp, torch.randn(2, 5, 64)
    for quant in "nvfp4_w4a16", tc.QuantConfig("fp8_w8a16", granularity="block", group_size=24):
        whole, split = (compile_and_report(block, x, quant=quant, parallel=p) for p in (None, ALL))
        torch.testing.assert_close(split[0], whole[0], **CLOSE)
        assert_op_counts(split[1], {"tensorcast.all_reduce": 1})


def callers_cache():
    model = tiny_model("qwen3")
    cache = {cache_keyword(model): static_cache(model, 2, 8)}
    for tokens in 4, 1:
        assert_matches_eager(model, torch.randint(101, (2, tokens)), kwargs=cache, parallel=ALL, **CLOSE)


def owned_cache():
    model, (ids, mask) = tiny_model(), padded_batch()
    settings = {"output_logits": True, "return_dict_in_generate": True}
    expected = greedy(round_weights(copy.deepcopy(model)), ids, mask, **settings)
    found = greedy(tc.prepare(model, parallel=ALL, quant="fp8_w8a16"), ids, mask, **settings)
    torch.testing.assert_close(found.logits, expected.logits, **CLOSE)
    assert_op_counts(tc.reports(model)[-1], {"tensorcast.all_gather": 1, "tensorcast.qk_rope_cache": 2})
    if RANKS != 3:
        held = OwnedCache.of(found[cache_keyword(model)].layers[0].keys).buffers[0]
        whole = expected[cache_keyword(model)].layers[0].keys
        torch.testing.assert_close(held[:, :, :12], whole[:, [RANK * 2 // RANKS]], **CLOSE)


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


def data_parallel():
    model = tiny_model()
    ids = torch.randint(101, (2, 3 + RANK // 2), generator=torch.Generator().manual_seed(RANK // 2))
    assert_matches_eager(model, ids, parallel=tc.ParallelConfig(world_size=RANKS, tensor_parallel_size=2), **CLOSE)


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
    gc.set_threshold(50_000)
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[name]()
        print("passed", name, flush=True)
