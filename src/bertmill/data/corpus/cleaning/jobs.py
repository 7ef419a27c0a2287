"""The two parallel passes of cleaning, whose jobs each cover a few megabytes of one read task.

Filtering applies the `DocumentFilter`s, and saves the hashes of the remaining documents. Once those of all jobs have
been compared, trimming drops the duplicates and the repeated lines, and writes a document index like a read task's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from bertmill.data.corpus.cleaning import minhash
from bertmill.data.corpus.cleaning.document import Document, DocumentFilter, Rejection, hash_text
from bertmill.data.corpus.cleaning.funnel import (
    DUPLICATE_REASON,
    EMPTIED_REASON,
    LINE_REASON,
    NEAR_DUPLICATE_REASON,
    Funnel,
)
from bertmill.data.corpus.cleaning.matching import BAND_KEYS, Matches, get_features_path
from bertmill.data.corpus.cleaning.repeated_lines import hash_lines
from bertmill.data.corpus.cleaning.settings import CleaningSettings
from bertmill.storage.atomic import write_array
from bertmill.storage.executor import SCRATCH, write_job_output


@dataclass(frozen=True)
class CleaningJob:
    source_index: int
    # Like a read task's name, this is a hexadecimal number that names scratch files.
    name: str
    task_name: str
    document_range: range
    # These are the start and stop indices of each run of web pages, in turn.
    web_boundaries: list[int]


def run_filtering_job(
    settings: CleaningSettings, computes_signatures: bool, staging_directory: Path, job: CleaningJob
) -> dict[str, Any]:
    """Save the features of the documents that pass the filters, and return the `Funnel` and the number of lines."""
    all_documents = np.load(staging_directory / SCRATCH / f"{job.task_name}.npy", mmap_mode="r")
    documents = all_documents[job.document_range.start : job.document_range.stop]
    web_mask = np.searchsorted(job.web_boundaries, job.document_range, side="right") % 2 == 1
    filters_by_kind = {is_web: settings.build_filters(is_web) for is_web in (False, True)}

    funnel = Funnel(len(documents))
    kept_indices = []
    signatures = []
    line_hashes: list[int] = []
    line_counts = []
    texts = _read_texts(staging_directory, job, documents)
    for index, (text, is_web) in enumerate(zip(texts, web_mask.tolist(), strict=True)):
        document = Document(text)
        if rejection := _find_rejection(document, filters_by_kind[is_web]):
            funnel.add_drop(rejection.reason, text, rejection.detail)
            continue
        kept_indices.append(index)
        if computes_signatures:
            signatures.append(minhash.compute_signature(document))
        document_line_hashes = hash_lines(document.lines) if settings.get_steps(is_web).removes_repeated_lines else ()
        line_hashes += document_line_hashes
        line_counts.append(len(document_line_hashes))

    signature_matrix = np.array(signatures, np.uint32).reshape(-1, minhash.SIGNATURE_SIZE)
    features: dict[str, Any] = {
        "documents": documents[kept_indices],
        "is_web": web_mask[kept_indices],
        "sketches": minhash.compute_sketches(signature_matrix),
        **dict(zip(BAND_KEYS, minhash.hash_bands(signature_matrix), strict=True)),
        "line_hashes": np.array(line_hashes, np.uint64),
        "line_counts": np.array(line_counts, np.int64),
    }
    with write_job_output(staging_directory, get_features_path(job.name)) as path, path.open("wb") as file:
        np.savez(file, **features)
    return {**funnel.to_dict(), "lines": len(line_hashes)}


def run_trimming_job(
    matches: Matches, staging_directory: Path, job_and_offset: tuple[CleaningJob, int]
) -> dict[str, Any]:
    """Write the final document index of a job, and return the `Funnel` as a dictionary.

    The offset is the position of the job's first remaining document in `matches`. A document that loses lines is
    written to the job's own text file, and the others stay in that of the read task.
    """
    job, offset = job_and_offset
    with np.load(staging_directory / get_features_path(job.name)) as archive:
        features = {name: archive[name] for name in ("documents", "is_web", "line_hashes", "line_counts")}
    documents = features["documents"]
    is_duplicate, is_near_duplicate = matches.find_duplicates(offset, features["is_web"])
    is_line_repeated = matches.find_repeated_lines(features["line_hashes"])
    repeated_hashes = set(features["line_hashes"][is_line_repeated].tolist())
    has_repeated_line = np.zeros(len(documents), bool)
    has_repeated_line[np.repeat(np.arange(len(documents)), features["line_counts"])[is_line_repeated]] = True

    funnel = Funnel()
    is_kept = np.ones(len(documents), bool)
    changed_indices = np.flatnonzero(is_duplicate | is_near_duplicate | has_repeated_line)
    texts = _read_texts(staging_directory, job, documents[changed_indices])
    with write_job_output(staging_directory, f"{SCRATCH}/{job.name}.txt") as path, path.open("wb") as text_file:
        for index, text in zip(changed_indices.tolist(), texts, strict=True):
            if is_duplicate[index] or is_near_duplicate[index]:
                funnel.add_drop(DUPLICATE_REASON if is_duplicate[index] else NEAR_DUPLICATE_REASON, text)
                is_kept[index] = False
            elif content := _remove_lines(text, repeated_hashes, funnel).encode():
                documents[index] = (xxh3_64_intdigest(content), int(job.name, 16), text_file.tell(), len(content))
                text_file.write(content)
            else:
                funnel.add_drop(EMPTIED_REASON, text)
                is_kept[index] = False
    with write_job_output(staging_directory, f"{SCRATCH}/{job.name}.npy") as path:
        write_array(path, documents[is_kept])
    return funnel.to_dict()


def _find_rejection(document: Document, filters: list[DocumentFilter]) -> Rejection | None:
    for apply_filter in filters:
        if rejection := apply_filter(document):
            return rejection
    return None


def _remove_lines(text: str, repeated_hashes: set[int], funnel: Funnel) -> str:
    kept_lines = []
    for line in text.split("\n"):
        if hash_text(line) in repeated_hashes:
            funnel.add_drop(LINE_REASON, line)
        else:
            kept_lines.append(line)
    return "\n".join(kept_lines)


def _read_texts(staging_directory: Path, job: CleaningJob, documents: np.ndarray) -> Iterator[str]:
    with (staging_directory / SCRATCH / f"{job.task_name}.txt").open("rb") as text_file:
        for offset, size in documents[["offset", "size"]].tolist():
            text_file.seek(offset)
            yield text_file.read(size).decode()
