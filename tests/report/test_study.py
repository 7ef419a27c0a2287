"""The `bert_vs_lstm` recipe and its baseline models, from raw text to the report."""

import csv
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.resume import save_config_snapshot
from bertmill.runs.run import Run, read_results
from bertmill.runtime.errors import UserError
from support.commands import EXACT_OVERRIDES, TINY_OVERRIDES, assert_close
from support.processes import run_cli_on_ranks
from support.task_data import TASK_GENERATORS, generate_reviews, read_json_lines, write_json_lines, write_table

MODEL_INDEPENDENT_OVERRIDES = [
    override for override in TINY_OVERRIDES if not override.startswith(("model", "train.steps"))
]
SMALL_RNN_OVERRIDES = ["model.hidden_size=32", "model.state_size=24"]


@dataclass(frozen=True)
class Study:
    """A finished run of the recipe."""

    workdir: Path
    report_directory: Path
    base_overrides: list[str]  # These select the corpus and the training settings, but no model or task.
    recipe_overrides: list[str]

    @property
    def pretrained_overrides(self):
        """The base overrides without the vocabulary keys, which `model.pretrained` determines."""
        return [override for override in self.base_overrides if not override.startswith("vocab")]

    def get_run(self, model_name):
        return Run(next(self.workdir.glob(f"runs/{model_name}-*")))


def build_pipeline(*overrides):
    return Pipeline(load_configs(overrides)[0])


def read_csv_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("study")
    train_path = write_table(workdir / "reviews.csv", generate_reviews(160))
    base_overrides = [
        *MODEL_INDEPENDENT_OVERRIDES,
        f"corpus.path={corpus}",
        f"workdir={workdir}",
        "train.steps=40",
        "train.eval_every=20",
    ]
    recipe_overrides = [
        *base_overrides,
        "pipeline=bert_vs_lstm",
        f"task.train={train_path}",
        "task.batch_size=8",
        "task.epochs=1",
    ]
    main(["run", *recipe_overrides])
    [report_directory] = workdir.glob("reports/*")
    return Study(workdir, report_directory, base_overrides, recipe_overrides)


def test_report_ranks_only_comparable_runs(study):
    rows = read_csv_rows(study.report_directory / "pretraining.csv")
    masked_rows = [row for row in rows if row["group"] == "1"]
    causal_rows = [row for row in rows if row["group"] == "2"]
    assert {row["run"] for row in masked_rows} == {"bert_tiny", "bilstm_tiny"}
    assert {row["run"] for row in causal_rows} == {"lstm_tiny", "rnn_tiny"}
    for first_row, second_row in (masked_rows, causal_rows):
        assert first_row["rank"] == "1"
        assert second_row["rank"] == "2"
        assert first_row["tokens"] == second_row["tokens"]
        assert float(first_row["loss"]) < float(second_row["loss"])
        assert float(first_row["loss"]) < float(first_row["unigram_loss"])
    assert "different objective" in causal_rows[0]["note"]
    assert float(causal_rows[0]["perplexity"]) == pytest.approx(math.exp(float(causal_rows[0]["loss"])))
    assert int(masked_rows[0]["tokens"]) == pytest.approx(int(causal_rows[0]["tokens"]), rel=0.1)
    assert len(list(study.workdir.glob("data/tokens/*"))) == 1

    task_rows = read_csv_rows(study.report_directory / "tasks.csv")
    assert len(task_rows) == 9
    assert {(row["group"], row["seeds"]) for row in task_rows} == {("1", "2")}


def test_html_report_is_self_contained(study):
    html = (study.report_directory / "report.html").read_text("utf-8")
    assert html.count("<svg") == 4
    assert not re.search(r'<script|<link|src=|href="[^#]', html)


def test_report_with_recurrent_model_features_gradient_flow(study):
    assert "<h2>Gradient flow</h2>" in (study.report_directory / "report.html").read_text("utf-8")
    figure_names = {path.stem for path in study.report_directory.glob("figures/*.pdf")}
    assert figure_names == {"loss-1", "loss-2", "gradient-flow-1", "gradient-flow-2"}
    summary_rows = read_csv_rows(study.report_directory / "summary.csv")
    assert [row["run"] for row in summary_rows[:2]] == ["bert_tiny", "bert_tiny, random init"]
    assert len(summary_rows) == 9


def test_recipe_rerun_reports_without_training(study, capsys):
    main(["run", *study.recipe_overrides])
    stdout, stderr = capsys.readouterr()
    assert stdout.splitlines()[-1] == str(study.report_directory)
    assert "seed 0" not in stderr
    assert "random init" in stdout


