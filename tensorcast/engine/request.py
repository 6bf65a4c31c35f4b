"""A request, and what the engine reports about it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from tensorcast.config.sampling import SamplingParams
from tensorcast.engine.images import PromptImages

if TYPE_CHECKING:
    from tensorcast.engine.constraints import Constraint

Finish = Literal["stop", "length", "abort", "error"]
Logprobs = dict[int, float]  # by token: first the one that is in the text, and then the most likely in order


class StopCheckError(Exception):
    """Ends the request whose stop check raises it, with this as its error."""


class RequestStats(NamedTuple):
    """How a request started. The times are those of `time.monotonic`."""

    prompt_tokens: int
    cached_tokens: int  # those of them that came from the prefix cache
    queued_at: float
    started_at: float  # when its first step was launched


@dataclass(slots=True)  # a frozen one takes three times as long to make, and there is one for each token
class Output:
    """What one step has added to a request."""

    request: int
    tokens: list[int]  # the new ones
    logprobs: list[Logprobs] | None = None  # one for each new token, if the request asks for them
    finish: Finish | None = None  # set in a request's last output
    error: str | None = None  # the cause, if `finish` is "error"
    # One for each prompt token after the first, if the request asks for them. They come in its first output.
    prompt_logprobs: list[Logprobs] | None = None
    stats: RequestStats | None = field(default=None, compare=False)  # None if the request never started

    def extend(self, later: "Output") -> None:
        """Take in the output for the same request's next token."""
        self.tokens += later.tokens
        if self.logprobs is not None:
            self.logprobs += later.logprobs or ()
        self.finish = later.finish
        self.error = later.error


