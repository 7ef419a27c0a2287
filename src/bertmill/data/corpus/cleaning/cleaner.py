"""Runs the passes of cleaning over the output of the read tasks."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from bertmill.data.corpus.cleaning.funnel import DUPLICATE_REASON, Funnel, write_funnels
from bertmill.data.corpus.cleaning.jobs import CleaningJob, run_filtering_job, run_trimming_job
from bertmill.data.corpus.cleaning.matching import Matcher, Matches
from bertmill.data.corpus.cleaning.settings import CleaningSettings
from bertmill.data.corpus.cleaning.task_texts import log_coverage
from bertmill.data.corpus.ingest import ReadTask
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.artifacts import Counts
from bertmill.storage.executor import FILTER_PASS, SCRATCH, TRIM_PASS, WorkerPool
from bertmill.storage.leases import acquire_lease

logger = logging.getLogger(__name__)

_JOB_BYTES = 4_000_000
# A job holds a signature of 448 bytes for each document.
_MAX_JOB_DOCUMENTS = 20_000


@dataclass(frozen=True)
class CleanedCorpus:
    """Each of `jobs` has written a document index, with as many rows as the same item of `document_counts`."""

    jobs: list[CleaningJob]
    document_counts: list[int]
    # There is one funnel for each source.
    funnels: list[Funnel]

    def validate_remaining_text(self, source_names: Sequence[str]) -> None:
        """Raise a UserError if a source is left with fewer than two documents, mostly because of the filters."""
        for name, funnel in zip(source_names, self.funnels, strict=False):
            if funnel.kept_count < 2 and funnel.filtered_count > funnel.kept_count:
                reasons = (f"{count:,} {reason}" for reason, count in funnel.dropped_counts.most_common(3))
                raise UserError(
                    f"Cleaning left {funnel.kept_count} of the {funnel.document_count:,} documents of {name}. It "
                    f"dropped {', '.join(reasons)}. Change corpus.thresholds or corpus.languages, or set "
                    "corpus=curated to keep all text."
                )
            if funnel.document_count and not funnel.kept_count:
                logger.warning(f"Every document of {name} is a duplicate or a near-duplicate of another source's.")

    def write_funnels(self, directory: Path, unique_counts: Sequence[int]) -> Counter[str]:
        """Save the funnels in `directory`, and return the dropped counts of all sources.

        `unique_counts` has the final number of documents of each source. Removing lines can make two documents equal.
        """
        total = Funnel()
        for funnel, unique_count in zip(self.funnels, unique_counts, strict=True):
            funnel.dropped_counts[DUPLICATE_REASON] += funnel.kept_count - unique_count
            total.merge(funnel)
        write_funnels(directory, self.funnels)
        return Counter(total.to_dict()["dropped"])


@dataclass(frozen=True)
class Cleaner:
    settings: CleaningSettings
    workers: WorkerPool
    staging_directory: Path
    # The tasks of these sources come first.
    inherited_sources: Collection[int]

    def validate_task_files(self) -> None:
        """Read the files of `corpus.decontaminate`, so that an error in one is raised before the corpus is read."""
        self.settings.build_filters(is_web=False)
        for file in self.settings.task_files:
            log_coverage(file)

    def clean(self, tasks: Sequence[ReadTask], task_counts: Sequence[Counts]) -> CleanedCorpus | None:
        """Clean the documents of `tasks`, which returned `task_counts`. Return None if no step applies to them."""
        has_web_pages = any("web_boundaries" in counts for counts in task_counts)
        if unused_names := self.settings.thresholds.keys() - self.settings.get_steps(has_web_pages).threshold_names:
            raise UserError(
                f"corpus.thresholds: {min(unused_names)} belongs to a step that does not apply to this corpus. "
                "Remove it, or enable the step, for example with corpus=web."
            )
        if not tasks or not self.settings.has_steps(has_web_pages):
            self.workers.finish_passes(FILTER_PASS, TRIM_PASS)
            return None

        jobs = [job for task, counts in zip(tasks, task_counts, strict=True) for job in self._plan_jobs(task, counts)]
        funnels = [Funnel() for _ in range(max(task.source_index for task in tasks) + 1)]
        # Curated text needs signatures even if it is never dropped, so that its copies on the web are.
        has_signatures = self.settings.get_steps(has_web_pages).removes_near_duplicates
        filter_job = partial(run_filtering_job, self.settings, has_signatures, self.staging_directory)
        kept_counts = []
        line_count = 0
        for job, result in zip(
            jobs, self._run_pass(FILTER_PASS, filter_job, {job.name: job for job in jobs}), strict=True
        ):
            funnel = Funnel.from_dict(result)
            funnels[job.source_index].merge(funnel)
            kept_counts.append(funnel.kept_count)
            line_count += result["lines"]

        *offsets, document_count = accumulate(kept_counts, initial=0)
        job_offsets = {job.name: offset for job, offset in zip(jobs, offsets, strict=True)}
        inherited_count = sum(funnels[source_index].kept_count for source_index in self.inherited_sources)
        matches = Matches(self.settings, has_signatures, self.staging_directory)
        matcher = Matcher(matches, job_offsets, document_count, inherited_count)
        self._run_pass("matching", matcher.write_duplicate_mask, {key: key for key in matches.keys})
        self._run_pass("counting", matcher.write_repeated_lines, {"lines": line_count})

        trimming_jobs = {job.name: (job, job_offsets[job.name]) for job in jobs}
        results = self._run_pass(TRIM_PASS, partial(run_trimming_job, matches, self.staging_directory), trimming_jobs)
        for job_index, (job, result) in enumerate(zip(jobs, results, strict=True)):
            funnel = Funnel.from_dict(result)
            funnels[job.source_index].merge(funnel)
            kept_counts[job_index] -= funnel.dropped_document_count
        return CleanedCorpus(jobs, kept_counts, funnels)

    def _plan_jobs(self, task: ReadTask, counts: Counts) -> Iterator[CleaningJob]:
        """Split `task`, so that even a file that was read serially is cleaned in parallel."""
        document_count = counts["documents"]
        text_bytes = (self.staging_directory / SCRATCH / f"{task.name}.txt").stat().st_size
        job_count = max(round(text_bytes / _JOB_BYTES), math.ceil(document_count / _MAX_JOB_DOCUMENTS), 1)
        boundaries = (document_count * index // job_count for index in range(job_count + 1))
        for index, (start, stop) in enumerate(pairwise(boundaries)):
            name = compute_fingerprint([task.name, index])
            yield CleaningJob(task.source_index, name, task.name, range(start, stop), counts.get("web_boundaries", []))

    def _run_pass[Job](self, pass_name: str, function: Callable[[Job], Any], jobs: Mapping[str, Job]) -> Iterator[Any]:
        # Among the array tasks of a later pass, the first to acquire the lease runs the jobs, and the others wait.
        lease_path = self.staging_directory / SCRATCH / "cleaning"
        with nullcontext() if self.workers.is_array_pass(pass_name) else acquire_lease(lease_path):
            return self.workers.run_jobs(pass_name, function, jobs, self.staging_directory)
