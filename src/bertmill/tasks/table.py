"""The form that all task data has between its file format and its examples."""

from dataclasses import dataclass, field
from typing import Any

from bertmill.data.files.records import Records
from bertmill.data.files.text import add_record_context


@dataclass(frozen=True)
class Table:
    """A named stream of numbered records."""

    name: str
    unit: str  # What the record numbers count, for error messages: "line", "row", "record" or "file".
    records: Records
    class_names: dict[str, list[str]] = field(default_factory=dict)  # The label names of each `ClassLabel` column.
    # If the format determines these columns, they replace the configured or detected ones.
    text_column: str | None = None
    label_column: str | None = None
    has_inline_labels: bool = False  # True if each line has its labels within its text, as in fastText.

    def load_records(self) -> list[tuple[int, dict[str, Any]]]:
        """Consume `records`, and return them as a list."""
        with add_record_context(self.name, self.unit):
            return list(self.records)
