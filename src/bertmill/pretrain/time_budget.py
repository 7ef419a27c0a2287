"""Converts train.hours to a number of steps.

A run with a stable learning rate times its own steps, and fixes its step count when the decay must begin. Any other run
needs its step count from the start, so it first times calibration steps whose results are discarded.
"""

import gc
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from pytorch_lightning import Callback

from bertmill.config.plan import Phase, find_last_stable_step
from bertmill.config.resolution import resolve_step_count
from bertmill.config.schedules import MaskRateSchedule
from bertmill.config.schema import MAX_STEP_COUNT, Config
from bertmill.data.examples.budgets import CorpusSizes, build_phases_for, find_step_count, limit_step_count
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.distributed.collectives import all_reduce_max, broadcast_object
from bertmill.pretrain.eval_interval import resolve_eval_interval
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.runtime.process import StopRequest, handle_stop_signals
from bertmill.training.module import TrainingModule
from bertmill.training.trainer import run_training_steps

logger = logging.getLogger(__name__)

_CALIBRATION_BUDGET_FRACTION = 0.03
_MAX_CALIBRATION_SECONDS = 60
_UNTIMED_STEP_COUNT = 2
# Steps are timed in about this many blocks. Synchronizing after each step would leave a GPU idle in between.
_TIMED_BLOCK_COUNT = 8
# The cost of evaluating an example, relative to training on it.
_RELATIVE_EVALUATION_COST = 0.4
# A branch whose decay alone needs more than this multiple of its budget is an error.
_MAX_BUDGET_OVERRUN = 1.25

ModuleBuilder = Callable[[PretrainingDataset], TrainingModule]


def is_self_timed(config: Config) -> bool:
    """Return whether `config` has train.hours, and nothing before its decay depends on the step count."""
    has_constant_settings = not (config.phases or config.examples.long_share or config.objective.final_mask_rate)
    has_stable_phase = find_last_stable_step(build_phases_for(config, MAX_STEP_COUNT)) > 0
    return bool(config.train.hours and has_constant_settings and has_stable_phase)


def estimate_step_count(dataset: PretrainingDataset, build_module: ModuleBuilder, completed_step_count: int) -> int:
    """Return the step count at which the steps after `completed_step_count` fill train.hours, with validation.

    All ranks must call this together.
    """
    start_time = time.perf_counter()
    config = dataset.config
    assert config.train.hours
    budget_seconds = 3600 * config.train.hours
    logger.info(f"pretrain: timing a few steps, to see how many fit into train.hours={config.train.hours:g}.")
    calibration_seconds = _get_calibration_seconds(budget_seconds)
    # A batch ramp is timed at its full batch size.
    timed_phases = {phase.name: phase for phase in build_phases_for(config, MAX_STEP_COUNT)}
    seconds_per_example = {
        name: _time_step(dataset, phase, build_module, calibration_seconds / len(timed_phases)) / phase.batch_size
        for name, phase in timed_phases.items()
    }
    evaluation_seconds = _count_evaluation_examples(dataset) * next(iter(seconds_per_example.values()))

    def compute_seconds(step_count: int) -> float:
        seconds = evaluation_seconds * (
            1 + max(step_count - completed_step_count, 0) / resolve_eval_interval(dataset, step_count)
        )
        for phase in build_phases_for(config, step_count):
            seconds += (
                phase.count_steps_after(completed_step_count) * phase.batch_size * seconds_per_example[phase.name]
            )
        return seconds

    remaining_seconds = budget_seconds - (time.perf_counter() - start_time)
    step_count = broadcast_object(find_step_count(compute_seconds, remaining_seconds))
    speed_text = " and ".join(
        f"{seconds_per_example[name] * phase.batch_size:.3g}" for name, phase in timed_phases.items()
    )
    warmup_steps = config.optim.warmup_steps or 0
    if step_count < max(warmup_steps, completed_step_count + 1):
        requirement = f"optim.warmup_steps={warmup_steps}" if warmup_steps > completed_step_count else "any step"
        raise UserError(
            f"train.hours={config.train.hours:g} is too short: at {speed_text} s per step, there is no time for "
            f"{requirement}."
        )
    logger.info(f"pretrain: at {speed_text} s per step, that is {step_count - completed_step_count:,} steps.")
    return step_count


def _get_calibration_seconds(budget_seconds: float) -> float:
    return min(_CALIBRATION_BUDGET_FRACTION * budget_seconds, _MAX_CALIBRATION_SECONDS)


def _count_evaluation_examples(dataset: PretrainingDataset) -> float:
    """Return the number of training examples that cost as much as one evaluation."""
    batches = [dataset.get_validation_batch(), *dataset.get_validation_batches_by_source().values()]
    return _RELATIVE_EVALUATION_COST * sum(len(example_indices) for _, example_indices in batches)


