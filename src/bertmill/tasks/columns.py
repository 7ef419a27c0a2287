"""Detection of a table's text, label and id columns: from the config, from their names, or from their values."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from bertmill.config.schema import TaskConfig
from bertmill.data.files.delimited import is_number
from bertmill.data.files.header import COMMON_COLUMN_NAMES
from bertmill.data.files.text import HAN_PATTERN
from bertmill.runtime.errors import UserError

SENTENCE_COLUMNS = (
    ("sentence1", "sentence2"),
    ("sentence_a", "sentence_b"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("question", "passage"),
    ("#1 string", "#2 string"),
    ("句子1", "句子2"),
    ("text",),
    ("sentence",),
    ("text_a",),
    ("review",),
    ("content",),
    ("tweet",),
    ("文本",),
    ("内容",),
    ("评论",),
    ("句子",),
)
WORD_COLUMNS = (("tokens",), ("words",), ("form",), ("word",), ("token",), ("text",), ("sentence",), ("text_a",))
QUESTION_COLUMNS = (
    ("question", "context"),
    ("question", "passage"),
    ("question", "paragraph"),
    ("question", "text"),
    ("query", "context"),
    ("问题", "文章"),
)
_ID_COLUMNS = ("id", "idx", "index", "qid", "uid", "guid", "pairid", "unnamed: 0", "__index_level_0__", "序号", "编号")
_MAX_LISTED_COLUMNS = 20
_MAX_LABEL_CHARACTERS = 30  # This is an average over the rows.
# Matches two words, or three Han characters.
_PROSE_PATTERN = re.compile(rf"\S\s+\S|{HAN_PATTERN}{{3}}")


class Columns(NamedTuple):
    """The name of the column that supplies each field of an example."""

    text: str
    text_pair: str | None
    label: str | None
    id: str | None
    unused: tuple[str, ...] = ()  # The columns that supply no field.


@dataclass(frozen=True)
class ColumnAliases:
    """The common names of a task's columns, in lowercase and in order of priority."""

    texts: Sequence[tuple[str, ...]]  # Each entry names one text column, or the two columns of a text pair.
    labels: Sequence[str]

    def get_candidate_names(self, task_config: TaskConfig) -> set[str]:
        """Return every alias, and the column names that `task_config` sets, in lowercase."""
        configured_names = (task_config.text, task_config.text_pair, task_config.label)
        candidate_names = {name.lower() for name in configured_names if name and not name.isdigit()}
        return candidate_names.union(self.labels, *self.texts)


