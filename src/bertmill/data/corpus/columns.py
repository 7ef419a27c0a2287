"""Selects the text columns in records of any format, and extracts the documents from them."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.fields import FieldPath, collect_fields, format_path, is_string_list, iter_field_values
from bertmill.data.corpus.html import extract_main_text
from bertmill.data.corpus.markup import is_markup
from bertmill.data.corpus.plain_text import split_documents
from bertmill.data.corpus.web_document import WebDocument
from bertmill.data.corpus.wikipedia import clean_wikiextractor_text
from bertmill.data.files.records import Records
from bertmill.data.files.text import ParseError

SAMPLE_RECORD_COUNT = 100
TEXT_COLUMN_NAMES = ("text", "content", "body", "document", "正文", "内容")
TITLE_COLUMN_NAMES = ("title", "headline", "标题")
METADATA_COLUMN_NAMES = (*TITLE_COLUMN_NAMES, "meta", "metadata")
# A column is significant if it has more than this fraction of the selected column's prose.
SIGNIFICANT_FRACTION = 0.1

# A column with no more bytes of prose per record than this may hold names or labels.
_MAX_LABEL_BYTES = 30
# Matches IDs, file names, URLs, numbers and timestamps.
_NON_PROSE_VALUE = re.compile(r"[!-~]*|https?://\S+|[\W\d]+")
_MAX_LISTED_COLUMNS = 12
_EXCERPT_LENGTH = 40
# Matches a name that needs no quotes in a list on the command line.
_UNQUOTED_NAME = re.compile(r"[\w.-]+")

_Fields = Mapping[FieldPath, Sequence[Any]]


class TextExtractor:
    """Extracts the documents from the records of one file or shard, and remembers which columns it reads."""

    def __init__(self, corpus: CorpusConfig) -> None:
        self.corpus = corpus
        self._text_paths: list[FieldPath] = []
        self._html_paths: set[FieldPath] = set()

    def select_column(self, records: Records) -> None:
        """Select the text columns from the first `records`, or raise a ParseError if several choices are plausible."""
        sample = list(islice(records, SAMPLE_RECORD_COUNT))
        if not sample:
            return
        fields = collect_fields(record for _, record in sample)
        try:
            configured_paths = [_find_configured_path(fields, name) for name in self.corpus.text_columns]
            self._text_paths = list(dict.fromkeys(configured_paths)) or [_detect_text_path(fields, len(sample))]
        except ValueError as error:
            raise ParseError(sample[0][0], str(error)) from None
        if self.corpus.layout != "lines":
            self._html_paths = {path for path in self._text_paths if _is_html_field(fields[path])}

    def extract_texts(self, records: Records, counters: Counter[str]) -> Iterator[str]:
        """Return an iterator over the documents in `records`: one per record, unless `corpus.layout` is "file"."""
        texts = self._iter_texts(records, counters)
        if self.corpus.layout == "file":
            texts = split_documents(_drop_empty_texts(texts, counters), "file")
        # The columns may be selected only when the first record is read.
        return (WebDocument(text) if self._html_paths else text for text in texts)

    def describe_format(self, format_name: str) -> str:
        """Return `format_name` with the columns that were read, for the summary and the manifest."""
        if not self._text_paths:
            return format_name
        noun = "columns" if len(self._text_paths) > 1 else "column"
        names = [f"“{format_path(path)}”{' as HTML' if path in self._html_paths else ''}" for path in self._text_paths]
        layout_note = ", rows joined" if self.corpus.layout == "file" else ""
        return f"{format_name} ({noun} {', '.join(names)}{layout_note})"

    def _iter_texts(self, records: Records, counters: Counter[str]) -> Iterator[str]:
        sample = list(islice(records, SAMPLE_RECORD_COUNT))
        if not self._text_paths:
            self.select_column(iter(sample))
        # A string in the only text column, which is the usual case, needs no traversal.
        is_flat = [len(path) for path in self._text_paths] == [1] and not self._html_paths
        flat_column = self._text_paths[0][0] if is_flat else None
        for record_number, record in chain(sample, records):
            text = None if flat_column is None else record.get(flat_column)
            if not isinstance(text, str) or ("title" in record and _is_wikiextractor_record(record)):
                text = self._join_fields(record, record_number, counters)
            if self.corpus.layout == "wrapped":
                text = "\n".join(split_documents(text.splitlines(), "wrapped"))
            yield text

    def _join_fields(self, record: dict[str, Any], record_number: int, counters: Counter[str]) -> str:
        """Return the values of the text columns in `record` as lines. At least one of the columns must be present."""
        paths = [path for path in self._text_paths if path[0] in record]
        if not paths:
            raise ParseError(record_number, f"missing field “{self._text_paths[0][0]}”, which the other records have.")
        texts = []
        for path in paths:
            text = _read_field(record, path, record_number, counters)
            if path in self._html_paths and "<" in text:
                text = extract_main_text(text)
            elif path != ("title",) and _is_wikiextractor_record(record):
                text = clean_wikiextractor_text(str(record["title"]), text, counters)
            texts.append(text)
        return "\n".join(filter(None, texts))


def get_candidate_column_names(corpus: CorpusConfig) -> Sequence[str]:
    """Return the lowercase column names that identify a header row. A column number in `corpus` is not a name."""
    return [name.lower() for name in corpus.text_columns if not name.isdigit()] or TEXT_COLUMN_NAMES


def find_column(column_names: Collection[str], expected_names: Iterable[str]) -> str | None:
    """Return the column with the first of `expected_names` that occurs, ignoring case and surrounding whitespace."""
    for expected_name in expected_names:
        if expected_name in column_names:
            return expected_name
        for name in column_names:
            if name.strip().lower() == expected_name.lower():
                return name
    return None


def count_prose_bytes(values: Iterable[Any]) -> int:
    """Return the UTF-8 size of the distinct strings in `values` at any depth, except for IDs, URLs and the like.

    Bytes make Chinese comparable with English. A repeated label counts once.
    """
    return sum(len(text.encode(errors="replace")) for text in set(_iter_prose(values)))


def format_ambiguity_message(
    columns: Mapping[str, Sequence[Any]], candidate_names: Sequence[str], can_join: bool = True
) -> str:
    """Return the error message for `candidate_names`, each of which may be the text column of `columns`.

    With `can_join`, the message also offers the list of all candidates, in the order of `columns`.
    """
    listed_names = candidate_names[:_MAX_LISTED_COLUMNS]
    excerpts = "; ".join(f"“{name}” has {_format_excerpt(columns[name])}" for name in listed_names[:3])
    message = (
        f"more than one column may be the text: {excerpts}. Set corpus.text_column to one of: "
        f"{', '.join(listed_names)}."
    )
    if not can_join or len(candidate_names) > _MAX_LISTED_COLUMNS:
        return message
    list_items = [name if _UNQUOTED_NAME.fullmatch(name) else f'"{name}"' for name in columns if name in listed_names]
    override = shlex.quote(f"corpus.text_column=[{','.join(list_items)}]")
    return f"{message} To read them as the lines of one document, set {override}."


def _find_configured_path(fields: _Fields, configured_name: str) -> FieldPath:
    """Return the path that `configured_name` selects: a column's name or number, or else a nested field's name."""
    column_names = list(dict.fromkeys(path[0] for path in fields))
    names_by_number = {str(number): name for number, name in enumerate(column_names, 1)}
    column_name = find_column(column_names, [configured_name])
    if column_name is None:
        column_name = names_by_number.get(configured_name)

    paths_by_name = {format_path(path[:length]): path[:length] for path in fields for length in range(2, len(path) + 1)}
    if column_name is not None:
        path: FieldPath = (column_name,)
    elif (dotted_name := find_column(paths_by_name, [configured_name])) is not None:
        path = paths_by_name[dotted_name]
    else:
        raise ValueError(f"there is no column “{configured_name}”. {_format_column_hint(fields)}")
    if path not in fields:
        raise ValueError(_format_type_message(fields, path, "dict"))
    return path


def _detect_text_path(fields: _Fields, record_count: int) -> FieldPath:
    """Return the path of the text in `fields`, which hold `record_count` records, or raise a ValueError."""
    if not fields:
        raise ValueError(f"the records are empty. {_format_column_hint(fields)}")
    sizes = Counter({path: count_prose_bytes(values) for path, values in fields.items()})
    conventional_column = find_column(dict.fromkeys(path[0] for path in fields), TEXT_COLUMN_NAMES)
    selected_path = next(path for path, _ in sizes.most_common() if conventional_column in (None, path[0]))
    selected_size = sizes[selected_path]
    has_conventional_name = find_column(selected_path[-1:], TEXT_COLUMN_NAMES) is not None
    max_label_size = _MAX_LABEL_BYTES * record_count
    has_prose = selected_size > (max_label_size if len(fields) > 1 else 0)
    if not (has_conventional_name or has_prose):
        raise ValueError(f"cannot detect the text column. {_format_column_hint(fields)}")

    def is_competing_size(size: int) -> bool:
        is_long = size > max_label_size
        is_significant = size > SIGNIFICANT_FRACTION * selected_size
        competes = (is_long and is_significant) if has_conventional_name else (is_long or is_significant)
        return competes or size > selected_size

    other_paths = [path for path, size in sizes.most_common() if size and path != selected_path]
    other_paths = [path for path in other_paths if find_column(path, METADATA_COLUMN_NAMES) is None]
    # The prose of a column may be spread over many small fields, such as sections that are keyed by their headings.
    column_sizes = Counter[str]()
    for path in other_paths:
        column_sizes[path[0]] += sizes[path]
    competing_paths = [path for path in other_paths if is_competing_size(sizes[path])]
    competing_paths = competing_paths or [path for path in other_paths if is_competing_size(column_sizes[path[0]])]
    if competing_paths:
        columns = {format_path(path): values for path, values in fields.items()}
        raise ValueError(format_ambiguity_message(columns, list(map(format_path, [selected_path, *competing_paths]))))
    return selected_path


def _is_html_field(values: Iterable[Any]) -> bool:
    texts = list(filter(None, _iter_strings(values)))
    return 2 * sum(map(is_markup, texts)) > len(texts)


def _is_wikiextractor_record(record: dict[str, Any]) -> bool:
    return "title" in record and "curid=" in str(record.get("url"))


def _read_field(record: dict[str, Any], path: FieldPath, record_number: int, counters: Counter[str]) -> str:
    """Return the strings at `path` in `record` as lines, or raise a ParseError if a value has another type."""
    values = list(iter_field_values(record, path, counters))
    for value in values:
        if not isinstance(value, str):
            raise ParseError(record_number, _format_type_message(collect_fields([record]), path, type(value).__name__))
    return "\n".join(values)


def _format_type_message(fields: _Fields, path: FieldPath, type_name: str) -> str:
    """Return the error message for a value at `path` that is not a string. It offers the fields within, if any."""
    inner_fields = {other_path: values for other_path, values in fields.items() if other_path[: len(path)] == path}
    inner_fields.pop(path, None)
    other_fields = {other_path: values for other_path, values in fields.items() if other_path != path}
    hint = _format_column_hint(inner_fields or other_fields)
    return f"field “{format_path(path)}” is not a string (got {type_name}). {hint}"


def _format_column_hint(fields: _Fields) -> str:
    """Return advice that offers the `fields` with strings, starting with the one that has the most prose."""
    paths = [path for path, values in fields.items() if any(_iter_strings(values))]
    if not paths:
        return "No column contains text."
    paths.sort(key=lambda path: -count_prose_bytes(fields[path]))
    return f"Set corpus.text_column to one of: {', '.join(map(format_path, paths[:_MAX_LISTED_COLUMNS]))}."


def _format_excerpt(values: Sequence[Any]) -> str:
    text = " ".join(next(chain(_iter_prose(values), _iter_strings(values)), "").split())
    return f"“{text[:_EXCERPT_LENGTH]}…”" if len(text) > _EXCERPT_LENGTH else f"“{text}”"


def _iter_strings(values: Iterable[Any]) -> Iterator[str]:
    """Yield the strings in `values` at any depth. A list of strings is one text, so its items are joined."""
    for value in values:
        if isinstance(value, str):
            yield value
        elif is_string_list(value):
            yield " ".join(value)
        elif isinstance(value, list | dict):
            yield from _iter_strings(value.values() if isinstance(value, dict) else value)


def _iter_prose(values: Iterable[Any]) -> Iterator[str]:
    return (text for text in _iter_strings(values) if not _NON_PROSE_VALUE.fullmatch(text.strip()))


def _drop_empty_texts(texts: Iterable[str], counters: Counter[str]) -> Iterator[str]:
    for text in texts:
        if text.strip():
            yield text
        else:
            counters["empty_documents"] += 1
