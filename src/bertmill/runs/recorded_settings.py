"""Reads the settings that a run directory or a config.yaml records, in the form in which a command requested them."""

import glob
import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertmill.config.derived_values import find_derived_budget_keys, find_derived_keys
from bertmill.config.loading import read_config_file
from bertmill.config.resolution import flatten_config, get_experiment_settings
from bertmill.config.schema import AUTO_STEP_COUNT, DEFAULT_STEP_COUNT, Config
from bertmill.config.stored_settings import Settings
from bertmill.runs.resume import load_config_snapshot, validate_unchanged_settings
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)

CONFIG_FILE_NAME = "config.yaml"
# Reading a record raises one of these if it is missing, corrupt, or from a newer version or another program.
UNREADABLE_RECORD_ERRORS = (UserError, OSError, LookupError, TypeError, AttributeError)
# These keys and sections describe one command, so a later command never inherits them.
_COMMAND_KEYS = ("workdir", "name", "each", "export", "predict", "inspect", "compare")
# These describe the user's hardware and accounts. Jobs execute some of the `cluster` values as shell code.
_SITE_KEYS = (
    "cluster",
    "wandb",
    "workers",
    "strategy",
    "train.devices",
    "train.nodes",
    "train.micro_batch_size",
    "train.activation_checkpointing",
    "train.compile",
)
PATH_KEYS = (
    "corpus.path",
    "corpus.validation_path",
    "corpus.decontaminate",
    "vocab.pretrained",
    "objective.teacher",
    "objective.dictionary",
    "model.pretrained",
    "train.branch_from",
    "task.train",
    "task.dev",
    "task.test",
    "task.dataset",
)


def read_run_settings(run: Run, needs_pretraining: bool = True) -> Settings | None:
    """Return the settings that resume `run`, or None if it was neither started nor submitted.

    The experiment is that of its record, and the other settings are those of its latest submission. Without
    `needs_pretraining`, that submission may be one of a fine-tuning alone.
    """
    config = _find_submitted_config(run, needs_pretraining)
    if config:
        settings = flatten_config(config)
        if not config.corpus.is_configured and "optim.lr" in find_derived_keys(config):
            # If it is set, it applies to the task.
            del settings["optim.lr"]
    elif run.exists:
        config = run.config
        # The record's config has the resolved step count and warmup, and its experiment has the requested ones.
        settings = flatten_config(config) | {"train.steps": AUTO_STEP_COUNT} | run.record["experiment"]
    else:
        return None
    return _exclude_keys(_follow_moved_paths(settings, run), _COMMAND_KEYS)


def read_file_settings(path: Path) -> Settings:
    """Return the settings in the config.yaml at `path`, without its derived values and its site settings."""
    config = read_config_file(path)
    settings = flatten_config(config)
    requested_settings = _read_requested_settings(Run(path.parent), settings)
    # A branch has inherited its learning rate and warmup, which cannot be derived from its own settings.
    derived_keys = {
        key for key in find_derived_keys(config) if not (config.train.branch_from and key.startswith("optim."))
    }
    if config.has_deferred_step_count and requested_settings.get("optim.warmup_steps") is not None:
        derived_keys.discard("optim.warmup_steps")
    elif "optim.warmup_steps" in requested_settings and requested_settings["optim.warmup_steps"] is None:
        derived_keys.add("optim.warmup_steps")

    train = config.train
    step_count = train.steps
    if train.max_epochs:
        step_count = requested_settings.get("train.steps", max(train.steps, DEFAULT_STEP_COUNT))
    derived_keys |= find_derived_budget_keys(replace(config, train=replace(train, steps=step_count)))
    is_ambiguous = step_count != train.steps and not requested_settings and "train.max_epochs" not in derived_keys
    if is_ambiguous and not (train.hours or train.tokens or train.epochs):
        logger.warning(
            f"{path}: the step count is derived again from train.max_epochs={train.max_epochs:g}. If the run's "
            f"command set it, add train.steps={train.steps}."
        )
    settings |= {"train.steps": step_count, "phases": list(map(_drop_derived_steps, config.phases))}
    if path.absolute().parent.parent.name == "runs":
        settings = _follow_moved_paths(settings, Run(path.absolute().parent))
    return exclude_site_settings(_exclude_keys(settings, (*_COMMAND_KEYS, *derived_keys)))


