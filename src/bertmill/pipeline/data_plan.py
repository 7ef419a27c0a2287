"""Plans the data artifacts of a config. Planning validates every input, and builds nothing."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from bertmill.config.schema import Config
from bertmill.data.corpus import stage as corpus_stage
from bertmill.data.corpus.parent_data import ParentData
from bertmill.data.corpus.sources import CorpusSources
from bertmill.data.corpus.stage import ShardArtifact
from bertmill.data.examples import stage as examples_stage
from bertmill.data.examples.word_boundaries import read_dictionary
from bertmill.data.vocab import stage as vocab_stage
from bertmill.hub.download import resolve_model_path, resolve_pretrained_directory
from bertmill.pipeline.lineage import has_released_record, list_parent_data, list_parent_runs
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.storage.artifacts import Artifact
from bertmill.storage.executor import WorkerPool

logger = logging.getLogger(__name__)

# Preparing a corpus of this size again takes about a minute, which is acceptable on a login node.
MAX_COMPARED_CORPUS_BYTES = 10**9


class DataPlanner:
    """Derives each artifact from the corpus and the settings."""

    # The subject of the messages about the runs that trained the initial weights.
    _parent_description = "model.pretrained"

    def __init__(self, config: Config, worker_pool: WorkerPool) -> None:
        self._config = config
        self._worker_pool = worker_pool
        self._run = Run.from_config(config)
        self._data_directory = Path(config.workdir, "data")

    @cached_property
    def sources(self) -> CorpusSources:
        return self._find_sources(self._run if self._run.exists else None)

    def plan_shards(self) -> Artifact:
        """Plan the shards in the way that the run's record implies or, for a new run, against its parents' shards."""
        released_shards = self._plan_corpus(is_released=True)
        if has_released_record(self._config):
            return released_shards
        shards = self._plan_checked_corpus()
        if self._run.exists:
            return self._select_recorded_shards(shards, [released_shards, self._plan_corpus()])
        return shards

    def plan_artifacts(self, shards: Artifact) -> dict[str, Artifact]:
        """Return `shards` and the artifacts that are derived from them, by name."""
        config = self._config
        vocab = self._plan_vocab(shards)
        tokens = examples_stage.plan_tokens(shards, vocab, self._worker_pool)
        artifacts = {"prepare": shards, "vocab": vocab, "tokens": tokens}
        for index_name, seq_len in config.index_lengths.items():
            artifacts[index_name] = self._plan_index(tokens, vocab, seq_len)
        if config.uses_word_boundaries:
            dictionary = read_dictionary(Path(config.objective.dictionary)) if config.objective.dictionary else ()
            artifacts["words"] = examples_stage.plan_words(tokens, vocab, dictionary, self._worker_pool)
        return artifacts

    @cached_property
    def _parents(self) -> list[ParentData]:
        return list_parent_data(list_parent_runs(self._config))

    @cached_property
    def _parent_roots(self) -> list[Path]:
        """The data directories of the other workdirs in which the parent runs are."""
        roots = (run.data_directories["tokens"].parents[1] for run in list_parent_runs(self._config))
        return [root for root in dict.fromkeys(roots) if root != self._data_directory]

    def _find_sources(self, pinning_run: Run | None) -> CorpusSources:
        """List the corpus. A Hub dataset without `corpus.dataset_revision` has the revision of `pinning_run`."""
        corpus = self._config.corpus
        if corpus.dataset and not corpus.dataset_revision and pinning_run:
            corpus = corpus_stage.pin_prepared_revision(corpus, pinning_run.data_directories["prepare"])
        # `evaluate` takes no step, and so needs only `corpus.validation_path`.
        is_corpus_required = self._config.train.steps > 0
        return CorpusSources.from_config(corpus, Path(self._config.workdir), is_corpus_required)

    def _plan_corpus(
        self, parents: Sequence[ParentData] = (), is_released: bool = False, inherited_directory: Path | None = None
    ) -> ShardArtifact:
        shards = corpus_stage.plan_shards(
            self._data_directory,
            self._config.corpus,
            self.sources,
            self._worker_pool,
            parents,
            is_released,
            inherited_directory,
        )
        return replace(shards, parent_roots=self._parent_roots)

    def _plan_checked_corpus(self, inherited_directory: Path | None = None) -> ShardArtifact:
        """Plan shards whose validation split excludes the training text of the parent runs."""
        unchecked_shards = self._plan_corpus()
        if not self._config.corpus.is_configured:
            return unchecked_shards
        # Parents that were trained on nothing but these very shards have not seen their validation split.
        if all(parent.shards_directory.name == unchecked_shards.directory.name for parent in self._parents):
            return unchecked_shards
        searchable_parents = [parent for parent in self._parents if parent.is_searchable]
        if searchable_parents != self._parents and not self._run.exists:
            logger.warning(
                f"The data on which {self._parent_description} was trained was deleted, so the validation split "
                "cannot be compared with it. To rebuild it, run `bertmill examples` with the settings of that run."
            )
        return self._plan_corpus(searchable_parents, inherited_directory=inherited_directory)

    def _select_recorded_shards(self, shards: ShardArtifact, alternatives: list[ShardArtifact]) -> ShardArtifact:
        """Return the artifact of the shards that the run recorded or, if its corpus has changed, `shards`."""
        recorded_directory = self._run.data_directories["prepare"]
        for candidate in [shards, *alternatives]:
            if candidate.directory == recorded_directory:
                return candidate

        def reject_rebuild(_staging_directory: Path) -> NoReturn:
            raise UserError(
                f"The data of {self._run.directory} was deleted, and rebuilding it needs the data on which "
                "model.pretrained was trained. Run `bertmill examples` with the settings of that run, or choose "
                "another name=."
            )

        # The corpus may be the same, and only the data of a parent be deleted.
        parent_fingerprint = recorded_directory.name.partition("-")[2]
        recorded_shards = replace(shards, parent_fingerprint=parent_fingerprint, build=reject_rebuild)
        return recorded_shards if recorded_shards.directory == recorded_directory else shards

    def _plan_vocab(self, shards: Artifact) -> Artifact:
        config = self._config
        if token_count := config.vocab.extend:
            if not config.model.pretrained:
                raise UserError(
                    f"vocab.extend={token_count} adds tokens to the vocabulary of model.pretrained, which is not set. "
                    "Set it, or use vocab.size to train a new vocabulary."
                )
            return vocab_stage.plan_extended_vocabulary(shards, resolve_pretrained_directory(config), token_count)
        if config.model.pretrained:
            return vocab_stage.plan_imported_vocabulary(shards, resolve_pretrained_directory(config))
        if config.vocab.pretrained:
            return vocab_stage.plan_imported_vocabulary(
                shards, resolve_model_path("vocab.pretrained", config.vocab.pretrained)
            )
        return vocab_stage.plan_trained_vocabulary(shards, config.vocab, self._worker_pool.worker_count)

    def _plan_index(self, tokens: Artifact, vocab: Artifact, seq_len: int) -> Artifact:
        return examples_stage.plan_window_index(
            tokens,
            vocab,
            seq_len,
            self._config.objective.uses_sentence_pairs,
            self._config.examples.short_share,
            self._config.corpus.seed,
            self._worker_pool,
        )
