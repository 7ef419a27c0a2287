"""Every override of DeepSpeed's methods. They make ZeRO stage 1 run without a host synchronization.

DeepSpeed has no option for this. It synchronizes after the backward pass and for each check of the gradient norm, and
it launches several kernels for each parameter. It still partitions the weights, reduces the gradients and all-gathers
the weights; this module gives it the gradients in flat buffers, and computes the update of each shard.
"""

from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import deepspeed
import torch
from deepspeed.runtime import compiler
from torch import Tensor, nn

# On a CPU, the fp32 norm of a much longer vector is inaccurate.
_NORM_CHUNK_SIZE = 2**20
_CLIP_EPSILON = 1e-6  # As in torch's clip_grad_norm_.


@dataclass
class _GradientBucket:
    """Consecutive parameters whose gradients are reduced by one collective."""

    parameters: list[nn.Parameter]
    gradients: list[Tensor]  # A view of `flat_gradient` for each of `parameters`.
    flat_gradient: Tensor
    ready_parameters: set[nn.Parameter] = field(default_factory=set)

    @property
    def is_ready(self) -> bool:
        return len(self.ready_parameters) == len(self.parameters)

    @torch.no_grad()
    def collect_gradients(self, accumulate: bool) -> None:
        """Move each `parameter.grad` into `flat_gradient`, adding to its contents if `accumulate` is true."""
        new_gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in self.parameters
        ]
        if accumulate:
            torch._foreach_add_(self.gradients, new_gradients)
        else:
            torch._foreach_copy_(self.gradients, new_gradients)
        for parameter in self.parameters:
            parameter.grad = None


class Stage1Patch:
    """Replaces the gradient bucketing and the update of a DeepSpeedZeroOptimizer at stage 1.

    The gradients of each parameter group are accumulated in one buffer with the layout of DeepSpeed's flat weights, so
    buckets and gradient shards are both views. The optimizer must wrap fused AdamW, and be configured to sum
    the gradients with `reduce_scatter` disabled.
    """

    def __init__(self, zero_optimizer: Any) -> None:
        self._zero_optimizer = zero_optimizer
        process_group = zero_optimizer.dp_process_group
        self._world_size = process_group.size()
        # All ranks reduce the buckets in this order, even if their backward passes reach the parameters in another.
        self._buckets: list[_GradientBucket] = []
        self._norm_chunks: list[Tensor] = []
        for group_index, weight_shard in enumerate(zero_optimizer.single_partition_of_fp32_groups):
            flat_gradient = torch.zeros_like(zero_optimizer.bit16_groups_flat[group_index])
            self._buckets += _build_buckets(
                zero_optimizer.round_robin_bit16_groups[group_index],
                zero_optimizer.round_robin_bit16_offsets[group_index],
                flat_gradient,
                zero_optimizer.reduce_bucket_size,
            )
            weight_shard.grad = flat_gradient.chunk(self._world_size)[process_group.rank()]
            self._norm_chunks += weight_shard.grad.split(_NORM_CHUNK_SIZE)
        self._bucket_by_parameter = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters}
        self._next_bucket_index = 0
        self._is_accumulating = False

    def install(self) -> None:
        override_attribute(self._zero_optimizer, "process_gradients", self._mark_gradient_ready)
        # DeepSpeed's hooks would inspect every parameter's autograd node, which its engine's `backward` does not need.
        override_attribute(self._zero_optimizer, "should_refresh_expected_hook_count", lambda: False)
        # DeepSpeed calls reduce_gradients only for the last micro-batch, and then backward_epilogue for every one.
        override_attribute(self._zero_optimizer, "reduce_gradients", lambda pipeline_parallel: None)
        override_attribute(self._zero_optimizer, "backward_epilogue", self._finish_backward)
        override_attribute(self._zero_optimizer, "step", self._update_weights)

    def _mark_gradient_ready(self, parameter: nn.Parameter, _group_index: int) -> None:
        bucket = self._bucket_by_parameter[parameter]
        if parameter in bucket.ready_parameters:
            raise RuntimeError(
                f"The parameter {self._zero_optimizer.param_names[parameter]} received two gradients in one backward "
                "pass, which strategy=zero1 does not support."
            )
        bucket.ready_parameters.add(parameter)
        while self._next_bucket_index < len(self._buckets) and self._buckets[self._next_bucket_index].is_ready:
            self._flush_next_bucket()

    def _flush_next_bucket(self) -> None:
        bucket = self._buckets[self._next_bucket_index]
        self._next_bucket_index += 1
        bucket.collect_gradients(self._is_accumulating)
        if self._zero_optimizer.is_gradient_accumulation_boundary():
            # This is an in-place all-reduce. On a GPU it runs on reduction_stream, and overlaps the backward pass.
            self._zero_optimizer.average_tensor(bucket.flat_gradient, torch.float32)

    def _finish_backward(self) -> None:
        # Buckets remain only if the backward pass did not reach every parameter.
        while self._next_bucket_index < len(self._buckets):
            self._flush_next_bucket()
        self._next_bucket_index = 0
        for bucket in self._buckets:
            bucket.ready_parameters.clear()
        self._is_accumulating = True

    @torch.no_grad()
    def _update_weights(self) -> None:
        """Unscale and clip the gradients, and update the weights unless the gradient norm is not finite."""
        zero_optimizer = self._zero_optimizer
        if zero_optimizer.overlap_comm:
            torch.cuda.current_stream().wait_stream(zero_optimizer.reduction_stream)
        # The buffers hold the sum over the ranks of the scaled gradients.
        gradient_scale = zero_optimizer.loss_scale * self._world_size
        squared_norm = torch.stack(torch._foreach_norm(self._norm_chunks)).square().sum()
        deepspeed.comm.all_reduce(squared_norm, group=zero_optimizer.dp_process_group)
        grad_norm = squared_norm.sqrt() / gradient_scale
        clip_divisor = ((grad_norm + _CLIP_EPSILON) / (zero_optimizer.clip_grad or torch.inf)).clamp(min=1)

        # Fused AdamW reads these attributes on the device, as it does for torch's GradScaler.
        adamw = zero_optimizer.optimizer
        adamw.grad_scale = gradient_scale * clip_divisor
        adamw.found_inf = grad_norm.isfinite().logical_not().float()
        adamw.step()
        # This copies the shards into the flat weights, and all-gathers those in place.
        zero_optimizer.update_lp_params()
        zero_optimizer._global_grad_norm = grad_norm
        self._is_accumulating = False


