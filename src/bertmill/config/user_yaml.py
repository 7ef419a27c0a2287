"""Reads the YAML files of `--config-dir` and `--config`, within fixed limits.

YAML's implicit typing would turn `01234` into 668 and `no` into False. Scalars are therefore read as strings, which
OmegaConf converts to the type that the schema gives their key.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, get_args

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf._utils import get_yaml_loader

from bertmill.config.schema import KEY_TYPES, PARAMS_KEYS, Config
from bertmill.runtime.errors import UserError
from bertmill.runtime.resources import get_resource_directory

_MAX_DEPTH = 20
_MAX_ALIAS_CHARACTERS = 10_000
_DEPTH_MESSAGE = f"the YAML is nested more than {_MAX_DEPTH} levels deep, which is the limit."

_STRING_TAG = "tag:yaml.org,2002:str"
_IMPLICIT_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "value")}
_SECTION_NAMES = {section_field.name for section_field in fields(Config) if is_dataclass(section_field.type)}
# OmegaConf does not convert a string for a union such as `bool | str`, so these fields keep YAML's implicit typing.
_UNION_FIELD_NAMES = {
    key.rpartition(".")[2]
    for key, key_type in KEY_TYPES.items()
    if isinstance(key_type, UnionType) and len(set(get_args(key_type)) - {NoneType}) > 1
}


class UserConfigSource(FileConfigSource):
    """Hydra's source for the user's config directory. Only the files that a command selects are read."""

    has_implicit_typing: ClassVar[bool] = False

    @staticmethod
    def scheme() -> str:
        return "bertmill-user"

    def load_config(self, config_path: str) -> ConfigResult:
        file_name = self._normalize_file_name(config_path)
        path = Path(self.path, file_name)
        group = file_name.partition("/")[0]
        with _report_yaml_errors(path):
            text = path.read_text("utf-8-sig")
            header = self._get_header_dict(text)
            content = _parse_yaml(text, group, self.has_implicit_typing)
            _validate_structure(content, is_recipe=group == "pipeline")
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), header)


class ImplicitTypingConfigSource(UserConfigSource):
    """Types scalars as release 1a935a9 did, so that its runs are found: it started `name: 1.10` as the run 1.1."""

    has_implicit_typing = True

    @staticmethod
    def scheme() -> str:
        return "bertmill-user-implicit"


def read_settings_file(path: Path) -> dict[str, Any]:
    """Return the nested settings in the YAML file at `path`, which is read like a recipe."""
    with _report_yaml_errors(path):
        content = _parse_yaml(path.read_text("utf-8-sig"), "pipeline", has_implicit_typing=False)
        _validate_structure(content, is_recipe=True)
    return content


@contextmanager
def _report_yaml_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise UserError(f"{path} is not valid UTF-8. Save it in that encoding.") from None
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{location}: invalid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, UserError) as error:
        raise UserError(f"{path}: {' '.join(str(error).split())}") from None


def _parse_yaml(text: str, group: str, has_implicit_typing: bool) -> Any:
    """Return the document in `text`, a file of the config group `group`. The limits precede any alias expansion."""
    _validate_depth(text)
    loader = get_yaml_loader()(text)
    root = loader.get_single_node()
    if root is None:
        return {}
    visited_nodes: set[yaml.Node] = set()
    alias_character_count = 0

    def is_read_as_string(keys: tuple[str, ...]) -> bool:
        # The schema has no types for the arguments of a `_target_` class.
        if any(".".join(path[:2]) in PARAMS_KEYS for path in (keys, (group, *keys))):
            return False
        # The cluster settings do not identify a run, so they never need the release's typing.
        if has_implicit_typing and "cluster" not in (group, *keys):
            return False
        return _UNION_FIELD_NAMES.isdisjoint(keys[-1:])

    def visit_node(node: yaml.Node, keys: tuple[str, ...]) -> None:
        nonlocal alias_character_count
        if len(keys) > _MAX_DEPTH:
            raise UserError(_DEPTH_MESSAGE)
        if node in visited_nodes:
            alias_character_count += max(len(node.value), 1) if isinstance(node, yaml.ScalarNode) else 1
            if alias_character_count > _MAX_ALIAS_CHARACTERS:
                raise UserError(
                    f"the aliases expand to more than {_MAX_ALIAS_CHARACTERS:,} characters, which is the limit."
                )
        visited_nodes.add(node)
        if isinstance(node, yaml.MappingNode):
            for key_node, value_node in node.value:
                key = key_node.value if isinstance(key_node, yaml.ScalarNode) else ""
                visit_node(key_node, (*keys, ""))
                visit_node(value_node, (*keys, key))
        elif isinstance(node, yaml.SequenceNode):
            for item_node in node.value:
                visit_node(item_node, (*keys, ""))
        elif node.tag in _IMPLICIT_TAGS and is_read_as_string(keys):
            node.tag = _STRING_TAG

    visit_node(root, ())
    return loader.construct_document(root) or {}


def _validate_depth(text: str) -> None:
    """Stop at the first collection that exceeds the limit, because parsing time is quadratic in the depth."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH:
            raise UserError(_DEPTH_MESSAGE)


def _validate_structure(content: Any, is_recipe: bool) -> None:
    """Raise a UserError that shows the right form if `content` uses the command line's syntax instead of YAML's."""
    if not isinstance(content, dict):
        raise UserError("expected `KEY: VALUE` lines, with a space after each colon.")
    for key, value in content.items():
        section_name, separator, field_name = str(key).partition(".")
        if separator:
            nested_form = f"{section_name}: {{{field_name}: ...}}" if is_recipe else f"{field_name}: ..."
            raise UserError(f"a YAML key cannot contain a dot. Instead of `{key}: ...`, write `{nested_form}`.")
        if not is_recipe or key not in _SECTION_NAMES or isinstance(value, dict):
            continue
        # Any other string under `corpus` is probably a path.
        option_path = get_resource_directory("conf") / key / f"{value}.yaml"
        is_group = (get_resource_directory("conf") / key).is_dir()
        if isinstance(value, str) and is_group and (key != "corpus" or option_path.exists()):
            raise UserError(
                f"`{key}: {value}` does not select a config. Write `defaults: [override /{key}: {value}]`, "
                f"or remove the line and add {key}={value} to the command."
            )
        section_keys = [name.removeprefix(f"{key}.") for name in KEY_TYPES if name.startswith(f"{key}.")]
        raise UserError(
            f"{key} is a section. Write `{key}: {{{section_keys[0]}: ...}}`, with any of its keys: "
            f"{', '.join(section_keys)}."
        )
