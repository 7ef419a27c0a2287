"""Submits jobs to a private two-node SLURM cluster."""

import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertmill.runs.run import read_results
from bertmill.runtime.resources import get_resource_directory
from support.commands import BERTMILL, EXACT_OVERRIDES, assert_close, assert_identical, wait_until
from support.corpus_data import write_corpus
from support.private_slurm import start_private_cluster
from support.task_data import generate_reviews, write_table
from support.web_data import generate_pages, write_wet_file

pytestmark = pytest.mark.cluster
CLUSTER_OVERRIDES = ["cluster=cpu", "cluster.cpus_per_task=1", "cluster.data_cpus=1", "train.nodes=2"]
LONG_RUN_OVERRIDES = ["train.steps=100000", "train.checkpoint_every=100000"]


class SubmittedJob(NamedTuple):
    """One line of the output of `bertmill submit`."""

    id: str
    stage: str
    log_path: str

    def read_log(self):
        return Path(self.log_path).read_text()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with start_private_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    for job_id in shared_cluster.list_job_ids():
        shared_cluster.run_command("scancel", job_id)
    shared_cluster.wait_for_empty_queue()


@pytest.fixture
def submit_jobs(cluster, tiny_overrides):
    def submit_jobs(*arguments, **options):
        process = cluster.run_command(*BERTMILL, "submit", *tiny_overrides, *CLUSTER_OVERRIDES, *arguments, **options)
        return [SubmittedJob(*line.split("\t")) for line in process.stdout.splitlines()]

    return submit_jobs


@pytest.fixture
def get_status(cluster, tmp_path):
    return lambda *arguments: cluster.run_command(*BERTMILL, "status", f"workdir={tmp_path}/work", *arguments).stdout


def get_job_state(cluster, job):
    return cluster.get_job_fields(job.id)["JobState"]


def wait_for_resume(job):
    wait_until(lambda: "resuming after" in job.read_log(), 120, 0.3)


def find_rank_process(cluster, job, rank):
    """Return the process of `rank` in `job`. SLURM_CONF restricts the search to the private cluster."""
    expected = {"SLURM_CONF": cluster.environment["SLURM_CONF"], "SLURM_JOB_ID": job.id, "SLURM_PROCID": str(rank)}
    for process in psutil.process_iter(["environ"]):
        environment = process.info["environ"] or {}
        if expected.items() <= environment.items() and "bertmill" in process.cmdline():
            return process
    raise AssertionError(f"job {job.id} has no rank {rank}")


