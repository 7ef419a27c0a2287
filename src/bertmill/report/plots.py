"""The figures of a comparison, as SVG and PDF."""

import io
import logging
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import EngFormatter, MaxNLocator

from bertmill.report.comparison import ComparableRuns, Comparison, PretrainingResult
from bertmill.report.escaping import replace_control_characters
from bertmill.report.tables import GradientFlowResult

logger = logging.getLogger(__name__)

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "bertmill",
    # Publishers reject the default Type 3 fonts.
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.titlesize": 10,
    # A fixed position saves a layout pass.
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}
# matplotlib's own font has no Chinese, Japanese or Korean glyphs, so any of these that is installed is a fallback.
# The TrueType fonts come first, because matplotlib embeds the others with a font type that PDF readers warn about.
_CJK_FONTS = (
    "WenQuanYi Micro Hei",
    "Microsoft YaHei",
    "Arial Unicode MS",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "Hiragino Sans GB",
)
# The first seven are from the colorblind-safe Okabe-Ito palette.
_COLORS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#000000",
    "#56b4e9",
    "#e69f00",
    "#882255",
    "#999933",
    "#777777",
)
_LINE_STYLES = ("-", "--", "-.")

# The layout, in inches. It is fixed, because a layout engine doubles the time that a figure takes.
_FIGURE_WIDTH = 9.0
_PANEL_HEIGHT = 2.1
_LEFT_MARGIN = 0.75
_RIGHT_MARGIN = 0.2
_TITLE_HEIGHT = 0.35
_X_LABEL_HEIGHT = 0.55
_X_LABEL_OFFSET = 0.28
_Y_LABEL_OFFSET = 0.55
_LEGEND_LINE_HEIGHT = 0.19
_MAX_PANELS_PER_ROW = 3
_LEGEND_LINE_LENGTH = 110

_MAX_TRAINING_POINTS = 400
_MAX_MARKED_POINTS = 15
# The limits of the y axis. A gradient norm outside them has already vanished or exploded.
_MIN_GRADIENT_NORM = 1e-16
_MAX_GRADIENT_NORM = 1e16


@dataclass(frozen=True)
class RenderedFigure:
    """The contents of a figure's files, by suffix."""

    name: str  # The stem of the file names.
    contents: dict[str, bytes]

    @property
    def svg_element(self) -> str:
        """The `<svg>` element without the XML prolog. matplotlib has escaped its text."""
        document = self.contents["svg"].decode()
        return document[document.index("<svg") :]


