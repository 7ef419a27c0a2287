"""The output format of the prepare stage: Parquet shards with one row per document and one line per sentence."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bertmill.data.files.chunking import chunk_by_size
from bertmill.storage.atomic import MANIFEST, read_json
from bertmill.storage.executor import write_job_output

VERSION = 1
SPLITS = ("train", "validation")
# This is hashed, and distinguishes the shards of a Hub dataset from those that release 1a935a9 built.
SENTENCE_FILTER_ID = "held-out sentences"
# The manifest setting that identifies the files of `corpus.validation_path`, if that is set.
VALIDATION_FILES_KEY = "validation_files"

# One row group is in memory at a time.
_ROW_GROUP_CHARACTERS = 4_500_000
_SCHEMA = pa.schema({"text": pa.string()})


def write_shard(directory: Path, split: str, shard_index: int, documents: Iterable[str]) -> Counter[str]:
    """Write `documents` as one shard of `split`, and return its document, sentence and character counts."""
    counters = Counter[str]()
    relative_path = get_shard_path(Path(), split, shard_index)
    with (
        write_job_output(directory, str(relative_path)) as temporary_path,
        pq.ParquetWriter(
            temporary_path, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False
        ) as writer,
    ):
        for row_group in chunk_by_size(documents, _ROW_GROUP_CHARACTERS):
            writer.write_table(pa.table([row_group], _SCHEMA))
            counters.update(count_text(row_group))
    return counters


def count_text(documents: list[str]) -> dict[str, int]:
    return {
        "documents": len(documents),
        "sentences": sum(document.count("\n") + 1 for document in documents),
        "characters": sum(map(len, documents)),
    }


def is_released_directory(directory: Path) -> bool:
    """Return whether the shards in `directory` are in the form of release 1a935a9."""
    return SENTENCE_FILTER_ID not in read_json(directory / MANIFEST)["inputs"]


def get_shard_path(directory: Path, split: str, shard_index: int) -> Path:
    return directory / split / f"{shard_index:06d}.parquet"


def list_shard_paths(directory: Path, split: str) -> list[Path]:
    return sorted((directory / split).glob("*.parquet"))


def has_same_text(directory: Path, other_directory: Path) -> bool:
    """Return whether each split has the same documents, in the same order, in both shard directories."""
    for split in SPLITS:
        pairs = zip_longest(_iter_documents(directory, split), _iter_documents(other_directory, split))
        if any(document != other_document for document, other_document in pairs):
            return False
    return True


def _iter_documents(directory: Path, split: str) -> Iterator[str]:
    for path in list_shard_paths(directory, split):
        yield from chain.from_iterable(read_row_groups(path))


def read_row_groups(path: Path) -> Iterator[list[str]]:
    """Yield the documents of each row group in the shard at `path`."""
    return (row_group.to_pylist() for row_group in read_arrow_row_groups(path))


def read_arrow_row_groups(path: Path) -> Iterator[pa.ChunkedArray]:
    with pq.ParquetFile(path) as file:
        for row_group_index in range(file.num_row_groups):
            yield file.read_row_group(row_group_index, use_threads=False)["text"]
