"""Sequence packing (unpadding): every encoder takes concatenated sequences, with no padding between them."""

from typing import NamedTuple, Self

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

# A token count is rounded up to a multiple of _MIN_PADDING_MULTIPLE with at most _SIGNIFICANT_BITS significant bits.
_MIN_PADDING_MULTIPLE = 32
_SIGNIFICANT_BITS = 7


class SequenceLayout(NamedTuple):
    """The sequence boundaries of a packed tensor. It is a tuple, so moving a batch to a device moves its tensors."""

    lengths: np.ndarray  # [sequences]; stays on the host, and is empty in a static layout
    max_seqlen: int
    cu_seqlens: Tensor  # [sequences + 1]; the cumulative sequence lengths, starting at 0
    padded_indices: Tensor  # [tokens]; the flat index of each token in a padded [sequences, max_seqlen] batch
    is_static: bool = False  # Whether a CUDA graph may replay the computation, so that only tensors may be read.

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, max_seqlen: int | None = None) -> Self:
        max_seqlen = max_seqlen or int(lengths.max())
        cu_seqlens = np.cumsum(np.append(0, lengths), dtype=np.int32)
        padded_indices = np.flatnonzero(np.arange(max_seqlen) < lengths[:, None])
        return cls(lengths, max_seqlen, torch.from_numpy(cu_seqlens), torch.from_numpy(padded_indices))


class PackedBatch(NamedTuple):
    input_ids: Tensor  # [tokens]
    token_type_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]; the position IDs, starting at 0 in each sequence
    layout: SequenceLayout
    # The queries are the tokens whose last hidden states are needed: the outputs, and each sequence's first token.
    query_indices: Tensor  # [queries]; indices into the tokens
    query_layout: SequenceLayout | None  # None if the queries are not grouped by sequence
    output_indices: Tensor  # [outputs]; indices into the queries
    cls_indices: Tensor  # [sequences]; indices into the queries

    @property
    def lengths(self) -> np.ndarray:
        """The lengths of the input sequences, excluding the padding sequences."""
        return self.layout.lengths[: len(self.cls_indices)]

    def to(self, device: torch.device) -> Self:
        return apply_to_collection(self, Tensor, Tensor.to, device)


def pack_sequences(
    input_ids: np.ndarray, token_type_ids: np.ndarray, lengths: np.ndarray, output_mask: np.ndarray
) -> PackedBatch:
    """Build a batch from concatenated sequences of the given `lengths`, followed by a few padding sequences.

    `output_mask` [tokens] marks the tokens whose last hidden states are needed. An encoder may skip the others in its
    last layer.
    """
    padding_length = _get_padding_length(len(input_ids))
    max_seqlen = lengths.max()
    padding_lengths = [min(padding_length - start, max_seqlen) for start in range(0, padding_length, max_seqlen)]
    all_lengths = np.array([*lengths, *padding_lengths])
    start_offsets = np.cumsum(all_lengths) - all_lengths
    positions = np.arange(all_lengths.sum()) - np.repeat(start_offsets, all_lengths)
    output_mask = _append_zeros(output_mask, padding_length)

    query_mask = output_mask | (positions == 0)
    # The query count is rounded up too, by adding tokens whose hidden states are not needed.
    extra_query_count = _get_padding_length(int(query_mask.sum()))
    query_mask[np.flatnonzero(~query_mask)[:extra_query_count]] = True
    return PackedBatch(
        input_ids=torch.from_numpy(_append_zeros(input_ids, padding_length)),
        token_type_ids=torch.from_numpy(_append_zeros(token_type_ids, padding_length)),
        positions=torch.from_numpy(positions),
        layout=SequenceLayout.from_lengths(all_lengths),
        query_indices=torch.from_numpy(np.flatnonzero(query_mask)),
        query_layout=SequenceLayout.from_lengths(np.add.reduceat(query_mask, start_offsets)),
        output_indices=torch.from_numpy(np.flatnonzero(output_mask[query_mask])),
        cls_indices=torch.from_numpy(np.flatnonzero(positions[query_mask] == 0)[: len(lengths)]),
    )


def get_padding_multiple(count: int, min_multiple: int, significant_bits: int) -> int:
    """Return the power of two, at least `min_multiple`, whose multiples near `count` have `significant_bits` bits."""
    return max(min_multiple, (1 << count.bit_length()) >> significant_bits)


def _get_padding_length(token_count: int) -> int:
    """Return the padding that rounds `token_count` up to a recurring size; kernels and buffers are cached by shape."""
    return -token_count % get_padding_multiple(token_count, _MIN_PADDING_MULTIPLE, _SIGNIFICANT_BITS)


def _append_zeros(array: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([array, np.zeros(count, array.dtype)])
