"""Composes validated configs from command-line arguments, with Hydra."""

import logging
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast, get_args

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException, ValidationError

from bertmill.config.composition import compose_node
from bertmill.config.defaults import BASELINE_VALUES, get_defaults_version
from bertmill.config.model_names import find_model_name_error
from bertmill.config.overrides import (
    ConfigGroups,
    build_unknown_key_error,
    format_hydra_override,
    get_override_key,
    get_override_keys,
    quote_string,
)
from bertmill.config.phases import normalize_phases, override_phase
from bertmill.config.plugin_resolution import resolve_plugins
from bertmill.config.registry import ENCODERS, TASKS
from bertmill.config.resolution import flatten_config, normalize_string_list, resolve_config
from bertmill.config.schema import KEY_TYPES, PARAMS_KEYS, CompareConfig, Config, ModelConfig, StringList
from bertmill.config.sources import build_schema_node, initialize_hydra, register_config_directory
from bertmill.config.stored_settings import (
    StoredSettings,
    StoredSettingsFinder,
    apply_stored_settings,
    drop_stale_budget,
    drop_stale_corpus_settings,
    flatten_values,
    update_literally,
)
from bertmill.config.unused_overrides import find_unused_overrides
from bertmill.config.user_yaml import read_settings_file
from bertmill.config.validation import validate_config, validate_sweep, validate_values
from bertmill.runtime.errors import UserError
from bertmill.runtime.resources import get_resource_directory

logger = logging.getLogger(__name__)

_TYPE_NAMES = {int: "an integer", float: "a number", bool: "true or false", str: "a string", type(None): "null"}


class LoadedConfigs(list[Config]):
    """The configs of one command. `reload(defaults_version)` composes that command with earlier defaults.

    `model_name_errors` has a message for each model with a misleading name. `resolve_recorded_runs` raises it unless
    a run was already started with that model.
    """

    def __init__(
        self, configs: list[Config], reload: Callable[[int], list[Config]], model_name_errors: dict[ModelConfig, str]
    ) -> None:
        super().__init__(configs)
        self.reload = reload
        self.model_name_errors = model_name_errors


@dataclass(frozen=True)
class _ComposedRun:
    """The unresolved `config` that Hydra composed from `overrides`, on top of any `stored` settings."""

    config: Config
    overrides: list[str]
    stored: StoredSettings | None = None
    inherited_keys: frozenset[str] = frozenset()  # The keys that have a stored value.


def load_configs(
    arguments: Sequence[str],
    config_dir: Path | None = None,
    sweep: bool = False,
    find_stored_settings: StoredSettingsFinder | None = None,
) -> list[Config]:
    """Return one resolved config for each run that the `KEY=VALUE` strings in `arguments` describe.

    `config_dir` holds the user's own config groups. `sweep` is Hydra's multirun: comma-separated values are swept.
    `find_stored_settings` supplies the settings that each run starts from, instead of the defaults. All configs are
    validated before any is returned.
    """
    load_version = partial(_load_configs, tuple(arguments), config_dir, sweep, find_stored_settings)
    current_version = get_defaults_version()
    try:
        return load_version(current_version)
    except UserError:
        # A changed default may conflict with an override. That must not invalidate the command of an existing run.
        for defaults_version in reversed(range(current_version)):
            with suppress(UserError):
                configs = load_version(defaults_version)
                if any(config.run_directory.exists() for config in configs):
                    return configs
        raise


