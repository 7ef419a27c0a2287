"""One shuffle buffer: its examples, paired and shuffled, and their tokens, which are read on demand.

Pairing and shuffling need only the window index, which is 17 bytes for each example. A rank of a large job uses few of
the examples, so it reads only their segments. A process that uses many reads all tokens, in far fewer requests.
"""

import numpy as np

from bertmill.data.examples.sentence_pairs import swap_segments
from bertmill.data.examples.sorting import argsort_hashes
from bertmill.data.examples.store import ShardRanges, TokenBuffer, WindowStore
from bertmill.runtime.hashing import hash_keys

# NumPy shuffles records of 16 bytes fastest. The fields fit 65,536 windows and the maximum seq_len of 32,768.
EXAMPLE_DTYPE = np.dtype(
    [
        ("window_indices", "u2", 2),  # The windows of the buffer that supply segments A and B.
        ("segment_lengths", "i2", 2),
        ("sequence_length", "i4"),  # This includes [CLS] and [SEP].
        ("maskable_count", "i2"),
        ("next_sentence_label", "i2"),
    ]
)

# Reading the segments of this many examples takes about as much CPU time as reading one whole block.
_EXAMPLES_PER_BLOCK_READ = 2


class ShuffleBuffer:
    def __init__(
        self, store: WindowStore, blocks: ShardRanges, pair_seed: int, order_seed: int, pair_separator_count: int
    ) -> None:
        """Read the windows in `blocks`, and set `records` to their EXAMPLE_DTYPE records in shuffled order."""
        self._store = store
        self._blocks = blocks
        self._block_stops = np.cumsum(blocks.lengths)
        self._windows = store.read_windows(blocks)
        self.records = _build_records(self._windows, pair_seed, order_seed, pair_separator_count)
        self._requested_example_count = 0
        self._all_tokens: TokenBuffer | None = None
        self._block_token_starts = self._windows["start"][self._block_stops - blocks.lengths].astype(np.int64)

    @property
    def is_read_densely(self) -> bool:
        """Whether reading all tokens costs less than reading the segments that were requested so far."""
        return self._requested_example_count > _EXAMPLES_PER_BLOCK_READ * len(self._block_stops)

    def load_all_tokens(self) -> TokenBuffer:
        """Return the tokens of all windows, with one range for each block. They are read once."""
        if self._all_tokens is None:
            last_windows = self._windows[self._block_stops - 1]
            token_stops = last_windows["start"] + last_windows["length"].sum(axis=1, dtype=np.int64)
            starts = self._block_token_starts
            ranges = ShardRanges(self._blocks.shard_indices, starts, token_stops - starts)
            self._all_tokens = self._store.read_tokens(ranges)
        return self._all_tokens

    def read_segments(self, records: np.ndarray) -> tuple[TokenBuffer, np.ndarray]:
        """Return tokens that include the segments of `records`, and the offsets of those, with shape [records, 2]."""
        window_indices = records["window_indices"].astype(np.int64)
        block_indices = self._block_stops.searchsorted(window_indices, side="right")
        starts = self._windows["start"][window_indices].astype(np.int64)
        starts[:, 1] += self._windows["length"][window_indices[:, 1], 0]

        self._requested_example_count += len(records)
        if self._all_tokens is not None or self.is_read_densely:
            tokens = self.load_all_tokens()
            return tokens, starts + (tokens.range_offsets - self._block_token_starts)[block_indices]
        shard_indices = self._blocks.shard_indices[block_indices]
        lengths = records["segment_lengths"].astype(np.int64)
        # Two segments of the same window are contiguous, so the range of segment A is extended to include segment B.
        is_contiguous = window_indices[:, 0] == window_indices[:, 1]
        lengths[:, 0] += lengths[:, 1] * is_contiguous
        lengths[:, 1] *= ~is_contiguous
        tokens = self._store.read_tokens(ShardRanges(shard_indices.ravel(), starts.ravel(), lengths.ravel()))
        offsets = tokens.range_offsets.reshape(-1, 2)
        return tokens, np.where(is_contiguous[:, None], starts + (offsets - starts)[:, :1], offsets)


def _build_records(windows: np.ndarray, pair_seed: int, order_seed: int, pair_separator_count: int) -> np.ndarray:
    segment_b_indices, next_sentence_labels = swap_segments(windows, pair_seed)
    # Only segments of equal length are swapped.
    segment_a_lengths, segment_b_lengths = windows["length"].T.astype(np.int32, order="C")
    segment_a_maskable_counts, segment_b_maskable_counts = windows["ordinary"].T.copy()

    window_indices = np.arange(len(windows))
    records = np.empty(len(windows), EXAMPLE_DTYPE)
    records["window_indices"][:, 0] = window_indices
    records["window_indices"][:, 1] = segment_b_indices
    records["segment_lengths"][:, 0] = segment_a_lengths
    records["segment_lengths"][:, 1] = segment_b_lengths
    # Every example has [CLS] and a final [SEP], and a pair has separators between its segments.
    special_token_counts = 2 + pair_separator_count * (segment_b_lengths > 0)
    records["sequence_length"] = segment_a_lengths + segment_b_lengths + special_token_counts
    records["maskable_count"] = segment_a_maskable_counts + segment_b_maskable_counts[segment_b_indices]
    records["next_sentence_label"] = next_sentence_labels
    # For a structured dtype, `take` is several times faster than indexing.
    return records.take(argsort_hashes(hash_keys(order_seed, window_indices)))