class _ColumnDetector:
    """Holds a sample of a table's records by column, and applies the detection heuristics to it."""

    def __init__(self, table_name: str, sample_records: list[dict[str, Any]], aliases: ColumnAliases) -> None:
        self.table_name = table_name
        self.aliases = aliases
        self.names = list(dict.fromkeys(name for record in sample_records for name in record))
        self.values = {name: [record.get(name) for record in sample_records] for name in self.names}
        self.names_by_alias = {name.strip().lower(): name for name in self.names}

    def build_error(self, error_message: str, config_key: str) -> UserError:
        """Return an error that asks the user to set `config_key`, and lists each column with its first value."""
        descriptions = []
        for name, values in islice(self.values.items(), _MAX_LISTED_COLUMNS):
            preview = " ".join(str(values[0]).split())[:24]
            descriptions.append(f"{name} (“{preview}”)")
        if len(self.names) > _MAX_LISTED_COLUMNS:
            descriptions.append(f"and {len(self.names) - _MAX_LISTED_COLUMNS:,} more")
        return UserError(f"{self.table_name}: {error_message}. Set {config_key} to one of: {', '.join(descriptions)}.")

    def resolve_name(self, config_key: str, configured_name: str | None, must_exist: bool = True) -> str | None:
        """Return the column that `configured_name` selects: by exact name, ignoring case, or by 1-based position."""
        if not configured_name:
            return None
        if configured_name in self.values:
            return configured_name
        names_by_position = {str(position): name for position, name in enumerate(self.names, 1)}
        name = self.names_by_alias.get(configured_name.strip().lower()) or names_by_position.get(configured_name)
        if must_exist and not name:
            raise self.build_error(f"there is no column “{configured_name}”", config_key)
        return name or None

    def find_id_column(self) -> str | None:
        for alias, name in self.names_by_alias.items():
            if alias in _ID_COLUMNS or (alias not in self.aliases.labels and _is_row_index(self.values[name])):
                return name
        return None

    def is_blank_column(self, name: str) -> bool:
        """Return True if the column `name` has neither a header nor any value."""
        return name.isdigit() and set(map(str, self.values[name])) == {""}

    def find_texts_by_name(self, candidates: Sequence[str | None]) -> list[str]:
        """Return the one or two `candidates` that match the text aliases of the highest priority, or none."""
        for aliases in self.aliases.texts:
            names = [self.names_by_alias[alias] for alias in aliases if alias in self.names_by_alias]
            if len(names) == len(aliases) and all(name in candidates for name in names):
                return names
        return []

    def reject_longer_text(self, text_column: str, candidates: list[str]) -> None:
        """Raise UserError if one of `candidates` has over twice as much prose as `text_column`."""
        text_length = _count_characters(self.values[text_column])
        for name in candidates:
            if _count_characters(self.values[name]) > 2 * text_length and _is_prose(self.values[name]):
                raise UserError(
                    f"{self.table_name}: the text could be the column “{text_column}” or the longer “{name}”. "
                    "Set task.text to one of them and, to use both, task.text_pair to the other."
                )

    def find_texts_by_values(self, candidates: list[str]) -> list[str]:
        """Return the `candidates` whose values look like text."""
        non_numeric_names = [name for name in candidates if not _is_numeric(self.values[name])]
        if non_numeric_names and isinstance(self.values[non_numeric_names[0]][0], list):
            return non_numeric_names[:1]
        if len(non_numeric_names) == 1:
            return non_numeric_names
        return [name for name in non_numeric_names if _is_prose(self.values[name])]

    def find_list_pair(self, text_column: str, label_column: str | None) -> str | None:
        """Return the only column with lists of strings, such as CSL's keywords, if it must be the second text.

        It must be if most texts recur with different labels or, in an unlabeled table, with different lists.
        """
        list_names = [
            name
            for name, values in self.values.items()
            if name.strip().lower() not in self.aliases.labels and all(map(_is_string_list, values))
        ]
        allows_pairs = any(len(names) == 2 for names in self.aliases.texts)
        if not allows_pairs or len(list_names) != 1 or text_column in list_names:
            return None
        texts = list(map(str, self.values[text_column]))
        labels = map(str, self.values[label_column or list_names[0]])
        label_counts = Counter(text for text, _ in set(zip(texts, labels, strict=True)))
        return list_names[0] if 2 * sum(label_counts[text] > 1 for text in texts) > len(texts) else None

    def find_label_column(self, candidates: list[str], has_text: bool, needs_label: bool) -> str | None:
        """Return the label column among `candidates`. `has_text` is True if the text column is already known."""
        matches = [
            self.names_by_alias[alias] for alias in self.aliases.labels if self.names_by_alias.get(alias) in candidates
        ]
        # The first two aliases take precedence over any other match.
        has_preferred_match = bool(matches) and matches[0].strip().lower() in self.aliases.labels[:2]
        if len(matches) == 1 or has_preferred_match:
            return matches[0]
        if matches and needs_label:
            raise self.build_error("several columns could be the label", "task.label")
        return self._find_label_by_values(candidates, has_text, needs_label)

    def _find_label_by_values(self, candidates: list[str], has_text: bool, needs_label: bool) -> str | None:
        # At least one column must remain for the text.
        if not candidates or (len(candidates) == 1 and not has_text):
            return None
        # CoNLL has its tags in the last column.
        if all(isinstance(self.values[name][0], list) for name in candidates):
            return candidates[-1]
        if len(candidates) == 1 and needs_label:
            return candidates[0]

        non_prose_names = [name for name in candidates if not _is_prose(self.values[name])]
        if has_text or not non_prose_names:
            non_prose_names += [name for name in candidates if _is_phrase_label(self.values[name])]
        if len(non_prose_names) == 1:
            return non_prose_names[0]
        if not non_prose_names and not needs_label:
            return None
        categorical_names = [name for name in non_prose_names or candidates if _is_categorical(self.values[name])]
        return categorical_names[0] if len(categorical_names) == 1 else None