def read_config_file(path: Path) -> Config:
    """Return the config in a run's config.yaml at `path`. A key that did not exist then gets its baseline value."""
    values = flatten_values(read_settings_file(path))
    node = build_schema_node()
    try:
        if unknown_keys := sorted(values.keys() - KEY_TYPES.keys()):
            raise UserError(
                f"unknown key {unknown_keys[0]}. Expected the config.yaml of a run, from this or an earlier version "
                "of bertmill. For a recipe, use --config-dir."
            )
        if "model.kind" not in values:
            raise UserError("model.kind is missing. Expected the config.yaml of a run. For a recipe, use --config-dir.")
        update_literally(node, BASELINE_VALUES | values)
        config = _convert_to_config(node)
        validate_values(config)
    except OmegaConfBaseException as error:
        raise UserError(f"{path}: {_convert_to_user_error(error)}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config


def format_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(config)


def _load_configs(
    arguments: Sequence[str],
    config_dir: Path | None,
    sweep: bool,
    find_stored_settings: StoredSettingsFinder | None,
    defaults_version: int,
) -> LoadedConfigs:
    groups = list_config_groups(config_dir)
    overrides = [format_hydra_override(argument, groups, sweep) for argument in arguments]
    override_keys = get_override_keys(arguments)
    search_path_overrides = []
    runs: list[_ComposedRun] = []
    model_name_errors = {}
    compose_run = partial(_compose_run, find_stored_settings, defaults_version)
    try:
        with initialize_hydra(defaults_version):
            if config_dir:
                search_path = quote_string(register_config_directory(config_dir, defaults_version))
                search_path_overrides.append(f"hydra.searchpath=[{search_path}]")
            sweep_points = _expand_sweep(overrides) if sweep else [overrides]
            for point_overrides in sweep_points:
                point_runs = _compose_runs(
                    compose_run, [*search_path_overrides, *point_overrides], override_keys, groups
                )
                runs += _drop_unsupported_runs(point_runs)
                for run in point_runs:
                    model = run.config.model
                    if "model.name" not in run.inherited_keys and (
                        message := find_model_name_error(model, run.overrides, groups, defaults_version)
                    ):
                        model_name_errors[model] = message
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        raise _convert_to_user_error(error) from None
    except RecursionError:
        raise UserError(
            "The configuration is nested too deeply. Check for a file that includes itself in its `defaults` list."
        ) from None
    configs = [
        resolve_config(_select_budget(resolve_plugins(run.config, run.inherited_keys), override_keys)) for run in runs
    ]
    for run, config in zip(runs, configs, strict=True):
        if run.stored:
            run.stored.validate(config)
        validate_config(config)
    is_multi_run_recipe = len(configs) > len(sweep_points)
    _validate_overrides_are_used(configs, override_keys, is_multi_run_recipe)
    validate_sweep(configs)
    if is_multi_run_recipe:
        # The last run of a recipe writes a report that compares all of its runs.
        run_names = dict.fromkeys(str(config.name) for config in configs)
        configs[-1] = replace(configs[-1], compare=CompareConfig(runs=[*configs[-1].compare.runs, *run_names]))
    reload = partial(_load_configs, arguments, config_dir, sweep, find_stored_settings)
    return LoadedConfigs(configs, reload, model_name_errors)


def _validate_overrides_are_used(configs: list[Config], override_keys: set[str], is_multi_run_recipe: bool) -> None:
    error_messages = [message for config in configs if (message := find_unused_overrides(config, override_keys))]
    # In a recipe with several runs, an override only has to apply to some of them.
    if is_multi_run_recipe and len(error_messages) < len(configs):
        return
    if error_messages:
        raise UserError(error_messages[0])


def _compose_runs(
    compose_run: Callable[[list[str]], _ComposedRun],
    overrides: list[str],
    override_keys: set[str],
    groups: ConfigGroups,
) -> list[_ComposedRun]:
    """Return one run, or one for each entry of the recipe's `each`.

    The command line overrides an entry.
    """
    run = compose_run(overrides)
    entries = [_split_entry(entry) for entry in normalize_string_list(run.config.each)]
    if not entries:
        return [run]
    conflicting_keys = override_keys.intersection(*map(get_override_keys, entries))
    if conflicting_keys:
        raise UserError(
            f"The recipe sets {', '.join(sorted(conflicting_keys))} for each of its runs. "
            "To choose other values, set each=."
        )
    runs = []
    for entry in entries:
        arguments = [argument for argument in entry if get_override_key(argument) not in override_keys]
        entry_overrides = [format_hydra_override(argument, groups, sweep=False) for argument in arguments]
        run = compose_run([*overrides, *entry_overrides])
        runs.append(replace(run, config=replace(run.config, each=[])))
    return runs


def _split_entry(entry: str) -> list[str]:
    """Return the `KEY=VALUE` arguments in `entry`, an item of `each`."""
    try:
        return shlex.split(entry)
    except ValueError:
        raise UserError(
            f"each: “{entry}” has an unbalanced quote or a trailing backslash. An entry is split as in a shell, so "
            """put a value with an apostrophe or a space in double quotes, as in name="it's"."""
        ) from None


def _compose_run(
    find_stored_settings: StoredSettingsFinder | None, defaults_version: int, overrides: list[str]
) -> _ComposedRun:
    # Hydra can address a list item only by its index, and `phases.NAME.KEY` uses its name.
    phase_overrides = [override for override in overrides if override.startswith("phases.")]
    other_overrides = [override for override in overrides if override not in phase_overrides]
    node = compose_node(other_overrides, defaults_version)
    config = _convert_to_config(node)
    stored = find_stored_settings(config, defaults_version) if find_stored_settings else None
    if stored is None:
        return _ComposedRun(_override_phases(config, phase_overrides), other_overrides)
    inherited_keys = apply_stored_settings(node, stored, other_overrides)
    config = drop_stale_corpus_settings(_convert_to_config(node), stored, inherited_keys)
    config = drop_stale_budget(_override_phases(config, phase_overrides), inherited_keys)
    return _ComposedRun(config, other_overrides, stored, frozenset(inherited_keys))


def _convert_to_config(node: DictConfig) -> Config:
    config = cast(Config, OmegaConf.to_object(node))
    _validate_string_lists(config)
    return replace(config, phases=normalize_phases(config.phases))


def _override_phases(config: Config, phase_overrides: list[str]) -> Config:
    phases = config.phases
    for override in OverridesParser.create().parse_overrides(phase_overrides) if phase_overrides else ():
        if override.is_sweep_override():
            raise UserError(
                f"{override.input_line} has multiple values. Set one, or add --multirun to sweep over them."
            )
        phases = override_phase(phases, override.key_or_group, override.value())
    return replace(config, phases=phases)


def _select_budget(config: Config, override_keys: set[str]) -> Config:
    """Return `config` without the budget of its recipe, if the command line sets another."""
    train = config.train
    names = ("hours", "tokens", "epochs")
    has_override = any(f"train.{name}" in override_keys and getattr(train, name) for name in ("steps", *names))
    unset_budgets: dict[str, Any] = {name: None for name in names if f"train.{name}" not in override_keys}
    return replace(config, train=replace(train, **unset_budgets)) if has_override else config


def _validate_string_lists(config: Config) -> None:
    """Raise a UserError if a `StringList` key, which OmegaConf does not check, holds a mapping or a nested list."""
    for key, value in flatten_config(config).items():
        if KEY_TYPES[key] is not StringList:
            continue
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items):
            raise UserError(
                f"{key} must be a string or a list of strings, got a mapping or a nested list. "
                "In YAML, quote a string that contains “: ” or starts with a bracket."
            )


