"""Saves and loads fine-tuned models in the transformers format, including those that transformers trained."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bertmill.config.registry import TASKS
from bertmill.config.validation import validate_task_length
from bertmill.hub.family import get_model_family, read_encoder_config
from bertmill.hub.model_files import read_hf_config
from bertmill.hub.serialization import load_pretrained, save_pretrained
from bertmill.hub.trained_length import read_trained_length
from bertmill.hub.vocabulary import load_model_vocabulary
from bertmill.models.heads import TaskModel
from bertmill.models.init import skip_init
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import check_format_version
from bertmill.tasks.base import Task, get_task_class
from bertmill.tasks.features import InputBuilder

VERSION = 1


@dataclass(frozen=True)
class FinetunedModel:
    task: Task
    model: TaskModel
    input_builder: InputBuilder
    is_paired: bool | None  # It is None for a third-party model, which does not record it.

    @classmethod
    def load(cls, directory: Path, max_length: int | None) -> Self:
        encoder_config = read_encoder_config(directory, dropout=0)
        hf_config = read_hf_config(directory)
        task_class = detect_task_class(directory)
        if not task_class:
            raise UserError(f"model.pretrained: {directory} is an encoder with no task head. Fine-tune it first.")
        metadata = hf_config.get("bertmill", {"format_version": VERSION})
        check_format_version(directory, metadata, VERSION)
        task = task_class.from_dict(_parse_labels(hf_config), metadata)
        input_builder = load_input_builder(directory, max_length or metadata.get("max_length"))
        with skip_init():
            model = TaskModel(encoder_config, len(task.labels), task.is_pooled)
        if missing_heads := load_pretrained(model, directory, task.head_type):
            raise UserError(
                f"model.pretrained: the weights in {directory} are missing: {', '.join(sorted(missing_heads))}."
            )
        return cls(task, model.eval(), input_builder, metadata.get("is_paired"))

    def save(self, directory: Path, model_card: str) -> None:
        weights = {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}
        # The task may modify the head in place, so it gets a copy.
        head = {name: weights[f"head.{name}"].clone() for name in ("weight", "bias")}
        task = self.task.prepare_export(head)
        weights |= {f"head.{name}": tensor for name, tensor in head.items()}
        max_length = self.input_builder.max_length
        metadata = {"format_version": VERSION, "is_paired": self.is_paired, **task.to_dict(), "max_length": max_length}
        extra_config = {
            "id2label": dict(enumerate(task.labels)),
            "label2id": task.label2id,
            "problem_type": task.problem_type,
            "bertmill": metadata,
        }
        save_pretrained(
            directory,
            weights,
            self.model.encoder.config,
            task.head_type,
            self.input_builder.vocabulary.tokenizer,
            model_card=model_card,
            extra_config=extra_config,
            model_max_length=max_length,
        )

    def validate_pairing(self, is_paired: bool) -> None:
        """Raise a UserError if the inputs are text pairs and the training data was not, or the reverse."""
        if self.is_paired in (None, is_paired):
            return
        if self.is_paired:
            raise UserError(
                "The model was trained on pairs of texts. Set predict.text_pair or, for a file, task.text_pair."
            )
        raise UserError("The model was trained on single texts, but the inputs are pairs. For a file, set task.text.")


def detect_task_class(directory: Path) -> type[Task] | None:
    """Return the task that `architectures` in config.json names, or None for a model without a task head."""
    encoder_config = read_encoder_config(directory, dropout=0)
    family = get_model_family(encoder_config)
    hf_config = read_hf_config(directory)
    architectures = hf_config.get("architectures") or []
    matches = [
        task_class
        for task_class in map(get_task_class, TASKS)
        if family.get_architecture_name(encoder_config, task_class.head_type) in architectures
    ]
    # The sequence-level tasks share an architecture, and a third-party model may have no problem_type.
    if len(matches) > 1:
        problem_type = hf_config.get("problem_type")
        if problem_type != "multi_label_classification":
            problem_type = "regression" if len(_parse_labels(hf_config)) == 1 else "single_label_classification"
        matches = [task_class for task_class in matches if task_class.problem_type == problem_type]
    return matches[0] if matches else None


def load_input_builder(directory: Path, max_length: int | None) -> InputBuilder:
    """Return the tokenizer of the model in `directory`, which truncates to `max_length` or to its trained length."""
    encoder_config = read_encoder_config(directory, dropout=0)
    validate_task_length(max_length, encoder_config.max_positions)
    vocabulary = load_model_vocabulary(directory)
    return InputBuilder(vocabulary, max_length or read_trained_length(directory))


def _parse_labels(hf_config: dict[str, Any]) -> list[str]:
    # transformers omits id2label if it is the default of two unnamed labels.
    default_id2label = {str(label_id): f"LABEL_{label_id}" for label_id in range(hf_config.get("num_labels", 2))}
    id2label = hf_config.get("id2label") or default_id2label
    return [str(id2label[label_id]) for label_id in sorted(id2label, key=int)]
