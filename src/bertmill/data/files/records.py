"""Streaming readers for record formats: JSON Lines, JSON, Parquet and Arrow."""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from bertmill.data.files.discovery import get_content_suffix
from bertmill.data.files.formats import ARROW_SUFFIXES
from bertmill.data.files.nesting import NestingChecker, check_nesting
from bertmill.data.files.text import MAX_LINE_CHARACTERS, ParseError, TextFile, add_file_context
from bertmill.runtime.errors import UserError

# Each record comes with its 1-based line, record or row number.
Records = Iterator[tuple[int, dict[str, Any]]]

_ROW_BATCH_SIZE = 256
_PARQUET_BUFFER_BYTES = 2**20
_ARROW_FILE_MAGIC = b"ARROW1"


def read_json_lines_records(lines: Iterable[str]) -> Records:
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        check_nesting(line)
        try:
            yield line_number, _convert_to_record(json.loads(line, strict=False))
        except json.JSONDecodeError as error:
            raise ParseError(
                line_number, f"not valid JSON ({error.msg}). Each line must be one complete object."
            ) from None


def read_json_records(file: TextFile, candidate_column_names: Collection[str]) -> Records:
    """Yield the records of a JSON `file` that holds an array, an object of arrays, or a single record.

    An object with a key in `candidate_column_names` is read as a column-oriented table or as a single record.
    """
    root = read_json_root(file)
    if not isinstance(root, dict):
        yield from root
        return
    matching_names = [name for name in root if name.lower() in candidate_column_names]
    if matching_names and not is_record_list(root.get("data")):
        rows = _transpose_columns(root, matching_names, file.path)
    else:
        arrays = [value for value in root.values() if isinstance(value, list)]
        rows = [item for array in arrays if len(root) == 1 or is_record_list(array) for item in array]
    yield from enumerate_records(rows or [root])


def read_json_root(file: TextFile) -> dict[str, Any] | Records:
    """Return the top-level object of a JSON `file`, loaded into memory, or the streamed records of its array."""
    chunks = file.iter_chunks()
    first_chunk = next(chunks)
    if first_chunk.lstrip().startswith("["):
        return _stream_json_array(chain([first_chunk], chunks))

    max_chunk_count = MAX_LINE_CHARACTERS // len(first_chunk)
    text = first_chunk + "".join(islice(chunks, max_chunk_count))
    if next(chunks, None):
        raise UserError(f"{file.path}: a JSON object must be under {MAX_LINE_CHARACTERS:,} characters. Use JSON Lines.")
    check_nesting(text)
    try:
        return _convert_to_record(json.loads(text, strict=False))
    except json.JSONDecodeError as error:
        raise UserError(f"{file.path}, line {error.lineno:,}: not valid JSON ({error.msg}).") from None


def enumerate_records(items: Iterable[Any]) -> Records:
    """Number `items` from 1. An item that is not an object becomes the field "text" of a record."""
    return enumerate(map(_convert_to_record, items), 1)


def _stream_json_array(chunks: Iterator[str]) -> Records:
    record_number = 0
    # This counts the characters that were read since the last complete record.
    pending_length = 0
    nesting_checker = NestingChecker()

    def encode_chunks() -> Iterator[bytes]:
        nonlocal pending_length
        for first_chunk in chunks:
            # The parser rescans an incomplete string with every chunk, so the chunk size grows with the string.
            extra_chunk_count = pending_length // max(len(first_chunk), 1)
            chunk = first_chunk + "".join(islice(chunks, extra_chunk_count))
            pending_length += len(chunk)
            if pending_length > MAX_LINE_CHARACTERS:
                raise ParseError(record_number + 1, f"a record must be under {MAX_LINE_CHARACTERS:,} characters.")
            encoded_chunk = chunk.encode()
            nesting_checker.check_chunk(encoded_chunk)
            yield encoded_chunk

    try:
        items = ijson.items(ijson.from_iter(encode_chunks()), "item")
        for record_number, item in enumerate(items, 1):
            pending_length = 0
            yield record_number, _convert_to_record(item)
    except ijson.JSONError:
        raise ParseError(
            record_number + 1, "not valid JSON. Check for a truncated file, or a misplaced comma or quote."
        ) from None


def is_record_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _transpose_columns(table: dict[str, Any], matching_names: list[str], path: Path) -> list[Any]:
    """Return the rows of a column-oriented `table`, as `datasets` and pandas write it, or none if it is one record.

    The columns in `matching_names` determine the row count. Other columns of a different length are dropped.
    """
    if any(isinstance(value, str) for value in table.values()):
        return []
    columns = {}
    for name, values in table.items():
        if isinstance(values, dict):
            columns[name] = list(values.values())
        elif isinstance(values, list):
            columns[name] = values

    lengths = {name: len(columns[name]) for name in matching_names if name in columns}
    if len(set(lengths.values())) > 1:
        description = ", ".join(f"“{name}” has {length:,}" for name, length in lengths.items())
        raise UserError(f"{path}: all columns must have the same number of values, but {description}.")
    columns = {name: values for name, values in columns.items() if len(values) in lengths.values()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _convert_to_record(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {"text": value}


def read_row_group_sizes(path: Path) -> list[int]:
    """Return the uncompressed size in bytes of each row group in the Parquet file at `path`."""
    with add_file_context(path):
        metadata = pq.read_metadata(path)
    return [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]


def read_schema_metadata(path: Path) -> dict[bytes, bytes]:
    """Return the key-value metadata of the Parquet or Arrow file at `path`."""
    with add_file_context(path), pa.OSFile(str(path)) as source:
        is_parquet = path.suffix.lower() == ".parquet"
        schema = pq.read_schema(source) if is_parquet else _open_arrow_reader(source).schema
    return schema.metadata or {}


def read_columnar_records(path: Path) -> Records:
    """Return the records of the Parquet or Arrow file at `path`, whose suffix selects the reader."""
    return read_arrow_records(path) if get_content_suffix(path) in ARROW_SUFFIXES else read_parquet_records(path)


def read_parquet_records(path: Path, row_groups: range | None = None) -> Records:
    """Yield the records in `row_groups`, or in the entire file. Row numbers count from the start of the file."""
    with add_file_context(path), pq.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
        first_row_group = row_groups.start if row_groups else 0
        row_offset = sum(file.metadata.row_group(index).num_rows for index in range(first_row_group))
        batches = file.iter_batches(_ROW_BATCH_SIZE, row_groups, use_threads=False)
        yield from _enumerate_rows(batches, row_offset)


def read_arrow_records(path: Path) -> Records:
    """Yield the records at `path`, in the Arrow IPC file format (Feather) or the stream format of `datasets`."""
    with add_file_context(path), pa.OSFile(str(path)) as source:
        reader = _open_arrow_reader(source)
        is_stream = isinstance(reader, pa.RecordBatchReader)
        batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
        yield from _enumerate_rows(batches)


def _open_arrow_reader(source: pa.OSFile) -> Any:
    is_file_format = source.read(len(_ARROW_FILE_MAGIC)) == _ARROW_FILE_MAGIC
    source.seek(0)
    return pa.ipc.open_file(source) if is_file_format else pa.ipc.open_stream(source)


def _enumerate_rows(batches: Iterable[pa.RecordBatch], row_offset: int = 0) -> Records:
    slices = (
        batch.slice(start, _ROW_BATCH_SIZE) for batch in batches for start in range(0, len(batch), _ROW_BATCH_SIZE)
    )
    rows = chain.from_iterable(batch_slice.to_pylist() for batch_slice in slices)
    return enumerate(rows, row_offset + 1)
