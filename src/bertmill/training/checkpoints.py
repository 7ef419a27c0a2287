"""The checkpoint format, which is the same for every strategy: fp32 tensors by parameter name, and a JSON state."""

import errno
import hashlib
import logging
import secrets
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from safetensors.torch import load as parse_tensors
from torch import Tensor
from xxhash import xxh3_64

from bertmill.runs.pins import is_pinned
from bertmill.runs.run import Run
from bertmill.runs.step_exports import list_checkpoint_steps, parse_step
from bertmill.runtime.errors import UserError, format_error
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import (
    MANIFEST,
    check_format_version,
    commit_directory,
    discard_directory,
    get_sidecar_path,
    get_staging_directory,
    read_json,
)
from bertmill.storage.tensors import LazyTensors, load_tensors, save_tensors

logger = logging.getLogger(__name__)

VERSION = 1
_WEIGHTS_FILE = "model.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    optimizer_state: Mapping[str, Tensor]  # The keys are "exp_avg/NAME" and "exp_avg_sq/NAME".
    state: dict[str, Any]


@dataclass
class TrainerState:
    """The progress of a run, identical on all ranks. It is checkpointed, so that resuming changes no metrics row."""

    step: int = 0  # global_step
    token_count: int = 0
    skipped_step_count: int = 0
    clipped_step_count: Any = 0  # It stays on the device until it is read.
    last_logged_step: int = 0
    loss_sums: dict[str, Any] = field(default_factory=dict)  # The sums since last_logged_step, also on the device.
    elapsed_seconds: float = 0.0  # Only a run that times its own steps counts them.

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(
            step=stored["step"],
            token_count=stored["tokens"],
            skipped_step_count=stored["skipped_steps"],
            clipped_step_count=stored["clipped_steps"],
            last_logged_step=stored["logged_step"],
            loss_sums=stored["loss_sums"],
            elapsed_seconds=stored.get("seconds", 0.0),
        )

    def to_dict(self) -> dict[str, Any]:
        stored = {
            "step": self.step,
            "tokens": self.token_count,
            "skipped_steps": self.skipped_step_count,
            "clipped_steps": int(self.clipped_step_count),
            "logged_step": self.last_logged_step,
            "loss_sums": {name: float(total) for name, total in self.loss_sums.items()},
        }
        return stored | {"seconds": self.elapsed_seconds} if self.elapsed_seconds else stored


def save_checkpoint(
    run: Run, step: int, checkpoint: Checkpoint, keep_count: int, needed_steps: Collection[int | None] = ()
) -> None:
    """Save `checkpoint` atomically, then call `prune_checkpoints`."""
    directory = run.get_checkpoint_directory(step)
    for incomplete_directory in directory.parent.glob("*.partial"):
        discard_directory(incomplete_directory)
    staging_directory = get_staging_directory(directory)
    try:
        staging_directory.mkdir(parents=True)
        save_tensors(checkpoint.weights, staging_directory / _WEIGHTS_FILE)
        save_tensors(checkpoint.optimizer_state, staging_directory / _OPTIMIZER_FILE)
        checksums = compute_checksums(staging_directory, checkpoint.state)
        commit_directory(directory, {"format_version": VERSION, "state": checkpoint.state, "checksums": checksums})
    except OSError as error:
        shutil.rmtree(staging_directory, ignore_errors=True)
        raise UserError(f"Step {step:,} was not saved; earlier checkpoints are intact. {format_error(error)}") from None
    prune_checkpoints(run, keep_count, needed_steps)


def prune_checkpoints(run: Run, keep_count: int, needed_steps: Collection[int | None]) -> None:
    """Delete all checkpoints except the latest `keep_count`, `needed_steps`, and those with a `.keep` file or a pin."""
    for directory in run.list_checkpoints()[keep_count:]:
        if parse_step(directory) not in needed_steps and not get_sidecar_path(directory, "keep").exists():
            _prune_checkpoint(directory)


def _prune_checkpoint(directory: Path) -> None:
    """Delete the checkpoint in `directory` unless it is pinned. After a failure, the next save tries again."""
    if is_pinned(directory):
        return
    try:
        # It is renamed first, so that a crash cannot leave a partly deleted checkpoint under its final name.
        renamed_directory = directory.rename(get_staging_directory(directory))
        # `submit` writes a pin and then checks that the checkpoint exists, so one of the two sees the other.
        if is_pinned(directory):
            renamed_directory.rename(directory)
            return
    except OSError as error:
        logger.warning(f"{directory} is no longer needed, but could not be renamed for deletion: {error.strerror}.")
    else:
        discard_directory(renamed_directory)