def test_submit_sweep_on_two_nodes_matches_one_process(
    cluster, submit_jobs, get_status, make_pipeline, tmp_path, monkeypatch
):
    """Also checks shell quoting, shared data jobs, the config snapshot, `_target_`, and that no API key is written."""
    # The submitter can import the encoder, but `cluster.setup` removes its directory from the path of the jobs.
    job_python_path = cluster.environment.get("PYTHONPATH", "")
    monkeypatch.setitem(cluster.environment, "PYTHONPATH", f"{Path(__file__).parents[1]}:{job_python_path}")
    experiment = [*EXACT_OVERRIDES, "model._target_=support.toy_plugins.DerivedBertEncoder"]
    workdir = tmp_path / "工作 $(touch made) 100%j 'x'"
    api_key = "f" * 40
    cluster_config_path = tmp_path / "site/cluster/custom.yaml"
    cluster_config_path.parent.mkdir(parents=True)
    cluster_config_path.write_text(
        f'gpus: 1\nsetup: ["echo set up on $(hostname)", "export PYTHONPATH={job_python_path}"]\n'
        "container: env INSIDE=1\noptions: [--comment=hi]\n"
    )
    overrides = [*experiment, f"workdir={workdir}", "wandb.mode=offline", "train.micro_batch_size=3"]
    sweep = [*overrides, "--multirun", "seed=0,1", "--config-dir", tmp_path / "site", "cluster=custom"]
    jobs = submit_jobs(*sweep, env={"WANDB_API_KEY": api_key, "SLURM_PTY_PORT": "1"}, cwd=tmp_path)
    expected_stages = ["prepare", "vocab", "examples", "pretrain", "export", "pretrain", "export"]
    assert [job.stage for job in jobs] == expected_stages
    assert submit_jobs(*sweep) == []
    assert "pending" in get_status(f"workdir={workdir}")
    cluster_config_path.write_text("no longer valid: [")

    cluster.wait_for_empty_queue()
    logs = [job.read_log() for job in jobs]
    assert [get_job_state(cluster, job) for job in jobs] == ["COMPLETED"] * 7, logs
    assert all("set up on host" in log for log in logs)
    assert logs[3].count("on 2 × cpu with zero1") == 1
    pretrain_fields = cluster.get_job_fields(jobs[3].id)
    assert pretrain_fields["NodeList"] == "node[1-2]"
    assert pretrain_fields["Comment"] == "hi"
    for seed in (0, 1):
        reference = make_pipeline(*experiment, f"seed={seed}")
        reference.run_all()
        assert_close(make_pipeline(*overrides, f"seed={seed}").run, reference.run)
    assert get_status(f"workdir={workdir}").count("done") == 10
    assert submit_jobs(*overrides) == []
    assert not list(tmp_path.rglob("made"))
    assert not any(api_key.encode() in path.read_bytes() for path in workdir.rglob("*") if path.is_file())


def test_submit_chains_two_node_finetuning_and_report(cluster, submit_jobs, get_status, make_pipeline, tmp_path):
    train_path = write_table(tmp_path / "a.csv", generate_reviews(60))
    task_overrides = [f"task.train={train_path}", "task.dropout=0", "task.epochs=2"]
    make_pipeline().pretrain()
    study = [*task_overrides, "each=[task.init=pretrained,task.init=random]", "cluster.options=--hold"]
    sbatch_defaults = {"SBATCH_ACCOUNT": "site", "SBATCH_JOB_NAME": "other", "SBATCH_TIMELIMIT": "1"}
    sbatch_defaults |= {"SBATCH_NO_REQUEUE": "1", "SBATCH_GPUS_PER_NODE": "1", "SBATCH_ARRAY_INX": "0-1"}
    jobs = submit_jobs(*study, env=sbatch_defaults)
    assert [job.stage for job in jobs] == ["export", "finetune", "finetune", "compare"]
    finetune_fields = cluster.get_job_fields(jobs[1].id)
    expected_fields = {"Account": "site", "TimeLimit": "1-00:00:00", "Requeue": "1"}
    expected_fields |= {"TresPerNode": None, "ArrayJobId": None}
    assert {name: finetune_fields.get(name) for name in expected_fields} == expected_fields
    assert submit_jobs(*study, env={"SQUEUE_PARTITION": "urgent"}) == []
    assert re.search(r"finetune a-\w+ +pending", get_status())
    for job in jobs[1:3]:
        cluster.run_command("scontrol", "release", job.id)
    cluster.wait_for_empty_queue()
    assert "on 2 × cpu with zero1" in jobs[1].read_log()
    assert submit_jobs(*study) == []
    assert re.search("dev, pretrained +dev, random init", jobs[-1].read_log())
    results = read_results(make_pipeline(*task_overrides).finetuning_plan.directory)
    reference_results = read_results(make_pipeline(*task_overrides, "name=reference").finetune())
    assert results["metrics"] == pytest.approx(reference_results["metrics"])


