"""From raw text to a pretrained encoder."""

# Every bertmill process imports this module, so each function imports its implementation when it is called.

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Literal, overload

from bertmill.runtime.errors import BertmillError, StageFailedError, TrainingInterrupted, UserError

if TYPE_CHECKING:
    from pathlib import Path

    from bertmill.api.loading import LoadedModel

__all__ = ["BertmillError", "StageFailedError", "TrainingInterrupted", "UserError", "load", "run"]


@overload
def run(
    stage: Literal["run", "prepare", "vocab", "examples", "pretrain", "export", "finetune", "demo"],
    *overrides: str,
    multirun: bool = False,
    config: str | PathLike | None = None,
    config_dir: str | PathLike | None = None,
) -> "Path": ...


@overload
def run(
    stage: str,
    *overrides: str,
    multirun: bool = False,
    config: str | PathLike | None = None,
    config_dir: str | PathLike | None = None,
) -> "Path | None": ...


def run(
    stage: str,
    *overrides: str,
    multirun: bool = False,
    config: str | PathLike | None = None,
    config_dir: str | PathLike | None = None,
) -> "Path | None":
    """Do what `bertmill STAGE KEY=VALUE...` does, in a child process, and return the output directory.

    The keyword arguments are the command's options. The result is the path on the last line of the command's output,
    or None for a command that only prints, such as "status".

    Raises UserError for invalid settings or input, TrainingInterrupted if a signal stops training, and
    StageFailedError if the child process crashes.
    """
    from bertmill.api.running import run_in_child_process

    return run_in_child_process(stage, overrides, multirun, config, config_dir)


def load(source: str | PathLike, max_length: int | None = None, *, targets: Sequence[str] = ()) -> "LoadedModel":
    """Load the model in an export, run or fine-tuning directory, or on the Hugging Face Hub.

    `targets` has the import paths of the `_target_` classes that the model may import.
    """
    from bertmill.api import loading

    return loading.load(source, max_length, targets)
