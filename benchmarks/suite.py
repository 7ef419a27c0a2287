"""Compares bertmill's commands with reference implementations, and prints the ratios, the worst first.

    python benchmarks/suite.py [PART ...] [KEY=VALUE ...]

It needs Linux, an idle machine, and BERTMILL_DATA. Overrides replace the default cases of `training`, as in
`training model=lstm`, and are added to those of `continued` and `quality`.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median

import cleaning
import continued_pretraining
import data
import dump
import loader
import quality
import startup
import tasks
import training
from running import Result, format_rounds

PARTS = {
    "startup": startup.run_benchmark,
    "training": training.run_benchmark,
    "continued": continued_pretraining.run_benchmark,
    "baselines": training.run_baseline_benchmark,
    "data": data.run_benchmark,
    "cleaning": cleaning.run_benchmark,
    "dump": dump.run_benchmark,
    "loader": loader.run_benchmark,
    "tasks": tasks.run_benchmark,
    "quality": quality.run_benchmark,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--rounds", type=int, default=3, help="repetitions of each part; quality always runs once")
    parser.add_argument("--languages", nargs="+", default=["en", "zh"], choices=["en", "zh"])
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows in tasks and the copies in data")
    parser.add_argument("--eager", action="store_true", help="skips the compiled references, which take minutes")
    parser.add_argument("--minutes", type=float, help="replaces the training time of a reference in quality")
    parser.add_argument("--contests", nargs="+", default=["bert", "modern"], choices=quality.COMPARISONS)
    parser.add_argument("--workdir", type=Path, help="keeps the runs of quality, and reuses its finished references")
    parser.add_argument("--peer-lr", type=float, nargs="+", help="replaces the reference's three learning rates")
    options = parser.parse_intermixed_args()
    options.overrides = [argument for argument in options.arguments if "=" in argument]
    options.parts = [argument for argument in options.arguments if "=" not in argument] or [*PARTS]
    if unknown_parts := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown_parts)}")
    return options


def compute_goal_fraction(rounds: list[Result]) -> float:
    return median(result.ratio / (result.goal or 1) for result in rounds)


def main() -> None:
    options = parse_options()
    results = defaultdict(list)
    for part in options.parts:
        for round_index in range(1 if part == "quality" else options.rounds):
            print(f"{part}, round {round_index + 1}", flush=True)
            with tempfile.TemporaryDirectory() as scratch_directory:
                for result in PARTS[part](options, Path(scratch_directory)):
                    results[result.case, result.reference_name, result.unit].append(result)
                    print(format_rounds([result]), flush=True)
    print("\nMedians")
    for rounds in sorted(results.values(), key=compute_goal_fraction):
        print(format_rounds(rounds))


if __name__ == "__main__":
    main()
