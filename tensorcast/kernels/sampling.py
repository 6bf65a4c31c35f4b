"""Launches the kernels that sample tokens and compute log probabilities.

Each kernel has one variant for a vocabulary and a dtype of logits. Requests, row counts, strides and addresses are
run-time values, so no step can need a kernel that an earlier one has not compiled.
"""

import torch
from torch import Tensor

from tensorcast.config.sampling import MAX_LOGPROBS
from tensorcast.kernels.gpu import Gpu
from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, launch
from tensorcast.kernels.sampling_state import SamplingState
from tensorcast.kernels.speculation_state import Texts
from tensorcast.kernels.triton.logprobs import chunk_softmax_kernel, top_logprobs_kernel
from tensorcast.kernels.triton.sampling import select_kernel, summarize_kernel

MIN_CHUNK = 64  # tokens that are summarized together
MAX_CHUNKS = 4096  # a program holds a row's summaries in registers
BLOCK_TOKENS = 2048  # that one program summarizes; a row of 152,000 logits is then split over 75 programs
TILE_TOKENS = 8192  # that the program of a row reads at a time
INTERPRETER_BLOCK_TOKENS = 8192  # the interpreter takes about as long for any program
ALIGNMENT = 16  # bytes in the widest load


class SamplingKernels:
    """The launchers for one vocabulary, with the scratch memory for sampling up to `max_rows` rows."""

    def __init__(self, vocab_size: int, max_rows: int, device: torch.device, gpu: Gpu) -> None:
        self.vocab_size = vocab_size
        self.chunk = max(next_power_of_2(cdiv(vocab_size, MAX_CHUNKS)), MIN_CHUNK)
        self.block = cdiv(INTERPRETER_BLOCK_TOKENS if gpu.is_interpreter else BLOCK_TOKENS, self.chunk)
        self.num_blocks = cdiv(vocab_size, self.block * self.chunk)
        self.chunks = self.num_blocks * self.block
        self.sizes = {"VOCAB": vocab_size, "CHUNK": self.chunk, "CHUNKS": self.chunks}

        def scratch(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((max_rows, *shape), dtype=dtype, device=device)

        self.scores = scratch(self.chunks, self.chunk, dtype=torch.float32)
        self.summaries = scratch(3, self.chunks, dtype=torch.float32)
        self.winners = scratch(self.chunks, dtype=torch.int32)
        self.listed = scratch(self.chunks, dtype=torch.int32)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.scores, self.summaries, self.winners, self.listed))

    @property
    def logprobs_row_bytes(self) -> int:
        """The temporary memory that `top_logprobs` takes for each row."""
        return 16 * self.chunks

    def sample(
        self, logits: Tensor, rows: Tensor, state: SamplingState, *, edits: bool, texts: Texts | None = None
    ) -> Tensor:
        """Choose and record a token for each row, and return them. `rows` [2, rows] has the requests and lengths.

        With `edits`, each request's bias, penalties and ban of early stop tokens are applied first.
        With `texts`, nothing is recorded, and the penalties also count the drafts before a row's position.
        """
        num_rows = logits.shape[0]
        rows_stride = rows.stride(0)
        logits, is_aligned = self._aligned(logits)
        launch(
            summarize_kernel,
            (num_rows, self.num_blocks),
            logits,
            rows,
            state.params,
            state.token_state,
            state.biases,
            self.scores,
            self.summaries,
            self.winners,
            logits.stride(0),
            rows_stride,
            *((None, None, None) if texts is None else (texts.lengths, texts.drafts, texts.drafts.shape[1])),
            **self.sizes,
            BLOCK=self.block,
            EDITS=edits,
            ALIGNED=is_aligned,
            num_warps=8,
        )
        token_ids = allocate(logits, (num_rows,), torch.int64)
        launch(
            select_kernel,
            (num_rows,),
            token_ids,
            rows,
            state.params,
            state.token_state,
            state.last_token_ids if texts is None else None,
            self.scores,
            self.summaries,
            self.winners,
            self.listed,
            rows_stride,
            **self.sizes,
            PADDED_CHUNKS=next_power_of_2(self.chunks),
            TILE=cdiv(TILE_TOKENS, self.chunk),
            num_warps=16,
            maxnreg=128,  # or ptxas may spill, to fit two programs on an SM
        )
        return token_ids

    def top_logprobs(self, logits: Tensor, targets: Tensor, count: int) -> Tensor:
        """Return fp64 [rows, 2, 1 + count]: the ids of a row's target and its most likely tokens, then the logprobs."""
        num_rows = logits.shape[0]
        logits, is_aligned = self._aligned(logits)
        summaries = allocate(logits, (num_rows, 2, self.chunks), torch.float32)
        best_keys = allocate(logits, (num_rows, self.chunks), torch.int64)
        out = allocate(logits, (num_rows, 2, 1 + count), torch.float64)
        launch(
            chunk_softmax_kernel,
            (num_rows, self.num_blocks),
            logits,
            summaries,
            best_keys,
            logits.stride(0),
            **self.sizes,
            BLOCK=self.block,
            ALIGNED=is_aligned,
            num_warps=8,
        )
        launch(
            top_logprobs_kernel,
            (num_rows,),
            logits,
            targets,
            summaries,
            best_keys,
            out,
            logits.stride(0),
            count,
            **self.sizes,
            PADDED_CHUNKS=next_power_of_2(self.chunks),
            SLOTS=next_power_of_2(1 + MAX_LOGPROBS),
            num_warps=8,
        )
        return out

    def _aligned(self, logits: Tensor) -> tuple[Tensor, bool]:
        """Return the logits, and whether their rows are aligned. A copy makes that depend on the vocabulary alone."""
        if self.vocab_size * logits.itemsize % ALIGNMENT:
            return logits, False
        if logits.data_ptr() % ALIGNMENT or logits.stride(0) * logits.itemsize % ALIGNMENT:
            logits = logits.clone(memory_format=torch.contiguous_format)
        return logits, True
