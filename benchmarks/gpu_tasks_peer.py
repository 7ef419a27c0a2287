"""The fine-tuning and prediction peers of gpu.py: a length-grouped Trainer, and a pipeline on sorted texts."""

import argparse
import time
from pathlib import Path

import torch

from running import report_throughput, wait_for_turn
from tasks_peer import get_device_options, load_classifier, measure_training_throughput, read_rows

BATCH_SIZES = (128, 512)
WARMUP_ROW_COUNT = 320


def measure_finetuning(model_directory: Path, rows: list[dict]) -> None:
    options = get_device_options() | {"train_sampling_strategy": "group_by_length"}
    measure_training_throughput(model_directory, rows[:WARMUP_ROW_COUNT], **options)
    torch.cuda.empty_cache()
    wait_for_turn()
    report_throughput(measure_training_throughput(model_directory, rows, **options), f"a sample of {len(rows):,} rows")


def measure_prediction(model_directory: Path, rows: list[dict]) -> None:
    classifier = load_classifier(model_directory)
    texts = [row["text"] for row in rows]
    texts.sort(key=lambda text: len(classifier.tokenizer.tokenize(text)))
    classifier(texts[:WARMUP_ROW_COUNT], batch_size=BATCH_SIZES[0])
    wait_for_turn()
    durations = {}
    for batch_size in BATCH_SIZES:
        start_time = time.perf_counter()
        classifier(texts, batch_size=batch_size)
        durations[batch_size] = time.perf_counter() - start_time
    best_batch_size = min(durations, key=durations.get)
    note = f"a sample of {len(texts):,} rows at batch size {best_batch_size}, excluding start-up, sorting and file I/O"
    report_throughput(len(texts) / durations[best_batch_size], note)


def main() -> None:
    commands = {"finetune": measure_finetuning, "predict": measure_prediction}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("model", type=Path)
    parser.add_argument("rows", type=Path)
    options = parser.parse_args()
    # cuDNN's attention would be planned again for each sequence length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    commands[options.command](options.model, read_rows(options.rows))


if __name__ == "__main__":
    main()
