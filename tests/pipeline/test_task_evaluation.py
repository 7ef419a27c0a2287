"""`task.eval_every`. tests/slurm/test_cluster.py runs it on a cluster."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial

import pytest

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline import task_evaluation
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.run import read_results
from bertmill.runs.step_exports import list_checkpoint_steps
from bertmill.runs.task_scores import TaskScore, TaskScores
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.slurm.jobs import Job
from support.commands import assert_identical, wait_until
from support.fault_injection import set_executable
from support.processes import ForkedCommand, run_cli_on_ranks
from support.task_data import generate_prices, generate_reviews, write_table


@pytest.fixture
def task_overrides(tmp_path):
    return [f"task.train={write_table(tmp_path / 'reviews.csv', generate_reviews(40))}", "task.epochs=1"]


@pytest.fixture
def make_submitted_pipeline(make_pipeline, task_overrides, monkeypatch):
    """Return a function that pretrains as the job of `bertmill submit` does, and so leaves the evaluations pending."""

    def make_submitted_pipeline(*overrides):
        pipeline = make_pipeline(*task_overrides, "train.keep_checkpoints=1", *overrides)
        Job("7", "pretrain", "pretrain", "").write_record(pipeline.run.directory)
        with monkeypatch.context() as patch:
            patch.setenv("SLURM_JOB_ID", "7")
            pipeline.pretrain()
        return pipeline

    return make_submitted_pipeline


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def read_wandb_scores(run):
    """Return the W&B step and `task/step` of each score, with one list for each offline start."""
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", "task/step"]
    directories = sorted(run.directory.glob("wandb/offline-run-*"))
    assert {directory.name.split("-")[3] for directory in directories} == {run.record["id"]}
    results = [subprocess.run([*command, directory], capture_output=True, check=True) for directory in directories]
    return [[(row["_step"], row["task/step"]) for row in json.loads(result.stdout)["rows"]] for result in results]


def test_evaluation_changes_no_bit_of_pretraining_and_joins_its_wandb_run(make_pipeline, task_overrides):
    overrides = ["model.dropout=0.1", "train.keep_checkpoints=1"]
    pipeline = make_pipeline(*overrides, *task_overrides, "task.eval_every=7", "wandb.mode=offline")
    pipeline.pretrain()
    reference = make_pipeline(*overrides, "name=reference")
    reference.pretrain()
    assert_identical(pipeline.run, reference.run)
    [score] = TaskScores(pipeline.run).read()
    assert (score.step, score.error, score.metric) == (7, None, "macro_f1")
    assert read_wandb_scores(pipeline.run) == [[(8, 7)]]
    assert list_checkpoint_steps(pipeline.run) == [12]
    assert len(list(pipeline.run.directory.rglob("model.safetensors"))) == 1


@pytest.mark.slow
def test_evaluation_changes_no_bit_of_pretraining_on_two_zero_ranks(make_pipeline, tiny_overrides, task_overrides):
    command = ["pretrain", *tiny_overrides, "model.dropout=0.1", "strategy=zero2", "train.devices=2"]
    run_cli_on_ranks(2, [[*command, *task_overrides, "task.eval_every=7", "name=scored"], [*command, "name=reference"]])
    run = make_pipeline("name=scored").run
    assert_identical(run, make_pipeline("name=reference").run)
    assert [(score.step, score.error) for score in TaskScores(run).read()] == [(7, None)]


def test_crashed_evaluation_is_shown_and_does_not_stop_pretraining(
    make_pipeline, task_overrides, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "executable", str(write_script(tmp_path / "python", "kill -9 $$")))
    pipeline = make_pipeline(*task_overrides, "task.eval_every=6", "train.keep_checkpoints=1")
    pipeline.pretrain()
    assert pipeline.run.is_finished
    assert list_checkpoint_steps(pipeline.run) == [12]
    main(["status", f"workdir={tmp_path}/work"])
    stdout, stderr = capsys.readouterr()
    for output in (stdout, stderr):
        assert re.findall(r"step (\d+), the task evaluation failed: .* exit code -9", output) == ["6", "12"]


def test_stop_signal_ends_evaluation_and_keeps_its_checkpoint(make_pipeline, tiny_overrides, task_overrides, tmp_path):
    overrides = [*task_overrides, "task.eval_every=4", "train.keep_checkpoints=1"]
    scores = TaskScores(make_pipeline(*overrides).run)
    executable = str(write_script(tmp_path / "python", "echo $$; exec sleep 200"))
    with ForkedCommand(
        ["pretrain", *tiny_overrides, *overrides], before=partial(set_executable, executable)
    ) as command:
        process_id = int(wait_until(lambda: scores.log_path.exists() and scores.log_path.read_text()))
        os.kill(command.pid, signal.SIGTERM)
        assert "Stopped after saving" in command.wait().stderr
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)
    assert scores.list_pending_steps(4) == [4]


def test_late_scores_match_finetune_and_release_their_checkpoints(make_submitted_pipeline, tmp_path):
    # Unlike an accuracy, the metrics of a regression differ between any two models.
    task_overrides = ["task=regress", f"task.train={write_table(tmp_path / 'prices.csv', generate_prices(40))}"]
    task_overrides.append("task.epochs=1")
    pipeline = make_submitted_pipeline(*task_overrides, "task.eval_every=5", "wandb.mode=offline")
    run = pipeline.run
    assert list_checkpoint_steps(run) == [5, 10, 12]
    shutil.copytree(tmp_path / "work", tmp_path / "copy")
    # The name of an offline start has a resolution of one second.
    [offline_directory] = run.directory.glob("wandb/offline-run-*")
    offline_directory.rename(offline_directory.with_name(f"offline-run-0_0-{run.record['id']}"))
    scores = pipeline.evaluate()
    assert list_checkpoint_steps(run) == [12]
    assert pipeline.evaluate() == scores
    assert read_wandb_scores(run) == [[], [(23, 5), (24, 10)]]

    source = f"model.pretrained={tmp_path}/copy/runs/{run.directory.name}/checkpoints/step-10"
    overrides = [source, *task_overrides, f"workdir={tmp_path}/copy", "wandb.mode=disabled", "train.precision=fp32"]
    expected_metrics = read_results(Pipeline(load_configs(overrides)[0]).finetune())["metrics"]
    assert TaskScores(run).read()[1].metrics == expected_metrics
    assert scores["step-5/pearson"] != scores["step-10/pearson"] == expected_metrics["pearson"]


def test_interrupted_step_stays_pending_and_failed_steps_do_not_block_later_ones(
    make_submitted_pipeline, make_pipeline, task_overrides, monkeypatch
):
    pipeline = make_submitted_pipeline("task.eval_every=4")
    scores = TaskScores(pipeline.run)
    # SystemExit stands for the death of the process.
    errors = [TrainingInterrupted(signal.SIGUSR1, 1), *[SystemExit()] * 3, RuntimeError("a bug")]
    finetune = task_evaluation.finetune

    def fail_or_finetune(plan):
        if errors:
            raise errors.pop(0)
        finetune(plan)

    monkeypatch.setattr(task_evaluation, "finetune", fail_or_finetune)
    for error in errors[:4]:
        with pytest.raises(type(error)):
            pipeline.evaluate()
    assert scores.list_pending_steps(4) == [4, 8, 12]
    pipeline.evaluate()
    expected_errors = ["its process crashed or was killed 3 times.", "RuntimeError: a bug", None]
    assert [score.error for score in scores.read()] == expected_errors
    with pytest.raises(UserError, match="scores for other task settings"):
        make_pipeline(*task_overrides, "task.eval_every=4", "task.freeze=true").evaluate()


def test_batch_script_queues_one_job_for_each_step_across_requeues(
    make_pipeline, tiny_overrides, task_overrides, tmp_path, capsys
):
    overrides = [*task_overrides, "task.eval_every=8", "name=a 'b' $c", "train.nodes=2", "cluster.gpus=4"]
    main(["submit", "--dry-run", *tiny_overrides, *overrides])
    scripts = capsys.readouterr().out.split("#!")
    assert "--nodes=1\n#SBATCH --ntasks-per-node=1\n" in scripts[-1]
    assert "--gres=gpu:1\n" in scripts[-1]
    [pretrain_script] = [script for script in scripts if "bertmill pretrain --frozen" in script]

    scores = TaskScores(make_pipeline(*overrides).run)
    scores.directory.mkdir(parents=True)
    (scores.run.directory / "slurm/001").mkdir(parents=True)
    scores.write(TaskScore(16, "failed"))
    log_path = tmp_path / "sbatch.log"
    write_script(tmp_path / "sbatch", f'echo "$SLURM_JOB_ID:$SLURM_CONF" >> {log_path}')
    write_script(tmp_path / "srun", 'until [ "$(wc -l < "$LOG")" -ge "$LINE_COUNT" ]; do sleep 0.05; done')
    write_script(tmp_path / "sleep", f"exec {shutil.which('sleep')} 0.05")
    log_path.touch()
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "LOG": log_path, "SLURM_JOB_ID": "7", "SLURM_CONF": "x"}
    for line_count, steps in enumerate([(7, 8), (9, 16, 24)], start=1):
        for step in steps:
            scores.run.get_checkpoint_directory(step).mkdir(parents=True)
        command = ["bash", "-c", f"#!{pretrain_script}"]
        subprocess.run(command, env=environment | {"LINE_COUNT": str(line_count)}, check=True, timeout=60)
    assert log_path.read_text() == ":x\n:x\n"
    assert sorted(path.stem[-2:] for path in scores.directory.glob("*.queued")) == ["08", "24"]


def test_eval_every_needs_task_and_pretraining(tiny_overrides, task_overrides, tmp_path):
    with pytest.raises(SystemExit, match="needs a task to score"):
        main(["pretrain", *tiny_overrides, "task.eval_every=4"])
    with pytest.raises(SystemExit, match=r"task\.train"):
        main(["pretrain", *tiny_overrides, "task.eval_every=4", f"task.train={tmp_path}/missing.csv"])
    with pytest.raises(SystemExit, match="this command has no corpus"):
        main(["finetune", *task_overrides, "task.eval_every=4", "name=a", f"workdir={tmp_path}/work"])
    with pytest.raises(SystemExit, match="none has started"):
        main(["evaluate", *task_overrides, "task.eval_every=4", f"workdir={tmp_path}/work"])
    assert not (tmp_path / "work/runs").exists()
