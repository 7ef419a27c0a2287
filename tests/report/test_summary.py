"""The models × tasks table: its rows, its split, the selection of fine-tunings, and the averages."""

import random
from statistics import mean, stdev

import pytest

from bertmill.report.comparison import Comparison
from bertmill.report.summary import Summary
from bertmill.report.tables import iter_validation_records
from bertmill.runs.run import Run
from support.stored_results import load_config, write_finetuning, write_pretraining

AVERAGE = "average: 0–1 scores"


def build_summary(runs_root):
    return Summary(Comparison(sorted(runs_root.iterdir())))


def collect_records(runs_root):
    return {record["run"]: record for record in build_summary(runs_root).iter_records()}


def test_average_std_is_that_of_per_seed_averages(tmp_path):
    write_finetuning(tmp_path / "a", "x", [0.5, 0.7])
    write_finetuning(tmp_path / "a", "y", [0.9, 0.8])
    write_finetuning(tmp_path / "b", "x", [0.1, 0.2])
    write_finetuning(tmp_path / "b", "y", [0.3])
    records = collect_records(tmp_path)
    assert records["a"]["x: accuracy"] == pytest.approx(0.6)
    assert records["a"]["x: accuracy std"] == pytest.approx(stdev([0.5, 0.7]))
    assert records["a"][AVERAGE] == pytest.approx(0.725)
    assert records["a"][f"{AVERAGE} std"] == pytest.approx(stdev([0.7, 0.75]))
    assert records["b"][AVERAGE] == pytest.approx(0.225)
    assert records["b"][f"{AVERAGE} std"] is None
    table = build_summary(tmp_path).build_table()
    assert "over 1 to 2 seeds" in table.note
    assert {row_index for row_index, _ in table.best_cells} == {0}


def test_average_omits_row_that_lacks_a_task(tmp_path):
    for name, titles in {"a": "xyz", "b": "xyz", "c": "x"}.items():
        for title in titles:
            write_finetuning(tmp_path / name, title, [0.5])
    records = collect_records(tmp_path)
    assert [record[AVERAGE] for record in records.values()] == [0.5, 0.5, None]
    note = build_summary(tmp_path).build_table().note
    assert "covers x, y, z." in note
    assert "has no average" in note


@pytest.mark.parametrize("seed", range(10))
def test_every_average_covers_exactly_the_listed_tasks(tmp_path, seed):
    rng = random.Random(seed)
    scores = {name: {title: rng.random() for title in rng.sample("wxyz", rng.randint(2, 4))} for name in "abc"}
    for name, scores_by_title in scores.items():
        for title, score in scores_by_title.items():
            write_finetuning(tmp_path / name, title, [score])
    for name, record in collect_records(tmp_path).items():
        titles = record[f"{AVERAGE} tasks"].split(", ")
        assert len(titles) >= 2
        if scores[name].keys() >= set(titles):
            assert record[AVERAGE] == pytest.approx(mean(scores[name][title] for title in titles))
        else:
            assert record[AVERAGE] is None


def test_average_separates_correlations_and_counts_examples_once(tmp_path):
    write_finetuning(tmp_path / "a", "x", [0.8])
    write_finetuning(tmp_path / "a", "x", [0.1], metric="f1")
    write_finetuning(tmp_path / "a", "y", [0.6], metric="micro_f1")
    write_finetuning(tmp_path / "a", "cola", [-0.2], metric="matthews")
    write_finetuning(tmp_path / "a", "stsb", [0.4], metric="spearman")
    record = collect_records(tmp_path)["a"]
    assert record["x (2): f1"] == 0.1
    assert record[AVERAGE] == pytest.approx(0.7)
    assert record["average: correlations"] == pytest.approx(0.1)


def test_summary_shows_test_score_of_best_finetuning_on_dev(tmp_path):
    write_finetuning(tmp_path / "a", "x", [0.5], [0.9], lr=0.1)
    write_finetuning(tmp_path / "a", "x", [0.6], [0.4], lr=0.2)
    write_finetuning(tmp_path / "a", "x", [0.3], [0.2], init="random")
    table = build_summary(tmp_path).build_table()
    assert table.title == "Test scores"
    assert "[1] task.lr=0.2." in table.note
    assert table.rows == [
        {"run": "a", "x\naccuracy": "0.400\nbest of 2 [1]"},
        {"run": "a, random init", "x\naccuracy": "0.200"},
    ]

    write_finetuning(tmp_path / "a", "y", [0.7])
    record = collect_records(tmp_path)["a"]
    assert (record["split"], record["x: accuracy"], record["x: tried"]) == ("dev", 0.6, 2)


def test_run_that_only_finetunes_hub_model_has_its_full_name(tmp_path):
    for name, hub_name in [("bert-base-uncased", "google-bert/bert-base-uncased"), ("bert-base-cased", "a/b")]:
        directory = write_finetuning(tmp_path / f"{name}-0123abcd", "x", [0.5])
        Run(directory / "seed-0").create_record(load_config(f"model.pretrained={hub_name}"), {}, 1)
    assert list(collect_records(tmp_path)) == ["bert-base-cased", "bert-base-uncased"]


def test_swept_model_key_is_shown_beside_another_model(tmp_path):
    write_pretraining(tmp_path / "a", [3], settings={"model.dropout": 0.0})
    write_pretraining(tmp_path / "b", [3], settings={"model.dropout": 0.2})
    write_pretraining(tmp_path / "c", [3], settings={"model.name": "bert_mini"})
    assert Comparison(sorted(tmp_path.iterdir())).differing_settings == {
        "a": "model.name=bert_tiny model.dropout=0.0",
        "b": "model.name=bert_tiny model.dropout=0.2",
        "c": "model.name=bert_mini",
    }


def test_runs_with_different_objective_classes_are_not_ranked_together(tmp_path):
    write_pretraining(tmp_path / "a", [3])
    write_pretraining(tmp_path / "b", [2], settings={"objective._target_": "lab.SpanObjective"})
    _, group = Comparison(sorted(tmp_path.iterdir())).pretraining_groups
    assert "different objective" in group.note


def test_validation_records_of_continued_run_start_at_step_zero(tmp_path):
    (tmp_path / "a").mkdir()
    Run(tmp_path / "a").append_metrics({"step": 0, "tokens": 0, "val/mlm_loss": 5})
    write_pretraining(tmp_path / "a", [4, 3], settings={"model.pretrained": "a/b"})
    records = iter_validation_records(Comparison([tmp_path / "a"]))
    assert [(record["step"], record["seconds"], record["value"]) for record in records] == [
        (0, 0, 5),
        (1, 2, 4),
        (2, 4, 3),
    ]
