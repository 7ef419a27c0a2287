"""Tracks which task scores W&B has received.

Only one process at a time may write to a W&B run, and W&B drops a row whose step is not greater than the previous one.
A score therefore joins the next row that the training process logs, with its own x axis, `task/step`.
"""

from typing import Any

from bertmill.runs.run import Run
from bertmill.runs.task_scores import TaskScore, TaskScores
from bertmill.storage.atomic import read_json, write_json

TASK_STEP_KEY = "task/step"
# After its last step, a run logs a few rows without a step, such as the gradient flow.
_MAX_FINAL_ROW_COUNT = 10


class ScoreQueue:
    """The task scores of `run` that have no W&B row yet."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._scores = TaskScores(run)
        self._path = self._scores.directory / "wandb.json"
        record = read_json(self._path, "Delete it.") if self._path.exists() else {}
        # What the training process added to the W&B config, which a later process must not drop.
        self.metadata: dict[str, Any] = record.get("metadata", {})
        self._wandb_steps: dict[int, int] = {int(step): row for step, row in record.get("steps", {}).items()}

    def list_scores(self) -> list[TaskScore]:
        return self._scores.read(excluded_steps=self._wandb_steps)

    def requeue_lost_scores(self, last_logged_step: int) -> None:
        """Queue the scores again that joined a training row after `last_logged_step`, the last that W&B has."""
        lost_steps = range(last_logged_step + 1, self._run.step_count + 1)
        self._wandb_steps = {step: row for step, row in self._wandb_steps.items() if row not in lost_steps}

    def get_next_final_step(self) -> int:
        """Return a W&B step that follows all rows of the finished run."""
        return max([self._run.step_count + _MAX_FINAL_ROW_COUNT, *self._wandb_steps.values()]) + 1

    def mark_as_logged(self, score: TaskScore, wandb_step: int) -> None:
        self._wandb_steps[score.step] = wandb_step
        self.save()

    def save(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        write_json(self._path, {"metadata": self.metadata, "steps": self._wandb_steps})


def format_score(score: TaskScore) -> dict[str, float]:
    """Return the W&B columns of `score`."""
    metrics = {"failed": 1} if score.error else score.metrics
    return {TASK_STEP_KEY: score.step} | {f"task/{name}": value for name, value in metrics.items()}
