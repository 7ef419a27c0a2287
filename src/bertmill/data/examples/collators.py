"""Data collators, which turn padded examples into the inputs and per-token labels of a pretraining objective.

Each entry of `bertmill.config.registry.OBJECTIVES` has the import path of its collator.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from bertmill.config.schema import ObjectiveConfig
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.hashing import hash_keys, sample_integers, sample_uniform

_MEAN_WORDS_PER_SPAN = 3
_WORD_INDEX_BITS = np.uint64(16)
_MAX_SORT_KEY = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class PaddedExamples:
    """Unmasked examples with their special tokens, each padded to `seq_len`."""

    example_indices: range  # The indices of the examples in their stream.
    records: np.ndarray  # [examples]; EXAMPLE_DTYPE
    token_ids: np.ndarray  # [examples, seq_len]
    attention_mask: np.ndarray  # [examples, seq_len]; False for padding
    # The values at special tokens and at padding are undefined.
    is_word_start: np.ndarray | None  # [examples, seq_len]; None if `objective.masking` is "token"


class Collator(ABC):
    """Builds the inputs and labels of one objective. A subclass has to implement only `build_inputs_and_labels`.

    The result for an example must not depend on the rest of its batch or on earlier calls. That keeps training
    independent of the world size and the micro-batch size, and makes resuming exact. Derive all random values from
    `compute_example_seeds`, with the counter-based functions of `bertmill.runtime.hashing`.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        objective: ObjectiveConfig,
        compute_mask_rates: Callable[[np.ndarray], np.ndarray],
        seed: int,
    ) -> None:
        """Create the collator of one stream.

        `compute_mask_rates` takes an array of example indices and returns the scheduled mask rate of each example.
        """
        self.vocabulary = vocabulary
        self.objective = objective
        self.compute_mask_rates = compute_mask_rates
        self._seed = seed

    @abstractmethod
    def build_inputs_and_labels(self, examples: PaddedExamples) -> tuple[np.ndarray, np.ndarray]:
        """Return the input ids and the labels of `examples`, both int64 with shape [examples, seq_len].

        A position without a target has the label IGNORE_INDEX. Values at padding positions are discarded.
        `examples.token_ids` may be modified in place.
        """

    def count_targets(
        self, example_indices: range, records: np.ndarray, example_chunks: Iterable[PaddedExamples]
    ) -> int:
        """Return the number of labels of `example_indices` that are not IGNORE_INDEX.

        Iterating over `example_chunks` reads the tokens of these examples, and this default builds their labels. Every
        rank calls it for the whole validation set, so override it if the count follows from `records`.
        """
        target_count = 0
        for examples in example_chunks:
            _, labels = self.build_inputs_and_labels(examples)
            target_count += int(np.count_nonzero((labels != IGNORE_INDEX) & examples.attention_mask))
        return target_count

    def compute_example_seeds(self, example_indices: range) -> np.ndarray:
        """Return a uint64 seed for each of `example_indices`, which depends only on the index and the stream."""
        return hash_keys(np.arange(example_indices.start, example_indices.stop) + self._seed)


class CausalLMCollator(Collator):
    """Causal language modeling: the label at each position is the next token, if that token is maskable."""

    def build_inputs_and_labels(self, examples: PaddedExamples) -> tuple[np.ndarray, np.ndarray]:
        token_ids = examples.token_ids
        unshifted_labels = np.where(self.vocabulary.is_maskable[token_ids], token_ids, IGNORE_INDEX)
        # The label that wraps around to the last position is that of [CLS], which is IGNORE_INDEX.
        return token_ids, np.roll(unshifted_labels, -1, axis=1)

    def count_targets(
        self, example_indices: range, records: np.ndarray, example_chunks: Iterable[PaddedExamples]
    ) -> int:
        return int(records["maskable_count"].sum())


