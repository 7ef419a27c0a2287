"""Detects the format of a text file from its first lines, because suffixes are often missing or wrong."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

from bertmill.data.files.discovery import get_content_suffix
from bertmill.data.files.text import TextFile
from bertmill.runtime.errors import UserError

ARROW_SUFFIXES = (".arrow", ".feather")
COLUMNAR_SUFFIXES = (".parquet", *ARROW_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv")
_ARCHIVE_SUFFIXES = {".zip", ".tar", ".7z", ".tgz", ".tbz2", ".txz", ".rar"}
_DOCUMENT_SUFFIXES = {".xml", ".html", ".htm", ".pdf", ".doc", ".docx", ".xls", ".xlsx", ".epub", ".rtf"}
_UNSUPPORTED_SUFFIXES = _ARCHIVE_SUFFIXES | _DOCUMENT_SUFFIXES
# Matches the start of an object, a list of objects or a list of strings.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"([^"\\\n]|\\.)*"\s*,\s*"')
_SAMPLE_LINE_COUNT = 1000
_SAMPLE_CHARACTER_COUNT = 200_000


def check_supported_format(path: Path, allowed_suffixes: Collection[str] = ()) -> None:
    """Raise a UserError if `path` is an archive or a formatted document, unless its suffix is in `allowed_suffixes`."""
    suffix = get_content_suffix(path)
    if suffix in _UNSUPPORTED_SUFFIXES and suffix not in allowed_suffixes:
        raise UserError(f"{path}: {suffix} files are not supported. Extract or convert the file, or exclude it.")


@dataclass(frozen=True)
class FileSample:
    """The beginning of a text file."""

    file: TextFile
    text: str

    @classmethod
    def from_file(cls, file: TextFile) -> Self:
        text = ""
        for chunk in file.iter_chunks():
            text += chunk
            if len(text) > _SAMPLE_CHARACTER_COUNT:
                break
        return cls(file, text)

    @cached_property
    def lines(self) -> list[str]:
        """The first lines of the file. The last one may be truncated."""
        return self.text.split("\n")[:_SAMPLE_LINE_COUNT]

    @property
    def is_complete(self) -> bool:
        """Whether the sample covers the entire file."""
        return len(self.text) <= _SAMPLE_CHARACTER_COUNT and len(self.lines) < _SAMPLE_LINE_COUNT

    def has_columns(self, min_row_count: int) -> bool:
        """Return whether the sample has at least `min_row_count` rows, all with the same nonzero number of tabs.

        Tables are often saved as .txt. If one were read as prose, its labels and IDs would become part of the text.
        """
        rows = [line.lstrip() for line in self.lines[:-1] if line.strip()]
        tab_counts = {row.count("\t") for row in rows}
        return len(rows) >= min_row_count and len(tab_counts) == 1 and "\t" in rows[0].rstrip()

    @cached_property
    def json_format(self) -> str | None:
        """The format name "JSON" or "JSON Lines", or None for any other format. A .json file is often JSON Lines."""
        suffix = get_content_suffix(self.file.path)
        first_line = self.text.lstrip().partition("\n")[0]
        if suffix in (".jsonl", ".ndjson"):
            return "JSON" if first_line.startswith("[") else "JSON Lines"
        if suffix == ".json":
            return "JSON" if first_line and not self._has_one_object_per_line(first_line) else "JSON Lines"
        if re.match(r'\{\s*"', first_line):
            return "JSON Lines"
        return "JSON" if _JSON_START.match(self.text) else None

    def _has_one_object_per_line(self, first_line: str) -> bool:
        if not first_line.startswith("{") or not first_line[1:].strip():
            return False
        # The sample may end inside the first line, so the lines are read from the file.
        non_blank_lines = filter(str.strip, self.file.iter_lines())
        lines = list(islice(non_blank_lines, 2))
        try:
            return len(lines) == 2 and bool(json.loads(lines[0], strict=False))
        except json.JSONDecodeError:
            return False
