import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertmill.models import attention
from bertmill.models.packing import SequenceLayout
from support.attention_reference import compute_reference_attention

FLASH_ATTENTION = attention._flash_attention_forward
CPU_KERNELS = [attention.compute_per_sequence_attention, attention.compute_padded_attention]


def build_layout(lengths, device="cpu"):
    layout = SequenceLayout.from_lengths(np.array(lengths))
    return layout._replace(cu_seqlens=layout.cu_seqlens.to(device), padded_indices=layout.padded_indices.to(device))


def emulate_flash_attention(*arguments, **window_sizes):
    """The real operator needs a GPU. On the meta device it still validates its arguments and returns the shape."""
    query, key, value, cu_seqlens_q, cu_seqlens_k, *max_seqlens, dropout, is_causal, _ = arguments
    meta_arguments = [argument.to("meta") if torch.is_tensor(argument) else argument for argument in arguments]
    assert FLASH_ATTENTION(*meta_arguments, **window_sizes)[0].shape == query.shape
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert max_seqlens == [cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max()]
    [window_size] = set(window_sizes.values())
    assert window_size != 0
    assert not dropout
    assert not is_causal
    return [compute_reference_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, window_size or 0)]


def assert_kernel_matches_reference(kernel, lengths, window_size, device="cpu", dtype=torch.float32, **tolerances):
    torch.manual_seed(0)
    # Without a sliding window, the queries may be a subset of the tokens.
    query_lengths = lengths if window_size else [(length + 1) // 2 for length in lengths]
    query_layout = build_layout(query_lengths, device)
    key_layout = build_layout(lengths, device)
    token_counts = [sum(query_lengths), sum(lengths), sum(lengths)]
    inputs = [torch.randn(token_count, 2, 8, device=device, requires_grad=True) for token_count in token_counts]
    output = kernel(*(tensor.to(dtype) for tensor in inputs), query_layout, key_layout, 0.0, window_size).float()
    expected = compute_reference_attention(*inputs, query_layout.cu_seqlens, key_layout.cu_seqlens, window_size)
    torch.testing.assert_close(output, expected, **tolerances)
    grad_output = torch.randn_like(output)
    gradients = torch.autograd.grad(output, inputs, grad_output)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, inputs, grad_output), **tolerances)


@pytest.mark.parametrize("kernel", [*CPU_KERNELS, attention.compute_varlen_attention])
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(0, 4))
def test_kernel_matches_reference(kernel, lengths, window_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_flash_attention_forward", emulate_flash_attention)
        assert_kernel_matches_reference(kernel, lengths, window_size)


@pytest.mark.parametrize("kernel", CPU_KERNELS)
@pytest.mark.parametrize("window_size", [0, 2])
def test_kernel_applies_dropout(kernel, window_size):
    layout = build_layout([20, 12])
    ones = torch.ones(32, 2, 4, requires_grad=True)
    torch.testing.assert_close(kernel(ones, ones, ones, layout, layout, 0.0, window_size), ones)
    output = kernel(ones, ones, ones, layout, layout, 0.5, window_size)
    assert output.std() > 0.1
    assert torch.autograd.grad(output.sum(), ones)[0].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("window_size", [0, 3])
def test_gpu_attention_in_fp16_matches_reference(window_size):
    assert_kernel_matches_reference(
        attention.compute_attention, [200, 1, 77], window_size, "cuda", torch.float16, rtol=0.02, atol=0.02
    )


@pytest.mark.gpu
def test_gpu_attention_applies_dropout():
    layout = build_layout([20, 12], "cuda")
    ones = torch.ones(32, 2, 8, dtype=torch.float16, device="cuda")
    assert attention.compute_attention(ones, ones, ones, layout, layout, 0.5).std() > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("window_size", [0, 3])
def test_gpu_attention_uses_same_dropout_mask_in_backward_pass(window_size):
    """The output is linear in the values, so <grad_value, value> equals <grad_output, output>."""
    torch.manual_seed(0)
    layout = build_layout([200, 1, 77], "cuda")
    query, key, value = torch.randn(3, 278, 2, 8, dtype=torch.float16, device="cuda").unbind()
    output = attention.compute_attention(query, key, value.requires_grad_(), layout, layout, 0.5, window_size)
    [grad_value] = torch.autograd.grad(output, value, output)
    assert (grad_value.float() * value).sum().item() == pytest.approx(output.float().square().sum().item(), rel=0.01)