def test_compare_separates_runs_with_different_validation_examples_or_vocabulary(study, capsys):
    overrides = [*study.base_overrides, "model=lstm_tiny", *SMALL_RNN_OVERRIDES, "train.steps=2"]
    # This name needs escaping in CSV, in HTML and in matplotlib.
    special_name = "=<b>名 $x$"
    special_directory = build_pipeline(*overrides, f"name={special_name}").pretrain()
    build_pipeline(*overrides, "name=seeded", "seed=1").pretrain()
    build_pipeline(*overrides, "name=shorter", "examples.seq_len=24").pretrain()
    build_pipeline(*overrides, "name=smaller", "vocab.size=300").pretrain()
    capsys.readouterr()

    main(["compare", f"workdir={study.workdir}", str(special_directory), "seeded", "s[hm]*"])
    report_directory = study.report_directory.parent / capsys.readouterr().out.splitlines()[-1]
    rows = {row["run"]: row for row in read_csv_rows(report_directory / "pretraining.csv")}
    assert rows[f"'{special_name}"]["rank"]
    assert rows["seeded"]["rank"]
    assert not rows["shorter"]["rank"]
    assert not rows["smaller"]["rank"]
    assert "different validation examples" in rows["shorter"]["note"]
    assert "different vocabulary" in rows["smaller"]["note"]

    html = (report_directory / "report.html").read_text("utf-8")
    assert "<b>名" not in html
    assert '<td class="settings">seed=1 vocab.size=400 examples.seq_len=48' in html
    # A swept setting is shown even for a run that is alone in its table.
    assert '<td class="settings">seed=0 vocab.size=300 examples.seq_len=48' in html


def test_compare_with_unknown_run_name_raises_error(study):
    with pytest.raises(SystemExit, match="no run “typo”"):
        main(["compare", f"workdir={study.workdir}", "typo"])


def test_dataset_gives_bilstm_masked_examples_and_lstm_next_token_labels(study):
    def collate_batch(model_name):
        dataset = build_pipeline(*study.base_overrides, f"model={model_name}").data.build_dataset()
        stream, example_indices = dataset.get_train_batch(3)
        batch = stream.collate_examples(example_indices)
        assert stream.count_targets(example_indices).token_targets == (batch.labels >= 0).sum()
        return list(batch.iter_examples())

    assert collate_batch("bilstm") == collate_batch("bert_mini")
    for example in collate_batch("lstm"):
        assert example["labels"] == [*example["input_ids"][1:-1], -100, -100]


@pytest.mark.parametrize("model_name", ["bert_tiny", "bilstm", "bow"])
def test_causal_objective_rejects_bidirectional_model(model_name):
    with pytest.raises(UserError, match="see the token that it must predict"):
        load_configs([f"model={model_name}", "objective=causal"])


@pytest.mark.parametrize("model_name", ["lstm_tiny", "bilstm_tiny"])
def test_exported_baseline_loads_and_reproduces_validation_metrics(study, model_name):
    run = study.get_run(model_name)
    model = bertmill.load(run.directory)
    torch.testing.assert_close(model.network.state_dict(), load_file(run.final_checkpoint / "model.safetensors"))
    hidden_states, pooled_output = model.encode(["the mill turns", "山水"])
    assert hidden_states[1].shape == (4, 128)
    assert pooled_output.shape == (2, 128)
    assert model(["山水"])[0].shape == (4, model.network.encoder.config.vocab_size)

    overrides = [*study.pretrained_overrides, f"model.pretrained={run.directory}", "train.eval_examples=256"]
    scores = build_pipeline(*overrides).evaluate()
    expected = {key: value for key, value in run.read_metrics()[-1].items() if key.startswith("val/")}
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def test_continued_pretraining_of_causal_model_requires_causal_objective(study):
    run = study.get_run("rnn_tiny")
    overrides = [*study.pretrained_overrides, "train.steps=2", f"model.pretrained={run.directory}"]
    with pytest.raises(UserError, match="set objective=causal"):
        build_pipeline(*overrides).pretrain()
    assert build_pipeline(*overrides, "objective=causal").run_all().exists()


