import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bertmill.models.short_attention import WARP_COUNTS, get_kernel_constants
from support.short_attention_checks import check_against_reference, check_dropout

triton = pytest.importorskip("triton")

POINTER_TYPES = {"cu_seqlens_pointer": "*i32", "seed_pointer": "*i64"}
# The shared memory of one block on the smallest GPUs of each architecture, which for sm_80 code are the sm_86 ones.
MAX_SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def test_kernels_match_reference_in_interpreter():
    command = [sys.executable, "-m", "support.short_attention_checks"]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [check_against_reference, check_dropout])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_kernels_match_reference_on_gpu(check, dtype, tolerance):
    check("cuda", dtype, tolerance)


@pytest.mark.parametrize("architecture", MAX_SHARED_BYTES)
@pytest.mark.parametrize("kernel_name", WARP_COUNTS)
def test_kernel_compiles_for_gpu(kernel_name, architecture, tmp_path, monkeypatch):
    from bertmill.models import short_attention_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(short_attention_kernels, kernel_name)
    constants = get_kernel_constants(torch.empty(0, 3, 12, 64), max_seqlen=128, dropout=0.1, window_size=64)
    signature = dict.fromkeys(kernel.arg_names, "*bf16") | POINTER_TYPES | dict.fromkeys(constants, "constexpr")
    alignments = {(index,): [["tt.divisibility", 16]] for index in range(len(signature) - len(constants))}
    compiled_kernel = triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, alignments),
        triton.backends.compiler.GPUTarget("cuda", architecture, 32),
        {"num_warps": WARP_COUNTS[kernel_name]},
    )
    assert "mma" in compiled_kernel.asm["ptx"]
    assert compiled_kernel.metadata.shared <= MAX_SHARED_BYTES[architecture]
