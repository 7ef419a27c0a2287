"""Checkpoints are written while training continues. The tests order the two threads with events, not with delays."""

import errno
import os
import shutil
import signal
import threading
import weakref
from functools import partial

import pytest
import torch

from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.runtime.process import own_process
from bertmill.training import checkpoints
from bertmill.training.background_writer import BackgroundWriter
from bertmill.training.callbacks import MetricsCallback
from bertmill.training.module import TrainingModule
from support.commands import wait_until

TIMEOUT_SECONDS = 30


def list_checkpoint_steps(run):
    return [int(directory.name.removeprefix("step-")) for directory in run.list_checkpoints()]


def is_writing():
    return any(thread.name == "checkpoint-writer" for thread in threading.enumerate())


def raise_error(error):
    raise error


@pytest.fixture
def step_hooks(monkeypatch):
    """A dict from a step to a function, which gets the module after the update and before the callbacks."""
    hooks = {}
    on_step_end = MetricsCallback.on_step_end

    def call_hook_first(callback, step):
        if step in hooks:
            hooks[step](callback.module)
        on_step_end(callback, step)

    monkeypatch.setattr(MetricsCallback, "on_step_end", call_hook_first)
    return hooks


@pytest.fixture
def slow_disk(monkeypatch):
    """Block each write until the training thread waits for it, so that a checkpoint is missing unless it does."""
    is_awaited = threading.Event()
    wait = BackgroundWriter.wait
    save_checkpoint = checkpoints.save_checkpoint

    def unblock_and_wait(writer):
        is_awaited.set()
        try:
            wait(writer)
        finally:
            is_awaited.clear()

    def save_when_awaited(*arguments):
        assert is_awaited.wait(TIMEOUT_SECONDS)
        save_checkpoint(*arguments)

    monkeypatch.setattr(BackgroundWriter, "wait", unblock_and_wait)
    monkeypatch.setattr(checkpoints, "save_checkpoint", save_when_awaited)


@pytest.fixture
def full_disk(monkeypatch):
    monkeypatch.setattr(checkpoints, "save_tensors", lambda *_: raise_error(OSError(errno.ENOSPC, "full")))


def test_training_continues_during_write_without_changing_snapshot(make_pipeline, slow_disk, step_hooks):
    pipeline = make_pipeline("train.checkpoint_every=4", "train.keep_checkpoints=3")
    expected_weights = {}
    expected_optimizer_state = {}
    saved_steps_at_step_7 = []

    def copy_state(module):
        for name, parameter in module.model.named_parameters():
            expected_weights[name] = parameter.detach().cpu().clone()
            for key in ("exp_avg", "exp_avg_sq"):
                expected_optimizer_state[f"{key}/{name}"] = module.engine.gather_tensor(parameter, key).cpu().clone()

    step_hooks[4] = copy_state
    step_hooks[7] = lambda _: saved_steps_at_step_7.append(list_checkpoint_steps(pipeline.run))
    pipeline.pretrain()
    assert saved_steps_at_step_7 == [[]]
    assert list_checkpoint_steps(pipeline.run) == [12, 8, 4]
    checkpoint = checkpoints.load_checkpoint(checkpoints.verify_checkpoint(pipeline.run.get_checkpoint_directory(4)))
    assert checkpoint.state["tally"]["step"] == 4
    torch.testing.assert_close(checkpoint.weights, expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(dict(checkpoint.optimizer_state), expected_optimizer_state, rtol=0, atol=0)


def test_snapshot_is_freed_by_training_thread_before_next_one(make_pipeline, monkeypatch, slow_disk):
    """On a GPU the snapshot is in pinned memory, and freeing that is a CUDA call."""
    events = []
    gather_checkpoint = TrainingModule.gather_checkpoint

    def gather_and_track(module):
        events.append("gathered")
        checkpoint = gather_checkpoint(module)
        tensor = next(iter(checkpoint.weights.values()))
        weakref.finalize(tensor, lambda: events.append(f"freed by {threading.current_thread().name}"))
        return checkpoint

    monkeypatch.setattr(TrainingModule, "gather_checkpoint", gather_and_track)
    make_pipeline("train.checkpoint_every=4").pretrain()
    assert events == 3 * ["gathered", f"freed by {threading.current_thread().name}"]


def test_write_error_ends_run_at_next_step(make_pipeline, full_disk, step_hooks):
    pipeline = make_pipeline("train.checkpoint_every=4", "train.log_every=1")
    step_hooks[5] = lambda _: wait_until(lambda: not is_writing())
    with pytest.raises(UserError, match=r"Step 4 was not saved; earlier checkpoints are intact.*Free some disk space"):
        pipeline.pretrain()
    assert pipeline.run.last_row["step"] == 5


def test_stop_signal_reports_write_error_instead_of_saved_step(make_pipeline, full_disk, step_hooks):
    step_hooks[3] = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    with own_process(), pytest.raises(UserError, match="Step 3 was not saved"):
        make_pipeline().pretrain()


def test_stop_signal_waits_for_both_writes(make_pipeline, slow_disk, step_hooks):
    pipeline = make_pipeline("train.checkpoint_every=4")
    step_hooks[5] = lambda _: os.kill(os.getpid(), signal.SIGTERM)
    with own_process(), pytest.raises(TrainingInterrupted, match="step 5"):
        pipeline.pretrain()
    assert list_checkpoint_steps(pipeline.run) == [5, 4]


@pytest.mark.parametrize("error_class", [ZeroDivisionError, KeyboardInterrupt])
def test_exception_waits_for_write(make_pipeline, slow_disk, step_hooks, error_class):
    pipeline = make_pipeline("train.checkpoint_every=4")
    step_hooks[6] = lambda _: raise_error(error_class)
    with pytest.raises(error_class):
        pipeline.pretrain()
    assert list_checkpoint_steps(pipeline.run) == [4]


def test_write_error_is_logged_and_does_not_replace_other_exception(capsys):
    with pytest.raises(ZeroDivisionError), BackgroundWriter() as writer:
        writer.start(partial(raise_error, UserError("Step 4 was not saved")))
        raise ZeroDivisionError
    assert "Step 4 was not saved" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("corrupted_step", "expected_step"), [(5, 6), (8, 8)], ids=["loss at logged step", "weights in snapshot"]
)
def test_divergence_names_checkpoint_that_was_being_written(
    make_pipeline, slow_disk, step_hooks, corrupted_step, expected_step
):
    pipeline = make_pipeline("train.checkpoint_every=4")
    step_hooks[corrupted_step] = lambda module: next(module.model.parameters()).detach().fill_(torch.nan)
    with pytest.raises(UserError, match=rf"before step {expected_step}\. The last good checkpoint is .*step-00000004"):
        pipeline.pretrain()
    assert [path.name for path in pipeline.run.directory.glob("checkpoints/*")] == ["step-00000004"]


def test_first_best_checkpoint_survives_slow_writes_and_resume(make_pipeline, monkeypatch, slow_disk):
    losses = iter([4, 3, 3, 3.5, 3, 3.2, 3, 3.2])
    monkeypatch.setattr(PretrainingWorkload, "evaluate", lambda _: {"mlm_loss": next(losses)})
    pipeline = make_pipeline("train.steps=6", "train.eval_every=1", "train.checkpoint_every=4")
    pipeline.pretrain()
    assert list_checkpoint_steps(pipeline.run) == [6, 4, 2]
    shutil.rmtree(pipeline.run.final_checkpoint)
    pipeline.pretrain()
    assert list_checkpoint_steps(pipeline.run) == [6, 4, 2]
