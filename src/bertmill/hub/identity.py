"""Identifies a model directory by its contents, so that neither its path nor its modification times matter."""

from pathlib import Path

from bertmill.data.vocab.hf_settings import SETTINGS_FILE_NAMES
from bertmill.data.vocab.tokenizer import list_tokenizer_files
from bertmill.hub.model_files import find_config_path, list_weights_files
from bertmill.runtime.hashing import compute_fingerprint, hash_file_contents


def compute_model_fingerprint(directory: Path) -> str:
    """Return a hash of the config, the tokenizer and the weights in `directory`. It reads those files in full."""
    settings_paths = [directory / name for name in SETTINGS_FILE_NAMES]
    paths = [
        *list_tokenizer_files(directory),
        find_config_path(directory),
        *settings_paths,
        *list_weights_files(directory),
    ]
    return compute_fingerprint({path.name: hash_file_contents(path) for path in paths if path and path.exists()})
