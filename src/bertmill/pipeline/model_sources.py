"""Resolves a model source, such as `model.pretrained`, that names an unfinished run to one checkpoint of that run.

The resolved path is what run records and config snapshots store, so a job that starts later has the same step. A
command that resumes takes the step from those records.
"""

__lazy_modules__ = ["bertmill.pretrain.export"]

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from bertmill.config.resolution import flatten_config
from bertmill.config.schema import Config
from bertmill.pretrain.export import export_latest_step, export_step
from bertmill.runs.resume import load_config_snapshot, rebase_paths
from bertmill.runs.run import RESULTS_FILE_NAME, Run
from bertmill.runs.step_exports import (
    find_pretraining_run,
    get_step_export_directory,
    parse_checkpoint_path,
    parse_step,
)
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.atomic import get_sidecar_path, read_json

logger = logging.getLogger(__name__)


def resolve_model_sources(config: Config) -> Config:
    """Return `config` with each such source as the full path of a checkpoint, which is exported if necessary."""
    model_source = _resolve_source(config, "model.pretrained", config.model.pretrained)
    vocab_source = model_source if config.model.pretrained and config.vocab.pretrained else config.vocab.pretrained
    if not config.model.pretrained:
        vocab_source = _resolve_source(config, "vocab.pretrained", vocab_source)
    if _is_finetuning_own_run(config) and (run := find_pretraining_run(config.run_directory)):
        # The finetune stage exports a finished run itself.
        model_source = _select_checkpoint(config, "model.pretrained", run, has_final_model=run.is_finished)
    return replace(
        config,
        model=replace(config.model, pretrained=model_source),
        vocab=replace(config.vocab, pretrained=vocab_source),
        objective=replace(
            config.objective, teacher=_resolve_source(config, "objective.teacher", config.objective.teacher)
        ),
    )


def _is_finetuning_own_run(config: Config) -> bool:
    """Return whether `name` alone selects the encoder to fine-tune."""
    task = config.task
    has_other_encoder = config.corpus.is_configured or config.model.pretrained
    has_own_vocabulary = task.init == "random" and config.vocab.pretrained
    return task.is_configured and not (task.eval_every or has_other_encoder or has_own_vocabulary)


def _resolve_source(config: Config, key: str, source: str | None) -> str | None:
    if not source:
        return None
    if checkpoint := parse_checkpoint_path(Path(source)):
        return _export_checkpoint(key, *checkpoint)
    if run := find_pretraining_run(Path(source)):
        return _select_checkpoint(config, key, run, has_final_model=run.export_directory.exists()) or source
    return source


def _select_checkpoint(config: Config, key: str, run: Run, has_final_model: bool) -> str | None:
    """Return the checkpoint of `run` that `config` started with, or else the latest, or None for the final model."""
    for recorded_config in _iter_resumed_configs(config):
        recorded_path = Path(flatten_config(recorded_config)[key] or "")
        step = parse_step(recorded_path)
        # The working directory may have moved, so only the end of the path is compared.
        if step is not None and recorded_path.parts[-3:-1] == (run.directory.name, "checkpoints"):
            logger.info(f"{key}: using step {step:,} of {run.directory}, with which {config.name} was started.")
            return _export_checkpoint(key, run, step)
    if has_final_model:
        return None
    if DistributedContext.from_environment().world_size > 1:
        raise UserError(
            f"{key}: {run.directory} is unfinished, so the ranks of srun or torchrun could select different steps. "
            f"Set {key} to one of the directories in {run.directory / 'checkpoints'}."
        )
    return str(run.get_checkpoint_directory(export_latest_step(key, run)))


def _export_checkpoint(key: str, run: Run, step: int) -> str:
    directory = run.get_checkpoint_directory(step)
    # A run that resumes does not read its initial model, so a missing step is an error only where it is used.
    if directory.exists() and not get_step_export_directory(run, step).exists():
        export_step(key, run, step)
    return str(directory)


def _iter_resumed_configs(config: Config) -> Iterator[Config]:
    """Yield the stored configs of the started or submitted work that `config` continues."""
    run = Run.from_config(config)
    if config.has_pretraining:
        if config.corpus.is_configured:
            yield from _iter_stored_configs(run.directory, "run.json")
        return
    # A task setting that is null is derived, and a record has the derived value.
    task_settings = {key: value for key, value in flatten_config(config.task).items() if value is not None}
    for directory in run.list_finetuning_directories():
        if (directory / RESULTS_FILE_NAME).exists():
            continue
        for stored_config in _iter_stored_configs(directory, "seed-*/run.json"):
            stored_settings = flatten_config(stored_config.task)
            settings = rebase_paths(task_settings, config.workdir, stored_settings, stored_config.workdir)
            if settings.items() <= stored_settings.items():
                yield stored_config


def _iter_stored_configs(output_directory: Path, record_pattern: str) -> Iterator[Config]:
    """Yield the config in a run record in `output_directory` or, before there is one, that of its latest job."""
    job_path = get_sidecar_path(output_directory, "job")
    # An unreadable record is reported by the stage that needs it.
    with suppress(UserError, FileNotFoundError):
        if record_path := next(output_directory.glob(record_pattern), None):
            yield Run(record_path.parent).config
        elif job_path.exists():
            yield load_config_snapshot(Path(read_json(job_path)["submission"], "config.json"))
