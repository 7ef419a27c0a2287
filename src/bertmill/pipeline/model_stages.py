"""The pretrain, export and finetune stages. A stage imports torch only when it runs."""

__lazy_modules__ = [
    "bertmill.finetune.plan",
    "bertmill.finetune.results",
    "bertmill.finetune.stage",
    "bertmill.pretrain.budget_table",
    "bertmill.pretrain.export",
    "bertmill.pretrain.model_builders",
    "bertmill.pretrain.stage",
    "bertmill.training.checkpoints",
]

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bertmill.config.registry import OBJECTIVES
from bertmill.config.validation import validate_launch, validate_sentence_pair_support
from bertmill.data.vocab import vocabulary
from bertmill.finetune.plan import FinetuningPlan
from bertmill.finetune.results import log_results
from bertmill.finetune.stage import finetune
from bertmill.hub.download import resolve_pretrained_directory
from bertmill.hub.family import read_objective_name
from bertmill.hub.teacher import validate_teacher
from bertmill.pipeline.data_stages import ExamplesStage, VocabStage, has_training_data
from bertmill.pipeline.graph import Stage
from bertmill.pipeline.handoff import share_data_directories
from bertmill.pretrain.budget_table import describe_budget, estimate_budget
from bertmill.pretrain.export import export_run, export_step
from bertmill.pretrain.model_builders import load_teacher
from bertmill.pretrain.stage import pretrain, summarize_finished_run
from bertmill.runs.run import EXPORT_VERSION, RESULTS_FILE_NAME, SUMMARY_FILE_NAME, Run
from bertmill.runs.step_exports import get_step_export_directory
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.atomic import read_manifest
from bertmill.storage.leases import acquire_lease
from bertmill.training.checkpoints import is_valid_checkpoint

if TYPE_CHECKING:
    from bertmill.pipeline.pipeline import Pipeline

logger = logging.getLogger(__name__)

# A checkpoint holds fp32 weights and two Adam moments; an export holds only the weights.
_CHECKPOINT_BYTES_PER_PARAMETER = 12
_EXPORT_BYTES_PER_PARAMETER = 4


class PretrainStage(Stage):
    """Trains the encoder, or resumes from the latest valid checkpoint."""

    name = "pretrain"
    is_distributed = True
    # Every rank needs the data. Rank 0 builds or verifies it, while the others wait.
    builds_dependencies = True
    reads_corpus = True
    has_named_output = True

    def __init__(self, pipeline: "Pipeline", data_stages: Sequence[Stage]) -> None:
        self._pipeline = pipeline
        self._config = pipeline.config
        self._run = pipeline.run
        self._data_stages = data_stages

    @classmethod
    def from_pipeline(cls, pipeline: "Pipeline") -> "PretrainStage":
        """Create the stage on the data that the run recorded if that exists, and otherwise on the planned data."""
        run = pipeline.run
        has_recorded_data = run.exists and has_training_data(run.data_directories)
        recorded_directories = run.data_directories if has_recorded_data else None
        return cls(pipeline, [ExamplesStage(pipeline.data, recorded_directories)])

    @property
    def output_directory(self) -> Path:
        return self._run.directory

    @property
    def dependencies(self) -> Sequence[Stage]:
        return self._data_stages

    def is_complete(self) -> bool:
        return self._run.is_finished

    def estimate_disk_bytes(self) -> int:
        # Beside the latest checkpoints, there are the one being written and the best one.
        train = self._config.train
        peak_count = train.keep_checkpoints + 2
        if train.keep_every and (self._run.exists or not self._config.has_deferred_step_count):
            peak_count += (self._run.step_count if self._run.exists else train.steps) // train.keep_every
        additional_count = max(peak_count - len(self._run.list_checkpoints()), 1)
        parameter_count = self._pipeline.planned_encoder_config.estimated_parameter_count
        return round(additional_count * _CHECKPOINT_BYTES_PER_PARAMETER * parameter_count)

    def validate(self) -> None:
        self._pipeline.validate_run()
        if self._config.objective.teacher and not self.is_complete():
            validate_teacher(self._config)
            if not self._run.exists:
                # Only its weights show whether it has an MLM head.
                load_teacher(self._config)
        if self._config.model.pretrained and not self._config.train.branch_from and not self._run.exists:
            self._validate_continued_pretraining()
        # Once the run has started, an error in the task data fails only the evaluations.
        if (evaluation_stage := self._pipeline.task_evaluation_stage) and not self._run.exists:
            evaluation_stage.validate()
            _ = self._pipeline.finetuning_plan

    def log_plan(self, world_size: int) -> None:
        train = self._config.train
        per_rank_batch_size = math.ceil(train.batch_size / world_size)
        message = f"{self._config.name}: {train.batch_size:,} examples per step"
        if world_size > 1:
            message += f" over {world_size} ranks: up to {per_rank_batch_size:,} each"
        if train.micro_batch_size:
            message += f", in {math.ceil(per_rank_batch_size / train.micro_batch_size)} micro-batches"
        logger.info(f"{message}.")
        logger.info(f"{self._config.name}:\n{self._describe_budget()}")
        if train.batch_size < world_size:
            idle_rank_count = world_size - train.batch_size
            logger.warning(f"{idle_rank_count} ranks will have no example. Raise train.batch_size, or use fewer ranks.")

    def run(self) -> None:
        run = self._run
        # Until the run is exported, a corrupt final checkpoint is replaced by resuming from an earlier one.
        if self.is_complete() and (run.export_directory.exists() or is_valid_checkpoint(run.final_checkpoint)):
            logger.info(f"pretrain: {run.directory} is finished.")
            _write_missing_summary(run)
            return
        context = DistributedContext.from_environment()
        validate_launch(self._config.train, context)
        if run.exists and has_training_data(run.data_directories):
            # Only rank 0 verifies the recorded data. An error there ends all ranks.
            pretrain(self._config, self._build_data() if context.is_global_zero else run.data_directories)
        else:
            with share_data_directories(self._config, self._build_data) as data_directories:
                pretrain(self._config, data_directories)

    def find_training_run(self) -> Run:
        return self._run

    def _describe_budget(self) -> str:
        data = self._pipeline.data
        directories = self._run.data_directories if self._run.exists else data.directories
        if has_training_data(directories):
            return describe_budget(self._config, directories)
        source_bytes = [replace(data.sources, files=[files]).approximate_bytes for files in data.sources.files]
        return estimate_budget(self._config, source_bytes)

    def _build_data(self) -> dict[str, Path]:
        """Build the data unless it exists, verify it, and return its directories."""
        data = self._pipeline.data
        return data.restore_recorded_data(self._run) if self._run.exists else data.build_dataset().directories

    def _validate_continued_pretraining(self) -> None:
        encoder_config = self._pipeline.planned_encoder_config
        validate_sentence_pair_support(self._config.objective, encoder_config.kind)
        if self._config.objective.uses_sentence_pairs and not encoder_config.supports_sentence_pairs:
            raise UserError(
                f"A {encoder_config.model_type} model has no NSP head. Use an objective without sentence pairs."
            )
        if OBJECTIVES[self._config.objective.name].is_causal:
            return
        objective_name = read_objective_name(resolve_pretrained_directory(self._config))
        if objective_name and OBJECTIVES[objective_name].is_causal:
            raise UserError(
                f"model.pretrained predicts the next token. To continue pretraining it, set objective={objective_name}."
            )


