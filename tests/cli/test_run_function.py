"""`bertmill.run` in a script, in a Hydra application and in a notebook."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import bertmill
from bertmill.runs.run import read_results
from support.commands import COMMAND_TIMEOUT_SECONDS, assert_identical, wait_until
from support.task_data import generate_reviews, write_table

HYDRA_APPLICATION = """
import gc, logging, os, random, signal, sys, threading, warnings

import hydra
import psutil
from hydra.core.hydra_config import HydraConfig

import bertmill


def get_process_state():
    return (
        [signal.getsignal(number) for number in signal.valid_signals()],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        (dict(os.environ), os.getcwd(), list(sys.path), list(sys.meta_path), list(warnings.filters)),
        [(list(logger.handlers), logger.level) for logger in (logging.root, logging.getLogger("bertmill"))],
        (gc.get_threshold(), gc.get_freeze_count(), random.getstate(), threading.active_count()),
        (psutil.Process().children(), psutil.Process().num_fds(), HydraConfig.get().job.name),
    )


@hydra.main(version_base="1.3")
def main(config):
    expected_state = get_process_state()
    print(bertmill.run("prepare", *{overrides!r}, f"corpus.seed={{config.seed}}"))
    assert get_process_state() == expected_state
    assert "torch" not in sys.modules


main()
"""
UNGUARDED_SCRIPT = """
import wandb

import bertmill

print("started")
with wandb.init(mode="offline") as wandb_run:
    print(bertmill.run("run", *{overrides!r}))
    wandb_run.log({{"value": 1}})
    assert wandb.run is wandb_run and wandb_run.summary["value"] == 1
"""


def run_script(path, source, *arguments):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    process = subprocess.run(
        [sys.executable, path, *arguments],
        capture_output=True,
        text=True,
        cwd=path.parents[1],
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process


def test_run_in_hydra_application_keeps_process_state(tiny_overrides, make_pipeline, tmp_path):
    source = HYDRA_APPLICATION.format(overrides=tiny_overrides)
    process = run_script(tmp_path / "scripts/application.py", source, "+seed=3")
    expected_directory = make_pipeline("corpus.seed=3").build_stage("prepare").output_directory
    assert process.stdout == f"{expected_directory}\n"
    assert expected_directory.is_dir()
    assert "INFO prepare" in process.stderr


@pytest.mark.slow
def test_run_forwards_output_to_replaced_streams_and_reads_config_dir(tiny_overrides, tmp_path, capsys):
    path = tmp_path / "conf/corpus/small.yaml"
    path.parent.mkdir(parents=True)
    path.write_text("seed: 1\n")
    overrides = [*tiny_overrides, "corpus=small", "corpus.layout=auto,lines", f"workdir={tmp_path / '工作'}"]
    directory = bertmill.run("prepare", *overrides, multirun=True, config_dir=path.parents[1])
    assert directory.is_relative_to(tmp_path / "工作")
    assert "corpus.layout=lines" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pretrain", "train.stpes=3"], "Did you mean train.steps"),
        (["train"], "'train' is not a command. Choose from: .*pretrain"),
        (["pretrain", ["seed=1"]], "Expected separate strings"),
    ],
)
def test_run_raises_user_error(arguments, message):
    with pytest.raises(bertmill.UserError, match=message):
        bertmill.run(*arguments)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("1 / 0", "(?s)failed with ZeroDivisionError.*broken.py"),
        pytest.param("os.kill(os.getpid(), 9)", "was killed by SIGKILL", marks=pytest.mark.slow),
    ],
    ids=["exception", "signal"],
)
def test_run_reports_crash_in_module_on_sys_path(tmp_path, monkeypatch, source, message):
    (tmp_path / "broken.py").write_text(f"import os\n{source}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(bertmill.StageFailedError, match=message):
        bertmill.run("pretrain", "model._target_=broken.Encoder")


@pytest.mark.slow
def test_interrupted_run_saves_checkpoint(tiny_overrides, make_pipeline):
    run = make_pipeline("train.steps=100000").run
    children = psutil.Process().children()

    def interrupt_training():
        wait_until(run.read_metrics)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_training, daemon=True).start()
    with pytest.raises(bertmill.TrainingInterrupted) as interruption:
        bertmill.run("pretrain", *tiny_overrides, "train.steps=100000")
    assert run.list_checkpoints() == [run.get_checkpoint_directory(interruption.value.step)]
    assert psutil.Process().children() == children


@pytest.mark.slow
def test_unguarded_script_trains_its_encoder_on_two_ranks(tiny_overrides, tmp_path):
    script_directory = tmp_path / "scripts"
    script_directory.mkdir()
    (script_directory / "my_encoder.py").write_text((Path(__file__).parents[1] / "support/toy_encoder.py").read_text())
    target = "my_encoder.BigramEncoder"
    overrides = [*tiny_overrides, f"model._target_={target}", "train.devices=2", "wandb.mode=offline", "name=a"]
    process = run_script(script_directory / "train.py", UNGUARDED_SCRIPT.format(overrides=overrides))
    export_directory = tmp_path / "work/runs/a/export"
    assert process.stdout == f"started\n{export_directory}\n"
    assert "on 2 × cpu" in process.stderr
    assert json.loads((export_directory / "config.json").read_text())["shape"]["_target_"] == target


@pytest.mark.slow
def test_notebook_kernel_runs_twice(tiny_overrides, make_pipeline, tmp_path):
    from jupyter_client import KernelManager

    train_path = write_table(tmp_path / "reviews.csv", generate_reviews(40))
    manager = KernelManager(transport="ipc", connection_file=str(tmp_path / "kernel.json"))
    manager.start_kernel(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = manager.client()

    def execute_cell(code):
        """Return the text that the notebook displays from stdout and from stderr."""
        messages = []
        reply = client.execute_interactive(code, timeout=COMMAND_TIMEOUT_SECONDS, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        chunks = [message["content"] for message in messages if message["msg_type"] == "stream"]
        return ["".join(chunk["text"] for chunk in chunks if chunk["name"] == name) for name in ("stdout", "stderr")]

    try:
        client.start_channels()
        client.wait_for_ready(COMMAND_TIMEOUT_SECONDS)
        _, pretraining_log = execute_cell(f"import bertmill\nexport = bertmill.run('run', *{tiny_overrides!r})")
        output, finetuning_log = execute_cell(
            f"print(bertmill.run('finetune', f'model.pretrained={{export}}', 'task.train={train_path}', "
            "'task.epochs=1', 'wandb.mode=disabled'))"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    assert "INFO pretrain" in pretraining_log
    assert "INFO finetune" in finetuning_log
    assert "\x1b" not in pretraining_log + finetuning_log
    assert 0 <= read_results(Path(output.splitlines()[-1]))["metrics"]["accuracy"] <= 1
    reference = make_pipeline("name=reference")
    reference.pretrain()
    assert_identical(make_pipeline().run, reference.run)
