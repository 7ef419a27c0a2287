"""Deduplicates the documents, selects the validation split and assigns the rows to shards.

The planner uses only hashes and sizes. It makes several passes over the document indexes of the read tasks, and keeps
little more than one shard's rows in memory.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from bertmill.data.corpus.deduplication import write_duplicate_mask
from bertmill.data.corpus.ingest import ReadTask
from bertmill.data.corpus.sections import SECTION_DTYPE, plan_sections
from bertmill.data.corpus.shards import SPLITS
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import hash_keys
from bertmill.storage.artifacts import Counts
from bertmill.storage.atomic import write_array
from bertmill.storage.executor import SCRATCH, write_job_output

_MAX_VALIDATION_BYTES = 20_000_000
# To filter the training text, each worker holds about 12 times the size of the validation text in memory.
_MAX_WHOLE_VALIDATION_BYTES = 100_000_000
# A negative pair for next sentence prediction needs a second document.
_MIN_VALIDATION_DOCUMENTS = 2
_DOCUMENT_CHUNK_SIZE = 1_000_000
# These limits give enough shards to use all cores, without creating too many files.
_TARGET_SHARD_COUNT = 1024
_MIN_SHARD_BYTES = 4e6
_MAX_SHARD_BYTES = 64e6


def get_shard_plan_path(split: str, shard_index: int) -> str:
    """Return the path of the file that lists a shard's sections, relative to the staging directory."""
    return f"{SCRATCH}/rows-{split}-{shard_index}.npy"


class DocumentBatch(Protocol):
    """A read task or a cleaning job, which has written a document index to the scratch file `name`.npy."""

    @property
    def source_index(self) -> int: ...

    @property
    def name(self) -> str: ...


