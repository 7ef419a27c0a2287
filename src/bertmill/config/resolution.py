"""Resolves derived values and default run names, so that all other code and config.yaml see final values.

It also presents the schema as dotted keys, such as `train.steps`.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from bertmill.config.defaults import BASELINE_VALUES
from bertmill.config.phases import normalize_phases
from bertmill.config.schema import (
    AUTO_STEP_COUNT,
    DEFAULT_STEP_COUNT,
    Config,
    CorpusConfig,
    PredictConfig,
    StringList,
    TaskConfig,
    TrainConfig,
)
from bertmill.runtime.hashing import compute_fingerprint

# The keys outside the `task` section that also apply to fine-tuning.
FINETUNING_SHARED_KEYS = ("seed", "optim.beta1", "optim.beta2", "optim.eps", "optim.weight_decay", "optim.clip_norm")
_EXPERIMENT_SECTIONS = ("corpus.", "vocab.", "examples.", "objective.", "model.", "optim.")
_OTHER_EXPERIMENT_KEYS = (
    "seed",
    "phases",
    "train.tokens",
    "train.epochs",
    "train.max_epochs",
    "train.batch_size",
    "train.branch_from",
    "train.skip_batches",
)
_CONTINUED_PRETRAINING_LR = 5e-5  # This is low enough for a pretrained model of any size.
_MAX_WARMUP_STEPS = 10_000
_DEFAULT_MAX_EPOCHS = 40.0  # Devlin et al. (2019) trained BERT for about this many epochs.
_DEFAULT_TASK_BATCH_SIZE = 32
_DEFAULT_TASK_DROPOUT = 0.1
_MAX_NAME_PART_LENGTH = 30


def flatten_config(section: Any, prefix: str = "") -> dict[str, Any]:
    """Return the values of the dataclass `section` by dotted key, with `prefix` before each key."""
    settings: dict[str, Any] = {}
    for field in fields(section):
        key = prefix + field.name
        value = getattr(section, field.name)
        if is_dataclass(value):
            settings |= flatten_config(value, f"{key}.")
        else:
            settings[key] = value
    return settings


def resolve_config(config: Config) -> Config:
    """Return a copy of `config` with absolute paths, and with its derived values and its default name filled in."""
    cluster = config.cluster
    teacher = _resolve_path_or_hub_name(config.objective.teacher)
    config = replace(
        config,
        workdir=_make_absolute(config.workdir),
        corpus=_resolve_corpus(config.corpus),
        vocab=replace(config.vocab, pretrained=_resolve_path_or_hub_name(config.vocab.pretrained)),
        objective=replace(
            config.objective, teacher=teacher, dictionary=_resolve_optional_path(config.objective.dictionary)
        ),
        model=replace(config.model, pretrained=_resolve_path_or_hub_name(config.model.pretrained)),
        train=replace(config.train, branch_from=resolve_run_path(config.train.branch_from, config.workdir)),
        phases=normalize_phases(config.phases),
        predict=_resolve_predict(config.predict),
        cluster=replace(
            cluster,
            setup=normalize_string_list(cluster.setup),
            options=normalize_string_list(cluster.options),
            data_options=normalize_string_list(cluster.data_options),
        ),
        wandb=replace(config.wandb, tags=normalize_string_list(config.wandb.tags)),
        compare=replace(config.compare, runs=normalize_string_list(config.compare.runs)),
    )
    if teacher and not (config.vocab.pretrained or config.model.pretrained or config.train.branch_from):
        config = replace(config, vocab=replace(config.vocab, pretrained=teacher))
    # The task is resolved first, because it inherits `optim.lr` only if that is set explicitly.
    config = replace(config, task=_resolve_task(config))
    if config.optim.lr is None:
        config = replace(config, optim=replace(config.optim, lr=_get_default_learning_rate(config)))
    config = replace(config, train=_resolve_budget(config))
    if not config.has_deferred_step_count:
        config = resolve_step_count(config, config.train.steps)
    return replace(config, name=config.name or get_default_name(config))


def resolve_step_count(config: Config, step_count: int) -> Config:
    """Return `config` with `train.steps` set to `step_count`, and with the warmup that follows from it.

    `resolve_config` calls this unless the config has a deferred step count.
    """
    warmup_steps = config.optim.warmup_steps
    if warmup_steps is None and config.has_stable_start:
        # A run that is extended must have the warmup of the longer run, so it cannot depend on `step_count`. This is
        # twice the time constant of Adam's second moment.
        warmup_steps = min(round(2 / (1 - config.optim.beta2)), _MAX_WARMUP_STEPS)
    elif warmup_steps is None:
        warmup_steps = min(int(config.model.default_warmup_share * step_count), _MAX_WARMUP_STEPS)
    train = replace(config.train, steps=step_count)
    optim = replace(config.optim, warmup_steps=warmup_steps)
    return replace(config, train=train, optim=optim)


def resolve_run_path(source: str | None, workdir: str) -> str | None:
    """Return the absolute path of `source`, which is a path, or is relative to the `runs` directory of `workdir`."""
    if not source:
        return None
    is_path = source.startswith(("~", ".", "/")) or Path(source).exists()
    runs_directory = Path(_make_absolute(workdir), "runs")
    is_run_name = not is_path and (runs_directory / Path(source).parts[0]).exists()
    return str(runs_directory / source) if is_run_name else _make_absolute(source)


def normalize_string_list(value: StringList) -> list[str]:
    """Return `value`, which is a list, a single item or None, as a list of strings."""
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items if item is not None]


def get_experiment_settings(config: Config) -> dict[str, Any]:
    """Return the settings that determine what a run computes, as opposed to where, how fast, and what it logs."""
    # The dataset revision is covered by the data directories that a run records.
    excluded_keys = ["model.default_lr", "corpus.dataset_revision"]
    if config.optim.warmup_steps is not None:
        excluded_keys.append("model.default_warmup_share")
    train = config.train
    extra_keys = list(_OTHER_EXPERIMENT_KEYS)
    if train.hours:
        extra_keys.append("train.hours")
    elif not train.tokens and not train.epochs:
        extra_keys.append("train.steps")
    return {
        key: value
        for key, value in flatten_config(config).items()
        if (key.startswith(_EXPERIMENT_SECTIONS) and key not in excluded_keys) or key in extra_keys
    }


def select_non_baseline_values(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` that differ from their baseline values.

    Only these are hashed, so neither a new key nor a changed default renames a run.
    """
    return {key: value for key, value in settings.items() if value != BASELINE_VALUES[key]}


