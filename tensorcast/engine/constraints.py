"""Constrained decoding: compiles a request's constraint with llguidance, and finds the tokens that may come next.

A token mask has one bit for each token. Token `i` is allowed if bit `i % 8` of byte `i // 8` is set.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llguidance
import numpy as np
from llguidance.gbnf_to_lark import any_to_lark
from transformers import PreTrainedTokenizerBase

from tensorcast.config.constraints import choice_rule, json_rule
from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.request import Request, StopCheckError
from tensorcast.utils.errors import TensorcastError, first_line
from tensorcast.utils.lru import LRUCache

KEPT_GRAMMARS = 32
MAX_ERROR_LENGTH = 300  # llguidance quotes the grammar, which may be one long line
LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # or else an error would quote the generated text


def _lark_of(params: SamplingParams) -> str:
    """Return a request's constraint as a Lark grammar."""
    if params.grammar is not None:
        try:
            return any_to_lark(params.grammar)
        except Exception as error:  # the converter raises nothing narrower
            raise TensorcastError(
                f"grammar is neither Lark, with a rule `start:`, nor valid GBNF: {first_line(error)[:MAX_ERROR_LENGTH]}"
            ) from error
    if params.regex is not None:
        return f"start: /{llguidance.regex_to_lark(params.regex, use_ascii='d')}/"
    if params.choices is not None:
        return f"start: TEXT\nTEXT: {choice_rule(params.choices)}"
    return f"start: {json_rule(params.json_schema or {'type': 'object'})}"


def _shortened(message: str) -> str:
    """Return an error of llguidance on one line, without the lines that quote the grammar or point into it."""
    lines = [line for line in message.splitlines() if not line.startswith((" ", "<non-verbose"))]
    text = " ".join(lines)
    half = MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]} ... {text[-half:]}"


class _Grammar(NamedTuple):
    """A compiled constraint before its first token. Requests share it, so each advances a copy of the matcher."""

    matcher: llguidance.LLMatcher
    first_mask: bytes
    allows_empty_text: bool


class ConstraintCompiler:
    """Compiles constraints for one tokenizer, and keeps the latest. Any thread may call it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Build the trie of the tokenizer's tokens, which takes about a second."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise TensorcastError(
                f"a constraint needs a tokenizer from the tokenizers library, which {type(tokenizer).__name__} is not"
            )
        backend = type(backend).from_str(backend.to_str())
        backend.no_padding()
        backend.no_truncation()
        try:
            self.vocabulary = llguidance.LLTokenizer(backend.to_str(), eos_token=tokenizer.eos_token_id)
        except ValueError as error:
            raise TensorcastError(f"llguidance cannot apply a constraint with this tokenizer: {error}") from error
        self._lock = threading.Lock()
        self._grammars: LRUCache[str, _Grammar] = LRUCache(KEPT_GRAMMARS)

    def constraint(self, params: SamplingParams, vocab_size: int, in_background: bool = False) -> "Constraint":
        """Compile a request's constraint, or raise if it is invalid or unsupported.

        `in_background` is for a constraint that another rank has accepted. Its first token then waits for it.
        """
        if in_background:
            return Constraint(_compiling_thread().submit(self._compile, params).result, self, params, vocab_size)
        grammar = self._compile(params)
        constraint = Constraint(lambda: grammar, self, params, vocab_size)
        constraint.check_start()
        return constraint

    def _compile(self, params: SamplingParams) -> _Grammar:
        lark = _lark_of(params)
        with self._lock:
            grammar = self._grammars.get(lark)
        if grammar is not None:
            return grammar
        matcher = llguidance.LLMatcher(
            self.vocabulary, llguidance.LLMatcher.grammar_from_lark(lark), log_level=0, limits=LIMITS
        )
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:  # a warning says that a part of the constraint would be ignored
            raise TensorcastError(f"{params.constraint} is invalid or unsupported: {_shortened(problems[0])}")
        allows_empty_text = matcher.is_accepting()
        grammar = _Grammar(matcher, matcher.compute_bitmask(), allows_empty_text)
        if matcher.is_error():
            raise TensorcastError(f"{params.constraint} allows no text: {_shortened(matcher.get_error())}")
        with self._lock:
            self._grammars[lark] = grammar
        return grammar


@functools.cache
def _compiling_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "tensorcast-constraints")


_compilers: "weakref.WeakKeyDictionary[PreTrainedTokenizerBase, tuple[object, ConstraintCompiler]]"
_compilers = weakref.WeakKeyDictionary()
_compilers_lock = threading.Lock()


def compiler_for(tokenizer: PreTrainedTokenizerBase) -> ConstraintCompiler:
    """Return a tokenizer's compiler. It is made again if the tokenizer has got more tokens or another end token."""
    with _compilers_lock:
        state = len(tokenizer), tokenizer.eos_token_id
        if tokenizer not in _compilers or _compilers[tokenizer][0] != state:
            _compilers[tokenizer] = state, ConstraintCompiler(tokenizer)
        return _compilers[tokenizer][1]


def _set_bits(mask: np.ndarray, tokens: Collection[int], value: bool) -> None:
    for token in tokens:
        byte, bit = divmod(token, 8)
        mask[byte] = mask[byte] | (1 << bit) if value else mask[byte] & (0xFF ^ (1 << bit))


class Constraint:
    """One request's place in its grammar. It is also a stop check, which ends a text that cannot go on.

    It follows the request's tokens, so preemptions and restarts need nothing from it. The next mask is computed as soon
    as a token arrives, and on every rank, so that all of them end the request at the same token.
    """

    def __init__(
        self, grammar: Callable[[], _Grammar], compiler: ConstraintCompiler, params: SamplingParams, vocab_size: int
    ) -> None:
        vocabulary = compiler.vocabulary
        self._grammar = grammar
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

    def check_start(self) -> None:
        """Raise if no token can begin the text."""
        grammar = self._grammar()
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
                cause = _shortened(self._matcher.get_error())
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
