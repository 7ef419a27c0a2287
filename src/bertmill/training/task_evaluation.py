"""Pauses pretraining while another process scores the task on its latest checkpoint, as `task.eval_every` requests.

That process shares no state with training, so it can neither change a result nor, by failing, stop the run.
"""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from bertmill.config.schema import Config
from bertmill.distributed.collectives import all_reduce_max, broadcast_object
from bertmill.runs.task_scores import TaskScore, TaskScores
from bertmill.runtime.errors import UserError, format_error
from bertmill.runtime.process import StopRequest
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.atomic import get_sidecar_path, read_json
from bertmill.training.callbacks import MetricsCallback, OptimizerStepCallback

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.2


class TaskEvaluationCallback(OptimizerStepCallback):
    """Runs `bertmill evaluate` for the pending steps, and waits for it. It must follow the CheckpointCallback.

    It does nothing in a job of `bertmill submit`, whose batch script queues separate jobs instead.
    """

    def __init__(self, config: Config, metrics_callback: MetricsCallback, stop_request: StopRequest) -> None:
        super().__init__(metrics_callback.module, metrics_callback.run, metrics_callback.writer)
        self._config = config
        self._metrics_callback = metrics_callback
        self._stop_request = stop_request
        self._scores = TaskScores(self.run)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self.is_global_zero:
            self._scores.save_config(self._config)
        self._is_submitted_job = broadcast_object(self.is_global_zero and self._has_job_record())

    def on_step_end(self, step: int) -> None:
        interval = self.arguments.task_eval_every
        if self._is_submitted_job or not interval or not self.is_due(interval):
            return
        self.writer.wait()
        start_time = time.perf_counter()
        steps = self._scores.list_pending_steps(interval) if self.is_global_zero else []
        with ExitStack() as stack:
            process = None
            if steps:
                try:
                    process = stack.enter_context(self._start_process())
                except OSError as error:
                    self._report_outcomes(steps, format_error(error))
            has_ended = self._wait_for_process(process)
        if process and has_ended:
            self._report_outcomes(steps, self._describe_exit(process.returncode))
        self._metrics_callback.exclude_time(time.perf_counter() - start_time)

    def _has_job_record(self) -> bool:
        record_path = get_sidecar_path(self.run.directory, "job")
        return record_path.exists() and read_json(record_path)["id"] == os.environ.get("SLURM_JOB_ID")

    @contextmanager
    def _start_process(self) -> Iterator[subprocess.Popen]:
        logger.info(f"step {self.module.state.step:,}: evaluating the task; see {self._scores.log_path}")
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        environment = os.environ | DistributedContext().to_environment()
        # Only the training process may requeue the job.
        environment.pop("SLURM_JOB_ID", None)
        command = [sys.executable, "-m", "bertmill", "evaluate", "--frozen", str(self._scores.config_path)]
        with self._scores.log_path.open("w") as log_file:
            # In its own process group, it does not receive Ctrl-C in addition to the signal below.
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=environment, process_group=0
            )
        try:
            yield process
        finally:
            process.terminate()
            process.wait()

    def _wait_for_process(self, process: subprocess.Popen | None) -> bool:
        """Wait on all ranks until rank 0's `process` ends. Return False if a stop signal comes first."""
        # A single collective could time out.
        while True:
            is_running = process is not None and process.poll() is None
            is_running_anywhere, signal_number = all_reduce_max(
                [int(is_running), self._stop_request.signal], self.device
            )
            if signal_number or not is_running_anywhere:
                return not signal_number
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _describe_exit(self, exit_code: int) -> str:
        with suppress(OSError, IndexError):
            if exit_code > 0:
                return self._scores.log_path.read_text(errors="replace").splitlines()[-1].removeprefix("error: ")
        return f"its process ended with exit code {exit_code}."

    def _report_outcomes(self, steps: list[int], error_message: str) -> None:
        """Log the result of each of `steps`. For those that have none, first record `error_message`."""
        try:
            for step in set(steps).intersection(self._scores.list_pending_steps(self.arguments.task_eval_every)):
                self._scores.write(TaskScore(step, error_message))
            for score in self._scores.read():
                if score.step in steps:
                    logger.log(logging.WARNING if score.error else logging.INFO, score.describe())
        except (OSError, UserError) as error:
            logger.warning(f"The result of the task evaluation is unavailable: {format_error(error)}")
