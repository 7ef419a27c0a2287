"""Pretrains a reference implementation, as an expert would, on the examples that bertmill uses with the same settings.

It gets a fused optimizer, and bertmill's precision, dropout and memory allocator settings. It prints its non-padding
tokens per second after train.log_every warm-up steps or, with --minutes, its validation MLM loss after that time.
"""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any

import psutil
import torch

from bertmill.config.loading import load_configs
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.stream import ExampleStream
from bertmill.data.vocab.tokenizer import save_tokenizer
from bertmill.distributed.device import DeviceSetup
from bertmill.models.config import EncoderConfig, TransformerConfig
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.process import own_process
from bertmill.training.optimizers import build_optimizer

WARMUP_FRACTION = 0.1
VALIDATION_BATCH_SIZE = 32


def update_weights(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, learning_rate: float, max_norm: float
) -> torch.Tensor:
    """Clip the gradients to `max_norm`, take an optimizer step, and return the gradient norm."""
    grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    return grad_norm


class ReferenceTrainer:
    def __init__(
        self, dataset: PretrainingDataset, device_setup: DeviceSetup, sparse_head: bool, compile_mode: str | None
    ) -> None:
        config = dataset.config
        encoder_config = EncoderConfig.from_model_config(config.model, len(dataset.vocabulary))
        torch.manual_seed(config.seed)
        if isinstance(encoder_config, TransformerConfig):
            from transformers_peer import TransformersReference

            self.model: Any = TransformersReference(encoder_config, config.objective.uses_sentence_pairs, sparse_head)
        else:
            from recurrent_peer import PlainReference

            self.model = PlainReference(encoder_config)
        self.dataset = dataset
        self.device_setup = device_setup
        self.compute_loss: Callable = torch.compile(self.model, mode=compile_mode) if compile_mode else self.model
        self.optimizer = build_optimizer(self.model.to(device_setup.device).train(), config.optim)

    def collate_batch(self, stream: ExampleStream, example_indices: range) -> Any:
        rows = list(stream.collate_examples(example_indices).iter_examples())
        return self.model.collate_rows(rows, self.device_setup.device)

    def train_step(self, batch: Any, learning_rate: float) -> torch.Tensor:
        """Return the gradient norm, which stays on the device."""
        with self.device_setup.autocast():
            loss = self.compute_loss(batch)
        loss.backward()
        grad_norm = update_weights(self.model, self.optimizer, learning_rate, self.dataset.config.optim.clip_norm)
        self.optimizer.zero_grad()
        return grad_norm

    def measure_throughput(self, is_compiled: bool) -> float:
        """Collate all batches first. A compiled model sees each once beforehand, so that no compilation is timed."""
        train = self.dataset.config.train
        selections = [self.dataset.get_train_batch(step) for step in range(1, train.steps + 1)]
        batches = [self.collate_batch(*selection) for selection in selections]
        for batch in batches if is_compiled else batches[: train.log_every]:
            self.train_step(batch, 1e-4).item()
        start_time = time.perf_counter()
        grad_norms = [self.train_step(batch, 1e-4) for batch in batches[train.log_every :]]
        # Reading a value synchronizes with the device.
        grad_norms[-1].item()
        seconds = time.perf_counter() - start_time
        return sum(stream.count_targets(indices).tokens for stream, indices in selections[train.log_every :]) / seconds

    def train_for_duration(self, seconds: float) -> None:
        """Train until the process is `seconds` old, with linear warmup and decay in wall-clock time."""
        start_time = time.time()
        end_time = psutil.Process().create_time() + seconds
        for step in count(1):
            progress = (time.time() - start_time) / (end_time - start_time)
            if progress >= 1:
                return
            multiplier = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
            batch = self.collate_batch(*self.dataset.get_train_batch(step))
            self.train_step(batch, self.dataset.config.optim.lr * multiplier)

    @torch.no_grad()
    def compute_validation_loss(self) -> float:
        stream, example_indices = self.dataset.get_validation_batch()
        self.model.eval()
        total_loss = 0.0
        with self.device_setup.autocast():
            for start in range(0, len(example_indices), VALIDATION_BATCH_SIZE):
                batch = self.collate_batch(stream, example_indices[start : start + VALIDATION_BATCH_SIZE])
                total_loss += self.model.sum_mlm_loss(batch).item()
        return total_loss / stream.count_targets(example_indices).token_targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--compile", metavar="MODE", help="the mode of torch.compile")
    parser.add_argument("--sparse-head", action="store_true", help="applies BERT's MLM head only to the targets")
    parser.add_argument(
        "--default-allocator", action="store_true", help="keeps malloc's defaults, which use less memory"
    )
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--save", type=Path)
    options = parser.parse_intermixed_args()
    [config] = load_configs(options.overrides)
    # DeviceSetup tunes malloc only in an owned process.
    with nullcontext() if options.default_allocator else own_process():
        device_setup = DeviceSetup.from_config(config.train, allow_auto_compile=False)
    # cuDNN's attention would be planned again for each sequence length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    dataset = Pipeline(config).data.build_dataset()
    trainer = ReferenceTrainer(dataset, device_setup, options.sparse_head, options.compile)
    if not options.minutes:
        print(trainer.measure_throughput(is_compiled=bool(options.compile)))
        return
    trainer.train_for_duration(60 * options.minutes)
    print(trainer.compute_validation_loss())
    if options.save:
        # Saving imports DeepSpeed, which prints to stdout.
        with redirect_stdout(sys.stderr):
            trainer.model.hf_model.save_pretrained(options.save)
        save_tokenizer(dataset.vocabulary.tokenizer, options.save)


if __name__ == "__main__":
    main()
