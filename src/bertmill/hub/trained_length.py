"""The longest sequence length that a model was trained on. Its later positions, if it has any, are untrained."""

import re
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.hub.download import resolve_model_path
from bertmill.hub.family import read_encoder_config
from bertmill.hub.model_files import PRETRAINED_KEY
from bertmill.runs.run import Run
from bertmill.storage.atomic import MODEL_CARD, read_json

# The sentence in a model card of release 1a935a9. Later cards have another wording.
_RELEASED_CARD_PATTERN = re.compile(r"pretrained it on [\d,]+ tokens, in inputs of up to (\d+), starting from (`)?")


def compute_trained_length(config: Config) -> int:
    """Return the trained length of the model that `config` pretrains, including that of `model.pretrained`."""
    length = config.max_seq_len
    if not config.model.pretrained:
        return length
    return max(length, read_trained_length(resolve_model_path("model.pretrained", config.model.pretrained)))


def read_trained_length(directory: Path, key: str = PRETRAINED_KEY) -> int:
    """Return the `model_max_length` of the model in `directory`, or its position count if that is lower."""
    length = read_encoder_config(directory, dropout=0, key=key).max_positions
    config_path = directory / "tokenizer_config.json"
    declared_length = read_json(config_path).get("model_max_length") if config_path.exists() else None
    if isinstance(declared_length, int) and declared_length > 0:
        length = min(length, declared_length)
    return min(length, _read_recorded_length(directory) or length)


def _read_recorded_length(directory: Path, descendants: frozenset[Path] = frozenset()) -> int | None:
    """Return the trained length in the run.json or the card of an export, or None if neither determines it.

    Release 1a935a9 wrote the position count as `model_max_length`. `descendants` are the exports that continued this
    one; they end the recursion if a run has been moved to the path of its parent.
    """
    record_path = directory.resolve().parent / "run.json"
    record = read_json(record_path) if directory.resolve().name == "export" and record_path.exists() else {}
    if "experiment" not in record:
        card_path = directory / MODEL_CARD
        match = _RELEASED_CARD_PATTERN.search(card_path.read_text("utf-8", "replace")) if card_path.exists() else None
        # The card has a parent's Hub name in backquotes.
        return int(match[1]) if match and not match[2] else None

    settings = record["experiment"]
    length = settings["examples.long_seq_len" if settings["examples.long_share"] else "examples.seq_len"]
    run = Run(record_path.parent)
    if settings.get("phases") or settings.get("train.branch_from"):
        return None
    parent = run.initial_model
    # A Hub model was trained at its full length, and the export of a later release includes its parent's length.
    if parent and (not Path(parent).is_absolute() or not run.is_from_release):
        return None
    if not parent or not Path(parent).exists() or directory in descendants:
        return length
    parent_directory = resolve_model_path("model.pretrained", parent)
    parent_length = _read_recorded_length(parent_directory, descendants | {directory})
    return parent_length and max(length, parent_length)
