"""Safetensors I/O. This is the only module of the package that imports torch."""

import errno
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor


def load_tensors(path: Path) -> dict[str, Tensor]:
    """Read the tensors in `path` into memory, without mapping the file.

    A mapping lasts as long as its tensors, also in a forked process. NFS only renames a mapped file that is deleted,
    so its directory could not be removed.
    """
    return load_file(path, backend="pread")


class LazyTensors(Mapping[str, Tensor]):
    """The tensors in `path`, which is read at the first access."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return load_tensors(self._path)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def save_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    """Write `tensors` to `path` with the permissions of its directory. Raise OSError if the write fails."""
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        errno_match = re.search(r"os error (\d+)", str(error))
        error_number = int(errno_match[1]) if errno_match else errno.EIO
        raise OSError(error_number, str(error), str(path)) from None
    # safetensors ignores the umask, and makes the file readable only by its owner.
    path.chmod(path.parent.stat().st_mode & 0o666)
