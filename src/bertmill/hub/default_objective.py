"""Adapts the default objective, which includes next sentence prediction (NSP), to `model.pretrained`."""

import logging
from dataclasses import replace
from pathlib import Path

from bertmill.config.registry import MLM_NSP_OBJECTIVE, MLM_OBJECTIVE
from bertmill.config.schema import Config
from bertmill.hub.download import resolve_model_path
from bertmill.hub.family import read_encoder_config
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)


def resolve_objective(config: Config) -> Config:
    """Return `config` with objective=mlm in place of mlm_nsp, if it continues an architecture that has no NSP head."""
    is_continued = config.model.pretrained and config.corpus.is_configured and config.has_pretraining
    if not is_continued or config.objective.name != MLM_NSP_OBJECTIVE or config.objective._target_:
        return config
    run = Run.from_config(config)
    mlm_config = replace(config, objective=replace(config.objective, name=MLM_OBJECTIVE))
    try:
        # A run that was started resumes without reading model.pretrained, which may have been deleted.
        if run.exists and run.config.objective.name == MLM_NSP_OBJECTIVE:
            return config
        model_path = Path(str(config.model.pretrained))
        if run.exists and model_path.is_absolute() and not model_path.exists():
            return mlm_config
        directory = resolve_model_path("model.pretrained", str(config.model.pretrained))
        encoder_config = read_encoder_config(directory, dropout=0)
    except UserError:
        # The stage that needs the record or the model reports the error.
        return config
    if encoder_config.supports_sentence_pairs:
        return config
    logger.info(f"A {encoder_config.model_type} model has no NSP head, so the objective is mlm instead of mlm_nsp.")
    return mlm_config
