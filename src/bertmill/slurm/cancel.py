"""`bertmill cancel`: cancels the jobs of a run, except the data jobs that another run waits for."""

from pathlib import Path

from bertmill.pipeline.data_stages import ExamplesStage, PrepareStage, VocabStage
from bertmill.runs.run import Run
from bertmill.runtime.slurm_client import cancel_job
from bertmill.slurm.queue import RunJob, list_active_jobs
from bertmill.storage.executor import ARRAY_PASSES
from bertmill.storage.leases import acquire_lease, is_leased

_DATA_JOB_STAGES = (PrepareStage.name, VocabStage.name, ExamplesStage.name, *ARRAY_PASSES)


def cancel_run(run: Run) -> None:
    """Cancel the queued and running jobs of `run`, and print what happened to each."""
    workdir = run.directory.parents[1]
    messages = []
    if run.list_submissions():
        # A concurrent submission must not make its jobs depend on one that is being cancelled.
        with acquire_lease(workdir / "submit"):
            messages = _cancel_jobs(run, workdir)
    if messages:
        print(*messages, sep="\n")
    elif is_leased(run.directory):
        print(f"{run.directory.name} has no SLURM job, but a process is training it. Stop that with Ctrl-C or SIGTERM.")
    else:
        print(f"{run.directory.name} has no queued or running job.")


def _cancel_jobs(run: Run, workdir: Path) -> list[str]:
    run_directory = run.directory.resolve()
    jobs = list_active_jobs(workdir)
    own_jobs = [job for job in jobs if job.run_directory == run_directory]
    # A data job that another run submitted may be left only because this run waits for it.
    candidates = _collect_dependencies(own_jobs, jobs)
    other_jobs = [job for job in jobs if job not in candidates]
    required_jobs = _collect_dependencies(other_jobs, jobs)
    cancelled_jobs = [job for job in candidates if job not in required_jobs]
    # The last job of a chain is cancelled first, so that none starts in between.
    for job in reversed(cancelled_jobs):
        cancel_job(job.queued.id, job.queued.cluster_name)
    # A pretraining job may have submitted an evaluation since the queue was listed.
    known_ids = {job.queued.id for job in jobs}
    for job in list_active_jobs(workdir) if cancelled_jobs else ():
        if job.run_directory == run_directory and job.queued.id not in known_ids:
            cancel_job(job.queued.id, job.queued.cluster_name)
            cancelled_jobs.append(job)

    messages = [f"Cancelled {job.describe()}." for job in cancelled_jobs]
    for job in candidates:
        if job in required_jobs:
            dependents = (other for other in other_jobs if job in _collect_dependencies([other], jobs))
            run_names = ", ".join(sorted({dependent.run_directory.name for dependent in dependents}))
            messages.append(f"Kept {job.describe()}, whose data is needed by {run_names}.")
    for job in other_jobs:
        if any(job.queued.depends_on(cancelled_job.queued) for cancelled_job in cancelled_jobs):
            messages.append(
                f"SLURM will also cancel {job.describe()} of {job.run_directory.name}, whose dependency was cancelled."
            )
    if cancelled_jobs:
        messages.append(f"To resume, use `bertmill submit name={run.directory.name}` with the same workdir.")
    return messages


def _collect_dependencies(roots: list[RunJob], jobs: list[RunJob]) -> list[RunJob]:
    """Return `roots` and their transitive dependencies among the data jobs in `jobs`, in queue order."""
    collected_jobs = list(roots)
    for dependent in collected_jobs:
        collected_jobs += [
            job
            for job in jobs
            if job.stage in _DATA_JOB_STAGES and dependent.queued.depends_on(job.queued) and job not in collected_jobs
        ]
    return [job for job in jobs if job in collected_jobs]
