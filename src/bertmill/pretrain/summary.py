"""The summary.json of a finished run, which `compare` reads, and sample predictions for W&B."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from xxhash import xxh3_64

from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.stream import ExampleBatch, ExampleStream
from bertmill.models.gradient_flow import GRADIENT_FLOW_TOKEN_COUNT, measure_gradient_flow
from bertmill.objectives.base import Objective, ObjectiveBatch
from bertmill.pretrain.checkpoint_selection import select_export_step
from bertmill.runs.run import SUMMARY_FILE_NAME, VERSION, Run
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import MANIFEST, read_json, write_json

# The validation hash depends on this value, so it must not change.
_HASH_BATCH_SIZE = 256


def write_summary(run: Run, model: Objective, dataset: PretrainingDataset) -> dict[str, Any]:
    """Write summary.json, and return its contents."""
    stream, example_indices = dataset.get_validation_batch()
    examples = stream.collate_examples(example_indices[:_HASH_BATCH_SIZE])
    example_count = max(GRADIENT_FLOW_TOKEN_COUNT // stream.seq_len, 1)
    batch = ObjectiveBatch.from_examples(_select_longest_examples(examples, example_count))
    flow = measure_gradient_flow(
        model.language_model, batch.inputs, lambda logits: cross_entropy(logits, batch.labels, reduction="sum")
    )
    summary = {
        "format_version": VERSION,
        "parameters": model.count_parameters(),
        "vocabulary": compute_fingerprint(dataset.vocabulary.tokens),
        "validation": _hash_examples(stream, example_indices),
        "flow": flow,
        "exported_step": select_export_step(run),
    }
    if extension := read_json(dataset.directories["vocab"] / MANIFEST)["counts"].get("extension"):
        summary["extension"] = extension
    write_json(run.directory / SUMMARY_FILE_NAME, summary, indent=None)
    return summary


def update_exported_step(run: Run, step: int) -> None:
    """Store `step` in summary.json if it names another, as it does if a checkpoint was lost before the export."""
    summary = run.summary
    if summary and summary.get("exported_step", run.step_count) != step:
        write_json(run.directory / SUMMARY_FILE_NAME, summary | {"exported_step": step}, indent=None)


@torch.no_grad()
def predict_validation_samples(model: Objective, dataset: PretrainingDataset, example_count: int) -> list[list[str]]:
    """Return the decoded input, labels and predictions for each of the first validation examples."""
    stream, example_indices = dataset.get_validation_batch()
    model.eval()
    rows = []
    for index in example_indices[:example_count]:
        examples = stream.collate_examples(range(index, index + 1))
        batch = ObjectiveBatch.from_examples(examples)
        predictions = model.language_model.compute_logits(batch.inputs).argmax(1)
        columns = [examples.input_ids.tolist(), batch.labels.tolist(), predictions.tolist()]
        rows.append(dataset.vocabulary.tokenizer.decode_batch(columns, skip_special_tokens=False))
    return rows


def _hash_examples(stream: ExampleStream, example_indices: range) -> str:
    digest = xxh3_64()
    for start in range(0, len(example_indices), _HASH_BATCH_SIZE):
        batch = stream.collate_examples(example_indices[start : start + _HASH_BATCH_SIZE])
        for array in (batch.input_ids, batch.token_type_ids, batch.labels, batch.lengths, batch.next_sentence_labels):
            digest.update(array.tobytes())
    return digest.hexdigest()


def _select_longest_examples(examples: ExampleBatch, count: int) -> ExampleBatch:
    longest_indices = np.argsort(-examples.lengths, kind="stable")[:count]
    example_mask = np.isin(np.arange(len(examples.lengths)), longest_indices)
    token_mask = np.repeat(example_mask, examples.lengths)
    return ExampleBatch(
        input_ids=examples.input_ids[token_mask],
        token_type_ids=examples.token_type_ids[token_mask],
        labels=examples.labels[token_mask],
        lengths=examples.lengths[example_mask],
        next_sentence_labels=examples.next_sentence_labels[example_mask],
    )
