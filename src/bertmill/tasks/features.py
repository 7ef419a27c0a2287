"""Tokenization of task examples into input features, and their collation into packed batches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Encoding

from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.vocab.plain_text import PlainTextEncoder
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.models.packing import PackedBatch, pack_sequences

EMPTY_INDICES = np.empty(0, np.int32)
# In characters. It bounds memory, because the `Encoding` objects of tokenizers are large.
_ENCODE_CHUNK_SIZE = 500_000


class InputFeatures(NamedTuple):
    """One input sequence: `[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`. A long example may need several."""

    example: int  # The index of the example.
    input_ids: np.ndarray
    segment_a_length: int  # Includes [CLS] and the separators before segment B.
    output_indices: np.ndarray = EMPTY_INDICES  # The positions whose outputs are used.
    metadata: Any = None  # Task-specific data that maps those outputs back to the example.
    second_token_type_id: int = 1  # The token type from segment B on.


def select_all_outputs(sequence: InputFeatures) -> InputFeatures:
    """Return `sequence` with every position in its `output_indices`."""
    return sequence._replace(output_indices=np.arange(len(sequence.input_ids)))


def collate_features(features: Sequence[InputFeatures]) -> PackedBatch:
    """Pack the sequences in `features` into one batch without padding."""
    lengths = np.array([len(sequence.input_ids) for sequence in features])
    offsets = np.cumsum(lengths) - lengths
    input_ids = np.concatenate([sequence.input_ids for sequence in features], dtype=np.int64)

    segment_b_offsets = offsets + np.array([sequence.segment_a_length for sequence in features])
    is_segment_b = np.arange(len(input_ids)) >= np.repeat(segment_b_offsets, lengths)
    second_type_ids = np.array([sequence.second_token_type_id for sequence in features], np.int64)
    token_type_ids = is_segment_b * np.repeat(second_type_ids, lengths)

    output_indices = [sequence.output_indices + offset for sequence, offset in zip(features, offsets, strict=True)]
    output_mask = np.zeros(len(input_ids), bool)
    output_mask[np.concatenate(output_indices)] = True
    return pack_sequences(input_ids, token_type_ids, lengths, output_mask)


class InputBuilder:
    """Tokenizes texts, and builds input sequences of at most `max_length` tokens."""

    def __init__(self, vocabulary: Vocabulary, max_length: int) -> None:
        self.vocabulary = vocabulary
        self.max_length = max_length
        self._plain_text_encoder = PlainTextEncoder(vocabulary.tokenizer)

    def get_capacity(self, is_pair: bool) -> int:
        """Return the number of text tokens that fit into one sequence, beside its special tokens."""
        return self.max_length - self.vocabulary.template.count_special_tokens(is_pair)

    def encode(
        self, texts: Sequence[str], return_offsets: bool = False, parse_special_tokens: bool = False
    ) -> Iterator[Encoding]:
        """Yield the encoding of each of `texts`, without adding special tokens.

        If `parse_special_tokens` is True, a string such as "[SEP]" in a text becomes that special token. Otherwise
        it is tokenized as plain text. The character offsets are valid only if `return_offsets` is True.
        """
        for chunk in chunk_by_size(texts, _ENCODE_CHUNK_SIZE):
            if parse_special_tokens:
                yield from self.vocabulary.tokenizer.encode_batch(chunk, add_special_tokens=False)
            else:
                yield from self._plain_text_encoder.encode(chunk, return_offsets)

    def add_special_tokens(
        self, example_index: int, segment_a_ids: list[int], segment_b_ids: list[int] | None = None
    ) -> InputFeatures:
        """Return the sequence in the layout of the vocabulary's template: a pair unless `segment_b_ids` is None."""
        template = self.vocabulary.template
        sep_token_id = self.vocabulary.sep_token_id
        input_ids = [self.vocabulary.cls_token_id, *segment_a_ids, sep_token_id]
        if segment_b_ids is not None:
            input_ids += [sep_token_id] * (template.pair_separator_count - 1)
        segment_a_length = len(input_ids)
        if segment_b_ids is not None:
            input_ids += [*segment_b_ids, sep_token_id]
        return InputFeatures(
            example_index,
            np.array(input_ids, np.int32),
            segment_a_length,
            second_token_type_id=template.second_token_type_id,
        )

    def encode_truncated(
        self,
        texts: Sequence[str],
        text_pairs: Sequence[str | None],
        counters: Counter[str],
        parse_special_tokens: bool = False,
    ) -> list[InputFeatures]:
        """Return one sequence for each of `texts`, joined with its entry of `text_pairs` unless that is None.

        Truncation removes tokens from the end of the longer segment (`longest_first` in transformers).
        `parse_special_tokens` is passed to `encode`.
        """
        encodings = self.encode(texts, parse_special_tokens=parse_special_tokens)
        pair_encodings = None
        if any(text_pairs):
            pair_encodings = self.encode(
                [text_pair or "" for text_pair in text_pairs], parse_special_tokens=parse_special_tokens
            )

        features = []
        for example_index, (encoding, text_pair) in enumerate(zip(encodings, text_pairs, strict=True)):
            segment_a_ids = encoding.ids
            segment_b_ids = next(pair_encodings).ids if pair_encodings else []
            capacity = self.get_capacity(is_pair=text_pair is not None)
            if len(segment_a_ids) + len(segment_b_ids) > capacity:
                counters["truncated_texts"] += 1
                shorter_ids, longer_ids = sorted([segment_a_ids, segment_b_ids], key=len)
                del shorter_ids[capacity // 2 :]
                del longer_ids[capacity - len(shorter_ids) :]
            features.append(
                self.add_special_tokens(example_index, segment_a_ids, None if text_pair is None else segment_b_ids)
            )
        return features
