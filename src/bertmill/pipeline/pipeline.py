"""The Pipeline, which connects all stages of one config and holds the state that they share."""

__lazy_modules__ = [
    "bertmill.finetune.plan",
    "bertmill.finetune.results",
    "bertmill.pretrain.evaluate",
    "bertmill.pretrain.export",
    "bertmill.tasks.splits",
]

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.finetune.plan import EncoderSource, FinetuningPlan
from bertmill.finetune.results import evaluate_task_model
from bertmill.hub.default_objective import resolve_objective
from bertmill.hub.download import resolve_model_path, resolve_pretrained_directory
from bertmill.hub.family import read_encoder_config
from bertmill.hub.identity import compute_model_fingerprint
from bertmill.models.config import EncoderConfig
from bertmill.pipeline.adaptation import AdaptationStage
from bertmill.pipeline.data_stages import DataStages, ExamplesStage, PrepareStage, VocabStage
from bertmill.pipeline.graph import Stage, build_stages, run_stage, run_stages
from bertmill.pipeline.model_sources import resolve_model_sources
from bertmill.pipeline.model_stages import (
    ExportStage,
    FinetuneStage,
    PretrainStage,
    StepExportStage,
    build_pretraining_stages,
)
from bertmill.pipeline.task_evaluation import TaskEvaluationStage
from bertmill.pretrain.evaluate import evaluate_pretrained_model
from bertmill.pretrain.export import export_latest_step
from bertmill.runs.run import Run
from bertmill.runs.step_exports import get_step_export_directory
from bertmill.runs.task_scores import TaskScores
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext
from bertmill.storage.atomic import get_sidecar_path
from bertmill.storage.executor import ArrayTask
from bertmill.tasks.splits import TaskData

# Identifies an encoder that the same run pretrained. It is hashed into the names of fine-tuning directories.
_SAME_RUN_IDENTITY = "the run's own"


