"""Gives Hydra the schema and the bundled YAML files, with the current defaults or with earlier ones."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hydra import initialize_config_dir
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from bertmill.config.defaults import SCHEMA_SOURCE, UNSET, ChangedDefault, get_defaults_version, list_changes_since
from bertmill.config.hydra_state import isolate_hydra_state
from bertmill.config.schema import Config
from bertmill.config.user_yaml import ImplicitTypingConfigSource, UserConfigSource
from bertmill.runtime.resources import get_resource_directory


@contextmanager
def initialize_hydra(defaults_version: int) -> Iterator[None]:
    """Initialize a private Hydra whose bundled sources have the defaults of `defaults_version`.

    The sources themselves are reverted, so an override or a user's YAML file takes precedence as usual.
    """
    changes = list_changes_since(defaults_version)
    with isolate_hydra_state(), ExitStack() as stack:
        ConfigStore.instance().repo.update(_build_schema_and_recipes(changes))
        conf_directory = get_resource_directory("conf")
        if any(change.source.startswith("conf/") for change in changes):
            temporary_directory = Path(stack.enter_context(TemporaryDirectory()))
            _copy_reverted_files(conf_directory, temporary_directory, changes)
            conf_directory = temporary_directory / "conf"
        with initialize_config_dir(str(conf_directory), version_base="1.3"):
            yield


def register_config_directory(config_directory: Path, defaults_version: int) -> str:
    """Return the search path entry for the user's `config_directory`. Call this within `initialize_hydra`."""
    # Only the runs of release 1a935a9 have version 0 once a default has changed.
    is_released_version = defaults_version == 0 < get_defaults_version()
    source_class = ImplicitTypingConfigSource if is_released_version else UserConfigSource
    SourcesRegistry.instance().register(source_class)
    return f"{source_class.scheme()}://{config_directory.absolute()}"


# Building the nodes takes longer than composing a config, and one command may alternate between defaults versions.
@lru_cache(maxsize=8)
def _build_schema_and_recipes(changes: tuple[ChangedDefault, ...]) -> dict[str, Any]:
    """Return the entries of the ConfigStore's repository for the defaults without `changes`."""
    store = ConfigStore.instance()
    store.repo["pipeline"] = {}
    store.store("schema", _revert_changes(build_schema_node(), SCHEMA_SOURCE, changes))
    for path in get_resource_directory("pipelines").glob("*.yaml"):
        recipe = _revert_changes(OmegaConf.load(path), f"pipelines/{path.name}", changes)
        store.store(path.stem, recipe, group="pipeline")
    return {name: store.repo[name] for name in ("schema.yaml", "pipeline")}


def build_schema_node() -> DictConfig:
    """Return the schema as a node that accepts overrides. OmegaConf makes a frozen dataclass read-only."""
    schema_node = OmegaConf.structured(Config)
    for node in (schema_node, *schema_node.values()):
        if isinstance(node, DictConfig):
            OmegaConf.set_readonly(node, False)
    return schema_node


def _copy_reverted_files(conf_directory: Path, output_directory: Path, changes: tuple[ChangedDefault, ...]) -> None:
    for path in conf_directory.rglob("*.yaml"):
        source = path.relative_to(conf_directory.parent).as_posix()
        output_path = output_directory / source
        output_path.parent.mkdir(parents=True, exist_ok=True)
        if any(change.source == source for change in changes):
            OmegaConf.save(_revert_changes(OmegaConf.load(path), source, changes), output_path)
        else:
            shutil.copyfile(path, output_path)


def _revert_changes(node: Any, source: str, changes: tuple[ChangedDefault, ...]) -> Any:
    """Undo those `changes` that apply to `source` in its OmegaConf `node`, newest first, and return the node."""
    for change in reversed(changes):
        if change.source != source:
            continue
        if change.old_value is UNSET:
            section_key, _, field_name = change.key.rpartition(".")
            del OmegaConf.select(node, section_key)[field_name]
        else:
            OmegaConf.update(node, change.key, change.old_value, merge=False)
    return node
