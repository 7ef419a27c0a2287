import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import normalize
from transformers import BertForMaskedLM

from bertmill.objectives.base import ObjectiveBatch
from bertmill.pretrain.model_builders import attach_teacher, build_model, load_final_model, load_teacher
from bertmill.runtime.errors import UserError
from support.commands import EXACT_OVERRIDES, assert_graphed_run_matches_eager_mode, assert_identical
from support.hf_reference import to_padded_batch


@pytest.fixture
def tiny_overrides(tiny_overrides, trained_pipeline):
    """The teacher determines the vocabulary."""
    overrides = [override for override in tiny_overrides if not override.startswith("vocab.")]
    return [*overrides, "objective=mlm", f"objective.teacher={trained_pipeline.run.export_directory}"]


@pytest.mark.parametrize("is_static", [False, True])
def test_distillation_loss_is_cross_entropy_with_teacher(make_pipeline, trained_pipeline, is_static):
    pipeline = make_pipeline("train.steps=2")
    hf_student = BertForMaskedLM.from_pretrained(pipeline.run_all())
    card = (pipeline.run.export_directory / "README.md").read_text("utf-8")
    assert f"**Teacher:** `{trained_pipeline.config.name}` (local)" in card
    assert "token embeddings projected from those of the teacher" in card
    hf_teacher = BertForMaskedLM.from_pretrained(trained_pipeline.run.export_directory)
    dataset = pipeline.data.build_dataset()
    stream, example_indices = dataset.get_train_batch(3)
    examples = stream.collate_examples(example_indices)
    inputs = to_padded_batch(examples)
    del inputs["next_sentence_label"]
    is_target = inputs.pop("labels") >= 0
    probabilities = hf_teacher(**inputs).logits[is_target].softmax(1)
    expected_loss = -(probabilities * hf_student(**inputs).logits[is_target].log_softmax(1)).sum()

    model = load_final_model(pipeline.run)
    attach_teacher(model, load_teacher(pipeline.config), torch.device("cpu"))
    batch = ObjectiveBatch.from_examples(examples)
    torch.testing.assert_close(model(batch.pad_to_capacity() if is_static else batch)["mlm"], expected_loss)


def test_student_resumes_exactly_and_stores_no_teacher(make_pipeline, trained_pipeline):
    overrides = ["train.checkpoint_every=6", "model.layers=1"]
    pipelines = [make_pipeline(*overrides, f"name={name}") for name in ("resumed", "reference")]
    for pipeline in pipelines:
        pipeline.pretrain()
    shutil.rmtree(pipelines[0].run.final_checkpoint)
    pipelines[0].pretrain()
    assert_identical(*(pipeline.run for pipeline in pipelines))

    teacher_directory = trained_pipeline.run.export_directory
    baseline = make_pipeline(*overrides, "objective.teacher=null", f"vocab.pretrained={teacher_directory}")
    baseline.pretrain()
    runs = (pipelines[0].run, baseline.run)
    assert len({run.last_row["train/loss"] for run in runs}) == 2
    assert len({run.summary["validation"] for run in runs}) == 1
    assert len({tuple(load_file(run.final_checkpoint / "model.safetensors")) for run in runs}) == 1


def test_graphed_run_matches_eager_mode(replayed_graphs, make_pipeline, capsys):
    assert_graphed_run_matches_eager_mode(make_pipeline, [*EXACT_OVERRIDES, "train.steps=4"], replayed_graphs, capsys)


def test_student_embeddings_start_from_teacher_embeddings(make_pipeline):
    pipeline = make_pipeline("model.init=vectors")
    teacher = load_teacher(pipeline.config)
    # These embeddings are unrelated to the corpus.
    teacher.encoder.get_input_embeddings().weight.normal_(generator=torch.Generator().manual_seed(0))
    student = build_model(pipeline.config, pipeline.data.build_dataset(), teacher)
    similarities = []
    for model in (student, teacher):
        embeddings = model.encoder.get_input_embeddings().weight.detach()
        vectors = normalize(embeddings - embeddings.mean(0))
        similarities.append((vectors @ vectors.T).flatten())
    assert torch.stack(similarities).corrcoef()[0, 1] > 0.7


def test_resume_rejects_changed_teacher(make_pipeline, trained_pipeline, tmp_path):
    teacher_directory = shutil.copytree(trained_pipeline.run.export_directory, tmp_path / "teacher")
    overrides = [f"objective.teacher={teacher_directory}", "train.steps=2", "train.checkpoint_every=1"]
    pipeline = make_pipeline(*overrides)
    pipeline.pretrain()
    shutil.rmtree(pipeline.run.final_checkpoint)
    weights_path = teacher_directory / "model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(weights_path).items()}, weights_path)
    with pytest.raises(UserError, match=r"files of objective\.teacher have changed"):
        make_pipeline(*overrides).pretrain()


def test_unsuitable_teacher_is_rejected(make_pipeline, trained_pipeline, tmp_path):
    tokens = (trained_pipeline.run.export_directory / "vocab.txt").read_text("utf-8").splitlines()
    (tmp_path / "vocab.txt").write_text("\n".join(tokens[:-1]), "utf-8")
    headless_directory = shutil.copytree(trained_pipeline.run.export_directory, tmp_path / "headless")
    (headless_directory / "manifest.json").unlink()
    weights = load_file(headless_directory / "model.safetensors")
    encoder_weights = {name: weight for name, weight in weights.items() if not name.startswith("cls.")}
    save_file(encoder_weights, headless_directory / "model.safetensors")
    for override, message in [
        (f"objective.teacher={headless_directory}", "has no MLM head"),
        (f"objective.teacher={tmp_path}", "^objective.teacher: .* has no config.json"),
        ("examples.seq_len=64", "exceeds the model's 48 positions. That model is objective.teacher"),
        ("objective=rtd", "applies only to objective=mlm_nsp or mlm"),
        ("vocab.size=100", "Remove vocab.size"),
        (f"vocab.pretrained={tmp_path / 'vocab.txt'}", "has another vocabulary"),
    ]:
        with pytest.raises(UserError, match=message):
            make_pipeline(override).pretrain()
    assert not list(tmp_path.glob("work/runs/*/run.json"))