def _drop_unsupported_runs(runs: list[_ComposedRun]) -> list[_ComposedRun]:
    """Drop question answering runs whose encoder cannot extract spans. If none would remain, validation reports it."""
    unsupported_kinds = [kind for kind, spec in ENCODERS.items() if not spec.supports_span_extraction]
    span_tasks = [name for name, spec in TASKS.items() if spec.extracts_spans]
    supported_runs = [
        run for run in runs if run.config.task.name not in span_tasks or run.config.model.kind not in unsupported_kinds
    ]
    if len(supported_runs) < len(runs):
        logger.warning(
            f"Skipping the recipe's {' or '.join(unsupported_kinds)} model, which does not support span extraction."
        )
    return supported_runs or runs


def list_config_groups(config_dir: Path | None) -> ConfigGroups:
    """Return the options of each config group: the bundled ones, then those in `config_dir`."""
    directories = {path.name: path for path in get_resource_directory("conf").iterdir() if path.is_dir()}
    directories["pipeline"] = get_resource_directory("pipelines")
    groups = {group: sorted(path.stem for path in directory.glob("*.yaml")) for group, directory in directories.items()}
    if config_dir is None:
        return groups
    if not config_dir.is_dir():
        raise UserError(f"--config-dir: {config_dir} is not a directory.")
    for group, options in groups.items():
        for path in sorted((config_dir / group).glob("*.yaml")):
            if path.stem in options:
                raise UserError(f"{path} has the name of a bundled config, which Hydra would use instead. Rename it.")
            options.append(path.stem)
    return groups


def _expand_sweep(overrides: list[str]) -> list[list[str]]:
    """Return the overrides of each point in the Cartesian product of the swept values."""
    parser = OverridesParser.create(GlobalHydra.instance().config_loader())
    return BasicSweeper.split_arguments(parser.parse_overrides(overrides), None)[0]


def _convert_to_user_error(error: Any) -> UserError:
    """Return a UserError that names the key behind `error`, an exception from Hydra, OmegaConf or PyYAML."""
    cause = error
    while cause and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__ or cause.__context__
    key = str(getattr(cause, "full_key", ""))
    if isinstance(cause, ConfigKeyError | ConfigAttributeError):
        return build_unknown_key_error(key)
    if key.startswith("corpus.weights") or "corpus.weights" in str(error):
        return UserError("corpus.weights must be a list of numbers, such as [3,1].")
    if isinstance(cause, ValidationError) and key in PARAMS_KEYS:
        return UserError(f"{key} must be a mapping, such as {{size:3}}. To set one argument, use {key}.NAME=VALUE.")
    if isinstance(cause, ValidationError) and key in KEY_TYPES:
        accepted_types = get_args(KEY_TYPES[key]) or [KEY_TYPES[key]]
        type_names = [_TYPE_NAMES.get(accepted_type, "a string") for accepted_type in accepted_types]
        return UserError(f"{key} must be {' or '.join(type_names)}, got “{cause.value}”.")
    detail = str(cause or error)
    for trailer in ("\n    full_key", "\nSee http", "\n\n"):
        detail = detail.partition(trailer)[0]
    subject = key or getattr(error, "override", None) or "The configuration"
    return UserError(f"{subject} cannot be parsed: {' '.join(detail.split())}")
