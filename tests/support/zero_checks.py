"""The checks of tests/training/test_deepspeed_engine.py. Each rank runs one in a new process."""

import os
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bertmill.config.schema import OptimConfig
from bertmill.distributed.collectives import init_process_group
from bertmill.distributed.device import DeviceSetup
from bertmill.runtime.ranks import DistributedContext
from bertmill.training.module import _build_engine
from bertmill.training.optimizers import build_optimizer
from support.synchronization import SYNCHRONIZING_OPERATORS, forbid_cuda_synchronization

CLIP_NORM = 0.5
# The odd sizes require padding. With BUCKET_SIZE, the matrices form three buckets, one of them above that size.
PARAMETER_SHAPES = [(7, 9), (3, 5), (5,), (3, 3), (), (5, 5), (3,)]
BUCKET_SIZE = 30
# On a GPU, lift_fresh is the blocking host-to-device copy of torch.tensor.
COUNTED_OPERATORS = (*SYNCHRONIZING_OPERATORS, "lift_fresh")


def run_check(rank, world_size, port, check, *arguments):
    os.environ.update(RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    check(DistributedContext(rank=rank, world_size=world_size, local_rank=rank), *arguments)


def build_parameters():
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterList(torch.randn(shape, generator=generator) for shape in PARAMETER_SHAPES)


def build_adamw(parameters):
    optimizer = build_optimizer(parameters, OptimConfig())
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    return optimizer


def compute_loss(parameters, frequency=1):
    return sum((frequency * parameter).sin().sum() for parameter in parameters)


class EngineModule(LightningModule):
    """Calls `run_step(engine, parameters, step)` for each training step."""

    def __init__(self, device_setup, run_step):
        super().__init__()
        self.automatic_optimization = False
        self.weights = build_parameters()
        self.engine = _build_engine(device_setup, CLIP_NORM)
        self.run_step = run_step

    def configure_optimizers(self):
        return build_adamw(self.weights)

    def on_train_start(self):
        self.engine.load_optimizer_state({}, 0)

    def training_step(self, _batch, batch_idx):
        self.run_step(self.engine, list(self.weights), batch_idx)


def run_steps(context, run_step, step_count, strategy="zero1", device_type="cpu"):
    device = torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu")
    with init_process_group(context, device):
        module = EngineModule(
            DeviceSetup(context, device, strategy, "fp32", compile=False, allows_graphs=False), run_step
        )
        module.engine.strategy.config["zero_optimization"]["reduce_bucket_size"] = BUCKET_SIZE
        trainer = Trainer(accelerator=device_type, strategy=module.engine.strategy, max_epochs=1, barebones=True)
        trainer.fit(module, range(step_count))
    assert trainer.fit_loop.epoch_loop.batch_progress.total.completed == step_count
    return module.engine


class CountSynchronizingOperators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in COUNTED_OPERATORS:
            self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def count_synchronizations(context, strategy, device_type):
    """Count the synchronizations after the first update. On a GPU, a synchronizing operator raises an error."""
    counts = Counter()

    def run_step(engine, parameters, step):
        # This import must follow _build_engine, which selects the accelerator.
        from deepspeed.accelerator import get_accelerator

        if step == 0:
            # This patch also covers the code between the steps, where DeepSpeed starts its throughput timer.
            guards.enter_context(patch.object(get_accelerator(), "synchronize", lambda: counts.update(["device"])))
        # Each update has two micro-batches, and only the second update has a loss scale.
        update_index, micro_batch_index = divmod(step, 2)
        loss_scale = 1024.0 if update_index == 1 else 1.0
        use_debug_mode = device_type == "cuda" and update_index > 0
        with forbid_cuda_synchronization() if use_debug_mode else CountSynchronizingOperators(counts):
            engine.backward(compute_loss(parameters), loss_scale, micro_batch_index == 1)
            if micro_batch_index == 1:
                engine.step_optimizer(loss_scale)
        if update_index == 0:
            counts.clear()

    with ExitStack() as guards:
        run_steps(context, run_step, 8, strategy, device_type)
    return counts


def check_no_synchronization(context, device_type):
    assert not (counts := count_synchronizations(context, "zero1", device_type)), counts
    if device_type == "cpu":
        # Stage 2 runs DeepSpeed's own update, so it shows that the operators are counted.
        assert count_synchronizations(context, "zero2", device_type)["_local_scalar_dense"] > 0


def check_updates_match_adamw(context, device_type="cpu"):
    expected_parameters = build_parameters().to(device_type)
    expected_optimizer = build_adamw(expected_parameters)
    addresses = set()
    non_finite_factors = {2: torch.inf, 3: torch.nan}

    def compute_micro_batch_loss(parameters, step, rank, micro_batch_index):
        # Odd ranks reach the parameters in reverse order, and odd steps leave some of them without a gradient.
        parameters = parameters[::-1] if rank % 2 else parameters
        parameters = parameters[1 : 3 + micro_batch_index] if step % 2 else parameters
        loss = compute_loss(parameters, frequency=1 + rank + 2 * micro_batch_index)
        # The gradient of step 4 is too small to be clipped.
        return loss * 1e-3 if step == 4 else loss

    def run_step(engine, parameters, step):
        loss_scale = 2.0**step
        for micro_batch_index in range(2):
            loss = compute_micro_batch_loss(parameters, step, context.rank, micro_batch_index)
            if context.is_global_zero and step in non_finite_factors:
                loss = loss + non_finite_factors[step] * parameters[-1].sum()
            engine.backward(loss, loss_scale, micro_batch_index == 1)
        grad_norm = engine.step_optimizer(loss_scale)

        if step in non_finite_factors:
            assert not grad_norm.isfinite(), grad_norm
        else:
            for parameter in expected_parameters:
                parameter.grad = torch.zeros_like(parameter)
            for rank in range(context.world_size):
                for micro_batch_index in range(2):
                    loss = compute_micro_batch_loss(list(expected_parameters), step, rank, micro_batch_index)
                    (loss / context.world_size).backward()
            expected_norm = nn.utils.clip_grad_norm_(expected_parameters.parameters(), CLIP_NORM)
            assert (expected_norm < CLIP_NORM) == (step == 4)
            torch.testing.assert_close(grad_norm, expected_norm, rtol=1e-4, atol=0)
            expected_optimizer.step()
        torch.testing.assert_close(parameters, list(expected_parameters), rtol=0, atol=1e-4)
        addresses.add(tuple(parameter.data_ptr() for parameter in parameters))

    run_steps(context, run_step, 6, device_type=device_type)
    assert len(addresses) == 1
    assert all(address % 16 == 0 for address in addresses.pop())


def check_reduction_overlaps_last_backward(context):
    def run_step(engine, parameters, _step):
        reduction_counts = []
        with patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as all_reduce:
            # The backward pass reaches this parameter last.
            parameters[0].register_hook(lambda _: reduction_counts.append(all_reduce.call_count))
            engine.backward(compute_loss(parameters), 1.0, False)
            assert all_reduce.call_count == 0
            engine.backward(compute_loss(parameters), 1.0, True)
        assert reduction_counts == [0, 2], reduction_counts
        assert all_reduce.call_count == 4

    run_steps(context, run_step, 1)


def check_second_gradient_is_rejected(context):
    def run_step(engine, parameters, _step):
        # A reentrant checkpoint runs a nested backward pass, which accumulates into parameters[0] separately.
        loss = checkpoint(lambda value: value * parameters[0].sum(), compute_loss(parameters), use_reentrant=True)
        engine.backward(loss, 1.0, True)

    with pytest.raises(RuntimeError, match=r"weights\.0 received two gradients"):
        run_steps(context, run_step, 1)


def check_collective_timeout(context):
    # The actual timeout equals gloo's default, so it would not reveal a group that has the default.
    expected_timeout = timedelta(minutes=7)
    with patch("bertmill.distributed.collectives._COLLECTIVE_TIMEOUT", expected_timeout):
        process_group = run_steps(context, lambda *_: None, 1).optimizer.dp_process_group
    timeout = process_group._get_backend(torch.device("cpu")).options._timeout
    assert timeout == expected_timeout, timeout


def check_no_compiler_probes(context):
    with patch("deepspeed.ops._probe_compatible_ops", return_value={}) as probe_compatible_ops:
        run_steps(context, lambda *_: None, 1)
    probe_compatible_ops.assert_not_called()
