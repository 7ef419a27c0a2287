"""Reads the members of tar and zip archives like the files of a directory.

One member at a time is copied to a temporary file, because readers open a file several times. The name of that file
takes only its suffixes from the member, so no member can cause a write to another location.
"""

import re
import shutil
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath
from stat import S_ISLNK
from tempfile import TemporaryDirectory
from typing import Any, Self

from bertmill.data.files.discovery import MANY_FILES_THRESHOLD, FileInfo, get_content_suffix, is_ignored
from bertmill.data.files.text import add_file_context, open_decompressed
from bertmill.runtime.errors import UserError

MAX_MEMBER_BYTES = 2**35

_SUFFIXES = (".zip", ".tar", ".tgz", ".tbz2", ".txz")
_TAR_SIGNATURE = re.compile(rb".{257}ustar(\x0000|  \x00)", re.DOTALL)
_SAFE_SUFFIXES = re.compile(r"(?:\.[A-Za-z0-9]{1,10}){0,2}\Z")
_ZIP_UTF8_FLAG = 0x800
# This codec maps every byte to a character, so the original bytes of a name can be recovered.
_RAW_NAME_ENCODING = "cp437"
_BUFFER_BYTES = 2**16


def is_archive(path: Path, first_bytes: bytes) -> bool:
    """Return whether `path`, whose decompressed content starts with `first_bytes`, is a tar or zip archive."""
    return get_content_suffix(path) in _SUFFIXES or bool(_TAR_SIGNATURE.match(first_bytes))


@dataclass(frozen=True)
class _Member:
    path: PurePosixPath
    size: int
    is_regular_file: bool
    # This function is valid only until the next member is listed.
    open_stream: Callable[[], Any]


@dataclass(frozen=True)
class Archive:
    path: Path

    def read_members(self, read_file: Callable[[FileInfo], Iterator[str]], counters: Counter[str]) -> Iterator[str]:
        """Yield from `read_file` for each member that is not ignored, and count the other members in `counters`."""
        with TemporaryDirectory(prefix="bertmill-") as directory, closing(self._iter_members()) as members:
            for member in members:
                if self._is_ignored(member.path):
                    counters["stray_files"] += 1
                elif not member.is_regular_file:
                    counters["links_and_devices_in_archives"] += 1
                else:
                    yield from self._read_member(member, Path(directory), read_file)

    @cached_property
    def has_many_files(self) -> bool:
        paths = (member.path for member in self._iter_members() if member.is_regular_file)
        files = filterfalse(self._is_ignored, paths)
        return len(list(islice(files, MANY_FILES_THRESHOLD))) == MANY_FILES_THRESHOLD

    def _read_member(
        self, member: _Member, directory: Path, read_file: Callable[[FileInfo], Iterator[str]]
    ) -> Iterator[str]:
        display_path = self.path / member.path
        if member.size > MAX_MEMBER_BYTES:
            raise UserError(
                f"{display_path}: an archive member must be at most {MAX_MEMBER_BYTES:,} bytes, got {member.size:,}. "
                "Extract the archive."
            )
        temporary_path = directory / f"member{_SAFE_SUFFIXES.findall(member.path.name)[0]}"
        with add_file_context(display_path), member.open_stream() as source, temporary_path.open("wb") as target:
            shutil.copyfileobj(source, target)
        try:
            yield from read_file(FileInfo(temporary_path, str(member.path), member.size, 0))
        except UserError as error:
            raise UserError(str(error).replace(str(temporary_path), str(display_path))) from None
        temporary_path.unlink()

    def _is_ignored(self, path: PurePosixPath) -> bool:
        return any(is_ignored(ancestor, ancestor != path, self._has_member) for ancestor in [path, *path.parents])

    def _has_member(self, path: PurePosixPath) -> bool:
        return any(member.path == path for member in self._iter_members())

    def _iter_members(self) -> Generator[_Member]:
        """Yield the members that are not directories."""
        iter_members = _iter_zip_members if get_content_suffix(self.path) == ".zip" else _iter_tar_members
        with add_file_context(self.path):
            yield from iter_members(self.path)


class _StrictTarInfo(tarfile.TarInfo):
    """Raises an error for a missing or corrupt header, which `tarfile` takes for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(f"the tar archive is truncated or corrupt ({error}).") from None


def _iter_tar_members(path: Path) -> Iterator[_Member]:
    # With `stream`, the headers of earlier members are not kept in memory.
    options: dict[str, Any] = {"tarinfo": _StrictTarInfo, "encoding": "utf-8", "stream": True}
    with open_decompressed(path) as stream, tarfile.open(fileobj=stream, mode="r|", **options) as archive:
        while info := archive.next():
            if not info.isdir():
                name = _decode_name(info.name.encode(errors="surrogateescape"))
                yield _Member(_normalize_name(name), info.size, info.isfile(), partial(archive.extractfile, info))
        # Reading to the end also verifies the checksum of the compressed stream.
        while padding := archive.fileobj.read(_BUFFER_BYTES):
            if padding.strip(b"\0"):
                raise tarfile.ReadError("there is data after the end of the tar archive. Extract it with tar -xi.")


def _iter_zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path, metadata_encoding=_RAW_NAME_ENCODING) as archive:
        members = []
        for info in archive.infolist():
            name = info.orig_filename
            if not info.flag_bits & _ZIP_UTF8_FLAG:
                name = _decode_name(name.encode(_RAW_NAME_ENCODING))
            if not name.endswith(("/", "\\")):
                is_regular_file = not S_ISLNK(info.external_attr >> 16)
                members.append(
                    _Member(_normalize_name(name), info.file_size, is_regular_file, partial(archive.open, info))
                )
        yield from sorted(members, key=lambda member: member.path)


def _decode_name(name: bytes) -> str:
    # Chinese versions of Windows write names in GBK, and the archive does not record that.
    with suppress(UnicodeDecodeError):
        return name.decode()
    return name.decode("gb18030", "replace")


def _normalize_name(name: str) -> PurePosixPath:
    return PurePosixPath(*(part for part in re.split(r"[/\\]", name) if part != ".."))
