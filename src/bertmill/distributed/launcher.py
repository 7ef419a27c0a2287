"""Starts the ranks on a single node, when neither srun nor torchrun has started them.

Lightning's launcher is not used, because it reruns the whole command line in each rank, including sweeps and later
stages.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from typing import Any

from bertmill.config.plugins import allow_targets, list_allowed_targets
from bertmill.runtime.errors import USER_FACING_ERRORS, RankDisconnectedError, TrainingInterrupted, UserError
from bertmill.runtime.imports import install_import_hook
from bertmill.runtime.logs import configure_logging
from bertmill.runtime.process import (
    block_sigint,
    block_time_limit_signal,
    describe_exit_code,
    force_exit,
    handle_stop_signals,
    own_process,
    start_parent_watchdog,
)
from bertmill.runtime.ranks import DistributedContext

# A forked rank would inherit threads and CUDA state from the earlier stages.
START_METHOD = "spawn"

# A disconnected rank waits this long, so that the rank with the root cause reports first.
_DISCONNECT_REPORT_DELAY_SECONDS = 10


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch_ranks(world_size: int, function: Callable[[], None]) -> None:
    """Call `function` in `world_size` new processes, forward stop signals to them, and raise the first error."""
    multiprocessing_context: Any = multiprocessing.get_context(START_METHOD)
    pickled_function = pickle.dumps(function)
    error_queue = multiprocessing_context.SimpleQueue()
    port = find_free_port()
    processes: list[BaseProcess] = []
    for rank in range(world_size):
        context = DistributedContext(rank=rank, world_size=world_size, local_rank=rank)
        arguments = (pickled_function, context, port, error_queue, list_allowed_targets())
        processes.append(multiprocessing_context.Process(target=_run_rank, args=arguments))

    def signal_ranks(signal_number: int) -> None:
        for process in processes:
            if process.pid and process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal_number)

    try:
        # Each rank inherits the signal mask, and unblocks SIGINT when it can handle it.
        with block_sigint():
            for process in processes:
                process.start()
        with handle_stop_signals(signal_ranks):
            failed_process = _wait_for_first_failure(processes)
    finally:
        signal_ranks(signal.SIGKILL)
        for process in processes:
            if process.pid:
                process.join()
    if not error_queue.empty():
        raise error_queue.get()
    if failed_process and failed_process.exitcode:
        raise UserError(
            f"Rank {processes.index(failed_process)} {describe_exit_code(failed_process.exitcode)}. "
            "The same command resumes from the last checkpoint."
        )


def _wait_for_first_failure(processes: Sequence[BaseProcess]) -> BaseProcess | None:
    """Return the first of `processes` to exit with a nonzero code, or None when all have succeeded."""
    processes_by_sentinel = {process.sentinel: process for process in processes}
    while processes_by_sentinel:
        sentinel = wait(list(processes_by_sentinel))[0]
        process = processes_by_sentinel.pop(sentinel)  # type: ignore[arg-type]
        process.join()
        if process.exitcode:
            return process
    return None


@own_process()
def _run_rank(
    pickled_function: bytes,
    context: DistributedContext,
    port: int,
    error_queue: SimpleQueue,
    allowed_targets: list[str],
) -> None:
    """Call `pickled_function`, and put any user-facing error on `error_queue`.

    Unpickling imports torch, which is slow, so it is deferred until an interrupt can be reported.
    """
    # In the launcher's process group, a rank would receive Ctrl-C twice: from the terminal and from the launcher.
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    start_parent_watchdog()
    install_import_hook()
    block_time_limit_signal()
    configure_logging()
    allow_targets(allowed_targets)
    os.environ.update(context.to_environment(), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        function = pickle.loads(pickled_function)
        function()
    except TrainingInterrupted as interruption:
        if context.is_global_zero:
            error_queue.put(interruption)
    except (*USER_FACING_ERRORS, KeyboardInterrupt) as error:
        if isinstance(error, RankDisconnectedError):
            time.sleep(_DISCONNECT_REPORT_DELAY_SECONDS)
        error_queue.put(error)
        os._exit(1)
    force_exit(0)