def test_time_limit_with_unsynchronized_ranks_requeues_and_resumes(
    cluster, submit_jobs, get_status, make_pipeline, tmp_path
):
    """The run has two phases and a task evaluation, which the reference run lacks."""
    overrides = ["train.steps=60", "model.dropout=0.1", "strategy=zero2", "examples.seq_len=32"]
    overrides.append("phases=[{name:a,steps:20},{name:b,seq_len:48}]")
    train_path = write_table(tmp_path / "a.csv", generate_reviews(20))
    task_overrides = [f"task.train={train_path}", "task.epochs=1", "task.eval_every=30", "train.keep_checkpoints=1"]
    pipeline = make_pipeline(*overrides)
    reference = make_pipeline(*overrides, "name=reference", "train.devices=2")
    pipeline.data.build_examples()
    pretrain_job, export_job, finetune_job, evaluate_job = submit_jobs(*overrides, *task_overrides)
    # Another test covers the job that fine-tunes the final model.
    cluster.run_command("scancel", finetune_job.id)
    wait_until(pipeline.run.read_metrics)
    # Rank 0 then blocks in a collective until rank 1 receives the SIGCONT that accompanies SLURM's warning signal.
    find_rank_process(cluster, pretrain_job, 1).suspend()
    assert re.search(rf"pretrain +running +{pretrain_job.id} +\d+/60 +\d+\.\d+ +0:\d\d:\d\d", get_status())

    # With this limit, SLURM's warning signal is due immediately.
    cluster.run_command("scontrol", "update", f"JobId={pretrain_job.id}", "TimeLimit=4")
    wait_until(lambda: get_job_state(cluster, pretrain_job) == "PENDING", 120, 0.3)
    assert pipeline.run.list_checkpoints()
    assert not pipeline.run.is_finished
    cluster.run_command("scontrol", "update", f"JobId={pretrain_job.id}", "TimeLimit=60")
    cluster.wait_for_empty_queue()
    assert get_job_state(cluster, pretrain_job) == "COMPLETED", pretrain_job.read_log()
    assert cluster.get_job_fields(pretrain_job.id)["Restarts"] == "1", pretrain_job.read_log()
    assert get_job_state(cluster, export_job) == "COMPLETED"
    assert pipeline.run.export_directory.exists()
    reference.pretrain()
    assert_identical(pipeline.run, reference.run)

    assert get_job_state(cluster, evaluate_job) == "COMPLETED", evaluate_job.read_log()
    assert cluster.get_job_fields(evaluate_job.id)["NumTasks"] == "1"
    # The pretraining job has queued a job for step 30, and possibly for step 60.
    assert len(list(Path(evaluate_job.log_path).parent.glob("evaluate-*.log"))) in (2, 3)
    status = get_status()
    assert re.findall(r"evaluate: step (\d+), a: macro_f1", status) == ["30", "60"], status
    assert re.search(r"pretrain +done .* 1 *\n", status)
    assert "evaluating the task" not in pretrain_job.read_log()
    assert not pipeline.run.get_checkpoint_directory(30).exists()

    exported_directory = make_pipeline(*overrides, "export.step=20").export()
    model, loading_info = transformers.AutoModelForPreTraining.from_pretrained(
        exported_directory, output_loading_info=True
    )
    assert not any(loading_info.values())
    expected_weights = load_file(reference.run.get_checkpoint_directory(20) / "model.safetensors")
    assert torch.equal(model.get_input_embeddings().weight, expected_weights["encoder.embeddings.tokens.weight"])
    assert transformers.AutoTokenizer.from_pretrained(exported_directory).model_max_length == 32


