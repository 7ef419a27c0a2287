"""Replaced token detection (RTD) of ELECTRA (Clark et al., 2020), with DeBERTaV3's embeddings (He et al., 2021).

A generator, which is an MLM of half the depth, samples a token for each mask. The encoder, or discriminator, classifies
every token as original or replaced. Its token embeddings are the generator's, detached, plus a table of differences.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, gelu, pad

from bertmill.config.schema import ObjectiveConfig
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.data.examples.stream import BatchCounts, ExampleBatch
from bertmill.models.config import EncoderConfig
from bertmill.models.init import CorpusStatistics
from bertmill.models.packing import PackedBatch, pack_sequences
from bertmill.models.static_shapes import pad_rows, pad_to_capacity
from bertmill.objectives.base import Objective, ObjectiveBatch
from bertmill.objectives.language_modeling import MaskedLMObjective, sum_loss_and_accuracy
from bertmill.runtime.hashing import hash_keys, sample_uniform

# ELECTRA's weight. The binary loss is much smaller than the generator's.
_DISCRIMINATOR_LOSS_WEIGHT = 50.0


class DetectionBatch(NamedTuple):
    masked: ObjectiveBatch  # The generator's batch.
    random_values: Tensor  # [targets, 2]; uniform in [0, 1), to sample the replacements with.
    original: PackedBatch  # The unmasked sequences. Its outputs are all of their tokens, in order.
    target_indices: Tensor  # [tokens]; the row of each token in the generator's outputs, or -1
    is_token: Tensor  # [outputs of `original`]; False for filler rows

    @classmethod
    def from_examples(cls, examples: ExampleBatch) -> Self:
        is_target = examples.labels != IGNORE_INDEX
        is_token = np.ones(len(is_target), bool)
        original_ids = np.where(is_target, examples.labels, examples.input_ids)
        original = pack_sequences(original_ids, examples.token_type_ids, examples.lengths, is_token)
        target_indices = np.full(len(original.input_ids), -1)
        target_indices[np.flatnonzero(is_target)] = np.arange(is_target.sum())
        return cls(
            ObjectiveBatch.from_examples(examples),
            torch.from_numpy(_sample_random_values(examples)[is_target]),
            original,
            torch.from_numpy(target_indices),
            torch.from_numpy(is_token),
        )

    @property
    def inputs(self) -> PackedBatch:
        return self.masked.inputs

    @property
    def labels(self) -> Tensor:
        return self.masked.labels

    def pad_to_capacity(self) -> "DetectionBatch":
        masked = self.masked.pad_to_capacity()
        original = pad_to_capacity(self.original)
        return DetectionBatch(
            masked,
            pad_rows(self.random_values, len(masked.labels), 0),
            original,
            pad_rows(self.target_indices[: len(self.is_token)], len(original.input_ids), -1),
            pad_rows(self.is_token, len(original.output_indices), False),
        )


def _sample_random_values(examples: ExampleBatch) -> np.ndarray:
    """Return two values in [0, 1) for each token, as a function of its masked example and its position.

    The masks are seeded from the example's index, so neither a restart nor the world size changes a value.
    """
    starts = np.cumsum(examples.lengths) - examples.lengths
    positions = np.arange(len(examples.input_ids)) - np.repeat(starts, examples.lengths)
    example_seeds = np.add.reduceat(hash_keys(examples.input_ids, positions), starts)
    token_seeds = np.repeat(example_seeds, examples.lengths)
    return sample_uniform(token_seeds[:, None], positions[:, None], np.arange(2)).astype(np.float32)


class DiscriminatorHead(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size)
        self.classifier = nn.Linear(hidden_size, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.classifier(gelu(self.dense(hidden_states))).float()


class ReplacedTokenDetectionObjective(Objective):
    head_type = ""  # Only the encoder is exported.
    predicts_tokens = True
    supports_static_shapes = True
    batch_class = DetectionBatch
    activation_scale = 1.5

    def __init__(self, encoder_config: EncoderConfig, config: ObjectiveConfig) -> None:
        super().__init__(encoder_config, config)
        self.discriminator = DiscriminatorHead(encoder_config.hidden_size)
        self.generator = MaskedLMObjective(replace(encoder_config, layers=math.ceil(encoder_config.layers / 2)), config)
        self.encoder.get_input_embeddings().register_forward_hook(self._add_generator_embeddings)

    @property
    def language_model(self) -> Objective:
        return self.generator

    def compute_logits(self, batch: PackedBatch) -> Tensor:
        """Return [outputs, 1]: the logit that a token was replaced."""
        return self.discriminator(self.encoder(batch).hidden_states)

    def forward(self, batch: DetectionBatch) -> dict[str, Tensor]:  # type: ignore[override]
        return {target: sums["loss"] for target, sums in self.compute_metrics(batch).items()}

    def compute_metrics(self, batch: DetectionBatch) -> dict[str, dict[str, Tensor]]:  # type: ignore[override]
        generator_logits = self.generator.compute_logits(batch.inputs)
        input_ids = replace_tokens(batch, generator_logits)
        logits = self.compute_logits(batch.original._replace(input_ids=input_ids))[:, 0]
        is_replaced = (input_ids != batch.original.input_ids)[: len(logits)]
        losses = binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="none")
        return {
            "generator": sum_loss_and_accuracy(generator_logits, batch.labels),
            "rtd": {
                "loss": _DISCRIMINATOR_LOSS_WEIGHT * (losses * batch.is_token).sum(),
                "accuracy": (((logits > 0) == is_replaced) & batch.is_token).sum(),
                "replaced_fraction": is_replaced.sum(),
            },
        }

    def count_targets(self, counts: BatchCounts) -> dict[str, int]:
        return super().count_targets(counts) | {"rtd": counts.tokens}

    def finalize_metrics(self, metrics: dict[str, float], counts: BatchCounts) -> dict[str, float]:
        """Add the loss of the best constant prediction, which is the entropy of the labels."""
        fraction = metrics["rtd_replaced_fraction"]
        entropy = -sum(
            probability * math.log(probability) for probability in (fraction, 1 - fraction) if probability > 0
        )
        return metrics | {"rtd_prior_loss": _DISCRIMINATOR_LOSS_WEIGHT * entropy}

    def estimate_flops(self, batch: PackedBatch) -> float:
        head_flops = 2.0 * len(batch.input_ids) * self.encoder.config.hidden_size**2
        encoder_flops = self.encoder.estimate_flops(batch._replace(query_layout=batch.layout))
        return self.generator.estimate_flops(batch) + encoder_flops + head_flops

    def init_from_corpus(self, statistics: CorpusStatistics) -> None:
        super().init_from_corpus(statistics)
        self.generator.init_from_corpus(statistics)

    def count_parameters(self) -> int:
        """Count only the encoder, which is what is exported."""
        return sum(parameter.numel() for parameter in self.encoder.parameters())

    @torch.no_grad()
    def finalize_weights(self) -> None:
        """Move the encoder's token embeddings to the generator, and start the classifier at the label frequency."""
        weight = self.encoder.get_input_embeddings().weight
        self.generator.encoder.get_input_embeddings().weight.copy_(weight)
        weight.zero_()
        # From a zero bias, the encoder learns the label frequency by giving every token the same hidden state.
        self.discriminator.classifier.bias.fill_(self.config.mask_rate).logit_(eps=0.01)

    def get_export_state(self) -> tuple[str, dict[str, Tensor]]:
        differences = self.encoder.get_input_embeddings().weight
        embeddings = (differences + self.generator.encoder.get_input_embeddings().weight).detach()
        weights = self.encoder.state_dict(prefix="encoder.", keep_vars=True)
        return self.head_type, {
            name: embeddings if weight is differences else weight.detach() for name, weight in weights.items()
        }

    def _add_generator_embeddings(self, _module: nn.Module, arguments: Any, differences: Tensor) -> Tensor:
        with torch.no_grad():
            embeddings = self.generator.encoder.get_input_embeddings()(*arguments)
        return differences + embeddings


