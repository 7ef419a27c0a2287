"""Runs jobs on one GPU. They start up and compile concurrently, and each is timed while all the others are paused."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import psutil

_POLL_INTERVAL_SECONDS = 0.02
_SCHEDULING_INTERVAL_SECONDS = 0.2
_OUTPUT_TAIL_LINE_COUNT = 25
_MAX_JOBS_PER_CORE = 2


class JobError(Exception):
    """A job failed, timed out or did not start."""


class Measurement(NamedTuple):
    value: float
    note: str = ""


@dataclass(eq=False, kw_only=True)
class Job:
    """A Python process that warms up until `is_ready`, and is killed after `measure`."""

    is_timed: ClassVar[bool] = True

    name: str
    arguments: list[str]  # The arguments of the interpreter.
    environment: dict[str, str] = field(default_factory=dict)
    dependency: "Job | None" = None
    gigabytes: float = math.inf  # The estimated GPU memory. With infinity, the job runs alone from start to finish.
    extra_timed_gigabytes: float = 0  # The additional GPU memory during `measure`.
    warmup_timeout: float = 300  # In seconds, excluding pauses.
    measurement_timeout: float = 45
    measurement: Measurement | None = field(default=None, init=False)
    error: str | None = field(default=None, init=False)

    def is_ready(self) -> bool:
        raise NotImplementedError

    def measure(self) -> Measurement:
        raise NotImplementedError

    def start(self, log_directory: Path, deadline: float) -> None:
        """Start the process. `deadline` is the value of `time.monotonic` at which all waiting ends."""
        self.stdout_path = log_directory / f"{self.name}.out"
        self.stderr_path = log_directory / f"{self.name}.err"
        self.deadline = deadline
        self.start_time = time.monotonic()
        self.paused_seconds = 0.0
        with self.stdout_path.open("w") as stdout, self.stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, *self.arguments],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                bufsize=0,
                env=os.environ | self.environment,
                start_new_session=True,
            )

    def poll_warmup(self) -> bool:
        """Return whether the job is ready, or raise JobError if it has failed or exceeded `warmup_timeout`."""
        return self._poll_condition(self.is_ready, self.start_time + self.paused_seconds + self.warmup_timeout)

    def wait_until(self, condition: Callable[[], object]) -> None:
        end_time = time.monotonic() + self.measurement_timeout
        while not self._poll_condition(condition, end_time):
            time.sleep(_POLL_INTERVAL_SECONDS)

    def has_succeeded(self) -> bool:
        return self.process.poll() == 0

    def send_signal(self, signal_number: int) -> None:
        """Signal the process group, and also the descendants that have left it, as the ranks of torchrun do."""
        descendants = []
        if self.process.poll() is None:
            with suppress(psutil.Error):
                descendants = psutil.Process(self.process.pid).children(recursive=True)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)
        for descendant in descendants:
            with suppress(psutil.Error):
                descendant.send_signal(signal_number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.process.wait()

    def read_output_tail(self) -> str:
        lines = []
        for path in (self.stdout_path, self.stderr_path):
            lines += path.read_text(errors="replace").splitlines()[-_OUTPUT_TAIL_LINE_COUNT:]
        return "\n".join(f"    {line[:300]}" for line in lines)

    def _poll_condition(self, condition: Callable[[], object], end_time: float) -> bool:
        # The exit status is read first, because the process may satisfy `condition` just before it exits.
        exit_status = self.process.poll()
        if condition():
            return True
        if exit_status is not None:
            raise JobError(f"exited with status {exit_status}")
        if time.monotonic() > self.deadline:
            raise JobError("exceeded the deadline")
        if time.monotonic() > end_time:
            raise JobError("timed out")
        return False


class Scheduler:
    """Starts `jobs` in order, as far as their dependencies and `max_gigabytes` of GPU memory allow."""

    def __init__(self, jobs: list[Job], max_gigabytes: float, log_directory: Path, deadline: float) -> None:
        self._pending_jobs = list(jobs)
        self._running_jobs: list[Job] = []
        self._max_gigabytes = max_gigabytes
        self._max_job_count = _MAX_JOBS_PER_CORE * len(os.sched_getaffinity(0))
        self._log_directory = log_directory
        self._deadline = deadline

    def run_jobs(self) -> Iterator[Job]:
        """Yield each job as soon as it has a `measurement` or an `error`."""
        try:
            while self._pending_jobs or self._running_jobs:
                yield from self._start_pending_jobs()
                yield from self._finish_ready_jobs()
                time.sleep(_SCHEDULING_INTERVAL_SECONDS)
        finally:
            for job in self._running_jobs:
                job.kill()

    def _has_free_memory(self, gigabytes: float) -> bool:
        used_gigabytes = sum(job.gigabytes for job in self._running_jobs)
        return used_gigabytes + gigabytes <= self._max_gigabytes

    def _can_start(self, job: Job) -> bool:
        if job.dependency and not job.dependency.measurement:
            return False
        running_count = len(self._running_jobs)
        return running_count == 0 or (running_count < self._max_job_count and self._has_free_memory(job.gigabytes))

    def _start_pending_jobs(self) -> Iterator[Job]:
        for job in list(self._pending_jobs):
            if time.monotonic() > self._deadline:
                job.error = "not started before the deadline"
            elif job.dependency and job.dependency.error:
                job.error = f"not started, because {job.dependency.name} failed"
            elif self._can_start(job):
                job.start(self._log_directory, self._deadline)
                self._running_jobs.append(job)
            else:
                continue
            self._pending_jobs.remove(job)
            if job.error:
                yield job

    def _finish_ready_jobs(self) -> Iterator[Job]:
        for job in list(self._running_jobs):
            try:
                if not (job.poll_warmup() and self._can_measure(job)):
                    continue
                job.measurement = self._measure_alone(job) if job.is_timed else job.measure()
            except JobError as error:
                job.error = f"{error}\n{job.read_output_tail()}"
            job.kill()
            self._running_jobs.remove(job)
            yield job

    def _can_measure(self, job: Job) -> bool:
        if not job.extra_timed_gigabytes or self._has_free_memory(job.extra_timed_gigabytes):
            return True
        # If every job is waiting for memory, none will release any.
        return all(other.extra_timed_gigabytes and other.is_ready() for other in self._running_jobs)

    def _measure_alone(self, job: Job) -> Measurement:
        other_jobs = [other for other in self._running_jobs if other is not job]
        pause_time = time.monotonic()
        for other in other_jobs:
            other.send_signal(signal.SIGSTOP)
        try:
            return job.measure()
        finally:
            for other in other_jobs:
                other.send_signal(signal.SIGCONT)
                other.paused_seconds += time.monotonic() - pause_time
