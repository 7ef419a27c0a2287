"""Fine-tuning and prediction with CUDA graphs must give the results of eager mode."""

import numpy as np
import pytest

from bertmill.cli.main import main
from bertmill.predict import command
from bertmill.runs.run import Run
from support.commands import get_deterministic_metrics
from support.task_data import TASK_GENERATORS, read_json_lines, write_json_lines


@pytest.mark.parametrize("task_name", TASK_GENERATORS)
def test_graphed_finetuning_matches_eager_mode(make_finetuning_pipeline, replayed_graphs, caplog, tmp_path, task_name):
    # The batch size leaves filler examples, and a smaller last batch.
    overrides = [f"workdir={tmp_path}", "task.epochs=1", "task.dropout=0", "task.batch_size=37", "train.log_every=1"]

    def finetune(*more_overrides):
        output_directory = make_finetuning_pipeline(task_name, *overrides, *more_overrides).finetune()
        rows = get_deterministic_metrics(Run(output_directory / "seed-0"))
        return [row[name] for row in rows for name in ("train/loss", "grad_norm")]

    expected = finetune("name=eager", "train.compile=false")
    assert not replayed_graphs
    assert finetune("name=graphed") == pytest.approx(expected, rel=1e-3)
    assert replayed_graphs
    assert "eager mode" not in caplog.text


@pytest.mark.parametrize("task_name", [None, "qa"])
def test_graphed_prediction_matches_eager_mode(
    trained_pipeline, make_finetuning_pipeline, replayed_graphs, monkeypatch, caplog, tmp_path, task_name
):
    monkeypatch.setattr(command, "_CHARACTER_CHUNK_SIZE", 800)
    monkeypatch.setattr(command, "_EAGER_CHUNK_COUNT", 1)
    model_directory = trained_pipeline.export()
    if task_name:
        model_directory = make_finetuning_pipeline(task_name, f"workdir={tmp_path}", "task.epochs=1").finetune()
    input_path = write_json_lines(tmp_path / "input.jsonl", TASK_GENERATORS[task_name or "classify"](60))

    def predict(compile_setting):
        replayed_graphs.clear()
        output_path = tmp_path / f"{compile_setting}.jsonl"
        overrides = [f"predict.output={output_path}", f"train.compile={compile_setting}", "train.precision=fp32"]
        main(["predict", f"model.pretrained={model_directory}", f"predict.input={input_path}", *overrides])
        return [
            row["probability" if task_name else "vector"] for row in read_json_lines(output_path.read_text("utf-8"))
        ]

    expected = predict("false")
    assert not replayed_graphs
    np.testing.assert_allclose(predict("auto"), expected, atol=1e-4)
    assert len(replayed_graphs) > 3
    assert "eager mode" not in caplog.text
