"""Partitions the global batch of a step among ranks, and into micro-batches for gradient accumulation."""

import math
from itertools import pairwise

import numpy as np
import torch

from bertmill.distributed.collectives import all_reduce_max
from bertmill.distributed.device import DeviceSetup
from bertmill.models.config import EncoderConfig
from bertmill.runtime.ranks import DistributedContext

_CPU_ACTIVATION_BYTES = 2**30
# On a CPU, matmuls are slower below this range of micro-batch sizes, and no faster above it.
_MIN_CPU_TOKENS = 1024
_MAX_CPU_TOKENS = 4096
# The GPU memory reserved for the model and its optimizer.
_BYTES_PER_PARAMETER = 28
# The estimate can be negative for a small GPU, on which the model may still fit, for example under ZeRO.
_MIN_GPU_TOKENS = 512


def partition_batch(example_sizes: np.ndarray, capacity: int, context: DistributedContext) -> list[slice]:
    """Return this rank's micro-batches, as slices of `example_sizes` that each sum to about `capacity` at most.

    Every rank gets the same number of slices, because each micro-batch may involve a collective. Some may be empty.
    """
    cumulative_sizes = np.cumsum(example_sizes)
    total_size = int(cumulative_sizes[-1])
    micro_batch_count = math.ceil(total_size / (context.world_size * capacity))
    boundary_indices = context.rank * micro_batch_count + np.arange(micro_batch_count + 1)
    boundary_sizes = total_size * boundary_indices // (context.world_size * micro_batch_count)
    offsets = np.searchsorted(cumulative_sizes, boundary_sizes, side="right")
    return [slice(start, stop) for start, stop in pairwise(offsets.tolist())]


def determine_max_tokens(
    device_setup: DeviceSetup, encoder_config: EncoderConfig, mask_rate: float, gradient_checkpointing: bool
) -> int:
    """Return the number of tokens per micro-batch that fits the smallest device. All ranks must call this together."""
    local_limit = _estimate_max_tokens(device_setup, encoder_config, mask_rate, gradient_checkpointing)
    return -all_reduce_max([-local_limit], device_setup.device)[0]


def _estimate_max_tokens(
    device_setup: DeviceSetup, encoder_config: EncoderConfig, mask_rate: float, gradient_checkpointing: bool
) -> int:
    """On a GPU, the result fills about half of the memory that the model and its optimizer leave free."""
    bytes_per_value = device_setup.dtype.itemsize
    effective_layer_count = 1 + encoder_config.layers / 12 if gradient_checkpointing else encoder_config.layers
    activation_bytes_per_token = effective_layer_count * encoder_config.activations_per_token * bytes_per_value
    if device_setup.device.type == "cpu":
        token_count = int(_CPU_ACTIVATION_BYTES / activation_bytes_per_token)
        return min(max(token_count, _MIN_CPU_TOKENS), _MAX_CPU_TOKENS)
    logit_bytes_per_token = 6 * mask_rate * encoder_config.vocab_size * bytes_per_value
    total_bytes = torch.cuda.get_device_properties(device_setup.device).total_memory
    free_bytes = total_bytes - _BYTES_PER_PARAMETER * encoder_config.estimated_parameter_count
    return max(int(free_bytes / 2 / (activation_bytes_per_token + logit_bytes_per_token)), _MIN_GPU_TOKENS)
