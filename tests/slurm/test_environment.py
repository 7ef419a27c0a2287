"""Tests what a rank infers from the environment variables of SLURM, and from its GPUs."""

import pytest
import torch

from bertmill.config.schema import TrainConfig
from bertmill.distributed import gpu_checks
from bertmill.distributed.device import DeviceSetup
from bertmill.runtime.errors import UserError
from bertmill.runtime.ranks import DistributedContext


@pytest.fixture
def set_environment(monkeypatch):
    def set_environment(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_environment


@pytest.fixture
def mock_cuda(monkeypatch):
    def mock_cuda(is_available=True, gpu_count=1, capability=(7, 5)):
        return_values = {
            "is_available": is_available,
            "device_count": gpu_count,
            "get_arch_list": ["sm_75", "sm_90a", "sm_100"],
            "get_device_capability": capability,
            "get_device_name": "Tesla V100",
            "is_bf16_supported": False,
            "set_device": None,
        }
        for name, value in return_values.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)

    return mock_cuda


def select_device(**context_fields):
    return DeviceSetup.from_config(TrainConfig(compile=False), context=DistributedContext(**context_fields)).device


@pytest.mark.parametrize(
    ("variables", "expected_node_count"),
    [({}, 2), ({"LOCAL_WORLD_SIZE": 8}, 1), ({"LOCAL_WORLD_SIZE": 3}, 3)],
    ids=["enroot", "torchrun", "uneven"],
)
def test_node_count_falls_back_to_srun_step(set_environment, variables, expected_node_count):
    set_environment(SLURM_STEP_NUM_TASKS=8, SLURM_STEP_NUM_NODES=2, SLURM_PROCID=5, SLURM_LOCALID=1)
    set_environment(RANK=5, WORLD_SIZE=8, LOCAL_RANK=1, **variables)
    assert DistributedContext.from_environment() == DistributedContext(5, 8, 1, expected_node_count)


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_GPUS_PER_TASK": 1}, {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}, {"SLURM_GPUS_ON_NODE": 2}],
)
def test_srun_task_uses_its_only_visible_gpu(set_environment, mock_cuda, variables):
    mock_cuda()
    set_environment(SLURM_STEP_NUM_TASKS=2, **variables)
    assert select_device(rank=1, world_size=2, local_rank=1) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": 2, "SLURM_TRES_PER_TASK": "cpu=4", "SLURM_GPUS_ON_NODE": 1},
        {"SLURM_STEP_NUM_TASKS": 1, "SLURM_GPUS_PER_TASK": 1},
    ],
)
def test_ranks_that_share_one_gpu_are_rejected(set_environment, mock_cuda, variables):
    mock_cuda()
    set_environment(**variables)
    with pytest.raises(UserError, match="2 ranks, but only 1 visible"):
        select_device(rank=1, world_size=2, local_rank=1)


@pytest.mark.parametrize(
    ("module_description", "expected_version"),
    [
        ("x86_64 Kernel Module  535.104.05  Sat Aug 19 01:15:15 UTC 2023", "535.104.05"),
        ("Open Kernel Module for x86_64  570.86  Release Build", "570.86"),
        (None, "unknown"),
    ],
)
def test_old_driver_is_rejected_with_both_versions(
    mock_cuda, monkeypatch, tmp_path, module_description, expected_version
):
    mock_cuda(is_available=False, gpu_count=8)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(gpu_checks, "_DRIVER_DIRECTORY", tmp_path)
    if module_description:
        (tmp_path / "version").write_text(f"NVRM version: NVIDIA UNIX {module_description}\nGCC version: 12.2.0 \n")
    with pytest.raises(UserError, match=rf"driver version is {expected_version}\..*CUDA 13 \(version 580 or later"):
        select_device()


def test_cpu_build_is_rejected_only_in_job_with_gpus(set_environment, mock_cuda, monkeypatch, tmp_path):
    mock_cuda(is_available=False, gpu_count=0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(gpu_checks, "_DRIVER_DIRECTORY", tmp_path)
    assert select_device() == torch.device("cpu")
    set_environment(SLURM_GPUS_ON_NODE=2)
    with pytest.raises(UserError, match=r"allocated GPUs.*not a CUDA build"):
        select_device()


def test_gpu_without_kernels_is_rejected(mock_cuda):
    mock_cuda(capability=(7, 0))
    with pytest.raises(UserError, match=r"V100 has compute capability 7\.0.*requires 7\.5 or later"):
        select_device()
