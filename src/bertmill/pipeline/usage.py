"""Determines which runs use each directory of a working directory, and which directories must not be deleted."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.pipeline.data_stages import DataStages
from bertmill.pipeline.lineage import list_parent_runs
from bertmill.runs.pins import is_pinned
from bertmill.runs.recorded_settings import UNREADABLE_RECORD_ERRORS, relocate_config
from bertmill.runs.resume import load_config_snapshot
from bertmill.runs.run import EXPORT_VERSION, RESULTS_FILE_NAME, Run
from bertmill.runs.task_scores import TaskScores
from bertmill.runtime.errors import UserError, format_error
from bertmill.storage.atomic import read_manifest
from bertmill.storage.leases import is_leased


@dataclass
class Usage:
    """All paths have their symbolic links resolved."""

    run_names: dict[Path, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The reason for which each directory, with everything below it, is needed.
    reasons: dict[Path, str] = field(default_factory=dict)
    # Files that a run reads as its corpus or task data. A directory that contains one is needed.
    input_reasons: dict[Path, str] = field(default_factory=dict)

    def add(self, path: Path, run_name: str, reason: str | None) -> None:
        """Record that the run `run_name` uses `path` and, if there is a `reason`, needs it."""
        self.run_names[path.resolve()].add(run_name)
        if reason:
            self.reasons.setdefault(path.resolve(), reason)

    def list_run_names(self, path: Path) -> list[str]:
        resolved_path = path.resolve()
        return sorted(
            set().union(*(self.run_names.get(owner, ()) for owner in (resolved_path, *resolved_path.parents)))
        )

    def find_reason(self, path: Path) -> str | None:
        """Return why `path` is needed, or None if it is not."""
        resolved_path = path.resolve()
        reasons = [self.reasons.get(owner) for owner in (resolved_path, *resolved_path.parents)]
        reasons += [reason for inner, reason in self.input_reasons.items() if inner.is_relative_to(resolved_path)]
        return next(filter(None, reasons), None)


def find_usage(workdir: Path, queued_run_directories: Collection[Path], active_configs: list[Config]) -> Usage:
    """Return the usage of `workdir`. Raise UserError if the needs of one of its runs cannot be determined.

    `queued_run_directories` are the resolved directories of the runs with an active job. `active_configs` are those of
    the commands that are running outside SLURM.
    """
    usage = Usage()
    for run in map(Run, sorted(workdir.glob("runs/*/"))):
        try:
            _add_run(usage, run, is_queued=run.directory.resolve() in queued_run_directories)
        except UNREADABLE_RECORD_ERRORS as error:
            raise UserError(f"the needs of the run {run.directory.name} are unknown: {format_error(error)}") from None
    for config in active_configs:
        reason = f"a command is running for {config.name}"
        run = Run.from_config(config)
        _add_run_directories(usage, run, str(config.name), reason)
        _add_inputs(usage, config, reason)
        if config.corpus.is_configured and not run.exists:
            # Planning its data would repeat the hashing of the corpus, which the command may still be doing.
            usage.reasons.setdefault((workdir / "data").resolve(), reason)
    return usage


def find_data_directories(run: Run) -> list[Path]:
    """Return the data directories that `run` recorded or, before it starts, those that its latest submission plans."""
    if run.exists:
        return list(run.data_directories.values())
    configs = _list_submitted_configs(run)
    return _plan_data_directories(configs[-1]) if configs else []


def _add_run(usage: Usage, run: Run, is_queued: bool) -> None:
    name = run.directory.name
    if not run.exists and (run.list_checkpoints() or run.export_directory.exists()):
        raise UserError("it has a model, but no run.json.")
    submitted_configs = _list_submitted_configs(run)
    seed_runs = [Run(path.parent) for path in run.finetuning_root.glob("*/seed-*/run.json")]
    reason = _find_need(run, is_queued, has_submission=bool(submitted_configs))
    _add_run_directories(usage, run, name, reason)
    if run.exists and run.list_checkpoints():
        # Exporting a step needs the vocabulary. The data of a branch cannot be rebuilt without that of its parent.
        for artifact_name, directory in run.data_directories.items():
            if artifact_name == "vocab" or run.branch_step:
                usage.add(directory, name, f"the checkpoints of {name} need it")
    if run.exists:
        _add_inputs(usage, relocate_config(run.config, run), reason)

    planned_configs = [(config, reason) for config in (submitted_configs if is_queued else submitted_configs[-1:])]
    for seed_run in seed_runs:
        is_finished = (seed_run.directory.parent / RESULTS_FILE_NAME).exists()
        seed_reason = None if is_finished else f"a fine-tuning of {name} is unfinished"
        planned_configs.append((relocate_config(seed_run.config, run), seed_reason))
    for config, config_reason in planned_configs:
        _add_inputs(usage, config, config_reason)
        if run.exists and config.has_pretraining:
            continue
        try:
            for directory in _plan_data_directories(config):
                usage.add(directory, name, config_reason)
        except UserError:
            # Its job may see a corpus that this host does not. Without a job, the run cannot start.
            if is_queued:
                usage.reasons.setdefault(Path(config.workdir, "data").resolve(), f"the data of {name} is unknown")


def _find_need(run: Run, is_queued: bool, has_submission: bool) -> str | None:
    """Return why `run` still needs its inputs and its own directories, or None if it is finished."""
    name = run.directory.name
    if is_queued:
        return f"{name} has a queued job"
    if is_leased(run.directory):
        return f"{name} is running"
    if any(map(is_pinned, run.list_checkpoints())):
        return f"a queued job needs a checkpoint of {name}"
    task_scores = TaskScores(run)
    if task_scores.list_pending_steps(task_scores.read_interval()):
        return f"a task evaluation of {name} is pending"
    finetuning_directories = run.list_finetuning_directories()
    if not all((directory / RESULTS_FILE_NAME).exists() for directory in finetuning_directories):
        return f"a fine-tuning of {name} is unfinished"
    if not run.exists:
        return f"{name} has not started" if has_submission and (run.is_started or not finetuning_directories) else None
    if not run.export_directory.exists():
        return f"{name} is not exported" if run.is_finished else f"{name} is unfinished"
    with suppress(UserError):
        read_manifest(run.export_directory, EXPORT_VERSION)
        return None
    return f"the export of {name} is corrupt"


def _add_run_directories(usage: Usage, run: Run, user_name: str, reason: str | None) -> None:
    for directory in [run.directory, *(run.data_directories.values() if run.exists else ())]:
        usage.add(directory, user_name, reason)


def _add_inputs(usage: Usage, config: Config, reason: str | None) -> None:
    """Record the paths that the run of `config` reads. It needs its parents only if there is a `reason`."""
    name = str(config.name)
    for path in _iter_input_paths(config):
        usage.input_reasons.setdefault(path.resolve(), f"it holds an input of {name}")
    if not reason:
        return
    parents = list_parent_runs(config)
    for source in filter(None, (config.vocab.pretrained, config.objective.teacher)):
        parents += list_parent_runs(Config.from_dict({"model": {"pretrained": source}}))
        usage.input_reasons.setdefault(Path(source).resolve(), reason)
    for parent in parents:
        _add_run_directories(usage, parent, name, reason)


def _iter_input_paths(config: Config) -> Iterator[Path]:
    task = config.task
    corpus = config.corpus
    corpus_paths = [*corpus.path, *corpus.validation_path, *corpus.decontaminate]
    sources = [*corpus_paths, task.train, task.dev, task.test, task.dataset]
    return (Path(source) for source in sources if source and Path(source).is_absolute())


def _list_submitted_configs(run: Run) -> list[Config]:
    return [relocate_config(load_config_snapshot(path / "config.json"), run) for path in run.list_submissions()]


def _plan_data_directories(config: Config) -> list[Path]:
    return list(DataStages(config).directories.values()) if config.corpus.is_configured else []
