"""Plans the data of a branch, which has the vocabulary of its parent and, for the same corpus, the same directories.

The directories are taken from a run record, because neither the corpus nor the settings alone determine them. That is
the parent's record until the branch has started, and its own from then on, so that the parent may be deleted.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from bertmill.config.resolution import get_experiment_settings
from bertmill.data.corpus import stage as corpus_stage
from bertmill.data.corpus.shards import VERSION as SHARDS_VERSION
from bertmill.data.corpus.shards import has_same_text, is_released_directory
from bertmill.data.corpus.sources import CorpusSources
from bertmill.data.vocab import stage as vocab_stage
from bertmill.data.vocab import vocabulary
from bertmill.pipeline.data_plan import MAX_COMPARED_CORPUS_BYTES, DataPlanner
from bertmill.pipeline.lineage import list_parent_runs
from bertmill.runs.branch import find_parent_run
from bertmill.runs.resume import rebase_paths
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.storage.artifacts import Artifact

logger = logging.getLogger(__name__)

_NO_SOURCES = CorpusSources([], [], None)


class BranchDataPlanner(DataPlanner):
    _parent_description = "train.branch_from"

    @cached_property
    def sources(self) -> CorpusSources:
        """The sources, or none if those of the recorded run were deleted."""
        has_same_settings = self._has_recorded_corpus_settings
        try:
            return self._find_sources(self._recorded_run)
        except UserError:
            if has_same_settings:
                return _NO_SOURCES
            raise

    def plan_shards(self) -> Artifact:
        if not self._has_recorded_corpus():
            if self._has_recorded_corpus_settings and not self._run.exists:
                logger.warning(
                    f"The corpus files have changed since {self._recorded_run.directory} started. The branch trains "
                    "on the current files."
                )
            return self._plan_changed_corpus()
        name = self._recorded_directories["prepare"].name
        candidates = (shards for shards in self._iter_buildable_shards() if shards.directory.name == name)
        settings = corpus_stage.get_shard_settings(self._config.corpus)
        return next(candidates, None) or replace(self._plan_recorded("prepare", SHARDS_VERSION), settings=settings)

    def _plan_vocab(self, shards: Artifact) -> Artifact:
        if shards.directory.name != self._recorded_directories["prepare"].name:
            return self._plan_imported_vocab(shards)
        recorded_vocab = self._plan_recorded("vocab", vocabulary.VERSION)
        if not recorded_vocab.is_available:
            # A plan with the recorded fingerprint restores the deleted directory byte for byte.
            for plan_vocab in (self._plan_imported_vocab, super()._plan_vocab):
                with suppress(UserError):
                    if (vocab := plan_vocab(shards)).directory == recorded_vocab.directory:
                        return vocab
        return recorded_vocab

    @cached_property
    def _recorded_run(self) -> Run:
        return self._run if self._run.exists else find_parent_run(str(self._config.train.branch_from))

    @cached_property
    def _recorded_directories(self) -> dict[str, Path]:
        return self._recorded_run.data_directories

    @cached_property
    def _has_recorded_corpus_settings(self) -> bool:
        """Whether the settings that determine the shards are the recorded ones. A path may have moved with the run."""
        run = self._recorded_run
        recorded_config = run.config
        recorded_settings = get_experiment_settings(recorded_config)
        settings = get_experiment_settings(self._config)
        settings = rebase_paths(settings, str(run.directory.parents[1]), recorded_settings, recorded_config.workdir)
        keys = [key for key in settings if key.startswith("corpus.") and key != "corpus.weights"]
        has_same_revision = self._config.corpus.dataset_revision in (None, recorded_config.corpus.dataset_revision)
        return has_same_revision and all(settings[key] == recorded_settings[key] for key in keys)

    def _has_recorded_corpus(self) -> bool:
        if self.sources is _NO_SOURCES:
            return True
        recorded_name = self._recorded_directories["prepare"].name
        fingerprints = [self._plan_corpus(is_released=is_released).directory.name for is_released in (True, False)]
        if recorded_name.partition("-")[0] in fingerprints:
            return True
        return self._has_recorded_corpus_settings and self._has_released_shards() and self._has_released_text()

    def _has_released_shards(self) -> bool:
        """Return whether release 1a935a9 planned the recorded shards, whose fingerprint has modification times."""
        directory = self._recorded_directories["prepare"]
        if directory.exists():
            return is_released_directory(directory)
        released_runs = (run for run in list_parent_runs(self._config) if run.is_from_release)
        return any(run.data_directories["prepare"].name == directory.name for run in released_runs)

    def _has_released_text(self) -> bool:
        """Return whether the corpus has the text of the recorded shards, and True if that cannot be determined."""
        directory = self._recorded_directories["prepare"]
        is_too_large = self._config.corpus.dataset or self.sources.approximate_bytes > MAX_COMPARED_CORPUS_BYTES
        if is_too_large or not directory.exists():
            logger.warning(
                "The corpus files have other sizes or modification times than in the run of train.branch_from, and "
                "their text cannot be compared. The branch keeps the recorded data. To train on edited files, give "
                "them another corpus.path."
            )
            return True
        with self._worker_pool:
            return has_same_text(self._plan_corpus(is_released=True).build_if_missing(), directory)

    def _iter_buildable_shards(self) -> Iterator[Artifact]:
        if self.sources is not _NO_SOURCES:
            yield self._plan_corpus(is_released=True)
            yield self._plan_corpus()
            if self._run.exists:
                yield self._plan_checked_corpus()
                yield self._plan_changed_corpus()

    def _plan_changed_corpus(self) -> Artifact:
        """Plan new shards, which begin with the parent's shards of the sources that have not changed."""
        # The new validation text can be kept out of the inherited shards only by searching the parent's tokens.
        searchable_parents = (parent for parent in self._parents[:1] if parent.is_searchable)
        return self._plan_checked_corpus(next((parent.shards_directory for parent in searchable_parents), None))

    def _plan_imported_vocab(self, shards: Artifact) -> Artifact:
        """Plan a copy of the parent's vocabulary, whose coverage is measured on `shards`."""
        parent_runs = list_parent_runs(self._config)
        directories = [run.data_directories["vocab"] for run in [self._recorded_run, *parent_runs[:1]]]
        directories += [run.export_directory for run in parent_runs[:1]]
        for directory in directories:
            if directory.exists():
                return vocab_stage.plan_imported_vocabulary(shards, directory)
        self._reject_rebuild("vocab")

    def _plan_recorded(self, stage: str, version: int) -> Artifact:
        """Return the artifact of the recorded directory of `stage`, which can be used, but not built."""
        return Artifact(
            self._data_directory,
            stage,
            version,
            settings={},
            build=lambda _staging_directory: self._reject_rebuild(stage),
            summary=str,
            parent_roots=self._parent_roots,
            recorded_name=self._recorded_directories[stage].name,
        )

    def _reject_rebuild(self, stage: str) -> NoReturn:
        raise UserError(
            f"The branch needs {self._recorded_directories[stage]}, which was deleted. To rebuild it, run "
            "`bertmill examples` with the corpus and the settings of the run in train.branch_from."
        )
