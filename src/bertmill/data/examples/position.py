"""The data position: how far a run has read each source, as a pure function of its phases and the step.

Each sequence length has its own stream of examples. A stream mixes stores, which are either single sources or, without
weights, all sources together. When the mix changes, a store that was used before continues where it stopped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bertmill.config.plan import Phase

Mix = tuple[tuple[str, float], ...]  # The name and the positive weight of each store.


def iter_store_counts(weights: Sequence[float], example_counts: np.ndarray) -> Iterator[np.ndarray]:
    """Yield for each store how many of the first `example_counts` examples of a mix it supplies.

    Each store in turn takes its fraction of the examples that no earlier store has taken, evenly spaced.
    """
    for index, weight in enumerate(weights):
        store_counts = (example_counts * (weight / sum(weights[index:]))).astype(np.int64)
        example_counts = example_counts - store_counts
        yield store_counts


@dataclass(frozen=True)
class StreamPosition:
    example_index: int = 0  # The index of the next example.
    mix: Mix = ()
    mix_start: int = 0  # The index of the first example of `mix`.
    # The number of examples that each store had supplied at `mix_start`. The order of first use selects their seeds.
    store_offsets: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        mix = tuple((name, weight) for name, weight in stored["mix"])
        return cls(stored["example_index"], mix, stored["mix_start"], dict(stored["store_offsets"]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "example_index": self.example_index,
            "mix": self.mix,
            "mix_start": self.mix_start,
            "store_offsets": list(self.store_offsets.items()),
        }

    def advance(self, example_count: int) -> Self:
        return replace(self, example_index=self.example_index + example_count)

    def switch_mix(self, mix: Mix) -> Self:
        if mix == self.mix:
            return self
        offsets = dict(self.store_offsets)
        example_counts = np.array([self.example_index - self.mix_start])
        store_counts = iter_store_counts([weight for _, weight in self.mix], example_counts)
        for (name, _), [store_count] in zip(self.mix, store_counts, strict=True):
            offsets[name] += int(store_count)
        for name, _ in mix:
            offsets.setdefault(name, 0)
        return replace(self, mix=mix, mix_start=self.example_index, store_offsets=offsets)


@dataclass(frozen=True)
class DataPosition:
    """The position of each stream, by sequence length, after `step` steps."""

    step: int = 0
    streams: dict[int, StreamPosition] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> Self:
        """Restore the output of `to_dict`. None is the position before the first step."""
        if stored is None:
            return cls()
        return cls(
            stored["step"], {int(key): StreamPosition.from_dict(item) for key, item in stored["streams"].items()}
        )

    def to_dict(self) -> dict[str, Any]:
        return {"step": self.step, "streams": {str(key): stream.to_dict() for key, stream in self.streams.items()}}

    def enter_phase(self, phase: Phase, source_names: Sequence[str]) -> StreamPosition:
        """Return the position of the stream of `phase`, with the mix of that phase."""
        stream = self.streams.get(phase.seq_len, StreamPosition())
        return stream.switch_mix(build_mix(phase.weights, source_names))

    def skip_batches(self, batch_count: int, phase: Phase, source_names: Sequence[str]) -> Self:
        """Return the position after `batch_count` batches of `phase`, at the same step."""
        stream = self.enter_phase(phase, source_names).advance(batch_count * phase.batch_size)
        return replace(self, streams=self.streams | {phase.seq_len: stream})

    def advance_to(self, step: int, phases: Sequence[Phase], source_names: Sequence[str]) -> Self:
        """Return the position after `step`, which must not precede this position."""
        position = self
        for phase in phases:
            last_step = min(step, phase.steps[-1])
            if last_step > position.step:
                position = position.skip_batches(last_step - position.step, phase, source_names)
                position = replace(position, step=last_step)
        return position


def build_mix(weights: Sequence[float], source_names: Sequence[str]) -> Mix:
    if not weights or len(source_names) == 1:
        return (("+".join(source_names), 1.0),)
    return tuple((name, weight) for name, weight in zip(source_names, weights, strict=True) if weight)
