"""Shared by the benchmarks: the paths of the real data, timed subprocesses, and the result record and its format."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

READY_LINE = "ready"
_LOWER_IS_BETTER_UNITS = ("s", "MB")


@dataclass(frozen=True)
class TimedProcess:
    output: str
    seconds: float
    peak_megabytes: float  # The peak resident set size of the largest process in the tree.


@dataclass(frozen=True)
class Result:
    case: str
    reference_name: str
    value: float
    reference_value: float
    unit: str
    goal: float | None = None
    note: str = ""

    @property
    def ratio(self) -> float:
        """The ratio is above 1 where bertmill is better."""
        if self.unit in _LOWER_IS_BETTER_UNITS:
            return self.reference_value / self.value
        return self.value / self.reference_value


def format_rounds(rounds: list[Result]) -> str:
    result = rounds[-1]
    ratio = median(round_result.ratio for round_result in rounds)
    value = median(round_result.value for round_result in rounds)
    reference_value = median(round_result.reference_value for round_result in rounds)
    digits = 3
    if value >= 1:
        digits = 0 if value >= 100 else 1
    verdict = ""
    if result.goal:
        verdict = f"{'meets' if ratio >= result.goal else 'MISSES'} {result.goal:g}×"
    values = f"{value:,.{digits}f} vs. {reference_value:,.{digits}f} {result.unit}"
    line = f"{ratio:5.2f}× {verdict:>12}  {result.case}, vs. {result.reference_name}: {values}"
    return f"{line}; {result.note}" if result.note else line


def get_corpus_path(language: str) -> Path:
    return Path(os.environ.get("BERTMILL_DATA", "."), "corpora", f"{language}-wikipedia")


def get_task_path(task_name: str, split_name: str) -> Path:
    return Path(os.environ.get("BERTMILL_DATA", "."), "tasks", task_name, f"{split_name}.tsv")


def run_bertmill(*arguments: object) -> TimedProcess:
    return run_python("-m", "bertmill", *arguments)


def run_reference(script_name: str, *arguments: object) -> TimedProcess:
    return run_python(Path(__file__).with_name(script_name), *arguments)


def run_python(*arguments: object) -> TimedProcess:
    return run_program(sys.executable, *arguments)


def run_program(*arguments: object) -> TimedProcess:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        peak_megabytes = 0.0
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, arguments)), stdout=stdout, stderr=stderr)
        while process.poll() is None:
            with suppress(psutil.Error, OSError):
                parent = psutil.Process(process.pid)
                process_tree = [parent, *parent.children(recursive=True)]
                peak_megabytes = max(peak_megabytes, *map(_read_peak_megabytes, process_tree))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.25)
        seconds = time.perf_counter() - start_time
        stdout.seek(0)
        stderr.seek(0)
        if process.returncode:
            sys.exit(f"{process.args} exited with status {process.returncode}:\n{stderr.read()}")
        return TimedProcess(stdout.read().strip(), seconds, peak_megabytes)


def wait_for_turn() -> None:
    """Report to gpu.py that this peer has warmed up, and block until it has paused all other jobs."""
    print(READY_LINE, flush=True)
    sys.stdin.readline()


def report_throughput(value: float, note: str) -> None:
    """Print the result of a peer of gpu.py."""
    print(json.dumps({"value": value, "note": note}), flush=True)


def _read_peak_megabytes(process: psutil.Process) -> float:
    """Read the kernel's high-water mark, which also covers the time between two polls."""
    match = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0.0
