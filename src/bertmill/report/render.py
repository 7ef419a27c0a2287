"""`bertmill compare`: prints the tables, and writes the report as HTML, Markdown, LaTeX, CSV and figure files."""

__lazy_modules__ = ["bertmill.report.plots"]

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape
from rich.console import Console
from rich.table import Column, Table

from bertmill.config.schema import Config
from bertmill.data.files.writers import write_rows
from bertmill.report.comparison import Comparison, find_run_directories
from bertmill.report.escaping import escape_latex, escape_markdown
from bertmill.report.plots import Plotter, RenderedFigure
from bertmill.report.summary import Summary
from bertmill.report.tables import (
    TEXT_COLUMNS,
    DisplayTable,
    build_gradient_flow_table,
    build_metric_tables,
    build_pretraining_table,
    build_task_table,
    build_validation_tables,
    collect_gradient_flows,
    iter_metric_records,
    iter_pretraining_records,
    iter_task_records,
    iter_validation_records,
)
from bertmill.runs.run import get_report_directory
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import write_atomically, write_text

logger = logging.getLogger(__name__)

# A log file has no fixed width, so its tables need not wrap at the default of 80 columns.
_LOG_FILE_WIDTH = 200
# Each of these is rendered from the template of the same name.
_DOCUMENT_NAMES = ("report.html", "report.md", "report.tex", "summary.tex")
_FIGURE_FILE_NAME = re.compile(r"(loss|sources|gradient-flow)-\d+\.(svg|pdf)")


@dataclass
class ReportBlock:
    """A table, and the detail tables and figures that follow it in the pages."""

    table: DisplayTable
    figures: "list[RenderedFigure]" = field(default_factory=list)
    detail_tables: list[DisplayTable] = field(default_factory=list)


def write_report(config: Config) -> Path:
    """Compare the runs that `compare.runs` selects, and return the report directory."""
    comparison = Comparison(find_run_directories(config))
    rankings = comparison.task_rankings
    if not rankings and not comparison.pretraining_results:
        raise UserError("The selected runs have no results yet. See `bertmill status`.")

    summary = Summary(comparison)
    summary_table = summary.build_table() if rankings else None
    is_recurrent = comparison.has_recurrent_model
    plotter = Plotter(comparison)
    pretraining_blocks = [
        ReportBlock(
            build_pretraining_table(group, comparison.differing_settings),
            plotter.plot_losses(group, number),
            build_validation_tables(group),
        )
        for number, group in enumerate(comparison.pretraining_groups, 1)
    ]
    task_blocks = [
        ReportBlock(build_task_table(ranking, rankings), detail_tables=build_metric_tables(ranking))
        for ranking in rankings
    ]
    gradient_flow_blocks = [
        ReportBlock(
            build_gradient_flow_table(stage_title, flow_results),
            [plotter.plot_gradient_flows(flow_results, f"gradient-flow-{number}", has_pdf=is_recurrent)],
        )
        for number, (stage_title, flow_results) in enumerate(collect_gradient_flows(comparison), 1)
    ]
    prominent_flow_blocks = gradient_flow_blocks if is_recurrent else []

    for block in [*pretraining_blocks, *task_blocks, *prominent_flow_blocks[:1]]:
        _print_table(block.table)
    # With one task, the summary would repeat that task's table.
    if summary_table and len(rankings) > 1:
        _print_table(summary_table)
    unfinished_names = comparison.unfinished_names
    if unfinished_names:
        logger.warning(f"Not finished, and omitted from the report: {', '.join(unfinished_names)}.")

    report_directory = get_report_directory(config)
    report_directory.mkdir(parents=True, exist_ok=True)
    write_rows(report_directory / "pretraining.csv", iter_pretraining_records(comparison))
    write_rows(report_directory / "validation.csv", iter_validation_records(comparison))
    write_rows(report_directory / "tasks.csv", iter_task_records(comparison))
    write_rows(report_directory / "metrics.csv", iter_metric_records(comparison))
    write_rows(report_directory / "summary.csv", summary.iter_records())
    figures = [figure for block in [*pretraining_blocks, *prominent_flow_blocks] for figure in block.figures]
    _write_figures(report_directory / "figures", figures)
    environment = _create_template_environment()
    for file_name in _DOCUMENT_NAMES:
        text = environment.get_template(f"{file_name}.j2").render(
            summary_table=summary_table,
            pretraining_blocks=pretraining_blocks,
            task_blocks=task_blocks,
            gradient_flow_blocks=gradient_flow_blocks,
            has_recurrent_model=is_recurrent,
            runs=comparison.runs,
            unfinished_names=unfinished_names,
        )
        write_text(report_directory / file_name, text)
    return report_directory


def _create_template_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("bertmill.report"),
        autoescape=select_autoescape(["html.j2"]),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"latex": escape_latex, "markdown": escape_markdown}
    environment.globals["text_columns"] = TEXT_COLUMNS
    return environment


def _write_figures(figure_directory: Path, figures: "list[RenderedFigure]") -> None:
    """Write the files of `figures`, in place of those of an earlier report."""
    figure_directory.mkdir(exist_ok=True)
    for path in figure_directory.iterdir():
        if _FIGURE_FILE_NAME.fullmatch(path.name):
            path.unlink(missing_ok=True)
    for figure in figures:
        for suffix, content in figure.contents.items():
            with write_atomically(figure_directory / f"{figure.name}.{suffix}") as temporary_path:
                temporary_path.write_bytes(content)


def _print_table(table: DisplayTable) -> None:
    titles = table.columns
    columns = [Column(title, justify="left" if title in TEXT_COLUMNS else "right", overflow="fold") for title in titles]
    rich_table = Table(*columns, box=None)
    for row in table.rows:
        rich_table.add_row(*(row.get(title, "") for title in titles))

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_FILE_WIDTH
    console.print(table.title, style="bold")
    console.print(rich_table)
    if table.note:
        console.print(table.note)
    console.print()
