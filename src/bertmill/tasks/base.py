"""The `Task` and `Predictor` interfaces, and the helpers that their implementations share.

To add a task, subclass `Task`, register it in `TASKS` in config/registry.py, and add a YAML file to conf/task.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from bertmill.config.registry import TASKS
from bertmill.config.schema import TaskConfig
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.files.writers import Row
from bertmill.models.packing import PackedBatch
from bertmill.models.static_shapes import pad_rows
from bertmill.tasks.columns import ColumnAliases, Columns
from bertmill.tasks.features import InputBuilder, InputFeatures
from bertmill.tasks.table import Table

Metrics = dict[str, float]
_MAX_DISPLAYED_LABELS = 20
# Tokenization needs about 100 bytes of memory per character.
_MAX_TEXT_CHARACTERS = 5_000_000


class Example(NamedTuple):
    """One row of task data, before tokenization."""

    row: int  # The number of the line or record at which the example starts.
    text: Any  # A string, or a list of words.
    text_pair: str | None = None
    label: Any = None
    id: Any = None
    group_key: Any = None  # Examples with the same key stay in the same split when the dev set is held out.


class Predictor(Protocol):
    """The interface that `bertmill predict` requires. `Task` documents the methods."""

    name: ClassVar[str]
    column_aliases: ClassVar[ColumnAliases]
    is_pooled: ClassVar[bool]  # True if the model has one output per sequence, False if one per selected token.

    def parse_example(
        self, example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]
    ) -> Example: ...

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]: ...

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row: ...


@dataclass
class Task(ABC):
    """A downstream task. Its fields are derived from the training examples, and are stored with the model."""

    name: ClassVar[str]
    digest_name: ClassVar[str]  # Hashed into the names of fine-tuning directories, so it must never change.
    head_type: ClassVar[str]  # The suffix of the model class in transformers, such as "TokenClassification".
    problem_type: ClassVar[str | None] = None  # The value of `problem_type` in config.json.
    column_aliases: ClassVar[ColumnAliases]
    is_pooled: ClassVar[bool]

    labels: list[str]  # One label for each output of the head (`id2label` in transformers).

    @classmethod
    def convert_table(cls, table: Table, task_config: TaskConfig, train_labels: Sequence[str]) -> Table:
        """Return `table` with its labels in one column that `parse_example` accepts, if that takes a view of all rows.

        `train_labels` are the class names that the training data declares, if `table` is another split.
        """
        return table

    @staticmethod
    @abstractmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        """Return `example` with its raw cells converted to this task's text and label types.

        Raise ValueError if a cell is invalid.
        """

    @staticmethod  # noqa: B027
    def validate_label_cells(label_cells: Collection[str]) -> None:
        """Raise ValueError if `label_cells`, the distinct unparsed labels of one file, could be misread."""

    @classmethod
    @abstractmethod
    def from_examples(cls, train_examples: Sequence[Example], declared_labels: Sequence[str]) -> Self:
        """Derive the task's fields from `train_examples`. `declared_labels` are the dataset's class names, if any."""

    @classmethod
    def from_dict(cls, labels: list[str], state: dict[str, Any]) -> Self:
        """Restore a task from `state`, the output of `to_dict`. A third-party model has none of its keys."""
        return cls(labels)

    def to_dict(self) -> dict[str, Any]:
        """Return the state other than `labels`, as it is stored in a task model's config.json."""
        return {}

    def format_for_digest(self) -> str:
        """Return the text that represents this task in the digest of its data."""
        state = {"labels": self.labels} | self.to_dict()
        arguments = ", ".join(f"{key}={value!r}" for key, value in state.items())
        return f"{self.digest_name}({arguments})"

    def format_label_for_digest(self, label: Any) -> str:
        """Return the text that represents an example's `label` in the digest of the data."""
        return repr(label)

    def normalize_labels(self, examples: list[Example], counters: Counter[str]) -> list[Example]:
        """Return `examples` with their labels spelled as in `self.labels`."""
        return examples

    def describe_labels(self) -> str:
        """Return a summary of the training labels for the log, or an empty string if there is nothing to report."""
        displayed_labels = self.labels[:_MAX_DISPLAYED_LABELS]
        if len(self.labels) > _MAX_DISPLAYED_LABELS:
            displayed_labels.append("…")
        return f"{len(self.labels)} labels: {', '.join(displayed_labels)}"

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]:
        """Tokenize `examples`, and return one or more consecutive sequences for each."""
        return build_truncated_features(examples, input_builder, counters)

    @cached_property
    def label2id(self) -> dict[str, int]:
        return {label: label_id for label_id, label in enumerate(self.labels)}

    @abstractmethod
    def build_targets(
        self, example: Example, features: list[InputFeatures], counters: Counter[str]
    ) -> list[np.ndarray] | None:
        """Return the targets of each sequence in `features`, or None if `example` cannot be used for training."""

    @abstractmethod
    def compute_loss(self, outputs: Tensor, targets: Tensor, batch: PackedBatch) -> Tensor:
        """Return the loss of `outputs`, summed over `targets`. It must not read a tensor's value on the host."""

    def pad_targets(self, targets: Tensor, batch: PackedBatch) -> Tensor:
        """Extend `targets` to the static `batch`, with values that `compute_loss` ignores."""
        return pad_rows(targets, len(batch.cls_indices if self.is_pooled else batch.output_indices), IGNORE_INDEX)

    @abstractmethod
    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        """Return the prediction for `example`. `outputs` has one array for each sequence in `features`."""

    @abstractmethod
    def compute_metrics(self, predictions: Sequence[Row], examples: Sequence[Example]) -> Metrics:
        """Score `predictions` against the labels of `examples`. By default, the first metric selects the best epoch."""

    @abstractmethod
    def predict_baseline(self, train_examples: Sequence[Example], examples: Sequence[Example]) -> list[Row]:
        """Return the predictions for `examples` of a trivial baseline that is fitted to `train_examples`."""

    def prepare_export(self, head_parameters: dict[str, Tensor]) -> Self:
        """Fold any postprocessing that transformers would not apply into `head_parameters`, in place.

        Return the task that matches the modified `weight` and `bias`.
        """
        return self