def hash_experiment(settings: dict[str, Any]) -> str:
    return compute_fingerprint(select_non_baseline_values(settings))[:8]


def get_default_name(config: Config) -> str:
    """Return the run name `MODEL-SOURCE-HASH`, which applies where `name` is not set."""
    model_name = Path(config.model.pretrained).name if config.model.pretrained else config.model.name
    name_parts = re.findall(r"\w+", model_name[:_MAX_NAME_PART_LENGTH])
    name_parts += get_source_names(config.corpus)[:1]
    name_parts.append(hash_experiment(get_experiment_settings(config)))
    return "-".join(name_parts)


def get_source_names(corpus: CorpusConfig) -> list[str]:
    """Return a short, unique name for each source of `corpus`, such as `wiki` for /data/wiki/*.gz."""
    # A glob is named after the directory that precedes its first wildcard.
    paths = [Path(re.split(r"/[^/]*[*?\[]", path)[0]) for path in corpus.path]
    if corpus.dataset:
        paths.append(Path(corpus.dataset))
    base_names = [_slugify_path(path) for path in paths]
    # Duplicate names fall back to the parent directory, and then to a numeric suffix.
    names = [
        _slugify_path(path.parent) if base_names.count(name) > 1 else name
        for path, name in zip(paths, base_names, strict=True)
    ]
    return [f"{name}-{index}" if names.count(name) > 1 else name for index, name in enumerate(names, start=1)]


def diff_settings(run_settings: Sequence[dict[str, Any]]) -> list[str]:
    """Return, for each item of `run_settings`, its `key=value` pairs for the keys on which the items disagree."""
    keys = [key for key, value in run_settings[0].items() if any(other.get(key) != value for other in run_settings)]
    if "model.name" in keys:
        # The name stands for the model's other keys.
        keys = [key for key in keys if key == "model.name" or not key.startswith("model.")]
    return [" ".join(f"{key}={settings.get(key)}" for key in keys) for settings in run_settings]


