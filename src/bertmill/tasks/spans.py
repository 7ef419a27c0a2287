"""Entities as character offsets into a raw text, and their conversion to words with BIO tags.

A cell is either `{TYPE: {TEXT: [[START, END], ...]}}` as in CLUENER, or a list of objects or of `[START, END, TYPE]`.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from bertmill.config.schema import TaskConfig
from bertmill.data.files.records import Records
from bertmill.data.files.text import ParseError
from bertmill.runtime.errors import UserError
from bertmill.tasks.labels import parse_label
from bertmill.tasks.table import Table

_TEXT_COLUMNS = ("text", "sentence", "content")
# The names of each field of a span object, in order of priority.
_START_KEYS = ("start", "start_idx", "start_offset", "start_pos", "start_char", "begin")
_END_KEYS = ("end", "end_idx", "end_offset", "end_pos", "end_char")
_TYPE_KEYS = ("label", "type", "entity_type", "entity_group", "tag", "labels", "entity")
_TEXT_KEYS = ("text", "entity_text", "mention", "word", "entity")
_SERIALIZED_CELL_PATTERN = re.compile(r"\s*(\{|\[\s*[][{])")


class Span(NamedTuple):
    start: int
    end: int  # It is exclusive after `verify_spans`.
    type: str
    text: str | None = None  # The entity's text, if the file has it.


def convert_span_column(table: Table, task_config: TaskConfig, tag_aliases: Collection[str]) -> Table:
    """Return `table` with a tuple of spans in each cell of its span column, if it has one and no column of tags."""
    numbered_records = table.load_records()
    records = [record for _, record in numbered_records]
    span_column = _find_span_column(table.name, records, task_config.label, tag_aliases)
    if not span_column:
        return replace(table, records=iter(numbered_records))

    def iter_records() -> Records:
        for record_number, record in numbered_records:
            try:
                yield record_number, record | {span_column: _parse_spans(record.get(span_column))}
            except ValueError as error:
                raise ParseError(record_number, str(error)) from None

    # The offsets refer to the raw text, even if a column of tokens is beside it.
    text_columns = [name for name in _TEXT_COLUMNS if isinstance(records[0].get(name), str)]
    text_column = text_columns[0] if text_columns and not task_config.text else None
    return replace(table, records=iter_records(), text_column=text_column, label_column=span_column)


def verify_spans(text: str, spans: Sequence[Span]) -> tuple[Span, ...]:
    """Return the distinct `spans` with exclusive ends and without surrounding whitespace.

    An end is inclusive if only then the span equals its entity text. Raise ValueError if a span does not fit `text`.
    """
    verified_spans = []
    for span in spans:
        start = span.start
        end = span.end
        if span.text is not None and text[start:end] != span.text:
            end += 1
            if text[start:end] != span.text:
                raise ValueError(
                    f"the offsets {span.start} to {span.end} select “{text[start : span.end][:40]}”, but the entity is "
                    f"“{span.text[:40]}”. Offsets must count Unicode characters from 0."
                )
        entity_text = text[start:end]
        if start < 0 or end > len(text) or not entity_text.strip():
            raise ValueError(
                f"the offsets {span.start} to {span.end} select no entity in a text of {len(text):,} characters. "
                "If a span does not include its text, its end must be exclusive."
            )
        start += len(entity_text) - len(entity_text.lstrip())
        verified_spans.append(span._replace(start=start, end=start + len(entity_text.strip())))
    return tuple(dict.fromkeys(verified_spans))


def locate_words(text: str, words: Sequence[str]) -> list[tuple[int, int]]:
    """Return the start and end offsets of `words`, which occur in `text` in this order."""
    offsets = []
    end = 0
    for word in words:
        start = text.index(word, end)
        end = start + len(word)
        offsets.append((start, end))
    return offsets


def tag_words(
    text: str, words: Sequence[str], spans: Sequence[Span], counters: Counter[str]
) -> tuple[list[str], list[str]]:
    """Return the `words` of `text`, further split at the boundaries of `spans`, and their BIO tags."""
    character_tags = ["O"] * len(text)
    inner_offsets = get_inner_offsets(text, words)
    boundaries = set()
    # A word has one tag, so of overlapping spans the longest is kept.
    for span in sorted(spans, key=lambda span: (span.start - span.end, span.start, span.type)):
        if set(character_tags[span.start : span.end]) != {"O"}:
            counters["overlapping_entities_left_out"] += 1
            continue
        character_tags[span.start : span.end] = [f"B-{span.type}"] + [f"I-{span.type}"] * (span.end - span.start - 1)
        span_boundaries = inner_offsets & {span.start, span.end}
        counters["entities_that_split_a_word"] += bool(span_boundaries)
        boundaries |= span_boundaries

    offsets: list[tuple[int, int]] = []
    for start, end in locate_words(text, words):
        offsets += pairwise([start, *sorted(boundaries.intersection(range(start, end))), end])
    return [text[start:end] for start, end in offsets], [character_tags[start] for start, _ in offsets]


def get_inner_offsets(text: str, words: Sequence[str]) -> set[int]:
    """Return the offsets in `text` that are between two characters of one of its `words`."""
    return {offset for start, end in locate_words(text, words) for offset in range(start + 1, end)}


def _find_span_column(
    table_name: str, records: list[dict[str, Any]], configured_name: str | None, tag_aliases: Collection[str]
) -> str | None:
    names = list(dict.fromkeys(name for record in records for name, cell in record.items() if _has_spans(cell)))
    if not names:
        return None
    if configured_name:
        names_by_position = {str(position): name for position, name in enumerate(records[0], 1)}
        selected_name = names_by_position.get(configured_name, configured_name).strip().lower()
        return next((name for name in names if name.strip().lower() == selected_name), None)
    for name, cell in records[0].items():
        if name not in names and name.strip().lower() in tag_aliases and cell and not _is_structured(cell):
            return None
    if len(names) > 1:
        raise UserError(f"{table_name}: several columns have spans. Set task.label to one of: {', '.join(names)}.")
    return names[0]


def _has_spans(cell: Any) -> bool:
    if _is_structured(cell):
        with suppress(ValueError):
            return bool(_parse_spans(cell))
    return False


def _is_structured(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_SERIALIZED_CELL_PATTERN.match(cell))
    return isinstance(cell, dict) or (isinstance(cell, list) and bool(cell) and isinstance(cell[0], list | dict))


def _parse_spans(cell: Any) -> tuple[Span, ...] | None:
    """Return the spans in `cell`, which may be JSON in a string, or None if it is missing."""
    if cell is None or (isinstance(cell, str) and not cell.strip()):
        return None
    try:
        return tuple(_iter_spans(json.loads(cell) if isinstance(cell, str) else cell))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(
            f"expected entity spans, each with a start, an end and a type, got {str(cell)[:80]}."
        ) from None


def _iter_spans(cell: Any) -> Iterator[Span]:
    if isinstance(cell, dict):
        # Parquet stores the keys of all rows in each row, with null values.
        for entity_type, offsets_by_text in cell.items():
            for entity_text, offset_pairs in (offsets_by_text or {}).items():
                for start, end in offset_pairs or ():
                    yield _build_span(start, end, entity_type, entity_text)
        return
    for item in cell:
        yield _parse_span_object(item) if isinstance(item, dict) else _build_span(*item)


def _parse_span_object(item: dict[str, Any]) -> Span:
    def find_key(keys: Sequence[str]) -> str:
        return next((key for key in keys if item.get(key) is not None), "")

    type_key = find_key(_TYPE_KEYS)
    text_key = find_key([key for key in _TEXT_KEYS if key != type_key])
    # Label Studio has a list with one type.
    (entity_type,) = item[type_key] if isinstance(item[type_key], list) else [item[type_key]]
    return _build_span(item[find_key(_START_KEYS)], item[find_key(_END_KEYS)], entity_type, item.get(text_key))


def _build_span(start: Any, end: Any, entity_type: Any, entity_text: Any = None) -> Span:
    label = parse_label(entity_type)
    if label is None:
        raise ValueError("The entity type is empty.")
    start, end = (int(str(parse_label(offset))) for offset in (start, end))
    return Span(start, end, label, None if entity_text is None else str(entity_text))
