"""Pads a packed batch to one of a few capacities, because a CUDA graph needs the same shapes in every replay.

The capacities depend on the batch alone, so a resumed run pads each step as an uninterrupted run does.
"""

import math

import numpy as np
import torch
from torch import Tensor

from bertmill.models.packing import PackedBatch, SequenceLayout, get_padding_multiple

_MIN_TOKEN_MULTIPLE = 128
_TOKEN_BITS = 6
# Each pair has the minimum multiple of a capacity, and its number of significant bits. If every token is an output, the
# two capacities must be equal, so outputs are rounded at least as coarsely as tokens.
_OUTPUT_ROUNDING = (128, 4)
_EXAMPLE_ROUNDING = (8, 3)
_MIN_STATIC_SEQLEN = 64


def pad_to_capacity(batch: PackedBatch, token_bits: int = _TOKEN_BITS) -> PackedBatch:
    """Return `batch`, which is on the host, with static shapes.

    Its outputs and pooled outputs begin with those of `batch`. The rest are finite, and a loss must ignore them.
    The token capacity has `token_bits` significant bits: fewer bits give fewer capacities, and more padding.
    """
    lengths = batch.lengths
    token_count = int(lengths.sum())
    token_capacity = _round_up(token_count, _MIN_TOKEN_MULTIPLE, token_bits)
    example_capacity = _round_up(len(lengths), *_EXAMPLE_ROUNDING)
    output_capacity = min(_round_up(len(batch.output_indices), *_OUTPUT_ROUNDING), token_capacity)
    max_seqlen = max(1 << (int(lengths.max()) - 1).bit_length(), _MIN_STATIC_SEQLEN)

    # Filler sequences cover the unused tokens, and any further sequences are empty.
    max_filler_count = math.ceil(get_padding_multiple(token_capacity, _MIN_TOKEN_MULTIPLE, token_bits) / max_seqlen)
    filler_starts = token_count + max_seqlen * np.arange(example_capacity + max_filler_count - len(lengths))
    all_lengths = np.concatenate([lengths, (token_capacity - filler_starts).clip(0, max_seqlen)])
    layout = SequenceLayout.from_lengths(all_lengths, max_seqlen)._replace(lengths=lengths[:0], is_static=True)

    # The filler queries are distinct tokens, because equal indices would contend for atomics in the backward pass.
    query_indices = np.arange(output_capacity + example_capacity) % token_capacity
    output_token_indices = batch.query_indices.numpy()[batch.output_indices.numpy()]
    query_indices[: len(output_token_indices)] = output_token_indices
    query_indices[output_capacity:][: len(lengths)] = np.cumsum(lengths) - lengths
    return PackedBatch(
        input_ids=pad_rows(batch.input_ids[:token_count], token_capacity, 0),
        token_type_ids=pad_rows(batch.token_type_ids[:token_count], token_capacity, 0),
        positions=pad_rows(batch.positions[:token_count], token_capacity, 0),
        layout=layout,
        query_indices=torch.from_numpy(query_indices),
        query_layout=None,
        output_indices=torch.from_numpy(np.arange(output_capacity)),
        cls_indices=torch.from_numpy(output_capacity + np.arange(example_capacity)),
    )


def pad_rows(values: Tensor, row_count: int, fill_value: float) -> Tensor:
    """Extend `values` to `row_count` rows. NumPy does so faster than torch, which wakes its threads."""
    array = values.numpy()
    padding = np.full((row_count - len(array), *array.shape[1:]), fill_value, array.dtype)
    return torch.from_numpy(np.concatenate([array, padding]))


def _round_up(count: int, min_multiple: int, significant_bits: int) -> int:
    multiple = get_padding_multiple(count, min_multiple, significant_bits)
    return max(math.ceil(count / multiple), 1) * multiple
