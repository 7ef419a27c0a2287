"""The plan of a fine-tuning: its encoder source, data, resolved settings and output directory."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from bertmill.config.registry import ENCODERS
from bertmill.config.resolution import FINETUNING_SHARED_KEYS, flatten_config, select_non_baseline_values
from bertmill.config.schema import Config, ObjectiveConfig, TaskConfig
from bertmill.config.validation import validate_model_compatibility, validate_task_length
from bertmill.data.vocab.tokenizer import compute_tokenizer_digests, list_tokenizer_files
from bertmill.hub.family import read_encoder_config
from bertmill.hub.identity import compute_model_fingerprint
from bertmill.hub.model_files import find_config_path
from bertmill.hub.trained_length import compute_trained_length, read_trained_length
from bertmill.hub.vocabulary import load_model_vocabulary
from bertmill.models.config import EncoderConfig
from bertmill.runs.run import Run
from bertmill.runs.step_exports import parse_checkpoint_path
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import get_sidecar_path
from bertmill.tasks.base import Metrics
from bertmill.tasks.splits import TaskData

# The settings that are stored in results.json and, where they differ from their defaults, hashed into the directory
# name. The keys that select the data, such as `task.train` and `task.label`, are covered by the data digest instead.
_TASK_KEYS = (
    "task.name",
    "task.dev_share",
    "task.max_examples",
    "task.max_length",
    "task.init",
    "task.freeze",
    "task.epochs",
    "task.batch_size",
    "task.lr",
    "task.dropout",
    "task.seeds",
    "task.metric",
)

# The default learning rate for BERT-base. A smaller hidden size needs a higher one.
_BASE_HIDDEN_SIZE = 768
_BASE_LEARNING_RATE = 4e-5
# A head on a frozen encoder (a linear probe) needs a much higher learning rate.
_FROZEN_LEARNING_RATE = 2e-3
_DEFAULT_MAX_LENGTH = 512
_MAX_TITLE_LENGTH = 40


class FileIdentity(NamedTuple):
    """The identity of an encoder whose files the user may replace."""

    content: Any
    released: Any  # What release 1a935a9 hashed instead. It only finds the directories of that release.


@dataclass(frozen=True)
class EncoderSource:
    """The location of the encoder to fine-tune. An earlier stage may not have written it yet."""

    path: Path  # Contains the vocabulary and, unless the initialization is random, the weights.
    encoder_config: EncoderConfig  # Its vocabulary size is an upper bound until the vocabulary is trained.
    identity: Any  # Hashed into the directory name. It changes whenever the weights would.
    is_vocabulary_only: bool = False  # Whether a config.json at `path` describes another model.

    @classmethod
    def from_directory(cls, model_directory: Path) -> Self:
        paths = [
            *list_tokenizer_files(model_directory),
            *model_directory.glob("*.safetensors"),
            *model_directory.glob("pytorch_model.bin"),
        ]
        encoder_config = read_encoder_config(model_directory, 0)
        file_versions = [_get_file_version(path) for path in paths]
        identity = FileIdentity(compute_model_fingerprint(model_directory), file_versions)
        return cls(model_directory, encoder_config, identity)

    @classmethod
    def from_vocabulary(cls, tokenizer_path: Path, source_name: str, encoder_config: EncoderConfig) -> Self:
        """Return a randomly initialized encoder for `vocab.pretrained=source_name`, which is at `tokenizer_path`."""
        shape = encoder_config.to_dict()
        identity = FileIdentity([compute_tokenizer_digests(tokenizer_path), shape], [source_name, shape])
        return cls(tokenizer_path, encoder_config, identity, is_vocabulary_only=True)

    @property
    def content_identity(self) -> Any:
        return self.identity.content if isinstance(self.identity, FileIdentity) else self.identity

    @property
    def released_identity(self) -> Any:
        return self.identity.released if isinstance(self.identity, FileIdentity) else self.identity

    def resolve_encoder_config(self, vocab_size: int, dropout: float) -> EncoderConfig:
        """Return the config stored at `path`, or else the planned one with the actual `vocab_size`."""
        if not self.is_vocabulary_only and find_config_path(self.path):
            return read_encoder_config(self.path, dropout)
        return replace(self.encoder_config, vocab_size=vocab_size, dropout=dropout)


def _get_file_version(path: Path) -> tuple[int, str | int]:
    """Return the file's size, with its content hash if it is in the Hub cache or else its modification time."""
    status = path.stat()
    target_path = path.resolve()
    # A file in the Hub cache is a symlink to a blob that is named by its content hash.
    if "blobs" in target_path.parts:
        return status.st_size, target_path.name
    return status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class FinetuningPlan:
    """Everything that determines a fine-tuning. Construction validates the settings against the encoder and data."""

    config: Config
    encoder_source: EncoderSource
    data: TaskData

    def __post_init__(self) -> None:
        if self.settings.metric not in self.baseline:
            raise UserError(
                f"task.metric={self.settings.metric} is not computed for this data. "
                f"Choose from: {', '.join(self.baseline)}."
            )
        encoder_config = self.encoder_source.encoder_config
        # The pretraining objective is irrelevant to fine-tuning, so it is reset to the default.
        validate_model_compatibility(replace(self.config, objective=ObjectiveConfig()), encoder_config.kind)
        validate_task_length(self.settings.max_length, encoder_config.max_positions)
        if self.config.model.pretrained and not self.config.has_pretraining and not self.directory.exists():
            load_model_vocabulary(self.encoder_source.path)

    @property
    def settings(self) -> TaskConfig:
        """The task config, with the defaults that depend on the encoder and the data resolved."""
        if self._released_directory:
            return self._resolve_settings(self._released_max_length)
        max_length = self._default_max_length
        if self.config.has_pretraining and (self.encoder_source.path / "config.json").exists():
            # The exported checkpoint may precede the steps with long sequences, which is known only now.
            max_length = min(max_length, read_trained_length(self.encoder_source.path))
        return self._resolve_settings(max_length)

    @cached_property
    def baseline(self) -> Metrics:
        """The dev scores of the task's trivial baseline."""
        task = self.data.task
        train_examples = self.data.splits["train"].examples
        dev_examples = self.data.splits["dev"].examples
        return task.compute_metrics(task.predict_baseline(train_examples, dev_examples), dev_examples)

    @property
    def experiment(self) -> dict[str, Any]:
        """The settings that affect the result, by dotted key."""
        return self._select_experiment(self.settings)

    @cached_property
    def title(self) -> str:
        """A short name for the data, such as `sst2` for sst2/train.tsv."""
        task_config = self.config.task
        path = Path(task_config.dataset_config or task_config.dataset or str(task_config.train))
        stem = path.name.partition(".")[0]
        words = [word for word in re.findall(r"[^\W_]+", stem) if word.lower() != "train"]
        if not words:
            words = re.findall(r"\w+", path.parent.name)
        return "-".join(words)[:_MAX_TITLE_LENGTH] or task_config.name

    @cached_property
    def digest(self) -> str:
        return self.data.compute_digest()

    @cached_property
    def directory(self) -> Path:
        """The output directory, whose name ends in a hash of the settings, the encoder and the examples."""
        if self._released_directory:
            return self._released_directory
        identity = self.encoder_source.content_identity
        settings = self._resolve_settings(self._default_max_length)
        # The exported checkpoint of a new run may precede its steps with long sequences.
        config = self.config
        has_several_lengths = len(config.index_lengths) > 1
        may_be_shorter = config.has_pretraining and has_several_lengths and not Run.from_config(config).is_from_release
        has_new_default = may_be_shorter or self._default_max_length != self._released_max_length
        if has_new_default and settings.max_length == self._released_max_length:
            # Otherwise the command without task.max_length would take this directory for a released one.
            identity = [identity, "task.max_length" if config.task.max_length else "trained length"]
        return self._compute_directory(settings, identity)

    @cached_property
    def pretraining_step(self) -> int | None:
        """The step of the checkpoint that is fine-tuned, or None if the encoder is not given as a checkpoint."""
        source = self.config.model.pretrained
        checkpoint = parse_checkpoint_path(Path(source)) if source and not self.config.has_pretraining else None
        return checkpoint[1] if checkpoint else None

    @property
    def seeds(self) -> range:
        return range(self.config.seed, self.config.seed + self.settings.seeds)

    def get_run(self, seed: int) -> Run:
        return Run(self.directory / f"seed-{seed}")

    @cached_property
    def _default_max_length(self) -> int:
        """The encoder's trained length, up to 512. A random baseline gets that of the encoder it is compared with."""
        config = self.config
        source = self.encoder_source
        if config.has_pretraining or (config.corpus.is_configured and not config.model.pretrained):
            trained_length = compute_trained_length(config)
        elif source.is_vocabulary_only:
            trained_length = source.encoder_config.max_positions
        else:
            trained_length = read_trained_length(source.path)
        return min(trained_length, source.encoder_config.max_positions, _DEFAULT_MAX_LENGTH)

    @property
    def _released_max_length(self) -> int:
        """The default for `task.max_length` in release 1a935a9."""
        return min(self.encoder_source.encoder_config.max_positions, _DEFAULT_MAX_LENGTH)

    @cached_property
    def _released_directory(self) -> Path | None:
        """The directory that release 1a935a9 gave this command, if the fine-tuning was started or submitted there."""
        settings = self._resolve_settings(self._released_max_length)
        directory = self._compute_directory(settings, self.encoder_source.released_identity)
        return directory if directory.exists() or get_sidecar_path(directory, "job").exists() else None

    def _resolve_settings(self, default_max_length: int) -> TaskConfig:
        task_config = self.config.task
        learning_rate = task_config.lr
        if learning_rate is None:
            learning_rate = compute_default_learning_rate(self.encoder_source.encoder_config, task_config.freeze)
        return replace(
            task_config,
            lr=learning_rate,
            max_length=task_config.max_length or default_max_length,
            metric=task_config.metric or next(iter(self.baseline)),
        )

    def _select_experiment(self, settings: TaskConfig) -> dict[str, Any]:
        task_values = flatten_config(settings, "task.")
        task_settings = {key: task_values[key] for key in _TASK_KEYS}
        shared_settings = {
            key: value for key, value in flatten_config(self.config).items() if key in FINETUNING_SHARED_KEYS
        }
        return task_settings | shared_settings

    def _compute_directory(self, settings: TaskConfig, encoder_identity: Any) -> Path:
        hash_inputs = [
            select_non_baseline_values(self._select_experiment(settings)),
            encoder_identity,
            self.digest,
            self.data.get_row_identifiers(),
        ]
        name_parts = [self.title]
        if self.pretraining_step is not None:
            name_parts.append(f"step-{self.pretraining_step}")
        if settings.init == "random":
            name_parts.append("random")
        if settings.freeze:
            name_parts.append("frozen")
        name_parts.append(compute_fingerprint(hash_inputs)[:8])
        return Run.from_config(self.config).finetuning_root / "-".join(name_parts)


def compute_task_fingerprint(task_config: TaskConfig, data: TaskData) -> str:
    """Return a hash of the task settings and the examples, which is the same for every encoder."""
    task_values = flatten_config(task_config, "task.")
    settings = select_non_baseline_values({key: task_values[key] for key in _TASK_KEYS})
    return compute_fingerprint([settings, data.compute_digest()])


def compute_default_learning_rate(encoder_config: EncoderConfig, is_frozen: bool) -> float:
    """Return the default for `task.lr`, rounded to two significant digits."""
    if is_frozen:
        return _FROZEN_LEARNING_RATE
    size_factor = (_BASE_HIDDEN_SIZE / encoder_config.hidden_size) ** 1.5
    learning_rate = _BASE_LEARNING_RATE * size_factor * ENCODERS[encoder_config.kind].task_lr_factor
    return float(f"{learning_rate:.1e}")
