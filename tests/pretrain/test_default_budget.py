import json
import shutil

import pytest

from bertmill.config.loading import load_configs
from bertmill.data.examples.budgets import build_phases_for, limit_step_count
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.run import resolve_recorded_runs
from bertmill.runtime.errors import UserError
from support.commands import assert_identical
from support.corpus_data import write_corpus


@pytest.fixture
def small_corpus(tmp_path):
    return write_corpus(tmp_path / "small.jsonl", count=3, seed=1)


@pytest.fixture
def base_overrides(tiny_overrides, small_corpus):
    """The overrides of a run on a few examples, without a step count."""
    overrides = [override for override in tiny_overrides if "train.steps" not in override]
    return [*overrides, f"corpus.path={small_corpus}", "train.batch_size=32"]


def build_pipeline(*overrides):
    return Pipeline(resolve_recorded_runs(load_configs(overrides))[0])


def test_default_budget_is_40_epochs_and_fixed_on_resume(base_overrides, capsys):
    pipeline = build_pipeline(*base_overrides, "train.checkpoint_every=5")
    pipeline.pretrain()
    run = pipeline.run
    stream, _ = pipeline.data.build_dataset().get_train_batch(1)
    expected_step_count = 40 * stream.example_count // 32
    assert run.step_count == expected_step_count
    assert run.config.optim.warmup_steps == expected_step_count // 10
    assert f"train.max_epochs=40 limits the run to {expected_step_count} steps" in capsys.readouterr().err

    shutil.rmtree(run.final_checkpoint)
    pipeline.pretrain()
    reference = build_pipeline(*base_overrides, f"train.steps={expected_step_count}")
    reference.pretrain()
    assert_identical(run, reference.run)


@pytest.mark.parametrize("override", ["train.steps=10000", "train.hours=1", "pipeline=bert_vs_lstm_mini"])
def test_explicit_budget_has_no_epoch_limit(override):
    assert {config.train.max_epochs for config in load_configs(["corpus.path=wiki", override])} == {None}


def test_epoch_limit_applies_to_most_repeated_source(base_overrides, corpus, small_corpus):
    overrides = [*base_overrides, f"corpus.path=[{corpus},{small_corpus}]", "train.batch_size=1"]
    unweighted_dataset = build_pipeline(*overrides).data.build_dataset()
    assert limit_step_count(unweighted_dataset.config, unweighted_dataset.sizes, 10_000) == 10_000
    dataset = build_pipeline(*overrides, "corpus.weights=[1,1]").data.build_dataset()
    step_count = limit_step_count(dataset.config, dataset.sizes, 10_000)
    large_epochs, small_epochs = dataset.sizes.count_epochs(build_phases_for(dataset.config, step_count))
    assert 39.9 < small_epochs <= 40
    assert large_epochs < 4


def test_warmup_beyond_epoch_limit_is_rejected(base_overrides):
    pipeline = build_pipeline(*base_overrides, "optim.warmup_steps=1000")
    with pytest.raises(UserError, match=r"warmup_steps=1000 exceeds the \d+ steps that train\.max_epochs=40 allows"):
        pipeline.pretrain()
    assert not pipeline.run.exists


@pytest.mark.parametrize("name_overrides", [[], ["name=named"]], ids=["default_name", "explicit_name"])
def test_run_recorded_under_old_default_keeps_name_and_steps(base_overrides, name_overrides):
    overrides = [*base_overrides, *name_overrides]
    old_pipeline = build_pipeline(*overrides, "train.steps=10000", "train.eval_every=1000")
    run = old_pipeline.run
    run.create_record(old_pipeline.config, old_pipeline.data.directories, 10_000)
    # The release wrote none of these keys.
    record = run.record
    del record["defaults_version"]
    del record["experiment"]["train.max_epochs"]
    del record["config"]["train"]["max_epochs"]
    (run.directory / "run.json").write_text(json.dumps(record))

    pipeline = build_pipeline(*overrides)
    assert pipeline.config == old_pipeline.config
    pipeline.validate_run()
    assert build_pipeline(*overrides, "name=new").config.train.max_epochs == 40


def test_default_name_with_old_step_count_is_released_name():
    [config] = load_configs(["model=bert_tiny", "corpus.path=/data/wiki", "train.steps=10000"])
    assert config.name == "bert_tiny-wiki-0060d769"
