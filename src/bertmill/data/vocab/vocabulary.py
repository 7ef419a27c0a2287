"""The vocabulary as later stages use it: special token ids, lookup tables by token id, and fast tokenization."""

import re
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer, models

from bertmill.data.vocab.cached_tokenizer import CachedTokenizer
from bertmill.data.vocab.template import BERT_TEMPLATE, InputTemplate, resolve_template
from bertmill.data.vocab.token_text import SENTENCEPIECE_SPACE, Segmenter, find_word_starts_in_text, list_token_bytes
from bertmill.data.vocab.tokenizer import END_OF_WORD_SUFFIX, has_bert_pre_tokenization, is_byte_level, list_tokens

VERSION = 1


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, template: InputTemplate = BERT_TEMPLATE) -> None:
        """`template` is that of the model family; see `resolve_template`."""
        template = resolve_template(tokenizer, template)
        self.template = template
        self.tokenizer = tokenizer
        self.tokens = list_tokens(tokenizer)
        self.pad_token_id = self.tokens.index(template.pad_token)
        self.unk_token_id = self.tokens.index(template.unk_token)
        self.cls_token_id = self.tokens.index(template.cls_token)
        self.sep_token_id = self.tokens.index(template.sep_token)
        self.mask_token_id = self.tokens.index(template.mask_token)
        self._match_cache: dict[str, np.ndarray] = {}

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the tokenizer.json in `directory`."""
        return cls(Tokenizer.from_file(str(directory / "tokenizer.json")))

    def __len__(self) -> int:
        return len(self.tokens)

    def match_tokens(self, pattern: str) -> np.ndarray:
        """Return for each token id whether the start of its token matches the regular expression `pattern`."""
        if pattern not in self._match_cache:
            matches = map(re.compile(pattern).match, self.tokens)
            self._match_cache[pattern] = np.fromiter(map(bool, matches), bool)
        return self._match_cache[pattern]

    @cached_property
    def display_tokens(self) -> list[str]:
        """The human-readable form of each token.

        A byte-level token with an incomplete UTF-8 character is shown undecoded, in angle brackets.
        """
        if self._is_sentencepiece:
            return [token.replace(SENTENCEPIECE_SPACE, " ") for token in self.tokens]
        if not is_byte_level(self.tokenizer):
            return self.tokens
        texts = self.tokenizer.decode_batch([[token_id] for token_id in range(len(self))], skip_special_tokens=False)
        return [f"<{token}>" if "\ufffd" in text else text for token, text in zip(self.tokens, texts, strict=True)]

    @cached_property
    def printable_tokens(self) -> list[str]:
        """The form of each token in a list that spaces separate.

        A byte-level token shows its space as "▁", and control characters and incomplete characters as escapes.
        """
        if not is_byte_level(self.tokenizer):
            return self.tokens
        texts = (token.decode(errors="backslashreplace") for token in self._token_bytes.to_pylist())
        return [
            "".join(character if character.isprintable() else repr(character)[1:-1] for character in text).replace(
                " ", SENTENCEPIECE_SPACE
            )
            for text in texts
        ]

    @cached_property
    def is_maskable(self) -> np.ndarray:
        """For each token id, whether it represents text: it is neither special, as [UNK] is, nor an unused slot."""
        special_token_ids = [
            self.pad_token_id,
            self.unk_token_id,
            self.cls_token_id,
            self.sep_token_id,
            self.mask_token_id,
        ]
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        special_token_ids += [token_id for token_id, token in added_tokens.items() if token.special]
        is_maskable = ~self.match_tokens(r"\[unused_?\d+\]$")
        is_maskable[special_token_ids] = False
        return is_maskable

    @cached_property
    def maskable_token_ids(self) -> np.ndarray:
        return np.flatnonzero(self.is_maskable)

    @property
    def finds_words_in_text(self) -> bool:
        """Whether word boundaries come from the text of the tokens, as in RoBERTa and XLM-R, and not from markers.

        ModernBERT's tokens are byte-level too, but its stored window indexes depend on the rule for markers.
        """
        return not self.template.has_bert_tokens and (is_byte_level(self.tokenizer) or self._is_sentencepiece)

    def find_word_starts(self, token_ids: np.ndarray, segment_chinese: Segmenter | None = None) -> np.ndarray:
        """Return for each of the `token_ids` of a text whether it starts a word.

        Each Han character is a word, unless `finds_words_in_text` is true and `segment_chinese` is given.
        """
        if self.finds_words_in_text:
            return find_word_starts_in_text(token_ids, self._token_bytes, segment_chinese)
        if getattr(self.tokenizer.model, "end_of_word_suffix", None):
            is_word_end = self.match_tokens(f".+{END_OF_WORD_SUFFIX}$") | ~self.is_maskable
            return np.r_[True, is_word_end[token_ids]][:-1]
        continuation_pattern = "[A-Za-z0-9]" if is_byte_level(self.tokenizer) else "##."
        return ~self.match_tokens(continuation_pattern)[token_ids]

    @cached_property
    def cached_tokenizer(self) -> CachedTokenizer:
        dtype = np.uint16 if len(self) <= 2**16 else np.uint32
        return CachedTokenizer(self.tokenizer, dtype)

    @cached_property
    def _is_sentencepiece(self) -> bool:
        # SentencePiece also trains BPE models.
        has_space_token = self.tokenizer.token_to_id(SENTENCEPIECE_SPACE) is not None
        is_subword_model = isinstance(self.tokenizer.model, models.Unigram | models.BPE)
        return (
            has_space_token
            and is_subword_model
            and not has_bert_pre_tokenization(self.tokenizer)
            and not is_byte_level(self.tokenizer)
        )

    @cached_property
    def _token_bytes(self) -> pa.LargeBinaryArray:
        return pa.array(list_token_bytes(self.tokenizer, self.tokens), pa.large_binary())
