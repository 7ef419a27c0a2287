"""The optimizer, and dynamic loss scaling."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from bertmill.config.schema import OptimConfig
from bertmill.training.muon import MuonAdamW, find_matrix_shapes

_LOSS_SCALE_GROWTH_INTERVAL = 2000
_MIN_LOSS_SCALE = 2


def build_optimizer(
    model: nn.Module, optim_config: OptimConfig, dtype: torch.dtype = torch.float32
) -> torch.optim.AdamW:
    """Return the optimizer for `model`, with no weight decay on scalars, biases and normalization weights.

    `dtype` is that of the model's matrix multiplications.
    """
    matrix_shapes = find_matrix_shapes(model) if optim_config.name == "muon" else {}
    parameters = [parameter for parameter in model.parameters() if parameter not in matrix_shapes]
    weight_decay = optim_config.weight_decay
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in parameters if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (optim_config.beta1, optim_config.beta2)
    defaults: dict[str, Any] = {"lr": 0.0, "betas": betas, "eps": optim_config.eps, "fused": True}
    if not matrix_shapes:
        return torch.optim.AdamW(groups, **defaults)
    muon_group = {"params": list(matrix_shapes), "weight_decay": weight_decay, "uses_muon": True}
    # Hardware that trains in another precision has no fast bf16.
    muon_dtype = dtype if dtype == torch.bfloat16 else torch.float32
    return MuonAdamW([muon_group, *groups], matrix_shapes, muon_dtype, **defaults)


@dataclass
class LossScaler:
    """Dynamic loss scaling, which prevents small fp16 gradients from underflowing.

    It replaces torch's GradScaler and DeepSpeed's scaler, so that the scale is the same under every strategy.
    """

    # The usual initial scale of 2**16 overflows in the first steps, which would be skipped.
    value: float = 2.0**13
    good_steps: int = 0

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> Self:
        """Restore the output of `to_dict`. `stored` is None if the run has not used fp16 before."""
        return cls(stored["value"], stored["good_steps"]) if stored else cls()

    def to_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_steps": self.good_steps}

    def update_scale(self, overflow: bool) -> bool:
        """Halve the loss scale on `overflow`, or double it after 2,000 steps without one.

        Return True if the scale was halved. An overflow at the minimum scale of 2 returns False.
        """
        if overflow and self.value > _MIN_LOSS_SCALE:
            self.value /= 2
            self.good_steps = 0
            return True
        self.good_steps += 1
        if self.good_steps % _LOSS_SCALE_GROWTH_INTERVAL == 0:
            self.value *= 2
        return False
