"""A checkpoint or an unfinished run is accepted wherever a model is."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pretrain import export
from bertmill.report.comparison import Comparison
from bertmill.runs.inheritance import load_run_configs
from bertmill.runs.resume import load_config_snapshot
from bertmill.runs.run import Run, read_results
from bertmill.runtime.errors import UserError
from bertmill.slurm import submit as submit_module
from support.commands import TINY_OVERRIDES
from support.task_data import generate_reviews, write_table

EMBEDDINGS_NAME = "encoder.embeddings.tokens.weight"


@pytest.fixture(scope="module")
def finished_workdir(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    overrides = ["name=parent", "train.checkpoint_every=3", "train.keep_checkpoints=4", "train.eval_every=6"]
    main(["pretrain", *TINY_OVERRIDES, f"corpus.path={corpus}", f"workdir={workdir}", *overrides])
    return workdir


@pytest.fixture
def run(finished_workdir, tmp_path):
    """A run of 12 steps that has reached step 6. `advance_run` gives it a later checkpoint."""
    shutil.copytree(finished_workdir, tmp_path / "work")
    run = Run(tmp_path / "work/runs/parent")
    for step in (9, 12):
        shutil.rmtree(run.get_checkpoint_directory(step))
    return run


@pytest.fixture
def advance_run(run, finished_workdir):
    def advance_run(step):
        """Save `step`, and prune all earlier checkpoints."""
        shutil.rmtree(run.directory / "checkpoints")
        source = Run(finished_workdir / "runs/parent").get_checkpoint_directory(step)
        shutil.copytree(source, run.get_checkpoint_directory(step))

    return advance_run


@pytest.fixture
def run_command(run, capsys, tmp_path):
    def run_command(*arguments):
        main([*arguments, f"workdir={tmp_path}/work", "wandb.mode=disabled"])
        return capsys.readouterr()

    return run_command


@pytest.fixture
def task_overrides(tmp_path):
    return [f"task.train={write_table(tmp_path / 'reviews.csv', generate_reviews(20))}", "task.epochs=1"]


def assert_has_checkpoint_weights(model, checkpoint_directory):
    expected = load_file(checkpoint_directory / "model.safetensors")
    torch.testing.assert_close(model.network.state_dict(), expected, rtol=0, atol=0)


def test_export_step_loads_in_transformers_and_leaves_run_unfinished(run, run_command):
    directory = Path(run_command("export", "name=parent", "export.step=3").out.strip())
    assert directory == run.directory / "exports/step-00000003"
    assert not run.is_finished
    model, loading_info = transformers.AutoModelForPreTraining.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    expected = load_file(run.get_checkpoint_directory(3) / "model.safetensors")[EMBEDDINGS_NAME]
    assert torch.equal(model.get_input_embeddings().weight, expected)
    card = (directory / "README.md").read_text()
    assert "step 3 of 12." in card
    assert "not validated at this step" in card

    validated_card = Path(run_command("export", "name=parent", "export.step=6").out.strip(), "README.md").read_text()
    assert "| val/mlm_loss |" in validated_card
    assert "Warning" not in validated_card


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export", "name=parent", "export.step=5"], "export.step: .* step 5. The available steps are 3, 6."),
        (["export", "name=other", "export.step=3"], "needs a pretraining run that has started"),
        (["predict", "model.pretrained=RUN/checkpoints/step-5", "predict.text=a"], "available steps are 3, 6."),
        (["predict", "name=parent", "export.step=3", "predict.text=a"], "applies only to `bertmill export`"),
        (["run", "name=parent", "export.step=3"], "applies only to `bertmill export`"),
        (["submit", "--dry-run", "name=parent", "export.step=3"], "applies only to `bertmill export`"),
    ],
)
def test_unusable_step_is_rejected(run, run_command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_command(*(argument.replace("RUN", str(run.directory)) for argument in arguments))
    assert not (run.directory / "exports").exists()


def test_predict_and_evaluate_accept_each_spelling_of_a_step(run, run_command, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sources = ["name=parent", f"model.pretrained={run.directory}"]
    sources += [f"model.pretrained=work/runs/parent/checkpoints/step-{step}" for step in ("6", "00000006", "3")]
    results = [run_command("predict", source, "predict.text=the [MASK]") for source in sources]
    assert "using step 6 of 12" in results[0].err
    assert [result.out == results[0].out for result in results] == [True, True, True, True, False]

    data_overrides = [f"corpus.path={corpus}", "corpus.validation_share=0.1", "examples.seq_len=48", "workers=1"]
    [row] = [row for row in run.read_metrics() if row["step"] == 6]
    for source in sources[:2]:
        scores = json.loads(run_command("evaluate", source, *data_overrides).out)
        assert scores["val/mlm_loss"] == pytest.approx(row["val/mlm_loss"], rel=1e-4)


def test_load_skips_corrupt_checkpoint_and_changes_no_checkpoint(run):
    assert_has_checkpoint_weights(bertmill.load(run.directory / "checkpoints/step-3"), run.get_checkpoint_directory(3))
    with (run.get_checkpoint_directory(6) / "model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    assert_has_checkpoint_weights(bertmill.load(run.directory), run.get_checkpoint_directory(3))
    with pytest.raises(UserError, match="step-00000006 is corrupt"):
        bertmill.load(run.get_checkpoint_directory(6))
    assert len(run.list_checkpoints()) == 2
    shutil.rmtree(run.directory / "checkpoints")
    with pytest.raises(UserError, match="no valid checkpoint yet"):
        bertmill.load(run.directory)


def test_load_takes_later_checkpoint_if_latest_is_pruned_first(run, advance_run, monkeypatch):
    load_live_checkpoint = export.load_live_checkpoint

    def prune_and_load(directory):
        advance_run(9)
        return load_live_checkpoint(directory)

    monkeypatch.setattr(export, "load_live_checkpoint", prune_and_load)
    assert_has_checkpoint_weights(bertmill.load(run.directory), run.get_checkpoint_directory(9))


def test_read_only_run_is_exported_to_cache(run, tmp_path, monkeypatch):
    # File permissions do not apply to root.
    monkeypatch.setattr(os, "access", lambda path, _: not Path(path).is_relative_to(run.directory))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    paths = sorted(run.directory.rglob("*"))
    assert_has_checkpoint_weights(bertmill.load(run.directory), run.get_checkpoint_directory(6))
    assert sorted(run.directory.rglob("*")) == paths
    assert list(tmp_path.glob("cache/bertmill/exports/*/step-00000006/config.json"))


def test_load_opens_unfinished_run_of_release(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/1a935a9.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = Run(tmp_path / "work/runs/fp16")
    assert_has_checkpoint_weights(bertmill.load(run.directory), run.get_checkpoint_directory(6))


def test_finetuning_resumes_with_its_step_and_then_takes_latest(run, advance_run, run_command, task_overrides):
    def finetune():
        return Path(run_command("finetune", "name=parent", *task_overrides).out.strip())

    directory = finetune()
    assert directory.name.startswith("reviews-step-6-")
    assert read_results(directory)["pretraining_step"] == 6
    advance_run(9)
    shutil.rmtree(directory / "model")
    for path in (directory / "results.json", directory / "seed-0/scores.json"):
        path.unlink()
    assert finetune() == directory
    assert finetune().name.startswith("reviews-step-9-")
    [ranking] = Comparison([run.directory]).task_rankings
    assert sorted(result.name for result in ranking.results) == ["parent, step 6", "parent, step 9"]
    assert not run.is_finished


def test_continued_run_resumes_with_its_step_after_parent_finishes(run, advance_run, make_continued_pipeline):
    overrides = [f"model.pretrained={run.directory}", "train.steps=2"]
    child_run = Run(make_continued_pipeline(*overrides).pretrain())
    assert child_run.config.model.pretrained == str(run.get_checkpoint_directory(6))
    expected_weights = load_file(child_run.final_checkpoint / "model.safetensors")
    advance_run(12)
    main(["export", "name=parent", f"workdir={run.directory.parents[1]}"])
    shutil.rmtree(child_run.directory / "checkpoints")
    assert make_continued_pipeline(*overrides).pretrain() == child_run.directory
    weights = load_file(child_run.final_checkpoint / "model.safetensors")
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)


def test_pruning_changes_neither_name_nor_dropout_of_continued_run(run, advance_run, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = ["model.pretrained=work/runs/parent/checkpoints/step-00000006", f"corpus.path={corpus}"]
    [config] = load_run_configs(overrides)
    assert config.model.dropout == run.config.model.dropout == 0
    advance_run(9)
    assert load_run_configs(overrides) == [config]


def test_imported_vocabulary_of_unfinished_run_has_its_tokens(run, corpus, tmp_path):
    overrides = [f"vocab.pretrained={run.directory}", f"corpus.path={corpus}", f"workdir={tmp_path}/other", "workers=1"]
    vocab_directory = Pipeline(load_configs(overrides)[0]).data.build_vocab()
    assert (vocab_directory / "vocab.txt").read_bytes() == (run.data_directories["vocab"] / "vocab.txt").read_bytes()


def test_queued_finetuning_keeps_its_step_after_pruning(run, advance_run, task_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(submit_module, "run_slurm_command", lambda *_, **__: "7")
    overrides = [f"model.pretrained={run.directory}", f"workdir={tmp_path}/other", "wandb.mode=disabled"]
    main(["submit", *overrides, *task_overrides])
    advance_run(9)
    [snapshot_path] = tmp_path.glob("other/runs/*/slurm/001/config.json")
    repeated_pipeline = Pipeline(load_configs([*overrides, *task_overrides])[0])
    directory = Pipeline(load_config_snapshot(snapshot_path)).finetune()
    assert read_results(directory)["pretraining_step"] == 6
    assert repeated_pipeline.finetuning_plan.directory == directory


def test_separately_launched_ranks_must_name_the_step(run, task_overrides, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match="could select different steps"):
        Pipeline(load_configs([f"model.pretrained={run.directory}", *task_overrides])[0])
