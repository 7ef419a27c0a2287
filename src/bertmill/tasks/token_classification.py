"""Token classification, such as NER or POS tagging: one tag per word, predicted at the word's first subword token.

Entities are decoded from BIO tags, and from the schemes that also mark the end of an entity (BIOES, BMES and BILOU).
"""

# Importing rjieba loads its dictionary.
__lazy_modules__ = ["rjieba"]

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import rjieba
from tokenizers.pre_tokenizers import BertPreTokenizer
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertmill.config.schema import TaskConfig
from bertmill.data.files.delimited import is_number
from bertmill.data.files.text import HAN_PATTERN
from bertmill.data.files.writers import Row
from bertmill.data.vocab.tokenizer import add_prefix_space
from bertmill.models.packing import PackedBatch
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, Metrics, Task, parse_text
from bertmill.tasks.columns import WORD_COLUMNS, ColumnAliases, Columns
from bertmill.tasks.features import InputBuilder, InputFeatures
from bertmill.tasks.labels import LabelNormalizer, parse_label
from bertmill.tasks.spans import convert_span_column, get_inner_offsets, locate_words, tag_words, verify_spans
from bertmill.tasks.table import Table

_LABEL_COLUMNS = ("ner_tags", "upos", "tags", "labels", "tag", "label", "ner")
# Matches a Python string literal or an integer.
_LIST_ITEM_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+""")
# The groups are the position prefix and the entity type.
_ENTITY_TAG_PATTERN = re.compile(r"([BIMELSU])(?:[-_](.+))?", re.IGNORECASE)
# If more spans than this fraction start or end inside a word, the script has no word boundaries, as in Japanese.
_MAX_SUBWORD_SPAN_FRACTION = 0.2


class Entity(NamedTuple):
    """An entity of the given type that spans `words[start:stop]`."""

    type: str
    start: int
    stop: int


@dataclass
class TokenClassificationTask(Task):
    name = "tag"
    digest_name = "Tag"
    head_type = "TokenClassification"
    is_pooled = False
    column_aliases = ColumnAliases(WORD_COLUMNS, _LABEL_COLUMNS)

    # How the training data was split into words, and therefore how raw text is split. "characters" splits all text
    # into characters, "han" splits only Han text into characters, and "words" segments Han text into words.
    segmentation: str = "han"

    @classmethod
    def convert_table(cls, table: Table, task_config: TaskConfig, train_labels: Sequence[str]) -> Table:
        return convert_span_column(table, task_config, _LABEL_COLUMNS)

    @staticmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        """Return `example` with words and tags, or with a raw text and the spans that `normalize_labels` converts."""
        if _has_spans(example):
            if isinstance(example.text, list):
                raise ValueError(
                    "spans must be character offsets into a string, but the text is a list. Set task.text."
                )
            text = parse_text(example.text)
            return example._replace(text=text if text.strip() else "", label=verify_spans(text, example.label))
        if example.label == {}:
            example = example._replace(label=None)
        label_items = example.label if isinstance(example.label, list) else [example.label]
        if any(isinstance(item, list | dict) for item in label_items):
            raise ValueError(
                f"expected one tag per word, or entity spans, got {str(example.label)[:60]}. "
                'Write a span as {"start": 0, "end": 3, "label": "PER"}, or set task.label to the column of spans.'
            )
        raw_tags = _parse_list(example.label) if columns.label else []
        if not raw_tags:
            if isinstance(example.text, list):
                return example._replace(text=list(map(parse_text, example.text)), label=None)
            return example._replace(text=parse_text(example.text), label=None)

        words = list(map(parse_text, _parse_list(example.text)))
        tags = list(map(parse_label, raw_tags))
        # Chinese data may have an unsegmented sentence with one tag per character.
        if len(words) == 1 and len(words[0]) == len(tags):
            words = list(words[0])
        if set(tags) <= {None, "_"}:
            return example._replace(text=words, label=None)
        if len(words) != len(tags) or None in tags:
            tag_count = len(tags) - tags.count(None)
            raise ValueError(f"expected one tag per word, got {tag_count} tags for {len(words)} words.")
        return example._replace(text=words, label=tags)

    @classmethod
    def from_examples(cls, train_examples: Sequence[Example], declared_labels: Sequence[str]) -> Self:
        if span_examples := list(filter(_has_spans, train_examples)):
            raw_text_task = cls([], _select_span_segmentation(span_examples))
            train_examples = [raw_text_task._convert_spans(example, Counter()) for example in train_examples]
        normalizer = LabelNormalizer(tag for example in train_examples for tag in example.label)
        labels = normalizer.get_sorted_labels(declared_labels)
        if len(labels) < 2:
            raise UserError(f"Every training word has the tag “{labels[0]}”. Check that task.label is the tag column.")
        if all(len(example.text) == 1 for example in train_examples):
            raise UserError(
                "Every training row is one word. Use one sentence per row, or the CoNLL format: a word and its tag on "
                "each line, separated by a space or a tab, and a blank line after each sentence."
            )
        return cls(labels, _detect_segmentation(train_examples))

    @classmethod
    def from_dict(cls, labels: list[str], state: dict[str, Any]) -> Self:
        return cls(labels, segmentation=state.get("cut", "han"))

    def to_dict(self) -> dict[str, Any]:
        return {"cut": self.segmentation}

    def describe_labels(self) -> str:
        description = super().describe_labels()
        if all(map(is_number, self.labels)):
            description += ". Entity F1 requires tag names, such as B-PER, instead of numbers."
        return description

    def normalize_labels(self, examples: list[Example], counters: Counter[str]) -> list[Example]:
        normalizer = LabelNormalizer(self.labels)
        normalized_examples = []
        for example in (self._convert_spans(raw_example, counters) for raw_example in examples):
            tags = example.label
            if tags:
                tags = [normalizer.normalize_label(tag, counters) for tag in tags]
            normalized_examples.append(example._replace(label=tags))
        return normalized_examples

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]:
        """Tokenize `examples`. A long sentence overflows into further sequences, so that every word gets a tag."""
        vocabulary = input_builder.vocabulary
        capacity = input_builder.get_capacity(is_pair=False)
        sentences = [self._split_words(example) for example in examples]
        distinct_words = list(dict.fromkeys(word for words in sentences for word in words))
        encodings = input_builder.encode(add_prefix_space(vocabulary.tokenizer, distinct_words))
        token_ids_by_word = {
            word: encoding.ids[:capacity] or [vocabulary.unk_token_id]
            for word, encoding in zip(distinct_words, encodings, strict=True)
        }

        features = []
        for example_index, words in enumerate(sentences):
            windows = list(_iter_windows([token_ids_by_word[word] for word in words], capacity))
            counters["texts_in_several_windows"] += len(windows) > 1
            for token_ids, word_positions in windows:
                sequence = input_builder.add_special_tokens(example_index, token_ids)
                features.append(sequence._replace(output_indices=np.array(word_positions, np.int32)))
        return features

    def build_targets(
        self, example: Example, features: list[InputFeatures], counters: Counter[str]
    ) -> list[np.ndarray]:
        label_ids = np.array([self.label2id[tag] for tag in example.label])
        word_counts = [len(sequence.output_indices) for sequence in features]
        return np.split(label_ids, np.cumsum(word_counts)[:-1])

    def compute_loss(self, outputs: Tensor, targets: Tensor, batch: PackedBatch) -> Tensor:
        return cross_entropy(outputs, targets, reduction="sum")

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        words = self._split_words(example)
        tags = [self.labels[label_id] for label_id in np.concatenate(outputs).argmax(axis=1)]
        row: Row = {"prediction": tags}
        if isinstance(example.text, str):
            row["words"] = words
        if self._has_entities:
            row["entities"] = [_format_entity(example.text, words, entity) for entity in _extract_entities(tags)]
        return row

    def compute_metrics(self, predictions: Sequence[Row], examples: Sequence[Example]) -> Metrics:
        """Return word accuracy, preceded for entity tags by entity-level F1, precision and recall as in seqeval."""
        predicted_tags = [row["prediction"] for row in predictions]
        reference_tags = [example.label for example in examples]
        accuracy = float((np.concatenate(predicted_tags) == np.concatenate(reference_tags)).mean())
        if not self._has_entities:
            return {"accuracy": accuracy}

        predicted_entities = _collect_entities(predicted_tags)
        reference_entities = _collect_entities(reference_tags)
        correct_count = len(predicted_entities & reference_entities)
        return {
            "f1": 2 * correct_count / max(len(predicted_entities) + len(reference_entities), 1),
            "precision": correct_count / max(len(predicted_entities), 1),
            "recall": correct_count / max(len(reference_entities), 1),
            "accuracy": accuracy,
        }

    def predict_baseline(self, train_examples: Sequence[Example], examples: Sequence[Example]) -> list[Row]:
        """Predict each word's most frequent tag in `train_examples`, and the majority tag for an unseen word."""
        word_tag_counts = Counter(
            word_and_tag for example in train_examples for word_and_tag in zip(example.text, example.label, strict=True)
        )
        # A word's most frequent tag comes last, so it overwrites the others.
        tags_by_word = {word: tag for (word, tag), _ in reversed(word_tag_counts.most_common())}
        tag_counts = Counter(tag for example in train_examples for tag in example.label)
        majority_tag, _ = tag_counts.most_common(1)[0]
        return [{"prediction": [tags_by_word.get(word, majority_tag) for word in example.text]} for example in examples]

    def _convert_spans(self, example: Example, counters: Counter[str]) -> Example:
        """Return `example` with words and BIO tags in place of a raw text and spans."""
        if not _has_spans(example):
            return example
        words, tags = tag_words(example.text, self._split_words(example), example.label, counters)
        return example._replace(text=words, label=tags)

    def _split_words(self, example: Example) -> list[str]:
        """Return the words of `example`. Raw text is split according to `segmentation`."""
        if not isinstance(example.text, str):
            return example.text
        if self.segmentation == "characters":
            return list("".join(example.text.split()))
        spaced_text = re.sub(f"{HAN_PATTERN}+", self._segment_han_match, example.text)
        return [word for word, _ in BertPreTokenizer().pre_tokenize_str(spaced_text)]

    def _segment_han_match(self, match: re.Match[str]) -> str:
        """Return the Han text of `match` with spaces around each of its words or characters."""
        han_text = match[0]
        words = rjieba.cut(han_text) if self.segmentation == "words" else list(han_text)
        return f" {' '.join(words)} "

    @cached_property
    def _has_entities(self) -> bool:
        return _is_entity_scheme(self.labels)


