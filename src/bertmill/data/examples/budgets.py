"""Converts between steps, tokens and epochs, from the sizes of the sources."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from bertmill.config.plan import Phase, build_phases
from bertmill.config.resolution import get_source_names
from bertmill.config.schema import MAX_STEP_COUNT, Config
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import MANIFEST, read_json

# These give the sizes of a corpus that is not tokenized yet.
_ESTIMATED_BYTES_PER_TOKEN = 4
_ESTIMATED_FILL_FRACTION = 0.75
_NPY_HEADER_BYTES = 128
_RELATIVE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class History:
    """What the parent of a branch had read after `step`. It counts toward the branch's budget."""

    step: int = 0
    token_count: float = 0.0
    epochs: dict[str, float] = field(default_factory=dict)  # It is empty, or has each source of the branch in order.

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> Self:
        return cls(stored["step"], stored["tokens"], stored["epochs"]) if stored else cls()

    def to_dict(self) -> dict[str, Any]:
        return {"step": self.step, "tokens": self.token_count, "epochs": self.epochs}


@dataclass(frozen=True)
class CorpusSizes:
    """The training split of each source, at each sequence length. All arrays have the shape [sources]."""

    example_counts: dict[int, np.ndarray]
    token_counts: dict[int, np.ndarray]  # These include the special tokens.
    history: History = field(default_factory=History)

    @classmethod
    def from_directories(cls, directories: dict[str, Path], config: Config) -> Self:
        """Read the sizes from the manifests of the token store and the window indexes."""
        source_count = len(get_source_names(config.corpus))
        manifest = read_json(directories["tokens"] / MANIFEST)
        shard_sources = manifest["counts"]["train"]["shard_sources"]
        shard_bytes = [
            manifest["files"][f"train/{index:06d}.tokens.npy"] - _NPY_HEADER_BYTES
            for index in range(len(shard_sources))
        ]
        source_bytes = np.bincount(shard_sources, shard_bytes, source_count)
        text_token_counts = manifest["counts"]["train"]["tokens"] * source_bytes / source_bytes.sum()
        sizes = cls({}, {})
        for index_name, seq_len in config.index_lengths.items():
            counts = read_json(directories[index_name] / MANIFEST)["counts"]["train"]
            example_counts = np.bincount(shard_sources, counts["examples_by_shard"], source_count)
            # Every example has [CLS] and a final [SEP], and a pair has separators between its segments.
            separator_count = counts.get("pair_separator_count", 1) * counts["pairs"]
            special_token_count = 2 + separator_count / counts["examples"]
            sizes.example_counts[seq_len] = example_counts
            sizes.token_counts[seq_len] = text_token_counts + special_token_count * example_counts
        return sizes

    @classmethod
    def from_text_bytes(cls, source_bytes: Sequence[int], config: Config) -> Self:
        """Estimate the sizes from the amount of text, on the assumption that the documents are long."""
        token_counts = np.maximum(source_bytes, 1) / _ESTIMATED_BYTES_PER_TOKEN
        lengths = config.index_lengths.values()
        example_counts = {seq_len: token_counts / (_ESTIMATED_FILL_FRACTION * seq_len) for seq_len in lengths}
        return cls(example_counts, dict.fromkeys(lengths, token_counts))

    def count_epochs(self, phases: Sequence[Phase]) -> np.ndarray:
        """Return how often `phases` read each source, after the steps of `history`."""
        return np.sum([self._count_phase_epochs(phase) for phase in phases], axis=0)

    def count_tokens(self, phases: Sequence[Phase]) -> np.ndarray:
        """Return the expected number of tokens that `phases` read from each source, after those steps."""
        return np.sum([self._count_phase_epochs(phase) * self.token_counts[phase.seq_len] for phase in phases], axis=0)

    def count_total_epochs(self, phases: Sequence[Phase]) -> np.ndarray:
        return self.count_epochs(phases) + (list(self.history.epochs.values()) or 0)

    def count_total_tokens(self, phases: Sequence[Phase]) -> float:
        return float(self.count_tokens(phases).sum()) + self.history.token_count

    def _count_phase_epochs(self, phase: Phase) -> np.ndarray:
        example_counts = self.example_counts[phase.seq_len]
        weights = np.array(phase.weights) if phase.weights else example_counts
        sampled_counts = phase.count_steps_after(self.history.step) * phase.batch_size * weights / weights.sum()
        return np.divide(sampled_counts, example_counts, out=np.zeros(len(weights)), where=example_counts > 0)


