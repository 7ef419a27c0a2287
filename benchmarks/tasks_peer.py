"""transformers' Trainer and pipeline, as an expert would set them up. Prints each setup's tokens per second."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

from bertmill.config.schema import TrainConfig
from bertmill.distributed.device import DeviceSetup
from bertmill.runtime.process import own_process

UNTIMED_STEP_COUNT = 2


class TimedTrainer(Trainer):
    def training_step(self, model, inputs, *args, **kwargs):
        if self.state.global_step == UNTIMED_STEP_COUNT:
            self.start_time = time.perf_counter()
            self.token_count = 0
        if self.state.global_step >= UNTIMED_STEP_COUNT:
            # The count stays on the device, because reading it would synchronize in every step.
            self.token_count += inputs["attention_mask"].sum()
        return super().training_step(model, inputs, *args, **kwargs)


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def measure_training_throughput(model_directory: Path, rows: list[dict], **options: object) -> float:
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    labels = sorted({row["label"] for row in rows})
    dataset = [{**tokenizer(row["text"], truncation=True), "label": labels.index(row["label"])} for row in rows]
    model = AutoModelForSequenceClassification.from_pretrained(model_directory, attn_implementation="sdpa")
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = TrainingArguments(
            output_directory,
            per_device_train_batch_size=32,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        # With processing_class, each batch is padded to its longest text.
        trainer = TimedTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return int(trainer.token_count) / (time.perf_counter() - trainer.start_time)


def load_classifier(model_directory: Path) -> transformers.Pipeline:
    device_setup = DeviceSetup.for_inference(TrainConfig())
    return transformers.pipeline(
        "text-classification", model_directory, device=device_setup.device, dtype=device_setup.dtype, truncation=True
    )


def get_device_options() -> dict[str, bool]:
    """Return the TrainingArguments that select the same device and precision as bertmill."""
    device_setup = DeviceSetup.from_config(TrainConfig(), allow_auto_compile=False)
    return {"bf16": device_setup.precision == "bf16", "use_cpu": device_setup.device.type == "cpu"}


def measure_prediction_throughputs(model_directory: Path, texts: list[str]) -> dict[str, float]:
    classifier = load_classifier(model_directory)
    token_count = sum(map(len, classifier.tokenizer(texts, truncation=True).input_ids))
    classifier(texts[:8])

    def measure_throughput(ordered_texts: list[str], batch_size: int) -> float:
        start_time = time.perf_counter()
        classifier(ordered_texts, batch_size=batch_size)
        return token_count / (time.perf_counter() - start_time)

    return {
        "pipeline, best of batch sizes 1, 8 and 32": max(measure_throughput(texts, size) for size in (1, 8, 32)),
        "pipeline, texts sorted by length beforehand": measure_throughput(sorted(texts, key=len), 32),
    }


# In an owned process, DeviceSetup gives the reference the same malloc settings as bertmill.
@own_process()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "texts"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    device_options = get_device_options()
    # cuDNN's attention would be planned again for each sequence length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    train_rows = read_rows(arguments.train)
    setups = {"Trainer": {}, "Trainer, batches grouped by length": {"train_sampling_strategy": "group_by_length"}}
    if arguments.compile:
        setups["Trainer, compiled"] = {"torch_compile": True}
    training_throughputs = {
        name: measure_training_throughput(arguments.model, train_rows, **device_options, **options)
        for name, options in setups.items()
    }
    texts = [row["text"] for row in read_rows(arguments.texts)]
    prediction_throughputs = measure_prediction_throughputs(arguments.model, texts)
    print(json.dumps({"fine-tuning": training_throughputs, "prediction": prediction_throughputs}))


if __name__ == "__main__":
    main()