class ExportStage(Stage):
    """Writes the final or the best checkpoint as a model directory."""

    name = "export"

    def __init__(self, pipeline: "Pipeline", pretrain_stage: Stage) -> None:
        self._pipeline = pipeline
        self._config = pipeline.config
        self._run = pipeline.run
        self._pretrain_stage = pretrain_stage

    @classmethod
    def from_pipeline(cls, pipeline: "Pipeline") -> "ExportStage":
        return cls(pipeline, PretrainStage.from_pipeline(pipeline))

    @property
    def output_directory(self) -> Path:
        return self._run.export_directory

    @property
    def dependencies(self) -> Sequence[Stage]:
        # A finished run can be exported by its name alone, which the pretrain stage would reject.
        return [] if self._pretrain_stage.is_complete() else [self._pretrain_stage]

    def estimate_disk_bytes(self) -> int:
        return _estimate_export_bytes(self._pipeline)

    def validate(self) -> None:
        # Without corpus settings, the name alone selects the run.
        if self._pretrain_stage.is_complete() and self._config.corpus.is_configured:
            self._run.validate_same_experiment(self._config)

    def before_run(self) -> None:
        # `run` and `finetune` complete the pretrain stage before they reach this one, so only `export` can fail here.
        if self._run.is_started and not self._pretrain_stage.is_complete():
            raise UserError(
                f"{self._run.directory} cannot be exported, because it has no final checkpoint. To resume pretraining "
                "and then export, use `bertmill run` or `bertmill submit` with the settings that started the run. "
                "`bertmill status` shows whether a job is still queued or running. To export an earlier checkpoint, "
                "set export.step."
            )

    def run(self) -> None:
        _write_missing_summary(self._run)
        if not self.is_complete():
            vocab_directory = self._run.data_directories["vocab"]
            if self._config.corpus.is_configured and not vocab_directory.exists():
                self._pipeline.data.build_vocab()
            read_manifest(vocab_directory, vocabulary.VERSION)
            with acquire_lease(self.output_directory):
                # Another process may have exported the run while this one waited for the lease.
                if not self.is_complete():
                    logger.info(f"export: writing {self.output_directory}")
                    export_run(self._run)
        _verify_export(self._run)


