"""Tests each `DocumentFilter` and MinHash on single documents."""

import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.cleaning import minhash, statistics
from bertmill.data.corpus.cleaning.contamination import ContaminationFilter, split_passages
from bertmill.data.corpus.cleaning.document import Document, hash_text
from bertmill.data.corpus.cleaning.languages import filter_language
from bertmill.data.corpus.cleaning.rules import RULES_BY_FILTER
from bertmill.data.corpus.cleaning.settings import CleaningSettings
from bertmill.data.corpus.cleaning.task_texts import load_contamination_filter
from bertmill.data.files.discovery import find_files
from bertmill.runtime.errors import UserError
from support.web_data import generate_pages

[PAGE] = generate_pages(1)
[CHINESE_PAGE] = generate_pages(1, is_chinese=True)
LINES = PAGE.split("\n")
RULES = {rule.name: rule for rules in RULES_BY_FILTER.values() for rule in rules}
GERMAN_TEXT = "Der Müller trug am frühen Morgen das Mehl über die Brücke, während das Dorf noch schlief."
TASK_TEXT = "It doesn't take long for the ferryman's boat to cross the river in spring."
DAMAGED_PAGES = {
    "min_words": LINES[0],
    "max_words": "word " * 100_001,
    "min_word_length": " ".join(PAGE),
    "max_word_length": PAGE.replace(" ", ""),
    "max_symbols": PAGE + " #tag" * 40,
    "max_bullet_lines": "\n".join(f"• {line}" for line in LINES),
    "max_ellipsis_lines": PAGE.replace(".\n", "…\n", 3),
    "min_alphabetic_words": PAGE + " 1984" * 50,
    "min_stop_words": PAGE.upper(),
    "max_duplicate_lines": PAGE + "\nTop" * 6,
    "max_duplicate_characters": "\n".join([*LINES, *LINES[:3]]),
    **{f"max_top_{size}gram": PAGE + " cheapest flour" * 40 for size in (2, 3, 4)},
    **{f"max_duplicate_{size}grams": f"{PAGE} {' '.join(LINES[:4])}" for size in range(5, 11)},
    "min_terminated_lines": PAGE.replace(".", ""),
    "max_short_lines": PAGE.replace(" ", "\n", 60),
    "max_duplicate_line_characters": f"{PAGE}\n{LINES[0]}",
    "max_newlines": PAGE.replace(" ", "\n", 80),
}
REPETITIVE_WORDS = st.lists(st.sampled_from(["a", "bb", "cccc"]), min_size=1, max_size=60)


@pytest.mark.parametrize("name", RULES)
def test_rule_rejects_damaged_page_and_keeps_clean_pages(name):
    assert RULES[name](Document(DAMAGED_PAGES[name])).reason.endswith(name)
    assert RULES[name](Document(PAGE)) is None
    assert RULES[name](Document(CHINESE_PAGE)) is None


def test_rule_uses_chinese_threshold_for_chinese_text():
    assert RULES["max_newlines"](Document(CHINESE_PAGE + "\n河流" * 60)).detail.endswith("> 0.178")
    assert RULES["max_short_lines"](Document("河流。\n村庄。")) is None


@pytest.mark.parametrize(
    ("text", "expected_tokens"),
    [
        ("(well-known), 1,000.5", "( well - known ) , 1,000.5"),
        ("J. O'Neill's U.S. wait...", "J. O'Neill 's U.S. wait ..."),
        ("1990–91 and/or http://a.org/b?c", "1990–91 and / or http://a.org/b?c"),
        ("我们的BERT模型，很好。", "我们 的 BERT 模型 ， 很 好 。"),
    ],
)
def test_tokens_separate_punctuation_and_chinese_words(text, expected_tokens):
    assert Document(text).tokens["hash"].tolist() == list(map(hash_text, expected_tokens.split()))


@given(REPETITIVE_WORDS, st.integers(2, 4))
def test_top_ngram_matches_counter(words, size):
    text = " ".join(words)
    counts = Counter(" ".join(words[start : start + size]) for start in range(len(words) - size + 1))
    ngram, count = max(counts.items(), key=lambda item: item[1], default=("", 0))
    expected = len(ngram) * count / len(text) if count > 1 else 0
    assert statistics.measure_top_ngram(size, Document(text)) == pytest.approx(expected)


@given(REPETITIVE_WORDS, st.integers(2, 10))
def test_duplicate_ngrams_match_sequential_scan(words, size):
    earlier_ngrams = []
    repeated_words = []
    remaining_words = words
    while len(remaining_words) >= size:
        ngram = remaining_words[:size]
        is_repeat = ngram in earlier_ngrams
        repeated_words += ngram if is_repeat else []
        earlier_ngrams.append(ngram)
        remaining_words = remaining_words[size if is_repeat else 1 :]
    text = " ".join(words)
    expected = len("".join(repeated_words)) / len(text)
    assert statistics.measure_duplicate_ngrams(size, Document(text)) == pytest.approx(expected)


