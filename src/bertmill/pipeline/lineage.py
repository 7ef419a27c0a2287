"""Finds the earlier runs that determine a config's data: those that it continues or branches, and released runs."""

import os
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.data.corpus.parent_data import ParentData
from bertmill.runs.run import Run, is_released_record

# The deepest model directory is RUN/finetune/TASK/model.
_MAX_MODEL_DEPTH = 3


def list_parent_runs(config: Config) -> list[Run]:
    """Return the existing runs that trained the initial weights of `config`, the most recent first."""
    runs: list[Run] = []
    # A branch inherits `model.pretrained`, which still leads to that run if the branch's parent was deleted.
    pending_sources = [config.train.branch_from, config.model.pretrained]
    while pending_sources:
        run = _find_pretraining_run(pending_sources.pop(0))
        if run and run not in runs:
            runs.append(run)
            pending_sources = [_get_branch_source(run), run.initial_model, *pending_sources]
    return runs


def list_parent_data(parent_runs: list[Run]) -> list[ParentData]:
    """Return the distinct data of `parent_runs`. Of the copies in several workdirs, a searchable one is preferred."""
    parents_by_name: dict[str, ParentData] = {}
    for run in parent_runs:
        paths = run.data_directories
        parent = parents_by_name.get(paths["tokens"].name)
        if not parent or not parent.is_searchable:
            parents_by_name[paths["tokens"].name] = ParentData(paths["prepare"], paths["vocab"], paths["tokens"])
    return list(parents_by_name.values())


def has_released_record(config: Config) -> bool:
    """Return whether release 1a935a9 started or queued the run of `config`."""
    run = Run.from_config(config)
    seed_records = [] if config.has_pretraining else run.finetuning_root.glob("*/seed-*/run.json")
    return run.is_from_release or any(map(is_released_record, seed_records))


def _get_branch_source(run: Run) -> str | None:
    """Return the recorded `train.branch_from` of `run`, at its new path if it has moved with the working directory."""
    record = run.record
    source = record["experiment"].get("train.branch_from")
    if not source:
        return None
    moved_path = os.path.normpath(run.directory.parents[1] / os.path.relpath(source, record["config"]["workdir"]))
    return moved_path if _find_pretraining_run(moved_path) else source


def _find_pretraining_run(model_source: str | None) -> Run | None:
    # A local path is absolute in a resolved config, and a Hub name is not.
    if not model_source or not Path(model_source).is_absolute():
        return None
    # A symbolic link may lead to a run, or from a working directory to where its runs are stored.
    paths = (Path(model_source), Path(model_source).resolve())
    runs = (Run(directory) for path in paths for directory in (path, *path.parents[:_MAX_MODEL_DEPTH]))
    # Other programs also write files named run.json.
    candidates = (run for run in runs if run.directory.parent.name == "runs" and run.exists)
    return next((run for run in candidates if not run.is_finetuning), None)
