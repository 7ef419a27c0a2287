"""`bertmill status`: the state of each stage of each run, with or without SLURM."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.table import Table

from bertmill.config.plan import build_phases
from bertmill.config.registry import OBJECTIVES
from bertmill.config.resolution import get_default_name
from bertmill.config.schema import Config
from bertmill.pipeline.data_stages import DataStages
from bertmill.pipeline.graph import Stage
from bertmill.pipeline.model_stages import FinetuneStage
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pipeline.task_evaluation import TaskEvaluationStage
from bertmill.runs.resume import load_config_snapshot
from bertmill.runs.run import MetricsRow, Run, read_results
from bertmill.runtime.errors import UserError
from bertmill.runtime.logs import format_duration
from bertmill.runtime.slurm_client import JobState
from bertmill.slurm.jobs import CONFIG_SNAPSHOT_NAME, Job
from bertmill.slurm.logs import ERROR_LINE_PATTERN, read_last_attempt
from bertmill.storage.atomic import get_sidecar_path
from bertmill.storage.leases import is_leased

# The throughput is averaged over this many of the latest metrics rows.
_THROUGHPUT_ROW_COUNT = 5
_MAX_SCORE_COUNT = 10
# A terminal would be too narrow for some rows, whose cells must not be truncated.
_MAX_TABLE_WIDTH = 200
_VALIDATION_LOSS_KEYS = {f"val/{spec.metric_prefix}_loss" for spec in OBJECTIVES.values()}


def print_status(config: Config) -> None:
    """Print the status of the run that `config` names or, if it names none, of all runs in the working directory."""
    console = Console(markup=False, highlight=False, emoji=False, width=_MAX_TABLE_WIDTH)
    for pipeline in _find_pipelines(config):
        run = pipeline.run
        table = Table("stage", "state", "job", "step", "train loss", "time left", "val loss", "restarts", box=None)
        notes = []
        for stage in pipeline.build_recorded_stages(_find_data_directories(run)):
            job = Job.from_output_directory(stage.output_directory)
            state, cause = _get_stage_state(stage, job)
            progress_cells = _format_progress(stage, is_running=state == "running")
            table.add_row(stage.title, state, job.id if job else "", *progress_cells)
            notes += [f" {stage.title}: {line}" for line in [*_describe_scores(stage), cause] if line]
        console.print(run.directory.name, style="bold")
        console.print(table, *notes, "", sep="\n", soft_wrap=True)


def _find_pipelines(config: Config) -> list[Pipeline]:
    """Return a pipeline for each run to show. Only its name is significant, because the stages come from records."""
    run_directory = Run.from_config(config).directory
    is_named = run_directory.exists() or config.name != get_default_name(config)
    if is_named:
        configs = [config]
    else:
        configs = [replace(config, name=path.name) for path in sorted(run_directory.parent.glob("*/"))]
    pipelines = [pipeline for pipeline in map(Pipeline, configs) if _has_records(pipeline.run)]
    if not pipelines:
        description = f"run {config.name}" if is_named else "run"
        raise UserError(f"There is no {description} in {config.workdir}. If it is elsewhere, set workdir=.")
    return pipelines


def _has_records(run: Run) -> bool:
    return run.exists or bool(run.list_submissions()) or run.finetuning_root.exists()


def _find_data_directories(run: Run) -> dict[str, Path] | None:
    """Return the recorded or planned data directories of `run`, or None if it has no pretraining."""
    if run.exists:
        return run.data_directories
    submitted_config = _find_submitted_config(run)
    if submitted_config is None:
        return None
    try:
        return DataStages(submitted_config).directories
    except UserError:
        # The corpus was deleted after the submission.
        return {}


def _find_submitted_config(run: Run) -> Config | None:
    """Return the config of the latest submission of `run` that includes pretraining."""
    for submission_directory in reversed(run.list_submissions()):
        config = load_config_snapshot(submission_directory / CONFIG_SNAPSHOT_NAME)
        if config.has_pretraining:
            return config
    return None


def _get_stage_state(stage: Stage, job: Job | None) -> tuple[str, str]:
    """Return the state of `stage`, whose latest job is `job`, and the cause if it failed."""
    if stage.is_complete():
        return "done", ""
    output_directory = stage.output_directory
    job_state = job.get_state() if job and shutil.which("squeue") else None
    if job_state and job_state.state == "PENDING":
        return f"pending ({job_state.reason})", ""
    if job_state and job_state.is_active:
        return job_state.state.lower(), ""
    if is_leased(output_directory):
        return "running", ""
    # Without a job, these evaluations are started by the training process.
    if isinstance(stage, TaskEvaluationStage) and not job and is_leased(stage.scores.run.directory):
        return "waiting", ""
    if job and job.log_path.exists():
        # A data stage is incomplete again if its job succeeded but one of its inputs was deleted afterwards.
        was_published = not stage.is_distributed and output_directory.exists()
        return _read_job_outcome(job, job_state, was_published)
    failure_path = get_sidecar_path(output_directory, "failure")
    if failure_path.exists():
        return "failed", failure_path.read_text()
    if job:
        return "cancelled", ""
    if get_sidecar_path(output_directory, "lock").exists():
        return "failed", "Its process was killed. Repeat the command to resume."
    return "stopped" if output_directory.exists() else "not started", ""


def _read_job_outcome(job: Job, job_state: JobState | None, was_published: bool) -> tuple[str, str]:
    """Return the state and the cause for a `job` that ended without completing its stage."""
    attempt_log = read_last_attempt(job.log_path)
    error_match = ERROR_LINE_PATTERN.search(attempt_log)
    if was_published and not error_match:
        return "stopped", ""
    last_line = "".join(attempt_log.strip().splitlines()[-1:])
    cause = error_match[0] if error_match else last_line
    # SLURM logs a time limit or a preemption as "CANCELLED AT ... DUE TO ...".
    is_logged_as_cancelled = "CANCELLED AT" in cause and "DUE TO" not in cause
    is_cancelled = job_state.state == "CANCELLED" if job_state else is_logged_as_cancelled
    if is_cancelled:
        return "cancelled", ""
    return "failed", f"{cause}\n see {job.log_path}"


def _format_progress(stage: Stage, is_running: bool) -> list[str]:
    """Return the cells for the step, the training loss, the remaining time, the validation loss and the restarts."""
    run = stage.find_training_run()
    if run is None:
        return []
    if not run.exists:
        config = _find_submitted_config(run)
        return [f"0/{config.train.steps:,}" if config and not config.has_deferred_step_count else "0"]
    rows = run.read_metrics(after_step=-1)
    validation_losses = [value for row in rows for key, value in row.items() if key in _VALIDATION_LOSS_KEYS]
    training_rows = [row for row in rows if "train/loss" in row][-_THROUGHPUT_ROW_COUNT:]
    step = training_rows[-1]["step"] if training_rows else run.branch_step
    return [
        f"{step:,}/{run.step_count:,}",
        f"{training_rows[-1]['train/loss']:.3f}" if training_rows else "",
        format_duration(_estimate_remaining_seconds(run, training_rows)) if is_running and training_rows else "",
        f"{validation_losses[-1]:.3f}" if validation_losses else "",
        str(run.restart_count or ""),
    ]


def _estimate_remaining_seconds(run: Run, rows: list[MetricsRow]) -> float:
    """Extrapolate from `rows`, on the assumption that a step's time is proportional to its batch size and length."""
    phases = []
    # The config of a later release cannot be parsed.
    with suppress(UserError):
        phases = [] if run.is_finetuning else build_phases(run.config)

    def compute_cost(after_step: float, last_step: float) -> float:
        if not phases:
            return last_step - after_step
        step_counts = (min(phase.steps[-1], last_step) - max(phase.steps[0] - 1, after_step) for phase in phases)
        return sum(
            max(count, 0) * phase.batch_size * phase.seq_len for count, phase in zip(step_counts, phases, strict=True)
        )

    # The token count of a branch includes its parent's steps.
    first_row = rows[0] if len(rows) > 1 else {"step": 0, "tokens": 0}
    last_row = rows[-1]
    seconds = (last_row["tokens"] - first_row["tokens"]) / last_row["tokens_per_s"]
    return seconds * compute_cost(last_row["step"], run.step_count) / compute_cost(first_row["step"], last_row["step"])


def _describe_scores(stage: Stage) -> list[str]:
    """Return the lines with the task scores of `stage`, if it has any."""
    if isinstance(stage, FinetuneStage) and stage.is_complete():
        results = read_results(stage.output_directory)
        metric = results["settings"]["task.metric"]
        return [f"dev {metric} {results['metrics'][metric]:.4f}"]
    if not isinstance(stage, TaskEvaluationStage):
        return []
    scores = stage.scores.read()
    lines = [score.describe() for score in scores[-_MAX_SCORE_COUNT:]]
    if earlier_scores := scores[:-_MAX_SCORE_COUNT]:
        failure_count = sum(bool(score.error) for score in earlier_scores)
        lines.insert(
            0,
            f"{len(earlier_scores):,} earlier steps ({failure_count:,} failed) are in {stage.output_directory}",
        )
    if pending_steps := stage.pending_steps:
        lines.append(f"not scored yet: step {', '.join(map(str, pending_steps))}")
    return lines
