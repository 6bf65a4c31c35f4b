"""The rewrites for post-norm blocks, scaled routers, position biases and sparse attention, outside the engine."""

import pytest
import torch
import torch.nn.functional as F

from tensorcast.ops.attention import AttentionArgs, attention
from tensorcast.testing import assert_matches_eager, assert_op_counts
from tests.engine.test_post_norm_models import MIXTURE, gemma_4

LOWEST = torch.finfo(torch.float32).min


def norm(x, weight, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


@pytest.mark.parametrize(
    ("eps", "scale_shape", "left"), [(1e-6, 1, []), (1e-2, 8, ["tensorcast.rms_norm", "aten.mul"])]
)
def test_post_norm_takes_two_branches_with_like_norms_and_a_scale_of_one_number(eps, scale_shape, left):
    def block(stream, a, b, weights, scale):
        return (stream + norm(norm(a, weights[0]) + norm(b, weights[1], eps), weights[2])) * scale

    report = assert_matches_eager(
        block, *torch.randn(3, 5, 8), list(torch.randn(3, 8).clone()), torch.randn(scale_shape)
    )
    assert report.count("tensorcast.post_norm") == 1
    assert [op for op in ("tensorcast.rms_norm", "aten.mul") if op in report.ops()] == left


def test_a_routers_scales_move_into_route():
    layer = gemma_4(MIXTURE | {"experts_implementation": "batched_mm"}).model.layers[0]

    def experts(x):
        _, weights, ids = layer.router(x)
        return layer.experts(x, ids, weights)

    report = assert_matches_eager(experts, torch.randn(5, 64))
    assert report.ops() == ["tensorcast.fused_linear", "tensorcast.route", "tensorcast.moe"]


def written_out(q, k, v, bias, hidden):
    return (q @ k.mT * 0.3 + bias).masked_fill(hidden, LOWEST).softmax(-1) @ v


def in_the_mask(q, k, v, bias, hidden):
    return F.scaled_dot_product_attention(q, k, v, bias.masked_fill(hidden, LOWEST))


@pytest.mark.parametrize("function", [written_out, in_the_mask])
def test_a_bias_by_key_stays_out_of_the_mask(function):
    hidden = torch.ones(5, 5, dtype=torch.bool).triu(1)
    report = assert_matches_eager(function, *torch.randn(3, 2, 3, 5, 8), torch.randn(2, 3, 1, 5), hidden)
    (node,) = report.graphs["fuse"].graph.find_nodes(op="call_function", target=attention)
    args = AttentionArgs.of(node)
    assert (args.key_bias.meta["val"].shape, args.mask.meta["val"].shape) == ((2, 3, 1, 5), (1, 1, 5, 5))


def test_scattered_indices_may_repeat_or_lie_out_of_range():
    def attend(q, k, v, indices):
        keys = k.shape[2]
        columns = torch.where(indices.ge(0) & indices.lt(keys), indices, keys)
        mask = torch.zeros(*indices.shape[:-1], keys + 1, dtype=torch.bool)
        mask.scatter_(-1, columns, True)
        return F.scaled_dot_product_attention(q, k, v, mask[..., :keys].unsqueeze(1))

    indices = torch.randint(-2, 9, (2, 20, 5))
    indices[0, 0] = -1
    report = assert_matches_eager(attend, torch.randn(2, 4, 20, 8), *torch.randn(2, 2, 4, 7, 8), indices)
    assert report.ops()[:2] == ["tensorcast.distinct_keys", "tensorcast.sparse_attention"]


@pytest.mark.parametrize("count", [3, 9])
def test_an_indexers_top_k_under_a_mask_selects_the_keys_of_attention(count):
    def attend(q, k, v, index_q, index_k, weights, mask):
        by_head = F.relu(index_q @ index_k.transpose(-1, -2).unsqueeze(1) * 0.5)
        scores = (weights.unsqueeze(-2) @ by_head).squeeze(-2).masked_fill(~mask[:, 0], -torch.inf)
        best = scores.topk(min(count, scores.shape[-1])).indices
        hidden = best.new_ones(scores.shape, dtype=torch.bool).scatter(-1, best, False).unsqueeze(1)
        return F.scaled_dot_product_attention(q, k, v, mask & ~hidden)

    mask = torch.ones(2, 1, 6, 6, dtype=torch.bool).tril()
    indexer = torch.randn(2, 6, 24, 4), torch.randn(2, 6, 4), torch.randn(2, 6, 24)
    report = assert_matches_eager(attend, *torch.randn(3, 2, 3, 6, 8), *indexer, mask)
    assert_op_counts(report, {f"tensorcast.{op}": 1 for op in ("index_scores", "top_keys", "sparse_attention")})
