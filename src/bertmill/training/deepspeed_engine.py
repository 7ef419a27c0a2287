"""The engine for DeepSpeed ZeRO stages 1 to 3, on GPUs and CPUs. TorchEngine documents the interface."""

import logging
from typing import Any

import deepspeed
import torch
from deepspeed import utils as deepspeed_utils
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from torch import Tensor, nn

from bertmill.distributed.cluster_environment import ExternalClusterEnvironment
from bertmill.distributed.device import DeviceSetup
from bertmill.runtime.process import is_process_owner
from bertmill.training.deepspeed_patches import Stage1Patch, import_muon_uncompiled, override_attribute
from bertmill.training.sharded_muon import install_sharded_muon
from bertmill.training.torch_engine import create_adam_state

_REDUCE_BUCKET_SIZE = 25_000_000  # In elements.


class _ZeroStrategy(DeepSpeedStrategy):
    def setup_environment(self) -> None:
        # DeepSpeedStrategy.setup_environment raises an error on a CPU.
        DDPStrategy.setup_environment(self)

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        # DeepSpeed would run compiler probes to fill this table, and then build an operator that only inference uses.
        deepspeed.ops.__compatible_ops__ = {}
        # DeepSpeed would clone the default process group, without its timeout.
        override_attribute(deepspeed_utils.groups, "_WORLD_GROUP", torch.distributed.group.WORLD)
        deepspeed.init_distributed(torch.distributed.get_backend())

    def init_deepspeed(self) -> None:
        super().init_deepspeed()
        zero_stage = self.deepspeed_engine.zero_optimization_stage()
        install_sharded_muon(self.deepspeed_engine.optimizer, zero_stage)
        if zero_stage == 1:
            Stage1Patch(self.deepspeed_engine.optimizer).install()


class DeepSpeedEngine:
    def __init__(self, device_setup: DeviceSetup, clip_norm: float) -> None:
        deepspeed_utils.logger.setLevel(logging.ERROR)
        if is_process_owner():
            import_muon_uncompiled()
        self._zero_stage = int(device_setup.strategy.removeprefix("zero"))
        self._context = device_setup.context
        is_cuda = device_setup.device.type == "cuda"
        device = device_setup.device if is_cuda else torch.device("cpu", 0)
        # There is no fp16 or bf16 section, because DeepSpeed would also cast the weights. The step uses autocast.
        deepspeed_config: dict[str, Any] = {
            # DeepSpeed uses the batch size only for its own statistics.
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": clip_norm,
            "zero_allow_untested_optimizer": True,
            # This timer synchronizes with the device twice for each micro-batch.
            "timers": {"throughput": {"enabled": False}},
            "zero_optimization": {
                "stage": self._zero_stage,
                "overlap_comm": is_cuda,
                "reduce_bucket_size": _REDUCE_BUCKET_SIZE,
                "stage3_param_persistence_threshold": 10_000,
            },
        }
        if self._zero_stage == 1:
            # With these two options DeepSpeed all-reduces a bucket in place, and does not copy or divide it.
            deepspeed_config["gradient_allreduce_op"] = "sum"
            deepspeed_config["zero_optimization"]["reduce_scatter"] = False
            # The parameters are views of a flat buffer. Vectorized GPU kernels require 16-byte alignment.
            deepspeed_config["zero_optimization"]["parameter_alignment"] = True
        self.strategy = _ZeroStrategy(
            parallel_devices=[device] * self._context.local_world_size,
            cluster_environment=ExternalClusterEnvironment(self._context),
            logging_level=logging.ERROR,
            config=deepspeed_config,
        )

    @property
    def _engine(self) -> Any:
        return self.strategy.model

    @property
    def optimizer(self) -> Any:
        return self._engine.optimizer

    def backward(self, loss: Tensor, loss_scale: float, is_last_micro_batch: bool) -> None:
        self.optimizer.override_loss_scale(loss_scale)
        self._engine.set_gradient_accumulation_boundary(is_last_micro_batch)
        self._engine.backward(loss, scale_wrt_gas=False)
        if not is_last_micro_batch:
            # Before the gradient accumulation boundary, step() only counts the micro-batch.
            self._engine.step()

    def step_optimizer(self, loss_scale: float) -> Tensor:
        """Update the weights. At any precision, a non-finite gradient is skipped and its norm is not finite."""
        self._engine.step()
        return torch.as_tensor(self._engine.get_global_grad_norm(), device=self.strategy.root_device)

    def gather_tensor(self, parameter: Tensor, state_key: str | None) -> Tensor:
        if state_key:
            return deepspeed_utils.safe_get_full_optimizer_state(parameter, state_key)
        return deepspeed_utils.safe_get_full_fp32_param(parameter)

    def load_optimizer_state(self, optimizer_state: dict[nn.Parameter, dict[str, Tensor]], update_count: int) -> None:
        zero_optimizer = self.optimizer
        if self._zero_stage == 3:
            shards = zero_optimizer.fp32_partitioned_groups_flat
        else:
            shards = zero_optimizer.single_partition_of_fp32_groups
        # If the first update created the state, DeepSpeed would link its getters and setters to the first group only.
        for shard in shards:
            zero_optimizer.optimizer.state[shard] = create_adam_state(shard, update_count)
        if self._zero_stage < 3:
            zero_optimizer._lazy_init_hp_params_optimizer_state()
        for parameter, saved_state in optimizer_state.items():
            for state_key, value in saved_state.items():
                self._set_optimizer_state(parameter, state_key, value)

    def _set_optimizer_state(self, parameter: Tensor, state_key: str, value: Tensor) -> None:
        if self._zero_stage < 3:
            deepspeed_utils.safe_set_full_optimizer_state(parameter, value, state_key)
            return
        # In stage 3, safe_set_full_optimizer_state fails unless the world size divides the number of elements.
        world_size = self._context.world_size
        padded_value = nn.functional.pad(value.flatten(), (0, -value.numel() % world_size))
        local_shard = padded_value.chunk(world_size)[self._context.rank]
        deepspeed_utils.safe_set_local_optimizer_state(parameter, local_shard, state_key)

    def teardown(self) -> None:
        self._engine.destroy()
