"""Finds equal hashes in a whole corpus.

The hashes are partitioned into bucket files on disk, so memory usage is independent of the corpus size.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bertmill.data.files.chunking import chunk_by_size

# One bucket is in memory at a time.
_BUCKET_BYTES = 64_000_000
_ENTRY_DTYPE = np.dtype([("hash", "u8"), ("document_index", "u8")])


def write_duplicate_mask(hash_arrays: Iterable[np.ndarray], document_count: int, mask_path: Path) -> None:
    """Write one byte per document to `mask_path`: 1 if an earlier document has the same hash, and otherwise 0."""
    buckets = iter_hash_buckets(_iter_entries(hash_arrays), document_count * _ENTRY_DTYPE.itemsize, mask_path.parent)
    duplicate_indices = (
        np.delete(entries["document_index"], np.unique(entries["hash"], return_index=True)[1]) for entries in buckets
    )
    write_mask(duplicate_indices, document_count, mask_path)


def iter_hash_buckets(
    entry_arrays: Iterable[np.ndarray], total_bytes: int, scratch_directory: Path
) -> Iterator[np.ndarray]:
    """Yield the records of `entry_arrays` in buckets, such that those with the same "hash" field share a bucket.

    The records of a bucket keep their order. `total_bytes` is an upper bound on the size of all arrays.
    """
    bucket_count = max(math.ceil(total_bytes / _BUCKET_BYTES), 1)
    with TemporaryDirectory(dir=scratch_directory) as bucket_directory:
        bucket_paths = [Path(bucket_directory, str(index)) for index in range(bucket_count)]
        dtype = None
        # The chunks are large, because each is written to every bucket.
        for arrays in chunk_by_size(entry_arrays, _BUCKET_BYTES // 4, lambda array: array.nbytes):
            dtype = arrays[0].dtype
            for path, entries in zip(
                bucket_paths, _partition_by_hash(np.concatenate(arrays), bucket_count), strict=True
            ):
                with path.open("ab") as file:
                    file.write(entries.tobytes())
        if dtype is not None:
            yield from (np.fromfile(path, dtype) for path in bucket_paths)


def write_mask(index_arrays: Iterable[np.ndarray], length: int, mask_path: Path) -> None:
    """Write `length` bytes to `mask_path`, which are 1 at the indices in `index_arrays`, and otherwise 0."""
    # The zeros are written explicitly. On a full disk, a write to a memory-mapped sparse file kills the process.
    with mask_path.open("wb") as file:
        for start in range(0, length, _BUCKET_BYTES):
            file.write(bytes(min(_BUCKET_BYTES, length - start)))
    for indices in filter(len, index_arrays):
        # The mapping is not kept, so that its pages are released after each bucket.
        np.memmap(mask_path, bool, "r+")[indices] = True


def _iter_entries(hash_arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    start = 0
    for hashes in hash_arrays:
        entries = np.empty(len(hashes), _ENTRY_DTYPE)
        entries["hash"] = hashes
        entries["document_index"] = np.arange(start, start + len(hashes))
        start += len(hashes)
        yield entries


def _partition_by_hash(entries: np.ndarray, bucket_count: int) -> list[np.ndarray]:
    bucket_indices = (entries["hash"] % np.uint64(bucket_count)).astype(np.int64)
    sorted_entries = entries[np.argsort(bucket_indices, kind="stable")]
    bucket_ends = np.cumsum(np.bincount(bucket_indices, minlength=bucket_count))
    return np.split(sorted_entries, bucket_ends[:-1])
