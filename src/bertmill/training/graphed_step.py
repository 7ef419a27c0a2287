"""Replays the forward and backward passes of a micro-batch as CUDA graphs, under any engine but ZeRO-3.

The backward pass is a chain of segments, each an autograd node that replays one graph and returns its gradients. DDP
and DeepSpeed see an ordinary backward pass, so their collectives stay outside the graphs and overlap with them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor

from bertmill.distributed.device import DeviceSetup
from bertmill.training.acceleration import disable_compilation
from bertmill.training.cuda_graphs import Capture, GraphCache, get_constants
from bertmill.training.graph_check import check_close, log_fallback
from bertmill.training.working_weights import WorkingWeights
from bertmill.training.workload import Losses, WeightedMicroBatch, Workload, compute_weighted_losses, sum_losses

WeightedInputs = tuple[Any, dict[str, float]]  # The inputs of the workload, and the weight of each loss.

_CHECK_LOSS_SCALE = 2.0**10


class GraphedStep:
    def __init__(self, workload: Workload, device_setup: DeviceSetup) -> None:
        self.has_failed = False  # Once it is set, every micro-batch runs in eager mode.
        self.working_weights = WorkingWeights(workload.model, device_setup.dtype)
        self._workload = workload
        self._device_setup = device_setup
        self._grad_loss = torch.ones((), device=device_setup.device)
        self._cache = GraphCache(self._run_both_passes, device_setup.device)
        self._checked_constants: set[tuple[int, ...]] = set()

    def run_forward(self, batch: WeightedMicroBatch, seed: int) -> tuple[Losses, Tensor]:
        """Return the losses of `batch`, which is on the host, and their differentiable sum. `seed` is for dropout."""
        inputs = (batch.inputs, batch.loss_weights)
        capture = self._load_capture(inputs)
        self._device_setup.set_seed(seed)
        if capture:
            forward_graph, *backward_graphs = capture.graphs
            forward_graph.replay()
            losses = capture.outputs
            segment_functions: list[Callable[[], None]] = [graph.replay for graph in backward_graphs]
        else:
            # Other ranks may still use graphs, so the gradients must reach the engine in the same order.
            with disable_compilation(self._device_setup):
                losses = self._compute_losses(move_data_to_device(inputs, self._device_setup.device))
            segment_functions = [lambda: None] * len(self.working_weights.segments)
            segment_functions[0] = partial(self._run_backward, losses, lambda: None)
        return losses, self._link_segments(losses, segment_functions, batch.is_last_micro_batch)

    def release_graphs(self) -> None:
        """Free the graphs now. The garbage collector might do so during a later capture, which would invalidate it."""
        self._cache.clear()

    def _load_capture(self, inputs: WeightedInputs) -> Capture[Losses] | None:
        if self.has_failed:
            return None
        try:
            workload_inputs, loss_weights = inputs
            padded_inputs = (self._workload.pad_to_capacity(workload_inputs), loss_weights)
            capture = self._cache.load(padded_inputs)
            if (constants := get_constants(padded_inputs)) not in self._checked_constants:
                self._check_capture(capture, inputs)
                self._checked_constants.add(constants)
                torch.cuda.empty_cache()
        except Exception as error:
            log_fallback(error, self._device_setup.context.rank)
            self.has_failed = True
            self.release_graphs()
            return None
        return capture

    def _compute_losses(self, inputs: WeightedInputs) -> Losses:
        with self.working_weights.substitute_parameters(), self._device_setup.autocast():
            return compute_weighted_losses(self._workload, *inputs)

    @torch.enable_grad()
    def _run_backward(self, losses: Losses, start_next_graph: Callable[[], None]) -> None:
        self.working_weights.run_backward(sum_losses(losses), self._grad_loss, start_next_graph)

    def _run_both_passes(self, inputs: WeightedInputs, start_next_graph: Callable[[], None]) -> Losses:
        losses = self._compute_losses(inputs)
        start_next_graph()
        self._run_backward(losses, start_next_graph)
        return {name: loss.detach() for name, loss in losses.items()}

    def _link_segments(self, losses: Losses, functions: list[Callable[[], None]], is_last_micro_batch: bool) -> Tensor:
        loss = sum_losses(losses).detach()
        segments = self.working_weights.segments

        def compute_gradients(index: int, grad_loss: Tensor) -> list[Tensor]:
            if index == 0:
                self._grad_loss.copy_(grad_loss)
            functions[index]()
            # Autograd adopts a detached tensor as `grad` without a copy, but a later micro-batch would overwrite it.
            extract = Tensor.detach if is_last_micro_batch else Tensor.clone
            return [extract(weight.gradient) for weight in segments[index]]

        for index in reversed(range(len(segments))):
            parameters = [weight.parameter for weight in segments[index]]
            loss = _BackwardSegment.apply(partial(compute_gradients, index), loss, *parameters)
        return loss

    def _check_capture(self, capture: Capture[Losses], inputs: WeightedInputs) -> None:
        """Compare a replay with eager mode. Dropout masks depend on the shapes, so this takes two comparisons."""
        model = self._workload.model

        def replay_graphs() -> Losses:
            for graph in capture.graphs:
                graph.replay()
            return capture.outputs

        run_padded = partial(self._run_both_passes, capture.inputs.on_device, lambda: None)
        unpadded_inputs = move_data_to_device(inputs, self._device_setup.device)
        with disable_compilation(self._device_setup):
            self._compare_results(replay_graphs, run_padded)
            try:
                model.eval()
                self._compare_results(run_padded, partial(self._run_both_passes, unpadded_inputs, lambda: None))
            finally:
                model.train()

    def _compare_results(self, run_actual: Callable[[], Losses], run_expected: Callable[[], Losses]) -> None:
        gradients = {f"the gradient of {weight.name}": weight.gradient for weight in self.working_weights.weights}
        # The scale keeps fp16 gradients from underflowing.
        self._grad_loss.fill_(_CHECK_LOSS_SCALE)
        self._device_setup.set_seed(0)
        expected_losses = {name: loss.clone() for name, loss in run_expected().items()}
        expected_gradients = {name: gradient.clone() for name, gradient in gradients.items()}
        for gradient in gradients.values():
            gradient.fill_(torch.nan)
        self._device_setup.set_seed(0)
        check_close(run_actual(), expected_losses, self._device_setup.dtype)
        check_close(gradients, expected_gradients, self._device_setup.dtype)


class _BackwardSegment(torch.autograd.Function):
    """Passes `loss` through. In the backward pass, `compute_gradients` returns the gradients of `parameters`."""

    @staticmethod
    def forward(ctx: Any, compute_gradients: Callable[[Tensor], list[Tensor]], loss: Tensor, *_: Tensor) -> Tensor:
        ctx.compute_gradients = compute_gradients
        return loss.view_as(loss)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad_loss, *ctx.compute_gradients(grad_loss)