def _build_buckets(
    parameters: list[nn.Parameter], offsets: list[int], flat_gradient: Tensor, bucket_size: int
) -> list[_GradientBucket]:
    """Divide `flat_gradient` into buckets of one parameter or at most `bucket_size` elements, in backward order."""
    gradients = [
        flat_gradient.narrow(0, offset, parameter.numel()).view_as(parameter)
        for parameter, offset in zip(parameters, offsets, strict=True)
    ]
    buckets = []
    end_index = len(parameters)
    end_offset = len(flat_gradient)
    for index in reversed(range(len(parameters))):
        if index == 0 or end_offset - offsets[index - 1] > bucket_size:
            bucket_gradient = flat_gradient[offsets[index] : end_offset]
            buckets.append(_GradientBucket(parameters[index:end_index], gradients[index:end_index], bucket_gradient))
            end_index = index
            end_offset = offsets[index]
    return buckets


def import_muon_uncompiled() -> None:
    """Import DeepSpeed's Muon without `torch.compile`, whose decorator imports Inductor, which takes seconds.

    ZeRO imports that module to check the class of its optimizer. bertmill has its own Muon, and never calls this one.
    """
    get_decorator = compiler.compile
    override_attribute(compiler, "compile", lambda: compiler.dummy_decorator)
    try:
        import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    finally:
        compiler.compile = get_decorator


def override_attribute(owner: Any, name: str, value: Any) -> None:
    """Set an attribute of DeepSpeed. A plain assignment would silently do nothing after an upstream rename."""
    if not hasattr(owner, name):
        raise RuntimeError(f"{owner!r} has no attribute {name} in DeepSpeed {deepspeed.__version__}.")
    setattr(owner, name, value)
