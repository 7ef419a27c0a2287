"""A checkpoint is not pruned while a queued branch needs it."""

import os
import shutil

import pytest

from bertmill.config.loading import load_configs
from bertmill.runs import pins
from bertmill.runs.pins import Pin
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.runtime.slurm_client import JobState
from bertmill.slurm import submit as submit_module
from bertmill.training.checkpoints import prune_checkpoints

JOB_RECORD = {"id": "7", "name": "branch"}


@pytest.fixture
def pin(tmp_path):
    """The pin of step 1, in a run that also has step 2."""
    for step in (1, 2):
        Run(tmp_path / "parent").get_checkpoint_directory(step).mkdir(parents=True)
    return Pin(Run(tmp_path / "parent").get_checkpoint_directory(1), tmp_path / "branch")


def survives_pruning(pin):
    prune_checkpoints(Run(pin.checkpoint_directory.parents[1]), 1, ())
    assert pin.path.exists() == pin.checkpoint_directory.exists()
    return pin.checkpoint_directory.exists()


@pytest.mark.parametrize(
    ("job_state", "expected"),
    [
        (JobState("branch", "PENDING", ""), True),
        (JobState("branch", "CANCELLED", ""), False),
        (JobState("unrelated", "RUNNING", ""), False),
        (None, False),
    ],
)
def test_pin_lasts_as_long_as_its_job(pin, monkeypatch, job_state, expected):
    monkeypatch.setattr(pins, "get_job_state", lambda *_: job_state)
    pin.write(JOB_RECORD)
    assert survives_pruning(pin) == expected


def test_pin_without_squeue_lasts_until_branch_has_checkpoint(pin, monkeypatch):
    monkeypatch.setenv("PATH", "")
    pin.write(JOB_RECORD)
    assert survives_pruning(pin)
    Run(pin.consumer_directory).get_checkpoint_directory(1).mkdir(parents=True)
    assert not survives_pruning(pin)


def test_pin_without_job_expires(pin):
    pin.write()
    assert survives_pruning(pin)
    os.utime(pin.path, (0, 0))
    assert not survives_pruning(pin)


def test_submit_pins_branch_point_from_another_workdir_unless_sbatch_fails(
    make_pipeline, tiny_overrides, tmp_path, monkeypatch
):
    parent = Run(make_pipeline("train.steps=4", "train.checkpoint_every=2").pretrain())
    branch_overrides = [f"train.branch_from={parent.directory}/checkpoints/step-2", f"workdir={tmp_path}/other"]
    configs = load_configs([*tiny_overrides, *branch_overrides])
    pin = Pin(parent.get_checkpoint_directory(2), configs[0].run_directory)
    # No job id may be looked up on this machine's cluster.
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="sbatch is not on the PATH"):
        submit_module.submit(configs, dry_run=False)
    assert not pin.path.exists()

    shutil.rmtree(tmp_path / "other")
    monkeypatch.setattr(submit_module, "run_slurm_command", lambda *_, **__: "7")
    submit_module.submit(configs, dry_run=False)
    os.utime(pin.path, (0, 0))
    assert survives_pruning(pin)
