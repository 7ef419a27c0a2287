"""The SLURM tests that need no cluster. test_cluster.py has the others."""

import shutil
import subprocess
from copy import deepcopy
from types import SimpleNamespace

import pytest

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.data.corpus.sources import CorpusSources
from bertmill.runs.resume import load_config_snapshot, save_config_snapshot
from bertmill.runtime.ranks import DistributedContext
from bertmill.runtime.slurm_client import get_rendezvous_endpoint
from bertmill.slurm import submit as submit_module


def test_dry_run_prints_valid_scripts_and_writes_nothing(tiny_overrides, tmp_path, capsys):
    overrides = [
        *("train.nodes=4", "train.batch_size=100", "train.micro_batch_size=2"),
        *("cluster.gpus=8", "cluster.gpu_type=h100", "cluster.account=lab", "cluster.setup=module load cuda"),
    ]
    main(["submit", "--dry-run", *tiny_overrides, *overrides])
    stdout, stderr = capsys.readouterr()
    scripts = [f"#!{script}" for script in stdout.split("#!")[1:]]
    assert len(scripts) == 5
    for script in scripts:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        assert "\nmodule load cuda\n" in script
        assert "#SBATCH --account=lab\n" in script
    assert ["#SBATCH --gres=gpu:h100:8\n" in script for script in scripts] == [False, False, False, True, False]
    assert "#SBATCH --nodes=4\n#SBATCH --ntasks-per-node=8\n" in scripts[3]
    assert "32 ranks: up to 4 each, in 2 micro-batches" in stderr
    assert sum(line.startswith("==> ") for line in stderr.splitlines()) == 5
    assert not (tmp_path / "work").exists()


def test_submit_pins_dataset_revision_without_mutating_config(tiny_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(CorpusSources, "from_config", lambda *_: CorpusSources([], [], "abc123"))
    monkeypatch.setattr(submit_module, "run_slurm_command", lambda *_, **__: "7")
    configs = load_configs([*tiny_overrides, "corpus.path=", "corpus.dataset=lab/corpus", "name=pinned"])
    original_configs = deepcopy(configs)
    submit_module.submit(configs, dry_run=False)
    assert configs == original_configs
    submission_directory = tmp_path / "work/runs/pinned/slurm/001"
    assert load_config_snapshot(submission_directory / "config.json").corpus.dataset_revision == "abc123"
    script_paths = submission_directory.glob("*.sbatch")
    assert [path.stem for path in script_paths if "HF_HUB_OFFLINE" not in path.read_text()] == ["prepare"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("corpus.path=/no/such/path", "corpus.path"),
        ("cluster.partition=a\nrm -r x", "cluster.partition"),
        ("cluster.options=--qos=a\necho", "cluster.options"),
        ("cluster.time=43200", "cluster.time"),
        ("cluster.time=0:05:00", "cluster.warning_seconds"),
        ("cluster.setup=export WANDB_API_KEY=abc123", "API key"),
        (f"cluster.setup=hf auth login --token hf_{'abc123' * 6}", "API key"),
        ("wandb.group=${oc.env:WANDB_API_KEY}", "API key"),
    ],
)
def test_submit_rejects_invalid_settings_before_queueing(tiny_overrides, monkeypatch, override, message):
    monkeypatch.setenv("WANDB_API_KEY", "abc123" * 7)
    with pytest.raises(SystemExit, match=message) as error_info:
        main(["submit", "--dry-run", *tiny_overrides, override])
    assert "abc123" not in str(error_info.value)


def test_submit_rejects_insufficient_disk_space(tiny_overrides, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**9))
    main(["submit", "--dry-run", *tiny_overrides])
    path_overrides = tiny_overrides[-2:]
    with pytest.raises(SystemExit, match=r"need about 1\d\.\d\d GB.*1.00 GB free"):
        main(["submit", "--dry-run", *path_overrides, "model=bert_large"])


def test_config_snapshot_is_not_interpolated_again(tmp_path):
    config = load_configs([r"wandb.group=\${seed}", "cluster.setup=[a,b]", "corpus.path=/语料"])[0]
    save_config_snapshot(config, tmp_path / "config.json")
    assert load_config_snapshot(tmp_path / "config.json") == config
    assert config.wandb.group == "${seed}"


def test_distributed_context_has_ranks_only_under_srun(monkeypatch):
    for name, value in {"JOB_ID": 7, "NTASKS": 8, "PROCID": 5, "LOCALID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert DistributedContext.from_environment() == DistributedContext()
    for name, value in {"NUM_TASKS": 8, "NUM_NODES": 2, "ID": 0, "NODELIST": "127.0.0.[7-9],other"}.items():
        monkeypatch.setenv(f"SLURM_STEP_{name}", str(value))
    assert DistributedContext.from_environment() == DistributedContext(5, 8, 1, 2)
    assert get_rendezvous_endpoint()[0] == "127.0.0.7"
