"""Recognizes a text, or a part of it, from a few hashes. A checkpoint records its calibration text in this way."""

import hashlib
import heapq
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

SHINGLE_TOKENS = 16  # longer than the phrases that unrelated texts share
KEPT_HASHES = 512
HASH_DIGITS = 8
MIN_COMPARED = 4  # with fewer hashes to compare, one shared phrase would count as most of a text


def _shingle_hashes(rows: Iterable[Sequence[int]]) -> set[int]:
    """Hash each run of `SHINGLE_TOKENS` tokens."""
    hashes = set()
    for row in rows:
        packed = struct.pack(f"<{len(row)}q", *row)
        starts = range(len(row) - SHINGLE_TOKENS + 1)
        hashes |= {zlib.crc32(packed[8 * start : 8 * (start + SHINGLE_TOKENS)]) for start in starts}
    return hashes


def digest_of(text: str) -> str:
    """Hash a whole text, whatever its spaces and line ends are."""
    return hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()


class TextFingerprint(NamedTuple):
    """The smallest hashes of a text's runs of tokens (a bottom-k MinHash sketch), and the digest of its file."""

    hashes: str  # in hexadecimal, one after another
    digest: str = ""  # empty if the text was given as token ids

    @classmethod
    def of(cls, rows: Iterable[Sequence[int]], digest: str = "") -> "TextFingerprint":
        smallest = heapq.nsmallest(KEPT_HASHES, _shingle_hashes(rows))
        return cls("".join(f"{value:0{HASH_DIGITS}x}" for value in smallest), digest)

    @classmethod
    def from_json(cls, fields: Mapping[str, str]) -> "TextFingerprint":
        """Read what `_asdict` gave. Anything else raises a TypeError or a ValueError."""
        fingerprint = cls(**fields)
        if len(bytes.fromhex(fingerprint.hashes)) % (HASH_DIGITS // 2):
            raise ValueError("a hash is cut short")
        return fingerprint

    def share_in(self, rows: Iterable[Sequence[int]]) -> float:
        """Estimate the share of these token ids that comes from the fingerprinted text."""
        kept = {value for (value,) in struct.iter_unpack(">I", bytes.fromhex(self.hashes))}
        largest = max(kept) if len(kept) == KEPT_HASHES else 2**32
        compared = {value for value in _shingle_hashes(rows) if value <= largest}
        return len(compared & kept) / max(len(compared), MIN_COMPARED)
