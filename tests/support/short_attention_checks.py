"""Checks the Triton kernels. As a script, it runs on a CPU, which needs TRITON_INTERPRET=1 before any import."""

import numpy as np
import torch

from bertmill.models.short_attention import compute_short_attention
from support.attention_reference import compute_reference_attention


def sample_inputs(lengths, head_size, device):
    torch.manual_seed(0)
    qkv = torch.randn(sum(lengths), 3, 2, head_size, device=device, requires_grad=True)
    return qkv, torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)


def check_against_reference(device, dtype, tolerance):
    for lengths, max_seqlen, head_size, window_size in [([128, 1, 0, 77], 128, 64, 0), ([64, 9, 0, 3], 64, 16, 3)]:
        qkv, cu_seqlens = sample_inputs(lengths, head_size, device)
        output = compute_short_attention(qkv.to(dtype), cu_seqlens, max_seqlen, 0.0, window_size).float()
        expected = compute_reference_attention(*qkv.unbind(1), cu_seqlens, cu_seqlens, window_size)
        torch.testing.assert_close(output, expected, rtol=tolerance, atol=tolerance)
        grad_output = torch.randn_like(output)
        gradients = [torch.autograd.grad(result, qkv, grad_output) for result in (output, expected)]
        torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def check_dropout(device, dtype, tolerance):
    """With the identity matrix as the values, the output is the attention weights, and so reveals the mask."""
    length = 64
    dropout = 0.25
    qkv, cu_seqlens = sample_inputs([length] * 4, length, device)
    with torch.no_grad():
        qkv[:, 2] = torch.eye(length).repeat(4, 1)[:, None]
    output = compute_short_attention(qkv.to(dtype), cu_seqlens, length, dropout, 0).float()
    keep_mask = (output != 0).unflatten(0, (4, length))
    query, key, value = qkv.unflatten(0, (4, length)).unbind(2)
    weights = (torch.einsum("sqhd,skhd->sqhk", query, key) / length**0.5).softmax(-1) * keep_mask / (1 - dropout)
    expected = torch.einsum("sqhk,skhd->sqhd", weights, value).flatten(0, 1)
    torch.testing.assert_close(output, expected, rtol=tolerance, atol=tolerance)
    grad_output = torch.randn_like(output)
    gradients = [torch.autograd.grad(result, qkv, grad_output) for result in (output, expected)]
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)

    centered_mask = keep_mask.float() - (1 - dropout)
    assert centered_mask.mean().abs() < 0.01
    next_output = compute_short_attention(qkv.to(dtype), cu_seqlens, length, dropout, 0)
    # The mask is independent across sequences, queries, heads, keys and calls.
    for other_mask in [*(centered_mask.roll(1, dim) for dim in range(4)), (next_output != 0).view_as(keep_mask)]:
        assert (centered_mask * other_mask).mean().abs() < 0.01


if __name__ == "__main__":
    check_against_reference("cpu", torch.float32, 1e-5)
    check_dropout("cpu", torch.float32, 1e-5)
