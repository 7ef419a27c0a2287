"""Sequence classification: one class for each text or text pair."""

# torchmetrics is slow to import, and prediction does not need it.
__lazy_modules__ = ["torchmetrics.functional.classification"]

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import multiclass_f1_score, multiclass_matthews_corrcoef

from bertmill.data.files.delimited import is_number
from bertmill.data.files.header import MISSING_VALUE_MARKERS
from bertmill.data.files.writers import Row
from bertmill.models.packing import PackedBatch
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, Metrics, Task, normalize_texts, softmax
from bertmill.tasks.columns import SENTENCE_COLUMNS, ColumnAliases, Columns
from bertmill.tasks.features import InputFeatures
from bertmill.tasks.labels import LabelNormalizer, parse_label, reject_merged_numbers, reject_multiple_labels

_LABEL_COLUMNS = (
    "label",
    "gold_label",
    "labels",
    "category",
    "class",
    "target",
    "sentiment",
    "intent",
    "is_duplicate",
    "quality",
    "标签",
    "类别",
    "分类",
)
# SNLI marks a row without a gold label with "-" or -1. A marker is rarer than this fraction of the rows.
_MAX_MARKER_FRACTION = 0.05
# This applies instead if the marker could belong to a scale, such as -1, 0 and 1.
_MAX_SCALE_MARKER_FRACTION = 0.005
# If more than this fraction of the labels are numbers, all of them must be.
_NUMERIC_LABEL_THRESHOLD = 0.95
# More numeric labels than this, with a non-integer among them, are continuous values rather than a rating scale.
_MAX_RATING_LEVELS = 11


@dataclass
class ClassificationTask(Task):
    name = "classify"
    digest_name = "Classify"
    head_type = "SequenceClassification"
    problem_type = "single_label_classification"
    is_pooled = True
    column_aliases = ColumnAliases(SENTENCE_COLUMNS, _LABEL_COLUMNS)

    @staticmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        return normalize_texts(example, columns)._replace(label=parse_label(example.label))

    @staticmethod
    def validate_label_cells(label_cells: Collection[str]) -> None:
        reject_merged_numbers(label_cells)
        reject_multiple_labels(label_cells)

    @classmethod
    def from_examples(cls, train_examples: Sequence[Example], declared_labels: Sequence[str]) -> Self:
        examples = _drop_missing_numeric_labels(_drop_rare_markers(train_examples))
        labels = LabelNormalizer(example.label for example in examples).get_sorted_labels(declared_labels)
        _validate_labels(labels, len(examples))
        return cls(labels)

    def normalize_labels(self, examples: list[Example], counters: Counter[str]) -> list[Example]:
        """Return `examples` with normalized labels.

        A missing-value marker, such as -1 in GLUE's test sets, becomes None unless it is a training class.
        """
        normalizer = LabelNormalizer(self.labels)
        missing_markers = {"", "-1", *MISSING_VALUE_MARKERS} - {label.lower() for label in self.labels}
        normalized_examples = []
        for example in examples:
            is_missing = (example.label or "").lower() in missing_markers
            label = None if is_missing else normalizer.normalize_label(example.label, counters)
            normalized_examples.append(example._replace(label=label))
        return normalized_examples

    def build_targets(
        self, example: Example, features: list[InputFeatures], counters: Counter[str]
    ) -> list[np.ndarray]:
        return [np.array([self.label2id[example.label]])]

    def compute_loss(self, outputs: Tensor, targets: Tensor, batch: PackedBatch) -> Tensor:
        return cross_entropy(outputs, targets, reduction="sum")

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        probabilities = softmax(outputs[0][0])
        label_id = probabilities.argmax()
        return {"prediction": self.labels[label_id], "probability": round(float(probabilities[label_id]), 6)}

    def compute_metrics(self, predictions: Sequence[Row], examples: Sequence[Example]) -> Metrics:
        # A label that is unseen in training gets a new id, so it always counts as an error.
        label2id = dict(self.label2id)
        reference_ids = torch.tensor([label2id.setdefault(example.label, len(label2id)) for example in examples])
        predicted_ids = torch.tensor([label2id[row["prediction"]] for row in predictions])
        class_count = len(label2id)

        f1_per_class = multiclass_f1_score(predicted_ids, reference_ids, class_count, average=None)
        observed_ids = torch.cat([reference_ids, predicted_ids]).unique()
        macro_f1 = f1_per_class[observed_ids].mean().item()
        if len(reference_ids.unique()) == 1 or len(predicted_ids.unique()) == 1:
            matthews_correlation = 0.0
        else:
            matthews_correlation = multiclass_matthews_corrcoef(predicted_ids, reference_ids, class_count).item()
        return {
            "macro_f1": macro_f1,
            "accuracy": (predicted_ids == reference_ids).double().mean().item(),
            "f1": f1_per_class[1].item() if len(self.labels) == 2 else macro_f1,
            "matthews": matthews_correlation,
        }

    def predict_baseline(self, train_examples: Sequence[Example], examples: Sequence[Example]) -> list[Row]:
        """Predict the majority class of `train_examples` for each of `examples`."""
        label_counts = Counter(example.label for example in train_examples)
        majority_label, _ = label_counts.most_common(1)[0]
        return [{"prediction": majority_label} for _ in examples]


