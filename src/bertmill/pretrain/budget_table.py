"""The table of steps, tokens and epochs for each phase and source, which is shown before training starts."""

from dataclasses import replace
from itertools import groupby
from pathlib import Path

from rich.console import Console
from rich.table import Table

from bertmill.config.plan import Phase, build_phases
from bertmill.config.resolution import get_source_names, resolve_step_count
from bertmill.config.schema import Config
from bertmill.data.examples.budgets import CorpusSizes, validate_step_count
from bertmill.pretrain.planning import plan_run
from bertmill.runs.run import Run

_COLUMN_TITLES = ("steps", "length", "batch size", "source", "tokens", "epochs")
_MAX_TABLE_WIDTH = 200


def describe_budget(config: Config, data_directories: dict[str, Path]) -> str:
    """Return the budget table of `config`, whose data is built."""
    return _describe_plan(config, CorpusSizes.from_directories(data_directories, config), is_estimate=False)


def estimate_budget(config: Config, source_bytes: list[int]) -> str:
    """Return the budget table of `config`, from the amount of text in each entry of `corpus.path`."""
    if config.corpus.dataset:
        return "The tokens and epochs are unknown until corpus.dataset is read. `bertmill inspect` does that."
    table = _describe_plan(config, CorpusSizes.from_text_bytes(source_bytes, config), is_estimate=True)
    return f"{table}\nThese are estimates from the file sizes. `bertmill inspect` tokenizes the corpus and counts."


def format_budget_table(config: Config, sizes: CorpusSizes) -> str:
    """Return the table for `config`, whose step count and phase budgets are resolved."""
    source_names = get_source_names(config.corpus)
    history = sizes.history
    phases = [
        replace(phase, steps=phase.steps[-step_count:])
        for phase in build_phases(config)
        if (step_count := phase.count_steps_after(history.step))
    ]
    groups = [(name, list(stages)) for name, stages in groupby(phases, key=lambda phase: phase.name)]
    if len(groups) > 1:
        groups.append(("total", phases))
    table = Table("phase", box=None)
    for title in _COLUMN_TITLES:
        table.add_column(title, justify="left" if title == "source" else "right")
    for name, group in groups:
        phase_cells = [name, *_format_phase_cells(group)]
        source_rows = zip(source_names, sizes.count_tokens(group), sizes.count_epochs(group), strict=True)
        for source_name, token_count, epoch_count in source_rows:
            table.add_row(*phase_cells, source_name, _format_amount(token_count), _format_amount(epoch_count))
            phase_cells = [""] * len(phase_cells)
    console = Console(markup=False, emoji=False, highlight=False, color_system=None, width=_MAX_TABLE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    lines = [line.rstrip() for line in capture.get().splitlines()]
    if history.step:
        epochs_text = ", ".join(f"{_format_amount(count)} epochs of {name}" for name, count in history.epochs.items())
        token_text = _format_amount(history.token_count)
        lines.append(f"The parent's {history.step:,} steps add {token_text} tokens: {epochs_text}.")
    return "\n".join(lines)


def _describe_plan(config: Config, sizes: CorpusSizes, is_estimate: bool) -> str:
    config, sizes = plan_run(config, sizes)
    step_count = config.train.steps
    heading = ""
    if config.train.hours and not Run.from_config(config).exists:
        step_count += sizes.history.step
        heading = f"Under train.hours, the hardware determines the step count. For {step_count:,} steps:\n"
    # An estimate must not reject a run whose actual sizes would be valid.
    elif not is_estimate or not config.has_deferred_step_count:
        validate_step_count(config, step_count)
    return heading + format_budget_table(resolve_step_count(config, step_count), sizes)


def _format_phase_cells(phases: list[Phase]) -> list[str]:
    steps = [phases[0].steps[0], phases[-1].steps[-1]]
    lengths = [phase.seq_len for phase in phases]
    batch_sizes = [phase.batch_size for phase in phases]
    return [_format_range(values) for values in (steps, lengths, batch_sizes)]


def _format_range(values: list[int]) -> str:
    return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))


def _format_amount(amount: float) -> str:
    """Round `amount` to three significant digits, without an exponent."""
    rounded_amount = float(f"{amount:.3g}")
    return f"{rounded_amount:,.0f}" if rounded_amount >= 100 else f"{rounded_amount:.8f}".rstrip("0").rstrip(".")
