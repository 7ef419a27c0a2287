import shutil
import signal
from itertools import count
from types import SimpleNamespace

import pytest

from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pretrain import time_budget
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.runtime.process import own_process
from support.commands import assert_identical
from support.fault_injection import skew_rank_clocks
from support.processes import run_cli_on_ranks

SCHEDULE_OVERRIDES = ["objective.mask_rate=0.3", "objective.final_mask_rate=0.15", "train.eval_examples=20"]


@pytest.fixture
def base_overrides(tiny_overrides):
    """The overrides of a tiny run, without a step count."""
    return [*(override for override in tiny_overrides if "train.steps" not in override), *SCHEDULE_OVERRIDES]


def pretrain_run(*overrides):
    pipeline = Pipeline(load_configs(overrides)[0])
    pipeline.pretrain()
    return pipeline.run


def set_seconds_per_step(monkeypatch, seconds):
    """Advance the clock by `seconds` on every reading, and therefore on every step."""
    monkeypatch.setattr(time_budget, "time", SimpleNamespace(perf_counter=count(0, seconds).__next__))


def test_time_budget_is_converted_to_steps_once(base_overrides, make_pipeline, monkeypatch):
    set_seconds_per_step(monkeypatch, 120)
    overrides = [*base_overrides, "train.hours=1", "train.checkpoint_every=20"]
    run = pretrain_run(*overrides)
    # An hour has 30 steps, of which the calibration takes 5, and validation slightly more than 1.
    assert run.step_count == 23
    reference = make_pipeline(*SCHEDULE_OVERRIDES, "train.steps=23")
    reference.pretrain()
    assert_identical(run, reference.run)

    run.final_checkpoint.rename(run.directory / "lost")
    set_seconds_per_step(monkeypatch, 1)
    assert_identical(pretrain_run(*overrides), reference.run)
    for other_budget in ("train.hours=2", "train.steps=10000"):
        with pytest.raises(UserError, match=r"was started with train\.hours=1"):
            pretrain_run(*base_overrides, other_budget, f"name={run.directory.name}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["train.hours=0.1"], "for any step"), (["train.hours=1", "optim.warmup_steps=50"], "optim.warmup_steps=50")],
)
def test_insufficient_time_budget_is_rejected(base_overrides, monkeypatch, tmp_path, overrides, message):
    set_seconds_per_step(monkeypatch, 120)
    with pytest.raises(UserError, match=f"too short: at 120 s per step.*{message}"):
        pretrain_run(*base_overrides, *overrides)
    assert not list(tmp_path.glob("work/runs/*/run.json"))


def test_time_budget_conflicts_with_step_count(base_overrides):
    with pytest.raises(UserError, match=r"Remove train\.steps"):
        load_configs([*base_overrides, "train.hours=1", "train.steps=5"])


def test_signal_during_calibration_records_no_run(base_overrides, monkeypatch, tmp_path):
    ticks = count()

    def read_clock():
        tick = next(ticks)
        if tick == 2:
            signal.raise_signal(signal.SIGINT)
        return tick

    monkeypatch.setattr(time_budget, "time", SimpleNamespace(perf_counter=read_clock))
    with own_process(), pytest.raises(TrainingInterrupted, match="before the first step"):
        pretrain_run(*base_overrides, "train.hours=1")
    assert not list(tmp_path.glob("work/runs/*/run.json"))


def test_warmup_fraction_changes_run_name(base_overrides):
    overrides = [*base_overrides, "train.hours=1"]
    names = {load_configs([*overrides, f"model.default_warmup_share={fraction}"])[0].name for fraction in (0.1, 0.3)}
    assert len(names) == 2


def test_ranks_agree_on_step_count_despite_clock_skew(base_overrides):
    overrides = [*base_overrides, "examples.long_share=0.5", "examples.long_seq_len=64"]
    overrides += ["train.hours=1", "model=modern_mini"]
    runs_overrides = [[*overrides, f"strategy={strategy}", f"name={strategy}"] for strategy in ("ddp", "zero3")]
    self_timed_overrides = ["examples.long_share=0", "objective.final_mask_rate=null", "optim.schedule=wsd"]
    runs_overrides.append([*overrides, *self_timed_overrides, "strategy=zero1"])
    run_cli_on_ranks(2, [["pretrain", *run_overrides] for run_overrides in runs_overrides], before=skew_rank_clocks)
    for run_overrides in runs_overrides:
        run = Pipeline(load_configs(run_overrides)[0]).run
        assert run.is_finished
        assert run.read_metrics()[-1]["step"] == run.step_count


@pytest.mark.parametrize("schedule", ["wsd", "constant"])
def test_stable_phase_is_timed_across_restart(base_overrides, make_pipeline, monkeypatch, schedule):
    """The second part of the run is on hardware twice as fast, which a calibration could not have known."""
    settings = [f"optim.schedule={schedule}", "optim.warmup_steps=2", "objective.final_mask_rate=null"]
    settings += ["train.eval_every=100", "train.keep_every=10"]
    set_seconds_per_step(monkeypatch, 120)
    run = pretrain_run(*base_overrides, *settings, "train.hours=1")
    # An hour has 30 steps, and the last validation costs as much as one.
    assert run.step_count == 29
    for directory in run.list_checkpoints()[:-1]:
        shutil.rmtree(directory)

    set_seconds_per_step(monkeypatch, 60)
    pretrain_run(*base_overrides, *settings, "train.hours=1")
    assert run.step_count == 10 + 40 - 1
    reference = make_pipeline(*SCHEDULE_OVERRIDES, *settings, "train.steps=49")
    reference.pretrain()
    assert_identical(run, reference.run)


def test_branch_whose_decay_exceeds_time_budget_is_rejected(base_overrides, monkeypatch):
    settings = [*base_overrides, "objective.final_mask_rate=null"]
    trunk = pretrain_run(*settings, "optim.schedule=constant", "train.steps=20")
    settings += ["optim.schedule=wsd", f"train.branch_from={trunk.directory}", "train.hours=0.5"]
    set_seconds_per_step(monkeypatch, 120)
    with pytest.raises(UserError, match=r"too short: the decay.*decay_fraction to at most 0\.43"):
        pretrain_run(*settings, "optim.decay_fraction=0.5")
    assert pretrain_run(*settings).step_count == 20 + 15 - 1
