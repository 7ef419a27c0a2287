"""Recovers the text of byte-level and SentencePiece tokens, and finds word boundaries in it.

Such tokens mark only a leading space. They may hold several Han characters, or a part of one UTF-8 character.
"""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer

from bertmill.data.files.text import HAN_PATTERN
from bertmill.data.vocab.tokenizer import is_byte_level

# Returns for each character of a text whether it starts a word.
Segmenter = Callable[[str], np.ndarray]

SENTENCEPIECE_SPACE = "▁"
_HAN = re.compile(HAN_PATTERN)
# Han, and the other scripts that put no spaces between words: Thai, Lao, Myanmar, Khmer and kana.
_UNSPACED_SCRIPT = re.compile(f"{HAN_PATTERN}|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")
_CHUNK_TOKENS = 100_000
# A chunk is decoded with this many tokens on both sides, so that the characters and words at its ends are complete.
_CONTEXT_TOKENS = 64
# The code points at which UTF-8 needs one more byte.
_UTF8_LENGTH_LIMITS = (0x80, 0x800, 0x10000)


def is_word_character(character: str) -> bool:
    """Return whether `character` is a letter, a digit or a combining mark of a script with spaces between words."""
    return unicodedata.category(character)[0] in "LMN" and not _UNSPACED_SCRIPT.match(character)


def list_token_bytes(tokenizer: Tokenizer, tokens: list[str]) -> list[bytes]:
    """Return the UTF-8 bytes that each of `tokens`, which are all those of `tokenizer`, represents."""
    if not is_byte_level(tokenizer):
        return [token.replace(SENTENCEPIECE_SPACE, " ").encode() for token in tokens]
    # The byte-level alphabet keeps the visible Latin-1 characters, and numbers the other bytes from U+0100 on.
    invisible_bytes = [value for value in range(256) if value == ord(" ") or not chr(value).isprintable()]
    alphabet_table = dict(enumerate(invisible_bytes, start=0x100))
    # An added token is stored as text, unless it is also a token of the model.
    model = tokenizer.model
    return [
        token.encode()
        if model.token_to_id(token) is None
        else token.translate(alphabet_table).encode("latin-1", "replace")
        for token in tokens
    ]


def find_word_starts_in_text(
    token_ids: np.ndarray, token_bytes: pa.LargeBinaryArray, segment_chinese: Segmenter | None
) -> np.ndarray:
    """Return for each of `token_ids` whether it starts a word. `token_bytes` is indexed by token id.

    A word includes its leading space, and a punctuation mark is a word. Between Han characters, `segment_chinese`
    decides; if it is None, each token that starts with a complete character starts a word.
    """
    is_word_start = np.empty(len(token_ids), bool)
    for start in range(0, len(token_ids), _CHUNK_TOKENS):
        stop = start + _CHUNK_TOKENS
        context_length = min(start, _CONTEXT_TOKENS)
        chunk = token_bytes.take(token_ids[start - context_length : stop + _CONTEXT_TOKENS])
        is_word_start[start:stop] = _find_chunk_word_starts(chunk, segment_chinese)[context_length:][:_CHUNK_TOKENS]
    return is_word_start


def _find_chunk_word_starts(chunk: pa.LargeBinaryArray, segment_chinese: Segmenter | None) -> np.ndarray:
    _, offset_buffer, data_buffer = chunk.buffers()
    token_offsets = np.frombuffer(offset_buffer, np.int64, len(chunk) + 1)
    # Each byte of an incomplete character becomes one "?", so that the byte offsets stay the same.
    text = (
        data_buffer.to_pybytes()[: token_offsets[-1]].decode(errors="surrogateescape").encode(errors="replace").decode()
    )
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    byte_counts = 1 + np.searchsorted(_UTF8_LENGTH_LIMITS, code_points, side="right")
    character_offsets = np.cumsum(byte_counts) - byte_counts
    character_indices = np.searchsorted(character_offsets, token_offsets[:-1], side="right") - 1

    # Row 0 is the character before each token, and row 1 is the one in which the token starts.
    distinct_code_points, inverse = np.unique(code_points[character_indices - [[1], [0]]], return_inverse=True)
    characters = list(map(chr, distinct_code_points.tolist()))
    follows_space, is_space = np.array([character.isspace() for character in characters])[inverse]
    is_inside_word = np.array([is_word_character(character) for character in characters])[inverse].all(axis=0)
    if segment_chinese:
        is_between_han = np.array([bool(_HAN.match(character)) for character in characters])[inverse].all(axis=0)
        if is_between_han.any():
            is_inside_word |= is_between_han & ~segment_chinese(text)[character_indices]

    is_word_start = is_space | ~(follows_space | is_inside_word)
    is_word_start &= character_offsets[character_indices] == token_offsets[:-1]
    is_word_start[0] = True
    return is_word_start
