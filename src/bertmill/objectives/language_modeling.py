"""Masked language modeling (MLM), with or without next sentence prediction (NSP), and causal language modeling."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bertmill.config.schema import ObjectiveConfig
from bertmill.data.examples.stream import BatchCounts
from bertmill.models.config import EncoderConfig
from bertmill.models.encoder import TransformerEncoder
from bertmill.models.heads import LMHead
from bertmill.models.init import CorpusStatistics
from bertmill.models.packing import PackedBatch
from bertmill.objectives.base import Objective, ObjectiveBatch
from bertmill.objectives.distillation import Teacher

_WORD_VECTOR_HEAD_GAIN = 3.2  # It compensates for the small norm of the embeddings under model.init=vectors.
_IDENTITY_GAIN = 0.1
_MAX_LOG_PERPLEXITY = 700  # math.exp overflows slightly above this.


class LanguageModelingObjective(Objective):
    """Predicts the label of each output token, through a head that is tied to the input embeddings."""

    predicts_tokens = True
    supports_static_shapes = True

    def __init__(self, encoder_config: EncoderConfig, config: ObjectiveConfig) -> None:
        super().__init__(encoder_config, config)
        # The attribute name is part of the checkpoint format, also for the causal objective.
        self.mlm = LMHead(encoder_config)
        self.teacher: Teacher | None = None

    def compute_logits(self, batch: PackedBatch) -> Tensor:
        return self._apply_lm_head(self.encoder(batch).hidden_states)

    def forward(self, batch: ObjectiveBatch) -> dict[str, Tensor]:
        return {self.config.metric_prefix: self._compute_token_loss(self.encoder(batch.inputs).hidden_states, batch)}

    def compute_metrics(self, batch: ObjectiveBatch) -> dict[str, dict[str, Tensor]]:
        return {self.config.metric_prefix: sum_loss_and_accuracy(self.compute_logits(batch.inputs), batch.labels)}

    def estimate_flops(self, batch: PackedBatch) -> float:
        config = self.encoder.config
        head_flops = 2.0 * len(batch.output_indices) * config.hidden_size * (config.hidden_size + config.vocab_size)
        # A step counts each forward pass three times, but the teacher has no backward pass.
        teacher_flops = self.teacher.model.estimate_flops(batch) / 3 if self.teacher else 0.0
        return super().estimate_flops(batch) + head_flops + teacher_flops

    @torch.no_grad()
    def init_from_corpus(self, statistics: CorpusStatistics) -> None:
        super().init_from_corpus(statistics)
        self.mlm.bias.copy_(statistics.unigram_log_probabilities)
        if statistics.word_vectors is not None:
            self.mlm.norm.weight.fill_(_WORD_VECTOR_HEAD_GAIN)
        if isinstance(self.encoder, TransformerEncoder):
            # The residual stream carries a visible token's embedding, so this makes the token predict itself.
            self.mlm.transform.weight.diagonal().add_(_IDENTITY_GAIN)

    def _compute_token_loss(self, hidden_states: Tensor, batch: ObjectiveBatch) -> Tensor:
        if self.teacher:
            return self.teacher.compute_loss(self._apply_lm_head(hidden_states), batch)
        return self._apply_lm_head(hidden_states, batch.labels)

    def _apply_lm_head(self, hidden_states: Tensor, labels: Tensor | None = None) -> Tensor:
        return self.mlm(hidden_states, self.encoder.get_input_embeddings(), labels)


class MaskedLMObjective(LanguageModelingObjective):
    head_type = "MaskedLM"


class MaskedLMWithNSPObjective(LanguageModelingObjective):
    def __init__(self, encoder_config: EncoderConfig, config: ObjectiveConfig) -> None:
        super().__init__(encoder_config, config)
        self.nsp = nn.Linear(encoder_config.hidden_size, 2)

    def forward(self, batch: ObjectiveBatch) -> dict[str, Tensor]:
        hidden_states, pooled_output = self.encoder(batch.inputs)
        return {
            "mlm": self._compute_token_loss(hidden_states, batch),
            "nsp": _sum_cross_entropy(self.nsp(pooled_output), batch.next_sentence_labels),
        }

    def compute_metrics(self, batch: ObjectiveBatch) -> dict[str, dict[str, Tensor]]:
        hidden_states, pooled_output = self.encoder(batch.inputs)
        return {
            "mlm": sum_loss_and_accuracy(self._apply_lm_head(hidden_states), batch.labels),
            "nsp": sum_loss_and_accuracy(self.nsp(pooled_output), batch.next_sentence_labels),
        }

    def compute_nsp_logits(self, batch: PackedBatch) -> Tensor:
        """Return [examples, 2]: the logits of IS_NEXT and NOT_NEXT."""
        return self.nsp(self.encoder(batch).pooled_output)

    def count_targets(self, counts: BatchCounts) -> dict[str, int]:
        return super().count_targets(counts) | {"nsp": counts.nsp_targets}

    def finalize_metrics(self, metrics: dict[str, float], counts: BatchCounts) -> dict[str, float]:
        if not counts.nsp_targets:
            metrics = {name: value for name, value in metrics.items() if not name.startswith("nsp")}
        # In a small corpus few pairs have a label, so the count shows how reliable the NSP metrics are.
        return metrics | {"nsp_targets": counts.nsp_targets}


class CausalLMObjective(LanguageModelingObjective):
    head_type = "CausalLM"

    def finalize_metrics(self, metrics: dict[str, float], counts: BatchCounts) -> dict[str, float]:
        return metrics | {"perplexity": math.exp(min(metrics["causal_loss"], _MAX_LOG_PERPLEXITY))}


def _sum_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits.float(), labels, reduction="sum")


def sum_loss_and_accuracy(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss": _sum_cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).sum()}
