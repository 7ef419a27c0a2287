"""The Lightning Trainer, and every patch to its private attributes."""

import logging
import signal
import warnings
from typing import Any

import pytorch_lightning
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from bertmill.distributed.cluster_environment import ExternalClusterEnvironment
from bertmill.runtime.errors import UserError
from bertmill.training.loader import MicroBatchLoader
from bertmill.training.module import TrainingModule


def run_training_steps(module: TrainingModule, steps: range, callbacks: list[Callback]) -> None:
    """Train `module` on the global batches of `steps`, which count from 1."""
    device_setup = module.device_setup
    _quiet_lightning()
    trainer = Trainer(
        accelerator=device_setup.device.type,
        strategy=module.engine.strategy,
        devices=1,  # The strategy has the actual device list.
        num_nodes=device_setup.context.node_count,
        plugins=[ExternalClusterEnvironment(device_setup.context)] if device_setup.strategy == "single" else None,
        max_epochs=1,
        limit_val_batches=0,  # MetricsCallback runs validation, by optimizer steps rather than by micro-batches.
        callbacks=callbacks,
        use_distributed_sampler=False,
        # Under SLURM, Lightning resumes from any hpc_ckpt file in this directory, which defaults to the current one.
        default_root_dir=module.arguments.output_directory,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Lightning's handler starts a collective inside the signal, and its SIGTERM check costs one for each micro-batch.
    _disable_method(trainer._signal_connector, "register_signal_handlers")
    _disable_method(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor")
    data_loader = MicroBatchLoader(module.workload, steps, device_setup, module.uses_graphs)
    sigint_handler = signal.getsignal(signal.SIGINT)
    try:
        trainer.fit(module, data_loader)
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        # On Ctrl-C in a host program, Lightning ignores SIGINT from then on and calls sys.exit. Both are undone.
        signal.signal(signal.SIGINT, sigint_handler)
        raise KeyboardInterrupt from None
    except torch.OutOfMemoryError:
        raise UserError(
            "The GPU ran out of memory. Set a smaller train.micro_batch_size, or "
            "train.activation_checkpointing=true; neither changes the experiment."
        ) from None
    finally:
        module.release_graphs()
    module.engine.teardown()


def _disable_method(owner: Any, name: str) -> None:
    """Replace a Lightning method by a no-op. A plain assignment would silently do nothing after an upstream rename."""
    if not callable(getattr(owner, name, None)):
        raise RuntimeError(
            f"{type(owner).__name__}.{name} does not exist in Lightning {pytorch_lightning.__version__}."
        )
    setattr(owner, name, lambda: None)


def _quiet_lightning() -> None:
    """Hide Lightning's hints and the deprecation warnings of dependencies, which users cannot act on."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", category=FutureWarning)
