"""`run`, `submit` and `status` derive the pending stages from one graph, and must agree on them."""

import os
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline import handoff, model_stages
from bertmill.pipeline.graph import list_pending_stages
from bertmill.slurm import submit as submit_module
from support.corpus_data import write_corpus
from support.fault_injection import inject_signal_after
from support.processes import run_cli_forked
from support.task_data import generate_reviews, write_table

DATA_STAGES = ["prepare", "vocab", "examples"]
PRETRAINING_STAGES = [*DATA_STAGES, "pretrain", "export"]


@pytest.fixture
def task_overrides(tmp_path):
    return [f"task.train={write_table(tmp_path / 'a.csv', generate_reviews(20))}", "task.epochs=1"]


def list_dry_run_stages(overrides, capsys):
    capsys.readouterr()
    main(["submit", "--dry-run", *overrides])
    return re.findall(r"^==> .*/(\w+)\.sbatch$", capsys.readouterr().err, re.MULTILINE)


def list_incomplete_status_stages(overrides, capsys):
    capsys.readouterr()
    main(["status", *overrides])
    rows = re.findall(r"^ (\w+)(?: \S+-\w{8})?  +(\w+)", capsys.readouterr().out, re.MULTILINE)
    return [name for name, state in rows[1:] if state != "done"]


def get_output_versions(pipeline):
    """Map each stage name to the modification time of a file that the stage writes last, or None if it is missing."""
    paths = {name: pipeline.data.directories[name] / "manifest.json" for name in DATA_STAGES}
    paths["pretrain"] = pipeline.run.directory / "checkpoints/step-00000012/manifest.json"
    paths["export"] = pipeline.run.export_directory / "manifest.json"
    if pipeline.config.task.is_configured:
        paths["finetune"] = pipeline.finetuning_plan.directory / "results.json"
    return {name: path.stat().st_mtime_ns if path.exists() else None for name, path in paths.items()}


def list_executed_stages(pipeline, overrides):
    versions_before = get_output_versions(pipeline)
    main(["run", *overrides])
    return [name for name, version in get_output_versions(pipeline).items() if version != versions_before[name]]


@pytest.mark.parametrize(
    ("deleted_outputs", "expected_stages"),
    [
        ([], []),
        (["export"], ["export"]),
        (["checkpoints"], []),
        (["checkpoints", "export"], ["pretrain", "export"]),
        (["examples", "checkpoints", "export"], ["examples", "pretrain", "export"]),
        (["prepare", "vocab", "tokens", "examples", "checkpoints", "export"], PRETRAINING_STAGES),
    ],
)
def test_run_submit_and_status_agree_on_pending_stages(
    tiny_overrides, make_pipeline, capsys, deleted_outputs, expected_stages
):
    pipeline = make_pipeline()
    pipeline.run_all()
    for name in deleted_outputs:
        shutil.rmtree(pipeline.data.directories.get(name, pipeline.run.directory / name))
    assert list_dry_run_stages(tiny_overrides, capsys) == expected_stages
    assert list_incomplete_status_stages(tiny_overrides, capsys) == expected_stages
    assert list_executed_stages(pipeline, tiny_overrides) == expected_stages


def test_run_submit_and_status_agree_on_pending_finetuning(tiny_overrides, task_overrides, make_pipeline, capsys):
    overrides = [*tiny_overrides, *task_overrides]
    pipeline = make_pipeline(*task_overrides)
    assert list_dry_run_stages(overrides, capsys) == [*PRETRAINING_STAGES, "finetune"]
    assert list_executed_stages(pipeline, overrides) == [*PRETRAINING_STAGES, "finetune"]

    # A complete fine-tuning no longer needs its encoder.
    shutil.rmtree(pipeline.run.export_directory)
    assert list_dry_run_stages(overrides, capsys) == []
    assert list_executed_stages(pipeline, overrides) == []

    (pipeline.finetuning_plan.directory / "results.json").unlink()
    shutil.rmtree(pipeline.finetuning_plan.directory / "model")
    shutil.rmtree(pipeline.finetuning_plan.directory / "seed-0")
    assert list_dry_run_stages(overrides, capsys) == ["export", "finetune"]
    assert list_incomplete_status_stages(overrides, capsys) == ["export", "finetune"]
    assert list_executed_stages(pipeline, overrides) == ["export", "finetune"]


def test_exported_run_without_checkpoints_is_used_without_training(
    tiny_overrides, task_overrides, make_pipeline, monkeypatch, capsys
):
    pipeline = make_pipeline("name=mine")
    pipeline.run_all()
    shutil.rmtree(pipeline.run.directory / "checkpoints")
    monkeypatch.setattr(model_stages, "pretrain", lambda *_: pytest.fail("The run was trained again."))
    workdir_override = tiny_overrides[-1]
    for arguments in (
        ["pretrain", *tiny_overrides],
        ["export", *tiny_overrides],
        ["export", workdir_override],
        ["predict", workdir_override, "predict.text=the [MASK]"],
        ["finetune", workdir_override, *task_overrides, "wandb.mode=disabled"],
    ):
        main([*arguments, "name=mine"])
        assert capsys.readouterr().out


