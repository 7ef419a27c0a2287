import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import BertForPreTraining

from bertmill.models import attention, bert
from bertmill.models.config import BertConfig
from bertmill.pretrain.model_builders import load_final_model
from support.hf_reference import assert_loss_and_gradients_match
from support.model_checks import assert_examples_are_independent, count_preset_parameters, find_attended_offsets


@pytest.mark.parametrize(
    ("kernel", "is_static"),
    [
        (attention.compute_per_sequence_attention, False),
        (attention.compute_padded_attention, False),
        (attention.compute_padded_attention, True),
    ],
)
def test_bert_loss_and_gradients_match_transformers(trained_pipeline, monkeypatch, kernel, is_static):
    monkeypatch.setattr(attention, "compute_attention", kernel)
    stream, example_indices = trained_pipeline.data.build_dataset().get_train_batch(3)
    assert len(set(stream.collate_examples(example_indices).lengths)) > 3
    hf_model = BertForPreTraining.from_pretrained(trained_pipeline.export())
    assert_loss_and_gradients_match(
        load_final_model(trained_pipeline.run), hf_model, stream, example_indices, is_static
    )


@pytest.mark.parametrize(("size", "expected_count"), [("base", 110_106_428), ("large", 336_226_108)])
def test_bert_parameter_count_matches_published_model(size, expected_count):
    assert count_preset_parameters(f"bert_{size}", vocab_size=30522) == expected_count


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(0, 99))
def test_bert_output_does_not_depend_on_other_examples(lengths, seed):
    torch.manual_seed(seed)
    config = BertConfig(vocab_size=20, layers=2, hidden_size=16, heads=2, feed_forward_size=16, max_positions=12)
    assert_examples_are_independent(bert.BertEncoder(config, with_pooled_output=True), np.array(lengths), seed)


@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
def test_bert_heads_initially_attend_to_neighbors(make_pipeline, monkeypatch, positions):
    pipeline = make_pipeline("model.hidden_size=256", "model.heads=4", f"model.positions={positions}")
    assert find_attended_offsets(pipeline, bert, monkeypatch) == [[-1, 1, -2, 2]] * 2
