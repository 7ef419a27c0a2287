"""Orthogonalizes Muon's update under ZeRO, where each rank holds one flat shard of it. Each step has one all-gather."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bertmill.training.muon import MuonAdamW, orthogonalize_


def install_sharded_muon(zero_optimizer: Any, zero_stage: int) -> None:
    """Adapt the optimizer that `zero_optimizer` wraps to its shards, if it is Muon."""
    muon = zero_optimizer.optimizer
    if isinstance(muon, MuonAdamW):
        function = _orthogonalize_slices if zero_stage == 3 else _orthogonalize_range
        muon.orthogonalize_updates = partial(function, zero_optimizer, muon)


def _orthogonalize_range(zero_optimizer: Any, muon: MuonAdamW, updates: Sequence[Tensor]) -> None:
    """In stages 1 and 2, a shard is a range of the concatenated parameters. A rank needs only those within it."""
    [shard] = updates
    rank = zero_optimizer.dp_process_group.rank()
    shards = _gather_shards(shard, zero_optimizer.dp_process_group)
    parameters = zero_optimizer.round_robin_bit16_groups[0]
    stacks = []
    for parameter, start in zip(parameters, zero_optimizer.round_robin_bit16_offsets[0], strict=True):
        shape = muon.matrix_shapes[parameter]
        stop = start + math.prod(shape)
        if start < (rank + 1) * len(shard) and stop > rank * len(shard):
            stacks.append(shards.view(-1)[start:stop].view(shape))
    orthogonalize_(stacks, muon.matmul_dtype)
    shard.copy_(shards[rank])


def _orthogonalize_slices(zero_optimizer: Any, muon: MuonAdamW, updates: Sequence[Tensor]) -> None:
    """In stage 3, a shard has a slice of every parameter, each padded to a multiple of the world size."""
    [shard] = updates
    parameters = zero_optimizer.fp16_groups[0]
    if len(parameters) != len(muon.matrix_shapes):
        raise RuntimeError("ZeRO-3 has divided Muon's parameters into several subgroups, which is not supported.")
    shards = _gather_shards(shard, zero_optimizer.dp_process_group)
    padded_updates = [
        slices.clone(memory_format=torch.contiguous_format)
        for slices in shards.split([parameter.partition_numel() for parameter in parameters], dim=1)
    ]
    shapes = [muon.matrix_shapes[parameter] for parameter in parameters]
    stacks = [
        update.view(-1)[: math.prod(shape)].view(shape) for update, shape in zip(padded_updates, shapes, strict=True)
    ]
    orthogonalize_(stacks, muon.matmul_dtype)
    torch.cat([update[zero_optimizer.dp_process_group.rank()] for update in padded_updates], out=shard)


def _gather_shards(shard: Tensor, process_group: Any) -> Tensor:
    """Return [ranks, elements]."""
    shards = shard.new_empty(process_group.size(), len(shard))
    torch.distributed.all_gather(list(shards), shard, group=process_group)
    return shards
