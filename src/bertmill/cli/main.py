"""Exit codes and process setup. Imports are lazy, so --help and usage errors return immediately."""

import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import NoReturn

from bertmill.cli.command_table import COMPLETION_COMMAND
from bertmill.cli.parser import parse_arguments
from bertmill.runtime.errors import USER_FACING_ERRORS, RankDisconnectedError, TrainingInterrupted, format_error
from bertmill.runtime.imports import install_import_hook
from bertmill.runtime.logs import configure_logging
from bertmill.runtime.process import block_time_limit_signal, force_exit, install_sigint_handler, own_process
from bertmill.runtime.ranks import DistributedContext

# The shell convention: a process that a signal stopped exits with this value plus the signal number.
_SIGNAL_EXIT_CODE_BASE = 128
# The first rank to exit ends all ranks. These delays let the rank with the best message exit first, so that the log
# has one error: rank 0, then another rank with an error of its own, then a rank that only lost a peer.
_NONZERO_RANK_EXIT_DELAY_SECONDS = 5
_DISCONNECTED_RANK_EXIT_DELAY_SECONDS = 10


def run_cli() -> NoReturn:
    """Run `main` as the entry point of a process, and exit with its exit code."""
    install_sigint_handler()
    install_import_hook()
    try:
        main()
    except SystemExit as system_exit:
        if isinstance(system_exit.code, str):
            print(system_exit.code, file=sys.stderr)
            force_exit(1)
        force_exit(system_exit.code or 0)
    force_exit(0)


@own_process()
def main(argv: Sequence[str] | None = None) -> None:
    """Execute the command line `argv`, which defaults to `sys.argv[1:]`. A failure raises `SystemExit`."""
    configure_logging()
    block_time_limit_signal()
    arguments = parse_arguments(argv)
    context = DistributedContext.from_environment()
    try:
        # The imports take long, so they must follow the signal setup, also where `__lazy_modules__` is ignored.
        if arguments.command == COMPLETION_COMMAND:
            from bertmill.cli.completion import render_completion_script

            print(render_completion_script(arguments.overrides[0], arguments.config_dir), end="")
        else:
            from bertmill.cli.commands import execute_command

            execute_command(arguments, context)
        # Buffered output may hit a full disk only when it is flushed.
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader closed the pipe, as in `bertmill inspect | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except USER_FACING_ERRORS as error:
        _exit_with_error(error, context)
    except TrainingInterrupted as interruption:
        # A nonzero exit code from another rank would make srun kill rank 0 while it saves the checkpoint.
        if context.is_global_zero:
            print(_describe_interruption(interruption, arguments.command), file=sys.stderr)
            sys.exit(_SIGNAL_EXIT_CODE_BASE + interruption.signal)
    except KeyboardInterrupt:
        print("Interrupted. Repeat the command to resume.", file=sys.stderr)
        sys.exit(_SIGNAL_EXIT_CODE_BASE + signal.SIGINT)


def _describe_interruption(interruption: TrainingInterrupted, command: str) -> str:
    if command == "export":
        # Repeating this command would raise an error, because it never resumes pretraining.
        return f"Stopped at step {interruption.step:,}. To resume, use `bertmill run` with the same settings."
    return str(interruption)


def _exit_with_error(error: Exception, context: DistributedContext) -> NoReturn:
    # `bertmill status` finds the cause of a failed job by this prefix.
    message = f"error: {format_error(error)}"
    if context.world_size == 1:
        sys.exit(message)
    if isinstance(error, RankDisconnectedError):
        time.sleep(_DISCONNECTED_RANK_EXIT_DELAY_SECONDS)
    elif not context.is_global_zero:
        time.sleep(_NONZERO_RANK_EXIT_DELAY_SECONDS)
    print(message, file=sys.stderr, flush=True)
    # A normal interpreter shutdown could block on ranks that have already exited.
    os._exit(1)
