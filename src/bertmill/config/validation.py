"""Validates a resolved config: its values, their combinations, and its compatibility with a model or a launch."""

import codecs
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertmill.config.cluster_validation import find_cluster_errors
from bertmill.config.constraints import find_constraint_errors
from bertmill.config.phases import find_phase_errors
from bertmill.config.registry import CUSTOM_CAUSAL_KIND, ENCODERS, OBJECTIVES, TASKS
from bertmill.config.resolution import flatten_config, get_experiment_settings, get_source_names
from bertmill.config.schema import OUTPUT_SUFFIXES, Config, ObjectiveConfig, PredictConfig, TrainConfig
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext

_MAX_NAME_BYTES = 200
_SECRET_VARIABLES = ("WANDB_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_MIN_SECRET_LENGTH = 16
_SECRET_PATTERN = re.compile(
    rf"\bhf_[A-Za-z0-9]{{30}}|(?:{'|'.join(_SECRET_VARIABLES)})=[\"']?\w|wandb login +(?:--\S+ +)*[\"']?\w"
)


def validate_config(config: Config) -> None:
    """Raise a UserError that lists the errors in the resolved `config`."""
    # Combinations assume that each value is valid.
    validate_values(config)
    if error_messages := list(_find_invalid_combinations(config)):
        raise UserError("\n".join(error_messages))


def validate_values(config: Config) -> None:
    """Raise a UserError that lists the values of `config` that are invalid by themselves."""
    # Secrets come first, because the other messages quote values.
    for find_errors in (_find_secrets, _find_invalid_values):
        if error_messages := list(find_errors(config)):
            raise UserError("\n".join(error_messages))


def validate_sweep(configs: list[Config]) -> None:
    """Raise a UserError if two of `configs` would pretrain different experiments in one run directory."""
    settings_by_run: dict[tuple[str, str | None], dict[str, Any]] = {}
    for config in configs:
        if not config.has_pretraining:
            continue
        settings = get_experiment_settings(config)
        first_settings = settings_by_run.setdefault((config.workdir, config.name), settings)
        if settings != first_settings:
            raise UserError(
                f"name={config.name} would be shared by different runs of the sweep. Remove it, or build it from "
                "the swept key, as in 'name=lr-${optim.lr}'."
            )


def validate_launch(train: TrainConfig, context: DistributedContext) -> None:
    """Raise a UserError if the launched ranks in `context` do not match `train.nodes` and `train.devices`."""
    if train.nodes not in (1, context.node_count):
        raise UserError(
            f"train.nodes={train.nodes}, but the launched node count is {context.node_count}. "
            "Use `bertmill submit`, srun or torchrun, or set train.nodes=1."
        )
    if context.world_size > 1 and train.devices not in (None, context.local_world_size):
        raise UserError(
            f"train.devices={train.devices}, but srun or torchrun started {context.local_world_size} processes per "
            "node. Start one process per device, for example with --ntasks-per-node."
        )


def validate_model_compatibility(config: Config, kind: str) -> None:
    """Raise a UserError if an encoder of the given `kind` does not support the objective or the task of `config`."""
    encoder_spec = ENCODERS[kind]
    if OBJECTIVES[config.objective.name].is_causal and not encoder_spec.is_causal:
        causal_kinds = ", ".join(
            name for name, spec in ENCODERS.items() if spec.is_causal and name != CUSTOM_CAUSAL_KIND
        )
        raise UserError(
            f"objective={config.objective.name} would let a {kind} model see the token that it must predict. "
            f"Use objective=mlm, or a causal model: {causal_kinds}."
        )
    if config.optim.name == "muon" and config.has_pretraining and not encoder_spec.is_transformer:
        raise UserError(f"optim.name=muon updates transformer layers, which a {kind} model does not have. Use adamw.")
    if (
        config.task.is_configured
        and TASKS[config.task.name].extracts_spans
        and not encoder_spec.supports_span_extraction
    ):
        raise UserError(
            f"A {kind} model ignores word order, so it cannot extract a span. "
            f"Choose another model for task={config.task.name}."
        )


def validate_sentence_pair_support(objective: ObjectiveConfig, kind: str) -> None:
    """Raise a UserError if the objective needs next sentence prediction and the encoder `kind` does not support it."""
    if objective.uses_sentence_pairs and not ENCODERS[kind].supports_sentence_pairs:
        raise UserError(f"A {kind} model has no segment embeddings and no NSP head. Set objective=mlm.")


def validate_predict_config(predict: PredictConfig) -> None:
    has_one_input = (predict.text is None) != (predict.input is None)
    if not has_one_input or (predict.input and predict.text_pair is not None):
        raise UserError("Set either predict.text (with predict.text_pair for a pair) or predict.input to a file.")
    if predict.input and not Path(predict.input).is_file():
        raise UserError(f"predict.input: {predict.input} does not exist or is not a regular file.")
    if predict.output and Path(predict.output).suffix.lower() not in OUTPUT_SUFFIXES:
        raise UserError(f"predict.output={predict.output} must end in one of: {', '.join(OUTPUT_SUFFIXES)}.")
    if predict.has_matrix_output and predict.mode != "vectors":
        raise UserError(f"predict.output: a .npy file requires predict.mode=vectors, got predict.mode={predict.mode}.")
    if predict.output and Path(predict.output).exists():
        raise UserError(f"predict.output: {predict.output} already exists. Remove it, or choose another name.")


def validate_task_length(max_length: int | None, max_positions: int) -> None:
    if max_length is not None and max_length > max_positions:
        raise UserError(f"task.max_length={max_length} exceeds the model's {max_positions} positions.")


def validate_sequence_length(config: Config, max_positions: int, hint: str) -> None:
    """Raise a UserError, which ends with `hint`, if the longest pretraining example exceeds `max_positions`."""
    lengths = {"examples.long_seq_len": config.examples.long_seq_len} if config.examples.long_share else {}
    lengths["examples.seq_len"] = config.examples.seq_len
    lengths |= {f"phases.{phase.name}.seq_len": phase.seq_len for phase in config.phase_configs if phase.seq_len}
    for key, length in lengths.items():
        if length > max_positions:
            raise UserError(f"{key}={length} exceeds the model's {max_positions} positions. {hint}")


def _find_secrets(config: Config) -> Iterator[str]:
    """Yield an error message for each value with an API key: configs are written to disk and sent to W&B."""
    environment_values = [os.environ.get(name, "") for name in _SECRET_VARIABLES]
    secrets = [value for value in environment_values if len(value) >= _MIN_SECRET_LENGTH]
    for key, value in flatten_config(config).items():
        text = str(value)
        if _SECRET_PATTERN.search(text) or any(secret in text for secret in secrets):
            yield (
                f"{key} contains an API key, which would be written to disk. "
                "Remove it: jobs inherit it from your environment."
            )


def _find_invalid_values(config: Config) -> Iterator[str]:
    yield from find_constraint_errors(config)
    name = config.name or ""
    if "/" in name or name.startswith(".") or not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
        yield (
            f"name={name} is not a valid directory name. "
            f"Use at most {_MAX_NAME_BYTES} bytes, with no “/” and no leading dot."
        )
    encodings = {"corpus.encoding": config.corpus.encoding, "task.encoding": config.task.encoding}
    for key, encoding in encodings.items():
        try:
            codecs.lookup(encoding or "utf-8")
        except LookupError:
            yield f"{key}={encoding} is not a known encoding. Use a name such as utf-8, gb18030 or latin-1."


def _find_invalid_combinations(config: Config) -> Iterator[str]:
    model = config.model
    yield from ENCODERS[model.kind].find_errors(model)
    if model.pretrained and config.vocab.pretrained not in (None, model.pretrained):
        yield "model.pretrained determines the vocabulary. Remove vocab.pretrained."
    yield from _find_training_errors(config)
    yield from _find_data_errors(config)
    yield from find_phase_errors(config)
    yield from find_cluster_errors(config.cluster)
    if not model.pretrained:
        validate_model_compatibility(config, model.kind)
    if not model.pretrained and config.has_pretraining:
        validate_sentence_pair_support(config.objective, model.kind)
        validate_sequence_length(config, model.max_positions, "Lower it, or raise model.max_positions.")


def _find_training_errors(config: Config) -> Iterator[str]:
    train = config.train
    warmup_steps = config.optim.warmup_steps or 0
    budgets = {"train.hours": train.hours, "train.tokens": train.tokens, "train.epochs": train.epochs}
    if len(budget_keys := [key for key, budget in budgets.items() if budget]) > 1:
        yield f"A run has one budget, got {' and '.join(budget_keys)}. Remove all but one."
    if train.skip_batches and not train.branch_from:
        yield "train.skip_batches applies only to a branch. Set train.branch_from to a checkpoint before those batches."
    # A run with a stable start may end within its warmup, to be extended by a branch.
    has_step_limit = not budget_keys and not (config.phases and config.has_deferred_step_count)
    if warmup_steps > train.steps and has_step_limit and not config.has_stable_start:
        yield (
            f"optim.warmup_steps={warmup_steps} exceeds train.steps={train.steps}. "
            "Lower it, or set it to null for the model's default."
        )
    if config.has_pretraining and (train.micro_batch_size or 0) > train.batch_size:
        yield (
            f"train.micro_batch_size={train.micro_batch_size} must not exceed train.batch_size={train.batch_size}, "
            "which is the global batch size."
        )
    if config.strategy == "zero3" and train.compile is True:
        yield "train.compile=true has no benefit under strategy=zero3, whose hooks cause graph breaks. Use zero1."


def _find_data_errors(config: Config) -> Iterator[str]:
    examples = config.examples
    if examples.long_share and examples.long_seq_len <= examples.seq_len:
        yield (
            f"examples.long_seq_len={examples.long_seq_len} must exceed examples.seq_len={examples.seq_len}. "
            "Raise it, or set examples.long_share=0."
        )
    objective = config.objective
    corrupted_fraction = objective.masked_share + objective.replaced_share
    if not 0 < corrupted_fraction <= 1 + 1e-9:
        yield (
            "The sum of objective.masked_share and objective.replaced_share must be greater than 0 and at most 1, "
            f"got {corrupted_fraction:g}."
        )
    if objective.teacher and not OBJECTIVES[objective.name].supports_distillation:
        names = [name for name, spec in OBJECTIVES.items() if spec.supports_distillation]
        yield f"objective.teacher applies only to objective={' or '.join(names)}, got {objective.name}."
    if objective.dictionary and not config.uses_word_boundaries:
        yield "objective.dictionary requires whole word masking. Set objective.masking=word or span, or remove it."
    source_names = get_source_names(config.corpus)
    phase_weights = {f"phases.{phase.name}.weights": phase.weights for phase in config.phase_configs}
    for key, weights in {"corpus.weights": config.corpus.weights, **phase_weights}.items():
        if weights and (len(weights) != len(source_names) or min(weights) < 0 or not 0 < sum(weights) < math.inf):
            yield (
                f"{key}={weights} must have a positive sum, and one non-negative number for each source: "
                f"{', '.join(source_names)}."
            )
