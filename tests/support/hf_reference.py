"""Compares bertmill's models with the reference implementations in transformers."""

from inspect import signature

import torch
from torch.nn.utils.rnn import pad_sequence

from bertmill.hub.serialization import convert_to_hf_weights
from bertmill.objectives.base import ObjectiveBatch


def to_padded_batch(examples):
    """Return the keyword arguments of a transformers model for an ExampleBatch."""
    rows = list(examples.iter_examples())

    def pad_column(name, padding_value):
        return pad_sequence([torch.tensor(row[name]) for row in rows], batch_first=True, padding_value=padding_value)

    return {
        "input_ids": pad_column("input_ids", 0),
        "token_type_ids": pad_column("token_type_ids", 0),
        "attention_mask": (pad_column("input_ids", -1) >= 0).long(),
        "labels": pad_column("labels", -100),
        "next_sentence_label": torch.tensor([row["next_sentence_label"] for row in rows]),
    }


def assert_loss_and_gradients_match(model, hf_model, stream, example_indices, is_static=False):
    examples = stream.collate_examples(example_indices)
    target_counts = model.count_targets(stream.count_targets(example_indices))
    batch = ObjectiveBatch.from_examples(examples)
    summed_losses = model(batch.pad_to_capacity() if is_static else batch)
    loss = sum(summed_loss / max(target_counts[target], 1) for target, summed_loss in summed_losses.items())
    hf_parameters = signature(hf_model.forward).parameters
    hf_inputs = {name: value for name, value in to_padded_batch(examples).items() if name in hf_parameters}
    expected_loss = hf_model(**hf_inputs).loss
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0, check_dtype=False)

    (loss + expected_loss).backward()
    native_gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    gradients = convert_to_hf_weights(native_gradients, model.encoder.config, model.head_type)
    expected_gradients = {name: parameter.grad for name, parameter in hf_model.named_parameters()}
    assert gradients.keys() == expected_gradients.keys()
    # The gradient of a key bias is zero by symmetry, so its relative error is only rounding noise.
    relative_errors = {
        name: ((gradients[name] - expected).norm() / expected.norm()).item()
        for name, expected in expected_gradients.items()
        if "key.bias" not in name
    }
    assert all(error < 1e-4 for error in relative_errors.values()), relative_errors