def _has_spans(example: Example) -> bool:
    return isinstance(example.label, tuple)


def _select_span_segmentation(examples: Sequence[Example]) -> str:
    """Return the `segmentation` whose words align with the spans of `examples`.

    Raise UserError if many spans have no entity text, and their offsets seem to follow another convention.
    """
    word_task = TokenClassificationTask([], "han")
    span_count = 0
    subword_count = 0
    inclusive_count = 0
    misaligned_count = 0
    for example in examples:
        inner_offsets = get_inner_offsets(example.text, word_task._split_words(example))
        for span in example.label:
            span_count += 1
            subword_count += span.start in inner_offsets or span.end in inner_offsets
            is_one_short = span.end in inner_offsets and span.end + 1 not in inner_offsets
            inclusive_count += span.text is None and is_one_short and example.text[span.end].isascii()
            splits_ascii_word = any(
                offset in inner_offsets and example.text[offset - 1 : offset + 1].isascii()
                for offset in (span.start, span.end)
            )
            misaligned_count += span.text is None and splits_ascii_word
    if 2 * inclusive_count > span_count:
        raise UserError(
            f"task.train: {inclusive_count:,} of {span_count:,} spans end one character before the end of a word. "
            "If their ends are inclusive, add 1 to each, or give each span its entity as “text”."
        )
    if misaligned_count > _MAX_SUBWORD_SPAN_FRACTION * span_count:
        raise UserError(
            f"task.train: {misaligned_count:,} of {span_count:,} spans start or end inside a word. Offsets must count "
            "characters from 0, not tokens or bytes. If they do, give each span its entity as “text”."
        )
    return "characters" if subword_count > _MAX_SUBWORD_SPAN_FRACTION * span_count else "han"


