"""Tokenizes a document once for all filters and for MinHash.

The published thresholds assume spaCy's tokens in English, and jieba's in Chinese. A regular expression approximates
spaCy. It runs once for each distinct whitespace-delimited string, and everything after that operates on hashes.
"""

# Importing rjieba loads its dictionary.
__lazy_modules__ = ["rjieba"]

import re
import struct
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import rjieba
from xxhash import xxh3_64_intdigest

from bertmill.data.files.text import HAN_PATTERN

# `folded_hash` ignores case. `is_word` is False for punctuation.
_TOKEN_DTYPE = np.dtype(
    [
        ("hash", "<u8"),
        ("folded_hash", "<u8"),
        ("length", "<u4"),
        ("is_word", "?"),
        ("has_letter", "?"),
        ("is_han", "?"),
        ("", "V1"),
    ]
)
_TOKEN_STRUCT = struct.Struct("<QQI???x")
_CLITIC = r"['’](?i:s|t|re|ve|ll|d|m)\b"
# Punctuation between two letters or digits belongs to the word, as in 1,000 and B-52, unless it is a separator.
_INFIX = rf"(?!{_CLITIC})[^\w,:/=<>~…–—-]+|[,:/–](?=\d)|(?<!\d)-(?=\d)"
_ABBREVIATION = r"(?:(?:[A-Za-z]\.)+|(?:St|Dr|Mrs?|Ms|Jr|Mt|Gen|Gov|Rev|Prof|Inc|Ltd|Corp|Co|Bros|vs)\.)(?![\w.])"
_TOKEN = re.compile(rf"https?://\S+|{_ABBREVIATION}|\w+(?:(?:{_INFIX})\w+)*|{_CLITIC}|\.{{2,}}|-{{2,}}|\S")
_HAN_RUN = re.compile(f"{HAN_PATTERN}+")
_MAX_CACHED_LENGTH = 40
_MAX_CACHE_SIZE = 300_000
_NGRAM_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# Chinese pages often have more Latin words than English pages have Chinese ones.
_MIN_HAN_WORD_FRACTION = 0.3


class Document:
    """A normalized `text`, without blank lines. Each property is computed when a filter first needs it."""

    def __init__(self, text: str) -> None:
        self.text = text
        # The language filter sets this ISO 639 code.
        self.language: str | None = None
        self._repeated_ngrams: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def tokens(self) -> np.ndarray:
        """One `_TOKEN_DTYPE` record for each word and punctuation mark."""
        text = self.text if self.text.isascii() else _HAN_RUN.sub(_segment_han_run, self.text)
        return np.frombuffer(b"".join(map(_TOKEN_CACHE.__getitem__, text.split())), _TOKEN_DTYPE)

    @cached_property
    def word_count(self) -> int:
        return int(np.count_nonzero(self.tokens["is_word"]))

    @cached_property
    def is_chinese(self) -> bool:
        return int(np.count_nonzero(self.tokens["is_han"])) > _MIN_HAN_WORD_FRACTION * self.word_count

    def find_repeated_ngrams(self, ngram_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the start index and the hash of each occurrence of an n-gram that occurs twice or more, in order."""
        token_hashes = self.tokens["hash"]
        if ngram_size == 1:
            return np.arange(len(token_hashes)), token_hashes
        if ngram_size not in self._repeated_ngrams:
            # An n-gram can repeat only if its prefix does, so each size has fewer candidates than the last.
            starts, hashes = self.find_repeated_ngrams(ngram_size - 1)
            if len(starts):
                count = starts.searchsorted(len(token_hashes) - ngram_size, "right")
                hashes = hashes[:count] * _NGRAM_MULTIPLIER + token_hashes[starts[:count] + (ngram_size - 1)]
                is_repeated = _find_repeated_values(hashes)
                starts = starts[:count][is_repeated]
                hashes = hashes[is_repeated]
            self._repeated_ngrams[ngram_size] = (starts, hashes)
        return self._repeated_ngrams[ngram_size]


class Rejection(NamedTuple):
    """Why a document is dropped. `reason` is a key in the manifest, and `detail` is shown beside a sample."""

    reason: str
    detail: str


DocumentFilter = Callable[[Document], Rejection | None]


def hash_text(text: str) -> int:
    return xxh3_64_intdigest(text.encode())


def hash_ngrams(token_hashes: np.ndarray, ngram_size: int) -> np.ndarray:
    """Return the hash of each sequence of `ngram_size` consecutive tokens."""
    ngram_count = max(len(token_hashes) - ngram_size + 1, 0)
    ngram_hashes = token_hashes[:ngram_count].copy()
    for offset in range(1, ngram_size):
        ngram_hashes *= _NGRAM_MULTIPLIER
        ngram_hashes += token_hashes[offset : offset + ngram_count]
    return ngram_hashes


def _find_repeated_values(values: np.ndarray) -> np.ndarray:
    order = values.argsort()
    sorted_values = values[order]
    pair_indices = (sorted_values[1:] == sorted_values[:-1]).nonzero()[0]
    is_repeated = np.zeros(len(values), bool)
    is_repeated[order[pair_indices]] = True
    is_repeated[order[pair_indices + 1]] = True
    return is_repeated


def _segment_han_run(match: re.Match[str]) -> str:
    return f" {' '.join(rjieba.cut(match[0]))} "


class _TokenCache(dict[str, bytes]):
    """Maps a string without whitespace to the packed records of its tokens."""

    def __missing__(self, text: str) -> bytes:
        tokens = [text] if text.isalnum() else _TOKEN.findall(text)
        records = _pack_token(text) if len(tokens) == 1 else b"".join(map(_pack_token_cached, tokens))
        if len(self) >= _MAX_CACHE_SIZE:
            self.clear()
        if len(text) <= _MAX_CACHED_LENGTH:
            self[text] = records
        return records


def _pack_token(token: str) -> bytes:
    has_letter = token.isalpha() or any(map(str.isalpha, token))
    is_word = has_letter or any(map(str.isalnum, token))
    is_han = not token.isascii() and bool(_HAN_RUN.match(token))
    return _TOKEN_STRUCT.pack(hash_text(token), hash_text(token.lower()), len(token), is_word, has_letter, is_han)


_pack_token_cached = lru_cache(_MAX_CACHE_SIZE // 4)(_pack_token)
_TOKEN_CACHE = _TokenCache()