@pytest.mark.parametrize(
    ("model_name", "task_name"),
    [("bilstm_tiny", "qa"), ("lstm_tiny", "tag"), ("rnn_tiny", "regress"), ("bow", "tag"), ("gru", "classify")],
)
@pytest.mark.slow
def test_baseline_finetunes_and_reproduces_predictions(study, tmp_path, capsys, model_name, task_name):
    train_path = write_json_lines(tmp_path / "a.jsonl", TASK_GENERATORS[task_name](240))
    overrides = [
        *study.base_overrides,
        f"model={model_name}",
        f"name={model_name}-{task_name}",
        f"task={task_name}",
        f"task.train={train_path}",
        "task.batch_size=8",
        "task.epochs=2",
    ]
    if model_name == "gru":
        # The GRU has no tiny preset.
        overrides += ["model.hidden_size=128", "model.state_size=64"]
    output_directory = build_pipeline(*overrides).finetune()
    results = read_results(output_directory)
    assert results["metrics"][results["settings"]["task.metric"]] > 0.8

    capsys.readouterr()
    main(["predict", f"model.pretrained={output_directory}", f"predict.input={train_path}"])
    predictions = {row["row"]: row["prediction"] for row in read_json_lines(capsys.readouterr().out)}
    for row in read_json_lines((output_directory / "dev_predictions.jsonl").read_text("utf-8")):
        if task_name == "regress":
            assert predictions[row["row"]] == pytest.approx(row["prediction"], rel=1e-4)
        else:
            assert predictions[row["row"]] == row["prediction"]


def test_gradient_flow_is_logged_to_wandb_and_rebuilt_after_crash(study):
    overrides = [*study.base_overrides, "model=rnn_tiny", *SMALL_RNN_OVERRIDES, "name=logged", "wandb.mode=offline"]
    pipeline = build_pipeline(*overrides)
    summary = Run(pipeline.pretrain()).summary
    run = pipeline.run
    assert list(run.directory.glob("wandb/offline-run-*/files/media/table/flow/gradient*"))
    assert len(summary["flow"]["gradient"]) > 40
    assert 0 <= run.read_metrics()[-1]["clipped_share"] <= 1

    (run.directory / "summary.json").unlink()
    build_pipeline(f"workdir={pipeline.config.workdir}", "name=logged").export()
    assert run.summary == summary


@pytest.mark.slow
def test_baselines_on_two_ranks_match_single_process_before_and_after_resume(study):
    overrides = [*study.base_overrides, *EXACT_OVERRIDES, "train.batch_size=7", "train.checkpoint_every=10"]
    overrides_by_strategy = {
        "zero1": ["model=rnn_tiny", *SMALL_RNN_OVERRIDES],
        "zero2": ["model=lstm_tiny", *SMALL_RNN_OVERRIDES],
        "zero3": [
            "model=bilstm_tiny",
            *SMALL_RNN_OVERRIDES,
            "model.state_size=64",
            "train.activation_checkpointing=true",
        ],
        "ddp": ["model=bow", "model.hidden_size=32"],
    }
    commands = [
        ["run", *overrides, "train.micro_batch_size=2", *model_overrides, f"strategy={strategy}", f"name={strategy}"]
        for strategy, model_overrides in overrides_by_strategy.items()
    ]
    run_cli_on_ranks(2, commands)

    for strategy, model_overrides in overrides_by_strategy.items():
        reference_pipeline = build_pipeline(*overrides, *model_overrides, f"name=reference-{strategy}")
        distributed_pipeline = build_pipeline(*overrides, *model_overrides, f"name={strategy}")
        reference_pipeline.run_all()
        assert_close(distributed_pipeline.run, reference_pipeline.run)

        shutil.rmtree(distributed_pipeline.run.export_directory)
        shutil.rmtree(distributed_pipeline.run.final_checkpoint)
        distributed_pipeline.run_all()
        assert_close(distributed_pipeline.run, reference_pipeline.run)


def test_recipe_accepts_keys_and_tasks_that_apply_to_only_some_models():
    configs = load_configs(
        ["pipeline=bert_vs_lstm", "corpus.path=a", "task=qa", "task.train=b", "objective.masking=word"]
    )
    assert {config.model.kind for config in configs} == {"bert", "bilstm", "lstm", "rnn"}


def test_recipe_job_with_config_snapshot_writes_no_report(study, tmp_path, capsys):
    snapshot_path = tmp_path / "config.json"
    save_config_snapshot(load_configs(study.recipe_overrides)[-1], snapshot_path)
    main(["finetune", "--frozen", str(snapshot_path)])
    [line] = capsys.readouterr().out.splitlines()
    assert "/finetune/" in line


def test_recipe_dry_run_submits_compare_last(study, tmp_path, capsys):
    main(["submit", "--dry-run", *study.recipe_overrides, f"workdir={tmp_path}"])
    commands = re.findall(r"-m bertmill (\w+)", capsys.readouterr().out)
    assert [commands.count(name) for name in ("prepare", "pretrain", "finetune")] == [1, 4, 9]
    assert commands[-1] == "compare"
