"""The child process of `bertmill.run`. Its argument is the file descriptor of the connection to the caller."""

import os
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from bertmill.commands.request import CommandRequest
from bertmill.runtime.errors import USER_FACING_ERRORS, StageFailedError, TrainingInterrupted, UserError, format_error
from bertmill.runtime.imports import install_import_hook
from bertmill.runtime.logs import configure_logging
from bertmill.runtime.process import block_time_limit_signal, force_exit, install_sigint_handler, own_process
from bertmill.runtime.ranks import DistributedContext


@own_process()
def main(connection: Connection) -> None:
    """Execute the request on `connection`, send its outcome, and exit."""
    # The caller may ignore SIGINT, which a child inherits.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    install_sigint_handler()
    # This process is outside the foreground process group of the terminal that it writes to.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    block_time_limit_signal()
    install_import_hook()
    configure_logging()
    request = connection.recv()
    threading.Thread(target=_terminate_with_caller, args=[connection], daemon=True).start()
    context = DistributedContext.from_environment()
    outcome = _execute_request(request, context)
    with suppress(BrokenPipeError):
        connection.send(outcome)
    if isinstance(outcome, UserError | StageFailedError) and context.world_size > 1:
        # The exit handlers could block on ranks that have already exited.
        os._exit(1)
    force_exit(0)


def _terminate_with_caller(connection: Connection) -> None:
    """Wait for the caller to exit, and then stop this process. Training first saves a checkpoint."""
    wait([connection])
    os.kill(os.getpid(), signal.SIGTERM)


def _execute_request(request: CommandRequest, context: DistributedContext) -> Path | BaseException | None:
    """Return the last output path of `request`, or an exception that the caller can unpickle without an import."""
    output_paths: list[Path] = []
    try:
        # The import takes long, so it must follow the signal setup.
        from bertmill.commands.dispatch import run_command

        run_command(request, context, on_output=output_paths.append)
    except (TrainingInterrupted, KeyboardInterrupt) as interruption:
        return interruption
    except USER_FACING_ERRORS as error:
        return UserError(format_error(error))
    except Exception as error:
        failure = StageFailedError(f"bertmill {request.command} failed with {type(error).__name__}: {error}")
        failure.add_note(traceback.format_exc())
        return failure
    return output_paths[-1] if output_paths else None


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