def relocate_config(config: Config, run: Run) -> Config:
    """Return `config`, which is stored in `run`, with the current name, workdir and paths of that run."""
    settings = _follow_moved_paths(flatten_config(config), run)
    values: Settings = config.to_dict() | {"workdir": str(run.directory.parents[1]), "name": run.directory.name}
    for key in PATH_KEYS:
        section_name, _, field_name = key.partition(".")
        values[section_name][field_name] = settings[key]
    return Config.from_dict(values)


def exclude_site_settings(settings: Settings) -> Settings:
    return _exclude_keys(settings, _SITE_KEYS)


def list_site_settings(path: Path) -> list[str]:
    """Return the keys of the site settings that the config.yaml at `path` has changed from their defaults."""
    settings = flatten_config(read_config_file(path))
    default_settings = flatten_config(Config())
    site_keys = settings.keys() - exclude_site_settings(settings).keys()
    return sorted(key for key in site_keys if settings[key] != default_settings[key])


def _exclude_keys(settings: Settings, keys_and_sections: tuple[str, ...]) -> Settings:
    return {
        key: value
        for key, value in settings.items()
        if key not in keys_and_sections and key.partition(".")[0] not in keys_and_sections
    }


def _find_submitted_config(run: Run, needs_pretraining: bool) -> Config | None:
    for submission_directory in reversed(run.list_submissions()):
        config = load_config_snapshot(submission_directory / "config.json")
        if not (config.corpus.is_configured and config.has_pretraining):
            if not needs_pretraining and config.task.is_configured and (run.is_finished or not run.is_started):
                return config
        elif not run.exists or _is_same_experiment(run, config):
            return config
    return None


def _is_same_experiment(run: Run, config: Config) -> bool:
    """Return False if `config` was submitted under the name of `run`, and another experiment then took that name."""
    try:
        validate_unchanged_settings(run.directory, run.record["experiment"], run.config.workdir, config)
    except UserError:
        return False
    return True


def _read_requested_settings(run: Run, file_settings: Settings) -> Settings:
    """Return the experiment in the record of `run`, if it has one, without the keys that its config.yaml changes."""
    # The file may have been copied next to any other run.json.
    with suppress(*UNREADABLE_RECORD_ERRORS):
        experiment = run.record["experiment"]
        recorded_settings = flatten_config(run.config)
        if recorded_settings["name"] == file_settings["name"]:
            keys = get_experiment_settings(run.config)
            return {key: experiment[key] for key in keys if recorded_settings[key] == file_settings[key]}
    return {}


def _drop_derived_steps(phase: Settings) -> Settings:
    has_other_budget = phase.keys() & {"tokens", "epochs", "share"}
    return {key: value for key, value in phase.items() if key != "steps" or not has_other_budget}


def _follow_moved_paths(settings: Settings, run: Run) -> Settings:
    """Return `settings` with the current path of each file that has moved together with the workdir of `run`."""
    workdir = run.directory.parents[1]

    def follow_path(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(follow_path, value))
        if not isinstance(value, str) or not value.startswith("/"):
            return value
        moved_path = os.path.normpath(workdir / os.path.relpath(value, settings["workdir"]))
        has_moved = Path(moved_path).exists() or any(glob.iglob(moved_path, recursive=True))  # noqa: PTH207
        return moved_path if has_moved else value

    if str(workdir) == settings["workdir"]:
        return settings
    return settings | {key: follow_path(settings[key]) for key in PATH_KEYS}
