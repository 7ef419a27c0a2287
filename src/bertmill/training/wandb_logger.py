"""Logging to Weights & Biases, which must never prompt and never stop training."""

__lazy_modules__ = ["requests"]

import json
import logging
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import requests

from bertmill.config.schema import Config, WandbConfig
from bertmill.runs.run import Run
from bertmill.runtime.errors import TrainingInterrupted
from bertmill.runtime.process import is_process_owner
from bertmill.training.wandb_scores import TASK_STEP_KEY, ScoreQueue, format_score

logger = logging.getLogger(__name__)

_CONNECTION_TIMEOUT_SECONDS = 3
_HISTORY_TIMEOUT_SECONDS = 60
_MAX_TAG_LENGTH = 64
_NO_STEP = -1
# A transaction log (the `.wandb` file of one start) holds only a header of this size until its first flush.
_TRANSACTION_LOG_HEADER_BYTES = 7


class WandbLogger:
    """The W&B run of one bertmill run, with the same id after every restart. `wandb` is imported only when used."""

    def __init__(
        self, config: Config, run: Run, metadata: dict[str, Any], enabled: bool = True, logs_task_scores: bool = False
    ) -> None:
        self._config = config
        self._run = run
        self._metadata = metadata
        self._enabled = enabled
        self._logs_task_scores = logs_task_scores
        self._score_queue: ScoreQueue | None = None
        self._wandb_run: Any = None
        # The last step that W&B had when training started. A continued run has a row for step 0.
        self._last_logged_step = _NO_STEP

    def __enter__(self) -> Self:
        mode = self._config.wandb.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE", mode)
        if mode == "disabled" or not self._enabled:
            return self
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if is_process_owner():
            # On a full disk, each line of W&B's own log would print a traceback.
            logging.raiseExceptions = False
        if mode == "auto":
            mode = "disabled"
            with self._suppress_wandb_errors("is disabled"):
                import wandb

                # The commands `wandb disabled` and `wandb offline` store the mode in a settings file.
                mode = wandb.setup().settings.mode
        if mode == "online":
            with self._suppress_wandb_errors("runs offline"):
                self._log_in()
                self._start_run("online")
                logger.info(f"W&B: {self._wandb_run.url}")
        if mode != "disabled" and not self._wandb_run:
            with self._suppress_wandb_errors("is disabled"):
                self._start_run("offline")
        return self

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        if exception_type is None:
            self._log_remaining_scores()
        if not self._wandb_run:
            return
        try:
            if exception_type is TrainingInterrupted:
                # W&B would otherwise show the run as failed.
                self._wandb_run.mark_preempting()
            self._wandb_run.finish(exit_code=int(exception_type is not None))
        except Exception as error:
            # SLURM's signal also ends W&B's service process, which saves its data, so that failure is expected.
            if exception_type is not TrainingInterrupted:
                logger.warning(f"W&B did not finish ({error}).")
            # Without a teardown, W&B's exit hook would fail again, with a traceback.
            with suppress(Exception, SystemExit):
                import wandb

                wandb.teardown()

    def log(self, row: dict[str, Any]) -> None:
        """Log `row`, unless W&B already has its step, which happens after resuming from an earlier checkpoint."""
        if self._wandb_run and row and row.get("step", math.inf) > self._last_logged_step:
            with self._suppress_wandb_errors("is disabled for the rest of the run"):
                # An explicit step aligns the segments of an offline run.
                self._log_with_next_score(row, row.get("step"))

    def set_summary(self, row: dict[str, Any]) -> None:
        if self._wandb_run:
            with self._suppress_wandb_errors("is disabled for the rest of the run"):
                self._wandb_run.summary.update(row)

    def log_table(self, name: str, columns: list[Any], rows: list[list[str]]) -> None:
        if self._wandb_run:
            import wandb

            self.log({name: wandb.Table(columns, rows)})

    def log_gradient_flow(self, flow: dict[str, Any]) -> None:
        if self._wandb_run:
            import wandb

            columns: list[Any] = ["distance", "log10 of the gradient"]
            rows = [[distance, math.log10(norm)] for distance, norm in enumerate(flow["gradient"])]
            plot = wandb.plot.line(wandb.Table(columns, rows), columns[0], columns[1], title="Gradient flow")
            scalars = {f"flow/{name}": value for name, value in flow.items() if isinstance(value, float)}
            self.log(scalars | {"flow/gradient": plot})

    def _log_with_next_score(self, row: dict[str, Any], wandb_step: int | None) -> None:
        queue = self._score_queue
        if queue and wandb_step and (scores := queue.list_scores()):
            self._wandb_run.log(row | format_score(scores[0]), step=wandb_step, commit=True)
            queue.mark_as_logged(scores[0], wandb_step)
        else:
            self._wandb_run.log(row, step=wandb_step, commit=True)

    def _log_remaining_scores(self) -> None:
        if self._wandb_run and (queue := self._score_queue):
            with self._suppress_wandb_errors("did not receive the last task scores"):
                for _ in queue.list_scores():
                    self._log_with_next_score({}, queue.get_next_final_step())

    def _log_in(self) -> None:
        import wandb

        if not wandb.login(prompt=False, verify=False):
            raise PermissionError("no credentials; run `wandb login` to store them")
        # Without network access, as on many compute nodes, W&B itself would wait for 90 s.
        server_url = wandb.setup().settings.base_url
        try:
            requests.head(server_url, timeout=_CONNECTION_TIMEOUT_SECONDS)
        except requests.exceptions.SSLError:
            # The server is reachable. W&B uses the system's certificate authorities, which `requests` does not.
            return
        except requests.RequestException:
            raise ConnectionError(f"no network access to {server_url}") from None

    def _start_run(self, mode: Any) -> None:
        import wandb

        settings = self._config.wandb
        project = settings.project
        if project == WandbConfig().project:
            project = wandb.setup().settings.project or project
        if mode == "offline":
            self._remove_empty_segments()
            self._last_logged_step = self._read_last_logged_step()
        self._wandb_run = wandb.init(
            mode=mode,
            id=self._run.record["id"],
            resume="allow" if mode == "online" else None,
            # The default would return any run that is still open: a host program's, or one whose logging failed.
            reinit="create_new",
            name=self._config.name,
            dir=self._run.directory,
            project=project,
            entity=settings.entity,
            group=settings.group,
            # With None, W&B reads WANDB_TAGS.
            tags=_truncate_tags(settings.tags) or None,
            # The cluster section can hold site-specific shell commands, so it is not uploaded.
            config=self._config.to_dict() | self._metadata | {"cluster": None},
            # The console can show corpus text, so it is not captured.
            settings=wandb.Settings(console="off", silent=True, save_code=False, init_timeout=30, finish_timeout=30),
        )
        if mode == "online":
            # `step` of the W&B run is 0 until the first `log`, even after a resume.
            self._last_logged_step = self._wandb_run.summary.get("step", _NO_STEP)
        if self._logs_task_scores:
            self._open_score_queue()
        if mode == "online":
            # The server may be missing rows after a crash, or after a start without network access.
            for row in self._run.read_metrics(after_step=self._last_logged_step):
                self.log(row)
                self._last_logged_step = int(row["step"])

    def _open_score_queue(self) -> None:
        self._wandb_run.define_metric("task/*", step_metric=TASK_STEP_KEY)
        self._score_queue = ScoreQueue(self._run)
        self._score_queue.metadata = self._metadata
        self._score_queue.requeue_lost_scores(self._last_logged_step)
        self._score_queue.save()

    def _remove_empty_segments(self) -> None:
        """Remove each offline start that was killed before its first flush, because it would stop `wandb sync`."""
        for path in list(self._run.directory.glob("wandb/offline-run-*/*.wandb")):
            if path.stat().st_size <= _TRANSACTION_LOG_HEADER_BYTES:
                shutil.rmtree(path.parent, ignore_errors=True)

    def _read_last_logged_step(self) -> int:
        """Return the last step in the transaction logs of earlier starts, or `_NO_STEP` if none is readable."""
        # W&B has no Python reader for these files.
        command = [sys.executable, "-m", "wandb", "leet", "history", "--keys=step", "--last=1"]
        paths = self._run.directory.glob("wandb/*run-*/*.wandb")
        for path in sorted(paths, key=lambda path: path.parent.name.removeprefix("offline-"), reverse=True):
            with suppress(subprocess.SubprocessError, ValueError, LookupError):
                result = subprocess.run(
                    [*command, path], capture_output=True, check=True, timeout=_HISTORY_TIMEOUT_SECONDS
                )
                return json.loads(result.stdout)["rows"][-1]["step"]
        return _NO_STEP

    @contextmanager
    def _suppress_wandb_errors(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._wandb_run = None
            logger.warning(f"W&B {consequence} ({error}).")


def log_final_scores(config: Config, run: Run) -> None:
    """Reopen the W&B run of the finished `run`, and log the task scores that it lacks."""
    with WandbLogger(config, run, ScoreQueue(run).metadata, logs_task_scores=True) as wandb_logger:
        # The summary of an offline start replaces that of the earlier starts.
        wandb_logger.set_summary(run.last_row)


def _truncate_tags(tags: list[str]) -> list[str]:
    """Return the nonempty `tags`, truncated to `_MAX_TAG_LENGTH`. W&B refuses to start with any other tag."""
    for tag in tags:
        if len(tag) > _MAX_TAG_LENGTH:
            logger.warning(f"wandb.tags: “{tag}” is truncated to W&B's limit of {_MAX_TAG_LENGTH} characters.")
    return [tag[:_MAX_TAG_LENGTH] for tag in tags if tag]
