"""Pins, which keep a checkpoint from being pruned while a queued job needs it.

A pin is a file in the run that owns the checkpoint, so the job may belong to any working directory. It is released
when the run that it serves has a checkpoint of its own, or when its job has ended.
"""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.runtime.slurm_client import get_job_state
from bertmill.storage.atomic import read_json, write_json

logger = logging.getLogger(__name__)

# A pin gets its job as soon as sbatch returns. One that has none after this time is from a killed `submit`.
_SUBMISSION_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True)
class Pin:
    """The claim of the run in `consumer_directory` on the checkpoint in `checkpoint_directory`."""

    checkpoint_directory: Path
    consumer_directory: Path

    @property
    def path(self) -> Path:
        consumer_hash = compute_fingerprint(str(self.consumer_directory))[:8]
        return _get_pins_directory(self.checkpoint_directory) / f"{self.checkpoint_directory.name}-{consumer_hash}.json"

    def write(self, job_record: dict[str, Any] | None = None) -> None:
        """Create or update the pin. `job_record` has the keys of a `.job` file, and is None until the job is queued."""
        try:
            self.path.parent.mkdir(exist_ok=True)
            write_json(self.path, {"run": str(self.consumer_directory), "job": job_record})
        except OSError as error:
            if job_record:
                logger.warning(
                    f"{self.checkpoint_directory} cannot be protected from pruning until job {job_record['id']} "
                    f"starts: {error.strerror}."
                )

    def release(self) -> None:
        _delete_pin(self.path)


def is_pinned(checkpoint_directory: Path) -> bool:
    """Return whether a queued job needs the checkpoint in `checkpoint_directory`, and delete its released pins."""
    has_active_pin = False
    for path in _get_pins_directory(checkpoint_directory).glob(f"{checkpoint_directory.name}-*.json"):
        if _is_active(path):
            has_active_pin = True
        else:
            _delete_pin(path)
    return has_active_pin


def _is_active(pin_path: Path) -> bool:
    try:
        record = read_json(pin_path)
        consumer = Run(Path(record["run"]))
        if consumer.list_checkpoints() or consumer.export_directory.exists():
            return False
        job = record["job"]
        if not job:
            return time.time() - pin_path.stat().st_mtime < _SUBMISSION_TIMEOUT_SECONDS
        state = get_job_state(job["id"], job.get("cluster"))
    except FileNotFoundError:
        return False
    except (UserError, OSError):
        # The job may still be queued: squeue is unavailable in many containers, and a busy controller times out.
        return True
    return bool(state and state.name == job["name"] and state.is_active)


def _delete_pin(pin_path: Path) -> None:
    # The pin may belong to another user.
    with suppress(OSError):
        pin_path.unlink()


def _get_pins_directory(checkpoint_directory: Path) -> Path:
    return checkpoint_directory.parents[1] / "pins"
