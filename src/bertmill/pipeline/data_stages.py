"""The stages from raw files to examples: prepare, vocab and examples. None of them imports torch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.data.corpus.cleaning.settings import CleaningSettings
from bertmill.data.corpus.shards import has_same_text
from bertmill.data.corpus.sources import CorpusSources
from bertmill.data.examples import store
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.vocab import vocabulary
from bertmill.pipeline.branch_data import BranchDataPlanner
from bertmill.pipeline.data_plan import MAX_COMPARED_CORPUS_BYTES, DataPlanner
from bertmill.pipeline.graph import Stage
from bertmill.pipeline.lineage import has_released_record
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.storage.artifacts import Artifact
from bertmill.storage.atomic import read_manifest
from bertmill.storage.executor import (
    FILTER_PASS,
    READ_PASS,
    SPLIT_PASS,
    TOKENIZE_PASS,
    TRIM_PASS,
    ArrayTask,
    WorkerPool,
)

logger = logging.getLogger(__name__)

# Disk usage relative to the uncompressed text. The scratch copy of prepare is deleted before the tokens are written.
_PREPARE_DISK_RATIO = 1.4
# Cleaning also stores hashes, and a second copy of each document that loses lines.
_CLEANING_DISK_RATIO = 2.0
_EXAMPLES_DISK_RATIO = 0.7


class DataStages:
    """Plans and builds the data artifacts of a config, with one worker pool for all of them."""

    def __init__(self, config: Config, array_task: ArrayTask | None = None) -> None:
        self.config = config
        self._worker_pool = WorkerPool(config.workers, array_task)
        planner_class = BranchDataPlanner if config.train.branch_from else DataPlanner
        self._planner = planner_class(config, self._worker_pool)

    @property
    def sources(self) -> CorpusSources:
        return self._planner.sources

    @cached_property
    def artifacts(self) -> dict[str, Artifact]:
        """The artifacts that the config needs, by name. Planning validates every input and does no work."""
        return self._planner.plan_artifacts(self._planner.plan_shards())

    @property
    def directories(self) -> dict[str, Path]:
        return {name: artifact.directory for name, artifact in self.artifacts.items()}

    def build_shards(self) -> Path:
        with self._worker_pool:
            return self.artifacts["prepare"].build_if_missing()

    def build_vocab(self) -> Path:
        with self._worker_pool:
            return self.artifacts["vocab"].build_if_missing()

    def build_examples(self) -> Path:
        return self.build_dataset().directories["examples"]

    def build_dataset(self) -> PretrainingDataset:
        return PretrainingDataset(self._build_artifacts(self.artifacts), self.config)

    def build_variant(self, config: Config) -> dict[str, Path]:
        """Build the same text and splits with the vocabulary and examples of `config`, and return the directories."""
        return self._build_artifacts(DataPlanner(config, self._worker_pool).plan_artifacts(self.artifacts["prepare"]))

    def run_array_task(self, artifact_name: str) -> None:
        """Run this array task's partition of one pass of the artifact `artifact_name`."""
        with self._worker_pool:
            self.artifacts[artifact_name].run_array_task()

    def restore_recorded_data(self, run: Run) -> dict[str, Path]:
        """Verify and return the data directories that `run` recorded.

        A run keeps its initial data, and needs the raw corpus only to rebuild directories that were deleted.
        """
        if not has_training_data(run.data_directories):
            if self.build_dataset().directories != run.data_directories:
                raise UserError(
                    f"The data of {run.directory} was deleted, and the corpus has changed since it was built. "
                    "Restore either, or choose another name=."
                )
        elif self.has_changed_since(run):
            logger.warning(
                "The corpus or vocabulary has changed since this run started. The run keeps its recorded data."
            )
        for name, directory in _select_training_inputs(run.data_directories).items():
            read_manifest(directory, vocabulary.VERSION if name == "vocab" else store.VERSION)
        return run.data_directories

    def has_changed_since(self, run: Run) -> bool:
        """Return whether the planned data directories differ from those that `run` recorded."""
        try:
            if self.directories == run.data_directories:
                return False
        except UserError:
            # The corpus was deleted, which is allowed.
            return False
        return self._has_released_data_changed(run) if run.is_finished and has_released_record(self.config) else True

    def _build_artifacts(self, artifacts: dict[str, Artifact]) -> dict[str, Path]:
        with self._worker_pool:
            for artifact in _select_training_inputs(artifacts).values():
                artifact.build_if_missing()
        return {name: artifact.directory for name, artifact in artifacts.items()}

    def _has_released_data_changed(self, run: Run) -> bool:
        """Compare text, because the fingerprints of a released `run` also change when a file is touched or copied."""
        shards = self.artifacts["prepare"]
        recorded_directory = run.data_directories["prepare"]
        if shards.directory == recorded_directory or self.config.corpus.dataset:
            return True
        if not recorded_directory.exists() or self.sources.approximate_bytes > MAX_COMPARED_CORPUS_BYTES:
            raise UserError(
                f"The run in {run.directory} is finished, and its corpus files have other sizes or modification times "
                "since. Their text can be compared only up to 1 GB, and with the run's data/prepare directory. Choose "
                f"another name= to train on them. To use the run as it is, set name={self.config.name} and remove the "
                "pretraining settings."
            )
        recorded_shards = replace(shards, sources=read_manifest(recorded_directory, shards.version)["inputs"])
        artifacts = self._planner.plan_artifacts(recorded_shards)
        directories = {name: artifact.directory for name, artifact in artifacts.items()}
        return directories != run.data_directories or not has_same_text(self.build_shards(), recorded_directory)


