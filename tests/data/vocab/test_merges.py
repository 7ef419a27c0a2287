"""Word counting and merge learning, with the trainers of `tokenizers` as the reference."""

import json
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, trainers

from bertmill.data.vocab import merges, text_counts
from bertmill.data.vocab.merges import learn_merges
from bertmill.data.vocab.template import BERT_TEMPLATE
from bertmill.data.vocab.text_counts import count_text, pre_tokenize_text
from bertmill.data.vocab.tokenizer import build_bert_tokenizer, list_tokens
from bertmill.data.vocab.trainers import train_vocabulary

# The alphabet omits some characters of the fragments. Runs of one character give overlapping pairs.
ALPHABET = sorted("abB1é#.山")
FRAGMENTS = ["a", "aaa", "ab", "B", "1", "z", "é", "É", " ", " ", "\n", "\xa0", "\x0c", "##", ".", "山"]
TEXTS = st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=40).map("".join), max_size=8)


def build_tokenizer(lowercase=True):
    normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=False)
    return build_bert_tokenizer(BERT_TEMPLATE.special_tokens, normalizer)


@settings(max_examples=30)
@given(texts=TEXTS, lowercase=st.booleans())
def test_count_text_matches_pre_tokenizer_across_chunks(texts, lowercase):
    tokenizer = build_tokenizer(lowercase)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(text_counts, "_CHUNK_CHARACTERS", 30)
        counts = count_text(tokenizer, iter(texts))
    expected_counts = Counter(word for text in texts for word in pre_tokenize_text(tokenizer, text))
    assert dict(zip(counts.words.to_pylist(), counts.word_counts.tolist(), strict=True)) == expected_counts
    assert counts.code_point_counts.sum() == sum(map(len, texts))


@pytest.mark.parametrize(
    ("template", "affix_option"),
    [("##{}", {"continuing_subword_prefix": "##"}), ("{}</w>", {"end_of_word_suffix": "</w>"})],
    ids=["wordpiece", "bpe"],
)
@settings(max_examples=30)
@given(texts=TEXTS, vocab_size=st.integers(15, 60))
def test_learn_merges_matches_tokenizers_reference(template, affix_option, texts, vocab_size):
    tokenizer = build_tokenizer(lowercase=False)
    initial_tokens = [*BERT_TEMPLATE.special_tokens, *ALPHABET, *map(template.format, ALPHABET)]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(merges, "_CHUNK_SIZE", 16)
        counts = count_text(tokenizer, texts)
        tokens, pairs = learn_merges(counts, initial_tokens, ALPHABET, vocab_size, template.endswith("</w>"))

    tokenizer.model = models.BPE()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=initial_tokens,
        initial_alphabet=ALPHABET,
        limit_alphabet=len(ALPHABET),
        min_frequency=2,
        show_progress=False,
        **affix_option,
    )
    tokenizer.train_from_iterator(texts, trainer)
    expected_model = json.loads(tokenizer.to_str())["model"]
    assert tokens == sorted(expected_model["vocab"], key=expected_model["vocab"].get)
    assert list(map(list, pairs)) == expected_model["merges"]


def test_word_level_vocabulary_matches_tokenizers_reference():
    texts = ["b a é [SEP] z 山 [SEP] c", "Z c c y x"]
    tokenizer = build_tokenizer()
    tokenizer.model = models.WordLevel(unk_token=BERT_TEMPLATE.unk_token)
    trainer = trainers.WordLevelTrainer(vocab_size=13, special_tokens=BERT_TEMPLATE.special_tokens, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    assert list_tokens(train_vocabulary("word", texts, 13, lowercase=True)) == list_tokens(tokenizer)


@pytest.mark.parametrize(("kind", "expected_token"), [("wordpiece", "mill"), ("bpe", "mill</w>")])
def test_train_vocabulary_accepts_literal_special_tokens(kind, expected_token):
    tokenizer = train_vocabulary(kind, ["mill [SEP] mill[MASK]"] * 3, 400, lowercase=False)
    assert tokenizer.encode("mill [MASK]").tokens == ["[CLS]", expected_token, "[MASK]", "[SEP]"]


def test_learn_merges_allocates_under_150_bytes_per_distinct_word(monkeypatch):
    monkeypatch.setattr(merges, "_CHUNK_SIZE", 2000)
    word_count = 10_000
    counts = count_text(build_tokenizer(), map(str, range(word_count)))
    tracemalloc.start()
    try:
        learn_merges(counts, [], "0123456789", 40, marks_word_end=False)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 150 * word_count
