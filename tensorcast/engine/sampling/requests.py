"""Keeps each running request's settings and tokens on the device, because the host learns new tokens steps later."""

import hashlib
import math
import struct

import numpy as np
import torch
from torch import Tensor

from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.settings import GenerationSettings
from tensorcast.engine.transfer import Transfers
from tensorcast.kernels.sampling_state import (
    BIAS_COLUMNS,
    BIAS_SHIFT,
    COUNT_SHIFT,
    IN_PROMPT,
    IS_STOP,
    MAX_COUNT,
    RowParams,
    SamplingState,
)

PAD = 2**31 - 1  # follows a request's last token in the history
MAX_LENGTH = 2**31 - 1
TINY = 1e-30  # this and its inverse are normal fp32 numbers, also when they are multiplied by a small factor
PARAMS_DTYPE = np.dtype(
    [(name, np.float32 if kind is float else np.int32) for name, kind in RowParams.__annotations__.items()]
)


def _within_fp32(value: float) -> float:
    return min(max(value, TINY), 1 / TINY)


def _random_key(seed: int, stream: int) -> tuple[int, int]:
    """Return the two int32 from which all of a request's draws follow."""
    digest = hashlib.blake2b(f"{seed:x} {stream:x}".encode(), digest_size=8).digest()
    return struct.unpack("<ii", digest)


def _min_length(params: SamplingParams, prompt_length: int, settings: GenerationSettings) -> int:
    """Return the length below which the stop tokens are banned. As in transformers, `min_new_tokens` goes first."""
    if params.min_new_tokens or settings.min_new_tokens is not None:
        return prompt_length + (params.min_new_tokens or 0)
    return settings.min_length or 0


def _token_state(params: SamplingParams, prompt: list[int], outputs: list[int]) -> np.ndarray:
    """Return [2, tokens]: the distinct ids whose state is not 0, and their states."""

    def array(token_ids: object) -> np.ndarray:
        return np.array(token_ids, np.int64)

    output_ids, counts = np.unique(array(outputs), return_counts=True)
    biased_ids = array(list(params.logit_bias or ()))
    parts = [
        (output_ids, counts.clip(max=MAX_COUNT) << COUNT_SHIFT),
        (biased_ids, np.arange(1, len(biased_ids) + 1) << BIAS_SHIFT),
        (array(list(params.stop_tokens or ())), array(IS_STOP)),
    ]
    if params.repetition_penalty != 1:
        parts.append((array(prompt), array(IN_PROMPT)))
    token_ids = np.unique(np.concatenate([ids for ids, _ in parts]))
    states = np.zeros_like(token_ids)
    for ids, bits in parts:
        states[token_ids.searchsorted(ids)] |= bits
    return np.stack([token_ids, states])


class RequestTable:
    """A row of sampling state for each `req_index`. Given a `max_length`, it keeps each request's tokens as well."""

    def __init__(
        self,
        settings: GenerationSettings,
        max_num_reqs: int,
        max_length: int | None,
        vocab_size: int,
        last_token_ids: Tensor,
        transfers: Transfers,
    ) -> None:
        self.settings = settings
        self.vocab_size = vocab_size
        self.transfers = transfers
        self.host_params = np.zeros(max_num_reqs, PARAMS_DTYPE)
        self._params_changed = True

        def table(width: int, dtype: torch.dtype) -> Tensor:
            with torch.inference_mode(False):
                return torch.empty((max_num_reqs, width), dtype=dtype, device=last_token_ids.device)

        self.state = SamplingState(
            params=table(len(RowParams._fields), torch.int32),
            token_state=table(vocab_size, torch.int32),
            biases=table(BIAS_COLUMNS, torch.float32),
            last_token_ids=last_token_ids,
        )
        # The last column takes the tokens that are sampled past the greatest length.
        self.history = None if max_length is None else table(max_length + 1, torch.int64)

    @property
    def nbytes(self) -> int:
        tables = self.state.params, self.state.token_state, self.state.biases, self.history
        return sum(table.nbytes for table in tables if table is not None)

    def start(self, req_index: int, params: SamplingParams, prompt: list[int], outputs: list[int], stream: int) -> None:
        """Give a row to a request. A request without penalties, biases or bans needs no launch of its own."""
        row = self._row_params(params, len(prompt), len(outputs), stream)
        self.host_params[req_index] = row
        self._params_changed = True
        if row.has_token_state:
            self._write_token_state(req_index, _token_state(params, prompt, outputs))
        if params.logit_bias:
            biases = torch.tensor([0.0, *params.logit_bias.values()], dtype=torch.float32, device="cpu")
            self.transfers.upload(biases.numpy(), out=self.state.biases[req_index, : len(biases)])
        if self.history is not None:
            token_ids = np.array(prompt + outputs, np.int64)
            self.history[req_index].fill_(PAD)
            self.transfers.upload(token_ids, out=self.history[req_index, : len(token_ids)])

    def upload_params(self) -> None:
        """Send the settings of all requests that have started since the last call, in one launch."""
        if self._params_changed:
            self.transfers.upload(self.host_params.view(np.int32).reshape(self.state.params.shape), self.state.params)
            self._params_changed = False

    def append_to_history(self, req_indices: Tensor, lengths: Tensor, token_ids: Tensor) -> None:
        """Write each request's sampled token after its end."""
        assert self.history is not None
        width = self.history.shape[1]
        places = req_indices * width + lengths.clamp(max=width - 1)
        self.history.view(-1).index_copy_(0, places, token_ids.clamp(min=0))

    def _row_params(self, params: SamplingParams, prompt_length: int, num_outputs: int, stream: int) -> RowParams:
        assert params.seed is not None and params.max_new_tokens is not None
        temperature = _within_fp32(params.temperature) if params.temperature else 0.0
        top_k = params.top_k if params.top_k and params.top_k < self.vocab_size else 0
        top_p = TINY if top_k == 1 else _within_fp32(params.top_p or 1.0)  # of equal tokens, top-p keeps the first
        min_length = _min_length(params, prompt_length, self.settings)
        if not params.stop_tokens or min_length <= prompt_length + num_outputs:
            min_length = 0
        has_penalties = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        config_reads_stop_tokens = self.settings.bad_words_ids or self.settings.exponential_decay_length_penalty
        # The config's `forced_eos_token_id` would break a constraint.
        max_length = MAX_LENGTH if params.constraint else prompt_length + params.max_new_tokens
        key_low, key_high = _random_key(params.seed, stream)
        return RowParams(
            inverse_temperature=1 / temperature if temperature else 0.0,
            top_k=top_k if temperature else 0,
            top_p=top_p if temperature else 1.0,
            min_p_offset=temperature * math.log(params.min_p) if temperature and params.min_p else -math.inf,
            key_low=key_low,
            key_high=key_high,
            prompt_length=prompt_length,
            min_length=min(min_length, MAX_LENGTH),
            max_length=min(max_length, MAX_LENGTH),
            has_token_state=bool(has_penalties or params.logit_bias or min_length or config_reads_stop_tokens),
            has_biases=bool(params.logit_bias),
            repetition_penalty=_within_fp32(params.repetition_penalty or 1.0),
            presence_penalty=params.presence_penalty or 0.0,
            frequency_penalty=params.frequency_penalty or 0.0,
        )

    def _write_token_state(self, req_index: int, entries: np.ndarray) -> None:
        row = self.state.token_state[req_index].zero_()
        entries = entries[:, entries[0] < self.vocab_size]  # a model may read tokens that it cannot write
        if entries.size:
            token_ids, states = self.transfers.upload(entries)
            row.index_copy_(0, token_ids, states.int())
