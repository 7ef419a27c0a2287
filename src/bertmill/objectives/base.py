"""The Objective interface. Its NumPy counterpart, which builds the labels, is a Collator."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from bertmill.config.plugins import import_target
from bertmill.config.registry import CUSTOM_OBJECTIVE, OBJECTIVES
from bertmill.config.schema import ObjectiveConfig
from bertmill.data.examples.collators import Collator, MaskedLMCollator
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.examples.stream import BatchCounts, ExampleBatch
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.models.config import EncoderConfig
from bertmill.models.encoder import build_target
from bertmill.models.heads import EncoderWithHeads
from bertmill.models.init import INITIALIZER_RANGE, CorpusStatistics, init_embeddings, skip_init
from bertmill.models.packing import PackedBatch, pack_sequences
from bertmill.models.static_shapes import pad_rows, pad_to_capacity
from bertmill.runtime.errors import UserError


class ObjectiveBatch(NamedTuple):
    inputs: PackedBatch  # Its output tokens are those that have a label.
    labels: Tensor  # [outputs]
    next_sentence_labels: Tensor  # [examples]

    @classmethod
    def from_examples(cls, examples: ExampleBatch) -> Self:
        has_label = examples.labels != IGNORE_INDEX
        return cls(
            pack_sequences(examples.input_ids, examples.token_type_ids, examples.lengths, has_label),
            torch.from_numpy(examples.labels[has_label]),
            torch.from_numpy(examples.next_sentence_labels),
        )

    def pad_to_capacity(self) -> "ObjectiveBatch":
        inputs = pad_to_capacity(self.inputs)
        return ObjectiveBatch(
            inputs,
            pad_rows(self.labels, len(inputs.output_indices), IGNORE_INDEX),
            pad_rows(self.next_sentence_labels, len(inputs.cls_indices), IGNORE_INDEX),
        )


class Objective(EncoderWithHeads):
    """An encoder with the heads and losses of one pretraining objective.

    A subclass is registered in `OBJECTIVES` or named by `objective._target_`. It creates its heads, and implements
    `compute_logits`, `forward` and `compute_metrics`. Losses and metrics are sums, keyed by the name of a target such
    as `config.metric_prefix`. The training loop divides each by that target's count in the global batch, so the result
    does not depend on the micro-batches.
    """

    head_type = "PreTraining"  # Names the exported architecture, as in BertForPreTraining. "" has no head.
    predicts_tokens = False  # Whether the labels are token ids, so that validation can report the unigram loss.
    batch_class: ClassVar[Any] = ObjectiveBatch  # Another class must have its methods, `inputs` and `labels`.
    activation_scale = 1.0  # The memory that a token needs, relative to the encoder and its LM head alone.
    collator_class: ClassVar[type[Collator] | None] = None  # Replaces MLM's labels for a `_target_` class.

    def __init__(self, encoder_config: EncoderConfig, config: ObjectiveConfig) -> None:
        super().__init__(encoder_config, with_pooled_output=config.uses_sentence_pairs)
        self.config = config

    @property
    def language_model(self) -> "Objective":
        """The model whose logits predict the labels of a batch."""
        return self

    def forward(self, batch: ObjectiveBatch) -> dict[str, Tensor]:
        """Return the summed loss of each target."""
        raise NotImplementedError

    def compute_metrics(self, batch: ObjectiveBatch) -> dict[str, dict[str, Tensor]]:
        """Return the summed validation metrics of each target, which must include its "loss"."""
        raise NotImplementedError

    def count_targets(self, counts: BatchCounts) -> dict[str, int]:
        """Return the denominator for each target's sums."""
        return {self.config.metric_prefix: counts.token_targets}

    def finalize_metrics(self, metrics: dict[str, float], counts: BatchCounts) -> dict[str, float]:
        """Return the metrics to report, given the means over a validation set with these `counts`."""
        return metrics

    def estimate_flops(self, batch: PackedBatch) -> float:
        """Return the matmul FLOPs of a forward pass over `batch`."""
        return self.encoder.estimate_flops(batch)

    def init_from_corpus(self, statistics: CorpusStatistics) -> None:
        """Add to randomly initialized weights what the first millions of tokens would otherwise have to teach."""
        embedding_std = INITIALIZER_RANGE
        if statistics.word_vectors is not None:
            embedding_std = init_embeddings(self.encoder.get_input_embeddings(), statistics.word_vectors)
        self.encoder.init_local_attention(embedding_std)

    def finalize_weights(self) -> None:
        """Adapt the weights, after they were initialized or loaded from a model directory, before the first step."""

    def get_export_state(self) -> tuple[str, dict[str, Tensor]]:
        """Return the head type and the weights of the exported model."""
        return self.head_type, self.state_dict()


def build_objective(encoder_config: EncoderConfig, config: ObjectiveConfig) -> Objective:
    """Return an instance of `config._target_`, or else of the Objective that is registered for `config.name`."""
    if config._target_:
        return build_target("objective", config._target_, config.params, encoder_config, config)
    if config.name == CUSTOM_OBJECTIVE:
        raise UserError("The model was pretrained with a custom objective. Set objective._target_ to its class.")
    return resolve_name(OBJECTIVES[config.name].objective)(encoder_config, config)


def build_custom_collator(vocabulary: Vocabulary, config: ObjectiveConfig, *arguments: Any) -> Collator:
    """Return the collator of the class `config._target_`. The parameters are those of `Collator`."""
    collator_class = import_target("objective", str(config._target_)).collator_class or MaskedLMCollator
    return collator_class(vocabulary, config, *arguments)


def format_objective_target(config: ObjectiveConfig) -> dict[str, Any]:
    """Return the keys of config.json that record the `_target_` class of `config`, if it has one."""
    return {"objective_target": config._target_, "objective_params": config.params} if config._target_ else {}


def convert_objective(model: Objective, name: str) -> Objective:
    """Return the objective `name` over the same tensors as `model`, which must have all of its heads."""
    with skip_init():
        converted_model = build_objective(model.encoder.config, replace(model.config, name=name, _target_=None))
    weights = model.state_dict()
    converted_model.load_state_dict({key: weights[key] for key in converted_model.state_dict()}, assign=True)
    return converted_model
