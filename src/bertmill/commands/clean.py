"""`bertmill clean`: lists the directories of a working directory, and deletes those that nothing needs."""

import secrets
from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from bertmill.pipeline.usage import Usage, find_usage
from bertmill.runs.active_commands import acquire_deletion_lease, delete_expired_registrations, list_active_configs
from bertmill.runs.inventory import TRASH_SUFFIX, Entry, Kind, list_entries
from bertmill.runs.recorded_settings import UNREADABLE_RECORD_ERRORS
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError, format_error
from bertmill.slurm.queue import list_active_jobs
from bertmill.storage.atomic import discard_directory, get_sidecar_path
from bertmill.storage.disk_usage import count_bytes, count_exclusive_bytes
from bertmill.storage.leases import is_leased

_SIDECAR_SUFFIXES = ("verified", "failure", "job", "keep")
# A path is never wrapped or truncated, so that it can be copied.
_TABLE_WIDTH = 10_000


@dataclass(frozen=True)
class _Row:
    entry: Entry
    run_names: list[str]
    keep_reason: str | None


def clean_workdir(workdir: Path, run: Run | None, included_kinds: Collection[str], delete: bool) -> None:
    """Print the entries of `workdir`, or those that `run` uses. With `delete`, delete those that are not kept.

    The directories of finished runs are kept unless their kind is in `included_kinds`.
    """
    if not (workdir / "data").is_dir() and not (workdir / "runs").is_dir():
        raise UserError(f"{workdir} is not a working directory, because it has neither data nor runs. Set workdir=.")
    trash_paths = []
    with acquire_deletion_lease(workdir) if delete else nullcontext():
        # A directory that appears after this listing is not considered.
        entries = list_entries(workdir)
        usage, blocker = _find_usage(workdir)
        rows = [_Row(entry, *_assess_entry(entry, usage, included_kinds)) for entry in entries]
        rows = [row for row in rows if not run or run.directory.name in row.run_names]
        if delete and not blocker:
            trash_paths = [_move_to_trash(row.entry) for row in rows if not row.keep_reason]
            delete_expired_registrations(workdir)
    for path in filter(Path.is_dir, trash_paths):
        discard_directory(path)
    _print_rows(rows, workdir, is_deleted=delete and not blocker)
    if blocker and delete:
        raise UserError(f"Nothing was deleted: {blocker}")
    if blocker:
        print(f"Nothing can be deleted: {blocker}")


def _find_usage(workdir: Path) -> tuple[Usage, str | None]:
    """Return the usage of `workdir`, and the error that leaves it incomplete, in which case everything is needed."""
    usage = Usage()
    try:
        # A submission ends its registration only after its jobs are queued, so the order matters.
        active_configs = list_active_configs(workdir)
        try:
            queued_run_directories = {job.run_directory for job in list_active_jobs(workdir)}
        except UserError as error:
            usage = find_usage(workdir, (), active_configs)
            raise UserError(f"SLURM cannot be asked about the jobs in the .job files. {error}") from None
        return find_usage(workdir, queued_run_directories, active_configs), None
    except UNREADABLE_RECORD_ERRORS as error:
        usage.reasons[workdir.resolve()] = "it may be needed"
        return usage, format_error(error)


def _assess_entry(entry: Entry, usage: Usage, included_kinds: Collection[str]) -> tuple[list[str], str | None]:
    """Return the runs that use `entry`, and the reason to keep it, if any."""
    directory = entry.output_directory
    run_names = usage.list_run_names(directory)
    if entry.kind == Kind.PERMANENT:
        return run_names, entry.description
    if entry.kind == Kind.TRASH:
        return run_names, None
    if is_leased(directory):
        return run_names, "it is being written"
    if reason := usage.find_reason(directory) or usage.find_reason(entry.path):
        return run_names, reason
    if entry.kind == Kind.CACHE and usage.reasons:
        return run_names, "an unfinished run may read it"
    is_result = entry.kind in (Kind.CHECKPOINT, Kind.STEP_EXPORT) or (entry.kind == Kind.DATA and run_names)
    if is_result and entry.kind not in included_kinds:
        return run_names, f"needs --include {entry.kind}"
    return run_names, None


def _move_to_trash(entry: Entry) -> Path:
    """Make `entry` disappear atomically, and return the path that holds its files, if it is a directory."""
    path = entry.path
    if entry.kind == Kind.CACHE:
        path.unlink(missing_ok=True)
    if entry.kind in (Kind.CACHE, Kind.TRASH):
        return path
    trash_path = path.rename(path.with_name(f"{path.name}.{secrets.token_hex(4)}{TRASH_SUFFIX}"))
    if not entry.output_directory.exists():
        for suffix in _SIDECAR_SUFFIXES:
            get_sidecar_path(entry.output_directory, suffix).unlink(missing_ok=True)
    return trash_path


def _print_rows(rows: list[_Row], workdir: Path, is_deleted: bool) -> None:
    table = Table(
        "path", Column("size", justify="right"), Column("shared", justify="right"), "used by", "action", box=None
    )
    for row in rows:
        byte_count = count_bytes(row.entry.statuses)
        shared_byte_count = byte_count - count_exclusive_bytes(row.entry.statuses)
        deletion_text = "deleted" if is_deleted else "delete"
        table.add_row(
            str(row.entry.path.relative_to(workdir)),
            _format_size(byte_count),
            _format_size(shared_byte_count) if shared_byte_count else "",
            ", ".join(row.run_names),
            f"keep: {row.keep_reason}" if row.keep_reason else deletion_text,
        )
    console = Console(markup=False, highlight=False, emoji=False, width=_TABLE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    print(*map(str.rstrip, capture.get().splitlines()), sep="\n")
    total_size = _format_size(count_bytes(status for row in rows for status in row.entry.statuses))
    freed_statuses = [status for row in rows if not row.keep_reason for status in row.entry.statuses]
    freed_size = _format_size(count_exclusive_bytes(freed_statuses))
    outcome = f"Freed {freed_size}." if is_deleted else f"Adding --delete would free {freed_size}."
    print(f"Total: {total_size}. {outcome}")


def _format_size(byte_count: int) -> str:
    for unit, unit_bytes in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:,.1f} {unit}"
    return f"{byte_count} B"
