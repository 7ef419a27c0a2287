"""Extractive question answering, as in SQuAD 2.0: the answer is a span of the passage, or there is none.

A long passage is split into overlapping windows, and each input sequence is `[CLS] question [SEP] window [SEP]`.
This module also parses the answers in data files, and implements SQuAD's exact match and F1.
"""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, repeat
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from tokenizers import Encoding
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.files.delimited import is_number
from bertmill.data.files.text import HAN_PATTERN
from bertmill.data.files.writers import Row
from bertmill.data.vocab.token_text import is_word_character
from bertmill.models.packing import PackedBatch
from bertmill.models.static_shapes import pad_rows
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, Metrics, Task, parse_text, softmax
from bertmill.tasks.columns import QUESTION_COLUMNS, ColumnAliases, Columns
from bertmill.tasks.features import InputBuilder, InputFeatures
from bertmill.tasks.readers import ARTICLE_FIELD

_LABEL_COLUMNS = ("answers", "answer", "answer_text", "答案")
_MAX_QUESTION_TOKENS = 64
_MAX_ANSWER_TOKENS = 64
# The number of tokens that consecutive windows have in common (`doc_stride` in transformers' examples).
_WINDOW_OVERLAP_TOKENS = 128
# Subtracted from the logit of a start or end position that is inside a word.
_WORD_BOUNDARY_PENALTY = 1e4
_SERIALIZED_ANSWER_PREFIXES = ("{'", '{"', "[{", "['", '["', "[]")
_HAN_PATTERN = re.compile(f"({HAN_PATTERN})")
_ASCII_PUNCTUATION_TABLE = str.maketrans("", "", string.punctuation)
_CHINESE_PUNCTUATION_TABLE = str.maketrans("", "", "，。：；？！、“”‘’《》〈〉「」『』（）【】…·—－～")


class Answer(NamedTuple):
    text: str
    start: int | None  # The character offset in the passage, or None if the passage does not contain `text`.


class Window(NamedTuple):
    """Maps the tokens of one window back to the passage. Both arrays have the shape [tokens, 2]."""

    offset_mapping: np.ndarray  # The start and stop character offsets of each token.
    word_boundaries: np.ndarray  # Whether each token starts a word, and whether it ends one.


class _Span(NamedTuple):
    """A candidate answer, `passage[start:stop]`. Spans are ordered by `score` first."""

    score: float  # The sum of the start and end logits.
    probability: float
    start: int
    stop: int


