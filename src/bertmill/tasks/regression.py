"""Regression: one real number for each text or text pair."""

# torchmetrics is slow to import, and prediction does not need it.
__lazy_modules__ = ["torchmetrics.functional"]

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional import pearson_corrcoef, spearman_corrcoef

from bertmill.data.files.header import MISSING_VALUE_MARKERS
from bertmill.data.files.writers import Row
from bertmill.models.packing import PackedBatch
from bertmill.models.static_shapes import pad_rows
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, Metrics, Task, normalize_texts
from bertmill.tasks.columns import SENTENCE_COLUMNS, ColumnAliases, Columns
from bertmill.tasks.features import InputFeatures
from bertmill.tasks.labels import parse_label

_LABEL_COLUMNS = ("label", "score", "labels", "target", "similarity", "rating", "value", "分数", "评分")
_AMBIGUOUS_COMMA_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass
class RegressionTask(Task):
    name = "regress"
    digest_name = "Regress"
    head_type = "SequenceClassification"
    problem_type = "regression"
    is_pooled = True
    column_aliases = ColumnAliases(SENTENCE_COLUMNS, _LABEL_COLUMNS)

    # The head is trained on standardized labels (z-scores), so that one learning rate suits labels of any scale.
    mean: float = 0.0
    std: float = 1.0

    @staticmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        return normalize_texts(example, columns)._replace(label=_parse_number(parse_label(example.label)))

    @classmethod
    def from_examples(cls, train_examples: Sequence[Example], declared_labels: Sequence[str]) -> Self:
        values = np.array([example.label for example in train_examples])
        if values.min() == values.max():
            raise UserError(
                f"Every training row has the label {values[0]:g}. Check that task.label is the label column."
            )
        return cls(["score"], mean=float(values.mean()), std=float(values.std()))

    @classmethod
    def from_dict(cls, labels: list[str], state: dict[str, Any]) -> Self:
        return cls(labels, mean=state.get("mean", 0.0), std=state.get("deviation", 1.0))

    def to_dict(self) -> dict[str, Any]:
        return {"mean": self.mean, "deviation": self.std}

    def describe_labels(self) -> str:
        return f"the labels have a mean of {self.mean:.4g} and a standard deviation of {self.std:.4g}"

    def build_targets(
        self, example: Example, features: list[InputFeatures], counters: Counter[str]
    ) -> list[np.ndarray]:
        return [np.array([(example.label - self.mean) / self.std], np.float32)]

    def compute_loss(self, outputs: Tensor, targets: Tensor, batch: PackedBatch) -> Tensor:
        """Return the sum of squared errors, which is the MSE loss before averaging."""
        return (outputs[:, 0] - targets).masked_fill(targets.isnan(), 0).square().sum()

    def pad_targets(self, targets: Tensor, batch: PackedBatch) -> Tensor:
        return pad_rows(targets, len(batch.cls_indices), math.nan)

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        return {"prediction": outputs[0].item() * self.std + self.mean}

    def compute_metrics(self, predictions: Sequence[Row], examples: Sequence[Example]) -> Metrics:
        references = torch.tensor([example.label for example in examples], dtype=torch.float64)
        predicted_values = torch.tensor([row["prediction"] for row in predictions], dtype=torch.float64)
        if references.min() == references.max() or predicted_values.min() == predicted_values.max():
            return {"spearman": 0.0, "pearson": 0.0}
        references = _standardize_values(references)
        predicted_values = _standardize_values(predicted_values)
        return {
            "spearman": spearman_corrcoef(predicted_values, references).item(),
            "pearson": pearson_corrcoef(predicted_values, references).item(),
        }

    def predict_baseline(self, train_examples: Sequence[Example], examples: Sequence[Example]) -> list[Row]:
        """Predict the mean training label for each of `examples`."""
        return [{"prediction": self.mean} for _ in examples]

    def prepare_export(self, head_parameters: dict[str, Tensor]) -> Self:
        """Fold `mean` and `std` into `head_parameters`, so that the exported head predicts on the labels' scale."""
        head_parameters["weight"].mul_(self.std)
        head_parameters["bias"].mul_(self.std).add_(self.mean)
        return replace(self, mean=0.0, std=1.0)


def _standardize_values(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std()


def _parse_number(label: str | None) -> float | None:
    """Return `label` as a finite number, or None if it is missing. A decimal comma is accepted unless ambiguous."""
    if label is None or label.lower() in MISSING_VALUE_MARKERS:
        return None
    if _AMBIGUOUS_COMMA_PATTERN.fullmatch(label):
        raise ValueError(
            f"the comma in “{label}” could be a thousands separator or a decimal separator. "
            "Save numbers with a decimal point."
        )
    try:
        value = float(label.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(
            f"the label “{label[:40]}” is not a number. Check task.label or, for classes, use task=classify."
        )
    return value
