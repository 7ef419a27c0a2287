"""The kinds of job in gpu.py. Each defines when its process has warmed up, and how it is measured."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from gpu_scheduler import Job, Measurement
from running import READY_LINE

_WARMUP_ROW_COUNT = 3
_MIN_TIMED_ROW_COUNT = 3
_TIMED_SECONDS = 3
# The GPU needs up to this long to finish the kernels that paused jobs have already launched.
_DRAIN_SECONDS = 1


def _read_complete_lines(path: Path) -> list[str]:
    """Return the lines of `path`, except for a last one that is still being written."""
    return path.read_text(errors="replace").split("\n")[:-1]


def _join_notes(notes: list[str]) -> str:
    return "; ".join(note for note in notes if note)


class UntimedJob(Job):
    """A command that only has to succeed. Its note is the last line of its stdout."""

    is_timed = False

    def is_ready(self) -> bool:
        return self.has_succeeded()

    def measure(self) -> Measurement:
        last_line = _read_complete_lines(self.stdout_path)[-1]
        return Measurement(time.monotonic() - self.start_time, last_line)


@dataclass(eq=False, kw_only=True)
class ClassifierJob(UntimedJob):
    """A `bertmill finetune` command. Its output directory has a hashed name, so `model_link` is made to point there."""

    model_link: Path

    def measure(self) -> Measurement:
        measurement = super().measure()
        self.model_link.symlink_to(Path(measurement.note, "model"))
        return measurement


class PeerJob(Job):
    """A reference implementation that calls `wait_for_turn`, and then prints its throughput and a note as JSON."""

    def is_ready(self) -> bool:
        return READY_LINE in _read_complete_lines(self.stdout_path)

    def measure(self) -> Measurement:
        # If the process has died, wait_until reports that.
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        self.wait_until(self._read_result_lines)
        return Measurement(**json.loads(self._read_result_lines()[0]))

    def _read_result_lines(self) -> list[str]:
        return [line for line in _read_complete_lines(self.stdout_path) if line.startswith('{"value"')]


@dataclass(eq=False, kw_only=True)
class BertmillJob(Job):
    run_directory: Path

    def read_metrics(self) -> list[dict[str, float]]:
        # Fine-tuning writes its metrics in a subdirectory.
        paths = self.run_directory.glob("**/metrics.jsonl")
        return [json.loads(line) for path in paths for line in _read_complete_lines(path)]

    def find_fallback_message(self) -> str:
        """Return the log line that reports a fallback to eager mode, or an empty string."""
        return next((line for line in _read_complete_lines(self.stderr_path) if "eager mode" in line), "")


class TrainingJob(BertmillJob):
    """Measures the median `tokens_per_s` of a few seconds of training."""

    def is_ready(self) -> bool:
        return len(self.read_metrics()) >= _WARMUP_ROW_COUNT

    def measure(self) -> Measurement:
        # The row in progress may include a pause, so timing starts when it ends.
        first_row_count = self._wait_for_rows(_DRAIN_SECONDS, 1)
        start_time = time.monotonic()
        last_row_count = self._wait_for_rows(_TIMED_SECONDS, _MIN_TIMED_ROW_COUNT)
        seconds = time.monotonic() - start_time
        previous_row, *rows = self.read_metrics()[first_row_count - 1 : last_row_count]
        # Unlike tokens_per_s, this includes the time that is spent on writing the metrics.
        wall_clock_throughput = (rows[-1]["tokens"] - previous_row["tokens"]) / seconds
        notes = [
            f"MFU {median(row['utilization'] for row in rows):.0%}",
            f"{wall_clock_throughput:,.0f} by the wall clock",
            f"loss {rows[-1]['train/loss']:.2f} at step {rows[-1]['step']:,}",
            self.find_fallback_message(),
        ]
        return Measurement(median(row["tokens_per_s"] for row in rows), _join_notes(notes))

    def _wait_for_rows(self, min_seconds: float, min_row_count: int) -> int:
        """Wait for `min_row_count` new rows, the last of which is logged after `min_seconds`. Return the row count."""
        initial_row_count = len(self.read_metrics())
        time.sleep(min_seconds)
        expected_row_count = max(initial_row_count + min_row_count, len(self.read_metrics()) + 1)
        self.wait_until(lambda: len(self.read_metrics()) >= expected_row_count)
        return len(self.read_metrics())


class StartupJob(BertmillJob):
    """Measures the seconds from the start of the process to its first metrics row."""

    def is_ready(self) -> bool:
        return True

    def measure(self) -> Measurement:
        self.wait_until(self.read_metrics)
        return Measurement(time.monotonic() - self.start_time, self.find_fallback_message())


@dataclass(eq=False, kw_only=True)
class PredictionJob(BertmillJob):
    """Measures the rows per second of the whole command."""

    row_count: int

    def is_ready(self) -> bool:
        return True

    def measure(self) -> Measurement:
        self.wait_until(self.has_succeeded)
        seconds = time.monotonic() - self.start_time
        notes = [f"{self.row_count:,} rows in {seconds:.1f} s, including start-up", self.find_fallback_message()]
        return Measurement(self.row_count / seconds, _join_notes(notes))
