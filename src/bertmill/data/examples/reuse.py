"""Reuses the outputs of earlier builds that had the same tokenizer. The result is that of a build from nothing.

Adding a source changes the validation split, and so moves the shard boundaries of the other sources and edits a few of
their documents. Tokens are therefore found by the hash of each document. Windows and word boundaries are cheap to
compute, and are reused only for identical shards. A file that is missing or fails its checksum is not used.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from bertmill.data.corpus.shards import SPLITS
from bertmill.data.examples import store
from bertmill.data.vocab.cached_tokenizer import CachedTokenizer, TokenizedShard
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import MANIFEST, read_json, write_array
from bertmill.storage.links import is_intact_file, link_job_output

# The array of a tokenized shard that has the hash of each document's text.
HASHES = "hashes"
_TOKEN_ARRAYS = ("tokens", "sentences", "documents")
# This file has evenly spaced hashes of each shard, so that a search opens only the shards that overlap another one.
_SAMPLES_FILE_NAME = "hash_samples.npy"
_SAMPLES_PER_SHARD = 16
_NOT_STORED = -1


@dataclass(frozen=True)
class StoredShard:
    """One shard of a committed token store, window index or set of word boundaries."""

    directory: Path
    split_name: str
    shard_index: int

    def get_checksum(self, array_name: str) -> str | None:
        try:
            return _read_cached_manifest(self.directory)["checksums"][self._get_file_name(array_name)]
        except (OSError, UserError, KeyError):
            return None

    def is_intact(self, array_names: Sequence[str]) -> bool:
        return all(
            is_intact_file(self.directory / self._get_file_name(name), self.get_checksum(name)) for name in array_names
        )

    def load_array(self, array_name: str) -> np.ndarray:
        return np.load(self.directory / self._get_file_name(array_name))

    def link_arrays(self, array_names: Sequence[str], staging_directory: Path, shard_id: tuple[str, int]) -> bool:
        """Link the arrays as those of `shard_id` in `staging_directory`, and return whether they were all intact."""
        return all(
            link_job_output(
                self.directory / self._get_file_name(name),
                self.get_checksum(name),
                staging_directory,
                store.get_array_path(*shard_id, name),
            )
            for name in array_names
        )

    def _get_file_name(self, array_name: str) -> str:
        return store.get_array_path(self.split_name, self.shard_index, array_name)


def find_reusable_directories(
    roots: Sequence[Path], stage: str, settings: dict[str, Any], vocab_directory: Path
) -> list[Path]:
    """Return the directories of `stage` under `roots` that have `settings` and the tokenizer of `vocab_directory`."""
    tokenizer_bytes = (vocab_directory / "tokenizer.json").read_bytes()
    directories = []
    for root in roots:
        for directory in sorted(path for path in (root / stage).glob("*/") if not path.suffix):
            with suppress(OSError, UserError, KeyError):
                manifest = read_json(directory / MANIFEST)
                if manifest["format_version"] == store.VERSION and manifest["settings"] == settings:
                    _, vocab_id = manifest["inputs"]
                    if (root / vocab_id / "tokenizer.json").read_bytes() == tokenizer_bytes:
                        directories.append(directory)
    return directories


def link_derived_array(
    directories: Sequence[Path], tokenized_shard: StoredShard, array_name: str, staging_directory: Path
) -> bool:
    """Link `array_name` from one of `directories` that derived it from the same tokens, and return whether one had."""
    shard_id = (tokenized_shard.split_name, tokenized_shard.shard_index)
    checksums = list(map(tokenized_shard.get_checksum, _TOKEN_ARRAYS))
    for directory in directories if all(checksums) else ():
        with suppress(OSError, UserError):
            tokens_id, _ = _read_cached_manifest(directory)["inputs"]
            input_shard = StoredShard(directory.parents[1] / tokens_id, *shard_id)
            has_same_input = list(map(input_shard.get_checksum, _TOKEN_ARRAYS)) == checksums
            if has_same_input and StoredShard(directory, *shard_id).link_arrays(
                [array_name], staging_directory, shard_id
            ):
                return True
    return False


def hash_documents(row_groups: Sequence[pa.ChunkedArray]) -> np.ndarray:
    texts = (text for row_group in row_groups for text in row_group.cast(pa.binary()).to_pylist())
    return np.fromiter(map(xxh3_64_intdigest, texts), np.uint64)


def write_hash_samples(staging_directory: Path, counts: dict[str, Any]) -> None:
    """Make the token store in `staging_directory`, which has the manifest `counts`, searchable."""
    shard_ids = _list_shard_ids(counts)
    samples = np.zeros((len(shard_ids), _SAMPLES_PER_SHARD), np.uint64)
    for row, shard_id in enumerate(shard_ids):
        # A shard has no hashes if an earlier version tokenized it before the build was interrupted.
        with suppress(FileNotFoundError):
            hashes = store.memory_map_array(staging_directory, *shard_id, HASHES)
            if len(hashes):
                samples[row] = hashes[np.linspace(0, len(hashes) - 1, _SAMPLES_PER_SHARD).astype(int)]
    write_array(staging_directory / _SAMPLES_FILE_NAME, samples)


class DocumentLookup:
    """Finds the documents of one text shard, which have `hashes`, in the token stores `directories`."""

    def __init__(self, directories: Sequence[Path], hashes: np.ndarray) -> None:
        self._hashes = hashes
        self._hashes_by_shard = dict(_iter_overlapping_shards(directories, hashes))

    def link_identical_shard(self, staging_directory: Path, shard_id: tuple[str, int]) -> bool:
        """Link a stored shard that has exactly these documents as `shard_id`, and return whether there is one."""
        return any(
            np.array_equal(stored_hashes, self._hashes)
            and shard.link_arrays([*_TOKEN_ARRAYS, HASHES], staging_directory, shard_id)
            for shard, stored_hashes in self._hashes_by_shard.items()
        )

    def encode(self, row_groups: Sequence[pa.ChunkedArray], tokenizer: CachedTokenizer) -> tuple[TokenizedShard, int]:
        """Return the tokens of `row_groups`, including empty documents, and the number of reused documents."""
        parts, part_indices, document_indices = self._load_stored_documents()
        is_missing = part_indices == _NOT_STORED
        masks = np.split(is_missing, np.cumsum(list(map(len, row_groups))))
        encoded_parts = [
            tokenizer.encode_all(row_group.filter(mask).to_pylist())
            for row_group, mask in zip(row_groups, masks[:-1], strict=True)
            if mask.any()
        ]
        # A shard has no row group if all of its sentences were dropped.
        encoded_shard = TokenizedShard.from_parts(encoded_parts or [tokenizer.encode([""])])
        if is_missing.all():
            return encoded_shard, 0

        part_indices[is_missing] = len(parts)
        document_indices[is_missing] = np.arange(is_missing.sum())
        parts.append(encoded_shard)
        is_run_start = np.r_[True, (np.diff(part_indices) != 0) | (np.diff(document_indices) != 1)]
        runs = [
            parts[part_indices[start]].slice_documents(document_indices[start], document_indices[stop - 1] + 1)
            for start, stop in pairwise([*np.flatnonzero(is_run_start), len(is_run_start)])
        ]
        return TokenizedShard.from_parts(runs), int((~is_missing).sum())

    def _load_stored_documents(self) -> tuple[list[TokenizedShard], np.ndarray, np.ndarray]:
        """Return stored shards and, for each document, the index of its shard among them and its index there."""
        parts: list[TokenizedShard] = []
        part_indices = np.full(len(self._hashes), _NOT_STORED)
        document_indices = np.zeros(len(self._hashes), np.int64)
        for shard, stored_hashes in self._hashes_by_shard.items():
            order = np.argsort(stored_hashes)
            matches = order[np.minimum(np.searchsorted(stored_hashes[order], self._hashes), len(order) - 1)]
            is_found = (stored_hashes[matches] == self._hashes) & (part_indices == _NOT_STORED)
            if is_found.any() and shard.is_intact(_TOKEN_ARRAYS):
                with suppress(OSError):
                    parts.append(TokenizedShard(*map(shard.load_array, _TOKEN_ARRAYS)))
                    part_indices[is_found] = len(parts) - 1
                    document_indices[is_found] = matches[is_found]
        return parts, part_indices, document_indices


def _iter_overlapping_shards(
    directories: Sequence[Path], hashes: np.ndarray
) -> Iterator[tuple[StoredShard, np.ndarray]]:
    """Yield each shard in `directories` that has a sampled hash among `hashes`, together with all of its hashes."""
    for directory in directories:
        with suppress(OSError, UserError, ValueError, EOFError, IndexError):
            shard_ids = _list_shard_ids(_read_cached_manifest(directory)["counts"])
            has_overlap = np.isin(np.load(directory / _SAMPLES_FILE_NAME), hashes).any(axis=1)
            for row in np.flatnonzero(has_overlap):
                shard = StoredShard(directory, *shard_ids[row])
                if shard.is_intact([HASHES]):
                    yield shard, shard.load_array(HASHES)


def _list_shard_ids(counts: dict[str, Any]) -> list[tuple[str, int]]:
    return [(split_name, index) for split_name in SPLITS for index in range(len(counts[split_name]["shard_sources"]))]


# A worker parses a manifest once, not once for each shard. The name of a directory determines its contents.
@lru_cache(maxsize=64)
def _read_cached_manifest(directory: Path) -> dict[str, Any]:
    return read_json(directory / MANIFEST)
