"""Finds the lines that occur in many documents, such as navigation, cookie notices and licenses."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from bertmill.data.corpus.cleaning.document import hash_text
from bertmill.data.corpus.cleaning.statistics import SHORT_LINE_CHARACTERS

REASON = "lines_repeated_across_documents"
LINE_COUNT_DTYPE = np.dtype([("hash", "u8"), ("count", "u8")])

_QUOTATION = re.compile(r"""["“‘'「『].*["”’'」』]""")


def hash_lines(lines: Iterable[str]) -> set[int]:
    """Return the hashes of those `lines` that may be removed."""
    return {hash_text(line) for line in lines if not _is_short_dialogue(line)}


def count_lines(line_hashes: np.ndarray) -> np.ndarray:
    """Return a `LINE_COUNT_DTYPE` record for each distinct value in `line_hashes`."""
    return np.rec.fromarrays(np.unique_counts(line_hashes), LINE_COUNT_DTYPE).view(np.ndarray)


def select_repeated_hashes(buckets: Iterator[np.ndarray], max_document_count: float) -> np.ndarray:
    """Return the sorted hashes whose counts in `buckets` add up to more than `max_document_count`."""
    hash_arrays = [np.empty(0, np.uint64)]
    for entries in buckets:
        hashes, inverse_indices = np.unique_inverse(entries["hash"])
        hash_arrays.append(hashes[np.bincount(inverse_indices, entries["count"]) > max_document_count])
    return np.sort(np.concatenate(hash_arrays))


def _is_short_dialogue(line: str) -> bool:
    """Return whether `line` is like “Yes.”, which occurs in every novel and is not boilerplate."""
    return len(line) <= SHORT_LINE_CHARACTERS and bool(_QUOTATION.fullmatch(line))
