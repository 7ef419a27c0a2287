"""Writes a checkpoint as a model directory: the final or the best one of a finished run, or that of any step."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from bertmill.config.registry import MLM_OBJECTIVE
from bertmill.data.corpus.shards import is_released_directory
from bertmill.data.vocab.vocabulary import VERSION as VOCABULARY_VERSION
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.hub.download import resolve_model_path
from bertmill.hub.family import get_model_family, read_encoder_config
from bertmill.hub.lineage import RunModel, list_lineage
from bertmill.hub.model_card import ModelCard
from bertmill.hub.reproduction import Reproduction
from bertmill.hub.serialization import load_pretrained, save_pretrained
from bertmill.models.config import EncoderConfig
from bertmill.models.heads import EncoderWithHeads
from bertmill.models.init import skip_init
from bertmill.objectives.base import format_objective_target
from bertmill.pretrain.branching import get_data_position
from bertmill.pretrain.checkpoint_selection import list_export_warnings, select_export_step
from bertmill.pretrain.model_builders import load_checkpoint_model
from bertmill.pretrain.summary import update_exported_step
from bertmill.runs.run import MetricsRow, Run
from bertmill.runs.step_exports import create_missing_step_error, get_step_export_directory, list_checkpoint_steps
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import read_manifest
from bertmill.storage.leases import acquire_lease
from bertmill.training.checkpoints import (
    Checkpoint,
    TrainerState,
    is_valid_checkpoint,
    load_checkpoint,
    load_live_checkpoint,
    quarantine_checkpoint,
    verify_checkpoint,
)

logger = logging.getLogger(__name__)

# The model card shows the settings that match this pattern, none of which is a path.
_PUBLISHED_KEYS = re.compile(
    r"objective\.(name|mask|final|replaced)|(examples|optim|train)\.(?!branch_from)|model\.dropout|seed|phases"
)


def export_run(run: Run) -> Path:
    """Export the final or the best checkpoint of the finished `run`."""
    vocabulary = _load_trained_vocabulary(run)
    checkpoint = load_checkpoint(_select_valid_checkpoint(run), with_optimizer_state=False)
    step = checkpoint.state["tally"]["step"]
    warnings = list_export_warnings(run, _find_metrics_row(run, step))
    update_exported_step(run, step)
    notes = [f"**Warning:** {warning}" for warning in warnings]
    _save_model(RunModel(run), checkpoint, vocabulary, run.export_directory, notes)
    for warning in warnings:
        logger.warning(f"export: {warning}")
    return run.export_directory


def export_step(key: str, run: Run, step: int, directory: Path | None = None) -> Path:
    """Export the checkpoint of `step` unless `directory` exists, and return `directory`. The run may be training.

    `key` is the setting that names the step. `directory` defaults to the step's export directory.
    """
    directory = directory or get_step_export_directory(run, step)
    if _try_export_step(run, step, directory):
        return directory
    checkpoint_directory = run.get_checkpoint_directory(step)
    if checkpoint_directory.exists():
        raise UserError(f"{key}: {checkpoint_directory} is corrupt. Choose another step.")
    raise create_missing_step_error(key, run, step)


def export_latest_step(key: str, run: Run) -> int:
    """Export the latest valid checkpoint of `run`, and return its step. `key` is the setting that names the run."""
    tried_steps: set[int] = set()
    # The list is read again after a failure, because the checkpoint may have been pruned in favor of a later one.
    while steps := set(list_checkpoint_steps(run)) - tried_steps:
        step = max(steps)
        if _try_export_step(run, step, get_step_export_directory(run, step)):
            logger.info(f"{key}: using step {step:,} of {run.step_count:,}, the latest checkpoint of {run.directory}.")
            return step
        if run.get_checkpoint_directory(step).exists():
            logger.warning(f"Skipping the corrupt checkpoint {run.get_checkpoint_directory(step)}.")
        tried_steps.add(step)
    raise UserError(
        f"{key}: {run.directory} is unfinished, and has no valid checkpoint yet. `bertmill status` shows its progress."
    )


def _try_export_step(run: Run, step: int, directory: Path) -> bool:
    """Export `step` unless `directory` exists. Return False if its checkpoint is missing or corrupt."""
    if directory.exists():
        return True
    checkpoint = load_live_checkpoint(run.get_checkpoint_directory(step))
    if not checkpoint:
        return False
    read_manifest(run.data_directories["vocab"], VOCABULARY_VERSION)
    vocabulary = _load_trained_vocabulary(run)
    with acquire_lease(directory):
        # Another process may have exported the step while this one waited for the lease.
        if not directory.exists():
            note = f"This is the checkpoint of step {step:,} of {run.step_count:,}."
            _save_model(RunModel(run, step), checkpoint, vocabulary, directory, [note])
    return True


def _save_model(
    run_model: RunModel, checkpoint: Checkpoint, vocabulary: Vocabulary, directory: Path, notes: list[str]
) -> None:
    """Write `checkpoint`, whose weights this consumes, to `directory`. Each of `notes` is a paragraph of the card."""
    run = run_model.run
    objective = run.config.objective
    state = TrainerState.from_dict(checkpoint.state["tally"])
    model = load_checkpoint_model(checkpoint, objective)
    # The model has its own copy of the weights.
    checkpoint.weights.clear()
    encoder_config = model.encoder.config
    max_length = _get_sequence_length(run, state.step)
    if run.config.model.pretrained:
        max_length = max(max_length, checkpoint.state.get("pretrained_max_length", encoder_config.max_positions))
    head_type, weights = model.get_export_state()
    if run.config.compare_pretrained and encoder_config.model_type == "bert":
        weights = _read_initial_pooler(run) | weights
    family = get_model_family(encoder_config)
    if head_type:
        objective_config = family.format_objective(objective.name) | format_objective_target(objective)
    else:
        # A model without a head is loaded like any other encoder.
        objective_config = family.format_objective(MLM_OBJECTIVE)
    save_pretrained(
        directory,
        weights,
        encoder_config,
        head_type,
        vocabulary.tokenizer,
        model_card=_render_card(run_model, encoder_config, head_type, state, notes),
        extra_config=objective_config,
        model_max_length=max_length,
    )


def _read_initial_pooler(run: Run) -> dict[str, Tensor]:
    """Return the pooler of the model that `run` started from, if that still exists and has one.

    MLM has no pooler. Without this one, only the adapted model of `pipeline=adapt` would fine-tune a random pooler.
    """
    with suppress(UserError):
        directory = resolve_model_path("model.pretrained", str(run.initial_model), weights=True)
        with skip_init():
            model = EncoderWithHeads(read_encoder_config(directory, dropout=0), with_pooled_output=True)
        if "pooler" not in load_pretrained(model, directory):
            return {name: tensor for name, tensor in model.state_dict().items() if name.startswith("encoder.pooler.")}
    return {}


def _find_metrics_row(run: Run, step: int) -> MetricsRow:
    return next((row for row in run.read_metrics(step - 1) if row["step"] == step), {})


def _load_trained_vocabulary(run: Run) -> Vocabulary:
    directory = run.data_directories["vocab"]
    vocabulary = Vocabulary.load(directory)
    if run.summary.get("vocabulary") not in (None, compute_fingerprint(vocabulary.tokens)):
        raise UserError(
            f"{directory} was rebuilt, and differs from the vocabulary that {run.directory} was trained with. Restore "
            "it, or delete the run's data directories and rebuild them with the bertmill version that started the run."
        )
    return vocabulary


def _get_sequence_length(run: Run, step: int) -> int:
    """Return the greatest sequence length of the steps up to `step`, including those of a branch's parents."""
    return max(get_data_position(run, step).streams)


