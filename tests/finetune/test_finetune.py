"""The finetune stage, end to end."""

import json
import os
import signal
from statistics import mean, stdev

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.finetune.workload import FinetuningWorkload
from bertmill.pipeline.graph import list_pending_stages
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.run import Run, read_results
from bertmill.runtime.errors import TrainingInterrupted, UserError
from bertmill.runtime.process import own_process
from support.commands import get_deterministic_metrics
from support.processes import run_cli_on_ranks
from support.task_data import TASK_GENERATORS, generate_prices, generate_reviews, read_json_lines, write_table

HF_MODEL_CLASS_NAMES = {
    "classify": "AutoModelForSequenceClassification",
    "regress": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
}
GLUE_TEXT_COLUMNS = {
    "cola": ("sentence",),
    "sst2": ("sentence",),
    "mrpc": ("sentence1", "sentence2"),
    "stsb": ("sentence1", "sentence2"),
    "rte": ("sentence1", "sentence2"),
    "qqp": ("question1", "question2"),
    "mnli": ("premise", "hypothesis"),
    "qnli": ("question", "sentence"),
}


def load_weights(output_directory):
    return load_file(output_directory / "model/model.safetensors")


def read_dev_predictions(output_directory):
    return read_json_lines((output_directory / "dev_predictions.jsonl").read_text("utf-8"))


def read_first_seed_metrics(output_directory):
    return get_deterministic_metrics(Run(output_directory / "seed-0"))


def load_hf_model(task_name, output_directory):
    """Load the fine-tuned model and its tokenizer with transformers, and assert that every weight matched."""
    model_directory = output_directory / "model"
    model_class = getattr(transformers, HF_MODEL_CLASS_NAMES[task_name])
    model, loading_info = model_class.from_pretrained(model_directory, output_loading_info=True)
    assert not any(loading_info.values())
    return model.eval(), transformers.AutoTokenizer.from_pretrained(model_directory)


def write_glue_dataset(dataset_directory):
    """Write a local dataset with the configs, splits and columns of GLUE."""
    import datasets  # Imported here so that the GPU tests run without it.

    row_count = 12
    dataset_configs = []
    for config_name, text_columns in GLUE_TEXT_COLUMNS.items():
        validation_splits = ["validation_matched", "validation_mismatched"] if config_name == "mnli" else ["validation"]
        if config_name == "stsb":
            label_feature = datasets.Value("float32")
        else:
            label_feature = datasets.ClassLabel(names=["unlike", "alike"])
        data_files = []
        for split_name in ["train", "test", *validation_splits]:
            columns = {
                column: [row["text"] for row in generate_reviews(row_count, f"{config_name}{column_index}")]
                for column_index, column in enumerate(text_columns)
            }
            columns["label"] = [-1 if split_name == "test" else index % 2 for index in range(row_count)]
            columns["idx"] = range(row_count)
            file_name = f"{config_name}-{split_name}.parquet"
            dataset = datasets.Dataset.from_dict(columns).cast_column("label", label_feature)
            dataset.to_parquet(dataset_directory / file_name)
            data_files.append({"split": split_name, "path": file_name})
        dataset_configs.append({"config_name": config_name, "data_files": data_files})
    (dataset_directory / "README.md").write_text(f"---\nconfigs: {json.dumps(dataset_configs)}\n---\n")


@pytest.mark.parametrize(
    ("task_name", "metric"),
    [
        ("classify", "accuracy"),
        ("multilabel", "macro_f1"),
        ("regress", "spearman"),
        ("tag", "f1"),
        ("qa", "answerable_f1"),
    ],
)
def test_finetune_learns_each_task(make_finetuning_pipeline, task_name, metric):
    results = read_results(make_finetuning_pipeline(task_name).finetune())
    assert results["metrics"][metric] > 0.9
    assert results["test"]["metrics"][metric] > 0.9
    assert results["metrics"].get("unanswerable_accuracy", 1) > 0.9
    assert [results["data"][split_name]["examples"] for split_name in ("train", "dev", "test")] == [320, 40, 30]


