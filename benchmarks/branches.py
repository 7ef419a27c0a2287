"""Compares one stable run and its three decayed branches with three runs of the same budgets under linear decay.

    python benchmarks/branches.py [KEY=VALUE ...]

It needs BERTMILL_DATA. Compute is counted in steps, so the machine need not be idle.
"""

import sys
import tempfile
from pathlib import Path

from bertmill.runs.run import Run
from running import get_corpus_path, run_bertmill

STEP_COUNTS = (400, 800, 1600)
DECAY_FRACTION = 0.2


def main() -> None:
    with tempfile.TemporaryDirectory() as workdir:
        settings = [f"corpus.path={get_corpus_path('en')}", f"workdir={workdir}", "wandb.mode=disabled"]
        settings += ["model=bert_tiny", *sys.argv[1:]]

        def pretrain(*overrides: str) -> Run:
            return Run(Path(run_bertmill("pretrain", *settings, *overrides).output))

        stable_counts = [round((1 - DECAY_FRACTION) * step_count) for step_count in STEP_COUNTS]
        trunk = pretrain(
            "optim.schedule=constant", f"train.steps={stable_counts[-1]}", f"train.keep_every={stable_counts[0]}"
        )
        total_step_count = trunk.step_count
        print("steps\ttokens\tdecay steps\tbranch loss\tlinear loss\tdifference")
        for step_count in STEP_COUNTS:
            branch_overrides = ["optim.schedule=wsd", f"optim.decay_fraction={DECAY_FRACTION}"]
            branch = pretrain(*branch_overrides, f"train.branch_from={trunk.directory}", f"train.steps={step_count}")
            decay_step_count = step_count - branch.branch_step
            total_step_count += decay_step_count
            branch_loss = branch.last_row["val/mlm_loss"]
            linear_loss = pretrain(f"train.steps={step_count}").last_row["val/mlm_loss"]
            losses = f"{branch_loss:.3f}\t{linear_loss:.3f}\t{branch_loss - linear_loss:+.3f}"
            print(f"{step_count}\t{branch.last_row['tokens']:,}\t{decay_step_count}\t{losses}", flush=True)
        print(f"{total_step_count:,} steps with branches, and {sum(STEP_COUNTS):,} without")


if __name__ == "__main__":
    main()
