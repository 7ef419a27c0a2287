"""`pipeline=adapt`: the table of the base and the adapted model."""

import json
import re
import shutil

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline.graph import list_pending_stages
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.resume import save_config_snapshot
from bertmill.runs.run import Run, read_results
from bertmill.runtime.errors import UserError
from support.corpus_data import write_corpus
from support.hf_families import build_hf_tokenizer, save_hf_model
from support.task_data import generate_reviews, write_table


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptation")
    save_hf_model(directory / "base", "distilbert")
    write_corpus(directory / "corpus.jsonl", count=40, chinese_fraction=0)
    for split_name in ("train", "test"):
        write_table(directory / f"{split_name}.csv", generate_reviews(30, split_name))
    return directory


@pytest.fixture
def overrides(input_directory, tmp_path):
    paths = {"model.pretrained": "base", "corpus.path": "corpus.jsonl", "task.train": "train.csv"}
    settings = (
        "pipeline=adapt name=adapted workers=1 wandb.mode=disabled corpus.validation_share=0.2 examples.seq_len=32 "
        "train.steps=6 train.batch_size=4 train.eval_examples=8 train.precision=fp32 optim.lr=1e-2 task.epochs=1"
    )
    return [
        *settings.split(),
        f"workdir={tmp_path}",
        *(f"{key}={input_directory / name}" for key, name in paths.items()),
    ]


def read_rows(run):
    (path,) = run.directory.glob("adaptation/*.json")
    return {row["measure"]: row for row in json.loads(path.read_text("utf-8"))["rows"]}


def compute_hf_loss(model_directory, dataset):
    model = transformers.AutoModelForMaskedLM.from_pretrained(model_directory)
    stream, example_indices = dataset.get_validation_batch()
    examples = list(stream.collate_examples(example_indices).iter_examples())
    logits = torch.cat([model(torch.tensor([example["input_ids"]])).logits[0] for example in examples])
    return cross_entropy(logits, torch.tensor([label for example in examples for label in example["labels"]])).item()


def test_table_compares_untouched_and_extended_model(overrides, input_directory, tmp_path, capsys):
    test_override = f"task.test={input_directory / 'test.csv'}"
    command = ["run", *overrides, "vocab.extend=20", "task.seeds=2", test_override]
    main(command)
    run = Run(tmp_path / "runs/adapted")
    (table_path,) = run.directory.glob("adaptation/*.md")
    table = table_path.read_text("utf-8")
    assert table in capsys.readouterr().out
    rows = read_rows(run)

    base_dataset = Pipeline(load_configs([*overrides, "name=other"])[0]).data.build_dataset()
    loss_row = rows["validation loss"]
    assert loss_row["before"] == pytest.approx(compute_hf_loss(input_directory / "base", base_dataset), rel=1e-5)
    assert loss_row["after"] == pytest.approx(compute_hf_loss(run.export_directory, base_dataset), rel=1e-5)
    assert f"{loss_row['after'] - loss_row['before']:+.4f}" in table
    assert f"from {run.read_metrics(-1)[0]['val/mlm_loss']:.4f} at step 0" in table
    assert rows["validation tokens"]["after"] < rows["validation tokens"]["before"]

    task_overrides = [override for override in overrides if override.startswith(("task.", "model.", "w"))]
    plain_config = load_configs([*task_overrides, "task.seeds=2", test_override, "train.precision=fp32"])[0]
    plain_directory = Pipeline(plain_config).finetune()
    (base_directory,) = Run(tmp_path / "runs/adapted-before").list_finetuning_directories()
    for name in ("results.json", "test_predictions.jsonl"):
        assert (base_directory / name).read_text() == (plain_directory / name).read_text()
    before = read_results(base_directory)
    after = read_results(*run.list_finetuning_directories())
    assert before["settings"] == after["settings"]
    for column, results in {"before": before, "after": after}.items():
        assert rows["dev accuracy"][column] == results["metrics"]["accuracy"]
        assert rows["test accuracy"][column] == results["test"]["metrics"]["accuracy"]
        assert rows["test accuracy"][f"{column}_std"] == results["test"]["spread"]["accuracy"]

    shutil.rmtree(table_path.parent)
    main(["run", "name=adapted", f"workdir={tmp_path}"])
    assert table_path.read_text("utf-8") == table


def test_submitted_jobs_write_table_with_losses_of_run(overrides, tmp_path, capsys):
    overrides = [*overrides, "task.seeds=1"]
    main(["submit", "--dry-run", *overrides])
    commands = re.findall(r"-m bertmill (\w+) --frozen", capsys.readouterr().out)
    assert commands == ["prepare", "vocab", "examples", "pretrain", "export", "finetune"]
    save_config_snapshot(load_configs(overrides)[0], tmp_path / "config.json")
    for command in commands:
        main([command, "--frozen", str(tmp_path / "config.json")])

    run = Run(tmp_path / "runs/adapted")
    loss_row = read_rows(run)["validation loss"]
    assert loss_row["before"] == pytest.approx(run.read_metrics(-1)[0]["val/mlm_loss"])
    assert loss_row["after"] == pytest.approx(run.last_row["val/mlm_loss"])
    assert not list_pending_stages(Pipeline(load_configs(overrides)[0]))


def test_model_without_lm_head_has_no_loss(overrides, tmp_path):
    main(["run", *overrides, "objective=rtd", "vocab.extend=5", "task.seeds=1"])
    loss_row = read_rows(Run(tmp_path / "runs/adapted"))["validation loss"]
    assert loss_row["before"] > 0
    assert loss_row["after"] is None


@pytest.mark.parametrize("key", ["model.pretrained", "corpus.path", "task.train"])
def test_missing_input_is_rejected_before_any_stage(input_directory, tmp_path, key):
    keys = {"model.pretrained", "corpus.path", "task.train"} - {key}
    arguments = ["pipeline=adapt", f"workdir={tmp_path}", *(f"{name}={input_directory / 'base'}" for name in keys)]
    with pytest.raises(UserError, match=f"pipeline=adapt .* Set {key}"):
        Pipeline(load_configs(arguments)[0]).run_all()
    assert not list(tmp_path.iterdir())


def test_adapted_bert_keeps_the_pooler_of_its_base(overrides, tmp_path):
    tokenizer = build_hf_tokenizer("distilbert")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 24}
    base_model = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=len(tokenizer), **sizes))
    base_model.save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer(vocab=tokenizer.get_vocab()).save_pretrained(tmp_path / "bert")
    main(["run", *overrides, f"model.pretrained={tmp_path / 'bert'}", "task.seeds=1"])
    run = Run(tmp_path / "runs/adapted")
    pooler = transformers.BertModel.from_pretrained(run.export_directory).pooler
    torch.testing.assert_close(pooler.state_dict(), base_model.bert.pooler.state_dict(), rtol=0, atol=0)
    assert read_rows(run)["validation loss"]["after"] < read_rows(run)["validation loss"]["before"]
