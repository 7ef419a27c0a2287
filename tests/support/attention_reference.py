"""Attention on packed sequences, from its definition."""

import torch


def compute_reference_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, window_size):
    query_indices = torch.arange(len(query), device=query.device)
    key_indices = torch.arange(len(key), device=key.device)
    query_sequence_ids = torch.bucketize(query_indices, cu_seqlens_q, right=True)
    attention_mask = query_sequence_ids[:, None] == torch.bucketize(key_indices, cu_seqlens_k, right=True)
    if window_size > 0:
        attention_mask &= (query_indices[:, None] - key_indices).abs() <= window_size
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~attention_mask, -torch.inf).softmax(-1), value)
