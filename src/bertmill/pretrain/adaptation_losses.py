"""Measures the validation loss of the base and the adapted model on the same examples, for `pipeline=adapt`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from bertmill.config.schema import Config
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.distributed.device import DeviceSetup
from bertmill.hub.download import resolve_pretrained_directory
from bertmill.pretrain.model_builders import load_pretrained_model
from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.runs.run import Run
from bertmill.training.session import run_distributed

# Receives the losses before and after adaptation. That of a model without a language modeling head is None.
LossWriter = Callable[[float | None, float | None], None]


def measure_losses(config: Config, data_directories: dict[str, Path], lease_path: Path, write: LossWriter) -> None:
    """Evaluate `model.pretrained` and the export of the run on all ranks, and call `write` on rank 0."""
    measure_rank = partial(_measure_rank, config, data_directories, write)
    run_distributed(config.train, config.strategy, lease_path, measure_rank, allow_auto_compile=False)


def _measure_rank(
    config: Config, data_directories: dict[str, Path], write: LossWriter, device_setup: DeviceSetup
) -> None:
    dataset = PretrainingDataset(data_directories, config)
    loss_before = _compute_loss(resolve_pretrained_directory(config), dataset, device_setup)
    loss_after = _compute_loss(Run.from_config(config).export_directory, dataset, device_setup)
    if device_setup.context.is_global_zero:
        write(loss_before, loss_after)


def _compute_loss(model_directory: Path, dataset: PretrainingDataset, device_setup: DeviceSetup) -> float | None:
    config = dataset.config
    model, missing_heads = load_pretrained_model(config, model_directory)
    if missing_heads:
        return None
    metrics = PretrainingWorkload(model.to(device_setup.device).eval(), dataset, device_setup).evaluate()
    return metrics[f"{config.objective.metric_prefix}_loss"]
