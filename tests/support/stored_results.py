"""Writes run directories with given scores, so that a report can be tested without training."""

from functools import cache
from statistics import mean, stdev

from bertmill.config.loading import load_configs
from bertmill.runs.run import Run
from bertmill.storage.atomic import write_json

GRADIENT_FLOW = {"gradient": [1.0, 1.0, 0.5, 0.25], "forget_gate": None, "spectral_radius": None}


@cache
def load_config(*overrides):
    return load_configs(overrides)[0]


def write_finetuning(run_directory, title, dev_scores, test_scores=None, metric="accuracy", **task_settings):
    """Write a fine-tuning with one seed for each of `dev_scores`. Its metric `other` is half of `metric`."""
    scores_by_split = {"dev": dev_scores, "test": test_scores} if test_scores else {"dev": dev_scores}
    seeds = [
        {"seed": seed}
        | {name: {metric: scores[seed], "other": scores[seed] / 2} for name, scores in scores_by_split.items()}
        for seed in range(len(dev_scores))
    ]
    digest = task_settings.pop("digest", title)
    settings = {"metric": metric, "init": "pretrained", "freeze": False, "lr": 0.001} | task_settings
    results = {
        "format_version": 1,
        "title": title,
        "digest": digest,
        **_aggregate_scores(seeds, "dev"),
        "baseline": {metric: 0.125, "other": 0.0},
        "seeds": seeds,
        "best_seed": 0,
        "flow": GRADIENT_FLOW,
        "settings": {f"task.{key}": value for key, value in settings.items()} | {"optim.clip_norm": 1.0},
    }
    if test_scores:
        results["test"] = _aggregate_scores(seeds, "test")
    directory = run_directory / "finetune" / f"task-{len(list(run_directory.glob('finetune/*'))):02d}"
    directory.mkdir(parents=True)
    write_json(directory / "results.json", results)
    return directory


def _aggregate_scores(seeds, split_name):
    values = {metric: [scores[split_name][metric] for scores in seeds] for metric in seeds[0][split_name]}
    stds = {metric: stdev(scores) for metric, scores in values.items()} if len(seeds) > 1 else None
    return {"metrics": {metric: mean(scores) for metric, scores in values.items()}, "spread": stds}


def write_pretraining(run_directory, losses, sources=(), settings=None):
    """Write a finished MLM run with one evaluation for each of `losses`. `settings` replace the recorded ones."""
    run = Run(run_directory)
    config = load_config("model=bert_tiny", "corpus.path=corpus", "train.steps=2")
    run.create_record(config, {}, len(losses))
    record = run.record
    record["experiment"] |= settings or {}
    write_json(run_directory / "run.json", record | {"data": {"tokens": "data/tokens/0"}})
    for step, loss in enumerate(losses, 1):
        row = {"step": step, "tokens": 100 * step, "tokens_per_s": 50, "train/loss": loss + 1, "val/mlm_loss": loss}
        run.append_metrics(row | {f"val/mlm_loss/{source}": loss + index for index, source in enumerate(sources)})
    write_json(run_directory / "summary.json", {"parameters": 1000, "flow": GRADIENT_FLOW})
    return run
