"""Top-k routing for a mixture of experts."""

import triton
import triton.language as tl

from tensorcast.kernels.triton.common import await_inputs, prefetch_row

TAKEN = tl.constexpr(-(2**31))  # the key of what has been chosen already, and of padding


@triton.jit
def sort_keys(x, valid):
    """Map floats to integers of the same order, which a warp reduces in one instruction.

    NaN ranks highest, as it does for `torch.topk`.
    """
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return tl.where(valid, tl.where(x != x, 0x7FFFFFFF, bits ^ (bits >> 31 & 0x7FFFFFFF)), TAKEN)


@triton.jit
def _argmax(keys, index):
    """Return the lowest index among the highest keys."""
    return tl.min(tl.where(keys == tl.max(keys), index, 0x7FFFFFFF))


@triton.jit
def _score(x, valid, KIND: tl.constexpr):
    if KIND == "softmax":
        x = tl.where(valid, tl.exp(x - tl.max(tl.where(valid, x, float("-inf")))), 0.0)
        x = tl.div_rn(x, tl.sum(x))
    elif KIND == "sigmoid":
        x = tl.div_rn(1.0, 1.0 + tl.exp(-x))
    return x


@triton.jit
def route_kernel(
    logits,
    bias,
    expert_scales,
    weights,
    ids,
    stride,
    fill,
    eps,
    scale,
    logit_scale,
    TOP: tl.constexpr,
    SCORING: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_TOP: tl.constexpr,
    WEIGHING: tl.constexpr,
    PDL: tl.constexpr,
):
    """Compute `ops.route` in fp32 for one token a program, into weights and ids [tokens, TOP].

    Experts are ranked by score + bias, and ties go to the lower id. Groups are ranked by the sum of their GROUP_TOP
    best experts, and an expert outside the KEPT_GROUPS best is ranked as `fill`. The weights use the scores without the
    bias.
    """
    token = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
    member = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    valid = (group < GROUPS) & (member < GROUP_SIZE)
    expert = tl.where(valid, group * GROUP_SIZE + member, -1)
    if PDL and token == 0:
        prefetch_row(expert_scales, GROUPS * GROUP_SIZE)
    await_inputs(PDL)
    scores = _score(tl.load(logits + token * stride + expert, valid, 0.0).to(tl.float32) * logit_scale, valid, SCORING)
    ranked = scores if bias is None else scores + tl.load(bias + expert, valid, 0.0).to(tl.float32)
    if GROUPS > 1:
        remaining = tl.where(valid, ranked, float("-inf"))
        group_score = 0.0
        for _ in tl.static_range(GROUP_TOP):
            highest, place = tl.max(remaining, 1, return_indices=True, keep_dims=True)
            remaining = tl.where(member == place, float("-inf"), remaining)
            group_score += highest
        group_keys = sort_keys(group_score, group < GROUPS)
        for _ in tl.static_range(KEPT_GROUPS):
            group_keys = tl.where(group == _argmax(group_keys, group), TAKEN, group_keys)
        ranked = tl.where(group_keys == TAKEN, ranked, fill)

    keys = sort_keys(ranked, valid)
    choice = tl.arange(0, triton.next_power_of_2(TOP))
    top_ids = tl.zeros_like(choice)
    top_scores = tl.zeros(choice.shape, tl.float32)
    for turn in tl.static_range(TOP):
        best = _argmax(keys, expert)
        keys = tl.where(expert == best, TAKEN, keys)
        score = tl.sum(tl.where(expert == best, scores.to(tl.int32, bitcast=True), 0)).to(tl.float32, bitcast=True)
        top_ids = tl.where(choice == turn, best, top_ids)
        top_scores = tl.where(choice == turn, score, top_scores)
    if WEIGHING == "sum":
        top_scores = tl.div_rn(top_scores, tl.sum(top_scores) + eps)
    else:
        top_scores = _score(top_scores, choice < TOP, WEIGHING)
    top_scores *= scale
    if expert_scales is not None:
        top_scores *= tl.load(expert_scales + top_ids, choice < TOP, 0.0).to(tl.float32)
    tl.store(weights + token * TOP + choice, top_scores, choice < TOP)
    tl.store(ids + token * TOP + choice, top_ids, choice < TOP)
