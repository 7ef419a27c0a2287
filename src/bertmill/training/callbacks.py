"""Lightning callbacks for logging, validation and checkpointing. All ranks take part, and rank 0 writes."""

import logging
import math
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import Tensor
from torch.distributed import ReduceOp

from bertmill.distributed.collectives import AsyncAllReduce, all_reduce_max, all_reduce_sum, broadcast_object
from bertmill.runs.run import MetricsRow, Run
from bertmill.runs.task_scores import TaskScores
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.runtime.logs import Progress
from bertmill.runtime.process import StopRequest
from bertmill.storage.atomic import get_sidecar_path
from bertmill.training import checkpoints
from bertmill.training.arguments import TrainingArguments
from bertmill.training.background_writer import BackgroundWriter
from bertmill.training.module import TrainingModule
from bertmill.training.wandb_logger import WandbLogger

logger = logging.getLogger(__name__)


class OptimizerStepCallback(Callback):
    """A callback that runs after each optimizer step, rather than after each micro-batch."""

    def __init__(self, module: TrainingModule, run: Run, writer: BackgroundWriter) -> None:
        self.module = module
        self.run = run
        self.writer = writer
        self.device = module.device_setup.device
        self.is_global_zero = module.device_setup.context.is_global_zero

    @property
    def arguments(self) -> TrainingArguments:
        return self.module.arguments

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch.is_last_micro_batch:
            self.on_step_end(self.module.state.step)

    def on_step_end(self, step: int) -> None:
        raise NotImplementedError

    def is_due(self, interval: int) -> bool:
        """Return whether the current step is a multiple of `interval`, or the last step."""
        step = self.module.state.step
        return step % interval == 0 or step == self.arguments.step_count

    def check_finite(self, is_finite: bool) -> None:
        """Raise UserError unless `is_finite`, which must be the same on all ranks."""
        if is_finite:
            return
        # The checkpoint being written is the last good one. A rank that exited earlier would get rank 0 killed.
        self.writer.wait()
        raise broadcast_object(self.create_divergence_error(self.module.state.step))

    def create_divergence_error(self, step: int) -> UserError:
        checkpoint_message = "No checkpoint had been saved"
        if saved_checkpoints := self.run.list_checkpoints():
            checkpoint_message = f"The last good checkpoint is {saved_checkpoints[0]}"
        return UserError(
            f"Training diverged: the loss or its gradient was not finite at or before step {step}. "
            f"{checkpoint_message}. {self.arguments.divergence_hint}"
        )