@pytest.mark.parametrize("task_name", ["classify", "regress"])
@torch.no_grad()
def test_sequence_predictions_match_transformers(make_finetuning_pipeline, task_name):
    output_directory = make_finetuning_pipeline(task_name).finetune()
    model, tokenizer = load_hf_model(task_name, output_directory)
    for row in read_dev_predictions(output_directory):
        encoding = tokenizer(row["text"], row.get("text_pair"), truncation=True, return_tensors="pt")
        logits = model(**encoding).logits[0]
        if task_name == "regress":
            assert logits.item() == pytest.approx(row["prediction"], rel=1e-5) == pytest.approx(row["label"], rel=0.2)
        else:
            assert model.config.id2label[logits.argmax().item()] == row["prediction"]
            assert logits.softmax(0).max().item() == pytest.approx(row["probability"], abs=1e-5)


@torch.no_grad()
def test_token_classification_predictions_match_transformers(make_finetuning_pipeline):
    output_directory = make_finetuning_pipeline("tag").finetune()
    model, tokenizer = load_hf_model("tag", output_directory)
    for row in read_dev_predictions(output_directory):
        encoding = tokenizer(row["text"], is_split_into_words=True, return_tensors="pt")
        label_ids = model(**encoding).logits[0].argmax(1).tolist()
        first_token_indices = [encoding.word_to_tokens(word_index).start for word_index in range(len(row["text"]))]
        assert row["prediction"] == [model.config.id2label[label_ids[index]] for index in first_token_indices]


@torch.no_grad()
def test_question_answering_probabilities_match_transformers(make_finetuning_pipeline):
    output_directory = make_finetuning_pipeline("qa").finetune()
    model, tokenizer = load_hf_model("qa", output_directory)
    single_window_rows = [
        row
        for row in read_dev_predictions(output_directory)
        if row["prediction"] and len(tokenizer(row["text"], row["text_pair"]).input_ids) <= 40
    ]
    assert single_window_rows
    for row in single_window_rows:
        encoding = tokenizer(row["text"], row["text_pair"], return_tensors="pt")
        output = model(**encoding)
        start_index = encoding.char_to_token(0, row["start"], 1)
        end_index = encoding.char_to_token(0, row["start"] + len(row["prediction"]) - 1, 1)
        probability = output.start_logits[0].softmax(0)[start_index] * output.end_logits[0].softmax(0)[end_index]
        assert probability.item() == pytest.approx(row["probability"], abs=1e-5)


def test_results_with_several_seeds_have_mean_and_std(make_finetuning_pipeline):
    overrides = ["task.seeds=3", "task.epochs=1", "task.lr=1e-3", "wandb.mode=offline"]
    output_directory = make_finetuning_pipeline("regress", *overrides).finetune()
    results = read_results(output_directory)
    scores = [seed_scores["dev"]["spearman"] for seed_scores in results["seeds"]]
    assert len(set(scores)) == 3
    assert results["best_seed"] == scores.index(max(scores))
    assert results["metrics"]["spearman"] == mean(scores)
    assert results["spread"]["spearman"] == stdev(scores)
    assert len(list(output_directory.glob("seed-*/wandb/offline-run-*"))) == 3
    assert [path.parent for path in output_directory.rglob("*.safetensors")] == [output_directory / "model"]


def test_finetune_keeps_best_epoch_and_scores_test_once(make_finetuning_pipeline, tmp_path, monkeypatch):
    # The dev labels are negated, so the dev score decreases as training proceeds.
    dev_path = write_table(tmp_path / "dev.csv", [row | {"score": -row["score"]} for row in generate_prices(40)])
    predicted_splits = []
    original_predict = FinetuningWorkload.predict

    def record_prediction(self, split_name, *arguments):
        predicted_splits.append(split_name)
        return original_predict(self, split_name, *arguments)

    monkeypatch.setattr(FinetuningWorkload, "predict", record_prediction)
    overrides = [f"task.dev={dev_path}", "task.lr=3e-4", "task.metric=pearson", "train.keep_checkpoints=1"]
    output_directory = make_finetuning_pipeline("regress", *overrides).finetune()
    metric_rows = Run(output_directory / "seed-0").read_metrics()
    epoch_scores = [row["val/pearson"] for row in metric_rows if "val/pearson" in row]
    results = read_results(output_directory)
    assert predicted_splits == ["dev", "dev", "dev", "dev", "test"]
    assert results["metrics"]["pearson"] == epoch_scores[0] > epoch_scores[-1]
    assert results["seeds"][0]["best_epoch"] == 1

    pipeline = Pipeline(load_configs([f"model.pretrained={output_directory}", f"task.dev={dev_path}"])[0])
    assert pipeline.evaluate()["dev/pearson"] == pytest.approx(epoch_scores[0], abs=1e-4)


