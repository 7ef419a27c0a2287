"""What the training loop needs from pretraining or fine-tuning."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bertmill.models.heads import EncoderWithHeads

Losses = dict[str, Tensor]


class MicroBatch(NamedTuple):
    """A rank without examples must still join every collective, so it gets a dummy batch whose counts are all zero."""

    inputs: Any  # The argument of Workload.compute_losses.
    first_example_index: int  # It seeds dropout.
    token_count: int
    target_counts: dict[str, int]  # The number of terms in each loss.


class WeightedMicroBatch(NamedTuple):
    inputs: Any
    # The reciprocal of each loss's target count in the global batch, so that the micro-batches sum to its mean.
    loss_weights: dict[str, float]
    first_example_index: int
    is_last_micro_batch: bool
    step_token_count: int  # The number of tokens in the global batch.


class Workload(Protocol):
    """A model with its data: everything that the training loop needs from pretraining or fine-tuning."""

    @property
    def model(self) -> EncoderWithHeads: ...

    def iter_micro_batches(self, step: int) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches. All ranks yield the same number, since each may involve a collective."""

    def compute_losses(self, inputs: Any) -> Losses:
        """Return each loss, summed over the targets of the micro-batch."""

    def pad_to_capacity(self, inputs: Any) -> Any:
        """Return `inputs` with static shapes and the same losses."""

    def estimate_flops(self, inputs: Any) -> float:
        """Return the matmul FLOPs of the forward pass."""

    def evaluate(self) -> dict[str, float]:
        """Return the validation metrics. All ranks must call this together."""

    def get_model_metadata(self) -> dict[str, Any]:
        """Return what every checkpoint must store for the model to be rebuilt from it."""


def compute_weighted_losses(workload: Workload, inputs: Any, loss_weights: Mapping[str, float | Tensor]) -> Losses:
    return {name: loss_weights[name] * loss for name, loss in workload.compute_losses(inputs).items()}


def sum_losses(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()
