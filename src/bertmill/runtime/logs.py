"""Logging and progress bars. Both write to stderr, which leaves stdout to results."""

import logging
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bertmill.runtime.ranks import DistributedContext

logger = logging.getLogger(__name__)

ON_ANY_RANK = {"on_any_rank": True}

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LOG_FILE_FORMATTER = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
_PROGRESS_LOG_INTERVAL_SECONDS = 15


class _ConsoleHandler(logging.Handler):
    """Writes to stderr, above any live progress bar: the records of rank 0, and any with `extra=ON_ANY_RANK`."""

    def emit(self, record: logging.LogRecord) -> None:
        if not DistributedContext.from_environment().is_global_zero and not hasattr(record, "on_any_rank"):
            return
        if not sys.stderr.isatty():
            _console.print(_LOG_FILE_FORMATTER.format(record))
        elif record.levelno >= logging.WARNING:
            _console.print(f"{record.levelname.lower()}: {record.getMessage()}")
        else:
            _console.print(record.getMessage())


_handler = _ConsoleHandler()


def configure_logging() -> None:
    """Send the `bertmill` logger to stderr, with a timestamp and a level when stderr is not a terminal.

    Only the CLI and spawned ranks call this. A program that imports bertmill configures `logging` itself.
    """
    package_logger = logging.getLogger("bertmill")
    package_logger.addHandler(_handler)
    package_logger.setLevel(logging.INFO)
    # A dependency may add a root handler, which would print each record again.
    package_logger.propagate = False


def format_counters(counters: Mapping[str, int]) -> str:
    """Format the nonzero `counters`, for example as `2 blank rows; 1,000 rows`."""
    return "; ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counters.items() if count)


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Progress:
    """A live bar on a terminal, or a periodic log line otherwise. Both show the estimated remaining time."""

    def __init__(self, title: str, total: int | None, completed: int = 0, enabled: bool = True) -> None:
        self.title = title
        self.total = total
        self.completed = completed
        self.message = ""
        self._initial_completed = completed
        self._enabled = enabled and DistributedContext.from_environment().is_global_zero
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._live = Live(self, console=_console, transient=True, refresh_per_second=2, redirect_stdout=False)

    def __enter__(self) -> Self:
        if self._enabled and _console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def reset_timer(self) -> None:
        """Exclude the time so far from the estimate of the remaining time."""
        self._start_time = time.monotonic()

    def advance(self, count: int = 1) -> None:
        self.completed += count
        # The clock is tested first, because is_terminal makes a system call.
        if self._enabled and time.monotonic() - self._last_log_time > _PROGRESS_LOG_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            if not _console.is_terminal:
                logger.info(f"{self.title} {self._format_status()}")

    def _format_status(self) -> str:
        if self.total is None:
            return f"{self.completed:,} rows"
        parts = [f"{self.completed:,}/{self.total:,}"]
        if timed_count := self.completed - self._initial_completed:
            seconds_per_item = (time.monotonic() - self._start_time) / timed_count
            parts.append(f"{format_duration(seconds_per_item * (self.total - self.completed))} left")
        if self.message:
            parts.append(self.message)
        return "  ".join(parts)

    def __rich__(self) -> Table:
        row = Table.grid(padding=(0, 1))
        row.add_row(Text(self.title), ProgressBar(self.total, self.completed, width=20), Text(self._format_status()))
        return row
