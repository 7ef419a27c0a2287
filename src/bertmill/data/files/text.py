"""Reads text files in any supported compression, encoding and newline convention."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

import chardet
import pyarrow as pa
from xopen import xopen

from bertmill.data.files.nesting import MAX_JSON_DEPTH
from bertmill.runtime.errors import UserError

MAX_LINE_CHARACTERS = 2**27
# This regular expression matches one Chinese (Han) character.
HAN_PATTERN = "[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]"

_CHUNK_CHARACTERS = 2**16
_ENCODING_SAMPLE_BYTES = 2**20
# Both results are read as UTF-8: text after an ASCII sample may have other characters, and `iter_lines` strips a BOM.
_UTF8_VARIANTS = ("ascii", "utf-8-sig")
# Matches the magic numbers of gzip, bzip2, xz and Zstandard.
_COMPRESSION_MAGIC = re.compile(rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd")
_LFS_POINTER_START = b"version https://git-lfs.github.com/spec/"
_NESTING_ERROR_MESSAGE = f"the JSON is nested too deeply: the limit is {MAX_JSON_DEPTH} levels. Flatten the records."


class ParseError(Exception):
    """An error in one line or record. `TextFile.add_line_context` and `add_record_context` add the file name."""

    def __init__(self, line_number: int, message: str) -> None:
        super().__init__(line_number, message)
        self.line_number = line_number
        self.message = message


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    # Error messages name this config key, which overrides the detected encoding.
    encoding_key: str
    is_encoding_detected: bool = True

    @classmethod
    def open(cls, path: Path, encoding: str | None, encoding_key: str = "corpus.encoding") -> Self:
        """Return the text file at `path`. If `encoding` is None, it is detected from the content."""
        _reject_lfs_pointer(path)
        with add_file_context(path):
            return cls(path, encoding or _detect_encoding(path, encoding_key), encoding_key, not encoding)

    def iter_lines(self, byte_range: range | None = None) -> Iterator[str]:
        """Yield the lines without their terminators. `byte_range` must start at the beginning of a line."""
        line_number = 0
        with add_file_context(self.path), self._open_stream(byte_range) as stream:
            try:
                while line := stream.readline(MAX_LINE_CHARACTERS):
                    line_number += 1
                    if len(line) == MAX_LINE_CHARACTERS:
                        raise ParseError(line_number, f"a line must be under {MAX_LINE_CHARACTERS:,} characters.")
                    yield line.lstrip("\ufeff").rstrip("\n")
            except UnicodeDecodeError as error:
                buffered_line_count = error.object[: error.start].count(b"\n")
                raise ParseError(
                    line_number + buffered_line_count + 1,
                    f"the bytes are not valid {self.encoding}. {self._get_encoding_hint()}",
                ) from None

    def iter_chunks(self) -> Iterator[str]:
        """Yield the text in fixed-size chunks, for formats that are not line-oriented and allow any line length."""
        with add_file_context(self.path), self._open_stream(None) as stream:
            try:
                yield stream.read(_CHUNK_CHARACTERS).lstrip("\ufeff")
                while chunk := stream.read(_CHUNK_CHARACTERS):
                    yield chunk
            except UnicodeDecodeError:
                # Reading the file again by lines raises an error that includes the line number.
                with self.add_line_context():
                    for _ in self.iter_lines():
                        pass
                raise

    @property
    def is_splittable(self) -> bool:
        """Whether decoding can start after any newline byte, so that byte ranges can be read independently."""
        with self.path.open("rb") as file:
            is_compressed = _COMPRESSION_MAGIC.match(file.read(6))
        return not is_compressed and "a\n".encode(self.encoding).endswith(b"a\n")

    @contextmanager
    def add_line_context(self, byte_range: range | None = None) -> Iterator[None]:
        """Convert a ParseError in `byte_range` to a UserError that names the file and the absolute line number."""
        try:
            yield
        except ParseError as error:
            line_number = error.line_number
            if byte_range:
                line_number += sum(1 for _ in self.iter_lines(range(byte_range.start)))
            raise UserError(f"{self.path}, line {line_number:,}: {error.message}") from None
        except RecursionError:
            raise UserError(f"{self.path}: {_NESTING_ERROR_MESSAGE}") from None

    def _get_encoding_hint(self) -> str:
        # No codec is suggested, because a wrong one often decodes without an error and corrupts the text.
        if self.is_encoding_detected:
            return f"Fix that line or, if the entire file has another encoding, set {self.encoding_key} to it."
        return f"Fix that line, or remove {self.encoding_key} so that the encoding of each file is detected."

    def _open_stream(self, byte_range: range | None) -> IO[str]:
        if byte_range is None:
            return io.TextIOWrapper(open_decompressed(self.path), self.encoding)
        byte_stream = pa.OSFile(str(self.path)).get_stream(byte_range.start, len(byte_range))
        return io.TextIOWrapper(byte_stream, self.encoding)


def open_decompressed(path: Path) -> IO[bytes]:
    """Open `path` for reading. Any compression is detected from the suffix or the content."""
    return xopen(path, "rb", threads=0)


def read_first_bytes(path: Path, max_byte_count: int) -> bytes:
    """Return up to `max_byte_count` decompressed bytes of `path`, or raise a UserError that names it."""
    _reject_lfs_pointer(path)
    with add_file_context(path), open_decompressed(path) as stream:
        return stream.read(max_byte_count)


@contextmanager
def add_record_context(source: object, unit: str) -> Iterator[None]:
    """Convert a ParseError to a UserError that names `source`. `unit` is what its number counts, such as "row"."""
    try:
        yield
    except ParseError as error:
        raise UserError(f"{source}, {unit} {error.line_number:,}: {error.message}") from None
    except RecursionError:
        raise UserError(f"{source}: {_NESTING_ERROR_MESSAGE}") from None


@contextmanager
def add_file_context(path: Path) -> Iterator[None]:
    """Convert an I/O, decompression or library error to a UserError that names `path`."""
    try:
        yield
    except (UserError, ParseError):
        raise
    except Exception as error:
        # The exceptions of the decompressors and parsers have no common base class.
        _reject_lfs_pointer(path)
        reason = " ".join(str(error).split())
        raise UserError(f"{path} cannot be read: {reason[:300]}") from None


def _reject_lfs_pointer(path: Path) -> None:
    # The caller reports a file that cannot be opened.
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
            raise UserError(
                f"{path} is a Git LFS pointer: its content was not downloaded. Run `git lfs pull` in its repository."
            ) from None


def _detect_encoding(path: Path, encoding_key: str) -> str:
    sample = read_first_bytes(path, _ENCODING_SAMPLE_BYTES)
    encoding = chardet.detect(sample, max_bytes=_ENCODING_SAMPLE_BYTES, compat_names=False)["encoding"]
    if not encoding:
        raise UserError(f"{path} is not a text file. Exclude it, or set {encoding_key} to its encoding.")
    return "utf-8" if encoding in _UTF8_VARIANTS else encoding
