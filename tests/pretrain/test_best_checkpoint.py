import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pretrain.eval_interval import resolve_eval_interval
from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.training.checkpoints import load_weights
from support.commands import TINY_OVERRIDES, assert_identical
from support.corpus_data import write_corpus

LOSS_KEY = "val/mlm_loss"
SCRIPTED_OVERRIDES = ["train.steps=4", "train.eval_every=1", "train.keep_checkpoints=1"]


def build_pipeline(*overrides):
    return Pipeline(load_configs(overrides)[0])


def read_card(run):
    return (run.export_directory / "README.md").read_text()


def assert_exports_step(run, step):
    expected_weights = load_weights(run.get_checkpoint_directory(step))
    weights = bertmill.load(run.export_directory).network.state_dict()
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert run.summary["exported_step"] == step


@pytest.fixture(scope="module")
def overfitting_overrides(tmp_path_factory):
    """The overrides of a finished run that memorizes random Chinese text, with the default train.eval_every."""
    directory = tmp_path_factory.mktemp("overfitted")
    corpus_path = write_corpus(directory / "tiny.jsonl", count=5, chinese_fraction=1)
    overrides = [*TINY_OVERRIDES, f"corpus.path={corpus_path}", f"workdir={directory / 'work'}", "name=overfitted"]
    overrides += ["train.steps=200", "train.checkpoint_every=50", "optim.lr=1e-2", "corpus.validation_share=0.3"]
    build_pipeline(*overrides).pretrain()
    return overrides


@pytest.fixture
def overfitted_pipeline(overfitting_overrides, tmp_path):
    shutil.copytree(build_pipeline(*overfitting_overrides).config.workdir, tmp_path / "copy")
    return build_pipeline(*overfitting_overrides, f"workdir={tmp_path / 'copy'}")


@pytest.fixture
def best_row(overfitted_pipeline):
    rows = [row for row in overfitted_pipeline.run.read_metrics() if LOSS_KEY in row]
    return min(rows, key=lambda row: row[LOSS_KEY])


@pytest.fixture
def script_losses(monkeypatch):
    """Return a function that sets the losses of the next evaluations, whose unigram baseline is 5."""

    def set_losses(*losses):
        metrics = ({"mlm_loss": loss, "unigram_loss": 5.0} for loss in losses)
        monkeypatch.setattr(PretrainingWorkload, "evaluate", lambda _: next(metrics))

    return set_losses


def test_overfitted_run_exports_best_checkpoint(overfitted_pipeline, best_row, capsys):
    run = overfitted_pipeline.run
    overfitted_pipeline.run_all()
    assert run.is_finished
    assert run.last_row["step"] == 200
    assert run.list_checkpoints() == [run.get_checkpoint_directory(step) for step in (200, 150, best_row["step"])]
    assert_exports_step(run, best_row["step"])
    message = f"best checkpoint, from step {best_row['step']} of 200, after {best_row['tokens']:,} tokens"
    assert message in capsys.readouterr().err
    card = read_card(run)
    assert message in card
    assert f"pretrained it on {best_row['tokens']:,} tokens" in card
    assert f"| {LOSS_KEY} | {round(best_row[LOSS_KEY], 4):g} |" in card


def test_resume_is_exact_and_keeps_best_checkpoint(overfitted_pipeline, overfitting_overrides, best_row):
    run = overfitted_pipeline.run
    shutil.rmtree(run.final_checkpoint)
    overfitted_pipeline.run_all()
    assert_identical(run, build_pipeline(*overfitting_overrides).run)
    assert_exports_step(run, best_row["step"])


def test_compare_shows_exported_checkpoint_without_checkpoints(overfitted_pipeline, best_row, capsys):
    overfitted_pipeline.export()
    shutil.rmtree(overfitted_pipeline.run.directory / "checkpoints")
    main(["compare", f"workdir={overfitted_pipeline.config.workdir}"])
    report_directory = Path(capsys.readouterr().out.splitlines()[-1])
    [record] = csv.DictReader((report_directory / "pretraining.csv").read_text("utf-8-sig").splitlines())
    assert float(record["loss"]) == best_row[LOSS_KEY]
    assert int(record["tokens"]) == best_row["tokens"]
    assert f"shown at step {best_row['step']}," in record["note"]
    assert record["note"] in (report_directory / "report.html").read_text("utf-8")


def test_corrupt_best_checkpoint_is_skipped_and_reported(make_pipeline, script_losses):
    script_losses(4, 3, 4, 4.5)
    pipeline = make_pipeline(*SCRIPTED_OVERRIDES)
    pipeline.pretrain()
    (pipeline.run.get_checkpoint_directory(2) / "model.safetensors").write_bytes(b"corrupt")
    pipeline.export()
    assert_exports_step(pipeline.run, 4)
    assert "It was 3.000 at step 2, whose checkpoint is no longer available" in read_card(pipeline.run)


@pytest.mark.parametrize(("final_loss", "expected_step", "expected_length"), [(3.04, 4, 64), (3.06, 2, 48)])
def test_margin_selects_checkpoint_and_its_length(
    make_pipeline, script_losses, final_loss, expected_step, expected_length
):
    script_losses(4, 3, 3.5, final_loss)
    pipeline = make_pipeline(*SCRIPTED_OVERRIDES, "examples.long_share=0.5", "examples.long_seq_len=64")
    directory = pipeline.run_all()
    assert_exports_step(pipeline.run, expected_step)
    assert json.loads((directory / "tokenizer_config.json").read_text())["model_max_length"] == expected_length
    assert ("Warning" in read_card(pipeline.run)) == (expected_step == 2)


@pytest.mark.parametrize(
    ("losses", "expects_warning"), [((7, 6, 5.5, 5), True), ((7, 5.5, 6, 7), True), ((7, 4.9, 6, 7), False)]
)
def test_export_warns_unless_below_unigram_baseline(make_pipeline, script_losses, capsys, losses, expects_warning):
    script_losses(*losses)
    pipeline = make_pipeline(*SCRIPTED_OVERRIDES)
    pipeline.run_all()
    assert ("not below the unigram baseline of 5.000" in capsys.readouterr().err) == expects_warning
    assert ("**Warning:** This model is no better than" in read_card(pipeline.run)) == expects_warning


def test_default_eval_interval_follows_epochs_within_limits(make_pipeline):
    dataset = make_pipeline().data.build_dataset()
    stream, _ = dataset.get_train_batch(1)
    assert 0 <= resolve_eval_interval(dataset, 500) - 2 * stream.example_count / 8 < 10
    assert resolve_eval_interval(dataset, 50_000) == 500
    assert resolve_eval_interval(dataset, 10**6) == 1000
    assert resolve_eval_interval(make_pipeline("train.eval_every=7").data.build_dataset(), 500) == 7
