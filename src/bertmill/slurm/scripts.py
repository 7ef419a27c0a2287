"""Renders the sbatch templates. Paths and names from the user are quoted, and never appear in an #SBATCH line."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bertmill.config.plugins import list_allowed_targets
from bertmill.config.schema import Config
from bertmill.pipeline.graph import Stage
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.runtime.import_paths import list_import_directories
from bertmill.runtime.resources import get_resource_directory
from bertmill.runtime.slurm_client import REQUEUE_EXIT_CODE

_TEMPLATES = Environment(
    loader=FileSystemLoader(get_resource_directory("slurm")),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["quote"] = lambda text: shlex.quote(str(text))


@dataclass(frozen=True)
class JobArray:
    """One pass of a data stage, partitioned over the tasks of a SLURM job array."""

    pass_name: str
    task_count: int


@dataclass(frozen=True)
class EvaluationTrigger:
    """Makes a pretraining job queue an evaluation job for each checkpoint of a multiple of `interval`."""

    interval: int
    checkpoints_directory: Path
    scores_directory: Path
    sbatch_arguments: list[str]


@dataclass(frozen=True)
class JobSpec:
    """What one sbatch script runs: the bertmill `command` that builds `output_directory`."""

    command: str
    output_directory: Path
    is_distributed: bool = False
    needs_network: bool = False
    array: JobArray | None = None
    uses_one_device: bool = False  # A distributed job then gets one task, whatever train.nodes and train.devices are.
    evaluation_trigger: EvaluationTrigger | None = None

    @classmethod
    def from_stage(cls, stage: Stage, array: JobArray | None = None) -> Self:
        return cls(stage.name, stage.output_directory, stage.is_distributed, stage.needs_network, array)

    @property
    def title(self) -> str:
        """The stem of the script's file name, and the prefix of its log's."""
        return self.array.pass_name if self.array else self.command

    @property
    def script_name(self) -> str:
        return f"{self.title}.sbatch"

    @property
    def job_name(self) -> str:
        return f"bertmill-{self.title}-{compute_fingerprint(str(self.output_directory))[:6]}"


def count_tasks_per_node(config: Config) -> int:
    return config.train.devices or config.cluster.gpus or 1


def render_script(config: Config, spec: JobSpec, snapshot_path: Path) -> str:
    """Return the sbatch script for `spec`. The job reads its settings from the config snapshot at `snapshot_path`."""
    template = _TEMPLATES.get_template("train.sbatch.j2" if spec.is_distributed else "cpu.sbatch.j2")
    return template.render(
        job=spec,
        cluster=config.cluster,
        node_count=1 if spec.uses_one_device else config.train.nodes,
        tasks_per_node=1 if spec.uses_one_device else count_tasks_per_node(config),
        current_directory=Path.cwd(),
        python_path=_format_python_path(),
        python=config.cluster.python or sys.executable,
        snapshot_path=snapshot_path,
        requeue_exit_code=REQUEUE_EXIT_CODE,
    )


def _format_python_path() -> str:
    """Return the directories of the `_target_` classes, because a job need not inherit the submitter's environment."""
    directories = [directory for target in list_allowed_targets() for directory in list_import_directories(target)]
    return os.pathsep.join(map(str, dict.fromkeys(directories)))


def parse_directives(script: str) -> list[str]:
    """Return the options in the #SBATCH lines of the rendered `script`, as command-line arguments."""
    arguments = []
    for line in script.partition("\n\n")[0].splitlines():
        if line.startswith("#SBATCH "):
            try:
                arguments += shlex.split(line.removeprefix("#SBATCH "), comments=True)
            except ValueError as error:
                raise UserError(f"Cannot parse {line!r}: {error}. Check cluster.options and data_options.") from None
    return arguments
