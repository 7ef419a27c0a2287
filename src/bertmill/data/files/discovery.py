"""Expands a file path, a directory or a glob pattern into a list of files."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath
from stat import S_ISREG

from bertmill.runtime.errors import UserError

# In a source or an archive with at least this many files, a short plain text file is read as one document.
MANY_FILES_THRESHOLD = 20
COMPRESSION_SUFFIXES = {".gz", ".bz2", ".xz", ".zst"}
# Matches the metadata files of operating systems and libraries, and file types that cannot be text.
_IGNORED_NAME = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|_SUCCESS|Thumbs\.db|desktop\.ini"
    r"|(dataset_infos?|dataset_dict|manifest)\.json|cache-\w+\.arrow"
    r"|.*\.(png|jpe?g|gif|svg|mp[34]|wav|pyc|lock|crc|md5|sha\d+)"
    # A saved website has these beside its pages.
    r"|.*\.(m?js|css|(js|css)\.map|woff2?|[ot]tf|eot|webp|avif|ico|webm)",
    re.IGNORECASE,
)
_DOCUMENTATION_NAME = re.compile(r"(README|LICEN[CS]E)(\.\w+)?", re.IGNORECASE)
_RECORD_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".feather"}
# Matches what bertmill writes in a working directory. It is a lookahead, because matches can overlap.
_OUTPUT_PATH = re.compile(
    r"(?=(/(runs/[^/]+|data/(prepare|vocab|tokens|words|examples)/[^/]+|reports/(all|[0-9a-f]{8})"
    r"|demo(?=/python-docs\.jsonl)))(/|$))"
)


@dataclass(frozen=True)
class FileInfo:
    path: Path
    # The name is relative to the directory that the user specified, so that moving a corpus changes no fingerprint.
    name: str
    size: int
    modified_ns: int


def find_files(config_key: str, pattern: str, workdir: Path) -> tuple[list[FileInfo], list[Path]]:
    """Return the files that `pattern` matches, and the paths that were ignored because of their names.

    A file or directory that `pattern` specifies literally is never ignored. The search skips bertmill's own outputs, in
    `workdir` and in any other working directory. Error messages name `config_key`.
    """
    ignored_files: list[Path] = []
    root = Path(pattern)
    is_output = _build_output_filter(root, workdir)
    if root.is_dir():
        paths = _walk_paths(sorted(root.iterdir()), is_output, ignored_files, {root.resolve()})
        names_by_path = {path: str(path).removeprefix(f"{root}/") for path in paths}
    elif root.exists():
        names_by_path = {root: root.name}
    elif matches := sorted(map(Path, glob.glob(pattern, recursive=True))):  # noqa: PTH207
        paths = _walk_paths(matches, is_output, ignored_files, set())
        names_by_path = {path: path.name for path in paths}
    else:
        list_hint = ", or to a list of them such as [a,b]" if config_key.startswith("corpus.") else ""
        raise UserError(
            f"{config_key}: {pattern} does not exist. Set it to a file, a directory or a glob pattern{list_hint}."
        )

    if not names_by_path:
        message = f"{config_key}: no files found in {pattern}."
        if ignored_files:
            message += (
                f" Ignored {len(ignored_files)} by name, such as {ignored_files[0].name}. "
                "To read an ignored file, specify its full path."
            )
        raise UserError(message)
    files = [_stat_regular_file(config_key, path, name) for path, name in names_by_path.items()]
    return files, ignored_files


def get_content_suffix(path: PurePath) -> str:
    """Return the lowercase suffix of `path` that precedes any compression suffix: `.jsonl` for `news.JSONL.gz`."""
    if path.suffix.lower() in COMPRESSION_SUFFIXES:
        path = path.with_suffix("")
    return path.suffix.lower()


def _stat_regular_file(config_key: str, path: Path, name: str) -> FileInfo:
    with suppress(OSError):
        status = path.stat()
        if S_ISREG(status.st_mode):
            return FileInfo(path, name, status.st_size, status.st_mtime_ns)
    raise UserError(
        f"{config_key}: {path} is a pipe, a device or a broken symlink. Replace it with a regular file, or exclude it."
    )


def _build_output_filter(pattern: Path, workdir: Path) -> Callable[[Path], bool]:
    """Return a predicate that is True for bertmill's outputs, except those that `pattern` specifies literally."""
    literal_parts = takewhile(lambda part: glob.escape(part) == part, pattern.parts)
    literal_prefix = pattern if pattern.exists() else Path(*literal_parts)
    literal_length = len(str(literal_prefix.absolute()))

    @cache
    def is_working_directory(directory: Path) -> bool:
        marker_patterns = ("runs/*/run.json", "data/prepare/*/manifest.json")
        return directory.resolve() == workdir.resolve() or any(map(any, map(directory.glob, marker_patterns)))

    def is_output(path: Path) -> bool:
        absolute_path = str(path.absolute())
        return any(
            match.end(1) > literal_length and is_working_directory(Path(absolute_path[: match.start() + 1]))
            for match in _OUTPUT_PATH.finditer(absolute_path)
        )

    return is_output


def is_ignored[AnyPath: PurePath](path: AnyPath, is_directory: bool, exists: Callable[[AnyPath], bool]) -> bool:
    """Return whether the name of `path` excludes it from a directory or an archive. `exists` finds its siblings."""
    if _DOCUMENTATION_NAME.fullmatch(path.name):
        return path.suffix.lower() not in _RECORD_SUFFIXES and not is_directory
    if path.name == "state.json":
        # `datasets` saves the two files together.
        return exists(path.with_name("dataset_info.json"))
    return bool(_IGNORED_NAME.fullmatch(path.name))


def _walk_paths(
    paths: Sequence[Path], is_output: Callable[[Path], bool], ignored_files: list[Path], visited_directories: set[Path]
) -> Iterator[Path]:
    """Yield the files in and under `paths`, and append the ignored paths to `ignored_files`.

    `visited_directories` holds resolved paths. Each directory is visited once, because symlinks can form a cycle.
    """
    for path in paths:
        if is_output(path):
            continue
        is_directory = path.is_dir()
        if is_ignored(path, is_directory, Path.exists):
            ignored_files.append(path)
        elif not is_directory:
            yield path
        elif (resolved_path := path.resolve()) not in visited_directories:
            visited_directories.add(resolved_path)
            yield from _walk_paths(sorted(path.iterdir()), is_output, ignored_files, visited_directories)
