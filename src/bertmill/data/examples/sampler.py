"""Samples the examples of one store in an infinite sequence of shuffled epochs, paired but not yet masked.

An epoch is shuffled in bounded memory. The windows are divided into stripes, and each stripe into one block for each
shuffle buffer. A buffer takes one block from every stripe, so it is read in long contiguous ranges and still mixes
the whole corpus. Each epoch assigns the blocks to the buffers at random.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from bertmill.data.examples.shuffle_buffer import ShuffleBuffer
from bertmill.data.examples.store import WindowStore
from bertmill.runtime.hashing import hash_keys, sample_integers, sample_permutation

SHUFFLE_BUFFER_SIZE = 65_536  # The maximum number of windows in a buffer. EXAMPLE_DTYPE cannot index more.
_STRIPE_COUNT = 256
# A smaller store is read in a few milliseconds, which does not justify a thread.
_MIN_PREFETCHED_WINDOW_COUNT = 8192


@dataclass(frozen=True)
class ShuffleBuffers:
    """The partition of `window_count` windows into shuffle buffers whose sizes differ by at most 1."""

    window_count: int

    @property
    def buffer_count(self) -> int:
        return math.ceil(self.window_count / SHUFFLE_BUFFER_SIZE)

    def locate_example(self, position: int) -> tuple[int, int]:
        """Return the index of the buffer that has the example at `position` of an epoch, and its offset there."""
        # The first `remainder` buffers have one extra window.
        base_size, remainder = divmod(self.window_count, self.buffer_count)
        if position < remainder * (base_size + 1):
            return divmod(position, base_size + 1)
        return divmod(position - remainder, base_size)

    def sample_blocks(self, buffer_index: int, epoch_seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop window indices of the blocks of `buffer_index` in the epoch with `epoch_seed`."""
        buffer_count = self.buffer_count
        if buffer_count == 1:
            return np.array([0]), np.array([self.window_count])
        base_size, remainder = divmod(self.window_count, buffer_count)
        block_offsets = np.arange(_STRIPE_COUNT + 1) * base_size // _STRIPE_COUNT  # The offsets within a buffer.
        block_sizes = np.diff(block_offsets)
        stripe_starts = block_offsets[:-1] * buffer_count

        # Each stripe rotates the same permutation of the buffers, so that every block belongs to exactly one buffer.
        permuted_index = sample_permutation(buffer_count, epoch_seed, 0)[buffer_index]
        rotations = sample_integers(buffer_count, epoch_seed, 1, np.arange(_STRIPE_COUNT))
        block_indices = (permuted_index + rotations) % buffer_count
        block_starts = stripe_starts + block_indices * block_sizes
        if buffer_index < remainder:
            block_starts = np.append(block_starts, base_size * buffer_count + buffer_index)
            block_sizes = np.append(block_sizes, 1)
        return block_starts, block_starts + block_sizes


class EpochSampler:
    """Caches the two latest shuffle buffers and, once they are used in order, prefetches the next one in a thread.

    A buffer's number counts the buffers of all earlier epochs too.
    """

    def __init__(self, store: WindowStore, seed: int, pair_separator_count: int = 1) -> None:
        self._store = store
        self._seed = seed
        self._pair_separator_count = pair_separator_count
        self._buffers = ShuffleBuffers(len(store))
        self._cached_buffers: dict[int, ShuffleBuffer] = {}
        # The key is a process id and a buffer number. A forked process inherits the future, but not its thread.
        self._prefetched_buffers: dict[tuple[int, int], Future[ShuffleBuffer]] = {}

    def iter_records(self, example_indices: range) -> Iterator[tuple[np.ndarray, ShuffleBuffer]]:
        """Yield the EXAMPLE_DTYPE records of `example_indices`, one shuffle buffer at a time, and that buffer."""
        example_index = example_indices.start
        while example_index < example_indices.stop:
            epoch, position = divmod(example_index, len(self._store))
            buffer_index, offset = self._buffers.locate_example(position)
            buffer = self._get_buffer(epoch * self._buffers.buffer_count + buffer_index)
            remaining_count = example_indices.stop - example_index
            records = buffer.records[offset : offset + remaining_count]
            yield records, buffer
            example_index += len(records)

    def _get_buffer(self, buffer_number: int) -> ShuffleBuffer:
        if buffer := self._cached_buffers.get(buffer_number):
            return buffer
        future = self._prefetched_buffers.pop((os.getpid(), buffer_number), None)
        buffer = future.result() if future else self._read_buffer(buffer_number)
        previous_buffer = self._cached_buffers.get(buffer_number - 1)
        if previous_buffer and len(self._store) >= _MIN_PREFETCHED_WINDOW_COUNT:
            self._prefetch_buffer(buffer_number + 1, loads_tokens=previous_buffer.is_read_densely)
        # Two buffers are cached, because a batch can span the boundary between them.
        self._cached_buffers = dict([*self._cached_buffers.items()][-1:]) | {buffer_number: buffer}
        return buffer

    def _prefetch_buffer(self, buffer_number: int, loads_tokens: bool) -> None:
        executor = ThreadPoolExecutor(max_workers=1)
        future = executor.submit(self._read_buffer, buffer_number, loads_tokens)
        executor.shutdown(wait=False)
        self._prefetched_buffers = {(os.getpid(), buffer_number): future}

    def _read_buffer(self, buffer_number: int, loads_tokens: bool = False) -> ShuffleBuffer:
        epoch, buffer_index = divmod(buffer_number, self._buffers.buffer_count)
        # All buffers of an epoch share the first seed. The other two also depend on `buffer_index`.
        epoch_seed, pair_seed, order_seed = hash_keys(self._seed, [1, 2, 3], epoch, [0, buffer_index, buffer_index])
        blocks = self._store.locate_windows(*self._buffers.sample_blocks(buffer_index, epoch_seed))
        buffer = ShuffleBuffer(self._store, blocks, pair_seed, order_seed, self._pair_separator_count)
        if loads_tokens:
            buffer.load_all_tokens()
        return buffer
