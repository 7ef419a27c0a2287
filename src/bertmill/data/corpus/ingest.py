"""The first pass of the prepare stage.

Each read task writes its documents to a scratch file, together with an index of their hashes, offsets and sizes.
"""

import struct
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.compressed_dump import split_compressed_dump
from bertmill.data.corpus.hub_dataset import DatasetPart
from bertmill.data.corpus.plain_text import DOCUMENT_CHUNK_CHARACTERS
from bertmill.data.corpus.readers import FilePart, split_file
from bertmill.data.corpus.sections import DOCUMENT_DTYPE, split_into_sections
from bertmill.data.corpus.web_document import WebDocument
from bertmill.data.files.discovery import MANY_FILES_THRESHOLD, FileInfo
from bertmill.data.files.text import MAX_LINE_CHARACTERS
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.artifacts import Counts
from bertmill.storage.atomic import write_array
from bertmill.storage.executor import READ_PASS, SCRATCH, write_job_output
from bertmill.storage.leases import is_leased

SourcePart = FilePart | DatasetPart

# Small files are grouped into one read task until it reaches either limit.
_READ_TASK_BYTES = 2_000_000
_MAX_PARTS_PER_TASK = 1000
# This is the binary layout of one `DOCUMENT_DTYPE` row.
_INDEX_ENTRY = struct.Struct("<QQQq")


@dataclass(frozen=True)
class ReadTask:
    source_index: int
    parts: list[SourcePart]
    # The name is a hexadecimal fingerprint of the inputs, so that a later attempt can reuse the task's output files.
    name: str


def split_source_files(files: list[FileInfo], corpus: CorpusConfig) -> Iterator[SourcePart]:
    """Yield the parts of `files`, which form one source."""
    has_many_files = len(files) >= MANY_FILES_THRESHOLD
    for file in files:
        yield from split_compressed_dump(file, corpus, has_many_files) or split_file(file, corpus, has_many_files)


def plan_read_tasks(
    source_index: int, parts: Iterable[SourcePart], corpus: CorpusConfig, file_digests: Mapping[Path, str] | None = None
) -> Iterator[ReadTask]:
    """Group the consecutive `parts` of one source into read tasks. Each dataset shard is a separate task.

    Without `file_digests`, a task's name identifies its files by their modification times, as in release 1a935a9.
    """
    groups: list[list[SourcePart]] = []
    group_bytes = 0
    for part in parts:
        if not groups or group_bytes >= _READ_TASK_BYTES or len(groups[-1]) == _MAX_PARTS_PER_TASK:
            groups.append([])
            group_bytes = 0
        groups[-1].append(part)
        group_bytes += part.file.size if isinstance(part, FilePart) else _READ_TASK_BYTES
    for group in groups:
        yield ReadTask(source_index, group, _compute_task_name(source_index, group, corpus, file_digests))


def _compute_task_name(
    source_index: int, parts: list[SourcePart], corpus: CorpusConfig, file_digests: Mapping[Path, str] | None
) -> str:
    settings = [corpus.layout, corpus.text_column, corpus.encoding, corpus.dataset_config, corpus.dataset_split]
    serialized_parts = ", ".join(_serialize_part(part, file_digests) for part in parts)
    return compute_fingerprint([source_index, settings, f"[{serialized_parts}]"])


def _serialize_part(part: SourcePart, file_digests: Mapping[Path, str] | None) -> str:
    """Return the string that represents `part` in the fingerprint of a read task.

    The fingerprint names completion markers and scratch files in `.partial` directories. These literals are therefore
    a stored format, and must not follow a rename of a class or a field.
    """
    if isinstance(part, DatasetPart):
        return f"DatasetPart(revision={part.revision!r}, index={part.shard_index}, count={part.shard_count})"
    file = part.file
    version = f"digest={file_digests[file.path]}" if file_digests else f"modified_ns={file.modified_ns}"
    serialized_file = f"File(path=PosixPath({str(file.path)!r}), name={file.name!r}, size={file.size}, {version})"
    serialized_span = "None" if part.span is None else f"range({part.span.start}, {part.span.stop})"
    return f"FilePart(file={serialized_file}, one_of_many={part.source_has_many_files}, span={serialized_span})"


