"""Runs the GPU tests, and measures bertmill against its goals on one H100 or H200 with 16 cores.

    python benchmarks/gpu.py [ROW ...] [KEY=VALUE ...]

It needs Linux and an idle machine. Overrides are added to bertmill's timed commands, and not to the peers.
The exit status is 1 if a test or a job fails. A missed goal is not a failure.
"""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from gpu_plan import ROW_NAMES, Comparison, Plan, build_test_jobs
from gpu_scheduler import Job, Measurement, Scheduler
from running import Result, format_rounds, get_corpus_path, get_task_path

# The memory that is scheduled without nvidia-smi, as in a --tiny run on a CPU.
DEFAULT_GPU_GIGABYTES = 80
RESERVED_GIGABYTES = 2


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="*", metavar="ROW", help=f"any of {', '.join(ROW_NAMES)}; all by default")
    parser.add_argument("--corpus", type=Path, default=get_corpus_path("en"), help="English text to pretrain on")
    task_directory = get_task_path("sst2", "train").parent
    parser.add_argument("--task", type=Path, default=task_directory, help="a directory with train.tsv and dev.tsv")
    parser.add_argument("--no-peers", action="store_true", help="skips the reference implementations")
    parser.add_argument("--no-tests", action="store_true", help="skips the GPU tests")
    parser.add_argument("--deadline", type=float, default=570, help="the seconds after which all jobs are stopped")
    parser.add_argument("--predict-rows", type=int, help="the number of rows to predict; one million by default")
    parser.add_argument("--workdir", type=Path, help="keeps the runs, and the preprocessed corpus for the next call")
    parser.add_argument("--logs", type=Path, help="keeps the stdout and stderr of each job in this directory")
    parser.add_argument("--tiny", action="store_true", help="checks this script with tiny models, even on a CPU")
    options = parser.parse_intermixed_args()
    options.overrides = [argument for argument in options.arguments if "=" in argument]
    options.row_names = [argument for argument in options.arguments if "=" not in argument] or ROW_NAMES
    options.predict_rows = options.predict_rows or (1000 if options.tiny else 1_000_000)
    if unknown_names := set(options.row_names) - set(ROW_NAMES):
        parser.error(f"unknown row {min(unknown_names)}")
    input_paths = [options.corpus]
    if {"finetune", "predict"} & set(options.row_names):
        input_paths += [options.task / "train.tsv", options.task / "dev.tsv"]
    for path in input_paths:
        if not path.exists():
            parser.error(f"{path} does not exist; set BERTMILL_DATA, or --corpus and --task")
    return options


def query_gpu() -> tuple[str, float] | None:
    """Return the name and the gigabytes of the first GPU, or None. Unlike torch, this creates no CUDA context."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.check_output(command, text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    name, mebibytes = output.splitlines()[0].rsplit(",", 1)
    return name, float(mebibytes) * 2**20 / 1e9


def format_job(job: Job) -> str:
    if job.error:
        return f"{job.name} FAILED: {job.error}"
    if not job.is_timed:
        return f"{job.name}: {job.measurement.note}"
    return f"{job.name}: {job.measurement.value:,.1f}; {job.measurement.note}".removesuffix("; ")


def format_comparison(comparison: Comparison) -> str:
    measurement = comparison.job.measurement
    has_fixed_goal = not isinstance(comparison.reference, Job)
    reference = Measurement(comparison.reference) if has_fixed_goal else comparison.reference.measurement
    if measurement and reference:
        notes = [measurement.note, reference.note and f"the reference: {reference.note}"]
        result = Result(
            comparison.case,
            comparison.reference_name,
            measurement.value,
            reference.value,
            comparison.unit,
            comparison.goal,
            "; ".join(note for note in notes if note),
        )
        return format_rounds([result])
    value, reference_value = (f"{side.value:,.0f}" if side else "no result" for side in (measurement, reference))
    line = f"{'':21}{comparison.case}, vs. {comparison.reference_name}: {value} vs. {reference_value} {comparison.unit}"
    return f"{line}; {measurement.note}" if measurement else line


def main() -> None:
    start_time = time.monotonic()
    options = parse_options()
    gpu = query_gpu()
    if not gpu and not options.tiny:
        sys.exit("nvidia-smi reports no GPU. To check this script on a CPU, add --tiny.")
    device_name, gigabytes = gpu or ("CPU", DEFAULT_GPU_GIGABYTES)
    # The default action would leave the jobs running or paused.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch_directory:
        log_directory = options.logs or Path(scratch_directory)
        log_directory.mkdir(parents=True, exist_ok=True)
        plan = Plan(options, Path(scratch_directory))
        plan.write_task_inputs()
        test_jobs = [] if options.no_tests else build_test_jobs()
        jobs = [*test_jobs, *plan.jobs]
        scheduler = Scheduler(jobs, gigabytes - RESERVED_GIGABYTES, log_directory, start_time + options.deadline)
        with closing(scheduler.run_jobs()) as finished_jobs:
            for job in finished_jobs:
                print(f"[{time.monotonic() - start_time:3.0f} s] {format_job(job)}")
                for comparison in plan.comparisons:
                    if job in comparison.jobs and all(side.measurement for side in comparison.jobs):
                        print(format_comparison(comparison))

    print(f"\n{device_name}, {time.monotonic() - start_time:.0f} s")
    for comparison in plan.comparisons:
        print(format_comparison(comparison))
    if test_jobs:
        print(f"{sum(not job.error for job in test_jobs)} of {len(test_jobs)} test files passed")
    if failed_names := [job.name for job in jobs if job.error]:
        sys.exit(f"Failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
