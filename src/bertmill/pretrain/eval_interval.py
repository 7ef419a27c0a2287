"""The default interval between evaluations, which follows the length of an epoch."""

import math

from bertmill.data.examples.budgets import build_phases_for
from bertmill.data.examples.dataset import PretrainingDataset

_MAX_EVAL_INTERVAL = 1000
_EPOCHS_PER_EVALUATION = 2
_MAX_EVALUATION_COUNT = 100
# This is the default of train.log_every, so that an evaluation adds no metrics row.
_EVAL_INTERVAL_MULTIPLE = 10


def resolve_eval_interval(dataset: PretrainingDataset, step_count: int) -> int:
    """Return train.eval_every or, if it is not set, an interval that locates the minimum of the validation loss.

    A run overfits by repeating its text, so a run with short epochs is evaluated more often.
    """
    if eval_every := dataset.config.train.eval_every:
        return eval_every
    steps_per_epoch = step_count / dataset.sizes.count_epochs(build_phases_for(dataset.config, step_count)).max()
    interval = max(_EPOCHS_PER_EVALUATION * steps_per_epoch, step_count / _MAX_EVALUATION_COUNT)
    return min(math.ceil(interval / _EVAL_INTERVAL_MULTIPLE) * _EVAL_INTERVAL_MULTIPLE, _MAX_EVAL_INTERVAL)
