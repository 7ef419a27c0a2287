"""Reads the files of `corpus.decontaminate`. Every string in them is a text, so no column has to be named."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

from bertmill.data.corpus.cleaning.contamination import ContaminationFilter, split_passages
from bertmill.data.files.conll import is_conll, read_conll_records
from bertmill.data.files.delimited import read_delimited_records
from bertmill.data.files.discovery import FileInfo, get_content_suffix
from bertmill.data.files.formats import COLUMNAR_SUFFIXES, TABLE_SUFFIXES, FileSample, check_supported_format
from bertmill.data.files.header import COMMON_COLUMN_NAMES
from bertmill.data.files.records import (
    read_columnar_records,
    read_json_lines_records,
    read_json_root,
)
from bertmill.data.files.text import TextFile, add_record_context
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)

# Each worker holds the passages in about 300 MB. They cover about 20 MB of text.
_MAX_PASSAGE_COUNT = 1_000_000
# These hold names such as "the European Convention on Human Rights", which unrelated documents also have.
_IGNORED_FIELDS = ("answer", "answers", "plausible_answers", "label", "category")


@lru_cache(maxsize=1)
def load_contamination_filter(files: tuple[FileInfo, ...]) -> ContaminationFilter:
    passages: dict[bytes, None] = {}
    for file in files:
        for text in chain.from_iterable(map(_iter_strings, _read_records(file))):
            passages.update(dict.fromkeys(split_passages(text)))
            if len(passages) > _MAX_PASSAGE_COUNT:
                raise UserError(
                    f"corpus.decontaminate has more than the limit of about 20 MB of text, at {file.path}. "
                    "Name only the dev and test files."
                )
    return ContaminationFilter(passages)


def log_coverage(file: FileInfo) -> None:
    """Log how many records of `file` have a text that is long enough to be searched for."""
    is_searched = [any(map(split_passages, _iter_strings(record))) for record in _read_records(file)]
    level = logging.INFO if 2 * sum(is_searched) > len(is_searched) else logging.WARNING
    logger.log(
        level,
        f"corpus.decontaminate: {sum(is_searched):,} of {len(is_searched):,} records of {file.path} have a text that "
        "is long enough to search for.",
    )


def _read_records(file: FileInfo) -> Iterator[Any]:
    if get_content_suffix(file.path) in COLUMNAR_SUFFIXES:
        with add_record_context(file.path, "row"):
            yield from (record for _, record in read_columnar_records(file.path))
        return
    check_supported_format(file.path)
    text_file = TextFile.open(file.path, encoding=None)
    with text_file.add_line_context():
        yield from _read_text_records(text_file)


def _read_text_records(file: TextFile) -> Iterator[Any]:
    sample = FileSample.from_file(file)
    lines = file.iter_lines()
    if sample.json_format == "JSON":
        root = read_json_root(file)
        return iter([root]) if isinstance(root, dict) else (record for _, record in root)
    if sample.json_format:
        return (record for _, record in read_json_lines_records(lines))
    if is_conll(sample, is_labeled=False, needs_label=False):
        records = (record for _, record in read_conll_records(lines, (), Counter()))
        return (record.get("form") or record["1"] for record in records)
    if get_content_suffix(file.path) in TABLE_SUFFIXES or sample.has_columns(min_row_count=2):
        # A column number makes an ambiguous first row data.
        return (
            record
            for _, record in read_delimited_records(lines, COMMON_COLUMN_NAMES, Counter(), configured_columns=["1"])
        )
    return filter(str.strip, lines)


def _iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings in `value` at any depth. A list of strings may be tokens, so it is also joined."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for name, item in value.items():
            # In SQuAD, the title is that of an article.
            if name.lower() not in _IGNORED_FIELDS and not (name == "title" and "paragraphs" in value):
                yield from _iter_strings(item)
    elif isinstance(value, list):
        if all(isinstance(item, str) for item in value):
            yield " ".join(value)
        for item in value:
            yield from _iter_strings(item)
