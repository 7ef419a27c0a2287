"""Entity spans with character offsets become words with BIO tags."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertmill.runtime.errors import UserError
from bertmill.tasks.spans import Span, tag_words
from support.task_data import write_json_lines, write_table
from support.task_loading import load_task_data, read_train_rows, write_text

TEXT = "Ada left New York."
WORDS = ["Ada", "left", "New", "York", "."]
TAGS = ["B-PER", "O", "B-LOC", "I-LOC", "O"]
ENTITIES = [(0, 3, "PER"), (9, 17, "LOC")]


def load_spans(directory, cells, text=TEXT, **task_settings):
    path = write_json_lines(directory / "a.jsonl", [{"text": text, "entities": cell} for cell in cells])
    return load_task_data(path, "tag", **task_settings)


@pytest.mark.parametrize(
    "fields",
    [
        {"label": {"PER": {"Ada": [[0, 2]]}, "LOC": {"New York": [[9, 16]]}, "ORG": None}},
        {"label": ENTITIES},
        {"label": [(0, 4, "PER"), (8.0, "17", "LOC"), (0, 3, "PER")]},
        {"entities": [{"start_offset": start, "end_offset": end, "label": name} for start, end, name in ENTITIES]},
        {"entities": [{"start": start, "end": end, "entity": name} for start, end, name in ENTITIES]},
        {"label": [{"start": start, "end": end, "labels": [name]} for start, end, name in ENTITIES]},
        *(
            {
                "entities": [
                    {"start_idx": start, "end_idx": end - end_offset, "type": name, "entity": TEXT[start:end]}
                    for start, end, name in ENTITIES
                ]
            }
            for end_offset in (0, 1)
        ),
        {
            "tokens": [{"text": "Ada", "start": 0, "end": 3}],
            "spans": [{"start": start, "end": end, "label": name} for start, end, name in ENTITIES],
        },
    ],
)
def test_span_formats_give_the_same_tags(tmp_path, fields):
    path = write_json_lines(tmp_path / "a.jsonl", [{"text": TEXT} | fields])
    assert read_train_rows(path, "tag") == [(WORDS, None, TAGS)]


def test_spans_may_be_json_in_a_csv_cell(tmp_path):
    path = write_table(tmp_path / "a.csv", [{"text": TEXT, "spans": json.dumps(ENTITIES)}])
    assert read_train_rows(path, "tag") == [(WORDS, None, TAGS)]


def test_tag_column_takes_precedence_over_spans(tmp_path):
    path = write_json_lines(tmp_path / "a.jsonl", [{"tokens": WORDS, "tags": TAGS, "entities": [(0, 1, "PER")]}])
    assert read_train_rows(path, "tag") == [(WORDS, None, TAGS)]
    with pytest.raises(UserError, match="character offsets into a string"):
        load_task_data(path, "tag", label="entities")


def test_empty_span_list_has_no_entities_and_null_is_unlabeled(tmp_path):
    train_split = load_spans(tmp_path, [ENTITIES, [], None]).splits["train"]
    assert [example.label for example in train_split.examples] == [TAGS, ["O"] * 5]
    assert train_split.counters["unlabelled_rows_left_out"] == 1


def test_overlapping_and_subword_spans_are_counted(tmp_path):
    data = load_spans(tmp_path, [[*ENTITIES, (13, 17, "PER")], [(0, 2, "PER")], ENTITIES])
    examples = data.splits["dev"].examples
    assert examples[0].label == TAGS
    assert (examples[1].text[:2], examples[1].label[:2]) == (["Ad", "a"], ["B-PER", "O"])
    assert data.splits["dev"].counters["overlapping_entities_left_out"] == 1
    assert data.splits["dev"].counters["entities_that_split_a_word"] == 1


def test_script_without_word_boundaries_is_tagged_by_character(tmp_path):
    data = load_spans(tmp_path, [[(0, 2, "PER")]], text="アダはいく")
    assert data.task.segmentation == "characters"
    assert data.splits["train"].examples[0].label == ["B-PER", "I-PER", "O", "O", "O"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([{"PER": {"Ada": [[1, 3]]}}], "line 1: the offsets 1 to 3 select “da”, but the entity is “Ada”"),
        ([[(9, 30, "LOC")]], "line 1: the offsets 9 to 30 select no entity"),
        ([[(0, 2, "PER"), (9, 16, "LOC")]], "2 of 2 spans end one character before"),
        ([[(1, 4, "PER"), (10, 18, "LOC")]], "2 of 2 spans start or end inside a word"),
        ([ENTITIES, [{"start": 0, "end": 3}]], "line 2: expected entity spans"),
        ([[{"start": 0, "end": 3}]], "line 1: expected one tag per word, or entity spans"),
    ],
)
def test_invalid_spans_are_rejected(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        load_spans(tmp_path, cells)


@pytest.mark.parametrize("fields", [{}, {"entities": []}, {"entities": {}}, {"entities": None}])
def test_test_file_without_spans_is_not_scored(tmp_path, fields):
    test_path = write_json_lines(tmp_path / "test.jsonl", [{"id": 7, "text": TEXT} | fields])
    (example,) = load_spans(tmp_path, [ENTITIES], test=test_path).splits["test"].examples
    assert (example.id, example.text, example.label) == (7, TEXT, None)


def test_unlabeled_test_table_with_one_column_is_not_conll(tmp_path):
    train_path = write_text(tmp_path / "train.tsv", "text_a\tlabel\n" + "阿 明 走 了\tB-PER I-PER O O\n" * 2)
    test_path = write_text(tmp_path / "test_nolabel.tsv", "text_a\n阿 明 来 了\n下 雨 了\n")
    examples = load_task_data(train_path, "tag", test=test_path).splits["test"].examples
    assert [(example.text, example.label) for example in examples] == [("阿 明 来 了", None), ("下 雨 了", None)]


@settings(deadline=None, derandomize=True)
@given(st.sets(st.tuples(st.integers(0, 8), st.integers(1, 4)), max_size=5))
def test_every_span_is_tagged_or_counted(starts_and_lengths):
    text = "abcdefghijkl"
    spans = [Span(start, start + length, "X") for start, length in starts_and_lengths]
    counters = Counter()
    words, tags = tag_words(text, [text[:5], text[5:]], spans, counters)
    assert "".join(words) == text
    assert tags.count("B-X") + counters["overlapping_entities_left_out"] == len(spans)
