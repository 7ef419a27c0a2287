"""Every row of a task file becomes an example, or is dropped with a counted reason."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertmill.runtime.errors import UserError
from support.task_data import write_json_lines, write_table
from support.task_loading import load_task_data, write_text

DROPPED_ROW_COUNTERS = (
    "blank_rows",
    "repeated_headers",
    "rows_without_text_left_out",
    "rows_of_totals_left_out",
    "unlabelled_rows_left_out",
    "beyond_max_examples",
)
TEXTS = st.lists(st.sampled_from(["text", "review", "Total", "a,", "b;", '"', "\t", "\n", "7", "山"])).map(" ".join)
WRITERS = {
    "a.csv": write_table,
    "semicolons.csv": lambda path, rows: write_table(path, rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "a.tsv": lambda path, rows: write_table(path, rows, delimiter="\t"),
    "headerless.csv": lambda path, rows: write_table(path, rows, header=False),
    "a.jsonl": write_json_lines,
    "a.json": lambda path, rows: write_text(path, json.dumps(rows)),
    "a.parquet": lambda path, rows: pd.DataFrame(rows).to_parquet(path),
    "a.arrow": lambda path, rows: pa.feather.write_feather(pa.Table.from_pylist(rows), path),
}


def build_row(task_name, text, label):
    """Return a row for `task_name`. `label` is "0", "1" or empty."""
    if task_name == "qa":
        return {"question": text, "context": f"0 1 {text}", "answers": label}
    if task_name == "tag":
        return {"text": text, "label": " ".join([label] * len(text.split())).strip()}
    return {"text": text, "label": label}


def count_rows(data):
    """Return the number of used and dropped rows of a training file, from which the dev set was held out."""
    splits = data.splits.values()
    return sum(len(split.examples) + sum(split.counters[name] for name in DROPPED_ROW_COUNTERS) for split in splits)


@pytest.mark.parametrize("file_name", WRITERS)
@settings(max_examples=40)
@given(
    task_name=st.sampled_from(["classify", "regress", "tag", "qa"]),
    cells=st.lists(st.tuples(TEXTS, st.sampled_from(["0", "1", ""])), max_size=12),
)
def test_table_rows_are_used_or_counted(tmp_path_factory, file_name, task_name, cells):
    regular_cells = [(f"the mill turns {index} times", str(index % 2)) for index in range(20)]
    path = tmp_path_factory.mktemp("rows") / file_name
    rows = [build_row(task_name, text, label) for text, label in [*cells, *regular_cells]]
    WRITERS[file_name](path, rows)
    columns = {}
    if file_name == "headerless.csv":
        columns = {"text": "1", "text_pair": "2", "label": "3"} if task_name == "qa" else {"text": "1", "label": "2"}
    try:
        data = load_task_data(path, task_name, dev="", **columns)
    except UserError as error:
        assert file_name == "a.tsv"
        assert "could enclose one field" in str(error)
    else:
        assert count_rows(data) == len(rows)


@given(st.lists(st.lists(st.sampled_from(["mill", "#", "#mill", '"', "word", "=", "山"]), min_size=1), max_size=8))
def test_conll_lines_are_used_or_counted(tmp_path_factory, sentences):
    sentences = [*sentences, ["the", "mill"]]
    blocks = ["".join(f"{word}\t{'AB'[index % 2]}\n" for index, word in enumerate(words)) for words in sentences]
    path = write_text(tmp_path_factory.mktemp("conll") / "a.conll", "\n# id = 7\n".join(blocks))
    split = load_task_data(path, "tag").splits["train"]
    assert [example.text for example in split.examples] == sentences
    assert split.counters["comment_lines"] == len(sentences) - 1
