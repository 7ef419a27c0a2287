"""The training session that pretraining and fine-tuning share: start the ranks, resume, track and fit."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pytorch_lightning import Callback

from bertmill.config.schema import MAX_STEP_COUNT, Config, TrainConfig
from bertmill.distributed.collectives import all_reduce_max, broadcast_object, init_process_group
from bertmill.distributed.device import DeviceSetup
from bertmill.distributed.launcher import launch_ranks
from bertmill.runs.run import Run
from bertmill.runtime.errors import USER_FACING_ERRORS, TrainingInterrupted, UserError
from bertmill.runtime.logs import Progress
from bertmill.runtime.process import StopRequest, handle_stop_signals, is_process_owner
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.leases import acquire_lease, record_failure
from bertmill.training.arguments import TrainingArguments
from bertmill.training.background_writer import BackgroundWriter
from bertmill.training.callbacks import CheckpointCallback, MetricsCallback
from bertmill.training.checkpoints import Checkpoint, TrainerState, find_latest_checkpoint, load_checkpoint
from bertmill.training.module import TrainingModule
from bertmill.training.task_evaluation import TaskEvaluationCallback
from bertmill.training.trainer import run_training_steps
from bertmill.training.wandb_logger import WandbLogger
from bertmill.training.workload import Workload

logger = logging.getLogger(__name__)


class TrainingSession:
    """Trains a recorded run from its latest valid checkpoint. All ranks use it together, as a context manager.

    The W&B run stays open until the block ends, so the caller can log final results. A stop signal that arrived during
    the last step is raised then, unless the caller has called `raise_if_interrupted` earlier.
    """

    wandb_logger: WandbLogger

    def __init__(self, run: Run, arguments: TrainingArguments, device_setup: DeviceSetup) -> None:
        self.run = run
        self.arguments = arguments
        self.device_setup = device_setup
        self._is_global_zero = device_setup.context.is_global_zero
        self.resume_directory = broadcast_object(find_latest_checkpoint(run) if self._is_global_zero else None)
        self._exit_stack = ExitStack()
        self._pending_signal = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: Any, exception: Any, exception_traceback: Any) -> None:
        self._exit_stack.__exit__(exception_type, exception, exception_traceback)
        if exception is None:
            self.raise_if_interrupted()

    @property
    def has_final_checkpoint(self) -> bool:
        """Whether the run had taken all its steps before this session."""
        return self.resume_directory == self.run.get_checkpoint_directory(self.arguments.step_count)

    def fit[W: Workload](
        self,
        build_workload: Callable[[Checkpoint | None], W],
        logged_config: Config,
        callbacks: Sequence[Callback] = (),
    ) -> W:
        """Take the remaining steps, and return the workload.

        `build_workload` gets the checkpoint to resume from, if any, and must load its weights. `logged_config` names
        and configures the W&B run. `callbacks` run before those for metrics and checkpoints.
        """
        arguments = self.arguments
        has_remaining_steps = not self.has_final_checkpoint
        checkpoint = None
        resume_message = ""
        if self.resume_directory:
            checkpoint = load_checkpoint(self.resume_directory, with_optimizer_state=has_remaining_steps)
            resume_message = f", resuming after step {TrainerState.from_dict(checkpoint.state['tally']).step:,}"
        workload = build_workload(checkpoint)
        parameter_count = workload.model.count_parameters()
        module = TrainingModule(workload, arguments, self.device_setup, checkpoint) if has_remaining_steps else None
        # The module releases the stored optimizer state when training starts, and this must not keep it in memory.
        del checkpoint
        logger.info(
            f"{arguments.title}: {parameter_count:,} parameters, learning rate {arguments.optim.lr:g}, "
            f"{self.device_setup}{resume_message}; in {self.run.directory}"
        )
        metadata = workload.get_model_metadata() | {
            "parameters": parameter_count,
            "hardware": str(self.device_setup),
            "step_count": arguments.step_count,
            "warmup_steps": arguments.optim.warmup_steps,
        }
        wandb_logger = WandbLogger(
            logged_config, self.run, metadata, self._is_global_zero, logs_task_scores=bool(arguments.task_eval_every)
        )
        self.wandb_logger = self._exit_stack.enter_context(wandb_logger)
        if module:
            self._run_remaining_steps(module, callbacks, logged_config)
        return workload

    def raise_if_interrupted(self) -> None:
        if self._pending_signal:
            raise TrainingInterrupted(self._pending_signal, self.arguments.step_count)

    def _run_remaining_steps(self, module: TrainingModule, callbacks: Sequence[Callback], config: Config) -> None:
        completed_step_count = module.state.step
        stop_request = StopRequest(announce=self._is_global_zero)
        if self._is_global_zero:
            # Without a checkpoint, the row of step 0 is written again too.
            self.run.truncate_metrics(completed_step_count or -1)
            self.run.record_start(completed_step_count)
        with (
            Progress(self.arguments.title, self.arguments.step_count, completed_step_count) as progress,
            handle_stop_signals(stop_request.record_signal),
            # It exits first, so that a stop signal cannot end the process during the last write.
            BackgroundWriter() as writer,
        ):
            metrics_callback = MetricsCallback(module, self.run, writer, self.wandb_logger, progress)
            checkpoint_callback = CheckpointCallback(module, self.run, writer, stop_request, metrics_callback)
            last_step = self.arguments.step_count if self.arguments.is_step_count_final else MAX_STEP_COUNT
            steps = range(completed_step_count + 1, last_step + 1)
            all_callbacks = [*callbacks, metrics_callback, checkpoint_callback]
            if self.arguments.task_eval_every:
                all_callbacks.append(TaskEvaluationCallback(config, metrics_callback, stop_request))
            run_training_steps(module, steps, all_callbacks)
            self.arguments = module.arguments
            [self._pending_signal] = all_reduce_max([stop_request.signal], self.device_setup.device)


def run_distributed(
    train: TrainConfig,
    strategy: str,
    output_directory: Path,
    function: Callable[[DeviceSetup], None],
    allow_auto_compile: bool = True,
) -> None:
    """Call `function` on every rank, while rank 0 holds the lease on `output_directory`.

    Local ranks are started unless srun or torchrun has done so. Without `allow_auto_compile`, only train.compile=true
    compiles the model.
    """
    run_rank = partial(_run_rank, train, strategy, output_directory, function, allow_auto_compile)
    device_count = train.devices or torch.cuda.device_count()
    if DistributedContext.from_environment().world_size > 1 or device_count <= 1:
        run_rank()
        return
    try:
        launch_ranks(device_count, run_rank)
    except UserError as error:
        # A rank that was killed could not record its failure.
        record_failure(output_directory, error)
        raise


def _run_rank(
    train: TrainConfig,
    strategy: str,
    output_directory: Path,
    function: Callable[[DeviceSetup], None],
    allow_auto_compile: bool,
) -> None:
    context = DistributedContext.from_environment()
    device_setup = DeviceSetup.from_config(train, strategy, context, allow_auto_compile)
    is_distributed = device_setup.strategy != "single"
    with ExitStack() as stack:
        if is_process_owner() and (is_distributed or device_setup.device.type == "cuda"):
            stack.push(_exit_on_unexpected_error)
        # DeepSpeed prints to stdout, which is reserved for results.
        stack.enter_context(redirect_stdout(sys.stderr))
        if context.is_global_zero:
            stack.enter_context(acquire_lease(output_directory, wait=False))
        if is_distributed:
            stack.enter_context(init_process_group(context, device_setup.device))
        try:
            function(device_setup)
        except RuntimeError as error:
            # torch has no exception class for running out of CPU memory.
            if "can't allocate memory" in str(error):
                raise MemoryError from None
            raise


def _exit_on_unexpected_error(_type: object, error: BaseException | None, _traceback: object) -> None:
    """Exit immediately. After a CUDA error, a normal exit could wait forever for a data loader or for other ranks."""
    if isinstance(error, Exception) and not isinstance(error, (*USER_FACING_ERRORS, TrainingInterrupted)):
        traceback.print_exception(error)
        sys.stderr.flush()
        os._exit(1)
