"""The infinite sequence of examples. Each is a pure function of the stores, the settings, the seed and its index."""

import pkgutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bertmill.config.registry import OBJECTIVES
from bertmill.config.schema import ObjectiveConfig
from bertmill.data.examples.collators import Collator, PaddedExamples
from bertmill.data.examples.position import StreamPosition, iter_store_counts
from bertmill.data.examples.sampler import EpochSampler
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.examples.shuffle_buffer import EXAMPLE_DTYPE, ShuffleBuffer
from bertmill.data.examples.store import WindowStore
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.hashing import hash_keys

# Counting targets reads this many tokens at a time, so that the temporary arrays fit in the CPU cache.
_COUNT_CHUNK_TOKENS = 16_384


@dataclass(frozen=True)
class BatchCounts:
    """The numbers of tokens, token-level targets and next sentence prediction targets in a batch."""

    tokens: int
    token_targets: int
    nsp_targets: int


@dataclass(frozen=True)
class ExampleBatch:
    """A batch of packed examples, which are concatenated without padding."""

    input_ids: np.ndarray  # [tokens]
    token_type_ids: np.ndarray  # [tokens]
    labels: np.ndarray  # [tokens]; IGNORE_INDEX for a token without a target
    lengths: np.ndarray  # [examples]
    next_sentence_labels: np.ndarray  # [examples]

    def count_targets(self) -> BatchCounts:
        """Return the counts of this batch. Their sum over a global batch equals `ExampleStream.count_targets`."""
        return BatchCounts(
            tokens=len(self.input_ids),
            token_targets=int(np.count_nonzero(self.labels != IGNORE_INDEX)),
            nsp_targets=int(np.count_nonzero(self.next_sentence_labels != IGNORE_INDEX)),
        )

    def iter_examples(self) -> Iterator[dict]:
        """Yield each example as a dict with the keys that transformers uses."""
        stops = np.cumsum(self.lengths)
        for stop, length, next_sentence_label in zip(stops, self.lengths, self.next_sentence_labels, strict=True):
            start = stop - length
            yield {
                "input_ids": self.input_ids[start:stop].tolist(),
                "token_type_ids": self.token_type_ids[start:stop].tolist(),
                "labels": self.labels[start:stop].tolist(),
                "next_sentence_label": int(next_sentence_label),
            }


