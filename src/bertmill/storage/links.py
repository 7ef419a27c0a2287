"""Shares the files of committed directories, which never change, through hard links.

Unlike a symbolic link, a hard link stays valid when the original is deleted.
"""

import shutil
from pathlib import Path

from bertmill.runtime.hashing import hash_file_contents
from bertmill.storage.atomic import commit_directory, get_staging_directory, read_manifest
from bertmill.storage.executor import write_job_output


def link_or_copy_file(source_path: Path, output_path: Path) -> None:
    """Create `output_path` as a hard link to `source_path` or, where the file system refuses that, as a copy."""
    try:
        output_path.hardlink_to(source_path)
    except OSError:
        shutil.copyfile(source_path, output_path)


def is_intact_file(path: Path, expected_checksum: str | None) -> bool:
    try:
        return hash_file_contents(path) == expected_checksum
    except OSError:
        return False


def link_job_output(source_path: Path, expected_checksum: str | None, staging_directory: Path, name: str) -> bool:
    """Link `source_path` as `staging_directory / name`. Return False instead if it is missing or corrupt.

    Without the check, rebuilding a corrupt directory could link the same corrupt file from another one.
    """
    if not is_intact_file(source_path, expected_checksum):
        return False
    try:
        with write_job_output(staging_directory, name) as temporary_path:
            link_or_copy_file(source_path, temporary_path)
    except FileNotFoundError:
        return False
    return True


def clone_directory(source_directory: Path, output_directory: Path, version: int) -> None:
    """Verify the committed `source_directory`, and commit its files as `output_directory`."""
    manifest = read_manifest(source_directory, version)
    staging_directory = get_staging_directory(output_directory)
    shutil.rmtree(staging_directory, ignore_errors=True)
    for file_name in manifest["files"]:
        (staging_directory / file_name).parent.mkdir(parents=True, exist_ok=True)
        link_or_copy_file(source_directory / file_name, staging_directory / file_name)
    commit_directory(output_directory, manifest)
