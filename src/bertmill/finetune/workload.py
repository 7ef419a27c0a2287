"""The fine-tuning workload: shuffled epochs of task examples, the task's loss, and its metrics on the dev split."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bertmill.config.schema import TaskConfig, TrainConfig
from bertmill.data.files.writers import Row
from bertmill.distributed.device import DeviceSetup
from bertmill.finetune.inference import group_by_example, predict_examples
from bertmill.models.gradient_flow import GRADIENT_FLOW_TOKEN_COUNT, measure_gradient_flow
from bertmill.models.heads import TaskModel
from bertmill.models.packing import PackedBatch
from bertmill.models.static_shapes import pad_to_capacity
from bertmill.runtime.hashing import sample_permutation
from bertmill.tasks.base import Metrics
from bertmill.tasks.features import InputBuilder, InputFeatures, collate_features
from bertmill.tasks.splits import TaskData
from bertmill.training.batching import determine_max_tokens, partition_batch
from bertmill.training.workload import MicroBatch

_get_epoch_order = lru_cache(1)(sample_permutation)


class TaskBatch(NamedTuple):
    inputs: PackedBatch
    targets: Tensor


class DevResult(NamedTuple):
    metrics: Metrics
    predictions: list[Row]


class TaskDataset:
    """The tokenized features of every split. The training split keeps only the features that have targets."""

    def __init__(self, data: TaskData, input_builder: InputBuilder) -> None:
        self.data = data
        self.input_builder = input_builder
        self.features = {
            split_name: data.task.build_features(split.examples, input_builder, split.counters)
            for split_name, split in data.splits.items()
        }
        train_split = data.splits["train"]
        all_features = self.features["train"]
        train_features: list[InputFeatures] = []
        self.train_targets: list[np.ndarray] = []
        for example, indices in zip(train_split.examples, group_by_example(all_features), strict=True):
            example_features = [all_features[index] for index in indices]
            if targets := data.task.build_targets(example, example_features, train_split.counters):
                train_features += example_features
                self.train_targets += targets
        self.features["train"] = train_features

    def count_steps_per_epoch(self, batch_size: int) -> int:
        return math.ceil(len(self.train_targets) / batch_size)


class FinetuningWorkload:
    def __init__(
        self,
        model: TaskModel,
        dataset: TaskDataset,
        settings: TaskConfig,
        train: TrainConfig,
        seed: int,
        device_setup: DeviceSetup,
    ) -> None:
        assert settings.batch_size and settings.metric  # Both are resolved by the plan.
        self.model = model
        self.dataset = dataset
        self.task = dataset.data.task
        self.device_setup = device_setup
        self.best_dev_result: DevResult | None = None  # The best among the evaluations of this process.
        self._seed = seed
        self._batch_size = settings.batch_size
        self._metric_name = settings.metric
        self._is_encoder_frozen = settings.freeze
        self._micro_batch_size = train.micro_batch_size
        self._max_tokens = determine_max_tokens(device_setup, model.encoder.config, 0, train.activation_checkpointing)

    def iter_micro_batches(self, step: int) -> Iterator[MicroBatch]:
        features = self.dataset.features["train"]
        epoch, step_in_epoch = divmod(step - 1, self.dataset.count_steps_per_epoch(self._batch_size))
        start = step_in_epoch * self._batch_size
        shuffled_indices = _get_epoch_order(len(features), self._seed, epoch)[start : start + self._batch_size]
        indices = sorted(shuffled_indices.tolist(), key=lambda index: len(features[index].input_ids))
        lengths = np.array([len(features[index].input_ids) for index in indices])
        if self._micro_batch_size:
            partitions = partition_batch(np.ones_like(lengths), self._micro_batch_size, self.device_setup.context)
        else:
            partitions = partition_batch(lengths, self._max_tokens, self.device_setup.context)
        for partition in partitions:
            batch = self._collate_batch(indices[partition] or indices[:1])
            target_counts = {"loss": len(batch.targets) if indices[partition] else 0}
            yield MicroBatch(batch, partition.start, int(lengths[partition].sum()), target_counts)

    def compute_losses(self, batch: TaskBatch) -> dict[str, Tensor]:
        return {"loss": self.task.compute_loss(self.model(batch.inputs), batch.targets, batch.inputs)}

    def pad_to_capacity(self, batch: TaskBatch) -> TaskBatch:
        inputs = pad_to_capacity(batch.inputs)
        return TaskBatch(inputs, self.task.pad_targets(batch.targets, inputs))

    def estimate_flops(self, batch: TaskBatch) -> float:
        flops = self.model.encoder.estimate_flops(batch.inputs)
        # TrainingModule triples this value for the backward pass, which a frozen encoder does not have.
        return flops / 3 if self._is_encoder_frozen else flops

    def get_model_metadata(self) -> dict[str, Any]:
        """Return nothing, because the plan determines the model."""
        return {}

    def evaluate(self) -> Metrics:
        predictions = self.predict("dev")
        metrics = self.task.compute_metrics(predictions, self.dataset.data.splits["dev"].examples)
        best_result = self.best_dev_result
        if not best_result or metrics[self._metric_name] > best_result.metrics[self._metric_name]:
            self.best_dev_result = DevResult(metrics, predictions)
        return metrics

    def predict(self, split_name: str) -> list[Row]:
        examples = self.dataset.data.splits[split_name].examples
        features = self.dataset.features[split_name]
        return predict_examples(self.model, self.task, examples, features, self.device_setup, f"scoring {split_name}")

    def measure_gradient_flow(self) -> dict[str, Any]:
        """Measure the gradient flow on the longest training inputs."""
        lengths = np.array([len(features.input_ids) for features in self.dataset.features["train"]])
        example_count = max(GRADIENT_FLOW_TOKEN_COUNT // lengths.max(), 1)
        batch = self._collate_batch(np.argsort(-lengths, kind="stable")[:example_count].tolist())
        inputs = batch.inputs.to(self.device_setup.device)
        targets = batch.targets.to(self.device_setup.device)
        return measure_gradient_flow(self.model, inputs, lambda logits: self.task.compute_loss(logits, targets, inputs))

    def _collate_batch(self, indices: list[int]) -> TaskBatch:
        features = [self.dataset.features["train"][index] for index in indices]
        targets = np.concatenate([self.dataset.train_targets[index] for index in indices])
        return TaskBatch(collate_features(features), torch.from_numpy(targets))
