"""Multi-label classification: any number of labels for each text or text pair, each with its own sigmoid output."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bertmill.config.schema import TaskConfig
from bertmill.data.files.writers import Row
from bertmill.models.packing import PackedBatch
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, Metrics, Task, normalize_texts
from bertmill.tasks.columns import SENTENCE_COLUMNS, ColumnAliases, Columns
from bertmill.tasks.features import InputFeatures
from bertmill.tasks.indicator_columns import merge_indicator_columns
from bertmill.tasks.label_lists import SEPARATOR_PATTERNS, parse_label_cell, split_label_cells
from bertmill.tasks.labels import LabelNormalizer
from bertmill.tasks.table import Table

_LABEL_COLUMNS = ("labels", "label", "tags", "categories", "topics", "genres", "emotions", "intents", "标签", "类别")
_THRESHOLD = 0.5


@dataclass
class MultilabelTask(Task):
    name = "multilabel"
    digest_name = "Multilabel"
    head_type = "SequenceClassification"
    problem_type = "multi_label_classification"
    is_pooled = True
    column_aliases = ColumnAliases(SENTENCE_COLUMNS, _LABEL_COLUMNS)

    # The log-odds of a positive training target, which are added to every logit. With this prior, the first steps
    # need not learn that most labels are absent.
    logit_offset: float = 0.0

    @classmethod
    def convert_table(cls, table: Table, task_config: TaskConfig, train_labels: Sequence[str]) -> Table:
        return merge_indicator_columns(table, task_config, cls.column_aliases, train_labels)

    @staticmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        return normalize_texts(example, columns)._replace(label=parse_label_cell(example.label))

    @classmethod
    def from_examples(cls, train_examples: Sequence[Example], declared_labels: Sequence[str]) -> Self:
        cells = [example.label for example in train_examples]
        label_lists = [labels for labels in split_label_cells(cells) if labels is not None]
        normalizer = LabelNormalizer(label for labels in label_lists for label in labels)
        labels = normalizer.get_sorted_labels(declared_labels)
        if len(labels) < 2:
            raise UserError(
                f"task=multilabel needs at least two labels in task.train, got {len(labels)}. Check task.label."
            )
        if all(isinstance(cell, str) for cell in cells):
            _validate_separator(label_lists, labels)
        positive_count = sum(len(set(row_labels)) for row_labels in label_lists)
        negative_count = len(label_lists) * len(labels) - positive_count
        return cls(labels, logit_offset=math.log(positive_count / max(negative_count, 1)))

    def normalize_labels(self, examples: list[Example], counters: Counter[str]) -> list[Example]:
        """Return `examples` with lists of distinct labels. If every list is empty, the examples are unlabeled."""
        label_lists = split_label_cells([example.label for example in examples], self.label2id)
        if not any(label_lists):
            return [example._replace(label=None) for example in examples]
        normalizer = LabelNormalizer(self.labels)
        normalized_examples = []
        for example, labels in zip(examples, label_lists, strict=True):
            if labels is None or (labels == ["-1"] and "-1" not in self.label2id):
                normalized_examples.append(example._replace(label=None))
                continue
            counters["rows_with_an_empty_label_list"] += not labels
            distinct_labels = {normalizer.normalize_label(label, counters) for label in dict.fromkeys(labels)}
            sorted_labels = sorted(distinct_labels, key=lambda label: (self.label2id.get(label, math.inf), label))
            normalized_examples.append(example._replace(label=sorted_labels))
        return normalized_examples

    def build_targets(
        self, example: Example, features: list[InputFeatures], counters: Counter[str]
    ) -> list[np.ndarray]:
        targets = np.zeros((1, len(self.labels)), np.int8)
        targets[0, [self.label2id[label] for label in example.label]] = 1
        return [targets]

    def compute_loss(self, outputs: Tensor, targets: Tensor, batch: PackedBatch) -> Tensor:
        """Return the binary cross-entropy, averaged over the labels and summed over the examples."""
        losses = binary_cross_entropy_with_logits(outputs + self.logit_offset, targets.to(outputs), reduction="none")
        # `pad_targets` adds negative values.
        return losses.masked_fill(targets < 0, 0).sum() / len(self.labels)

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        probabilities = (torch.from_numpy(outputs[0][0]).double() + self.logit_offset).sigmoid().tolist()
        scored_labels = list(zip(self.labels, probabilities, strict=True))
        return {
            "prediction": [label for label, probability in scored_labels if probability > _THRESHOLD],
            "probabilities": {label: round(probability, 6) for label, probability in scored_labels},
        }

    def compute_metrics(self, predictions: Sequence[Row], examples: Sequence[Example]) -> Metrics:
        """Score the label sets. The macro F1 averages over the labels that occur in `predictions` or `examples`."""
        predicted_counts = Counter[str]()
        reference_counts = Counter[str]()
        correct_counts = Counter[str]()
        exact_match_count = 0
        for row, example in zip(predictions, examples, strict=True):
            predicted_labels = set(row["prediction"])
            predicted_counts.update(predicted_labels)
            reference_counts.update(example.label)
            correct_counts.update(predicted_labels.intersection(example.label))
            exact_match_count += predicted_labels == set(example.label)
        total_counts = predicted_counts + reference_counts
        f1_scores = [2 * correct_counts[label] / count for label, count in total_counts.items()]
        return {
            "micro_f1": 2 * correct_counts.total() / max(total_counts.total(), 1),
            "macro_f1": fmean(f1_scores or [0.0]),
            "precision": correct_counts.total() / max(predicted_counts.total(), 1),
            "recall": correct_counts.total() / max(reference_counts.total(), 1),
            "exact_match": exact_match_count / len(examples),
        }

    def predict_baseline(self, train_examples: Sequence[Example], examples: Sequence[Example]) -> list[Row]:
        """Predict the k most frequent labels for each of `examples`. k maximizes the micro F1 on `train_examples`."""
        label_counts = Counter(label for example in train_examples for label in example.label)
        labels, counts = zip(*label_counts.most_common(), strict=True)
        predicted_counts = len(train_examples) * np.arange(1, len(labels) + 1)
        f1_scores = 2 * np.cumsum(counts) / (predicted_counts + label_counts.total())
        best_labels = list(labels[: f1_scores.argmax() + 1])
        return [{"prediction": best_labels} for _ in examples]

    def prepare_export(self, head_parameters: dict[str, Tensor]) -> Self:
        """Fold `logit_offset` into the bias in `head_parameters`."""
        head_parameters["bias"].add_(self.logit_offset)
        return replace(self, logit_offset=0.0)


def _validate_separator(label_lists: list[list[str]], labels: list[str]) -> None:
    """Raise UserError if `label_lists`, which were split from strings, show that a separator was missed."""
    if all(len(row_labels) < 2 for row_labels in label_lists):
        raise UserError(
            f"task=multilabel, but no row of task.train has several labels. One is “{max(labels, key=len)[:40]}”. "
            "Separate the labels in a cell with commas, semicolons or pipes, or use task=classify."
        )
    label_set = set(labels)
    for label in labels:
        for pattern in SEPARATOR_PATTERNS:
            parts = [part.strip() for part in pattern.split(label)]
            if len(parts) > 1 and label_set.issuperset(parts):
                raise UserError(
                    f"task.train: “{label[:40]}” could be one label or several, because other rows have another "
                    "separator. Use one separator throughout, or write the labels as JSON lists."
                )
