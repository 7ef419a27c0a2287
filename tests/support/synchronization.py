"""Detects operators that make the host wait for a GPU."""

from contextlib import contextmanager

import torch

SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero")


@contextmanager
def forbid_cuda_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
