"""Checks that apply to several encoder architectures."""

import numpy as np
import torch

from bertmill.config.loading import load_configs
from bertmill.models.attention import compute_self_attention
from bertmill.models.config import EncoderConfig
from bertmill.models.packing import pack_sequences
from bertmill.objectives.base import build_objective
from bertmill.pretrain.model_builders import build_model


def count_preset_parameters(preset_name, vocab_size):
    """Return the parameter count of a `model=` preset, with the heads of its default objective."""
    [config] = load_configs([f"model={preset_name}"])
    with torch.device("meta"):
        model = build_objective(EncoderConfig.from_model_config(config.model, vocab_size), config.objective)
    return model.count_parameters()


def assert_examples_are_independent(encoder, lengths, seed):
    """Check that each example gets the same outputs in a packed batch as alone."""
    generator = np.random.default_rng(seed)
    input_ids = generator.integers(encoder.config.vocab_size, size=lengths.sum())
    output_mask = generator.random(lengths.sum()) < 0.3
    packed_output = encoder(pack_sequences(input_ids, input_ids % 2, lengths, output_mask))
    outputs = [
        encoder(pack_sequences(ids, ids % 2, np.array([len(ids)]), ids >= 0))
        for ids in np.split(input_ids, np.cumsum(lengths)[:-1])
    ]
    expected_hidden_states = torch.cat([output.hidden_states for output in outputs])[output_mask]
    torch.testing.assert_close(packed_output.hidden_states, expected_hidden_states)
    torch.testing.assert_close(packed_output.pooled_output, torch.cat([output.pooled_output for output in outputs]))


def find_attended_offsets(pipeline, architecture_module, monkeypatch):
    """Return the relative position that each head of each layer of a new model attends to most. The head size is 64."""
    offsets = []

    def record_offsets(qkv, *arguments):
        query, key, _ = qkv.unbind(1)
        weights = (torch.einsum("qhd,khd->hqk", query, key) / 8).softmax(-1)
        offsets.append([max(range(-9, 10), key=lambda offset: head.diagonal(offset).mean()) for head in weights])
        return compute_self_attention(qkv, *arguments)

    monkeypatch.setattr(architecture_module, "compute_self_attention", record_offsets)
    model = build_model(pipeline.config, pipeline.data.build_dataset())
    model.encoder(pack_sequences(np.arange(64) + 50, np.zeros(64, int), np.array([64]), np.ones(64, bool)))
    return offsets
