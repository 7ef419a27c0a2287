"""Labels and columns that could be misread: each gives the right result, or an error whose advice works."""

import pytest

from bertmill.runtime.errors import UserError
from support.task_data import generate_reviews, write_json_lines, write_table
from support.task_loading import load_task_data, read_train_rows, write_text


def write_labels(directory, labels):
    rows = [{"text": f"the mill turns {index} times", "label": label} for index, label in enumerate(labels)]
    return write_table(directory / "a.csv", rows)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["0", "1", "2", "0,2"], "“0,2” is a list of labels.*Use task=multilabel"),
        (["flour|mill", "mill|river", "flour|river"], "is a list of labels"),
        (["mill", "river", "mill river"], "is a list of labels"),
        (["['mill']", "['mill', 'river']"], "is a list of labels"),
        (["250", "250.0", "401"], "“250” and “250.0” could be one class or two"),
        (["yes", "no", "-"], "“-” of 10 rows could be a class or mark a missing label"),
    ],
)
def test_classification_rejects_ambiguous_labels(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        load_task_data(write_labels(tmp_path, labels * 10))


@pytest.mark.parametrize(
    "labels",
    [
        ["0", "0+2", "1", "2"],
        ["c250", "c250.0", "c401"],
        ["Arts, Crafts", "Arts, Music", "Food"],
        ["bad", "good", "very bad", "very good"],
        ["+", "-", "0"],
        ["-", "spam"],
        ["-1", "0", "1"],
    ],
)
def test_classification_keeps_unambiguous_labels(tmp_path, labels):
    assert load_task_data(write_labels(tmp_path, labels * 10)).task.labels == labels


@pytest.mark.parametrize(
    ("labels", "marker"), [(["no", "unsure", "yes"], "-"), (["no", "unsure", "yes"], "-1"), (["0", "1", "2"], "-1")]
)
def test_rare_marker_is_a_missing_label(tmp_path, labels, marker):
    data = load_task_data(write_labels(tmp_path, [*labels * 20, marker, marker]))
    assert data.task.labels == labels
    assert data.splits["train"].counters["unlabelled_rows_left_out"] == 2


@pytest.mark.parametrize("spelling", ["cafe\u0301", "ｃａｆé", "Café."])
def test_respelled_label_is_not_another_class(tmp_path, spelling):
    data = load_task_data(write_labels(tmp_path, [spelling, *["café", "mill"] * 5]))
    assert data.task.labels == ["café", "mill"]
    assert data.splits["train"].examples[0].label == "café"


def test_label_that_depends_on_unused_column_is_rejected_until_pair_is_set(tmp_path):
    rows = [
        {"summary": row["text"], "keywords": keywords, "label": label}
        for row in generate_reviews(10)
        for label, keywords in enumerate(["rocket", "mill"])
    ]
    path = write_json_lines(tmp_path / "a.jsonl", rows)
    with pytest.raises(UserError, match=r"20 of 20 rows .* Set task\.text=summary .* one of: keywords"):
        load_task_data(path)
    assert read_train_rows(path, text="summary", text_pair="keywords")[1] == (rows[1]["summary"], "mill", "1")


def test_list_that_determines_label_is_the_second_text(tmp_path):
    rows = [
        {"summary": row["text"], "keywords": keywords, "label": label}
        for row in generate_reviews(10)
        for label, keywords in enumerate([["rocket", "stock"], ["mill", "wheel"]])
    ]
    path = write_json_lines(tmp_path / "a.jsonl", rows)
    test_path = write_json_lines(tmp_path / "test.jsonl", [{"summary": "the mill", "keywords": ["flour", "sack"]}])
    splits = load_task_data(path, test=test_path).splits
    assert splits["train"].examples[1][1:4] == (rows[1]["summary"], "mill, wheel", "1")
    assert splits["test"].examples[0][1:4] == ("the mill", "flour, sack", None)
    assert read_train_rows(path, text="summary")[1] == (rows[1]["summary"], None, "1")


def test_list_beside_distinct_texts_is_not_the_second_text(tmp_path):
    rows = [{"summary": row["text"], "authors": ["ada"], "label": row["label"]} for row in generate_reviews(10)]
    assert read_train_rows(write_json_lines(tmp_path / "a.jsonl", rows))[0][1] is None


def test_text_column_beside_longer_prose_is_rejected_until_it_is_set(tmp_path):
    rows = [row | {"article": f"{row['text']} " * 3} for row in generate_reviews(10)]
    path = write_table(tmp_path / "a.csv", rows)
    with pytest.raises(UserError, match="the column “text” or the longer “article”"):
        load_task_data(path)
    assert read_train_rows(path, text="text")[0][0] == rows[0]["text"]


@pytest.mark.parametrize("template", ["{text}.", "{text} @{label}", "{text}, {text}."])
def test_training_file_with_one_column_is_rejected(tmp_path, template):
    (tmp_path / "good").mkdir()
    write_text(tmp_path / "good/a.txt", "\n".join(template.format(**row) for row in generate_reviews(10)))
    with pytest.raises(UserError, match=r"a\.txt has one column, but needs two.*a directory for each class"):
        load_task_data(tmp_path)


@pytest.mark.parametrize(
    ("test_labels", "expected_labels", "released_digest"),
    [(["-1", "-1.0"], [None, None], "0cd2ef5f78a13de7"), (["-1", "0.5"], [-1.0, 0.5], "275f5b1b60e3955e")],
)
def test_regression_test_set_is_unlabeled_only_if_every_label_is_minus_one(
    tmp_path, test_labels, expected_labels, released_digest
):
    test_path = write_labels(tmp_path, test_labels).rename(tmp_path / "test.csv")
    task_data = load_task_data(write_labels(tmp_path, ["0", "2.5", "5"]), "regress", test=test_path)
    assert task_data.compute_digest() == released_digest
    test_split = task_data.splits["test"]
    assert [example.label for example in test_split.examples] == expected_labels
    assert test_split.counters["unlabelled_rows_predicted_only"] == expected_labels.count(None)
