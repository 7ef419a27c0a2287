"""Multi-head attention over packed sequences, in which each token attends only to its own sequence.

Queries, keys and values have shape [tokens, heads, head size]. A nonzero `window_size` selects sliding window
attention: a token attends to that many tokens on each side, and the queries must include every token.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bertmill.models import short_attention
from bertmill.models.ops import apply_dropout
from bertmill.models.packing import PackedBatch, SequenceLayout

# The cuDNN backend is excluded, because it builds a new execution plan for each input shape.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_flash_attention_forward = torch.ops.aten._flash_attention_forward.default
# Up to this sequence length, padding costs a CPU less than one kernel call per sequence.
_MAX_PADDED_CPU_SEQLEN = 64


def compute_self_attention(
    qkv: Tensor, batch: PackedBatch, dropout: float, window_size: int, is_last_layer: bool
) -> Tensor:
    """Map `qkv` [tokens, 3, heads, head_size] to [tokens, hidden_size], or [queries, hidden_size] in the last layer."""
    layout = batch.layout
    if is_last_layer and batch.query_layout is not None and not window_size:
        # Every token is a key, but only the tokens whose hidden states are read need to be queries.
        query, key, value = qkv.unbind(1)
        query = query.index_select(0, batch.query_indices)
        return compute_attention(query, key, value, batch.query_layout, layout, dropout).flatten(1)
    if _is_short_attention_supported(qkv, layout):
        output = short_attention.compute_short_attention(
            qkv, layout.cu_seqlens, layout.max_seqlen, dropout, window_size
        )
    else:
        query, key, value = qkv.unbind(1)
        output = compute_attention(query, key, value, layout, layout, dropout, window_size)
    output = output.flatten(1)
    return output.index_select(0, batch.query_indices) if is_last_layer else output


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_layout: SequenceLayout,
    key_layout: SequenceLayout,
    dropout: float,
    window_size: int = 0,
) -> Tensor:
    """Return the attention output for each query, computed by the fastest kernel for the device and dtype."""
    kernel = _select_kernel(query, key_layout)
    # On a CPU, bf16 kernels are JIT-compiled for each sequence length.
    dtype = torch.float32 if query.is_cpu else query.dtype
    with torch.autocast(query.device.type, enabled=False):
        output = kernel(query.to(dtype), key.to(dtype), value.to(dtype), query_layout, key_layout, dropout, window_size)
    return output.to(query.dtype)


def _select_kernel(query: Tensor, key_layout: SequenceLayout) -> Callable[..., Tensor]:
    if query.is_cpu and not key_layout.is_static and key_layout.max_seqlen > _MAX_PADDED_CPU_SEQLEN:
        return compute_per_sequence_attention
    return compute_varlen_attention if _is_flash_attention_supported(query) else compute_padded_attention


def _is_flash_attention_supported(projection: Tensor) -> bool:
    head_size = projection.shape[-1]
    if not projection.is_cuda or projection.dtype == torch.float32 or head_size % 8 or head_size > 128:
        return False
    return torch.cuda.get_device_properties(projection.device).major >= 8


def _is_short_attention_supported(qkv: Tensor, layout: SequenceLayout) -> bool:
    """Return False for any dynamic layout, because eager mode must also work where Triton cannot compile."""
    if not layout.is_static or not _is_flash_attention_supported(qkv):
        return False
    return layout.max_seqlen <= short_attention.MAX_SEQLEN and qkv.shape[-1] in short_attention.HEAD_SIZES


def compute_per_sequence_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_layout: SequenceLayout,
    key_layout: SequenceLayout,
    dropout: float,
    window_size: int = 0,
) -> Tensor:
    """Compute attention without padding, in one kernel call per sequence.

    This suits a CPU, where a call has little overhead and one sequence fits in the cache.
    """
    key_lengths = key_layout.lengths.tolist()
    queries = query[None].split(query_layout.lengths.tolist(), dim=1)
    keys = key[None].split(key_lengths, dim=1)
    values = value[None].split(key_lengths, dim=1)
    window_mask = _build_sliding_window_mask(key_layout.max_seqlen, window_size, key.device) if window_size else None
    outputs = []
    for sequence_query, sequence_key, sequence_value, length in zip(queries, keys, values, key_lengths, strict=True):
        attention_mask = None if window_mask is None else window_mask[:length, :length]
        outputs.append(_compute_sdpa(sequence_query, sequence_key, sequence_value, attention_mask, dropout))
    return torch.cat(outputs, dim=1).squeeze(0)


def compute_varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_layout: SequenceLayout,
    key_layout: SequenceLayout,
    dropout: float,
    window_size: int = 0,
) -> Tensor:
    """Compute attention in one call to variable-length FlashAttention, which requires a GPU and fp16 or bf16.

    This calls the operator behind torch's `varlen_attn` directly, because that function has no dropout parameter.
    """
    is_causal = False
    return_debug_mask = False
    outputs = _flash_attention_forward(
        query,
        key,
        value,
        query_layout.cu_seqlens,
        key_layout.cu_seqlens,
        query_layout.max_seqlen,
        key_layout.max_seqlen,
        dropout,
        is_causal,
        return_debug_mask,
        window_size_left=window_size or None,
        window_size_right=window_size or None,
    )
    return outputs[0]


def compute_padded_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_layout: SequenceLayout,
    key_layout: SequenceLayout,
    dropout: float,
    window_size: int = 0,
) -> Tensor:
    """Compute attention in one kernel call on a padded batch, and return the output without the padding.

    This is for short sequences, and for inputs that FlashAttention does not support.
    """
    is_token = _pad_sequences(key.new_ones(len(key), dtype=torch.bool), key_layout)
    # An empty sequence keeps one key, because a fully masked row would produce NaN.
    is_token[:, 0].fill_(True)
    attention_mask = is_token[:, None, None]  # [sequences, 1, 1, max_seqlen]
    if window_size:
        # For the same reason, padding attends to other padding.
        window_mask = _build_sliding_window_mask(key_layout.max_seqlen, window_size, key.device)
        attention_mask = (attention_mask == attention_mask.mT) & window_mask
    query = _pad_sequences(query, query_layout)
    key = _pad_sequences(key, key_layout)
    value = _pad_sequences(value, key_layout)
    padded_output = _compute_sdpa(query, key, value, attention_mask, dropout)
    return padded_output.flatten(0, 1).index_select(0, query_layout.padded_indices)


def _compute_sdpa(query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float) -> Tensor:
    """Compute scaled dot-product attention. The inputs and the output are [sequences, length, heads, head size]."""
    query = query.transpose(1, 2)
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    if dropout and query.is_cpu:
        # torch has no fused CPU kernel with dropout, and its fallback is slower than this.
        scores = (query * query.shape[-1] ** -0.5) @ key.mT
        if attention_mask is not None:
            scores.masked_fill_(~attention_mask, -torch.inf)
        attention_weights = apply_dropout(scores.softmax(-1), dropout)
        return (attention_weights @ value).transpose(1, 2)
    with nullcontext() if query.is_cpu else sdpa_kernel(_SDPA_BACKENDS):
        return scaled_dot_product_attention(query, key, value, attention_mask, dropout).transpose(1, 2)


def _build_sliding_window_mask(length: int, window_size: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).triu_(-window_size).tril_(window_size)


def _pad_sequences(packed: Tensor, layout: SequenceLayout) -> Tensor:
    """Convert `packed` from [tokens, ...] to [sequences, max_seqlen, ...], padded with zeros."""
    padded = packed.new_zeros((len(layout.cu_seqlens) - 1) * layout.max_seqlen, *packed.shape[1:])
    padded.index_copy_(0, layout.padded_indices, packed)
    return padded.unflatten(0, (-1, layout.max_seqlen))
