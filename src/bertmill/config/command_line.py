"""The inverse of `load_configs`: the `KEY=VALUE` arguments that give a set of settings."""

import re
from collections.abc import Collection, Iterator
from typing import Any, cast

from omegaconf import OmegaConf

from bertmill.config.composition import compose_node
from bertmill.config.defaults import get_defaults_version
from bertmill.config.loading import list_config_groups
from bertmill.config.overrides import escape_interpolations, get_override_key, quote_string
from bertmill.config.resolution import flatten_config, normalize_string_list
from bertmill.config.schema import KEY_TYPES, Config, StringList
from bertmill.config.sources import initialize_hydra
from bertmill.config.stored_settings import Settings
from bertmill.config.unused_overrides import find_unused_overrides

# Each of these groups has an option for each value of its `name` key. A model may select an objective, so it is first.
_NAMED_GROUPS = ("model", "objective", "task")
_STRING_TYPES = (str, str | None, StringList)
_UNQUOTED_STRING_PATTERN = re.compile(r"(?!null$)[\w./-]+")


def format_arguments(config: Config, settings: Settings, explicit_keys: Collection[str] = ()) -> list[str]:
    """Return the arguments that set `settings`, which belong to `config`, using only the bundled config groups.

    A key is omitted if `config` does not use it, or if it has its default value and is not one of `explicit_keys`.
    """
    groups = list_config_groups(None)
    arguments: list[str] = []
    defaults_version = get_defaults_version()
    with initialize_hydra(defaults_version):
        defaults = _compose_defaults(arguments, defaults_version)
        for group in _NAMED_GROUPS:
            name = settings.get(f"{group}.name")
            if name in groups[group] and (name != defaults[f"{group}.name"] or f"{group}.name" in explicit_keys):
                arguments.append(f"{group}={name}")
                defaults = _compose_defaults(arguments, defaults_version)
    explicit_keys = set(explicit_keys) - {f"{get_override_key(argument)}.name" for argument in arguments}
    for key, value in settings.items():
        if (value != defaults[key] or key in explicit_keys) and not find_unused_overrides(config, {key}):
            arguments += _format_setting(key, value)
    return arguments


def _compose_defaults(group_overrides: list[str], defaults_version: int) -> Settings:
    return flatten_config(cast(Config, OmegaConf.to_object(compose_node(group_overrides, defaults_version))))


def _format_setting(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (f"{key}.{name}={_format_hydra_value(item)}" for name, item in value.items())
    elif value is None or KEY_TYPES[key] not in _STRING_TYPES:
        yield f"{key}={_format_hydra_value(value)}"
    else:
        items = [_format_string(item) for item in normalize_string_list(value)]
        yield f"{key}={items[0]}" if len(items) == 1 else f"{key}=[{','.join(items)}]"


def _format_string(text: str) -> str:
    """Return `text` for a key of a string type. `format_hydra_override` removes the quotes, and unescapes nothing."""
    if _UNQUOTED_STRING_PATTERN.fullmatch(text):
        return text
    quote = "'" if '"' in text else '"'
    return f"{quote}{escape_interpolations(text)}{quote}"


def _format_hydra_value(value: Any) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return str(value).lower()
        case str():
            return quote_string(escape_interpolations(value))
        case list():
            return f"[{','.join(map(_format_hydra_value, value))}]"
        case dict():
            return "{" + ",".join(f"{name}:{_format_hydra_value(item)}" for name, item in value.items()) + "}"
    return repr(value)