class ExampleStream:
    def __init__(
        self,
        stores: list[WindowStore],
        position: StreamPosition,
        vocabulary: Vocabulary,
        objective: ObjectiveConfig,
        compute_mask_rates: Callable[[np.ndarray], np.ndarray],
        seed: int,
    ) -> None:
        """Mix `stores`, which correspond to `position.mix`. The stream has the examples from `position.mix_start` on.

        `compute_mask_rates` takes an array of example indices and returns the mask rate of each example.
        """
        store_names, self._weights = zip(*position.mix, strict=True)
        self._mix_start = position.mix_start
        self._store_offsets = [position.store_offsets[name] for name in store_names]
        self.seq_len = stores[0].seq_len
        self.example_count = sum(map(len, stores))
        self._positions = np.arange(self.seq_len, dtype=np.int32)
        self._vocabulary = vocabulary
        self._template = vocabulary.template
        self._reads_word_starts = objective.masking != "token"
        store_numbers = [list(position.store_offsets).index(name) + 1 for name in store_names]
        seeds = hash_keys(seed, self.seq_len, np.array([0, *store_numbers])) >> 1
        collator_seed, *sampler_seeds = seeds.tolist()
        collator_class: type[Collator] = pkgutil.resolve_name(OBJECTIVES[objective.name].collator)
        self._collator = collator_class(vocabulary, objective, compute_mask_rates, collator_seed)
        self._samplers = [
            EpochSampler(store, sampler_seed, self._template.pair_separator_count)
            for store, sampler_seed in zip(stores, sampler_seeds, strict=True)
        ]

    def count_targets(self, example_indices: range) -> BatchCounts:
        """Return the counts of `example_indices`, without reading their tokens unless the collator needs them."""
        records = np.empty(len(example_indices), EXAMPLE_DTYPE)
        for rows, buffer_records, _ in self._iter_mixed_records(example_indices):
            records[rows] = buffer_records
        chunk_size = max(_COUNT_CHUNK_TOKENS // self.seq_len, 1)
        example_chunks = (
            self._read_padded_examples(example_indices[start : start + chunk_size])
            for start in range(0, len(example_indices), chunk_size)
        )
        return BatchCounts(
            tokens=int(records["sequence_length"].sum()),
            token_targets=self._collator.count_targets(example_indices, records, example_chunks),
            nsp_targets=int(np.count_nonzero(records["next_sentence_label"] != IGNORE_INDEX)),
        )

    def collate_examples(self, example_indices: range) -> ExampleBatch:
        """Return the packed inputs and labels of `example_indices`."""
        examples = self._read_padded_examples(example_indices)
        input_ids, labels = self._collator.build_inputs_and_labels(examples)
        records = examples.records
        attention_mask = examples.attention_mask
        is_segment_b = self._positions > records["segment_lengths"][:, :1] + self._template.pair_separator_count
        return ExampleBatch(
            input_ids=input_ids[attention_mask],
            token_type_ids=is_segment_b[attention_mask] * np.int64(self._template.second_token_type_id),
            labels=labels[attention_mask],
            lengths=records["sequence_length"].astype(np.int64),
            next_sentence_labels=records["next_sentence_label"].astype(np.int64),
        )

    def get_unmasked_tokens(self, example_indices: range) -> np.ndarray:
        """Return the concatenated token ids of `example_indices`, with special tokens and without masking."""
        examples = self._read_padded_examples(example_indices)
        return examples.token_ids[examples.attention_mask].astype(np.int32)

    def _read_padded_examples(self, example_indices: range) -> PaddedExamples:
        records = np.empty(len(example_indices), EXAMPLE_DTYPE)
        token_ids = np.empty((len(example_indices), self.seq_len), np.int64)
        is_word_start = np.empty(token_ids.shape, bool) if self._reads_word_starts else None
        positions = self._positions
        for rows, buffer_records, buffer in self._iter_mixed_records(example_indices):
            token_buffer, segment_starts = buffer.read_segments(buffer_records)
            segment_a_lengths = buffer_records["segment_lengths"][:, :1]
            # Segment A starts at position 1, after [CLS], and segment B starts after the separators.
            segment_a_shifts = segment_starts[:, :1] - 1
            segment_b_shifts = segment_starts[:, 1:] - segment_a_lengths - (1 + self._template.pair_separator_count)
            token_offsets = np.where(positions <= segment_a_lengths, segment_a_shifts, segment_b_shifts)
            token_offsets += positions
            records[rows] = buffer_records
            # An offset is outside its segment only at a special token or at padding, which are overwritten below.
            token_ids[rows] = token_buffer.token_ids.take(token_offsets, mode="clip")
            if is_word_start is not None and token_buffer.is_word_start is not None:
                is_word_start[rows] = token_buffer.is_word_start.take(token_offsets, mode="clip")

        attention_mask = positions < records["sequence_length"][:, None]
        np.putmask(token_ids, ~attention_mask, self._vocabulary.pad_token_id)
        self._write_special_tokens(token_ids, records)
        return PaddedExamples(example_indices, records, token_ids, attention_mask, is_word_start)

    def _write_special_tokens(self, token_ids: np.ndarray, records: np.ndarray) -> None:
        """Complete each row of `token_ids`, in place, to the layout of the vocabulary's template."""
        row_indices = np.arange(len(token_ids))
        token_ids[:, 0] = self._vocabulary.cls_token_id
        last_positions = records["sequence_length"] - 1
        token_ids[row_indices, last_positions] = self._vocabulary.sep_token_id
        for separator_number in range(1, self._template.pair_separator_count + 1):
            # An example without segment B ends at its first separator.
            positions = np.minimum(records["segment_lengths"][:, 0] + separator_number, last_positions)
            token_ids[row_indices, positions] = self._vocabulary.sep_token_id

    def _iter_mixed_records(
        self, example_indices: range
    ) -> Iterator[tuple[np.ndarray | slice, np.ndarray, ShuffleBuffer]]:
        """Yield rows of the batch `example_indices`, the records for those rows, and their shuffle buffer."""
        first_index = example_indices.start - self._mix_start
        if len(self._samplers) == 1:
            # The rows are consecutive, and assigning to a slice is much faster than to an array of indices.
            start = 0
            first_index += self._store_offsets[0]
            store_indices = range(first_index, first_index + len(example_indices))
            for records, buffer in self._samplers[0].iter_records(store_indices):
                yield slice(start, start + len(records)), records, buffer
                start += len(records)
            return
        all_counts = iter_store_counts(self._weights, first_index + np.arange(len(example_indices) + 1))
        for sampler, offset, store_counts in zip(self._samplers, self._store_offsets, all_counts, strict=True):
            row_indices = np.flatnonzero(store_counts[1:] > store_counts[:-1])
            for records, buffer in sampler.iter_records(range(offset + store_counts[0], offset + store_counts[-1])):
                yield row_indices[: len(records)], records, buffer
                row_indices = row_indices[len(records) :]
