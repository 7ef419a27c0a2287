"""Continues pretraining a RoBERTa with `Trainer` and `DataCollatorForLanguageModeling`, on bertmill's examples.

It gets SDPA, a fused optimizer, batches that are grouped by length, and bertmill's precision, dropout and memory
allocator settings. It prints its non-padding tokens per second after train.log_every warm-up steps.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bertmill.config.loading import load_configs
from bertmill.config.schema import Config
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.distributed.device import DeviceSetup
from bertmill.hub.download import resolve_pretrained_directory
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.process import own_process

PADDING_MULTIPLE = 8
GPU_WORKER_COUNT = 4


class SparseHeadModel(nn.Module):
    """Applies the MLM head only to the targets."""

    def __init__(self, hf_model: Any) -> None:
        super().__init__()
        self.hf_model = hf_model

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> dict[str, Tensor]:
        # Indexing with a boolean mask after the encoder would wait for a GPU to finish it.
        target_indices = (labels.flatten() >= 0).nonzero()[:, 0]
        hidden_states = self.hf_model.base_model(input_ids, attention_mask).last_hidden_state
        logits = self.hf_model.lm_head(hidden_states.flatten(0, 1).index_select(0, target_indices))
        return {"loss": cross_entropy(logits, labels.flatten()[target_indices])}


class ThroughputMeter(transformers.TrainerCallback):
    """Measures the steps after `warmup_step_count`. It synchronizes with the device only at the two ends."""

    def __init__(self, warmup_step_count: int) -> None:
        self.warmup_step_count = warmup_step_count
        self.token_counts: list[Tensor] = []
        self.readings: list[tuple[int, float]] = []

    def count_tokens(self, _model: nn.Module, _arguments: tuple, inputs: dict[str, Tensor]) -> None:
        self.token_counts.append(inputs["attention_mask"].sum())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step in (self.warmup_step_count, state.max_steps):
            token_count = int(torch.stack(self.token_counts).sum())
            self.readings.append((token_count, time.perf_counter()))

    @property
    def tokens_per_second(self) -> float:
        (start_count, start_time), (end_count, end_time) = self.readings
        return (end_count - start_count) / (end_time - start_time)


def list_unmasked_examples(dataset: PretrainingDataset) -> list[dict[str, list[int]]]:
    examples = []
    for step in range(1, dataset.config.train.steps + 1):
        stream, example_indices = dataset.get_train_batch(step)
        for row in stream.collate_examples(example_indices).iter_examples():
            pairs = zip(row["input_ids"], row["labels"], strict=True)
            examples.append({"input_ids": [label if label >= 0 else token_id for token_id, label in pairs]})
    return examples


def build_training_arguments(config: Config, device_setup: DeviceSetup, step_count: int) -> Any:
    is_cpu = device_setup.device.type == "cpu"
    micro_batch_size = config.train.micro_batch_size or config.train.batch_size
    return transformers.TrainingArguments(
        output_dir=str(Path(config.workdir, "trainer")),
        max_steps=step_count,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=config.train.batch_size // micro_batch_size,
        train_sampling_strategy="group_by_length",
        optim="adamw_torch_fused",
        learning_rate=config.optim.lr,
        weight_decay=config.optim.weight_decay,
        max_grad_norm=config.optim.clip_norm,
        use_cpu=is_cpu,
        bf16=device_setup.precision == "bf16",
        fp16=device_setup.precision == "fp16",
        dataloader_num_workers=0 if is_cpu else GPU_WORKER_COUNT,
        dataloader_persistent_workers=not is_cpu,
        dataloader_pin_memory=not is_cpu,
        # This filter would synchronize with a GPU in every step.
        logging_nan_inf_filter=False,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--compile", metavar="MODE", help="the mode of torch.compile, for the encoder")
    parser.add_argument("--sparse-head", action="store_true", help="applies the MLM head only to the targets")
    options = parser.parse_intermixed_args()
    [config] = load_configs(options.overrides)
    # DeviceSetup tunes malloc only in an owned process.
    with own_process():
        device_setup = DeviceSetup.from_config(config.train, allow_auto_compile=False)
    # cuDNN's attention would be planned again for each sequence length.
    torch.backends.cuda.enable_cudnn_sdp(False)

    directory = resolve_pretrained_directory(config)
    hf_model = transformers.AutoModelForMaskedLM.from_pretrained(
        directory,
        attn_implementation="sdpa",
        hidden_dropout_prob=config.model.dropout,
        attention_probs_dropout_prob=config.model.dropout,
    )
    if options.compile:
        hf_model.base_model.compile(mode=options.compile)
    model = SparseHeadModel(hf_model) if options.sparse_head else hf_model
    collator = transformers.DataCollatorForLanguageModeling(
        transformers.AutoTokenizer.from_pretrained(directory),
        mlm_probability=config.objective.mask_rate,
        pad_to_multiple_of=PADDING_MULTIPLE,
    )
    # A compiled model first trains for an untimed epoch, so that no compilation is timed.
    untimed_step_count = config.train.steps if options.compile else 0
    meter = ThroughputMeter(untimed_step_count + config.train.log_every)
    model.register_forward_pre_hook(meter.count_tokens, with_kwargs=True)
    trainer = transformers.Trainer(
        model,
        build_training_arguments(config, device_setup, untimed_step_count + config.train.steps),
        data_collator=collator,
        train_dataset=list_unmasked_examples(Pipeline(config).data.build_dataset()),
        callbacks=[meter],
    )
    trainer.train()
    print(meter.tokens_per_second)


if __name__ == "__main__":
    main()
