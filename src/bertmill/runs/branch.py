"""Locates the run and the checkpoint that `train.branch_from` names."""

from collections.abc import Callable
from pathlib import Path

from bertmill.config.plan import Phase, build_phases, find_last_stable_step, get_phase
from bertmill.config.schema import Config
from bertmill.runs.run import Run
from bertmill.runs.step_exports import list_checkpoint_steps, parse_step
from bertmill.runtime.errors import UserError


def find_parent_run(branch_from: str) -> Run:
    """Return the pretraining run that is, or that holds, the resolved path `branch_from`."""
    path = Path(branch_from)
    run = Run(path.parents[1] if path.parent.name == "checkpoints" else path)
    if not run.exists or run.is_finetuning:
        raise UserError(
            f"train.branch_from={branch_from} is neither a pretraining run that has started nor one of its "
            "checkpoints. Set it to RUN or to RUN/checkpoints/step-N."
        )
    return run


def select_branch_checkpoint(config: Config) -> Path:
    """Return the checkpoint that the run of `config` starts from, as far as that is known without its data."""
    step = select_branch_step(config, lambda _: None if config.has_deferred_step_count else build_phases(config))
    return find_parent_run(str(config.train.branch_from)).get_checkpoint_directory(step)


def select_branch_step(config: Config, build_branch_phases: Callable[[int], list[Phase] | None]) -> int:
    """Return the step of the parent's checkpoint that the run of `config` starts from.

    `build_branch_phases` returns the phases of the branch if it starts from a given step, or None if they are unknown.
    For a run directory, the latest step is preferred at which both runs are in the same phase and neither has begun its
    final decay, so that a run is extended or shortened exactly.
    """
    path = Path(str(config.train.branch_from))
    parent = find_parent_run(str(path))
    steps = list_checkpoint_steps(parent)
    available_text = ", ".join(f"{step:,}" for step in steps) or "none"
    if path != parent.directory:
        steps = [step for step in steps if step == parse_step(path)]
    if not steps:
        raise UserError(
            f"train.branch_from={path}: there is no such checkpoint. The steps that have one are: {available_text}. "
            "To keep more checkpoints of a run, set train.keep_every."
        )
    parent_phases = build_phases(parent.config)
    phases_by_step = {step: build_branch_phases(step) for step in steps}

    def rank_step(step: int) -> tuple[bool, bool, bool, int]:
        phases = phases_by_step[step]
        plans = [parent_phases, phases or parent_phases]
        has_remaining_steps = not phases or step < phases[-1].steps[-1]
        is_before_decay = all(step <= (find_last_stable_step(plan) or step) for plan in plans)
        is_same_phase = len({get_phase(plan, step).name for plan in plans}) == 1
        return has_remaining_steps, is_before_decay, is_same_phase, step

    step = max(steps, key=rank_step)
    if (phases := phases_by_step[step]) and phases[-1].steps[-1] <= step:
        phases = phases_by_step[min(steps)] or phases
        raise UserError(
            f"The branch would end at step {phases[-1].steps[-1]:,}, but {path} starts it after step {min(steps):,}. "
            "The budget is the total, including the parent's steps. Raise it, or choose an earlier checkpoint."
        )
    return step
