"""Replays gradient clipping and the optimizer step as one CUDA graph, with the learning rate on the device."""

import torch
from torch import Tensor

from bertmill.distributed.device import DeviceSetup
from bertmill.training.cuda_graphs import GraphRecorder
from bertmill.training.graph_check import log_fallback
from bertmill.training.torch_engine import TorchEngine
from bertmill.training.working_weights import WorkingWeights


class GraphedUpdate:
    def __init__(self, engine: TorchEngine, working_weights: WorkingWeights, device_setup: DeviceSetup) -> None:
        self._engine = engine
        self._weights = working_weights.weights
        self._device_setup = device_setup
        self._learning_rate = torch.zeros((), device=device_setup.device)
        self._graphs: list[torch.cuda.CUDAGraph] | None = None  # It is empty after a failed capture.

    def prepare_replay(self) -> bool:
        """Capture the graph if necessary, and return whether `step_optimizer` can be used for the current gradients."""
        for weight in self._weights:
            grad = weight.parameter.grad
            # Gradient accumulation leaves the gradients at other addresses than the graph reads.
            if grad is None or grad.data_ptr() != weight.gradient.data_ptr():
                return False
        if self._graphs is None:
            self._graphs = self._capture()
        return bool(self._graphs)

    def step_optimizer(self, learning_rate: float) -> Tensor:
        """Do what `TorchEngine.step_optimizer` does without loss scaling, and return the gradient norm."""
        assert self._graphs
        self._learning_rate.fill_(learning_rate)
        self._graphs[0].replay()
        for weight in self._weights:
            weight.parameter.grad = None
        return self._grad_norm.clone()

    def _capture(self) -> list[torch.cuda.CUDAGraph]:
        parameter_groups = self._engine.optimizer.param_groups
        for group in parameter_groups:
            group.update(lr=self._learning_rate, capturable=True)
        try:
            with GraphRecorder(self._device_setup.device).capture() as graphs:
                self._grad_norm = self._engine.step_optimizer(loss_scale=1)
        except Exception as error:
            log_fallback(error, self._device_setup.context.rank)
            graphs = []
        for group in parameter_groups:
            group.update(lr=0.0, capturable=False)
        # The capture has updated nothing, but it has cleared the gradients.
        for weight in self._weights:
            weight.parameter.grad = weight.gradient.detach()
        return graphs