def _parse_list(cell: Any) -> list[Any]:
    """Return the items of `cell`: a list, the repr of a list as pandas writes it, or a space-separated string."""
    if isinstance(cell, list):
        return cell
    text = parse_text(cell).strip()
    if re.fullmatch(r"\[[\s,]*]", _LIST_ITEM_PATTERN.sub("", text)):
        return [ast.literal_eval(item) for item in _LIST_ITEM_PATTERN.findall(text)]
    return text.split()


def _detect_segmentation(examples: Sequence[Example]) -> str:
    """Return the value of `TokenClassificationTask.segmentation` that describes the words of `examples`."""
    if all(len(word) <= 1 for example in examples for word in example.text):
        return "characters"
    han_words = [word for example in examples for word in example.text if re.match(HAN_PATTERN, word)]
    multi_character_count = sum(len(word) > 1 for word in han_words)
    single_character_count = len(han_words) - multi_character_count
    return "words" if multi_character_count > single_character_count / 10 else "han"


def _iter_windows(tokenized_words: list[list[int]], capacity: int) -> Iterator[tuple[list[int], list[int]]]:
    """Group `tokenized_words` into windows of at most `capacity` tokens.

    Yield each window's token ids, and the position of each word's first token, where [CLS] is position 0.
    """
    token_ids: list[int] = []
    word_positions: list[int] = []
    for word_token_ids in tokenized_words:
        if len(token_ids) + len(word_token_ids) > capacity:
            yield token_ids, word_positions
            token_ids = []
            word_positions = []
        word_positions.append(len(token_ids) + 1)
        token_ids += word_token_ids
    yield token_ids, word_positions


