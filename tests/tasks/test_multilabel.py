"""task=multilabel: every form of its labels gives the same examples, and its scores equal scikit-learn's."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example
from bertmill.tasks.multilabel import MultilabelTask
from support.task_data import TOPIC_WORDS, generate_topics, write_json_lines, write_table
from support.task_loading import load_task_data, read_train_rows, write_text

ROWS = list(generate_topics(40))
EXPECTED_ROWS = [(row["text"], None, row["labels"]) for row in ROWS]


def build_indicator_rows(true_value=1, false_value=0):
    return [
        {"id": f"x{index}", "comment_text": row["text"]}
        | {label: true_value if label in row["labels"] else false_value for label in TOPIC_WORDS}
        for index, row in enumerate(ROWS)
    ]


def write_cells(directory, cells):
    rows = [{"text": f"the mill turns {index} times", "labels": cell} for index, cell in enumerate(cells)]
    return write_json_lines(directory / "a.jsonl", rows)


@pytest.mark.parametrize(
    "format_cell",
    [
        *(separator.join for separator in (",", ", ", ";", " | ", " ", "，", "、", "\n")),
        json.dumps,
        repr,
        lambda labels: repr(labels).replace(",", ""),
        lambda labels: f"[{', '.join(labels)}]",
        lambda labels: ",".join([*reversed(labels), *labels]),
    ],
)
def test_label_list_in_a_cell_is_split(tmp_path, format_cell):
    path = write_table(tmp_path / "a.csv", [row | {"labels": format_cell(row["labels"])} for row in ROWS])
    assert read_train_rows(path, "multilabel") == EXPECTED_ROWS


@pytest.mark.parametrize("values", [(1, 0), (1.0, 0.0), (True, False), ("Yes", "no"), ("x", ""), (1, "")])
def test_indicator_columns_give_the_digest_of_label_lists(tmp_path, values):
    data = load_task_data(write_table(tmp_path / "a.csv", build_indicator_rows(*values)), "multilabel")
    list_data = load_task_data(write_json_lines(tmp_path / "a.jsonl", ROWS), "multilabel")
    assert data.compute_digest() == list_data.compute_digest()
    assert data.splits["train"].counters["rows_with_an_empty_label_list"] == sum(not row["labels"] for row in ROWS) > 0


def test_headerless_table_with_label_ids_and_row_ids(tmp_path):
    cells = ["0,27", "3", "27", "3,10"] * 5
    lines = [f"the mill turns {index} times\t{cell}\teb{index}q" for index, cell in enumerate(cells)]
    test_path = write_text(tmp_path / "test.tsv", "the mill stops\tec1q\nthe wheel turns\tec2q\nthe rain began\tec3q\n")
    data = load_task_data(write_text(tmp_path / "a.tsv", "\n".join(lines)), "multilabel", test=test_path, text="1")
    assert data.task.labels == ["0", "3", "10", "27"]
    assert data.splits["train"].examples[0].label == ["0", "27"]
    assert [(example.id, example.label) for example in data.splits["test"].examples] == [
        (f"ec{number}q", None) for number in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Arts, Crafts|Food", "Arts, Crafts"], [["Arts, Crafts", "Food"], ["Arts, Crafts"]]),
        (["very good,fast", "Very good", "very good"], [["fast", "very good"], ["very good"], ["very good"]]),
        ([[0, 1, 1], [1, 0, 0], [0, 0, 0]], [["1", "2"], ["0"], []]),
        (["[0. 1. 1.]", "[1. 0. 0.]"], [["1", "2"], ["0"]]),
        ([[0, 1], [1], 2, None], [["0", "1"], ["1"], ["2"]]),
    ],
)
def test_label_cells_are_parsed_with_their_column(tmp_path, cells, expected):
    assert [label for _, _, label in read_train_rows(write_cells(tmp_path, cells), "multilabel")] == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["mill/river", "mill", "river"], "no row of task.train has several labels. One is “mill/river”"),
        (["mill;river", "mill,river"], "“mill,river” could be one label or several"),
        ([[0, 1, 1], [1, 0, 0], [-1, -1, -1]], "multi-hot vectors, but some have another length or a value"),
        ([["mill"], []], "at least two labels"),
        ([{"mill": 1}], "line 1: expected a list of labels"),
    ],
)
def test_ambiguous_label_cells_are_rejected(tmp_path, cells, message):
    with pytest.raises(UserError, match=message):
        load_task_data(write_cells(tmp_path, cells), "multilabel")


@pytest.mark.parametrize("selection", ["bridge:village", "3:5", "Bridge, cold:village"])
def test_indicator_columns_beside_a_flag_must_be_selected(tmp_path, selection):
    path = write_table(tmp_path / "a.csv", [row | {"is_unclear": False} for row in build_indicator_rows()])
    with pytest.raises(UserError, match=r"“is_unclear” is not written as 0 and 1.*FIRST:LAST"):
        load_task_data(path, "multilabel")
    assert read_train_rows(path, "multilabel", label=selection) == EXPECTED_ROWS


def test_invalid_or_missing_indicator_is_rejected(tmp_path):
    rows = build_indicator_rows()
    train_path = write_table(tmp_path / "a.csv", rows)
    dev_rows = [{name: cell for name, cell in row.items() if name != "cold"} for row in rows]
    with pytest.raises(UserError, match="has no column “cold”"):
        load_task_data(train_path, "multilabel", dev=write_table(tmp_path / "dev.csv", dev_rows))
    rows[5]["cold"] = 2
    with pytest.raises(UserError, match="line 7: expected 0 or 1 in the column “cold”, got “2”"):
        load_task_data(write_table(train_path, rows), "multilabel")


@pytest.mark.parametrize("cells", [{}, *(dict.fromkeys(TOPIC_WORDS, value) for value in ("", 0, -1))])
def test_test_file_without_labels_is_not_scored(tmp_path, cells):
    test_path = write_table(tmp_path / "test.csv", [{"id": "y", "comment_text": row["text"]} | cells for row in ROWS])
    data = load_task_data(write_table(tmp_path / "a.csv", build_indicator_rows()), "multilabel", test=test_path)
    assert [(example.text, example.label) for example in data.splits["test"].examples] == [
        (row["text"], None) for row in ROWS
    ]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.sets(st.sampled_from("abcd"))] * 2), min_size=1, max_size=8))
def test_metrics_match_scikit_learn(label_sets):
    # The binarizer needs two labels, and "e" and "f" are unseen in training.
    predicted_sets, reference_sets = zip(({"a"}, {"e", "f"}), *label_sets, strict=True)
    scores = MultilabelTask(list("abcd")).compute_metrics(
        [{"prediction": list(labels)} for labels in predicted_sets],
        [Example(1, "", label=list(labels)) for labels in reference_sets],
    )
    binarizer = MultiLabelBinarizer().fit(predicted_sets + reference_sets)
    arguments = (binarizer.transform(reference_sets), binarizer.transform(predicted_sets))
    precision, recall, micro_f1, _ = metrics.precision_recall_fscore_support(*arguments, average="micro")
    assert scores == pytest.approx(
        {
            "micro_f1": micro_f1,
            "macro_f1": metrics.f1_score(*arguments, average="macro"),
            "precision": precision,
            "recall": recall,
            "exact_match": metrics.accuracy_score(*arguments),
        }
    )


def test_baseline_predicts_the_best_constant_label_set():
    examples = [Example(1, "", label=list(labels)) for labels in ["ab", "a", "b", "a", "b", "c", "d", "e"]]
    assert MultilabelTask(list("abcde")).predict_baseline(examples, examples[:1]) == [{"prediction": ["a", "b"]}]


def test_unseen_label_is_counted_and_kept():
    counters = Counter()
    (example,) = MultilabelTask(TOPIC_WORDS).normalize_labels([Example(1, "", label="mill,Cold")], counters)
    assert example.label == ["cold", "mill"]
    assert counters["labels_unseen_in_training"] == 1


def test_indicator_columns_beside_a_genre_column_are_ambiguous(tmp_path):
    path = write_table(tmp_path / "a.csv", [row | {"genre": "Action|Comedy"} for row in build_indicator_rows()])
    with pytest.raises(UserError, match="could be in the column “genre”"):
        load_task_data(path, "multilabel")


def test_row_with_only_null_indicators_is_unlabeled(tmp_path):
    unlabeled_row = {"id": "y", "comment_text": "the mill stands still"} | dict.fromkeys(TOPIC_WORDS)
    path = write_json_lines(tmp_path / "a.jsonl", [*build_indicator_rows(), unlabeled_row])
    assert read_train_rows(path, "multilabel") == EXPECTED_ROWS
