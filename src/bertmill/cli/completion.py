"""Generates static completion scripts from the command table, the schema and the config groups."""

import shlex
from pathlib import Path
from typing import Any, get_args

from jinja2 import Environment, PackageLoader, StrictUndefined

from bertmill.cli.command_table import COMMANDS, COMPLETION_COMMAND, OPTIONS, SHELLS
from bertmill.config.loading import list_config_groups
from bertmill.config.schema import KEY_ANNOTATIONS, OneOf
from bertmill.runs.recorded_settings import PATH_KEYS

# The keys that take a path, beside the inputs of a run.
_COMMAND_PATH_KEYS = ("workdir", "corpus.dataset", "predict.input", "predict.output", "compare.runs", "cluster.python")


def render_completion_script(shell: str, config_directory: Path | None = None) -> str:
    """Return the script for `shell`. It also completes the user's configs that are in `config_directory` now."""
    groups = list_config_groups(config_directory)
    values = {key: choices for key, annotation in KEY_ANNOTATIONS.items() if (choices := _list_choices(annotation))}
    values |= groups
    path_names = [*PATH_KEYS, *_COMMAND_PATH_KEYS]
    for option in OPTIONS:
        if option_choices := option.argparse_options.get("choices"):
            values |= dict.fromkeys(option.flags, option_choices)
        elif option.takes_value:
            path_names += option.flags
    # The first completion of a key stops at its section, which keeps the list of candidates short.
    sections = {f"{key.partition('.')[0]}." for key in KEY_ANNOTATIONS if "." in key}
    keys = [f"{key}=" for key in (*groups, *KEY_ANNOTATIONS)]
    environment = Environment(
        loader=PackageLoader("bertmill.cli"), undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["shell_words"] = shlex.join
    return environment.get_template(f"completion.{shell}.j2").render(
        commands=list(COMMANDS),
        command_summaries=[f"{name}:{command.summary}" for name, command in COMMANDS.items()],
        flags_by_command={name: _list_long_flags(name) for name in COMMANDS},
        value_flags=[flag for option in OPTIONS if option.takes_value for flag in option.flags],
        values=values,
        path_names=path_names,
        top_level_keys=sorted({*sections, *(key for key in keys if "." not in key)}),
        section_keys=[key for key in keys if "." in key],
        completion_command=COMPLETION_COMMAND,
        shells=SHELLS,
    )


def _list_choices(annotation: Any) -> list[str]:
    """Return the values that a key with `annotation` accepts, or an empty list unless they are enumerated."""
    if annotation is bool:
        return ["true", "false"]
    constraints = [argument for argument in get_args(annotation) if isinstance(argument, OneOf)]
    return [str(choice).lower() for constraint in constraints for choice in constraint.choices]


def _list_long_flags(command: str) -> list[str]:
    return [*(option.flags[-1] for option in OPTIONS if option.applies_to(command)), "--help"]
