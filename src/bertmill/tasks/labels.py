"""Parsing and normalization of class labels and token tags."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any

from bertmill.data.files.delimited import is_number

_SPREADSHEET_ERROR_PATTERN = re.compile(r"#(N/A|NAME\?|(DIV/0|REF|VALUE|NUM|NULL)!)")
_LABEL_SEPARATOR_PATTERN = re.compile(r"\s*[,;|，；、]\s*")
_SERIALIZED_LIST_PATTERN = re.compile(r"\[.+,.+]")
_SCIENTIFIC_NOTATION_PATTERN = re.compile(r"-?\d(\.\d+)?E[-+]\d\d", re.IGNORECASE)


def parse_label(cell: Any) -> str | None:
    """Return `cell` as a label, or None if it is empty or a spreadsheet error. 1, "1" and "1.0" all give "1"."""
    if isinstance(cell, list | dict):
        raise ValueError(
            f"expected a single label, got {str(cell)[:60]}. For several labels in a row, use task=multilabel."
        )
    is_nan = cell != cell
    if cell is None or is_nan:
        return None
    text = str(cell).encode(errors="replace").decode()
    label = " ".join(text.split())
    normalized_label = unicodedata.normalize("NFKC", label)
    if _SCIENTIFIC_NOTATION_PATTERN.fullmatch(normalized_label):
        normalized_label = str(float(normalized_label))
    if is_number(normalized_label):
        return re.sub(r"\.0+$", "", normalized_label)
    if not label or _SPREADSHEET_ERROR_PATTERN.fullmatch(label):
        return None
    return label


def reject_merged_numbers(label_cells: Collection[str]) -> None:
    """Raise ValueError if `parse_label` would merge two of `label_cells`, such as the codes 250 and 250.00."""
    spellings: dict[str, str] = {}
    for cell in sorted(label_cells):
        spelling = unicodedata.normalize("NFKC", cell).strip()
        if not is_number(spelling):
            continue
        first_spelling = spellings.setdefault(str(parse_label(cell)), spelling)
        if spelling != first_spelling:
            raise ValueError(
                f"the labels “{first_spelling}” and “{spelling}” could be one class or two. For one class, write the "
                f"number in one way. For two, put a letter before every label, as in “c{spelling}”."
            )


def reject_multiple_labels(label_cells: Collection[str]) -> None:
    """Raise ValueError if one of `label_cells` is a list of labels that also occur in other cells."""
    parts_by_label = {cell.strip(): _LABEL_SEPARATOR_PATTERN.split(cell.strip()) for cell in sorted(label_cells)}
    part_counts = Counter(part for parts in parts_by_label.values() for part in set(parts))
    for label, parts in parts_by_label.items():
        words = label.split()
        is_delimited = len(parts) > 1 and all(part_counts[part] > 1 for part in parts)
        is_space_separated = len(words) > 1 and all(word in parts_by_label for word in words)
        if is_delimited or is_space_separated or _SERIALIZED_LIST_PATTERN.fullmatch(label):
            raise ValueError(
                f"“{label[:40]}” is a list of labels, but task=classify expects one. Use task=multilabel or, if each "
                "combination is a class, join its labels with “+”."
            )


class LabelNormalizer:
    """Maps labels that differ only in case, Unicode form or a final period to their most frequent training spelling."""

    def __init__(self, train_labels: Iterable[str]) -> None:
        # The most frequent spelling comes last, so it overwrites the others.
        ascending_counts = reversed(Counter(train_labels).most_common())
        self._canonical_labels = {_fold_label(label): label for label, _ in ascending_counts}

    def get_sorted_labels(self, declared_labels: Sequence[str] = ()) -> list[str]:
        """Return the labels in the order of `declared_labels` if it has them all, else by value or alphabetically."""
        labels = list(self._canonical_labels.values())
        if declared_labels and set(labels) <= set(declared_labels):
            return [label for label in declared_labels if label in labels]
        if all(map(is_number, labels)):
            return sorted(labels, key=float)
        return sorted(labels, key=str.casefold)

    def normalize_label(self, label: str, counters: Counter[str]) -> str:
        """Return the training set's spelling of `label`, or `label` itself if it does not occur there."""
        # transformers names unnamed classes LABEL_0, LABEL_1 and so on.
        canonical_label = self._canonical_labels.get(_fold_label(label)) or self._canonical_labels.get(f"label_{label}")
        counters["labels_unseen_in_training"] += canonical_label is None
        counters["labels_in_another_letter_case"] += canonical_label not in (None, label, f"LABEL_{label}")
        return canonical_label or label


@lru_cache(maxsize=4096)
def _fold_label(label: str) -> str:
    """Return `label` in NFKC and case-folded, without a period after its last letter."""
    folded_label = unicodedata.normalize("NFKC", label).casefold()
    return re.sub(r"(?<=[^\W\d])[.。]$", "", folded_label)
