import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.hub.download import resolve_pretrained_directory
from bertmill.models import modernbert
from bertmill.pipeline.pipeline import Pipeline
from bertmill.pretrain.model_builders import load_final_model
from bertmill.runs.run import read_results
from bertmill.runtime.errors import UserError
from support.commands import TINY_OVERRIDES
from support.hf_reference import assert_loss_and_gradients_match
from support.model_checks import count_preset_parameters, find_attended_offsets
from support.task_data import TASK_GENERATORS, write_json_lines

MODERNBERT_OVERRIDES = ["model=modern_mini", "model.window=3"]
TEXTS = ["The miller turns the stone, and the river turns the wheel of the mill.", "山水 grain"]
TRANSFORMERS_4_DIRECTORY = Path(sys.prefix, "transformers4")
PRINT_LOGITS_SCRIPT = """
import sys, transformers
inputs = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
print(transformers.AutoModelForMaskedLM.from_pretrained(sys.argv[1])(**inputs).logits[0].tolist())
"""


@pytest.fixture(scope="module")
def export_directory(corpus, tmp_path_factory):
    paths = [f"corpus.path={corpus}", f"workdir={tmp_path_factory.mktemp('modernbert')}"]
    [config] = load_configs([*TINY_OVERRIDES, *MODERNBERT_OVERRIDES, *paths, "train.steps=100", "optim.lr=1e-2"])
    return Pipeline(config).run_all()


def assert_logits_match_transformers(directory, head_type="MaskedLM", texts=TEXTS, **tolerances):
    auto_class = getattr(transformers, f"AutoModelFor{head_type}")
    hf_model, loading_info = auto_class.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    for text, logits in zip(texts, bertmill.load(directory)(texts), strict=True):
        outputs = hf_model(**tokenizer(text, return_tensors="pt"))
        expected = torch.stack(outputs[:2], -1) if head_type == "QuestionAnswering" else outputs.logits
        torch.testing.assert_close(logits, expected[0], **tolerances)


def save_hf_model(directory, tokenizer_directory, architecture="ModernBertForSequenceClassification", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 24}
    token_ids = {f"{name}_token_id": 0 for name in ("pad", "cls", "sep", "bos", "eos")}
    config = transformers.ModernBertConfig(vocab_size=400, initializer_range=0.3, **sizes, **token_ids, **settings)
    getattr(transformers, architecture)(config).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(tokenizer_directory).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("layer_count", [2, 4], ids=["local last layer", "global last layer"])
def test_modernbert_loss_and_gradients_match_transformers(make_pipeline, layer_count):
    pipeline = make_pipeline(*MODERNBERT_OVERRIDES, f"model.layers={layer_count}", "optim.lr=1e-2")
    hf_model = transformers.ModernBertForMaskedLM.from_pretrained(pipeline.export())
    stream, example_indices = pipeline.data.build_dataset().get_train_batch(3)
    for is_static in (False, True):
        hf_model.zero_grad()
        assert_loss_and_gradients_match(load_final_model(pipeline.run), hf_model, stream, example_indices, is_static)


def test_export_has_same_logits_in_transformers_4_and_5(export_directory):
    assert_logits_match_transformers(export_directory)
    if not TRANSFORMERS_4_DIRECTORY.exists():
        pytest.skip("transformers 5 agrees; `make test` also installs version 4")
    command = [sys.executable, "-c", PRINT_LOGITS_SCRIPT, export_directory, TEXTS[0]]
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4_DIRECTORY)}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    torch.testing.assert_close(torch.tensor(json.loads(process.stdout)), bertmill.load(export_directory)(TEXTS)[0])


