"""A run directory: its record (run.json), its metrics (metrics.jsonl) and the list of its checkpoints."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from bertmill.config.defaults import get_defaults_version
from bertmill.config.loading import format_yaml
from bertmill.config.resolution import get_default_name, get_experiment_settings, hash_experiment, resolve_step_count
from bertmill.config.schema import CompareConfig, Config
from bertmill.runs.recorded_defaults import (
    has_recorded_run,
    reload_with_earlier_defaults,
    select_recorded_config,
    validate_model_names,
)
from bertmill.runs.resume import rebase_paths, validate_unchanged_settings
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import check_format_version, get_sidecar_path, read_json, write_json, write_text

VERSION = 1
EXPORT_VERSION = 1
RESULTS_VERSION = 1
SUMMARY_FILE_NAME = "summary.json"
RESULTS_FILE_NAME = "results.json"
_REBUILD_HINT = "Delete it, and repeat the command that created it."

MetricsRow = dict[str, float]


def is_released_record(path: Path) -> bool:
    """Return whether release 1a935a9 wrote the run record or config snapshot at `path`."""
    return "defaults_version" not in read_json(path, "Restore it, or choose another name=.")


@dataclass(frozen=True)
class Run:
    """The directory of a pretraining run, or of one seed of a fine-tuning."""

    directory: Path

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(config.run_directory)

    @property
    def exists(self) -> bool:
        return self._record_path.exists()

    @property
    def record(self) -> dict[str, Any]:
        """The contents of run.json. Experiment settings that did not exist when it was written have baseline values."""
        record = read_json(self._record_path, "Restore it, or choose another name=.")
        check_format_version(self.directory, record, VERSION)
        # A config with keys from a later release cannot be parsed, but `status` and `compare` still list its run.
        with suppress(UserError):
            for key, value in get_experiment_settings(Config.from_dict(record["config"])).items():
                record["experiment"].setdefault(key, value)
        return record

    @property
    def data_directories(self) -> dict[str, Path]:
        """The run's data directories by artifact name. They are recorded relative to `workdir`, which may move."""
        workdir = self.directory.parents[1]
        return {artifact_name: workdir / path for artifact_name, path in self.record["data"].items()}

    @property
    def config(self) -> Config:
        """The config with which the run was started."""
        return Config.from_dict(self.record["config"])

    @property
    def initial_model(self) -> str | None:
        """The recorded `model.pretrained`, at its new path if it has moved with the working directory."""
        record = self.record
        source = record["experiment"]["model.pretrained"]
        if not source or not Path(source).is_absolute():
            return source
        moved_path = self.directory.parents[1] / os.path.relpath(source, record["config"]["workdir"])
        return os.path.normpath(moved_path) if moved_path.exists() else source

    @property
    def step_count(self) -> int:
        return self.record["steps"]

    @property
    def branch_step(self) -> int:
        """The step of the parent's checkpoint, or 0 unless the run is a branch. Its metrics begin after this step."""
        return self.record.get("branch", {}).get("step", 0)

    def create_record(
        self,
        config: Config,
        data_directories: dict[str, Path],
        step_count: int,
        model_fingerprints: dict[str, str] | None = None,
        planned_phases: list[Any] | None = None,
        branch_record: dict[str, Any] | None = None,
    ) -> None:
        """Record a new run of `step_count` steps or, if the run exists, validate that `config` is its experiment.

        `model_fingerprints` identify the contents of model.pretrained and objective.teacher, by their record keys.
        `planned_phases` are those of `config` with their derived `steps`, and `branch_record` has the data position and
        the history with which a branch starts.
        """
        if self.exists:
            self.validate_same_experiment(config)
            return
        self.directory.mkdir(parents=True, exist_ok=True)
        # The `train` and `optim` schedule describes pretraining. A fine-tuning, which has no data, leaves it as it is.
        resolved_config = resolve_step_count(config, step_count) if data_directories else config
        resolved_config = replace(resolved_config, phases=planned_phases or config.phases)
        record = {
            "format_version": VERSION,
            "defaults_version": get_defaults_version(),
            "id": secrets.token_hex(6),
            "experiment": get_experiment_settings(config),
            "data": {name: path.relative_to(config.workdir).as_posix() for name, path in data_directories.items()},
        }
        record |= model_fingerprints or {}
        if branch_record:
            record["branch"] = branch_record
        self._write_record(record, resolved_config, step_count)

    def update_step_count(self, step_count: int) -> None:
        """Revise the step count of a run that times its own steps."""
        self._write_record(read_json(self._record_path), resolve_step_count(self.config, step_count), step_count)

    def _write_record(self, record: dict[str, Any], config: Config, step_count: int) -> None:
        # config.yaml is for users; the program reads run.json.
        write_text(self.directory / "config.yaml", format_yaml(config))
        write_json(self._record_path, record | {"steps": step_count, "config": config.to_dict()})

    def validate_same_experiment(self, config: Config) -> None:
        if not config.corpus.is_configured:
            raise UserError(f"To resume {self.directory}, use `bertmill run name={self.directory.name}`.")
        validate_unchanged_settings(self.directory, self.record["experiment"], self.config.workdir, config)

    def record_start(self, completed_step_count: int) -> None:
        """Append to starts.jsonl that a process begins to train after `completed_step_count` steps."""
        start_time = datetime.now().astimezone().isoformat(timespec="seconds")
        row = {"step": completed_step_count, "time": start_time, "job": os.environ.get("SLURM_JOB_ID")}
        with self._starts_path.open("a") as file:
            print(json.dumps(row), file=file)

    @property
    def restart_count(self) -> int:
        """How often training was resumed or requeued."""
        path = self._starts_path
        return max(path.read_bytes().count(b"\n") - 1, 0) if path.exists() else 0

    def list_submissions(self) -> list[Path]:
        """Return the directories of the run's SLURM submissions, oldest first."""
        return sorted(path.parent for path in self.directory.glob("slurm/[0-9]*/config.json"))

    def get_checkpoint_directory(self, step: int) -> Path:
        return self.directory / "checkpoints" / f"step-{step:08d}"

    def list_checkpoints(self) -> list[Path]:
        """Return the committed checkpoint directories, newest first."""
        return sorted((path for path in self.directory.glob("checkpoints/step-*") if not path.suffix), reverse=True)

    @property
    def final_checkpoint(self) -> Path:
        return self.get_checkpoint_directory(self.step_count)

    @property
    def is_finished(self) -> bool:
        """Whether pretraining has taken all its steps. Once the run is exported, its checkpoints may be deleted."""
        return self.exists and (self.final_checkpoint.exists() or self.export_directory.exists())

    @property
    def is_started(self) -> bool:
        """Whether pretraining was started or submitted."""
        return self.exists or get_sidecar_path(self.directory, "job").exists()

    @property
    def is_from_release(self) -> bool:
        """Whether release 1a935a9 started or queued the run."""
        paths = (path for pattern in ("run.json", "slurm/[0-9]*/config.json") for path in self.directory.glob(pattern))
        return any(map(is_released_record, paths))

    @property
    def export_directory(self) -> Path:
        return self.directory / "export"

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of summary.json, or an empty dict until pretraining has finished."""
        path = self.directory / SUMMARY_FILE_NAME
        return read_json(path, _REBUILD_HINT) if path.exists() else {}

    @property
    def finetuning_root(self) -> Path:
        """The parent of the fine-tuning directories, each of which holds one run per seed."""
        return self.directory / "finetune"

    def list_finetuning_directories(self) -> list[Path]:
        """Return the fine-tuning directories, including those of queued jobs, for which only a .job file exists."""
        return sorted({path.with_suffix("") for path in self.finetuning_root.glob("*")})

    @property
    def is_finetuning(self) -> bool:
        return not self.record["data"]

    def find_best_row(self, metric: str) -> MetricsRow:
        """Return the first metrics row in which `metric` has its maximum, or a row for step 0 if none has it."""
        rows = [row for row in self.read_metrics() if metric in row]
        return max(rows, key=lambda row: row[metric], default={"step": 0})

    @property
    def last_row(self) -> MetricsRow:
        rows = self.read_metrics()
        return rows[-1] if rows else {}

    def read_metrics(self, after_step: int = 0) -> list[MetricsRow]:
        """Return the metrics rows whose step is greater than `after_step`, in step order.

        The row of step 0, which a continued run has, holds only validation metrics, and needs an `after_step` of -1.
        """
        rows = []
        for _, row in self._iter_metrics_reversed():
            if row["step"] <= after_step:
                break
            rows.append(row)
        return rows[::-1]

    def append_metrics(self, row: MetricsRow) -> None:
        with self._metrics_path.open("a") as file:
            print(json.dumps(row), file=file)

    def fsync_metrics(self) -> None:
        """Make the appended rows durable. A checkpoint must not survive a crash without the rows that precede it."""
        with self._metrics_path.open("a") as file:
            os.fsync(file.fileno())

    def truncate_metrics(self, step: int) -> None:
        """Delete the metrics rows after `step`, because a resumed run repeats those steps."""
        end_offsets = (end_offset for end_offset, row in self._iter_metrics_reversed() if row["step"] <= step)
        size = next(end_offsets, 0)
        with self._metrics_path.open("a") as file:
            file.truncate(size)

    @property
    def _record_path(self) -> Path:
        return self.directory / "run.json"

    @property
    def _starts_path(self) -> Path:
        return self.directory / "starts.jsonl"

    @property
    def _metrics_path(self) -> Path:
        return self.directory / "metrics.jsonl"

    def _iter_metrics_reversed(self) -> Iterator[tuple[int, MetricsRow]]:
        """Yield each metrics row with its end offset, newest first, so that a resume parses only the last rows."""
        path = self._metrics_path
        content = path.read_bytes() if path.exists() else b""
        # Bytes after the last newline are a row that a crash truncated.
        end_offset = content.rfind(b"\n") + 1
        while end_offset:
            start_offset = content.rfind(b"\n", 0, end_offset - 1) + 1
            try:
                row = json.loads(content[start_offset:end_offset])
            except ValueError:
                line_number = content.count(b"\n", 0, end_offset)
                raise UserError(f"{path} is corrupt at line {line_number:,}. Delete that line.") from None
            yield end_offset, row
            end_offset = start_offset


def read_results(finetuning_directory: Path) -> dict[str, Any]:
    results = read_json(finetuning_directory / RESULTS_FILE_NAME, _REBUILD_HINT)
    check_format_version(finetuning_directory, results, RESULTS_VERSION)
    return results


def get_report_directory(config: Config) -> Path:
    """Return the report directory for `compare.runs`, or for all runs if that list is empty."""
    run_names = config.compare.runs
    report_name = compute_fingerprint(sorted(run_names))[:8] if run_names else "all"
    return Path(config.workdir, "reports", report_name)


def resolve_recorded_runs(configs: list[Config]) -> list[Config]:
    """Return `configs`, the result of `load_configs`, with each config resolved to its existing run, if it has one.

    A run keeps the defaults with which it was started. It also keeps its default name, which hashes absolute paths,
    if those have moved together with the working directory.
    """
    candidates_by_index: list[dict[int, Config]] = [{} for _ in configs]
    for defaults_version, earlier_configs in reload_with_earlier_defaults(configs):
        candidates = [_resolve_moved_run(config) for config in earlier_configs]
        if len(candidates) == len(configs):
            for index, candidate in enumerate(candidates):
                candidates_by_index[index][defaults_version] = candidate
        elif any(has_recorded_run(candidate, defaults_version) for candidate in candidates):
            # The recipe's run count has changed. Its runs cannot be paired by index, so it is resolved as a whole.
            return _rename_compared_runs(earlier_configs, candidates)
    resolved_configs = [
        select_recorded_config(_resolve_moved_run(config), candidates_by_version)
        for config, candidates_by_version in zip(configs, candidates_by_index, strict=True)
    ]
    validate_model_names(configs, resolved_configs)
    return _rename_compared_runs(configs, resolved_configs)


def _rename_compared_runs(configs: list[Config], resolved_configs: list[Config]) -> list[Config]:
    """Return `resolved_configs`, with their names instead of those of `configs` in the last `compare.runs`."""
    compared_runs: list[str] = []
    for name in configs[-1].compare.runs:
        new_names = [
            str(resolved.name)
            for config, resolved in zip(configs, resolved_configs, strict=True)
            if config.name == name
        ]
        compared_runs += dict.fromkeys(new_names or [name])
    return [*resolved_configs[:-1], replace(resolved_configs[-1], compare=CompareConfig(runs=compared_runs))]


def _resolve_moved_run(config: Config) -> Config:
    """Return `config` with the default name that its run got before the working directory was moved, if any."""
    if config.name != get_default_name(config) or config.run_directory.exists():
        return config
    name_prefix = config.run_directory.name.rpartition("-")[0]
    settings = get_experiment_settings(config)
    for directory in sorted(config.run_directory.parent.glob(f"{name_prefix}-*/")):
        record_paths = [*directory.glob("run.json"), *directory.glob("finetune/*/seed-*/run.json")]
        if not record_paths:
            continue
        # A corrupt record of another run must not fail this one.
        with suppress(UserError):
            run = Run(record_paths[0].parent)
            rebased_settings = rebase_paths(settings, config.workdir, run.record["experiment"], run.config.workdir)
            if directory.name == f"{name_prefix}-{hash_experiment(rebased_settings)}":
                return replace(config, name=directory.name)
    return config
