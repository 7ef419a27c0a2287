import json
import os
import shutil
import socket
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest
import requests
import wandb

from bertmill.training.wandb_logger import WandbLogger
from support.commands import COMMAND_TIMEOUT_SECONDS, wait_until
from support.mock_servers import MockWandbServer, serve_http
from support.processes import ForkedCommand, run_cli_forked


def read_wandb_history(offline_directory, key):
    command = [sys.executable, "-m", "wandb", "leet", "history", "--keys", key, offline_directory]
    history = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [(row["_step"], row[key]) for row in history["rows"]]


def read_wandb_bytes(run):
    return b"".join(path.read_bytes() for path in (run.directory / "wandb").rglob("*") if path.is_file())


def read_train_losses(run):
    return [(row["step"], row["train/loss"]) for row in run.read_metrics()]


@pytest.fixture
def make_logger(make_pipeline, monkeypatch, tmp_path):
    """Return a function that builds a WandbLogger for one run. W&B reads none of the user's settings files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    for name in ("WANDB_API_KEY", "WANDB_PROJECT", "WANDB_TAGS"):
        monkeypatch.delenv(name, raising=False)

    def build_logger(*overrides):
        pipeline = make_pipeline("name=tracked", *overrides)
        if not pipeline.run.exists:
            pipeline.run.create_record(pipeline.config, {}, 12)
        return WandbLogger(pipeline.config, pipeline.run, {})

    wandb.teardown()
    yield build_logger
    wandb.teardown()


@pytest.fixture
def wandb_server(make_logger, monkeypatch):
    """Direct W&B to a mock server on localhost."""
    server = MockWandbServer()
    with serve_http(server.respond) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.delenv("WANDB_MODE")
        yield server
        wandb.teardown()


@pytest.fixture
def run(make_pipeline):
    return make_pipeline("name=tracked").run


def log_steps(wandb_logger, steps):
    with wandb_logger:
        for step in steps:
            wandb_logger.log({"step": step})


@pytest.mark.parametrize("log_text", [False, True])
def test_offline_run_logs_metrics_and_logs_text_only_if_enabled(make_pipeline, log_text):
    pipeline = make_pipeline("wandb.mode=auto", f"wandb.log_text={log_text}", "wandb.tags=[实验 一]")
    pipeline.pretrain()
    run = pipeline.run
    [offline_directory] = (run.directory / "wandb").glob(f"offline-run-*-{run.record['id']}")
    assert read_wandb_history(offline_directory, "val/mlm_loss") == [(12, run.read_metrics()[-1]["val/mlm_loss"])]
    stored_bytes = read_wandb_bytes(run)
    for expected_text in ("warmup_steps", "utilization", "tokens_per_s", "实验 一"):
        assert expected_text.encode() in stored_bytes
    assert (b"[CLS] doc" in stored_bytes) == log_text


@pytest.mark.parametrize(("api_key", "expected_reason"), [(None, "no credentials"), ("0" * 40, "no network access")])
def test_logger_falls_back_to_offline_without_credentials_or_network(
    make_pipeline, monkeypatch, tmp_path, capfd, api_key, expected_reason
):
    pipeline = make_pipeline("wandb.mode=online")
    started_modes = []
    monkeypatch.setattr(WandbLogger, "_start_run", lambda _, mode: started_modes.append(mode))
    # The socket is bound but not listening, so every connection to it is refused.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
        monkeypatch.delenv("WANDB_MODE")
        if api_key:
            monkeypatch.setenv("WANDB_API_KEY", api_key)
        else:
            monkeypatch.delenv("WANDB_API_KEY", raising=False)
        wandb.teardown()
        try:
            with WandbLogger(pipeline.config, pipeline.run, {}):
                assert started_modes == ["offline"]
        finally:
            wandb.teardown()
    assert expected_reason in capfd.readouterr().err


def test_resumed_offline_run_keeps_id_and_step_numbers(make_pipeline, tiny_overrides):
    pipeline = make_pipeline("wandb.mode=offline", "train.checkpoint_every=7")
    pipeline.pretrain()
    run = pipeline.run
    shutil.rmtree(run.final_checkpoint)
    # The first start now ends in mid-record, as after a kill. Its last step is 10, and its last checkpoint is step 7.
    [transaction_log] = run.directory.glob("wandb/offline-run-*/*.wandb")
    os.truncate(transaction_log, transaction_log.read_bytes().index(b"val/mlm_loss"))
    run_cli_forked("pretrain", *tiny_overrides, "wandb.mode=offline")

    offline_directories = sorted((run.directory / "wandb").glob("offline-run-*"))
    assert [directory.name.split("-")[3] for directory in offline_directories] == [run.record["id"]] * 2
    losses = read_train_losses(run)
    histories = [read_wandb_history(directory, "train/loss") for directory in offline_directories]
    assert histories == [losses[:5], losses[5:]]
    sync_command = [sys.executable, "-m", "wandb", "sync", "--dry-run", *offline_directories]
    result = subprocess.run(sync_command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL)
    assert "2 run" in result.stdout + result.stderr


def test_online_resume_sends_only_missing_steps(make_logger, wandb_server, run, monkeypatch):
    log_steps(make_logger("wandb.mode=online"), [1, 2])
    for step in (1, 2, 3):
        run.append_metrics({"step": step})
    sent_steps = []
    log_row = wandb.Run.log

    def record_and_log_row(wandb_run, row, **options):
        sent_steps.append(row["step"])
        log_row(wandb_run, row, **options)

    monkeypatch.setattr(wandb.Run, "log", record_and_log_row)
    log_steps(make_logger("wandb.mode=online"), [2, 3, 4])
    assert sent_steps == [3, 4]
    assert wandb_server.steps == [1, 2, 3, 4]


def test_certificate_error_in_connection_check_does_not_force_offline_mode(make_logger, wandb_server, monkeypatch):
    monkeypatch.setattr(requests, "head", Mock(side_effect=requests.exceptions.SSLError("unknown authority")))
    log_steps(make_logger("wandb.mode=auto"), [1])
    assert wandb_server.steps == [1]


def test_sync_sends_each_step_once_after_start_that_was_never_flushed(make_logger, wandb_server, run):
    log_steps(make_logger("wandb.mode=offline"), [1, 2])
    [transaction_log] = run.directory.glob("wandb/offline-run-*/*.wandb")
    killed_directory = transaction_log.parent.with_name(f"{transaction_log.parent.name}-killed")
    killed_directory.mkdir()
    (killed_directory / transaction_log.name).write_bytes(transaction_log.read_bytes()[:7])
    log_steps(make_logger("wandb.mode=offline"), [2, 3])

    command = [sys.executable, "-m", "wandb", "sync", *run.directory.glob("wandb/offline-run-*")]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=COMMAND_TIMEOUT_SECONDS)
    assert wandb_server.steps == [1, 2, 3]


@pytest.mark.parametrize(
    ("overrides", "expected_project", "expected_tags"),
    [([], "lab", ("a", "b")), (["wandb.project=mine", f"wandb.tags=[{'x' * 65},'']"], "mine", ("x" * 64,))],
)
def test_project_and_tags_default_to_environment_and_long_tag_is_truncated(
    make_logger, monkeypatch, overrides, expected_project, expected_tags
):
    monkeypatch.setenv("WANDB_PROJECT", "lab")
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    with make_logger("wandb.mode=offline", *overrides) as wandb_logger:
        wandb_run = wandb_logger._wandb_run
        assert (wandb_run.project, wandb_run.tags) == (expected_project, expected_tags)


@pytest.mark.parametrize(("mode", "expected_start_count"), [("auto", 0), ("offline", 1)])
def test_only_auto_mode_follows_wandb_disabled(make_logger, wandb_server, run, tmp_path, mode, expected_start_count):
    # The command `wandb disabled` writes this.
    (tmp_path / "settings").write_text("[default]\nmode = disabled\n")
    log_steps(make_logger(f"wandb.mode={mode}"), [1])
    assert len(list(run.directory.glob("wandb/*run-*"))) == expected_start_count


def test_wandb_error_does_not_stop_training(make_pipeline, monkeypatch, capfd):
    def raise_communication_error(*_, **__):
        raise wandb.errors.CommError("the service crashed")

    monkeypatch.setattr(wandb.Run, "log", raise_communication_error)
    pipeline = make_pipeline("wandb.mode=offline")
    pipeline.pretrain()
    assert pipeline.run.is_finished
    assert capfd.readouterr().err.count("the service crashed") == 1


def test_sigterm_to_wandb_service_logs_no_wandb_warning(make_pipeline, tiny_overrides):
    overrides = ["wandb.mode=offline", "train.steps=100000"]
    run = make_pipeline(*overrides).run
    with ForkedCommand(["pretrain", *tiny_overrides, *overrides]) as command:
        wait_until(lambda: len(run.read_metrics()) > 3)
        # scancel signals every process of the job.
        parent_process = psutil.Process(command.pid)
        for process in (parent_process, *parent_process.children()):
            process.terminate()
        result = command.wait()
    assert result.stderr.splitlines()[-1].startswith("Stopped after saving")
    assert "W&B" not in result.stderr
    [offline_directory] = (run.directory / "wandb").glob("offline-run-*")
    assert read_wandb_history(offline_directory, "train/loss")[:3] == read_train_losses(run)[:3]


def test_continued_run_sends_validation_of_step_zero(trained_pipeline, make_continued_pipeline):
    overrides = [f"model.pretrained={trained_pipeline.run.export_directory}", "train.steps=2", "wandb.mode=offline"]
    pipeline = make_continued_pipeline(*overrides)
    pipeline.pretrain()
    [directory] = pipeline.run.directory.glob("wandb/offline-run-*")
    losses = [row["val/mlm_loss"] for row in pipeline.run.read_metrics(after_step=-1)]
    assert read_wandb_history(directory, "val/mlm_loss") == [(0, losses[0]), (2, losses[1])]
