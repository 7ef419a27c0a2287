"""The LightningModule. Each training_step handles one micro-batch, and gradient accumulation ends with the last."""

import os
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from bertmill.distributed.collectives import all_reduce_sum
from bertmill.distributed.device import DeviceSetup
from bertmill.runtime.hashing import hash_keys
from bertmill.training.acceleration import compile_model, disable_compilation, is_compilation_supported
from bertmill.training.arguments import TrainingArguments
from bertmill.training.checkpoints import Checkpoint, TrainerState
from bertmill.training.graphed_step import GraphedStep
from bertmill.training.graphed_update import GraphedUpdate
from bertmill.training.optimizers import LossScaler, build_optimizer
from bertmill.training.torch_engine import OPTIMIZER_STATE_KEYS, TorchEngine
from bertmill.training.workload import WeightedMicroBatch, Workload, compute_weighted_losses, sum_losses

if TYPE_CHECKING:
    from bertmill.training.deepspeed_engine import DeepSpeedEngine


class TrainingModule(LightningModule):
    def __init__(
        self,
        workload: Workload,
        arguments: TrainingArguments,
        device_setup: DeviceSetup,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Continue from the counters and optimizer state of `checkpoint`, whose weights the model must have already."""
        super().__init__()
        # Lightning's accumulate_grad_batches is fixed for a run, but the number of micro-batches varies by step.
        self.automatic_optimization = False
        self.workload = workload
        self.arguments = arguments
        self.device_setup = device_setup
        self.model = workload.model
        # ZeRO-3 and activation checkpointing run Python code inside the backward pass, which a graph would skip.
        self.uses_graphs = (
            device_setup.allows_graphs
            and self.model.can_use_static_shapes
            and device_setup.strategy != "zero3"
            and not arguments.gradient_checkpointing
        )
        if device_setup.compile and (self.uses_graphs or is_compilation_supported(device_setup.device)):
            compile_model(self.model, is_static=self.uses_graphs)
        for encoder in self.model.list_encoders():
            encoder.gradient_checkpointing = arguments.gradient_checkpointing
            if device_setup.compile and self.uses_graphs and device_setup.precision == "bf16":
                encoder.residual_dtype = torch.bfloat16
        self._graphed_step: GraphedStep | None = None
        self._graphed_update: GraphedUpdate | None = None
        self.engine = _build_engine(device_setup, arguments.optim.clip_norm)
        self.state = TrainerState.from_dict(checkpoint.state["tally"]) if checkpoint else TrainerState()
        self.loss_scaler: LossScaler | None = None
        if device_setup.precision == "fp16":
            self.loss_scaler = LossScaler.from_dict(checkpoint.state.get("loss_scale") if checkpoint else None)
        self.learning_rate = 0.0
        self.grad_norm = torch.zeros(())
        self.flops = 0.0
        # The sum of all losses and gradient norms. A NaN stays in it, so no step needs a host synchronization.
        self.finiteness_probe: Any = 0.0
        self._step_losses: dict[str, Any] = {}
        self._stored_optimizer_state = checkpoint.optimizer_state if checkpoint else {}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return build_optimizer(self.model, self.arguments.optim, self.device_setup.dtype)

    def on_train_start(self) -> None:
        stored_state = self._stored_optimizer_state
        self._stored_optimizer_state = {}
        stored_keys = OPTIMIZER_STATE_KEYS if stored_state else ()
        optimizer_state = {
            parameter: {key: stored_state[f"{key}/{name}"] for key in stored_keys}
            for name, parameter in self.model.named_parameters()
        }
        self.engine.load_optimizer_state(optimizer_state, self.state.step - self.state.skipped_step_count)
        if self.uses_graphs:
            self._graphed_step = GraphedStep(self.workload, self.device_setup)
            if isinstance(self.engine, TorchEngine) and not self.loss_scaler:
                self._graphed_update = GraphedUpdate(self.engine, self._graphed_step.working_weights, self.device_setup)

    def clear_step_graphs(self) -> None:
        """Free the graphs of the forward and backward passes. The next step captures them again."""
        if self._graphed_step:
            self._graphed_step.release_graphs()

    def release_graphs(self) -> None:
        self.clear_step_graphs()
        self._graphed_step = None
        self._graphed_update = None

    def transfer_batch_to_device(
        self, batch: WeightedMicroBatch, device: torch.device, dataloader_idx: int
    ) -> WeightedMicroBatch:
        return batch if self.uses_graphs else super().transfer_batch_to_device(batch, device, dataloader_idx)

    def training_step(self, batch: WeightedMicroBatch) -> None:
        seed = int(hash_keys(self.arguments.seed, self.state.step, batch.first_example_index)[0])
        if self._graphed_step:
            losses, total_loss = self._graphed_step.run_forward(batch, seed)
        else:
            self.device_setup.set_seed(seed)
            with self.device_setup.autocast():
                losses = compute_weighted_losses(self.workload, batch.inputs, batch.loss_weights)
            total_loss = sum_losses(losses)
        loss_scale = self.loss_scaler.value if self.loss_scaler else 1.0
        # The engine averages gradients over the ranks, but these must be summed.
        self.engine.backward(self.device_setup.context.world_size * total_loss, loss_scale, batch.is_last_micro_batch)
        for name, loss in losses.items():
            self._step_losses[name] = self._step_losses.get(name, 0.0) + loss.detach().double()
        # The backward pass costs twice as much as the forward pass.
        self.flops += 3 * self.workload.estimate_flops(batch.inputs)
        if batch.is_last_micro_batch:
            self._step_optimizer(loss_scale)
            self._advance_state(batch.step_token_count)

    def validation_step(self) -> dict[str, float]:
        """Run the whole evaluation."""
        # Compiling the layers again for evaluation would take longer than it saves.
        with disable_compilation(self.device_setup):
            return self.workload.evaluate()

    def has_stayed_finite(self) -> bool:
        """Return whether every loss and gradient norm so far was finite. This synchronizes with the device."""
        return bool(self.finiteness_probe.isfinite())

    def gather_checkpoint(self) -> Checkpoint:
        """Return a snapshot on the host, whose tensors only rank 0 gets. All ranks must call this together."""
        device = self.device_setup.device
        is_global_zero = self.device_setup.context.is_global_zero

        def copy_to_host(tensor: Tensor) -> Tensor:
            # From a GPU, the copy is asynchronous and goes to pinned memory, which torch reuses for the next snapshot.
            return tensor.to("cpu", non_blocking=True, copy=True)

        weights = {name: copy_to_host(buffer) for name, buffer in self.model.named_buffers() if is_global_zero}
        optimizer_state: dict[str, Tensor] = {}
        for name, parameter in self.model.named_parameters():
            weight = self.engine.gather_tensor(parameter, None)
            moments = {key: self.engine.gather_tensor(parameter, key) for key in OPTIMIZER_STATE_KEYS}
            if is_global_zero:
                weights[name] = copy_to_host(weight)
                optimizer_state |= {f"{key}/{name}": copy_to_host(moment) for key, moment in moments.items()}
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        state = {"tally": self.state.to_dict(), **self.workload.get_model_metadata()}
        if self.loss_scaler:
            state["loss_scale"] = self.loss_scaler.to_dict()
        return Checkpoint(weights, optimizer_state, state)

    def _step_optimizer(self, loss_scale: float) -> None:
        optim = self.arguments.optim
        self.learning_rate = self.arguments.compute_learning_rate(self.state.step + 1)
        grad_norm = self._update_weights(loss_scale)
        if self.loss_scaler and self.loss_scaler.update_scale(overflow=not grad_norm.isfinite()):
            self.state.skipped_step_count += 1
        else:
            self.grad_norm = grad_norm
            self.finiteness_probe += grad_norm
            self.state.clipped_step_count += (grad_norm > (optim.clip_norm or torch.inf)).long()

    def _update_weights(self, loss_scale: float) -> Tensor:
        """Return the gradient norm."""
        is_replaying = self._graphed_step and not self._graphed_step.has_failed
        if is_replaying and self._graphed_update and self._graphed_update.prepare_replay():
            return self._graphed_update.step_optimizer(self.learning_rate)
        for group in self.engine.optimizer.param_groups:
            group["lr"] = self.learning_rate
        return self.engine.step_optimizer(loss_scale)

    def _advance_state(self, token_count: int) -> None:
        self.state.step += 1
        self.state.token_count += token_count
        global_losses = all_reduce_sum(torch.stack(list(self._step_losses.values())))
        for name, loss in zip(self._step_losses, global_losses, strict=True):
            self.state.loss_sums[name] = self.state.loss_sums.get(name, 0.0) + loss
            self.finiteness_probe += loss
        self._step_losses = {}


def _build_engine(device_setup: DeviceSetup, clip_norm: float) -> "TorchEngine | DeepSpeedEngine":
    if not device_setup.strategy.startswith("zero"):
        return TorchEngine(device_setup, clip_norm)
    # DeepSpeed reads this variable on import.
    os.environ["DS_ACCELERATOR"] = device_setup.device.type
    from bertmill.training.deepspeed_engine import DeepSpeedEngine

    return DeepSpeedEngine(device_setup, clip_norm)
