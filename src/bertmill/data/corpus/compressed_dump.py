"""Splits a bzip2-compressed MediaWiki dump into byte ranges that can be read in parallel.

A line belongs to the block that contains the newline before it, and a page to the part in which the block of its
<page> line starts.
"""

import codecs
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.readers import FilePart
from bertmill.data.corpus.wikipedia import DUMP_START, read_dump_articles
from bertmill.data.files.bzip2 import is_bzip2_file, iter_blocks, read_tail
from bertmill.data.files.discovery import FileInfo
from bertmill.data.files.text import MAX_LINE_CHARACTERS, ParseError, TextFile, add_file_context
from bertmill.runtime.errors import UserError

# Each part also decompresses one block of the next part, which is about 250 kB.
MIN_PART_BYTES = 2_000_000
_MAX_PART_COUNT = 4096


@dataclass(frozen=True)
class CompressedDumpPart(FilePart):
    """The pages that start in `span`, which is a byte range of the compressed file."""

    def read_documents(
        self, corpus: CorpusConfig, format_counts: Counter[str], dropped_counts: Counter[str]
    ) -> Iterator[str]:
        span = self.span or range(self.file.size)
        try:
            yield from read_dump_articles(self._iter_page_lines(span), dropped_counts)
        except ParseError as error:
            # An absolute line number would require decompressing all earlier parts.
            location = f"after byte {span.start:,}" if span.start else f"line {error.line_number:,}"
            raise UserError(f"{self.file.path}, {location}: {error.message}") from None
        # A file is counted once, by its first part.
        format_counts["MediaWiki dump"] += 0 if span.start else 1

    def _iter_page_lines(self, span: range) -> Iterator[str]:
        """Yield the lines from the first <page> line in `span`, or the start of the file, to the first one after it."""
        has_started = span.start == 0
        for block_offset, line in self._iter_lines(span):
            if line.strip() == "<page>":
                if block_offset >= span.stop:
                    return
                has_started = True
            if has_started:
                yield line

    def _iter_lines(self, span: range) -> Iterator[tuple[int, str]]:
        """Yield each line that belongs to a block in `span` or after it, with the byte offset of that block."""
        partial_line = b""
        # The bytes before the first newline belong to an earlier block, unless they start the file.
        line_block_offset = None if span.start else 0
        line_number = 0
        with add_file_context(self.file.path):
            for block in iter_blocks(self.file.path, span):
                *lines, partial_line = (partial_line + block.data).split(b"\n")
                for line in lines:
                    line_number += 1
                    if line_block_offset is not None:
                        yield line_block_offset, _decode_line(line, line_number)
                    line_block_offset = block.offset
                if len(partial_line) >= MAX_LINE_CHARACTERS:
                    raise ParseError(line_number + 1, f"a line must be under {MAX_LINE_CHARACTERS:,} bytes.")
        if line_block_offset is not None:
            yield line_block_offset, _decode_line(partial_line, line_number + 1)


def split_compressed_dump(file: FileInfo, corpus: CorpusConfig, source_has_many_files: bool) -> list[FilePart]:
    """Return the parts of `file` if it is a bzip2-compressed dump in UTF-8, and otherwise an empty list.

    Only the first and last blocks are read. A truncated dump raises a UserError here, before any page is parsed.
    """
    with add_file_context(file.path):
        if not _is_compressed_dump(file, corpus):
            return []
        if not read_tail(file.path).rstrip().endswith(b"</mediawiki>"):
            raise UserError(f"{file.path}: the dump is truncated: expected </mediawiki> at its end. Download it again.")
    part_bytes = max(MIN_PART_BYTES, file.size // _MAX_PART_COUNT)
    if file.size <= part_bytes:
        return [CompressedDumpPart(file, source_has_many_files)]
    spans = (range(start, min(start + part_bytes, file.size)) for start in range(0, file.size, part_bytes))
    return [CompressedDumpPart(file, source_has_many_files, span) for span in spans]


def _is_compressed_dump(file: FileInfo, corpus: CorpusConfig) -> bool:
    # Detection decompresses a block, which is too slow for the thousands of small files that WikiExtractor writes.
    is_candidate = file.size > MIN_PART_BYTES or ".xml" in file.path.name.lower()
    if not is_candidate or not is_bzip2_file(file.path):
        return False
    text_file = TextFile.open(file.path, corpus.encoding)
    with text_file.add_line_context():
        is_utf8 = codecs.lookup(text_file.encoding).name == "utf-8"
        return is_utf8 and bool(DUMP_START.match(next(text_file.iter_chunks())))


def _decode_line(line: bytes, line_number: int) -> str:
    try:
        return line.decode().removesuffix("\r")
    except UnicodeDecodeError:
        raise ParseError(line_number, "the bytes are not valid utf-8. Download the dump again.") from None
