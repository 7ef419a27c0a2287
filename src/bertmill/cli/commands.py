"""Passes a parsed command line to the `commands` package, and prints the output paths."""

from argparse import Namespace
from dataclasses import fields

from bertmill.commands.dispatch import run_command
from bertmill.commands.request import CommandRequest
from bertmill.runtime.ranks import DistributedContext


def execute_command(arguments: Namespace, context: DistributedContext) -> None:
    """Execute the command in the parsed `arguments`, as the rank that `context` describes."""
    request = CommandRequest(**{field.name: getattr(arguments, field.name) for field in fields(CommandRequest)})
    run_command(request, context, on_output=lambda path: print(path, flush=True))
