"""Learns the merges of a BPE or WordPiece vocabulary from word counts.

The result equals that of the trainers of `tokenizers`. Those keep a list and several hash set entries for each distinct
word, so a corpus with a number or an ID in each line takes over a gigabyte. Here, all words share flat arrays.
"""

import heapq
from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow.compute as pc

from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.vocab.text_counts import TextCounts, get_code_points
from bertmill.data.vocab.tokenizer import END_OF_WORD_SUFFIX

CONTINUATION_PREFIX = "##"

_MIN_PAIR_COUNT = 2
_CHUNK_SIZE = 500_000
# This stands between words, and at the offsets of a token that are neither its first nor its last.
NO_TOKEN = -1


def learn_merges(
    counts: TextCounts, initial_tokens: list[str], alphabet: Collection[str], vocab_size: int, marks_word_end: bool
) -> tuple[list[str], list[tuple[str, str]]]:
    """Merge the most frequent pair of tokens until there are `vocab_size` tokens. Return the tokens and the merges.

    A tie goes to the pair with the lowest ids. Characters outside `alphabet` are skipped. With `marks_word_end`, the
    last character of a word has the suffix `</w>`; otherwise all but the first have the prefix `##`.
    """
    token_to_id = {token: token_id for token_id, token in enumerate(initial_tokens)}
    token_ids, weights = _encode_words(counts, token_to_id, set(alphabet), marks_word_end)
    pair_index = PairIndex(token_ids, weights, len(token_to_id))

    tokens = list(token_to_id)
    distinct_tokens = dict.fromkeys(tokens)
    merges = []
    while len(distinct_tokens) < vocab_size and (pair := pair_index.merge_most_frequent_pair()):
        left_token, right_token = (tokens[token_id] for token_id in pair)
        merges.append((left_token, right_token))
        tokens.append(left_token + right_token.removeprefix(CONTINUATION_PREFIX))
        # The characters of a literal special token merge into a token that exists already.
        distinct_tokens[tokens[-1]] = None
    return list(distinct_tokens), merges


