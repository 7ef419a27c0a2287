import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.hub.serialization import convert_to_hf_weights
from bertmill.objectives.replaced_token_detection import DetectionBatch, replace_tokens
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pretrain.model_builders import load_final_model
from bertmill.training.acceleration import compile_model
from support.commands import (
    EXACT_OVERRIDES,
    TINY_OVERRIDES,
    assert_close,
    assert_graphed_run_matches_eager_mode,
    assert_identical,
)
from support.hf_reference import to_padded_batch
from support.processes import run_cli_on_ranks

RTD_OVERRIDES = [*EXACT_OVERRIDES, "objective=rtd", "train.steps=8", "train.checkpoint_every=4"]
ELECTRA_PREFIXES = {
    "bert.": "electra.",
    "cls.predictions.transform.": "generator_predictions.",
    "cls.predictions.": "generator_lm_head.",
    "discriminator.dense": "discriminator_predictions.dense",
    "discriminator.classifier": "discriminator_predictions.dense_prediction",
}
EMBEDDINGS_KEY = "electra.embeddings.word_embeddings.weight"


@pytest.fixture(scope="module")
def rtd_pipeline(corpus, tmp_path_factory):
    overrides = [*TINY_OVERRIDES, *RTD_OVERRIDES, f"corpus.path={corpus}", f"workdir={tmp_path_factory.mktemp('rtd')}"]
    pipeline = Pipeline(load_configs(overrides)[0])
    pipeline.run_all()
    return pipeline


def collate_examples(pipeline, example_indices):
    stream, _ = pipeline.data.build_dataset().get_train_batch(1)
    return stream.collate_examples(example_indices)


def convert_to_electra(model, get_tensor):
    """Return `get_tensor` of each parameter of `model`, apart from a generator's, under its key in ELECTRA."""
    tensors = {name: get_tensor(value) for name, value in model.named_parameters() if not name.startswith("generator")}
    converted = {}
    for key, tensor in convert_to_hf_weights(tensors, model.encoder.config, "").items():
        prefix = next(prefix for prefix in ELECTRA_PREFIXES if key.startswith(prefix))
        converted[key.replace(prefix, ELECTRA_PREFIXES[prefix])] = tensor
    return converted


def build_electra(model_class, model):
    config = model.encoder.config
    hf_config = transformers.ElectraConfig(
        vocab_size=config.vocab_size,
        embedding_size=config.hidden_size,
        hidden_size=config.hidden_size,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        intermediate_size=config.feed_forward_size,
        max_position_embeddings=config.max_positions,
    )
    hf_model = model_class(hf_config).eval()
    missing_keys, unexpected_keys = hf_model.load_state_dict(convert_to_electra(model, torch.detach), strict=False)
    assert set(missing_keys) <= {"generator_lm_head.weight"} and not unexpected_keys
    return hf_model


@pytest.mark.parametrize("is_static", [False, True])
def test_losses_and_gradients_match_electra(rtd_pipeline, is_static):
    """The generator's gradients are those of its own loss alone, because the discriminator detaches its embeddings."""
    model = load_final_model(rtd_pipeline.run)
    hf_generator = build_electra(transformers.ElectraForMaskedLM, model.generator)
    hf_discriminator = build_electra(transformers.ElectraForPreTraining, model)
    hf_discriminator.get_parameter(EMBEDDINGS_KEY).data += hf_generator.get_parameter(EMBEDDINGS_KEY).data
    examples = collate_examples(rtd_pipeline, range(8))
    batch = DetectionBatch.from_examples(examples)
    counts = model.count_targets(examples.count_targets())
    losses = {
        name: loss / counts[name] for name, loss in model(batch.pad_to_capacity() if is_static else batch).items()
    }

    inputs = to_padded_batch(examples)
    del inputs["next_sentence_label"]
    generator_output = hf_generator(**inputs)
    is_target = inputs["labels"] >= 0
    samples = replace_tokens(batch, generator_output.logits[is_target])[batch.target_indices >= 0]
    inputs["input_ids"] = inputs["input_ids"].masked_scatter(is_target, samples)
    inputs["labels"] = is_target & (inputs["input_ids"] != inputs["labels"])
    assert inputs["labels"].any()
    expected_losses = {"generator": generator_output.loss, "rtd": 50 * hf_discriminator(**inputs).loss}
    torch.testing.assert_close(losses, expected_losses)

    sum([*losses.values(), *expected_losses.values()]).backward()
    for native_model, hf_model in ((model.generator, hf_generator), (model, hf_discriminator)):
        gradients = convert_to_electra(native_model, lambda parameter: parameter.grad)
        assert gradients.keys() == dict(hf_model.named_parameters()).keys()
        for name, parameter in hf_model.named_parameters():
            # The gradient of a key bias is zero by symmetry.
            assert "key.bias" in name or (gradients[name] - parameter.grad).norm() < 1e-4 * parameter.grad.norm(), name


