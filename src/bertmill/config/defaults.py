"""The tables that let a run keep its recorded settings when a key is added or a default changes.

tests/config/test_defaults.py fails when either table is missing an entry, and says what to add.
"""

from dataclasses import dataclass
from typing import Any

# The value of each hashed key that is omitted from hashes, and that a stored config without the key is read with.
# Never change an entry: that renames existing runs. For a new key, add the value that reproduces the behavior from
# before the key existed.
BASELINE_VALUES: dict[str, Any] = {
    "seed": 0,
    "corpus.path": [],
    "corpus.dataset": None,
    "corpus.dataset_config": None,
    "corpus.dataset_split": "train",
    "corpus.dataset_revision": None,
    "corpus.weights": [],
    "corpus.layout": "auto",
    "corpus.text_column": None,
    "corpus.encoding": None,
    "corpus.deduplication": "auto",
    "corpus.filters": ["auto"],
    "corpus.languages": ["auto"],
    "corpus.thresholds": [],
    "corpus.decontaminate": [],
    "corpus.validation_path": [],
    "corpus.validation_share": 0.02,
    "corpus.seed": 0,
    "vocab.kind": "wordpiece",
    "vocab.size": 30522,
    "vocab.lowercase": True,
    "vocab.pretrained": None,
    "vocab.extend": 0,
    "examples.seq_len": 128,
    "examples.short_share": 0.1,
    "examples.long_seq_len": 512,
    "examples.long_share": 0.0,
    "objective.name": "mlm_nsp",
    "objective.teacher": None,
    "objective.masking": "token",
    "objective.dictionary": None,
    "objective.mask_rate": 0.15,
    "objective.final_mask_rate": None,
    "objective.masked_share": 0.8,
    "objective.replaced_share": 0.1,
    "objective._target_": None,
    "objective.params": {},
    "model.name": "bert",
    "model.kind": "bert",
    "model.layers": 12,
    "model.hidden_size": 768,
    "model.heads": 12,
    "model.feed_forward_size": 3072,
    "model.window": 64,
    "model.global_every": 3,
    "model.state_size": 512,
    "model.recurrent_gain": 0.6,
    "model.max_positions": 512,
    "model.positions": "learned",
    "model.init": "vectors",
    "model.dropout": 0.1,
    "model.pretrained": None,
    "model.default_lr": 0.0001,
    "model.default_warmup_share": 0.1,
    "model._target_": None,
    "model.params": {},
    "optim.name": "adamw",
    "optim.lr": None,
    "optim.warmup_steps": None,
    "optim.schedule": "linear",
    "optim.decay_fraction": 0.2,
    "optim.beta1": 0.9,
    "optim.beta2": 0.98,
    "optim.eps": 1e-06,
    "optim.weight_decay": 0.01,
    "optim.clip_norm": 1.0,
    "train.steps": 10000,
    "train.tokens": None,
    "train.epochs": None,
    "train.max_epochs": None,
    "train.hours": None,
    "train.branch_from": None,
    "train.skip_batches": 0,
    "train.batch_size": 32,
    "phases": [],
    "task.name": "classify",
    "task.train": None,
    "task.dev": None,
    "task.test": None,
    "task.dataset": None,
    "task.dataset_config": None,
    "task.text": None,
    "task.text_pair": None,
    "task.label": None,
    "task.encoding": None,
    "task.dev_share": 0.1,
    "task.max_examples": None,
    "task.max_length": None,
    "task.init": "pretrained",
    "task.freeze": False,
    "task.epochs": 3,
    "task.batch_size": None,
    "task.lr": None,
    "task.dropout": None,
    "task.seeds": 1,
    "task.metric": None,
    "task.eval_every": None,
}

SCHEMA_SOURCE = "schema"
UNSET = object()  # Stands for the value of a key that a YAML file does not set.


@dataclass(frozen=True, eq=False)
class ChangedDefault:
    """A change to one default value in the schema or in a bundled YAML file."""

    source: str  # `SCHEMA_SOURCE`, or a path such as "conf/model/bert_mini.yaml" or "pipelines/demo.yaml".
    key: str  # The dotted key within the source, such as "default_lr" in that model file.
    old_value: Any
    new_value: Any


# The value is unchanged, but from this version on, continued pretraining defaults to the dropout of its parent.
INHERITED_DROPOUT_CHANGE = ChangedDefault(SCHEMA_SOURCE, "model.dropout", 0.1, 0.1)

# Append only. Run records store the length of this list as their `defaults_version`, and version N means the defaults
# with the first N changes applied.
CHANGED_DEFAULTS: list[ChangedDefault] = [
    ChangedDefault(SCHEMA_SOURCE, "train.eval_every", 1000, None),
    ChangedDefault(SCHEMA_SOURCE, "train.steps", 10_000, -1),
    INHERITED_DROPOUT_CHANGE,
]


def get_defaults_version() -> int:
    return len(CHANGED_DEFAULTS)


def list_changes_since(defaults_version: int) -> tuple[ChangedDefault, ...]:
    return tuple(CHANGED_DEFAULTS[defaults_version:])