@given(st.text(min_size=1).filter(str.strip))
def test_rules_and_signature_accept_any_text(text):
    document = Document(text.strip())
    assert all(rule.measure(document) >= 0 for rule in RULES.values())
    assert minhash.compute_signature(document).shape == (minhash.SIGNATURE_SIZE,)


def test_signature_ignores_case_punctuation_and_line_breaks():
    edited_page = PAGE.upper().replace(".\n", ", ")
    assert (minhash.compute_signature(Document(PAGE)) == minhash.compute_signature(Document(edited_page))).all()


@pytest.mark.parametrize("shared_count", [0, 200, 350, 390])
def test_sketches_and_bands_follow_jaccard_similarity(shared_count):
    rng = random.Random(0)
    signature_pairs = []
    for _ in range(100):
        words = [f"w{number}" for number in rng.sample(range(2000), 808 - shared_count)]
        # Each text has 400 shingles.
        texts = [" ".join(words[:404]), " ".join(words[400 - shared_count :][:404])]
        signature_pairs.append([minhash.compute_signature(Document(text)) for text in texts])
    signatures, other_signatures = np.array(signature_pairs).transpose(1, 0, 2)
    similarity = shared_count / (800 - shared_count)
    sketches = map(minhash.compute_sketches, (signatures, other_signatures))
    estimates = minhash.estimate_similarity(*sketches)
    assert estimates.mean() == pytest.approx(similarity, abs=0.02)
    assert estimates.std() < 0.08
    is_band_equal = minhash.hash_bands(signatures) == minhash.hash_bands(other_signatures)
    assert is_band_equal.mean() == pytest.approx(similarity**8, abs=0.04)


def test_language_filter_keeps_only_listed_languages():
    texts = [PAGE, CHINESE_PAGE, GERMAN_TEXT, "水車小屋の主人は、朝早くから小麦粉を運びました。"]
    rejections = [filter_language(["en", "zh"], Document(text)) for text in texts]
    assert [rejection and rejection.detail for rejection in rejections] == [None, None, "de", "ja"]


def test_stop_word_rule_skips_language_without_list():
    document = Document(GERMAN_TEXT)
    assert RULES["min_stop_words"](document)
    assert filter_language(["de"], document) is None
    assert RULES["min_stop_words"](document) is None


@given(st.integers(0, 600), st.integers(79, 200))
def test_contamination_filter_finds_any_overlap_of_79_letters(start, length):
    letters = "".join(filter(str.isalpha, PAGE))
    contamination_filter = ContaminationFilter(split_passages(PAGE))
    assert contamination_filter(Document(f"Quoted: {letters[start : start + length]} (end)"))
    assert not contamination_filter(Document(f"Quoted: {letters[start : start + 60]} (end)"))


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        (
            "dev.tsv",
            "text\tlabel\nit does n't take long for the ferryman 's boat to cross the river in spring .\t1",
        ),
        ("dev.csv", f'"Yes, it is.","{TASK_TEXT}",4.5\nNo.,Never.,1.0\n'),
        ("dev.txt", f"{TASK_TEXT}\nShort.\n"),
        ("dev.jsonl", json.dumps({"tokens": TASK_TEXT.split()})),
        ("dev.json", json.dumps({"data": [{"paragraphs": [{"context": TASK_TEXT, "answers": [LINES[0]]}]}]})),
        ("dev.conll", "".join(f"{word} O\n" for word in TASK_TEXT.split())),
    ],
)
def test_contamination_filter_reads_task_formats(tmp_path, file_name, content):
    (tmp_path / file_name).write_text(content)
    files, _ = find_files("corpus.decontaminate", str(tmp_path), tmp_path)
    contamination_filter = load_contamination_filter(tuple(files))
    assert contamination_filter(Document(f"{PAGE}\n{TASK_TEXT.upper()}"))
    assert not contamination_filter(Document(f"{PAGE}\nShort. Yes, it is. {TASK_TEXT[:50]}"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"filters": ["gopher"]}, "“gopher” does not exist. Choose from: gopher_quality"),
        ({"languages": ["english"]}, "“english” is not a known language code"),
        ({"thresholds": ["words=3"]}, "“words” does not exist. Choose from: min_words"),
        ({"thresholds": ["min_words"]}, "expected min_words=NUMBER"),
        ({"thresholds": ["min_words=1", "min_words=2"]}, "sets min_words twice"),
        ({"thresholds": ["min_similarity=90"]}, "min_similarity must be at most 1"),
    ],
)
def test_settings_reject_invalid_values(settings, message):
    with pytest.raises(UserError, match=message):
        CleaningSettings.from_config(CorpusConfig(**settings), [])
