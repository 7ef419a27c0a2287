"""The shell commands that reproduce a model, with a placeholder for each local path."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from bertmill.config.command_line import format_arguments
from bertmill.config.resolution import flatten_config
from bertmill.config.schema import Config
from bertmill.config.stored_settings import Settings
from bertmill.hub.lineage import RunModel
from bertmill.hub.markdown import format_code
from bertmill.hub.public_names import get_public_name, is_local_path, list_public_source_names

_FINAL_RUN_NAME = "reproduction"
_MAX_LINE_LENGTH = 100
# These define no experiment, but change the rounding or the checkpoint that is exported.
_RESULT_KEYS = ("train.precision", "train.eval_every", "train.eval_examples")
# A run derives the values of these keys when it starts.
_DERIVED_KEYS = ("train.steps", "optim.warmup_steps", "phases")
# A branch cannot change these sections, so it needs no argument that restores one of their defaults.
_INHERITED_SECTIONS = ("model.", "vocab.")
_SECRET_NAME_PATTERN = re.compile(r"secret|password|credential|(^|_|api)(key|token|auth)$", re.IGNORECASE)


@dataclass
class Reproduction:
    """Collects the commands in the order in which they must run."""

    commands: list[str] = field(default_factory=list)
    # Maps each placeholder to a Markdown description of the value that it stands for.
    placeholders: dict[str, str] = field(default_factory=dict)
    # Maps each private value to its placeholder, or to the output of an earlier command.
    _replacements: dict[str, str] = field(default_factory=dict)

    def add_pretraining(self, lineage: Sequence[RunModel]) -> str:
        """Add a command for each run of `lineage`, and return the path at which they write its last model."""
        model_path = ""
        for index, model in enumerate(lineage):
            run_name = _FINAL_RUN_NAME if index == len(lineage) - 1 else f"parent-{index + 1}"
            parent = lineage[index - 1] if index else None
            if parent:
                self._replacements[str(model.config.train.branch_from or model.config.model.pretrained)] = model_path
            self._add_run(model, parent, run_name)
            model_path = f"work/runs/{run_name}"
            if model.step is not None:
                model_path += f"/checkpoints/{model.run.get_checkpoint_directory(model.step).name}"
        return model_path

    def add_step_export(self, step: int) -> None:
        self.commands.append(_format_command("export", [f"name={_FINAL_RUN_NAME}", f"export.step={step}"]))

    def add_command(
        self,
        command: str,
        config: Config,
        settings: Settings,
        explicit_keys: Collection[str] = (),
        extra_arguments: Sequence[str] = (),
    ) -> None:
        """Add `command` with the arguments that `format_arguments` returns, followed by `extra_arguments`."""
        if "corpus.path" in settings:
            for path, name in zip(config.corpus.path, list_public_source_names(config.corpus), strict=True):
                self._assign_placeholder("corpus.path", path, f"the path of the source {format_code(name)}")
        public_settings = {key: self._redact_value(key, value) for key, value in settings.items()}
        arguments = format_arguments(config, public_settings, explicit_keys)
        self.commands.append(_format_command(command, [*arguments, *extra_arguments]))

    def _add_run(self, model: RunModel, parent: RunModel | None, run_name: str) -> None:
        config = model.config
        settings = _get_requested_settings(model)
        # The default dropout of continued pretraining is that of the parent.
        explicit_keys = {"model.dropout"} if config.model.pretrained else set()
        if config.train.branch_from and parent:
            parent_settings = _get_requested_settings(parent)
            explicit_keys |= {key for key, value in settings.items() if value != parent_settings.get(key)}
        elif config.train.branch_from:
            explicit_keys |= {key for key in settings if not key.startswith(_INHERITED_SECTIONS)} | {"model.dropout"}
            description = f"the checkpoint of step {model.run.branch_step:,} of the parent run"
            self._replacements[config.train.branch_from] = "TRAIN_BRANCH_FROM"
            self.placeholders["TRAIN_BRANCH_FROM"] = description
        extra_arguments = [f"name={run_name}"]
        if model.step is not None:
            extra_arguments.insert(0, f"train.keep_every={model.step}")
        self.add_command("run" if model.step is None else "pretrain", config, settings, explicit_keys, extra_arguments)

    def _redact_value(self, key: str, value: Any, is_user_defined: bool = False) -> Any:
        """Return `value` with placeholders. The schema does not say which `is_user_defined` strings are private."""
        if isinstance(value, dict):
            is_user_defined = is_user_defined or key != "phases"
            return {name: self._redact_value(f"{key}.{name}", item, is_user_defined) for name, item in value.items()}
        if isinstance(value, list):
            return [self._redact_value(key, item, is_user_defined) for item in value]
        if not isinstance(value, str):
            return value
        parameter_names = key.split(".")[2:]
        if is_user_defined and ("/" in value or any(map(_SECRET_NAME_PATTERN.search, parameter_names))):
            return self._assign_placeholder(key, value, "a value that is not published")
        if is_local_path(value):
            return self._assign_placeholder(key, value, f"the path of {format_code(get_public_name(value))}")
        return value

    def _assign_placeholder(self, key: str, value: str, description: str) -> str:
        if value not in self._replacements:
            prefix = placeholder = re.sub(r"\W", "_", key).upper()
            number = 1
            while placeholder in self.placeholders:
                number += 1
                placeholder = f"{prefix}_{number}"
            self._replacements[value] = placeholder
            self.placeholders[placeholder] = description
        return self._replacements[value]


def _get_requested_settings(model: RunModel) -> Settings:
    """Return the settings with which the run of `model` was requested, before its step count was derived."""
    settings = flatten_config(model.config)
    experiment = model.run.record["experiment"]
    # The config has the current paths, if the working directory has moved.
    requested_settings = {
        key: value if key in _DERIVED_KEYS else settings[key] for key, value in experiment.items() if key in settings
    }
    requested_settings["corpus.dataset_revision"] = model.dataset_revision
    return requested_settings | {key: settings[key] for key in _RESULT_KEYS}


def _format_command(command: str, arguments: Sequence[str]) -> str:
    lines = [f"bertmill {command}"]
    for argument in map(shlex.quote, arguments):
        if len(lines[-1]) + len(argument) >= _MAX_LINE_LENGTH:
            lines.append(" ")
        lines[-1] += f" {argument}"
    return " \\\n".join(lines)
