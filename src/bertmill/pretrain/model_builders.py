"""Builds the model to pretrain: from scratch, from model.pretrained (continued pretraining), or from a checkpoint."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bertmill.config.registry import ENCODERS, MLM_OBJECTIVE
from bertmill.config.schema import Config, ObjectiveConfig
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.hub.family import read_encoder_config
from bertmill.hub.serialization import load_pretrained
from bertmill.hub.teacher import TEACHER_KEY, resolve_teacher_directory
from bertmill.models.config import EncoderConfig
from bertmill.models.init import (
    CorpusStatistics,
    compute_ppmi_embeddings,
    init_module_weights,
    project_embeddings,
    skip_init,
)
from bertmill.objectives.base import Objective, build_objective
from bertmill.objectives.distillation import Teacher
from bertmill.objectives.language_modeling import LanguageModelingObjective
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.training.checkpoints import Checkpoint, load_checkpoint

logger = logging.getLogger(__name__)

# Counting a token costs less than 1% of training on it, so a short run counts more tokens than it trains on.
_PPMI_SAMPLE_MULTIPLE = 16
_MAX_PPMI_TOKEN_COUNT = 2**23
_DISTILLATION_ACTIVATION_SCALE = 2.0


def build_model(config: Config, dataset: PretrainingDataset, teacher: Objective | None = None) -> Objective:
    """Return a new model, initialized as model.init specifies. The word vectors are those of `teacher`, if given."""
    encoder_config = EncoderConfig.from_model_config(config.model, len(dataset.vocabulary))
    if rope_theta := dataset.phases[0].rope_theta:
        # The initial attention weights depend on it.
        encoder_config = replace(encoder_config, global_theta=rope_theta)
    model = _build_uninitialized_model(encoder_config, config)
    init_module_weights(model)
    if config.model.init != "normal":
        word_vectors = None
        if config.model.init == "vectors":
            embedding_size = model.encoder.get_input_embeddings().embedding_dim
            word_vectors = _compute_word_vectors(config, dataset, teacher, embedding_size)
        model.init_from_corpus(CorpusStatistics(torch.from_numpy(dataset.unigram_log_probabilities), word_vectors))
    model.finalize_weights()
    return model


def _compute_word_vectors(
    config: Config, dataset: PretrainingDataset, teacher: Objective | None, embedding_size: int
) -> Tensor:
    vocab_size = len(dataset.vocabulary)
    if teacher:
        return project_embeddings(teacher.encoder.get_input_embeddings().weight[:vocab_size], embedding_size)
    example_count = _MAX_PPMI_TOKEN_COUNT // config.examples.seq_len
    # A run with a stable start must begin like a longer one, to which a branch may extend it.
    if not config.has_stable_start:
        example_count = min(example_count, _PPMI_SAMPLE_MULTIPLE * config.train.steps * config.train.batch_size)
    return compute_ppmi_embeddings(dataset.get_unmasked_tokens(example_count), vocab_size, embedding_size)


def load_teacher(config: Config) -> Objective | None:
    """Return the frozen model that objective.teacher names, on the CPU, or None if that key is not set."""
    if not config.objective.teacher:
        return None
    directory = resolve_teacher_directory(config)
    encoder_config = read_encoder_config(directory, dropout=0, key=TEACHER_KEY)
    with skip_init():
        teacher = build_objective(encoder_config, ObjectiveConfig(name=MLM_OBJECTIVE))
    if load_pretrained(teacher, directory, key=TEACHER_KEY):
        raise UserError(f"objective.teacher: {directory} has no MLM head. Choose a masked language model.")
    return teacher.eval().requires_grad_(False)


def attach_teacher(model: Objective, teacher: Objective, device: torch.device) -> None:
    """Make `model` learn from `teacher`, which is moved to `device`."""
    assert isinstance(model, LanguageModelingObjective)
    model.teacher = Teacher(teacher.to(device))
    # The logits of both models are materialized, and the teacher's weights need memory too.
    model.activation_scale = _DISTILLATION_ACTIVATION_SCALE


def load_pretrained_model(config: Config, directory: Path) -> tuple[Objective, set[str]]:
    """Return the model in `directory`, and the names of its missing heads, which are initialized randomly."""
    model = _build_uninitialized_model(read_encoder_config(directory, config.model.dropout), config)
    kind = model.encoder.config.kind
    if not ENCODERS[kind].uses_rope and any(phase.rope_theta for phase in config.phase_configs):
        raise UserError(f"model.pretrained is a {kind} model, which has no RoPE. Remove rope_theta from the phases.")
    missing_heads = load_pretrained(model, directory)
    if model.language_model is not model:
        # A generator starts from the first layers and the MLM head.
        missing_heads = (missing_heads - {"generator"}) | load_pretrained(model.language_model, directory)
    model.finalize_weights()
    if missing_heads:
        logger.warning(f"{config.model.pretrained} has no weights for these heads: {', '.join(sorted(missing_heads))}.")
    return model, missing_heads


def load_checkpoint_model(
    checkpoint: Checkpoint, objective: ObjectiveConfig, dropout: float | None = None
) -> Objective:
    """Return the model in `checkpoint`, with its own dropout unless `dropout` is given."""
    encoder_config = EncoderConfig.from_dict(checkpoint.state["shape"])
    if dropout is not None:
        encoder_config = replace(encoder_config, dropout=dropout)
    with skip_init():
        model = build_objective(encoder_config, objective)
    model.load_state_dict(checkpoint.weights)
    return model


def load_final_model(run: Run) -> Objective:
    """Return the model in the final checkpoint of `run`, on the CPU."""
    return load_checkpoint_model(
        load_checkpoint(run.final_checkpoint, with_optimizer_state=False), run.config.objective
    )


def _build_uninitialized_model(encoder_config: EncoderConfig, config: Config) -> Objective:
    torch.manual_seed(config.seed)
    with skip_init():
        return build_objective(encoder_config, config.objective)
