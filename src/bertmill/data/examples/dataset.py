"""The dataset of one pretraining run: the directories that it reads, and the examples of each step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from pathlib import Path

import numpy as np

from bertmill.config.plan import Phase, build_phases, get_phase
from bertmill.config.resolution import get_source_names
from bertmill.config.schema import Config, CorpusConfig
from bertmill.data.examples.budgets import CorpusSizes, resolve_phase_budgets
from bertmill.data.examples.position import DataPosition, Mix, StreamPosition, build_mix
from bertmill.data.examples.store import WindowStore, load_unigram_log_probabilities
from bertmill.data.examples.stream import ExampleStream
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError

# A fixed seed gives the same sentence pairs and masks in every evaluation of every run.
_VALIDATION_SEED = 0
_EXAMPLE_CHUNK_SIZE = 1024


class PretrainingDataset:
    def __init__(
        self,
        directories: dict[str, Path],
        config: Config,
        phases: Sequence[Phase] = (),
        start_position: DataPosition | None = None,
    ) -> None:
        """Create the dataset without reading any file.

        `directories` has the keys "prepare", "vocab" and "tokens", those of `config.index_lengths`, and "words" if
        `config` requires it. `phases` replace those of `config`. A branch has a `start_position`.
        """
        self.directories = directories
        self.config = config
        self.start_position = start_position or DataPosition()
        self._explicit_phases = phases
        self._source_names = get_source_names(config.corpus)
        # A stream holds shuffle buffers, so those of finished phases are released.
        self._get_train_stream = lru_cache(maxsize=2)(self._open_train_stream)
        self._get_validation_stream = cache(self._open_validation_stream)

    @cached_property
    def sizes(self) -> CorpusSizes:
        return CorpusSizes.from_directories(self.directories, self.config)

    @cached_property
    def phases(self) -> Sequence[Phase]:
        if self._explicit_phases:
            return self._explicit_phases
        return build_phases(resolve_phase_budgets(self.config, self.sizes) if self.config.phases else self.config)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.load(self.directories["vocab"])

    @cached_property
    def unigram_log_probabilities(self) -> np.ndarray:
        return load_unigram_log_probabilities(self.directories["tokens"], self.vocabulary.is_maskable)

    def get_train_batch(self, step: int) -> tuple[ExampleStream, range]:
        """Return the stream and the example indices of the global batch of `step`, which starts at 1."""
        phase = get_phase(self.phases, step)
        stream, first_step, first_index = self._get_train_stream(phase)
        start = first_index + (step - first_step) * phase.batch_size
        return stream, range(start, start + phase.batch_size)

    def get_unmasked_tokens(self, example_count: int) -> np.ndarray:
        """Return the concatenated, unmasked token ids of the first `example_count` examples, one epoch at most."""
        stream, _, _ = self._get_train_stream(replace(self.phases[0], seq_len=self.config.examples.seq_len))
        example_indices = range(min(example_count, stream.example_count))
        chunks = [
            stream.get_unmasked_tokens(example_indices[start : start + _EXAMPLE_CHUNK_SIZE])
            for start in example_indices[::_EXAMPLE_CHUNK_SIZE]
        ]
        return np.concatenate(chunks)

    def get_validation_batch(self) -> tuple[ExampleStream, range]:
        """Return the validation stream and the example indices to evaluate.

        That is all of `corpus.validation_path`, or else a sample of the validation split in the data mix of training.
        """
        stream = self._get_validation_stream(None)
        assert stream is not None  # The examples stage fails if the validation split is empty.
        return stream, self._select_validation_examples(stream, self.config.train.eval_examples)

    def get_validation_batches_by_source(self) -> dict[str, tuple[ExampleStream, range]]:
        """Return a stream and example indices for each source that is large enough to have validation text.

        The entries of `corpus.validation_path` replace the sources. The result is empty if there is only one.
        """
        source_names = self._source_names
        if validation_paths := self.config.corpus.validation_path:
            source_names = get_source_names(CorpusConfig(path=validation_paths))
        if len(source_names) <= 1:
            return {}
        max_example_count = math.ceil(self.config.train.eval_examples / len(source_names))
        batches = {}
        for source_index, source_name in enumerate(source_names):
            stream = self._get_validation_stream(source_index)
            if stream is not None:
                batches[source_name] = (stream, self._select_validation_examples(stream, max_example_count))
        return batches

    def _select_validation_examples(self, stream: ExampleStream, max_example_count: int) -> range:
        if self.config.corpus.validation_path:
            return range(stream.example_count)
        return range(min(stream.example_count, max_example_count))

    def _open_train_stream(self, phase: Phase) -> tuple[ExampleStream, int, int]:
        """Return the stream of `phase`, the first step that this run takes in it, and that step's first example."""
        first_step = max(phase.steps.start, self.start_position.step + 1)
        data_position = self.start_position.advance_to(first_step - 1, self.phases, self._source_names)
        position = data_position.enter_phase(phase, self._source_names)

        def compute_mask_rates(example_indices: np.ndarray) -> np.ndarray:
            steps = first_step + (example_indices - position.example_index) // phase.batch_size
            return phase.mask_schedule.compute_mask_rates(steps)

        index_name = next(name for name, length in self.config.index_lengths.items() if length == phase.seq_len)
        stores = self._open_stores(index_name, "train", phase.weights)
        for (name, weight), store in zip(position.mix, stores, strict=True):
            if len(store) == 0:
                raise UserError(
                    f"corpus.weights: the source {name} has the weight {weight:g} but no training examples, because it "
                    "has no text that is not already in an earlier source."
                )
        objective = replace(self.config.objective, masking=phase.masking)
        stream = ExampleStream(stores, position, self.vocabulary, objective, compute_mask_rates, self.config.seed)
        return stream, first_step, position.example_index

    def _open_validation_stream(self, source_index: int | None) -> ExampleStream | None:
        """Open the validation stream of one source, or of all if `source_index` is None. Return None if it is empty."""
        if source_index is None and not self.config.corpus.validation_path:
            weights = self.config.corpus.weights
            stores = self._open_stores("examples", "validation", weights)
            mixed_stream = self._create_validation_stream(stores, build_mix(weights, self._source_names))
            # If no source with a positive weight has validation text, the whole split is used without weights.
            if mixed_stream is not None:
                return mixed_stream
        store = WindowStore(self.directories, "examples", "validation", source_index)
        return self._create_validation_stream([store], build_mix((), self._source_names))

    def _open_stores(self, index_name: str, split_name: str, weights: Sequence[float]) -> list[WindowStore]:
        """Return the store of each source with a positive weight.

        Without `weights`, all sources form one store, so that an epoch contains each example once.
        """
        source_indices: Sequence[int | None] = [index for index, weight in enumerate(weights) if weight] or [None]
        return [WindowStore(self.directories, index_name, split_name, index) for index in source_indices]

    def _create_validation_stream(self, stores: list[WindowStore], mix: Mix) -> ExampleStream | None:
        """Return a stream over the nonempty `stores`, which correspond to `mix`, or None if there are none."""
        objective = self.config.objective
        nonempty_mix = tuple(entry for entry, store in zip(mix, stores, strict=True) if len(store))
        if not nonempty_mix:
            return None

        def compute_mask_rates(example_indices: np.ndarray) -> np.ndarray:
            return np.full(len(example_indices), objective.final_mask_rate or objective.mask_rate)

        nonempty_stores = [store for store in stores if len(store)]
        position = StreamPosition().switch_mix(nonempty_mix)
        return ExampleStream(
            nonempty_stores, position, self.vocabulary, objective, compute_mask_rates, _VALIDATION_SEED
        )
