"""Tests job records and submission against stub SLURM commands, for cases that the private cluster cannot produce."""

import json
from types import SimpleNamespace

import pytest

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.runtime.errors import UserError
from bertmill.slurm import jobs as jobs_module
from bertmill.slurm.jobs import Job
from bertmill.slurm.scripts import parse_directives
from bertmill.slurm.submit import submit


@pytest.mark.parametrize(("completing_seconds", "expected"), [(60, True), (600, False)])
def test_is_active_waits_for_completing_job_until_timeout(monkeypatch, completing_seconds, expected):
    delays = []
    warnings = []

    def get_job_state(*_):
        return jobs_module.JobState("name", "COMPLETING" if sum(delays) < completing_seconds else "PENDING", "None")

    monkeypatch.setattr(jobs_module, "get_job_state", get_job_state)
    monkeypatch.setattr(jobs_module, "time", SimpleNamespace(sleep=delays.append, monotonic=lambda: sum(delays)))
    monkeypatch.setattr(jobs_module.logger, "warning", warnings.append)
    assert Job("7", "name", "pretrain", "").is_active() == expected
    assert sum(delays) == min(completing_seconds, 120)
    assert any("7 is stuck in COMPLETING" in warning for warning in warnings) != expected


def test_job_record_without_cluster_keeps_released_keys():
    record = {"id": "7", "name": "name", "stage": "pretrain", "submission": "/runs/a/slurm/001", "is_array": False}
    assert Job.from_dict(record).to_dict() == record


def test_status_queries_cluster_that_accepted_job(stub_command, tiny_overrides, tmp_path, capsys):
    stub_command("sbatch", "echo '7;remote'")
    main(["submit", *tiny_overrides])
    record = json.loads(next(tmp_path.glob("work/runs/*/export.job")).read_text())
    stub_command(
        "squeue",
        f"""case "$*" in *--clusters=remote*)
        echo 'CLUSTER: remote'; echo '{record["name"]}|PENDING|Priority'; esac""",
    )
    main(["status", f"workdir={tmp_path}/work"])
    assert "pending (Priority)" in capsys.readouterr().out


def test_rollback_cancels_each_job_on_its_cluster(stub_command, tiny_overrides):
    stub_command("sbatch", """case "$*" in *pretrain.sbatch) echo '8;remote';; *) echo 7; esac""")
    stub_command("scontrol", "echo 'ClusterName             = local'")
    scancel_log_path = stub_command("scancel")
    with pytest.raises(
        UserError, match="pretrain job on cluster remote cannot depend on the examples job on cluster local"
    ):
        submit(load_configs(tiny_overrides), dry_run=False)
    assert scancel_log_path.read_text().splitlines() == ["--clusters=remote 8", "7", "7", "7"]


@pytest.mark.parametrize(
    ("training_output", "data_output"),
    [("8;local", "7"), ("134217736;remote", "67108871")],
    ids=["local", "federation"],
)
def test_submit_accepts_resolvable_dependency(stub_command, tiny_overrides, capsys, training_output, data_output):
    stub_command("sbatch", f"""case "$*" in *pretrain.sbatch) echo '{training_output}';; *) echo {data_output}; esac""")
    stub_command("scontrol", "echo 'ClusterName             = local'")
    submit(load_configs(tiny_overrides), dry_run=False)
    assert len(capsys.readouterr().out.splitlines()) == 5


def test_parse_directives_follows_sbatch_quoting():
    script = '#!/bin/bash\n#SBATCH -q long # comment\n#SBATCH --comment="a #b"\n\nset -e\n#SBATCH --hold\n'
    assert parse_directives(script) == ["-q", "long", "--comment=a #b"]
    with pytest.raises(UserError, match=r"cluster\.options"):
        parse_directives("#SBATCH --comment=it's")
