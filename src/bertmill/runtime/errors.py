"""The errors that `bertmill.run` raises, and that the CLI reports as a single message, without a traceback."""

import errno
import os


class BertmillError(Exception):
    """The base class of bertmill's errors."""


class StageFailedError(BertmillError):
    """The child process of `bertmill.run` raised an unexpected exception, or was killed."""


class UserError(BertmillError):
    """An error that the user can fix. The message states the cause and the fix."""


class RankDisconnectedError(UserError):
    """Another rank has exited. That rank's error message, if it printed one, states the cause."""


class TrainingInterrupted(BertmillError):
    """A signal stopped training early, and a checkpoint was saved at `step`."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(signal, step)
        self.signal = signal
        self.step = step

    def __str__(self) -> str:
        if not self.step:
            return "Stopped before the first step. The same command starts the run again."
        return f"Stopped after saving step {self.step:,}. The same command resumes from that checkpoint."


# Any other exception is a bug in bertmill, and keeps its traceback.
USER_FACING_ERRORS = (UserError, OSError, MemoryError)

_DISK_SPACE_HINT = "Free some disk space and rerun the command; completed work is kept."
_PERMISSION_HINT = "Change the permissions or, if the path is in the working directory, set another workdir=."
_HINTS_BY_ERRNO = {
    errno.ENOSPC: _DISK_SPACE_HINT,
    errno.EDQUOT: _DISK_SPACE_HINT,
    errno.EACCES: _PERMISSION_HINT,
    errno.EROFS: _PERMISSION_HINT,
}


def format_error(error: Exception) -> str:
    """Return the message of `error`, with a suggested fix for memory, disk space and permission errors."""
    if isinstance(error, MemoryError):
        return "Out of memory. Try fewer workers, a smaller train.micro_batch_size or model, or a larger machine."
    if isinstance(error, OSError) and error.errno in _HINTS_BY_ERRNO:
        return f"{error.filename or 'Cannot write'}: {os.strerror(error.errno)}. {_HINTS_BY_ERRNO[error.errno]}"
    return str(error)
