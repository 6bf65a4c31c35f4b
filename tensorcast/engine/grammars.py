"""Compiles a request's constraint with llguidance, outside the engine's loop."""

import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import llguidance
from llguidance.gbnf_to_lark import any_to_lark
from transformers import PreTrainedTokenizerBase

from tensorcast.config.constraints import choice_rule, json_rule
from tensorcast.config.sampling import SamplingParams
from tensorcast.engine import grammar_trial
from tensorcast.utils.errors import TensorcastError
from tensorcast.utils.lru import LRUCache

KEPT_GRAMMARS = 32
MAX_UNTRIED_LENGTH = 4096  # a longer grammar is first compiled in a process of its own
TRIAL_SECONDS = 5
MAX_ERROR_LENGTH = 300
LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # or else an error would quote the generated text


class Grammar(NamedTuple):
    """A compiled constraint before its first token. Requests share it, so each advances a copy of the matcher."""

    matcher: llguidance.LLMatcher
    first_mask: bytes
    allows_empty_text: bool


def brief_error(message: str) -> str:
    """Return an error of llguidance on one line, without the lines that quote the grammar or point into it."""
    text = " ".join(line for line in message.splitlines() if not line.startswith((" ", "<non-verbose")))
    half = MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]} ... {text[-half:]}"


def _source_of(params: SamplingParams) -> str:
    """Return a request's constraint as a grammar in Lark or GBNF."""
    if params.grammar is not None:
        return params.grammar
    if params.regex is not None:
        return f"start: /{llguidance.regex_to_lark(params.regex, use_ascii='d')}/"
    if params.choices is not None:
        return f"start: TEXT\nTEXT: {choice_rule(params.choices)}"
    return f"start: {json_rule(params.json_schema or {'type': 'object'})}"


def _not_gbnf(cause: str) -> TensorcastError:
    return TensorcastError(f"grammar is neither Lark, with a rule `start:`, nor valid GBNF: {brief_error(cause)}")


def _to_lark(source: str) -> str:
    try:
        return any_to_lark(source)
    except Exception as error:  # the converter raises nothing narrower
        raise _not_gbnf(str(error)) from error


def _to_lark_after_trial(source: str, name: str) -> str:
    """Return a grammar as Lark, or raise if compiling it would crash this process or take too long."""
    command = [sys.executable, "-P", grammar_trial.__file__]
    try:
        done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        raise TensorcastError(f"{name} is too complex: it takes more than {TRIAL_SECONDS} s to compile") from None
    if done.returncode == grammar_trial.NOT_GBNF:
        raise _not_gbnf(done.stdout.decode())
    if done.returncode < 0:
        raise TensorcastError(f"{name} is too complex: its chain of rules or references is too long for llguidance")
    if done.returncode:
        raise TensorcastError(f"{name} cannot be compiled: {brief_error(done.stderr.decode(errors='replace'))}")
    return done.stdout.decode()


class GrammarCompiler:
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
        self._grammars: LRUCache[tuple[str, object], Grammar] = LRUCache(KEPT_GRAMMARS)
        self._background = ThreadPoolExecutor(1, "tensorcast-grammars")
        self.tokenizer_state = _state_of(tokenizer)

    def compile(self, params: SamplingParams, is_trusted: bool = False) -> Grammar:
        """Compile a request's constraint, or raise if it is invalid or unsupported."""
        name = params.constraint
        assert name is not None
        key = name, getattr(params, name)
        with self._lock:
            grammar = self._grammars.get(key)
        if grammar is None:
            source = _source_of(params)
            needs_trial = len(source) > MAX_UNTRIED_LENGTH and not is_trusted
            grammar = self._compile_lark(_to_lark_after_trial(source, name) if needs_trial else _to_lark(source), name)
            with self._lock:
                self._grammars[key] = grammar
        return grammar

    def start_compiling(self, params: SamplingParams) -> Callable[[], Grammar]:
        """Compile a constraint that another rank has accepted, in a thread. The result waits for it."""
        return self._background.submit(self.compile, params, is_trusted=True).result

    def _compile_lark(self, lark: str, name: str) -> Grammar:
        definition = llguidance.LLMatcher.grammar_from_lark(lark)
        matcher = llguidance.LLMatcher(self.vocabulary, definition, log_level=0, limits=LIMITS)
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:  # a warning says that a part of the constraint would be ignored
            raise TensorcastError(f"{name} is invalid or unsupported: {brief_error(problems[0])}")
        allows_empty_text = matcher.is_accepting()
        first_mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise TensorcastError(f"{name} allows no text, or is too complex: {brief_error(matcher.get_error())}")
        return Grammar(matcher, first_mask, allows_empty_text)


def _state_of(tokenizer: PreTrainedTokenizerBase) -> tuple[int, object]:
    return len(tokenizer), tokenizer.eos_token_id


_compilers: weakref.WeakKeyDictionary[PreTrainedTokenizerBase, GrammarCompiler] = weakref.WeakKeyDictionary()
_compilers_lock = threading.Lock()


def compiler_for(tokenizer: PreTrainedTokenizerBase) -> GrammarCompiler:
    """Return a tokenizer's compiler. It is made again if the tokenizer has got more tokens or another end token."""
    with _compilers_lock:
        compiler = _compilers.get(tokenizer)
        if compiler is None or compiler.tokenizer_state != _state_of(tokenizer):
            compiler = _compilers[tokenizer] = GrammarCompiler(tokenizer)
        return compiler
