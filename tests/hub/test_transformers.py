import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertmill
from bertmill.cli.main import main
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.hub.download import resolve_pretrained_directory
from bertmill.objectives.base import ObjectiveBatch
from bertmill.pretrain.model_builders import load_final_model, load_pretrained_model
from bertmill.runtime.errors import UserError
from support.commands import load_final_weights
from support.hf_reference import assert_loss_and_gradients_match, to_padded_batch

TEXT = "The Miller's CAFÉ grinds 山水 がっ unbreakable grain."


@pytest.fixture
def export_copy(trained_pipeline, tmp_path):
    return shutil.copytree(trained_pipeline.export(), tmp_path / "copy")


@pytest.mark.parametrize(
    "overrides", [[], ["vocab.lowercase=false", "model.positions=sinusoidal"], ["objective=mlm"]], ids=str
)
def test_export_has_same_token_ids_and_logits_in_transformers(make_pipeline, overrides):
    pipeline = make_pipeline(*overrides)
    export_directory = pipeline.export()
    dataset = pipeline.data.build_dataset()
    has_nsp = pipeline.config.objective.uses_sentence_pairs
    auto_class = transformers.AutoModelForPreTraining if has_nsp else transformers.AutoModelForMaskedLM
    hf_model, loading_info = auto_class.from_pretrained(export_directory, output_loading_info=True)
    assert not any(loading_info.values())

    vocabulary = dataset.vocabulary
    segment = [*vocabulary.cached_tokenizer.encode([TEXT]).tokens.tolist(), vocabulary.sep_token_id]
    encoding = transformers.AutoTokenizer.from_pretrained(export_directory)(TEXT, TEXT)
    assert encoding["input_ids"] == [vocabulary.cls_token_id, *segment, *segment]
    assert encoding["token_type_ids"] == [0] * (len(segment) + 1) + [1] * len(segment)

    stream, example_indices = dataset.get_validation_batch()
    examples = stream.collate_examples(example_indices)
    hf_inputs = to_padded_batch(examples)
    labels = hf_inputs.pop("labels")
    del hf_inputs["next_sentence_label"]
    expected = hf_model(**hf_inputs)
    model = load_final_model(pipeline.run)
    inputs = ObjectiveBatch.from_examples(examples).inputs
    torch.testing.assert_close(model.compute_logits(inputs), expected[0][labels >= 0])
    assert hasattr(model, "nsp") == has_nsp
    if has_nsp:
        torch.testing.assert_close(model.compute_nsp_logits(inputs), expected[1])


def test_fill_mask_matches_transformers_pipeline(trained_pipeline, capsys):
    fill_mask = transformers.pipeline("fill-mask", model=str(trained_pipeline.export()))
    text = "Doc 3 line 0 to in river stone mill [MASK] grain flour miller turns."
    main(["predict", f"model.pretrained={trained_pipeline.export()}", f"predict.text={text}"])
    top_predictions = list(json.loads(capsys.readouterr().out)["probabilities"][0].items())[:3]
    expected = {candidate["token_str"]: candidate["score"] for candidate in fill_mask(text, top_k=3)}
    assert dict(top_predictions) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert top_predictions[0][0] == "wheel"


def test_model_card_has_metrics_and_no_paths(trained_pipeline):
    card = (trained_pipeline.export() / "README.md").read_text()
    last_row = trained_pipeline.run.read_metrics()[-1]
    assert f"| val/mlm_loss | {round(last_row['val/mlm_loss'], 4):g} |" in card
    assert f"| val/nsp_targets | {last_row['val/nsp_targets']} |" in card
    assert "mixed.jsonl" not in card
    assert trained_pipeline.config.workdir not in card


