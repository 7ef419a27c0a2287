"""Lets a branch on a changed corpus keep its parent's shards of the sources that both have.

Planned again beside a new source, those shards would change: the validation cap and the shard size depend on the
whole corpus. Their examples would then change too, and the branch would lose its position in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from bertmill.data.corpus import shards
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import MANIFEST, read_json
from bertmill.storage.links import link_job_output

_DATASET_KEYS = ("dataset", "dataset_config", "dataset_split")


@dataclass(frozen=True)
class InheritedShards:
    """The first shards of each split of `directory`, which keep their indices."""

    directory: Path
    # The index of each shard's source in the branch's corpus, by split.
    shard_sources: dict[str, list[int]]

    @classmethod
    def from_directory(cls, directory: Path, settings: dict[str, Any], input_ids: Sequence[Any]) -> Self | None:
        """Return the shards in `directory` that belong to a corpus with these manifest entries, or None."""
        if not directory.exists() or shards.is_released_directory(directory):
            return None
        manifest = read_json(directory / MANIFEST)
        if _omit_dataset_settings(manifest["settings"]) != _omit_dataset_settings(settings):
            return None
        source_ids = _list_source_ids(settings, input_ids)
        parent_source_ids = _list_source_ids(manifest["settings"], manifest["inputs"])
        counts = manifest["counts"]
        source_indices = {
            parent_index: source_ids.index(source_id)
            for parent_index, source_id in enumerate(parent_source_ids)
            if source_id in source_ids
        }
        # The shards after those of a removed source lack the documents that they shared with it.
        train_sources = list(takewhile(source_indices.__contains__, counts["train"]["shard_sources"]))
        validation_sources = []
        if shards.VALIDATION_FILES_KEY not in settings:
            validation_sources = list(takewhile(set(train_sources).__contains__, counts["validation"]["shard_sources"]))
        shard_sources = {
            "train": [source_indices[index] for index in train_sources],
            "validation": [source_indices[index] for index in validation_sources],
        }
        return cls(directory, shard_sources) if shard_sources["train"] else None

    @property
    def source_indices(self) -> set[int]:
        return set(self.shard_sources["train"])

    def link_shard(self, split: str, shard_index: int, staging_directory: Path) -> Path:
        """Link one shard into `staging_directory`, and return its new path."""
        file_name = shards.get_shard_path(Path(), split, shard_index).as_posix()
        source_path = self.directory / file_name
        if not link_job_output(source_path, _read_checksums(self.directory)[file_name], staging_directory, file_name):
            raise UserError(
                f"{source_path} is missing or corrupt. Delete {self.directory}, and run `bertmill prepare` with the "
                "settings of the run in train.branch_from."
            )
        return staging_directory / file_name


def _omit_dataset_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _DATASET_KEYS}


def _list_source_ids(settings: dict[str, Any], input_ids: Sequence[Any]) -> list[Any]:
    *file_source_ids, revision, _sentence_filter_id = input_ids
    return [*file_source_ids, (revision, *(settings[key] for key in _DATASET_KEYS))]


@lru_cache(maxsize=1)
def _read_checksums(directory: Path) -> dict[str, str]:
    return read_json(directory / MANIFEST)["checksums"]
