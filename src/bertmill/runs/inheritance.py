"""Selects the settings that a command starts from: those of a config.yaml, of a parent, or of the run that it names."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bertmill.config.defaults import INHERITED_DROPOUT_CHANGE, list_changes_since
from bertmill.config.loading import load_configs
from bertmill.config.overrides import get_override_key, get_override_keys
from bertmill.config.resolution import flatten_config, resolve_config
from bertmill.config.schema import BUDGET_KEYS, Config
from bertmill.config.stored_settings import Settings, StoredSettings
from bertmill.runs.branch import find_parent_run
from bertmill.runs.parent_dropout import find_parent_dropout
from bertmill.runs.recorded_settings import (
    exclude_site_settings,
    list_site_settings,
    read_file_settings,
    read_run_settings,
)
from bertmill.runs.run import Run, resolve_recorded_runs
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)

# With these commands, `name=` alone stands for the run's settings. The others use it only to locate the run's model.
_RESUMING_COMMANDS = ("run", "submit", "pretrain", "inspect", "prepare", "vocab", "examples")
# These also resume a submission that only fine-tunes.
_WHOLE_PIPELINE_COMMANDS = ("run", "submit")
# A branch may change these keys of the `model` section, because no parameter depends on them.
_CHANGEABLE_MODEL_KEYS = ("model.name", "model.dropout", "model.default_lr", "model.default_warmup_share")


def load_run_configs(
    arguments: Sequence[str],
    config_dir: Path | None = None,
    sweep: bool = False,
    config_file: Path | None = None,
    command: str = "run",
) -> list[Config]:
    """Return the configs that `command` runs: those of `load_configs`, with stored settings and recorded runs applied.

    `config_file` is the config.yaml to start from.
    """
    file_settings = None
    if config_file:
        file_settings = read_file_settings(config_file)
        if site_keys := [key for key in list_site_settings(config_file) if key not in get_override_keys(arguments)]:
            logger.info(f"--config ignores these site settings. Set those that you need: {', '.join(site_keys)}.")
    finder = _SettingsFinder(command, file_settings)
    return resolve_recorded_runs(load_configs(_drop_repeated_budgets(arguments), config_dir, sweep, finder.find))


@dataclass(frozen=True)
class _SettingsFinder:
    command: str
    file_settings: Settings | None

    def find(self, composed_config: Config, defaults_version: int) -> StoredSettings | None:
        config = resolve_config(composed_config)
        if self.file_settings is not None:
            if not config.train.branch_from:
                return StoredSettings(self.file_settings)
            stored = _inherit_from_parent(config)
            return replace(stored, values=stored.values | self.file_settings)
        if config.train.branch_from:
            resumed_branch = _resume_branch(config, composed_config) if composed_config.name else None
            return resumed_branch or _inherit_from_parent(config)
        if not config.corpus.is_configured:
            return self._resume_by_name(config) if composed_config.name else None
        if config.model.pretrained and INHERITED_DROPOUT_CHANGE not in list_changes_since(defaults_version):
            dropout = find_parent_dropout(config)
            return None if dropout is None else StoredSettings({"model.dropout": dropout})
        return None

    def _resume_by_name(self, config: Config) -> StoredSettings | None:
        if self.command not in _RESUMING_COMMANDS:
            return None
        run = Run.from_config(config)
        has_task = config.task.is_configured
        # Such a command fine-tunes an encoder that needs no more pretraining, and is complete as it is.
        if has_task and (run.is_finished or config.model.pretrained or config.task.init == "random"):
            return None
        settings = read_run_settings(run, needs_pretraining=has_task or self.command not in _WHOLE_PIPELINE_COMMANDS)
        return StoredSettings(settings) if settings else None


def _drop_repeated_budgets(arguments: Sequence[str]) -> list[str]:
    """Keep only the last budget of a branch, so that a new one can be appended to the command of its parent."""
    if "train.branch_from" not in get_override_keys(arguments):
        return list(arguments)
    budgets = [argument for argument in arguments if get_override_key(argument) in BUDGET_KEYS]
    replaced_budgets = set([budget for budget in budgets if not budget.endswith("=null")][:-1]) - set(budgets[-1:])
    return [argument for argument in arguments if argument not in replaced_budgets]


def _resume_branch(config: Config, composed_config: Config) -> StoredSettings | None:
    """Return the settings of the started branch that `config` names, which no longer needs its parent."""
    run = Run.from_config(config)
    settings = read_run_settings(run) if run.exists else None
    if not settings or not settings["train.branch_from"]:
        return None
    # The name of a deleted parent resolves to a path in the current directory instead.
    recorded_path = settings["train.branch_from"]
    is_same_parent = recorded_path == str(run.directory.parent / str(composed_config.train.branch_from))
    return StoredSettings(settings, {"train.branch_from": recorded_path} if is_same_parent else {})


def _inherit_from_parent(config: Config) -> StoredSettings:
    try:
        parent = find_parent_run(str(config.train.branch_from))
    except UserError as error:
        raise UserError(f"{error} To resume a branch whose parent was deleted, use its name= alone.") from None
    settings = read_run_settings(parent) or {}
    parent_config = parent.config
    settings |= dict.fromkeys((*BUDGET_KEYS, "train.max_epochs"))
    settings |= {
        "train.steps": parent.step_count,
        "optim.lr": parent_config.optim.lr,
        "optim.warmup_steps": parent_config.optim.warmup_steps,
        "phases": list(map(_keep_derived_steps, parent_config.phases)),
    }
    del settings["train.branch_from"], settings["train.skip_batches"]
    # A run in another working directory may belong to another user.
    if parent.directory.parent.resolve() != config.run_directory.parent.resolve():
        settings = exclude_site_settings(settings)
    # The command of the parent may be repeated with its name, which the branch cannot have.
    has_parent_name = config.run_directory.resolve() == parent.directory.resolve()
    forced_values: Settings = {"name": None} if has_parent_name else {}
    # If the parent continued an unfinished run, it recorded the checkpoint that its command selected.
    if str(settings["model.pretrained"]).startswith(f"{config.model.pretrained}/checkpoints/"):
        forced_values["model.pretrained"] = settings["model.pretrained"]
    return StoredSettings(settings, forced_values, validate=partial(_validate_branch, parent, settings))


def _keep_derived_steps(phase: Settings) -> Settings:
    """Return `phase` with its resolved step count as its budget, so that other data does not move its end."""
    return {key: value for key, value in phase.items() if key not in ("tokens", "epochs") or "steps" not in phase}


def _validate_branch(parent: Run, parent_settings: Settings, config: Config) -> None:
    differences = [
        f"{key}={parent_settings[key]} (now {value})"
        for key, value in flatten_config(config).items()
        if (key.startswith(("model.", "vocab.")) or key in ("objective.name", "objective._target_", "optim.name"))
        and key not in _CHANGEABLE_MODEL_KEYS
        and value != parent_settings[key]
    ]
    if differences:
        raise UserError(
            "A branch keeps the architecture, the vocabulary, the objective and the optimizer of its parent, and "
            f"{parent.directory} has {', '.join(differences)}. Remove those settings, or train.branch_from."
        )
