"""Muon (Jordan et al., 2024) for the matrices of transformer layers, combined with AdamW for all other parameters.

It follows `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so both parts share one learning rate. Unlike that
class, it orthogonalizes equal shapes in one batch, treats the query, key and value as three matrices, and works on
ZeRO's flat shards.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bertmill.models.encoder import TransformerEncoder

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEP_COUNT = 5
_NORM_EPSILON = 1e-7
# The root mean square of a typical AdamW update, to which an orthogonalized one is scaled.
_ADAMW_UPDATE_RMS = 0.2

MatrixShapes = dict[
    nn.Parameter, tuple[int, int, int]
]  # The number of matrices in a parameter, their rows and columns.


def find_matrix_shapes(model: nn.Module) -> MatrixShapes:
    """Return the weights of the linear layers within the transformer layers of `model`."""
    shapes = {}
    for encoder in model.modules():
        for layer in encoder.layers if isinstance(encoder, TransformerEncoder) else ():
            for module in layer.modules():
                if isinstance(module, nn.Linear):
                    matrix_count = 3 if module is layer.qkv else 1
                    shapes[module.weight] = (matrix_count, module.out_features // matrix_count, module.in_features)
    return shapes  # type: ignore[return-value]


def orthogonalize_(stacks: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Replace each matrix in `stacks`, which are [matrices, rows, columns], by its scaled, nearly orthogonal factor."""
    stacks_by_shape = defaultdict(list)
    for stack in stacks:
        # The iteration is cheaper for a wide matrix, and a matrix then shares its batch with its transpose.
        wide_stack = stack.mT if stack.shape[1] > stack.shape[2] else stack
        stacks_by_shape[wide_stack.shape[1:]].append(wide_stack)
    linear_weight, cubic_weight, quintic_weight = _NEWTON_SCHULZ_COEFFICIENTS
    for (_, column_count), wide_stacks in stacks_by_shape.items():
        matrices = torch.cat(wide_stacks)
        matrices = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(_NORM_EPSILON)).to(dtype)
        for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
            gram = matrices @ matrices.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=cubic_weight, alpha=quintic_weight)
            matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear_weight)
        matrices = matrices.float() * (_ADAMW_UPDATE_RMS * math.sqrt(column_count))
        torch._foreach_copy_(wide_stacks, matrices.split([len(stack) for stack in wide_stacks]))


class MuonAdamW(torch.optim.AdamW):
    """The first parameter group, which has the key `uses_muon`, holds the keys of `matrix_shapes` in order.

    Muon's momentum is stored as `exp_avg` and its `exp_avg_sq` stays zero, so that checkpoints have one format. Like
    fused AdamW, it reads the optional attributes `grad_scale` and `found_inf` without synchronizing with the device.
    """

    def __init__(self, groups: list[dict], matrix_shapes: MatrixShapes, dtype: torch.dtype, **defaults: Any) -> None:
        super().__init__(groups, **defaults)
        self.matrix_shapes = matrix_shapes
        self.matmul_dtype = dtype
        # An engine that shards the parameters replaces this function.
        self.orthogonalize_updates: Callable[[Sequence[Tensor]], None] = self._orthogonalize_whole_updates

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        all_groups = self.param_groups
        for group in all_groups:
            if group.get("uses_muon") and group["params"]:
                self._step_muon(group)
        self.param_groups = [group for group in all_groups if not group.get("uses_muon")]
        try:
            super().step()
        finally:
            self.param_groups = all_groups

    def _step_muon(self, group: dict[str, Any]) -> None:
        weights = group["params"]
        gradients = [weight.grad for weight in weights]
        momenta = [self.state[weight]["exp_avg"] for weight in weights]
        learning_rate = group["lr"]
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            # With the momentum as its gradient and no learning rate, a skipped step changes nothing.
            gradient_scale = self.grad_scale  # type: ignore[attr-defined]
            gradients = [
                momentum.where(found_inf.bool(), gradient / gradient_scale)
                for momentum, gradient in zip(momenta, gradients, strict=True)
            ]
            learning_rate = learning_rate * (1 - found_inf)
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        # This is Nesterov momentum.
        updates = torch._foreach_lerp(gradients, momenta, _MOMENTUM)
        self.orthogonalize_updates(updates)
        torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
        torch._foreach_mul_(updates, learning_rate)
        torch._foreach_sub_(weights, updates)

    def _orthogonalize_whole_updates(self, updates: Sequence[Tensor]) -> None:
        shapes = self.matrix_shapes.values()
        orthogonalize_([update.view(shape) for update, shape in zip(updates, shapes, strict=True)], self.matmul_dtype)
