"""The train, dev and test splits of a task, with counters for every row that is dropped or changed."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from xxhash import xxh3_64, xxh3_64_intdigest

from bertmill.config.schema import TaskConfig
from bertmill.runtime.errors import UserError
from bertmill.runtime.logs import format_counters
from bertmill.tasks.base import Example, Task, get_task_class
from bertmill.tasks.columns import Columns
from bertmill.tasks.normalization import normalize_for_comparison
from bertmill.tasks.readers import describe_columns, load_dataset_tables, read_examples
from bertmill.tasks.sources import open_split_tables
from bertmill.tasks.table import Table

logger = logging.getLogger(__name__)

_SPLIT_NAMES = ("train", "dev", "test")
# The names that the dev split may have in a Hugging Face dataset, in order of priority.
_DEV_SPLIT_ALIASES = ("validation", "dev", "valid", "validation_matched")
# A last row with one of these texts is a spreadsheet's totals row.
_TOTALS_ROW_TEXTS = ("total", "total:", "grand total", "合计", "总计")
# With fewer articles than this, the dev set is held out by passage instead of by article.
_MIN_ARTICLE_COUNT = 10
_MAX_LISTED_COLUMNS = 20
# A regression test set whose labels are not public, such as STS-B's in GLUE, has this label in every row.
_HIDDEN_LABEL = -1.0


@dataclass
class Split:
    examples: list[Example] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)
    description: str = ""  # Where the examples come from, for log lines and error messages.
    columns: Columns | None = None  # The columns of the split's first file.
    class_names: list[str] = field(default_factory=list)
    columns_by_table: dict[str, Columns] = field(default_factory=dict)
    has_hidden_labels: bool = False  # True if every label was `_HIDDEN_LABEL`, and has been replaced by None.

    @property
    def is_paired(self) -> bool:
        return self.examples[0].text_pair is not None

    @property
    def has_no_known_label(self) -> bool:
        """True if the split has labels, and none of them occurs in the training set."""
        label_count = 0
        for example in self.examples:
            if isinstance(example.label, list):
                label_count += len(example.label)
            elif example.label is not None:
                label_count += 1
        return label_count > 0 and self.counters["labels_unseen_in_training"] == label_count

    def format_summary(self) -> str:
        summary = f"{len(self.examples):,} examples ({self.description})"
        if counter_summary := format_counters(self.counters):
            summary += f"; {counter_summary}"
        return summary


@dataclass
class TaskData:
    task: Task
    splits: dict[str, Split]  # "train" and "dev", whose examples are all labeled, and optionally "test".

    @classmethod
    def load(cls, task_config: TaskConfig, workdir: Path) -> Self:
        """Read and validate the splits of `task_config`. If it has no dev split, hold one out from train."""
        task_class = get_task_class(task_config.name)
        splits = read_splits(task_config, task_class, workdir, _SPLIT_NAMES)
        train_split = drop_unlabeled_examples(splits["train"], "train")
        if task_class.is_pooled and not task_config.text:
            _reject_conflicting_labels(train_split)
        if "dev" not in splits:
            splits["dev"] = _split_dev_set(train_split, task_config.dev_share)
        _subsample_examples(train_split, task_config.max_examples)
        task = task_class.from_examples(train_split.examples, train_split.class_names)

        train_keys = {_normalize_key(_get_text_key(example)) for example in train_split.examples}
        for split_name, split in splits.items():
            raw_examples = split.examples
            split.examples = task.normalize_labels(raw_examples, split.counters)
            if split_name == "test" and task.is_pooled and _has_ids_as_labels(split, raw_examples):
                split.examples = [example._replace(id=example.label, label=None) for example in raw_examples]
                del split.counters["labels_unseen_in_training"]
                split.description += ", which holds ids"
            if split_name != "train":
                _validate_against_train(train_split, split, split_name)
                overlap_count = sum(_normalize_key(_get_text_key(example)) in train_keys for example in split.examples)
                split.counters["texts_also_in_train"] = overlap_count

        # Normalization turns missing-value markers into None, so there may be new unlabeled examples.
        for split_name in ("train", "dev"):
            drop_unlabeled_examples(splits[split_name], split_name)
        if test_split := splits.get("test"):
            unlabeled_count = sum(example.label is None for example in test_split.examples)
            test_split.counters["unlabelled_rows_predicted_only"] = unlabeled_count
        return cls(task, {split_name: splits[split_name] for split_name in _SPLIT_NAMES if split_name in splits})

    def log_summary(self) -> None:
        for split_name, split in self.splits.items():
            logger.info(f"finetune: {split_name}: {split.format_summary()}")
        if label_summary := self.task.describe_labels():
            logger.info(f"finetune: {label_summary}")

    def get_row_identifiers(self) -> list[tuple[int, str]]:
        """Return the row number and the id under which each dev and test prediction is reported.

        The result is hashed into the name of the fine-tuning directory, so its format must never change.
        """
        evaluation_splits = [split for split_name, split in self.splits.items() if split_name != "train"]
        return [(example.row, str(example.id)) for split in evaluation_splits for example in split.examples]

    def compute_digest(self) -> str:
        """Return a hash of the task and the examples, which does not depend on the paths or formats of the files.

        The digest is stored in results.json and hashed into directory names, so its input must never change.
        """
        digest = xxh3_64(self.task.format_for_digest().encode())
        for split_name, split in self.splits.items():
            labels = (_HIDDEN_LABEL if split.has_hidden_labels else example.label for example in split.examples)
            rows = (
                f"({example.text!r}, {example.text_pair!r}, {self.task.format_label_for_digest(label)})"
                for example, label in zip(split.examples, labels, strict=True)
            )
            digest.update(f"({split_name!r}, [{', '.join(rows)}])".encode())
        return digest.hexdigest()


def read_splits(
    task_config: TaskConfig, task_class: type[Task], workdir: Path, split_names: Sequence[str]
) -> dict[str, Split]:
    """Return those of `split_names` that `task_config` provides. Only hidden test labels are normalized, to None."""
    sources = {"train": task_config.train, "dev": task_config.dev, "test": task_config.test}
    dataset_tables = {}
    if task_config.dataset:
        dataset_tables = load_dataset_tables(task_config)
        default_dev_name = next((name for name in _DEV_SPLIT_ALIASES if name in dataset_tables), None)
        sources["train"] = task_config.train or "train"
        sources["dev"] = task_config.dev or default_dev_name

    splits: dict[str, Split] = {}
    reference_columns = None
    reference_table = None
    for split_name in split_names:
        source = sources[split_name]
        if not source:
            continue
        split = Split()
        needs_label = split_name != "test"
        if not task_config.dataset:
            column_names = task_class.column_aliases.get_candidate_names(task_config)
            if reference_columns and not reference_columns.text.isdigit():
                column_names.add(reference_columns.text.lower())
            tables = open_split_tables(task_config, split_name, workdir, column_names, split.counters, reference_table)
        elif source in dataset_tables:
            tables = [dataset_tables.pop(source)]
        else:
            raise UserError(
                f"task.{split_name}: {task_config.dataset} has no unused split “{source}”. "
                f"Available splits: {', '.join(dataset_tables)}."
            )
        train_labels = splits["train"].class_names if "train" in splits else []
        tables = [task_class.convert_table(table, task_config, train_labels) for table in tables]
        _read_tables(split, tables, task_class, task_config, needs_label, reference_columns)
        if split_name == "test" and all(example.label == _HIDDEN_LABEL for example in split.examples):
            split.examples = [example._replace(label=None) for example in split.examples]
            split.has_hidden_labels = True
        reference_columns = reference_columns or split.columns
        reference_table = reference_table or tables[0]
        splits[split_name] = split
    return splits


def drop_unlabeled_examples(split: Split, split_name: str) -> Split:
    """Remove the unlabeled examples from `split` in place, and return it. Raise UserError if none would remain."""
    labeled_examples = [example for example in split.examples if example.label is not None]
    if not labeled_examples:
        raise UserError(f"task.{split_name} has no labeled row ({split.description}). Check task.label.")
    split.counters["unlabelled_rows_left_out"] += len(split.examples) - len(labeled_examples)
    split.examples = labeled_examples
    return split


def _read_tables(
    split: Split,
    tables: list[Table],
    task_class: type[Task],
    task_config: TaskConfig,
    needs_label: bool,
    reference_columns: Columns | None,
) -> None:
    """Append the examples of `tables` to `split`, except rows without text and a trailing totals row."""
    for table in tables:
        label_cells: set[str] = set()
        columns, examples = read_examples(
            table,
            task_class,
            task_config,
            needs_label,
            split.counters,
            reference_columns=reference_columns or split.columns,
            label_cells=label_cells,
        )
        if split.columns is None:
            split.columns = columns
        if bool(columns.text_pair) != bool(split.columns.text_pair):
            raise UserError(f"Only one of {tables[0].name} and {table.name} has text pairs. Expected both or neither.")
        for example in examples:
            if example.text or example.text_pair:
                split.examples.append(example)
            else:
                split.counters["rows_without_text_left_out"] += 1
        if split.examples and _is_totals_row(split.examples[-1]):
            split.examples.pop()
            split.counters["rows_of_totals_left_out"] += 1
        try:
            task_class.validate_label_cells(label_cells)
        except ValueError as error:
            raise UserError(f"{table.name}, column “{columns.label}”: {error}") from None
        split.columns_by_table[table.name] = columns
        split.description = "; ".join(dict.fromkeys(map(describe_columns, split.columns_by_table.values())))
        split.class_names = table.class_names.get(columns.label or "", [])
    if not split.examples:
        raise UserError(f"{tables[0].name} has no text ({split.description}). Set task.text to the text column.")


def _is_totals_row(example: Example) -> bool:
    return str(example.text).lower() in _TOTALS_ROW_TEXTS and not example.text_pair


def _reject_conflicting_labels(split: Split) -> None:
    """Raise UserError if most texts in `split` have several labels, which an unused column may tell apart."""
    if not split.columns or not split.columns.unused:
        return
    keys = list(map(_get_text_key, split.examples))
    labeled_keys = {(key, example.label) for key, example in zip(keys, split.examples, strict=True)}
    label_counts = Counter(key for key, _ in labeled_keys)
    conflict_count = sum(label_counts[key] > 1 for key in keys)
    if 2 * conflict_count > len(keys):
        pair_names = filter(None, (split.columns.text_pair, *split.columns.unused[:_MAX_LISTED_COLUMNS]))
        raise UserError(
            f"task.train: {conflict_count:,} of {len(keys):,} rows have a text that also occurs with another label "
            f"({split.description}). Set task.text={split.columns.text} and, if the label depends on a second column, "
            f"task.text_pair to one of: {', '.join(pair_names)}."
        )


def _has_ids_as_labels(split: Split, raw_examples: list[Example]) -> bool:
    """Return True if the label column of `split` has no header, and distinct values that are not training labels."""
    is_positional = bool(split.columns and str(split.columns.label).isdigit())
    if not is_positional or not split.has_no_known_label:
        return False
    return len({example.label for example in raw_examples}) == len(raw_examples)


def _validate_against_train(train_split: Split, split: Split, split_name: str) -> None:
    """Raise UserError if only one of `split` and `train_split` has text pairs, or if they have no label in common."""
    if split.is_paired != train_split.is_paired:
        raise UserError(
            f"task.train has {train_split.description}, but task.{split_name} has {split.description}. "
            "Set task.text and task.text_pair."
        )
    if split.has_no_known_label:
        raise UserError(
            f"No label of task.{split_name}, such as “{_get_first_label(split)}”, occurs in task.train, "
            f"which has labels such as “{_get_first_label(train_split)}”."
        )


def _get_first_label(split: Split) -> Any:
    return next(example.label for example in split.examples if example.label is not None)


def _split_dev_set(train_split: Split, dev_fraction: float) -> Split:
    """Move about `dev_fraction` of the examples from `train_split` to a new split, and return it.

    Examples are selected by a hash of their group key or their text. Keys that are equal after normalization share
    one hash, so duplicates stay in the same split. The result depends on neither the seed nor the row order.
    """
    examples = train_split.examples
    group_keys = [example.group_key or _get_text_key(example) for example in examples]
    if examples[0].group_key and len(set(group_keys)) < _MIN_ARTICLE_COUNT:
        group_keys = [example.text_pair for example in examples]
    key_hashes = _hash_group_keys(group_keys)
    distinct_hashes = sorted(set(key_hashes))
    if len(distinct_hashes) < 2:
        raise UserError("task.train has only one distinct text, so no dev set can be held out. Set task.dev.")

    target_count = max(round(dev_fraction * len(examples)), 1)
    # The upper bound keeps at least one group in the training set.
    threshold = min(sorted(key_hashes)[target_count - 1], distinct_hashes[-2])
    dev_split = Split(description="held out from train")
    train_split.examples = []
    for example, key_hash in zip(examples, key_hashes, strict=True):
        destination = dev_split if key_hash <= threshold else train_split
        destination.examples.append(example)
    train_split.counters["set_aside_for_dev"] = len(dev_split.examples)
    return dev_split


def _subsample_examples(split: Split, max_examples: int | None) -> None:
    """Keep at most `max_examples` examples in `split`. A smaller limit keeps a subset of what a larger one keeps."""
    if not max_examples or len(split.examples) <= max_examples:
        return
    split.counters["beyond_max_examples"] = len(split.examples) - max_examples
    # The salt "limit" makes this order independent of the dev split. Changing it would select different examples.
    shuffled_examples = sorted(split.examples, key=lambda example: _hash_key((_get_text_key(example), "limit")))
    split.examples = shuffled_examples[:max_examples]


def _get_text_key(example: Example) -> tuple[str, str | None]:
    """Return the text and the text pair of `example`. This must remain a plain tuple, because its repr is hashed."""
    text = example.text if isinstance(example.text, str) else " ".join(example.text)
    return text, example.text_pair


def _normalize_key(key: Any) -> tuple[str, ...]:
    """Return the normalized form of `key`, which is a text key or a group key."""
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(normalize_for_comparison(str(part)) for part in parts if part is not None)


def _hash_group_keys(keys: list[Any]) -> list[int]:
    """Return a hash for each of `keys`, which is the same for keys that are equal after normalization.

    A key without such duplicates is hashed unnormalized, because the digests of stored fine-tunings depend on that.
    """
    normalized_keys = {key: _normalize_key(key) for key in dict.fromkeys(keys)}
    representatives: dict[tuple[str, ...], Any] = {}
    for key in sorted(normalized_keys, key=repr):
        representatives.setdefault(normalized_keys[key], key)
    return [_hash_key(representatives[normalized_keys[key]]) for key in keys]


def _hash_key(key: object) -> int:
    return xxh3_64_intdigest(repr(key).encode())
