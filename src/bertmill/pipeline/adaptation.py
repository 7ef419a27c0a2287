"""The finetune stage of `pipeline=adapt`, which also scores the untouched `model.pretrained` and tabulates both."""

__lazy_modules__ = ["bertmill.pretrain.adaptation_losses"]

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from bertmill.config.registry import MLM_OBJECTIVE, OBJECTIVES
from bertmill.config.schema import Config, CorpusConfig
from bertmill.pipeline.data_stages import has_training_data
from bertmill.pipeline.graph import run_stage
from bertmill.pipeline.handoff import share_data_directories
from bertmill.pipeline.model_stages import FinetuneStage
from bertmill.pretrain.adaptation_losses import measure_losses
from bertmill.runs.adaptation_table import get_table_path, write_table
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext

if TYPE_CHECKING:
    from bertmill.pipeline.pipeline import Pipeline

logger = logging.getLogger(__name__)

# `compare` would take two fine-tunings in one run for trials of the same encoder, so the base model has its own run.
_BASE_RUN_SUFFIX = "-before"


class AdaptationStage(FinetuneStage):
    """Fine-tunes the adapted and the base model with the same settings, and measures the validation loss of each."""

    @classmethod
    def from_pipeline(cls, pipeline: "Pipeline") -> FinetuneStage:
        _validate_inputs(pipeline.config)
        return super().from_pipeline(pipeline)

    def is_complete(self) -> bool:
        return super().is_complete() and self._table_path.exists()

    def estimate_disk_bytes(self) -> int:
        return 2 * super().estimate_disk_bytes()

    def run(self) -> None:
        FinetuneStage(self._pipeline, self.output_directory).run()
        if not self.is_complete():
            self._write_table(self._finetune_base_model())
        if DistributedContext.from_environment().is_global_zero:
            print(self._table_path.read_text("utf-8"), flush=True)
            logger.info(f"adapt: the table is in {self._table_path}")

    @property
    def _table_path(self) -> Path:
        return get_table_path(self._pipeline.run, self.output_directory)

    def _finetune_base_model(self) -> Path:
        config = self._config
        base_config = replace(
            config,
            name=f"{config.name}{_BASE_RUN_SUFFIX}",
            compare_pretrained=False,
            corpus=CorpusConfig(),
            vocab=replace(config.vocab, extend=0),
            train=replace(config.train, branch_from=None),
            # These have the resolved defaults, some of which depend on the encoder.
            task=replace(self._plan.settings, eval_every=None),
        )
        logger.info(f"adapt: fine-tuning the base model, as the run {base_config.name}")
        return run_stage(FinetuneStage.from_pipeline(type(self._pipeline)(base_config)))

    def _write_table(self, base_finetuning_directory: Path) -> None:
        config = self._config
        # A sentence pair would need an NSP head, and replaced-token detection has no loss that the base model has.
        objective_name = config.objective.name if OBJECTIVES[config.objective.name].is_causal else MLM_OBJECTIVE
        objective = replace(config.objective, name=objective_name, teacher=None, _target_=None, params={})
        # Old tokens keep their ids, so both models can read the base tokenization, with the same masks and targets.
        loss_config = replace(config, objective=objective, vocab=replace(config.vocab, extend=0))
        write = partial(
            write_table, self._table_path, self._pipeline.run, base_finetuning_directory, self.output_directory
        )
        logger.info("adapt: measuring the validation loss of both models")
        build_data: Callable[[], dict[str, Path]] = partial(self._pipeline.data.build_variant, loss_config)
        recorded_directories = self._pipeline.run.data_directories
        needs_other_data = config.vocab.extend or config.objective.uses_sentence_pairs
        if not needs_other_data and has_training_data(recorded_directories):
            # The corpus may have been edited or deleted since the run started.
            build_data = recorded_directories.copy
        with share_data_directories(config, build_data) as data_directories:
            measure_losses(loss_config, data_directories, self._table_path, write)


def _validate_inputs(config: Config) -> None:
    inputs = {
        "model.pretrained": config.model.pretrained,
        "corpus.path or corpus.dataset": config.corpus.is_configured,
        "task.train or task.dataset": config.task.is_configured,
        "task.init=pretrained": config.task.init == "pretrained",
    }
    if missing_keys := [key for key, is_set in inputs.items() if not is_set]:
        raise UserError(
            "pipeline=adapt (compare_pretrained=true) compares a model on a task before and after pretraining it on a "
            f"corpus. Set {', and '.join(missing_keys)}."
        )