def get_task_class(name: str) -> type[Task]:
    return resolve_name(TASKS[name].task)


def build_truncated_features(
    examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
) -> list[InputFeatures]:
    """Return one sequence for each of `examples`, truncated to the `max_length` of `input_builder`."""
    texts = [example.text for example in examples]
    text_pairs = [example.text_pair for example in examples]
    return input_builder.encode_truncated(texts, text_pairs, counters)


def parse_text(cell: Any) -> str:
    """Return `cell` as a string that is valid UTF-8. Raise ValueError if it is not a scalar, or is too long."""
    if cell is None:
        return ""
    if isinstance(cell, list | dict | bytes):
        raise ValueError(f"expected a string, got {str(cell)[:60]}. Set task.text to the text column.")
    if isinstance(cell, str) and len(cell) >= _MAX_TEXT_CHARACTERS:
        raise ValueError(
            f"a text must be under {_MAX_TEXT_CHARACTERS:,} characters, got {len(cell):,}. Shorten or split it."
        )
    # JSON can contain an unpaired surrogate, such as half of an emoji.
    return str(cell).encode(errors="replace").decode()


def normalize_texts(example: Example, columns: Columns) -> Example:
    """Return `example` with its text, and its text pair if `columns` has one, as stripped strings.

    A text pair that is a list of strings, such as keywords, is joined with commas.
    """
    pair_cell = example.text_pair
    if isinstance(pair_cell, list) and all(isinstance(item, str) for item in pair_cell):
        pair_cell = ", ".join(pair_cell)
    text_pair = parse_text(pair_cell).strip() if columns.text_pair else None
    return example._replace(text=parse_text(example.text).strip(), text_pair=text_pair)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of `logits` over the last axis, in float64."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True), dtype=np.float64)
    return exponentials / exponentials.sum(axis=-1, keepdims=True)