def _time_step(dataset: PretrainingDataset, phase: Phase, build_module: ModuleBuilder, duration: float) -> float:
    """Return the seconds per step of `phase`, timed for about `duration` seconds."""
    config = dataset.config
    steps = range(1, MAX_STEP_COUNT + 1)
    mean_mask_rate = phase.mask_schedule.compute_mask_rate(phase.steps[len(phase.steps) // 2])
    # The weights do not affect the speed, so the cheapest initialization is used, and they are not updated.
    config = resolve_step_count(replace(config, model=replace(config.model, init="normal")), len(steps))
    timed_phase = replace(
        phase,
        steps=steps,
        mask_schedule=MaskRateSchedule(mean_mask_rate, mean_mask_rate, steps),
        lr_schedule=replace(phase.lr_schedule, peak_lr=0.0),
    )
    timer = StepTimerCallback(duration)
    with handle_stop_signals(timer.stop_request.record_signal):
        run_training_steps(build_module(PretrainingDataset(dataset.directories, config, [timed_phase])), steps, [timer])
    # This frees the weights and the optimizer state of the calibration.
    gc.collect()
    return timer.seconds_per_step


class StepTimerCallback(Callback):
    """Times blocks of optimizer steps, and stops training after `duration` seconds."""

    def __init__(self, duration: float) -> None:
        self.stop_request = StopRequest(announce=False)
        self._duration = duration
        self._block_end_step = 1
        self._steps: list[int] = []
        self._end_times: list[float] = []

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = module.state.step
        if not batch.is_last_micro_batch or step < self._block_end_step:
            return
        # Reading a value synchronizes with the device.
        module.has_stayed_finite()
        end_time = time.perf_counter()
        [signal_number] = all_reduce_max([self.stop_request.signal], module.device_setup.device)
        if signal_number:
            raise TrainingInterrupted(signal_number, step=0)
        if step >= _UNTIMED_STEP_COUNT:
            self._steps.append(step)
            self._end_times.append(end_time)
        block_size = 1
        is_finished = False
        if len(self._steps) > 2:
            block_size = math.ceil(self._duration / _TIMED_BLOCK_COUNT / self.seconds_per_step)
            is_finished = end_time - self._end_times[0] > self._duration
        self._block_end_step, trainer.should_stop = broadcast_object((step + block_size, is_finished))

    @property
    def seconds_per_step(self) -> float:
        """The lower quartile over the blocks, because new shapes and other programs only ever slow a block down."""
        return float(np.quantile(np.diff(self._end_times) / np.diff(self._steps), 0.25))


class StablePhaseTimerCallback(Callback):
    """Times the stable phase, and revises the step count until the decay begins, so that the run fills train.hours.

    The checkpoints store the elapsed time, so the budget spans restarts. This must precede the other callbacks.
    """

    def __init__(
        self, dataset: PretrainingDataset, sizes: CorpusSizes, set_step_count: Callable[[TrainingModule, int], None]
    ) -> None:
        self._config = dataset.config
        self._branch_step = dataset.start_position.step
        self._max_step_count = limit_step_count(dataset.config, sizes, MAX_STEP_COUNT)
        self._evaluation_step_count = _count_evaluation_examples(dataset) / dataset.config.train.batch_size
        self._set_step_count = set_step_count
        self._reference: tuple[int, float] | None = None  # The step and the time from which the speed is measured.

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # The time in a parent's checkpoint belongs to the parent's budget.
        elapsed_seconds = 0.0 if module.state.step == self._branch_step else module.state.elapsed_seconds
        self._start_time = time.perf_counter() - elapsed_seconds
        self._next_revision_step = module.state.step + _UNTIMED_STEP_COUNT

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if not batch.is_last_micro_batch:
            return
        step = module.state.step
        step_count = module.arguments.step_count
        is_due = step >= self._next_revision_step and step < step_count and step <= self._find_stable_end(step_count)
        if is_due:
            # Reading a value synchronizes with the device.
            module.has_stayed_finite()
        module.state.elapsed_seconds = time.perf_counter() - self._start_time
        if is_due:
            self._revise_step_count(module, step, module.state.elapsed_seconds)

    def _revise_step_count(self, module: TrainingModule, step: int, elapsed_seconds: float) -> None:
        if not self._reference:
            self._reference = (step, elapsed_seconds)
            self._next_revision_step = step + _UNTIMED_STEP_COUNT
            return
        assert self._config.train.hours
        budget_seconds = 3600 * self._config.train.hours
        reference_step, reference_seconds = self._reference
        # All ranks must decide alike, so they use the clock of rank 0.
        elapsed_seconds, timed_seconds = broadcast_object((elapsed_seconds, elapsed_seconds - reference_seconds))
        if timed_seconds < _get_calibration_seconds(budget_seconds):
            self._next_revision_step = step + step - reference_step
            return
        seconds_per_step = timed_seconds / (step - reference_step)
        remaining_step_count = (budget_seconds - elapsed_seconds) / seconds_per_step - self._evaluation_step_count
        # The steps that were taken at the stable rate cannot become part of the decay.
        min_step_count = max(find_step_count(self._find_stable_end, step - 1), step) + 1
        if self._branch_step and module.arguments.step_count == self._max_step_count:
            self._validate_branch_decay(min_step_count, seconds_per_step, budget_seconds)
        step_count = min(max(step + int(remaining_step_count), min_step_count), self._max_step_count)
        self._set_step_count(module, step_count)
        # The revisions thin out at first, and become frequent again just before the decay.
        interval = min(step - reference_step, (self._find_stable_end(step_count) - step) // 2)
        self._next_revision_step = step + max(interval, 1)

    def _validate_branch_decay(self, min_step_count: int, seconds_per_step: float, budget_seconds: float) -> None:
        """The decay is a fraction of all steps, including the parent's, so it may be longer than the budget."""
        min_seconds = (min_step_count - self._branch_step) * seconds_per_step
        if min_seconds > _MAX_BUDGET_OVERRUN * budget_seconds:
            affordable_step_count = budget_seconds / seconds_per_step
            raise UserError(
                f"train.hours={self._config.train.hours:g} is too short: the decay of this branch takes "
                f"{min_seconds / 3600:.3g} hours. Raise it, or set optim.decay_fraction to at most "
                f"{affordable_step_count / (self._branch_step + affordable_step_count):.2g}."
            )

    def _find_stable_end(self, step_count: int) -> int:
        return find_last_stable_step(build_phases_for(self._config, step_count))
