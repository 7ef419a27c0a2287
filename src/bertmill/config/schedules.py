"""The learning rate and the masking rate as pure functions of the step, which counts from 1."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class LearningRateSchedule:
    """A decay over `steps` from `peak_lr`, which would reach zero one step later, and the linear warmup of the run."""

    name: str  # One of SCHEDULE_NAMES.
    peak_lr: float
    steps: range
    warmup_steps: int
    decay_fraction: float = 0.0  # It applies only to "wsd".

    @property
    def last_stable_step(self) -> int:
        """The last step before the decay, whose learning rate does not depend on where `steps` ends."""
        if self.name == "constant":
            return self.steps[-1]
        if self.name == "wsd":
            return self.steps[-1] - max(round(self.decay_fraction * len(self.steps)), 1)
        return self.steps.start - 1

    def compute_learning_rate(self, step: int) -> float:
        warmup_factor = step / max(self.warmup_steps, 1)
        return self.peak_lr * min(warmup_factor, self._compute_decay_factor(step))

    def _compute_decay_factor(self, step: int) -> float:
        if self.name in ("linear", "cosine"):
            peak_step = max(self.warmup_steps, self.steps.start)
        else:
            peak_step = self.last_stable_step
        if step <= peak_step:
            return 1.0
        remaining_fraction = (self.steps.stop - step) / (self.steps.stop - peak_step)
        if self.name == "cosine":
            return (1 - math.cos(math.pi * remaining_fraction)) / 2
        if self.name == "wsd":
            # This is the decay of ModernBERT (Warner et al., 2024).
            return 1 - math.sqrt(1 - remaining_fraction)
        return remaining_fraction


@dataclass(frozen=True)
class MaskRateSchedule:
    """A linear change from `initial_rate` at the first of `steps` to `final_rate` at the last."""

    initial_rate: float
    final_rate: float
    steps: range

    def compute_mask_rates(self, steps: np.ndarray) -> np.ndarray:
        if self.initial_rate == self.final_rate:
            return np.full(len(steps), self.initial_rate)
        return np.interp(
            steps, [self.steps.start, max(self.steps.stop - 1, self.steps.start)], [self.initial_rate, self.final_rate]
        )

    def compute_mask_rate(self, step: int) -> float:
        return float(self.compute_mask_rates(np.array([step]))[0])
