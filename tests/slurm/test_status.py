import json
import re
import shutil

import pytest

from bertmill.cli.main import main
from bertmill.runtime.errors import UserError
from bertmill.slurm import status as status_module
from bertmill.slurm.jobs import Job
from support.corpus_data import write_corpus
from support.task_data import generate_reviews, write_table

TIMESTAMPED_CANCELLATION = "[2030-01-01T12:00:01.729] error: *** JOB 7 ON node1 CANCELLED AT 2030-01-01T12:00:01"


@pytest.fixture
def get_status(tmp_path, capsys):
    def get_status():
        capsys.readouterr()
        main(["status", f"workdir={tmp_path}/work"])
        return capsys.readouterr().out

    return get_status


def test_status_shows_finished_and_failed_local_runs(tiny_overrides, make_pipeline, get_status):
    make_pipeline("name=good").run_all()
    with pytest.raises(SystemExit, match="diverged"):
        main(["run", *tiny_overrides, "name=bad", "optim.lr=1e30"])
    failed_status, finished_status = get_status().split("good\n")
    assert "failed" in failed_status
    assert "diverged" in failed_status
    assert finished_status.count("done") == 5
    assert "12/12" in finished_status


def test_status_needs_neither_corpus_nor_task_data(make_pipeline, get_status, tmp_path):
    corpus_path = write_corpus(tmp_path / "corpus.jsonl")
    train_path = write_table(tmp_path / "a.csv", generate_reviews(20))
    make_pipeline(f"corpus.path={corpus_path}", f"task.train={train_path}", "task.epochs=1").run_all()
    corpus_path.unlink()
    train_path.unlink()
    completed_stages = re.findall(r"^ (\w+).* done ", get_status(), re.MULTILINE)
    assert re.search(r"^ finetune a-\w+: dev macro_f1 [01]\.\d{4}", get_status(), re.MULTILINE)
    assert completed_stages == ["prepare", "vocab", "examples", "pretrain", "export", "finetune"]


@pytest.mark.parametrize(
    ("last_lines", "expected_state", "expected_cause"),
    [
        ("error: The disk is full.\nsrun: error: task 0: Exited\n", "failed", "error: The disk is full."),
        ("[rank1]: RuntimeError: out of memory\n", "failed", "[rank1]: RuntimeError: out of memory"),
        ("slurmstepd: error: *** JOB 7 CANCELLED AT noon ***\n", "cancelled", None),
        (f"{TIMESTAMPED_CANCELLATION} DUE to SIGNAL Terminated ***\nStopped.\n", "cancelled", None),
        (
            f"{TIMESTAMPED_CANCELLATION} DUE TO TIME LIMIT ***\nStopped.\n",
            "failed",
            f"{TIMESTAMPED_CANCELLATION} DUE TO TIME LIMIT ***",
        ),
        ("", "failed", "2030-01-01 12:00:00 WARNING ValueError: handled"),
    ],
)
def test_status_reads_cause_from_last_attempt_in_job_log(
    make_pipeline, get_status, tmp_path, monkeypatch, last_lines, expected_state, expected_cause
):
    run = make_pipeline().run
    make_pipeline().pretrain()
    job = Job("7", "bertmill-export", "export", str(tmp_path))
    job.write_record(run.export_directory)
    job.log_path.write_text(
        "\nStarted first\nerror: An earlier attempt failed.\n"
        f"\nStarted second\n2030-01-01 12:00:00 WARNING ValueError: handled\n{last_lines}"
    )
    # The job id must not be looked up on this machine's cluster.
    monkeypatch.setenv("PATH", "")
    status = get_status()
    assert re.search(f"export +{expected_state} +7", status)
    expected_causes = [expected_cause] if expected_cause else []
    assert re.findall(r"^ export: (.*)", status, re.MULTILINE) == expected_causes


def test_status_ignores_long_sequence_phase_for_finetuning(make_pipeline, get_status, tmp_path, monkeypatch):
    train_path = write_table(tmp_path / "a.csv", generate_reviews(20))
    pipeline = make_pipeline(f"task.train={train_path}", "task.epochs=1", "task.init=random")
    output_directory = pipeline.finetune()
    (output_directory / "results.json").unlink()
    record_path = output_directory / "seed-0/run.json"
    record = json.loads(record_path.read_text())
    record["steps"] = 100
    record["experiment"] |= {"examples.long_share": 0.5, "examples.seq_len": 16, "examples.long_seq_len": 64}
    record_path.write_text(json.dumps(record))
    metrics_row = {"step": 10, "tokens": 1000, "tokens_per_s": 100, "train/loss": 1}
    record_path.with_name("metrics.jsonl").write_text(json.dumps(metrics_row) + "\n")
    monkeypatch.setattr(status_module, "is_leased", lambda _: True)
    assert re.search(r"running +10/100 +1\.000 +0:01:30", get_status())


def test_status_shows_validation_loss_restarts_and_time_of_later_phases(make_pipeline, get_status, monkeypatch):
    overrides = ["examples.seq_len=16", "phases=[{name:a,steps:8},{name:b,seq_len:48,batch_size:16}]"]
    run = make_pipeline(*overrides).run
    make_pipeline(*overrides).pretrain()
    assert re.search(rf"12/12 +[\d.]+ +{run.last_row['val/mlm_loss']:.3f} *\n", get_status())
    shutil.rmtree(run.final_checkpoint)
    make_pipeline(*overrides).pretrain()
    shutil.rmtree(run.final_checkpoint)
    run.truncate_metrics(0)
    for step in (2, 4):
        run.append_metrics({"step": step, "tokens": 100 * step, "tokens_per_s": 100, "train/loss": 1})
    monkeypatch.setattr(status_module, "is_leased", lambda _: True)
    # There remain 4 steps of 1 s, and 4 steps with 6 times as many tokens.
    assert re.search(r"running +4/12 +1\.000 +0:00:28 +1 *\n", get_status())


def test_status_does_not_blame_successful_job_for_deleted_data(make_pipeline, get_status, tmp_path, monkeypatch):
    pipeline = make_pipeline()
    pipeline.pretrain()
    job = Job("7", "bertmill-examples", "examples", str(tmp_path))
    job.write_record(pipeline.run.data_directories["examples"])
    job.log_path.write_text("\nStarted today\n2030-01-01 12:00:00 INFO examples: 497 for training\n")
    shutil.rmtree(pipeline.run.data_directories["tokens"])
    monkeypatch.setenv("PATH", "")
    assert re.search("examples +stopped +7", get_status())


def test_status_lists_run_of_later_release_but_resume_rejects_it(make_pipeline, get_status):
    record_path = make_pipeline("name=later").pretrain() / "run.json"
    record = json.loads(record_path.read_text())
    record["config"]["optim"]["momentum"] = 0.95
    record_path.write_text(json.dumps(record))
    assert "12/12" in get_status()
    with pytest.raises(UserError, match=r"unknown key optim\.momentum"):
        make_pipeline("name=later").pretrain()
