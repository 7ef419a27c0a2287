"""The pretraining workload: micro-batches, loss normalization and validation, for any Objective."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from bertmill.config.registry import OBJECTIVES
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.stream import BatchCounts, ExampleBatch, ExampleStream
from bertmill.distributed.collectives import all_reduce_sum
from bertmill.distributed.device import DeviceSetup
from bertmill.objectives.base import Objective, ObjectiveBatch
from bertmill.runtime.logs import Progress
from bertmill.training.batching import determine_max_tokens, partition_batch
from bertmill.training.workload import MicroBatch


class PretrainingWorkload:
    def __init__(
        self,
        model: Objective,
        dataset: PretrainingDataset,
        device_setup: DeviceSetup,
        pretrained_max_length: int | None = None,
    ) -> None:
        """`pretrained_max_length` is the `model_max_length` of model.pretrained, which each checkpoint stores."""
        self.model = model
        self._pretrained_max_length = pretrained_max_length
        self.dataset = dataset
        self.device_setup = device_setup
        self._max_micro_batch_tokens = self._determine_max_micro_batch_tokens()

    def iter_micro_batches(self, step: int) -> Iterator[MicroBatch]:
        stream, example_indices = self.dataset.get_train_batch(step)
        for partition in self._partition_examples(stream, example_indices):
            examples = _collate_partition(stream, partition)
            counts = examples.count_targets() if partition else BatchCounts(0, 0, 0)
            target_counts = {f"{target}_loss": count for target, count in self.model.count_targets(counts).items()}
            yield MicroBatch(
                self.model.batch_class.from_examples(examples), partition.start, counts.tokens, target_counts
            )

    def compute_losses(self, batch: ObjectiveBatch) -> dict[str, Tensor]:
        return {f"{target}_loss": loss for target, loss in self.model(batch).items()}

    def pad_to_capacity(self, batch: ObjectiveBatch) -> ObjectiveBatch:
        return batch.pad_to_capacity()

    def estimate_flops(self, batch: ObjectiveBatch) -> float:
        return self.model.estimate_flops(batch.inputs)

    def get_model_metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {
            "shape": self.model.encoder.config.to_dict(),
            "next_sentence": self.model.config.uses_sentence_pairs,
        }
        if self._pretrained_max_length:
            metadata["pretrained_max_length"] = self._pretrained_max_length
        return metadata

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        metrics = self._evaluate_examples(*self.dataset.get_validation_batch())
        loss_name = f"{self.model.config.metric_prefix}_loss"
        for source_name, source_batch in self.dataset.get_validation_batches_by_source().items():
            metrics[f"{loss_name}/{source_name}"] = self._evaluate_examples(*source_batch)[loss_name]
        return metrics

    def _determine_max_micro_batch_tokens(self) -> int:
        """Return the limit in tokens rather than in examples, so that the long-sequence phase needs no more memory."""
        config = self.dataset.config
        if config.train.micro_batch_size:
            return config.train.micro_batch_size * config.examples.seq_len
        max_mask_rate = max(phase.mask_schedule.initial_rate for phase in self.dataset.phases)
        target_fraction = max_mask_rate if OBJECTIVES[config.objective.name].uses_masking else 1
        max_token_count = determine_max_tokens(
            self.device_setup, self.model.encoder.config, target_fraction, config.train.activation_checkpointing
        )
        return int(max_token_count / self.model.activation_scale)

    def _partition_examples(self, stream: ExampleStream, example_indices: range) -> list[range]:
        micro_batch_size = max(self._max_micro_batch_tokens // stream.seq_len, 1)
        slices = partition_batch(np.ones(len(example_indices), int), micro_batch_size, self.device_setup.context)
        return [example_indices[partition] for partition in slices]

    def _evaluate_examples(self, stream: ExampleStream, example_indices: range) -> dict[str, float]:
        counts = stream.count_targets(example_indices)
        weights = {target: 1 / max(count, 1) for target, count in self.model.count_targets(counts).items()}
        partitions = self._partition_examples(stream, example_indices)
        sums = torch.zeros((), dtype=torch.float64, device=self.device_setup.device)
        with Progress("evaluating", len(partitions)) as progress:
            for partition in partitions:
                batch = self.model.batch_class.from_examples(_collate_partition(stream, partition))
                metrics = self._compute_weighted_metrics(batch, weights if partition else dict.fromkeys(weights, 0.0))
                sums = sums + torch.stack([value.double() for value in metrics.values()])
                progress.advance()
        means = dict(zip(metrics, all_reduce_sum(sums).tolist(), strict=True))
        return self.model.finalize_metrics(means, counts)

    def _compute_weighted_metrics(self, batch: ObjectiveBatch, weights: dict[str, float]) -> dict[str, Tensor]:
        device = self.device_setup.device
        metrics = {}
        if self.model.predicts_tokens:
            # The unigram loss is the baseline of predicting each label from the token frequencies alone.
            unigram_loss = -self.dataset.unigram_log_probabilities[batch.labels.numpy()].sum(dtype=np.float64)
            token_weight = weights[self.model.config.metric_prefix]
            metrics["unigram_loss"] = token_weight * torch.tensor(unigram_loss, device=device)
        with self.device_setup.autocast():
            sums_by_target = self.model.compute_metrics(move_data_to_device(batch, device))
        for target, sums in sums_by_target.items():
            metrics |= {f"{target}_{name}": weights[target] * value for name, value in sums.items()}
        return dict(sorted(metrics.items()))


def _collate_partition(stream: ExampleStream, partition: range) -> ExampleBatch:
    """Return the examples of `partition`, or one dummy example if it is empty."""
    return stream.collate_examples(partition or range(partition.start, partition.start + 1))
