"""The paths that name one step of a pretraining run, and the model directories that are exported from such steps."""

import os
import re
from contextlib import suppress
from pathlib import Path

from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError

_STEP_NAME_PATTERN = re.compile(r"step-([0-9]+)")
_MAX_LISTED_STEPS = 20


def parse_step(path: Path) -> int | None:
    """Return N if the name of `path` is `step-N`, with or without zero padding."""
    match = _STEP_NAME_PATTERN.fullmatch(path.name)
    return int(match[1]) if match else None


def list_checkpoint_steps(run: Run) -> list[int]:
    """Return the steps of `run` that have a checkpoint, in ascending order."""
    return _list_steps(run.directory / "checkpoints")


def find_pretraining_run(directory: Path) -> Run | None:
    """Return the run in `directory`, or None unless a pretraining run has started there."""
    # A run finds its data through its working directory, so a symbolic link from elsewhere is followed.
    run = Run(directory.absolute() if directory.absolute().parent.name == "runs" else directory.resolve())
    # Other programs also write files named run.json.
    with suppress(KeyError, TypeError):
        if run.exists and not run.is_finetuning:
            return run
    return None


def parse_checkpoint_path(path: Path) -> tuple[Run, int] | None:
    """Return the run and the step that `path` names as RUN/checkpoints/step-N. The checkpoint need not exist."""
    step = parse_step(path)
    if step is None or path.parent.name != "checkpoints":
        return None
    run = find_pretraining_run(path.absolute().parents[1])
    return (run, step) if run else None


def get_step_export_directory(run: Run, step: int) -> Path:
    """Return the export directory of `step`. It is in the user's cache if `run` is read-only and has none."""
    name = run.get_checkpoint_directory(step).name
    directory = run.directory / "exports" / name
    cached_directory = _get_cache_directory(run) / name
    is_writable = os.access(directory.parent if directory.parent.exists() else run.directory, os.W_OK)
    # A copy of a run has the same id, so a writable run never uses the cache.
    return directory if directory.exists() or is_writable else cached_directory


def create_missing_step_error(key: str, run: Run, step: int) -> UserError:
    """Return the error for a `step` that has neither a checkpoint nor an export. `key` is the setting that names it."""
    steps = sorted({*list_checkpoint_steps(run), *_list_steps(run.directory / "exports")})
    listed_steps = [str(available_step) for available_step in steps[-_MAX_LISTED_STEPS:]]
    if len(steps) > _MAX_LISTED_STEPS:
        listed_steps.insert(0, "…")
    description = f"The available steps are {', '.join(listed_steps)}" if steps else "It has no checkpoint at all"
    return UserError(
        f"{key}: {run.directory} has no checkpoint of step {step}. {description}. To keep a series of checkpoints, "
        "set train.keep_every."
    )


def _list_steps(parent_directory: Path) -> list[int]:
    return sorted(step for path in parent_directory.glob("step-*") if (step := parse_step(path)) is not None)


def _get_cache_directory(run: Run) -> Path:
    cache_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache_root / "bertmill" / "exports" / run.record["id"]
