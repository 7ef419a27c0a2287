"""Prints what cleaning dropped from a source, for `bertmill inspect`."""

import re

from rich.console import Console

from bertmill.data.corpus.cleaning.funnel import LINE_REASON, Funnel
from bertmill.report.escaping import replace_control_characters

# The name of a threshold keeps its underscores, so that it can be copied to `corpus.thresholds`.
_WORD_SEPARATOR = re.compile(r"_((?:min|max)_.*)?")


def print_funnel(console: Console, source_name: str, funnel: Funnel) -> None:
    """Print the count of each reason in the order of the steps, with its samples and the documents that remain."""
    remaining_count = funnel.document_count
    console.print(
        f"\nCleaning kept {funnel.kept_count:,} of {remaining_count:,} documents of {source_name}", style="bold"
    )
    for reason, dropped_count in funnel.dropped_counts.items():
        heading = f"{dropped_count:>11,} " + _WORD_SEPARATOR.sub(r" \1", reason)
        if reason != LINE_REASON:
            remaining_count -= dropped_count
            heading += f" ({dropped_count / funnel.document_count:.1%}), {remaining_count:,} remain"
        console.print(heading, soft_wrap=True)
        for detail, text in funnel.samples[reason]:
            sample = _escape_controls(f"[{detail}] {text}" if detail else text)
            console.print(f"{'':14}{sample}", style="dim", no_wrap=True, overflow="ellipsis")


def _escape_controls(text: str) -> str:
    """Return `text` on one line, and without the characters that a terminal would interpret."""
    return replace_control_characters(text.replace("\n", " ⏎ "))
