"""The prepare stage.

The first pass reads and hashes all documents, and `cleaning` then drops some of them. The last pass splits the selected
ones into sentences, drops the sentences that the splits share, and writes the rest as shards.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from bertmill.config.defaults import BASELINE_VALUES
from bertmill.config.resolution import get_source_names
from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus import shards
from bertmill.data.corpus.cleaning.cleaner import Cleaner
from bertmill.data.corpus.cleaning.funnel import DUPLICATE_REASON, RULE_REASONS
from bertmill.data.corpus.cleaning.settings import CleaningSettings
from bertmill.data.corpus.hub_dataset import split_dataset
from bertmill.data.corpus.ingest import (
    ReadTask,
    plan_read_tasks,
    reuse_completed_tasks,
    run_read_task,
    split_source_files,
)
from bertmill.data.corpus.inheritance import InheritedShards
from bertmill.data.corpus.overlap import DROP_REASONS, SentenceFilter, read_filtered_sections, read_planned_sections
from bertmill.data.corpus.parent_data import ParentData
from bertmill.data.corpus.sources import CorpusSources
from bertmill.data.corpus.splits import DocumentBatch, ShardPlanner, write_whole_validation_plans
from bertmill.data.files.discovery import FileInfo
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.artifacts import Artifact, Counts
from bertmill.storage.atomic import MANIFEST, read_json
from bertmill.storage.executor import READ_PASS, SCRATCH, SPLIT_PASS, WorkerPool
from bertmill.storage.leases import acquire_lease

_MAX_IGNORED_FILES_IN_MANIFEST = 100
_MAX_IGNORED_FILES_IN_SUMMARY = 10
_RELEASED_FORMAT_NAMES = ("text", "table", "JSON", "WikiExtractor", "parquet", "arrow", "feather", "streamed")
# The validation split may remove at most this fraction of the training sentences.
_MAX_DROPPED_TRAINING_FRACTION = 0.9


@dataclass(frozen=True)
class ShardArtifact(Artifact):
    """The shards of a corpus. If they are checked against parents, the directory is `FINGERPRINT-PARENT_FINGERPRINT`.

    The two parts are separate, so that a run can verify its corpus after the records of its parents were deleted.
    """

    parent_fingerprint: str = ""

    @cached_property
    def directory(self) -> Path:
        directory = super().directory
        return Path(f"{directory}-{self.parent_fingerprint}") if self.parent_fingerprint else directory


def plan_shards(
    data_directory: Path,
    corpus: CorpusConfig,
    sources: CorpusSources,
    workers: WorkerPool,
    parents: Sequence[ParentData] = (),
    is_released: bool = False,
    inherited_directory: Path | None = None,
) -> ShardArtifact:
    """Return the prepare stage's artifact under `data_directory`, without building it.

    The validation split excludes the training text of `parents`. With `is_released`, the artifact is that of release
    1a935a9, which identified files by modification time and compared no sentences. A branch keeps the shards in
    `inherited_directory` of the sources that it shares with its parent.
    """
    file_digests = None if is_released else sources.file_digests
    settings = get_shard_settings(corpus)
    if sources.validation_files:
        settings["validation_share"] = None
        settings[shards.VALIDATION_FILES_KEY] = [
            _compute_source_fingerprint(files, file_digests) for files in sources.validation_files
        ]
    if sources.task_files:
        settings["decontaminate"] = _compute_source_fingerprint(sources.task_files, sources.file_digests)
    cleaning = CleaningSettings.from_config(corpus, sources.task_files)
    input_ids = [*(_compute_source_fingerprint(files, file_digests) for files in sources.files), sources.revision]
    if not is_released:
        input_ids.append(shards.SENTENCE_FILTER_ID)
    # The parents have no effect on validation text that the user has chosen.
    parent_names = [] if sources.validation_files else [parent.tokens_directory.name for parent in parents]
    inherited = (
        InheritedShards.from_directory(inherited_directory, settings, input_ids) if inherited_directory else None
    )
    if inherited:
        parent_names.append(f"prepare/{inherited.directory.name}")
    return ShardArtifact(
        data_directory,
        "prepare",
        shards.VERSION,
        settings,
        _ShardBuilder(corpus, cleaning, sources, workers, parents, is_released, inherited).build,
        _format_summary,
        sources=input_ids,
        parent_fingerprint=compute_fingerprint(parent_names) if parent_names else "",
    )


def get_shard_settings(corpus: CorpusConfig) -> dict[str, object]:
    # These keys are hashed. A new setting is added only when it differs from the released behavior.
    cleaning_settings = {
        "deduplication": corpus.deduplication,
        "filters": corpus.filters,
        "languages": corpus.languages,
        "thresholds": corpus.thresholds,
    }
    return {
        "dataset": corpus.dataset,
        "dataset_config": corpus.dataset_config,
        "dataset_split": corpus.dataset_split,
        "layout": corpus.layout,
        "text_column": corpus.text_column,
        "encoding": corpus.encoding,
        "validation_share": corpus.validation_share,
        "seed": corpus.seed,
        **{name: value for name, value in cleaning_settings.items() if value != BASELINE_VALUES[f"corpus.{name}"]},
    }


def pin_prepared_revision(corpus: CorpusConfig, shards_directory: Path) -> CorpusConfig:
    """Return `corpus` with the `dataset_revision` of `shards_directory`, if that exists and holds `corpus.dataset`."""
    with suppress(FileNotFoundError, UserError):
        manifest = read_json(shards_directory / MANIFEST)
        if manifest["settings"]["dataset"] == corpus.dataset:
            *_, revision = (input_id for input_id in manifest["inputs"] if input_id != shards.SENTENCE_FILTER_ID)
            return replace(corpus, dataset_revision=revision)
    return corpus


def _compute_source_fingerprint(files: list[FileInfo], file_digests: Mapping[Path, str] | None) -> str:
    # The name is hashed too, because its suffix selects the reader.
    return compute_fingerprint(
        [(file.name, file.size, file_digests[file.path] if file_digests else file.modified_ns) for file in files]
    )


@dataclass(frozen=True)
class _ShardBuilder:
    """Runs all passes. The fields come from `plan_shards`."""

    corpus: CorpusConfig
    cleaning: CleaningSettings
    sources: CorpusSources
    workers: WorkerPool
    parents: Sequence[ParentData]
    is_released: bool
    inherited: InheritedShards | None

    def build(self, staging_directory: Path) -> Counts:
        """Write the shards to `staging_directory`, and return the counts for the manifest."""
        corpus = self.corpus
        inherited_sources = self.inherited.source_indices if self.inherited else set()
        cleaner = Cleaner(self.cleaning, self.workers, staging_directory, inherited_sources)
        cleaner.validate_task_files()
        tasks = self._plan_corpus_tasks(inherited_sources)
        validation_tasks = list(self._iter_file_tasks(self.sources.validation_files))
        reuse_completed_tasks([*tasks, *validation_tasks], staging_directory)

        format_counts = Counter[str]()
        dropped_counts = Counter(stray_files=len(self.sources.ignored_files))
        run_task = partial(run_read_task, corpus, staging_directory)
        tasks_by_name = {task.name: task for task in [*tasks, *validation_tasks]}
        read_results = list(self.workers.run_jobs(READ_PASS, run_task, tasks_by_name, staging_directory))
        for task_counts in read_results:
            format_counts.update(task_counts["formats"])
            dropped_counts.update(task_counts["dropped"])
        document_counts = [task_counts["documents"] for task_counts in read_results]
        if self.is_released:
            _validate_released_formats(format_counts, any("web_boundaries" in counts for counts in read_results))
        corpus_document_counts = document_counts[: len(tasks)]
        if corpus.is_configured and not sum(corpus_document_counts):
            raise UserError(f"There is no text in {', '.join(corpus.path) or corpus.dataset}.")
        if corpus.validation_path and not sum(document_counts[len(tasks) :]):
            raise UserError(f"corpus.validation_path: there is no text in {', '.join(corpus.validation_path)}.")

        batches: Sequence[DocumentBatch] = tasks
        if cleaned := cleaner.clean(tasks, read_results[: len(tasks)]):
            cleaned.validate_remaining_text(get_source_names(corpus))
            batches = cleaned.jobs
            corpus_document_counts = cleaned.document_counts

        sentence_filter = SentenceFilter(staging_directory, self.parents, self.workers)
        write_plans = partial(self._write_plans, batches, corpus_document_counts, validation_tasks, sentence_filter)
        jobs = {"all": staging_directory}
        # In a job array, the first task to acquire the lease plans the shards, and the others wait for its result.
        with acquire_lease(staging_directory / SCRATCH / "selection"):
            [plan] = self.workers.run_jobs("selecting", write_plans, jobs, staging_directory)
            if self._filters_sentences:
                write_exclusions = partial(self._write_exclusions, sentence_filter, plan["shard_sources"])
                [held_out_count] = self.workers.run_jobs("comparing", write_exclusions, jobs, staging_directory)
                _validate_held_out_count(held_out_count, self.parents)
        if cleaned:
            dropped_counts.update(cleaned.write_funnels(staging_directory, plan["documents"]))
        else:
            dropped_counts[DUPLICATE_REASON] = plan["duplicates"]

        counts_by_split = self._write_shards(plan["shard_sources"], staging_directory, dropped_counts)
        _validate_training_size(corpus, counts_by_split["train"].get("sentences", 0), dropped_counts)
        return {
            "files": format_counts,
            "stray_files": [path.name for path in self.sources.ignored_files[:_MAX_IGNORED_FILES_IN_MANIFEST]],
            "documents_read": sum(document_counts) + dropped_counts["empty_documents"],
            "dropped": {reason: count for reason, count in dropped_counts.items() if count > 0},
            "documents_cut_into_sections": plan["cut"],
            **counts_by_split,
        }

    @property
    def _filters_sentences(self) -> bool:
        return self.corpus.is_configured and not self.is_released

    def _plan_corpus_tasks(self, inherited_sources: set[int]) -> list[ReadTask]:
        """Return the tasks in the order of deduplication, in which the first copy of a document is kept."""
        tasks = list(self._iter_file_tasks(self.sources.files))
        if revision := self.sources.revision:
            tasks += plan_read_tasks(len(self.sources.files), split_dataset(self.corpus, revision), self.corpus)
        return sorted(tasks, key=lambda task: task.source_index not in inherited_sources)

    def _iter_file_tasks(self, files_by_source: list[list[FileInfo]]) -> Iterator[ReadTask]:
        file_digests = None if self.is_released else self.sources.file_digests
        for source_index, files in enumerate(files_by_source):
            parts = split_source_files(files, self.corpus)
            yield from plan_read_tasks(source_index, parts, self.corpus, file_digests)

    def _write_plans(
        self,
        tasks: Sequence[DocumentBatch],
        document_counts: list[int],
        validation_tasks: list[ReadTask],
        sentence_filter: SentenceFilter,
        staging_directory: Path,
    ) -> Counts:
        """Write the plan of each shard, and return the counts that `ShardPlanner.write_shard_plans` describes."""
        plan: Counts = {"duplicates": 0, "cut": 0, "shard_sources": {"train": []}}
        if tasks:
            planner = ShardPlanner(
                tasks,
                document_counts,
                staging_directory,
                self.corpus.seed,
                sentence_filter.find_unseen_rows if self.parents else None,
                self.inherited.shard_sources if self.inherited else None,
            )
            plan = planner.write_shard_plans(None if validation_tasks else self.corpus.validation_share)
        if validation_tasks:
            shard_sources, sectioned_count = write_whole_validation_plans(
                validation_tasks, staging_directory, bool(tasks)
            )
            plan["shard_sources"]["validation"] = shard_sources
            plan["cut"] += sectioned_count
        return plan

    def _write_exclusions(
        self, sentence_filter: SentenceFilter, shard_sources: dict[str, list[int]], staging_directory: Path
    ) -> int:
        shard_count = len(shard_sources["validation"])
        if self.corpus.validation_path:
            return sentence_filter.write_training_exclusions(range(shard_count))
        inherited_paths = []
        if inherited := self.inherited:
            shard_indices = range(len(inherited.shard_sources["validation"]))
            inherited_paths = [inherited.link_shard("validation", index, staging_directory) for index in shard_indices]
        return sentence_filter.write_exclusions(range(len(inherited_paths), shard_count), inherited_paths)

    def _write_shards(
        self, shard_sources: dict[str, list[int]], staging_directory: Path, dropped_counts: Counter[str]
    ) -> Counts:
        """Write all planned shards, update `dropped_counts`, and return the manifest entry of each split."""
        jobs = {
            f"{split}-{shard_index}": (split, shard_index)
            for split in shards.SPLITS
            for shard_index in range(len(shard_sources[split]))
        }
        counters = {split: Counter[str]() for split in shards.SPLITS}
        run_job = partial(_run_shard_job, staging_directory, self._filters_sentences, self.inherited)
        for split, shard_counts in self.workers.run_jobs(SPLIT_PASS, run_job, jobs, staging_directory):
            dropped_counts.update(shard_counts.pop("dropped", {}))
            counters[split].update(shard_counts)
        return {split: {**counters[split], "shard_sources": shard_sources[split]} for split in shards.SPLITS}


def _validate_released_formats(format_names: Iterable[str], has_web_pages: bool) -> None:
    """Raise a UserError if the text is not what release 1a935a9 read: its run would get another vocabulary."""
    if has_web_pages or not all(name.startswith(_RELEASED_FORMAT_NAMES) for name in format_names):
        raise UserError(
            "This run was started by release 1a935a9, which extracted other text from this corpus, so its data cannot "
            "be rebuilt. Restore its data directories, or choose another name= and set model.pretrained to its export."
        )


def _validate_held_out_count(sentence_count: int, parents: Sequence[ParentData]) -> None:
    if sentence_count:
        return
    if parents:
        validation_directory = parents[0].shards_directory / "validation"
        example = f", such as its validation split: {validation_directory}" if validation_directory.exists() else "."
        raise UserError(
            "model.pretrained was trained on all the text that could be held out of this corpus, so there is none to "
            f"validate on. Extend the corpus.path list with text that it was not trained on{example}"
        )
    raise UserError(
        "The corpus is too repetitive to hold out text: every validation sentence occurs in several documents. "
        "Remove the repeated sentences, or add more text."
    )


def _validate_training_size(corpus: CorpusConfig, sentence_count: int, dropped_counts: Counter[str]) -> None:
    dropped_count = dropped_counts[DROP_REASONS["train"]]
    total_count = sentence_count + dropped_count
    if dropped_count <= _MAX_DROPPED_TRAINING_FRACTION * total_count:
        return
    if corpus.validation_path:
        raise UserError(
            f"corpus.validation_path has {dropped_count:,} of the {total_count:,} sentences of the corpus, which "
            "leaves too few to train on. Set it to text that is not in the corpus."
        )
    raise UserError(
        f"The corpus is too repetitive to hold out text: {dropped_count:,} of its {total_count:,} training "
        "sentences also occur in the validation split. Remove the repeated sentences, or add more text."
    )


def _run_shard_job(
    staging_directory: Path, filters_sentences: bool, inherited: InheritedShards | None, job: tuple[str, int]
) -> tuple[str, Counts]:
    split, shard_index = job
    if inherited and shard_index < len(inherited.shard_sources[split]):
        counters = Counter[str]()
        for documents in shards.read_row_groups(inherited.link_shard(split, shard_index, staging_directory)):
            counters.update(shards.count_text(documents))
        return split, dict(counters)
    dropped_counts = Counter[str]()
    if filters_sentences:
        sections = read_filtered_sections(staging_directory, split, shard_index, dropped_counts)
    else:
        sections = read_planned_sections(staging_directory, split, shard_index)
    shard_counts = shards.write_shard(staging_directory, split, shard_index, sections)
    return split, {**shard_counts, "dropped": dropped_counts}


def _format_summary(counts: Counts) -> str:
    formats = ", ".join(f"{count:,} {format_name}" for format_name, count in counts["files"].items())
    dropped_counts = Counter[str]()
    for reason, count in counts["dropped"].items():
        label = "documents by quality rules (see `bertmill inspect`)" if reason in RULE_REASONS else reason
        dropped_counts[label] += count
    dropped = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in dropped_counts.items())
    summary = (
        f"{counts['train'].get('documents', 0):,} training and {counts['validation']['documents']:,} validation "
        f"documents; files: {formats}; dropped: {dropped or 'nothing'}"
    )
    if ignored_names := counts["stray_files"][:_MAX_IGNORED_FILES_IN_SUMMARY]:
        summary += f"; ignored: {', '.join(ignored_names)}"
    return summary
