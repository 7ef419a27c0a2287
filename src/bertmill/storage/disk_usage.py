"""Measures directories whose files may be hard links to each other. Symbolic links are never followed."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path


def iter_files(path: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """Yield each file and symbolic link at or below `path`, with its status."""
    try:
        status = path.lstat()
        children = list(path.iterdir()) if stat.S_ISDIR(status.st_mode) else None
    except OSError:
        # Another process has deleted it, or it belongs to another user.
        return
    if children is None:
        yield path, status
    for child in children or ():
        yield from iter_files(child)


def count_bytes(statuses: Iterable[os.stat_result]) -> int:
    """Return the size of the files with `statuses`, in which several hard links to one file count once."""
    return sum({(status.st_dev, status.st_ino): status.st_size for status in statuses}.values())


def count_exclusive_bytes(statuses: list[os.stat_result]) -> int:
    """Return the size that deleting the files with `statuses` frees: that of the files with no other hard link."""
    link_counts = Counter((status.st_dev, status.st_ino) for status in statuses)
    return count_bytes(status for status in statuses if link_counts[status.st_dev, status.st_ino] >= status.st_nlink)
