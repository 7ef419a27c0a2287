"""The scores that `task.eval_every` stores in a pretraining run: one file for each evaluated step."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bertmill.config.schema import Config
from bertmill.runs.resume import load_config_snapshot, save_config_snapshot
from bertmill.runs.run import Run
from bertmill.runs.step_exports import list_checkpoint_steps, parse_step
from bertmill.storage.atomic import check_format_version, read_json, write_json

VERSION = 1


@dataclass(frozen=True)
class TaskScore:
    """The result of fine-tuning the encoder of one `step`: either its dev `metrics` or an `error` message."""

    step: int
    error: str | None = None
    title: str = ""  # The short name of the task data.
    metric: str = ""  # The key of `metrics` that selects the epoch.
    metrics: dict[str, float] = field(default_factory=dict)
    task_fingerprint: str | None = None  # Identifies the task settings and the examples.

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        return cls(
            record["step"], record["error"], record["title"], record["metric"], record["metrics"], record["task"]
        )

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": VERSION,
            "step": self.step,
            "error": self.error,
            "title": self.title,
            "metric": self.metric,
            "metrics": self.metrics,
            "task": self.task_fingerprint,
        }

    def describe(self) -> str:
        if self.error:
            return f"step {self.step:,}, the task evaluation failed: {self.error}"
        return f"step {self.step:,}, {self.title}: {self.metric} {self.metrics[self.metric]:.4f}"


@dataclass(frozen=True)
class TaskScores:
    """The `evaluations` directory of `run`."""

    run: Run

    @property
    def directory(self) -> Path:
        return self.run.directory / "evaluations"

    @property
    def config_path(self) -> Path:
        """The snapshot of the config with which the run was last trained or evaluated."""
        return self.directory / "config.json"

    @property
    def log_path(self) -> Path:
        """The log of the latest evaluation for which pretraining waited."""
        return self.directory / "evaluate.log"

    def save_config(self, config: Config) -> None:
        self.directory.mkdir(exist_ok=True)
        save_config_snapshot(config, self.config_path)

    def read_interval(self) -> int | None:
        return load_config_snapshot(self.config_path).task.eval_every if self.config_path.exists() else None

    def get_step_path(self, step: int, suffix: str) -> Path:
        return self.directory / f"{self.run.get_checkpoint_directory(step).name}.{suffix}"

    def list_pending_steps(self, interval: int | None) -> list[int]:
        """Return the multiples of `interval` that have a checkpoint, and neither a score nor a recorded failure."""
        steps = [step for step in list_checkpoint_steps(self.run) if interval and step % interval == 0]
        return [step for step in steps if not self.get_step_path(step, "json").exists()]

    def read(self, excluded_steps: Collection[int] = ()) -> list[TaskScore]:
        """Return the scores and the failures, in step order."""
        scores = []
        for path in self.directory.glob("step-*.json"):
            if parse_step(path.with_suffix("")) not in excluded_steps:
                record = read_json(path, "Delete it.")
                check_format_version(path, record, VERSION)
                scores.append(TaskScore.from_dict(record))
        return sorted(scores, key=lambda score: score.step)

    def write(self, score: TaskScore) -> None:
        write_json(self.get_step_path(score.step, "json"), score.to_dict())
        # The batch script of the pretraining job creates this marker, so that it queues one job for each step.
        self.get_step_path(score.step, "queued").unlink(missing_ok=True)
