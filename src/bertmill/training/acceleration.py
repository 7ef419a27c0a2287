"""Regional compilation with torch.compile. Identical layers share one compilation, which serves every token count."""

import logging
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from bertmill.distributed.device import DeviceSetup

logger = logging.getLogger(__name__)

_DYNAMO_SETTINGS = {
    # Splitting graphs at DDP's buckets fails on the dropout probability, and a layer is small enough as it is.
    "optimize_ddp": False,
    "specialize_float": True,
    # A ModernBERT layer has four variants for each attention kernel.
    "recompile_limit": 32,
    # Under objective=rtd, two embedding modules share their code, and only one has a hook.
    "skip_nnmodule_hook_guards": False,
}


def compile_model(model: nn.Module, is_static: bool = False) -> None:
    """Compile, in place, the methods that each submodule of `model` lists in a class attribute.

    `STATIC_COMPILED_METHODS` applies if all batches have static shapes, and includes attention. Otherwise,
    `COMPILED_METHODS` lists the methods that do not depend on sequence boundaries.
    """
    attribute = "STATIC_COMPILED_METHODS" if is_static else "COMPILED_METHODS"
    for module in model.modules():
        for method_name in getattr(module, attribute, ()):
            # With fallback_random, dropout draws the masks of eager mode, so the two can be compared.
            method = torch.compile(getattr(module, method_name), dynamic=True, options={"fallback_random": is_static})
            setattr(module, method_name, torch._dynamo.config.patch(_DYNAMO_SETTINGS)(method))


def disable_compilation(device_setup: DeviceSetup) -> AbstractContextManager:
    """Return a context in which compiled methods run in eager mode."""
    return torch.compiler.set_stance("force_eager") if device_setup.compile else nullcontext()


def is_compilation_supported(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:
        # The usual causes are a missing C compiler, a missing Python.h, and a GPU that is too old for Triton.
        logger.warning(f"torch.compile failed on this machine ({type(error).__name__}), so the run uses eager mode.")
        return False
    return True
