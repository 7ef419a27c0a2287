"""Markdown in which users' text stays text."""

import re
from collections.abc import Mapping

# Such text contains no markup, and no URL that a renderer would turn into a link.
_PLAIN_TEXT_PATTERN = re.compile(r"(?!.*www\.)[A-Za-z0-9+-]+([._/ ][A-Za-z0-9+-]+)*")


def format_code(text: str) -> str:
    """Return `text` as a code span on one line."""
    text = " ".join(text.split())
    delimiter = _get_delimiter(text, min_length=1)
    padding = " " if "`" in text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def format_code_block(text: str, language: str) -> str:
    fence = _get_delimiter(text, min_length=3)
    return f"{fence}{language}\n{text}\n{fence}"


def escape_text(text: str) -> str:
    """Return `text` unchanged if it is certain to contain no markup, and otherwise as a code span."""
    return text if _PLAIN_TEXT_PATTERN.fullmatch(text) else format_code(text)


def format_table(key_heading: str, values: Mapping[str, object]) -> str:
    """Return a table with one row for each item of `values`, whose keys and values are plain text."""
    rows = [f"| {_format_cell(key)} | {_format_cell(value)} |" for key, value in values.items()]
    return "\n".join([f"| {key_heading} | Value |", "|---|---|", *rows])


def _format_cell(value: object) -> str:
    # A pipe ends a cell even within a code span.
    return escape_text(str(value)).replace("|", r"\|")


def _get_delimiter(text: str, min_length: int) -> str:
    """Return at least `min_length` backticks, and more than `text` has in a row."""
    return "`" * max([min_length, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
