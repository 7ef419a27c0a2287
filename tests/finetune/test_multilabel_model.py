"""A multi-label model gives the same results in fine-tuning, `predict`, `evaluate`, `load` and transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.finetune.results import evaluate_task_model
from bertmill.runs.run import read_results
from bertmill.tasks.base import Example
from bertmill.tasks.multilabel import MultilabelTask
from support.task_data import read_json_lines, write_json_lines


@pytest.fixture(scope="module")
def output_directory(make_finetuning_pipeline):
    return make_finetuning_pipeline("multilabel").finetune()


@pytest.fixture(scope="module")
def dev_rows(output_directory):
    return read_json_lines((output_directory / "dev_predictions.jsonl").read_text("utf-8"))


def test_probabilities_match_transformers_pipeline(output_directory, dev_rows):
    classifier = transformers.pipeline("text-classification", str(output_directory / "model"), top_k=None, device="cpu")
    for row, scores in zip(dev_rows, classifier([row["text"] for row in dev_rows]), strict=True):
        assert {score["label"]: score["score"] for score in scores} == pytest.approx(row["probabilities"], abs=1e-5)
        assert {score["label"] for score in scores if score["score"] > 0.5} == set(row["prediction"])


@torch.no_grad()
def test_loss_matches_transformers(output_directory, dev_rows):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(output_directory / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(output_directory / "model")
    task = MultilabelTask(list(model.config.id2label.values()), logit_offset=-2.0)
    examples = [Example(1, row["text"], label=row["label"]) for row in dev_rows]
    targets = torch.from_numpy(np.concatenate([task.build_targets(example, [], Counter())[0] for example in examples]))
    encoding = tokenizer([row["text"] for row in dev_rows], padding=True, return_tensors="pt")
    expected = model(**encoding, labels=targets.float())
    loss = task.compute_loss(expected.logits - task.logit_offset, targets, batch=None)
    assert loss.item() / len(targets) == pytest.approx(expected.loss.item(), rel=1e-5)


def test_load_and_predict_reproduce_dev_predictions(output_directory, dev_rows, tmp_path):
    model = bertmill.load(output_directory)
    probabilities = model([dev_rows[0]["text"]])[0].sigmoid().tolist()
    assert dict(zip(model.labels, probabilities, strict=True)) == pytest.approx(dev_rows[0]["probabilities"], abs=1e-5)

    input_path = write_json_lines(tmp_path / "input.jsonl", [{"text": row["text"]} for row in dev_rows])
    output_path = tmp_path / "output.jsonl"
    paths = [f"predict.input={input_path}", f"predict.output={output_path}"]
    main(["predict", f"model.pretrained={output_directory}", *paths, "train.precision=fp32"])
    rows = read_json_lines(output_path.read_text("utf-8"))
    assert [row["prediction"] for row in rows] == [row["prediction"] for row in dev_rows]


def test_evaluate_reproduces_dev_scores_and_skips_unlabeled_test(output_directory, get_task_overrides, tmp_path):
    test_path = write_json_lines(tmp_path / "test.jsonl", [{"text": "the river"}])
    config = load_configs([*get_task_overrides("multilabel"), f"task.test={test_path}"])[0]
    expected = {f"dev/{name}": score for name, score in read_results(output_directory)["metrics"].items()}
    assert evaluate_task_model(config, output_directory / "model") == pytest.approx(expected)
