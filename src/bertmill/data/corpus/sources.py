"""Lists and identifies the inputs of the prepare stage."""

import logging
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.digests import hash_source_files
from bertmill.data.corpus.hub_dataset import resolve_dataset_revision
from bertmill.data.corpus.web_document import WEB_SUFFIXES
from bertmill.data.files.discovery import COMPRESSION_SUFFIXES, FileInfo, find_files, get_content_suffix
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)

_ESTIMATED_COMPRESSION_RATIO = 3
_COMPRESSED_SUFFIXES = {*COMPRESSION_SUFFIXES, ".parquet", ".zip", ".tgz", ".tbz2", ".txz"}
_POSSIBLE_WEB_SUFFIXES = {*WEB_SUFFIXES, ".zip", ".tar", ".tgz"}
# Matches train.tsv, training/ and wnut17train.conll, and not strain.tsv.
_TRAINING_NAME = re.compile(r"(?<![a-z])train", re.IGNORECASE)


@dataclass(frozen=True)
class CorpusSources:
    """The inputs of a corpus: one source for each entry of `corpus.path`, followed by one for `corpus.dataset`."""

    # There is one list of files for each entry of `corpus.path`.
    files: list[list[FileInfo]]
    ignored_files: list[Path]
    # This is the revision of `corpus.dataset`, or None if no dataset is set.
    revision: str | None
    digest_cache_directory: Path = Path()
    # There is one list of files for each entry of `corpus.validation_path`.
    validation_files: list[list[FileInfo]] = field(default_factory=list)
    # These are the files of `corpus.decontaminate`.
    task_files: list[FileInfo] = field(default_factory=list)

    @classmethod
    def from_config(cls, corpus: CorpusConfig, workdir: Path, is_corpus_required: bool = True) -> Self:
        if not corpus.is_configured and (is_corpus_required or not corpus.validation_path):
            hint = "" if is_corpus_required else " To score all of a text, set corpus.validation_path instead."
            raise UserError(
                "corpus.path is not set. Set it to a file, a directory or a glob pattern, "
                f"for example corpus.path=~/wiki.{hint}"
            )
        files, ignored_files = _find_sources("corpus.path", corpus.path, workdir)
        validation_files, ignored_validation_files = _find_sources(
            "corpus.validation_path", corpus.validation_path, workdir
        )
        if validation_files:
            validation_paths = {file.path.resolve() for file in chain.from_iterable(validation_files)}
            files = [
                _exclude_validation_files(pattern, source_files, validation_paths)
                for pattern, source_files in zip(corpus.path, files, strict=True)
            ]
            ignored_files = list(dict.fromkeys([*ignored_files, *ignored_validation_files]))
        task_files = [file for pattern in corpus.decontaminate for file in _find_evaluation_files(pattern, workdir)]
        cache_directory = workdir / "data" / "prepare"
        revision = resolve_dataset_revision(corpus, cache_directory) if corpus.dataset else None
        return cls(files, ignored_files, revision, cache_directory, validation_files, task_files)

    @cached_property
    def file_digests(self) -> dict[Path, str]:
        """The content digest of each file."""
        digests: dict[Path, str] = {}
        for files in [*self.files, *self.validation_files, self.task_files]:
            paths = (file.path for file in files)
            digests.update(zip(paths, hash_source_files(files, self.digest_cache_directory), strict=True))
        return digests

    @property
    def may_have_web_pages(self) -> bool:
        """Whether a file's name suggests web pages. Only reading it determines that."""
        return any(get_content_suffix(file.path) in _POSSIBLE_WEB_SUFFIXES for file in chain(*self.files))

    @property
    def approximate_bytes(self) -> int:
        """The estimated size of the text in the files. The size of a dataset is unknown until it is streamed."""
        return sum(map(_estimate_text_bytes, chain(*self.files, *self.validation_files)))


def _find_sources(config_key: str, patterns: list[str], workdir: Path) -> tuple[list[list[FileInfo]], list[Path]]:
    """Return the files of each of `patterns`, and all paths that were ignored."""
    results = [find_files(config_key, pattern, workdir) for pattern in patterns]
    return [files for files, _ in results], [path for _, ignored_paths in results for path in ignored_paths]


def _find_evaluation_files(pattern: str, workdir: Path) -> list[FileInfo]:
    """Return the files that `pattern` matches. In a directory, training files are skipped."""
    files, _ = find_files("corpus.decontaminate", pattern, workdir)
    if not Path(pattern).is_dir():
        return files
    evaluation_files = [file for file in files if not _TRAINING_NAME.search(file.name)]
    if not evaluation_files:
        raise UserError(f"corpus.decontaminate: {pattern} has only training files. To use one, specify its full path.")
    return evaluation_files


def _exclude_validation_files(pattern: str, files: list[FileInfo], validation_paths: set[Path]) -> list[FileInfo]:
    """Return those `files` of the source `pattern` whose resolved path is not in `validation_paths`."""
    training_files = [file for file in files if file.path.resolve() not in validation_paths]
    if not training_files:
        raise UserError(
            f"corpus.validation_path covers every file of {pattern} in corpus.path, so that source has no training "
            "text. Set corpus.validation_path to other files, or unset it to hold out a part of the corpus."
        )
    if skipped_count := len(files) - len(training_files):
        logger.info(f"corpus.path: skipping the files of corpus.validation_path in {pattern}: {skipped_count:,}.")
    return training_files


def _estimate_text_bytes(file: FileInfo) -> int:
    is_compressed = file.path.suffix.lower() in _COMPRESSED_SUFFIXES
    return file.size * _ESTIMATED_COMPRESSION_RATIO if is_compressed else file.size
