"""The CoNLL and CoNLL-U formats, which have one line per word and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, groupby, islice

from bertmill.data.files.discovery import get_content_suffix
from bertmill.data.files.formats import FileSample
from bertmill.data.files.records import Records
from bertmill.data.files.text import ParseError

# A line number, and the fields of that line.
_NumberedRow = tuple[int, list[str]]

_CONLL_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2", ".bmes")
_CONLLU_COLUMNS = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COMMENT_PATTERN = re.compile(r"# [^\t=]*=|# new(doc|par)\b|-DOCSTART-")
# Matches the CoNLL-U id of a multiword token (1-2) or of an empty node (1.1), which stands for an elided word.
_NON_WORD_ID_PATTERN = re.compile(r"\d+[-.]\d+")
_SAMPLE_LINE_COUNT = 1000
_HEADER_SEARCH_LINE_COUNT = 10


def is_conll(sample: FileSample, is_labeled: bool, needs_label: bool) -> bool:
    """Return True if `sample` comes from a CoNLL file.

    The alternatives are a table with one sentence per row and, unless `needs_label` is True, one sentence per line.
    `is_labeled` is False for the input of `predict`.
    """
    suffix = get_content_suffix(sample.file.path)
    if suffix in _CONLL_SUFFIXES:
        return True
    lines = [line for line in sample.lines if line.strip() and not _COMMENT_PATTERN.match(line)]
    if suffix == ".csv" or sum(map(_is_sentence_row, lines)) > len(lines) / 2:
        return False
    if needs_label:
        return True

    block_count = sum(is_block for is_block, _ in groupby(sample.lines, key=lambda line: bool(line.strip())))
    has_sentence_blocks = 1 < block_count < len(lines)
    if is_labeled:
        return has_sentence_blocks or all("\t" in line for line in lines)

    rows = [_split_fields(line) for line in lines]
    width_counts = Counter(map(len, rows))
    tags = {fields[-1] for fields in rows}
    min_row_count = 0.9 * len(rows)
    has_uniform_width = max(width_counts.values(), default=0) > min_row_count
    has_few_tags = 3 * len(tags) < min_row_count
    return has_sentence_blocks and has_uniform_width and has_few_tags and 1 not in width_counts


def read_conll_records(
    lines: Iterator[str], candidate_column_names: Collection[str], counters: Counter[str]
) -> Records:
    """Yield the first line number and a record for each sentence in `lines`. A record has a list for each column."""
    rows = _iter_rows(lines, counters)
    sample_rows = list(islice(rows, _SAMPLE_LINE_COUNT))
    nonblank_rows = [fields for _, fields in sample_rows if fields]
    if not nonblank_rows:
        return

    column_count, _ = Counter(map(len, nonblank_rows)).most_common(1)[0]
    header_index = _find_header_index(sample_rows, column_count, candidate_column_names)
    if header_index is not None:
        counters["rows_above_a_header"] += sum(bool(fields) for _, fields in sample_rows[:header_index])
        _, column_names = sample_rows[header_index]
        sample_rows = sample_rows[header_index + 1 :]
    elif column_count == len(_CONLLU_COLUMNS) and nonblank_rows[-1][0][:1].isdigit():
        column_names = _CONLLU_COLUMNS
    else:
        column_names = [str(position) for position in range(1, column_count + 1)]

    for is_sentence, sentence_rows in groupby(chain(sample_rows, rows), key=lambda row: bool(row[1])):
        if is_sentence and (word_rows := list(_iter_word_rows(sentence_rows, column_names, counters))):
            first_line_number, _ = word_rows[0]
            record = {name: [fields[index] for _, fields in word_rows] for index, name in enumerate(column_names)}
            yield first_line_number, record


def _iter_rows(lines: Iterator[str], counters: Counter[str]) -> Iterator[_NumberedRow]:
    for line_number, line in enumerate(lines, 1):
        if _COMMENT_PATTERN.match(line):
            counters["comment_lines"] += 1
        else:
            yield line_number, _split_fields(line)


def _is_sentence_row(line: str) -> bool:
    """Return True if `line` is tab-separated and its last field has several space-separated items."""
    _, _, last_field = line.strip().rpartition("\t")
    return "\t" in line and " " in last_field


def _find_header_index(
    rows: list[_NumberedRow], column_count: int, candidate_column_names: Collection[str]
) -> int | None:
    """Return the index of the first of `rows` that starts and ends with one of `candidate_column_names`, or None."""
    if column_count < 2:
        return None
    for index, (_, fields) in enumerate(rows[:_HEADER_SEARCH_LINE_COUNT]):
        if len(fields) != column_count:
            continue
        if fields[0].lower() in candidate_column_names and fields[-1].lower() in candidate_column_names:
            return index
    return None


def _iter_word_rows(
    sentence_rows: Iterator[_NumberedRow], column_names: list[str], counters: Counter[str]
) -> Iterator[_NumberedRow]:
    """Yield the `sentence_rows` that are words. Raise ParseError for one with the wrong number of fields."""
    has_started = False
    for line_number, fields in sentence_rows:
        # A word can also start with "#", but its row has a field for every column.
        if not has_started and fields[0].startswith("#") and len(fields) != len(column_names):
            counters["comment_lines"] += 1
            continue
        has_started = True
        if column_names is _CONLLU_COLUMNS and _NON_WORD_ID_PATTERN.fullmatch(fields[0]):
            counters["multiword_tokens_and_empty_nodes"] += 1
            continue
        if len(fields) != len(column_names):
            raise ParseError(
                line_number, f"expected {len(column_names)} fields as for the other words, got {len(fields)}."
            )
        counters["blank_words"] += not fields[0]
        yield line_number, fields


def _split_fields(line: str) -> list[str]:
    """Return the fields of `line`. A blank line has none, even if it contains a tab."""
    if not line.strip():
        return []
    if "\t" in line:
        return [field.strip() for field in line.rstrip().split("\t")]
    fields = [field.strip() for field in line.rstrip().split(" ") if field]
    # The word itself may be a space, as in Chinese text that is split into characters.
    if line.startswith(" ") and len(fields) == 1:
        return ["", *fields]
    return fields
