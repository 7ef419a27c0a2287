"""Calls Hydra's composition, and caches the results for the bundled config groups.

Hydra spends most of its time on the groups, and the runs of a sweep or a recipe mostly differ only in values. Call
these functions within `initialize_hydra(defaults_version)`.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import lru_cache

from hydra import compose
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig

from bertmill.config.defaults import ChangedDefault, list_changes_since
from bertmill.config.schema import KEY_TYPES


def compose_node(overrides: list[str], defaults_version: int) -> DictConfig:
    """Return the same node as `hydra.compose`."""
    parsed_overrides = [_parse_override(override) for override in overrides]
    if any(override.is_sweep_override() for override in parsed_overrides):
        # Hydra raises the error for a sweep without --multirun.
        return _compose_root_config(overrides)
    node = deepcopy(_call_with_group_overrides(_compose_root_config, overrides, defaults_version))
    value_overrides = [override for override in parsed_overrides if override.key_or_group in KEY_TYPES]
    ConfigLoaderImpl._apply_overrides_to_config(value_overrides, node)
    return node


def list_composed_configs(overrides: list[str], defaults_version: int) -> frozenset[str]:
    """Return the path of each config that `overrides` select, directly or through a defaults list, as in model/lstm."""
    return _call_with_group_overrides(_compute_config_paths, overrides, defaults_version)


def _compose_root_config(overrides: Sequence[str]) -> DictConfig:
    return compose("config", list(overrides))


def _compute_config_paths(overrides: Sequence[str]) -> frozenset[str]:
    defaults_list = GlobalHydra.instance().config_loader().compute_defaults_list("config", list(overrides), RunMode.RUN)
    return frozenset(str(default.config_path).removesuffix(".yaml") for default in defaults_list.defaults)


def _call_with_group_overrides[Result](
    function: Callable[[Sequence[str]], Result], overrides: list[str], defaults_version: int
) -> Result:
    """Return the possibly cached result of `function` for those `overrides` that do not set a key of the schema."""
    group_overrides = tuple(item for item in overrides if _parse_override(item).key_or_group not in KEY_TYPES)
    # hydra.searchpath adds the user's files, which may change between calls.
    if any(_parse_override(override).is_hydra_override() for override in group_overrides):
        return function(group_overrides)
    return _call_cached(function, group_overrides, list_changes_since(defaults_version))


@lru_cache(maxsize=256)
def _call_cached[Result](
    function: Callable[[Sequence[str]], Result], overrides: tuple[str, ...], _changes: tuple[ChangedDefault, ...]
) -> Result:
    """Return `function(overrides)`. `_changes` is part of the cache key, because it determines Hydra's sources."""
    return function(overrides)


@lru_cache(maxsize=1024)
def _parse_override(override: str) -> Override:
    return OverridesParser.create().parse_overrides([override])[0]