def reuse_completed_tasks(tasks: list[ReadTask], staging_directory: Path) -> None:
    """Move the outputs of those `tasks` that a failed attempt completed into `staging_directory`.

    Fixing a corrupt file changes the stage's fingerprint and so its directory, but the other files need not be reread.
    """
    # A task's name omits `corpus.dataset`, so at a revision such as "main" it also matches another dataset's task.
    task_names = {
        task.name for task in tasks if all(isinstance(part, FilePart) or part.has_commit_hash for part in task.parts)
    }
    marker_prefix = f"{READ_PASS}-"
    for failure_record in staging_directory.parent.glob("*.failure"):
        failed_directory = failure_record.with_suffix(".partial")
        if failed_directory == staging_directory or is_leased(failure_record.with_suffix("")):
            continue
        for completion_marker in failed_directory.glob(f"{SCRATCH}/{marker_prefix}*.json"):
            task_name = completion_marker.stem.removeprefix(marker_prefix)
            if task_name in task_names:
                _move_task_outputs(task_name, completion_marker, staging_directory / SCRATCH)


def _move_task_outputs(task_name: str, completion_marker: Path, scratch_directory: Path) -> None:
    # The first rename claims the outputs. It fails if another task of the job array has already claimed them.
    with suppress(FileNotFoundError):
        claimed_marker = completion_marker.rename(scratch_directory / f"{task_name}.taken")
        for file_name in (f"{task_name}.txt", f"{task_name}.npy"):
            (completion_marker.parent / file_name).rename(scratch_directory / file_name)
        claimed_marker.rename(scratch_directory / completion_marker.name)


def run_read_task(corpus: CorpusConfig, staging_directory: Path, task: ReadTask) -> Counts:
    """Write the text file and the document index of `task` to the scratch directory, and return the task's counts."""
    format_counts = Counter[str]()
    dropped_counts = Counter[str]()
    document_index = bytearray()
    web_mask = bytearray()
    task_id = int(task.name, 16)
    offset = 0
    with (
        write_job_output(staging_directory, f"{SCRATCH}/{task.name}.txt") as temporary_path,
        temporary_path.open("wb") as text_file,
    ):
        for part in task.parts:
            for document in part.read_documents(corpus, format_counts, dropped_counts):
                if len(document) >= MAX_LINE_CHARACTERS:
                    source = part.file.path if isinstance(part, FilePart) else corpus.dataset
                    raise UserError(
                        f"{source}: a record must be under {MAX_LINE_CHARACTERS:,} characters, "
                        f"got {len(document):,}. Split the record."
                    )
                text = _normalize_document(document)
                if not text:
                    dropped_counts["empty_documents"] += 1
                    continue
                # A very long document is split here, so that the jobs of the second pass stay small.
                chunk_count = max(len(text) // DOCUMENT_CHUNK_CHARACTERS, 1)
                for chunk in split_into_sections(text, chunk_count):
                    encoded_chunk = chunk.encode(errors="replace")
                    chunk_hash = xxh3_64_intdigest(encoded_chunk)
                    document_index += _INDEX_ENTRY.pack(chunk_hash, task_id, offset, len(encoded_chunk))
                    web_mask.append(isinstance(document, WebDocument))
                    offset += text_file.write(encoded_chunk)

    documents = np.frombuffer(document_index, DOCUMENT_DTYPE)
    with write_job_output(staging_directory, f"{SCRATCH}/{task.name}.npy") as temporary_path:
        write_array(temporary_path, documents)
    counts = {"formats": format_counts, "dropped": dropped_counts, "documents": len(documents)}
    if any(web_mask):
        # These are the start and stop indices of each run of web pages, in turn.
        counts["web_boundaries"] = np.flatnonzero(np.diff(web_mask, prepend=0, append=0)).tolist()
    return counts


def _normalize_document(document: str) -> str:
    """Apply NFC and whitespace normalization, so that equal text has equal bytes regardless of how it was saved."""
    lines = unicodedata.normalize("NFC", document).replace("\xa0", " ").splitlines()
    return "\n".join(filter(None, map(str.strip, lines)))
