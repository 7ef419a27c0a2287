"""Trains WordPiece, BPE, word-level and character-level vocabularies, each byte-identical on every run.

Ties between merges are broken by token id. Selecting the alphabet in advance, with its `##` or `</w>` forms, makes the
initial ids deterministic.
"""

import logging
import string
from collections import Counter
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer, models, normalizers

from bertmill.data.vocab.merges import CONTINUATION_PREFIX, learn_merges
from bertmill.data.vocab.template import BERT_TEMPLATE
from bertmill.data.vocab.text_counts import TextCounts, count_text, pre_tokenize_text
from bertmill.data.vocab.tokenizer import END_OF_WORD_SUFFIX, build_bert_tokenizer, list_tokens
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)

# The alphabet covers this fraction of the characters in the text, as far as the vocabulary size allows.
_CHARACTER_COVERAGE = 0.9999
# Rarer characters are added while the alphabet is below this fraction of a subword vocabulary.
_SUBWORD_ALPHABET_FRACTION = 0.1
_HAN_CODE_POINTS = range(0x4E00, 0xA000)
# The dotless i is about 4% of the characters in Turkish and 3% in Azerbaijani.
_DOTLESS_I = "\N{LATIN SMALL LETTER DOTLESS I}"
_MAX_DOTLESS_I_FRACTION = 0.005


def train_vocabulary(kind: str, texts: Iterable[str], vocab_size: int, lowercase: bool) -> Tokenizer:
    """Return a tokenizer with at most `vocab_size` tokens, trained on `texts`. `kind` is a value of `vocab.kind`."""
    # Stripping accents would corrupt Japanese, Korean and Vietnamese.
    normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    untrained_tokenizer = build_bert_tokenizer(BERT_TEMPLATE.special_tokens, normalizer)
    counts = count_text(untrained_tokenizer, texts)
    # Arrow's allocator keeps the memory that counting has freed, which numpy could not reuse.
    pa.default_memory_pool().release_unused()
    logger.info(f"vocab: training {kind} on {counts.code_point_counts.sum():,} characters")
    if lowercase:
        _validate_lowercasing(counts.code_point_counts)
    return _TRAINERS[kind](untrained_tokenizer, counts, vocab_size)


def _validate_lowercasing(code_point_counts: np.ndarray) -> None:
    """Raise a UserError if much of the text is in a language whose capital I is not the capital of i."""
    if code_point_counts[ord(_DOTLESS_I)] > _MAX_DOTLESS_I_FRACTION * code_point_counts.sum():
        raise UserError(
            f"The corpus uses the dotless {_DOTLESS_I}, as Turkish does, and BERT's lowercasing would misspell every "
            "word with a capital I or İ. Set vocab.lowercase=false."
        )


def _train_wordpiece(tokenizer: Tokenizer, counts: TextCounts, vocab_size: int) -> Tokenizer:
    alphabet, continuation_characters = _select_alphabet(tokenizer, counts, vocab_size, _SUBWORD_ALPHABET_FRACTION)
    initial_tokens = _list_wordpiece_characters(alphabet, continuation_characters)
    tokens, _ = learn_merges(counts, initial_tokens, alphabet, vocab_size, marks_word_end=False)
    return build_bert_tokenizer(tokens, tokenizer.normalizer)


def _train_bpe(tokenizer: Tokenizer, counts: TextCounts, vocab_size: int) -> Tokenizer:
    alphabet, continuation_characters = _select_alphabet(tokenizer, counts, vocab_size, _SUBWORD_ALPHABET_FRACTION)
    # A Han character or a punctuation mark always ends its word, so its form without the suffix is removed afterwards.
    unreachable_tokens = set(alphabet) - set(continuation_characters)
    final_tokens = [character + END_OF_WORD_SUFFIX for character in alphabet]
    initial_tokens = [*BERT_TEMPLATE.special_tokens, *alphabet, *final_tokens]
    token_count = vocab_size + len(unreachable_tokens)
    tokens, merges = learn_merges(counts, initial_tokens, alphabet, token_count, marks_word_end=True)
    # Only a literal special token, such as "[SEP]", has a merge with one of those forms, and it is not encoded as one.
    for left_token, right_token in merges:
        if left_token in unreachable_tokens:
            unreachable_tokens.add(left_token + right_token)
    tokens = [token for token in tokens if token not in unreachable_tokens]
    merges = [merge for merge in merges if merge[0] not in unreachable_tokens]
    return build_bert_tokenizer(tokens, tokenizer.normalizer, "bpe", merges)


