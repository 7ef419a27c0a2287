"""The results of a fine-tuning, and `bertmill evaluate` for a fine-tuned model.

A finished fine-tuning directory has results.json, and the model and predictions of the seed with the best dev score.
"""

import logging
from dataclasses import replace
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from bertmill.config.schema import Config
from bertmill.distributed.device import DeviceSetup
from bertmill.finetune.inference import predict_examples
from bertmill.finetune.plan import FinetuningPlan
from bertmill.finetune.task_model import FinetunedModel
from bertmill.runs.run import RESULTS_FILE_NAME, RESULTS_VERSION, SUMMARY_FILE_NAME, read_results
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import discard_directory, read_json, write_json, write_text
from bertmill.tasks.base import Metrics
from bertmill.tasks.splits import drop_unlabeled_examples, read_splits

logger = logging.getLogger(__name__)

# The presence of this file marks a seed's run as finished.
SCORES_FILE_NAME = "scores.json"
_MAX_LISTED_LABELS = 20


def write_results(plan: FinetuningPlan) -> None:
    """Keep the best seed's model and predictions, delete the other models and all checkpoints, and write results.json.

    Each step is idempotent and results.json is written last, so the function can be rerun after a crash.
    """
    seed_scores = [read_json(plan.get_run(seed).directory / SCORES_FILE_NAME) for seed in plan.seeds]
    best_seed = max(seed_scores, key=lambda scores: scores["dev"][plan.settings.metric])["seed"]
    best_directory = plan.get_run(best_seed).directory
    splits = plan.data.splits

    if (best_directory / "model").exists():
        (best_directory / "model").rename(plan.directory / "model")
    for split_name in splits:
        if split_name != "train":
            predictions = (best_directory / f"{split_name}.jsonl").read_text("utf-8")
            write_text(plan.directory / f"{split_name}_predictions.jsonl", predictions)
    for directory in [*plan.directory.glob("seed-*/model"), *plan.directory.glob("seed-*/checkpoints")]:
        discard_directory(directory)

    results: dict[str, Any] = {
        "format_version": RESULTS_VERSION,
        "title": plan.title,
        **_aggregate_scores([scores["dev"] for scores in seed_scores]),
    }
    if "test" in seed_scores[0]:
        results["test"] = _aggregate_scores([scores["test"] for scores in seed_scores])
    # The unary plus drops the counters that are zero.
    split_statistics = {name: {"examples": len(split.examples), **+split.counters} for name, split in splits.items()}
    results |= {
        "baseline": plan.baseline,
        "seeds": seed_scores,
        "best_seed": best_seed,
        **read_json(best_directory / SUMMARY_FILE_NAME),
        "labels": plan.data.task.labels,
        "columns": {
            table_name: {"text": columns.text, "text_pair": columns.text_pair, "label": columns.label}
            for split in splits.values()
            for table_name, columns in split.columns_by_table.items()
        },
        "data": split_statistics,
        "digest": plan.digest,
        "settings": plan.experiment,
    }
    if plan.pretraining_step is not None:
        results["pretraining_step"] = plan.pretraining_step
    write_json(plan.directory / RESULTS_FILE_NAME, results)


def _aggregate_scores(seed_scores: list[Metrics]) -> dict[str, Any]:
    """Return each metric's mean as `metrics`, and its standard deviation as `spread`, which is None for one seed."""
    values_by_metric = {metric: [scores[metric] for scores in seed_scores] for metric in seed_scores[0]}
    means = {metric: mean(values) for metric, values in values_by_metric.items()}
    stds = None
    if len(seed_scores) > 1:
        stds = {metric: stdev(values) for metric, values in values_by_metric.items()}
    return {"metrics": means, "spread": stds}


def log_results(finetuning_directory: Path) -> None:
    """Log the dev, test and baseline scores of a finished fine-tuning."""
    results = read_results(finetuning_directory)
    title = results["title"]
    logger.info(f"{title}, dev: {_format_scores(results['metrics'], results['spread'])}")
    if test_results := results.get("test"):
        logger.info(f"{title}, test: {_format_scores(test_results['metrics'], test_results['spread'])}")
    logger.info(f"{title}, trivial baseline on dev: {_format_scores(results['baseline'], None)}")


def _format_scores(means: Metrics, stds: Metrics | None) -> str:
    parts = []
    for metric, value in means.items():
        suffix = f" ± {stds[metric]:.4f}" if stds else ""
        parts.append(f"{metric} {value:.4f}{suffix}")
    return "  ".join(parts)


def evaluate_task_model(config: Config, model_directory: Path) -> Metrics:
    """Score a fine-tuned model on `task.dev` and `task.test` without training. The keys are `SPLIT/METRIC`."""
    finetuned_model = FinetunedModel.load(model_directory, config.task.max_length)
    device_setup = DeviceSetup.for_inference(config.train)
    task = finetuned_model.task
    model = finetuned_model.model.to(device_setup.device)
    task_config = replace(config.task, name=task.name)
    splits = read_splits(task_config, type(task), Path(config.workdir), ("dev", "test"))
    if not splits:
        raise UserError("There is no data to evaluate the model on. Set task.dev or task.test.")

    scores = Metrics()
    for split_name, split in splits.items():
        finetuned_model.validate_pairing(split.is_paired)
        split.examples = task.normalize_labels(split.examples, split.counters)
        if split_name == "test" and scores and all(example.label is None for example in split.examples):
            logger.warning("evaluate: task.test has no labels, so it is not scored. Use `bertmill predict` on it.")
            continue
        if drop_unlabeled_examples(split, split_name).has_no_known_label:
            model_labels = ", ".join(task.labels[:_MAX_LISTED_LABELS])
            raise UserError(f"No label of task.{split_name} is among the model's labels: {model_labels}.")
        features = task.build_features(split.examples, finetuned_model.input_builder, split.counters)
        logger.info(f"evaluate: {split_name}: {split.format_summary()}")
        predictions = predict_examples(model, task, split.examples, features, device_setup, "evaluating")
        for metric, score in task.compute_metrics(predictions, split.examples).items():
            scores[f"{split_name}/{metric}"] = score
    return scores
