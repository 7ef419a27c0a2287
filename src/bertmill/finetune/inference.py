"""Batched inference that is distributed over all ranks and returns its results in input order."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from bertmill.data.files.writers import Row
from bertmill.distributed.collectives import all_gather_objects
from bertmill.distributed.device import DeviceSetup
from bertmill.models.packing import PackedBatch
from bertmill.runtime.errors import UserError
from bertmill.runtime.logs import Progress
from bertmill.tasks.base import Example, Predictor, Task
from bertmill.tasks.features import InputFeatures, collate_features
from bertmill.training.batching import partition_batch
from bertmill.training.graphed_inference import GraphedInference

ForwardFunction = Callable[[PackedBatch], Tensor]

# The batch size in tokens for each device type. A CPU is fastest while the hidden states fit in its cache.
_TOKEN_BATCH_SIZE = {"cpu": 4096, "cuda": 32_768}


def group_by_example(features: Sequence[InputFeatures]) -> Iterator[list[int]]:
    """Yield, for each example, the indices of its items in `features`. A long example can have several windows."""
    for _, indices in groupby(range(len(features)), lambda index: features[index].example):
        yield list(indices)


@torch.no_grad()
def run_inference(
    model: ForwardFunction,
    features: Sequence[InputFeatures],
    is_pooled: bool,
    device_setup: DeviceSetup,
    progress_title: str | None = None,
) -> list[np.ndarray]:
    """Return the output of `model` for each item of `features`, on every rank.

    An output has the shape [1, output_size] if `is_pooled`, and otherwise [len(output_indices), output_size].
    """
    device = device_setup.device
    lengths = np.array([len(feature.input_ids) for feature in features])
    # Sorting by length lets sequences of similar length share one attention call.
    sorted_indices = np.argsort(lengths, kind="stable")
    # A GPU pads each batch to its longest sequence, so there a short sequence costs more than its length.
    min_size = 0 if device.type == "cpu" else lengths.max() // 4
    sizes = lengths[sorted_indices].clip(min_size)
    batch_slices = partition_batch(sizes, _TOKEN_BATCH_SIZE[device.type], device_setup.context)

    local_outputs = []
    progress = Progress(progress_title or "", len(batch_slices), enabled=bool(progress_title))
    with progress, device_setup.autocast():
        for batch_slice in batch_slices:
            batch_features = [features[index] for index in sorted_indices[batch_slice]]
            # ZeRO-3 needs every rank in each forward pass, so a rank with an empty batch runs a dummy one.
            batch = collate_features(batch_features or features[:1])
            batch_outputs = model(batch if isinstance(model, GraphedInference) else batch.to(device))
            if batch_features:
                row_counts = [1 if is_pooled else len(feature.output_indices) for feature in batch_features]
                local_outputs += np.split(batch_outputs.float().cpu().numpy(), np.cumsum(row_counts)[:-1])
            progress.advance()
    sorted_outputs = all_gather_objects(local_outputs)
    return [sorted_outputs[index] for index in np.argsort(sorted_indices)]


def predict_examples(
    model: ForwardFunction,
    predictor: Predictor | Task,
    examples: Sequence[Example],
    features: Sequence[InputFeatures],
    device_setup: DeviceSetup,
    progress_title: str | None = None,
) -> list[Row]:
    """Run `model` on `features`, and return the prediction that `predictor` decodes for each of `examples`."""
    outputs = run_inference(model, features, predictor.is_pooled, device_setup, progress_title)
    if not np.isfinite(np.concatenate(outputs)).all():
        raise UserError("The model's outputs are not finite (NaN or inf). If this is during training, lower task.lr.")
    predictions = []
    for example, indices in zip(examples, group_by_example(features), strict=True):
        example_features = [features[index] for index in indices]
        example_outputs = [outputs[index] for index in indices]
        predictions.append(predictor.decode_outputs(example, example_features, example_outputs))
    return predictions


def format_prediction(example: Example, prediction: Row) -> Row:
    """Return an output row with the fields that identify `example`, followed by those of `prediction`."""
    fields = {"row": example.row, "id": example.id, "text": example.text, "text_pair": example.text_pair}
    return {name: value for name, value in fields.items() if value is not None} | prediction
