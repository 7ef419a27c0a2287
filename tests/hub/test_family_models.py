"""RoBERTa, XLM-R and DistilBERT compute what transformers computes, with every head."""

import json

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from bertmill.config.schema import ObjectiveConfig
from bertmill.hub.family import get_model_family, read_encoder_config
from bertmill.hub.serialization import convert_to_hf_weights, load_pretrained
from bertmill.models import bert, heads
from bertmill.models.config import BertConfig, EncoderConfig
from bertmill.models.heads import TaskModel
from bertmill.models.packing import pack_sequences
from bertmill.models.static_shapes import pad_to_capacity
from bertmill.objectives.base import build_objective
from bertmill.runtime.errors import UserError
from support.hf_families import MAX_LENGTH, MODEL_TYPES, save_hf_model
from support.hf_models import write_files

HEAD_TYPES = ["MaskedLM", "SequenceClassification", "TokenClassification", "QuestionAnswering"]
LENGTHS = np.array([MAX_LENGTH, 3, 17])
FIRST_REGULAR_TOKEN_ID = 5


def load_model(directory, head_type, dropout=0):
    config = read_encoder_config(directory, dropout)
    if head_type == "MaskedLM":
        model = build_objective(config, ObjectiveConfig(name="mlm"))
    else:
        model = TaskModel(config, num_labels=2, is_pooled=head_type == "SequenceClassification")
    assert not load_pretrained(model, directory, head_type)
    return model


def sample_batch(vocab_size):
    input_ids = np.random.default_rng(0).integers(FIRST_REGULAR_TOKEN_ID, vocab_size, LENGTHS.sum())
    # These families ignore the token types.
    return pack_sequences(input_ids, input_ids % 2, LENGTHS, np.ones(len(input_ids), bool))


def compute_hf_logits(hf_model, batch):
    """Return the logits of `hf_model` for each example of `batch`, or for each token."""
    sequences = batch.input_ids[: LENGTHS.sum()].split(LENGTHS.tolist())
    input_ids = pad_sequence(sequences, batch_first=True, padding_value=hf_model.config.pad_token_id)
    attention_mask = input_ids != hf_model.config.pad_token_id
    output = hf_model(input_ids=input_ids, attention_mask=attention_mask)
    logits = output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], dim=-1)
    return logits if logits.ndim == 2 else logits[attention_mask]


def assert_logits_and_gradients_match(model, hf_model, head_type, is_static=False):
    batch = sample_batch(model.encoder.config.vocab_size)
    expected = compute_hf_logits(hf_model, batch)
    logits = model.compute_logits(pad_to_capacity(batch) if is_static else batch)[: len(expected)]
    torch.testing.assert_close(logits, expected)

    hf_model.zero_grad()
    model.zero_grad()
    output_gradient = torch.randn_like(expected) / expected.numel() ** 0.5
    torch.autograd.backward([logits, expected], [output_gradient, output_gradient])
    native_gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    gradients = convert_to_hf_weights(native_gradients, model.encoder.config, head_type)
    # transformers lists a tied parameter under either of its names.
    normalize_key = get_model_family(model.encoder.config).normalize_hf_key
    expected_gradients = {normalize_key(name): parameter.grad for name, parameter in hf_model.named_parameters()}
    torch.testing.assert_close(gradients, expected_gradients)


@pytest.mark.parametrize("head_type", HEAD_TYPES)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_and_gradients_match_transformers(tmp_path, model_type, head_type):
    hf_model = save_hf_model(tmp_path, model_type, head_type)
    model = load_model(tmp_path, head_type)
    assert model.encoder.config.max_positions == MAX_LENGTH
    for is_static in (False, True):
        assert_logits_and_gradients_match(model, hf_model, head_type, is_static)


@pytest.mark.parametrize("options", [{"type_vocab_size": 2}, {"pad_token_id": 0}], ids=str)
def test_roberta_follows_token_type_count_and_position_offset(tmp_path, options):
    hf_model = save_hf_model(tmp_path, "roberta", **options)
    assert_logits_and_gradients_match(load_model(tmp_path, "MaskedLM"), hf_model, "MaskedLM")


def test_distilbert_keeps_sinusoidal_positions_fixed(tmp_path):
    hf_model = save_hf_model(tmp_path, "distilbert", sinusoidal_pos_embds=True)
    model = load_model(tmp_path, "MaskedLM")
    batch = sample_batch(hf_model.config.vocab_size)
    torch.testing.assert_close(model.compute_logits(batch), compute_hf_logits(hf_model, batch))
    assert not model.encoder.embeddings.positions.requires_grad


@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
def test_dropout_is_applied_to_same_tensors_as_in_transformers(tmp_path, monkeypatch, model_type):
    head_type = "SequenceClassification"
    hf_model = save_hf_model(tmp_path, model_type, head_type)
    model = load_model(tmp_path, head_type, dropout=0.1)
    # Halving stands in for dropout, which is random. Attention dropout is disabled on both sides.
    compute_attention = bert.compute_self_attention
    monkeypatch.setattr(
        bert, "compute_self_attention", lambda qkv, batch, _, *arguments: compute_attention(qkv, batch, 0, *arguments)
    )
    monkeypatch.setattr(bert, "apply_dropout", lambda values, _: values / 2)
    monkeypatch.setattr(heads, "apply_dropout", lambda values, _: values / 2)
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, values: values / 2)
    assert_logits_and_gradients_match(model.train(), hf_model, head_type)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_headless_checkpoint_loads_with_random_heads(tmp_path, model_type):
    hf_model = save_hf_model(tmp_path, model_type)
    transformers.AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "base")
    model = TaskModel(read_encoder_config(tmp_path / "base", dropout=0), num_labels=2, is_pooled=True)
    assert load_pretrained(model, tmp_path / "base") == {"pooler", "head"}
    assert torch.equal(model.encoder.get_input_embeddings().weight, hf_model.get_input_embeddings().weight)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_stored_config_restores_family(tmp_path, model_type):
    save_hf_model(tmp_path, model_type)
    config = read_encoder_config(tmp_path, dropout=0.1)
    restored_config = EncoderConfig.from_dict(json.loads(json.dumps(config.to_dict())))
    assert restored_config == config
    assert restored_config.model_type == model_type


def test_stored_bert_config_has_no_key_of_other_families():
    stored = BertConfig(vocab_size=9, layers=1, hidden_size=8, heads=2, feed_forward_size=8).to_dict()
    assert not stored.keys() & {"model_type", "position_offset", "token_type_count"}


@pytest.mark.parametrize(
    ("model_type", "hf_config", "message"),
    [
        ("roberta", {"pad_token_id": None}, "a pad_token_id from 0 to 64, got None"),
        ("roberta", {"type_vocab_size": 0}, "positive integer for type_vocab_size, got 0"),
        ("roberta", {"is_decoder": True}, "is_decoder=False"),
        ("distilbert", {"activation": "relu"}, "activation=gelu, got relu"),
        ("distilbert", {"n_heads": 3}, "a dim that is a multiple of n_heads=3, got 16"),
    ],
)
def test_unsupported_config_is_rejected(tmp_path, model_type, hf_config, message):
    save_hf_model(tmp_path, model_type)
    write_files(tmp_path, {"config.json": hf_config})
    with pytest.raises(UserError, match=message):
        read_encoder_config(tmp_path, dropout=0)
