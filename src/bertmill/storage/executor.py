"""Distributes the jobs of a stage over worker processes, and over the tasks of a SLURM job array.

Each completed job writes a completion marker that holds its result, so a restart skips it.
"""

__lazy_modules__ = ["pyarrow"]

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from bertmill.runtime.errors import UserError
from bertmill.runtime.logs import Progress
from bertmill.runtime.process import count_available_cores, disable_malloc_trim, start_parent_watchdog
from bertmill.storage.atomic import read_json, write_atomically, write_json

# The subdirectory of a staging directory that holds intermediate files. It is removed before the commit.
SCRATCH = ".scratch"

# The passes that a SLURM array can run. Queued scripts (--share) and completion markers hold these values.
READ_PASS = "reading"
FILTER_PASS = "filtering"
TRIM_PASS = "trimming"
SPLIT_PASS = "splitting"
TOKENIZE_PASS = "tokenising"
ARRAY_PASSES = (READ_PASS, FILTER_PASS, TRIM_PASS, SPLIT_PASS, TOKENIZE_PASS)


@dataclass(frozen=True)
class ArrayTask:
    """One task of a SLURM job array. It runs every `task_count`-th job of a pass, starting at `task_index`."""

    pass_name: str
    task_index: int
    task_count: int


class ArrayTaskFinished(Exception):
    """Ends a build when the array task has completed its partition of the jobs."""


class WorkerPool:
    """A process pool that starts on first use, and serves every stage within the `with` block."""

    def __init__(self, worker_count: int | None, array_task: ArrayTask | None = None) -> None:
        self.worker_count = worker_count or count_available_cores()
        self._array_task = array_task
        self._executor: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        executor = self._executor
        self._executor = None
        if executor:
            # After a failure, the running jobs could take hours. A job without a completion marker is simply rerun.
            # ProcessPoolExecutor.kill_workers is not used, because it returns before the workers have exited.
            for worker in list(executor._processes.values()):
                worker.kill()
            executor.shutdown(cancel_futures=True)

    def run_jobs[Job](
        self, pass_name: str, function: Callable[[Job], Any], jobs: Mapping[str, Job], staging_directory: Path
    ) -> Iterator[Any]:
        """Call `function` on each of the named `jobs` that is not complete, and return all results in order.

        The results must be JSON-serializable. If this process is an array task of `pass_name`, run only its partition
        of `jobs`, and raise ArrayTaskFinished.
        """
        jobs_by_marker = {staging_directory / SCRATCH / f"{pass_name}-{name}.json": job for name, job in jobs.items()}
        local_markers = list(jobs_by_marker)
        if self._array_task and self.is_array_pass(pass_name):
            local_markers = local_markers[self._array_task.task_index :: self._array_task.task_count]
        pending_markers = [marker for marker in local_markers if not marker.exists()]
        pending_jobs = [jobs_by_marker[marker] for marker in pending_markers]

        with Progress(pass_name, len(local_markers), len(local_markers) - len(pending_jobs)) as progress:
            is_parallel = min(self.worker_count, len(pending_jobs)) > 1
            map_function = self._get_executor().map if is_parallel else map
            try:
                for _ in map_function(partial(_run_job, function), pending_jobs, pending_markers):
                    progress.advance()
            except BrokenProcessPool:
                raise UserError(
                    f"A worker was killed while {pass_name}, most likely because it ran out of memory. Rerun with "
                    f"fewer workers (currently workers={self.worker_count}); completed shards are kept."
                ) from None
        self.finish_passes(pass_name)
        return map(read_json, jobs_by_marker)

    def is_array_pass(self, pass_name: str) -> bool:
        return self._array_task is not None and self._array_task.pass_name == pass_name

    def finish_passes(self, *pass_names: str) -> None:
        """Raise ArrayTaskFinished if this process is an array task of one of `pass_names`."""
        if any(map(self.is_array_pass, pass_names)):
            raise ArrayTaskFinished

    def _get_executor(self) -> ProcessPoolExecutor:
        if not self._executor:
            # The first call imports pandas. Doing that before the fork saves an import in every worker.
            pa.array([])
            # A forked worker inherits the imported modules.
            start_method = "fork" if sys.platform == "linux" else "spawn"
            self._executor = ProcessPoolExecutor(
                self.worker_count, multiprocessing.get_context(start_method), initializer=_initialize_worker
            )
        return self._executor


def write_job_output(staging_directory: Path, name: str) -> AbstractContextManager[Path]:
    """Return a context manager that yields a temporary path, and renames it to `staging_directory / name`.

    Two processes can safely run the same job, and a killed job leaves files only in the scratch directory.
    """
    path = staging_directory / name
    path.parent.mkdir(exist_ok=True)
    return write_atomically(path, temporary_directory=staging_directory / SCRATCH)


def _run_job[Job](function: Callable[[Job], Any], job: Job, completion_marker: Path) -> None:
    write_json(completion_marker, function(job), indent=None)


def _initialize_worker() -> None:
    # The parent process handles Ctrl-C.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The other workers occupy the other cores.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    disable_malloc_trim()
    # Otherwise, every few thousand words would trigger a garbage collection over all of the parent's imported objects.
    gc.freeze()
    gc.set_threshold(100_000)
    start_parent_watchdog()
