"""Applies stored settings, such as those of an earlier run, between the defaults and the command line.

A stored value is literal text: it never passes through Hydra's override grammar, and its interpolations are escaped.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from hydra._internal.defaults_list import create_defaults_list
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from bertmill.config.overrides import escape_interpolations, get_override_keys
from bertmill.config.resolution import get_source_names, resolve_config
from bertmill.config.schema import AUTO_STEP_COUNT, BUDGET_KEYS, KEY_TYPES, PARAMS_KEYS, Config
from bertmill.runtime.errors import UserError
from bertmill.runtime.resources import get_resource_directory

Settings = dict[str, Any]  # Values by dotted key.

# Selecting an option of these groups also resets the keys that the option leaves at the schema's defaults.
_RESET_KEYS_BY_GROUP = {
    "corpus": {"corpus.thresholds"},
    "model": {
        f"model.{name}"
        for name in ("kind", "layers", "heads", "feed_forward_size", "state_size", "max_positions", "pretrained")
    }
    | {"model._target_", "model.params"},
    "objective": {"objective.masked_share", "objective.replaced_share", "objective._target_", "objective.params"},
    "cluster": {key for key in KEY_TYPES if key.startswith("cluster.")},
}


@dataclass(frozen=True)
class StoredSettings:
    """Each key of `values` applies unless the command line, or a config that it selects, sets that key."""

    values: Settings
    # These replace even the values on the command line.
    forced_values: Settings = field(default_factory=dict)
    # Raises a UserError for a resolved config that must not differ from the stored one in some way.
    validate: Callable[[Config], None] = lambda _: None


# Receives the config that the command line alone composes, and the defaults version that it was composed with.
StoredSettingsFinder = Callable[[Config, int], StoredSettings | None]


def apply_stored_settings(node: DictConfig, stored: StoredSettings, overrides: list[str]) -> set[str]:
    """Write `stored` into `node`, which Hydra composed from `overrides`. Return the keys that got a stored value."""
    given_keys = get_override_keys(overrides) | set(_iter_selected_keys(overrides, bool(node.model.pretrained)))
    if any(OmegaConf.select(node, key) for key in given_keys.intersection(BUDGET_KEYS)):
        given_keys.update(BUDGET_KEYS)
    values = {key: value for key, value in stored.values.items() if key not in given_keys} | stored.forced_values
    for key in values.keys() & set(PARAMS_KEYS):
        # An override such as model.params.NAME replaces only that one of the stored arguments.
        if isinstance(values[key], dict):
            values[key] = values[key] | cast(
                Settings, OmegaConf.to_container(OmegaConf.select(node, key), resolve=True)
            )
    update_literally(node, values)
    return set(values)


def update_literally(node: DictConfig, values: Settings) -> None:
    """Set `values` in `node`, which converts each to the type of its key, and never resolves an interpolation in it."""
    for key, value in values.items():
        OmegaConf.update(node, key, _escape_value(key, value), merge=False)


def drop_stale_budget(config: Config, inherited_keys: set[str]) -> Config:
    """Return `config` without the budget in `inherited_keys`, if its phases now determine the length of the run."""
    if not config.has_phase_budgets:
        return config
    unset_values = dict.fromkeys((*BUDGET_KEYS, "train.max_epochs")) | {"train.steps": AUTO_STEP_COUNT}
    changes: Settings = {key.removeprefix("train."): unset_values[key] for key in inherited_keys & unset_values.keys()}
    return replace(config, train=replace(config.train, **changes))


def drop_stale_corpus_settings(config: Config, stored: StoredSettings, inherited_keys: set[str]) -> Config:
    """Return `config` without those values of `inherited_keys` that belong to sources which it no longer has."""
    corpus = config.corpus
    if "corpus.dataset_revision" in inherited_keys and corpus.dataset != stored.values["corpus.dataset"]:
        corpus = replace(corpus, dataset_revision=None)
    # Only for a single source is it certain that the weights of several sources no longer matter.
    if len(get_source_names(resolve_config(config).corpus)) == 1:
        if "corpus.weights" in inherited_keys and len(corpus.weights) > 1:
            corpus = replace(corpus, weights=[])
        if "phases" in inherited_keys:
            config = replace(config, phases=list(map(_drop_multiple_weights, config.phases)))
    return replace(config, corpus=corpus)


def _drop_multiple_weights(phase: Settings) -> Settings:
    return {key: value for key, value in phase.items() if key != "weights" or len(value) == 1}


def _iter_selected_keys(overrides: list[str], is_continued: bool) -> Iterator[str]:
    """Yield the keys of each config that `overrides` select, directly or through another file's defaults list.

    If `is_continued`, model.pretrained is set, and the dropout of a bundled model config does not count.
    """
    if get_override_keys(overrides) <= KEY_TYPES.keys():
        return
    loader: Any = GlobalHydra.instance().config_loader()
    # The loader's own repository lacks the search path of --config-dir, which is one of the overrides.
    parsed_overrides, repository = loader._parse_overrides_and_create_caching_repo("config", overrides)
    defaults_list = create_defaults_list(repository, "config", parsed_overrides, prepend_hydra=True, skip_missing=False)
    selected_groups = {key.partition("@")[0] for key in defaults_list.overrides.override_choices}
    for default in defaults_list.defaults:
        group = str(default.config_path).partition("/")[0]
        if group not in selected_groups:
            continue
        content = OmegaConf.to_container(repository.load_config(default.config_path).config)
        keys = set(flatten_values(cast(Settings, content), f"{default.package}." if default.package else ""))
        is_bundled_model = (
            group == "model" and (get_resource_directory("conf") / f"{default.config_path}.yaml").exists()
        )
        if is_continued and is_bundled_model:
            keys.discard("model.dropout")
        yield from keys | _RESET_KEYS_BY_GROUP.get(group, set())


def flatten_values(values: Settings, prefix: str = "") -> Settings:
    """Return the nested `values` by dotted key, with `prefix` before each key."""
    settings: Settings = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in KEY_TYPES:
            settings |= flatten_values(value, f"{key}.")
        else:
            settings[key] = value
    return settings


def _escape_value(key: str, value: Any) -> Any:
    match value:
        case str():
            return escape_interpolations(value)
        case list():
            return [_escape_value(key, item) for item in value]
        case dict():
            return {name: _escape_value(key, item) for name, item in value.items()}
        case None | int() | float():
            return value
    # OmegaConf would convert the value to a string, and then resolve any interpolation in that.
    raise UserError(f"{key} has a value of the unsupported type {type(value).__name__}.")
