"""The statistics of a document that the Gopher (Rae et al., 2021) and FineWeb (Penedo et al., 2024) rules bound.

Where the papers leave a definition open, it is that of datatrove, with which FineWeb's thresholds were chosen.
"""

import numpy as np

from bertmill.data.corpus.cleaning.document import Document, hash_text

_ENGLISH_STOP_WORDS = np.array([hash_text(word) for word in "the be to of and that have with".split()], np.uint64)  # noqa: SIM905
_CHINESE_STOP_WORDS = np.array(list(map(hash_text, "的年在月是和日了於·為有被人中为他與後也而由")), np.uint64)
_SENTENCE_TERMINATORS = tuple(".!?。！？．｡؟।։")
_ELLIPSES = ("...", "…")
_BULLETS = ("•", "-")
SHORT_LINE_CHARACTERS = 30


def count_words(document: Document) -> float:
    return document.word_count


def measure_word_length(document: Document) -> float:
    tokens = document.tokens
    return tokens["length"].sum(where=tokens["is_word"]) / max(document.word_count, 1)


def measure_symbols(document: Document) -> float:
    """Return the number of hash signs or of ellipses per token, whichever is larger."""
    return max(document.text.count("#"), sum(map(document.text.count, _ELLIPSES))) / len(document.tokens)


def measure_bullet_lines(document: Document) -> float:
    return sum(line.startswith(_BULLETS) for line in document.lines) / len(document.lines)


def measure_ellipsis_lines(document: Document) -> float:
    return sum(line.endswith(_ELLIPSES) for line in document.lines) / len(document.lines)


def measure_alphabetic_tokens(document: Document) -> float:
    return np.count_nonzero(document.tokens["has_letter"]) / len(document.tokens)


def count_stop_words(document: Document) -> float:
    """Return the number of distinct stop words, or NaN if there is no list for the language of `document`."""
    if document.language not in (None, "en", "zh"):
        return np.nan
    stop_words = _CHINESE_STOP_WORDS if document.is_chinese else _ENGLISH_STOP_WORDS
    return int(np.count_nonzero((stop_words[:, None] == document.tokens["hash"]).any(axis=1)))


def measure_duplicate_lines(document: Document) -> float:
    return 1 - len(set(document.lines)) / len(document.lines)


def measure_duplicate_line_characters(document: Document) -> float:
    return 1 - sum(map(len, set(document.lines))) / sum(map(len, document.lines))


def measure_terminated_lines(document: Document) -> float:
    return sum(line.endswith(_SENTENCE_TERMINATORS) for line in document.lines) / len(document.lines)


def measure_short_lines(document: Document) -> float:
    return sum(len(line) <= SHORT_LINE_CHARACTERS for line in document.lines) / len(document.lines)


def measure_newlines(document: Document) -> float:
    return (len(document.lines) - 1) / len(document.tokens)


def measure_top_ngram(ngram_size: int, document: Document) -> float:
    """Return the fraction of the characters that the most frequent n-gram covers, or 0 if none is repeated."""
    starts, hashes = document.find_repeated_ngrams(ngram_size)
    if not len(starts):
        return 0
    sorted_hashes = np.sort(hashes)
    counts = sorted_hashes.searchsorted(sorted_hashes, "right") - np.arange(len(hashes))
    top_count = counts.max()
    # Of equally frequent n-grams, the first in the text is measured.
    top_hashes = set(sorted_hashes[counts == top_count].tolist())
    start = next(start for start, value in zip(starts, hashes.tolist(), strict=True) if value in top_hashes)
    space_count = ngram_size - 1
    ngram_length = sum(document.tokens["length"][start : start + ngram_size].tolist()) + space_count
    return ngram_length * int(top_count) / len(document.text)


def measure_duplicate_ngrams(ngram_size: int, document: Document) -> float:
    """Return the fraction of the characters that are in non-overlapping repeats of an earlier n-gram."""
    starts, hashes = document.find_repeated_ngrams(ngram_size)
    seen_hashes = set()
    repeated_indices: list[int] = []
    next_start = 0
    for start, ngram_hash in zip(starts.tolist(), hashes.tolist(), strict=True):
        if start < next_start:
            continue
        if ngram_hash in seen_hashes:
            next_start = start + ngram_size
            repeated_indices += range(start, next_start)
        seen_hashes.add(ngram_hash)
    return document.tokens["length"][repeated_indices].sum() / len(document.text) if repeated_indices else 0
