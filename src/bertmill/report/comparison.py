"""Collects pretraining and fine-tuning results, and ranks the runs that are comparable."""

import glob
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bertmill.config.registry import ENCODERS, OBJECTIVES
from bertmill.config.resolution import diff_settings
from bertmill.config.schema import Config
from bertmill.runs.run import RESULTS_FILE_NAME, Run, read_results
from bertmill.runtime.errors import UserError

# The contents of a fine-tuning's results.json, with its `directory` and the `clipped_share` of its best seed.
Results = dict[str, Any]

# Maps each value of `task.init` to its label in a table.
INIT_LABELS = {"pretrained": "pretrained", "random": "random init"}
# The name of a row already has these settings.
_ROW_NAME_KEYS = ("task.init", "task.freeze")

# A difference in one field causes differences in the later ones, so only the first is reported.
_MISMATCH_REASONS = {
    "objective": "different objective",
    "vocabulary": "different vocabulary",
    "validation": "different validation examples",
}


@dataclass
class PretrainingResult:
    """The pretraining metrics of one run."""

    name: str
    run: Run

    @cached_property
    def rows(self) -> list[dict[str, float]]:
        """The rows of metrics.jsonl, each with the cumulative training `seconds` and `flops` added."""
        rows = self.run.read_metrics()
        interval_tokens = np.diff([0, *(row["tokens"] for row in rows)])
        tokens_per_second = [row["tokens_per_s"] for row in rows]
        flops_per_token = [row.get("flops_per_token", np.nan) for row in rows]
        cumulative_seconds = np.cumsum(interval_tokens / tokens_per_second)
        cumulative_flops = np.cumsum(interval_tokens * flops_per_token)
        return [
            row | {"seconds": float(seconds), "flops": float(flops)}
            for row, seconds, flops in zip(rows, cumulative_seconds, cumulative_flops, strict=True)
        ]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The experiment settings that the run recorded, with the schedule that a budget of data resulted in."""
        record = self.run.record
        settings = record["experiment"]
        if any(settings.get(key) for key in ("train.tokens", "train.epochs", "train.max_epochs")):
            warmup_steps = record["config"]["optim"]["warmup_steps"]
            return settings | {"train.steps": record["steps"], "optim.warmup_steps": warmup_steps}
        return settings

    @property
    def objective_name(self) -> str:
        """The name of the objective, or the import path of a user's class."""
        return self.settings.get("objective._target_") or self.settings["objective.name"]

    @cached_property
    def comparison_key(self) -> dict[str, str | None]:
        """The values that must be equal for the losses of two runs to be comparable."""
        summary = self.run.summary
        # The parameters of a user's class may change the scale of its loss.
        params = self.settings.get("objective.params")
        return {
            "objective": self.objective_name + (json.dumps(params, sort_keys=True) if params else ""),
            "vocabulary": summary.get("vocabulary"),
            "validation": summary.get("validation"),
        }

    @property
    def is_finished(self) -> bool:
        return bool(self.run.summary and self.evaluation_rows)

    @property
    def training_loss_key(self) -> str:
        """The training metric that corresponds to `loss_key`, or else the total training loss."""
        key = self.loss_key.replace("val/", "train/")
        return key if self.rows and key in self.rows[0] else "train/loss"

    @cached_property
    def initial_row(self) -> dict[str, float]:
        """The validation metrics before the first step. It is empty unless the run continues a pretrained model."""
        if not self.settings.get("model.pretrained"):
            return {}
        initial_rows = [row for row in self.run.read_metrics(after_step=-1) if row["step"] == 0]
        return initial_rows[0] | {"seconds": 0.0} if initial_rows else {}

    @property
    def loss_key(self) -> str:
        return f"val/{OBJECTIVES[self.settings['objective.name']].metric_prefix}_loss"

    @property
    def evaluation_rows(self) -> list[dict[str, float]]:
        return [row for row in self.rows if self.loss_key in row]

    @cached_property
    def exported_row(self) -> dict[str, float]:
        """The metrics of the checkpoint that the run exports, or its latest evaluation until it has finished."""
        exported_step = self.run.summary.get("exported_step")
        latest_row = self.evaluation_rows[-1] if self.evaluation_rows else {}
        return next((row for row in self.evaluation_rows if row["step"] == exported_step), latest_row)

    @property
    def export_note(self) -> str:
        """An explanation if the run exports an earlier checkpoint than its final one, and otherwise an empty string."""
        if not self.is_finished or self.exported_row["step"] == self.evaluation_rows[-1]["step"]:
            return ""
        final_row = self.evaluation_rows[-1]
        return (
            f"{self.name} is shown at step {self.exported_row['step']:,}, the checkpoint that it exports. "
            f"Its loss rose to {final_row[self.loss_key]:.3f} by step {final_row['step']:,}."
        )


