"""Tokenizes users' text, in which a special token such as "[SEP]" or "<s>" is plain text."""

import json
from functools import cached_property

from tokenizers import Encoding, Tokenizer, models

from bertmill.data.vocab.template import resolve_template


class PlainTextEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder()
        self._special_tokens = {token_id: token.content for token_id, token in added_tokens.items() if token.special}

    def encode(self, texts: list[str], return_offsets: bool = False) -> list[Encoding]:
        """Return the encoding of each of `texts`. The character offsets are valid only if `return_offsets` is True."""
        encodings = _encode_batch(self._tokenizer, texts, return_offsets)
        if isinstance(self._tokenizer.model, models.Unigram):
            # The special tokens are also pieces of a Unigram model, which matches them despite `encode_special_tokens`.
            for index, text in enumerate(texts):
                if self._has_matched_special_token(text, encodings[index]):
                    [encodings[index]] = _encode_batch(self._tokenizer_without_special_pieces, [text], return_offsets)
        return encodings

    def _has_matched_special_token(self, text: str, encoding: Encoding) -> bool:
        tokens = (self._special_tokens[token_id] for token_id in self._special_tokens.keys() & encoding.ids)
        # An unknown character also produces the unknown token, which is correct.
        return any(token != self._unk_token or token in text for token in tokens)

    @cached_property
    def _unk_token(self) -> str:
        return resolve_template(self._tokenizer).unk_token

    @cached_property
    def _tokenizer_without_special_pieces(self) -> Tokenizer:
        """A copy with the same ids, whose special tokens end in a space. No word contains one."""
        state = json.loads(self._tokenizer.to_str())
        for token_id, piece in enumerate(state["model"]["vocab"]):
            if token_id in self._special_tokens:
                piece[0] += " "
        for entry in state["added_tokens"]:
            if entry["special"]:
                entry["content"] += " "
        return Tokenizer.from_str(json.dumps(state))


def _encode_batch(tokenizer: Tokenizer, texts: list[str], return_offsets: bool) -> list[Encoding]:
    encode_batch = tokenizer.encode_batch if return_offsets else tokenizer.encode_batch_fast
    tokenizer.encode_special_tokens = True
    encodings: list[Encoding] = encode_batch(texts, add_special_tokens=False)
    tokenizer.encode_special_tokens = False
    return encodings
