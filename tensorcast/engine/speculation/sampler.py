"""Samples every position of a run as if the drafts before it had been accepted, and then keeps those that were.

A draft is accepted if the model's own sample at its position is that token. The noise of a sample depends only on the
request's seed and the position. So the output is that of an engine without drafts, token for token. For a draft that is
certain, this is rejection sampling: it stands with the model's probability for it, and otherwise the sample comes from
the other tokens. A drafter that samples takes the same noise, so that similar distributions mostly give one token.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tensorcast.engine.request import Logprobs
from tensorcast.engine.sampling import NO_TOKEN, SampledRows, Sampler
from tensorcast.engine.sampling import reference as sampling_reference
from tensorcast.engine.sampling.batch import Batch
from tensorcast.engine.sampling.masks import TokenMasks, is_allowed, masked_logits
from tensorcast.engine.sampling.processors import apply_processors
from tensorcast.engine.sampling.requests import PAD, RequestTable
from tensorcast.engine.sampling.sampler import WARM_UP_PARAMS, logprobs_as_dict, row_parts, wait_for_logprobs
from tensorcast.engine.settings import GenerationSettings
from tensorcast.engine.speculation.reference import count_tokens, implementation
from tensorcast.engine.transfer import Transfers
from tensorcast.kernels.speculation_state import FIRST_SAMPLE, NUM_DRAFTED, NUM_NEW, Texts

MAX_ROWS_AT_ONCE = 128  # unless there are more requests; the kernels keep 4 bytes for each logit of these rows


class Verified(NamedTuple):
    """What a step has given one request."""

    tokens: list[int]  # its accepted drafts and one more, which may be NO_TOKEN
    logprobs: list[Logprobs] | None
    num_drafts: int  # that it had room for
    num_drafted: int  # that the drafter had


class _BatchAfterDrafts(Batch):
    """Each row's text goes on with the drafts before its position. `rows.lengths` are only lower bounds."""

    def __init__(self, table: RequestTable, rows: SampledRows, texts: Texts) -> None:
        super().__init__(table, rows)
        self._texts = texts
        self._text_lengths = texts.lengths[self.req_indices, None]
        self._drafts = texts.drafts[self.req_indices].clamp(0, table.vocab_size - 1)

    @cached_property
    def token_state(self) -> Tensor:
        token_state = self.table.state.token_state.index_select(0, self.req_indices)
        num_rows, max_drafts = self._drafts.shape
        is_earlier = torch.arange(max_drafts, device=token_state.device) < self.lengths - self._text_lengths
        count_tokens(token_state, torch.arange(num_rows, device=token_state.device), self._drafts, is_earlier)
        return token_state.mul_(self.param("has_token_state"))

    @cached_property
    def token_ids(self) -> Tensor:
        max_drafts = self._drafts.shape[1]
        longest = max(self.rows.lengths) + 2 * max_drafts  # those in flight, and this step's
        known = self._texts.token_ids[:, :longest].index_select(0, self.req_indices)
        positions = torch.arange(known.shape[1], device=known.device)
        drafted = self._drafts.gather(1, (positions - self._text_lengths).clamp(0, max_drafts - 1))
        return torch.where(positions < self._text_lengths, known, drafted).masked_fill_(positions >= self.lengths, PAD)


