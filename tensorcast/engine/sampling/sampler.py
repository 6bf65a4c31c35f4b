"""The sampler: it starts the work on the device, and gives results that wait for it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tensorcast.config.sampling import MAX_LOGPROBS, SamplingParams
from tensorcast.engine.sampling import reference
from tensorcast.engine.sampling.batch import Batch, SampledRows
from tensorcast.engine.sampling.masks import TokenMasks, is_allowed, masked_logits
from tensorcast.engine.sampling.processors import (
    REQUEST_PROCESSORS,
    apply_processors,
    build_processors,
    processor_bytes,
)
from tensorcast.engine.sampling.requests import RequestTable
from tensorcast.engine.settings import NEUTRAL, GenerationSettings
from tensorcast.engine.transfer import Download, Transfers
from tensorcast.kernels.gpu import Launch, find_gpu, gpu_of, launching_for
from tensorcast.kernels.sampling_state import NO_TOKEN
from tensorcast.utils.errors import TensorcastError

if TYPE_CHECKING:
    from tensorcast.kernels.sampling import SamplingKernels

MAX_WORKING_BYTES = 2**29  # rows are taken in parts whose temporaries fit in this
MAX_SCORED_ROWS = 512  # in one part
SMALL_TENSORS_BYTES = 2**22  # for tokens and logprobs, and for the allocator's rounding

# Between them, these take every branch of the PyTorch path.
_GREEDY = SamplingParams(**NEUTRAL, max_new_tokens=1, seed=0, stop_tokens=[0])
_WITH_EVERYTHING = dataclasses.replace(
    _GREEDY,
    min_new_tokens=1,
    temperature=1.0,
    top_k=2,
    top_p=0.5,
    min_p=0.1,
    repetition_penalty=2.0,
    presence_penalty=1.0,
    logit_bias={0: 1.0},
    logprobs=MAX_LOGPROBS,
)
WARM_UP_PARAMS = _GREEDY, _WITH_EVERYTHING


class Sampled(NamedTuple):
    token: int  # or NO_TOKEN
    logprobs: dict[int, float] | None = None  # the sampled token, and then the most likely in order


def row_parts(num_rows: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, num_rows, size))


def _rows_that_fit(row_bytes: int, most: int) -> int:
    return max(min(MAX_WORKING_BYTES // max(row_bytes, 1), most), 1)


def _kernels_for(vocab_size: int, max_rows: int, device: torch.device) -> "SamplingKernels | None":
    gpu = find_gpu(device)
    if isinstance(gpu, str):
        return None
    from tensorcast.kernels.sampling import SamplingKernels  # it imports Triton

    return SamplingKernels(vocab_size, max_rows, device, gpu)


def wait_for_logprobs(downloads: list[Download]) -> list[np.ndarray]:
    return [row for download in downloads for row in download()]


def logprobs_as_dict(row: np.ndarray, count: int) -> dict[int, float]:
    """Return a row of `top_logprobs` with only its `count` most likely tokens. One of them may be the target."""
    token_ids, logprobs = row[:, : 1 + count].tolist()
    return dict(zip(map(int, token_ids), logprobs, strict=True))


class Sampler:
    """Samples for up to `max_num_reqs` running requests of up to `max_length` tokens, from `vocab_size` logits.

    Each sampled token is written to `last_token_ids` and counted for the penalties on the device, so the host may
    launch later steps before it reads the token. All calls take effect in the order of the device's current stream.

    Our kernels run where they can, unless `use_kernels` is false. PyTorch applies the processors of `settings`.
    """

    def __init__(
        self,
        settings: GenerationSettings,
        max_num_reqs: int,
        max_length: int,
        vocab_size: int,
        last_token_ids: Tensor,
        transfers: Transfers,
        *,
        use_kernels: bool = True,
        max_rows: int | None = None,
        keeps_history: bool = True,
    ) -> None:
        """`max_rows` and `keeps_history` are for a sampler of several rows a request, which has their tokens itself."""
        max_rows = max_rows or max_num_reqs
        self._settings = settings
        self._vocab_size = vocab_size
        self._transfers = transfers
        self._processors = build_processors(settings, transfers)
        self._has_config_processors = self._processors != REQUEST_PROCESSORS
        history_length = max_length if self._has_config_processors else None
        kept_length = history_length if keeps_history else None
        self._table = RequestTable(settings, max_num_reqs, kept_length, vocab_size, last_token_ids, transfers)
        self._kernels = _kernels_for(vocab_size, max_rows, last_token_ids.device) if use_kernels else None
        self._num_logprobs: dict[int, int] = {}  # by `req_index`, for the requests that ask for any

        # The temporary memory for each row.
        self._sampled_row_bytes = 0
        if self._has_config_processors or not self._kernels:
            self._sampled_row_bytes = processor_bytes(settings, vocab_size, history_length or 0)
        if self._kernels:
            self._scored_row_bytes = self._kernels.logprobs_row_bytes
        else:
            self._sampled_row_bytes += reference.SAMPLE_BYTES * vocab_size
            self._scored_row_bytes = reference.LOGPROBS_BYTES * vocab_size
        self._max_sampled_rows = _rows_that_fit(self._sampled_row_bytes, max_rows)
        self._max_scored_rows = _rows_that_fit(self._scored_row_bytes, MAX_SCORED_ROWS)

    def start(self, req_index: int, params: SamplingParams, prompt: list[int], outputs: list[int], stream: int) -> None:
        """Give a row to a request that is admitted, or that returns with its `outputs` after a preemption.

        `params` is resolved, and has a seed and `max_new_tokens`. A draw depends only on that seed, the `stream` and
        the index of the new token.
        """
        self._table.start(req_index, params, prompt, outputs, stream)
        self._num_logprobs.pop(req_index, None)
        if params.logprobs is not None:
            self._num_logprobs[req_index] = params.logprobs

    def sample(self, logits: Tensor, rows: SampledRows, masked: Tensor | None = None) -> Callable[[], list[Sampled]]:
        """Start sampling from logits [rows, vocabulary]. Call the result once, to wait for the tokens.

        A row gets NO_TOKEN if its logits have a NaN or +inf, or if it samples and all tokens are banned. If `masked`
        logits are given, the tokens are chosen by those, and only the logprobs come from `logits`.
        """
        if not rows.req_indices:
            return list
        self._check_logits(logits, len(rows.req_indices))
        self._table.upload_params()
        token_ids = self._choose_tokens(logits if masked is None else masked, rows)
        tokens = self._transfers.download(token_ids)
        if self._num_logprobs.keys().isdisjoint(rows.req_indices):
            return lambda: list(map(Sampled, tokens().tolist()))

        counts = list(map(self._num_logprobs.get, rows.req_indices))
        downloads = self._top_logprobs(logits, token_ids, max(count or 0 for count in counts))

        def finish() -> list[Sampled]:
            results = []
            for token, row, count in zip(tokens().tolist(), wait_for_logprobs(downloads), counts, strict=True):
                logprobs = None if count is None or token == NO_TOKEN else logprobs_as_dict(row, count)
                results.append(Sampled(token, logprobs))
            return results

        return finish

    def sample_within(self, masks: TokenMasks, logits: Tensor, rows: SampledRows) -> Callable[[], list[Sampled]]:
        """Do `sample`, with some rows limited to the tokens of a mask. One whose settings ban them all has NO_TOKEN."""
        wait = self.sample(logits, rows, masked_logits(logits, masks, self._transfers) if masks else None)

        def finish() -> list[Sampled]:
            results = wait()
            for row, mask in masks.items():
                if not is_allowed(mask, results[row].token):
                    results[row] = Sampled(NO_TOKEN)
            return results

        return finish

    def score(self, logits: Tensor, targets: list[int], counts: list[int]) -> Callable[[], list[dict[int, float]]]:
        """Start computing the logprobs of each row's target and its `counts` most likely tokens.

        Call the result once, to wait for them. They are NaN in a row whose logits have a NaN or +inf.
        """
        if not targets:
            return list
        self._check_logits(logits, len(targets))
        counts = list(counts)
        on_device = self._transfers.upload(np.array(targets, np.int64))
        downloads = self._top_logprobs(logits, on_device, max(counts))
        return lambda: list(map(logprobs_as_dict, wait_for_logprobs(downloads), counts))

    def warm_up(self, logits: Tensor) -> None:
        """Run all that any request can need on logits of this dtype, and wait. No request's state is touched."""
        for params in WARM_UP_PARAMS:
            scratch, rows = self._scratch_request(params)
            scratch.sample(logits[:1], rows)()

    def launches(self, logits: Tensor) -> list[Launch]:
        """Return the launches of `warm_up` without running them, so that `precompile` can compile them in threads."""
        found: list[Launch] = []
        if self._kernels:
            scratch, rows = self._scratch_request(_GREEDY)
            scratch._table.upload_params()
            with launching_for(gpu_of(logits), found.append):
                token_ids = scratch._choose_tokens(logits[:1], rows)
                self._kernels.top_logprobs(logits[:1], token_ids, 0)
        return found

    def reserved_bytes(self) -> int:
        """Return the most device memory that it ever takes: its state, which it already holds, and temporaries."""
        held = self._table.nbytes + (self._kernels.nbytes if self._kernels else 0)
        sampling = self._max_sampled_rows * self._sampled_row_bytes
        scoring = self._max_scored_rows * self._scored_row_bytes
        return held + max(sampling, scoring) + SMALL_TENSORS_BYTES

    def _scratch_request(self, params: SamplingParams) -> tuple["Sampler", SampledRows]:
        """Return a sampler with a single request, which launches the same kernels as this one."""
        last_token_ids = self._table.state.last_token_ids.new_zeros(1)
        use_kernels = self._kernels is not None
        scratch = Sampler(
            self._settings, 1, 2, self._vocab_size, last_token_ids, self._transfers, use_kernels=use_kernels
        )
        scratch.start(0, params, [0], [], 0)
        return scratch, SampledRows([0], [1], self._transfers.upload(np.array([[0], [1]], np.int64)))

    def _check_logits(self, logits: Tensor, num_rows: int) -> None:
        """Raise for logits that would make a kernel read outside them."""
        if logits.shape != (num_rows, self._vocab_size) or (logits.stride(1) != 1 and self._vocab_size > 1):
            raise TensorcastError(
                f"the sampler needs {num_rows} contiguous rows of {self._vocab_size} logits, but the model gave a "
                f"tensor of shape {tuple(logits.shape)} and strides {logits.stride()}"
            )

    def _choose_tokens(self, logits: Tensor, rows: SampledRows) -> Tensor:
        if self._kernels and not self._has_config_processors:
            return self._kernels.sample(logits, rows.on_device, self._table.state, edits=True)
        parts = row_parts(len(logits), self._max_sampled_rows)
        token_ids = torch.cat([self._process_and_choose(logits[part].detach(), rows.part(part)) for part in parts])
        if self._has_config_processors:
            self._table.append_to_history(rows.on_device[0], rows.on_device[1], token_ids)
        return token_ids

    def _process_and_choose(self, logits: Tensor, rows: SampledRows) -> Tensor:
        batch = Batch(self._table, rows)
        scores = apply_processors(self._processors, logits, batch)
        if self._kernels:
            return self._kernels.sample(scores, rows.on_device, self._table.state, edits=False)
        return reference.sample(scores, batch)

    def _top_logprobs(self, logits: Tensor, targets: Tensor, count: int) -> list[Download]:
        top_logprobs = self._kernels.top_logprobs if self._kernels else reference.top_logprobs
        count = min(count, self._vocab_size)
        return [
            self._transfers.download(top_logprobs(logits[part].detach(), targets[part], count))
            for part in row_parts(len(logits), self._max_scored_rows)
        ]
