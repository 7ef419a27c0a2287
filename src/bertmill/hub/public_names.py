"""Names under which local files and models can be published: without their path, and without a user's name."""

import getpass
import re
from contextlib import suppress
from pathlib import Path

from bertmill.config.resolution import get_source_names
from bertmill.config.schema import CorpusConfig

_HOME_DIRECTORY_PATTERN = re.compile(r"/(?:home|Users)/([^/]+)")
# A model directory with such a name is named after its parent.
_GENERIC_NAME_PATTERN = re.compile(r"export|exports|model|checkpoints|(step|seed)-\d+")
_REDACTED_NAME = "unnamed"


def is_local_path(source: str) -> bool:
    """Return whether `source`, a value of a resolved config, is a path instead of a Hub name."""
    return Path(source).is_absolute()


def list_public_source_names(corpus: CorpusConfig) -> list[str]:
    """Return the name of each entry of `corpus.path`."""
    names = get_source_names(corpus)
    return [_redact_name(name, path) for name, path in zip(names, corpus.path, strict=False)]


def get_public_name(path: str) -> str:
    """Return the name of the file, the glob pattern or the model directory at `path`."""
    names = (name for name in reversed(Path(path).parts[1:]) if not _GENERIC_NAME_PATTERN.fullmatch(name))
    return _redact_name(next(names, _REDACTED_NAME), path)


def _redact_name(name: str, path: str) -> str:
    """Return `name`, which is derived from `path`, unless it shares a word with the name of a user."""
    user_names = _HOME_DIRECTORY_PATTERN.findall(path)
    # A container may run under a user id that has neither a name nor a home directory.
    with suppress(OSError, KeyError, RuntimeError):
        user_names += [Path.home().name, getpass.getuser()]
    return _REDACTED_NAME if _split_words(name) & _split_words(" ".join(user_names)) else name


def _split_words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))
