"""Divides a working directory into the entries that `bertmill clean` lists, and recognizes what bertmill wrote."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from bertmill.runs.recorded_settings import UNREADABLE_RECORD_ERRORS
from bertmill.storage.atomic import MANIFEST, check_format_version, read_json
from bertmill.storage.disk_usage import iter_files

# A directory gets this suffix before its files are deleted.
TRASH_SUFFIX = ".deleted"

_FORMAT_VERSION = 1
_DATA_STAGE_NAMES = ("prepare", "vocab", "tokens", "words", "examples")
_FINGERPRINT = r"[0-9a-f]{16}(-[0-9a-f]+)?"
_STEP = r"step-[0-9]+"
_SIDECAR_PATTERN = re.compile(r"\.command-.*|.*\.(lock|job|failure|verified|keep|revision)")


class Kind(StrEnum):
    # The first three values are also those of --include.
    DATA = "data"
    CHECKPOINT = "checkpoints"
    STEP_EXPORT = "exports"
    STAGING = "staging"
    CACHE = "cache"
    TRASH = "trash"
    PERMANENT = "permanent"


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: Kind
    statuses: list[os.stat_result]  # Those of the files that belong to no other entry.
    description: str = ""  # Why a permanent entry is never deleted.

    @property
    def output_directory(self) -> Path:
        """The path of the entry or, for a staging directory, the path that it is committed to."""
        return self.path.with_suffix("") if self.kind == Kind.STAGING else self.path


def list_entries(workdir: Path) -> list[Entry]:
    """Return the entries of `workdir` in path order. Small bookkeeping files are omitted."""
    entries: list[Entry] = []
    for path in _list_children(workdir):
        if path.name == "data" and _is_real_directory(path):
            entries += _iter_data_entries(path)
        elif path.name == "runs" and _is_real_directory(path):
            for run_directory in _list_children(path):
                entries += _list_run_entries(run_directory)
        else:
            descriptions = {"reports": "reports", "demo": "the demo's corpus"}
            entries.append(_build_permanent_entry(path, descriptions.get(path.name, "not recognized")))
    return entries


def _iter_data_entries(data_directory: Path) -> Iterator[Entry]:
    for stage_directory in _list_children(data_directory):
        if stage_directory.name in _DATA_STAGE_NAMES and _is_real_directory(stage_directory):
            yield from (_classify_path(path, _FINGERPRINT, Kind.DATA) for path in _list_children(stage_directory))
        elif stage_directory.name != "handoff":
            yield _build_permanent_entry(stage_directory, "not recognized")


def _list_run_entries(run_directory: Path) -> list[Entry]:
    if not _is_real_directory(run_directory):
        return [_build_permanent_entry(run_directory, "not recognized")]
    step_entries = []
    for kind in (Kind.CHECKPOINT, Kind.STEP_EXPORT):
        if _is_real_directory(run_directory / kind):
            step_entries += [_classify_path(path, _STEP, kind) for path in _list_children(run_directory / kind)]
    step_paths = {entry.path for entry in step_entries}
    statuses = [status for path, status in iter_files(run_directory) if step_paths.isdisjoint([path, *path.parents])]
    return [Entry(run_directory, Kind.PERMANENT, statuses, "results"), *step_entries]


def _classify_path(path: Path, name_pattern: str, committed_kind: Kind) -> Entry:
    """Return the entry for `path`, whose siblings of `committed_kind` have names that match `name_pattern`."""
    files = dict(iter_files(path))
    statuses = list(files.values())
    if _is_real_directory(path):
        if re.fullmatch(rf"{name_pattern}\.partial", path.name):
            return Entry(path, Kind.STAGING, statuses)
        if re.fullmatch(rf"{name_pattern}(\.partial)?\.[0-9a-f]+{re.escape(TRASH_SUFFIX)}", path.name):
            return Entry(path, Kind.TRASH, statuses)
        if re.fullmatch(name_pattern, path.name):
            if problem := _find_manifest_problem(path, list(files)):
                return Entry(path, Kind.PERMANENT, statuses, problem)
            return Entry(path, committed_kind, statuses)
    elif not path.is_symlink() and re.fullmatch(rf"{_FINGERPRINT}\.digests", path.name):
        return Entry(path, Kind.CACHE, statuses)
    return _build_permanent_entry(path, "not recognized")


def _find_manifest_problem(directory: Path, file_paths: list[Path]) -> str | None:
    try:
        manifest = read_json(directory / MANIFEST)
        check_format_version(directory, manifest, _FORMAT_VERSION)
        expected_names = {MANIFEST, *manifest["files"]}
    except UNREADABLE_RECORD_ERRORS:
        return "its manifest is unreadable, or from a newer version"
    other_names = {path.relative_to(directory).as_posix() for path in file_paths} - expected_names
    return f"{min(other_names)} is not in its manifest" if other_names else None


def _build_permanent_entry(path: Path, description: str) -> Entry:
    statuses = [status for _, status in iter_files(path)]
    return Entry(path, Kind.PERMANENT, statuses, "symbolic link" if path.is_symlink() else description)


def _list_children(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() or not _SIDECAR_PATTERN.fullmatch(path.name))


def _is_real_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