def find_columns(
    table_name: str,
    sample_records: list[dict[str, Any]],
    aliases: ColumnAliases,
    task_config: TaskConfig,
    needs_label: bool,
) -> Columns:
    """Return the columns of the table that `sample_records` come from.

    A column that `task_config` does not set is detected by `aliases`, and failing that by its values. Raise UserError
    if the text column is ambiguous, or if `needs_label` is True and the label column is.
    """
    detector = _ColumnDetector(table_name, sample_records, aliases)
    if needs_label and len(detector.names) == 1:
        raise UserError(
            f"{table_name} has one column, but needs two: the text and its label. Separate them with a tab, a comma, "
            "a semicolon or a pipe. Alternatively, start each line with __label__NAME as in fastText, or put each text "
            "in a file of its own, in a directory for each class."
        )
    text_column = detector.resolve_name("task.text", task_config.text)
    pair_column = detector.resolve_name("task.text_pair", task_config.text_pair)
    label_column = detector.resolve_name("task.label", task_config.label, must_exist=needs_label)
    id_column = detector.find_id_column()
    assigned_names = (id_column, text_column, pair_column, label_column)
    candidates = [name for name in detector.names if name not in assigned_names and not detector.is_blank_column(name)]

    if not text_column and (text_columns := detector.find_texts_by_name([*candidates, pair_column])):
        text_column = text_columns[0]
        if len(text_columns) == 2 and not pair_column:
            pair_column = text_columns[1]
    candidates = [name for name in candidates if name not in (text_column, pair_column)]

    if not task_config.label:
        label_column = detector.find_label_column(candidates, has_text=bool(text_column), needs_label=needs_label)

    if not text_column:
        text_columns = detector.find_texts_by_values([name for name in candidates if name != label_column])
        max_column_count = 1 if pair_column else 2
        if not 1 <= len(text_columns) <= max_column_count:
            raise detector.build_error("cannot detect the text column", "task.text (and, for pairs, task.text_pair)")
        text_column = text_columns[0]
        if len(text_columns) == 2:
            pair_column = text_columns[1]
            # A short column beside a much longer one may hold names or locations, and not the other text of a pair.
            for name in text_columns:
                if _is_short(detector.values[name]) and name.strip().lower() not in COMMON_COLUMN_NAMES:
                    detector.reject_longer_text(name, text_columns)

    if not task_config.text and not pair_column:
        list_column = detector.find_list_pair(text_column, label_column)
        # Without a label column, the lists have been taken for the labels.
        if list_column and (list_column != label_column or not (needs_label or task_config.label)):
            pair_column = list_column
            label_column = None if label_column == list_column else label_column

    if needs_label and not label_column:
        raise detector.build_error("cannot detect the label column", "task.label")
    if id_column in (text_column, pair_column, label_column):
        id_column = None
    unused_names = [name for name in candidates if name not in (text_column, pair_column, label_column)]
    if not task_config.text and not pair_column:
        detector.reject_longer_text(text_column, unused_names)
    return Columns(text_column, pair_column, label_column, id_column, tuple(unused_names))


def _count_characters(values: list[Any]) -> int:
    return sum(len(str(value)) for value in values if value is not None)


def _is_row_index(values: list[Any]) -> bool:
    """Return True if `values` are more than five consecutive integers that start at 0 or 1."""
    if len(values) <= 5:
        return False
    strings = [str(value) for value in values]
    indices = [str(index) for index in range(len(values) + 1)]
    return strings in (indices[:-1], indices[1:])


def _is_categorical(values: list[Any]) -> bool:
    """Return True if each distinct value in `values` occurs at least twice on average."""
    return 2 * len(set(map(str, values))) <= len(values)


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_short(values: list[Any]) -> bool:
    return _count_characters(values) <= _MAX_LABEL_CHARACTERS * len(values)


def _is_phrase_label(values: list[Any]) -> bool:
    """Return True if `values` could be labels of several words, such as "very good"."""
    return _is_prose(values) and _is_short(values) and _is_categorical(values)


def _is_numeric(values: list[Any]) -> bool:
    """Return True if each of `values` is a number or a list of numbers."""
    for value in values:
        items = value if isinstance(value, list) else [value]
        if not all(is_number(str(item)) for item in items):
            return False
    return True


def _is_prose(values: list[Any]) -> bool:
    """Return True if most `values` are natural-language text. Strings with many digits, such as dates, are not."""
    prose_count = 0
    for value in values:
        if not isinstance(value, str):
            continue
        prefix = value[:99]
        digit_count = sum(map(str.isdigit, prefix))
        if 3 * digit_count < len(prefix) and _PROSE_PATTERN.search(value):
            prose_count += 1
    return prose_count > len(values) / 2
