"""The callbacks synchronize only when they log, evaluate or save, and the ranks still agree on when to save."""

import signal
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from bertmill.distributed.collectives import AsyncAllReduce
from bertmill.training.callbacks import OptimizerStepCallback
from support.processes import run_cli_forked
from support.rank_hooks import (
    diverge_during_write,
    script_losses_and_expire_timer,
    signal_rank_one_after_rank_zero_has_advanced,
)

TWO_RANK_OVERRIDES = ["train.devices=2", "strategy=ddp", "train.keep_checkpoints=9"]


def list_checkpoint_names(run):
    return sorted(path.name for path in run.directory.glob("checkpoints/*"))


def test_callbacks_read_from_device_once_per_logged_step(make_pipeline, monkeypatch):
    read_counts = Counter()
    on_train_batch_end = OptimizerStepCallback.on_train_batch_end

    class CountReads(TorchFunctionMode):
        def __init__(self, step):
            self.step = step

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "__bool__", "__float__", "__int__"):
                read_counts[self.step] += 1
            return function(*args, **kwargs or {})

    def count_reads(callback, *arguments):
        with CountReads(callback.module.state.step):
            on_train_batch_end(callback, *arguments)

    monkeypatch.setattr(OptimizerStepCallback, "on_train_batch_end", count_reads)
    make_pipeline("train.steps=7", "train.log_every=3").pretrain()
    # The last step also evaluates and saves.
    del read_counts[7]
    assert read_counts == {3: 1, 6: 1}


def test_ranks_stop_one_step_after_signal_without_waiting_for_each_other(make_pipeline, tiny_overrides, tmp_path):
    before = partial(signal_rank_one_after_rank_zero_has_advanced, tmp_path / "marker")
    result = run_cli_forked("pretrain", *tiny_overrides, *TWO_RANK_OVERRIDES, before=before, check=False)
    assert result.returncode == 128 + signal.SIGUSR1, result.stderr
    assert list_checkpoint_names(make_pipeline().run) == ["step-00000004"]


def test_ranks_save_best_step_exactly_and_overdue_checkpoint_once(make_pipeline, tiny_overrides):
    overrides = [*tiny_overrides, *TWO_RANK_OVERRIDES, "train.eval_every=3"]
    run_cli_forked("pretrain", *overrides, before=script_losses_and_expire_timer)
    assert list_checkpoint_names(make_pipeline().run) == ["step-00000003", "step-00000008", "step-00000012"]


def test_diverged_ranks_wait_for_write_of_rank_zero(make_pipeline, tiny_overrides, tmp_path):
    overrides = [*tiny_overrides, *TWO_RANK_OVERRIDES, "train.checkpoint_every=4"]
    before = partial(diverge_during_write, tmp_path / "marker")
    result = run_cli_forked("pretrain", *overrides, before=before, check=False)
    assert result.returncode == 1
    assert f"step 6. The last good checkpoint is {make_pipeline().run.get_checkpoint_directory(4)}." in result.stderr
    assert list_checkpoint_names(make_pipeline().run) == ["step-00000004"]


@pytest.mark.gpu
def test_async_all_reduce_max_on_gpu_does_not_synchronize():
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        values = [15, 0]
        reduction = AsyncAllReduce(lambda: values, torch.distributed.ReduceOp.MAX, device)
        torch.cuda.set_sync_debug_mode("error")
        reduction.start()
        torch.cuda.set_sync_debug_mode("default")
        values = [0, 1]
        assert reduction.wait() == [15, 0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
        dist.destroy_process_group()
