"""One command with its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CommandRequest:
    """Each field after `overrides` is the command-line option of the same name."""

    command: str
    overrides: Sequence[str] = ()
    multirun: bool = False
    cfg: str | None = None
    config: Path | None = None
    config_dir: Path | None = None
    dry_run: bool = False
    delete: bool = False
    include: Sequence[str] = ()
    frozen: Path | None = None
    share: str | None = None