class VerifyingSampler(Sampler):
    """Choosing a token records nothing. `accept` records the tokens that stand, in `texts` and for the penalties."""

    def __init__(
        self,
        settings: GenerationSettings,
        max_num_reqs: int,
        vocab_size: int,
        last_token_ids: Tensor,
        transfers: Transfers,
        texts: Texts,
        use_kernels: bool,
    ) -> None:
        max_rows = max(min(max_num_reqs * (texts.drafts.shape[1] + 1), MAX_ROWS_AT_ONCE), max_num_reqs)
        sizes = max_num_reqs, texts.token_ids.shape[1], vocab_size
        super().__init__(
            settings, *sizes, last_token_ids, transfers, use_kernels=use_kernels, max_rows=max_rows, keeps_history=False
        )
        self._texts = texts
        self._ops = implementation(last_token_ids.device, use_kernels)

    def choose(self, logits: Tensor, rows: SampledRows, masks: TokenMasks | None = None) -> Tensor:
        """Return a token for each row, at the position in `rows.on_device`, after the request's earlier drafts."""
        self._check_logits(logits, len(rows.req_indices))
        self._table.upload_params()
        if masks:
            logits = masked_logits(logits, masks, self._transfers)
        if len(logits) <= self._max_sampled_rows:
            return self._choose_in_part(logits, rows)
        parts = row_parts(len(logits), self._max_sampled_rows)
        return torch.cat([self._choose_in_part(logits[part], rows.part(part)) for part in parts])

    def choose_drafts(self, rows: SampledRows, dtype: torch.dtype, logits: Tensor, on_device: Tensor) -> Tensor:
        """Do `choose` for a drafter, whose logits are first given the model's vocabulary and `dtype`.

        `on_device` may have several rows for each of `rows`, which only tell which work no request needs.
        """
        if logits.shape[1] != self._vocab_size:
            logits = F.pad(logits, (0, self._vocab_size - logits.shape[1]), value=-math.inf)
        if len(logits) > self._max_sampled_rows:
            parts = row_parts(len(logits), self._max_sampled_rows)
            return torch.cat([self.choose_drafts(rows, dtype, logits[part], on_device[:, part]) for part in parts])
        self._table.upload_params()
        return self._choose_in_part(logits.to(dtype).contiguous(), rows._replace(on_device=on_device.contiguous()))

    def accept(self, sampled: Tensor, req_indices: Tensor, num_drafts: Tensor, run_length: int) -> Tensor:
        """See `reference.accept`."""
        return self._ops.accept(sampled, req_indices, num_drafts, run_length, self._texts, self._table.state)

    def download(
        self,
        results: Tensor,
        logits: Tensor,
        sampled: Tensor,
        req_indices: list[int],
        num_drafts: list[int],
        masks: TokenMasks | None = None,
    ) -> Callable[[], list[Verified]]:
        """Start copying the results of `accept`, with any logprobs. The lists have an entry for each request."""
        run_length = results.shape[1] - FIRST_SAMPLE
        wait_for_results = self._transfers.download(results)
        counts = None
        if not self._num_logprobs.keys().isdisjoint(req_indices):
            counts = list(map(self._num_logprobs.get, req_indices))
            downloads = self._top_logprobs(logits, sampled, max(count or 0 for count in counts))

        def finish() -> list[Verified]:
            verified = [
                Verified(row[FIRST_SAMPLE : FIRST_SAMPLE + row[NUM_NEW]], None, asked, row[NUM_DRAFTED])
                for row, asked in zip(wait_for_results().tolist(), num_drafts, strict=True)
            ]
            for row, mask in (masks or {}).items():
                tokens, offset = verified[row // run_length].tokens, row % run_length
                if offset < len(tokens) and not is_allowed(mask, tokens[offset]):
                    tokens[offset:] = [NO_TOKEN]
            if counts is None:
                return verified
            rows = wait_for_logprobs(downloads)
            return [
                _with_logprobs(result, rows[index * run_length : (index + 1) * run_length], count)
                for index, (result, count) in enumerate(zip(verified, counts, strict=True))
            ]

        return finish

    def warm_up(self, logits: Tensor) -> None:
        """Run all that any request can need, and wait. It takes the first row, so no request may be running."""
        for params in WARM_UP_PARAMS:
            self.start(0, params, [0], [], 0)
            self._texts.lengths[:1].fill_(1)
            rows = SampledRows([0], [1], self._transfers.upload(np.array([[0], [1]], np.int64)))
            sampled = self.choose(logits[:1], rows)
            results = self.accept(sampled, rows.on_device[0], rows.on_device[0], 1)
            self.download(results, logits[:1], sampled, [0], [0])()

    def _choose_in_part(self, logits: Tensor, rows: SampledRows) -> Tensor:
        state = self._table.state
        if self._kernels and not self._has_config_processors:
            return self._kernels.sample(logits, rows.on_device, state, edits=True, texts=self._texts)
        batch = _BatchAfterDrafts(self._table, rows, self._texts)
        scores = apply_processors(self._processors, logits.detach(), batch)
        if self._kernels:
            return self._kernels.sample(scores, rows.on_device, state, edits=False, texts=self._texts)
        return sampling_reference.choose(scores, batch)


def _with_logprobs(result: Verified, rows: list[np.ndarray], count: int | None) -> Verified:
    if count is None:
        return result
    pairs = zip(result.tokens, rows, strict=False)
    return result._replace(logprobs=[logprobs_as_dict(row, count) for token, row in pairs if token != NO_TOKEN])
