"""Tests of the assignment of steps to DataLoader workers."""

from types import SimpleNamespace

import pytest
import torch

from bertmill.training import loader
from bertmill.training.workload import MicroBatch


@pytest.mark.parametrize(
    ("world_size", "steps", "expected_steps_by_worker"),
    [
        (1, range(1, 6), [[1, 4], [2, 5], [3]]),
        (2, range(4, 13), [[4, 5, 10, 11], [6, 7, 12], [8, 9]]),
        (256, range(1, 67), [[*range(1, 65)], [65, 66], []]),
    ],
)
def test_workers_load_chunks_and_steps_stay_in_order(monkeypatch, world_size, steps, expected_steps_by_worker):
    steps_by_worker = []

    def load_in_process(dataset, sampler, collate_fn, **_options):
        steps_by_worker.append([dataset[index] for index in sampler])
        return map(collate_fn, steps_by_worker[-1])

    monkeypatch.setattr(loader, "DataLoader", load_in_process)
    monkeypatch.setattr(loader, "_compute_worker_count", lambda _device_setup: 3)
    workload = SimpleNamespace(iter_micro_batches=lambda step: [MicroBatch(step, 0, 1, {"loss": 1})])
    device_setup = SimpleNamespace(device=torch.device("cpu"), context=SimpleNamespace(world_size=world_size))
    batches = loader.MicroBatchLoader(workload, steps, device_setup, uses_graphs=False)
    assert [batch.inputs for batch in batches] == list(steps)
    assert steps_by_worker == expected_steps_by_worker