class Plotter:
    """Draws the figures of `comparison`, in all of which a run has the same color and line style."""

    def __init__(self, comparison: Comparison) -> None:
        self._swept_settings = comparison.swept_settings
        self._line_styles: dict[str, dict[str, Any]] = {
            name: {"color": color, "linestyle": line_style}
            for name, (line_style, color) in zip(comparison.runs, cycle(product(_LINE_STYLES, _COLORS)))
        }
        for ranking in comparison.task_rankings:
            for result in ranking.results:
                # A frozen encoder or a checkpoint is a separate curve, with the color of its run.
                variant_style = {} if result.name == result.run_name else {"linestyle": (0, (5, 1, 1, 1, 1, 1))}
                self._line_styles.setdefault(result.name, self._line_styles[result.run_name] | variant_style)

    def plot_losses(self, group: ComparableRuns, group_number: int) -> list[RenderedFigure]:
        """Return the figure of the training and validation losses and, if there are several sources, that of theirs."""
        results = [result for result in group.results if result.rows]
        if not results:
            return []
        with _use_style():
            figures = [_render_figure(f"loss-{group_number}", self._draw_losses(results))]
            # The runs of a group have the same objective, and so the same `loss_key`.
            source_prefix = f"{results[0].loss_key}/"
            keys = dict.fromkeys(key for result in results for key in result.exported_row)
            if source_keys := [key for key in keys if key.startswith(source_prefix)]:
                figures.append(_render_figure(f"sources-{group_number}", self._draw_sources(results, source_keys)))
        return figures

    def _draw_losses(self, results: list[PretrainingResult]) -> Figure:
        figure, panels = self._create_figure(3, [result.name for result in results])
        training_axes, token_axes, time_axes = panels
        time_axes.sharey(token_axes)
        for result in results:
            points = np.array([(row["tokens"], row.get(result.training_loss_key, np.nan)) for row in result.rows])
            bins = np.array_split(points, min(len(points), _MAX_TRAINING_POINTS))
            self._draw_curve(training_axes, result.name, [bin_points.mean(axis=0) for bin_points in bins])
            self._draw_validation_curve(token_axes, result, "tokens", result.loss_key)
            self._draw_validation_curve(time_axes, result, "seconds", result.loss_key)
        _label_loss_panel(training_axes, "training", "tokens")
        _label_loss_panel(token_axes, "validation", "tokens")
        _label_loss_panel(time_axes, "validation", "training time (seconds)")
        training_axes.set_ylabel("loss")
        return figure

    def _draw_sources(self, results: list[PretrainingResult], source_keys: list[str]) -> Figure:
        figure, panels = self._create_figure(len(source_keys), [result.name for result in results])
        for axes, key in zip(panels, source_keys, strict=True):
            for result in results:
                self._draw_validation_curve(axes, result, "tokens", key)
            _label_loss_panel(axes, key.split("/", 2)[2], "tokens")
        for axes in panels[::_MAX_PANELS_PER_ROW]:
            axes.set_ylabel("validation loss")
        return figure

    def _draw_validation_curve(self, axes: Axes, result: PretrainingResult, x_key: str, loss_key: str) -> None:
        rows = [result.initial_row, *result.evaluation_rows]
        self._draw_curve(axes, result.name, [(row[x_key], row[loss_key]) for row in rows if loss_key in row])

    def _draw_curve(self, axes: Axes, name: str, points: Sequence[Any]) -> None:
        marker = "o" if len(points) <= _MAX_MARKED_POINTS else ""
        axes.plot(*np.reshape(points, (-1, 2)).T, marker=marker, markersize=3, **self._line_styles[name])

    def plot_gradient_flows(self, flow_results: list[GradientFlowResult], name: str, has_pdf: bool) -> RenderedFigure:
        """Plot the relative gradient norm against distance, and for an LSTM the decay of its mean forget gate."""
        with _use_style():
            figure, [axes] = self._create_figure(1, [result.name for result in flow_results])
            for result in flow_results:
                gradient_norms = result.flow["gradient"]
                axes.semilogy(range(1, len(gradient_norms)), gradient_norms[1:], **self._line_styles[result.name])
            # The limits are read here so that the forget gate curves do not extend them.
            lower_limit, upper_limit = axes.get_ylim()
            for result in flow_results:
                if forget_gate := result.flow["forget_gate"]:
                    exponents = np.arange(len(result.flow["gradient"]) - 1)
                    color = self._line_styles[result.name]["color"]
                    axes.semilogy(exponents + 1, forget_gate**exponents, ":", color=color)
            if any(result.flow["forget_gate"] for result in flow_results):
                axes.set_title("dotted: the decay at the mean forget gate", loc="right", fontsize="small")
            axes.axhline(1, color="gray", linewidth=0.8)
            axes.set(xlabel="distance (tokens)", ylabel="relative gradient norm", xlim=(0, None))
            axes.set_ylim(max(lower_limit, _MIN_GRADIENT_NORM), min(max(upper_limit, 10), _MAX_GRADIENT_NORM))
            axes.minorticks_off()
            axes.yaxis.set_major_formatter("{x:.0e}")
            return _render_figure(name, figure, has_pdf)

    def _create_figure(self, panel_count: int, names: list[str]) -> tuple[Figure, list[Axes]]:
        """Return a figure and its panels, below which a legend has each of `names` with its swept settings."""
        labels = [self._format_label(name) for name in names]
        legend_column_count = max(_LEGEND_LINE_LENGTH // (max(map(len, labels)) + 10), 1)
        legend_line_count = math.ceil(sum(label.count("\n") + 1 for label in labels) / legend_column_count)
        legend_height = legend_line_count * _LEGEND_LINE_HEIGHT + 0.1
        row_count = math.ceil(panel_count / _MAX_PANELS_PER_ROW)
        height = row_count * (_TITLE_HEIGHT + _PANEL_HEIGHT + _X_LABEL_HEIGHT) + legend_height

        figure = Figure((_FIGURE_WIDTH, height))
        grid = figure.add_gridspec(
            row_count,
            min(panel_count, _MAX_PANELS_PER_ROW),
            left=_LEFT_MARGIN / _FIGURE_WIDTH,
            right=1 - _RIGHT_MARGIN / _FIGURE_WIDTH,
            top=1 - _TITLE_HEIGHT / height,
            bottom=(legend_height + _X_LABEL_HEIGHT) / height,
            hspace=(_TITLE_HEIGHT + _X_LABEL_HEIGHT) / _PANEL_HEIGHT,
            wspace=0.22,
        )
        legend = figure.legend(
            [Line2D([], [], **self._line_styles[name]) for name in names],
            [""] * len(names),
            loc="upper center",
            bbox_to_anchor=(0.5, (legend_height + 0.05) / height),
            ncols=legend_column_count,
            frameon=False,
        )
        # Older versions of `legend` omit a label that starts with an underscore.
        for text, label in zip(legend.get_texts(), labels, strict=True):
            _set_literal_text(text, label)
        panels = [figure.add_subplot(grid[index]) for index in range(panel_count)]
        for axes in panels:
            # Fixed positions save measuring the tick labels.
            axes.xaxis.set_label_coords(0.5, -_X_LABEL_OFFSET / _PANEL_HEIGHT)
            axes.yaxis.set_label_coords(-_Y_LABEL_OFFSET / (axes.get_position().width * _FIGURE_WIDTH), 0.5)
        return figure, panels

    def _format_label(self, name: str) -> str:
        settings = self._swept_settings.get(name)
        label = replace_control_characters(f"{name}: {settings}" if settings else name)
        return textwrap.fill(label, _LEGEND_LINE_LENGTH, break_on_hyphens=False)


def _label_loss_panel(axes: Axes, title: str, x_label: str) -> None:
    _set_literal_text(axes.title, replace_control_characters(title))
    axes.set(xlabel=x_label, xlim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if x_label == "tokens":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _set_literal_text(text: Text, content: str) -> None:
    """Set `content` without parsing `$…$` as mathtext."""
    text.set(text=content, parse_math=False)


@contextmanager
def _use_style() -> Iterator[None]:
    """Apply the report's style and ignore the user's, whose `text.usetex` would pass the labels to LaTeX."""
    installed_fonts = set(get_font_names())
    fonts = ["DejaVu Sans", *(font for font in _CJK_FONTS if font in installed_fonts), "sans-serif"]
    with style.context(["default", _STYLE | {"font.family": fonts}]):
        yield


def _render_figure(name: str, figure: Figure, has_pdf: bool = True) -> RenderedFigure:
    metadata_by_format = {"svg": dict.fromkeys(["Creator", "Date", "Format", "Type"])}
    if has_pdf:
        metadata_by_format["pdf"] = {"CreationDate": None}
    contents = {}
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        for file_format, metadata in metadata_by_format.items():
            buffer = io.BytesIO()
            figure.savefig(buffer, format=file_format, metadata=metadata)
            contents[file_format] = buffer.getvalue()
    # An SVG stores text, for which the viewer selects the fonts.
    if has_pdf and any("missing from" in str(warning.message) for warning in caught_warnings):
        logger.warning(f"{name}.pdf has characters that its fonts lack. For CJK text, install WenQuanYi Micro Hei.")
    return RenderedFigure(name, contents)
