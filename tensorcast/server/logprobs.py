"""Writes log probabilities in the three forms that clients read."""

from collections.abc import Sequence
from typing import Any

from tensorcast.server.detokenizer import Vocabulary
from tensorcast.server.link import Logprobs

LOWEST = -9999.0  # stands for minus infinity, which JSON lacks


def _ranked(row: Logprobs) -> Logprobs:
    return sorted(row, key=lambda entry: -entry[1])


class LogprobWriter:
    """With `shows_ids`, a token is named `token_id:123`, and not by its text."""

    def __init__(self, vocabulary: Vocabulary, shows_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._shows_ids = shows_ids

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._shows_ids else self._vocabulary.token_text(token)

    def _chat_entry(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._vocabulary.token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, LOWEST), "bytes": data}

    def for_chat(self, row: Logprobs, count: int) -> dict[str, Any]:
        """Return one token's `logprobs`, with exactly the `count` most likely tokens beside it."""
        most_likely = [self._chat_entry(*entry) for entry in _ranked(row)[:count]]
        return {"content": [self._chat_entry(*row[0]) | {"top_logprobs": most_likely}]}

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[Logprobs | None], offsets: Sequence[int]
    ) -> dict[str, list[Any]]:
        """Return a run of tokens' `logprobs`. A prompt's first token has no row."""
        return {
            "tokens": list(map(self._name, tokens)),
            "token_logprobs": [row and max(row[0][1], LOWEST) for row in rows],
            "top_logprobs": [row and self._by_name(row) for row in rows],
            "text_offset": list(offsets),
        }

    def _by_name(self, row: Logprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in _ranked(row):
            named.setdefault(self._name(token), max(logprob, LOWEST))  # two tokens may have the same text
        return named

    def for_prompt(self, rows: Sequence[Logprobs], count: int) -> list[dict[int, Any] | None]:
        """Return vLLM's `prompt_logprobs`. A token that is not among the `count` most likely has no rank."""
        positions: list[dict[int, Any] | None] = [None]
        for row in rows:
            ranks = {token: rank for rank, (token, _) in enumerate(_ranked(row)[:count], 1)}
            shown = [(token, logprob) for token, logprob in row if token in ranks or token == row[0][0]]
            positions.append(
                {
                    token: {
                        "logprob": max(logprob, LOWEST),
                        "rank": ranks.get(token),
                        "decoded_token": self._name(token),
                    }
                    for token, logprob in shown
                }
            )
        return positions
