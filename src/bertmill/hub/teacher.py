"""Locates the model that `objective.teacher` names, and checks that it suits the student. It does not import torch."""

from pathlib import Path

from bertmill.config.registry import OBJECTIVES
from bertmill.config.schema import Config
from bertmill.config.validation import validate_sequence_length
from bertmill.hub.download import resolve_model_path, resolve_pretrained_directory
from bertmill.hub.family import read_objective_name
from bertmill.hub.identity import compute_model_fingerprint
from bertmill.hub.trained_length import read_trained_length
from bertmill.hub.vocabulary import load_model_vocabulary
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError

TEACHER_KEY = "objective.teacher"


def resolve_teacher_directory(config: Config) -> Path:
    """Return the directory of the teacher. Its weights are downloaded only after the checks."""
    source = str(config.objective.teacher)
    directory = resolve_model_path(TEACHER_KEY, source)
    hint = "That model is objective.teacher, which was trained on no longer sequences. Use a shorter length."
    validate_sequence_length(config, read_trained_length(directory, TEACHER_KEY), hint)
    objective_name = read_objective_name(directory, TEACHER_KEY)
    if objective_name and not OBJECTIVES[objective_name].supports_distillation:
        raise UserError(f"objective.teacher must be a masked language model, got one with objective={objective_name}.")
    return resolve_model_path(TEACHER_KEY, source, weights=True)


def validate_teacher(config: Config) -> None:
    """Raise `UserError` if the teacher is unsuitable, or if its files have changed since the run started."""
    directory = resolve_teacher_directory(config)
    run = Run.from_config(config)
    if config.model.pretrained and not config.train.branch_from and not run.exists:
        validate_teacher_vocabulary(directory, load_model_vocabulary(resolve_pretrained_directory(config)).tokens)
    recorded_fingerprint = run.record.get("teacher_fingerprint") if run.exists else None
    if recorded_fingerprint and compute_model_fingerprint(directory) != recorded_fingerprint:
        raise UserError(
            f"The files of objective.teacher have changed since the run in {run.directory} started. Restore them, or "
            "choose another name= to learn from the current teacher."
        )


def validate_teacher_vocabulary(directory: Path, student_tokens: list[str]) -> None:
    if load_model_vocabulary(directory, TEACHER_KEY).tokens != student_tokens:
        raise UserError(
            "objective.teacher has another vocabulary than this run. Choose a teacher with the same one, or remove "
            "vocab.pretrained and model.pretrained to use the teacher's."
        )