def _encode_words(
    counts: TextCounts, token_to_id: dict[str, int], alphabet: set[str], marks_word_end: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the token id of each character in all words, and its word's count. Add new tokens to `token_to_id`."""

    def get_token_id(code_point: int, has_affix: int) -> int:
        token = chr(code_point)
        if token not in alphabet:
            return NO_TOKEN
        if has_affix:
            token = token + END_OF_WORD_SUFFIX if marks_word_end else CONTINUATION_PREFIX + token
        return token_to_id.setdefault(token, len(token_to_id))

    max_length = 1 + len(counts.words) + pc.sum(pc.utf8_length(counts.words), min_count=0).as_py()
    token_ids = np.full(max_length, NO_TOKEN, np.int32)
    weights = np.zeros(max_length, np.int32)
    length = 1
    word_offset = 0
    for words in chunk_by_size((word.as_py() for word in counts.words), _CHUNK_SIZE):
        code_points = get_code_points(" ".join(words) + " ")
        is_separator = code_points == ord(" ")
        has_affix = np.roll(is_separator, -1) if marks_word_end else ~np.roll(is_separator, 1)
        keys, key_indices = np.unique(2 * code_points + has_affix, return_inverse=True)
        chunk_ids = np.array([get_token_id(*divmod(key, 2)) for key in keys.tolist()], np.int32)[key_indices]
        word_indices = word_offset + np.cumsum(is_separator) - is_separator
        kept_indices = np.flatnonzero(is_separator | (chunk_ids != NO_TOKEN))
        token_ids[length : length + len(kept_indices)] = chunk_ids[kept_indices]
        weights[length : length + len(kept_indices)] = counts.word_counts[word_indices[kept_indices]]
        length += len(kept_indices)
        word_offset += len(words)
    return token_ids[:length], weights[:length]


class PairIndex:
    """The distinct words as one array of token ids, with a priority queue of their pairs of adjacent tokens.

    The array has an element for each character. A token's id is stored at its first and its last offset.
    """

    def __init__(self, token_ids: np.ndarray, weights: np.ndarray, token_count: int) -> None:
        self._token_ids = token_ids
        self._weights = weights
        self._token_count = token_count
        self.last_merge_count = 0  # The weighted number of occurrences that the latest merge replaced.
        # This is the number of characters in each token. Each merge removes a character, which bounds their number.
        self._token_lengths = np.zeros(token_count + len(token_ids), np.int32)
        self._token_lengths[:token_count] = 1

        counts: dict[tuple[int, int], int] = {}
        offsets: dict[tuple[int, int], bytes] = {}
        for start in range(0, len(token_ids), _CHUNK_SIZE):
            chunk_offsets = start + np.flatnonzero(token_ids[start : start + _CHUNK_SIZE] != NO_TOKEN)
            for pair, count, pair_offsets in self._group_pairs(chunk_offsets, min_count=1):
                counts[pair] = counts.get(pair, 0) + count
                offsets[pair] = offsets.get(pair, b"") + pair_offsets
        # An entry has a pair's negated count, the pair, and its ascending int32 offsets. Merging other pairs only
        # removes occurrences, so the count is an upper bound, which is corrected when the entry reaches the top.
        self._queue = [(-count, pair, offsets[pair]) for pair, count in counts.items() if count >= _MIN_PAIR_COUNT]
        heapq.heapify(self._queue)

    def merge_most_frequent_pair(
        self, is_allowed: Callable[[tuple[int, int]], bool] = lambda _pair: True
    ) -> tuple[int, int] | None:
        """Replace the most frequent pair with the next token id, and return it. Return None if no pair is frequent.

        A pair that `is_allowed` rejects is never offered again.
        """
        while self._queue:
            negated_count, pair, offset_bytes = heapq.heappop(self._queue)
            if not is_allowed(pair):
                continue
            left_id, right_id = pair
            offsets = np.frombuffer(offset_bytes, np.int32)
            right_offsets = offsets + self._token_lengths[left_id]
            offsets = offsets[(self._token_ids[offsets] == left_id) & (self._token_ids[right_offsets] == right_id)]
            count = int(self._weights[offsets].sum())
            if count == -negated_count:
                self._merge_pair(left_id, right_id, offsets)
                return pair
            if count >= _MIN_PAIR_COUNT:
                heapq.heappush(self._queue, (-count, pair, offsets.tobytes()))
        return None

    def _merge_pair(self, left_id: int, right_id: int, offsets: np.ndarray) -> None:
        left_length = self._token_lengths[left_id]
        if left_id == right_id:
            # In a run of one token, the occurrences overlap. Every second one is merged, starting from the left.
            indices = np.arange(len(offsets))
            is_run_start = np.diff(offsets, prepend=-left_length) != left_length
            run_starts = np.maximum.accumulate(indices * is_run_start)
            offsets = offsets[(indices - run_starts) % 2 == 0]

        self.last_merge_count = int(self._weights[offsets].sum())
        merged_id = self._token_count
        merged_length = left_length + self._token_lengths[right_id]
        self._token_count += 1
        self._token_lengths[merged_id] = merged_length
        self._token_ids[offsets + left_length] = NO_TOKEN
        self._token_ids[offsets] = merged_id
        self._token_ids[offsets + merged_length - 1] = merged_id

        previous_ids = self._token_ids[offsets - 1]
        # A previous token that was merged too is in `offsets` already.
        has_previous = (previous_ids != NO_TOKEN) & (previous_ids != merged_id)
        previous_offsets = offsets[has_previous] - self._token_lengths[previous_ids[has_previous]]
        for pair, count, pair_offsets in self._group_pairs(np.append(previous_offsets, offsets), _MIN_PAIR_COUNT):
            heapq.heappush(self._queue, (-count, pair, pair_offsets))

    def _group_pairs(self, offsets: np.ndarray, min_count: int) -> Iterator[tuple[tuple[int, int], int, bytes]]:
        """Yield each pair that starts at `offsets` at least `min_count` times, with its count and its offsets."""
        left_ids = self._token_ids[offsets]
        right_ids = self._token_ids[offsets + self._token_lengths[left_ids]]
        keys = left_ids.astype(np.int64) * self._token_count + right_ids
        order = np.flatnonzero(right_ids != NO_TOKEN)
        order = order[keys[order].argsort(kind="stable")]
        keys = keys[order]
        offsets = offsets[order].astype(np.int32)

        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        stops = np.append(starts[1:], len(keys))
        counts = np.add.reduceat(self._weights[offsets], starts)
        groups = zip(keys[starts].tolist(), counts.tolist(), starts.tolist(), stops.tolist(), strict=False)
        for key, count, start, stop in groups:
            if count >= min_count:
                yield divmod(key, self._token_count), count, offsets[start:stop].tobytes()
