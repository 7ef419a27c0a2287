import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import run_cli_subprocess
from support.processes import run_cli_forked

REPOSITORY_ROOT = Path(__file__).parents[2]


def list_imported_modules(*arguments):
    import_log = run_cli_subprocess(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.rpartition("|")[2].strip() for line in import_log.splitlines()}


def run_python_module(*arguments):
    subprocess.run([sys.executable, "-m", *arguments], check=True, capture_output=True)


def test_help_and_data_stages_skip_heavy_imports(tiny_overrides):
    assert not list_imported_modules("finetune", "--help") & {"hydra", "numpy", "torch"}
    modules = list_imported_modules("examples", *tiny_overrides)
    assert "tokenizers" in modules
    assert "torch" not in modules


def test_run_prints_only_output_directory_to_stdout(tiny_overrides):
    process = run_cli_subprocess("run", *tiny_overrides, "wandb.mode=offline")
    assert (Path(process.stdout.removesuffix("\n")) / "model.safetensors").exists()
    assert "validation" in process.stderr
    assert "Warning" not in process.stderr


@pytest.mark.parametrize("override", ["train.stpes=3", "corpus.path=/no/such/path", "corpus.path="])
def test_run_reports_invalid_override_in_one_line_before_any_work(tiny_overrides, tmp_path, override):
    process = run_cli_subprocess("run", *tiny_overrides, override, check=False)
    assert process.returncode == 1
    assert process.stdout == ""
    assert process.stderr.count("\n") == 1
    assert override.partition("=")[0] in process.stderr
    assert not (tmp_path / "work").exists()


def test_export_selects_run_by_name(tiny_overrides, make_pipeline):
    run_directory = make_pipeline("name=mine").pretrain()
    workdir_override = tiny_overrides[-1]
    assert run_cli_forked("export", workdir_override, "name=mine").stdout == f"{run_directory}/export\n"


def test_multirun_shares_token_store(tiny_overrides, tmp_path):
    process = run_cli_forked("examples", "--multirun", *tiny_overrides, "examples.seq_len=16,32")
    assert len(set(process.stdout.split())) == 2
    assert len(list((tmp_path / "work/data/tokens").iterdir())) == 1


def test_inspect_shows_first_training_examples(tiny_overrides, make_pipeline):
    lines = run_cli_forked("inspect", *tiny_overrides, "inspect.json=true", "inspect.count=11").stdout.splitlines()
    stream = make_pipeline().data.build_dataset().get_train_batch(1)[0]
    assert list(map(json.loads, lines)) == list(stream.collate_examples(range(11)).iter_examples())
    output = run_cli_forked("inspect", *tiny_overrides).stdout
    assert all(fragment in output for fragment in ("⟦[MASK]", "[SEP]", "documents", "Example 5"))


@pytest.mark.slow
def test_demo_runs_from_wheel_outside_checkout(tmp_path):
    site_directory = tmp_path / "site"
    run_python_module("build", "--no-isolation", "--outdir", tmp_path, REPOSITORY_ROOT)
    run_python_module("pip", "install", "--no-deps", "--no-index", "--target", site_directory, *tmp_path.glob("*.whl"))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site_directory)}}

    assert (site_directory / "bertmill/py.typed").is_file()

    # The demo fails without the wheel's recipe, which proves that the wheel is used and not the checkout.
    recipe_path = site_directory / "bertmill/bundled/pipelines/demo.yaml"
    hidden_path = recipe_path.rename(tmp_path / "hidden")
    assert "pipeline=demo does not exist" in run_cli_subprocess("demo", check=False, **options).stderr
    hidden_path.rename(recipe_path)

    process = run_cli_subprocess("demo", "train.steps=20", "train.eval_examples=32", "task.max_examples=300", **options)
    assert all(fragment in process.stderr for fragment in ("[MASK]", "predicts the library", "\nTry next"))
    assert Path(process.stdout.strip()).is_relative_to(tmp_path)