class StepExportStage(Stage):
    """Writes the checkpoint of `export.step` as a model directory, whether or not the run is finished."""

    name = ExportStage.name

    def __init__(self, pipeline: "Pipeline", step: int) -> None:
        self._pipeline = pipeline
        self._config = pipeline.config
        self._run = pipeline.run
        self._step = step

    @property
    def output_directory(self) -> Path:
        return get_step_export_directory(self._run, self._step)

    def estimate_disk_bytes(self) -> int:
        return _estimate_export_bytes(self._pipeline)

    def validate(self) -> None:
        if not self._run.exists:
            raise UserError(
                f"export.step={self._step} needs a pretraining run that has started, and {self._run.directory} has "
                "none. Set name= and workdir= to select one."
            )
        if self._config.corpus.is_configured:
            self._run.validate_same_experiment(self._config)

    def run(self) -> None:
        read_manifest(export_step("export.step", self._run, self._step), EXPORT_VERSION)


class FinetuneStage(Stage):
    """Fine-tunes and evaluates a task model for each seed. `encoder_stages` build the encoder if it is missing."""

    name = "finetune"
    is_distributed = True

    def __init__(self, pipeline: "Pipeline", output_directory: Path, encoder_stages: Sequence[Stage] = ()) -> None:
        self._pipeline = pipeline
        self._config = pipeline.config
        self._output_directory = output_directory
        self._encoder_stages = encoder_stages

    @classmethod
    def from_pipeline(cls, pipeline: "Pipeline") -> "FinetuneStage":
        output_directory = pipeline.finetuning_plan.directory
        if pipeline.config.has_pretraining:
            return cls(pipeline, output_directory, build_pretraining_stages(pipeline))
        # A randomly initialized encoder needs only a vocabulary.
        return cls(pipeline, output_directory, [VocabStage(pipeline.data)])

    @property
    def output_directory(self) -> Path:
        return self._output_directory

    @property
    def dependencies(self) -> Sequence[Stage]:
        if not self._encoder_stages or self.is_complete() or self._plan.encoder_source.path.exists():
            return []
        return self._encoder_stages

    @property
    def title(self) -> str:
        return f"{self.name} {self.output_directory.name}"

    @property
    def _plan(self) -> FinetuningPlan:
        return self._pipeline.finetuning_plan

    def is_complete(self) -> bool:
        return (self.output_directory / RESULTS_FILE_NAME).exists()

    def estimate_disk_bytes(self) -> int:
        # Beside the retained checkpoints, there are the one being written, the best one, and a model for each seed.
        checkpoint_count = self._config.train.keep_checkpoints + 2
        bytes_per_parameter = checkpoint_count * _CHECKPOINT_BYTES_PER_PARAMETER
        bytes_per_parameter += self._config.task.seeds * _EXPORT_BYTES_PER_PARAMETER
        return round(bytes_per_parameter * self._plan.encoder_source.encoder_config.estimated_parameter_count)

    def validate(self) -> None:
        # This also applies to a complete fine-tuning, whose results must belong to these settings and this corpus.
        if self._config.has_pretraining:
            self._pipeline.validate_run()

    def before_run(self) -> None:
        if self.is_complete():
            return
        validate_launch(self._config.train, DistributedContext.from_environment())
        if self._config.has_pretraining and not self._pipeline.run.exists:
            # Show the task data now, and not only after hours of pretraining.
            self._plan.data.log_summary()

    def run(self) -> None:
        is_global_zero = DistributedContext.from_environment().is_global_zero
        if not self.is_complete():
            if is_global_zero and self._config.has_pretraining:
                _verify_export(self._pipeline.run)
            finetune(self._plan)
        if is_global_zero:
            self.verify_model()
            log_results(self.output_directory)

    def verify_model(self) -> Path:
        """Check the task model against its manifest, and return its directory."""
        model_directory = self.output_directory / "model"
        read_manifest(model_directory, EXPORT_VERSION, owner_directory=self.output_directory)
        return model_directory

    def find_training_run(self) -> Run | None:
        """Return the run of the latest seed that has started."""
        seed_runs = [Run(path.parent) for path in self.output_directory.glob("seed-*/run.json")]
        return max(seed_runs, key=lambda run: run.record["experiment"]["seed"], default=None)


def build_pretraining_stages(pipeline: "Pipeline") -> list[Stage]:
    pretrain_stage = PretrainStage.from_pipeline(pipeline)
    return [pretrain_stage, ExportStage(pipeline, pretrain_stage)]


def _estimate_export_bytes(pipeline: "Pipeline") -> int:
    return round(_EXPORT_BYTES_PER_PARAMETER * pipeline.planned_encoder_config.estimated_parameter_count)


def _verify_export(run: Run) -> None:
    hint = None
    if not run.final_checkpoint.exists():
        hint = (
            "The run's checkpoints were deleted, so restore that file from a backup, or delete "
            f"{run.export_directory} to pretrain again from step 0."
        )
    read_manifest(run.export_directory, EXPORT_VERSION, hint=hint)


def _write_missing_summary(run: Run) -> None:
    """Write the summary of a `run` that was killed between its final checkpoint and its summary."""
    if (run.directory / SUMMARY_FILE_NAME).exists() or not DistributedContext.from_environment().is_global_zero:
        return
    if has_training_data(run.data_directories) and is_valid_checkpoint(run.final_checkpoint):
        summarize_finished_run(run)
