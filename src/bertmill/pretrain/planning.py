"""Plans a new run from the sizes of its data: the steps of its phases, its step count and its branch step."""

from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from bertmill.config.plan import Phase, build_phases
from bertmill.config.resolution import get_source_names
from bertmill.config.schema import Config
from bertmill.data.examples.budgets import CorpusSizes, History, plan_step_count, resolve_phase_budgets
from bertmill.runs.branch import find_parent_run, select_branch_step
from bertmill.runs.run import Run
from bertmill.storage.atomic import MANIFEST, read_json


class RunPlan(NamedTuple):
    config: Config  # It has the step counts of its phases and, except under train.hours, of the run.
    sizes: CorpusSizes  # Those of a branch have the history that it inherits.


def plan_run(config: Config, sizes: CorpusSizes) -> RunPlan:
    """Return the plan that the run of `config` has recorded or, if it has not started, a new one."""
    run = Run.from_config(config)
    if run.exists:
        config = replace(config, train=replace(config.train, steps=run.step_count), phases=run.config.phases)
        return RunPlan(config, replace(sizes, history=History.from_dict(run.record.get("branch"))))
    config = resolve_phase_budgets(config, sizes)
    if not config.train.branch_from:
        return _fit_budget(config, sizes)
    parent = find_parent_run(config.train.branch_from)

    @cache
    def plan_branch_from(step: int) -> RunPlan:
        return _fit_budget(config, replace(sizes, history=_compute_history(parent, step, config)))

    def build_branch_phases(step: int) -> list[Phase] | None:
        return None if config.train.hours else build_phases(plan_branch_from(step).config)

    return plan_branch_from(select_branch_step(config, build_branch_phases))


def _fit_budget(config: Config, sizes: CorpusSizes) -> RunPlan:
    if config.train.hours:
        return RunPlan(config, sizes)
    return RunPlan(replace(config, train=replace(config.train, steps=plan_step_count(config, sizes))), sizes)


def _compute_history(parent: Run, step: int, config: Config) -> History:
    """Return what `parent` had read after `step`, for the sources of `config`."""
    source_names = get_source_names(config.corpus)
    parent_config = parent.config
    with suppress(FileNotFoundError):
        sizes = CorpusSizes.from_directories(parent.data_directories, parent_config)
        sizes = replace(sizes, history=History.from_dict(parent.record.get("branch")))
        phases = [
            replace(phase, steps=phase.steps[: step + 1 - phase.steps.start])
            for phase in build_phases(parent_config)
            if phase.steps.start <= step
        ]
        epochs = dict(
            zip(get_source_names(parent_config.corpus), sizes.count_total_epochs(phases).tolist(), strict=True)
        )
        return History(step, sizes.count_total_tokens(phases), {name: epochs.get(name, 0.0) for name in source_names})
    # The parent's data was deleted, so only its token count is known.
    token_count = read_json(parent.get_checkpoint_directory(step) / MANIFEST)["state"]["tally"]["tokens"]
    return History(step, token_count, dict.fromkeys(source_names, 0.0))
