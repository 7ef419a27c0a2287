"""Tests DeepSpeedEngine on a few small parameters. Each check runs in new processes: DeepSpeed has global state."""

import pytest
import torch

import support.processes  # noqa: F401  # It configures the fork server.
from bertmill.distributed.launcher import find_free_port
from support import zero_checks


def run_on_ranks(world_size, check, *arguments):
    # The fork server has imported DeepSpeed for the CPU.
    start_method = "spawn" if "cuda" in arguments else "forkserver"
    rank_arguments = (world_size, find_free_port(), check, *arguments)
    torch.multiprocessing.start_processes(zero_checks.run_check, rank_arguments, world_size, start_method=start_method)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_zero1_step_has_no_host_synchronization(device_type):
    run_on_ranks(1, zero_checks.check_no_synchronization, device_type)


@pytest.mark.parametrize(("world_size", "device_type"), [(3, "cpu"), pytest.param(1, "cuda", marks=pytest.mark.gpu)])
def test_zero1_matches_adamw_with_reordered_missing_and_non_finite_gradients(world_size, device_type):
    run_on_ranks(world_size, zero_checks.check_updates_match_adamw, device_type)


def test_zero1_reduces_buckets_during_last_backward_pass_only():
    run_on_ranks(1, zero_checks.check_reduction_overlaps_last_backward)


def test_zero1_rejects_second_gradient_in_one_backward_pass():
    run_on_ranks(1, zero_checks.check_second_gradient_is_rejected)


def test_deepspeed_process_group_has_collective_timeout():
    run_on_ranks(1, zero_checks.check_collective_timeout)


def test_deepspeed_setup_runs_no_compiler_probes():
    run_on_ranks(1, zero_checks.check_no_compiler_probes)