@dataclass
class ComparableRuns:
    """Runs whose validation losses are comparable, sorted with the lowest loss first."""

    results: list[PretrainingResult]
    note: str  # Explains why the group is not ranked against other groups.

    @property
    def is_ranked(self) -> bool:
        return len(self.results) > 1


@dataclass
class TaskResult:
    """The fine-tunings of one run on one task. The dictionaries are keyed by the value of `task.init`."""

    name: str
    run_name: str
    trials: dict[str, list[Results]]  # All fine-tunings, sorted with the best dev score first.

    @property
    def best_results(self) -> dict[str, Results]:
        return {init: trials[0] for init, trials in self.trials.items()}

    def get_best_score(self, metric: str) -> float:
        return max(results["metrics"][metric] for results in self.best_results.values())

    def get_row_name(self, init: str) -> str:
        """Return the name for a table that has a separate row for each value of `task.init`."""
        return self.name if init == "pretrained" else f"{self.name}, {INIT_LABELS[init]}"


@dataclass
class TaskRanking:
    """The results of all runs on the same examples and metric, sorted with the best dev score first."""

    title: str
    metric: str
    digest: str
    baseline_scores: dict[str, float]  # The dev scores of the trivial baseline, by metric.
    results: list[TaskResult]

    @property
    def baseline(self) -> float:
        return self.baseline_scores[self.metric]

    @cached_property
    def trial_settings(self) -> dict[Path, str]:
        """Maps each fine-tuning directory to its values of the settings in which the task's fine-tunings differ."""
        trials = [trial for result in self.results for trials in result.trials.values() for trial in trials]
        return dict(zip((trial["directory"] for trial in trials), diff_trial_settings(trials), strict=True))