def has_training_data(directories: dict[str, Path]) -> bool:
    """Return whether each of the data `directories` that training reads exists."""
    return all(directory.exists() for directory in _select_training_inputs(directories).values())


def _select_training_inputs[Output](outputs: dict[str, Output]) -> dict[str, Output]:
    """Return `outputs` without the text shards, which may be deleted once they are tokenized."""
    return {name: output for name, output in outputs.items() if name != "prepare"}


class DataStage(Stage):
    """A stage whose output is an artifact. With `recorded_directories`, it can be inspected without the corpus."""

    # An artifact builds its missing inputs, which lets them all share one worker pool.
    builds_dependencies = True
    reads_corpus = True

    def __init__(self, data: DataStages, recorded_directories: dict[str, Path] | None = None) -> None:
        self._data = data
        self._recorded_directories = recorded_directories

    @property
    def output_directory(self) -> Path:
        return self._directories[self.name]

    @property
    def _directories(self) -> dict[str, Path]:
        return self._recorded_directories or self._data.directories

    def _is_available(self, artifact_name: str) -> bool:
        """Return whether the artifact exists, or can be linked from the workdir of a parent run."""
        if self._recorded_directories:
            return self._recorded_directories[artifact_name].exists()
        return self._data.artifacts[artifact_name].is_available


class PrepareStage(DataStage):
    """Converts the corpus to deduplicated, sentence-split shards."""

    name = "prepare"

    @property
    def needs_network(self) -> bool:
        return bool(self._data.config.corpus.dataset)

    @property
    def array_passes(self) -> Sequence[str]:
        cleaning_passes = (FILTER_PASS, TRIM_PASS) if self._may_clean else ()
        return READ_PASS, *cleaning_passes, SPLIT_PASS

    @property
    def _may_clean(self) -> bool:
        sources = self._data.sources
        settings = CleaningSettings.from_config(self._data.config.corpus, sources.task_files)
        return settings.has_steps(sources.may_have_web_pages)

    def estimate_disk_bytes(self) -> int:
        ratio = _CLEANING_DISK_RATIO if self._may_clean else _PREPARE_DISK_RATIO
        return round(ratio * self._data.sources.approximate_bytes)

    def run(self) -> None:
        self._data.build_shards()

    def run_array_task(self) -> None:
        self._data.run_array_task("prepare")


class VocabStage(DataStage):
    """Trains or imports the vocabulary."""

    name = "vocab"

    @property
    def dependencies(self) -> Sequence[Stage]:
        if not self.is_complete() and self._is_available("vocab"):
            return []
        return [PrepareStage(self._data, self._recorded_directories)]

    def estimate_disk_bytes(self) -> int:
        return 0

    def run(self) -> None:
        self._data.build_vocab()


class ExamplesStage(DataStage):
    """Builds the token store, an example index for each sequence length, and the word boundaries."""

    name = "examples"

    @property
    def dependencies(self) -> Sequence[Stage]:
        vocab = VocabStage(self._data, self._recorded_directories)
        # Only tokenization reads the shards.
        if self._is_tokenized():
            return [vocab]
        return [PrepareStage(self._data, self._recorded_directories), vocab]

    @property
    def array_passes(self) -> Sequence[str]:
        return () if self._is_tokenized() else (TOKENIZE_PASS,)

    @property
    def array_output_directory(self) -> Path:
        return self._directories["tokens"]

    def is_complete(self) -> bool:
        return has_training_data(self._directories)

    def estimate_disk_bytes(self) -> int:
        return round(_EXAMPLES_DISK_RATIO * self._data.sources.approximate_bytes)

    def run(self) -> None:
        self._data.build_dataset()

    def run_array_task(self) -> None:
        self._data.run_array_task("tokens")

    def _is_tokenized(self) -> bool:
        return self._is_available("tokens")