@pytest.mark.parametrize(
    ("task_name", "head_type"),
    [("classify", "SequenceClassification"), ("tag", "TokenClassification"), ("qa", "QuestionAnswering")],
)
def test_task_model_learns_and_loads_in_transformers(export_directory, tmp_path, task_name, head_type):
    train_path = write_json_lines(tmp_path / "train.jsonl", TASK_GENERATORS[task_name](320, 0))
    overrides = [f"task={task_name}", f"task.train={train_path}", f"model.pretrained={export_directory.parent}"]
    overrides += ["task.lr=5e-3", "task.batch_size=8", "task.epochs=5", "task.dropout=0"]
    [config] = load_configs([*overrides, f"workdir={tmp_path}", "wandb.mode=disabled"])
    output_directory = Pipeline(config).finetune()
    assert read_results(output_directory)["metrics"]["f1"] > 0.7
    assert_logits_match_transformers(output_directory / "model", head_type, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_load_applies_settings_of_transformers_config(export_directory, tmp_path, pooling):
    directory = save_hf_model(
        tmp_path,
        export_directory,
        classifier_pooling=pooling,
        local_attention=4,
        rope_parameters={"full_attention": {"rope_theta": 50.0}, "sliding_attention": {"rope_theta": 7.0}},
        layer_types=["full_attention", "sliding_attention", "full_attention"],
    )
    assert_logits_match_transformers(directory, "SequenceClassification")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mlp_bias": True}, "mlp_bias"),
        ({"layer_types": ["sliding_attention", "full_attention", "full_attention"]}, "even intervals"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rescaled"),
    ],
)
def test_load_rejects_unsupported_architecture(export_directory, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        bertmill.load(save_hf_model(tmp_path, export_directory, **settings))


def test_headless_modernbert_continues_pretraining_only_without_nsp(
    export_directory, make_continued_pipeline, tmp_path
):
    source = f"model.pretrained={save_hf_model(tmp_path / 'headless', export_directory, 'ModernBertModel')}"
    assert make_continued_pipeline(source).config.objective.name == "mlm"
    with pytest.raises(UserError, match="Set objective=mlm"):
        load_configs([*MODERNBERT_OVERRIDES, "objective=mlm_nsp"])
    assert_logits_match_transformers(make_continued_pipeline(source, "objective=mlm").export())


@pytest.mark.parametrize(("size", "expected_count"), [("base", 149_655_232), ("large", 395_881_664)])
def test_modernbert_parameter_count_matches_published_model(size, expected_count):
    assert count_preset_parameters(f"modern_{size}", vocab_size=50368) == expected_count


def test_modernbert_heads_initially_attend_to_neighbors(make_pipeline, monkeypatch):
    pipeline = make_pipeline("model=modern_mini", "model.hidden_size=256", "model.layers=2")
    assert find_attended_offsets(pipeline, modernbert, monkeypatch) == [[-1, 1, -2, 2]] * 2


def test_published_modernbert_loads_and_predicts(real_data, make_continued_pipeline, capsys):
    name = "answerdotai/ModernBERT-base"
    text = "The capital of France is [MASK]."
    pipeline = make_continued_pipeline(f"model.pretrained={name}", "objective=mlm")
    directory = resolve_pretrained_directory(pipeline.config)
    assert_logits_match_transformers(directory, texts=[text, " ".join(TEXTS * 4)], atol=2e-3, rtol=1e-3)
    main(["predict", f"model.pretrained={name}", f"predict.text={text}"])
    assert json.loads(capsys.readouterr().out)["prediction"] == [" Paris"]

    vocabulary = bertmill.load(name).input_builder.vocabulary
    token_ids = vocabulary.cached_tokenizer.encode(["Unbreakableness turns.\nIt grinds.\n山水"]).tokens
    assert vocabulary.tokenizer.decode(token_ids.tolist()) == " Unbreakableness turns. It grinds.山水"
    words = np.split(token_ids, np.flatnonzero(vocabulary.find_word_starts(token_ids))[1:])
    assert [vocabulary.tokenizer.decode(word.tolist()) for word in words[:3]] == [" Unbreakableness", " turns", "."]
    assert not any("\ufffd" in token for token in vocabulary.display_tokens)
    # A BERT that imports this vocabulary needs token types.
    assert vocabulary.tokenizer.encode("Mill", "Wheel").type_ids[-1] == 1
