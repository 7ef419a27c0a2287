"""The output of a data stage: a directory named by a fingerprint of everything that determines its contents."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import commit_directory, get_staging_directory, read_manifest
from bertmill.storage.executor import SCRATCH, ArrayTaskFinished
from bertmill.storage.leases import acquire_lease, record_failure
from bertmill.storage.links import clone_directory

logger = logging.getLogger(__name__)

Counts = dict[str, Any]


@dataclass(frozen=True)
class Artifact:
    """A cached directory, and the function that builds it.

    Constructing an artifact reads no text, so every output path is known before any work starts.
    """

    root: Path
    stage: str
    version: int
    settings: dict[str, Any]
    # Writes the files into the given staging directory, and returns the counts for the manifest.
    build: Callable[[Path], Counts]
    # Formats the counts for the log.
    summary: Callable[[Counts], str]
    dependencies: Sequence["Artifact"] = ()
    # Identifies the inputs from outside the working directory.
    sources: Sequence[Any] = ()
    # The `root` of other working directories, whose files are linked instead of built. Dependents inherit them.
    parent_roots: Sequence[Path] = ()
    # Replaces the fingerprint if the inputs are unknown, and only a run record names the directory.
    recorded_name: str | None = None

    @cached_property
    def directory(self) -> Path:
        name = self.recorded_name or compute_fingerprint([self.version, self.settings, self._input_ids])
        return self.root / self.stage / name

    @property
    def search_roots(self) -> list[Path]:
        """The data directories that may have reusable files, starting with `root`."""
        inherited_roots = (root for dependency in self.dependencies for root in dependency.search_roots)
        return list(dict.fromkeys([self.root, *self.parent_roots, *inherited_roots]))

    @property
    def is_available(self) -> bool:
        """Whether the directory exists under one of `search_roots`, so that no dependency is needed."""
        return self._find_directory() is not None

    def _find_directory(self) -> Path | None:
        candidates = (root / self.stage / self.directory.name for root in self.search_roots)
        return next((directory for directory in candidates if directory.exists()), None)

    @property
    def _input_ids(self) -> list[object]:
        dependency_ids = [f"{dependency.stage}/{dependency.directory.name}" for dependency in self.dependencies]
        return [*dependency_ids, *self.sources]

    def build_if_missing(self) -> Path:
        """Build the directory and its dependencies unless it exists, then verify and return it."""
        if not self.directory.exists():
            if not self.is_available:
                self._build_dependencies()
            with acquire_lease(self.directory):
                # The previous holder of the lease may have built it.
                existing_directory = self._find_directory()
                if existing_directory is None:
                    self._build_and_commit()
                elif existing_directory != self.directory:
                    clone_directory(existing_directory, self.directory, self.version)
                    logger.info(f"{self.stage}: reused {existing_directory}")
        read_manifest(self.directory, self.version)
        return self.directory

    def run_array_task(self) -> None:
        """Run one SLURM array task's partition of a pass. A later job completes the build with `build_if_missing`."""
        if self.is_available:
            return
        self._build_dependencies()
        try:
            self.build(self._create_staging_directory())
        except ArrayTaskFinished:
            pass
        except Exception as error:
            record_failure(self.directory, error)
            raise

    def _build_dependencies(self) -> None:
        for dependency in self.dependencies:
            dependency.build_if_missing()

    def _create_staging_directory(self) -> Path:
        staging_directory = get_staging_directory(self.directory)
        (staging_directory / SCRATCH).mkdir(parents=True, exist_ok=True)
        return staging_directory

    def _build_and_commit(self) -> None:
        start_time = time.monotonic()
        staging_directory = self._create_staging_directory()
        counts = self.build(staging_directory)
        _remove_scratch_directory(staging_directory)
        manifest = {
            "stage": self.stage,
            "format_version": self.version,
            "settings": self.settings,
            "inputs": self._input_ids,
            "counts": counts,
        }
        commit_directory(self.directory, manifest)
        logger.info(f"{self.stage}: {self.summary(counts)} ({time.monotonic() - start_time:.1f} s)")


def _remove_scratch_directory(staging_directory: Path) -> None:
    # It is renamed first, because a partly deleted scratch directory would hold completion markers for deleted files.
    trash_directory = staging_directory / f"{SCRATCH}.spent"
    shutil.rmtree(trash_directory, ignore_errors=True)
    (staging_directory / SCRATCH).rename(trash_directory)
    shutil.rmtree(trash_directory)
