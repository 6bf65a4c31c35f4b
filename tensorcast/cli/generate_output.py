"""Loads the model for `tensorcast generate`, and prints its answers as a stream or as lines of JSON."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers import TextStreamer

from tensorcast.checkpoints.load import load
from tensorcast.cli.chat import encode_prompt
from tensorcast.cli.images import encode_with_images
from tensorcast.cli.prompts import Prompt
from tensorcast.config.constraints import CONSTRAINTS
from tensorcast.config.options import QuantConfig
from tensorcast.config.parallel import ParallelConfig
from tensorcast.config.sampling import SamplingParams
from tensorcast.distributed.groups import check_world, leads_dp_rank, own_device
from tensorcast.engine.generate import generate
from tensorcast.engine.intake import Intake
from tensorcast.hf.configs import find_config
from tensorcast.hf.processor import load_processor
from tensorcast.tools.text import compute_dtype, tokenizer_of
from tensorcast.utils import progress
from tensorcast.utils.errors import Interrupted

if TYPE_CHECKING:
    from PIL.Image import Image


@contextlib.contextmanager
def _stdout_locked() -> Iterator[None]:
    """Lock stdout where that is possible. The ranks share it, and a pipe interleaves long lines."""
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.lockf(sys.stdout, fcntl.LOCK_EX)
            cleanup.callback(fcntl.lockf, sys.stdout, fcntl.LOCK_UN)
        yield


def _before_stop(text: str, stop_strings: Sequence[str]) -> str:
    return text[: min((text.index(string) for string in stop_strings if string in text), default=len(text))]


class _Streamer(TextStreamer):
    """Prints text as it arrives, but holds back an end that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Any, stop_strings: Sequence[str], decoding: Mapping[str, bool]) -> None:
        super().__init__(tokenizer, **decoding)
        self.stop_strings = stop_strings
        self.held = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.held += text
        ready = _before_stop(self.held, self.stop_strings)
        if not stream_end:
            longest = max(map(len, self.stop_strings), default=1)
            ready = ready[: max(len(self.held) - longest + 1, 0)]
        self.held = self.held[len(ready) :]
        super().on_finalized_text(ready, stream_end)


class TextGenerator:
    """A model with its tokenizer and the encoded prompts. `settings` are keyword arguments of `generate`."""

    def __init__(
        self,
        name: str,
        prompts: Sequence[Prompt],
        *,
        images: Sequence["Image"] = (),
        chat: bool,
        quant: QuantConfig | str | None,
        parallel: ParallelConfig,
        settings: dict[str, Any],
    ) -> None:
        device = own_device()
        check_world(parallel)
        find_config(name, built_in=False)  # so that a bad config is not blamed on the tokenizer
        self.parallel = parallel
        self.rank = int(os.environ.get("RANK", 0))
        self.tokenizer = tokenizer_of(name)
        self.prompts: list[Sequence[int] | Mapping[str, object]]
        if images:
            processor = load_processor(name)
            self.prompts = [encode_with_images(processor, str(prompt), images, chat) for prompt in prompts]
        else:
            self.prompts = [encode_prompt(self.tokenizer, prompt, index, chat) for index, prompt in enumerate(prompts)]
        options: dict[str, Any] = {"quant": quant, "parallel": parallel}
        self.model = load(name, dtype=compute_dtype(device), device=device, images=bool(images) or None, **options)
        self.settings = settings | {"tokenizer": self.tokenizer}
        given = SamplingParams(stop_tokens=settings["stop_tokens"], stop_strings=settings["stop_strings"])
        params = Intake(self.model, self.tokenizer).resolve(given, config_sampling=False)
        self.stops = set(params.stop_tokens or ())
        self.stop_strings: Sequence[str] = params.stop_strings or ()
        self.decoding = {"skip_special_tokens": True}
        if any(settings.get(name) for name in CONSTRAINTS):  # taking out the space in "a ." could break the constraint
            self.decoding["clean_up_tokenization_spaces"] = False

    def _text(self, tokens: list[int]) -> str:
        return _before_stop(self._decode(tokens), self.stop_strings)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode([token for token in tokens if token not in self.stops], **self.decoding)

    def _stream(self) -> None:
        streamer = _Streamer(self.tokenizer, self.stop_strings, self.decoding)
        with contextlib.ExitStack() as streaming:
            started = False

            def on_token(_: int, token: int, finished: bool) -> None:
                nonlocal started
                if not started:  # from here on, a status line could wrap and leave a trace in the text
                    streaming.enter_context(progress.hidden())
                    started = True
                if token not in self.stops:
                    streamer.put(torch.tensor([token]))
                if finished:
                    streamer.end()

            generate(self.model, self.prompts, **self.settings, on_token=on_token)

    def _print_all(self, results: Sequence[list[int] | None], as_json: bool) -> None:
        """Print the answers on rank 0. An answer is None if an interrupt came before it was finished."""
        if self.rank != 0:
            return
        texts = [None if tokens is None else self._text(tokens) for tokens in results]
        if as_json:
            print(json.dumps({"text": texts, "tokens": results}), flush=True)
            return
        for text in texts:
            if text is not None:
                print(text, flush=True)

    def print_copies(self, count: int, as_json: bool) -> None:
        """Answer `count` copies of the one prompt on every DP rank, and print the first one's answers."""
        if count == 1 and not as_json and self.rank == 0:
            self._stream()
            return
        try:
            results = generate(self.model, self.prompts * count, **self.settings)
        except Interrupted as interrupt:
            self._print_all(interrupt.results, as_json)
            raise
        self._print_all(results, as_json)

    def print_each(self) -> None:
        """Print a line of JSON as each prompt finishes. The DP ranks take the prompts in turn."""
        dp_rank = self.parallel.dp_rank_of(self.rank)
        dp_size = self.parallel.data_parallel_size
        limit = self.settings["max_new_tokens"]
        limits = [limit if index % dp_size == dp_rank else 0 for index in range(len(self.prompts))]
        unfinished: dict[int, list[int]] = {}

        def on_token(index: int, token: int, finished: bool) -> None:
            unfinished.setdefault(index, []).append(token)
            if finished:
                tokens = unfinished.pop(index)
                text = self._text(tokens)
                is_stopped = token in self.stops or len(tokens) < limit or text != self._decode(tokens)
                finish = "stop" if is_stopped else "length"
                line = json.dumps({"index": index, "text": text, "tokens": tokens, "finish": finish})
                with _stdout_locked():
                    print(line, flush=True)

        settings: dict[str, Any] = self.settings | {"max_new_tokens": limits}
        generate(self.model, self.prompts, **settings, on_token=on_token if leads_dp_rank(self.parallel) else None)
