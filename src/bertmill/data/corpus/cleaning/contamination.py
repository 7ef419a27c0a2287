"""Finds the documents that contain a passage of a task's evaluation texts.

Only lowercase letters and digits are compared, because tasks are often distributed in tokenized form. Lengths are in
UTF-8 bytes, so that one setting suits English and Chinese.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from bertmill.data.corpus.cleaning.document import Document, Rejection
from bertmill.data.corpus.fragments import SHINGLE_BYTES, hash_shingles

REASON = "documents_with_task_text"

# This is about 13 English words, as in GPT-3's decontamination, or 21 Han characters.
_PASSAGE_BYTES = 64
_PASSAGE_STRIDE_BYTES = 16
_TABLE_BITS = 25
_IGNORED_CHARACTERS = re.compile(r"[\W_]+")


def split_passages(text: str) -> list[bytes]:
    """Return the overlapping passages of `text`. A text shorter than `SHINGLE_BYTES` could occur by chance."""
    normalized_text = _normalize_text(text)
    if len(normalized_text) < SHINGLE_BYTES:
        return []
    last_start = max(len(normalized_text) - _PASSAGE_BYTES, 0)
    starts = [*range(0, last_start, _PASSAGE_STRIDE_BYTES), last_start]
    return [normalized_text[start : start + _PASSAGE_BYTES] for start in starts]


class ContaminationFilter:
    """Rejects a document that contains one of `passages`."""

    def __init__(self, passages: Iterable[bytes]) -> None:
        self._passages_by_prefix = defaultdict[bytes, list[bytes]](list)
        for passage in passages:
            self._passages_by_prefix[passage[:SHINGLE_BYTES]].append(passage)
        # This table rules out nearly every offset of a document in one vectorized lookup.
        self._has_prefix = np.zeros(2**_TABLE_BITS, bool)
        if prefixes := b"".join(self._passages_by_prefix):
            self._has_prefix[_compute_slots(prefixes, np.arange(0, len(prefixes), SHINGLE_BYTES))] = True

    def __call__(self, document: Document) -> Rejection | None:
        passage = next(self._iter_contained_passages(_normalize_text(document.text)), None)
        return Rejection(REASON, passage.decode(errors="ignore")) if passage else None

    def _iter_contained_passages(self, text: bytes) -> Iterator[bytes]:
        if len(text) < SHINGLE_BYTES:
            return
        slots = _compute_slots(text, np.arange(len(text) - SHINGLE_BYTES + 1))
        for offset in np.flatnonzero(self._has_prefix[slots]).tolist():
            passages = self._passages_by_prefix.get(text[offset : offset + SHINGLE_BYTES], ())
            yield from (passage for passage in passages if text.startswith(passage, offset))


def _compute_slots(text: bytes, offsets: np.ndarray) -> np.ndarray:
    return (hash_shingles(text, offsets) >> (64 - _TABLE_BITS)).view(np.int64)


def _normalize_text(text: str) -> bytes:
    return _IGNORED_CHARACTERS.sub("", text.lower()).encode()