def test_export_of_interrupted_run_fails_with_working_advice(tiny_overrides, make_pipeline):
    overrides = [*tiny_overrides, "name=mine", "train.checkpoint_every=4"]
    inject_signal = partial(inject_signal_after, "bertmill.training.checkpoints", "commit_directory", signal.SIGINT)
    result = run_cli_forked("export", *overrides, before=inject_signal, check=False)
    assert "To resume, use `bertmill run`" in result.stderr
    run = make_pipeline("name=mine").run
    expected_checkpoints = run.list_checkpoints()
    for export_overrides in (overrides, [tiny_overrides[-1], "name=mine"]):
        with pytest.raises(SystemExit, match=r"no final checkpoint.*`bertmill run` or `bertmill submit`"):
            main(["export", *export_overrides])
    assert run.list_checkpoints() == expected_checkpoints
    main(["run", *overrides])
    assert run.export_directory.exists()


def test_export_of_run_canceled_in_queue_does_no_work(tiny_overrides, make_pipeline, monkeypatch):
    monkeypatch.setattr(submit_module, "run_slurm_command", lambda *_, **__: "7")
    main(["submit", *tiny_overrides])
    with pytest.raises(SystemExit, match="no final checkpoint"):
        main(["export", *tiny_overrides])
    assert not make_pipeline().data.directories["prepare"].exists()


def test_run_and_submit_both_reject_complete_finetuning_of_changed_corpus(tiny_overrides, task_overrides, tmp_path):
    corpus_path = write_corpus(tmp_path / "corpus.jsonl")
    overrides = [*tiny_overrides, *task_overrides, f"corpus.path={corpus_path}"]
    main(["run", *overrides])
    write_corpus(corpus_path, seed=1)
    for command in (["run"], ["submit", "--dry-run"]):
        with pytest.raises(SystemExit, match="corpus or vocabulary has changed"):
            main([*command, *overrides])


def test_list_pending_stages_omits_complete_stages(make_pipeline):
    assert list(list_pending_stages(make_pipeline())) == PRETRAINING_STAGES
    make_pipeline().data.build_examples()
    assert list(list_pending_stages(make_pipeline())) == ["pretrain", "export"]
    two_phase_pipeline = make_pipeline("examples.long_share=0.5", "examples.long_seq_len=64")
    assert next(iter(list_pending_stages(two_phase_pipeline))) == "examples"
    make_pipeline().pretrain()
    assert list(list_pending_stages(make_pipeline())) == ["export"]


def test_deleted_shards_are_not_rebuilt_once_tokenized(tiny_overrides, make_pipeline, capsys):
    make_pipeline().data.build_examples()
    shutil.rmtree(make_pipeline().data.directories["prepare"])
    overrides = [*tiny_overrides, "examples.seq_len=32"]
    expected_stages = ["examples", "pretrain", "export"]
    assert list_dry_run_stages(overrides, capsys) == expected_stages
    assert list_executed_stages(make_pipeline("examples.seq_len=32"), overrides) == expected_stages


def test_unfinished_run_resumes_on_recorded_data_without_corpus(make_pipeline, tmp_path):
    corpus_path = write_corpus(tmp_path / "corpus.jsonl")
    run_directory = make_pipeline(f"corpus.path={corpus_path}").pretrain()
    shutil.rmtree(run_directory / "checkpoints")
    corpus_path.unlink()
    pipeline = make_pipeline(f"corpus.path={corpus_path}")
    assert list(list_pending_stages(pipeline)) == ["pretrain", "export"]
    assert pipeline.run_all().exists()


def test_finetune_retrains_corrupt_final_checkpoint_before_export(make_pipeline, task_overrides):
    pipeline = make_pipeline(*task_overrides, "train.checkpoint_every=8")
    pipeline.pretrain()
    os.truncate(pipeline.run.final_checkpoint / "model.safetensors", 100)
    assert (pipeline.finetune() / "results.json").exists()


@pytest.mark.parametrize(
    ("command", "has_task", "expected_calls"),
    [
        ("run", False, ["pretrain"]),
        ("run", True, ["pretrain", "finetune"]),
        ("finetune", True, ["pretrain", "finetune"]),
        ("pretrain", True, ["pretrain"]),
        ("export", False, ["pretrain"]),
        ("examples", False, []),
        ("inspect", False, []),
    ],
)
def test_nonzero_rank_runs_only_distributed_stages(
    tiny_overrides, task_overrides, monkeypatch, capsys, command, has_task, expected_calls
):
    calls = []
    # There is no rank 0 to wait for.
    monkeypatch.setattr(handoff, "_HEARTBEAT_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(model_stages, "pretrain", lambda *_: calls.append("pretrain"))
    monkeypatch.setattr(model_stages, "finetune", lambda *_: calls.append("finetune"))
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    overrides = [*tiny_overrides, *task_overrides] if has_task else tiny_overrides
    main([command, *overrides])
    assert calls == expected_calls
    assert capsys.readouterr().out == ""
    assert not Path(load_configs(overrides)[0].workdir, "runs").exists()