def test_replacements_follow_generator_distribution(rtd_pipeline):
    examples = collate_examples(rtd_pipeline, range(1500))
    batch = DetectionBatch.from_examples(examples)
    probabilities = torch.tensor([0.1, 0.0, 0.4, 0.3, 0.2])
    samples = replace_tokens(batch, probabilities.log().expand(len(batch.labels), -1))[batch.target_indices >= 0]
    torch.testing.assert_close(samples.bincount() / len(samples), probabilities, rtol=0, atol=0.02)
    # An example's samples do not depend on the rest of its batch.
    last_values = DetectionBatch.from_examples(collate_examples(rtd_pipeline, range(1490, 1500))).random_values
    np.testing.assert_array_equal(last_values, batch.random_values[-len(last_values) :])


def test_replacements_tolerate_rounding_and_nan(rtd_pipeline):
    batch = DetectionBatch.from_examples(collate_examples(rtd_pipeline, range(100)))
    logits = 2 * torch.randn(len(batch.labels), 30_522, generator=torch.Generator().manual_seed(0))
    changed_count = (replace_tokens(batch, logits) != replace_tokens(batch, logits.bfloat16())).sum()
    assert changed_count < 0.15 * len(batch.labels)
    assert replace_tokens(batch, logits.fill_(torch.nan)).max() < 30_522


def test_compiled_encoder_adds_generator_embeddings(rtd_pipeline, monkeypatch):
    model = load_final_model(rtd_pipeline.run)
    batch = DetectionBatch.from_examples(collate_examples(rtd_pipeline, range(8))).pad_to_capacity()
    expected_losses = model(batch)
    compile_function = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend="eager"))
    for encoder in model.list_encoders():
        compile_model(encoder.embeddings, is_static=True)
    torch.testing.assert_close(model(batch), expected_losses)


def test_discriminator_starts_at_loss_of_constant_prediction(make_pipeline):
    """From a higher loss, the first steps would collapse the hidden states."""
    pipeline = make_pipeline("objective=rtd", "train.steps=1", "optim.lr=0")
    export_directory = pipeline.run_all()
    row = pipeline.run.last_row
    assert row["val/rtd_loss"] == pytest.approx(row["val/rtd_prior_loss"], rel=0.02)
    assert "has not learned to detect replaced tokens" in (export_directory / "README.md").read_text("utf-8")


@pytest.mark.parametrize("model_name", ["bert_tiny", "modern_mini"])
def test_run_resumes_exactly_and_export_loads_in_transformers(make_pipeline, make_continued_pipeline, model_name):
    overrides = [f"model={model_name}", *RTD_OVERRIDES, "model.layers=2", "model.dropout=0.1"]
    pipeline, reference = (make_pipeline(*overrides, f"name={name}") for name in ("resumed", "reference"))
    reference.pretrain()
    pipeline.pretrain()
    shutil.rmtree(pipeline.run.final_checkpoint)
    export_directory = pipeline.run_all()
    assert_identical(pipeline.run, reference.run)

    text = "the old mill turns"
    loaded_model = bertmill.load(export_directory)
    [hidden_states], _ = loaded_model.encode([text])
    inputs = transformers.AutoTokenizer.from_pretrained(export_directory)(text, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(export_directory)(**inputs).last_hidden_state[0]
    torch.testing.assert_close(hidden_states, expected)
    trained_model = replace(loaded_model, network=load_final_model(pipeline.run).eval())
    torch.testing.assert_close(trained_model.encode([text])[0][0], expected)

    continued = make_continued_pipeline(f"model.pretrained={export_directory}", "objective=rtd", "optim.lr=0")
    torch.testing.assert_close(bertmill.load(continued.run_all()).encode([text])[0][0], expected)
    model = load_final_model(continued.run)
    torch.testing.assert_close(model.generator.encoder.layers[0].state_dict(), model.encoder.layers[0].state_dict())


def test_graphed_run_matches_eager_mode(replayed_graphs, make_pipeline, capsys):
    assert_graphed_run_matches_eager_mode(make_pipeline, RTD_OVERRIDES, replayed_graphs, capsys)


@pytest.mark.slow
def test_strategies_match_single_process(rtd_pipeline, tiny_overrides, make_pipeline):
    strategies = ["ddp", "zero1", "zero2", "zero3"]
    runs_overrides = [
        [*RTD_OVERRIDES, f"strategy={name}", f"name={name}", "train.micro_batch_size=3"] for name in strategies
    ]
    run_cli_on_ranks(2, [["run", *tiny_overrides, *overrides] for overrides in runs_overrides])
    for overrides in runs_overrides:
        assert_close(make_pipeline(*overrides).run, rtd_pipeline.run)


def test_compare_does_not_rank_rtd_against_mlm(rtd_pipeline, trained_pipeline, tmp_path, capsys):
    main(["compare", str(rtd_pipeline.run.directory), str(trained_pipeline.run.directory), f"workdir={tmp_path}"])
    assert "different objective" in " ".join(capsys.readouterr().out.split())