def _train_word_level(tokenizer: Tokenizer, counts: TextCounts, vocab_size: int) -> Tokenizer:
    indices = np.argsort(-counts.word_counts, kind="stable")
    tokens = [*BERT_TEMPLATE.special_tokens, *counts.words.take(indices[:vocab_size]).to_pylist()][:vocab_size]
    # A literal special token in the text is listed twice, and `list_tokens` gives its second id a placeholder.
    token_to_id = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer.model = models.WordLevel(token_to_id, unk_token=BERT_TEMPLATE.unk_token)
    return build_bert_tokenizer(list_tokens(tokenizer), tokenizer.normalizer, "word")


def _train_character_level(tokenizer: Tokenizer, counts: TextCounts, vocab_size: int) -> Tokenizer:
    alphabet, continuation_characters = _select_alphabet(tokenizer, counts, vocab_size, alphabet_fraction=1)
    return build_bert_tokenizer(_list_wordpiece_characters(alphabet, continuation_characters), tokenizer.normalizer)


_TRAINERS = {
    "wordpiece": _train_wordpiece,
    "bpe": _train_bpe,
    "word": _train_word_level,
    "char": _train_character_level,
}


def _list_wordpiece_characters(alphabet: list[str], continuation_characters: list[str]) -> list[str]:
    """Return the special tokens, followed by the tokens of single characters."""
    # Characters within a word have the prefix `##`. Without it, the model could not see word boundaries.
    continuation_tokens = [CONTINUATION_PREFIX + character for character in continuation_characters]
    return [*BERT_TEMPLATE.special_tokens, *alphabet, *continuation_tokens]


def _select_alphabet(
    tokenizer: Tokenizer, counts: TextCounts, vocab_size: int, alphabet_fraction: float
) -> tuple[list[str], list[str]]:
    """Return the most frequent characters in `counts`, and those of them that can continue a word.

    A character that can continue a word takes two vocabulary entries. Characters that `_CHARACTER_COVERAGE` does not
    require are added while the alphabet is below `alphabet_fraction` of the vocabulary.
    """
    frequencies = _count_characters(tokenizer, counts.code_point_counts)
    total_count = frequencies.total()
    uncovered_count = total_count
    capacity = vocab_size - len(BERT_TEMPLATE.special_tokens)
    rare_character_limit = alphabet_fraction * capacity
    alphabet: list[str] = []
    continuation_characters: list[str] = []
    for character in sorted(frequencies, key=lambda character: (-frequencies[character], character)):
        can_continue_word = len(pre_tokenize_text(tokenizer, character * 2)) == 1
        new_entry_count = 2 if can_continue_word else 1
        entry_count = len(alphabet) + len(continuation_characters) + new_entry_count
        is_required = uncovered_count > (1 - _CHARACTER_COVERAGE) * total_count
        if is_required:
            # A large alphabet, such as that of Chinese, also has a long tail of rare characters.
            rare_character_limit = max(rare_character_limit, min(2 * entry_count, capacity / 2))
        max_entry_count = capacity if is_required else rare_character_limit
        if entry_count > max_entry_count:
            break
        alphabet.append(character)
        if can_continue_word:
            continuation_characters.append(character)
        uncovered_count -= frequencies[character]
    return sorted(alphabet), sorted(continuation_characters)


def _count_characters(tokenizer: Tokenizer, code_point_counts: np.ndarray) -> Counter[str]:
    """Return the frequency of each normalized character, given that of each raw code point.

    Common characters are included even with a frequency of zero: printable ASCII and, for Chinese text, GB 2312.
    """
    common_characters = string.printable
    han_counts = code_point_counts[_HAN_CODE_POINTS]
    has_chinese_text = np.count_nonzero(han_counts) > 1000 and han_counts.sum() > code_point_counts.sum() / 20
    if has_chinese_text:
        han_characters = "".join(map(chr, _HAN_CODE_POINTS))
        common_characters += han_characters.encode("gb2312", "ignore").decode("gb2312")

    frequencies = Counter[str]()
    for code_point in {*np.flatnonzero(code_point_counts).tolist(), *map(ord, common_characters)}:
        for character in "".join(pre_tokenize_text(tokenizer, chr(code_point))):
            frequencies[character] += int(code_point_counts[code_point])
    return frequencies
