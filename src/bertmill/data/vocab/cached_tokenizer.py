"""A tokenizer wrapper that returns the same token ids as `tokenizers`, several times faster.

The text is split into pieces that no token can span. Each distinct piece is tokenized once, and its ids are cached.
"""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from bertmill.data.vocab.plain_text import PlainTextEncoder
from bertmill.data.vocab.sentence_prefixes import NO_SPACE_MARKER, build_sentence_prefixer
from bertmill.data.vocab.tokenizer import has_bert_pre_tokenization, has_xlm_roberta_pre_tokenization, is_byte_level

# The cache is cleared when its distinct pieces exceed this size.
_MAX_CACHE_BYTES = 16_000_000

# Bit flags that say on which side of a byte the text is split.
_SPLIT_BEFORE = 1
_SPLIT_AFTER = 2
# For each byte value, whether it can start a whitespace character in UTF-8.
_CAN_START_WHITESPACE = np.isin(np.arange(256), [*range(ord(" ") + 1), 0xC2, 0xE1, 0xE2, 0xE3])


@dataclass(frozen=True)
class TokenizedShard:
    tokens: np.ndarray
    sentences: np.ndarray  # The offset of each sentence in `tokens`, followed by the end offset of the last one.
    documents: np.ndarray  # The offset of each document in `tokens`, followed by the end offset of the last one.

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`, and shift their sentence and document offsets to match."""
        part_offsets = np.cumsum([0, *(len(part.tokens) for part in parts)]).astype(np.uint32)
        sentence_offsets = [part_offsets[:1]]
        document_offsets = [part_offsets[:1]]
        for part, part_offset in zip(parts, part_offsets[:-1], strict=True):
            sentence_offsets.append(part.sentences[1:] + part_offset)
            document_offsets.append(part.documents[1:] + part_offset)
        tokens = np.concatenate([part.tokens for part in parts])
        return cls(tokens, np.concatenate(sentence_offsets), np.concatenate(document_offsets))

    def slice_documents(self, start: int, stop: int) -> Self:
        """Return the documents with the indices from `start` to `stop`."""
        document_offsets = self.documents[start : stop + 1]
        first_offset = document_offsets[0]
        first_sentence, last_sentence = np.searchsorted(self.sentences, document_offsets[[0, -1]])
        return type(self)(
            tokens=self.tokens[first_offset : document_offsets[-1]],
            sentences=self.sentences[first_sentence : last_sentence + 1] - first_offset,
            documents=document_offsets - first_offset,
        )

    def drop_empty_documents(self) -> Self:
        return replace(self, documents=_deduplicate_offsets(self.documents))


class CachedTokenizer:
    _cached_pieces: pa.Array
    _cached_token_ids: pa.ListArray  # The token ids of each entry of `_cached_pieces`.

    def __init__(self, tokenizer: Tokenizer, dtype: type) -> None:
        self._tokenizer = tokenizer
        self._dtype = dtype
        # An added token that is not special may span a word boundary, so only lines are safe pieces then.
        added_tokens = tokenizer.get_added_tokens_decoder().values()
        can_split_lines = all(token.special for token in added_tokens)
        self._splits_words = can_split_lines and has_bert_pre_tokenization(tokenizer)
        self._splits_at_spaces = can_split_lines and _starts_tokens_at_spaces(tokenizer)
        self._splits_han = self._splits_words and tokenizer.normalizer.handle_chinese_chars
        self._split_table = _build_split_table(self._splits_words)
        self._encoder = PlainTextEncoder(tokenizer)
        self._prefix_sentences = build_sentence_prefixer(tokenizer)
        self._removes_marker = self._prefix_sentences is not None and not is_byte_level(tokenizer)
        self._clear_cache()

    def encode(self, documents: list[str]) -> TokenizedShard:
        """Tokenize `documents`, in which each line is one sentence, without adding special tokens."""
        return self.encode_all(documents).drop_empty_documents()

    def encode_all(self, documents: list[str]) -> TokenizedShard:
        """Like `encode`, but a document without tokens is kept, so that the result is aligned with `documents`."""
        encoded_documents = self._convert_to_bytes(documents)
        text_bytes = b"".join(encoded_documents)
        byte_offsets, pieces = self.split_into_pieces(text_bytes)
        token_ids = self._get_token_ids(pieces.dictionary).take(pieces.indices)
        token_offsets = token_ids.offsets.to_numpy().view(np.uint32)  # [pieces + 1]

        # For byte offset 0, the index -1 wraps around to the final byte, which is also a newline.
        is_line_start = np.frombuffer(text_bytes, np.uint8)[byte_offsets - 1] == ord("\n")
        sentence_offsets = token_offsets[is_line_start]
        document_byte_offsets = np.cumsum([0, *map(len, encoded_documents)])
        document_offsets = token_offsets[np.searchsorted(byte_offsets, document_byte_offsets)]
        return TokenizedShard(
            tokens=token_ids.values.to_numpy(),
            sentences=_deduplicate_offsets(sentence_offsets),
            documents=document_offsets,
        )

    def count_pieces(self, documents: list[str]) -> Iterator[tuple[str, int, list[int]]]:
        """Return each distinct word or punctuation mark in `documents`, with its frequency and its token ids."""
        _, pieces = self.split_into_pieces(b"".join(self._convert_to_bytes(documents)))
        frequencies = np.bincount(pieces.indices.to_numpy()).tolist()
        token_ids = self._get_token_ids(pieces.dictionary).to_pylist()
        texts = [piece.removeprefix(NO_SPACE_MARKER) for piece in pieces.dictionary.to_pylist()]
        return zip(texts, frequencies, token_ids, strict=True)

    def split_into_pieces(self, text_bytes: bytes) -> tuple[np.ndarray, pa.DictionaryArray]:
        """Split the UTF-8 `text_bytes` at boundaries that no token can span.

        These are line ends and, with BERT's pre-tokenization, also spaces, punctuation and Han characters. With that of
        RoBERTa or XLM-R, they include the space before each word. Return the byte offsets, of shape [pieces + 1], and
        the dictionary-encoded pieces.
        """
        split_flags = np.frombuffer(text_bytes.translate(self._split_table), np.uint8)
        is_boundary = np.zeros(len(text_bytes) + 3, bool)
        is_boundary[:-3] = split_flags > 0
        is_boundary[1:-2] |= split_flags > _SPLIT_BEFORE
        is_boundary[0] = True
        byte_values = np.frombuffer(text_bytes, np.uint8)
        if self._splits_at_spaces:
            # Byte-level BPE joins consecutive whitespace, except for the last space before a word.
            is_boundary[:-4] |= (byte_values[:-1] == ord(" ")) & ~_CAN_START_WHITESPACE.take(byte_values[1:])
        if self._splits_han:
            first_bytes = byte_values[:-1]
            second_bytes = byte_values[1:]
            # These prefixes begin the three-byte encodings of U+4E00 to U+9FFF.
            is_han_start = (first_bytes >= 0xE5) & (first_bytes <= 0xE9)
            is_han_start |= (first_bytes == 0xE4) & (second_bytes >= 0xB8)
            is_boundary[:-4] |= is_han_start
            is_boundary[3:-1] |= is_han_start
        byte_offsets = np.flatnonzero(is_boundary)
        piece_count = len(byte_offsets) - 1
        pieces = pa.LargeStringArray.from_buffers(piece_count, pa.py_buffer(byte_offsets), pa.py_buffer(text_bytes))
        return byte_offsets, pieces.dictionary_encode()

    def _convert_to_bytes(self, documents: list[str]) -> list[bytes]:
        """Return each of `documents` in UTF-8, with its sentence prefixes and a final newline."""
        if self._prefix_sentences:
            documents = list(map(self._prefix_sentences, documents))
        return [f"{document}\n".encode() for document in documents]

    def _get_token_ids(self, distinct_pieces: pa.Array) -> pa.ListArray:
        """Return the token ids of each of `distinct_pieces`, and add the pieces that were missing to the cache."""
        if self._cached_pieces.nbytes > _MAX_CACHE_BYTES:
            self._clear_cache()
        # With the arguments in this order, Arrow hashes the few requested pieces instead of the many cached ones.
        piece_indices = pc.index_in(self._cached_pieces, distinct_pieces).fill_null(-1).to_numpy()
        # Invert that mapping. The extra last element absorbs the index -1 of cached pieces that were not requested.
        cache_indices = np.full(len(distinct_pieces) + 1, -1)
        cache_indices[piece_indices] = np.arange(len(piece_indices))
        cache_indices = cache_indices[:-1]

        is_cache_miss = cache_indices < 0
        new_pieces = distinct_pieces.filter(is_cache_miss)
        cache_indices[is_cache_miss] = len(self._cached_pieces) + np.arange(len(new_pieces))
        self._cached_pieces = pa.concat_arrays([self._cached_pieces, new_pieces])
        self._cached_token_ids = pa.concat_arrays([self._cached_token_ids, self._tokenize_pieces(new_pieces)])
        return self._cached_token_ids.take(cache_indices)

    def _tokenize_pieces(self, pieces: pa.Array) -> pa.ListArray:
        """Return the token ids of each of `pieces`, without using the cache."""
        tokenizer = self._tokenizer

        # Fast path: an alphanumeric ASCII word goes directly to the tokenizer's model, in a fifth of the time.
        trimmed_pieces = pc.ascii_ltrim(pieces, " ")
        is_ascii_word = pc.and_(pc.ascii_is_alnum(trimmed_pieces), self._splits_words)
        words = trimmed_pieces.filter(is_ascii_word)
        if self._splits_words and tokenizer.normalizer.lowercase:
            words = pc.ascii_lower(words)
        words = words.dictionary_encode()  # Distinct pieces such as "Mill" and " mill" are now duplicates.
        word_tokens = map(tokenizer.model.tokenize, words.dictionary.to_pylist())
        word_token_ids = [[token.id for token in tokens] for tokens in word_tokens]

        other_pieces = [piece.removesuffix("\n") for piece in pieces.filter(pc.invert(is_ascii_word)).to_pylist()]
        other_token_ids = self._encode_pieces(other_pieces)

        word_mask = is_ascii_word.to_numpy(zero_copy_only=False)
        result_indices = np.empty(len(pieces), np.int64)
        result_indices[word_mask] = words.indices.to_numpy()
        result_indices[~word_mask] = len(word_token_ids) + np.arange(len(other_token_ids))
        return self._build_list_array(word_token_ids + other_token_ids).take(result_indices)

    def _encode_pieces(self, pieces: list[str]) -> list[list[int]]:
        """Return the token ids of each of `pieces`, without those of a leading NO_SPACE_MARKER."""
        token_ids = [encoding.ids for encoding in self._encoder.encode(pieces)]
        if not self._removes_marker:
            return token_ids
        marker_length = len(self._encoder.encode([NO_SPACE_MARKER])[0])
        for piece, piece_ids in zip(pieces, token_ids, strict=True):
            if not piece.startswith(NO_SPACE_MARKER):
                continue
            if self._tokenizer.token_to_id(piece[1:2]) is not None:
                del piece_ids[:marker_length]
            else:
                # The marker may share its <unk> with the next character. Only the slower offsets show that.
                [encoding] = self._encoder.encode([piece], return_offsets=True)
                del piece_ids[: sum(stop <= len(NO_SPACE_MARKER) for _, stop in encoding.offsets[:marker_length])]
        return token_ids

    def _build_list_array(self, token_ids: list[list[int]]) -> pa.ListArray:
        offsets = np.cumsum([0, *map(len, token_ids)], dtype=np.int32)
        values: np.ndarray = np.fromiter(chain.from_iterable(token_ids), self._dtype)
        return pa.ListArray.from_arrays(offsets, values)

    def _clear_cache(self) -> None:
        self._cached_pieces = pa.array([], pa.large_string())
        self._cached_token_ids = self._build_list_array([])


def _starts_tokens_at_spaces(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` splits text before the space that precedes a word, as RoBERTa and XLM-R do."""
    if is_byte_level(tokenizer):
        return tokenizer.normalizer is None and tokenizer.pre_tokenizer.use_regex
    return has_xlm_roberta_pre_tokenization(tokenizer)


def _build_split_table(splits_words: bool) -> bytes:
    """Return a table for `bytes.translate` that maps each byte value to its split flags."""
    table = bytearray(256)
    table[ord("\n")] = _SPLIT_BEFORE | _SPLIT_AFTER
    if splits_words:
        table[ord(" ")] = _SPLIT_BEFORE
        for character in string.punctuation:
            table[ord(character)] = _SPLIT_BEFORE | _SPLIT_AFTER
    return bytes(table)


def _deduplicate_offsets(offsets: np.ndarray) -> np.ndarray:
    """Drop the repeats in `offsets`: a line of control characters has no tokens, so it is not a sentence."""
    is_first_occurrence = np.r_[True, offsets[1:] != offsets[:-1]]
    return offsets[is_first_occurrence]
