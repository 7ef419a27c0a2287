"""Parses the command line. All commands share one parser, so options may precede the command or follow any setting."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from bertmill.cli.command_table import COMMANDS, COMPLETION_COMMAND, OPTIONS, SHELLS
from bertmill.cli.help import PROGRAM_USAGE, format_command_help, format_program_help


class _HelpAction(argparse.Action):
    """Prints the text in `const`. argparse runs an action before it has parsed the command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(self.const)
        parser.exit()


def parse_arguments(argv: Sequence[str] | None = None) -> argparse.Namespace:
    """Return the parsed `argv`, which defaults to `sys.argv[1:]`. --help and usage errors raise `SystemExit`."""
    argv = sys.argv[1:] if argv is None else argv
    command = _find_command(argv)
    parser = _build_parser(format_command_help(command) if command else format_program_help())
    arguments = parser.parse_intermixed_args(argv)
    if arguments.command == COMPLETION_COMMAND and arguments.overrides not in ([shell] for shell in SHELLS):
        parser.error(f"{COMPLETION_COMMAND} takes the name of one shell: {' or '.join(SHELLS)}")
    return arguments


def _find_command(argv: Sequence[str]) -> str | None:
    """Return the first argument that names a command and is not the value of an option."""
    value_flags = {flag for option in OPTIONS if option.takes_value for flag in option.flags}
    pairs = zip(["", *argv], argv, strict=False)
    return next(
        (argument for previous, argument in pairs if argument in COMMANDS and previous not in value_flags), None
    )


def _build_parser(help_text: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("bertmill", usage=PROGRAM_USAGE, add_help=False)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE")
    parser.add_argument("-h", "--help", action=_HelpAction, nargs=0, const=help_text, default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"bertmill {version('bertmill')}")
    for option in OPTIONS:
        parser.add_argument(*option.flags, **option.argparse_options)
    # These abbreviations of --config-dir would be ambiguous beside --config.
    parser.add_argument("--co", "--con", "--conf", "--confi", dest="config_dir", type=Path)
    # The scripts of SLURM job arrays use this option to name the pass that their tasks partition.
    parser.add_argument("--share", metavar="PASS")
    return parser
