"""A working directory written by release 1a935a9 must open unchanged; see write_fixture.py.

The tests use the command line only, so that they do not depend on any Python identifier.
"""

import csv
import json
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

import bertmill
from bertmill.cli.main import main

FIXTURE_PREFIX = Path(__file__).with_name("1a935a9")
EXPECTED = json.loads(FIXTURE_PREFIX.with_suffix(".json").read_text("utf-8"))
TIMING_KEYS = ("tokens_per_s", "utilization")
QUEUED_CONFIG = "work/runs/queued/slurm/001/config.json"


def extract_fixture(directory):
    with tarfile.open(FIXTURE_PREFIX.with_suffix(".tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    """A copy that no test writes to."""
    return extract_fixture(tmp_path_factory.mktemp("released"))


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(extract_fixture(tmp_path))
    return tmp_path


@pytest.fixture
def run_command(capsys):
    def run(*arguments):
        main(arguments)
        return capsys.readouterr().out

    return run


def queue_released_run(released_directory, name):
    """Make `name` a run that the release submitted, so that it is built as the release would, and return `name=`."""
    submission_directory = Path("work/runs", name, "slurm/001")
    submission_directory.mkdir(parents=True)
    shutil.copy(released_directory / QUEUED_CONFIG, submission_directory)
    return f"name={name}"


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_metrics(run_directory):
    return [json.loads(line) for line in Path(run_directory, "metrics.jsonl").read_text().splitlines()]


def list_file_versions(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def assert_matches(actual, expected, tolerance=1e-4):
    """Compare JSON values. Floats get a tolerance, because CPUs differ in rounding; timings are skipped."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected.keys() - TIMING_KEYS:
            assert_matches(actual[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_matches(actual_item, expected_item, tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
    else:
        assert actual == expected


@pytest.mark.parametrize("name", EXPECTED["stages"])
def test_finished_stage_is_reused_without_writing(project_directory, run_command, name):
    stage = EXPECTED["stages"][name]
    file_versions = list_file_versions(project_directory)
    assert run_command(*stage["arguments"]).strip() == str(project_directory / stage["output"])
    assert list_file_versions(project_directory) == file_versions


@pytest.mark.parametrize("name", EXPECTED["queries"])
def test_query_output_matches_release(project_directory, released_directory, run_command, name):
    query = EXPECTED["queries"][name]
    if query["arguments"][0] == "evaluate":
        # This selects the released validation split. A new one excludes the sentences that the model was trained on.
        query = query | {"arguments": [*query["arguments"], queue_released_run(released_directory, "scored")]}
    assert_matches([json.loads(line) for line in run_command(*query["arguments"]).splitlines()], query["rows"])


@pytest.mark.parametrize(("name", "tolerance"), [("fp32", 1e-4), ("fp16", 2e-2)])
def test_interrupted_run_resumes_with_release_metrics(project_directory, run_command, name, tolerance):
    run = EXPECTED["interrupted"][name]
    recorded_rows = read_metrics(run["output"])
    assert run_command(*run["arguments"]).strip() == str(project_directory / run["output"])
    rows = read_metrics(run["output"])
    assert rows[: len(recorded_rows)] == recorded_rows
    assert_matches(rows, run["metrics"], tolerance)


@pytest.mark.parametrize("name", EXPECTED["stages"])
def test_load_opens_released_model(released_directory, name):
    model = bertmill.load(released_directory / EXPECTED["stages"][name]["output"])
    hidden_states, _ = model.encode(["the old mill"])
    assert hidden_states[0].shape == (5, 8)
    assert model(["the old mill"])[0].isfinite().all()


def test_compare_writes_release_tables(project_directory, run_command):
    report_directory = Path(run_command("compare").splitlines()[-1])
    for file_name, expected_rows in EXPECTED["report"].items():
        text = (report_directory / file_name).read_text("utf-8-sig")
        rows = list(csv.DictReader(text.replace(str(project_directory), EXPECTED["directory"]).splitlines()))
        assert [row | {"note": ""} for row in rows] == [row | {"note": ""} for row in expected_rows]


def test_status_reads_released_records(project_directory, run_command, monkeypatch):
    monkeypatch.setenv("PATH", "")  # The recorded job id must not be looked up on this machine's cluster.
    output = run_command("status")
    assert output.count(" done ") == 31
    assert "4242" in output
    assert "4/40" in output


def test_queued_array_tasks_partition_their_pass(project_directory, run_command, monkeypatch):
    config_path = Path(QUEUED_CONFIG)
    config_path.write_text(config_path.read_text().replace(EXPECTED["directory"], str(project_directory)))
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    passes = [("prepare", "reading", 2), ("prepare", "splitting", 4), ("examples", "tokenising", 4)]
    for stage, pass_name, marker_count in passes:
        assert f"{stage} --share {pass_name} " in config_path.with_name(f"{pass_name}.sbatch").read_text()
        for task_index in range(2):
            monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task_index))
            run_command(stage, "--share", pass_name, "--frozen", QUEUED_CONFIG)
            markers = list(Path().glob(f"work/data/*/*.partial/.scratch/{pass_name}-*.json"))
            assert len(markers) == marker_count // 2 * (task_index + 1)
    output_directory = run_command("examples", "--frozen", QUEUED_CONFIG).strip()
    assert Path(f"{output_directory}.job").exists()


@pytest.mark.parametrize(
    ("name", "run_name"), [("bert", "bert_tiny-english-65f3639c"), ("lstm", "lstm_tiny-english-668e3dad")]
)
def test_default_run_name_is_unchanged(run_command, name, run_name):
    arguments = EXPECTED["stages"][name]["arguments"]
    arguments = [argument.replace("english.jsonl", "/srv/lab/project/english.jsonl") for argument in arguments]
    arguments = [argument.replace("chinese.jsonl", "/srv/lab/project/chinese.jsonl") for argument in arguments]
    assert f"\nname: {run_name}\n" in run_command(*arguments, "--cfg", "job")


def test_data_stages_rebuild_released_bytes(project_directory, released_directory, run_command):
    shutil.rmtree("work")
    for name in ("bert", "modernbert"):
        run_command(
            "examples", *EXPECTED["stages"][name]["arguments"][1:], queue_released_run(released_directory, name)
        )
    directories = sorted(path.relative_to("work/data").as_posix() for path in Path().glob("work/data/*/*/"))
    assert directories == [
        "examples/74ae20fc6d8ac2f2",
        "examples/9a41612fa584ac58",
        "examples/e7a58f2bda42d1f4",
        "prepare/71f71890a8deb1e1",
        "tokens/47b204940aaed29f",
        "vocab/4f208be3a1e99216",
        "words/501c196a9406c878",
    ]
    for path in Path("work").rglob("*.npy"):
        assert path.read_bytes() == (released_directory / path).read_bytes()
    for path in Path("work").rglob("manifest.json"):
        manifest = read_json(path)
        released_manifest = read_json(released_directory / path)
        assert manifest.pop("checksums").keys() == manifest["files"].keys()
        assert manifest.pop("files").keys() == released_manifest.pop("files").keys()
        if manifest["stage"] == "prepare":
            # The release did not record the text column.
            assert released_manifest["counts"].pop("files") == {"JSON Lines": 2}
            assert manifest["counts"].pop("files") == {"JSON Lines (column “text”)": 2}
        assert manifest == released_manifest


@pytest.mark.parametrize("name", ["bert", "modernbert", "bilstm", "lstm"])
def test_pretraining_from_scratch_writes_released_records(project_directory, released_directory, run_command, name):
    stage = EXPECTED["stages"][name]
    shutil.rmtree("work/runs")
    run_directory = Path(run_command(*stage["arguments"], queue_released_run(released_directory, name)).strip()).parent
    released_run = (released_directory / stage["output"]).parent
    assert_matches(read_metrics(run_directory), read_metrics(released_run), tolerance=1e-3)
    assert read_json(run_directory / "export/config.json") == read_json(released_run / "export/config.json")
    for key in ("parameters", "vocabulary", "validation"):
        assert read_json(run_directory / "summary.json")[key] == read_json(released_run / "summary.json")[key]
    for key in ("steps", "data"):
        assert read_json(run_directory / "run.json")[key] == read_json(released_run / "run.json")[key]
    checkpoint = "checkpoints/step-00000008"
    manifests = [read_json(directory / checkpoint / "manifest.json") for directory in (run_directory, released_run)]
    assert_matches(manifests[0]["state"], manifests[1]["state"])
    for path in (f"{checkpoint}/model.safetensors", f"{checkpoint}/optimizer.safetensors", "export/model.safetensors"):
        torch.testing.assert_close(load_file(run_directory / path), load_file(released_run / path), rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["classify", "random", "regress", "tag", "qa"])
def test_finetuning_from_scratch_writes_released_records(project_directory, released_directory, run_command, name):
    stage = EXPECTED["stages"][name]
    released_output = released_directory / stage["output"]
    shutil.rmtree(stage["output"])
    output_directory = Path(run_command(*stage["arguments"]).strip())
    # The release hashed the modification times of `model.pretrained` into the name. Now its contents are hashed.
    has_pretrained_path = any(argument.startswith("model.pretrained=") for argument in stage["arguments"])
    assert (output_directory.name == released_output.name) != has_pretrained_path
    assert read_json(output_directory / "model/config.json") == read_json(released_output / "model/config.json")
    results = read_json(output_directory / "results.json")
    released_results = read_json(released_output / "results.json")
    assert results.keys() == released_results.keys() | {"columns"}
    assert all(columns["text"] and columns["label"] for columns in results["columns"].values())
    for key in ("title", "baseline", "labels", "data", "digest", "settings", "parameters"):
        assert_matches(results[key], released_results[key])
    assert_matches(read_metrics(output_directory / "seed-0")[0], read_metrics(released_output / "seed-0")[0], 1e-3)


def test_finished_run_accepts_touched_corpus_and_rejects_edited_one(project_directory, run_command):
    stage = EXPECTED["stages"]["bert"]
    corpus_path = Path("english.jsonl")
    corpus_path.touch()
    assert run_command(*stage["arguments"]).strip() == str(project_directory / stage["output"])
    corpus_path.write_text(corpus_path.read_text().replace("mill", "hill", 1))
    os.utime(corpus_path, (1, 1))
    with pytest.raises(SystemExit, match="has changed since"):
        run_command(*stage["arguments"])


def test_deleted_data_of_interrupted_run_is_rebuilt(project_directory, run_command):
    run = EXPECTED["interrupted"]["fp32"]
    shutil.rmtree("work/data")
    run_command(*run["arguments"])
    assert_matches(read_metrics(run["output"]), run["metrics"])


def test_changed_corpus_that_cannot_be_compared_is_rejected(project_directory, run_command):
    shutil.rmtree("work/data/prepare")
    Path("english.jsonl").write_text(Path("english.jsonl").read_text().replace("mill", "hill"))
    with pytest.raises(SystemExit, match="set name=bilstm and remove"):
        run_command(*EXPECTED["stages"]["bilstm"]["arguments"])
    assert run_command("export", "name=bilstm").strip() == str(project_directory / "work/runs/bilstm/export")


def test_data_that_is_rebuilt_with_other_text_is_rejected(project_directory, run_command):
    """An edit that keeps the size and the modification time has the same effect as a changed reader."""
    corpus_path = Path("english.jsonl")
    status = corpus_path.stat()
    corpus_path.write_text(corpus_path.read_text().replace("mill", "q zj"))
    os.utime(corpus_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    shutil.rmtree("work/data")
    shutil.rmtree("work/runs/bilstm/export")
    with pytest.raises(SystemExit, match="differs from what the run was trained on"):
        run_command(*EXPECTED["interrupted"]["fp32"]["arguments"])
    with pytest.raises(SystemExit, match="differs from the vocabulary"):
        run_command(*EXPECTED["stages"]["bilstm"]["arguments"])


def test_continued_pretraining_does_not_validate_on_training_text_of_released_run(project_directory, run_command):
    def read_sentences(directory):
        return set("\n".join(pq.read_table(directory)["text"].to_pylist()).split("\n"))

    overrides = ["corpus.path=english.jsonl", "corpus.validation_share=0.1", "examples.seq_len=24", "workers=1"]
    shard_directory = Path(run_command("prepare", "model.pretrained=work/runs/modern", *overrides).strip())
    parent_directory = Path("work", read_json(Path("work/runs/modern/run.json"))["data"]["prepare"])
    assert not read_sentences(shard_directory / "validation") & read_sentences(parent_directory / "train")


def test_name_and_config_file_restore_released_settings(project_directory, run_command):
    run = EXPECTED["interrupted"]["fp16"]
    expected_settings = run_command(*run["arguments"], "--cfg", "job")
    assert run_command("pretrain", "name=fp16", "--cfg", "job") == expected_settings
    site_overrides = ["name=fp16", "workers=1", "wandb.mode=disabled"]
    assert run_command("pretrain", "--config", run["output"], *site_overrides, "--cfg", "job") == expected_settings
    assert "#SBATCH" in run_command("submit", "name=queued", "--dry-run")
