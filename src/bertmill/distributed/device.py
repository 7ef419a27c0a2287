"""Selects the device, distributed strategy and mixed precision for this machine, and whether to compile and capture."""

import logging
import os
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch

from bertmill.config.schema import TrainConfig
from bertmill.distributed.gpu_checks import has_gpu_per_task, validate_compute_capability, validate_cpu_fallback
from bertmill.runtime.errors import UserError
from bertmill.runtime.process import count_available_cores, disable_malloc_trim, is_process_owner
from bertmill.runtime.ranks import DistributedContext

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SINGLE_PROCESS_CONTEXT = DistributedContext()

# A shorter run does not amortize the compilation time.
_AUTO_COMPILE_MIN_HOURS = 0.25
_AUTO_COMPILE_MIN_STEPS = 5000


@dataclass(frozen=True)
class DeviceSetup:
    context: DistributedContext
    device: torch.device
    strategy: str  # One of single, ddp, zero1, zero2 and zero3.
    precision: str
    compile: bool
    allows_graphs: bool  # Whether a model that supports static shapes should use CUDA graphs.

    @classmethod
    def from_config(
        cls,
        train_config: TrainConfig,
        strategy: str = "auto",
        context: DistributedContext = _SINGLE_PROCESS_CONTEXT,
        allow_auto_compile: bool = True,
    ) -> Self:
        """Select this rank's device, and resolve each `auto` setting.

        If `allow_auto_compile` is false, only `train.compile=true` enables torch.compile.
        """
        device = _select_gpu(context) if torch.cuda.is_available() else _configure_cpu(context)
        if strategy == "auto":
            # ZeRO stage 1 reduces gradients once per step, and stages 2 and 3 do so for every micro-batch.
            strategy = "zero1" if context.world_size > 1 else "single"
        should_compile = train_config.compile is True
        if train_config.compile == "auto" and allow_auto_compile and device.type == "cuda" and strategy != "zero3":
            should_compile = _is_long_run(train_config)
        precision = _resolve_precision(train_config.precision, device)
        return cls(context, device, strategy, precision, should_compile, _allows_graphs(train_config, device))

    @classmethod
    def for_inference(cls, train_config: TrainConfig) -> Self:
        """Like `from_config`, but `precision=auto` means fp32 on a CPU, so that predictions match transformers."""
        device_setup = cls.from_config(train_config, allow_auto_compile=False)
        if train_config.precision == "auto" and device_setup.device.type == "cpu":
            return replace(device_setup, precision="fp32")
        return device_setup

    def __str__(self) -> str:
        if self.strategy == "single":
            return f"{self.precision} on {self.device.type}"
        return f"{self.precision} on {self.context.world_size} × {self.device.type} with {self.strategy}"

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    def autocast(self, cache_enabled: bool = True) -> AbstractContextManager:
        """Return the mixed-precision context. Weights and optimizer state stay in fp32 under every strategy."""
        return torch.autocast(self.device.type, self.dtype, self.precision != "fp32", cache_enabled)

    def set_seed(self, seed: int) -> None:
        """Seed only this device, because `torch.manual_seed` spends milliseconds on device types that are absent."""
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.cuda.manual_seed(seed)

    def measure_peak_flops(self) -> float:
        """Return this rank's peak matmul throughput in FLOP/s, the denominator of model FLOPs utilization (MFU)."""
        return _measure_peak_flops(self.device, self.dtype)


@cache
def _measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 512 if device.type == "cpu" else 4096
    matrix = torch.full((size, size), 0.5, dtype=dtype, device=device)
    durations: list[float] = []
    while len(durations) < 20 and sum(durations[1:]) < 0.2:
        start_time = time.perf_counter()
        # item() synchronizes with the device.
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)


def _select_gpu(context: DistributedContext) -> torch.device:
    gpu_count = torch.cuda.device_count()
    if context.local_world_size > gpu_count and not (gpu_count == 1 and has_gpu_per_task(context)):
        raise UserError(
            f"This node has {context.local_world_size} ranks, but only {gpu_count} visible GPUs. Lower train.devices."
        )
    device = torch.device("cuda", context.local_rank % gpu_count)
    validate_compute_capability(device)
    torch.cuda.set_device(device)
    return device


def _configure_cpu(context: DistributedContext) -> torch.device:
    validate_cpu_fallback()
    if "OMP_NUM_THREADS" not in os.environ:
        # torch's default thread count excludes hyperthreads.
        torch.set_num_threads(min(count_cores_per_rank(context), torch.get_num_threads()))
    if is_process_owner():
        disable_malloc_trim()
    return torch.device("cpu")


def count_cores_per_rank(context: DistributedContext) -> int:
    has_dedicated_cores = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) == context.world_size
    sharing_rank_count = 1 if has_dedicated_cores else context.local_world_size
    available_cores_per_rank = count_available_cores() // sharing_rank_count
    node_cores_per_rank = (os.cpu_count() or 1) // context.local_world_size
    return max(min(available_cores_per_rank, node_cores_per_rank), 1)


def _resolve_precision(requested_precision: str, device: torch.device) -> str:
    is_cuda = device.type == "cuda"
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False) if is_cuda else _has_fast_cpu_bf16()
    if requested_precision == "bf16" and is_cuda and not has_bf16:
        raise UserError("train.precision=bf16: this GPU does not support bf16. Set train.precision=fp16.")
    if requested_precision != "auto":
        return requested_precision
    if has_bf16:
        return "bf16"
    return "fp16" if is_cuda else "fp32"


def _has_fast_cpu_bf16() -> bool:
    """Return whether bf16 matmuls are faster than fp32 ones on this CPU.

    Without AMX, Intel's bf16 instructions have half the throughput of fp32. SSE4a identifies an AMD CPU.
    """
    capabilities = torch.cpu.get_capabilities()
    is_amd = capabilities.get("sse4a")
    return bool(capabilities.get("amx_bf16") or (is_amd and capabilities.get("avx512_bf16")))


def _allows_graphs(train_config: TrainConfig, device: torch.device) -> bool:
    return device.type == "cuda" and train_config.compile is not False


def _is_long_run(train_config: TrainConfig) -> bool:
    if train_config.hours:
        return train_config.hours >= _AUTO_COMPILE_MIN_HOURS
    return train_config.steps >= _AUTO_COMPILE_MIN_STEPS