def test_preemption_requeues_and_scancel_does_not(cluster, submit_jobs, get_status, make_pipeline):
    pipeline = make_pipeline(*LONG_RUN_OVERRIDES)
    pipeline.data.build_examples()
    pretrain_job, export_job = submit_jobs(*LONG_RUN_OVERRIDES, "strategy=ddp")
    wait_until(pipeline.run.read_metrics)
    snapshot_path = Path(pretrain_job.log_path).with_name("config.json")
    process = cluster.run_command(*BERTMILL, "pretrain", "--frozen", snapshot_path, check=False)
    assert "train.nodes=2" in process.stderr

    cluster.run_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_for_resume(pretrain_job)
    [checkpoint_directory] = pipeline.run.list_checkpoints()
    checkpoint_step = int(checkpoint_directory.name.removeprefix("step-"))
    wait_until(lambda: pipeline.run.read_metrics()[-1]["step"] > checkpoint_step, 120, 0.1)
    cluster.run_command("scancel", pretrain_job.id)
    # The cancelled job is still saving its checkpoint at this point.
    resubmitted_jobs = submit_jobs(*LONG_RUN_OVERRIDES, "cluster.options=--hold")
    assert [job.stage for job in resubmitted_jobs] == ["pretrain", "export"]
    workdir_override = f"workdir={pipeline.config.workdir}"
    assert (
        "resuming after step" in cluster.run_command(*BERTMILL, "logs", pipeline.config.name, workdir_override).stdout
    )
    cancel_output = cluster.run_command(*BERTMILL, "cancel", pipeline.config.name, workdir_override).stdout
    assert all(job.id in cancel_output for job in resubmitted_jobs)
    cluster.wait_for_empty_queue()
    assert get_job_state(cluster, pretrain_job) == "CANCELLED"
    assert cluster.get_job_fields(pretrain_job.id)["Restarts"] == "1"
    assert get_job_state(cluster, export_job) == "CANCELLED"
    assert len(pipeline.run.list_checkpoints()) == 2
    assert re.search("pretrain +cancelled", get_status())


def test_job_without_scontrol_requeues_and_killed_rank_fails_it(cluster, submit_jobs, get_status, make_pipeline):
    pipeline = make_pipeline(*LONG_RUN_OVERRIDES)
    pipeline.data.build_examples()
    overrides = ["cluster.container=env PATH=/nowhere", "train.nodes=1", "train.devices=2", "strategy=ddp"]
    # With a list of variables, as with NONE, the job and its steps inherit no others.
    environment = {"SBATCH_EXPORT": "PATH,PYTHONPATH,OMP_NUM_THREADS"}
    overrides.append("cluster.setup=export FROM_SETUP=1")
    pretrain_job, export_job = submit_jobs(*LONG_RUN_OVERRIDES, *overrides, env=environment)
    wait_until(pipeline.run.read_metrics)
    rank_environment = find_rank_process(cluster, pretrain_job, 1).environ()
    assert {"FROM_SETUP", "HF_HUB_OFFLINE"} <= set(rank_environment)
    cluster.run_command("scancel", "--signal=USR1", pretrain_job.id)
    wait_for_resume(pretrain_job)
    time.sleep(1)
    find_rank_process(cluster, pretrain_job, 1).kill()
    cluster.wait_for_empty_queue(60)
    assert get_job_state(cluster, pretrain_job) == "FAILED"
    assert get_job_state(cluster, export_job) == "CANCELLED"
    assert re.search(r"pretrain +failed.*task 1: Killed", get_status(), re.DOTALL)


def test_job_arrays_match_local_bytes_and_deduplicate_across_tasks(cluster, submit_jobs, make_pipeline, tmp_path):
    # Each file is large enough to be a separate read task, and the last duplicates the first.
    for file_index in range(3):
        write_corpus(tmp_path / f"{file_index}.jsonl", count=4000, seed=file_index % 2)
    overrides = [f"corpus.path={tmp_path}/*.jsonl", "train.nodes=1"]
    jobs = submit_jobs(*overrides, "cluster.data_tasks=2")
    expected_stages = ["reading", "splitting", "prepare", "vocab", "tokenising", "examples", "pretrain", "export"]
    assert [job.stage for job in jobs] == expected_stages
    prepare_job = jobs[2]
    cluster.run_command("scontrol", "hold", prepare_job.id)
    pipeline = make_pipeline(*overrides)
    shards_directory = pipeline.data.directories["prepare"]

    def has_finished_arrays():
        return cluster.get_job_fields(prepare_job.id)["Dependency"] == "(null)" or len(cluster.list_job_ids()) == 6

    wait_until(has_finished_arrays, 120, 0.5)
    assert list(shards_directory.with_suffix(".partial").glob("train/*.parquet"))
    assert not shards_directory.exists()
    cluster.run_command("scontrol", "release", prepare_job.id)
    cluster.wait_for_empty_queue()
    assert pipeline.run.export_directory.exists()
    assert "4,000 duplicate documents" in prepare_job.read_log()
    local_dataset = make_pipeline(*overrides, f"workdir={tmp_path}/local").data.build_dataset()
    for name, local_directory in local_dataset.directories.items():
        for local_path in local_directory.rglob("*.*"):
            cluster_path = pipeline.data.directories[name] / local_path.relative_to(local_directory)
            assert cluster_path.read_bytes() == local_path.read_bytes()


