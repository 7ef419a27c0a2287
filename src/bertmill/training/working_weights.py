"""Stand-ins for a model's parameters, so that a CUDA graph's backward pass runs no hook of DDP or DeepSpeed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bertmill.models.heads import EncoderWithHeads

# A segment of the backward pass ends when this many gradient elements are ready for a collective.
_SEGMENT_SIZE = 25_000_000


class WorkingWeight(NamedTuple):
    name: str
    parameter: nn.Parameter
    # A copy in the matmul dtype for a linear layer of an encoder, and otherwise an alias of `parameter`.
    substitute: nn.Parameter
    gradient: Tensor  # In fp32, at an address that all graphs share.


class WorkingWeights:
    """The parameters of `model` must already be at their final addresses."""

    def __init__(self, model: EncoderWithHeads, dtype: torch.dtype) -> None:
        self._model = model
        encoder_modules = (module for encoder in model.list_encoders() for module in encoder.modules())
        linear_layers = [module for module in encoder_modules if isinstance(module, nn.Linear)]
        matmul_parameters = {parameter for layer in linear_layers for parameter in layer.parameters()}
        self.weights = []
        for name, parameter in model.named_parameters():
            substitute = nn.Parameter(parameter.detach().to(dtype if parameter in matmul_parameters else None))
            self.weights.append(WorkingWeight(name, parameter, substitute, torch.empty_like(parameter)))
        # The order is the same on every rank and in every step, because ZeRO fills its buckets in that order.
        self.segments: list[list[WorkingWeight]] = [[]]
        for weight in reversed(self.weights):
            if sum(member.parameter.numel() for member in self.segments[-1]) >= _SEGMENT_SIZE:
                self.segments.append([])
            self.segments[-1].append(weight)

    @contextmanager
    def substitute_parameters(self) -> Iterator[None]:
        """Make the model compute with the substitutes, which get the current values of the parameters."""
        copies = [weight for weight in self.weights if weight.substitute.dtype != weight.parameter.dtype]
        _copy_tensors([weight.substitute for weight in copies], [weight.parameter for weight in copies])
        with ExitStack() as stack:
            for weight in self.weights:
                module_name, _, attribute = weight.name.rpartition(".")
                module = self._model.get_submodule(module_name)
                stack.callback(setattr, module, attribute, weight.parameter)
                setattr(module, attribute, weight.substitute)
                weight.substitute.grad = None
            yield

    def run_backward(self, loss: Tensor, grad_loss: Tensor, start_next_segment: Callable[[], None]) -> None:
        """Overwrite each `gradient`, and call `start_next_segment` after those of each segment but the last."""
        pending_segments = list(self.segments)

        def store_completed_segments(_substitute: Tensor) -> None:
            while pending_segments and all(weight.substitute.grad is not None for weight in pending_segments[0]):
                _store_gradients(pending_segments.pop(0))
                if pending_segments:
                    start_next_segment()

        # A capture must end in the thread that began it.
        with ExitStack() as stack, torch.autograd.set_multithreading_enabled(False):
            for weight in self.weights:
                stack.enter_context(weight.substitute.register_post_accumulate_grad_hook(store_completed_segments))
            loss.backward(grad_loss)
        if pending_segments:
            names = [weight.name for weight in pending_segments[0] if weight.substitute.grad is None]
            raise RuntimeError(f"The loss does not depend on the parameter {names[0]}.")


def _store_gradients(weights: list[WorkingWeight]) -> None:
    # One kernel copies many tensors, if they have the same dtype.
    for dtype in dict.fromkeys(weight.substitute.dtype for weight in weights):
        group = [weight for weight in weights if weight.substitute.dtype == dtype]
        _copy_tensors([weight.gradient for weight in group], [weight.substitute.grad for weight in group])
    for weight in weights:
        weight.substitute.grad = None


@torch.no_grad()
def _copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor | None]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]
