"""`bertmill logs`: prints the log of the current or failed job of a run, and lists the others."""

import logging
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from bertmill.pipeline.usage import find_data_directories
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.slurm.jobs import Job
from bertmill.slurm.queue import RunJob, list_active_jobs
from bertmill.storage.atomic import get_sidecar_path

logger = logging.getLogger(__name__)

# Matches the final error of bertmill, an error of srun or slurmstepd, or the last line of a Python traceback.
# From SLURM 25.05, slurmstepd prefixes its errors with a timestamp instead of its name.
ERROR_LINE_PATTERN = re.compile(
    r"^(?:(?:srun: |slurmstepd\S*: |\[\d{4}-[^]\n]+] )?error: |(?:\[rank\d+]: )?[\w.]+Error: ).*", re.MULTILINE
)
_LOG_NAME_PATTERN = re.compile(r".+-(?P<job_id>\d+)(?:_(?P<task_index>\d+))?\.log")


def read_last_attempt(log_path: Path) -> str:
    """Return the end of a log. A requeued job appends to it, and each attempt begins with a "Started" line."""
    return log_path.read_text(errors="replace").rpartition("\nStarted ")[2]


def print_logs(run: Run) -> None:
    if not run.list_submissions():
        _print_local_output(run)
        return
    try:
        jobs = list_active_jobs(run.directory.parents[1])
    except UserError as error:
        logger.warning(f"The states of the jobs are unknown: {error}")
        jobs = []
    for job in jobs:
        if job.run_directory == run.directory.resolve() and job.queued.state == "PENDING":
            print(f"Queued: {job.describe()}")
    log_paths = _list_logs(run)
    if not log_paths:
        print(f"No job of {run.directory.name} has started, so there is no log.")
        return
    selected_path, description = _select_log(log_paths, jobs)
    for path in log_paths:
        if path != selected_path:
            print(f"Other log: {path}")
    print(f"==> {selected_path} ({description})")
    with selected_path.open(errors="replace") as file:
        shutil.copyfileobj(file, sys.stdout)


def _print_local_output(run: Run) -> None:
    print(f"{run.directory.name} was not submitted, so its log went to the stderr of the command that ran it.")
    for pattern in ("metrics.jsonl", "finetune/*/seed-*/metrics.jsonl", "evaluations/*.log"):
        for path in sorted(run.directory.glob(pattern)):
            print(f"Recorded: {path}")
    failure_path = get_sidecar_path(run.directory, "failure")
    if failure_path.exists():
        print(f"Its last attempt failed: {failure_path.read_text(errors='replace')}")


def _list_logs(run: Run) -> list[Path]:
    """Return the logs of the run's own jobs and of the data jobs that it shares, in the order of submission."""
    paths = set(run.directory.glob("slurm/*/*.log"))
    # The corpus may have been deleted since the submission.
    with suppress(UserError):
        for job in filter(None, map(Job.from_output_directory, find_data_directories(run))):
            paths.update(job.log_path.parent.glob(job.log_path.name))
    return sorted((path for path in paths if _LOG_NAME_PATTERN.fullmatch(path.name)), key=_parse_log_name)


def _parse_log_name(path: Path) -> tuple[int, int]:
    """Return the job ID and the array task index in the name of a log."""
    match = _LOG_NAME_PATTERN.fullmatch(path.name)
    assert match
    return int(match["job_id"]), int(match["task_index"] or 0)


def _select_log(log_paths: list[Path], jobs: list[RunJob]) -> tuple[Path, str]:
    """Return the log of the first running job, or else of a failed job of the latest attempt, or else the newest."""
    running_ids = {int(job.queued.id) for job in jobs if job.queued.state == "RUNNING"}
    if running_paths := [path for path in log_paths if _parse_log_name(path)[0] in running_ids]:
        return running_paths[0], "running"
    # The failures of earlier submissions are superseded.
    latest_paths = [path for path in log_paths if path.parent == log_paths[-1].parent]
    failed_paths = (path for path in latest_paths if ERROR_LINE_PATTERN.search(read_last_attempt(path)))
    if failed_path := next(failed_paths, None):
        return failed_path, "failed or cancelled"
    return max(latest_paths, key=lambda path: path.stat().st_mtime_ns), "latest"
