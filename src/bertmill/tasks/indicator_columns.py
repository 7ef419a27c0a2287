"""Multi-label tables with a 0/1 indicator column for each label, such as Jigsaw's toxic comments."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from bertmill.config.schema import TaskConfig
from bertmill.data.files.text import ParseError
from bertmill.runtime.errors import UserError
from bertmill.tasks.columns import ColumnAliases
from bertmill.tasks.label_lists import parse_binary_value
from bertmill.tasks.labels import parse_label
from bertmill.tasks.table import Table

# Jigsaw's test set has this value in every column of a row that is not scored.
_UNSCORED_VALUE = "-1"
# A column with a few invalid values is still an indicator, so that they raise an error and the label is not lost.
_MIN_BINARY_FRACTION = 0.9
_OTHER_LABEL_NAMES = ("tag", "category", "topic", "genre", "emotion", "intent", "class", "classes")
_SELECTION_HINT = "Set task.label to the label column, or to the first and last 0/1 columns as FIRST:LAST."


def merge_indicator_columns(
    table: Table, task_config: TaskConfig, aliases: ColumnAliases, train_labels: Sequence[str]
) -> Table:
    """Return `table` with its indicator columns, if it has any, replaced by one column with lists of label ids.

    `train_labels` are the class names that the training data declares, such as its own indicator columns.
    """
    numbered_records = table.load_records()
    records = [record for _, record in numbered_records]
    column_names = list(dict.fromkeys(name for record in records for name in record))
    if len(set(train_labels).intersection(column_names)) > 1:
        names = list(train_labels)
        if missing_names := [name for name in names if name not in column_names]:
            raise UserError(f"{table.name} has no column “{missing_names[0]}”, which is a label in task.train.")
    elif task_config.label:
        names = _select_columns(task_config.label, column_names)
    else:
        names = _detect_columns(table.name, records, aliases.labels)
    if len(names) < 2:
        return replace(table, records=iter(numbered_records))

    label_column = ", ".join(names)
    merged_records = (
        (number, _merge_record(number, record, names, label_column)) for number, record in numbered_records
    )
    return replace(table, records=merged_records, class_names={label_column: names}, label_column=label_column)


def _select_columns(selection: str, column_names: list[str]) -> list[str]:
    """Return the columns in `selection`: names, numbers or inclusive ranges FIRST:LAST, separated by commas.

    Return none if `selection` is the name of one column, or has a name that is not in `column_names`.
    """
    indices = {str(index + 1): index for index in range(len(column_names))}
    indices |= {name.strip().lower(): index for index, name in enumerate(column_names)}
    if selection.strip().lower() in indices:
        return []
    names = []
    for item in selection.lower().split(","):
        bounds = [item] if item.strip() in indices else item.split(":")
        if any(bound.strip() not in indices for bound in bounds):
            return []
        bound_indices = [indices[bound.strip()] for bound in bounds]
        names += column_names[min(bound_indices) : max(bound_indices) + 1]
    return list(dict.fromkeys(names))


def _detect_columns(table_name: str, records: list[dict[str, Any]], label_aliases: Collection[str]) -> list[str]:
    """Return the columns of `records` that have binary values. Raise UserError if others could be the labels."""
    value_counts: dict[str, Counter[str]] = {}
    for record in records:
        for name, cell in record.items():
            counts = value_counts.setdefault(name, Counter())
            if cell is not None and cell != "":
                counts[str(cell)[:20]] += 1
    names = [name for name, counts in value_counts.items() if _is_indicator(counts)]
    if len(names) < 2:
        return []
    for name, counts in value_counts.items():
        if name not in names and counts and name.strip().lower() in (*label_aliases, *_OTHER_LABEL_NAMES):
            raise UserError(
                f"{table_name}: the labels could be in the column “{name}”, or be 0/1 columns such as “{names[0]}”. "
                f"{_SELECTION_HINT}"
            )
    # GoEmotions has a True/False column of metadata beside its 0/1 columns.
    word_names = [name for name in names if value_counts[name].most_common(1)[0][0].isalpha()]
    if 0 < len(word_names) < len(names):
        raise UserError(
            f"{table_name}: the column “{word_names[0]}” is not written as 0 and 1, so it may not be a label. "
            f"{_SELECTION_HINT}"
        )
    return names


def _is_indicator(value_counts: Counter[str]) -> bool:
    binary_count = sum(
        count
        for value, count in value_counts.items()
        if parse_binary_value(value) is not None or parse_label(value) == _UNSCORED_VALUE
    )
    return binary_count > _MIN_BINARY_FRACTION * value_counts.total()


def _merge_record(record_number: int, record: dict[str, Any], names: list[str], label_column: str) -> dict[str, Any]:
    """Return `record` with the ids of its labels in `label_column`. An empty cell is 0."""
    merged_record = dict(record)
    cells = [merged_record.pop(name, None) for name in names]
    is_unannotated = all(cell is None or cell != cell for cell in cells)
    if is_unannotated or all(str(cell).strip().removesuffix(".0") == _UNSCORED_VALUE for cell in cells):
        return merged_record | {label_column: None}
    label_ids = []
    for label_id, cell in enumerate(cells):
        is_set = parse_binary_value(cell)
        if is_set is None and cell is not None and cell == cell and str(cell).strip():
            raise ParseError(
                record_number,
                f"expected 0 or 1 in the column “{names[label_id]}”, got “{str(cell)[:40]}”. Correct the value. "
                "If the column is not a label, set task.label to the first and last 0/1 columns as FIRST:LAST.",
            )
        if is_set:
            label_ids.append(label_id)
    return merged_record | {label_column: label_ids}
