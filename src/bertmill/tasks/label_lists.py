"""Cells with several labels: lists, serialized lists, multi-hot vectors and delimited strings."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from bertmill.runtime.errors import UserError
from bertmill.tasks.labels import parse_label

# A string is not yet split, because its separator depends on the other rows. None is an unlabeled row.
LabelCell = str | tuple[str, ...] | None

# In order of priority, so that a label may contain a later separator, as in "Arts, Crafts|Food".
SEPARATOR_PATTERNS = tuple(map(re.compile, (r"[\t\n]", r"\|", "[;；]", "[,，、]")))
_SPACE_PATTERN = re.compile(r"\s+")
_BRACKETED_PATTERN = re.compile(r"\[.*]|\(.*\)|\{.*}", re.DOTALL)
_STRING_LITERAL_PATTERN = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_BINARY_VALUES = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True, "x": True}


def parse_binary_value(cell: Any) -> bool | None:
    """Return the truth value of a `cell` such as 1, "0.0", "TRUE" or "no", or None if it has none."""
    if isinstance(cell, list | dict):
        return None
    return _BINARY_VALUES.get((parse_label(cell) or "").lower())


def parse_label_cell(cell: Any) -> LabelCell:
    """Return the items of a list or a serialized list, or else `cell` as a string. Raise ValueError if it is nested."""
    if isinstance(cell, str):
        cell = cell.strip()
        if not _BRACKETED_PATTERN.fullmatch(cell):
            is_spreadsheet_error = cell and parse_label(cell) is None
            return None if is_spreadsheet_error else cell
        cell = _deserialize_list(cell)
    if isinstance(cell, str):
        return cell
    if not isinstance(cell, list | dict):
        return parse_label(cell)
    if isinstance(cell, dict) or any(isinstance(item, list | dict) for item in cell):
        raise ValueError(f"expected a list of labels, got {str(cell)[:60]}. Check task.label.")
    return tuple(filter(None, map(parse_label, cell)))


def split_label_cells(cells: Sequence[LabelCell], known_labels: Collection[str] = ()) -> list[list[str] | None]:
    """Return the labels in each of `cells`, which are those of one split. One of `known_labels` is never split.

    If all cells are multi-hot vectors, the labels are the indices of their ones.
    """
    strings = {cell for cell in cells if isinstance(cell, str) and cell not in known_labels}
    separator_pattern = _detect_separator(strings, known_labels)
    label_lists: list[list[str] | None] = []
    for cell in cells:
        if isinstance(cell, str):
            parts = separator_pattern.split(cell) if separator_pattern and cell in strings else [cell]
            label_lists.append(list(filter(None, map(parse_label, parts))))
        else:
            label_lists.append(None if cell is None else list(cell))
    vectors = list(filter(None, label_lists))
    if not _are_multi_hot_vectors(vectors, max(len(known_labels), 2)):
        if 2 * sum(len(vector) > 2 and set(vector) <= {"0", "1"} for vector in vectors) > len(vectors):
            raise UserError(
                "Most labels are multi-hot vectors, but some have another length or a value other than 0 and 1. "
                "Correct those rows, or set their labels to null."
            )
        return label_lists
    return [
        [str(index) for index, value in enumerate(vector) if parse_binary_value(value)] if vector else None
        for vector in label_lists
    ]


def _deserialize_list(text: str) -> list[str] | str:
    """Return the items of a list as JSON, Python or NumPy writes it, or its content if the items are not quoted."""
    content = text[1:-1].strip()
    if re.fullmatch(r"[\s,]*", _STRING_LITERAL_PATTERN.sub("", content)):
        with suppress(SyntaxError, ValueError):
            return [ast.literal_eval(literal) for literal in _STRING_LITERAL_PATTERN.findall(content)]
    if re.fullmatch(r"[-\d.\s,]+", content):
        return [number.rstrip(".") for number in re.findall(r"[-\d.]+", content)]
    # Parentheses, or brackets that do not enclose the entire cell, are part of the labels.
    is_enclosed = text[0] == "[" and "]" not in content
    if text[0] == "{" and ":" in content:
        raise ValueError(f"expected a list of labels, got {text[:60]}. Check task.label.")
    return content if is_enclosed else text


def _detect_separator(strings: set[str], known_labels: Collection[str]) -> re.Pattern[str] | None:
    """Return the separator of `strings`. A space is one only if most phrases consist of words that occur elsewhere."""
    for pattern in SEPARATOR_PATTERNS:
        if any(map(pattern.search, strings)):
            return pattern
    word_counts = Counter(word for string in strings for word in set(string.split()))
    word_counts.update(list(known_labels))
    phrases = [words for string in strings if len(words := string.split()) > 1]
    list_count = sum(all(word_counts[word] > 1 or word.isdigit() for word in words) for words in phrases)
    return _SPACE_PATTERN if 2 * list_count > len(phrases) else None


def _are_multi_hot_vectors(label_lists: list[list[str]], min_length: int) -> bool:
    lengths = set(map(len, label_lists))
    values = {value for labels in label_lists for value in labels}
    if len(lengths) != 1 or min(lengths) < min_length:
        return False
    return all(parse_binary_value(value) is not None for value in values)
