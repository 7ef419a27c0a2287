"""Tiny RoBERTa and XLM-R models with their own templates: fill-mask, continued pretraining and fine-tuning."""

import pytest
import torch
import transformers

from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.predict.command import run_prediction
from support.hf_families import save_hf_model
from support.task_data import (
    generate_questions,
    generate_reviews,
    generate_tagged_sentences,
    read_json_lines,
    write_json_lines,
)
from support.tiny_tokenizers import TOKENIZER_BUILDERS


def predict_rows(model_directory, output_path, *overrides):
    [config] = load_configs([f"model.pretrained={model_directory}", f"predict.output={output_path}", *overrides])
    return read_json_lines(run_prediction(config, model_directory).read_text("utf-8"))


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta"])
def test_fill_mask_accepts_both_mask_tokens(tmp_path, monkeypatch, model_type):
    directory = tmp_path / "model"
    tokenizer = TOKENIZER_BUILDERS[model_type]()
    monkeypatch.setattr("support.hf_families.build_hf_tokenizer", lambda _: tokenizer)
    model = save_hf_model(directory, model_type)
    input_ids = tokenizer("The <mask> grinds.", return_tensors="pt")["input_ids"]
    with torch.no_grad():
        expected = model(input_ids).logits[input_ids == tokenizer.mask_token_id][0].softmax(0).topk(5)

    for index, mask_token in enumerate(["[MASK]", "<mask>"]):
        [row] = predict_rows(directory, tmp_path / f"{index}.jsonl", f"predict.text=The {mask_token} grinds.")
        [probabilities] = row["probabilities"]
        assert list(probabilities.values()) == pytest.approx(expected.values.tolist(), abs=1e-5)
        for token, token_id in zip(probabilities, expected.indices, strict=True):
            expected_text = tokenizer.decode(token_id)
            assert "\ufffd" in expected_text or token.strip() == expected_text.strip()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta"])
def test_continued_model_is_finetuned_and_predicts(make_continued_pipeline, tmp_path, model_type):
    save_hf_model(tmp_path / "base", model_type, hidden_size=32)
    overrides = [f"model.pretrained={tmp_path / 'base'}", "objective=mlm", "objective.masking=span"]
    export_directory = make_continued_pipeline(*overrides).export()
    rows_by_task = {
        "classify": [row | {"text_pair": "any second text"} for row in generate_reviews(40)],
        "tag": generate_tagged_sentences(40),
        "qa": generate_questions(40),
    }
    base_tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    for task_name, rows in rows_by_task.items():
        train_path = write_json_lines(tmp_path / f"{task_name}.jsonl", rows)
        overrides = [f"task={task_name}", f"task.train={train_path}", f"model.pretrained={export_directory}"]
        [config] = load_configs([*overrides, "task.epochs=1", f"workdir={tmp_path}", "wandb.mode=disabled"])
        model_directory = Pipeline(config).finetune() / "model"
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
        assert dict(tokenizer("A mill.", "A stone.")) == dict(base_tokenizer("A mill.", "A stone."))
        output_path = tmp_path / f"{task_name}-predictions.jsonl"
        assert len(predict_rows(model_directory, output_path, f"predict.input={train_path}")) == 40
