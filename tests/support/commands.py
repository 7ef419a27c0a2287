"""Runs the CLI in subprocesses, and compares the outputs of runs."""

import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

BERTMILL = [sys.executable, "-m", "bertmill"]
TINY_OVERRIDES = [
    "model=bert_tiny",
    "model.hidden_size=32",
    "model.feed_forward_size=64",
    "model.max_positions=64",
    "vocab.size=400",
    "examples.seq_len=48",
    "corpus.validation_share=0.1",
    "workers=1",
    "wandb.mode=disabled",
    "train.steps=12",
    "train.batch_size=8",
    "train.log_every=2",
    "train.precision=fp32",
]
EXACT_OVERRIDES = [
    "train.steps=20",
    "train.log_every=1",
    "train.eval_every=8",
    "optim.warmup_steps=0",
    "optim.clip_norm=0.2",
]
COMMAND_TIMEOUT_SECONDS = 280
_PERFORMANCE_METRICS = ("tokens_per_s", "utilization", "flops_per_token")


def run_torchrun(nproc_per_node, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={nproc_per_node}", "-m", "bertmill", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS)
    assert result.returncode == 0, result.stderr[-5000:]
    return result


def run_cli_subprocess(*arguments, check=True, **options):
    command = [*BERTMILL, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS, **options)
    if check:
        assert result.returncode == 0, result.stderr
    return result


def wait_until(condition, timeout=120, poll_interval=0.01):
    """Call `condition` every `poll_interval` seconds for up to `timeout`, and return its first truthy result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s"
        time.sleep(poll_interval)
    return result


def get_deterministic_metrics(run):
    return [{key: value for key, value in row.items() if key not in _PERFORMANCE_METRICS} for row in run.read_metrics()]


def load_final_weights(run):
    return load_file(run.final_checkpoint / "model.safetensors")


def assert_identical(run, reference_run):
    """Assert that the metrics and final weights of the two runs are bitwise identical."""
    assert get_deterministic_metrics(run) == get_deterministic_metrics(reference_run)
    torch.testing.assert_close(load_final_weights(run), load_final_weights(reference_run), rtol=0, atol=0)


def assert_close(run, reference_run):
    """Assert that the metrics and exported weights agree to 1e-4, and that gradient clipping was active."""
    assert all(row["grad_norm"] > 0.2 for row in reference_run.read_metrics())
    expected_rows = get_deterministic_metrics(reference_run)
    for row, expected_row in zip(get_deterministic_metrics(run), expected_rows, strict=True):
        assert row == pytest.approx(expected_row, rel=1e-4)
    weights = load_file(run.export_directory / "model.safetensors")
    expected_weights = load_file(reference_run.export_directory / "model.safetensors")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-4)


def assert_graphed_run_matches_eager_mode(make_pipeline, overrides, replayed_graphs, capsys):
    pipelines = [make_pipeline(*overrides, f"train.compile={mode}", f"name={mode}") for mode in ("auto", "false")]
    for pipeline in pipelines:
        pipeline.run_all()
    assert replayed_graphs
    assert "eager mode" not in capsys.readouterr().err
    assert_close(*(pipeline.run for pipeline in pipelines))
