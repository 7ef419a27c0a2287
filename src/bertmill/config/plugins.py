"""Imports the user's classes that `model._target_` and `objective._target_` name.

An import runs code, and a model directory may come from anyone. A target that a file records is therefore imported only
if the user has allowed it.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

from bertmill.runtime.errors import UserError
from bertmill.runtime.process import is_process_owner

_BASE_CLASSES = {"model": "bertmill.models.encoder:Encoder", "objective": "bertmill.objectives.base:Objective"}

_allowed_targets: set[str] = set()


def normalize_target(target: str) -> str:
    """Return `target` as MODULE.CLASS. It may also have the form MODULE:CLASS."""
    return target.replace(":", ".")


def allow_targets(targets: Iterable[str | None]) -> None:
    _allowed_targets.update(normalize_target(target) for target in targets if target)


def list_allowed_targets() -> list[str]:
    return sorted(_allowed_targets)


@contextmanager
def allow_only_targets(targets: Iterable[str]) -> Iterator[None]:
    """Start the block with only `targets` allowed, and restore the previously allowed ones afterwards."""
    previous_targets = list_allowed_targets()
    _allowed_targets.clear()
    allow_targets(targets)
    try:
        yield
    finally:
        _allowed_targets.clear()
        allow_targets(previous_targets)


def import_target(section: str, target: str) -> Any:
    """Return the class `target` if it is allowed. It is the `_target_` of `section`: "model" or "objective"."""
    if target not in list_allowed_targets():
        raise UserError(
            f"The stored {section} needs the class {target!r}, which is imported only if you name it. If you trust "
            f"that code, set {section}._target_ to it or, with bertmill.load, list it in `targets`."
        )
    setting = f"{section}._target_={target}"
    module_name, _, class_name = target.rpartition(".")
    if not module_name or not all(name.isidentifier() for name in target.split(".")):
        raise UserError(f"{setting} is not an import path. Expected MODULE.CLASS, such as my_models.MyClass.")
    if module_name == "__main__":
        raise UserError(
            f"{setting} is defined in a script or a notebook, which other processes cannot import. Move "
            f"{class_name} to a module; in a notebook, begin its cell with %%writefile MODULE.py."
        )
    # Unlike `python -m bertmill`, the bertmill script does not search the current directory.
    if is_process_owner() and (current_directory := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(current_directory)
    try:
        target_class = resolve_name(f"{module_name}:{class_name}")
    except ImportError as error:
        raise UserError(
            f"{setting} cannot be imported: {error}. Modules must be installed, in the current directory, or on "
            "PYTHONPATH."
        ) from error
    except AttributeError as error:
        raise UserError(f"{setting} cannot be imported: {error}.") from error
    base_class_path = _BASE_CLASSES[section]
    if not isinstance(target_class, type) or not issubclass(target_class, resolve_name(base_class_path)):
        raise UserError(f"{setting} must be a subclass of {normalize_target(base_class_path)}.")
    return target_class