def _drop_rare_markers(examples: Sequence[Example]) -> Sequence[Example]:
    """Return `examples` without those whose label is an infrequent marker for "no gold label".

    Raise UserError if "-" is frequent, and the other labels do not show that it is a class.
    """
    label_counts = Counter(example.label for example in examples)
    labels = label_counts.keys()
    is_on_scale = {"-": "+" in labels, "-1": "-2" in labels or ("1" in labels and "2" not in labels)}
    markers = set()
    for marker, could_be_class in is_on_scale.items():
        max_fraction = _MAX_SCALE_MARKER_FRACTION if could_be_class else _MAX_MARKER_FRACTION
        if label_counts[marker] < max_fraction * len(examples):
            markers.add(marker)
    if "-" not in markers and not is_on_scale["-"] and len(labels) > 2:
        raise UserError(
            f"task.train: the label “-” of {label_counts['-']:,} rows could be a class or mark a missing label. "
            "Replace it with a class name, or with an empty label to drop these rows."
        )
    return [example for example in examples if example.label not in markers]


def _drop_missing_numeric_labels(examples: Sequence[Example]) -> Sequence[Example]:
    """If nearly all labels are numbers, drop the `examples` with a missing-value marker and reject any other label."""
    numeric_examples = [example for example in examples if is_number(example.label)]
    if len(numeric_examples) <= _NUMERIC_LABEL_THRESHOLD * len(examples):
        return examples
    for example in examples:
        if not is_number(example.label) and example.label.lower() not in MISSING_VALUE_MARKERS:
            raise UserError(
                f"task.train, row {example.row:,}: expected a numeric label as in the other rows, "
                f"got “{example.label[:40]}”. Correct the label."
            )
    return numeric_examples


def _validate_labels(labels: list[str], example_count: int) -> None:
    """Raise UserError unless `labels` are plausible classes for `example_count` training examples."""
    if len(labels) < 2:
        raise UserError(f"Every training row has the label “{labels[0]}”. Check that task.label is the label column.")
    is_continuous = all(map(is_number, labels)) and any("." in label for label in labels)
    if len(labels) > _MAX_RATING_LEVELS and is_continuous:
        raise UserError(f"The labels are continuous values, such as {labels[len(labels) // 2]}. Use task=regress.")
    if len(labels) > max(example_count / 2, 20):
        raise UserError(
            f"{example_count:,} training rows have {len(labels):,} distinct labels, such as “{labels[0][:40]}”. "
            "Set task.label to the column with the classes or, for numbers, use task=regress."
        )
