"""Training with CUDA graphs must give the results of eager mode. Without a GPU, the graphs are emulated."""

import pytest
import torch

from bertmill.models import static_shapes
from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.training import cuda_graphs
from bertmill.training.graph_check import GraphMismatchError, check_close
from bertmill.training.torch_engine import TorchEngine
from support.commands import EXACT_OVERRIDES, assert_close, get_deterministic_metrics
from support.graph_emulation import emulate_graphs_with_late_failure_on_rank_one
from support.processes import run_cli_on_ranks

OVERRIDES = [*EXACT_OVERRIDES, "train.steps=10", "train.batch_size=7"]


def train_run(make_pipeline, name, *overrides):
    pipeline = make_pipeline(*OVERRIDES, f"name={name}", *overrides)
    pipeline.run_all()
    return pipeline.run


@pytest.mark.parametrize(
    ("overrides", "min_replay_count"),
    [([], 30), (["model=modern_mini", "model.window=3"], 30), (["train.micro_batch_size=3"], 60)],
    ids=["bert", "modernbert", "gradient accumulation"],
)
def test_graphed_training_matches_eager_mode(make_pipeline, replayed_graphs, caplog, overrides, min_replay_count):
    run = train_run(make_pipeline, "graphed", *overrides)
    assert len(replayed_graphs) >= min_replay_count
    assert "eager mode" not in caplog.text
    replayed_graphs.clear()
    assert_close(run, train_run(make_pipeline, "eager", "train.compile=false", *overrides))
    assert not replayed_graphs


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_graphed_mixed_precision_approximates_eager_mode(make_pipeline, replayed_graphs, caplog, precision):
    overrides = [f"train.precision={precision}", "train.steps=4", "model.heads=2"]
    rows = get_deterministic_metrics(train_run(make_pipeline, "graphed", *overrides))
    assert replayed_graphs
    assert "eager mode" not in caplog.text
    expected_rows = get_deterministic_metrics(train_run(make_pipeline, "eager", "train.compile=false", *overrides))
    for name in ("train/loss", "grad_norm"):
        assert [row[name] for row in rows] == pytest.approx([row[name] for row in expected_rows], rel=0.02)


def test_graphed_dropout_depends_only_on_step(make_pipeline, replayed_graphs, monkeypatch, caplog):
    """A resumed run captures its graphs at other steps, which must not change any dropout mask."""
    run = train_run(make_pipeline, "cached", "model.dropout=0.2")
    assert len(set(replayed_graphs)) < len(replayed_graphs)
    monkeypatch.setattr(cuda_graphs, "_MAX_CACHED_CAPTURES", 1)
    assert_close(run, train_run(make_pipeline, "recaptured", "model.dropout=0.2"))
    assert "eager mode" not in caplog.text
    without_dropout = train_run(make_pipeline, "without_dropout", "model.dropout=0")
    assert run.read_metrics()[0]["train/loss"] != pytest.approx(without_dropout.read_metrics()[0]["train/loss"], 1e-4)


def read_loss_on_host(monkeypatch):
    compute_losses = PretrainingWorkload.compute_losses

    def compute_and_read_losses(workload, inputs):
        losses = compute_losses(workload, inputs)
        assert losses["mlm_loss"].item() > 0
        return losses

    monkeypatch.setattr(PretrainingWorkload, "compute_losses", compute_and_read_losses)


def corrupt_padding(monkeypatch):
    pad_rows = static_shapes.pad_rows
    monkeypatch.setattr(static_shapes, "pad_rows", lambda values, *arguments: pad_rows(values.roll(1), *arguments))


def skip_replay(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)


def fail_after_captured_update(monkeypatch):
    step_optimizer = TorchEngine.step_optimizer

    def step_and_read_norm(engine, loss_scale):
        grad_norm = step_optimizer(engine, loss_scale)
        assert grad_norm.item() > 0
        return grad_norm

    monkeypatch.setattr(TorchEngine, "step_optimizer", step_and_read_norm)


@pytest.mark.parametrize("inject_fault", [read_loss_on_host, fail_after_captured_update, corrupt_padding, skip_replay])
def test_faulty_graph_falls_back_to_eager_mode(make_pipeline, replayed_graphs, monkeypatch, caplog, inject_fault):
    overrides = ["train.steps=3"]
    expected_run = train_run(make_pipeline, "eager", "train.compile=false", *overrides)
    inject_fault(monkeypatch)
    run = train_run(make_pipeline, "faulty", *overrides)
    [message] = [message for message in caplog.messages if "eager mode" in message]
    assert "\n" not in message
    assert_close(run, expected_run)


def test_graphed_strategies_match_single_process(make_pipeline, tiny_overrides):
    """Rank 1 falls back during the run, and its gradients must still fill the same buckets as those of rank 0."""
    variants = {
        "ddp": ["strategy=ddp"],
        "ddp_accumulation": ["strategy=ddp", "train.micro_batch_size=2"],
        "zero1": ["strategy=zero1"],
        "zero1_accumulation": ["strategy=zero1", "train.micro_batch_size=2"],
        "zero2_accumulation": ["strategy=zero2", "train.micro_batch_size=2"],
    }
    expected_run = train_run(make_pipeline, "single")
    command_lines = [["run", *tiny_overrides, *OVERRIDES, f"name={name}", *variants[name]] for name in variants]
    result = run_cli_on_ranks(2, command_lines, before=emulate_graphs_with_late_failure_on_rank_one)
    assert result.stderr.count("eager mode") == result.stderr.count("injected") == len(variants)
    for name in variants:
        assert_close(make_pipeline(*OVERRIDES, f"name={name}").run, expected_run)


def test_check_close_ignores_noise_but_not_a_wrong_tensor():
    expected = {"large": torch.ones(100), "small": torch.full((4,), 1e-6)}
    check_close({"large": torch.full((100,), 1.02), "small": torch.zeros(4)}, expected, torch.bfloat16)
    for wrong_value in (1.2, torch.nan):
        with pytest.raises(GraphMismatchError, match="large"):
            check_close(expected | {"large": torch.full((100,), wrong_value)}, expected, torch.bfloat16)