def _select_valid_checkpoint(run: Run) -> Path:
    """Return the checkpoint directory to export. A corrupt best checkpoint is replaced by the next best."""
    while (directory := run.get_checkpoint_directory(select_export_step(run))) != run.final_checkpoint:
        if is_valid_checkpoint(directory):
            return directory
        quarantine_checkpoint(directory)
    return verify_checkpoint(directory)


def _render_card(
    run_model: RunModel,
    encoder_config: EncoderConfig,
    head_type: str,
    state: TrainerState,
    notes: list[str],
) -> str:
    run = run_model.run
    config = run.config
    max_length = _get_sequence_length(run, state.step)
    # Under train.hours or train.max_epochs, these two were resolved only when the run started.
    settings = run.record["experiment"] | {
        "train.steps": config.train.steps,
        "optim.warmup_steps": config.optim.warmup_steps,
    }
    lineage = list_lineage(run_model)
    reproduction = Reproduction()
    reproduction.add_pretraining(lineage)
    if run_model.step is not None:
        reproduction.add_step_export(run_model.step)
    row = _find_metrics_row(run, state.step)
    metrics = {key: f"{round(value, 4):g}" for key, value in row.items() if re.fullmatch(r"val/\w+", key)}
    return ModelCard(
        encoder_config,
        head_type,
        summary=f"pretrained it on {state.token_count:,} tokens, in sequences of up to {max_length} tokens",
        lineage=lineage,
        notes=notes,
        reproduction=reproduction,
        metrics=metrics,
        metrics_note=_describe_validation_text(run) if metrics else "The model was not validated at this step.",
        settings={key: value for key, value in settings.items() if _PUBLISHED_KEYS.match(key)},
        pipeline_tag="fill-mask" if head_type else "feature-extraction",
    ).render()


def _describe_validation_text(run: Run) -> str:
    shards_directory = run.data_directories["prepare"]
    # A branch uses the shards of its parent.
    if run.is_from_release or (shards_directory.exists() and is_released_directory(shards_directory)):
        description = "The validation documents were held out, but may share sentences with the training text."
    else:
        description = "No sentence of the validation text occurs in this run's training text."
    if run.config.model.pretrained or run.config.train.branch_from:
        description += " The initial model may have been trained on the validation text."
    if run.config.objective.teacher:
        description += " The teacher may have been trained on the validation text."
    return description
