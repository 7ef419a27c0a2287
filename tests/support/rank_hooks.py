"""Hooks for the `before` parameter of ForkedCommand that order the events of two ranks around a checkpoint."""

import signal

import torch
import torch.distributed as dist

from bertmill.distributed.collectives import AsyncAllReduce
from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.training import checkpoints
from bertmill.training.callbacks import MetricsCallback
from support.commands import wait_until


def _patch_step_end(hook):
    """Call `hook` with the rank and the MetricsCallback in each step, after the update and before the callbacks."""
    on_step_end = MetricsCallback.on_step_end

    def call_hook_first(callback, step):
        hook(dist.get_rank(), callback)
        on_step_end(callback, step)

    MetricsCallback.on_step_end = call_hook_first


def signal_rank_one_after_rank_zero_has_advanced(marker_path):
    """Delay rank 1's callbacks of step 3 until rank 0 has finished its own, and then send SIGUSR1 to rank 1."""
    start = AsyncAllReduce.start
    current_steps = []

    def start_and_mark(reduction):
        start(reduction)
        if dist.get_rank() == 0 and current_steps[-1:] == [3]:
            marker_path.touch()

    def wait_and_signal(rank, callback):
        current_steps.append(callback.module.state.step)
        if rank == 1 and current_steps[-1] == 3:
            wait_until(marker_path.exists, timeout=30)
            signal.raise_signal(signal.SIGUSR1)

    AsyncAllReduce.start = start_and_mark
    _patch_step_end(wait_and_signal)


def script_losses_and_expire_timer():
    """Give step 3 the best loss, and make the checkpoint timer of rank 1 expire in step 7."""
    losses = iter([3, 4, 4, 4])
    PretrainingWorkload.evaluate = lambda _: {"mlm_loss": next(losses)}

    def expire_timer(rank, callback):
        if rank == 1 and callback.module.state.step == 7:
            callback.module.trainer.callbacks[-1]._last_save_time -= 3600

    _patch_step_end(expire_timer)


def diverge_during_write(marker_path):
    """Make the loss of step 6 NaN, and block the write of step 4 until rank 1 waits for rank 0."""
    save_checkpoint = checkpoints.save_checkpoint
    broadcast_object_list = dist.broadcast_object_list

    def save_when_marked(*arguments):
        wait_until(marker_path.exists, timeout=30)
        save_checkpoint(*arguments)

    def mark_and_broadcast(objects):
        marker_path.touch()
        broadcast_object_list(objects)

    def corrupt_weights(rank, callback):
        if callback.module.state.step == 5:
            next(callback.module.model.parameters()).detach().fill_(torch.nan)
            dist.broadcast_object_list = mark_and_broadcast

    checkpoints.save_checkpoint = save_when_marked
    _patch_step_end(corrupt_weights)
