"""Loads the micro-batches of consecutive steps. For a GPU, worker processes build them ahead of time."""

import gc
import signal
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, cycle, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.utils.data import DataLoader

from bertmill.distributed.collectives import AsyncAllReduce
from bertmill.distributed.device import DeviceSetup, count_cores_per_rank
from bertmill.runtime.process import STOP_SIGNALS, disable_malloc_trim
from bertmill.training.workload import MicroBatch, WeightedMicroBatch, Workload

_MAX_WORKER_COUNT = 4
_MAX_CHUNK_SIZE = 64


class MicroBatchLoader:
    def __init__(self, workload: Workload, steps: range, device_setup: DeviceSetup, uses_graphs: bool) -> None:
        self._workload = workload
        self._device = device_setup.device
        self._steps = steps
        self._worker_count = _compute_worker_count(device_setup)
        self._chunk_size = compute_chunk_size(device_setup.context.world_size)
        # A graph's inputs are pinned later, after they have been padded.
        self._pins_memory = self._device.type == "cuda" and not uses_graphs

    def __iter__(self) -> Iterator[WeightedMicroBatch]:
        """Sum each step's counts over the ranks one step ahead, so that reading them does not wait for a GPU."""
        pending_steps: deque[tuple[list[MicroBatch], AsyncAllReduce]] = deque()
        for micro_batches in self._iter_loaded_steps():
            reduction = AsyncAllReduce(partial(_sum_counts, micro_batches), ReduceOp.SUM, self._device)
            reduction.start()
            pending_steps.append((micro_batches, reduction))
            if len(pending_steps) > 1:
                yield from _iter_weighted_micro_batches(*pending_steps.popleft())
        for pending_step in pending_steps:
            yield from _iter_weighted_micro_batches(*pending_step)

    def _iter_loaded_steps(self) -> Iterator[list[MicroBatch]]:
        """Yield the micro-batches of each step. The workers take chunks of consecutive steps in round-robin order."""
        chunk_starts = range(0, len(self._steps), self._chunk_size)
        # A DataLoader assigns single indices to its workers, so each worker has its own DataLoader.
        loader_count = max(self._worker_count, 1)
        iterators = [self._start_data_loader(chunk_starts[index::loader_count]) for index in range(loader_count)]
        for iterator in islice(cycle(iterators), len(chunk_starts)):
            yield from islice(iterator, self._chunk_size)

    def _start_data_loader(self, chunk_starts: range) -> Iterator[list[MicroBatch]]:
        """Return an iterator over the steps of the chunks that start at the indices `chunk_starts`."""
        dataset: Any = self._steps
        indices = range(len(self._steps))
        data_loader = DataLoader(
            dataset,
            batch_size=None,
            sampler=chain.from_iterable(indices[start : start + self._chunk_size] for start in chunk_starts),
            collate_fn=self._load_step,
            num_workers=min(self._worker_count, 1),
            # A worker builds its whole next chunk while the chunks of the other workers are consumed.
            prefetch_factor=self._chunk_size + 1 if self._worker_count else None,
            # A spawned rank would otherwise spawn its workers, which pickles the model.
            multiprocessing_context="fork" if self._worker_count else None,
            worker_init_fn=_initialize_worker,
            pin_memory=self._pins_memory,
        )
        return iter(data_loader)

    def _load_step(self, step: Any) -> list[MicroBatch]:
        return list(self._workload.iter_micro_batches(step))


def _sum_counts(micro_batches: list[MicroBatch]) -> list[int]:
    """Return the total token count, followed by the total target count of each loss."""
    rows = [(batch.token_count, *batch.target_counts.values()) for batch in micro_batches]
    return [sum(column) for column in zip(*rows, strict=True)]


def _iter_weighted_micro_batches(
    micro_batches: list[MicroBatch], reduction: AsyncAllReduce
) -> Iterator[WeightedMicroBatch]:
    token_count, *target_counts = reduction.wait()
    weights = {
        name: 1 / max(count, 1) for name, count in zip(micro_batches[0].target_counts, target_counts, strict=True)
    }
    for batch in micro_batches:
        loss_weights = weights if batch.token_count else dict.fromkeys(weights, 0.0)
        is_last = batch is micro_batches[-1]
        yield WeightedMicroBatch(batch.inputs, loss_weights, batch.first_example_index, is_last, token_count)


def compute_chunk_size(world_size: int) -> int:
    """Return the number of consecutive steps that one worker loads.

    A worker builds every shuffle buffer that one of its steps uses, and in a large job a buffer lasts only a few steps.
    Chunks let it skip most buffers. A rank's chunk has at most as many examples as one global batch.
    """
    return min(world_size, _MAX_CHUNK_SIZE)


def _compute_worker_count(device_setup: DeviceSetup) -> int:
    if device_setup.device.type != "cuda":
        # A worker would only compete with the model for a core.
        return 0
    spare_core_count = count_cores_per_rank(device_setup.context) - 1
    return min(max(spare_core_count, 1), _MAX_WORKER_COUNT)


def _initialize_worker(_worker_id: int) -> None:
    # Collecting the parent's garbage could free a CUDA object, which aborts a forked process.
    gc.freeze()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    disable_malloc_trim()
    # These tensors are small, so sending their bytes is faster than passing a shared memory file for each.
    ForkingPickler.register(Tensor, lambda tensor: (torch.from_numpy, (tensor.numpy(),)))
