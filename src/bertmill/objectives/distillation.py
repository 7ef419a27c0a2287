"""Knowledge distillation from a masked language model, at the masked positions."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertmill.data.examples.sentence_pairs import IGNORE_INDEX
from bertmill.objectives.base import Objective, ObjectiveBatch


class Teacher:
    """A frozen MLM. It is not a Module, so no checkpoint, optimizer or strategy includes its weights."""

    def __init__(self, model: Objective) -> None:
        self.model = model

    def compute_loss(self, student_logits: Tensor, batch: ObjectiveBatch) -> Tensor:
        """Return the summed cross-entropy of `student_logits` with the teacher's distribution at each target."""
        with torch.no_grad():
            teacher_logits = self.model.compute_logits(batch.inputs)
            # Either embedding matrix may have rows beyond the vocabulary.
            vocab_size = min(teacher_logits.shape[1], student_logits.shape[1])
            probabilities = teacher_logits[:, :vocab_size].float().softmax(1)
            probabilities *= (batch.labels != IGNORE_INDEX)[:, None]
        return cross_entropy(student_logits[:, :vocab_size].float(), probabilities, reduction="sum")