class MetricsCallback(OptimizerStepCallback):
    """Runs validation, and writes metrics rows to metrics.jsonl and to W&B."""

    def __init__(
        self, module: TrainingModule, run: Run, writer: BackgroundWriter, wandb_logger: WandbLogger, progress: Progress
    ) -> None:
        super().__init__(module, run, writer)
        self.wandb_logger = wandb_logger
        self.progress = progress
        self.last_row: MetricsRow = {}

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._peak_flops = all_reduce_sum(self._to_scalar(self.module.device_setup.measure_peak_flops())).item()
        self._first_step = self.module.state.step + 1
        if self.module.state.step == 0 and self.arguments.evaluates_step_zero:
            self._write_row({"step": 0, "tokens": 0} | self._compute_validation_metrics())
        self.progress.reset_timer()
        self._start_interval()

    def on_step_end(self, step: int) -> None:
        is_evaluation_due = self.is_due(self.arguments.eval_every)
        if is_evaluation_due or self.is_due(self.arguments.log_every):
            row = self._compute_training_metrics()
            if is_evaluation_due:
                row |= self._compute_validation_metrics()
            self._start_interval()
            self._write_row(row)
            self.last_row = row
            self.progress.message = f"loss {row['train/loss']:.3f}  {row['tokens_per_s']:,.0f} tokens/s"
        elif (self.module.device_setup.compile or self.module.uses_graphs) and step == self._first_step:
            # Compilation and the check of the graphs count as start-up time, not against the throughput.
            self._start_interval()
        self.progress.total = self.arguments.step_count
        self.progress.advance()

    def exclude_time(self, seconds: float) -> None:
        """Do not count a pause of `seconds` against the throughput."""
        self._interval_start_time += seconds

    def _write_row(self, row: MetricsRow) -> None:
        if self.is_global_zero:
            self.run.append_metrics(row)
            self.wandb_logger.log(row)

    def _compute_training_metrics(self) -> dict[str, float]:
        module = self.module
        state = module.state
        finiteness_probe, grad_norm, clipped_step_count, flops, *loss_sums = self._read_scalars(
            module.finiteness_probe,
            module.grad_norm,
            state.clipped_step_count,
            all_reduce_sum(self._to_scalar(module.flops)),
            *state.loss_sums.values(),
        )
        self.check_finite(math.isfinite(finiteness_probe))
        step_count = state.step - state.last_logged_step
        losses = {f"train/{name}": total / step_count for name, total in zip(state.loss_sums, loss_sums, strict=True)}
        state.last_logged_step = state.step
        state.loss_sums = {}
        seconds = time.perf_counter() - self._interval_start_time
        token_count = state.token_count - self._interval_start_token_count
        row = {
            "step": state.step,
            "train/loss": sum(losses.values()),
            **losses,
            "lr": module.learning_rate,
            "grad_norm": grad_norm,
        }
        if module.loss_scaler:
            row |= {"loss_scale": module.loss_scaler.value, "skipped_steps": state.skipped_step_count}
        return row | {
            "clipped_share": clipped_step_count / state.step,
            "tokens": state.token_count,
            "tokens_per_s": token_count / seconds,
            # This is the model FLOPs utilization (MFU), relative to the measured peak matmul throughput.
            "utilization": flops / seconds / self._peak_flops,
            "flops_per_token": flops / token_count,
        }

    def _compute_validation_metrics(self) -> dict[str, float]:
        self.module.eval()
        with torch.no_grad():
            # Calling through the strategy runs ZeRO's hooks.
            metrics: Any = self.module.trainer.strategy.validation_step()
        self.module.train()
        self.check_finite(math.isfinite(sum(metrics.values())))
        formatted_metrics = "  ".join(f"{name} {round(value, 3):g}" for name, value in metrics.items())
        logger.info(f"step {self.module.state.step:,}, validation: {formatted_metrics}")
        return {f"val/{name}": value for name, value in metrics.items()}

    def _read_scalars(self, *values: Tensor | float) -> list[float]:
        """Return `values` as floats, with a single transfer from the device."""
        return torch.stack([self._to_scalar(value) for value in values]).tolist()

    def _to_scalar(self, value: Tensor | float) -> Tensor:
        """Return `value` as a float64 scalar on the device."""
        if isinstance(value, Tensor):
            return value.to(self.device, torch.float64).reshape(())
        # torch.tensor would copy from the host, which synchronizes with the device.
        return torch.full((), value, dtype=torch.float64, device=self.device)

    def _start_interval(self) -> None:
        self._interval_start_time = time.perf_counter()
        self._interval_start_token_count = self.module.state.token_count
        self.module.flops = 0.0


