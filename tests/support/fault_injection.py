"""Hooks for the `before` parameter of ForkedCommand. Each one patches the new process before the command starts."""

import itertools
import multiprocessing
import os
import resource
import signal
import sys
from importlib import import_module
from types import SimpleNamespace

from bertmill.distributed import launcher
from bertmill.pretrain import time_budget
from bertmill.training import loader
from bertmill.training.callbacks import CheckpointCallback
from bertmill.training.optimizers import LossScaler


def set_overflowing_loss_scale():
    LossScaler.__init__.__defaults__ = (2.0**26, 0)


def use_spawn_start_method():
    launcher.START_METHOD = "spawn"


def spawn_with_file_size_limit():
    use_spawn_start_method()
    limit_file_size(50_000)


def limit_file_size(max_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))


def inject_signal_after(module_name, function_name, signal_number):
    """Send `signal_number` to the command's process group when the first call to `function_name` returns."""
    module = import_module(module_name)
    original_function = getattr(module, function_name)
    process_group_id = os.getpgrp()
    first_call_semaphore = multiprocessing.get_context("fork").Semaphore()

    def call_and_signal(*args, **kwargs):
        result = original_function(*args, **kwargs)
        if first_call_semaphore.acquire(block=False):
            os.killpg(process_group_id, signal_number)
        return result

    setattr(module, function_name, call_and_signal)


def enable_prefetch_worker():
    """Use the DataLoader worker process that only GPU runs normally have."""
    loader._compute_worker_count = lambda _device_setup: 1


def skew_rank_clocks():
    """Replace the clock of the time budget with one that runs at a different speed on each rank."""
    seconds_per_call = 100 + 50 * int(os.environ["RANK"])
    time_budget.time = SimpleNamespace(perf_counter=itertools.count(0, seconds_per_call).__next__)


def kill_after_step(step):
    """Kill the process group of rank 0 with SIGKILL once the checkpoints up to `step` are written."""
    on_step_end = CheckpointCallback.on_step_end

    def end_step_and_kill(callback, current_step):
        on_step_end(callback, current_step)
        if current_step == step and callback.is_global_zero:
            callback.writer.wait()
            os.killpg(0, signal.SIGKILL)

    CheckpointCallback.on_step_end = end_step_and_kill


def set_executable(path):
    """Make the command start the program at `path` wherever it would start Python."""
    sys.executable = path
