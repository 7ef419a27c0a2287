"""Starts a branch: a new run that takes over the checkpoint and the data position of its parent at one step."""

import logging
import math
import shutil
from pathlib import Path

from bertmill.config.plan import Phase, build_phases, compute_learning_rate, find_last_stable_step, get_phase
from bertmill.config.resolution import get_source_names
from bertmill.config.schema import Config
from bertmill.data.examples.position import DataPosition, StreamPosition
from bertmill.runs.branch import find_parent_run
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import discard_directory, fsync_path, get_sidecar_path, get_staging_directory
from bertmill.storage.links import link_or_copy_file
from bertmill.training.checkpoints import is_valid_checkpoint

logger = logging.getLogger(__name__)


def get_data_position(run: Run, step: int) -> DataPosition:
    """Return the position of `run` after `step`."""
    config = run.config
    start_position = DataPosition.from_dict(run.record.get("branch"))
    return start_position.advance_to(step, build_phases(config), get_source_names(config.corpus))


def plan_branch(config: Config, step: int) -> DataPosition:
    """Return the position at which the branch of the resolved `config` starts from its parent's `step`."""
    parent = find_parent_run(str(config.train.branch_from))
    logger.info(f"pretrain: branching from step {step:,} of {parent.directory}.")
    _log_other_history(parent.config, config, step)
    position = get_data_position(parent, step)
    next_phase = get_phase(build_phases(config), step + 1)
    source_names = get_source_names(config.corpus)
    _log_ignored_learning_rate(parent.config, config, next_phase)
    stream = position.streams.get(next_phase.seq_len, StreamPosition())
    if new_names := position.enter_phase(next_phase, source_names).store_offsets.keys() - stream.store_offsets.keys():
        logger.info(f"pretrain: the branch starts a new epoch of {', '.join(sorted(new_names))}.")
    if not config.train.skip_batches:
        return position
    return position.skip_batches(config.train.skip_batches, next_phase, source_names)


def import_parent_checkpoint(run: Run, config: Config) -> None:
    """Give the branch `run` its parent's checkpoint unless it has one. From then on, it resumes like any other run."""
    if run.list_checkpoints():
        return
    directory = run.get_checkpoint_directory(run.branch_step)
    source_directory = verify_parent_checkpoint(config, run.branch_step)
    staging_directory = get_staging_directory(directory)
    if staging_directory.exists():
        discard_directory(staging_directory)
    shutil.copytree(source_directory, staging_directory, copy_function=_link_or_copy)
    if run.branch_step == find_last_stable_step(build_phases(config)):
        get_sidecar_path(directory, "keep").touch()
    staging_directory.rename(directory)


def verify_parent_checkpoint(config: Config, step: int) -> Path:
    """Return the directory of the parent's checkpoint of `step`. Raise UserError unless it is valid."""
    directory = find_parent_run(str(config.train.branch_from)).get_checkpoint_directory(step)
    if not is_valid_checkpoint(directory):
        problem = "is corrupt" if directory.exists() else "was deleted"
        raise UserError(f"train.branch_from: {directory} {problem}. Choose another checkpoint.")
    return directory


def _link_or_copy(source: str, destination: str) -> None:
    """A checkpoint file is never modified, so two runs can share it."""
    link_or_copy_file(Path(source), Path(destination))
    fsync_path(Path(destination))


def _log_other_history(parent_config: Config, config: Config, step: int) -> None:
    """Log each schedule whose value at `step` is not the parent's, because the branch then continues with a jump."""
    parent_phases = build_phases(parent_config)
    phases = build_phases(config)
    parent_name, name = (get_phase(plan, step).name for plan in (parent_phases, phases))
    if parent_name != name and len(parent_phases) > 1:
        logger.warning(f"pretrain: step {step:,} was in the phase {parent_name}, but is in the branch's phase {name}.")
    values = {
        "learning rate": [compute_learning_rate(plan, step) for plan in (parent_phases, phases)],
        "masking rate": [
            get_phase(plan, step).mask_schedule.compute_mask_rate(step) for plan in (parent_phases, phases)
        ],
    }
    for name, (parent_value, value) in values.items():
        if not math.isclose(parent_value, value):
            logger.warning(
                f"pretrain: the {name} was {parent_value:.3g} at step {step:,}, where the branch's schedule has "
                f"{value:.3g}. The branch therefore differs from a run that had its settings from the start."
            )


def _log_ignored_learning_rate(parent_config: Config, config: Config, next_phase: Phase) -> None:
    peak_lr = next_phase.lr_schedule.peak_lr
    if config.optim.lr not in (parent_config.optim.lr, peak_lr):
        logger.warning(
            f"pretrain: optim.lr={config.optim.lr:g} does not apply to the phase {next_phase.name}, which has the "
            f"learning rate {peak_lr:g}. To change that, set phases.{next_phase.name}.lr."
        )
