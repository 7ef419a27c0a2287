"""Finds word boundaries among tokens, for whole-word masking and span masking. Chinese is segmented with jieba."""

# The dictionary of rjieba is slow to load, and only Chinese text requires it.
__lazy_modules__ = ["rjieba"]

import re
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import rjieba

from bertmill.data.files.text import HAN_PATTERN, TextFile
from bertmill.data.vocab.cached_tokenizer import TokenizedShard
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError

# This is about the frequency of jieba's most frequent word, so a user's word takes precedence over any other.
_USER_WORD_FREQUENCY = 10**6
_CHARACTER_CHUNK_SIZE = 100_000
_DICTIONARY_FIELD_PATTERN = re.compile(r"[^\s,;\"]+")


def read_dictionary(path: Path) -> tuple[str, ...]:
    """Return the sorted, distinct words in the file at `path`, which has one word per line.

    The rest of a line, such as jieba's frequency and tag, is ignored.
    """
    if not path.is_file():
        raise UserError(f"objective.dictionary: {path} does not exist or is not a file.")
    text_file = TextFile.open(path, None)
    with text_file.add_line_context():
        matches = map(_DICTIONARY_FIELD_PATTERN.search, text_file.iter_lines())
        words = {match.group() for match in matches if match}
    return tuple(sorted(words))


def find_word_starts(shard: TokenizedShard, vocabulary: Vocabulary, dictionary: tuple[str, ...]) -> np.ndarray:
    """Return for each token of `shard` whether it starts a word. `dictionary` has additional Chinese words."""
    if vocabulary.finds_words_in_text:
        segment_chinese = partial(_segment_chinese_text, sentence_offsets=None, dictionary=dictionary)
        is_word_start = vocabulary.find_word_starts(shard.tokens, segment_chinese)
    else:
        is_word_start = _join_han_tokens(shard, vocabulary, dictionary)
    is_word_start[shard.sentences[:-1]] = True
    return is_word_start


def _join_han_tokens(shard: TokenizedShard, vocabulary: Vocabulary, dictionary: tuple[str, ...]) -> np.ndarray:
    """Return the word starts of `shard`, for a `vocabulary` in which each Han character is one token."""
    is_word_start = vocabulary.find_word_starts(shard.tokens)
    is_han_by_token_id = vocabulary.match_tokens(f"{HAN_PATTERN}(</w>)?$")
    is_han = is_han_by_token_id[shard.tokens]
    if is_han.any():
        # Each token becomes one character, so that offsets in the string are token offsets. Tokens that are not Han
        # become commas.
        first_code_points = np.array([ord(token[0]) for token in vocabulary.tokens], "<u4")
        code_points = np.where(is_han_by_token_id, first_code_points, np.uint32(ord("，")))
        text = code_points[shard.tokens].tobytes().decode("utf-32-le")
        is_chinese_word_start = _segment_chinese_text(text, shard.sentences, dictionary)
        is_word_start = np.where(is_han, is_chinese_word_start, is_word_start)
    return is_word_start


def _segment_chinese_text(text: str, sentence_offsets: np.ndarray | None, dictionary: tuple[str, ...]) -> np.ndarray:
    """Return for each character of `text` whether it follows the end of a word.

    The text is segmented in chunks that start at `sentence_offsets`, or as a whole if that is None.
    """
    segmenter = _load_segmenter(dictionary)
    chunk_starts = [0]
    if sentence_offsets is not None:
        first_sentence_indices = np.searchsorted(sentence_offsets, np.arange(0, len(text), _CHARACTER_CHUNK_SIZE))
        chunk_starts = sentence_offsets[first_sentence_indices].tolist()
    is_boundary = np.zeros(len(text) + 1, bool)
    for start, stop in pairwise([*chunk_starts, len(text)]):
        word_lengths = np.fromiter(map(len, segmenter.cut(text[start:stop])), np.int64)
        is_boundary[start + np.cumsum(word_lengths)] = True
    return is_boundary[:-1]


@lru_cache(maxsize=1)
def _load_segmenter(dictionary: tuple[str, ...]) -> Any:
    segmenter = rjieba.Jieba()
    for word in dictionary:
        segmenter.add_word(word, _USER_WORD_FREQUENCY, None)
    return segmenter
