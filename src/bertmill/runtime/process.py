"""Process-wide state: signal handlers, the memory allocator, CPU cores and exit.

Only the CLI and the processes that bertmill starts may change this state. They run inside `own_process`. Code that
also runs in a host program, such as a notebook, checks `is_process_owner` first.
"""

import atexit
import ctypes
import multiprocessing
import os
import platform
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

# Ctrl-C sends SIGINT, scancel and preemption send SIGTERM, and SLURM sends SIGUSR1 before the time limit.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_is_owner = False


@contextmanager
def own_process() -> Iterator[None]:
    """Allow process-wide effects within the block."""
    global _is_owner
    was_owner = _is_owner
    _is_owner = True
    try:
        yield
    finally:
        _is_owner = was_owner


def is_process_owner() -> bool:
    return _is_owner


def disable_malloc_trim() -> None:
    """Stop glibc from returning large freed arrays to the kernel, which makes each new array fault its pages in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
        libc.mallopt(_M_MMAP_MAX, 0)


def count_available_cores() -> int:
    """Return the number of cores that this process may use, which under SLURM is less than the node has."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, int(os.environ.get("SLURM_CPUS_PER_TASK", core_count)))


def start_parent_watchdog() -> None:
    """Exit this child process when its parent dies, so that an orphan does not keep writing."""

    def wait_for_parent(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, args=[multiprocessing.parent_process()], daemon=True).start()


def force_exit(status: int) -> NoReturn:
    """Run the exit handlers and exit with `status`, without interpreter finalization.

    Finalizing torch takes seconds, and a gloo thread that runs during finalization aborts the process.
    """
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def describe_exit_code(exit_code: int) -> str:
    """Return the predicate of a sentence about a child process that failed with `exit_code`."""
    if exit_code < 0:
        return f"was killed by {signal.Signals(-exit_code).name}"
    return "failed; see the error above"


def raise_in_thread(thread_id: int, exception_class: type[BaseException]) -> None:
    """Raise `exception_class` in the thread `thread_id`, as soon as that thread runs Python code.

    Unlike `_thread.interrupt_main`, this does not depend on the SIGINT handler, which a host program may have changed.
    """
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(exception_class))


def block_time_limit_signal() -> None:
    """Keep SIGUSR1 pending until `handle_stop_signals`; by default it kills a job that is starting or finishing."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])


def install_sigint_handler() -> None:
    """Raise KeyboardInterrupt on the first SIGINT, and terminate on the second, which would interrupt the cleanup."""

    def raise_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, raise_interrupt)


@contextmanager
def block_sigint() -> Iterator[None]:
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler` with the number of each stop signal within the block. A host program keeps its own handlers."""
    if not is_process_owner():
        yield
        return
    previous_handlers = {number: signal.signal(number, lambda number, _: handler(number)) for number in STOP_SIGNALS}
    previous_mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


class StopRequest:
    """Records a stop signal for the training loop. Saving within the handler would deadlock ranks in a collective."""

    def __init__(self, announce: bool) -> None:
        self.signal = 0
        self._announce = announce

    def record_signal(self, signal_number: int) -> None:
        # SIGTERM has the highest number, so it takes precedence.
        self.signal = max(self.signal, signal_number)
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            if self._announce:
                os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to exit immediately.\n")