def test_cleaning_arrays_match_one_process_after_kill(cluster, submit_jobs, make_pipeline, tmp_path):
    # Each file is a separate job, and the last has edited copies of the first.
    for file_index in range(3):
        pages = generate_pages(1700, seed=file_index % 2)
        write_wet_file(tmp_path / f"{file_index}.wet", [f"{page[file_index:]}\nAll rights reserved." for page in pages])
    overrides = [f"corpus.path={tmp_path}/*.wet", "corpus.languages=[]", "train.nodes=1"]
    # With whole nodes, the two tasks of an array run on different ones.
    cluster_overrides = ["cluster.data_tasks=2", "cluster.data_options=--exclusive"]
    jobs = submit_jobs(*overrides, *cluster_overrides)
    assert [job.stage for job in jobs[:5]] == ["reading", "filtering", "trimming", "splitting", "prepare"]
    shards_directory = make_pipeline(*overrides).data.directories["prepare"]

    def count_filtered_jobs():
        return len(list(shards_directory.with_suffix(".partial").glob(".scratch/filtering-*.json")))

    wait_until(count_filtered_jobs, 120, 0.01)
    cluster.run_command("scancel", "--signal=KILL", "--full", jobs[1].id)
    cluster.wait_for_empty_queue()
    assert count_filtered_jobs() < 3
    jobs = submit_jobs(*overrides, *cluster_overrides)
    cluster.run_command("scancel", *(job.id for job in jobs[5:]))
    cluster.wait_for_empty_queue()
    assert "1,700 near duplicate documents, 3,400 lines repeated" in jobs[4].read_log()
    local_directory = make_pipeline(*overrides, f"workdir={tmp_path}/local", "workers=1").data.build_shards()
    for local_path in local_directory.rglob("*.*"):
        assert (shards_directory / local_path.relative_to(local_directory)).read_bytes() == local_path.read_bytes()


def test_failed_data_job_cancels_chain_and_status_shows_cause(cluster, submit_jobs, get_status, tmp_path):
    (tmp_path / "truncated.jsonl").write_text('{"text": "Trunc')
    submit_jobs(f"corpus.path={tmp_path}/truncated.jsonl")
    cluster.wait_for_empty_queue()
    assert re.search(r"prepare +failed.*pretrain +cancelled.*line 1: not valid JSON", get_status(), re.DOTALL)


def test_submit_cancels_earlier_jobs_when_sbatch_rejects_one(cluster, tiny_overrides):
    overrides = [*tiny_overrides, *CLUSTER_OVERRIDES, "cluster.data_partition=main", "cluster.partition=nowhere"]
    environment = {"SBATCH_PARTITION": "main", "SCANCEL_PARTITION": "urgent"}
    process = cluster.run_command(*BERTMILL, "submit", *overrides, check=False, env=environment)
    assert process.returncode == 1
    assert "partition" in process.stderr
    cluster.wait_for_empty_queue(30)
    newest_states = cluster.run_command("squeue", "-h", "-t", "all", "-S", "-i", "-o", "%T").stdout.split()[:2]
    assert "COMPLETED" not in newest_states


