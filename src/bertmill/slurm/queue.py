"""Finds the queued and running jobs of the runs in a working directory.

Job arrays and the jobs that another job submits have no `.job` record. Like all jobs, they were submitted from
RUN/slurm/N, which SLURM reports as their working directory.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bertmill.runtime.slurm_client import QueuedJob, list_queued_jobs
from bertmill.slurm.jobs import Job
from bertmill.storage.atomic import read_json

_RECORD_PATTERNS = ("data/*/*.job", "runs/*.job", "runs/*/*.job", "runs/*/*/*.job", "reports/*.job")
_JOB_NAME_PATTERN = re.compile(r"bertmill-(.+?)-[0-9a-f]{6}(-.+)?")


@dataclass(frozen=True)
class RunJob:
    """An active job, and the run that submitted it."""

    queued: QueuedJob
    stage: str  # The name of the stage, or of the pass for a job array.
    run_directory: Path  # Symbolic links are resolved.

    @classmethod
    def from_queued_job(cls, queued: QueuedJob, records: list[Job]) -> Self | None:
        """Return None unless bertmill submitted `queued`."""
        name_match = _JOB_NAME_PATTERN.fullmatch(queued.name)
        # With --chdir in cluster.options, only a record has the submission directory.
        submissions = [record.submission for record in records if (record.id, record.name) == (queued.id, queued.name)]
        submission_directory = Path(next(iter(submissions), queued.working_directory))
        if not name_match or submission_directory.parent.name != "slurm":
            return None
        return cls(queued, name_match[1], submission_directory.parents[1].resolve())

    def describe(self) -> str:
        return f"job {self.queued.id} ({self.stage}, {self.queued.state.lower()})"


def list_active_jobs(workdir: Path) -> list[RunJob]:
    """Return bertmill's active jobs on each cluster that `workdir` has used, by ID. Raise UserError if squeue fails."""
    record_paths = [path for pattern in _RECORD_PATTERNS for path in workdir.glob(pattern) if path.is_file()]
    records = [Job.from_dict(read_json(path, "Delete it if its job has ended.")) for path in record_paths]
    cluster_names = {record.cluster_name for record in records}
    queued_jobs = [job for cluster_name in cluster_names for job in list_queued_jobs(cluster_name)]
    # The local cluster may also have been addressed by its name.
    jobs = {(job.id, job.name): RunJob.from_queued_job(job, records) for job in queued_jobs}
    return sorted(filter(None, jobs.values()), key=lambda job: int(job.queued.id))
