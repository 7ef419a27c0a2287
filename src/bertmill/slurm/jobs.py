"""The `.job` record beside an output directory, which identifies the latest job that was submitted to build it."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bertmill.runtime.slurm_client import JobState, get_job_state
from bertmill.storage.atomic import get_sidecar_path, read_json, write_json

logger = logging.getLogger(__name__)

# The config snapshot in a submission directory, which its jobs read with --frozen.
CONFIG_SNAPSHOT_NAME = "config.json"
# Exceeds SLURM's default KillWait plus UnkillableStepTimeout, 90 s, after which it drains the node.
_COMPLETING_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    stage: str  # The name of the stage, or of the pass for a job array.
    submission: str  # The directory with the job's script, config snapshot and log.
    is_array: bool = False
    cluster_name: str | None = None  # Set only if the job was submitted with --clusters.

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        return cls(
            record["id"],
            record["name"],
            record["stage"],
            record["submission"],
            record["is_array"],
            record.get("cluster"),
        )

    def to_dict(self) -> dict[str, Any]:
        record = {
            "id": self.id,
            "name": self.name,
            "stage": self.stage,
            "submission": self.submission,
            "is_array": self.is_array,
        }
        return record | {"cluster": self.cluster_name} if self.cluster_name else record

    @classmethod
    def from_output_directory(cls, output_directory: Path) -> Self | None:
        """Return the latest job that was submitted to build `output_directory`, or None if there was none."""
        record_path = get_sidecar_path(output_directory, "job")
        return cls.from_dict(read_json(record_path)) if record_path.exists() else None

    def write_record(self, output_directory: Path) -> None:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        write_json(get_sidecar_path(output_directory, "job"), self.to_dict())

    @property
    def log_path(self) -> Path:
        """The path of the log. For a job array, it is a glob pattern that matches the log of each task."""
        task_pattern = "_*" if self.is_array else ""
        return Path(self.submission, f"{self.stage}-{self.id}{task_pattern}.log")

    def get_state(self) -> JobState | None:
        """Return the state that the controller reports, or None if it no longer knows the job."""
        state = get_job_state(self.id, self.cluster_name)
        # SLURM eventually reuses job ids, so the name must match too.
        return state if state and state.name == self.name else None

    def is_active(self) -> bool:
        """Return whether the job is queued or running. A job that is stuck in COMPLETING counts as ended."""
        state = self.get_state()
        if state and state.state == "COMPLETING":
            # The job is either ending or being requeued, so wait for the outcome.
            logger.info(f"Waiting up to {_COMPLETING_TIMEOUT_SECONDS} s for job {self.id} to leave COMPLETING.")
        deadline = time.monotonic() + _COMPLETING_TIMEOUT_SECONDS
        while state and state.state == "COMPLETING":
            if time.monotonic() >= deadline:
                logger.warning(f"Job {self.id} is stuck in COMPLETING, so it counts as ended. Its node may be down.")
                return False
            time.sleep(1)
            state = self.get_state()
        return bool(state and state.is_active)
