"""Translates command-line arguments into Hydra overrides.

A string value needs no inner quotes, and is never parsed as a number.
"""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches

from hydra.core.override_parser.types import Quote, QuotedString

from bertmill.config.schema import KEY_TYPES, PARAMS_KEYS, StringList
from bertmill.runtime.errors import UserError

ConfigGroups = dict[str, list[str]]  # Maps the name of each Hydra config group to its options.

_SWEEP_FUNCTION_PATTERN = re.compile(r"(choice|range|glob|sort|shuffle)\(.*\)")
# In the values of these keys, quotes, commas, `null` and `${` are part of the text.
_LITERAL_KEYS = ("predict.text", "predict.text_pair")
# Matches up to the next comma that is outside quotes, brackets and interpolations.
_ITEM_PATTERN = re.compile(r"""(?:\s*"[^"]*"|\s*'[^']*'|\[(?:[^][]|\[[^]]*])*]|\$\{[^}]*}|[^,])+""")


def get_override_key(argument: str) -> str:
    """Return the key of a `KEY=VALUE` argument, without Hydra's `+` prefix: the schema already has every key."""
    return argument.partition("=")[0].lstrip("+")


def get_override_keys(arguments: Sequence[str]) -> set[str]:
    return {get_override_key(argument) for argument in arguments}


def is_params_key(key: str) -> bool:
    """Return whether `key` is one of `PARAMS_KEYS`, or a name within one."""
    return ".".join(key.split(".")[:2]) in PARAMS_KEYS


def format_hydra_override(argument: str, groups: ConfigGroups, sweep: bool) -> str:
    """Return the `KEY=VALUE` string `argument` in Hydra's override grammar. Under `sweep`, commas separate values."""
    _, separator, value = argument.partition("=")
    if not separator:
        raise UserError(f"“{argument}” is not KEY=VALUE. Join the key and its value with =, and quote any spaces.")
    key = get_override_key(argument)
    if key.startswith("phases."):
        return f"{key}={value}"
    if is_params_key(key):
        # The prefix lets Hydra add a name to the mapping.
        return f"++{key}={value}"
    if key not in KEY_TYPES and key not in groups:
        raise build_unknown_key_error(key, groups)
    hydra_key = "pipeline@_global_" if key == "pipeline" else key
    return f"{hydra_key}={_format_value(key, value, groups, sweep)}"


def build_unknown_key_error(key: str, group_names: Collection[str] = ()) -> UserError:
    """Return the error for the unknown `key`, with the most similar keys and `group_names` as suggestions."""
    section_keys = [name for name in KEY_TYPES if name.startswith(f"{key}.")]
    if section_keys:
        return UserError(f"{key} is a section. Set one of its keys: {', '.join(section_keys)}.")
    suggestions = _find_similar_keys(key, [*KEY_TYPES, *group_names])
    if suggestions:
        return UserError(f"Unknown config key “{key}”. Did you mean {' or '.join(suggestions)}?")
    return UserError(f"Unknown config key “{key}”. `bertmill run --cfg job` lists all keys.")


def quote_string(text: str) -> str:
    """Return `text` as a single-quoted string of Hydra's override grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def _format_value(key: str, value: str, groups: ConfigGroups, sweep: bool) -> str:
    if key in _LITERAL_KEYS:
        return quote_string(escape_interpolations(value))
    if sweep and _SWEEP_FUNCTION_PATTERN.fullmatch(value):
        return value
    items = _split_items(value) if sweep and value else [value]
    if key in groups:
        for option in items:
            if option not in groups[key]:
                raise UserError(f"{key}={option} does not exist. Choose from: {', '.join(groups[key])}.")
        return value
    key_type = KEY_TYPES[key]
    if key_type is str:
        return ",".join(map(_quote_item, items))
    if key_type == str | None:
        return ",".join(item if item == "null" else _quote_item(item) for item in items)
    if key_type is StringList:
        return ",".join(item if item == "null" else _quote_list(item) for item in items)
    if not sweep and len(_split_items(value)) > 1:
        raise UserError(f"{key}={value} has multiple values. Set one, or add --multirun to sweep over them.")
    return value


def _find_similar_keys(key: str, known_keys: list[str]) -> list[str]:
    """Prefer a close match of the whole key, then one of its last component, then a loose match of the whole key."""
    if close_keys := get_close_matches(key, known_keys, n=1, cutoff=0.85):
        return close_keys
    field_names = {known_key: known_key.rpartition(".")[2] for known_key in known_keys}
    close_field_names = get_close_matches(key.rpartition(".")[2], field_names.values(), n=1, cutoff=0.75)
    if close_field_names:
        return [known_key for known_key, field_name in field_names.items() if field_name in close_field_names]
    return get_close_matches(key, known_keys, n=1)


def escape_interpolations(text: str) -> str:
    """Escape each `${` in `text` for OmegaConf, and double the backslashes that precede it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _split_items(text: str) -> list[str]:
    return [item.strip() for item in _ITEM_PATTERN.findall(text)]


def _quote_item(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return quote_string(text[1:-1] if is_quoted else text)


def _quote_list(text: str) -> str:
    is_list = text.startswith("[") and text.endswith("]")
    items = _split_items(text[1:-1]) if is_list else [text]
    return f"[{','.join(map(_quote_item, items))}]"