class CheckpointCallback(OptimizerStepCallback):
    """Saves checkpoints at intervals, at each new best `monitor` value and on a stop signal, like ModelCheckpoint.

    Training waits only for a snapshot on the host, which `writer` then saves.
    """

    def __init__(
        self,
        module: TrainingModule,
        run: Run,
        writer: BackgroundWriter,
        stop_request: StopRequest,
        metrics_callback: MetricsCallback,
    ) -> None:
        """`metrics_callback` must run before this callback."""
        super().__init__(module, run, writer)
        self.stop_request = stop_request
        self.metrics_callback = metrics_callback
        # Signals and clocks differ between ranks, so the ranks must agree on them. They act on the result one step
        # later, because reading it in the same step would synchronize with the device.
        self._requests = AsyncAllReduce(self._get_local_requests, ReduceOp.MAX, self.device)
        self._best_row: MetricsRow | None = None  # The metrics of the best checkpoint. Only rank 0 has them.

    def on_train_start(self, trainer: Any, module: Any) -> None:
        arguments = self.arguments
        if self.is_global_zero and arguments.monitor:
            best_step = checkpoints.find_best_step(
                self.run, arguments.monitor, arguments.monitor_mode, arguments.monitor_after_step
            )
            self._best_row = self.run.read_metrics(after_step=best_step - 1)[0] if best_step else None
        self._last_save_time = time.monotonic()
        self._requests.start()

    def on_step_end(self, step: int) -> None:
        arguments = self.arguments
        self.writer.raise_if_failed()
        signal_number, is_overdue = self._requests.wait()
        is_best = False
        if self.is_due(arguments.eval_every) and step > arguments.monitor_after_step:
            # This cannot be a step late, and the evaluation has just synchronized with the device anyway.
            is_best = all_reduce_max([int(self._update_best_row())], self.device) == [1]
        is_needed = is_best or arguments.is_kept(step) or arguments.is_task_evaluation_due(step)
        if signal_number or is_overdue or is_needed or self.is_due(arguments.checkpoint_every):
            self._start_save(step)
        if step == arguments.step_count:
            self.writer.wait()
            self.module.trainer.should_stop = True
        elif signal_number:
            self.writer.wait()
            raise TrainingInterrupted(signal_number, step)
        else:
            self._requests.start()

    def _get_local_requests(self) -> list[int]:
        """Return this rank's stop signal or 0, and 1 if `checkpoint_minutes` have passed since the last save or 0."""
        is_overdue = time.monotonic() - self._last_save_time > 60 * self.arguments.checkpoint_minutes
        return [self.stop_request.signal, int(is_overdue)]

    def _update_best_row(self) -> bool:
        """Record the metrics of this step if its `monitor` value is the best so far, and return whether it is."""
        monitor = self.arguments.monitor
        row = self.metrics_callback.last_row
        if not self.is_global_zero or not monitor or monitor not in row:
            return False
        sign = 1 if self.arguments.monitor_mode == "min" else -1
        if self._best_row and sign * row[monitor] >= sign * self._best_row[monitor]:
            return False
        self._best_row = row
        return True

    def _start_save(self, step: int) -> None:
        # Waiting before the snapshot keeps only one in memory.
        self.writer.wait()
        self.check_finite(self.module.has_stayed_finite())
        checkpoint = self.module.gather_checkpoint()
        if self.is_global_zero:
            if self.arguments.is_kept(step):
                self._mark_as_kept(step)
            best_step = int(self._best_row["step"]) if self._best_row else None
            self.writer.start(partial(self._write_checkpoint, step, checkpoint, best_step))
        self._last_save_time = time.monotonic()

    def _mark_as_kept(self, step: int) -> None:
        """A marker file keeps the checkpoint even if the run resumes with other arguments."""
        marker_path = get_sidecar_path(self.run.get_checkpoint_directory(step), "keep")
        marker_path.parent.mkdir(exist_ok=True)
        marker_path.touch()

    def _write_checkpoint(self, step: int, checkpoint: checkpoints.Checkpoint, best_step: int | None) -> None:
        """This runs in the thread of `writer`, so it must not use the module or make a CUDA call."""
        # Unlike torch, NumPy starts no thread pool that would compete with training on a CPU.
        if not all(np.isfinite(tensor.numpy()).all() for tensor in checkpoint.weights.values()):
            raise self.create_divergence_error(step)
        self.run.fsync_metrics()
        needed_steps = {best_step, *TaskScores(self.run).list_pending_steps(self.arguments.task_eval_every)}
        checkpoints.save_checkpoint(self.run, step, checkpoint, self.arguments.keep_checkpoints, needed_steps)
