"""Labels within each line, and labels in the names of directories."""

import pytest

from bertmill.runtime.errors import UserError
from support.task_data import generate_reviews, generate_topics, write_table
from support.task_loading import load_task_data, read_train_rows, write_text

ROWS = [row | {"text": f"{row['text']}{', mill' * (index % 3)}."} for index, row in enumerate(generate_reviews(12))]
EXPECTED_ROWS = [(row["text"], None, row["label"]) for row in ROWS]
UNLABELED_TEXTS = ['"Warm" bread', "cold,wet,and 1,000 sacks", "mill"]


def write_lines(path, template):
    return write_text(path, "".join(f"{template.format(**row)}\n" for row in ROWS))


def write_documents(directory, rows):
    for index, row in enumerate(rows):
        (directory / row["label"]).mkdir(parents=True, exist_ok=True)
        write_text(directory / row["label"] / f"{index:02}.txt", f"{row['text']}\n")
    return directory


@pytest.mark.parametrize(
    "template", ["__label__{label} {text}", "__label__{label} , {text}", "{text} __label__{label}", "{text}@{label}"]
)
def test_inline_labels_are_removed_from_the_text(tmp_path, template):
    train_path = write_lines(tmp_path / "a.txt", template)
    assert read_train_rows(train_path) == EXPECTED_ROWS
    test_path = write_text(tmp_path / "test.txt", "\n".join(UNLABELED_TEXTS))
    examples = load_task_data(train_path, test=test_path).splits["test"].examples
    assert [(example.text, example.label) for example in examples] == [(text, None) for text in UNLABELED_TEXTS]


def test_fasttext_label_in_its_own_column_keeps_its_prefix_as_in_release(tmp_path):
    data = load_task_data(write_lines(tmp_path / "a.txt", "__label__{label}\t{text}"))
    assert data.task.labels == ["__label__bad", "__label__good"]


def test_fasttext_line_with_several_labels_needs_multilabel(tmp_path):
    rows = [row for row in generate_topics(20) if row["labels"]]
    lines = [" ".join([*(f"__label__{label}" for label in row["labels"]), row["text"]]) for row in rows]
    path = write_text(tmp_path / "a.txt", "\n".join(lines))
    assert read_train_rows(path, "multilabel") == [(row["text"], None, row["labels"]) for row in rows]
    with pytest.raises(UserError, match=r"line \d+: expected a single label.*task=multilabel"):
        load_task_data(path)


def test_each_file_in_a_class_directory_is_one_text(tmp_path):
    rows = [row | {"text": f"{row['text']}\n\nthe end"} for row in ROWS]
    directory = write_documents(tmp_path / "train", [*rows, {"text": "the mill", "label": "unsup"}])
    write_text(directory / "urls.txt", "none")
    train_split = load_task_data(directory).splits["train"]
    assert sorted((example.id, example.text, example.label) for example in train_split.examples) == sorted(
        (f"{row['label']}/{index:02}.txt", row["text"], row["label"]) for index, row in enumerate(rows)
    )
    assert train_split.counters["files_outside_class_directories_left_out"] == 1
    assert train_split.counters["unlabelled_rows_left_out"] == 1


@pytest.mark.parametrize("test_name", ["test", "test/unknown", "test/*/*.txt", "lines.txt"])
def test_test_texts_outside_class_directories_are_not_scored(tmp_path, test_name):
    write_documents(tmp_path / "test", [{"text": text, "label": "unknown"} for text in UNLABELED_TEXTS])
    write_text(tmp_path / "lines.txt", "\n".join(UNLABELED_TEXTS))
    data = load_task_data(write_documents(tmp_path / "train", ROWS), test=tmp_path / test_name)
    examples = data.splits["test"].examples
    assert [(example.text, example.label) for example in examples] == [(text, None) for text in UNLABELED_TEXTS]


def test_directory_of_splits_is_not_read_as_classes(tmp_path):
    for split_name in ("train", "test"):
        write_documents(tmp_path / "data" / split_name, ROWS)
    with pytest.raises(UserError, match="class directories must have the same parent"):
        load_task_data(tmp_path / "data")


@pytest.mark.parametrize("options", [{"header": True}, {"header": False}, {"header": False, "delimiter": "\t"}])
def test_tables_in_subdirectories_are_not_documents(tmp_path, options):
    for name in ("first", "second"):
        (tmp_path / "data" / name).mkdir(parents=True)
        write_table(tmp_path / "data" / name / "a.txt", ROWS, **options)
    assert read_train_rows(tmp_path / "data") == EXPECTED_ROWS * 2
