"""Keeps the sentences of the validation split out of the training text.

The validation split is small, so its sentences fit in memory, and the training text streams past them.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress
from pathlib import Path

import numpy as np

from bertmill.data.corpus.fragments import FragmentFinder, build_shingle_index
from bertmill.data.corpus.parent_data import ParentData
from bertmill.data.corpus.sections import read_sections
from bertmill.data.corpus.shards import read_row_groups
from bertmill.data.corpus.splits import get_shard_plan_path
from bertmill.data.files.chunking import chunk_by_size
from bertmill.storage.atomic import read_json, write_array, write_json
from bertmill.storage.executor import SCRATCH, WorkerPool, write_job_output

logger = logging.getLogger(__name__)

# The name of the manifest counter for the sentences that are dropped from each split.
DROP_REASONS = {"train": "training_sentences_also_in_validation", "validation": "validation_sentences_not_held_out"}

_LOWERCASE_TABLE = bytes(range(256)).lower()
_SHINGLE_INDEX_PATH = f"{SCRATCH}/shingles.npy"
_FILTER_CHUNK_CHARACTERS = 500_000


class SentenceFilter:
    """Decides which sentences each split must drop, so that no validation sentence is in any training text."""

    def __init__(self, staging_directory: Path, parents: Sequence[ParentData], workers: WorkerPool) -> None:
        self._staging_directory = staging_directory
        self._parents = parents
        self._workers = workers

    def find_unseen_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each section in `rows` has a sentence that is in no parent's training split."""
        sections = list(read_sections(self._staging_directory / SCRATCH, rows))
        sentences = [sentence for section in sections if section for sentence in section.split("\n")]
        keys_by_row = [_list_sentence_keys(section) if section else [] for section in sections]
        seen_keys = self._find_seen_keys(sentences)
        _write_keys(self._staging_directory, "seen", seen_keys)
        return np.array([not seen_keys.issuperset(keys) for keys in keys_by_row], bool)

    def write_exclusions(self, shard_indices: range, inherited_paths: Sequence[Path] = ()) -> int:
        """Save the sentences that each split must drop, and return the number of distinct ones left to validate on.

        `shard_indices` are those of the planned validation shards. The shards at `inherited_paths` are final.

        A sentence in several validation documents, such as "Thank you." or a footer, is frequent in the corpus. It is
        dropped from validation, because training would otherwise lose every one of its many occurrences.
        """
        document_frequencies = Counter[bytes]()
        for section in self._extract_sections(shard_indices):
            document_frequencies.update(set(_list_sentence_keys(section)))
        held_out_keys = {key for key, frequency in document_frequencies.items() if frequency == 1}
        if self._parents:
            held_out_keys -= _load_keys(self._staging_directory, "seen")
        for path in inherited_paths:
            for sections in read_row_groups(path):
                held_out_keys.update(_list_sentence_keys("\n".join(sections)))
        self._write_dropped_keys(held_out_keys, document_frequencies.keys() - held_out_keys)
        return len(held_out_keys)

    def write_training_exclusions(self, shard_indices: range) -> int:
        """Like `write_exclusions`, but for the text of `corpus.validation_path`, of which nothing is dropped."""
        sections = self._extract_sections(shard_indices)
        sentences = list(dict.fromkeys(sentence for section in sections for sentence in section.split("\n")))
        held_out_keys = set(map(_normalize_text, sentences))
        if seen_keys := self._find_seen_keys(sentences):
            logger.warning(
                f"The initial weights were trained on {len(seen_keys):,} of the {len(held_out_keys):,} distinct "
                "sentences of corpus.validation_path. They are scored like the others."
            )
        self._write_dropped_keys(held_out_keys, ())
        return len(held_out_keys)

    def _find_seen_keys(self, sentences: list[str]) -> set[bytes]:
        """Return the keys of those `sentences` that are in a parent's training split."""
        seen_keys: set[bytes] = set()
        for parent in self._parents:
            is_seen = parent.find_trained_sentences(sentences, self._staging_directory, self._workers)
            seen_keys.update(map(_normalize_text, compress(sentences, is_seen)))
        return seen_keys

    def _extract_sections(self, shard_indices: range) -> Iterator[str]:
        staging_directory = self._staging_directory
        jobs = {str(shard_index): shard_index for shard_index in shard_indices}
        self._workers.run_jobs("extracting", partial(_save_sections, staging_directory), jobs, staging_directory)
        for shard_index in shard_indices:
            yield from read_json(_get_sections_path(staging_directory, shard_index))

    def _write_dropped_keys(self, train_keys: Iterable[bytes], validation_keys: Iterable[bytes]) -> None:
        staging_directory = self._staging_directory
        _write_keys(staging_directory, "train", train_keys)
        _write_keys(staging_directory, "validation", validation_keys)
        with write_job_output(staging_directory, _SHINGLE_INDEX_PATH) as temporary_path:
            write_array(temporary_path, build_shingle_index(_read_key_file(staging_directory, "train")))


