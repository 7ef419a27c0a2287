"""Text files whose labels are within each line: fastText's `__label__NAME`, and Financial PhraseBank's `TEXT@NAME`."""

import csv
import re
from collections.abc import Callable
from typing import Any, Literal

from bertmill.data.files.discovery import get_content_suffix
from bertmill.data.files.formats import TABLE_SUFFIXES, FileSample

LineParser = Callable[[str], dict[str, Any]]

# fastText's own examples put a comma between the label and the text.
_FASTTEXT_LABEL_PATTERN = re.compile(r"(?<!\S)__label__([^\s,;|]+)(?:\s+,)?(?:\s+|$)")
_SUFFIX_LABEL_PATTERN = re.compile(r"(.+)@([\w-]+)\s*")
_MIN_SUFFIX_LINE_FRACTION = 0.9
_MIN_LINES_PER_SUFFIX_LABEL = 3


def detect_line_parser(sample: FileSample, prefers_inline_labels: bool = False) -> LineParser | None:
    """Return the function that converts a line of the file to a record, or None if it has no inline labels.

    A table with one `__label__NAME` in a column of its own remains a table, unless `prefers_inline_labels` is True.
    """
    lines = [line for line in (sample.lines if sample.is_complete else sample.lines[:-1]) if line.strip()]
    fasttext_lines = list(filter(_is_fasttext_line, lines))
    if fasttext_lines and prefers_inline_labels:
        return _parse_fasttext_line
    if 2 * len(fasttext_lines) > len(lines):
        return None if _has_label_column(fasttext_lines) else _parse_fasttext_line
    return _parse_suffixed_line if _has_suffix_labels(sample, lines, prefers_inline_labels) else None


def _is_fasttext_line(line: str) -> bool:
    """Return True if `line` has labels, and each is delimited by whitespace instead of a table's quotes or commas."""
    return 0 < line.count("__label__") == len(_FASTTEXT_LABEL_PATTERN.findall(line))


def _parse_fasttext_line(line: str) -> dict[str, Any]:
    labels = list(dict.fromkeys(_FASTTEXT_LABEL_PATTERN.findall(line)))
    label = labels if len(labels) > 1 else next(iter(labels), None)
    return {"text": _FASTTEXT_LABEL_PATTERN.sub("", line), "label": label}


def _parse_suffixed_line(line: str) -> dict[str, Any]:
    match = _SUFFIX_LABEL_PATTERN.fullmatch(line)
    return {"text": match[1], "label": match[2]} if match else {"text": line, "label": None}


def _has_label_column(lines: list[str]) -> bool:
    """Return True if a delimiter splits `lines` into equally many fields, of which one is a single label."""
    for delimiter in "\t;,|":
        if not all(delimiter in line for line in lines):
            continue
        quoting: Literal[0, 3] = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        try:
            rows = list(csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True))
        except csv.Error:
            continue
        has_labels = all(any(_FASTTEXT_LABEL_PATTERN.fullmatch(field) for field in fields) for fields in rows)
        if has_labels and len(set(map(len, rows))) == 1:
            return True
    return False


def _has_suffix_labels(sample: FileSample, lines: list[str], prefers_inline_labels: bool) -> bool:
    """Return True if `lines` end in recurring labels. A mention such as "thanks @ada" has a space before the "@"."""
    if get_content_suffix(sample.file.path) in TABLE_SUFFIXES or sample.has_columns(min_row_count=2):
        return False
    labels = [match[2] for line in lines if (match := _SUFFIX_LABEL_PATTERN.fullmatch(line)) and match[1][-1] != " "]
    if len(labels) <= _MIN_SUFFIX_LINE_FRACTION * len(lines):
        return False
    return prefers_inline_labels or _MIN_LINES_PER_SUFFIX_LABEL * len(set(labels)) <= len(labels)
