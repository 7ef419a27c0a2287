"""The tables of a comparison, as records for the CSV files and as formatted text for the terminal and the pages."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from bertmill.data.files.writers import Row
from bertmill.report.comparison import (
    INIT_LABELS,
    ComparableRuns,
    Comparison,
    Results,
    TaskRanking,
    TaskResult,
    get_split_scores,
)
from bertmill.runtime.logs import format_duration

_SPLIT_NAMES = ("dev", "test")

# Maps the key of a pretraining record to its column title and its formatter.
_PRETRAINING_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "rank": ("rank", str),
    "run": ("run", str),
    "parameters": ("parameters", "{:,}".format),
    "tokens": ("tokens", "{:,}".format),
    "flops": ("FLOPs", "{:.2e}".format),
    "seconds": ("time", format_duration),
    "loss": ("loss", "{:.3f}".format),
    "perplexity": ("perplexity", "{:,.1f}".format),
    "nsp_accuracy": ("NSP", "{:.1%}".format),
}
# These columns come last, in this order, so that free text does not separate the numeric columns.
_TRAILING_COLUMNS = ("clipped", "gradients", "settings")
# These columns hold text, which is left-aligned and may wrap.
TEXT_COLUMNS = ("run", "settings")

# The distances, in tokens, at which the relative gradient norm is shown.
_GRADIENT_DISTANCES = (10, 50, 100)
# The thresholds of the relative gradient norm. The HTML template quotes them.
_EXPLODING_THRESHOLD = 100
_DECAYING_THRESHOLD = 1e-3
_VANISHING_THRESHOLD = 1e-6


@dataclass
class DisplayTable:
    """A table of formatted cells. Every row has the column `run`, and may omit any other.

    In a title or a cell, any lines after the first are annotations, which the pages show in a smaller font.
    """

    title: str
    note: str
    rows: list[dict[str, str]]
    best_cells: set[tuple[int, str]] = field(default_factory=set)  # Row indices and column titles, shown in bold.
    column_order: list[str] = field(default_factory=list)  # Overrides the order that the rows imply.

    @property
    def columns(self) -> list[str]:
        """The titles of the columns that occur in any row, in display order."""
        if self.column_order:
            return self.column_order
        longest_rows_first = sorted(self.rows, key=len, reverse=True)
        columns = dict.fromkeys(column for row in longest_rows_first for column in row)
        leading_columns = [column for column in columns if column not in _TRAILING_COLUMNS]
        trailing_columns = [column for column in _TRAILING_COLUMNS if column in columns]
        return leading_columns + trailing_columns


@dataclass
class GradientFlowResult:
    """The output of `measure_gradient_flow` for one run, with its gradient clipping statistics."""

    name: str
    flow: dict[str, Any]
    clipped_label: str
    init_label: str = ""  # Set only for a fine-tuning.


def iter_pretraining_records(comparison: Comparison) -> Iterator[Row]:
    """Yield the rows of pretraining.csv."""
    for group_number, group in enumerate(comparison.pretraining_groups, 1):
        for result, record in zip(group.results, _iter_group_records(group), strict=True):
            yield {"group": group_number, **record, "note": f"{result.export_note} {group.note}".strip()}


def _iter_group_records(group: ComparableRuns) -> Iterator[Row]:
    for rank, result in enumerate(group.results, 1):
        evaluation = result.exported_row
        latest_row = result.rows[-1] if result.rows else {}
        progress = evaluation if result.is_finished else latest_row
        summary = result.run.summary
        flow = summary.get("flow", {})
        yield {
            "rank": rank if group.is_ranked else None,
            "run": result.name,
            "objective": result.objective_name,
            "parameters": summary.get("parameters"),
            "tokens": progress.get("tokens"),
            "flops": progress.get("flops"),
            "seconds": progress.get("seconds"),
            "lr": result.settings["optim.lr"],
            "loss": evaluation.get(result.loss_key),
            "unigram_loss": evaluation.get("val/unigram_loss"),
            "perplexity": evaluation.get("val/perplexity"),
            "nsp_accuracy": evaluation.get("val/nsp_accuracy"),
            "clipped_share": progress.get("clipped_share"),
            "spectral_radius": flow.get("spectral_radius"),
            "forget_gate": flow.get("forget_gate"),
            "folder": str(result.run.directory),
        }


def iter_validation_records(comparison: Comparison) -> Iterator[Row]:
    """Yield the rows of validation.csv: one for each pretraining run, evaluation and metric."""
    for result in comparison.pretraining_results:
        for row in [result.initial_row, *result.evaluation_rows]:
            for metric, value in _select_validation_metrics(row).items():
                progress = {key: row[key] for key in ("step", "tokens", "seconds")}
                yield {"run": result.name, **progress, "metric": metric, "value": value}


def _select_validation_metrics(row: dict[str, float]) -> dict[str, float]:
    return {key.removeprefix("val/"): value for key, value in row.items() if key.startswith("val/")}


def iter_task_records(comparison: Comparison) -> Iterator[Row]:
    """Yield the rows of tasks.csv."""
    for group_number, ranking in enumerate(comparison.task_rankings, 1):
        for task_result in ranking.results:
            for init, results in task_result.best_results.items():
                dev_score, dev_std = get_split_scores(results, "dev")[ranking.metric]
                test_score, test_std = get_split_scores(results, "test").get(ranking.metric, (None, None))
                yield {
                    "group": group_number,
                    "task": ranking.title,
                    "metric": ranking.metric,
                    "run": task_result.name,
                    "start": init,
                    "seeds": len(results["seeds"]),
                    "lr": results["settings"]["task.lr"],
                    "tried": len(task_result.trials[init]),
                    "dev": dev_score,
                    "dev_spread": dev_std,
                    "test": test_score,
                    "test_spread": test_std,
                    "baseline": ranking.baseline,
                }


def iter_metric_records(comparison: Comparison) -> Iterator[Row]:
    """Yield the rows of metrics.csv: one for each fine-tuning, split and metric."""
    for group_number, ranking in enumerate(comparison.task_rankings, 1):
        for task_result, init, rank, results in _iter_trials(ranking):
            for split_name in _SPLIT_NAMES:
                for metric, (mean, std) in get_split_scores(results, split_name).items():
                    yield {
                        "group": group_number,
                        "task": ranking.title,
                        "run": task_result.name,
                        "start": init,
                        "rank": rank,
                        "split": split_name,
                        "metric": metric,
                        "mean": mean,
                        "std": std,
                        "seeds": len(results["seeds"]),
                        "baseline": ranking.baseline_scores.get(metric) if split_name == "dev" else None,
                        "settings": ranking.trial_settings[results["directory"]],
                        "directory": str(results["directory"]),
                    }


def _iter_trials(ranking: TaskRanking) -> Iterator[tuple[TaskResult, str, int, Results]]:
    """Yield each fine-tuning with its run, its `task.init` and its rank among the fine-tunings that share these."""
    for task_result in ranking.results:
        for init, trials in task_result.trials.items():
            for rank, results in enumerate(trials, 1):
                yield task_result, init, rank, results


def format_score(mean: float, std: float | None) -> str:
    return f"{mean:.3f}" if std is None else f"{mean:.3f} ± {std:.3f}"


def build_pretraining_table(group: ComparableRuns, settings_by_name: dict[str, str]) -> DisplayTable:
    records = list(_iter_group_records(group))
    rows = []
    for record in records:
        row = {
            title: format_value(record[key])
            for key, (title, format_value) in _PRETRAINING_COLUMNS.items()
            if record[key] is not None
        }
        if differences := settings_by_name[record["run"]]:
            row["settings"] = differences
        rows.append(row)

    notes = []
    if unigram_loss := records[0]["unigram_loss"]:
        notes.append(f"The unigram baseline loss is {unigram_loss:.3f}.")
    notes += [result.export_note for result in group.results if result.export_note]
    if group.note:
        notes.append(group.note)
    return DisplayTable(f"Pretraining with {records[0]['objective']}", " ".join(notes), rows)


def build_validation_tables(group: ComparableRuns) -> list[DisplayTable]:
    """Return the table of every validation metric in `group`, or an empty list before the first evaluation."""
    rows = []
    for result in group.results:
        for evaluation in filter(None, [result.initial_row, result.exported_row]):
            row = {"run": result.name, "step": f"{evaluation['step']:,}"}
            for metric, value in _select_validation_metrics(evaluation).items():
                # The source of a per-source metric becomes an annotation.
                row[metric.replace("/", "\n", 1)] = f"{value:,}" if isinstance(value, int) else f"{value:,.3f}"
            rows.append(row)
    return [DisplayTable("All validation metrics", "", rows)] if rows else []


def build_task_table(ranking: TaskRanking, all_rankings: list[TaskRanking]) -> DisplayTable:
    """Format `ranking`. The note explains any other table in `all_rankings` that has the same title."""
    rows = []
    for rank, task_result in enumerate(ranking.results, 1):
        row = {"rank": str(rank)} if len(ranking.results) > 1 else {}
        rows.append(row | _format_task_row(task_result, ranking.metric))
    return DisplayTable(f"{ranking.title}: {ranking.metric}", _format_task_note(ranking, all_rankings), rows)


def _format_task_row(task_result: TaskResult, metric: str) -> dict[str, str]:
    row = {"run": task_result.name}
    for split_name in _SPLIT_NAMES:
        for init, init_label in INIT_LABELS.items():
            if score := get_split_scores(task_result.best_results.get(init, {}), split_name).get(metric):
                row[f"{split_name}, {init_label}"] = format_score(*score)
    return row


def build_metric_tables(ranking: TaskRanking) -> list[DisplayTable]:
    """Return a table for each labeled split, with every metric of every fine-tuning in `ranking`."""
    tables = []
    for split_name in _SPLIT_NAMES:
        rows = []
        for task_result, init, rank, results in _iter_trials(ranking):
            scores = get_split_scores(results, split_name)
            if not scores:
                continue
            row = {"run": task_result.get_row_name(init)}
            if (trial_count := len(task_result.trials[init])) > 1:
                row["run"] += f"\nrank {rank} of {trial_count} on dev"
            row["seeds"] = str(len(results["seeds"]))
            row |= {metric: format_score(*score) for metric, score in scores.items()}
            if settings := ranking.trial_settings[results["directory"]]:
                row["settings"] = settings
            rows.append(row)
        if split_name == "dev":
            baseline_cells = {metric: format_score(score, None) for metric, score in ranking.baseline_scores.items()}
            rows.append({"run": "trivial baseline"} | baseline_cells)
        if rows:
            tables.append(DisplayTable(f"{ranking.title}: all {split_name} metrics", "", rows))
    return tables


def _format_task_note(ranking: TaskRanking, all_rankings: list[TaskRanking]) -> str:
    notes = [f"The trivial baseline scores {ranking.baseline:.3f}."]
    if any(results["spread"] for task_result in ranking.results for results in task_result.best_results.values()):
        notes.append("± is the standard deviation over seeds.")
    if any(len(trials) > 1 for task_result in ranking.results for trials in task_result.trials.values()):
        notes.append("Where several hyperparameter settings were tried, the best on dev is shown.")
    same_title_rankings = [other for other in all_rankings if other.title == ranking.title and other is not ranking]
    if same_title_rankings:
        has_same_metric = any(other.metric == ranking.metric for other in same_title_rankings)
        reason = "different examples" if has_same_metric else "different metric"
        notes.append(f"Not ranked against the other {ranking.title} table: {reason}.")
    return " ".join(notes)


def collect_gradient_flows(comparison: Comparison) -> list[tuple[str, list[GradientFlowResult]]]:
    """Return the title and the gradient flows of pretraining and of each task, omitting those with no measurement."""
    pretraining_flows = [
        GradientFlowResult(
            result.name, result.run.summary["flow"], _format_clipped_fraction(result.rows[-1], result.settings)
        )
        for result in comparison.pretraining_results
        if result.is_finished
    ]
    stages = [("pretraining", pretraining_flows)]
    for ranking in comparison.task_rankings:
        stages.append((ranking.title, [_get_task_gradient_flow(task_result) for task_result in ranking.results]))

    measured_stages = []
    for title, flow_results in stages:
        if measured_results := [result for result in flow_results if result.flow["gradient"]]:
            measured_stages.append((title, measured_results))
    return measured_stages


def _get_task_gradient_flow(task_result: TaskResult) -> GradientFlowResult:
    init = "pretrained" if "pretrained" in task_result.best_results else "random"
    results = task_result.best_results[init]
    clipped_label = _format_clipped_fraction(results, results["settings"])
    return GradientFlowResult(task_result.name, results["flow"], clipped_label, INIT_LABELS[init])


def _format_clipped_fraction(metrics: dict[str, Any], settings: dict[str, Any]) -> str:
    if not settings["optim.clip_norm"]:
        return "off"
    return f"{metrics.get('clipped_share', 0):.0%}"


def build_gradient_flow_table(stage_title: str, flow_results: list[GradientFlowResult]) -> DisplayTable:
    rows = []
    for result in flow_results:
        gradient_norms = result.flow["gradient"]
        row = {"run": result.name}
        if result.init_label:
            row["init"] = result.init_label
        for distance in _GRADIENT_DISTANCES:
            if distance < len(gradient_norms):
                row[f"at {distance}"] = f"{gradient_norms[distance]:.0e}"
        for key, value in result.flow.items():
            if isinstance(value, float):
                row[key.replace("_", " ")] = f"{value:.2f}"
        row["clipped"] = result.clipped_label
        row["gradients"] = _classify_gradient_flow(gradient_norms)
        rows.append(row)
    return DisplayTable(f"Gradient flow after {stage_title}", "", rows)


def _classify_gradient_flow(gradient_norms: list[float]) -> str:
    """Classify the last of `gradient_norms`, which are indexed by distance, up to a distance of 100 tokens."""
    if len(gradient_norms) <= _GRADIENT_DISTANCES[0]:
        return "sequences too short"
    distance = min(len(gradient_norms) - 1, _GRADIENT_DISTANCES[-1])
    norm = gradient_norms[distance]
    if norm > _EXPLODING_THRESHOLD:
        return "exploding"
    if norm < _VANISHING_THRESHOLD:
        return "vanishing"
    if norm < _DECAYING_THRESHOLD:
        return "decaying"
    return "stable"