def _get_default_learning_rate(config: Config) -> float:
    if config.model.pretrained:
        return _CONTINUED_PRETRAINING_LR
    # A model's default is the peak of a linear decay. A stable rate is the mean of that decay.
    return config.model.default_lr / 2 if config.has_stable_start else config.model.default_lr


def _resolve_corpus(corpus: CorpusConfig) -> CorpusConfig:
    paths = _resolve_paths(corpus.path)
    text_columns = normalize_string_list(corpus.text_column)
    corpus = replace(
        corpus,
        text_column=text_columns[0] if len(text_columns) == 1 else text_columns or None,
        filters=_normalize_string_set(corpus.filters),
        languages=_normalize_string_set(corpus.languages),
        thresholds=_normalize_string_set(corpus.thresholds),
        decontaminate=_resolve_paths(corpus.decontaminate),
        validation_path=_resolve_paths(corpus.validation_path),
    )
    dataset = _resolve_path_or_hub_name(corpus.dataset)
    if dataset and Path(dataset).is_absolute():
        # A dataset that is saved in a local directory is read like any other files.
        return replace(corpus, path=[*paths, dataset], dataset=None)
    return replace(corpus, path=paths)


def _resolve_paths(paths: StringList) -> list[str]:
    return [_make_absolute(path) for path in normalize_string_list(paths) if path]


def _normalize_string_set(value: StringList) -> list[str]:
    """Return the distinct items of `value` in sorted order, so that their order changes no hash."""
    return sorted({item.lower() for item in normalize_string_list(value) if item})


def _resolve_budget(config: Config) -> TrainConfig:
    """Return `config.train`, with the default step and epoch limits if it has no budget."""
    train = config.train
    if train.steps != AUTO_STEP_COUNT:
        return train
    if config.has_phase_budgets:
        return replace(train, steps=config.phase_step_count or DEFAULT_STEP_COUNT)
    if config.corpus.is_configured and not (train.hours or train.tokens or train.epochs or train.max_epochs):
        train = replace(train, max_epochs=_DEFAULT_MAX_EPOCHS)
    return replace(train, steps=DEFAULT_STEP_COUNT)


def _resolve_task(config: Config) -> TaskConfig:
    task = replace(config.task, dataset=_resolve_path_or_hub_name(config.task.dataset))
    if not task.dataset:
        # With a dataset, these keys are split names instead of paths.
        task = replace(
            task,
            train=_resolve_optional_path(task.train),
            dev=_resolve_optional_path(task.dev),
            test=_resolve_optional_path(task.test),
        )
    # Without a corpus, the keys that would configure pretraining apply to the task.
    has_corpus = config.corpus.is_configured
    if task.lr is None and not has_corpus:
        task = replace(task, lr=config.optim.lr)
    if task.batch_size is None:
        task = replace(task, batch_size=_DEFAULT_TASK_BATCH_SIZE if has_corpus else config.train.batch_size)
    if task.dropout is None:
        task = replace(task, dropout=_DEFAULT_TASK_DROPOUT if has_corpus else config.model.dropout)
    return task


def _resolve_predict(predict: PredictConfig) -> PredictConfig:
    predict = replace(
        predict, input=_resolve_optional_path(predict.input), output=_resolve_optional_path(predict.output)
    )
    if predict.mode == "auto" and predict.has_matrix_output:
        return replace(predict, mode="vectors")
    return predict


def _make_absolute(path: str) -> str:
    # Unlike pathlib, os.path preserves symbolic links and accepts an unknown `~user`.
    return os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111


def _resolve_optional_path(path: str | None) -> str | None:
    return _make_absolute(path) if path else path


def _resolve_path_or_hub_name(source: str | None) -> str | None:
    """Return `source` as an absolute path if it is a local path, and otherwise unchanged, as a Hub repository id."""
    if not source:
        return None
    path = Path(source)
    # A checkpoint may be typed without its zero padding, and may have been pruned since it was exported.
    is_checkpoint = path.parent.name == "checkpoints" and path.parent.parent.joinpath("run.json").exists()
    is_path = source.startswith(("~", ".", "/")) or path.exists() or is_checkpoint
    return _make_absolute(source) if is_path else source


def _slugify_path(path: Path) -> str:
    stem = path.name.partition(".")[0]
    return "-".join(re.findall(r"\w+", stem[:_MAX_NAME_PART_LENGTH])) or "corpus"