class ShardPlanner:
    def __init__(
        self,
        tasks: Sequence[DocumentBatch],
        document_counts: list[int],
        staging_directory: Path,
        seed: int,
        find_eligible_rows: Callable[[np.ndarray], np.ndarray] | None = None,
        inherited_shard_sources: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """`document_counts` holds the number of documents that each of `tasks` has read.

        `find_eligible_rows` returns whether each of the given rows may be held out. By default, every row may.
        `inherited_shard_sources` has the sources of the first shards of each split. The documents of these sources are
        used only to find duplicates, so their tasks must come first.
        """
        self._inherited_shard_sources = inherited_shard_sources or dict.fromkeys(SPLITS, ())
        self._inherited_sources = set(self._inherited_shard_sources["train"])
        self._find_eligible_rows = find_eligible_rows
        self._tasks = tasks
        self._document_offsets = np.cumsum([0, *document_counts])
        self._staging_directory = staging_directory
        self._seed = seed
        self._duplicate_mask_path = staging_directory / SCRATCH / "duplicates"

    def write_shard_plans(self, validation_fraction: float | None) -> Counts:
        """Write the `SECTION_DTYPE` rows of each shard, holding out `validation_fraction` of each source, or nothing.

        Return the number of duplicates ("duplicates"), of the remaining documents of each source ("documents") and of
        those that were split into sections ("cut"), and the source index of each shard, by split ("shard_sources").
        """
        document_count = int(self._document_offsets[-1])
        hash_arrays = (self._load_documents(task_index)["hash"].copy() for task_index in range(len(self._tasks)))
        write_duplicate_mask(hash_arrays, document_count, self._duplicate_mask_path)

        counts_by_source, bytes_by_source = self._measure_unique_documents()
        corpus_bytes = sum(bytes_by_source)
        validation_rows_by_source = [np.empty(0, SECTION_DTYPE)] * len(bytes_by_source)
        if validation_fraction is not None:
            validation_rows_by_source = self._select_validation_rows(bytes_by_source, validation_fraction)

        shard_sources = {split: list(self._inherited_shard_sources[split]) for split in SPLITS}
        sectioned_document_count = 0
        for source_index, validation_rows in enumerate(validation_rows_by_source):
            row_chunks_by_split = self._split_source(source_index, corpus_bytes, validation_rows)
            for split, row_chunks in row_chunks_by_split.items():
                for rows in _group_into_shards(row_chunks, corpus_bytes):
                    sectioned_document_count += _write_plan(
                        self._staging_directory, split, len(shard_sources[split]), rows
                    )
                    shard_sources[split].append(source_index)

        return {
            "duplicates": document_count - sum(counts_by_source),
            "documents": counts_by_source,
            "cut": sectioned_document_count,
            "shard_sources": shard_sources,
        }

    def _load_documents(self, task_index: int) -> np.ndarray:
        return _load_task_documents(self._staging_directory, self._tasks[task_index])

    def _load_unique_documents(self, task_index: int) -> np.ndarray:
        documents = self._load_documents(task_index)
        offset = self._document_offsets[task_index]
        duplicate_mask = np.fromfile(self._duplicate_mask_path, bool, len(documents), offset=offset)
        return documents[~duplicate_mask]

    def _measure_unique_documents(self) -> tuple[list[int], list[int]]:
        """Return the number of unique documents of each source, and their total size in bytes."""
        source_count = max(task.source_index for task in self._tasks) + 1
        bytes_by_source = [0] * source_count
        counts_by_source = [0] * source_count
        for task_index, task in enumerate(self._tasks):
            sizes = self._load_unique_documents(task_index)["size"]
            bytes_by_source[task.source_index] += int(sizes.sum())
            counts_by_source[task.source_index] += len(sizes)
        return counts_by_source, bytes_by_source

    def _split_source(
        self, source_index: int, corpus_bytes: int, validation_rows: np.ndarray
    ) -> dict[str, Iterable[np.ndarray]]:
        """Return the section rows of one source, in chunks, for each split."""
        validation_keys = self._compute_random_keys(validation_rows)
        train_row_chunks = (
            rows[~np.isin(self._compute_random_keys(rows), validation_keys)]
            for rows in self._iter_section_rows(source_index, corpus_bytes)
        )
        return {"train": train_row_chunks, "validation": [validation_rows]}

    def _iter_section_rows(self, source_index: int, corpus_bytes: int) -> Iterator[np.ndarray]:
        for task_index, task in enumerate(self._tasks):
            if task.source_index != source_index or source_index in self._inherited_sources:
                continue
            documents = self._load_unique_documents(task_index)
            for start in range(0, len(documents), _DOCUMENT_CHUNK_SIZE):
                yield plan_sections(documents[start : start + _DOCUMENT_CHUNK_SIZE], corpus_bytes)

    def _compute_random_keys(self, rows: np.ndarray) -> np.ndarray:
        return hash_keys(self._seed, rows["hash"], rows["section"])

    def _select_validation_rows(self, bytes_by_source: list[int], validation_fraction: float) -> list[np.ndarray]:
        """Return the validation rows of each source: the eligible rows with the lowest keys, and at most half."""
        corpus_bytes = sum(bytes_by_source)
        max_bytes = _MAX_VALIDATION_BYTES / len(bytes_by_source)
        target_sizes = [min(validation_fraction * source_bytes, max_bytes) for source_bytes in bytes_by_source]

        candidates_by_source = []
        max_row_counts = []
        for source_index, target_bytes in enumerate(target_sizes):
            row_chunks = self._iter_section_rows(source_index, corpus_bytes)
            # Few rows may be eligible, so the search for them covers as much text as a validation split may have.
            candidate_bytes = max_bytes if self._find_eligible_rows else target_bytes
            candidate_rows, row_count = self._select_lowest_keys(row_chunks, candidate_bytes)
            candidates_by_source.append(_sort_by_document(candidate_rows))
            max_row_counts.append(row_count // 2)
        if not any(max_row_counts) and not self._inherited_shard_sources["validation"]:
            raise UserError(
                f"corpus.path contains {corpus_bytes:,} bytes of text after deduplication, and every source is too "
                "small to hold out a validation split. Add more text, or combine the files into one source with a "
                "directory or a glob pattern."
            )

        if self._find_eligible_rows:
            is_eligible = self._find_eligible_rows(np.concatenate(candidates_by_source))
            masks = np.split(is_eligible, np.cumsum(list(map(len, candidates_by_source)))[:-1])
            candidates_by_source = [rows[mask] for rows, mask in zip(candidates_by_source, masks, strict=True)]

        rows_by_source = []
        for rows, target_bytes, max_row_count in zip(candidates_by_source, target_sizes, max_row_counts, strict=True):
            selected_rows, _ = self._select_lowest_keys([rows], target_bytes)
            rows_by_source.append(_sort_by_document(selected_rows[:max_row_count]))
        return rows_by_source

    def _select_lowest_keys(self, row_chunks: Iterable[np.ndarray], target_bytes: float) -> tuple[np.ndarray, int]:
        """Return the rows with the lowest random keys, in key order and up to `target_bytes`, and the total count."""
        selected_rows = np.empty(0, SECTION_DTYPE)
        total_row_count = 0
        threshold = np.iinfo(np.uint64).max
        for rows in row_chunks:
            total_row_count += len(rows)
            candidate_rows = rows[self._compute_random_keys(rows) < threshold]
            selected_rows = np.concatenate([selected_rows, candidate_rows])
            selected_rows = selected_rows[np.argsort(self._compute_random_keys(selected_rows), kind="stable")]
            cumulative_bytes = np.cumsum(_estimate_section_bytes(selected_rows))
            target_row_count = int(np.searchsorted(cumulative_bytes, target_bytes)) + 1
            target_row_count = max(target_row_count, _MIN_VALIDATION_DOCUMENTS)
            if target_row_count <= len(selected_rows):
                selected_rows = selected_rows[:target_row_count]
                threshold = self._compute_random_keys(selected_rows[-1:])[0]
        return selected_rows, total_row_count


def write_whole_validation_plans(
    tasks: list[ReadTask], staging_directory: Path, has_training_text: bool
) -> tuple[list[int], int]:
    """Plan validation shards that have every document of `tasks`, including duplicates.

    They do not depend on the training corpus, so that all runs score the same examples. Return the source index of
    each shard, and the number of documents that were split into sections.
    """
    documents_by_source: dict[int, list[np.ndarray]] = {}
    for task in tasks:
        documents_by_source.setdefault(task.source_index, []).append(_load_task_documents(staging_directory, task))
    total_bytes = sum(int(documents["size"].sum()) for chunks in documents_by_source.values() for documents in chunks)
    if has_training_text and total_bytes > _MAX_WHOLE_VALIDATION_BYTES:
        raise UserError(
            f"corpus.validation_path has {total_bytes:,} bytes of text; expected at most "
            f"{_MAX_WHOLE_VALIDATION_BYTES:,} beside a corpus. Validate on a part of it, and score all of it with "
            "`bertmill evaluate` and no corpus.path."
        )
    shard_sources: list[int] = []
    sectioned_document_count = 0
    for source_index, chunks in documents_by_source.items():
        for rows in _group_into_shards((plan_sections(documents, total_bytes) for documents in chunks), total_bytes):
            sectioned_document_count += _write_plan(staging_directory, "validation", len(shard_sources), rows)
            shard_sources.append(source_index)
    return shard_sources, sectioned_document_count


def _load_task_documents(staging_directory: Path, task: DocumentBatch) -> np.ndarray:
    return np.load(staging_directory / SCRATCH / f"{task.name}.npy")


def _write_plan(staging_directory: Path, split: str, shard_index: int, rows: np.ndarray) -> int:
    """Save the `rows` of one shard, and return how many documents among them were split into sections."""
    with write_job_output(staging_directory, get_shard_plan_path(split, shard_index)) as temporary_path:
        write_array(temporary_path, rows)
    # A document that was split has exactly one section with index 1.
    return int((rows["section"] == 1).sum())


def _sort_by_document(rows: np.ndarray) -> np.ndarray:
    """Return `rows` in an order in which the sections of a document are adjacent."""
    return rows[np.lexsort((rows["section"], rows["hash"]))]


def _estimate_section_bytes(rows: np.ndarray) -> np.ndarray:
    return rows["size"] // rows["sections"]


def _group_into_shards(row_chunks: Iterable[np.ndarray], corpus_bytes: int) -> Iterator[np.ndarray]:
    """Yield the rows in groups that have the shard size for a corpus of `corpus_bytes`.

    The shard boundaries do not depend on the chunk boundaries, and therefore not on how the input files were split.
    """
    shard_bytes = np.clip(corpus_bytes / _TARGET_SHARD_COUNT, _MIN_SHARD_BYTES, _MAX_SHARD_BYTES)
    pending_rows = np.empty(0, SECTION_DTYPE)
    for rows in row_chunks:
        pending_rows = np.concatenate([pending_rows, rows])
        cumulative_bytes = np.cumsum(_estimate_section_bytes(pending_rows))
        start = 0
        while True:
            consumed_bytes = cumulative_bytes[start - 1] if start else 0
            stop = int(np.searchsorted(cumulative_bytes, consumed_bytes + shard_bytes)) + 1
            if stop > len(pending_rows):
                break
            yield pending_rows[start:stop]
            start = stop
        pending_rows = pending_rows[start:]
    if len(pending_rows):
        yield pending_rows
