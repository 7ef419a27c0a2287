"""Self-attention for packed sequences of up to 128 tokens, as a custom operator that torch.compile can include."""

from typing import Any

import torch
from torch import Tensor

MAX_SEQLEN = 128
HEAD_SIZES = (16, 32, 64)
WARP_COUNTS = {"forward_kernel": 8, "backward_kernel": 4}


def compute_short_attention(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, window_size: int
) -> Tensor:
    """Map `qkv` [tokens, 3, heads, head_size] to the attention output [tokens, heads, head_size].

    `cu_seqlens` must cover every token, and `max_seqlen` must be a power of two from 16 to MAX_SEQLEN.
    """
    # The seed is drawn on the device, so that each replay of a CUDA graph gets a new one.
    seed = torch.randint(2**62, (1,), device=qkv.device) if dropout else None
    return _run_forward(qkv, cu_seqlens, seed, max_seqlen, dropout, window_size)


def get_kernel_constants(qkv: Tensor, max_seqlen: int, dropout: float, window_size: int) -> dict[str, float]:
    """Return the compile-time arguments of both kernels."""
    _, _, head_count, head_size = qkv.shape
    return {
        "HIDDEN_SIZE": head_count * head_size,
        "HEAD_SIZE": head_size,
        "SCALE": head_size**-0.5,
        "DROPOUT": dropout,
        "WINDOW": window_size,
        "TILE": max_seqlen,
    }


def _launch_kernel(name: str, qkv: Tensor, cu_seqlens: Tensor, tensors: list[Any], constants: dict[str, float]) -> None:
    # Triton is installed only with a CUDA build of torch.
    from bertmill.models import short_attention_kernels

    grid = (qkv.shape[2], len(cu_seqlens) - 1)
    kernel = getattr(short_attention_kernels, name)[grid]
    kernel(qkv.contiguous(), cu_seqlens, *tensors, **constants, num_warps=WARP_COUNTS[name])


def _allocate_output(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape[0], *qkv.shape[2:])


def _allocate_gradient(qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape)


@torch.library.custom_op("bertmill::short_attention", mutates_args=())
def _run_forward(
    qkv: Tensor, cu_seqlens: Tensor, seed: Tensor | None, max_seqlen: int, dropout: float, window_size: int
) -> Tensor:
    output = _allocate_output(qkv)
    constants = get_kernel_constants(qkv, max_seqlen, dropout, window_size)
    _launch_kernel("forward_kernel", qkv, cu_seqlens, [seed, output], constants)
    return output


@torch.library.custom_op("bertmill::short_attention_backward", mutates_args=())
def _run_backward(
    qkv: Tensor,
    cu_seqlens: Tensor,
    seed: Tensor | None,
    grad_output: Tensor,
    max_seqlen: int,
    dropout: float,
    window_size: int,
) -> Tensor:
    grad_qkv = _allocate_gradient(qkv)
    constants = get_kernel_constants(qkv, max_seqlen, dropout, window_size)
    _launch_kernel("backward_kernel", qkv, cu_seqlens, [seed, grad_output.contiguous(), grad_qkv], constants)
    return grad_qkv


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _compute_input_gradients(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return _run_backward(*ctx.saved_tensors, grad_output, *ctx.settings), None, None, None, None, None


_run_forward.register_fake(_allocate_output)
_run_backward.register_fake(_allocate_gradient)
_run_forward.register_autograd(_compute_input_gradients, setup_context=_save_inputs)
