"""Compares the hashes of all filtering jobs, to find duplicates, near-duplicates and repeated lines.

Documents are numbered in the order of the jobs, counting only those that passed the filters.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bertmill.data.corpus.cleaning import minhash
from bertmill.data.corpus.cleaning.repeated_lines import LINE_COUNT_DTYPE, count_lines, select_repeated_hashes
from bertmill.data.corpus.cleaning.settings import CleaningSettings
from bertmill.data.corpus.deduplication import iter_hash_buckets, write_mask
from bertmill.storage.atomic import write_array
from bertmill.storage.executor import SCRATCH, write_job_output

# The key of the documents' own hashes, beside those of the bands.
EXACT_KEY = "exact"
BAND_KEYS = [f"band_{index}" for index in range(minhash.BAND_COUNT)]

_REPEATED_LINES_PATH = f"{SCRATCH}/repeated-lines.npy"
# Among documents with the same hash, that with the lowest rank is kept. The rank is the document's number, plus this
# bit for a web page, so that a curated copy is preferred.
_WEB_RANK_BIT = np.uint64(2**63)
_ENTRY_DTYPE = np.dtype([("hash", "u8"), ("rank", "u8"), ("sketch", "u8", minhash.SKETCH_SHAPE)])


def get_features_path(job_name: str) -> str:
    """Return the path of a filtering job's output, relative to the staging directory."""
    return f"{SCRATCH}/{job_name}.npz"


@dataclass(frozen=True)
class Matches:
    """The results of the comparisons, which are files in `staging_directory`."""

    settings: CleaningSettings
    has_signatures: bool
    staging_directory: Path

    @property
    def keys(self) -> list[str]:
        return [EXACT_KEY, *BAND_KEYS] if self.has_signatures else [EXACT_KEY]

    def find_duplicates(self, offset: int, web_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each document from number `offset` on is dropped as a duplicate, and as a near-duplicate."""
        exact_mask, *band_masks = (
            np.fromfile(self.staging_directory / _get_mask_path(key), bool, len(web_mask), offset=offset)
            for key in self.keys
        )
        is_removable = web_mask | self.settings.curated_steps.removes_near_duplicates
        return exact_mask, is_removable & np.any(band_masks, axis=0)

    def find_repeated_lines(self, line_hashes: np.ndarray) -> np.ndarray:
        repeated_hashes = np.load(self.staging_directory / _REPEATED_LINES_PATH, mmap_mode="r")
        return np.searchsorted(repeated_hashes, line_hashes) < np.searchsorted(repeated_hashes, line_hashes, "right")


@dataclass(frozen=True)
class Matcher:
    """Writes the files of `matches`."""

    matches: Matches
    # The number of each job's first document, by job name.
    job_offsets: Mapping[str, int]
    document_count: int
    # The documents before this number belong to inherited shards, so they are preferred even if they are web pages.
    inherited_count: int

    def write_duplicate_mask(self, key: str) -> None:
        """Mark each document that has the same hash under `key` as a preferred one, and is similar enough to it."""
        staging_directory = self.matches.staging_directory
        total_bytes = self.document_count * _ENTRY_DTYPE.itemsize
        buckets = iter_hash_buckets(self._iter_entries(key), total_bytes, staging_directory / SCRATCH)
        with write_job_output(staging_directory, _get_mask_path(key)) as path:
            write_mask(map(self._select_duplicates, buckets), self.document_count, path)

    def write_repeated_lines(self, line_count: int) -> None:
        """Save the hashes of the repeated lines. `line_count` is the total in all features.

        Duplicates do not count: otherwise, the only remaining copy of a popular page would lose all of its lines.
        """
        staging_directory = self.matches.staging_directory
        entry_arrays = self._iter_line_counts() if line_count else ()
        buckets = iter_hash_buckets(entry_arrays, line_count * LINE_COUNT_DTYPE.itemsize, staging_directory / SCRATCH)
        hashes = select_repeated_hashes(buckets, self.matches.settings.get_pass_threshold("max_documents_per_line"))
        with write_job_output(staging_directory, _REPEATED_LINES_PATH) as path:
            write_array(path, hashes)

    def _iter_features(self) -> Iterator[tuple[int, Mapping[str, np.ndarray]]]:
        for job_name, offset in self.job_offsets.items():
            with np.load(self.matches.staging_directory / get_features_path(job_name)) as features:
                yield offset, features

    def _iter_entries(self, key: str) -> Iterator[np.ndarray]:
        for offset, features in self._iter_features():
            web_mask = features["is_web"]
            entries = np.zeros(len(web_mask), _ENTRY_DTYPE)
            entries["rank"] = np.arange(offset, offset + len(entries))
            if offset >= self.inherited_count:
                entries["rank"][web_mask] |= _WEB_RANK_BIT
            if key == EXACT_KEY:
                entries["hash"] = features["documents"]["hash"]
            else:
                entries["hash"] = features[key]
                entries["sketch"] = features["sketches"]
            yield entries

    def _select_duplicates(self, entries: np.ndarray) -> np.ndarray:
        """Return the numbers of the documents that are dropped in favor of another in the bucket `entries`."""
        order = np.lexsort((entries["rank"], entries["hash"]))
        sorted_hashes = entries["hash"][order]
        first_indices = order[np.searchsorted(sorted_hashes, sorted_hashes)]
        is_candidate = first_indices != order
        candidates = entries[order[is_candidate]]
        # Among thousands of pages from one template, some share a band by chance with as little as 0.3 in common.
        similarities = minhash.estimate_similarity(candidates["sketch"], entries["sketch"][first_indices[is_candidate]])
        is_similar = similarities >= self.matches.settings.get_pass_threshold("min_similarity")
        return candidates["rank"][is_similar] & ~_WEB_RANK_BIT

    def _iter_line_counts(self) -> Iterator[np.ndarray]:
        for offset, features in self._iter_features():
            is_duplicate, is_near_duplicate = self.matches.find_duplicates(offset, features["is_web"])
            is_counted = np.repeat(~(is_duplicate | is_near_duplicate), features["line_counts"])
            yield count_lines(features["line_hashes"][is_counted])


def _get_mask_path(key: str) -> str:
    return f"{SCRATCH}/duplicates-{key}"
