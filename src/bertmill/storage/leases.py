"""Leases, which grant exclusive write access to a directory.

A heartbeat renews the lease. flock is not used, because on Lustre or NFS it may be local to one node.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from bertmill.runtime.errors import TrainingInterrupted, UserError, format_error
from bertmill.runtime.process import is_process_owner, raise_in_thread
from bertmill.storage.atomic import get_sidecar_path

logger = logging.getLogger(__name__)

_LEASE_DURATION_SECONDS = 60
_HEARTBEAT_INTERVAL_SECONDS = 2
_MAX_HEARTBEAT_AGE_SECONDS = 5 * _HEARTBEAT_INTERVAL_SECONDS
_INTERRUPT_RETRY_SECONDS = 10


class LeaseHeldError(UserError):
    """Another live process holds the lease."""


@contextmanager
def acquire_lease(directory: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lease on `directory` within the block, and record any failure for `bertmill status`.

    The lease of a dead process is taken over immediately on the same host, and after it expires on other hosts. If
    the holder is alive, wait for it or, if `wait` is false, raise LeaseHeldError.

    If the lease is lost, the writing must stop. A process that bertmill owns exits immediately. In a host program, the
    thread that runs the block is interrupted, and the block raises UserError.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    loss_message = f"lost the lock on {directory}, which another job may now be writing."
    holder_thread_id = threading.get_ident()
    block_exited = threading.Event()
    # Ensures that the holder is never interrupted after it has left the block.
    interrupt_mutex = threading.Lock()

    class LeaseLost(BaseException):
        """Unwinds the block. Each lease has its own class, so that a nested lease does not catch it.

        It is not an Exception, which the block could suppress. It is not a KeyboardInterrupt either, on which
        Lightning ignores all further SIGINTs and calls sys.exit.
        """

    def stop_writing(_: object) -> None:
        if is_process_owner():
            os.write(2, os.fsencode(f"error: {loss_message}\n"))
            os._exit(1)
        # Python discards an exception that is raised within a finalizer, so one attempt may not be enough.
        while True:
            with interrupt_mutex:
                if block_exited.is_set():
                    return
                raise_in_thread(holder_thread_id, LeaseLost)
            block_exited.wait(_INTERRUPT_RETRY_SECONDS)

    lock = SoftFileLease(
        get_sidecar_path(directory, "lock"),
        lease_duration=_LEASE_DURATION_SECONDS,
        heartbeat_interval=_HEARTBEAT_INTERVAL_SECONDS,
        on_compromise=stop_writing,
    )
    _acquire_lock(lock, directory, wait)
    try:
        try:
            get_sidecar_path(directory, "failure").unlink(missing_ok=True)
            yield
        finally:
            with interrupt_mutex:
                block_exited.set()
    except LeaseLost:
        # No failure is recorded, because the directory may now belong to another job.
        raise UserError(loss_message) from None
    except Exception as error:
        record_failure(directory, error)
        raise
    finally:
        # The interrupt may have arrived within the inner finally clause.
        block_exited.set()
        lock.release()


def is_leased(directory: Path) -> bool:
    """Return whether the lease on `directory` has a recent heartbeat."""
    return time.time() - get_heartbeat_time(directory) < _MAX_HEARTBEAT_AGE_SECONDS


def record_failure(directory: Path, error: Exception) -> None:
    """Write the message of `error` to the `.failure` file of `directory`, which `bertmill status` displays."""
    if isinstance(error, TrainingInterrupted | LeaseHeldError):
        return
    # The disk may be full.
    with suppress(OSError):
        get_sidecar_path(directory, "failure").write_bytes(os.fsencode(format_error(error)))


def _acquire_lock(lock: SoftFileLease, directory: Path, wait: bool) -> None:
    if _try_acquire_lock(lock, timeout=0.5):
        return
    logger.info(
        f"Another job holds the lock on {directory}. Waiting until it finishes, or sends no heartbeat for "
        f"{_LEASE_DURATION_SECONDS} s."
    )
    _invalidate_empty_lock(directory)
    initial_heartbeat_time = get_heartbeat_time(directory)
    while not _try_acquire_lock(lock, timeout=_HEARTBEAT_INTERVAL_SECONDS):
        if _invalidate_empty_lock(directory):
            initial_heartbeat_time = get_heartbeat_time(directory)
        is_holder_alive = get_heartbeat_time(directory) not in (initial_heartbeat_time, 0)
        if is_holder_alive and not wait:
            raise LeaseHeldError(
                f"Another job is writing {directory}. Wait for it to finish, or stop it; see `bertmill status`."
            )


def _invalidate_empty_lock(directory: Path) -> bool:
    """Make the lock file of `directory` malformed if it is empty and has no recent heartbeat. Return True if it was.

    A process that is killed between creating and writing the file leaves it empty. filelock never takes over an empty
    file, but takes over a malformed one atomically. Deleting the file would race with another waiter that acquires it.
    """
    lock_path = get_sidecar_path(directory, "lock")
    with suppress(FileNotFoundError):
        status = lock_path.stat()
        # The absolute value covers a modification time in the future, which a skewed clock causes.
        if status.st_size == 0 and abs(time.time() - status.st_mtime) >= _MAX_HEARTBEAT_AGE_SECONDS:
            with lock_path.open("r+b") as file:
                # Another waiter may have replaced the file since the stat call.
                if not file.read(1):
                    file.write(b"stale\n")
                    return True
    return False


def _try_acquire_lock(lock: SoftFileLease, timeout: float) -> bool:
    try:
        lock.acquire(timeout=timeout, poll_interval=0.25)
    except Timeout:
        return False
    return True


def get_heartbeat_time(directory: Path) -> float:
    """Return the modification time of the lock file of `directory`, or 0 if it does not exist."""
    try:
        return get_sidecar_path(directory, "lock").stat().st_mtime
    except FileNotFoundError:
        return 0