class Pipeline:
    """The stage graph of one config, and the state that its stages share."""

    def __init__(self, config: Config, array_task: ArrayTask | None = None) -> None:
        self.config = resolve_objective(resolve_model_sources(config))
        self.run = Run.from_config(config)
        self.data = DataStages(self.config, array_task)

    @property
    def final_stages(self) -> Sequence[Stage]:
        """The stages that `bertmill run` executes, in order."""
        self._reject_export_step()
        if self.config.task.is_configured or self.config.compare_pretrained:
            return [_build_finetune_stage(self)]
        return build_pretraining_stages(self)

    @cached_property
    def task_evaluation_stage(self) -> TaskEvaluationStage | None:
        """The stage that runs beside pretraining under `task.eval_every`. No other stage depends on it."""
        interval = self.config.task.eval_every
        # The random baseline of a sweep has no pretraining.
        return TaskEvaluationStage(self.config, interval) if interval and self.config.has_pretraining else None

    @property
    def planned_encoder_config(self) -> EncoderConfig:
        """The encoder's config. A vocabulary that is not trained yet may end up smaller than its `vocab_size`."""
        if self.config.model.pretrained:
            return read_encoder_config(resolve_pretrained_directory(self.config), 0)
        return EncoderConfig.from_model_config(self.config.model, self.config.vocab.size)

    @cached_property
    def finetuning_plan(self) -> FinetuningPlan:
        """The plan. Creating it reads and validates the task data, so an error there precedes pretraining."""
        if not self.config.task.is_configured:
            raise UserError("task.train is not set. Set it to a file of labeled examples, or set task.dataset.")
        if self.config.task.eval_every and not self.config.corpus.is_configured:
            raise UserError(
                "task.eval_every scores the steps of a pretraining run, and this command has no corpus. To score the "
                "checkpoints of an existing run, use `bertmill evaluate` with name= and the task settings."
            )
        encoder_source = self._resolve_encoder_source()
        task_data = TaskData.load(self.config.task, Path(self.config.workdir))
        return FinetuningPlan(self.config, encoder_source, task_data)

    def build_stage(self, name: str) -> Stage:
        """Return the stage called `name`, which is one of `STAGE_NAMES`."""
        if name == StepExportStage.name and self.config.export.step:
            return StepExportStage(self, self.config.export.step)
        self._reject_export_step()
        return _STAGE_FACTORIES[name](self)

    def build_recorded_stages(self, data_directories: dict[str, Path] | None) -> list[Stage]:
        """Return the stages that the run directory records, in order, without reading the corpus or task data.

        `data_directories` is None for a run without pretraining, and empty if the directories are unknown.
        """
        final_stages: list[Stage] = []
        if data_directories is not None:
            data_stages = [ExamplesStage(self.data, data_directories)] if data_directories else []
            pretrain_stage = PretrainStage(self, data_stages)
            final_stages += [pretrain_stage, ExportStage(self, pretrain_stage)]
            scores = TaskScores(self.run)
            if scores.directory.exists() or get_sidecar_path(scores.directory, "job").exists():
                final_stages.append(TaskEvaluationStage(self.config, scores.read_interval()))
        final_stages += [FinetuneStage(self, directory) for directory in self.run.list_finetuning_directories()]
        return build_stages(final_stages)

    def pretrain(self) -> Path:
        return run_stage(PretrainStage.from_pipeline(self))

    def export(self) -> Path:
        return run_stage(self.build_stage(ExportStage.name))

    def finetune(self) -> Path:
        return run_stage(_build_finetune_stage(self))

    def run_all(self) -> Path:
        """Run every pending stage, and return the output directory of the last stage."""
        final_stages = self.final_stages
        evaluation_stage = self.task_evaluation_stage
        if evaluation_stage:
            evaluation_stage.validate()
        run_stages(final_stages)
        # Pretraining waits for its evaluations, so steps are pending only if it was stopped during the last one.
        if evaluation_stage and self.run.exists and DistributedContext.from_environment().world_size == 1:
            run_stage(evaluation_stage)
        return final_stages[-1].output_directory

    def get_model_directory(self) -> Path:
        """Return the model to use: `model.pretrained`, or the output of the settings or of the name alone."""
        self._reject_export_step()
        if self.config.task.is_configured:
            stage = FinetuneStage.from_pipeline(self)
            if not stage.is_complete():
                raise UserError(
                    "No fine-tuning with these settings has finished. Set model.pretrained to its output directory."
                )
            return stage.verify_model()
        if self.config.model.pretrained and not self.config.corpus.is_configured:
            return resolve_pretrained_directory(self.config)
        if not self.run.exists:
            raise UserError(
                "There is no model to use. Set model.pretrained to a directory or a Hub name, or name= to a "
                f"run in {self.run.directory.parent}."
            )
        if self.run.is_finished:
            return self.export()
        if self.config.corpus.is_configured:
            self.run.validate_same_experiment(self.config)
        return get_step_export_directory(self.run, export_latest_step("name", self.run))

    def evaluate(self) -> dict[str, float]:
        """Return the metrics of `model.pretrained` on the task data or, without any, on the corpus.

        With `task.eval_every`, score the pending checkpoints of the run instead, and return all its task scores.
        """
        self._reject_export_step()
        if self.config.task.eval_every:
            stage = TaskEvaluationStage(self.config, self.config.task.eval_every)
            run_stage(stage)
            return stage.read_metrics()
        if not self.config.model.pretrained:
            if not self.run.exists:
                raise UserError(
                    "model.pretrained is not set. Set it to the exported directory or Hub name to evaluate, or set "
                    "name= to a run."
                )
            model = replace(self.config.model, pretrained=str(self.run.directory))
            return Pipeline(replace(self.config, model=model)).evaluate()
        model_directory = resolve_pretrained_directory(self.config)
        task = self.config.task
        if task.dev or task.test or task.is_configured:
            return evaluate_task_model(self.config, model_directory)
        return evaluate_pretrained_model(
            self.config, model_directory, lambda config: DataStages(config).build_dataset()
        )

    def validate_run(self) -> None:
        """Raise `UserError` if the run directory holds another experiment, or one that had other inputs."""
        run = self.run
        if run.exists:
            run.validate_same_experiment(self.config)
        elif run.list_checkpoints() or run.export_directory.exists():
            raise UserError(
                f"{run.directory} has a model, but no run.json that identifies it. Restore that file, or choose "
                "another name=."
            )
        # Only rank 0 lists the corpus. An error there ends all ranks.
        if (
            run.is_finished
            and DistributedContext.from_environment().is_global_zero
            and self.data.has_changed_since(run)
        ):
            raise UserError(
                f"The run in {run.directory} is finished, but its corpus or vocabulary has changed since. Choose "
                f"another name= to train on the current data. To use the run as it is, set name={self.config.name} "
                "and remove the pretraining settings."
            )
        # A run that resumes from a checkpoint does not read model.pretrained again.
        is_resuming = not run.is_finished and run.list_checkpoints()
        if run.exists and not is_resuming and self._has_pretrained_model_changed():
            raise UserError(
                f"The files of model.pretrained have changed since the run in {run.directory} started. Choose another "
                "name= to continue pretraining the current model."
            )

    def _reject_export_step(self) -> None:
        if step := self.config.export.step:
            raise UserError(
                f"export.step={step} applies only to `bertmill export`. To keep that checkpoint of a new run, set "
                f"train.keep_every. To use it as a model, set model.pretrained=RUN/checkpoints/step-{step}."
            )

    def _has_pretrained_model_changed(self) -> bool:
        recorded_fingerprint = self.run.record.get("pretrained_fingerprint")
        if not recorded_fingerprint:
            return False
        try:
            return compute_model_fingerprint(resolve_pretrained_directory(self.config)) != recorded_fingerprint
        except UserError:
            # The model was deleted, which is allowed.
            return False

    def _resolve_encoder_source(self) -> EncoderSource:
        config = self.config
        encoder_config = self.planned_encoder_config
        has_random_init = config.task.init == "random"
        if config.has_pretraining:
            return EncoderSource(self.run.export_directory, encoder_config, _SAME_RUN_IDENTITY)
        if config.model.pretrained:
            return EncoderSource.from_directory(resolve_pretrained_directory(config))
        if config.corpus.is_configured:
            vocab_directory = self.data.artifacts["vocab"].directory
            return EncoderSource(vocab_directory, encoder_config, [vocab_directory.name, encoder_config.to_dict()])
        if has_random_init and config.vocab.pretrained:
            tokenizer_path = resolve_model_path("vocab.pretrained", config.vocab.pretrained)
            return EncoderSource.from_vocabulary(tokenizer_path, config.vocab.pretrained, encoder_config)
        if self.run.is_finished:
            return replace(EncoderSource.from_directory(self.export()), identity=_SAME_RUN_IDENTITY)
        message = (
            "There is no encoder to fine-tune. Set model.pretrained to a directory or a Hub name, name= to a "
            "run, or corpus.path to text to pretrain on."
        )
        if has_random_init:
            message += " Random initialization needs only vocab.pretrained."
        raise UserError(message)


def _build_finetune_stage(pipeline: Pipeline) -> Stage:
    stage_class = AdaptationStage if pipeline.config.compare_pretrained else FinetuneStage
    return stage_class.from_pipeline(pipeline)


_STAGE_FACTORIES: dict[str, Callable[[Pipeline], Stage]] = {
    PrepareStage.name: lambda pipeline: PrepareStage(pipeline.data),
    VocabStage.name: lambda pipeline: VocabStage(pipeline.data),
    ExamplesStage.name: lambda pipeline: ExamplesStage(pipeline.data),
    PretrainStage.name: PretrainStage.from_pipeline,
    ExportStage.name: ExportStage.from_pipeline,
    FinetuneStage.name: _build_finetune_stage,
}
STAGE_NAMES = tuple(_STAGE_FACTORIES)
