"""`bertmill submit`: queues the pending stages of each run as a SLURM dependency chain.

A stage that an active job is already building is not queued again. The later stages depend on that job instead.
"""

import logging
import os
import re
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bertmill.config.resolution import get_experiment_settings
from bertmill.config.schema import Config
from bertmill.pipeline.graph import Stage, list_pending_stages
from bertmill.pipeline.model_stages import PretrainStage
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pipeline.task_evaluation import TaskEvaluationStage
from bertmill.runs.branch import find_parent_run, select_branch_checkpoint
from bertmill.runs.pins import Pin
from bertmill.runs.resume import load_config_snapshot, save_config_snapshot, validate_unchanged_settings
from bertmill.runs.run import Run, get_report_directory
from bertmill.runtime.errors import UserError
from bertmill.runtime.slurm_client import cancel_job, get_local_cluster_name, run_slurm_command
from bertmill.slurm.jobs import CONFIG_SNAPSHOT_NAME, Job
from bertmill.slurm.scripts import (
    EvaluationTrigger,
    JobArray,
    JobSpec,
    count_tasks_per_node,
    parse_directives,
    render_script,
)
from bertmill.storage.atomic import write_text
from bertmill.storage.leases import acquire_lease

logger = logging.getLogger(__name__)

# This is minutes of work, which justifies the time that an array task waits in the queue.
_BYTES_PER_ARRAY_TASK = 10**10
_MAX_ARRAY_TASK_COUNT = 100
# The bits above the first 26 of a job ID identify its cluster within a federation.
_MAX_LOCAL_JOB_ID = 2**26 - 1


@dataclass(frozen=True)
class _Submission:
    """The pending `stages` of one run, and the `config` that their jobs receive.

    `evaluation_stage` is not part of that chain. `pin` protects the checkpoint that a branch will start from.
    """

    pipeline: Pipeline
    config: Config
    stages: list[Stage]
    evaluation_stage: TaskEvaluationStage | None
    pin: Pin | None

    @classmethod
    def from_config(cls, config: Config) -> Self:
        pipeline = Pipeline(config)
        # It names the checkpoint that an unfinished run stands for, so the jobs use that one whenever they start.
        config = pipeline.config
        stages = list(list_pending_stages(pipeline).values())
        if any(stage.reads_corpus for stage in stages) and not pipeline.run.exists:
            # Pin the Hub dataset's revision, because the later jobs may have no network access to resolve it.
            corpus = replace(config.corpus, dataset_revision=pipeline.data.sources.revision)
            config = replace(config, corpus=corpus)
        evaluation_stage = pipeline.task_evaluation_stage
        if evaluation_stage:
            evaluation_stage.validate()
            if evaluation_stage.is_complete():
                evaluation_stage = None
        return cls(pipeline, config, stages, evaluation_stage, _plan_pin(config, pipeline.run))


def _plan_pin(config: Config, run: Run) -> Pin | None:
    """Return the pin for the parent's checkpoint if `run` is a branch that has not copied it yet."""
    if not config.train.branch_from or run.is_finished or run.list_checkpoints():
        return None
    if run.exists:
        return Pin(find_parent_run(config.train.branch_from).get_checkpoint_directory(run.branch_step), run.directory)
    return Pin(select_branch_checkpoint(config), run.directory)


def submit(configs: list[Config], dry_run: bool) -> None:
    """Queue the pending stages of each of `configs`, and print the new jobs. With `dry_run`, print the scripts."""
    submissions = [_Submission.from_config(config) for config in configs]
    workdir = Path(configs[0].workdir)
    _check_disk_space(submissions, workdir)
    for submission in submissions:
        if "\\" in str(submission.pipeline.run.directory):
            raise UserError("SLURM cannot write logs to a path with a backslash. Choose another workdir= or name=.")
        _log_plan(submission)
    _log_task_data(submissions)
    if dry_run:
        _print_scripts(submissions)
        return
    with acquire_lease(workdir / "submit"), ExitStack() as rollback:
        jobs = [job for submission in submissions for job in _submit_run(submission, rollback)]
        jobs += _submit_report(submissions, rollback, is_stale=bool(jobs))
        # SLURM accepted every job. After an error, the rollback cancels them all, so no partial sweep stays queued.
        rollback.pop_all()
    for job in jobs:
        print(job.id, job.stage, job.log_path, sep="\t")