def _is_entity_scheme(labels: Iterable[str]) -> bool:
    """Return True if most `labels` other than O are entity tags. The rest, such as 0 for O, are outside any entity."""
    tags = [label for label in labels if label.upper() != "O"]
    entity_tags = list(filter(_ENTITY_TAG_PATTERN.fullmatch, tags))
    has_unambiguous_tag = any(tag[0].upper() == "B" or len(tag) > 1 for tag in entity_tags)
    return 2 * len(entity_tags) > len(tags) and has_unambiguous_tag


def _extract_entities(tags: Sequence[str]) -> list[Entity]:
    """Return the entities in `tags`. As in conlleval, a continuation tag without a matching open entity starts one."""
    entities: list[Entity] = []
    is_entity_open = False
    for index, tag in enumerate(tags):
        match = _ENTITY_TAG_PATTERN.fullmatch(tag)
        if not match:
            is_entity_open = False
            continue
        prefix = match[1].upper()
        entity_type = match[2] or ""
        if is_entity_open and prefix in "IMEL" and entities[-1].type == entity_type:
            entities[-1] = Entity(entity_type, entities[-1].start, index + 1)
        else:
            entities.append(Entity(entity_type, index, index + 1))
        is_entity_open = prefix in "BIM"
    return entities


def _collect_entities(tag_sequences: Sequence[Sequence[str]]) -> set[tuple[int, Entity]]:
    """Return every entity in `tag_sequences`, with the index of its sequence."""
    return {(index, entity) for index, tags in enumerate(tag_sequences) for entity in _extract_entities(tags)}


def _format_entity(text: str | list[str], words: list[str], entity: Entity) -> Row:
    """Return the type, text and word range of `entity` and, if `text` is a string, its character range."""
    word_range = [entity.start, entity.stop]
    if isinstance(text, list):
        return {"type": entity.type, "text": _join_words(words, entity), "words": word_range}
    offsets = locate_words(text, words[: entity.stop])
    start, _ = offsets[entity.start]
    _, end = offsets[-1]
    return {"type": entity.type, "text": text[start:end], "words": word_range, "characters": [start, end]}


def _join_words(words: list[str], entity: Entity) -> str:
    """Return the `words` that `entity` spans, joined with spaces except next to Han characters."""
    is_character_level = all(len(word) <= 1 for word in words)
    separator = "" if is_character_level else " "
    entity_text = separator.join(words[entity.start : entity.stop])
    return re.sub(f"(?<={HAN_PATTERN}) | (?={HAN_PATTERN})", "", entity_text)
