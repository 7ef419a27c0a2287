"""Finds lines that overlap in part, as those of windows that were cut from one text at arbitrary offsets do.

Two lines overlap if one of them begins or ends inside the other, and they are equal from there until either ends.
Sentences from one template differ somewhere in between, so they do not overlap.

Every shingle of the indexed lines is hashed. A query line then needs only two lookups: its first and last shingle.
"""

from dataclasses import dataclass

import numpy as np

# This is also the shortest overlap that is found: about seven English words without spaces, or 11 Han characters.
SHINGLE_BYTES = 32
_WORD_BYTES = 8
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# An index entry has a shingle's hash in its upper 32 bits, and the shingle's offset in its lower 32 bits.
_OFFSET_MASK = np.uint64(2**32 - 1)
_INDEXING_CHUNK_BYTES = 2**20
# This bounds the time per line in a corpus whose lines all begin alike.
_MAX_COMPARISON_COUNT = 8


def build_shingle_index(text: bytes) -> np.ndarray:
    """Return the sorted index entries of all shingles of `text`."""
    entries = np.arange(max(len(text) - SHINGLE_BYTES + 1, 0), dtype=np.uint64)
    for start in range(0, len(entries), _INDEXING_CHUNK_BYTES):
        chunk = entries[start : start + _INDEXING_CHUNK_BYTES]
        chunk |= hash_shingles(text, chunk.astype(np.int64))
    entries.sort()
    return entries


@dataclass(frozen=True)
class FragmentFinder:
    """Compares lines with the lines of `text`, whose `build_shingle_index` is `entries`."""

    text: bytes
    entries: np.ndarray

    def find_overlapping_lines(self, query_text: bytes) -> set[bytes]:
        """Return the lines of `query_text` that overlap an indexed line."""
        if len(query_text) < SHINGLE_BYTES or not len(self.entries):
            return set()
        newline_offsets = np.flatnonzero(np.frombuffer(query_text, np.uint8) == ord("\n"))
        starts = np.append(0, newline_offsets + 1)
        stops = np.append(newline_offsets, len(query_text))
        has_shingle = stops - starts >= SHINGLE_BYTES
        starts = starts[has_shingle]
        stops = stops[has_shingle]

        overlapping_lines = set()
        for shingle_offsets in (starts, stops - SHINGLE_BYTES):
            hashes = hash_shingles(query_text, shingle_offsets)
            entry_indices = np.minimum(np.searchsorted(self.entries, hashes), len(self.entries) - 1)
            for row in np.flatnonzero(self.entries[entry_indices] & ~_OFFSET_MASK == hashes):
                line = query_text[starts[row] : stops[row]]
                candidates = self.entries[entry_indices[row] :][:_MAX_COMPARISON_COUNT]
                text_offsets = candidates[candidates & ~_OFFSET_MASK == hashes[row]] & _OFFSET_MASK
                line_offset = int(shingle_offsets[row] - starts[row])
                if any(self._is_overlap(line, line_offset, text_offset) for text_offset in text_offsets.tolist()):
                    overlapping_lines.add(line)
        return overlapping_lines

    def _is_overlap(self, line: bytes, line_offset: int, text_offset: int) -> bool:
        """Return whether `line` equals an indexed line wherever both have text, if the two offsets are aligned."""
        preceding = self.text[max(text_offset - line_offset, 0) : text_offset].rpartition(b"\n")[2]
        following = self.text[text_offset : text_offset + len(line) - line_offset].partition(b"\n")[0]
        has_whole_shingle = len(following) >= SHINGLE_BYTES
        return has_whole_shingle and line.startswith(preceding + following, line_offset - len(preceding))


def hash_shingles(text: bytes, offsets: np.ndarray) -> np.ndarray:
    """Return the hash of the shingle at each of `offsets`, in the upper 32 bits of a uint64."""
    # This view has one unaligned word at every byte offset.
    words = np.ndarray(len(text) - _WORD_BYTES + 1, "<u8", text, strides=(1,))
    hashes = np.zeros(len(offsets), np.uint64)
    for word_offset in range(0, SHINGLE_BYTES, _WORD_BYTES):
        hashes = (hashes ^ hashes >> 32 ^ words[offsets + word_offset]) * _HASH_MULTIPLIER
    return hashes & ~_OFFSET_MASK
