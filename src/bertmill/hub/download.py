"""Resolves a Hugging Face Hub name or a path to a local path."""

__lazy_modules__ = ["huggingface_hub"]

import glob
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from bertmill.config.schema import Config
from bertmill.config.validation import validate_model_compatibility, validate_sequence_length
from bertmill.data.vocab.hf_settings import SETTINGS_FILE_NAMES
from bertmill.data.vocab.tokenizer import VOCABULARY_FILE_NAMES
from bertmill.hub.family import read_encoder_config
from bertmill.hub.model_files import CONFIG_FILE_NAMES, WEIGHTS_FILE_NAMES, find_config_path, list_weights_files
from bertmill.hub.vocabulary import load_model_vocabulary
from bertmill.runs.run import Run
from bertmill.runs.step_exports import create_missing_step_error, get_step_export_directory, parse_checkpoint_path
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import MANIFEST, MODEL_CARD

_METADATA_FILES = (*CONFIG_FILE_NAMES, *SETTINGS_FILE_NAMES, *VOCABULARY_FILE_NAMES, MANIFEST)
# A run directory or a fine-tuning directory stands for the model in one of these subdirectories.
_MODEL_SUBDIRECTORIES = ("", "export", "model")


def resolve_pretrained_directory(config: Config) -> Path:
    """Return the directory of model.pretrained, after checking that the model suits the other settings."""
    source = str(config.model.pretrained)
    directory = resolve_model_path("model.pretrained", source)
    encoder_config = read_encoder_config(directory, dropout=0)
    if config.corpus.is_configured:
        validate_sequence_length(config, encoder_config.max_positions, "Use a shorter length.")
    validate_model_compatibility(config, encoder_config.kind)
    # An existing run has its own copy of the vocabulary.
    if config.corpus.is_configured and not Run.from_config(config).exists:
        load_model_vocabulary(directory)
    return resolve_model_path("model.pretrained", source, weights=True)


def resolve_model_path(key: str, source: str, weights: bool = False) -> Path:
    """Return the local path of `source`, which is the value of the setting `key`.

    A Hub name is downloaded to the Hub cache if necessary. The weights are included only if `weights` is true, and
    only after config.json and the tokenizer have been validated. A checkpoint stands for its export, which `Pipeline`
    and `bertmill.load` write beforehand.
    """
    path = Path(source)
    if checkpoint := parse_checkpoint_path(path):
        export_directory = get_step_export_directory(*checkpoint)
        if not export_directory.exists():
            raise create_missing_step_error(key, *checkpoint)
        return export_directory
    if path.exists():
        candidates = (path / name for name in _MODEL_SUBDIRECTORIES)
        return next((directory for directory in candidates if find_config_path(directory)), path)
    if path.is_absolute():
        raise UserError(f"{key}: {source} does not exist.")
    directory = _download_files(key, source, *_METADATA_FILES)
    if (directory / MANIFEST).exists():
        # `read_trained_length` needs the card of a bertmill export.
        _download_files(key, source, MODEL_CARD)
    if not weights:
        return directory
    if not list_weights_files(directory):
        load_model_vocabulary(directory, key)
    return _download_weights(key, source)


def _download_weights(key: str, repository_id: str) -> Path:
    """Download the weights in one format, preferably safetensors, and return the directory of the model."""
    for name in sorted(WEIGHTS_FILE_NAMES, key=lambda name: "safetensors" not in name):
        directory = _download_files(key, repository_id, *_METADATA_FILES, name)
        if (directory / name).exists():
            break
    if shard_names := [path.name for path in list_weights_files(directory) if not path.exists()]:
        return _download_files(key, repository_id, *map(glob.escape, shard_names))
    return directory


# Without the cache, each call would query the Hub for the latest revision.
@cache
def _download_files(key: str, repository_id: str, *file_names: str) -> Path:
    try:
        return Path(snapshot_download(repository_id, allow_patterns=list(file_names)))
    except Exception as error:  # The Hub client's errors have no common base class.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{key}: “{repository_id}” is not a path, and the Hub download failed: {reason}") from None