def find_step_count(compute_cost: Callable[[int], float], budget: float) -> int:
    """Return the greatest step count whose cost is within `budget`, or 0. `compute_cost` must not decrease."""
    return bisect_right(range(1, MAX_STEP_COUNT + 1), budget * (1 + _RELATIVE_TOLERANCE), key=compute_cost)


def build_phases_for(config: Config, step_count: int) -> list[Phase]:
    return build_phases(replace(config, train=replace(config.train, steps=step_count)))


def resolve_phase_budgets(config: Config, sizes: CorpusSizes) -> Config:
    """Return `config` with the `steps` of each phase that has a budget in tokens or epochs."""
    entries = [dict(entry) for entry in config.phases]
    for entry in entries:
        if "steps" not in entry and ("tokens" in entry or "epochs" in entry):
            entry["steps"] = _count_phase_steps(config, sizes, entry)
    config = replace(config, phases=entries)
    return replace(config, train=replace(config.train, steps=config.phase_step_count or config.train.steps))


def plan_step_count(config: Config, sizes: CorpusSizes) -> int:
    """Return the step count of `config`, whose phase budgets are resolved and which has no `train.hours`."""
    train = config.train
    step_count = train.steps
    if train.tokens or train.epochs:
        step_count = _fit_data_budget(lambda count: build_phases_for(config, count), sizes, train.tokens, train.epochs)
    return limit_step_count(config, sizes, step_count)


def limit_step_count(config: Config, sizes: CorpusSizes, step_count: int) -> int:
    """Return `step_count`, lowered so that no source is repeated for more than train.max_epochs."""
    max_epochs = config.train.max_epochs
    if not max_epochs:
        return step_count
    return min(step_count, _fit_data_budget(lambda count: build_phases_for(config, count), sizes, None, max_epochs))


def validate_step_count(config: Config, step_count: int) -> None:
    """Raise UserError if `step_count` steps are too few for the warmup or the phases of `config`."""
    train = config.train
    budgets = {name: getattr(train, name) for name in ("hours", "tokens", "epochs", "max_epochs")}
    budget_text = " and ".join(f"train.{name}={value:g}" for name, value in budgets.items() if value)
    limit_text = f"the {step_count:,} steps " + (f"that {budget_text} allows" if budget_text else "of the run")
    warmup_steps = config.optim.warmup_steps or 0
    if warmup_steps > step_count and not config.has_stable_start:
        raise UserError(f"optim.warmup_steps={warmup_steps} exceeds {limit_text}. Lower it, or raise the budget.")
    phase_step_count = build_phases_for(config, step_count)[-1].steps[-1]
    if phase_step_count > step_count:
        raise UserError(
            f"The phases with a budget take {phase_step_count:,} steps, which exceeds {limit_text}. Shorten them, or "
            "raise the budget."
        )


def _count_phase_steps(config: Config, sizes: CorpusSizes, entry: dict) -> int:
    def build_own_phases(step_count: int) -> list[Phase]:
        phases = build_phases(replace(config, phases=[other | {"steps": step_count} for other in config.phases]))
        return [phase for phase in phases if phase.name == entry["name"]]

    return _fit_data_budget(build_own_phases, sizes, entry.get("tokens"), entry.get("epochs"))


def _fit_data_budget(
    build: Callable[[int], list[Phase]], sizes: CorpusSizes, token_count: float | None, epoch_count: float | None
) -> int:
    """Return the step count, at least 1, for `token_count` or for `epoch_count` of the most repeated source."""
    if token_count:
        return max(find_step_count(lambda step_count: sizes.count_total_tokens(build(step_count)), token_count), 1)
    assert epoch_count
    return max(find_step_count(lambda step_count: sizes.count_total_epochs(build(step_count)).max(), epoch_count), 1)
