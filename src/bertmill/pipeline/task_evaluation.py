"""The stage behind `task.eval_every`: fine-tunes a copy of the encoder of every Nth step, and keeps only its scores."""

__lazy_modules__ = [
    "bertmill.finetune.plan",
    "bertmill.finetune.stage",
    "bertmill.pretrain.checkpoint_selection",
    "bertmill.pretrain.export",
    "bertmill.tasks.splits",
    "bertmill.training.checkpoints",
    "bertmill.training.wandb_logger",
    "bertmill.training.wandb_scores",
]

import logging
import traceback
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bertmill.config.schema import Config, CorpusConfig
from bertmill.finetune.plan import EncoderSource, FinetuningPlan, compute_task_fingerprint
from bertmill.finetune.stage import finetune
from bertmill.pipeline.graph import Stage
from bertmill.pretrain.checkpoint_selection import get_loss_key, get_monitor_start
from bertmill.pretrain.export import export_step
from bertmill.runs.run import Run, read_results
from bertmill.runs.task_scores import TaskScore, TaskScores
from bertmill.runtime.errors import USER_FACING_ERRORS, TrainingInterrupted, UserError, format_error
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.atomic import discard_directory
from bertmill.storage.leases import acquire_lease, is_leased
from bertmill.tasks.splits import TaskData
from bertmill.training.checkpoints import find_best_step, prune_checkpoints
from bertmill.training.wandb_logger import log_final_scores
from bertmill.training.wandb_scores import ScoreQueue

logger = logging.getLogger(__name__)

# A step that kills its process, for example by exhausting the memory, must not block all later steps.
_MAX_ATTEMPT_COUNT = 3


class TaskEvaluationStage(Stage):
    """Scores each checkpoint of a multiple of `interval` that has no result yet. The run may be training."""

    name = "evaluate"

    def __init__(self, config: Config, interval: int | None) -> None:
        self._config = config
        self._interval = interval
        self._run = Run.from_config(config)
        self.scores = TaskScores(self._run)

    @property
    def output_directory(self) -> Path:
        return self.scores.directory

    @property
    def pending_steps(self) -> list[int]:
        return self.scores.list_pending_steps(self._interval)

    def is_complete(self) -> bool:
        return self._run.is_finished and not self.pending_steps

    def estimate_disk_bytes(self) -> int:
        # It needs the same space as the finetune stage, which follows it.
        return 0

    def validate(self) -> None:
        if not self._config.task.is_configured:
            raise UserError("task.eval_every needs a task to score. Set task.train or task.dataset.")
        fingerprints = {score.task_fingerprint for score in self.scores.read() if not score.error}
        if fingerprints - {self._task_fingerprint}:
            raise UserError(
                f"{self.output_directory} has scores for other task settings or examples. Restore those, or delete "
                "that directory to start a new series."
            )

    def before_run(self) -> None:
        if not self._run.exists:
            raise UserError(f"task.eval_every needs a pretraining run, and none has started in {self._run.directory}.")
        if DistributedContext.from_environment().world_size > 1:
            raise UserError(
                "task.eval_every scores the task in one process. Run `bertmill evaluate` without a launcher."
            )

    def run(self) -> None:
        if self.pending_steps:
            with acquire_lease(self.output_directory):
                self.scores.save_config(self._config)
                while steps := self.pending_steps:
                    self._evaluate_step(steps[0])
        # Until it ends, the training process prunes the checkpoints and logs the scores itself.
        if self._run.is_finished and not is_leased(self._run.directory):
            self._finalize_run()

    def read_metrics(self) -> dict[str, float]:
        """Return the stored scores, with keys such as `step-1000/accuracy`."""
        scores = self.scores.read()
        if not scores:
            logger.warning(
                f"{self._run.directory} has no checkpoint of a multiple of task.eval_every={self._interval}."
            )
        return {f"step-{score.step}/{name}": value for score in scores for name, value in score.metrics.items()}

    @cached_property
    def _task_data(self) -> TaskData:
        return TaskData.load(self._config.task, Path(self._config.workdir))

    @cached_property
    def _task_fingerprint(self) -> str:
        return compute_task_fingerprint(self._config.task, self._task_data)

    def _evaluate_step(self, step: int) -> None:
        """Record the score of `step`, or why it has none. After a stop signal, the next call resumes."""
        staging_directory = self.scores.get_step_path(step, "partial")
        attempts_path = staging_directory / "attempts"
        staging_directory.mkdir(exist_ok=True)
        attempt_count = len(attempts_path.read_text()) if attempts_path.exists() else 0
        attempts_path.write_text("x" * (attempt_count + 1))
        try:
            if attempt_count >= _MAX_ATTEMPT_COUNT:
                raise UserError(f"its process crashed or was killed {attempt_count} times.")
            score = self._finetune_copy(step, staging_directory)
        except (TrainingInterrupted, KeyboardInterrupt):
            attempts_path.unlink()
            raise
        except USER_FACING_ERRORS as error:
            score = TaskScore(step, format_error(error))
        except Exception as error:
            logger.warning("".join(traceback.format_exception(error)))
            score = TaskScore(step, f"{type(error).__name__}: {error}")
        self.scores.write(score)
        logger.log(logging.WARNING if score.error else logging.INFO, score.describe())
        discard_directory(staging_directory)

    def _finetune_copy(self, step: int, staging_directory: Path) -> TaskScore:
        config = self._config
        encoder_directory = export_step("task.eval_every", self._run, step, staging_directory / "encoder")
        finetuning_config = replace(
            config,
            workdir=str(staging_directory),
            strategy="auto",
            corpus=CorpusConfig(),
            model=replace(config.model, pretrained=str(encoder_directory)),
            train=replace(config.train, devices=1, nodes=1),
            wandb=replace(config.wandb, mode="disabled"),
        )
        plan = FinetuningPlan(finetuning_config, EncoderSource.from_directory(encoder_directory), self._task_data)
        finetune(plan)
        metrics = read_results(plan.directory)["metrics"]
        return TaskScore(step, None, plan.title, str(plan.settings.metric), metrics, self._task_fingerprint)

    def _finalize_run(self) -> None:
        """Prune the checkpoints that were kept only for their evaluation, and log the scores that came too late."""
        run = self._run
        config = run.config
        # Without a corpus, the command has only the name and the task, and not the run's other settings.
        if self._config.corpus.is_configured:
            config = replace(config, wandb=self._config.wandb)
            best_step = find_best_step(run, get_loss_key(config), "min", get_monitor_start(config))
            keep_count = max(config.train.keep_checkpoints, self._config.train.keep_checkpoints)
            prune_checkpoints(run, keep_count, {best_step, *self.pending_steps})
        if ScoreQueue(run).list_scores():
            with acquire_lease(self.output_directory):
                log_final_scores(config, run)