def test_finetune_with_frozen_encoder_updates_only_head(make_finetuning_pipeline, trained_pipeline):
    pretrained_weights = load_file(trained_pipeline.run.export_directory / "model.safetensors")
    weights = load_weights(make_finetuning_pipeline("tag", "task.freeze=true", "task.epochs=1").finetune())
    for name, tensor in weights.items():
        if "classifier" not in name:
            assert torch.equal(tensor, pretrained_weights[name])
    assert weights["classifier.bias"].abs().sum() > 0


def test_finetune_with_random_init_ignores_pretrained_weights(make_finetuning_pipeline, trained_pipeline):
    name = "bert.embeddings.word_embeddings.weight"
    pretrained_embeddings = load_file(trained_pipeline.run.export_directory / "model.safetensors")[name]
    overrides = ["task.epochs=1", "task.lr=0"]
    loaded_weights = load_weights(make_finetuning_pipeline("classify", *overrides).finetune())
    assert torch.equal(loaded_weights[name], pretrained_embeddings)
    random_weights = load_weights(make_finetuning_pipeline("classify", *overrides, "task.init=random").finetune())
    assert 0.01 < random_weights[name].std() < 0.02 < pretrained_embeddings.std()
    assert all(tensor.isfinite().all() for tensor in random_weights.values())


@pytest.mark.parametrize("step", [7, 50, 80])
def test_finetune_resumed_after_sigterm_matches_uninterrupted_run(make_finetuning_pipeline, monkeypatch, step):
    reference_directory = make_finetuning_pipeline("classify").finetune()
    original_compute_losses = FinetuningWorkload.compute_losses
    call_count = 0

    def compute_losses_and_signal(self, batch):
        nonlocal call_count
        call_count += 1
        if call_count == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original_compute_losses(self, batch)

    monkeypatch.setattr(FinetuningWorkload, "compute_losses", compute_losses_and_signal)
    with own_process(), pytest.raises(TrainingInterrupted, match=f"step {step}"):
        make_finetuning_pipeline("classify", f"name=interrupted-{step}").finetune()
    resumed_directory = make_finetuning_pipeline("classify", f"name=interrupted-{step}").finetune()
    # The run has 80 steps, so none was repeated.
    assert call_count == 80
    assert read_first_seed_metrics(resumed_directory) == read_first_seed_metrics(reference_directory)
    assert read_dev_predictions(resumed_directory) == read_dev_predictions(reference_directory)
    torch.testing.assert_close(load_weights(resumed_directory), load_weights(reference_directory), rtol=0, atol=0)


def test_finetune_on_two_ranks_with_micro_batches_matches_single_process(make_finetuning_pipeline, get_task_overrides):
    shared_overrides = ["task.dropout=0", "task.epochs=2", "task.max_examples=33", "task.lr=1e-3", "train.log_every=1"]
    cases = [
        ("classify", "ddp", []),
        ("regress", "zero1", ["task.seeds=2"]),
        ("tag", "zero2", []),
        ("qa", "zero3", []),
        ("classify", "zero3", ["task.freeze=true"]),
    ]
    commands = [
        [
            "finetune",
            *get_task_overrides(task_name),
            *shared_overrides,
            *case_overrides,
            f"strategy={strategy}",
            "name=two",
            "train.micro_batch_size=3",
        ]
        for task_name, strategy, case_overrides in cases
    ]
    assert len(run_cli_on_ranks(2, commands).stdout.splitlines()) == len(cases)

    for task_name, _, case_overrides in cases:
        overrides = [*shared_overrides, *case_overrides]
        distributed_directory = make_finetuning_pipeline(task_name, *overrides, "name=two").finetune()
        reference_directory = make_finetuning_pipeline(task_name, *overrides, "name=one").finetune()
        rows = read_first_seed_metrics(distributed_directory)
        expected_rows = read_first_seed_metrics(reference_directory)
        for row, expected_row in zip(rows, expected_rows, strict=True):
            assert row == pytest.approx(expected_row, rel=1e-4, abs=1e-5)
        expected_weights = load_weights(reference_directory)
        torch.testing.assert_close(load_weights(distributed_directory), expected_weights, rtol=1e-4, atol=1e-4)
        expected_scores = read_results(reference_directory)["test"]["metrics"]
        assert read_results(distributed_directory)["test"]["metrics"] == pytest.approx(expected_scores, abs=1e-4)


