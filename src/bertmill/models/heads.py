"""The language modeling head and the task head, which work with any encoder."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear

from bertmill.models.config import EncoderConfig
from bertmill.models.encoder import Encoder, build_encoder
from bertmill.models.ops import FusedLinearCrossEntropy, apply_dropout, compute_loss_and_logit_gradients_
from bertmill.models.packing import PackedBatch


class EncoderWithHeads(nn.Module):
    """The base of TaskModel and of every Objective. Each child module other than `encoder` is a head."""

    is_pooled = False  # Whether `compute_logits` returns a row for each example, rather than for each output token.
    supports_static_shapes = False  # Whether the heads accept a static batch, and their losses ignore its filler rows.

    def __init__(self, config: EncoderConfig, with_pooled_output: bool) -> None:
        super().__init__()
        self.encoder = build_encoder(config, with_pooled_output)

    @property
    def can_use_static_shapes(self) -> bool:
        return self.supports_static_shapes and self.encoder.supports_static_shapes

    def list_encoders(self) -> list[Encoder]:
        """Return `encoder`, and that of any auxiliary model, such as a generator."""
        return [module for module in self.modules() if isinstance(module, Encoder)]

    def compute_logits(self, batch: PackedBatch) -> Tensor:
        """Return the logits of the main head."""
        raise NotImplementedError

    def count_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())


class PredictionHeadTransform(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.transform = nn.Linear(config.hidden_size, config.hidden_size, bias=config.has_head_bias)
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_eps, bias=config.has_head_bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.norm(gelu(self.transform(hidden_states)))


class LMHead(PredictionHeadTransform):
    """Predicts tokens. The decoder weight is tied to the input embeddings (tie_word_embeddings)."""

    COMPILED_METHODS = ("compute_loss_and_gradients",)
    STATIC_COMPILED_METHODS = COMPILED_METHODS
    compute_loss_and_gradients = staticmethod(compute_loss_and_logit_gradients_)

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))

    def forward(  # type: ignore[override]
        self, hidden_states: Tensor, embeddings: nn.Embedding, labels: Tensor | None = None
    ) -> Tensor:
        """Return the logits [tokens, vocab_size] or, if `labels` is given, their summed cross-entropy."""
        features = super().forward(hidden_states)
        if labels is None:
            return linear(features, embeddings.weight, self.bias)
        return FusedLinearCrossEntropy.apply(
            features, embeddings.weight, self.bias, labels, self.compute_loss_and_gradients
        )


class TaskModel(EncoderWithHeads):
    """An encoder with a linear classifier on the pooled output or on the hidden states."""

    supports_static_shapes = True

    def __init__(self, config: EncoderConfig, num_labels: int, is_pooled: bool) -> None:
        super().__init__(config, with_pooled_output=is_pooled)
        self.is_pooled = is_pooled
        self.neck = PredictionHeadTransform(config) if config.has_task_transform else nn.Identity()
        self.head = nn.Linear(config.hidden_size, num_labels)

    def forward(self, batch: PackedBatch) -> Tensor:
        hidden_states, pooled_output = self.encoder(batch)
        features = self.neck(pooled_output if self.is_pooled else hidden_states)
        # A regression output needs more precision than bf16 has.
        with torch.autocast(hidden_states.device.type, enabled=False):
            return self.head(apply_dropout(features.float(), self.encoder.dropout_probability))

    def compute_logits(self, batch: PackedBatch) -> Tensor:
        return self(batch)

    def freeze_encoder(self) -> None:
        """Turn the encoder's parameters into buffers, which are saved but which no optimizer or strategy sees.

        The pooler stays trainable, because pretraining without NSP does not train it.
        """
        for module in self.encoder.modules():
            if module is not self.encoder.pooler:
                for name, parameter in list(module.named_parameters(recurse=False)):
                    delattr(module, name)
                    module.register_buffer(name, parameter.detach())