@pytest.mark.parametrize("objective", ["mlm_nsp", "mlm"])
def test_evaluate_reproduces_final_validation_metrics(make_pipeline, make_continued_pipeline, objective):
    pipeline = make_pipeline(f"objective={objective}")
    metrics = make_continued_pipeline(f"model.pretrained={pipeline.export()}").evaluate()
    expected = {key: value for key, value in pipeline.run.read_metrics()[-1].items() if key.startswith("val/")}
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert metrics["mlm_targets"] > 0


def test_continued_pretraining_starts_from_exported_weights(trained_pipeline, make_continued_pipeline):
    pipeline = make_continued_pipeline(f"model.pretrained={trained_pipeline.export()}", "optim.lr=0")
    pipeline.pretrain()
    torch.testing.assert_close(load_final_weights(pipeline.run), load_final_weights(trained_pipeline.run))
    assert Vocabulary.load(pipeline.export()).tokens == trained_pipeline.data.build_dataset().vocabulary.tokens


def test_headless_model_loads_but_cannot_be_evaluated(export_copy, make_continued_pipeline):
    weights = load_file(export_copy / "model.safetensors")
    encoder_weights = {key.removeprefix("bert."): tensor for key, tensor in weights.items() if key.startswith("bert.")}
    (export_copy / "model.safetensors").unlink()
    torch.save(encoder_weights, export_copy / "pytorch_model.bin")
    pipeline = make_continued_pipeline(f"model.pretrained={export_copy}")
    _, missing_heads = load_pretrained_model(pipeline.config, export_copy)
    assert missing_heads == {"mlm", "nsp"}
    with pytest.raises(UserError, match="MLM head"):
        pipeline.evaluate()


class CreatesDirectoryWhenUnpickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickled_weights_cannot_run_code(export_copy, make_continued_pipeline):
    (export_copy / "model.safetensors").unlink()
    torch.save({"weight": CreatesDirectoryWhenUnpickled(export_copy / "created")}, export_copy / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than tensors"):
        make_continued_pipeline(f"model.pretrained={export_copy}").evaluate()
    assert not (export_copy / "created").exists()


@pytest.mark.parametrize(
    ("key", "value"), [("model_type", "albert"), ("hidden_act", "relu"), ("max_position_embeddings", 16)]
)
def test_unsupported_model_is_rejected_before_any_work(export_copy, make_continued_pipeline, tmp_path, key, value):
    config_path = export_copy / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {key: value}))
    with pytest.raises(UserError, match=str(value)):
        make_continued_pipeline(f"model.pretrained={export_copy}").pretrain()
    assert not (tmp_path / "work").exists()


def test_published_bert_validates_examples_and_gradients(make_continued_pipeline, real_data):
    """An independently trained model checks the labels, token types and masks. Its weights then check the gradients."""
    pipeline = make_continued_pipeline(
        "model.pretrained=google-bert/bert-base-uncased",
        f"corpus.path={real_data}/corpora/en-wikipedia/wiki_0[0-3].gz",
        "corpus.validation_share=0.4",
        "examples.seq_len=128",
        "train.eval_examples=128",
    )
    metrics = pipeline.evaluate()
    assert metrics["val/nsp_accuracy"] >= 0.93
    assert 0.58 <= metrics["val/mlm_accuracy"] <= 0.66

    directory = resolve_pretrained_directory(pipeline.config)
    model, _ = load_pretrained_model(pipeline.config, directory)
    # In fp32, the rounding error of torch's softmax over this vocabulary would exceed the tolerance.
    hf_model = transformers.BertForPreTraining.from_pretrained(directory).double()
    stream, example_indices = pipeline.data.build_dataset().get_train_batch(1)
    assert_loss_and_gradients_match(model.eval(), hf_model, stream, example_indices[:4])


@pytest.mark.parametrize("value", ["contrastive", {"name": "mlm"}])
def test_load_ignores_unrelated_objective_key_of_third_party_config(export_copy, value):
    expected = bertmill.load(export_copy)(["the old mill"])
    config_path = export_copy / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"objective": value}))
    torch.testing.assert_close(bertmill.load(export_copy)(["the old mill"]), expected)
