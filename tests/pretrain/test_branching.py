import shutil

import pytest
import torch

from bertmill.config.loading import load_configs
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.position import DataPosition
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.errors import UserError
from support.commands import get_deterministic_metrics, load_final_weights
from support.corpus_data import write_corpus
from support.processes import run_cli_on_ranks

WSD_OVERRIDES = ["optim.schedule=wsd", "model.dropout=0.1", "train.log_every=1", "train.eval_every=8"]


def assert_continues(branch, reference_run):
    """Assert that `branch` is bitwise identical to `reference_run` after its branch step."""
    assert get_deterministic_metrics(branch) == get_deterministic_metrics(reference_run)[branch.branch_step :]
    torch.testing.assert_close(load_final_weights(branch), load_final_weights(reference_run), rtol=0, atol=0)


@pytest.fixture
def pretrain_run(make_pipeline):
    def pretrain_with_overrides(*overrides):
        pipeline = make_pipeline(*WSD_OVERRIDES, *overrides)
        pipeline.pretrain()
        return pipeline.run

    return pretrain_with_overrides


def test_branch_matches_run_planned_that_long(pretrain_run):
    trunk = pretrain_run("train.steps=20", "train.keep_every=10")
    reference_run = pretrain_run("train.steps=40")
    branch = pretrain_run("train.steps=40", f"train.branch_from={trunk.directory}/checkpoints/step-10")
    assert branch.branch_step == 10
    assert_continues(branch, reference_run)
    # A run directory stands for its last checkpoint before the decay, which is always kept.
    second_branch = pretrain_run("train.steps=50", f"train.branch_from={branch.directory.name}")
    assert second_branch.branch_step == 32
    assert_continues(second_branch, pretrain_run("train.steps=50"))


def test_branch_matches_run_planned_that_long_on_two_zero_ranks(tiny_overrides, make_pipeline):
    overrides = [*WSD_OVERRIDES, "optim.warmup_steps=3", "strategy=zero1"]
    runs_overrides = [
        [*overrides, "name=trunk", "train.steps=20", "train.keep_every=10"],
        [*overrides, "name=branch", "train.steps=40", "train.branch_from=trunk/checkpoints/step-00000010"],
        [*overrides, "name=reference", "train.steps=40"],
    ]
    run_cli_on_ranks(2, [["pretrain", *tiny_overrides, *run_overrides] for run_overrides in runs_overrides])
    assert_continues(*(make_pipeline(*run_overrides).run for run_overrides in runs_overrides[1:]))


def test_branch_with_other_settings_matches_phased_run(pretrain_run):
    overrides = ["optim.schedule=constant", "optim.warmup_steps=2"]
    trunk = pretrain_run(*overrides, "train.steps=6")
    changes = ["train.batch_size=5", "objective.mask_rate=0.3", "optim.lr=0.001"]
    branch = pretrain_run(*overrides, *changes, f"train.branch_from={trunk.directory}")
    reference_run = pretrain_run(*overrides, "phases=[{steps:6},{batch_size:5,mask_rate:0.3,lr:0.001}]")
    torch.testing.assert_close(load_final_weights(branch), load_final_weights(reference_run), rtol=0, atol=0)


def test_branch_skips_batches_and_resumes_without_parent(pretrain_run, make_pipeline):
    trunk = pretrain_run("train.keep_every=4", "name=trunk")
    overrides = [f"train.branch_from={trunk.get_checkpoint_directory(4)}", "train.skip_batches=3", "name=branch"]
    branch = pretrain_run(*overrides)
    trunk_dataset = PretrainingDataset(trunk.data_directories, trunk.config)
    expected_token_count = trunk.read_metrics()[3]["tokens"]
    for row in branch.read_metrics():
        stream, example_indices = trunk_dataset.get_train_batch(row["step"] + 3)
        expected_token_count += stream.count_targets(example_indices).tokens
        assert row["tokens"] == expected_token_count
    assert DataPosition.from_dict(branch.record["branch"]).streams[48].example_index == 7 * 8

    expected_rows = get_deterministic_metrics(branch)
    shutil.rmtree(trunk.directory)
    shutil.rmtree(branch.final_checkpoint)
    assert get_deterministic_metrics(pretrain_run(*overrides)) == expected_rows


def test_invalid_branch_point_is_rejected(pretrain_run, make_pipeline):
    trunk = pretrain_run("optim.schedule=constant")
    (trunk.get_checkpoint_directory(8) / "model.safetensors").write_bytes(b"corrupt")
    for source, step_count, message in [
        ("checkpoints/step-7", 20, "no such checkpoint. The steps that have one are: 8, 12"),
        ("checkpoints/step-12", 5, "would end at step 5.*The budget is the total"),
        ("checkpoints/step-8", 20, "step-00000008 is corrupt"),
        ("export", 20, "neither a pretraining run"),
    ]:
        with pytest.raises(UserError, match=message):
            pretrain_run(f"train.branch_from={trunk.directory / source}", f"train.steps={step_count}")
    assert [path.parent for path in trunk.directory.parent.glob("*/run.json")] == [trunk.directory]


def test_budget_of_branch_counts_what_its_parent_read(make_pipeline, tiny_overrides, tmp_path):
    trunk = make_pipeline("optim.schedule=constant")
    trunk.pretrain()
    overrides = [override for override in tiny_overrides if "train.steps" not in override]
    overrides += ["optim.schedule=constant", f"train.branch_from={trunk.run.directory}"]
    branch = Pipeline(load_configs([*overrides, "train.batch_size=32", "train.tokens=15000"])[0])
    branch.pretrain()
    assert branch.run.last_row["tokens"] == pytest.approx(15_000, rel=0.09)

    other_corpus = write_corpus(tmp_path / "other.jsonl", count=20, seed=1)
    branch = Pipeline(load_configs([*overrides, f"corpus.path={other_corpus}", "train.epochs=1"])[0])
    branch.pretrain()
    stream, _ = branch.data.build_dataset().get_train_batch(13)
    assert branch.run.step_count == 12 + stream.example_count // 8


def test_extension_of_phased_run_starts_in_same_phase(pretrain_run):
    overrides = ["optim.schedule=constant", "phases=[{name:short},{name:long,share:0.5,seq_len:64}]"]
    trunk = pretrain_run(*overrides)
    branch = pretrain_run(*overrides, "train.steps=26", f"train.branch_from={trunk.directory}")
    assert branch.branch_step == 6
    assert_continues(branch, pretrain_run(*overrides, "train.steps=26"))
