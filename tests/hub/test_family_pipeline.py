"""RoBERTa, XLM-R and DistilBERT go through every command, and their exports load in transformers."""

import json
from collections import Counter

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.hub.download import resolve_model_path
from bertmill.hub.family import get_model_family, read_encoder_config
from bertmill.hub.serialization import convert_to_hf_weights, save_pretrained
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.errors import UserError
from bertmill.tasks.features import collate_features, select_all_outputs
from support.commands import assert_graphed_run_matches_eager_mode
from support.hf_families import MODEL_TYPES, save_hf_model
from support.task_data import TASK_GENERATORS, write_json_lines

TEXT = "the old mill turns"
SHORT_RUN = ("train.steps=2", "train.eval_examples=8")


@pytest.fixture(scope="module", params=MODEL_TYPES)
def model_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("families") / request.param
    save_hf_model(directory, request.param)
    return directory


def assert_export_matches_transformers(directory, model_type, head_type):
    auto_class = getattr(transformers, f"AutoModelFor{head_type}")
    hf_model, loading_info = auto_class.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values()), loading_info
    assert hf_model.config.model_type == model_type
    assert hf_model.config.architectures == [type(hf_model).__name__]
    output = hf_model(**transformers.AutoTokenizer.from_pretrained(directory)(TEXT, return_tensors="pt"))
    expected = output.logits if "logits" in output else torch.stack([output.start_logits, output.end_logits], dim=-1)
    torch.testing.assert_close(bertmill.load(directory)([TEXT])[0], expected[0])


def test_default_objective_continues_pretraining_with_mlm(model_directory, make_continued_pipeline, capsys):
    overrides = (f"model.pretrained={model_directory}", *SHORT_RUN)
    pipeline = make_continued_pipeline(*overrides)
    export_directory = pipeline.run_all()
    assert pipeline.run.config.objective.name == "mlm"
    assert_export_matches_transformers(export_directory, model_directory.name, "MaskedLM")
    assert read_encoder_config(export_directory, dropout=0) == read_encoder_config(model_directory, dropout=0)
    assert not torch.equal(*(bertmill.load(path)([TEXT])[0] for path in (export_directory, model_directory)))
    assert make_continued_pipeline(*overrides).run_all() == export_directory

    metrics = make_continued_pipeline(f"model.pretrained={export_directory}", *SHORT_RUN).evaluate()
    assert metrics["val/mlm_loss"] == pytest.approx(pipeline.run.read_metrics()[-1]["val/mlm_loss"], rel=1e-5)

    fill_mask = transformers.pipeline("fill-mask", model=str(export_directory))
    text = f"the {fill_mask.tokenizer.mask_token} mill"
    capsys.readouterr()
    main(["predict", f"model.pretrained={export_directory}", f"predict.text={text}"])
    probabilities = json.loads(capsys.readouterr().out)["probabilities"][0]
    assert max(probabilities.values()) == pytest.approx(fill_mask(text)[0]["score"], abs=1e-5)


def test_bert_keeps_default_objective(trained_pipeline, make_continued_pipeline):
    assert make_continued_pipeline(f"model.pretrained={trained_pipeline.export()}").config.objective.name == "mlm_nsp"


def test_next_sentence_prediction_is_rejected(model_directory):
    with pytest.raises((UserError, SystemExit), match="NSP"):
        main(
            [
                "predict",
                f"model.pretrained={model_directory}",
                "predict.text=a",
                "predict.text_pair=b",
                "predict.mode=pair",
            ]
        )


@pytest.mark.parametrize(
    ("task_name", "head_type"),
    [
        ("classify", "SequenceClassification"),
        ("multilabel", "SequenceClassification"),
        ("tag", "TokenClassification"),
        ("qa", "QuestionAnswering"),
    ],
)
def test_finetuned_model_loads_in_transformers(model_directory, tmp_path, task_name, head_type):
    if task_name == "multilabel":
        rows = [
            {"text": row["text"], "labels": ["a", "b", "c"][index % 3 :][:2]}
            for index, row in enumerate(TASK_GENERATORS["classify"](20))
        ]
    else:
        rows = TASK_GENERATORS[task_name](20)
    [config] = load_configs(
        [
            f"model.pretrained={model_directory}",
            f"task={task_name}",
            f"task.train={write_json_lines(tmp_path / 'train.jsonl', rows)}",
            f"workdir={tmp_path}",
            *["task.epochs=1", "train.precision=fp32", "wandb.mode=disabled"],
        ]
    )
    assert_export_matches_transformers(Pipeline(config).finetune() / "model", model_directory.name, head_type)


@pytest.mark.parametrize("model_type", ["roberta", "distilbert"])
def test_graphed_pretraining_matches_eager_mode(model_type, tmp_path, make_continued_pipeline, replayed_graphs, capsys):
    save_hf_model(tmp_path / "model", model_type)
    overrides = [f"model.pretrained={tmp_path / 'model'}", "model.dropout=0", "train.steps=6", "train.eval_examples=8"]
    assert_graphed_run_matches_eager_mode(make_continued_pipeline, overrides, replayed_graphs, capsys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"]
)
def test_published_model_matches_transformers(name, tmp_path):
    texts = ["The miller's café grinds 42 sacks.", "Rivers turn 水车."]
    loaded = bertmill.load(name)
    model = loaded.network.requires_grad_(True)
    directory = resolve_model_path("model.pretrained", name, weights=True)
    hf_model = transformers.AutoModelForMaskedLM.from_pretrained(directory)
    hf_inputs = transformers.AutoTokenizer.from_pretrained(directory)(texts, padding=True, return_tensors="pt")
    is_token = hf_inputs["attention_mask"].bool()
    input_ids = hf_inputs["input_ids"][is_token]

    features = loaded.input_builder.encode_truncated(texts, [None, None], Counter())
    batch = collate_features(list(map(select_all_outputs, features)))
    assert batch.input_ids[: len(input_ids)].tolist() == input_ids.tolist()

    logits = model.compute_logits(batch)
    expected_logits = hf_model(**hf_inputs).logits[is_token]
    logit_error = (logits - expected_logits).abs().max().item()
    # The labels are shifted, because the loss of the visible tokens is almost zero.
    for values in (logits, expected_logits):
        cross_entropy(values.double(), input_ids.roll(1)).backward()
    config = model.encoder.config
    gradients = convert_to_hf_weights({key: value.grad for key, value in model.named_parameters()}, config, "MaskedLM")
    normalize_key = get_model_family(config).normalize_hf_key
    # The gradient of a key bias is zero by symmetry, so its relative error is only rounding noise.
    gradient_error = max(
        ((gradients[normalize_key(key)] - parameter.grad).norm() / parameter.grad.norm()).item()
        for key, parameter in hf_model.named_parameters()
        if not key.endswith(("key.bias", "k_lin.bias"))
    )
    print(f"{name}: logits differ by {logit_error:.1e}, and gradients by {gradient_error:.1e} of their norm.")
    assert logit_error < 1e-3
    assert gradient_error < 1e-3

    del gradients, hf_model
    tokenizer = loaded.input_builder.vocabulary.tokenizer
    options = {"model_card": "", "extra_config": {}, "model_max_length": config.max_positions}
    save_pretrained(tmp_path / "export", model.state_dict(), config, "MaskedLM", tokenizer, **options)
    hf_model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(
        tmp_path / "export", output_loading_info=True
    )
    assert not any(loading_info.values()), loading_info
    hf_inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(
        texts, padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(hf_model(**hf_inputs).logits[is_token], expected_logits)
