"""Compares the results of CUDA graphs with those of eager mode, which is the fallback if they differ."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from bertmill.runtime.logs import ON_ANY_RANK

logger = logging.getLogger(__name__)

# Relative L2 errors. Rounding to bf16 changes the gradients of bert_base by about 0.02.
_TOLERANCE = {torch.float32: 0.01, torch.bfloat16: 0.1, torch.float16: 0.1}
# A tensor whose norm is below this fraction of the total norm may be mostly rounding noise.
_NOISE_FRACTION = 0.1


class GraphMismatchError(Exception):
    pass


def check_close(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """Raise GraphMismatchError if `actual` differs from `expected` by more than rounding to `dtype` explains.

    Expected values that are not finite pass, because the caller reports or skips them in either mode.
    """
    norms = torch.stack([expected[name].float().norm() for name in expected])
    errors = torch.stack([(actual[name].float() - expected[name]).norm() for name in expected])
    relative_errors = errors / (norms + _NOISE_FRACTION * norms.norm()).clamp_min(torch.finfo(torch.float32).tiny)
    if not norms.isfinite().all():
        return
    for name, relative_error in zip(expected, relative_errors.tolist(), strict=True):
        if not relative_error <= _TOLERANCE[dtype]:
            raise GraphMismatchError(f"the relative error of {name} is {relative_error:.2g}")


def log_fallback(error: Exception, rank: int) -> None:
    reason = str(error).strip().partition("\n")[0]
    logger.warning(
        f"CUDA graphs failed ({type(error).__name__}: {reason}), so rank {rank} continues in the slower eager mode.",
        extra=ON_ANY_RANK,
    )