def test_example_script_with_idle_rank_matches_one_process(cluster, tiny_overrides, make_pipeline, tmp_path):
    overrides = [*EXACT_OVERRIDES, "train.batch_size=3"]
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script_path = get_resource_directory("slurm") / "example.sbatch"
    command = ["sbatch", "--job-name=bash", script_path, *tiny_overrides, *overrides, "name=four"]
    cluster.run_command(*command, env=environment, cwd=tmp_path)
    reference = make_pipeline(*overrides, "name=reference")
    reference.run_all()
    cluster.wait_for_empty_queue()
    assert "on 4 × cpu" in next(tmp_path.glob("slurm-*.out")).read_text()
    pipeline = make_pipeline(*overrides, "name=four")
    assert pipeline.run.is_finished
    pipeline.export()
    assert_close(pipeline.run, reference.run)


def test_interactive_shell_runs_one_rank_and_its_srun_starts_connected_ranks(cluster, tiny_overrides, tmp_path):
    program = (
        "import sys; from bertmill.runtime.ranks import DistributedContext;"
        "context = DistributedContext.from_environment();"
        "open('contexts', 'a').write(f'{sys.argv[1]} {context.rank}/{context.world_size}\\n')"
    )
    record_context = shlex.join([sys.executable, "-c", program])
    pretrain = shlex.join([*BERTMILL, "pretrain", *tiny_overrides, "train.steps=2", "strategy=ddp"])
    # Like a real shell, the script does nothing in the tasks that have no terminal.
    (tmp_path / "shell.sh").write_text(
        "test -t 0 || exit 0\nset -e\n"
        f"{record_context} shell\n"
        f"setsid --wait {record_context} detached </dev/null >/dev/null 2>&1\n"
        f"unshare --pid --fork --mount-proc {record_context} container\n"
        f"srun --overlap {record_context} nested\n"
        f"srun --overlap timeout 60 {record_context} wrapped\n"
        f"srun --overlap --pty {record_context} pty\n"
        f"srun --overlap {pretrain}\n"
    )
    process = cluster.run_in_terminal("srun", "--pty", "--nodes=2", "--ntasks=2", "bash", "shell.sh", cwd=tmp_path)
    assert process.stdout.count("on 2 × cpu with ddp") == 1, process.stdout
    expected_lines = [f"{name} 0/1" for name in ("shell", "detached", "container")]
    expected_lines += [f"{name} {rank}/2" for name in ("nested", "wrapped", "pty") for rank in range(2)]
    assert sorted((tmp_path / "contexts").read_text().splitlines()) == sorted(expected_lines)


def test_last_array_task_requeues_only_itself(cluster, tmp_path):
    (tmp_path / "requeue.py").write_text(
        "import signal\n"
        "from bertmill.runtime.errors import TrainingInterrupted\n"
        "from bertmill.runtime.slurm_client import requeue_if_due\n"
        "requeue_if_due(TrainingInterrupted(signal.SIGUSR1, 1))\n"
    )
    requeue = shlex.join([sys.executable, "requeue.py"])
    script = f'if [ "$SLURM_ARRAY_TASK_ID" = 1 ]; then {requeue}; fi; exec sleep 100'
    sbatch = cluster.run_command("sbatch", "--parsable", "--array=0-1", "--requeue", f"--wrap={script}", cwd=tmp_path)
    array_id = sbatch.stdout.strip()
    wait_until(lambda: cluster.get_job_fields(f"{array_id}_1")["Restarts"] != "0", 30, 0.2)
    assert cluster.get_job_fields(f"{array_id}_1")["JobId"] == array_id
    sibling_fields = cluster.get_job_fields(f"{array_id}_0")
    assert (sibling_fields["JobState"], sibling_fields["Restarts"]) == ("RUNNING", "0")
