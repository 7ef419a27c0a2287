"""Every config key, with its type, constraint and default. docs/configuration.md documents them.

The dataclasses are frozen: derive a modified config with `dataclasses.replace`. They have slots, so that a misspelled
key such as Hydra's `+typo=1` raises an error instead of being ignored.
"""

__lazy_modules__ = ["pydantic"]

from collections.abc import Collection
from copy import copy
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Self, get_origin

import pydantic
from annotated_types import Interval

from bertmill.config.defaults import BASELINE_VALUES
from bertmill.config.registry import ENCODERS, OBJECTIVES, TASKS
from bertmill.runtime.errors import UserError

# A list of strings after resolution. Users may also set a single string, a union that OmegaConf cannot express.
StringList = Annotated[Any, "a string or a list of strings"]
VOCABULARY_KINDS = ("wordpiece", "bpe", "word", "char")
SCHEDULE_NAMES = ("linear", "cosine", "wsd", "constant")
OUTPUT_SUFFIXES = (".jsonl", ".csv", ".tsv", ".npy")  # The formats of `predict.output`.
# This requests the default budget. Resolution replaces it, so `train.steps` is positive in all other code.
AUTO_STEP_COUNT = -1
DEFAULT_STEP_COUNT = 10_000
# The limit of a derived step count. The name of a checkpoint has eight digits.
MAX_STEP_COUNT = 10**8 - 1
BUDGET_KEYS = ("train.steps", "train.hours", "train.tokens", "train.epochs")
# These hold the keyword arguments of a `_target_` class. An override may set one of them, as in model.params.NAME.
PARAMS_KEYS = ("model.params", "objective.params")

_POSITIVE = Interval(ge=1)
_NON_NEGATIVE = Interval(ge=0)
_FRACTION = Interval(ge=0, le=1)
_SEED = Interval(ge=0, le=2**32)
_SEQUENCE_LENGTH = Interval(ge=8, le=32_768)
_DIMENSION = Interval(ge=1, le=2**20)
_DROPOUT = Interval(ge=0, le=0.9)
_MASK_RATE = Interval(ge=0.01, le=1)
_ADAM_BETA = Interval(ge=0, le=0.99999)
_TOKEN_COUNT = Interval(ge=1, le=10**15)
_EPOCH_COUNT = Interval(ge=0.001, le=10**6)
_POSITIVE_FRACTION = Interval(ge=0.0001, le=1)
_MASKING_UNITS = ("token", "word", "span")


@dataclass(frozen=True, eq=False)
class OneOf:
    """A pydantic constraint that accepts the items of `choices`.

    Unlike `Literal`, which OmegaConf does not support, it reads `choices` at validation time, so it accepts an entry
    that is added to a registry after import.
    """

    choices: Collection[object]

    def __get_pydantic_core_schema__(self, source_type: Any, handler: Any) -> Any:
        return pydantic.AfterValidator(self._validate_choice).__get_pydantic_core_schema__(source_type, handler)

    def _validate_choice(self, value: object) -> object:
        if value not in self.choices:
            raise ValueError(f"expected one of {list(self.choices)}, got {value!r}")
        return value


@dataclass(frozen=True, slots=True)
class CorpusConfig:
    path: StringList = field(default_factory=list)
    dataset: str | None = None
    dataset_config: str | None = None
    dataset_split: str = "train"
    dataset_revision: str | None = None
    weights: list[float] = field(default_factory=list)
    layout: Annotated[str, OneOf(("auto", "blocks", "lines", "file", "wrapped"))] = "auto"
    # After resolution, this is None, one name, or a list of several. A single name is hashed as a string.
    text_column: StringList = None
    encoding: str | None = None
    # "auto" cleans only web pages.
    deduplication: Annotated[str, OneOf(("auto", "exact", "minhash"))] = "auto"
    filters: StringList = field(default_factory=lambda: ["auto"])
    languages: StringList = field(default_factory=lambda: ["auto"])
    thresholds: StringList = field(default_factory=list)
    decontaminate: StringList = field(default_factory=list)
    validation_path: StringList = field(default_factory=list)
    validation_share: Annotated[float, Interval(ge=0, le=0.5)] = 0.02
    seed: Annotated[int, _SEED] = 0

    @property
    def is_configured(self) -> bool:
        return bool(self.path or self.dataset)

    @property
    def text_columns(self) -> list[str]:
        """The names in the resolved `text_column`. The list is empty if the column is to be detected."""
        return [self.text_column] if isinstance(self.text_column, str) else list(self.text_column or ())


