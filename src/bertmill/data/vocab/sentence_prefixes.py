"""Prefixes the sentences of a document, so that each has the tokens that it has in running text.

A corpus stores one sentence on each line, without the space that separated it from the previous one.
"""

import re
from collections.abc import Callable
from functools import partial

from tokenizers import Tokenizer

from bertmill.data.vocab.template import resolve_template
from bertmill.data.vocab.tokenizer import has_xlm_roberta_pre_tokenization, is_byte_level

# XLM-R adds a space to the start of every text. This noncharacter takes that space, and its tokens are then discarded.
NO_SPACE_MARKER = "\ufdd0"

# Chinese and Japanese, with their punctuation, put no space between sentences.
_CJK_RANGES = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff"
_NEWLINE_BEFORE_CJK = re.compile(f"\n(?=[{_CJK_RANGES}])")
_NEWLINE_BEFORE_OTHER = re.compile(f"\n(?=[^\n{_CJK_RANGES}])")
# ModernBERT's stored tokens also have a space at the start of a document, and none before any character from U+2E80 on.
_MODERNBERT_LINE_START = re.compile("^(?=[^\n\u2e80-\U0010ffff])", re.MULTILINE)


def build_sentence_prefixer(tokenizer: Tokenizer) -> Callable[[str], str] | None:
    """Return a function that prefixes the lines of a document for `tokenizer`, or None if it needs no prefixes."""
    if is_byte_level(tokenizer):
        if resolve_template(tokenizer).has_bert_tokens:
            return partial(_MODERNBERT_LINE_START.sub, " ")
        return partial(_NEWLINE_BEFORE_OTHER.sub, "\n ")
    if has_xlm_roberta_pre_tokenization(tokenizer) and not resolve_template(tokenizer).has_bert_tokens:
        return partial(_NEWLINE_BEFORE_CJK.sub, f"\n{NO_SPACE_MARKER}")
    return None
