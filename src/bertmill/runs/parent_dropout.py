"""Finds the dropout of the model that a run continues, which is the default of its own."""

from contextlib import suppress
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.runs.recorded_settings import UNREADABLE_RECORD_ERRORS
from bertmill.runs.run import Run
from bertmill.runs.step_exports import parse_checkpoint_path
from bertmill.storage.atomic import MANIFEST, read_json

# An export or a checkpoint is at most this deep in its run directory, as in RUN/checkpoints/step-N.
_MAX_MODEL_DEPTH = 2
# The key in the config.json of BERT and RoBERTa, of ModernBERT, and of DistilBERT.
_DROPOUT_KEYS = ("hidden_dropout_prob", "mlp_dropout", "dropout")


def find_parent_dropout(config: Config) -> float | None:
    """Return the dropout of `model.pretrained`, or None unless it is a local model that bertmill pretrained."""
    path = Path(str(config.model.pretrained))
    # A local path is absolute in a resolved config, and a Hub name is not.
    if not path.is_absolute():
        return None
    return (
        _read_dropout(path.resolve())
        if path.exists() or parse_checkpoint_path(path)
        else _find_inherited_dropout(config)
    )


def _read_dropout(model_path: Path) -> float | None:
    for run in map(Run, (model_path, *model_path.parents[:_MAX_MODEL_DEPTH])):
        # Other programs also write files named run.json.
        with suppress(*UNREADABLE_RECORD_ERRORS):
            if not run.is_finetuning and not model_path.is_relative_to(run.finetuning_root):
                return run.config.model.dropout
    # An export or a checkpoint that was copied out of its run is recognized by its manifest.
    with suppress(*UNREADABLE_RECORD_ERRORS):
        manifest = read_json(model_path / MANIFEST)
        if "state" in manifest:
            return manifest["state"]["shape"]["dropout"]
        hf_config = read_json(model_path / "config.json")
        if "files" in manifest and "bertmill" not in hf_config:
            dropout = next((hf_config[key] for key in _DROPOUT_KEYS if key in hf_config), None)
            return hf_config["shape"]["dropout"] if dropout is None else dropout
    return None


def _find_inherited_dropout(config: Config) -> float | None:
    """Return the dropout of the runs that continued `model.pretrained` before it was deleted, if they agree."""
    named_run = Run.from_config(config)
    runs = [named_run] if named_run.exists else map(Run, config.run_directory.parent.glob("*/"))
    dropouts = set()
    for run in runs:
        with suppress(*UNREADABLE_RECORD_ERRORS):
            if run.initial_model == config.model.pretrained:
                dropouts.add(run.config.model.dropout)
    return dropouts.pop() if len(dropouts) == 1 else None
