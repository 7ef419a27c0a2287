"""Keeps `bertmill clean` from deleting the inputs of a command that no run record or queued job names yet.

A command registers itself and then waits for any deletion. A deletion takes its lease and then reads the
registrations. So at least one of the two sees the other.
"""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.storage.atomic import get_sidecar_path, read_json, write_json
from bertmill.storage.leases import acquire_lease, get_heartbeat_time, is_leased

logger = logging.getLogger(__name__)

_REGISTRATION_PREFIX = ".command-"
_DELETION_LEASE_NAME = "clean"
# A registration without a heartbeat for this long is from a killed command. It allows for some clock skew.
_REGISTRATION_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.2


@contextmanager
def register_command(configs: list[Config]) -> Iterator[None]:
    """Within the block, make `configs` visible to `list_active_configs` in their working directories."""
    with ExitStack() as stack:
        for workdir in dict.fromkeys(config.workdir for config in configs):
            workdir_configs = [config for config in configs if config.workdir == workdir]
            # A command may only read the working directory. Otherwise its own writes report the error.
            with suppress(OSError):
                _register_configs(Path(workdir), workdir_configs, stack)
            _wait_for_deletion(Path(workdir))
        yield


def acquire_deletion_lease(workdir: Path) -> AbstractContextManager[None]:
    """Return the lease that delays the start of each command in `workdir`."""
    return acquire_lease(workdir / _DELETION_LEASE_NAME)


def list_active_configs(workdir: Path) -> list[Config]:
    """Return the configs of the commands that are running in `workdir`, outside a submitted job."""
    configs: list[Config] = []
    for path in workdir.glob(f"{_REGISTRATION_PREFIX}*.json"):
        if not _is_expired(path.with_suffix("")):
            with suppress(FileNotFoundError):
                configs += map(Config.from_dict, read_json(path))
    return configs


def delete_expired_registrations(workdir: Path) -> None:
    for path in workdir.glob(f"{_REGISTRATION_PREFIX}*.json"):
        if _is_expired(path.with_suffix("")):
            _delete_files(path.with_suffix(""), "json", "lock", "failure")


def _register_configs(workdir: Path, configs: list[Config], stack: ExitStack) -> None:
    if not workdir.exists() and any(config.corpus.is_configured for config in configs):
        workdir.mkdir(parents=True, exist_ok=True)
        stack.callback(_remove_if_empty, workdir)
    if not os.access(workdir, os.W_OK):
        return
    lease_path = workdir / f"{_REGISTRATION_PREFIX}{secrets.token_hex(8)}"
    stack.callback(_delete_files, lease_path, "json", "failure")
    stack.enter_context(acquire_lease(lease_path))
    write_json(get_sidecar_path(lease_path, "json"), [config.to_dict() for config in configs])


def _wait_for_deletion(workdir: Path) -> None:
    lease_path = workdir / _DELETION_LEASE_NAME
    with suppress(OSError):
        if is_leased(lease_path):
            logger.info(f"Waiting for `bertmill clean` in {workdir}.")
        while is_leased(lease_path):
            time.sleep(_POLL_INTERVAL_SECONDS)


def _is_expired(lease_path: Path) -> bool:
    return time.time() - get_heartbeat_time(lease_path) > _REGISTRATION_TIMEOUT_SECONDS


def _delete_files(lease_path: Path, *suffixes: str) -> None:
    for suffix in suffixes:
        with suppress(OSError):
            get_sidecar_path(lease_path, suffix).unlink()


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
