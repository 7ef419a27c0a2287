"""Replays a model's forward pass as CUDA graphs, for bulk inference."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bertmill.distributed.device import DeviceSetup
from bertmill.models.packing import PackedBatch
from bertmill.models.static_shapes import pad_to_capacity
from bertmill.training.cuda_graphs import GraphCache
from bertmill.training.graph_check import check_close, log_fallback

# Batch sizes vary more than in training, and each capacity costs a capture.
_TOKEN_BITS = 4


class GraphedInference:
    def __init__(self, model: Callable[[PackedBatch], Tensor], is_pooled: bool, device_setup: DeviceSetup) -> None:
        """`model` returns a row for each example if `is_pooled`, and otherwise one for each output token."""
        self._run_model = run_model = partial(_run_model, model, device_setup)
        self._is_pooled = is_pooled
        self._device_setup = device_setup
        self._cache = GraphCache(lambda batch, _: run_model(batch), device_setup.device)
        self._checked_seqlens: set[int] = set()
        self._has_failed = False

    def __call__(self, batch: PackedBatch) -> Tensor:
        """Return the output for `batch`, which is on the host. The next call overwrites it."""
        if not self._has_failed:
            try:
                return self._replay(batch)
            except Exception as error:
                log_fallback(error, self._device_setup.context.rank)
                self._has_failed = True
                self._cache.clear()
        return self._run_model(batch.to(self._device_setup.device))

    def _replay(self, batch: PackedBatch) -> Tensor:
        padded_batch = pad_to_capacity(batch, _TOKEN_BITS)
        capture = self._cache.load(padded_batch)
        capture.graphs[0].replay()
        output = capture.outputs[: len(batch.cls_indices if self._is_pooled else batch.output_indices)]
        if padded_batch.layout.max_seqlen not in self._checked_seqlens:
            expected = self._run_model(batch.to(self._device_setup.device))
            check_close({"the output": output}, {"the output": expected}, self._device_setup.dtype)
            self._checked_seqlens.add(padded_batch.layout.max_seqlen)
        return output


@torch.no_grad()
def _run_model(model: Callable[[PackedBatch], Tensor], device_setup: DeviceSetup, batch: PackedBatch) -> Tensor:
    # Autocast caches the cast weights until its outermost context ends, so a graph could read freed memory.
    with device_setup.autocast(cache_enabled=False):
        return model(batch)
