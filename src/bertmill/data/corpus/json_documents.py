"""Reads the documents of a JSON file. If its top level is an object, one of the fields has to be selected first."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertmill.data.corpus.columns import (
    METADATA_COLUMN_NAMES,
    SAMPLE_RECORD_COUNT,
    SIGNIFICANT_FRACTION,
    TEXT_COLUMN_NAMES,
    TITLE_COLUMN_NAMES,
    TextExtractor,
    count_prose_bytes,
    find_column,
    format_ambiguity_message,
)
from bertmill.data.files.records import enumerate_records, is_record_list, read_json_root
from bertmill.data.files.text import TextFile, add_record_context
from bertmill.runtime.errors import UserError


def read_json_documents(file: TextFile, extractor: TextExtractor, counters: Counter[str]) -> Iterator[str]:
    """Yield the documents in `file`, and count the items of the lists that are not read in `counters`."""
    with add_record_context(file.path, "record"):
        root = read_json_root(file)
        if isinstance(root, dict):
            root = enumerate_records(_split_object(root, extractor, counters, file.path))
        yield from extractor.extract_texts(root, counters)


def _split_object(root: dict[str, Any], extractor: TextExtractor, counters: Counter[str], path: Path) -> list[Any]:
    """Return the records in `root`: those of its record lists, the rows of its columns, or `root` itself."""
    configured_names = extractor.corpus.text_columns
    if root and all(isinstance(value, dict) for value in root.values()):
        return _split_mappings(root, configured_names)
    if configured_names:
        field_names = _find_configured_fields(root, configured_names)
    else:
        selected_name = _select_field(root, path)
        field_names = [] if selected_name is None else [selected_name]

    lists = {name: value for name, value in root.items() if isinstance(value, list)}
    record_lists = {name: value for name, value in lists.items() if is_record_list(value)}
    selects_record_lists = bool(record_lists) and all(name in record_lists for name in field_names)
    if selects_record_lists and configured_names and field_names:
        # Each name starts with that of a list. The rest names a column of its records, or else that is detected.
        pairs = zip(field_names, configured_names, strict=True)
        inner_names = [name[len(field_name.strip()) + 1 :] for field_name, name in pairs]
        extractor.corpus = replace(extractor.corpus, text_column=list(filter(None, inner_names)) or None)
        record_lists = {name: record_lists[name] for name in field_names}

    row_counts = {len(lists[name]) if name in lists else None for name in field_names}
    if selects_record_lists:
        used_lists = record_lists
        records = [item for items in record_lists.values() for item in items]
    elif len(row_counts) == 1 and None not in row_counts and not _has_title(root):
        used_lists = {name: items for name, items in lists.items() if len(items) in row_counts}
        records = [dict(zip(used_lists, row, strict=True)) for row in zip(*used_lists.values(), strict=True)]
    else:
        used_lists = {name: items for name, items in lists.items() if name in field_names}
        records = [root]
    counters["items_of_other_json_lists"] += sum(len(lists[name]) for name in lists.keys() - used_lists.keys())
    return records


def _find_configured_fields(root: dict[str, Any], configured_names: list[str]) -> list[str]:
    """Return the field of `root` that each of `configured_names` names or starts with, or none if one is missing."""
    field_names = []
    for name in configured_names:
        prefixes = [name.rsplit(".", key_count)[0] for key_count in range(name.count(".") + 1)]
        if (field_name := find_column(root, prefixes)) is None:
            return []
        field_names.append(field_name)
    return field_names


def _select_field(root: dict[str, Any], path: Path) -> str | None:
    """Return the field of `root` with the most prose, or raise a UserError if another has a significant amount."""
    columns = {name: value if isinstance(value, list) else [value] for name, value in root.items()}
    sizes = Counter({name: _estimate_prose_bytes(values) for name, values in columns.items()})
    names = [name for name, size in sizes.most_common() if size and name.strip().lower() not in METADATA_COLUMN_NAMES]
    if not names:
        return next(iter(root)) if len(root) == 1 else find_column(root, TEXT_COLUMN_NAMES)

    selected_name = names[0]
    competing_names = [name for name in names[1:] if sizes[name] > SIGNIFICANT_FRACTION * sizes[selected_name]]
    if is_record_list(root[selected_name]):
        # All record lists are read, because they are usually the splits of a dataset.
        competing_names = [name for name in competing_names if not is_record_list(root[name])]
    elif not isinstance(root[selected_name], list):
        # The object is a single record, to which the rules for columns apply.
        return selected_name
    if competing_names:
        candidate_names = [selected_name, *competing_names]
        can_join = all(isinstance(item, str) for name in candidate_names for item in columns[name])
        raise UserError(f"{path}: {format_ambiguity_message(columns, candidate_names, can_join)}")
    return selected_name


def _estimate_prose_bytes(values: list[Any]) -> int:
    sample = values[:SAMPLE_RECORD_COUNT]
    return count_prose_bytes(sample) * len(values) // max(len(sample), 1)


def _has_title(root: dict[str, Any]) -> bool:
    title_name = find_column(root, TITLE_COLUMN_NAMES)
    return title_name is not None and isinstance(root[title_name], str)


def _split_mappings(root: dict[str, dict[str, Any]], configured_names: list[str]) -> list[Any]:
    """Return the records of an object of objects: a map from IDs to records, a pandas table, or a single record."""
    row_keys = dict.fromkeys(key for mapping in root.values() for key in mapping)
    if find_column(root, configured_names or TEXT_COLUMN_NAMES) is None and not all(map(str.isdigit, row_keys)):
        return [root] if _find_configured_fields(root, configured_names) else list(root.values())
    rows: dict[str, dict[str, Any]] = {key: {} for key in row_keys}
    for name, column in root.items():
        for key, value in column.items():
            rows[key][name] = value
    return list(rows.values())
