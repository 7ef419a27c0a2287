"""Locates the config and the weights of a model directory, under each of the names that they may have."""

from pathlib import Path
from typing import Any

from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import read_json

# The readers of a model directory name a setting in their errors. It is this one unless they get another `key`.
PRETRAINED_KEY = "model.pretrained"
# In each of these, the first file that exists is used. The first BERT releases have a bert_config.json.
CONFIG_FILE_NAMES = ("config.json", "bert_config.json")
WEIGHTS_FILE_NAMES = (
    "model.safetensors",
    "pytorch_model.bin",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
)
_INDEX_SUFFIX = ".index.json"


def find_config_path(directory: Path) -> Path | None:
    return next((directory / name for name in CONFIG_FILE_NAMES if (directory / name).is_file()), None)


def read_hf_config(directory: Path, key: str = PRETRAINED_KEY) -> dict[str, Any]:
    """Return the contents of the config.json or the bert_config.json in `directory`."""
    config_path = find_config_path(directory)
    if not config_path:
        raise UserError(f"{key}: {directory} has no config.json. Set it to a run's export directory or to a Hub name.")
    hf_config = read_json(config_path)
    if not isinstance(hf_config, dict):
        raise UserError(f"{config_path} is corrupt: expected a JSON object.")
    return hf_config


def list_weights_files(directory: Path) -> list[Path]:
    """Return the weights file in `directory`, or the shards that its index names, or no path if it has neither."""
    path = next((directory / name for name in WEIGHTS_FILE_NAMES if (directory / name).exists()), None)
    if not path:
        return []
    return _read_shard_paths(path) if path.name.endswith(_INDEX_SUFFIX) else [path]


def _read_shard_paths(index_path: Path) -> list[Path]:
    index = read_json(index_path)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not weight_map or not isinstance(weight_map, dict):
        raise UserError(f"{index_path} is corrupt: expected a JSON object with a weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise UserError(f"{index_path} is corrupt: expected the name of a file in its directory, got {name!r}.")
    return [index_path.parent / name for name in sorted(set(weight_map.values()))]


def require_weights_files(directory: Path, key: str = PRETRAINED_KEY) -> list[Path]:
    """Return the result of `list_weights_files`. Raise a UserError if it is empty, or if a shard does not exist."""
    paths = list_weights_files(directory)
    if not paths:
        raise UserError(f"{key}: {directory} has neither model.safetensors nor pytorch_model.bin, whole or in shards.")
    if missing_names := [path.name for path in paths if not path.is_file()]:
        raise UserError(f"{key}: {directory} is missing {', '.join(missing_names)}, which its weights index names.")
    return paths
