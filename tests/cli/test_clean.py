"""`bertmill clean` on a working directory without SLURM jobs. tests/slurm/test_queue.py covers those."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from bertmill.commands import clean
from bertmill.commands.clean import clean_workdir
from bertmill.runs import active_commands
from bertmill.runs.active_commands import acquire_deletion_lease, register_command
from bertmill.runs.pins import Pin
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.storage.leases import acquire_lease

ALL_KINDS = ["data", "checkpoints", "exports"]


@pytest.fixture
def run(trained_pipeline, tmp_path):
    """Return a finished run, in a moved copy of its working directory."""
    directory = tmp_path / "work/runs" / trained_pipeline.config.name
    for source_directory in [*trained_pipeline.run.data_directories.values(), trained_pipeline.run.directory]:
        output_directory = tmp_path / "work" / source_directory.relative_to(trained_pipeline.config.workdir)
        shutil.copytree(source_directory, output_directory, ignore=shutil.ignore_patterns("finetune", "exports"))
    return Run(directory)


@pytest.fixture
def workdir(run):
    return run.directory.parents[1]


@pytest.fixture
def unused_directory(run):
    """Return a data directory that no run uses, whose files are hard links to those of `run`."""
    directory = run.data_directories["tokens"]
    return shutil.copytree(directory, directory.with_name("0" * 16), copy_function=os.link)


def list_paths(directory):
    return set(directory.rglob("*"))


def build_other_config(run, **sections):
    return replace(run.config, workdir=str(run.directory.parents[1]), name="other", **sections)


def test_clean_deletes_only_what_it_is_told_to(run, workdir, unused_directory, capsys):
    step_export = shutil.copytree(run.export_directory, run.directory / "exports/step-00000001")
    initial_paths = list_paths(workdir)
    clean_workdir(workdir, None, [], delete=False)
    assert "would free 0 B" in capsys.readouterr().out
    assert list_paths(workdir) == initial_paths

    unused_paths = {unused_directory, *list_paths(unused_directory)}
    clean_workdir(workdir, None, [], delete=True)
    assert list_paths(workdir) == initial_paths - unused_paths
    clean_workdir(workdir, run, ["data"], delete=True)
    # The checkpoints cannot be exported without the vocabulary.
    assert list(workdir.glob("data/*/*")) == [run.data_directories["vocab"]]
    assert run.list_checkpoints()
    clean_workdir(workdir, None, ["checkpoints"], delete=True)
    assert not run.list_checkpoints()
    clean_workdir(workdir, run, ["data"], delete=True)
    assert not list(workdir.glob("data/*/*"))
    assert run.is_finished
    assert step_export.exists()


@pytest.mark.parametrize("need", ["unexported", "corrupt export", "leased", "pinned", "branch", "finetuning"])
def test_clean_keeps_directories_that_a_run_needs(run, workdir, need):
    if need == "unexported":
        shutil.rmtree(run.export_directory)
    elif need == "corrupt export":
        (run.export_directory / "model.safetensors").write_text("")
    elif need == "leased":
        Path(f"{run.directory}.lock").touch()
    elif need == "pinned":
        Pin(run.final_checkpoint, workdir.with_name("other") / "runs/branch").write()
    elif need == "branch":
        config = build_other_config(run, train=replace(run.config.train, branch_from=str(run.directory)))
        directories = {name: workdir / "data" / name / "other" for name in ("prepare", "vocab", "tokens")}
        Run.from_config(config).create_record(config, directories, 1)
    else:
        config = build_other_config(run, model=replace(run.config.model, pretrained=str(run.final_checkpoint)))
        config = replace(config, corpus=replace(config.corpus, path=[]))
        Run(config.run_directory / "finetune/task-0/seed-0").create_record(config, {}, 1)
    initial_paths = list_paths(workdir)
    clean_workdir(workdir, None, ALL_KINDS, delete=True)
    assert list_paths(workdir) == initial_paths


@pytest.mark.parametrize("record", ["{", '{"format_version": 99}'])
def test_unreadable_record_prevents_deletion(workdir, unused_directory, record):
    (workdir / "runs/other").mkdir()
    (workdir / "runs/other/run.json").write_text(record)
    with pytest.raises(UserError, match="Nothing was deleted: the needs of the run other are unknown"):
        clean_workdir(workdir, None, [], delete=True)
    assert unused_directory.exists()


def test_clean_keeps_links_and_files_of_the_user(run, workdir, unused_directory, tmp_path):
    outside_directory = shutil.copytree(unused_directory, tmp_path / "outside" / unused_directory.name)
    (workdir / "data/words").symlink_to(outside_directory.parent)
    unused_directory.with_name("1" * 16).symlink_to(outside_directory)
    for path in (unused_directory / "notes.txt", workdir / "data/corpus.txt", workdir / "data/prepare/corpus.txt"):
        path.touch()
    initial_paths = list_paths(tmp_path)
    clean_workdir(workdir, None, [], delete=True)
    assert list_paths(tmp_path) == initial_paths


def test_interrupted_deletion_leaves_only_trash(workdir, unused_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(clean, "discard_directory", lambda _: None)
        clean_workdir(workdir, None, [], delete=True)
    [trash_directory] = workdir.glob("data/tokens/0000*")
    assert trash_directory.suffix == ".deleted"
    clean_workdir(workdir, None, [], delete=True)
    assert not trash_directory.exists()


def test_clean_keeps_data_while_it_is_written_or_a_command_starts(run, workdir, unused_directory):
    for protection in (acquire_lease(unused_directory), register_command([build_other_config(run)])):
        with protection:
            clean_workdir(workdir, None, [], delete=True)
        assert unused_directory.exists()
    assert sorted(path.name for path in workdir.iterdir()) == ["data", "runs"]


def test_command_waits_for_deletion(run, workdir, monkeypatch):
    monkeypatch.setattr(active_commands, "_POLL_INTERVAL_SECONDS", 0)
    with acquire_deletion_lease(workdir):
        assert active_commands.is_leased(workdir / "clean")
    lease_states = [False, True, True, True]
    monkeypatch.setattr(active_commands, "is_leased", lambda _: lease_states.pop())
    with register_command([build_other_config(run)]):
        assert not lease_states
