"""`bertmill.run`: executes a command in a child process.

Training changes signal handlers, environment variables, random states and the settings of several libraries. In a child
process, none of that reaches the caller, whose main module is never imported again either.
"""

import codecs
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from os import PathLike
from pathlib import Path
from typing import Any, TextIO

from bertmill.commands.request import CommandRequest
from bertmill.runtime.errors import StageFailedError, TrainingInterrupted, UserError
from bertmill.runtime.import_paths import is_installation_directory
from bertmill.runtime.process import describe_exit_code

# With these, the child would attach to the caller's W&B service, run or sweep, and end it.
_CALLER_WANDB_VARIABLES = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH")
_READ_SIZE = 2**16


def run_in_child_process(
    command: str,
    overrides: Sequence[str],
    multirun: bool,
    config: str | PathLike | None,
    config_dir: str | PathLike | None,
) -> Path | None:
    """Execute `command`, and return its last output path or raise its error."""
    for argument in (command, *overrides):
        if not isinstance(argument, str | PathLike):
            raise UserError(f'Expected separate strings, as in run("pretrain", "seed=1", "name=a"), got {argument!r}.')
    request = CommandRequest(
        str(command),
        # `compare` also takes the paths of runs.
        [str(override) for override in overrides],
        multirun=multirun,
        config=Path(config) if config else None,
        config_dir=Path(config_dir) if config_dir else None,
    )
    connection, child_connection = Pipe()
    with connection:
        with child_connection:
            child = _ChildProcess(connection, child_connection)
        with child.process:
            outcome = child.execute_request(request)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


class _ChildProcess:
    """Runs `bertmill.api.worker`, which receives a request and sends an outcome: a path, None or an exception."""

    def __init__(self, connection: Connection, child_connection: Connection) -> None:
        self._connection = connection
        self._outcomes: list[Any] = []
        # A notebook replaces the streams, and does not display what a child writes to the file descriptors.
        is_stdout_replaced = sys.stdout is not sys.__stdout__
        is_stderr_replaced = sys.stderr is not sys.__stderr__
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "bertmill.api.worker", str(child_connection.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if is_stdout_replaced else None,
            stderr=subprocess.PIPE if is_stderr_replaced else None,
            pass_fds=[child_connection.fileno()],
            env=_build_environment(is_stderr_replaced),
            # In the caller's process group, the child would receive Ctrl-C twice: from the terminal and from here.
            process_group=0,
        )
        streams = {self.process.stdout: sys.stdout, self.process.stderr: sys.stderr}
        self._forwarders = {pipe: _OutputForwarder(stream) for pipe, stream in streams.items() if pipe}

    def execute_request(self, request: CommandRequest) -> Path | BaseException | None:
        """Send `request`, and return its outcome once the process has exited."""
        try:
            self._connection.send(request)
            self._wait_for_exit()
        except BaseException as error:
            # The exception is Ctrl-C, or comes from a signal handler of the caller. The child saves a checkpoint.
            self.process.send_signal(signal.SIGINT)
            self._wait_for_exit()
            if not (isinstance(error, KeyboardInterrupt) and self._has_interrupted_training()):
                raise
        finally:
            # The process is still running only after a second interrupt.
            self.process.kill()
            self.process.wait()
        if self._outcomes:
            return self._outcomes[0]
        return StageFailedError(f"bertmill {request.command} {describe_exit_code(self.process.returncode)}.")

    def _has_interrupted_training(self) -> bool:
        return any(isinstance(outcome, TrainingInterrupted) for outcome in self._outcomes)

    def _wait_for_exit(self) -> None:
        sources: list[Any] = [self._connection, *self._forwarders]
        while sources:
            ready_sources: list[Any] = wait(sources)
            for source in ready_sources:
                if source is self._connection:
                    with suppress(EOFError, ConnectionResetError):
                        self._outcomes.append(self._connection.recv())
                    sources.remove(source)
                elif data := os.read(source.fileno(), _READ_SIZE):
                    self._forwarders[source].write(data)
                else:
                    sources.remove(source)
        self.process.wait()


class _OutputForwarder:
    """Writes chunks of UTF-8, which may end within a character, to a text stream."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def write(self, data: bytes) -> None:
        print(self._decoder.decode(data), end="", file=self._stream, flush=True)


def _build_environment(is_stderr_piped: bool) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in _CALLER_WANDB_VARIABLES}
    # The child imports what the caller can import, such as a module beside its script.
    directories = [Path(entry).absolute() for entry in sys.path if Path(entry).exists()]
    user_directories = [str(directory) for directory in directories if not is_installation_directory(directory)]
    environment["PYTHONPATH"] = os.pathsep.join(user_directories)
    if is_stderr_piped:
        # A Jupyter kernel sets FORCE_COLOR, which would make rich draw progress bars with a terminal's control codes.
        environment["TTY_COMPATIBLE"] = "0"
    return environment