@dataclass(frozen=True, slots=True)
class VocabConfig:
    kind: Annotated[str, OneOf(VOCABULARY_KINDS)] = "wordpiece"
    size: Annotated[int, Interval(ge=16, le=1_000_000)] = 30522
    lowercase: bool = True
    pretrained: str | None = None
    extend: Annotated[int, Interval(ge=0, le=100_000)] = 0


@dataclass(frozen=True, slots=True)
class ExamplesConfig:
    seq_len: Annotated[int, _SEQUENCE_LENGTH] = 128
    short_share: Annotated[float, _FRACTION] = 0.1
    long_seq_len: Annotated[int, _SEQUENCE_LENGTH] = 512
    long_share: Annotated[float, _FRACTION] = 0.0


@dataclass(frozen=True, slots=True)
class ObjectiveConfig:
    name: Annotated[str, OneOf(OBJECTIVES)] = "mlm_nsp"
    teacher: str | None = None
    masking: Annotated[str, OneOf(_MASKING_UNITS)] = "token"
    dictionary: str | None = None
    mask_rate: Annotated[float, _MASK_RATE] = 0.15
    final_mask_rate: Annotated[float | None, _MASK_RATE] = None
    masked_share: Annotated[float, _FRACTION] = 0.8
    replaced_share: Annotated[float, _FRACTION] = 0.1
    _target_: str | None = None
    params: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def uses_sentence_pairs(self) -> bool:
        return OBJECTIVES[self.name].uses_sentence_pairs

    @property
    def metric_prefix(self) -> str:
        """The prefix of the token-level metrics, such as `mlm` in `val/mlm_loss`."""
        return OBJECTIVES[self.name].metric_prefix


@dataclass(frozen=True, slots=True)
class ModelConfig:
    name: str = "bert"
    kind: Annotated[str, OneOf(ENCODERS)] = "bert"
    layers: Annotated[int, Interval(ge=1, le=1000)] = 12
    hidden_size: Annotated[int, Interval(ge=4, le=2**20)] = 768
    heads: Annotated[int, _POSITIVE] = 12
    feed_forward_size: Annotated[int, _DIMENSION] = 3072
    window: Annotated[int, _POSITIVE] = 64
    global_every: Annotated[int, _POSITIVE] = 3
    state_size: Annotated[int, _DIMENSION] = 512
    recurrent_gain: Annotated[float, Interval(ge=0, le=100)] = 0.6
    max_positions: Annotated[int, _DIMENSION] = 512
    positions: Annotated[str, OneOf(("learned", "sinusoidal"))] = "learned"
    init: Annotated[str, OneOf(("vectors", "neighbours", "normal"))] = "vectors"
    dropout: Annotated[float, _DROPOUT] = 0.1
    pretrained: str | None = None
    # These suit the model's size, and apply where `optim.lr` and `optim.warmup_steps` are not set.
    default_lr: Annotated[float, _NON_NEGATIVE] = 1e-4
    default_warmup_share: Annotated[float, _FRACTION] = 0.1
    _target_: str | None = None
    params: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class OptimConfig:
    name: Annotated[str, OneOf(("adamw", "muon"))] = "adamw"
    lr: Annotated[float | None, _NON_NEGATIVE] = None
    warmup_steps: Annotated[int | None, _NON_NEGATIVE] = None
    schedule: Annotated[str, OneOf(SCHEDULE_NAMES)] = "linear"
    decay_fraction: Annotated[float, _POSITIVE_FRACTION] = 0.2
    beta1: Annotated[float, _ADAM_BETA] = 0.9
    beta2: Annotated[float, _ADAM_BETA] = 0.98
    eps: Annotated[float, Interval(ge=1e-30, le=1)] = 1e-6
    weight_decay: Annotated[float, _NON_NEGATIVE] = 0.01
    clip_norm: Annotated[float, _NON_NEGATIVE] = 1.0


