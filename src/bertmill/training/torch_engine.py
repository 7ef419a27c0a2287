"""The engine for a single process and for DistributedDataParallel (DDP). deepspeed_engine.py has the one for ZeRO.

An engine implements what differs between strategies: the backward pass, the optimizer step, and access to the weights
and the optimizer state.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from bertmill.distributed.cluster_environment import ExternalClusterEnvironment
from bertmill.distributed.device import DeviceSetup

OPTIMIZER_STATE_KEYS = ("exp_avg", "exp_avg_sq")


class _HostInputsDDPStrategy(DDPStrategy):
    def determine_ddp_device_ids(self) -> None:
        """With device ids, DDP would move each batch to the GPU, but a CUDA graph's inputs are padded on the host."""


class TorchEngine:
    def __init__(self, device_setup: DeviceSetup, clip_norm: float) -> None:
        self._clip_norm = clip_norm or torch.inf
        self.strategy: Strategy = SingleDeviceStrategy(device_setup.device)
        if device_setup.strategy == "ddp":
            self.strategy = _HostInputsDDPStrategy(
                parallel_devices=[device_setup.device] * device_setup.context.local_world_size,
                cluster_environment=ExternalClusterEnvironment(device_setup.context),
                broadcast_buffers=False,
            )

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.strategy.optimizers[0]

    def backward(self, loss: Tensor, loss_scale: float, is_last_micro_batch: bool) -> None:
        """Accumulate the gradients of `loss * loss_scale`. After the last micro-batch, they are averaged over ranks."""
        sync_context: AbstractContextManager = nullcontext()
        if isinstance(self.strategy, DDPStrategy) and not is_last_micro_batch:
            # Gradient accumulation runs under DDP's no_sync, so each step has one all-reduce.
            sync_context = self.strategy.block_backward_sync()
        with sync_context:
            self.strategy.backward(loss * loss_scale, None)

    def step_optimizer(self, loss_scale: float) -> Tensor:
        """Unscale and clip the gradients, update the weights, and return the gradient norm before clipping.

        If `loss_scale` is not 1, the update is skipped when the norm is not finite.
        """
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        if loss_scale != 1:
            torch._foreach_div_([parameter.grad for parameter in parameters], loss_scale)
        grad_norm = nn.utils.clip_grad_norm_(parameters, self._clip_norm, foreach=True)
        if loss_scale == 1 or grad_norm.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return grad_norm

    def gather_tensor(self, parameter: Tensor, state_key: str | None) -> Tensor:
        """Return the unsharded optimizer state `state_key` of `parameter`, or its value if `state_key` is None.

        This is a collective: all ranks must call it together.
        """
        if state_key:
            return self.optimizer.state[parameter][state_key]
        return parameter.detach()

    def load_optimizer_state(self, optimizer_state: dict[nn.Parameter, dict[str, Tensor]], update_count: int) -> None:
        """Set Adam's step to `update_count`, and its moments to `optimizer_state`. Missing moments are zero."""
        for parameter, saved_state in optimizer_state.items():
            state = create_adam_state(parameter, update_count)
            for state_key, value in saved_state.items():
                state[state_key].copy_(value)
            self.optimizer.state[parameter] = state

    def teardown(self) -> None:
        """Release any references that would keep the weights and optimizer state in memory after training."""


def create_adam_state(parameter: Tensor, update_count: int) -> dict[str, Tensor]:
    """Return Adam's state for `parameter` after `update_count` updates, with both moments set to zero."""
    state = {"step": torch.tensor(float(update_count), device=parameter.device)}
    for state_key in OPTIMIZER_STATE_KEYS:
        state[state_key] = torch.zeros_like(parameter)
    return state
