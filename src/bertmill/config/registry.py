"""The registries of encoders, objectives, model families and tasks.

An entry has the import path of its implementation, and the traits that validation needs before torch is imported.
Code outside an implementation reads these traits and never compares a kind or an objective name.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bertmill.config.schema import ModelConfig

NATIVE_MODEL_TYPE = "bertmill"


def _find_no_errors(model: "ModelConfig") -> Iterator[str]:
    yield from ()


def _find_bert_errors(model: "ModelConfig") -> Iterator[str]:
    if model.hidden_size % model.heads or model.hidden_size % 2:
        yield f"model.hidden_size={model.hidden_size} must be even, and a multiple of model.heads={model.heads}."


def _find_modernbert_errors(model: "ModelConfig") -> Iterator[str]:
    # RoPE rotates pairs of dimensions, so the head size must be even.
    if model.hidden_size % (2 * model.heads):
        yield f"model.hidden_size={model.hidden_size} must be a multiple of twice model.heads={model.heads}."


@dataclass(frozen=True)
class EncoderSpec:
    """The entry for one value of `model.kind`."""

    encoder: str  # The import path of its Encoder.
    config: str = "bertmill.models.config:EncoderConfig"
    model_type: str = NATIVE_MODEL_TYPE  # The key in MODEL_FAMILIES of the format that it is exported in.
    keys: frozenset[str] = frozenset()  # The architecture-specific `model.*` keys that it reads.
    is_causal: bool = False
    supports_sentence_pairs: bool = True
    is_transformer: bool = False
    uses_rope: bool = False
    supports_span_extraction: bool = True
    task_lr_factor: float = 1  # Multiplies the fine-tuning learning rate of a BERT with the same hidden size.
    find_errors: Callable[["ModelConfig"], Iterator[str]] = _find_no_errors  # Yields a message for each invalid size.


@dataclass(frozen=True)
class ObjectiveSpec:
    """The entry for one value of `objective.name`."""

    objective: str  # The import path of its Objective.
    collator: str  # The import path of its Collator.
    metric_prefix: str  # Names the token-level target, as in `val/mlm_loss`.
    is_causal: bool = False  # The label is the next token, so the encoder must be causal.
    uses_masking: bool = True  # It reads the masking keys, such as `objective.mask_rate`.
    uses_sentence_pairs: bool = False
    supports_distillation: bool = False  # Its models can be teachers and students.


@dataclass(frozen=True)
class TaskSpec:
    """The entry for one value of `task.name`."""

    task: str  # The import path of its Task.
    extracts_spans: bool = False
    reads_conll: bool = False


_TRANSFORMER_KEYS = frozenset({"model.layers", "model.heads", "model.feed_forward_size"})
_RNN_ENCODER = "bertmill.models.rnn:RNNEncoder"
_RNN_KEYS = frozenset({"model.layers", "model.state_size", "model.recurrent_gain"})
# These entries hold the traits of a `_target_` class that extends no bundled implementation.
CUSTOM_KIND = "custom"
CUSTOM_CAUSAL_KIND = "custom_causal"
CUSTOM_OBJECTIVE = "custom"
ENCODERS = {
    "bert": EncoderSpec(
        "bertmill.models.bert:BertEncoder",
        "bertmill.models.config:BertConfig",
        model_type="bert",
        is_transformer=True,
        keys=_TRANSFORMER_KEYS | {"model.positions"},
        find_errors=_find_bert_errors,
    ),
    "modernbert": EncoderSpec(
        "bertmill.models.modernbert:ModernBertEncoder",
        "bertmill.models.config:ModernBertConfig",
        model_type="modernbert",
        is_transformer=True,
        keys=_TRANSFORMER_KEYS | {"model.window", "model.global_every"},
        supports_sentence_pairs=False,
        uses_rope=True,
        find_errors=_find_modernbert_errors,
    ),
    "bow": EncoderSpec(
        "bertmill.models.bag_of_words:BagOfWordsEncoder", supports_span_extraction=False, task_lr_factor=16
    ),
    "rnn": EncoderSpec(_RNN_ENCODER, "bertmill.models.config:RNNConfig", keys=_RNN_KEYS, is_causal=True),
    "lstm": EncoderSpec(
        _RNN_ENCODER, "bertmill.models.config:LSTMConfig", keys=_RNN_KEYS, is_causal=True, task_lr_factor=4
    ),
    "gru": EncoderSpec(
        _RNN_ENCODER, "bertmill.models.config:GRUConfig", keys=_RNN_KEYS, is_causal=True, task_lr_factor=4
    ),
    "bilstm": EncoderSpec(_RNN_ENCODER, "bertmill.models.config:LSTMConfig", keys=_RNN_KEYS, task_lr_factor=4),
    CUSTOM_KIND: EncoderSpec("bertmill.models.encoder:Encoder", keys=_TRANSFORMER_KEYS),
    CUSTOM_CAUSAL_KIND: EncoderSpec("bertmill.models.encoder:Encoder", keys=_TRANSFORMER_KEYS, is_causal=True),
}

# A model whose config.json records no objective is loaded with the heads of one of these two.
MLM_OBJECTIVE = "mlm"
MLM_NSP_OBJECTIVE = "mlm_nsp"
OBJECTIVES = {
    MLM_NSP_OBJECTIVE: ObjectiveSpec(
        "bertmill.objectives.language_modeling:MaskedLMWithNSPObjective",
        "bertmill.data.examples.collators:MaskedLMCollator",
        metric_prefix="mlm",
        supports_distillation=True,
        uses_sentence_pairs=True,
    ),
    MLM_OBJECTIVE: ObjectiveSpec(
        "bertmill.objectives.language_modeling:MaskedLMObjective",
        "bertmill.data.examples.collators:MaskedLMCollator",
        metric_prefix="mlm",
        supports_distillation=True,
    ),
    "rtd": ObjectiveSpec(
        "bertmill.objectives.replaced_token_detection:ReplacedTokenDetectionObjective",
        "bertmill.data.examples.collators:MaskedLMCollator",
        # The discriminator's task gets harder as the generator improves, so its loss cannot select a checkpoint.
        metric_prefix="generator",
    ),
    "causal": ObjectiveSpec(
        "bertmill.objectives.language_modeling:CausalLMObjective",
        "bertmill.data.examples.collators:CausalLMCollator",
        metric_prefix="causal",
        is_causal=True,
        uses_masking=False,
    ),
    CUSTOM_OBJECTIVE: ObjectiveSpec(
        "bertmill.objectives.base:Objective", "bertmill.objectives.base:build_custom_collator", metric_prefix="custom"
    ),
}

# Maps each `model_type` of a config.json to the import path of its ModelFamily.
MODEL_FAMILIES = {
    "bert": "bertmill.hub.bert:BertFamily",
    "modernbert": "bertmill.hub.modernbert:ModernBertFamily",
    "roberta": "bertmill.hub.roberta:RobertaFamily",
    "xlm-roberta": "bertmill.hub.roberta:XLMRobertaFamily",
    "distilbert": "bertmill.hub.distilbert:DistilBertFamily",
    NATIVE_MODEL_TYPE: "bertmill.hub.native:NativeFamily",
}

TASKS = {
    "classify": TaskSpec("bertmill.tasks.classification:ClassificationTask"),
    "multilabel": TaskSpec("bertmill.tasks.multilabel:MultilabelTask"),
    "regress": TaskSpec("bertmill.tasks.regression:RegressionTask"),
    "tag": TaskSpec("bertmill.tasks.token_classification:TokenClassificationTask", reads_conll=True),
    "qa": TaskSpec("bertmill.tasks.question_answering:QuestionAnsweringTask", extracts_spans=True),
}
