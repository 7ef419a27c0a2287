"""Validates the cleaning keys, and decides which steps apply to web pages and to curated text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.cleaning.document import DocumentFilter
from bertmill.data.corpus.cleaning.languages import filter_language, validate_languages
from bertmill.data.corpus.cleaning.rules import RULES_BY_FILTER, Rule
from bertmill.data.corpus.cleaning.task_texts import load_contamination_filter
from bertmill.data.files.discovery import FileInfo
from bertmill.runtime.errors import UserError

_AUTO = "auto"
_REPEATED_LINES = "repeated_lines"
_FILTER_NAMES = (*RULES_BY_FILTER, _REPEATED_LINES)
_WEB_LANGUAGES = ("en", "zh")
# Llama 3 removes the lines that occur more than 6 times.
_PASS_THRESHOLDS = {"min_similarity": 0.7, "max_documents_per_line": 6}


@dataclass(frozen=True)
class CleaningSteps:
    """The steps that apply to one kind of document."""

    filter_names: Sequence[str]
    languages: Sequence[str]
    removes_near_duplicates: bool

    @classmethod
    def from_config(cls, corpus: CorpusConfig, is_web: bool) -> Self:
        return cls(
            _resolve_auto(corpus.filters, _FILTER_NAMES if is_web else ()),
            _resolve_auto(corpus.languages, _WEB_LANGUAGES if is_web else ()),
            corpus.deduplication == "minhash" or (is_web and corpus.deduplication == _AUTO),
        )

    @property
    def is_empty(self) -> bool:
        return not (self.filter_names or self.languages or self.removes_near_duplicates)

    @property
    def removes_repeated_lines(self) -> bool:
        return _REPEATED_LINES in self.filter_names

    @property
    def threshold_names(self) -> set[str]:
        names = {rule.name for filter_name in self.filter_names for rule in RULES_BY_FILTER.get(filter_name, ())}
        if self.removes_near_duplicates:
            names.add("min_similarity")
        if self.removes_repeated_lines:
            names.add("max_documents_per_line")
        return names


@dataclass(frozen=True)
class CleaningSettings:
    curated_steps: CleaningSteps
    web_steps: CleaningSteps
    # These are the values that `corpus.thresholds` sets, by name.
    thresholds: dict[str, float]
    task_files: tuple[FileInfo, ...]

    @classmethod
    def from_config(cls, corpus: CorpusConfig, task_files: Sequence[FileInfo]) -> Self:
        """Return the settings of `corpus`, or raise a UserError if one of them is invalid."""
        web_steps = CleaningSteps.from_config(corpus, is_web=True)
        for name in web_steps.filter_names:
            if name not in _FILTER_NAMES:
                raise UserError(f"corpus.filters: “{name}” does not exist. Choose from: {', '.join(_FILTER_NAMES)}.")
        validate_languages(web_steps.languages)
        curated_steps = CleaningSteps.from_config(corpus, is_web=False)
        return cls(curated_steps, web_steps, _parse_thresholds(corpus.thresholds), tuple(task_files))

    def get_steps(self, is_web: bool) -> CleaningSteps:
        return self.web_steps if is_web else self.curated_steps

    def has_steps(self, has_web_pages: bool) -> bool:
        """Return whether a corpus needs cleaning. Every step for curated text also applies to web pages."""
        return bool(self.task_files) or not self.get_steps(has_web_pages).is_empty

    def get_pass_threshold(self, name: str) -> float:
        return self.thresholds.get(name, _PASS_THRESHOLDS[name])

    def build_filters(self, is_web: bool) -> list[DocumentFilter]:
        steps = self.get_steps(is_web)
        filters: list[DocumentFilter] = []
        if steps.languages:
            filters.append(partial(filter_language, steps.languages))
        for filter_name, rules in RULES_BY_FILTER.items():
            if filter_name in steps.filter_names:
                filters += map(self._apply_threshold, rules)
        if self.task_files:
            filters.append(load_contamination_filter(self.task_files))
        return filters

    def _apply_threshold(self, rule: Rule) -> Rule:
        threshold = self.thresholds.get(rule.name)
        return rule if threshold is None else replace(rule, english_threshold=threshold, chinese_threshold=threshold)


def _resolve_auto(names: list[str], automatic_names: Sequence[str]) -> Sequence[str]:
    return automatic_names if names == [_AUTO] else names


def _parse_thresholds(entries: list[str]) -> dict[str, float]:
    known_names = [*(rule.name for rules in RULES_BY_FILTER.values() for rule in rules), *_PASS_THRESHOLDS]
    thresholds = {}
    for entry in entries:
        name, _, value = map(str.strip, entry.partition("="))
        if name not in known_names:
            raise UserError(f"corpus.thresholds: “{name}” does not exist. Choose from: {', '.join(known_names)}.")
        if name in thresholds:
            raise UserError(f"corpus.thresholds sets {name} twice.")
        try:
            thresholds[name] = float(value)
        except ValueError:
            thresholds[name] = math.nan
        if not thresholds[name] >= 0:
            raise UserError(f"corpus.thresholds: expected {name}=NUMBER with a number of at least 0, got “{entry}”.")
    if thresholds.get("min_similarity", 0) > 1:
        raise UserError(f"corpus.thresholds: min_similarity must be at most 1, got {thresholds['min_similarity']:g}.")
    return thresholds
