"""Checks that torch can use the NVIDIA driver and the GPUs of this machine."""

import os
import re
from pathlib import Path

import torch

from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext

_DRIVER_DIRECTORY = Path("/proc/driver/nvidia")
# From NVIDIA's table of minor version compatibility, by the major version of CUDA.
_MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}


def validate_cpu_fallback() -> None:
    """Raise UserError if this process has GPUs although CUDA is unavailable."""
    # device_count() queries NVML, which also works with a driver that is too old for torch's CUDA runtime.
    if gpu_count := torch.cuda.device_count():
        raise UserError(
            f"torch cannot initialize CUDA, although the visible GPU count is {gpu_count}. {_describe_driver()} "
            "Upgrade the driver, or install a torch build for the CUDA version that nvidia-smi shows. "
            "To use the CPU, set the environment variable CUDA_VISIBLE_DEVICES to an empty string."
        )
    if int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) and _DRIVER_DIRECTORY.exists():
        raise UserError(
            f"This job was allocated GPUs, but torch cannot use them. {_describe_driver()} "
            "Check that any container exposes the GPUs. To train on CPUs, set cluster=cpu."
        )


def validate_compute_capability(device: torch.device) -> None:
    """Raise UserError if `device` is older than every architecture for which torch has kernels."""
    capabilities = [int(digits) for digits in re.findall(r"(?:sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if not capabilities:
        return
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < min(capabilities):
        raise UserError(
            f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, but torch "
            f"{torch.__version__} requires {min(capabilities) / 10:.1f} or later. Use a newer GPU, or install a torch "
            f"build that supports sm_{major}{minor}."
        )


def has_gpu_per_task(context: DistributedContext) -> bool:
    """Return whether each rank in `context` is an srun task with its own GPU, which the other tasks may not see."""
    environment = os.environ
    if int(environment.get("SLURM_STEP_NUM_TASKS", 0)) != context.world_size:
        return False
    # sbatch exports --gpus-per-task as the first variable before SLURM 23.11, and as the second from then on.
    if "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get("SLURM_TRES_PER_TASK", ""):
        return True
    # `srun --gpus-per-task` may set neither, and --gpu-bind does not.
    return int(environment.get("SLURM_GPUS_ON_NODE", 0)) >= context.local_world_size


def _describe_driver() -> str:
    """Return sentences that state the installed driver version, and the one that torch requires."""
    try:
        version_match = re.search(r"\s(\d+\.[\d.]+)\s", (_DRIVER_DIRECTORY / "version").read_text())
    except OSError:
        version_match = None
    installed = f"The NVIDIA driver version is {version_match[1] if version_match else 'unknown'}."
    if not torch.version.cuda:
        return f"{installed} torch {torch.__version__} is not a CUDA build."
    cuda_major = torch.version.cuda.partition(".")[0]
    min_version = _MIN_DRIVER_VERSIONS.get(cuda_major)
    version_hint = f" (version {min_version} or later)" if min_version else ""
    return f"{installed} torch {torch.__version__} requires a driver for CUDA {cuda_major}{version_hint}."