@dataclass(frozen=True, slots=True)
class TrainConfig:
    steps: Annotated[int, _POSITIVE] = AUTO_STEP_COUNT
    tokens: Annotated[float | None, _TOKEN_COUNT] = None
    epochs: Annotated[float | None, _EPOCH_COUNT] = None
    max_epochs: Annotated[float | None, _EPOCH_COUNT] = None
    hours: Annotated[float | None, Interval(ge=0.001, le=100_000)] = None
    branch_from: str | None = None
    skip_batches: Annotated[int, _NON_NEGATIVE] = 0
    batch_size: Annotated[int, _POSITIVE] = 32
    micro_batch_size: Annotated[int | None, _POSITIVE] = None
    devices: Annotated[int | None, _POSITIVE] = None
    nodes: Annotated[int, _POSITIVE] = 1
    precision: Annotated[str, OneOf(("auto", "fp32", "bf16", "fp16"))] = "auto"
    compile: Annotated[bool | str, OneOf(("auto", True, False))] = "auto"
    activation_checkpointing: bool = False
    log_every: Annotated[int, _POSITIVE] = 10
    eval_every: Annotated[int | None, _POSITIVE] = None
    eval_examples: Annotated[int, _POSITIVE] = 1024
    checkpoint_every: Annotated[int, _POSITIVE] = 1000
    checkpoint_minutes: Annotated[float, _NON_NEGATIVE] = 30.0
    keep_checkpoints: Annotated[int, _POSITIVE] = 2
    keep_every: Annotated[int | None, _POSITIVE] = None


@dataclass(frozen=True, slots=True)
class PhaseConfig:
    """One entry of `phases`. A setting that is None keeps its value from the previous phase."""

    name: str
    # A phase has at most one of these four budgets. Once the data is known, `steps` is derived from the next two.
    steps: Annotated[int | None, _POSITIVE] = None
    tokens: Annotated[float | None, _TOKEN_COUNT] = None
    epochs: Annotated[float | None, _EPOCH_COUNT] = None
    share: Annotated[float | None, _POSITIVE_FRACTION] = None
    seq_len: Annotated[int | None, _SEQUENCE_LENGTH] = None
    rope_theta: Annotated[float | None, Interval(ge=1, le=10**12)] = None
    weights: list[float] | None = None
    masking: Annotated[str, OneOf(_MASKING_UNITS)] | None = None
    mask_rate: Annotated[float | None, _MASK_RATE] = None
    final_mask_rate: Annotated[float | None, _MASK_RATE] = None
    batch_size: Annotated[int | None, _POSITIVE] = None
    initial_batch_share: Annotated[float | None, _POSITIVE_FRACTION] = None
    lr: Annotated[float | None, Interval(ge=0, le=1000)] = None
    schedule: Annotated[str, OneOf(SCHEDULE_NAMES)] | None = None
    decay_fraction: Annotated[float | None, _POSITIVE_FRACTION] = None

    @property
    def has_budget(self) -> bool:
        return bool(self.steps or self.tokens or self.epochs or self.share)


@dataclass(frozen=True, slots=True)
class ExportConfig:
    step: Annotated[int | None, _POSITIVE] = None