def load_checkpoint(directory: Path, with_optimizer_state: bool = True) -> Checkpoint:
    """Load the checkpoint in `directory` without verifying it."""
    state = read_json(directory / MANIFEST)["state"]
    weights = load_tensors(directory / _WEIGHTS_FILE)
    # It is read after the DataLoader worker is forked, which would otherwise keep it in memory for the whole run.
    optimizer_state: Mapping[str, Tensor] = LazyTensors(directory / _OPTIMIZER_FILE) if with_optimizer_state else {}
    return Checkpoint(weights, optimizer_state, state)


def load_weights(directory: Path) -> dict[str, Tensor]:
    """Verify the checkpoint in `directory`, and return its weights."""
    if not is_valid_checkpoint(directory):
        raise UserError(f"{directory} is corrupt. Delete {directory.parents[1]} to train it again.")
    return load_tensors(directory / _WEIGHTS_FILE)


def load_live_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the verified weights and state in `directory`, or None if they are corrupt or have been pruned.

    The run may be training. The weights are read only once, so pruning cannot come between verifying and loading them.
    """
    try:
        manifest = read_json(directory / MANIFEST)
        content = (directory / _WEIGHTS_FILE).read_bytes()
        checksums = {"state": compute_fingerprint(manifest["state"]), _WEIGHTS_FILE: xxh3_64(content).hexdigest()}
        is_valid = checksums.items() <= manifest["checksums"].items()
    except (FileNotFoundError, UserError, KeyError):
        return None
    except OSError as error:
        # NFS reports a file that another host has deleted in this way.
        if error.errno == errno.ESTALE:
            return None
        raise
    check_format_version(directory, manifest, VERSION)
    return Checkpoint(parse_tensors(content), {}, manifest["state"]) if is_valid else None


def verify_checkpoint(directory: Path) -> Path:
    """Return `directory` if it is a valid checkpoint. Otherwise, quarantine it and raise UserError."""
    if not is_valid_checkpoint(directory):
        quarantine_checkpoint(directory)
        raise UserError("The last checkpoint is corrupt. Run or submit again to resume from the previous one.")
    return directory


def find_latest_checkpoint(run: Run) -> Path | None:
    """Return the latest valid checkpoint of `run`, or None if it has no checkpoints. Quarantine any later ones."""
    directories = run.list_checkpoints()
    if not directories:
        return None
    latest_directory = next(filter(is_valid_checkpoint, directories), None)
    if not latest_directory:
        raise UserError(
            f"Every checkpoint in {directories[0].parent} is corrupt. Restore one, or delete them to restart."
        )
    for corrupt_directory in directories[: directories.index(latest_directory)]:
        quarantine_checkpoint(corrupt_directory)
    return latest_directory


def find_best_step(run: Run, metric: str, mode: Literal["min", "max"], after_step: int = 0) -> int | None:
    """Return the first step with the best `metric` among those after `after_step` that have a checkpoint, or None."""
    steps = {step for step in list_checkpoint_steps(run) if step > after_step}
    if not steps:
        return None
    rows = run.read_metrics(after_step=min(steps) - 1)
    values = {int(row["step"]): row[metric] for row in rows if row["step"] in steps and metric in row}
    sign = 1 if mode == "min" else -1
    return min(values, key=lambda step: sign * values[step], default=None)


def is_valid_checkpoint(directory: Path) -> bool:
    """Return whether the files and state in `directory` match the checksums in its manifest."""
    try:
        manifest = read_json(directory / MANIFEST)
        version = manifest["format_version"]
        state = manifest["state"]
        expected_checksums = manifest["checksums"]
    except (FileNotFoundError, UserError, KeyError):
        return False
    check_format_version(directory, {"format_version": version}, VERSION)
    return compute_checksums(directory, state) == expected_checksums


def compute_checksums(directory: Path, state: dict[str, Any]) -> dict[str, str]:
    checksums = {"state": compute_fingerprint(state)}
    for path in directory.glob("*.safetensors"):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, xxh3_64).hexdigest()
    return checksums


def quarantine_checkpoint(directory: Path) -> None:
    """Rename `directory`, so that its step can be saved again and nothing is deleted."""
    logger.warning(f"Skipping the corrupt checkpoint {directory}.")
    directory.rename(directory.with_suffix(f".damaged-{secrets.token_hex(2)}"))
