import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bertmill.models.config import BertConfig, ModernBertConfig
from bertmill.models.encoder import build_encoder
from bertmill.models.packing import pack_sequences
from bertmill.models.static_shapes import pad_to_capacity

SIZES = {"vocab_size": 20, "layers": 2, "hidden_size": 8, "heads": 2, "feed_forward_size": 8, "max_positions": 70}


def sample_batch(lengths, output_fraction, seed):
    generator = np.random.default_rng(seed)
    input_ids = generator.integers(SIZES["vocab_size"], size=sum(lengths))
    output_mask = generator.random(len(input_ids)) < output_fraction
    return pack_sequences(input_ids, input_ids % 2, np.array(lengths), output_mask)


@pytest.mark.parametrize("config", [BertConfig(**SIZES), ModernBertConfig(**SIZES, window=2, pooling="mean")])
@given(st.lists(st.integers(1, 70), min_size=1, max_size=10), st.sampled_from([0, 0.3, 1]), st.integers(0, 99))
def test_padding_to_capacity_keeps_outputs(config, lengths, output_fraction, seed):
    torch.manual_seed(seed)
    encoder = build_encoder(config, with_pooled_output=True)
    batch = sample_batch(lengths, output_fraction, seed)
    with torch.no_grad():
        for output, expected in zip(encoder(pad_to_capacity(batch)), encoder(batch), strict=True):
            assert output.isfinite().all()
            torch.testing.assert_close(output[: len(expected)], expected)


@given(st.integers(1, 600), st.integers(1, 512), st.integers(0, 99))
def test_filler_sequences_cover_every_token(example_count, max_length, seed):
    lengths = np.random.default_rng(seed).integers(1, max_length + 1, example_count)
    batch = pad_to_capacity(sample_batch(lengths, 0.15, seed))
    all_lengths = batch.layout.cu_seqlens.diff()
    assert all_lengths[:example_count].tolist() == lengths.tolist()
    assert 0 <= all_lengths.min() <= all_lengths.max() <= batch.layout.max_seqlen
    assert all_lengths.sum() == len(batch.input_ids)
    assert len(batch.input_ids) - lengths.sum() < max(128, lengths.sum() / 32)
