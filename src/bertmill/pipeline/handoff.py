"""Passes the data directories from rank 0 to the other ranks, so that only rank 0 lists the corpus and checks shards.

A file is used instead of a collective, because building the data may take longer than the process group's timeout.
Rank 0 holds a lease while the file is valid. Its heartbeat distinguishes the file from one that a killed job left.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.atomic import get_sidecar_path, read_json, write_json
from bertmill.storage.leases import acquire_lease, get_heartbeat_time

_HEARTBEAT_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.1


@contextmanager
def share_data_directories(config: Config, build_data: Callable[[], dict[str, Path]]) -> Iterator[dict[str, Path]]:
    """Yield on every rank what `build_data` returns on rank 0. The block must synchronize the ranks.

    If rank 0 fails or sends no heartbeat, the other ranks call `build_data` too, and so raise the same error.
    """
    context = DistributedContext.from_environment()
    lease_path = Path(config.workdir, "data", "handoff", config.run_directory.name)
    record_path = get_sidecar_path(lease_path, "json")
    if context.world_size == 1:
        yield build_data()
    elif not context.is_global_zero:
        yield _wait_for_record(lease_path, record_path) or build_data()
    else:
        # Acquiring the lease is the first heartbeat, so a stale record must be deleted before.
        record_path.unlink(missing_ok=True)
        with acquire_lease(lease_path, wait=False):
            try:
                directories = build_data()
                write_json(record_path, {name: str(directory) for name, directory in directories.items()})
                yield directories
            finally:
                record_path.unlink(missing_ok=True)


def _wait_for_record(lease_path: Path, record_path: Path) -> dict[str, Path] | None:
    """Return the directories in `record_path`, or None if rank 0 releases its lease first or sends no heartbeat."""
    # Heartbeats are compared only with each other, because the clock of the file server may differ.
    previous_heartbeat_time = get_heartbeat_time(lease_path)
    has_seen_heartbeat = False
    deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
        heartbeat_time = get_heartbeat_time(lease_path)
        if heartbeat_time not in (0, previous_heartbeat_time):
            previous_heartbeat_time = heartbeat_time
            has_seen_heartbeat = True
            deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
        if has_seen_heartbeat:
            if heartbeat_time == 0:
                return None
            with suppress(FileNotFoundError):
                return {name: Path(directory) for name, directory in read_json(record_path).items()}
    return None
