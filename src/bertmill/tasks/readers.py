"""Readers for task data.

A file, or a split of a Hugging Face dataset, is opened as a `Table` of numbered records, which `read_examples`
converts to examples. SQuAD's nested JSON is flattened to one record per question.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from bertmill.config.registry import TASKS
from bertmill.config.schema import TaskConfig
from bertmill.data.files.conll import is_conll, read_conll_records
from bertmill.data.files.delimited import check_column_count, read_delimited_records
from bertmill.data.files.discovery import get_content_suffix
from bertmill.data.files.formats import COLUMNAR_SUFFIXES, TABLE_SUFFIXES, FileSample, check_supported_format
from bertmill.data.files.header import ColumnHints
from bertmill.data.files.records import (
    Records,
    read_columnar_records,
    read_json_lines_records,
    read_json_records,
    read_schema_metadata,
)
from bertmill.data.files.text import ParseError, TextFile, add_record_context
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, Predictor, Task
from bertmill.tasks.columns import Columns, find_columns
from bertmill.tasks.inline_labels import LineParser, detect_line_parser
from bertmill.tasks.table import Table

# The field of a flattened SQuAD record that holds the title of its article.
ARTICLE_FIELD = "article"
_SAMPLE_RECORD_COUNT = 1000


def open_table(
    path: Path,
    task_config: TaskConfig,
    candidate_column_names: Collection[str],
    counters: Counter[str],
    is_labeled: bool,
    needs_label: bool = False,
    expects_lines: bool = False,
) -> Table:
    """Detect the format of the file at `path`, and return its records.

    `candidate_column_names` help to detect a header. Unless `is_labeled` is True, the file may have one text per line.
    A test file is labeled but does not need a label. `expects_lines` is True if the training data is not a table,
    so that a labeled file may also have one text per line.
    """
    table_name = str(path)
    suffix = get_content_suffix(path)
    if suffix in COLUMNAR_SUFFIXES:
        # The `datasets` library stores its features in the schema metadata.
        hf_metadata = json.loads(read_schema_metadata(path).get(b"huggingface", "{}"))
        hf_features = hf_metadata.get("info", {}).get("features", {})
        return Table(table_name, "row", read_columnar_records(path), _get_class_names(hf_features))

    check_supported_format(path)
    file = TextFile.open(path, task_config.encoding, "task.encoding")
    with file.add_line_context():
        sample = FileSample.from_file(file)
        json_format = sample.json_format
    if json_format == "JSON":
        return Table(table_name, "record", _flatten_squad_records(read_json_records(file, candidate_column_names)))

    reads_inline_labels = not json_format and labels_entire_texts(task_config.name)
    # The release read no multi-label data, so that task has no digests of tables to preserve.
    prefers_inline_labels = expects_lines or task_config.name == "multilabel"
    if reads_inline_labels and (parse_line := detect_line_parser(sample, prefers_inline_labels)):
        records = _read_line_records(file, counters, parse_line)
        return Table(table_name, "line", records, text_column="text", label_column="label", has_inline_labels=True)

    reads_conll = task_config.name in TASKS and TASKS[task_config.name].reads_conll
    is_declared_table = (is_labeled and not expects_lines) or suffix in TABLE_SUFFIXES or task_config.text
    if json_format:
        records = _flatten_squad_records(read_json_lines_records(file.iter_lines()))
    elif reads_conll and is_conll(sample, is_labeled, needs_label):
        records = read_conll_records(file.iter_lines(), candidate_column_names, counters)
    elif is_declared_table or _is_table(sample, candidate_column_names):
        records = read_delimited_records(
            file.iter_lines(),
            candidate_column_names,
            counters,
            keep_every_row=True,
            configured_columns=(task_config.text, task_config.text_pair, task_config.label),
            config_key="task.text (and, for pairs, task.text_pair)",
            is_labeled=is_labeled,
        )
    else:
        records = _read_line_records(file, counters)
    return Table(table_name, "line", records)


def labels_entire_texts(task_name: str) -> bool:
    """Return False if the task `task_name` labels words or spans. A `predict.mode` is also a valid name."""
    task_spec = TASKS.get(task_name)
    return task_spec is None or not (task_spec.reads_conll or task_spec.extracts_spans)


def load_dataset_tables(task_config: TaskConfig) -> dict[str, Table]:
    """Return a table for each split of `task_config.dataset`, by split name."""
    # The import is slow, and only `task.dataset` needs it.
    import datasets

    datasets.disable_progress_bars()
    dataset_name = str(task_config.dataset)
    try:
        if Path(dataset_name, "dataset_dict.json").exists():
            dataset_dict = datasets.load_from_disk(dataset_name)
        else:
            dataset_dict = datasets.load_dataset(dataset_name, task_config.dataset_config)
    except Exception as error:  # The exceptions of huggingface_hub and datasets have no common base class.
        error_message = " ".join(str(error).split())[:400]
        raise UserError(
            f"task.dataset={dataset_name} cannot be loaded: {error_message} See also task.dataset_config."
        ) from None

    tables = {}
    for split_name, dataset in dataset_dict.items():
        class_names = _get_class_names(dataset.features.to_dict())
        tables[str(split_name)] = Table(f"{dataset_name} ({split_name})", "row", enumerate(dataset, 1), class_names)
    return tables


def read_examples(
    table: Table,
    predictor: type[Task] | Predictor,
    task_config: TaskConfig,
    needs_label: bool,
    counters: Counter[str],
    keep_label: bool = True,
    reference_columns: Columns | None = None,
    label_cells: set[str] | None = None,
) -> tuple[Columns, Iterator[Example]]:
    """Detect the columns of `table`, and return them with a lazy iterator over the examples that `predictor` parses.

    A label column is required if `needs_label` is True, and is ignored if `keep_label` is False.
    `reference_columns` are those of an earlier file, and are reused if `table` has them.
    The iterator adds each label that is stored as a string to `label_cells`, unparsed.
    """
    with add_record_context(table.name, table.unit):
        sample = []
        for record_number, record in islice(table.records, _SAMPLE_RECORD_COUNT):
            check_column_count(len(record), record_number)
            sample.append((record_number, record))
    if not sample:
        raise UserError(f"{table.name} has no rows.")
    sample_records = [record for _, record in sample]
    if reference_columns:
        column_names = {name for record in sample_records for name in record}
        task_config = _apply_reference_columns(reference_columns, column_names, task_config, needs_label)
    task_config = replace(
        task_config, text=table.text_column or task_config.text, label=table.label_column or task_config.label
    )
    columns = find_columns(table.name, sample_records, predictor.column_aliases, task_config, needs_label)
    if not keep_label:
        columns = columns._replace(label=None)
    class_names = table.class_names.get(columns.label or "")

    def iter_examples() -> Iterator[Example]:
        with add_record_context(table.name, table.unit):
            for record_number, record in chain(sample, table.records):
                example = _build_raw_example(record_number, record, columns, class_names)
                if label_cells is not None and isinstance(example.label, str):
                    label_cells.add(example.label)
                try:
                    yield predictor.parse_example(example, record, columns, counters)
                except ValueError as error:
                    raise ParseError(record_number, str(error)) from None

    return columns, iter_examples()


def describe_columns(columns: Columns) -> str:
    column_names = {"text": columns.text, "text_pair": columns.text_pair, "label": columns.label}
    return ", ".join(f"{field_name} from column “{name}”" for field_name, name in column_names.items() if name)


def _is_table(sample: FileSample, candidate_column_names: Collection[str]) -> bool:
    """Return True if `sample`, from a file that may have one text per line, has tab-separated columns or a header.

    Raise UserError if each line starts or ends with a delimited field that resembles a label.
    """
    if sample.has_columns(min_row_count=2):
        return True
    hints = ColumnHints(candidate_column_names, (), "task.text", is_labeled=False)
    lines = [line for line in sample.lines[:-1] if line.strip()]
    for delimiter in ";,|":
        # A comma or semicolon that is followed by a space is punctuation.
        rows = [re.split(f"[{delimiter}](?! )", line) for line in lines]
        if len(rows) < 2 or any(len(fields) == 1 for fields in rows):
            continue
        if hints.resembles_header(rows[0]):
            return True
        for field_index in (0, -1):
            values = {fields[field_index] for fields in rows}
            if 3 * len(values) <= len(rows) and max(map(len, values)) < 50:
                raise UserError(
                    f"{sample.file.path}: each line could be one text, or columns that “{delimiter}” separates, with "
                    f"a label such as “{rows[0][field_index]}”. For one column, set task.text to its number. "
                    "For whole lines, convert the file to JSON Lines."
                )
    return False


def _read_line_records(file: TextFile, counters: Counter[str], parse_line: LineParser | None = None) -> Records:
    """Yield a record for each nonblank line of `file`. Trailing blank lines are not counted in `counters`."""
    previous_line_number = 0
    for line_number, line in enumerate(file.iter_lines(), 1):
        if line.strip():
            counters["blank_rows"] += line_number - previous_line_number - 1
            previous_line_number = line_number
            yield line_number, parse_line(line) if parse_line else {"text": line}


def _flatten_squad_records(records: Records) -> Records:
    """Yield a record for each question in `records`, and any record that is not in SQuAD's format unchanged.

    SQuAD nests questions in paragraphs, and paragraphs in articles.
    """
    question_count = 0
    for record_number, record in records:
        if "paragraphs" not in record and "qas" not in record:
            yield record_number, record
            continue
        try:
            for paragraph in record.get("paragraphs", [record]):
                for question in paragraph["qas"]:
                    question_count += 1
                    parent_fields = {"context": paragraph["context"], ARTICLE_FIELD: record.get("title")}
                    yield question_count, question | parent_fields
        except (KeyError, TypeError):
            raise ParseError(
                question_count + 1, "each paragraph of an article must have a “context” field and a “qas” list."
            ) from None


def _get_class_names(hf_features: dict[str, Any]) -> dict[str, list[str]]:
    """Return the label names of each column in `hf_features` that is a `ClassLabel` or a list of them."""
    class_names = {}
    for column_name, feature in hf_features.items():
        if not isinstance(feature, dict):
            continue
        item_feature = feature.get("feature", feature)
        if "names" in item_feature:
            class_names[column_name] = item_feature["names"]
    return class_names


def _apply_reference_columns(
    reference_columns: Columns, column_names: set[str], task_config: TaskConfig, needs_label: bool
) -> TaskConfig:
    """Return `task_config` with `reference_columns` selected, as far as they are among `column_names`."""
    if reference_columns.text.isdigit():
        if reference_columns.text in column_names:
            return task_config
        # Column positions that were set for a file without a header do not apply to a file with one.
        return replace(task_config, text=None, text_pair=None, label=None)

    text_columns = {reference_columns.text, reference_columns.text_pair or reference_columns.text}
    if not text_columns <= column_names:
        return task_config
    label_column = reference_columns.label
    if needs_label and label_column not in column_names:
        label_column = task_config.label
    return replace(task_config, text=reference_columns.text, text_pair=reference_columns.text_pair, label=label_column)


def _build_raw_example(
    record_number: int, record: dict[str, Any], columns: Columns, class_names: list[str] | None
) -> Example:
    """Return an example with the unparsed cells of `record`, and its label ids replaced by `class_names` if given."""
    for name in (columns.text, columns.text_pair):
        if name and name not in record:
            raise ParseError(record_number, f"no field “{name}”, which the other records have.")
    names = (columns.text, columns.text_pair, columns.label, columns.id)
    text, text_pair, label, example_id = (record.get(name) if name else None for name in names)
    if columns.id and example_id is None:
        example_id = ""
    if class_names:
        label = _decode_class_label(label, class_names)
    return Example(record_number, text, text_pair, label, example_id)


def _decode_class_label(label: Any, class_names: list[str]) -> Any:
    """Return the class name of `label`, which is an id or a list of ids. A negative id gives None."""
    if isinstance(label, list):
        return [_decode_class_label(label_id, class_names) for label_id in label]
    if label is None or label < 0:
        return None
    return class_names[label]
