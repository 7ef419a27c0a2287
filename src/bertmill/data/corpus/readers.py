"""Reads the documents of a corpus file, and splits a large file into parts that can be read in parallel."""

import mmap
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.columns import TextExtractor
from bertmill.data.corpus.html import read_html_file
from bertmill.data.corpus.text_formats import open_text_file
from bertmill.data.corpus.warc import read_warc_pages
from bertmill.data.corpus.web_document import HTML_SUFFIXES, WEB_SUFFIXES
from bertmill.data.files.archives import Archive, is_archive
from bertmill.data.files.discovery import FileInfo, get_content_suffix
from bertmill.data.files.formats import COLUMNAR_SUFFIXES
from bertmill.data.files.records import (
    read_columnar_records,
    read_parquet_records,
    read_row_group_sizes,
)
from bertmill.data.files.text import add_record_context, read_first_bytes
from bertmill.runtime.errors import UserError

# A larger file is split into parts if its format allows it.
PART_BYTES = 4_000_000

_WARC_START = re.compile(rb"WARC/\d\.\d+\r?\n")
_SIGNATURE_BYTES = 512
# This limit also stops an archive that contains itself.
_MAX_ARCHIVE_DEPTH = 3


@dataclass(frozen=True)
class FilePart:
    file: FileInfo
    source_has_many_files: bool
    # The span is a range of bytes, or of row groups in a Parquet file. None means the entire file.
    span: range | None = None
    # This is the number of archives that enclose the file.
    archive_depth: int = 0

    def read_documents(
        self, corpus: CorpusConfig, format_counts: Counter[str], dropped_counts: Counter[str]
    ) -> Iterator[str]:
        """Yield this part's documents. Count the format in `format_counts` and dropped content in `dropped_counts`."""
        path = self.file.path
        extractor = TextExtractor(corpus)
        description = _detect_binary_format(path, corpus)
        match description:
            case "archive":
                yield from self._read_archive_documents(corpus, format_counts, dropped_counts)
                return
            case "WARC" | "WET":
                yield from read_warc_pages(path, dropped_counts)
            case "HTML":
                yield from read_html_file(path, corpus.encoding, dropped_counts)
            case "parquet" | "arrow" | "feather":
                yield from self._read_columnar_documents(extractor, dropped_counts)
                description = extractor.describe_format(description)
            case _:
                text_file, text_format = open_text_file(self.file, extractor, self.source_has_many_files)
                with text_file.add_line_context(self.span):
                    yield from text_format.read_documents(text_file.iter_lines(self.span), dropped_counts)
                description = extractor.describe_format(text_format.name)
                if text_file.encoding not in ("utf-8", corpus.encoding):
                    description += f" in {text_file.encoding}"
        # A file is counted once, by its first part.
        format_counts[description] += 0 if self.span and self.span.start else 1

    def _read_archive_documents(
        self, corpus: CorpusConfig, format_counts: Counter[str], dropped_counts: Counter[str]
    ) -> Iterator[str]:
        if self.archive_depth == _MAX_ARCHIVE_DEPTH:
            raise UserError(
                f"{self.file.path}: archives may be nested {_MAX_ARCHIVE_DEPTH} levels deep. Extract the outer ones."
            )
        archive = Archive(self.file.path)

        def read_member(member: FileInfo) -> Iterator[str]:
            # Counting the members reads a tar archive again, so it is avoided for a member that cannot be short.
            has_many_files = self.source_has_many_files or (member.size <= PART_BYTES and archive.has_many_files)
            part = FilePart(member, has_many_files, archive_depth=self.archive_depth + 1)
            return part.read_documents(corpus, format_counts, dropped_counts)

        return archive.read_members(read_member, dropped_counts)

    def _read_columnar_documents(self, extractor: TextExtractor, counters: Counter[str]) -> Iterator[str]:
        path = self.file.path
        with add_record_context(path, "row"):
            # The column is selected at the start of the file, so that all parts use the same one.
            extractor.select_column(read_columnar_records(path))
            records = read_parquet_records(path, self.span) if self.span else read_columnar_records(path)
            yield from extractor.extract_texts(records, counters)


def split_file(file: FileInfo, corpus: CorpusConfig, source_has_many_files: bool) -> list[FilePart]:
    """Return parts of about `PART_BYTES` that cover `file`, or a single part if the file cannot be split."""
    boundaries = _find_part_boundaries(file, corpus, source_has_many_files)
    parts = [FilePart(file, source_has_many_files, range(start, stop)) for start, stop in pairwise(boundaries)]
    return parts or [FilePart(file, source_has_many_files)]


def _detect_binary_format(path: Path, corpus: CorpusConfig) -> str | None:
    """Return the name of the format of `path` if its reader takes bytes, or None for a text file."""
    suffix = get_content_suffix(path)
    if suffix in COLUMNAR_SUFFIXES:
        return suffix.removeprefix(".")
    first_bytes = read_first_bytes(path, _SIGNATURE_BYTES)
    if is_archive(path, first_bytes):
        return "archive"
    # The layout may be meant for another source, and must not turn off the cleaning of web pages.
    if corpus.layout != "auto" and suffix not in WEB_SUFFIXES:
        return None
    if _WARC_START.match(first_bytes):
        return "WET" if suffix == ".wet" else "WARC"
    return "HTML" if suffix in HTML_SUFFIXES else None


def _find_part_boundaries(file: FileInfo, corpus: CorpusConfig, source_has_many_files: bool) -> list[int]:
    """Return the byte offsets or row group indices that delimit the parts of `file`, or an empty list."""
    if file.size <= PART_BYTES:
        return []
    binary_format = _detect_binary_format(file.path, corpus)
    if binary_format == "parquet":
        row_group_sizes = read_row_group_sizes(file.path)
        part_indices = np.cumsum(row_group_sizes) // PART_BYTES
        part_starts = np.flatnonzero(np.diff(part_indices)) + 1
        return [0, *part_starts.tolist(), len(row_group_sizes)]
    if binary_format:
        return []
    text_file, text_format = open_text_file(file, TextExtractor(corpus), source_has_many_files)
    if text_format.boundary_pattern and text_file.is_splittable:
        return [0, *_find_document_offsets(file, text_format.boundary_pattern), file.size]
    return []


def _find_document_offsets(file: FileInfo, boundary_pattern: bytes) -> Iterator[int]:
    """Yield the offset of the first document after each multiple of `PART_BYTES`, if one starts close to it."""
    boundary = re.compile(boundary_pattern)
    search_bytes = PART_BYTES // 8
    with file.path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        for offset in range(PART_BYTES, file.size - search_bytes, PART_BYTES):
            # Releasing the pages of the previous search keeps the resident memory small.
            content.madvise(mmap.MADV_DONTNEED)
            if match := boundary.search(content, offset, offset + search_bytes):
                yield match.end()