class Comparison:
    """The results of the runs in `run_directories`, grouped so that only comparable scores are ranked."""

    def __init__(self, run_directories: list[Path]) -> None:
        runs = [Run(directory) for directory in run_directories]
        self.runs = dict(zip(_get_display_names(runs), runs, strict=True))
        self.pretraining_results = [PretrainingResult(name, run) for name, run in self.runs.items() if run.exists]

    @property
    def unfinished_names(self) -> list[str]:
        """The runs that have not started, followed by the fine-tunings that have no results."""
        pending_runs = [name for name, run in self.runs.items() if not (run.exists or run.finetuning_root.exists())]
        finetuning_directories = sorted(
            (name, directory) for name, run in self.runs.items() for directory in run.list_finetuning_directories()
        )
        pending_finetunings = [
            f"{name} on {directory.name}"
            for name, directory in finetuning_directories
            if not (directory / RESULTS_FILE_NAME).exists()
        ]
        return pending_runs + pending_finetunings

    @cached_property
    def swept_settings(self) -> dict[str, str]:
        """Maps each pretraining run's name to its values of the settings in which the runs of its model differ."""
        results_by_model = defaultdict(list)
        for result in self.pretraining_results:
            results_by_model[result.settings["model.name"], result.settings.get("model.pretrained")].append(result)
        return {
            result.name: differences
            for results in results_by_model.values()
            for result, differences in zip(results, diff_settings([other.settings for other in results]), strict=True)
        }

    @cached_property
    def differing_settings(self) -> dict[str, str]:
        """Maps each pretraining run's name to its values of the settings in which any of the runs differ."""
        results = self.pretraining_results
        if not results:
            return {}
        settings_by_name = {}
        # The title of each table has the objective.
        all_settings = [result.settings | {"objective.name": None} for result in results]
        for result, differences in zip(results, diff_settings(all_settings), strict=True):
            # Where `model.name` differs, `diff_settings` omits the other model keys, even those that were swept.
            pairs = _split_settings(differences) + _split_settings(self.swept_settings[result.name])
            settings_by_name[result.name] = " ".join(dict.fromkeys(pairs))
        return settings_by_name

    @cached_property
    def has_recurrent_model(self) -> bool:
        specs = [ENCODERS.get(_read_experiment(run).get("model.kind", "")) for run in self.runs.values()]
        if any(spec and "model.state_size" in spec.keys for spec in specs):
            return True
        # `model.kind` does not describe `model.pretrained`, whose recurrent layers are detected by their statistics.
        flows = [result.run.summary.get("flow", {}) for result in self.pretraining_results]
        for ranking in self.task_rankings:
            flows += [results["flow"] for result in ranking.results for results in result.best_results.values()]
        return any(flow.get("forget_gate") or flow.get("spectral_radius") for flow in flows)

    @cached_property
    def pretraining_groups(self) -> list[ComparableRuns]:
        """One group for each comparison key, followed by one for each unfinished run."""
        results_by_key: dict[tuple, list[PretrainingResult]] = defaultdict(list)
        unfinished_groups = []
        for result in self.pretraining_results:
            if result.is_finished:
                results_by_key[tuple(result.comparison_key.values())].append(result)
            else:
                unfinished_groups.append(ComparableRuns([result], "Not ranked: the run has not finished."))

        groups: list[ComparableRuns] = []
        for results in results_by_key.values():
            ranked_results = sorted(results, key=lambda result: result.exported_row[result.loss_key])
            note = _describe_mismatch(ranked_results[0], [group.results[0] for group in groups])
            groups.append(ComparableRuns(ranked_results, note))
        return groups + unfinished_groups

    @cached_property
    def task_rankings(self) -> list[TaskRanking]:
        """One ranking for each combination of data digest and metric."""
        trials_by_task: dict[tuple[str, str], dict[tuple[str, bool, int | None], list[Results]]] = {}
        for name, run in self.runs.items():
            for path in sorted(run.finetuning_root.glob(f"*/{RESULTS_FILE_NAME}")):
                results = read_results(path.parent)
                best_seed_run = Run(path.parent / f"seed-{results['best_seed']}")
                results["clipped_share"] = best_seed_run.last_row.get("clipped_share", 0)
                results["directory"] = path.parent
                settings = results["settings"]
                trials_by_run = trials_by_task.setdefault((results["digest"], settings["task.metric"]), {})
                key = (name, settings["task.freeze"], results.get("pretraining_step"))
                trials_by_run.setdefault(key, []).append(results)
        return [_build_task_ranking(metric, trials_by_run) for (_, metric), trials_by_run in trials_by_task.items()]


def find_run_directories(config: Config) -> list[Path]:
    """Return the directories of the names, paths and globs in `compare.runs`, or of all runs in `workdir`."""
    runs_root = Path(config.workdir, "runs")
    run_directories = []
    for pattern in config.compare.runs or ["*"]:
        matches = _match_run_directories(Path(pattern).expanduser(), runs_root)
        if not matches:
            description = f"run “{pattern}”" if config.compare.runs else "run"
            raise UserError(
                f"There is no {description} in {runs_root}. If the run is elsewhere, set workdir= or pass the run "
                "directory."
            )
        run_directories += matches
    return list(dict.fromkeys(run_directories))


def _match_run_directories(pattern: Path, runs_root: Path) -> list[Path]:
    """Resolve `pattern` as a run name or a path, or else as a glob under `runs_root` or the current directory."""
    candidates = [runs_root / pattern, pattern.absolute()]
    if pattern.exists():
        # A path inside a run directory, such as an export or a fine-tuning, selects that run.
        candidates += pattern.absolute().parents
    for candidate in candidates:
        if _is_run_directory(candidate):
            return [candidate]

    for root in (runs_root, Path.cwd()):
        # Path.glob rejects an absolute pattern.
        names = sorted(glob.glob(str(pattern), root_dir=root))  # noqa: PTH207
        matches = [root / name for name in names if _is_run_directory(root / name)]
        if matches:
            return matches
    return []