@dataclass(frozen=True, slots=True)
class TaskConfig:
    name: Annotated[str, OneOf(TASKS)] = "classify"
    train: str | None = None
    dev: str | None = None
    test: str | None = None
    dataset: str | None = None
    dataset_config: str | None = None
    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    encoding: str | None = None
    dev_share: Annotated[float, Interval(ge=0.001, le=0.9)] = 0.1
    max_examples: Annotated[int | None, _POSITIVE] = None
    max_length: Annotated[int | None, _SEQUENCE_LENGTH] = None
    init: Annotated[str, OneOf(("pretrained", "random"))] = "pretrained"
    freeze: bool = False
    epochs: Annotated[int, _POSITIVE] = 3
    batch_size: Annotated[int | None, _POSITIVE] = None
    lr: Annotated[float | None, _NON_NEGATIVE] = None
    dropout: Annotated[float | None, _DROPOUT] = None
    seeds: Annotated[int, _POSITIVE] = 1
    metric: str | None = None
    eval_every: Annotated[int | None, _POSITIVE] = None

    @property
    def is_configured(self) -> bool:
        return bool(self.train or self.dataset)


@dataclass(frozen=True, slots=True)
class PredictConfig:
    text: str | None = None
    text_pair: str | None = None
    input: str | None = None
    output: str | None = None
    mode: Annotated[str, OneOf(("auto", "fill", "pair", "vectors"))] = "auto"

    @property
    def has_matrix_output(self) -> bool:
        return (self.output or "").lower().endswith(".npy")


@dataclass(frozen=True, slots=True)
class ClusterConfig:
    account: str | None = None
    setup: StringList = field(default_factory=list)
    container: str | None = None
    python: str | None = None
    # These apply to the training job.
    partition: str | None = None
    time: str = "24:00:00"
    gpus: Annotated[int, _NON_NEGATIVE] = 1
    gpu_type: str | None = None
    cpus_per_task: Annotated[int, _POSITIVE] = 4
    memory: str | None = None
    warning_seconds: Annotated[int, Interval(ge=1, le=65_535)] = 300
    options: StringList = field(default_factory=list)
    # These apply to the jobs that need no GPU: the data stages and the export.
    data_partition: str | None = None
    data_time: str = "12:00:00"
    data_cpus: Annotated[int, _POSITIVE] = 8
    data_tasks: Annotated[int | None, _POSITIVE] = None
    data_memory: str | None = None
    data_options: StringList = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class WandbConfig:
    mode: Annotated[str, OneOf(("auto", "online", "offline", "disabled"))] = "auto"
    project: str = "bertmill"
    entity: str | None = None
    group: str | None = None
    tags: StringList = field(default_factory=list)
    log_text: bool = False


@dataclass(frozen=True, slots=True)
class InspectConfig:
    count: Annotated[int, _POSITIVE] = 5
    json: bool = False
    text: str | None = None


