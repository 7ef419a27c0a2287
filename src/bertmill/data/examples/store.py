"""The on-disk formats of the token store and the window indexes. Each shard is a set of `.npy` files.

Training reads ranges of these files with `preadv`, and keeps none open or mapped. In a large corpus, consecutive
shuffle buffers have few shards in common, so a cache within the limits on descriptors and mappings would rarely hit.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertmill.data.vocab.cached_tokenizer import TokenizedShard
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import MANIFEST, read_json, write_array
from bertmill.storage.executor import write_job_output

VERSION = 1


def _get_file_name(shard_index: int, array_name: str) -> str:
    return f"{shard_index:06d}.{array_name}.npy"


def get_array_path(split_name: str, shard_index: int, array_name: str) -> str:
    """Return the path of an array, relative to the directory of its artifact."""
    return f"{split_name}/{_get_file_name(shard_index, array_name)}"


def save_array(directory: Path, split_name: str, shard_index: int, array_name: str, array: np.ndarray) -> None:
    with write_job_output(directory, get_array_path(split_name, shard_index, array_name)) as temporary_path:
        write_array(temporary_path, array)


def memory_map_array(directory: Path, split_name: str, shard_index: int, array_name: str) -> np.ndarray:
    path = directory / get_array_path(split_name, shard_index, array_name)
    return np.asarray(np.load(path, mmap_mode="r"))


def save_tokenized_shard(directory: Path, split_name: str, shard_index: int, shard: TokenizedShard) -> None:
    save_array(directory, split_name, shard_index, "tokens", shard.tokens)
    save_array(directory, split_name, shard_index, "sentences", shard.sentences)
    save_array(directory, split_name, shard_index, "documents", shard.documents)


def memory_map_shard(directory: Path, split_name: str, shard_index: int) -> TokenizedShard:
    return TokenizedShard(
        tokens=memory_map_array(directory, split_name, shard_index, "tokens"),
        sentences=memory_map_array(directory, split_name, shard_index, "sentences"),
        documents=memory_map_array(directory, split_name, shard_index, "documents"),
    )


def load_unigram_log_probabilities(tokens_directory: Path, is_maskable: np.ndarray) -> np.ndarray:
    """Return the log probability of each token id as an MLM target, from its training count with add-one smoothing."""
    frequencies = np.load(tokens_directory / "token_counts.npy")
    smoothed_frequencies = np.where(is_maskable, frequencies, 0) + 1
    return np.log(smoothed_frequencies / smoothed_frequencies.sum()).astype(np.float32)


class ShardRanges(NamedTuple):
    """Ranges of elements, each within the array of one shard. All fields are int64 with shape [ranges]."""

    shard_indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class _ShardedArray:
    """Reads ranges of the one-dimensional array `array_name`, which has one file for each shard of a split."""

    def __init__(self, directory: Path, split_name: str, array_name: str) -> None:
        self._directory = directory
        self._split_directory = directory / split_name
        self._array_name = array_name

    def read_ranges(self, ranges: ShardRanges, output_offsets: np.ndarray, output_length: int) -> np.ndarray:
        """Return an array that has each of `ranges` at its offset in `output_offsets`, and is undefined elsewhere."""
        dtype, header_bytes = self._file_layout
        output = np.empty(output_length, dtype)
        output_bytes = output.view(np.uint8).data
        file_offsets = header_bytes + dtype.itemsize * ranges.starts
        output_starts = dtype.itemsize * output_offsets
        output_stops = output_starts + dtype.itemsize * ranges.lengths
        reads = np.array([ranges.shard_indices, file_offsets, output_starts, output_stops]).T
        reads = reads[ranges.shard_indices.argsort(kind="stable")]
        # Opening a file relative to its directory saves the kernel from resolving the whole path for each shard.
        directory_descriptor = os.open(self._split_directory, os.O_RDONLY)
        try:
            for shard_index, shard_reads in groupby(reads.tolist(), key=itemgetter(0)):
                self._read_shard(directory_descriptor, shard_index, shard_reads, output_bytes)
        finally:
            os.close(directory_descriptor)
        return output

    def _read_shard(
        self, directory_descriptor: int, shard_index: int, reads: Iterable[list[int]], output_bytes: memoryview
    ) -> None:
        """Each of `reads` has the shard index, a file offset, and the start and stop offsets in `output_bytes`."""
        file_name = _get_file_name(shard_index, self._array_name)
        try:
            descriptor = os.open(file_name, os.O_RDONLY, dir_fd=directory_descriptor)
        except OSError as error:
            error.filename = str(self._split_directory / file_name)
            raise
        try:
            for _, file_offset, start, stop in reads:
                # A network file system may return fewer bytes than requested.
                while start < stop:
                    byte_count = os.preadv(descriptor, [output_bytes[start:stop]], file_offset)
                    if byte_count == 0:
                        raise UserError(
                            f"{self._split_directory / file_name} is truncated: expected at least "
                            f"{file_offset + stop - start:,} bytes. Delete {self._directory} to rebuild it."
                        )
                    start += byte_count
                    file_offset += byte_count
        finally:
            os.close(descriptor)

    @cached_property
    def _file_layout(self) -> tuple[np.dtype, int]:
        """The dtype and the header size in bytes. NumPy pads a header so that its size is the same for any length."""
        first_array = np.load(self._split_directory / _get_file_name(0, self._array_name), mmap_mode="r")
        return first_array.dtype, first_array.offset


@dataclass(frozen=True)
class TokenBuffer:
    """Ranges of tokens, in memory. The values between two ranges are undefined."""

    token_ids: np.ndarray
    is_word_start: np.ndarray | None  # This is loaded only for whole-word and span masking.
    range_offsets: np.ndarray  # The offset of each range in the other two arrays.


class WindowStore:
    """The windows of one split and their tokens. Window indices are consecutive across the shards."""

    def __init__(
        self, directories: dict[str, Path], index_name: str, split_name: str, source_index: int | None
    ) -> None:
        """Open the window index at `directories[index_name]`, for one source or, if `source_index` is None, all."""
        self._windows = _ShardedArray(directories[index_name], split_name, "windows")
        self._tokens = _ShardedArray(directories["tokens"], split_name, "tokens")
        self._word_starts = None
        if "words" in directories:
            self._word_starts = _ShardedArray(directories["words"], split_name, "word_starts")
        manifest = read_json(directories[index_name] / MANIFEST)
        self.seq_len: int = manifest["settings"]["seq_len"]
        counts = manifest["counts"][split_name]
        window_counts = [
            window_count if source_index in (None, shard_source) else 0
            for window_count, shard_source in zip(counts["examples_by_shard"], counts["shard_sources"], strict=True)
        ]
        self._shard_offsets = np.cumsum([0, *window_counts])

    def __len__(self) -> int:
        return int(self._shard_offsets[-1])

    def locate_windows(self, starts: np.ndarray, stops: np.ndarray) -> ShardRanges:
        """Split the ranges of window indices from `starts` to `stops` at shard boundaries, and drop empty ones."""
        first_shard_indices = np.searchsorted(self._shard_offsets, starts, side="right") - 1
        shard_counts = np.maximum(np.searchsorted(self._shard_offsets, stops) - first_shard_indices, 0)
        range_indices = np.repeat(np.arange(len(starts)), shard_counts)
        first_part_indices = np.cumsum(shard_counts) - shard_counts
        shard_indices = np.arange(len(range_indices)) + (first_shard_indices - first_part_indices)[range_indices]

        shard_offsets = self._shard_offsets[shard_indices]
        part_starts = np.maximum(starts[range_indices], shard_offsets)
        lengths = np.minimum(stops[range_indices], self._shard_offsets[shard_indices + 1]) - part_starts
        is_nonempty = lengths > 0
        return ShardRanges(shard_indices[is_nonempty], (part_starts - shard_offsets)[is_nonempty], lengths[is_nonempty])

    def read_windows(self, ranges: ShardRanges) -> np.ndarray:
        """Return the concatenated windows in `ranges`. In the result, `document` is unique across the shards."""
        windows = self._windows.read_ranges(ranges, np.cumsum(ranges.lengths) - ranges.lengths, ranges.lengths.sum())
        # A shard has no more documents than windows, so these ids do not collide with those of another shard.
        first_document_ids = (self._shard_offsets[ranges.shard_indices] % 2**31).astype(np.uint32)
        windows["document"] += np.repeat(first_document_ids, ranges.lengths)
        return windows

    def read_tokens(self, ranges: ShardRanges) -> TokenBuffer:
        """Copy the tokens in `ranges`, and their word starts, into memory."""
        # Word starts are stored as bits. Each range is padded to whole bytes, so that both arrays have the same layout.
        byte_starts, bit_offsets = np.divmod(ranges.starts, 8)
        byte_counts = (bit_offsets + ranges.lengths + 7) // 8
        byte_offsets = np.cumsum(byte_counts) - byte_counts
        range_offsets = 8 * byte_offsets + bit_offsets
        token_ids = self._tokens.read_ranges(ranges, range_offsets, 8 * byte_counts.sum())
        if self._word_starts is None:
            return TokenBuffer(token_ids, None, range_offsets)
        byte_ranges = ShardRanges(ranges.shard_indices, byte_starts, byte_counts)
        packed_bits = self._word_starts.read_ranges(byte_ranges, byte_offsets, byte_counts.sum())
        return TokenBuffer(token_ids, np.unpackbits(packed_bits).view(bool), range_offsets)
