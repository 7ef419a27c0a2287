"""The quality and repetition rules, with FineWeb's thresholds for English and FineWeb-2's for Chinese."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from bertmill.data.corpus.cleaning import statistics
from bertmill.data.corpus.cleaning.document import Document, Rejection


@dataclass(frozen=True)
class Rule:
    """Bounds one statistic. The name starts with "min_" or "max_", and a threshold of None disables the rule."""

    name: str
    measure: Callable[[Document], float]
    english_threshold: float | None
    chinese_threshold: float | None

    @property
    def reason(self) -> str:
        return f"documents_{'below' if self._is_minimum else 'above'}_{self.name}"

    @property
    def _is_minimum(self) -> bool:
        return self.name.startswith("min_")

    def __call__(self, document: Document) -> Rejection | None:
        threshold = self.chinese_threshold if document.is_chinese else self.english_threshold
        if threshold is None:
            return None
        value = self.measure(document)
        if self._is_minimum:
            return Rejection(self.reason, f"{round(value, 3):g} < {threshold:g}") if value < threshold else None
        return Rejection(self.reason, f"{round(value, 3):g} > {threshold:g}") if value > threshold else None


# The filters and their rules are applied in this order.
RULES_BY_FILTER = {
    "gopher_quality": [
        Rule("min_words", statistics.count_words, 50, 50),
        Rule("max_words", statistics.count_words, 100_000, 100_000),
        Rule("min_word_length", statistics.measure_word_length, 3, 1),
        Rule("max_word_length", statistics.measure_word_length, 10, 5),
        Rule("max_symbols", statistics.measure_symbols, 0.1, 0.1),
        Rule("max_bullet_lines", statistics.measure_bullet_lines, 0.9, 0.9),
        Rule("max_ellipsis_lines", statistics.measure_ellipsis_lines, 0.3, 0.3),
        Rule("min_alphabetic_words", statistics.measure_alphabetic_tokens, 0.8, 0.735),
        Rule("min_stop_words", statistics.count_stop_words, 2, 2),
    ],
    "gopher_repetition": [
        Rule("max_duplicate_lines", statistics.measure_duplicate_lines, 0.3, 0.287),
        Rule("max_duplicate_characters", statistics.measure_duplicate_line_characters, 0.2, None),
        Rule("max_top_2gram", partial(statistics.measure_top_ngram, 2), 0.2, 0.256),
        Rule("max_top_3gram", partial(statistics.measure_top_ngram, 3), 0.18, 0.201),
        Rule("max_top_4gram", partial(statistics.measure_top_ngram, 4), 0.16, 0.171),
        Rule("max_duplicate_5grams", partial(statistics.measure_duplicate_ngrams, 5), 0.15, 0.198),
        Rule("max_duplicate_6grams", partial(statistics.measure_duplicate_ngrams, 6), 0.14, 0.182),
        Rule("max_duplicate_7grams", partial(statistics.measure_duplicate_ngrams, 7), 0.13, 0.167),
        Rule("max_duplicate_8grams", partial(statistics.measure_duplicate_ngrams, 8), 0.12, 0.154),
        Rule("max_duplicate_9grams", partial(statistics.measure_duplicate_ngrams, 9), 0.11, 0.14),
        Rule("max_duplicate_10grams", partial(statistics.measure_duplicate_ngrams, 10), 0.1, 0.127),
    ],
    "fineweb_quality": [
        Rule("min_terminated_lines", statistics.measure_terminated_lines, 0.12, 0.106),
        Rule("max_short_lines", statistics.measure_short_lines, 0.67, None),
        Rule("max_duplicate_line_characters", statistics.measure_duplicate_line_characters, 0.01, 0.1),
        Rule("max_newlines", statistics.measure_newlines, 0.3, 0.178),
    ],
}