class MaskedLMCollator(Collator):
    """Masked language modeling (MLM) with dynamic masking, like DataCollatorForLanguageModeling in transformers.

    Tokens are selected in units: single tokens, whole words (whole-word masking), or spans of words (span masking).
    All selected tokens of a unit are corrupted in the same way, so that no subword reveals another.
    """

    def build_inputs_and_labels(self, examples: PaddedExamples) -> tuple[np.ndarray, np.ndarray]:
        target_counts, seeds = self._sample_counts_and_seeds(examples.example_indices, examples.records)
        input_ids = examples.token_ids
        labels = mask_tokens(input_ids, examples.is_word_start, target_counts, seeds, self.vocabulary, self.objective)
        return input_ids, labels

    def count_targets(
        self, example_indices: range, records: np.ndarray, example_chunks: Iterable[PaddedExamples]
    ) -> int:
        if self.objective.masking != "token":
            # Whole words and spans reach the sampled counts only on average.
            return super().count_targets(example_indices, records, example_chunks)
        target_counts, _ = self._sample_counts_and_seeds(example_indices, records)
        return int(target_counts.sum())

    def _sample_counts_and_seeds(self, example_indices: range, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        seeds = self.compute_example_seeds(example_indices)
        mask_rates = self.compute_mask_rates(np.arange(example_indices.start, example_indices.stop))
        return sample_target_counts(records["maskable_count"], mask_rates, seeds), seeds


def sample_target_counts(maskable_counts: np.ndarray, mask_rates: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the number of tokens to mask in each example, which is at least 1 if it has a maskable token.

    `maskable_counts * mask_rates` is rounded stochastically, so that the mask rate holds on average.
    """
    target_counts = (maskable_counts * mask_rates + sample_uniform(seeds)).astype(np.int64)
    return np.minimum(np.maximum(target_counts, 1), maskable_counts)


def mask_tokens(
    token_ids: np.ndarray,
    is_word_start: np.ndarray | None,
    target_counts: np.ndarray,
    seeds: np.ndarray,
    vocabulary: Vocabulary,
    objective: ObjectiveConfig,
) -> np.ndarray:
    """Mask `token_ids`, of shape [examples, seq_len], in place, and return the labels.

    If `is_word_start` is None, each example gets exactly its `target_counts` single tokens as targets. Otherwise it
    gets whole words or spans, with that many tokens on average.
    """
    is_maskable = vocabulary.is_maskable.take(token_ids)
    is_target, sort_keys = _select_targets(is_maskable, is_word_start, target_counts, seeds, objective.masking)
    target_indices = np.flatnonzero(is_target)
    original_ids = token_ids.take(target_indices)
    labels = np.full_like(token_ids, IGNORE_INDEX)
    labels.put(target_indices, original_ids)

    # One random value per unit decides between [MASK], a random token and the original token (80/10/10 by default).
    unit_keys = sort_keys.take(target_indices) >> _WORD_INDEX_BITS
    random_values = sample_uniform(unit_keys)
    target_positions = (target_indices % token_ids.shape[1]).astype(np.uint64)
    candidate_ids = vocabulary.maskable_token_ids
    random_token_ids = candidate_ids[sample_integers(len(candidate_ids), ~unit_keys + target_positions)]
    is_corrupted = random_values < objective.masked_share + objective.replaced_share
    replacement_ids = np.where(is_corrupted, random_token_ids, original_ids)
    replacement_ids[random_values < objective.masked_share] = vocabulary.mask_token_id
    token_ids.put(target_indices, replacement_ids)
    return labels


def _select_targets(
    is_maskable: np.ndarray,
    is_word_start: np.ndarray | None,
    target_counts: np.ndarray,
    seeds: np.ndarray,
    masking: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each token whether it is a target, and its sort key."""
    target_counts = target_counts[:, None]
    seeds = seeds[:, None]
    sort_keys = _sample_sort_keys(is_maskable, is_word_start, seeds, masking)

    # Words, or tokens, are selected in the order of their keys, up to the one that reaches the target count.
    row_indices = np.arange(len(sort_keys))[:, None]
    last_keys = np.sort(sort_keys)[row_indices, target_counts - 1]
    is_target = (sort_keys <= last_keys) & is_maskable
    if is_word_start is not None:
        # The last word may exceed the target count. It is kept with the probability that makes the expected count
        # exact, and always if it is the only word.
        is_before_last_word = sort_keys < last_keys
        selected_counts = is_before_last_word.sum(axis=1, keepdims=True, dtype=np.int32)
        last_word_lengths = (sort_keys == last_keys).sum(axis=1, keepdims=True, dtype=np.int32)
        keeps_last_word = sample_uniform(seeds, 3) * last_word_lengths < target_counts - selected_counts
        is_target &= is_before_last_word | ((selected_counts == 0) | keeps_last_word)
    return is_target, sort_keys


def _sample_sort_keys(
    is_maskable: np.ndarray, is_word_start: np.ndarray | None, seeds: np.ndarray, masking: str
) -> np.ndarray:
    """Return a random key for each token. The tokens of a word have equal keys, and unmaskable tokens sort last."""
    positions = np.arange(is_maskable.shape[1], dtype=np.uint64)
    if is_word_start is None:
        word_indices = positions
    else:
        word_indices = np.cumsum(is_word_start | ~is_maskable, axis=1, dtype=np.uint64)
    if is_word_start is not None and masking == "span":
        is_span_start = is_word_start & (sample_uniform(seeds, 2, positions) < 1 / _MEAN_WORDS_PER_SPAN)
        unit_indices = np.cumsum(is_span_start | ~is_maskable, axis=1).astype(np.uint64)
    else:
        unit_indices = word_indices
    # The high bits are random for each unit and the low bits are the word index, so a span's words sort consecutively.
    sort_keys = hash_keys((seeds + np.uint64(1)) + unit_indices)
    sort_keys <<= _WORD_INDEX_BITS
    sort_keys |= word_indices
    np.putmask(sort_keys, ~is_maskable, _MAX_SORT_KEY)
    return sort_keys
