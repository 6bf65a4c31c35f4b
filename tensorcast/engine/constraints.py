"""Follows a constrained request through its grammar, and finds the tokens that may come next.

A token mask has one bit for each token. Token `i` is allowed if bit `i % 8` of byte `i // 8` is set.
"""

from collections.abc import Collection, Sequence

import llguidance
import numpy as np

from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.grammars import GrammarCompiler, brief_error
from tensorcast.engine.request import Request, StopCheckError
from tensorcast.engine.sampling.masks import is_allowed
from tensorcast.utils.errors import TensorcastError


def _set_bits(mask: np.ndarray, tokens: Collection[int], value: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        mask[byte] = mask[byte] | (1 << bit) if value else mask[byte] & (0xFF ^ (1 << bit))


class Constraint:
    """One request's place in its grammar. It is also a stop check, which ends a text that cannot go on.

    It follows the request's tokens, so preemptions and restarts need nothing from it. The next mask is computed as soon
    as a token arrives, and on every rank, so that all of them end the request at the same token.
    """

    def __init__(self, compiler: GrammarCompiler, params: SamplingParams, vocab_size: int, was_accepted: bool) -> None:
        """Compile the constraint, or raise. If it `was_accepted` by another rank, only its first token waits."""
        vocabulary = compiler.vocabulary
        self._name = params.constraint
        self._vocab_size = vocab_size
        self._own_end_tokens = [token for token in vocabulary.eos_tokens if token < vocab_size]  # llguidance's
        self._stop_tokens = params.stop_tokens or ()
        self._plain_stop_tokens = [
            token
            for token in self._stop_tokens
            if token < vocabulary.vocab_size and not vocabulary.is_special_token(token)
        ]
        self._matcher: llguidance.LLMatcher | None = None  # only a request that runs has its own
        self._num_tokens: int | None = None  # the new tokens that `_mask` follows
        self._mask = np.zeros(0, np.uint8)
        self._is_complete = False  # whether the text so far is valid, and no token can extend it
        if was_accepted:
            self._grammar = compiler.start_compiling(params)
            return
        grammar = compiler.compile(params)
        self._grammar = lambda: grammar
        _, can_continue = self._request_mask(grammar.first_mask, grammar.allows_empty_text)
        if not can_continue:
            raise TensorcastError(f"{self._name} allows no text that is not empty and has no stop token")

    def mask(self, request: Request) -> np.ndarray:
        """Return the mask for a request's next token. It allows none if the matcher fails."""
        try:
            self._follow(request)
        except StopCheckError:  # only while it starts over, because the stop check has seen these tokens
            return np.zeros(0, np.uint8)
        return self._mask

    def masks_along(self, request: Request, drafts: Sequence[int]) -> list[np.ndarray]:
        """Return the mask for a request's next token, and for the one after each draft, as far as the text can go."""
        masks = [self.mask(request)]
        matcher = None
        for token in drafts:
            if not is_allowed(masks[-1], token) or token in self._stop_tokens:
                break
            if matcher is None:
                has_own = self._matcher is not None and self._num_tokens
                matcher = (self._matcher if has_own else self._grammar().matcher).deep_copy()  # type: ignore[union-attr]
            matcher.consume_token(token)
            is_valid = matcher.is_accepting()
            mask, can_continue = self._request_mask(matcher.compute_bitmask(), is_valid)
            if matcher.is_error() or not can_continue:  # the stop check will end the request at this token
                break
            masks.append(mask)
        return masks

    def __call__(self, request: Request) -> bool:
        self._follow(request)
        return self._is_complete

    def release(self) -> None:
        """Free the memory of a request that has ended."""
        self._matcher = self._num_tokens = None
        self._mask = np.zeros(0, np.uint8)

    def _follow(self, request: Request) -> None:
        num_tokens = len(request.token_ids) - request.num_prompt_tokens
        num_followed = self._num_tokens
        if num_followed == num_tokens:
            return
        self._num_tokens = None  # so that it starts over after an interrupt
        grammar = self._grammar()
        bits, is_valid = grammar.first_mask, grammar.allows_empty_text
        if num_tokens:
            if self._matcher is None or not num_followed or num_followed > num_tokens:
                self._matcher = grammar.matcher.deep_copy()
                num_followed = 0
            self._matcher.consume_tokens(request.token_ids[request.num_prompt_tokens + num_followed :])
            is_valid = self._matcher.is_accepting()
            bits = self._matcher.compute_bitmask()
            if self._matcher.is_error():
                cause = brief_error(self._matcher.get_error())
                raise StopCheckError(f"the {self._name} of {request.label} fails after {num_tokens} tokens: {cause}")
        self._mask, can_continue = self._request_mask(bits, is_valid)
        if not (can_continue or is_valid):
            raise StopCheckError(f"the {self._name} of {request.label} needs a stop token, or one that the model lacks")
        self._is_complete = not can_continue
        self._num_tokens = num_tokens

    def _request_mask(self, bits: bytes, is_valid: bool) -> tuple[np.ndarray, bool]:
        """Fit llguidance's mask to the model's vocabulary and the request's stop tokens. Tell if the text can go on.

        A stop token is allowed where the text `is_valid`. Elsewhere, only a special one is, if the grammar names it.
        """
        mask = np.zeros(-(-self._vocab_size // 8), np.uint8)
        mask[: len(bits)] = np.frombuffer(bits, np.uint8)[: len(mask)]
        mask[-1] &= 0xFF >> (-self._vocab_size % 8)
        if not is_valid:
            _set_bits(mask, self._plain_stop_tokens, False)
            return mask, bool(mask.any())
        _set_bits(mask, [*self._own_end_tokens, *self._stop_tokens], False)
        can_continue = bool(mask.any())
        _set_bits(mask, self._stop_tokens, True)
        return mask, can_continue
