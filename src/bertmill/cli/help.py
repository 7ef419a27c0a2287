"""The help texts of the program and of each command."""

import textwrap
from collections.abc import Iterable, Mapping

from bertmill.cli.command_table import COMMANDS, COMMON_SETTINGS, OPTIONS, Option

_LINE_LENGTH = 100
_MAX_TERM_LENGTH = 28
_HELP_OPTION = {"-h, --help": "show this help"}
PROGRAM_USAGE = "bertmill COMMAND [KEY=VALUE ...] [options]"


def format_program_help() -> str:
    options = _describe_options(option for option in OPTIONS if not option.command)
    sections = [
        f"usage: {PROGRAM_USAGE}",
        "From raw English or Chinese text to a pretrained encoder.",
        _format_definitions("commands", {name: command.summary for name, command in COMMANDS.items()}),
        "A command also runs its pending dependencies, and resumes when it is repeated.\n"
        "`bertmill COMMAND --help` shows the settings and options of a command.",
        _format_definitions("common settings (--cfg job shows them all)", COMMON_SETTINGS),
        _format_definitions("options", options | {"--version": "show the version"} | _HELP_OPTION),
        _format_examples([*_list_examples("run"), _list_examples("finetune")[0]]),
    ]
    return "\n\n".join(sections)


def format_command_help(name: str) -> str:
    command = COMMANDS[name]
    options = _describe_options(option for option in OPTIONS if option.applies_to(name))
    sections = [
        f"usage: bertmill {name} {command.operands} [options]",
        textwrap.fill(f"{command.summary[0].upper()}{command.summary[1:]}. {command.details}", _LINE_LENGTH),
    ]
    if command.settings:
        sections.append(_format_definitions("settings (--cfg job shows them all)", command.settings))
    sections += [_format_definitions("options", options | _HELP_OPTION), _format_examples(_list_examples(name))]
    return "\n\n".join(sections)


def _describe_options(options: Iterable[Option]) -> dict[str, str]:
    descriptions = {}
    for option in options:
        value = option.argparse_options.get("metavar") or "|".join(option.argparse_options.get("choices", ()))
        descriptions[f"{', '.join(option.flags)} {value}".rstrip()] = option.description
    return descriptions


def _format_definitions(title: str, descriptions: Mapping[str, str]) -> str:
    """Return a section with two columns. A term that is too long for the first column gets a line of its own."""
    width = max(len(term) for term in descriptions if len(term) <= _MAX_TERM_LENGTH)
    indent = " " * (width + 4)
    lines = [f"{title}:"]
    for term, description in descriptions.items():
        first_indent = f"  {term:<{width}}  "
        if len(term) > width:
            lines.append(f"  {term}")
            first_indent = indent
        lines += textwrap.wrap(description, _LINE_LENGTH, initial_indent=first_indent, subsequent_indent=indent)
    return "\n".join(lines)


def _list_examples(name: str) -> list[str]:
    return [f"bertmill {name} {arguments}".rstrip() for arguments in COMMANDS[name].examples]


def _format_examples(examples: Iterable[str]) -> str:
    return "\n  ".join(["examples:", *examples])