def _check_disk_space(submissions: list[_Submission], workdir: Path) -> None:
    """Raise `UserError` if the pending outputs exceed the free space, before any job waits hours in the queue."""
    # Runs that share an output count it once.
    bytes_by_output = {
        stage.output_directory: stage.estimate_disk_bytes() for submission in submissions for stage in submission.stages
    }
    required_bytes = sum(bytes_by_output.values())
    existing_directory = next(path for path in (workdir, *workdir.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"The jobs need about {required_bytes / 1e9:,.2f} GB, and {workdir} has {free_bytes / 1e9:,.2f} GB free. "
            "Choose another workdir, or lower train.keep_checkpoints."
        )


def _log_plan(submission: _Submission) -> None:
    config = submission.config
    if not submission.stages and not submission.evaluation_stage:
        logger.info(f"{config.name} is finished: {submission.pipeline.final_stages[-1].output_directory}")
    for stage in submission.stages:
        stage.log_plan(world_size=config.train.nodes * count_tasks_per_node(config))


def _log_task_data(submissions: list[_Submission]) -> None:
    """Log a summary of each distinct task dataset that a job will train on."""
    plans = [
        submission.pipeline.finetuning_plan
        for submission in submissions
        if submission.stages and submission.config.task.is_configured
    ]
    task_data_by_digest = {plan.digest: plan.data for plan in plans}
    for task_data in task_data_by_digest.values():
        task_data.log_summary()


def _print_scripts(submissions: list[_Submission]) -> None:
    printed_outputs = set()
    for submission in submissions:
        submission_directory = _get_next_submission_directory(submission.config)
        for stage in submission.stages:
            if stage.output_directory not in printed_outputs:
                printed_outputs.add(stage.output_directory)
                for array in [*_plan_arrays(submission, stage), None]:
                    _print_script(submission.config, _build_spec(submission, stage, array, submission_directory))
        if submission.evaluation_stage:
            _print_script(submission.config, _build_evaluation_spec(submission.evaluation_stage))
    last_config = submissions[-1].config
    if last_config.compare.runs:
        _print_script(last_config, _build_report_spec(last_config))


def _print_script(config: Config, spec: JobSpec) -> None:
    submission_directory = _get_next_submission_directory(config)
    print(f"==> {submission_directory / spec.script_name}", file=sys.stderr, flush=True)
    print(render_script(config, spec, submission_directory / CONFIG_SNAPSHOT_NAME), flush=True)


def _submit_run(submission: _Submission, rollback: ExitStack) -> list[Job]:
    """Queue the jobs of `submission`, and return the new ones. `rollback` cancels them."""
    run_directory = submission.pipeline.run.directory
    submission_directory = _get_next_submission_directory(submission.config)
    # A branch that is already queued has its pin.
    pin = submission.pin if submission.pin and not _find_active_job(run_directory) else None
    if pin:
        pin.write()
        rollback.callback(pin.release)
        if not pin.checkpoint_directory.exists():
            raise UserError(f"train.branch_from: {pin.checkpoint_directory} has just been pruned. Repeat the command.")
    jobs = _submit_stages(submission, submission_directory, rollback)
    new_pretrain_job = next((job for job in jobs if job.stage == PretrainStage.name), None)
    if pin and new_pretrain_job:
        pin.write(new_pretrain_job.to_dict())
    stage = submission.evaluation_stage
    if stage and (new_pretrain_job or not _find_active_job(stage.output_directory)):
        # This job scores the steps that are left when pretraining ends. No other job waits for it.
        pretrain_job = new_pretrain_job or _find_active_job(run_directory)
        dependencies = [pretrain_job] if pretrain_job else []
        job = _submit_job(
            submission.config, _build_evaluation_spec(stage), submission_directory, dependencies, rollback
        )
        job.write_record(stage.output_directory)
        jobs.append(job)
    return jobs


def _submit_stages(submission: _Submission, submission_directory: Path, rollback: ExitStack) -> list[Job]:
    """Queue the stages of `submission` as a chain, and return the new jobs."""
    config = submission.config
    new_jobs: list[Job] = []
    dependencies: list[Job] = []
    for stage in submission.stages:
        active_job = _find_active_job(stage.output_directory)
        if active_job and stage.has_named_output:
            queued_config = load_config_snapshot(Path(active_job.submission, CONFIG_SNAPSHOT_NAME))
            queued_settings = get_experiment_settings(queued_config)
            validate_unchanged_settings(stage.output_directory, queued_settings, config.workdir, config)
        # If an earlier stage had to be queued again, the active job depends on a failed job and will never start.
        if active_job and not new_jobs:
            logger.info(f"{config.name}: {stage.name} is already queued as job {active_job.id}.")
            dependencies = [active_job]
            continue
        # The stage's job may have finished since the pending stages were listed.
        if stage.is_complete():
            continue

        arrays = _plan_arrays(submission, stage)
        output_directories = [stage.output_directory]
        # The runs of a sweep may share the output of the arrays, such as the token store, but not the stage's output.
        if arrays and stage.array_output_directory != stage.output_directory:
            if array_owner_job := _find_active_job(stage.array_output_directory):
                arrays = []
                dependencies = [array_owner_job]
            else:
                output_directories.append(stage.array_output_directory)
        for array in [*arrays, None]:
            spec = _build_spec(submission, stage, array, submission_directory)
            job = _submit_job(config, spec, submission_directory, dependencies, rollback)
            new_jobs.append(job)
            dependencies = [job]
        for output_directory in output_directories:
            new_jobs[-1].write_record(output_directory)
    return new_jobs


def _submit_report(submissions: list[_Submission], rollback: ExitStack, is_stale: bool) -> list[Job]:
    """Queue the report that `compare.runs` requests after the last job of every run, and return the new jobs.

    An existing or queued report is replaced only if `is_stale`.
    """
    config = submissions[-1].config
    if not config.compare.runs:
        return []
    spec = _build_report_spec(config)
    if not is_stale and (spec.output_directory.exists() or _find_active_job(spec.output_directory)):
        return []
    final_outputs = [submission.stages[-1].output_directory for submission in submissions if submission.stages]
    dependencies = [job for job in map(_find_active_job, final_outputs) if job]
    job = _submit_job(config, spec, _get_next_submission_directory(config), dependencies, rollback)
    job.write_record(spec.output_directory)
    return [job]


def _submit_job(
    config: Config, spec: JobSpec, submission_directory: Path, dependencies: list[Job], rollback: ExitStack
) -> Job:
    """Write the script for `spec` and queue it with sbatch, to start once all `dependencies` have succeeded."""
    submission_directory.mkdir(parents=True, exist_ok=True)
    snapshot_path = submission_directory / CONFIG_SNAPSHOT_NAME
    save_config_snapshot(config, snapshot_path)
    script = render_script(config, spec, snapshot_path)
    script_path = submission_directory / spec.script_name
    write_text(script_path, script)

    options = _build_sbatch_options(script, submission_directory)
    if dependencies:
        dependency_ids = ":".join(job.id for job in dependencies)
        # Without --kill-on-invalid-dep, a job whose dependency failed would stay pending forever.
        options += [f"--dependency=afterok:{dependency_ids}", "--kill-on-invalid-dep=yes"]
    try:
        sbatch_output = run_slurm_command("sbatch", *options, spec.script_name, cwd=submission_directory)
    except UserError as error:
        raise UserError(f"{error}\nNo job remains queued. Check the cluster.* keys against {script_path}") from None

    # With --parsable, the last line is "JOB_ID" or "JOB_ID;CLUSTER".
    job_id, _, cluster_name = sbatch_output.splitlines()[-1].partition(";")
    is_array = spec.array is not None
    job = Job(job_id, spec.job_name, spec.title, str(submission_directory), is_array, cluster_name or None)
    rollback.callback(cancel_job, job.id, job.cluster_name)
    for dependency in dependencies:
        _validate_same_cluster(job, dependency)
    return job


def _build_sbatch_options(script: str, submission_directory: Path) -> list[str]:
    # SLURM expands % even in the directory that it prepends to the script's relative --output, so escape it.
    log_pattern = re.findall("#SBATCH --output=(.*)", script)[0]
    escaped_directory = str(submission_directory).replace("%", "%%")
    options = ["--parsable", f"--output={escaped_directory}/{log_pattern}"]
    if any(name.startswith("SBATCH_") for name in os.environ):
        # These variables override the script, and only the command line overrides them. They are not removed, because
        # sites use them for defaults such as the account.
        return [*parse_directives(script), *options]
    return options


def _validate_same_cluster(job: Job, dependency: Job) -> None:
    """Raise `UserError` if the cluster of `job` would resolve the ID of `dependency` to an unrelated job."""
    if job.cluster_name == dependency.cluster_name or int(dependency.id) > _MAX_LOCAL_JOB_ID:
        return
    job_cluster = job.cluster_name or get_local_cluster_name()
    dependency_cluster = dependency.cluster_name or get_local_cluster_name()
    if job_cluster != dependency_cluster:
        raise UserError(
            f"The {job.stage} job on cluster {job_cluster} cannot depend on the {dependency.stage} job on cluster "
            f"{dependency_cluster}. Set the same --clusters in cluster.options and cluster.data_options."
        )


def _plan_arrays(submission: _Submission, stage: Stage) -> list[JobArray]:
    """Return the job arrays that run before the job of `stage`, which then only publishes their output."""
    pass_names = stage.array_passes
    if not pass_names:
        return []
    task_count = submission.config.cluster.data_tasks
    if not task_count:
        corpus_bytes = submission.pipeline.data.sources.approximate_bytes
        task_count = min(corpus_bytes // _BYTES_PER_ARRAY_TASK, _MAX_ARRAY_TASK_COUNT)
    if task_count <= 1:
        return []
    return [JobArray(pass_name, task_count) for pass_name in pass_names]


def _build_spec(submission: _Submission, stage: Stage, array: JobArray | None, submission_directory: Path) -> JobSpec:
    spec = JobSpec.from_stage(stage, array)
    config = submission.config
    if stage.name != PretrainStage.name or not submission.evaluation_stage or not config.task.eval_every:
        return spec
    evaluation_spec = _build_evaluation_spec(submission.evaluation_stage)
    script = render_script(config, evaluation_spec, submission_directory / CONFIG_SNAPSHOT_NAME)
    sbatch_arguments = [
        *_build_sbatch_options(script, submission_directory),
        # These jobs run one at a time. Under the name of the job that follows pretraining, they would wait for that.
        f"--job-name={evaluation_spec.job_name}-step",
        "--dependency=singleton",
        evaluation_spec.script_name,
    ]
    checkpoints_directory = submission.pipeline.run.get_checkpoint_directory(0).parent
    trigger = EvaluationTrigger(
        config.task.eval_every, checkpoints_directory, evaluation_spec.output_directory, sbatch_arguments
    )
    return replace(spec, evaluation_trigger=trigger)


def _build_evaluation_spec(stage: Stage) -> JobSpec:
    return JobSpec(stage.name, stage.output_directory, is_distributed=True, uses_one_device=True)


def _build_report_spec(config: Config) -> JobSpec:
    return JobSpec("compare", get_report_directory(config))


def _find_active_job(output_directory: Path) -> Job | None:
    job = Job.from_output_directory(output_directory)
    return job if job and job.is_active() else None


def _get_next_submission_directory(config: Config) -> Path:
    """Return an unused submission directory, so that a later submission cannot change a queued job."""
    run = Run.from_config(config)
    earlier_directories = run.list_submissions()
    submission_number = int(earlier_directories[-1].name) + 1 if earlier_directories else 1
    return run.directory / "slurm" / f"{submission_number:03d}"
