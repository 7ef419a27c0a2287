"""Applies each phase to the model. The dataset and the learning rate follow the phases by themselves."""

import logging
from collections.abc import Sequence
from typing import Any

from pytorch_lightning import Callback

from bertmill.config.plan import Phase, get_phase
from bertmill.models.modernbert import ModernBertEncoder

logger = logging.getLogger(__name__)


class PhaseCallback(Callback):
    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases = phases
        self._phase: Phase | None = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        step = module.state.step + 1
        phase = get_phase(self._phases, step)
        if phase is self._phase:
            return
        if len(self._phases) > 1:
            logger.info(f"step {step:,}, phase {phase.name}: batch size {phase.batch_size:,}, length {phase.seq_len:,}")
        if phase.rope_theta:
            for encoder in module.model.modules():
                if isinstance(encoder, ModernBertEncoder):
                    encoder.set_rope_theta(phase.rope_theta)
        if self._phase:
            # A graph has the RoPE base as a constant, and those of the previous shapes would only occupy memory.
            module.clear_step_graphs()
        self._phase = phase
