"""The record of what cleaning dropped from each source, which `bertmill inspect` shows."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bertmill.data.corpus.cleaning import contamination, languages, repeated_lines
from bertmill.data.corpus.cleaning.rules import RULES_BY_FILTER
from bertmill.storage.atomic import check_format_version, read_json
from bertmill.storage.executor import write_job_output

DUPLICATE_REASON = "duplicate_documents"
NEAR_DUPLICATE_REASON = "near_duplicate_documents"
EMPTIED_REASON = "documents_of_only_repeated_lines"
RULE_REASONS = [rule.reason for rules in RULES_BY_FILTER.values() for rule in rules]
# These are in the order in which the steps apply.
DOCUMENT_REASONS = (
    languages.REASON,
    *RULE_REASONS,
    contamination.REASON,
    DUPLICATE_REASON,
    NEAR_DUPLICATE_REASON,
    EMPTIED_REASON,
)
LINE_REASON = repeated_lines.REASON
FUNNEL_REASONS = (*DOCUMENT_REASONS, LINE_REASON)

_FILE_NAME = "funnel.json"
_FORMAT_VERSION = 1
_SAMPLE_COUNT = 3
_SAMPLE_CHARACTERS = 200


@dataclass
class Funnel:
    """Counts what was dropped by reason, and keeps the first samples of each reason."""

    document_count: int = 0
    dropped_counts: Counter[str] = field(default_factory=Counter)
    # A sample is the detail of its rejection, and the start of its text.
    samples: dict[str, list[list[str]]] = field(default_factory=dict)

    def add_drop(self, reason: str, text: str, detail: str = "") -> None:
        self.dropped_counts[reason] += 1
        self._add_sample(reason, [detail, text[:_SAMPLE_CHARACTERS]])

    def merge(self, other: Self) -> None:
        self.document_count += other.document_count
        self.dropped_counts.update(other.dropped_counts)
        for reason, samples in other.samples.items():
            for sample in samples:
                self._add_sample(reason, sample)

    @property
    def dropped_document_count(self) -> int:
        return self.dropped_counts.total() - self.dropped_counts[LINE_REASON]

    @property
    def filtered_count(self) -> int:
        """The number of documents that were dropped for another reason than having a copy."""
        duplicate_count = self.dropped_counts[DUPLICATE_REASON] + self.dropped_counts[NEAR_DUPLICATE_REASON]
        return self.dropped_document_count - duplicate_count

    @property
    def kept_count(self) -> int:
        return self.document_count - self.dropped_document_count

    def _add_sample(self, reason: str, sample: list[str]) -> None:
        samples = self.samples.setdefault(reason, [])
        if len(samples) < _SAMPLE_COUNT and sample not in samples:
            samples.append(sample)

    def to_dict(self) -> dict[str, Any]:
        reasons = [reason for reason in FUNNEL_REASONS if self.dropped_counts[reason]]
        return {
            "documents": self.document_count,
            "dropped": {reason: self.dropped_counts[reason] for reason in reasons},
            "samples": {reason: self.samples.get(reason, []) for reason in reasons},
        }

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        return cls(values["documents"], Counter(values["dropped"]), values["samples"])


def write_funnels(staging_directory: Path, funnels: list[Funnel]) -> None:
    """Save the funnel of each source in the prepare stage's `staging_directory`."""
    sources = [funnel.to_dict() for funnel in funnels]
    with write_job_output(staging_directory, _FILE_NAME) as path:
        path.write_text(json.dumps({"format_version": _FORMAT_VERSION, "sources": sources}, indent=2))


def read_funnels(directory: Path) -> list[Funnel]:
    """Return the funnel of each source, or an empty list if the corpus in `directory` was not cleaned."""
    path = directory / _FILE_NAME
    if not path.exists():
        return []
    record = read_json(path)
    check_format_version(path, record, _FORMAT_VERSION)
    return list(map(Funnel.from_dict, record["sources"]))
