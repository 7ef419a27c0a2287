import re

import pytest

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.errors import UserError
from support.corpus_data import write_corpus


@pytest.fixture
def base_overrides(tiny_overrides, corpus, tmp_path):
    """The overrides of a tiny run on two sources, without a step count."""
    small_corpus = write_corpus(tmp_path / "small.jsonl", count=20, seed=1)
    overrides = [override for override in tiny_overrides if "train.steps" not in override]
    return [*overrides, f"corpus.path=[{corpus},{small_corpus}]"]


def build_pipeline(*overrides):
    return Pipeline(load_configs(overrides)[0])


def test_epochs_are_logged_before_training(base_overrides, capsys):
    pipeline = build_pipeline(*base_overrides, "train.steps=12")
    pipeline.pretrain()
    stream, _ = pipeline.data.build_dataset().get_train_batch(1)
    epochs = f"{12 * 8 / stream.example_count:.3g}"
    log = capsys.readouterr().err
    assert re.search(
        rf"1 to 12 +48 +8 +mixed +[\d,]+ +{epochs}\n +small +[\d.,]+ +{epochs}\n.*validation: mlm", log, re.S
    )


def test_count_epochs_follows_weights_and_long_phase(base_overrides):
    def build_dataset(weights):
        overrides = [f"corpus.weights={weights}", "examples.long_share=0.25", "examples.long_seq_len=64"]
        return build_pipeline(*base_overrides, *overrides, "train.steps=40").data.build_dataset()

    expected_epochs = []
    for fraction, weights in ((0.75, "[1,0]"), (0.25, "[0,1]")):
        dataset = build_dataset(weights)
        short_stream, _ = dataset.get_train_batch(1)
        long_stream, _ = dataset.get_train_batch(40)
        expected_epochs.append(8 * fraction * (30 / short_stream.example_count + 10 / long_stream.example_count))
    dataset = build_dataset("[3,1]")
    assert dataset.sizes.count_epochs(dataset.phases) == pytest.approx(expected_epochs)


def test_token_budgets_are_met_in_run_and_phase(base_overrides):
    phases = "phases=[{tokens:6000,initial_batch_share:0.5},{seq_len:64,weights:[1,1]}]"
    pipeline = build_pipeline(*base_overrides, "train.tokens=15000", phases, "train.log_every=1")
    pipeline.pretrain()
    run = pipeline.run
    token_counts = [row["tokens"] for row in run.read_metrics()]
    assert token_counts[run.config.phases[0]["steps"] - 1] == pytest.approx(6000, rel=0.07)
    assert token_counts[-1] == pytest.approx(15_000, rel=0.05)
    assert run.config.optim.warmup_steps == run.step_count // 10


def test_epoch_budget_reads_each_example_once(base_overrides):
    pipeline = build_pipeline(*base_overrides, "train.epochs=1", "train.batch_size=200")
    pipeline.pretrain()
    stream, _ = pipeline.data.build_dataset().get_train_batch(1)
    assert pipeline.run.step_count == stream.example_count // 200


def test_phases_beyond_budget_are_rejected(base_overrides):
    pipeline = build_pipeline(*base_overrides, "train.steps=10", "phases=[{steps:20},{}]")
    with pytest.raises(UserError, match="take 20 steps, which exceeds the 10 steps of the run"):
        pipeline.pretrain()
    assert not pipeline.run.exists


def test_inspect_shows_each_phase_and_source(base_overrides, capsys):
    main(["inspect", *base_overrides, "phases=[{name:main,steps:100},{name:anneal,epochs:2,weights:[0,1]}]"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    first_index = next(index for index, row in enumerate(rows) if row[:1] == ["anneal"])
    assert rows[first_index][-3:] == ["mixed", "0", "0"]
    assert rows[first_index + 1][0] == "small"
    assert float(rows[first_index + 1][-1]) == pytest.approx(2, abs=0.1)
    assert rows[first_index + 2][0] == "total"