def test_run_finetunes_from_raw_text_and_is_reused_by_name(tiny_overrides, make_pipeline, tmp_path, capsys):
    train_path = write_table(tmp_path / "reviews.csv", generate_reviews(40))
    overrides = [f"task.train={train_path}", "task.epochs=1", "name=mine"]
    workdir_override = tiny_overrides[-1]

    def list_stage_names(*extra_overrides):
        return list(list_pending_stages(make_pipeline(*overrides, *extra_overrides)))

    assert list_stage_names("task.init=random") == ["prepare", "vocab", "finetune"]
    assert list_stage_names()[-3:] == ["pretrain", "export", "finetune"]
    make_pipeline(*overrides, "task.init=random").finetune()
    assert not make_pipeline(*overrides).run.exists

    main(["run", *tiny_overrides, *overrides])
    main(["finetune", workdir_override, *overrides])
    run_output, finetune_output = capsys.readouterr().out.split()
    assert run_output == finetune_output
    assert "/runs/mine/finetune/reviews-" in run_output
    assert not list_stage_names()
    main(["status", workdir_override])
    assert capsys.readouterr().out.count("done") == 7

    write_table(train_path, generate_reviews(41))
    assert list_stage_names() == ["finetune"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.label=stars", "no column “stars”"),
        ("task.metric=pearson", "Choose from: macro_f1"),
        ("task.max_length=65", "64 positions"),
        ("task.dev=/no/such/file", "task.dev: /no/such/file does not exist"),
    ],
)
def test_run_with_invalid_task_fails_before_pretraining(make_pipeline, tmp_path, override, message):
    train_path = write_table(tmp_path / "a.csv", generate_reviews(20))
    with pytest.raises(UserError, match=message):
        make_pipeline(f"task.train={train_path}", override).run_all()
    assert not (tmp_path / "work").exists()


def test_training_keys_apply_to_task_only_without_corpus():
    overrides = ["task.train=a.csv", "optim.lr=1e-3", "train.batch_size=5"]
    task_config = load_configs([*overrides, "model.dropout=0.3"])[0].task
    assert (task_config.lr, task_config.batch_size, task_config.dropout) == (1e-3, 5, 0.3)
    task_config = load_configs([*overrides, "corpus.path=a"])[0].task
    assert (task_config.lr, task_config.batch_size, task_config.dropout) == (None, 32, 0.1)
    with pytest.raises(UserError, match=r"task\.epochs"):
        load_configs(["task.train=a.csv", "train.steps=5"])


def test_glue_recipe_finetunes_every_config_of_local_dataset(trained_pipeline, tmp_path, monkeypatch, capsys):
    write_glue_dataset(tmp_path / "glue")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    overrides = [
        "pipeline=glue",
        f"task.dataset={tmp_path}/glue",
        "task.max_length=32",
        "task.epochs=1",
        "wandb.mode=disabled",
        f"model.pretrained={trained_pipeline.run.directory}",
        f"workdir={tmp_path}",
    ]
    main(["finetune", *overrides])

    stdout, stderr = capsys.readouterr()
    output_lines = stdout.splitlines()
    all_results = [read_results(tmp_path / line) for line in output_lines[:8]]
    results_by_title = {results["title"]: results for results in all_results}
    report_directory = tmp_path / output_lines[-1]
    assert (report_directory / "tasks.csv").read_text("utf-8").count("pretrained") == 8
    assert results_by_title.keys() == GLUE_TEXT_COLUMNS.keys()
    assert "pearson" in results_by_title["stsb"]["metrics"]
    assert "test" in results_by_title["mnli"]
    # The declared label order is kept, so F1 is computed for the dataset's second class.
    assert results_by_title["mrpc"]["labels"] == ["unlike", "alike"]
    assert "text from column “question”, text_pair from column “sentence”" in stderr


@pytest.mark.gpu
@pytest.mark.parametrize("task_name", TASK_GENERATORS)
def test_finetune_on_gpu_learns_each_task(make_finetuning_pipeline, task_name):
    results = read_results(make_finetuning_pipeline(task_name, "name=gpu", "train.precision=auto").finetune())
    default_score = next(iter(results["metrics"].values()))
    assert default_score > 0.85