@dataclass(frozen=True, slots=True)
class CompareConfig:
    runs: StringList = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Config:
    workdir: str = "work"
    name: str | None = None
    seed: Annotated[int, _SEED] = 0
    workers: Annotated[int | None, _POSITIVE] = None
    strategy: Annotated[str, OneOf(("auto", "ddp", "zero1", "zero2", "zero3"))] = "auto"
    each: StringList = field(default_factory=list)
    # Fine-tuning also scores the untouched `model.pretrained`, and writes a table of both. `pipeline=adapt` sets it.
    compare_pretrained: bool = False
    corpus: CorpusConfig = field(default_factory=CorpusConfig)
    vocab: VocabConfig = field(default_factory=VocabConfig)
    examples: ExamplesConfig = field(default_factory=ExamplesConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    # Each entry has the keys of a PhaseConfig that are set, so a new key changes no hash.
    phases: list[Any] = field(default_factory=list)
    export: ExportConfig = field(default_factory=ExportConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    predict: PredictConfig = field(default_factory=PredictConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    inspect: InspectConfig = field(default_factory=InspectConfig)
    compare: CompareConfig = field(default_factory=CompareConfig)

    @property
    def has_pretraining(self) -> bool:
        """False if a task is fine-tuned from an existing encoder or from random initialization."""
        return not self.task.is_configured or (self.corpus.is_configured and self.task.init == "pretrained")

    @property
    def phase_configs(self) -> list[PhaseConfig]:
        return [PhaseConfig(**entry) for entry in self.phases]

    @property
    def has_phase_budgets(self) -> bool:
        """Whether there are phases, and each has a budget. Their sum is then the length of the run."""
        return bool(self.phases) and all(phase.has_budget for phase in self.phase_configs)

    @property
    def phase_step_count(self) -> int | None:
        """The sum of the `steps` of the phases, or None unless each phase has that key."""
        step_counts = [phase.steps or 0 for phase in self.phase_configs]
        return sum(step_counts) if step_counts and all(step_counts) else None

    @property
    def has_deferred_step_count(self) -> bool:
        """Whether the step count depends on the data or the hardware, and so is known only when the run starts."""
        train = self.train
        has_phase_budget = any(phase.tokens or phase.epochs for phase in self.phase_configs)
        return bool(train.hours or train.tokens or train.epochs or train.max_epochs or has_phase_budget)

    @property
    def has_stable_start(self) -> bool:
        """Whether the learning rate is constant after the warmup. The first steps then ignore the step count."""
        first_schedule = self.phase_configs[0].schedule if self.phases else None
        return (first_schedule or self.optim.schedule) in ("wsd", "constant")

    @property
    def index_lengths(self) -> dict[str, int]:
        """The sequence length of each window index, by artifact name. Validation uses the first."""
        lengths = {"examples": self.examples.seq_len}
        if self.examples.long_share:
            lengths["long_examples"] = self.examples.long_seq_len
        for phase in self.phase_configs:
            if phase.seq_len and phase.seq_len not in lengths.values():
                lengths[f"examples_{phase.seq_len}"] = phase.seq_len
        return lengths

    @property
    def max_seq_len(self) -> int:
        return max(self.index_lengths.values())

    @property
    def uses_word_boundaries(self) -> bool:
        masking_units = {self.objective.masking, *(phase.masking for phase in self.phase_configs)}
        return bool(masking_units - {"token", None})

    @property
    def run_directory(self) -> Path:
        return Path(self.workdir, "runs", str(self.name))

    def to_dict(self) -> dict[str, Any]:
        """Return the values as nested dicts, as they are stored in run records and config snapshots."""
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Return the config that `to_dict` stored as `values`.

        A key that did not exist then gets its baseline value or, if it is not hashed, its default.
        """
        return _build_section(cls, values)


def _build_section(section_class: Any, values: dict[str, Any], prefix: str = "") -> Any:
    field_types = {section_field.name: section_field.type for section_field in fields(section_class)}
    if unknown_names := sorted(values.keys() - field_types.keys()):
        raise UserError(
            f"The stored config has the unknown key {prefix}{unknown_names[0]}. "
            "It may have been written by a newer bertmill; upgrade to read it."
        )
    arguments = dict(values)
    for name, field_type in field_types.items():
        if is_dataclass(field_type):
            arguments[name] = _build_section(field_type, values.get(name, {}), f"{prefix}{name}.")
        elif name not in values and prefix + name in BASELINE_VALUES:
            arguments[name] = copy(BASELINE_VALUES[prefix + name])
    return section_class(**arguments)


def _collect_annotations(section_class: Any, prefix: str = "") -> dict[str, Any]:
    annotations: dict[str, Any] = {}
    for section_field in fields(section_class):
        key = prefix + section_field.name
        if is_dataclass(section_field.type):
            annotations |= _collect_annotations(section_field.type, f"{key}.")
        else:
            annotations[key] = section_field.type
    return annotations


def _strip_constraint(annotation: Any) -> Any:
    has_constraint = get_origin(annotation) is Annotated and annotation is not StringList
    return annotation.__origin__ if has_constraint else annotation


# These map each dotted key, such as `train.steps`, to its type with and without the constraint.
KEY_ANNOTATIONS = _collect_annotations(Config)
KEY_TYPES = {key: _strip_constraint(annotation) for key, annotation in KEY_ANNOTATIONS.items()}
