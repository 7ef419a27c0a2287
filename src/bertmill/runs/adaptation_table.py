"""The table of `pipeline=adapt`: loss and task scores before and after adaptation, as Markdown and as JSON."""

from pathlib import Path
from typing import Any, NamedTuple

from bertmill.config.registry import OBJECTIVES
from bertmill.runs.run import Run, read_results
from bertmill.storage.atomic import write_json, write_text

_VERSION = 1


class _Row(NamedTuple):
    """One measure. A value that does not exist is None, and so is the standard deviation of a single seed."""

    measure: str
    before: float | None
    after: float | None
    before_std: float | None = None
    after_std: float | None = None


def get_table_path(run: Run, finetuning_directory: Path) -> Path:
    return run.directory / "adaptation" / f"{finetuning_directory.name}.md"


def write_table(
    path: Path,
    run: Run,
    finetuning_before: Path,
    finetuning_after: Path,
    loss_before: float | None,
    loss_after: float | None,
) -> None:
    """Write the table of the finished `run` to `path`, and its unrounded values to a JSON file beside it.

    `finetuning_before` and `finetuning_after` are the fine-tuning directories of the base and the adapted model.
    """
    before = read_results(finetuning_before)
    after = read_results(finetuning_after)
    rows = [_Row("validation loss", loss_before, loss_after)]
    extension = run.summary.get("extension")
    if extension:
        token_counts = extension["validation_tokens"]
        rows.append(_Row("validation tokens", token_counts["before"], token_counts["after"]))
    rows += _build_task_rows("dev", before, after)
    if "test" in after:
        rows += _build_task_rows("test", before["test"], after["test"])
    notes = _list_notes(run, rows[0], len(after["seeds"]))

    path.parent.mkdir(exist_ok=True)
    content = {"format_version": _VERSION, "rows": [row._asdict() for row in rows], "notes": notes}
    write_json(path.with_suffix(".json"), content)
    # This file is written last, because it marks the stage as complete.
    write_text(path, "\n".join([*_format_rows(rows), "", *(f"- {note}" for note in notes), ""]))


def _build_task_rows(split_name: str, before: dict[str, Any], after: dict[str, Any]) -> list[_Row]:
    return [
        _Row(
            f"{split_name} {metric}",
            before["metrics"][metric],
            after["metrics"][metric],
            (before["spread"] or {}).get(metric),
            (after["spread"] or {}).get(metric),
        )
        for metric in after["metrics"]
    ]


def _list_notes(run: Run, loss_row: _Row, seed_count: int) -> list[str]:
    notes = ["The loss is in nats per target token. Both models get the same validation inputs and targets."]
    if loss_row.before is None or loss_row.after is None:
        notes.append("A model without a language modeling head has no loss.")
    if extension := run.summary.get("extension"):
        notes.append(
            f"The loss uses the base tokenization, without the {extension['added_tokens']:,} new tokens. That is to "
            "the disadvantage of the adapted model."
        )
        notes += _describe_extended_loss(run)
    if seed_count > 1:
        notes.append(f"Task scores are means and standard deviations over {seed_count} fine-tuning seeds.")
    else:
        notes.append("Task scores are from one fine-tuning seed, so their noise is unknown. Raise task.seeds.")
    return notes


def _describe_extended_loss(run: Run) -> list[str]:
    """Return a note with the run's own validation losses, or none for a branch, which has no row for step 0."""
    loss_key = f"val/{OBJECTIVES[run.config.objective.name].metric_prefix}_loss"
    losses = {row["step"]: row[loss_key] for row in run.read_metrics(after_step=-1) if loss_key in row}
    exported_step = run.summary["exported_step"]
    if not {0, exported_step} <= losses.keys():
        return []
    return [
        f"With the new tokens, the loss went from {losses[0]:.4f} at step 0 to {losses[exported_step]:.4f}. These two "
        "are comparable only with each other."
    ]


def _format_rows(rows: list[_Row]) -> list[str]:
    """Return the lines of a Markdown table whose columns are also aligned as plain text."""
    table = [["measure", "before", "after", "change"]]
    for row in rows:
        change = None if row.before is None or row.after is None else row.after - row.before
        cells = [_format_value(row.before, row.before_std), _format_value(row.after, row.after_std)]
        table.append([row.measure, *cells, _format_value(change, sign="+")])
    name_width, *value_widths = (max(map(len, column)) for column in zip(*table, strict=True))
    table.insert(1, ["-" * name_width, *(":".rjust(width, "-") for width in value_widths)])
    return [
        f"| {' | '.join([name.ljust(name_width), *map(str.rjust, values, value_widths)])} |" for name, *values in table
    ]


def _format_value(value: float | None, std: float | None = None, sign: str = "") -> str:
    if value is None:
        return "n/a"
    text = f"{value:{sign},}" if isinstance(value, int) else f"{value:{sign}.4f}"
    return text if std is None else f"{text} ± {std:.4f}"
