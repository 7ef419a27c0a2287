"""Lists and reads the nested fields of records.

A field path has one key for each level of objects. Lists add no key: the path continues in each of their items.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

FieldPath = tuple[str, ...]

# A string is equivalent to an object with only this key. Chat formats mix the two forms in a message's content.
_IMPLICIT_KEY = "text"


def format_path(path: FieldPath) -> str:
    """Return the dotted name of `path`, as `corpus.text_column` takes it."""
    return ".".join(path)


def collect_fields(records: Iterable[dict[str, Any]]) -> dict[FieldPath, list[Any]]:
    """Return the values of each innermost field of `records`, in order of occurrence. A list of strings is a value."""
    fields = defaultdict[FieldPath, list[Any]](list)
    for record in records:
        for path, value in _iter_leaves(record, ()):
            fields[path].append(value)

    parent_paths = {path[:length] for path in fields for length in range(1, len(path))}
    for path in [path for path in fields if path in parent_paths]:
        if (*path, _IMPLICIT_KEY) in fields:
            fields[*path, _IMPLICIT_KEY] += fields.pop(path)
        elif not any(fields[path]):
            # Null and an empty list stand for an absent object.
            del fields[path]
    return dict(fields)


def iter_field_values(value: Any, path: FieldPath, counters: Counter[str]) -> Iterator[Any]:
    """Yield the non-empty values at `path` in `value`. Count the items that lack a key of `path` in `counters`."""
    if not value:
        return
    if isinstance(value, list):
        for item in value:
            yield from iter_field_values(item, path, counters)
    elif not path or (isinstance(value, str) and path == (_IMPLICIT_KEY,)):
        yield value
    elif path[0] in (children := _get_children(value)):
        yield from iter_field_values(children[path[0]], path[1:], counters)
    else:
        counters["nested_items_without_the_text_field"] += 1


def is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _iter_leaves(value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Any]]:
    if isinstance(value, list) and not is_string_list(value):
        for item in value:
            yield from _iter_leaves(item, path)
    elif children := _get_children(value):
        for key, child in children.items():
            yield from _iter_leaves(child, (*path, key))
    elif path:
        yield path, value


def _get_children(value: Any) -> dict[str, Any]:
    """Return the fields of `value` by key. pyarrow converts each entry of a map to a tuple of its key and value."""
    if isinstance(value, tuple):
        return {str(value[0]): value[1]}
    return value if isinstance(value, dict) else {}