@dataclass(eq=False)
class Request:
    """One prompt, and the state of its generation."""

    id: int
    label: str  # for errors, such as "prompt 3"
    token_ids: list[int]  # the prompt, and then the new tokens that the host has read
    params: SamplingParams  # with every field filled in
    stream: int = 0  # requests with the same seed draw different numbers in different streams
    cache_salt: str = ""  # requests share cached prefixes only if they have the same
    stop_checks: Sequence[Callable[["Request"], bool]] = ()  # what may end it besides stop tokens and its length
    images: PromptImages | None = None
    constraint: "Constraint | None" = None  # it is also one of the stop checks
    queued_at: float = 0.0
    finish: Finish | None = None
    error: str | None = None
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    # The loop's state
    was_added: bool = False
    stats: RequestStats | None = None  # set once its first step has run
    num_delivered_tokens: int = 0  # the new tokens that are in its outputs

    # The scheduler's state
    epoch: int = 0  # rises whenever the results of the steps in flight are to be dropped
    req_index: int | None = None  # its row of the block tables, while it runs
    num_computed_tokens: int = 0  # those whose keys and values are in the cache once the scheduled steps have run
    num_pending_tokens: int = 0  # sampled on the device, and not yet read by the host
    num_unverified_tokens: int = 0  # the drafts of the steps in flight; the two counts above leave them out
    takes_drafts: bool = True
    num_scored_tokens: int = 0  # the prompt's positions whose logprobs are known or scheduled
    long_from: int | None = None  # under LongRoPE, the position from which its tokens are rotated as a long text's
    restarts_at: int | None = None  # the computed tokens after which it waits for its next one, and then starts again

    # The KV cache manager's state. A block table maps the number of a block in the text to a block of the cache.
    block_tables: list[dict[int, int]] = field(default_factory=list)  # one for each KV cache group
    block_hashes: list[bytes] = field(default_factory=list)  # of the text up to the end of each full block
    num_reused_blocks: int = 0  # those that it found in the prefix cache
    num_offered_blocks: int = 0  # those and the ones that it has put there
    reuses_prefixes: bool = True

    # The state manager's state, in a model with recurrent layers. Slot 0 is the null slot.
    state_slot: int = 0  # where its steps leave its recurrent state
    state_source: int = 0  # what its next step starts from: that slot, a snapshot, or the null slot for a zero state
    snapshot_stops: Sequence[int] = ()  # the positions at which a chunk of its prefill ends for a snapshot, in order
    last_snapshot: bytes | None = None  # the hash of the generated text whose state it has kept last

    def __post_init__(self) -> None:
        assert self.params.max_new_tokens is not None
        self.num_prompt_tokens = len(self.token_ids)
        self.max_new_tokens = self.params.max_new_tokens
        # The last new token is not fed back to the model.
        self.max_computed_tokens = self.num_prompt_tokens + self.max_new_tokens - 1
        self.num_tokens_to_score = 0 if self.params.prompt_logprobs is None else self.num_prompt_tokens - 1
        self.stop_tokens = frozenset(self.params.stop_tokens or ())
        if not (self.max_new_tokens or self.num_tokens_to_score):
            self.finish = "length"

    @property
    def output_token_ids(self) -> list[int]:
        return self.token_ids[self.num_prompt_tokens :]

    @property
    def num_uncomputed_tokens(self) -> int:
        """The tokens that can be scheduled now. It is 1 while the request decodes."""
        num_tokens = len(self.token_ids) + self.num_pending_tokens
        return min(num_tokens, self.max_computed_tokens) - self.num_computed_tokens

    @property
    def min_chunk(self) -> int:
        """The most tokens of its prompt that must be computed within one step, or 0."""
        return 0 if self.images is None else self.images.min_chunk

    def append_output(self, token: int, logprobs: Logprobs | None) -> Output:
        """Add a sampled token, and finish the request if that token ends it."""
        self.token_ids.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        num_new_tokens = len(self.token_ids) - self.num_prompt_tokens
        if token in self.stop_tokens or (self.stop_checks and self._is_stopped_by_check()):
            self.finish = self.finish or "stop"
        elif num_new_tokens == self.max_new_tokens:
            self.finish = "length"
        has_prompt_logprobs = num_new_tokens == 1 and self.params.prompt_logprobs is not None
        prompt_logprobs = self.prompt_logprobs if has_prompt_logprobs else None
        new_logprobs = None if logprobs is None else [logprobs]
        return Output(self.id, [token], new_logprobs, self.finish, self.error, prompt_logprobs, self.stats)

    def end(self, finish: Finish, error: str | None = None) -> Output:
        """Finish the request without a new token."""
        self.finish = finish
        self.error = error
        is_scored = finish == "length" and self.params.prompt_logprobs is not None
        logprobs: list[Logprobs] | None = None if self.params.logprobs is None else []
        return Output(self.id, [], logprobs, finish, error, self.prompt_logprobs if is_scored else None, self.stats)

    def rewind(self) -> None:
        """Take back a token or an end that is in no output, because an interrupt came between the two."""
        del self.token_ids[self.num_prompt_tokens + self.num_delivered_tokens :]
        del self.logprobs[self.num_delivered_tokens :]
        if not self.max_new_tokens:  # its last logprob ends it
            del self.prompt_logprobs[self.num_tokens_to_score - 1 :]
        self.finish = self.error = None

    def end_for_bad_logits(self) -> Output:
        if self.images is not None and self.images.error is not None:
            return self.end("error", f"the vision tower fails on an image of {self.label}: {self.images.error}")
        banned = "every token" if self.constraint is None else f"every token that its {self.params.constraint} allows"
        return self.end(
            "error",
            f"the logits of {self.label} are not finite after {len(self.output_token_ids)} new tokens, or its settings "
            f"ban {banned}; the weights may be damaged, or if the model is in fp16, bf16 has more range",
        )

    def _is_stopped_by_check(self) -> bool:
        try:
            return any([check(self) for check in self.stop_checks])  # noqa: C419 (a time limit starts at its first call)
        except StopCheckError as error:
            self.end("error", str(error))
            return True
        except Exception as error:  # from a tokenizer; it must not end the other requests
            self.end("error", f"the stop strings of {self.label} cannot be matched: {error!r}")
            return True
