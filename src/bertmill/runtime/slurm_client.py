"""Runs the SLURM commands sbatch, squeue, scancel and scontrol, and reads the environment of a job."""

import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from bertmill.runtime.errors import TrainingInterrupted, UserError

logger = logging.getLogger(__name__)

# Tells the batch script to requeue the job, when this process cannot run scontrol itself.
REQUEUE_EXIT_CODE = 75

# A busy controller times out, so scontrol is retried.
_REQUEUE_RETRY_DELAYS_SECONDS = (0, 5, 15)
_JOB_VARIABLE_PATTERN = re.compile(r"SLURM_(?!CONF|JWT|CLUSTERS).*|SRUN_.*|RANK|LOCAL_RANK|(LOCAL_)?WORLD_SIZE")
# These variables filter the jobs that a command selects, or change a job in a way that its script cannot override.
_OPTION_VARIABLE_PATTERN = re.compile(r"SQUEUE_.*|SCANCEL_.*|SBATCH_(ARRAY_INX|ERROR|GRES|GPUS.*|WAIT)")
_TERMINAL_STATES = {
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "DEADLINE",
    "BOOT_FAIL",
    "PREEMPTED",
}


@dataclass(frozen=True)
class JobState:
    name: str
    state: str
    reason: str

    @property
    def is_active(self) -> bool:
        return self.state not in _TERMINAL_STATES


@dataclass(frozen=True)
class QueuedJob:
    """A pending or running job. A job array is one job, which is running if any of its tasks is."""

    id: str
    name: str
    state: str
    dependency_ids: frozenset[str]  # The jobs for which it still waits.
    working_directory: str
    cluster_name: str | None = None

    def depends_on(self, other: "QueuedJob") -> bool:
        return other.id in self.dependency_ids


def run_slurm_command(*command: str, cwd: Path | None = None) -> str:
    """Run `command` in the working directory `cwd`, and return its stdout. Raise UserError if it fails."""
    executable = command[0]
    if not shutil.which(executable):
        raise UserError(f"{executable} is not on the PATH. Run this command on the login node of a SLURM cluster.")
    # A job that is submitted from within another job, such as an interactive one, must not inherit its settings.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not _JOB_VARIABLE_PATTERN.fullmatch(name) and not _OPTION_VARIABLE_PATTERN.fullmatch(name)
    }
    result = subprocess.run(
        command, capture_output=True, text=True, errors="surrogateescape", cwd=cwd, env=environment, check=False
    )
    if result.returncode:
        raise UserError(f"{executable} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def get_job_state(job_id: str, cluster_name: str | None = None) -> JobState | None:
    """Return the state of the job `job_id` on `cluster_name`, or None if the controller has purged its record.

    sacct keeps records for longer than squeue, but not every cluster has accounting enabled.
    """
    options = ["--noheader", "--all", "--states=all", "--format=%j|%T|%r", *_build_cluster_options(cluster_name)]
    try:
        output = run_slurm_command("squeue", *options, f"--jobs={job_id}")
    except UserError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    # With --clusters, some versions print a "CLUSTER: NAME" line despite --noheader.
    rows = [line for line in output.splitlines() if "|" in line]
    if not rows:
        return None
    name, state, reason = rows[0].rsplit("|", 2)
    return JobState(name, state, reason)


def list_queued_jobs(cluster_name: str | None = None) -> list[QueuedJob]:
    """Return the active jobs of all users on `cluster_name`."""
    options = ["--noheader", "--all", "--states=all", "--format=%F|%T|%E|%j|%Z", *_build_cluster_options(cluster_name)]
    jobs: dict[str, QueuedJob] = {}
    for line in run_slurm_command("squeue", *options).splitlines():
        fields = line.split("|", 4)
        if len(fields) < 5 or fields[1] in _TERMINAL_STATES:
            continue
        job_id, state, dependencies, name, working_directory = fields
        if job_id not in jobs or state == "RUNNING":
            # A dependency has the form afterok:12(unfulfilled), or afterok:12_*(unfulfilled) on a job array.
            dependency_ids = frozenset(re.findall(r":(\d+)", dependencies))
            jobs[job_id] = QueuedJob(job_id, name, state, dependency_ids, working_directory, cluster_name)
    return list(jobs.values())


def cancel_job(job_id: str, cluster_name: str | None = None) -> None:
    run_slurm_command("scancel", *_build_cluster_options(cluster_name), job_id)


def get_local_cluster_name() -> str:
    """Return the name of the cluster that receives commands without --clusters."""
    name_match = re.search(r"^ClusterName *= *(\S+)", run_slurm_command("scontrol", "show", "config"), re.MULTILINE)
    return name_match[1] if name_match else ""


def get_rendezvous_endpoint() -> tuple[str, int]:
    """Return the address and port of rank 0 in this srun step, for MASTER_ADDR and MASTER_PORT.

    The port is derived from the job ID and step ID, so that jobs that share a node use different ports.
    """
    environment = os.environ
    port = 20_000 + (int(environment["SLURM_JOB_ID"]) * 16 + int(environment["SLURM_STEP_ID"])) % 10_000
    if "MASTER_ADDR" in environment or environment["SLURM_STEP_NUM_NODES"] == "1":
        return environment.get("MASTER_ADDR", "127.0.0.1"), port
    # For example, the first node of "gpu[07-09],big" is "gpu07".
    first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", environment["SLURM_STEP_NODELIST"]).partition(",")[0]
    try:
        socket.getaddrinfo(first_node, port)
    except socket.gaierror:
        # A NodeName is not necessarily a resolvable host name.
        return _query_scontrol("node", first_node)["NodeAddr"], port
    return first_node, port


def requeue_if_due(interruption: TrainingInterrupted) -> None:
    """Requeue the current job if the time-limit signal or preemption caused `interruption`.

    scancel sends the same signal as preemption, but never causes a requeue.
    """
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        return
    # One task of a job array has the ID of the whole array, which scontrol would apply to every task.
    if job_id == os.environ.get("SLURM_ARRAY_JOB_ID"):
        job_id += f"_{os.environ['SLURM_ARRAY_TASK_ID']}"
    is_time_limit = interruption.signal == signal.SIGUSR1
    if shutil.which("scontrol"):
        for retry_delay in _REQUEUE_RETRY_DELAYS_SECONDS:
            time.sleep(retry_delay)
            try:
                job_fields = _query_scontrol("job", job_id)
                is_preempted = job_fields.get("PreemptTime", "None") != "None"
                if job_fields["JobState"] == "RUNNING" and (is_time_limit or is_preempted):
                    logger.info(f"Requeueing job {job_id}.")
                    run_slurm_command("scontrol", "requeue", job_id)
                return
            except UserError as error:
                logger.warning(str(error))
    if is_time_limit:
        raise SystemExit(REQUEUE_EXIT_CODE)


def _build_cluster_options(cluster_name: str | None) -> list[str]:
    return [f"--clusters={cluster_name}"] if cluster_name else []


def _query_scontrol(entity_type: str, name: str) -> dict[str, str]:
    output = run_slurm_command("scontrol", "show", entity_type, name)
    return dict(re.findall(r"(\w+)=(\S*)", output))
