"""Atomic writes and manifests. A crash never leaves an incomplete file or directory under its final name."""

import io
import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import hash_file_contents
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.checksums import compute_file_checksums, find_corrupt_file, record_verification

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
# Users may edit a model card, so `read_manifest` does not verify it.
MODEL_CARD = "README.md"
# The files of a model directory that `verify_model_files` checks. Users also edit the config files.
_VERIFIED_MODEL_FILES = ("model.safetensors", "tokenizer.json", "vocab.txt")


@contextmanager
def write_atomically(path: Path, temporary_directory: Path | None = None, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds.

    `temporary_directory` defaults to the parent of `path`. Without `overwrite`, raise UserError if `path` exists when
    the block ends.
    """
    temporary_path = (temporary_directory or path.parent) / f".{path.name}.{secrets.token_hex(8)}"
    try:
        yield temporary_path
        fsync_path(temporary_path)
        if not overwrite:
            _create_exclusively(path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_exclusively(path: Path) -> None:
    # O_EXCL lets only one of several processes claim the name. Unlike a hard link, it works on every file system.
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise UserError(
            f"{path} was created by another process while this command ran, and is left unchanged. "
            "Repeat the command with another output path."
        ) from None


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def write_array(path: Path, array: np.ndarray) -> None:
    """Write `array` to `path` through a buffer, because `np.save` misses a disk that fills within the last block."""
    buffer = io.BytesIO()
    np.save(buffer, array)
    path.write_bytes(buffer.getbuffer())


def read_json(path: Path, hint: str = "") -> Any:
    """Parse the file at `path`. If it is corrupt, raise a UserError whose message ends with `hint`."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is corrupt: {error}. {hint}".strip()) from None


def get_sidecar_path(directory: Path, suffix: str) -> Path:
    return directory.with_name(f"{directory.name}.{suffix}")


def get_staging_directory(directory: Path) -> Path:
    """Return the directory that holds the files of `directory` until `commit_directory`."""
    return get_sidecar_path(directory, "partial")


def commit_directory(directory: Path, manifest: dict[str, Any]) -> None:
    """Write `manifest` to the staging directory, and atomically rename that to `directory`.

    The manifest gets the file sizes and, unless it has `checksums` already, the file checksums.
    """
    staging_directory = get_staging_directory(directory)
    paths = sorted(path for path in staging_directory.rglob("*") if path.is_file() and path.name != MANIFEST)
    for path in paths:
        fsync_path(path)
    file_sizes = {path.relative_to(staging_directory).as_posix(): path.stat().st_size for path in paths}
    if "checksums" not in manifest:
        checksums = compute_file_checksums(staging_directory, [name for name in file_sizes if name != MODEL_CARD])
        record_verification(staging_directory, checksums, get_sidecar_path(directory, "verified"))
        manifest = manifest | {"checksums": checksums}
    write_json(staging_directory / MANIFEST, manifest | {"files": file_sizes})
    staging_directory.rename(directory)
    fsync_path(directory.parent)


def discard_directory(directory: Path) -> None:
    """Delete `directory`, which is no longer needed. A failure is only logged as a warning.

    On NFS, the deletion fails for as long as any process has one of the files open.
    """
    try:
        shutil.rmtree(directory)
    except OSError as error:
        logger.warning(f"{directory} is no longer needed, but could not be deleted: {error.strerror or error}.")


def read_manifest(
    directory: Path, version: int, owner_directory: Path | None = None, hint: str | None = None
) -> dict[str, Any]:
    """Return the manifest of the committed `directory`, after verifying its format version, file sizes and checksums.

    `version` is the latest supported format version. `owner_directory` is the directory that the user must delete to
    rebuild `directory`, if the two differ. `hint` replaces that advice in the error message.
    """
    owner_directory = owner_directory or directory
    if not owner_directory.exists():
        raise UserError(f"{directory} does not exist. Rerun the command that built it, with the corpus available.")

    hint = hint or f"Delete {owner_directory} to rebuild it."

    def create_corruption_error(file_name: str) -> UserError:
        return UserError(f"{directory / file_name} is missing or corrupt. {hint}")

    try:
        manifest = read_json(directory / MANIFEST)
    except (FileNotFoundError, UserError):
        raise create_corruption_error(MANIFEST) from None
    check_format_version(directory, manifest, version)
    for file_name, expected_size in manifest["files"].items():
        path = directory / file_name
        is_complete = path.is_file() and path.stat().st_size == expected_size
        if not is_complete and file_name != MODEL_CARD:
            raise create_corruption_error(file_name)
    # The manifests of release 1a935a9 have no checksums. An error on rank 0 ends all ranks, so only it reads the files.
    if "checksums" in manifest and DistributedContext.from_environment().is_global_zero:
        record_path = get_sidecar_path(directory, "verified")
        if corrupt_file_name := find_corrupt_file(directory, manifest["checksums"], record_path):
            raise create_corruption_error(corrupt_file_name)
    return manifest


def verify_model_files(directory: Path) -> None:
    """Raise UserError if the weights or the vocabulary in `directory` have their exported size, but other contents.

    `directory` may be any model directory, with no manifest or with an unrelated one. A file of another size is not
    checked: either it was replaced, or it is truncated and fails to parse. Nothing is written.
    """
    try:
        manifest = read_json(directory / MANIFEST)
        expected_sizes = dict(manifest["files"])
        expected_checksums = dict(manifest["checksums"])
    except (FileNotFoundError, UserError, KeyError, TypeError, ValueError):
        return
    for file_name in _VERIFIED_MODEL_FILES:
        path = directory / file_name
        has_exported_size = path.is_file() and path.stat().st_size == expected_sizes.get(file_name)
        if has_exported_size and hash_file_contents(path) != expected_checksums.get(file_name):
            raise UserError(
                f"{path} is corrupt: it differs from its checksum in {MANIFEST}. Restore it or, if you replaced it on "
                f"purpose, use a copy of the directory without {MANIFEST}."
            )


def check_format_version(path: Path, record: dict[str, Any], version: int) -> None:
    """Raise UserError if `record`, which was read from `path`, has a format version later than `version`."""
    if record["format_version"] > version:
        raise UserError(
            f"{path} was written by a newer bertmill: expected format version {version} or earlier, got "
            f"{record['format_version']}. Upgrade bertmill."
        )


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
