"""Counts the characters and words of a text stream, which is all that vocabulary training needs from it."""

import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.vocab.cached_tokenizer import CachedTokenizer
from bertmill.data.vocab.template import BERT_TEMPLATE

_CHUNK_CHARACTERS = 2_000_000
# The trainers of `tokenizers` count a literal special token as one word, and stored vocabularies depend on that.
_SPECIAL_TOKEN = re.compile("|".join(map(re.escape, BERT_TEMPLATE.special_tokens)))


@dataclass(frozen=True)
class TextCounts:
    code_point_counts: np.ndarray  # The frequency of each code point before normalization.
    words: pa.Array  # The distinct words after normalization, in ascending order.
    word_counts: np.ndarray  # The frequency of each of `words`.


def count_text(tokenizer: Tokenizer, texts: Iterable[str]) -> TextCounts:
    """Return the counts of `texts`, with the words that `tokenizer` finds. One chunk of text is in memory at a time."""
    splitter = CachedTokenizer(tokenizer, np.int32)
    code_point_counts = np.zeros(sys.maxunicode + 1, np.int64)
    tables = [_build_word_table({})]
    for chunk in chunk_by_size(texts, _CHUNK_CHARACTERS):
        np.add.at(code_point_counts, get_code_points("".join(chunk)), 1)
        text = "\n".join(chunk) + "\n"
        tables.append(_build_word_table(Counter(_SPECIAL_TOKEN.findall(text))))
        _, pieces = splitter.split_into_pieces(_SPECIAL_TOKEN.sub(" ", text).encode())
        tables += _count_words(tokenizer, pieces)

    # Sorting needs a fraction of the memory that a hash table of millions of words does.
    table = pa.concat_tables(tables).sort_by("word")
    runs = pc.run_end_encode(table["word"].combine_chunks())
    word_counts = np.diff(table["count"].to_numpy().cumsum()[runs.run_ends.to_numpy() - 1], prepend=0)
    return TextCounts(code_point_counts, runs.values, word_counts)


def get_code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), np.uint32)


def pre_tokenize_text(tokenizer: Tokenizer, text: str) -> list[str]:
    """Normalize `text`, and return its words."""
    normalized_text = tokenizer.normalizer.normalize_str(text)
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normalized_text)]


def _count_words(tokenizer: Tokenizer, pieces: pa.DictionaryArray) -> list[pa.Table]:
    """Return tables of the words in `pieces` with their counts. A word may be in several rows."""
    table = pa.table({"word": pc.ascii_trim(pieces.dictionary, " \n"), "count": np.bincount(pieces.indices.to_numpy())})
    # Fast path: an alphanumeric ASCII piece is one word.
    is_ascii_word = pc.ascii_is_alnum(table["word"])
    ascii_table = table.filter(is_ascii_word)
    if tokenizer.normalizer.lowercase:
        ascii_table = ascii_table.set_column(0, "word", pc.ascii_lower(ascii_table["word"]))

    other_counts = Counter[str]()
    for piece, count in zip(*table.filter(pc.invert(is_ascii_word)).to_pydict().values(), strict=True):
        for word in pre_tokenize_text(tokenizer, piece):
            other_counts[word] += count
    return [ascii_table, _build_word_table(other_counts)]


def _build_word_table(counts: dict[str, int]) -> pa.Table:
    return pa.table({"word": pa.array(counts, pa.large_string()), "count": pa.array(counts.values(), pa.int64())})