def read_planned_sections(staging_directory: Path, split: str, shard_index: int) -> Iterator[str]:
    """Yield the text of each non-empty section that is planned for one shard."""
    rows = np.load(staging_directory / get_shard_plan_path(split, shard_index))
    return filter(None, read_sections(staging_directory / SCRATCH, rows))


def read_filtered_sections(
    staging_directory: Path, split: str, shard_index: int, dropped_counts: Counter[str]
) -> Iterator[str]:
    """Yield one shard's sections without the sentences that `split` must drop, and count those in `dropped_counts`."""
    if split == "validation":
        sections = read_json(_get_sections_path(staging_directory, shard_index))
    else:
        sections = read_planned_sections(staging_directory, split, shard_index)
    excluded_keys = _load_keys(staging_directory, split)
    for chunk in chunk_by_size(sections, _FILTER_CHUNK_CHARACTERS):
        normalized_sections = list(map(_normalize_text, chunk))
        overlapping_keys: set[bytes] = set()
        if split == "train":
            finder = _load_fragment_finder(staging_directory)
            overlapping_keys = finder.find_overlapping_lines(b"\n".join(normalized_sections))
        for section, normalized_section in zip(chunk, normalized_sections, strict=True):
            keys = normalized_section.split(b"\n")
            if excluded_keys.isdisjoint(keys) and overlapping_keys.isdisjoint(keys):
                yield section
                continue
            pairs = zip(section.split("\n"), keys, strict=True)
            sentences = [line for line, key in pairs if key not in excluded_keys and key not in overlapping_keys]
            dropped_counts[DROP_REASONS[split]] += len(keys) - len(sentences)
            if sentences:
                yield "\n".join(sentences)


def _normalize_text(text: str) -> bytes:
    """Return `text` in the form in which it is compared, which ignores ASCII case, spaces and tabs."""
    # This is several times faster than `str.lower` on text with any non-ASCII character.
    return text.encode().translate(_LOWERCASE_TABLE, b" \t")


def _list_sentence_keys(text: str) -> list[bytes]:
    return _normalize_text(text).split(b"\n")


def _save_sections(staging_directory: Path, shard_index: int) -> None:
    """Save the sections of one validation shard, so that their documents are split into sentences only once."""
    sections = list(read_planned_sections(staging_directory, "validation", shard_index))
    write_json(_get_sections_path(staging_directory, shard_index), sections, indent=None)


def _get_sections_path(staging_directory: Path, shard_index: int) -> Path:
    return staging_directory / SCRATCH / f"sections-validation-{shard_index}.json"


def _write_keys(staging_directory: Path, name: str, keys: Iterable[bytes]) -> None:
    with write_job_output(staging_directory, f"{SCRATCH}/sentences-{name}.txt") as temporary_path:
        temporary_path.write_bytes(b"\n".join(sorted(keys)))


def _read_key_file(staging_directory: Path, name: str) -> bytes:
    return (staging_directory / SCRATCH / f"sentences-{name}.txt").read_bytes()


# A worker loads a set once, not once for each shard. The staging directory's name determines the contents.
@lru_cache(maxsize=1)
def _load_keys(staging_directory: Path, name: str) -> frozenset[bytes]:
    return frozenset(_read_key_file(staging_directory, name).split(b"\n"))


@lru_cache(maxsize=1)
def _load_fragment_finder(staging_directory: Path) -> FragmentFinder:
    return FragmentFinder(_read_key_file(staging_directory, "train"), np.load(staging_directory / _SHINGLE_INDEX_PATH))
