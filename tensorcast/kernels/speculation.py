"""Launches the kernels of speculative decoding. `engine/speculation/reference.py` has the same functions in PyTorch."""

from torch import Tensor

from tensorcast.kernels.integers import cdiv, next_power_of_2
from tensorcast.kernels.launch import allocate, launch
from tensorcast.kernels.sampling_state import SamplingState
from tensorcast.kernels.speculation_state import FIRST_SAMPLE, LONGEST_NGRAM, Paging, ScratchStates, StepRows, Texts
from tensorcast.kernels.triton.speculation import accept_kernel, keep_states_kernel, ngram_kernel, place_tokens_kernel

PLACED_TOKENS = 128  # by one program; each has a thread of its own, so no thread reads what another has overwritten
COPIED_WORDS = 8192
SEARCHED_TOKENS = 2048


def place_tokens(rows: StepRows, texts: Texts, paging: Paging, vocab_size: int) -> None:
    tokens, logits = rows.input_ids.shape[0], rows.sampled_rows.shape[1]
    launch(
        place_tokens_kernel,
        (cdiv(max(tokens, logits), PLACED_TOKENS),),
        rows.input_ids,
        rows.positions,
        rows.req_indices,
        rows.is_long,
        rows.group_rows,
        rows.image_rows,
        rows.sampled_rows,
        *texts,
        paging.block_tables,
        paging.windows,
        tokens,
        logits,
        rows.run_length,
        texts.token_ids.shape[1],
        texts.drafts.shape[1],
        *paging.block_tables.stride()[:2],
        VOCAB=vocab_size,
        GROUPS=paging.windows.shape[0],
        IMAGE_ROWS=0 if rows.image_rows is None else rows.image_rows.shape[0],
        PAGE=paging.block_size,
        LONG_FROM=paging.long_from,
        BLOCK=PLACED_TOKENS,
        num_warps=PLACED_TOKENS // 32,
    )


def accept(
    sampled: Tensor, req_indices: Tensor, num_drafts: Tensor, run_length: int, texts: Texts, state: SamplingState
) -> Tensor:
    num_parts = sampled.shape[0] // run_length
    max_drafts = texts.drafts.shape[1]
    results = allocate(sampled, (num_parts, FIRST_SAMPLE + run_length))
    launch(
        accept_kernel,
        (num_parts,),
        results,
        sampled,
        req_indices,
        num_drafts,
        *texts,
        state.params,
        state.token_state,
        state.last_token_ids,
        run_length,
        texts.token_ids.shape[1],
        max_drafts,
        VOCAB=state.token_state.shape[1],
        BLOCK=next_power_of_2(max_drafts + 1),
        num_warps=1 if max_drafts < 32 else 4,
    )
    return results


def keep_states(results: Tensor, state_slots: Tensor, states: ScratchStates) -> None:
    num_parts, columns = results.shape
    launch(
        keep_states_kernel,
        (cdiv(states.most_words, COPIED_WORDS), len(states.tensors), num_parts),
        results,
        state_slots,
        states.addresses,
        states.first_scratch,
        columns - FIRST_SAMPLE,
        ALIGNED=states.is_aligned,
        BLOCK=COPIED_WORDS,
        num_warps=8,
    )


def draft_ngrams(req_indices: Tensor, texts: Texts, longest_text: int) -> None:
    max_drafts = texts.drafts.shape[1]
    launch(
        ngram_kernel,
        (req_indices.shape[0],),
        req_indices,
        *texts,
        texts.token_ids.shape[1],
        max_drafts,
        LONGEST=LONGEST_NGRAM,
        DRAFTS=next_power_of_2(max_drafts),
        BLOCK=SEARCHED_TOKENS,
        num_warps=8,
    )
