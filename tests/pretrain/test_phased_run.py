import json
import signal
from functools import partial

import pytest
import torch
from transformers import AutoModelForMaskedLM

import bertmill
from support.commands import assert_close, assert_graphed_run_matches_eager_mode, assert_identical
from support.corpus_data import write_corpus
from support.fault_injection import kill_after_step
from support.processes import run_cli_forked

PHASES = [
    "{name:ramp,steps:6,initial_batch_share:0.4,rope_theta:100}",
    "{name:extension,steps:6,seq_len:64,batch_size:6,rope_theta:5000,masking:word,mask_rate:0.3,lr:0.001}",
    "{name:decay,weights:[1,3],final_mask_rate:0.1,schedule:wsd,decay_fraction:1}",
]


@pytest.fixture
def phased_overrides(corpus, tmp_path):
    other_corpus = write_corpus(tmp_path / "other.jsonl", count=30, seed=1)
    return [
        f"corpus.path=[{corpus},{other_corpus}]",
        f"phases=[{','.join(PHASES)}]",
        "model=modern_mini",
        "model.layers=2",
        "model.dropout=0.1",
        "optim.schedule=constant",
        "optim.warmup_steps=2",
        "optim.clip_norm=0.2",
        "train.steps=18",
        "train.checkpoint_every=2",
        "train.log_every=1",
        "train.eval_every=5",
        "train.eval_examples=16",
    ]


@pytest.mark.parametrize("device_count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_run_killed_in_each_phase_and_at_each_boundary_matches_uninterrupted_run(
    tiny_overrides, phased_overrides, make_pipeline, device_count
):
    if device_count > 1:
        # Dropout masks depend on the partition of a batch, and this run is also compared with one process.
        phased_overrides.append("model.dropout=0")
    overrides = [*phased_overrides, f"train.devices={device_count}"]
    run = make_pipeline(*overrides).run
    for kill_step, checkpoint_step in [(3, 2), (6, 6), (9, 8), (12, 12), (15, 14)]:
        before = partial(kill_after_step, kill_step)
        result = run_cli_forked("pretrain", *tiny_overrides, *overrides, before=before, check=False)
        if device_count == 1:
            assert result.returncode == -signal.SIGKILL, result.stderr
        else:
            assert "with zero1" in result.stderr
            assert "Rank 0 was killed by SIGKILL" in result.stderr
        assert run.list_checkpoints()[0] >= run.get_checkpoint_directory(checkpoint_step)
        assert run.last_row["step"] == kill_step
    reference_overrides = [*overrides, "name=reference"]
    run_cli_forked("run", *tiny_overrides, *overrides)
    run_cli_forked("run", *tiny_overrides, *reference_overrides)
    assert_identical(run, make_pipeline(*reference_overrides).run)
    if device_count > 1:
        single_pipeline = make_pipeline(*phased_overrides, "name=single")
        single_pipeline.run_all()
        assert_close(run, single_pipeline.run)


def test_phase_ends_are_kept_and_export_has_last_rope_base(phased_overrides, make_pipeline):
    pipeline = make_pipeline(*phased_overrides, "train.keep_checkpoints=1")
    export_directory = pipeline.run_all()
    rope_bases = {
        directory.name: json.loads((directory / "manifest.json").read_text())["state"]["shape"]["global_theta"]
        for directory in pipeline.run.list_checkpoints()
    }
    assert rope_bases.items() >= {"step-00000006": 100, "step-00000012": 5000, "step-00000018": 5000}.items()
    assert json.loads((export_directory / "config.json").read_text())["global_rope_theta"] == 5000
    model = bertmill.load(export_directory)
    assert model.input_builder.max_length == 64
    text = "the cat sees the dog. " * 5
    input_ids = torch.tensor([pipeline.data.build_dataset().vocabulary.tokenizer.encode(text).ids])
    expected_logits = AutoModelForMaskedLM.from_pretrained(export_directory)(input_ids).logits[0]
    torch.testing.assert_close(model([text])[0], expected_logits, rtol=0, atol=1e-4)


def test_graphs_follow_rope_base_and_batch_size(replayed_graphs, phased_overrides, make_pipeline, capsys):
    overrides = [*phased_overrides, "model.dropout=0", "phases.extension.seq_len=48", "phases.extension.batch_size=8"]
    assert_graphed_run_matches_eager_mode(make_pipeline, overrides, replayed_graphs, capsys)


def test_kept_series_survives_resume_without_keep_every(make_pipeline):
    overrides = ["train.keep_checkpoints=1", "train.checkpoint_every=1"]
    pipeline = make_pipeline(*overrides, "train.keep_every=5")
    pipeline.pretrain()
    run = pipeline.run
    run.final_checkpoint.rename(run.directory / "lost")
    make_pipeline(*overrides).pretrain()
    assert run.list_checkpoints() == [run.get_checkpoint_directory(step) for step in (12, 10, 5)]


def test_continued_run_logs_loss_at_step_zero(trained_pipeline, make_continued_pipeline):
    pipeline = make_continued_pipeline(f"model.pretrained={trained_pipeline.run.export_directory}")
    pipeline.pretrain()
    first_row, *other_rows = pipeline.run.read_metrics(after_step=-1)
    assert first_row["step"] == 0
    assert first_row["val/mlm_loss"] == pytest.approx(pipeline.evaluate()["val/mlm_loss"])
    assert other_rows == pipeline.run.read_metrics()
