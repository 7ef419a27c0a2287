"""The Triton kernels of short_attention.py. Each program handles one head of one sequence, as a single tile.

With the whole score matrix in one tile, the backward pass needs no atomics and no saved softmax statistics.
"""

# mypy: allow-untyped-defs
# Triton reads parameter annotations as kernel types, so only compile-time constants have one.

import triton
import triton.language as tl


@triton.jit
def _compute_attention_weights(query, key, length, SCALE: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr):
    query_positions = tl.arange(0, TILE)[:, None]
    key_positions = tl.arange(0, TILE)[None, :]
    is_visible = key_positions < length
    if WINDOW > 0:
        # A row past `length` has no window, because a fully masked row would produce NaN.
        is_in_window = tl.abs(query_positions - key_positions) <= WINDOW
        is_visible = is_visible & (is_in_window | (query_positions >= length))
    log2_e: tl.constexpr = 1.4426950408889634
    scores = tl.where(is_visible, tl.dot(query, tl.trans(key)) * (SCALE * log2_e), float("-inf"))
    exponentials = tl.exp2(scores - tl.max(scores, 1)[:, None])
    return exponentials * (1.0 / tl.sum(exponentials, 1))[:, None]


@triton.jit
def _sample_keep_mask(seed_pointer, token_indices, DROPOUT: tl.constexpr, TILE: tl.constexpr):
    """Return [TILE, TILE]. Philox gives each row a key, and a cheaper integer hash extends it to the columns."""
    row_keys = tl.randint(tl.load(seed_pointer), token_indices * tl.num_programs(0) + tl.program_id(0))
    column_keys = tl.arange(0, TILE).to(tl.uint32) * 0x61C88647
    bits = (row_keys.to(tl.uint32)[:, None] ^ column_keys[None, :]) * 0x2C1B3C6D
    bits = (bits ^ (bits >> 15)) * 0x297A2D39
    return (bits >> 8).to(tl.int32) >= int(DROPOUT * 2**24)


@triton.jit
def forward_kernel(
    qkv_pointer,
    cu_seqlens_pointer,
    seed_pointer,
    output_pointer,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    DROPOUT: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    start = tl.load(cu_seqlens_pointer + tl.program_id(1))
    length = tl.load(cu_seqlens_pointer + tl.program_id(1) + 1) - start
    if length > 0:
        positions = tl.arange(0, TILE)
        is_token = positions[:, None] < length
        columns = tl.program_id(0) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
        qkv_offsets = positions[:, None] * (3 * HIDDEN_SIZE) + columns
        qkv_pointer += start.to(tl.int64) * (3 * HIDDEN_SIZE)
        output_pointer += start.to(tl.int64) * HIDDEN_SIZE
        query = tl.load(qkv_pointer + qkv_offsets, is_token, 0.0)
        key = tl.load(qkv_pointer + HIDDEN_SIZE + qkv_offsets, is_token, 0.0)
        value = tl.load(qkv_pointer + 2 * HIDDEN_SIZE + qkv_offsets, is_token, 0.0)

        weights = _compute_attention_weights(query, key, length, SCALE, WINDOW, TILE)
        if DROPOUT > 0:
            weights = tl.where(_sample_keep_mask(seed_pointer, start + positions, DROPOUT, TILE), weights, 0.0)
        output = tl.dot(weights.to(value.dtype), value) * (1 / (1 - DROPOUT))
        tl.store(output_pointer + positions[:, None] * HIDDEN_SIZE + columns, output.to(value.dtype), is_token)


@triton.jit
def backward_kernel(
    qkv_pointer,
    cu_seqlens_pointer,
    seed_pointer,
    grad_output_pointer,
    grad_qkv_pointer,
    HIDDEN_SIZE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    DROPOUT: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    start = tl.load(cu_seqlens_pointer + tl.program_id(1))
    length = tl.load(cu_seqlens_pointer + tl.program_id(1) + 1) - start
    if length > 0:
        positions = tl.arange(0, TILE)
        is_token = positions[:, None] < length
        columns = tl.program_id(0) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
        qkv_offsets = positions[:, None] * (3 * HIDDEN_SIZE) + columns
        qkv_pointer += start.to(tl.int64) * (3 * HIDDEN_SIZE)
        grad_qkv_pointer += start.to(tl.int64) * (3 * HIDDEN_SIZE)
        grad_output_pointer += start.to(tl.int64) * HIDDEN_SIZE
        query = tl.load(qkv_pointer + qkv_offsets, is_token, 0.0)
        key = tl.load(qkv_pointer + HIDDEN_SIZE + qkv_offsets, is_token, 0.0)
        value = tl.load(qkv_pointer + 2 * HIDDEN_SIZE + qkv_offsets, is_token, 0.0)
        grad_output = tl.load(grad_output_pointer + positions[:, None] * HIDDEN_SIZE + columns, is_token, 0.0)
        dtype = value.dtype

        weights = _compute_attention_weights(query, key, length, SCALE, WINDOW, TILE)
        kept_weights = weights
        if DROPOUT > 0:
            kept_weights = tl.where(_sample_keep_mask(seed_pointer, start + positions, DROPOUT, TILE), weights, 0.0)
        grad_value = tl.dot(tl.trans(kept_weights.to(dtype)), grad_output) * (1 / (1 - DROPOUT))
        tl.store(grad_qkv_pointer + 2 * HIDDEN_SIZE + qkv_offsets, grad_value.to(dtype), is_token)

        # This is the backward pass of softmax, with the constant factors applied after the matmuls.
        products = kept_weights * tl.dot(grad_output, tl.trans(value))
        grad_scores = (products - weights * tl.sum(products, 1)[:, None]).to(dtype)
        grad_query = tl.dot(grad_scores, key) * (SCALE / (1 - DROPOUT))
        tl.store(grad_qkv_pointer + qkv_offsets, grad_query.to(dtype), is_token)
        grad_key = tl.dot(tl.trans(grad_scores), query) * (SCALE / (1 - DROPOUT))
        tl.store(grad_qkv_pointer + HIDDEN_SIZE + qkv_offsets, grad_key.to(dtype), is_token)
