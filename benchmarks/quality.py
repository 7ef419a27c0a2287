"""The time that `bertmill pretrain` needs to reach a reference's final validation MLM loss, and its mean task score.

The reference's learning rate is the best of three in the first language, and is reused for the second. A schedule
depends on the length of its run, so bertmill gets increasing budgets, and the first that reaches a target counts.
Start-up counts on both sides.
"""

import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bertmill.runs.run import Run
from running import Result, get_corpus_path, run_bertmill, run_reference
from scores import score_model

# This is subtracted from a budget, because train.hours does not include start-up.
START_UP_SECONDS = 20
# ModernBERT masks 30% throughout, as published. Validation uses the final rate, which this run never approaches.
MODERNBERT_MASKING = "objective.mask_rate=0.3 objective.final_mask_rate=0.15 train.steps=1000000000"


class Comparison(NamedTuple):
    recipe: str
    reference_name: str
    reference_overrides: str
    reference_learning_rates: tuple[float, ...]
    reference_minutes: float
    goal: float
    speedups: tuple[float, ...]  # bertmill gets the reference's time divided by each of these in turn.


COMPARISONS = {
    "bert": Comparison(
        "model=bert_mini", "transformers' BERT", "model=bert_mini", (6e-4, 1.2e-3, 2.4e-3), 20, 5, (20, 10, 5, 2, 1)
    ),
    "modern": Comparison(
        "pipeline=fast",
        "transformers' ModernBERT",
        f"model=modern_mini {MODERNBERT_MASKING}",
        (7e-4, 1.5e-3, 3e-3),
        20,
        6,
        (6.25, 4.5, 3, 2, 1),
    ),
    "base": Comparison(
        "pipeline=fast_base",
        "transformers' ModernBERT",
        f"model=modern_base train.batch_size=256 {MODERNBERT_MASKING}",
        (4e-4, 8e-4, 1.6e-3),
        5,
        4,
        (4, 3, 2, 1),
    ),
}


def run_benchmark(options: Namespace, scratch_directory: Path) -> Iterator[Result]:
    workdir = options.workdir or scratch_directory
    for name in options.contests:
        comparison = COMPARISONS[name]
        minutes = options.minutes or comparison.reference_minutes
        learning_rates = options.peer_lr or comparison.reference_learning_rates
        for language in options.languages:
            overrides = [f"corpus.path={get_corpus_path(language)}", f"workdir={workdir}"]
            overrides += ["wandb.mode=offline", "train.devices=1", *options.overrides]
            run_bertmill("examples", comparison.recipe, *overrides)
            directories = {rate: workdir / f"{name}-{language}-{minutes:g}-{rate:g}" for rate in learning_rates}
            arguments = [*comparison.reference_overrides.split(), *overrides, f"--minutes={minutes}"]
            if not options.eager:
                arguments.append("--compile=default")
            losses = {rate: train_reference(arguments, rate, directory) for rate, directory in directories.items()}
            best_rate = min(losses, key=lambda rate: (math.isnan(losses[rate]), losses[rate]))
            learning_rates = [best_rate]
            reference_score = score_model(directories[best_rate], language, workdir, is_dev=True)
            print(f"  {comparison.reference_name} scores {reference_score}", flush=True)
            targets = {"loss": losses[best_rate], "score": reference_score.mean}
            budgets = [60 * minutes / speedup for speedup in comparison.speedups]
            times = measure_times([comparison.recipe, *overrides], targets, budgets, language, workdir)
            for metric, target in targets.items():
                seconds, value = times.get(metric, (math.inf, math.nan))
                case = f"time to {metric}, {language} {comparison.recipe}"
                note = f"{target:.3f} at a learning rate of {best_rate:g}; bertmill {value:.3f}"
                yield Result(case, comparison.reference_name, seconds, 60 * minutes, "s", comparison.goal, note)


def train_reference(arguments: list[str], learning_rate: float, output_directory: Path) -> float:
    """Return the final validation loss. A reference that has finished in `output_directory` is reused."""
    loss_path = output_directory / "loss.txt"
    if not loss_path.exists():
        arguments = [*arguments, f"optim.lr={learning_rate}", f"--save={output_directory}"]
        loss_path.write_text(run_reference("training_peer.py", *arguments).output)
    loss = float(loss_path.read_text())
    print(f"  the reference at a learning rate of {learning_rate:g}: {loss:.3f}", flush=True)
    return loss


def measure_times(
    overrides: list[str], targets: dict[str, float], budgets: list[float], language: str, workdir: Path
) -> dict[str, tuple[float, float]]:
    """Return the seconds and the value of the first run that reaches each of `targets`, "loss" and "score"."""
    times = {}
    for budget_seconds in budgets:
        hours = max(budget_seconds - START_UP_SECONDS, 5) / 3600
        # A finished run would not be timed again, so each has a new name.
        name = f"{language}-{len(list(workdir.glob('runs/*')))}"
        process = run_bertmill("pretrain", *overrides, f"train.hours={hours:.5f}", f"name={name}")
        run = Run(Path(process.output))
        loss = run.last_row["val/mlm_loss"]
        print(f"  bertmill in {process.seconds:.0f} s and {run.step_count:,} steps: {loss:.3f}", flush=True)
        if loss <= targets["loss"]:
            times.setdefault("loss", (process.seconds, loss))
        if "score" not in times:
            export_directory = Path(run_bertmill("export", f"workdir={workdir}", f"name={name}").output)
            score = score_model(export_directory, language, workdir, is_dev=True)
            print(f"  bertmill scores {score}", flush=True)
            if score.mean >= targets["score"]:
                times["score"] = (process.seconds, score.mean)
        if times.keys() == targets.keys():
            break
    return times