@torch.no_grad()
def replace_tokens(batch: DetectionBatch, generator_logits: Tensor) -> Tensor:
    """Return the original token ids, with a sample from `generator_logits` at each target."""
    if not len(generator_logits):
        return batch.original.input_ids
    # A block of the vocabulary is sampled first, and then a token in it. One cumulative distribution over the whole
    # vocabulary has so many boundaries that rounding would change up to half of the samples in bf16.
    target_count, vocab_size = generator_logits.shape
    block_size = math.isqrt(vocab_size)
    probabilities = pad(generator_logits.float().softmax(1), (0, -vocab_size % block_size))
    blocks = probabilities.unflatten(1, (-1, block_size))
    block_indices = _sample_indices(blocks.sum(2), batch.random_values[:, 0])
    selected_blocks = blocks[torch.arange(target_count, device=blocks.device), block_indices]
    samples = block_indices * block_size + _sample_indices(selected_blocks, batch.random_values[:, 1])
    samples = samples.clamp_max(vocab_size - 1)
    return torch.where(batch.target_indices >= 0, samples[batch.target_indices], batch.original.input_ids)


def _sample_indices(weights: Tensor, random_values: Tensor) -> Tensor:
    """Return a column for each row of `weights`, by inverse transform sampling. A row with NaN gets column 0."""
    cumulative_weights = weights.cumsum(1)
    return (cumulative_weights < random_values[:, None] * cumulative_weights[:, -1:]).sum(1)
