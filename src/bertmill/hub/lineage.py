"""The pretraining runs that a model descends from, through branches and continued pretraining."""

import json
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Self

from bertmill.config.schema import Config
from bertmill.data.corpus.stage import pin_prepared_revision
from bertmill.hub.public_names import is_local_path
from bertmill.runs.branch import find_parent_run
from bertmill.runs.recorded_settings import UNREADABLE_RECORD_ERRORS, relocate_config
from bertmill.runs.run import Run
from bertmill.runs.step_exports import find_pretraining_run, parse_step


@dataclass(frozen=True)
class RunModel:
    """A model of a pretraining run: the checkpoint of `step`, or the export of the finished run if that is None."""

    run: Run
    step: int | None = None

    @classmethod
    def from_source(cls, source: str | None) -> Self | None:
        """Return the model that the resolved `source` names, or None unless it is a part of a readable run."""
        if not source or not is_local_path(source):
            return None
        path = Path(source)
        step = parse_step(path) if path.parent.name in ("checkpoints", "exports") else None
        if step is not None:
            path = path.parents[1]
        elif path.name == "export":
            path = path.parent
        with suppress(*UNREADABLE_RECORD_ERRORS):
            if (run := find_pretraining_run(path)) and run.config:
                return cls(run, step)
        return None

    @cached_property
    def config(self) -> Config:
        return relocate_config(self.run.config, self.run)

    @cached_property
    def dataset_revision(self) -> str | None:
        return pin_prepared_revision(self.config.corpus, self.run.data_directories["prepare"]).dataset_revision

    def find_parent(self) -> Self | None:
        """Return the model that the run started from, or None unless that is a part of a readable run."""
        if not self.config.train.branch_from:
            return self.from_source(self.config.model.pretrained)
        with suppress(*UNREADABLE_RECORD_ERRORS):
            parent_run = find_parent_run(self.config.train.branch_from)
            return self.from_source(str(parent_run.get_checkpoint_directory(self.run.branch_step)))
        return None


def list_lineage(model: RunModel | None) -> list[RunModel]:
    """Return the ancestors of `model`, oldest first, followed by `model`."""
    lineage: list[RunModel] = []
    # A run that was moved to the path of its parent would otherwise be its own ancestor.
    while model and all(model.run != descendant.run for descendant in lineage):
        lineage.insert(0, model)
        parent = model.find_parent()
        model = parent if parent and not _is_started_later(parent.run, model.run) else None
    return lineage


def _is_started_later(run: Run, other_run: Run) -> bool:
    """Return whether `run` began after `other_run`. It then only has the path of that run's deleted parent."""
    # Release 1a935a9 recorded no start times.
    with suppress(*UNREADABLE_RECORD_ERRORS, ValueError):
        return _read_start_time(run) > _read_start_time(other_run)
    return False


def _read_start_time(run: Run) -> datetime:
    with (run.directory / "starts.jsonl").open() as file:
        return datetime.fromisoformat(json.loads(file.readline())["time"])