@dataclass
class QuestionAnsweringTask(Task):
    name = "qa"
    digest_name = "Qa"
    head_type = "QuestionAnswering"
    is_pooled = False
    column_aliases = ColumnAliases(QUESTION_COLUMNS, _LABEL_COLUMNS)

    # True if the training set has unanswerable questions (`version_2_with_negative` in transformers' examples).
    allows_no_answer: bool = True

    @staticmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        if not columns.text_pair:
            raise ValueError(
                "each question requires a passage. Set task.text to the question column and task.text_pair to the "
                "passage column."
            )
        # The passage is not stripped, because the answer offsets are relative to its start.
        passage = parse_text(example.text_pair)
        if isinstance(example.label, str) and example.label.startswith(_SERIALIZED_ANSWER_PREFIXES):
            raise ValueError(
                "the answers are a list or an object that is serialized as a string. "
                "Use JSON Lines or Parquet for nested answers."
            )

        # An unlabeled question has the label None, and an unanswerable one has an empty list.
        answers: list[Answer] | None = None
        if record.get("is_impossible") is True:
            answers = []
        elif columns.label and example.label is not None:
            answers = _parse_answers(example.label, record.get("answer_start"), passage, counters)
        counters["unanswerable_questions"] += answers == []
        group_key = record.get(ARTICLE_FIELD) or record.get("title") or passage
        return example._replace(
            text=parse_text(example.text).strip(), text_pair=passage, label=answers, group_key=group_key
        )

    @classmethod
    def from_examples(cls, train_examples: Sequence[Example], declared_labels: Sequence[str]) -> Self:
        if not any(answer.start is not None for example in train_examples for answer in example.label):
            raise UserError(
                "No training answer occurs in its passage. Check task.label, and task.text_pair (the passage column)."
            )
        return cls(["start", "end"], allows_no_answer=any(not example.label for example in train_examples))

    @classmethod
    def from_dict(cls, labels: list[str], state: dict[str, Any]) -> Self:
        return cls(labels, allows_no_answer=state.get("abstains", True))

    def to_dict(self) -> dict[str, Any]:
        return {"abstains": self.allows_no_answer}

    def format_label_for_digest(self, label: Any) -> str:
        if label is None:
            return "None"
        answers = ", ".join(f"Answer(text={answer.text!r}, start={answer.start!r})" for answer in label)
        return f"[{answers}]"

    def describe_labels(self) -> str:
        if self.allows_no_answer:
            return ""
        return "every training question is answerable, so the model will always predict an answer"

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]:
        """Return a sequence for each sliding window over the passage of each of `examples`."""
        distinct_passages = list(dict.fromkeys(str(example.text_pair) for example in examples))
        passage_encodings = input_builder.encode(distinct_passages, return_offsets=True)
        finds_words_in_text = input_builder.vocabulary.finds_words_in_text
        tokenized_passages = {
            passage: (encoding.ids, _build_passage_window(encoding, passage, finds_words_in_text))
            for passage, encoding in zip(distinct_passages, passage_encodings, strict=True)
        }
        max_question_length = min(_MAX_QUESTION_TOKENS, input_builder.max_length // 2 - 2)
        all_positions = np.arange(input_builder.max_length, dtype=np.int32)

        features = []
        question_encodings = input_builder.encode([example.text for example in examples])
        for example_index, question_encoding in enumerate(question_encodings):
            passage_ids, full_window = tokenized_passages[str(examples[example_index].text_pair)]
            question_ids = question_encoding.ids[:max_question_length]
            capacity = input_builder.get_capacity(is_pair=True) - len(question_ids)
            counters["truncated_questions"] += len(question_encoding) > max_question_length
            counters["texts_in_several_windows"] += len(passage_ids) > capacity
            for start in _compute_window_starts(len(passage_ids), capacity):
                token_slice = slice(start, start + capacity)
                sequence = input_builder.add_special_tokens(example_index, question_ids, passage_ids[token_slice])
                window = Window(full_window.offset_mapping[token_slice], full_window.word_boundaries[token_slice])
                features.append(
                    sequence._replace(output_indices=all_positions[: len(sequence.input_ids)], metadata=window)
                )
        return features

    def build_targets(
        self, example: Example, features: list[InputFeatures], counters: Counter[str]
    ) -> list[np.ndarray] | None:
        """Return the answer's start and end position in each of `features`, or None if no window contains it.

        Both positions are that of [CLS] in a window without the answer, and for an unanswerable question.
        """
        targets = [np.zeros(2, np.int64) for _ in features]
        answer = next((answer for answer in example.label if answer.start is not None), None)
        if answer is not None:
            answer_stop = answer.start + len(answer.text)
            for sequence, target in zip(features, targets, strict=True):
                token_starts, token_stops = sequence.metadata.offset_mapping.T
                answer_indices = np.flatnonzero((token_stops > answer.start) & (token_starts < answer_stop))
                if len(answer_indices) and token_starts[0] <= answer.start and answer_stop <= token_stops[-1]:
                    target[:] = sequence.segment_a_length + answer_indices[[0, -1]]
        if example.label and not np.any(targets):
            counters["questions_left_out_as_no_window_has_the_answer"] += 1
            return None
        return targets

    def compute_loss(self, outputs: Tensor, targets: Tensor, batch: PackedBatch) -> Tensor:
        offsets = batch.layout.cu_seqlens[: len(batch.cls_indices) + 1, None]
        token_indices = offsets[:-1] + torch.arange(batch.layout.max_seqlen, device=outputs.device)
        # The shape is [sequences, max_seqlen, 2], and the last axis holds the start and end logits.
        logits = outputs.index_select(0, token_indices.flatten() % len(outputs)).unflatten(0, token_indices.shape)
        logits = logits.masked_fill((token_indices >= offsets[1:])[..., None], -np.inf)
        return cross_entropy(logits, targets.view(-1, 2), reduction="sum")

    def pad_targets(self, targets: Tensor, batch: PackedBatch) -> Tensor:
        return pad_rows(targets, 2 * len(batch.cls_indices), IGNORE_INDEX)

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        """Return the best span of any window, or no answer if the probability that no window has one exceeds 0.5.

        Comparing the null score with only the best span would predict no answer whenever the model is merely
        uncertain between spans.
        """
        cls_probabilities = [softmax(logits.T)[:, 0].mean() for logits in outputs]
        no_answer_probability = float(np.prod(cls_probabilities))
        spans = [
            _find_best_span(sequence, logits)
            for sequence, logits in zip(features, outputs, strict=True)
            if len(sequence.metadata.offset_mapping)
        ]
        if not spans or (self.allows_no_answer and no_answer_probability > 0.5):
            return {"prediction": "", "start": None, "probability": round(no_answer_probability, 6)}
        best_span = max(spans)
        # A byte-level token includes the space that precedes it.
        answer_text = str(example.text_pair)[best_span.start : best_span.stop].lstrip()
        return {
            "prediction": answer_text,
            "start": best_span.stop - len(answer_text),
            "probability": round(best_span.probability, 6),
        }

    def compute_metrics(self, predictions: Sequence[Row], examples: Sequence[Example]) -> Metrics:
        """Return F1 and exact match. Each is the maximum over an example's reference answers, averaged."""
        best_scores = []
        for row, example in zip(predictions, examples, strict=True):
            references = [answer.text for answer in example.label] if example.label else [""]
            scores = [compute_exact_match_and_f1(row["prediction"], reference) for reference in references]
            best_scores.append(np.max(scores, axis=0))
        exact_matches, f1_scores = np.array(best_scores).T
        is_answerable = np.array([bool(example.label) for example in examples])
        scores_by_metric = {
            "f1": f1_scores,
            "exact_match": exact_matches,
            "answerable_f1": f1_scores[is_answerable],
            "answerable_exact_match": exact_matches[is_answerable],
            "unanswerable_accuracy": exact_matches[~is_answerable],
        }
        return {name: float(values.mean()) for name, values in scores_by_metric.items() if len(values)}

    def predict_baseline(self, train_examples: Sequence[Example], examples: Sequence[Example]) -> list[Row]:
        """Predict the entire passage for each of `examples`."""
        return [{"prediction": example.text_pair} for example in examples]


def compute_exact_match_and_f1(prediction: str, reference: str) -> tuple[float, float]:
    """Return SQuAD's exact match and F1 of `prediction` against `reference`. Each Han character counts as a word."""
    is_chinese = bool(_HAN_PATTERN.search(prediction + reference))
    predicted_words = _normalize_answer(prediction, is_chinese)
    reference_words = _normalize_answer(reference, is_chinese)
    exact_match = float(predicted_words == reference_words)
    total_count = len(predicted_words) + len(reference_words)
    common_count = (Counter(predicted_words) & Counter(reference_words)).total()
    f1 = 2 * common_count / total_count if total_count else 1.0
    return exact_match, f1


def _normalize_answer(text: str, is_chinese: bool) -> list[str]:
    """Return the lowercase words of `text` without punctuation and, unless `is_chinese`, without English articles."""
    text = text.lower().translate(_ASCII_PUNCTUATION_TABLE)
    if is_chinese:
        return _HAN_PATTERN.sub(r" \1 ", text.translate(_CHINESE_PUNCTUATION_TABLE)).split()
    return re.sub(r"\b(a|an|the)\b", " ", text).split()


def _parse_answers(answer_cell: Any, start_cell: Any, passage: str, counters: Counter[str]) -> list[Answer]:
    """Return the nonblank answers in `answer_cell`, with their offsets in `passage`.

    `answer_cell` is a list of objects as in SQuAD, an object of lists as in `datasets`, or plain text whose offset
    is in `start_cell`.
    """
    if isinstance(answer_cell, dict):
        start_cell = answer_cell.get("answer_start")
        answer_cell = answer_cell.get("text")
    items = answer_cell if isinstance(answer_cell, list) else [answer_cell]
    raw_starts = start_cell if isinstance(start_cell, list) else [start_cell]

    answers = []
    for item, raw_start in zip(items, chain(raw_starts, repeat(None)), strict=False):
        text = item
        if isinstance(item, dict):
            text = item.get("text")
            raw_start = item.get("answer_start")
        if text is None or not str(text).strip():
            continue
        start = int(float(str(raw_start))) if is_number(str(raw_start)) else None
        answers.append(_locate_answer(str(text), start, passage, counters))
    return answers


def _locate_answer(text: str, start: int | None, passage: str, counters: Counter[str]) -> Answer:
    """Return the answer `text` at `start` or, if that offset is wrong, at its nearest occurrence in `passage`."""
    if start is not None and start >= 0 and passage.startswith(text, start):
        leading_space_count = len(text) - len(text.lstrip())
        return Answer(text.strip(), start + leading_space_count)

    text = text.strip()
    flags = re.NOFLAG if text in passage else re.IGNORECASE
    # The lookahead also finds overlapping occurrences.
    offsets = [match.start() for match in re.finditer(f"(?={re.escape(text)})", passage, flags)]
    if not offsets:
        counters["answers_not_in_their_passage"] += 1
        return Answer(text, None)
    counters["answer_offsets_corrected"] += start is not None
    return Answer(text, min(offsets, key=lambda offset: abs(offset - (start or 0))))


def _build_passage_window(encoding: Encoding, passage: str, finds_words_in_text: bool) -> Window:
    """Return a window that covers every token of `encoding`, which is that of `passage`."""
    word_ids = np.array(encoding.word_ids, np.int64)
    is_boundary = np.diff(word_ids, prepend=-1, append=-1) != 0
    if finds_words_in_text:
        # The pre-tokenizer's words include runs of Han characters and, in XLM-R, adjacent punctuation.
        for index, ((_, previous_stop), (start, _)) in enumerate(pairwise(encoding.offsets), start=1):
            # The tokens of one character have overlapping offsets.
            if previous_stop <= start and not all(map(is_word_character, passage[start - 1 : start + 1])):
                is_boundary[index] = True
    word_boundaries = np.stack([is_boundary[:-1], is_boundary[1:]], axis=1)
    offset_mapping = np.array(encoding.offsets, np.int32).reshape(-1, 2)
    return Window(offset_mapping, word_boundaries)


def _compute_window_starts(token_count: int, capacity: int) -> Sequence[int]:
    """Return the first token index of each overlapping window of `capacity` tokens over `token_count` tokens."""
    if token_count <= capacity:
        return [0]
    overlap = min(_WINDOW_OVERLAP_TOKENS, capacity // 2)
    return range(0, token_count - overlap, capacity - overlap)


def _find_best_span(sequence: InputFeatures, logits: np.ndarray) -> _Span:
    """Return the highest-scoring span of whole words in the window of `sequence`. `logits` is [tokens, 2]."""
    window: Window = sequence.metadata
    window_offset = sequence.segment_a_length
    penalties = np.where(window.word_boundaries, 0.0, _WORD_BOUNDARY_PENALTY)
    start_logits, end_logits = (logits[window_offset:-1] - penalties).T

    # scores[start, distance] is the score of the span from token `start` to token `start + distance`.
    padded_end_logits = np.concatenate([end_logits, np.full(_MAX_ANSWER_TOKENS - 1, -np.inf)])
    scores = start_logits[:, None] + sliding_window_view(padded_end_logits, _MAX_ANSWER_TOKENS)
    start_index, distance = np.unravel_index(scores.argmax(), scores.shape)
    end_index = start_index + distance

    start_probabilities, end_probabilities = softmax(logits.T)
    probability = start_probabilities[window_offset + start_index] * end_probabilities[window_offset + end_index]
    return _Span(
        score=float(scores[start_index, distance]),
        probability=float(probability),
        start=int(window.offset_mapping[start_index, 0]),
        stop=int(window.offset_mapping[end_index, 1]),
    )
