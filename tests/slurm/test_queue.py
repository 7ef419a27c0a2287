"""Tests cancel, logs and clean against a stub queue."""

from pathlib import Path

import pytest

from bertmill.cli.main import main
from bertmill.commands.clean import clean_workdir
from bertmill.runs.resume import save_config_snapshot
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from bertmill.slurm.cancel import cancel_run
from bertmill.slurm.jobs import Job
from bertmill.slurm.logs import print_logs


@pytest.fixture
def submitted_pipeline(make_pipeline):
    """Return the Pipeline of a run named `first` that has a submission and a job record."""
    pipeline = make_pipeline("name=first")
    directory = pipeline.run.directory / "slurm/001"
    directory.mkdir(parents=True)
    save_config_snapshot(pipeline.config, directory / "config.json")
    Job("4", "bertmill-pretrain-abcdef", "pretrain", str(directory)).write_record(pipeline.run.directory)
    return pipeline


@pytest.fixture
def set_queue(stub_command, tmp_path):
    """Return a function that sets the output of squeue. Each job is given as "ID STATE DEPENDENCY STAGE RUN"."""

    def set_queue(*jobs):
        lines = []
        for job_id, state, dependency, stage, name in map(str.split, jobs):
            fields = [job_id, state, f"afterok:{dependency}(unfulfilled)", f"bertmill-{stage}-abcdef"]
            lines.append(f"echo '{'|'.join(fields)}|{tmp_path}/work/runs/{name}/slurm/001'")
        stub_command("squeue", "\n".join(lines))

    return set_queue


def test_cancel_keeps_shared_data_jobs_until_their_last_user(submitted_pipeline, set_queue, stub_command, capsys):
    scancel_log_path = stub_command("scancel")
    shared_jobs = ["1 PENDING - reading first", "1 RUNNING - reading first", "2 PENDING 1_* prepare first"]
    second_jobs = ["6 PENDING 2 vocab second", "7 PENDING 6 pretrain second"]
    own_jobs = ["3 PENDING 2 vocab first", "4 PENDING 3 pretrain first", "5 COMPLETED - export first"]
    set_queue(*shared_jobs, *own_jobs, *second_jobs, "8 PENDING 4 compare third")
    main(["cancel", str(submitted_pipeline.run.directory)])
    assert scancel_log_path.read_text().split() == ["4", "3"]
    output = capsys.readouterr().out
    assert "Kept job 1 (reading, running), whose data is needed by second." in output
    assert "SLURM will also cancel job 8" in output

    scancel_log_path.unlink()
    set_queue(*shared_jobs, *second_jobs)
    second_run = Run(submitted_pipeline.run.directory.rename(submitted_pipeline.run.directory.with_name("second")))
    cancel_run(second_run)
    assert scancel_log_path.read_text().split() == ["7", "6", "2", "1"]


def test_logs_selects_running_job_then_failed_task(submitted_pipeline, set_queue, capsys):
    run = submitted_pipeline.run
    texts = {"reading-9_0": "", "reading-9_1": "error: bad file", "pretrain-10": "error: old\nStarted again\nstep 1"}
    for name, text in texts.items():
        (run.directory / f"slurm/001/{name}.log").write_text(text)
    set_queue("10 RUNNING - pretrain first")
    print_logs(run)
    output = capsys.readouterr().out
    assert output.endswith("step 1")
    assert output.count("Other log") == 2
    set_queue()
    print_logs(run)
    assert capsys.readouterr().out.endswith("error: bad file")


def test_clean_keeps_data_of_queued_jobs(submitted_pipeline, set_queue, stub_command):
    workdir = Path(submitted_pipeline.config.workdir)
    planned_directory = Path(f"{submitted_pipeline.data.directories['prepare']}.partial")
    abandoned_directory = planned_directory.with_name(f"{'0' * 16}.partial")
    for directory in (planned_directory, abandoned_directory):
        directory.mkdir(parents=True)
    stub_command("squeue", "exit 1")
    with pytest.raises(UserError, match="Nothing was deleted: SLURM cannot be asked"):
        clean_workdir(workdir, None, [], delete=True)
    assert abandoned_directory.exists()
    set_queue("4 PENDING 3 pretrain first")
    clean_workdir(workdir, None, ["data"], delete=True)
    assert list(planned_directory.parent.iterdir()) == [planned_directory]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cancel", "Name the run.*are: first"),
        ("logs typo", "There is no run typo"),
        ("status first name=first", "takes one run"),
        ("run --delete", "only to clean"),
    ],
)
def test_invalid_run_argument_is_reported(submitted_pipeline, arguments, message):
    with pytest.raises(SystemExit, match=message):
        main([*arguments.split(), f"workdir={submitted_pipeline.config.workdir}"])
