"""Prints each encoder's mean score over a language's tasks, with its standard error over three seeds.

    python benchmarks/scores.py MODEL [MODEL ...] [--language zh] [--dev] [KEY=VALUE ...]

A MODEL is an export, a finished run or a Hub name. The scores are on a held-out part of each training set, which also
selects the epoch, so use them to make choices. With --dev they are on the dev sets, which nothing selects on: report
those once. It needs BERTMILL_DATA, and reuses the finished fine-tunings in --workdir.
"""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, variance
from typing import NamedTuple

from bertmill.finetune.plan import compute_default_learning_rate
from bertmill.hub.download import resolve_model_path
from bertmill.hub.family import read_encoder_config
from bertmill.runs.run import read_results
from running import run_bertmill

SEED_COUNT = 3


class ScoredTask(NamedTuple):
    name: str
    train_file: str
    dev_file: str
    metric: str
    overrides: str  # These keep a mini model's fine-tuning within a few minutes on two CPU cores.
    lr_factor: float  # Multiplies the default task.lr, which suits more steps than these overrides allow.


TASKS = {
    "en": [
        ScoredTask("SST-2", "sst2/train.tsv", "sst2/dev.tsv", "accuracy", "task.max_examples=6000 task.epochs=1", 2),
        ScoredTask(
            "STS-B",
            "stsb/stsb-en-train.csv",
            "stsb/stsb-en-dev.csv",
            "spearman",
            "task=regress task.max_examples=3000 task.epochs=1",
            2,
        ),
        ScoredTask("Banking77", "banking77/train.csv", "banking77/test.csv", "accuracy", "task.epochs=1", 5),
        ScoredTask(
            "WNUT-17", "wnut17/wnut17train.conll", "wnut17/emerging.dev.conll", "f1", "task=tag task.epochs=2", 5
        ),
    ],
    "zh": [
        ScoredTask(
            "ChnSentiCorp",
            "chnsenticorp/train.tsv",
            "chnsenticorp/dev.tsv",
            "accuracy",
            "task.max_examples=2000 task.max_length=96 task.epochs=1",
            2,
        ),
        ScoredTask("AFQMC", "afqmc/train.txt", "afqmc/dev.txt", "macro_f1", "task.max_examples=5000 task.epochs=1", 2),
        ScoredTask(
            "GSDSimp",
            "ud_zh_gsdsimp/zh_gsdsimp-ud-dev.conllu",
            "ud_zh_gsdsimp/zh_gsdsimp-ud-test.conllu",
            "accuracy",
            "task=tag task.epochs=8",
            5,
        ),
    ],
}


class MeanScore(NamedTuple):
    task_means: list[float]
    mean: float
    standard_error: float

    def __str__(self) -> str:
        task_texts = [f"{score:.3f}" for score in self.task_means]
        return "\t".join([*task_texts, f"{self.mean:.3f} ± {self.standard_error:.3f}"])


def score_model(
    model: str | Path, language: str, workdir: Path, is_dev: bool, overrides: Sequence[str] = ()
) -> MeanScore:
    """Fine-tune `model` on each task of `language`. The standard error treats the tasks as independent."""
    encoder_config = read_encoder_config(resolve_model_path("MODEL", str(model)), dropout=0)
    default_learning_rate = compute_default_learning_rate(encoder_config, is_frozen=False)
    common_overrides = [f"model.pretrained={model}", f"workdir={workdir}", *overrides]
    scores_by_task = [score_task(task, default_learning_rate, is_dev, common_overrides) for task in TASKS[language]]
    task_means = [mean(scores) for scores in scores_by_task]
    standard_error = math.sqrt(sum(variance(scores) / len(scores) for scores in scores_by_task)) / len(task_means)
    return MeanScore(task_means, mean(task_means), standard_error)


def score_task(task: ScoredTask, default_learning_rate: float, is_dev: bool, overrides: list[str]) -> list[float]:
    """Return the score of each seed."""
    data_directory = Path(os.environ.get("BERTMILL_DATA", "."), "tasks")
    arguments = [f"task.train={data_directory / task.train_file}", f"task.test={data_directory / task.dev_file}"]
    arguments += [f"task.metric={task.metric}", f"task.seeds={SEED_COUNT}", "wandb.mode=disabled"]
    arguments += [f"task.lr={task.lr_factor * default_learning_rate:.2g}", *task.overrides.split(), *overrides]
    results = read_results(Path(run_bertmill("finetune", *arguments).output))
    return [seed_scores["test" if is_dev else "dev"][task.metric] for seed_scores in results["seeds"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arguments", nargs="+", metavar="MODEL")
    parser.add_argument("--language", default="en", choices=TASKS)
    parser.add_argument("--dev", action="store_true", help="reports the dev sets")
    parser.add_argument("--workdir", type=Path, default="work/scores")
    options = parser.parse_intermixed_args()
    models = [argument for argument in options.arguments if "=" not in argument or Path(argument).exists()]
    overrides = [argument for argument in options.arguments if argument not in models]
    print("model", *(task.name for task in TASKS[options.language]), "mean", sep="\t")
    for model in models:
        score = score_model(model, options.language, options.workdir, options.dev, overrides)
        print(model, score, sep="\t", flush=True)


if __name__ == "__main__":
    main()