def _is_run_directory(directory: Path) -> bool:
    run = Run(directory)
    if run.exists:
        return not run.is_finetuning
    return run.finetuning_root.exists() or bool(run.list_submissions())


def _describe_mismatch(result: PretrainingResult, other_results: list[PretrainingResult]) -> str:
    """Explain why `result` is not comparable with each of `other_results`."""
    names_by_reason = defaultdict(list)
    for other in other_results:
        field = next(key for key in _MISMATCH_REASONS if result.comparison_key[key] != other.comparison_key[key])
        names_by_reason[_MISMATCH_REASONS[field]].append(other.name)
    return " ".join(
        f"Not ranked against the group of {' or '.join(names)}: {reason}." for reason, names in names_by_reason.items()
    )


def _build_task_ranking(metric: str, trials_by_run: dict[tuple[str, bool, int | None], list[Results]]) -> TaskRanking:
    """Rank the runs by `metric`. The keys of `trials_by_run` are a run's name, `task.freeze` and any step."""
    task_results = [
        _build_task_result(run_name, is_frozen, step, trials, metric)
        for (run_name, is_frozen, step), trials in trials_by_run.items()
    ]
    task_results.sort(key=lambda result: -result.get_best_score(metric))
    # All trials have the same examples, so any of them can supply the title and the baseline.
    reference_results = list(trials_by_run.values())[-1][0]
    return TaskRanking(
        reference_results["title"], metric, reference_results["digest"], reference_results["baseline"], task_results
    )


def _build_task_result(
    run_name: str, is_frozen: bool, step: int | None, trials: list[Results], metric: str
) -> TaskResult:
    trials_by_init = defaultdict(list)
    for results in trials:
        trials_by_init[results["settings"]["task.init"]].append(results)

    for init_trials in trials_by_init.values():
        init_trials.sort(key=lambda results: -results["metrics"][metric])
    name = run_name if step is None else f"{run_name}, step {step:,}"
    if is_frozen:
        name += ", frozen"
    return TaskResult(name, run_name, dict(trials_by_init))


def diff_trial_settings(trials: list[Results]) -> list[str]:
    """Return, for each of `trials`, its `key=value` pairs for the settings in which they differ."""
    return diff_settings(
        [{key: value for key, value in trial["settings"].items() if key not in _ROW_NAME_KEYS} for trial in trials]
    )


def get_split_scores(results: Results, split_name: str) -> dict[str, tuple[float, float | None]]:
    """Map each metric of a split to its mean over seeds and its standard deviation, which is None for one seed."""
    # The dev scores are at the top level of results.json.
    split_results = results if split_name == "dev" else results.get(split_name)
    if not split_results:
        return {}
    stds = split_results.get("spread") or {}
    return {metric: (mean, stds.get(metric)) for metric, mean in split_results["metrics"].items()}


def _split_settings(differences: str) -> list[str]:
    """Split a result of `diff_settings` into its `key=value` pairs. A value may contain spaces."""
    return re.split(r" (?=[\w.]+=)", differences) if differences else []


def _read_experiment(run: Run) -> dict[str, Any]:
    """Return the experiment settings of `run` or, if it has no pretraining, of one of its fine-tunings."""
    candidates = (run, *map(Run, sorted(run.finetuning_root.glob("*/seed-*"))))
    return next((candidate.record["experiment"] for candidate in candidates if candidate.exists), {})


def _get_display_names(runs: list[Run]) -> list[str]:
    """Return the shortest names that are unique: the prefixes of default run names, run names, or paths."""
    for names in ([_shorten_name(run) for run in runs], [run.directory.name for run in runs]):
        if len(set(names)) == len(names):
            return names
    return [str(run.directory) for run in runs]


def _shorten_name(run: Run) -> str:
    """Remove the hash from a default run name, and also the corpus unless the run starts from a pretrained model."""
    pattern = r"-[0-9a-f]{8}$" if _read_experiment(run).get("model.pretrained") else r"-.*-[0-9a-f]{8}$"
    return re.sub(pattern, "", run.directory.name)
