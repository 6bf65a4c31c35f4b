"""Sampling and log probabilities in PyTorch. This defines what the kernels compute, and runs where they cannot.

A token is drawn by the Gumbel-max trick: it is the argmax of score / temperature + noise, over the tokens that top-k,
top-p and min-p keep. The noise is a hash of the request's key, the index of the new token and the token's id. So a
draw does not depend on the batch, and a rounding error in the scores changes it only where two sums nearly tie.
"""

import math

import torch
from torch import Tensor

from tensorcast.engine.sampling.batch import Batch
from tensorcast.kernels.sampling_state import COUNT_SHIFT, HASH_FIRST, HASH_SECOND, MAX_COUNT, NO_TOKEN

# Bounds on the memory that `sample` and `top_logprobs` take for each logit, with that of a GPU's sort.
SAMPLE_BYTES = 64
LOGPROBS_BYTES = 32
# Probabilities are summed as integers of this scale, because a GPU's running sum of floats differs from run to run.
FIXED_POINT_SCALE = 2.0**40
LOW_BITS = 2**32 - 1


def _mix_(bits: Tensor) -> Tensor:
    """Hash 32-bit numbers in place. They are held in int64, because PyTorch cannot shift a uint32."""
    bits.bitwise_xor_(bits >> 16).mul_(HASH_FIRST).bitwise_and_(LOW_BITS)
    bits.bitwise_xor_(bits >> 15).mul_(HASH_SECOND).bitwise_and_(LOW_BITS)
    return bits.bitwise_xor_(bits >> 15)


def gumbel_noise(batch: Batch, vocab_size: int) -> Tensor:
    """Return [rows, vocabulary] of -log(-log(1 - u)). The largest noise comes from a small u, where fp32 is finest."""
    first_key = _mix_((batch.param("key_low") ^ batch.num_generated) & LOW_BITS)
    second_key = _mix_((batch.param("key_high") ^ first_key) & LOW_BITS)
    token_ids = torch.arange(vocab_size, device=first_key.device)
    bits = _mix_(_mix_(token_ids ^ first_key).bitwise_xor_(second_key))
    uniform = bits.float().add_(0.5).mul_(2.0**-32).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _apply_top_k(scores: Tensor, batch: Batch) -> None:
    top_k = batch.param("top_k").long()
    highest = scores.topk(int(batch.host_params["top_k"].max())).values
    kth = highest.gather(1, (top_k - 1).clamp(min=0))
    scores.masked_fill_((scores < kth) & (top_k > 0), -math.inf)


def _sorted(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores in descending order, with their ids. Banned ones may be left out.

    On a CPU, counting the others costs no wait, and spares most of the sort after a top-k.
    """
    num_allowed = int((scores > -math.inf).sum(-1).max()) if scores.is_cpu else scores.shape[1]
    if 2 * num_allowed > scores.shape[1]:
        return scores.sort(dim=-1, descending=True, stable=True)
    token_ids = scores.topk(max(num_allowed, 1)).indices.sort().values
    ordered, order = scores.gather(1, token_ids).sort(dim=-1, descending=True, stable=True)
    return ordered, token_ids.gather(1, order)


def _apply_top_p(scores: Tensor, batch: Batch) -> None:
    """Keep each token if those before it have less than p of the probability. Equal scores are in the order of ids."""
    ordered, token_ids = _sorted(scores)
    scaled = (ordered - ordered[:, :1]).mul_(batch.param("inverse_temperature"))
    cumulative = scaled.exp_().mul_(FIXED_POINT_SCALE).long().cumsum_(-1)
    top_p = batch.param("top_p")
    wanted = (cumulative[:, -1:].double() * top_p).ceil().long()
    last_kept = torch.searchsorted(cumulative, wanted)
    is_dropped = (torch.arange(ordered.shape[1], device=scores.device) > last_kept) & (top_p < 1)
    scores.scatter_(1, token_ids, ordered.masked_fill_(is_dropped, -math.inf))


def truncate(scores: Tensor, batch: Batch) -> None:
    """Ban the tokens that top-k, then top-p and then min-p drop."""
    if batch.host_params["top_k"].any():
        _apply_top_k(scores, batch)
    if (batch.host_params["top_p"] < 1).any():
        _apply_top_p(scores, batch)
    if (batch.host_params["min_p_offset"] > -math.inf).any():
        scores.masked_fill_(scores < scores.amax(-1, keepdim=True) + batch.param("min_p_offset"), -math.inf)


def _record(token_ids: Tensor, batch: Batch) -> None:
    """Keep valid token ids as the requests' last ones, and count them."""
    state = batch.table.state
    state.last_token_ids.index_copy_(0, batch.req_indices, token_ids.to(state.last_token_ids.dtype))
    if batch.host_params["has_token_state"].any():
        token_state = state.token_state.view(-1)
        places = batch.req_indices * batch.table.vocab_size + token_ids
        before = token_state.index_select(0, places)
        after = torch.where(before >> COUNT_SHIFT < MAX_COUNT, before + (1 << COUNT_SHIFT), before)
        token_state.index_copy_(0, places, after)


def choose(scores: Tensor, batch: Batch) -> Tensor:
    """Choose a token for each row of the processors' scores, which it overwrites. Returns [rows]."""
    highest = scores.amax(-1, keepdim=True)
    inverse_temperature = batch.param("inverse_temperature")
    is_greedy = inverse_temperature == 0
    token_ids = scores.argmax(-1, keepdim=True)
    if batch.host_params["inverse_temperature"].any():
        truncate(scores, batch)
        perturbed = scores.sub_(highest).mul_(inverse_temperature).add_(gumbel_noise(batch, scores.shape[1]))
        token_ids = torch.where(is_greedy, token_ids, perturbed.argmax(-1, keepdim=True))
    # Where every token is banned, greedy search takes the first, as in transformers. Sampling cannot.
    has_token = highest.isfinite() | (is_greedy & (highest < 0))
    return torch.where(has_token, token_ids, NO_TOKEN)[:, 0]


def sample(scores: Tensor, batch: Batch) -> Tensor:
    """Choose a token for each row, and record it."""
    token_ids = choose(scores, batch)
    _record(token_ids.clamp(min=0), batch)
    return token_ids


def _most_likely(logits: Tensor, count: int) -> Tensor:
    """Return the ids of the highest logits. Equal logits are in the order of their ids, which `topk` does not keep."""
    bits = (logits.float() + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    ordered = torch.where(bits < 0, bits ^ (2**31 - 1), bits)
    keys = ordered.long().mul_(2**32).sub_(torch.arange(logits.shape[1], device=logits.device))
    return keys.topk(count).indices


def top_logprobs(logits: Tensor, targets: Tensor, count: int) -> Tensor:
    """Return fp64 [rows, 2, 1 + count]: the ids of a row's target and its most likely tokens, then their logprobs.

    A target outside the vocabulary has a log probability of -inf.
    """
    token_ids = targets[:, None]
    if count:
        token_ids = torch.cat([token_ids, _most_likely(logits, count)], 1)
    columns = token_ids.clamp(0, logits.shape[1] - 1)
    shifted = logits.float() - logits.amax(-1, keepdim=True)
    chosen = shifted.gather(1, columns)
    total = shifted.exp_().sum(-1, keepdim=True)  # on a CPU, the sum inside `log_softmax` loses two more digits
    logprobs = (chosen - total.log()).masked_fill_(columns != token_ids, -math.inf)
    return torch.stack([token_ids.double(), logprobs.double()], 1)
