"""A complete third-party objective: detect which tokens were replaced by [UNK]."""

import numpy as np
from torch import nn
from torch.nn.functional import cross_entropy

from bertmill.config.registry import ObjectiveSpec
from bertmill.data.examples.collators import Collator
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.objectives.base import Objective
from bertmill.runtime.hashing import sample_uniform

SPEC = ObjectiveSpec(f"{__name__}:DetectionObjective", f"{__name__}:DetectionCollator", metric_prefix="detection")


class DetectionCollator(Collator):
    def build_inputs_and_labels(self, examples):
        seeds = self.compute_example_seeds(examples.example_indices)
        is_maskable = self.vocabulary.is_maskable[examples.token_ids]
        random_values = sample_uniform(seeds[:, None], np.arange(examples.token_ids.shape[1]))
        is_replaced = is_maskable & (random_values < self.objective.mask_rate)
        input_ids = np.where(is_replaced, self.vocabulary.unk_token_id, examples.token_ids)
        return input_ids, np.where(is_maskable, is_replaced, IGNORE_INDEX)


class DetectionObjective(Objective):
    def __init__(self, encoder_config, config):
        super().__init__(encoder_config, config)
        self.detector = nn.Linear(encoder_config.hidden_size, 2)

    def compute_logits(self, batch):
        return self.detector(self.encoder(batch).hidden_states)

    def forward(self, batch):
        return {
            self.config.metric_prefix: cross_entropy(self.compute_logits(batch.inputs), batch.labels, reduction="sum")
        }

    def compute_metrics(self, batch):
        logits = self.compute_logits(batch.inputs)
        loss = cross_entropy(logits, batch.labels, reduction="sum")
        return {self.config.metric_prefix: {"loss": loss, "accuracy": (logits.argmax(1) == batch.labels).sum()}}
