"""The process group, and the collectives for everything except gradients.

Without a process group, each collective returns its input.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bertmill.runtime.errors import RankDisconnectedError
from bertmill.runtime.process import is_process_owner
from bertmill.runtime.ranks import DistributedContext
from bertmill.runtime.slurm_client import get_rendezvous_endpoint

# Applies only to a hung rank: a crashed rank closes its connections, so the collective fails immediately.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@contextmanager
def init_process_group(context: DistributedContext, device: torch.device) -> Iterator[None]:
    """Initialize the default process group, and convert communication errors in the block to RankDisconnectedError.

    Lightning and DeepSpeed reuse an initialized group, so their SLURM auto-detection has no effect.
    """
    try:
        if not dist.is_initialized():
            _create_process_group(context, device)
        yield
    except RuntimeError as error:
        # gloo raises a plain RuntimeError.
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            reason = str(error).partition("\n")[0]
            raise RankDisconnectedError(f"Rank {context.rank} lost its connection to another rank: {reason}") from None
        raise


def _create_process_group(context: DistributedContext, device: torch.device) -> None:
    is_cuda = device.type == "cuda"
    if context.world_size > 1 and "RANK" not in os.environ:
        address, port = get_rendezvous_endpoint()
        os.environ.setdefault("MASTER_ADDR", address)
        os.environ.setdefault("MASTER_PORT", str(port))
    # DeepSpeed reads these variables.
    os.environ.update(context.to_environment())
    if is_cuda:
        # DeepSpeed uses LOCAL_RANK as the device index, which is 0 when each SLURM task sees only its own GPU.
        os.environ["LOCAL_RANK"] = str(device.index)
    elif is_process_owner() and hasattr(os, "SCHED_BATCH"):
        # gloo's thread inherits this policy. Otherwise it would preempt the thread that it then has to wait for.
        with suppress(PermissionError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(
        backend="nccl" if is_cuda else "gloo",
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=context.world_size,
        rank=context.rank,
        store=dist.HashStore() if context.world_size == 1 else None,
        device_id=device if is_cuda else None,
    )
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def all_reduce_sum(values: Tensor) -> Tensor:
    """Sum `values` over the ranks in place, and return it."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def all_reduce_max(values: list[int], device: torch.device) -> list[int]:
    """Return the elementwise maximum of `values` over the ranks."""
    if not dist.is_initialized():
        return values
    tensor = torch.tensor(values, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


class AsyncAllReduce:
    """Reduces what `get_values` returns over the ranks with `operation`, while the caller does other work.

    All ranks alternate between `start` and `wait`. Without a process group there is no latency to hide, so `wait`
    returns the current values, rather than those at `start`.
    """

    def __init__(self, get_values: Callable[[], list[int]], operation: Any, device: torch.device) -> None:
        self._get_values = get_values
        self._operation = operation
        self._device = device
        self._is_distributed = dist.is_initialized()

    def start(self) -> None:
        """Start to reduce the current values, without waiting for the device or for another rank."""
        if not self._is_distributed:
            return
        if self._device.type == "cuda":
            self._start_on_gpu()
        else:
            self._result = torch.tensor(self._get_values())
            self._wait_for_result = dist.all_reduce(self._result, self._operation, async_op=True).wait

    def wait(self) -> list[int]:
        """Return the result. On a GPU, this does not wait for any work that was queued after `start`."""
        if not self._is_distributed:
            return self._get_values()
        self._wait_for_result()
        return self._result.tolist()

    def _start_on_gpu(self) -> None:
        # Both copies use pinned memory, and an NCCL collective blocks only the stream, so the host never waits.
        values = torch.tensor(self._get_values(), pin_memory=True).to(self._device, non_blocking=True)
        dist.all_reduce(values, self._operation)
        self._result = values.to("cpu", non_blocking=True)
        self._wait_for_result = torch.cuda.current_stream(self._device).record_event().synchronize


def broadcast_object[Value](value: Value) -> Value:
    """Return the `value` of rank 0."""
    objects = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(objects)
    return objects[0]


def all_gather_objects[Value](values: list[Value]) -> list[Value]:
    """Return the `values` of all ranks, concatenated in rank order."""
    if not dist.is_initialized():
        return values
    values_by_rank: list[list[Value]] = [[] for _ in range(dist.get_world_size())]
    dist.all_gather_object(values_by_rank, values)
    return [value for rank_values in values_by_rank for value in rank_values]
