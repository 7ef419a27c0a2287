"""The models × tasks table of a comparison, with an average for each scale."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, stdev

from bertmill.data.files.writers import Row
from bertmill.report.comparison import Comparison, Results, TaskRanking, diff_trial_settings, get_split_scores
from bertmill.report.tables import DisplayTable, format_score

# These range from -1 to 1. Every other task metric, such as accuracy or F1, ranges from 0 to 1.
_CORRELATION_METRICS = frozenset({"matthews", "pearson", "spearman"})
_MIN_AVERAGED_TASK_COUNT = 2


@dataclass(frozen=True)
class SummaryCell:
    """A score of one row: the result of its best fine-tuning on one task, or an average of those."""

    mean: float
    std: float | None
    scores_by_seed: dict[int, float]
    trial_count: int = 1
    settings: str = ""  # Those in which the best fine-tuning differs from the others that were tried.


@dataclass(frozen=True)
class SummaryColumn:
    """The scores on one task, or their averages, by row name."""

    title: str
    metric: str  # For an average, the description of the scale.
    cells: dict[str, SummaryCell]


class Summary:
    """The task scores of `comparison`, with one row for each run and initialization, all on the same split."""

    def __init__(self, comparison: Comparison) -> None:
        rankings = comparison.task_rankings
        test_score_flags = {
            ranking.metric in get_split_scores(results, "test")
            for ranking in rankings
            for task_result in ranking.results
            for results in task_result.best_results.values()
        }
        self.split_name = "test" if all(test_score_flags) else "dev"
        self._has_test_scores = any(test_score_flags)
        self.settings_by_row = _collect_row_settings(comparison)

        self.task_columns = []
        columns_by_digest: dict[str, SummaryColumn] = {}
        title_counts = Counter(ranking.title for ranking in rankings)
        for group_number, ranking in enumerate(rankings, 1):
            title = ranking.title if title_counts[ranking.title] == 1 else f"{ranking.title} ({group_number})"
            column = SummaryColumn(title, ranking.metric, _build_task_cells(ranking, self.split_name))
            self.task_columns.append(column)
            # Examples that were scored with several values of `task.metric` count once in an average.
            # Among several columns of one task, those with a subsample of its training set do not count.
            settings = next(iter(ranking.results[0].best_results.values()))["settings"]
            if title_counts[ranking.title] == 1 or not settings.get("task.max_examples"):
                columns_by_digest.setdefault(ranking.digest, column)

        selected_settings = (cell.settings for column in self.task_columns for cell in column.cells.values())
        # Footnotes keep the columns narrow.
        self._footnote_marks = {
            settings: f"[{number}]" for number, settings in enumerate(dict.fromkeys(filter(None, selected_settings)), 1)
        }

        columns_by_scale = defaultdict(list)
        for column in columns_by_digest.values():
            scale = "correlations" if column.metric in _CORRELATION_METRICS else "0–1 scores"
            columns_by_scale[scale].append(column)
        self._has_several_scales = len(columns_by_scale) > 1
        self._averaged_columns = {
            scale: averaged_columns
            for scale, columns in sorted(columns_by_scale.items())
            if (averaged_columns := _select_averaged_columns(columns))
        }
        self.average_columns = [
            SummaryColumn("average", scale, _compute_averages(columns))
            for scale, columns in self._averaged_columns.items()
        ]

    def build_table(self) -> DisplayTable:
        rows = [{"run": f"{name}\n{settings}" if settings else name} for name, settings in self.settings_by_row.items()]
        headers = ["run"]
        best_cells = set()
        for column in [*self.task_columns, *self.average_columns]:
            header = f"{column.title}\n{column.metric}"
            headers.append(header)
            best_mean = max(round(cell.mean, 3) for cell in column.cells.values())
            for row_index, name in enumerate(self.settings_by_row):
                if cell := column.cells.get(name):
                    rows[row_index][header] = self._format_cell(cell)
                    if len(column.cells) > 1 and round(cell.mean, 3) == best_mean:
                        best_cells.add((row_index, header))
        return DisplayTable(f"{self.split_name.title()} scores", self._format_note(), rows, best_cells, headers)

    def iter_records(self) -> Iterator[Row]:
        """Yield the rows of summary.csv."""
        for name, settings in self.settings_by_row.items():
            record: Row = {"run": name, "settings": settings, "split": self.split_name}
            for column in [*self.task_columns, *self.average_columns]:
                cell = column.cells.get(name)
                prefix = f"{column.title}: {column.metric}"
                record |= {prefix: cell and cell.mean, f"{prefix} std": cell and cell.std}
            for scale, columns in self._averaged_columns.items():
                record[f"average: {scale} tasks"] = _join_titles(columns)
            for column in self.task_columns:
                cell = column.cells.get(name)
                record |= {
                    f"{column.title}: seeds": cell and len(cell.scores_by_seed),
                    f"{column.title}: tried": cell and cell.trial_count,
                    f"{column.title}: settings": cell and cell.settings,
                }
            yield record

    def _format_cell(self, cell: SummaryCell) -> str:
        score = format_score(cell.mean, cell.std)
        if cell.trial_count == 1:
            return score
        return f"{score}\nbest of {cell.trial_count} {self._footnote_marks.get(cell.settings, '')}".rstrip()

    def _format_note(self) -> str:
        cells = [cell for column in self.task_columns for cell in column.cells.values()]
        seed_counts = sorted({len(cell.scores_by_seed) for cell in cells})
        if seed_counts == [1]:
            notes = ["Each score is from one seed."]
        else:
            seed_range = seed_counts[0] if len(seed_counts) == 1 else f"{seed_counts[0]} to {seed_counts[-1]}"
            notes = [f"Mean ± standard deviation over {seed_range} seeds."]
        if any(cell.trial_count > 1 for cell in cells):
            notes.append("“Best of N” is the best on dev of N fine-tunings.")
            notes += [f"{mark} {settings}." for settings, mark in self._footnote_marks.items()]
        if self.split_name == "dev":
            notes.append("Dev scores are optimistic, because dev selects the epoch.")
            if self._has_test_scores:
                notes.append("Only some tasks have test scores, so those are in the tables of each task.")
        notes += [
            f"The average of the {scale} covers {_join_titles(columns)}."
            for scale, columns in self._averaged_columns.items()
        ]
        if any(len(column.cells) < len(self.settings_by_row) for column in self.average_columns):
            notes.append("A row that lacks one of those tasks has no average.")
        if self._has_several_scales:
            notes.append("Correlations, which range from -1 to 1, are not averaged with other metrics.")
        return " ".join(notes)


def _collect_row_settings(comparison: Comparison) -> dict[str, str]:
    """Map the name of each row, in the order of the runs, to the swept settings of its pretraining."""
    row_names_by_run: dict[str, set[str]] = {name: set() for name in comparison.runs}
    for ranking in comparison.task_rankings:
        for task_result in ranking.results:
            row_names_by_run[task_result.run_name].update(map(task_result.get_row_name, task_result.trials))
    return {
        row_name: comparison.swept_settings.get(run_name, "")
        for run_name, row_names in row_names_by_run.items()
        # The length sorts step 500 before step 1,000.
        for row_name in sorted(row_names, key=lambda name: (len(name), name))
    }


def _build_task_cells(ranking: TaskRanking, split_name: str) -> dict[str, SummaryCell]:
    return {
        task_result.get_row_name(init): _build_task_cell(trials, split_name, ranking.metric)
        for task_result in ranking.results
        for init, trials in task_result.trials.items()
    }


def _build_task_cell(trials: list[Results], split_name: str, metric: str) -> SummaryCell:
    """Return the cell of the first of `trials`, which has the best dev score."""
    mean, std = get_split_scores(trials[0], split_name)[metric]
    scores_by_seed = {scores["seed"]: scores[split_name][metric] for scores in trials[0]["seeds"]}
    return SummaryCell(mean, std, scores_by_seed, len(trials), diff_trial_settings(trials)[0])


def _select_averaged_columns(columns: list[SummaryColumn]) -> list[SummaryColumn]:
    """Return the subset of `columns` whose complete rows have the most cells, or an empty list if there is none.

    The candidates are the tasks that each pair of rows has in common. One that compares several rows is preferred.
    """
    row_names = dict.fromkeys(name for column in columns for name in column.cells)
    task_sets = list(
        dict.fromkeys(frozenset(i for i, column in enumerate(columns) if name in column.cells) for name in row_names)
    )
    candidates = [
        [columns[index] for index in sorted(first & second)]
        for first in task_sets
        for second in task_sets
        if len(first & second) >= _MIN_AVERAGED_TASK_COUNT
    ]

    def rank_candidate(candidate: list[SummaryColumn]) -> tuple[bool, int]:
        row_count = len(_list_complete_rows(candidate))
        return row_count > 1, row_count * len(candidate)

    return max(candidates, key=rank_candidate, default=[])


def _list_complete_rows(columns: list[SummaryColumn]) -> list[str]:
    return [name for name in columns[0].cells if all(name in column.cells for column in columns)]


def _compute_averages(columns: list[SummaryColumn]) -> dict[str, SummaryCell]:
    """Average each row that has all `columns`. The standard deviation requires the same seeds in every column."""
    averages = {}
    for name in _list_complete_rows(columns):
        cells = [column.cells[name] for column in columns]
        seeds = cells[0].scores_by_seed.keys()
        scores_by_seed = {}
        if all(cell.scores_by_seed.keys() == seeds for cell in cells):
            scores_by_seed = {seed: fmean(cell.scores_by_seed[seed] for cell in cells) for seed in seeds}
        std = stdev(scores_by_seed.values()) if len(scores_by_seed) > 1 else None
        averages[name] = SummaryCell(fmean(cell.mean for cell in cells), std, scores_by_seed)
    return averages


def _join_titles(columns: list[SummaryColumn]) -> str:
    return ", ".join(column.title for column in columns)
