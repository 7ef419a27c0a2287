"""Training on NFS, where deleting an open or mapped file only renames it, so its directory cannot be removed.

bindfs does the same, and needs no server.
"""

import shutil
import subprocess

import pytest
import torch

from bertmill.storage.tensors import load_tensors, save_tensors
from support.fault_injection import enable_prefetch_worker
from support.processes import run_cli_forked
from support.task_data import generate_reviews, write_table

DELETION_WARNING = "is no longer needed, but could not be deleted"


@pytest.fixture
def mounted_workdir(tmp_path):
    """Mount bindfs on the working directory of `tiny_overrides`."""
    if not (shutil.which("bindfs") and shutil.which("fusermount")):
        pytest.skip("requires bindfs")
    backing_directory = tmp_path / "backing"
    workdir = tmp_path / "work"
    backing_directory.mkdir()
    workdir.mkdir()
    result = subprocess.run(["bindfs", "--no-allow-other", backing_directory, workdir], capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"requires FUSE: {result.stderr}")
    yield workdir
    # The unmount is lazy, because this process may still have the token store mapped.
    subprocess.run(["fusermount", "-u", "-z", workdir], check=True)


def list_checkpoint_entries(run):
    return sorted(path.name for path in (run.directory / "checkpoints").iterdir())


def test_loaded_tensors_do_not_keep_their_file_open(mounted_workdir):
    path = mounted_workdir / "model.safetensors"
    save_tensors({"weight": torch.ones(3)}, path)
    tensors = load_tensors(path)
    path.unlink()
    assert not list(mounted_workdir.iterdir())
    assert tensors["weight"].tolist() == [1, 1, 1]


def test_resumed_run_with_prefetch_worker_prunes_its_initial_checkpoint(mounted_workdir, make_pipeline, tiny_overrides):
    pipeline = make_pipeline("train.checkpoint_every=2", "train.keep_checkpoints=6")
    pipeline.pretrain()
    for directory in pipeline.run.list_checkpoints()[:-1]:
        shutil.rmtree(directory)
    overrides = [*tiny_overrides, "train.checkpoint_every=2", "train.keep_checkpoints=1", "train.micro_batch_size=2"]
    result = run_cli_forked("pretrain", *overrides, before=enable_prefetch_worker)
    assert "resuming after step 2" in result.stderr
    assert DELETION_WARNING not in result.stderr
    assert list_checkpoint_entries(pipeline.run) == ["step-00000012"]


def test_finetuning_deletes_its_checkpoints(mounted_workdir, make_pipeline, tmp_path, capsys):
    task_path = write_table(tmp_path / "a.csv", generate_reviews(20))
    output_directory = make_pipeline(f"task.train={task_path}", "task.epochs=1", "task.init=random").finetune()
    assert DELETION_WARNING not in capsys.readouterr().err
    assert (output_directory / "results.json").exists()
    assert not list(output_directory.glob("seed-*/checkpoints"))


def test_checkpoint_that_another_program_has_open_does_not_end_run(mounted_workdir, make_pipeline, capsys):
    pipeline = make_pipeline("train.checkpoint_every=4", "train.keep_checkpoints=3")
    run = pipeline.run
    pipeline.pretrain()
    for directory in run.list_checkpoints()[:-1]:
        shutil.rmtree(directory)
    with (run.get_checkpoint_directory(4) / "model.safetensors").open("rb"):
        make_pipeline("train.checkpoint_every=4", "train.keep_checkpoints=1").pretrain()
    assert f"step-00000004.partial {DELETION_WARNING}" in capsys.readouterr().err
    assert list_checkpoint_entries(run) == ["step-00000004.partial", "step-00000012"]
