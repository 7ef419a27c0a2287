"""The settings of the training loop, which pretraining and fine-tuning each derive from the config."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bertmill.config.schedules import LearningRateSchedule
from bertmill.config.schema import OptimConfig


@dataclass(frozen=True, kw_only=True)
class TrainingArguments:
    title: str  # Labels the log lines and the progress bar.
    output_directory: Path
    seed: int
    step_count: int  # The number of optimizer steps (max_steps).
    optim: OptimConfig  # Its lr and warmup_steps are resolved.
    gradient_checkpointing: bool
    log_every: int
    eval_every: int
    checkpoint_every: int
    checkpoint_minutes: float
    keep_checkpoints: int
    divergence_hint: str  # Names the settings to change if the loss is not finite.
    monitor: str | None = None  # The checkpoint at the best value of this metric is also saved and kept.
    monitor_mode: Literal["min", "max"] = "max"
    monitor_after_step: int = 0  # Only later steps can be the best.
    lr_schedule: Callable[[int], float] | None = None  # It maps a step to its learning rate. The default is linear.
    # The checkpoints of these steps, and of the multiples of `keep_every`, are saved and never pruned.
    kept_steps: Collection[int] = ()
    keep_every: int | None = None
    task_eval_every: int | None = None  # The checkpoints of its multiples are saved, and kept until they are scored.
    evaluates_step_zero: bool = False
    is_step_count_final: bool = True  # Otherwise, a callback replaces the arguments of the module during training.

    def compute_learning_rate(self, step: int) -> float:
        if self.lr_schedule:
            return self.lr_schedule(step)
        assert self.optim.lr is not None and self.optim.warmup_steps is not None
        schedule = LearningRateSchedule("linear", self.optim.lr, range(1, self.step_count + 1), self.optim.warmup_steps)
        return schedule.compute_learning_rate(step)

    def is_task_evaluation_due(self, step: int) -> bool:
        return bool(self.task_eval_every and step % self.task_eval_every == 0)

    def is_kept(self, step: int) -> bool:
        return step in self.kept_steps or bool(self.keep_every and step % self.keep_every == 0)
