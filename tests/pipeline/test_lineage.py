"""Continued pretraining never validates on text that an earlier run trained the model on."""

import shutil

import pytest

from bertmill.runtime.errors import UserError
from support.corpus_data import generate_documents, write_json_lines
from support.corpus_samples import read_documents
from support.recorded_runs import read_sentences

TEXTS = [" ".join(sentences) for sentences in generate_documents()]


@pytest.fixture
def continue_run(make_continued_pipeline, tmp_path):
    """Return a function that builds the pipeline that continues a run directory on `texts`."""

    def build_pipeline(model_directory, name, texts, *overrides):
        corpus_path = write_json_lines(tmp_path / f"{name}.jsonl", texts)
        common_overrides = [f"model.pretrained={model_directory}", f"corpus.path={corpus_path}", "train.steps=2"]
        return make_continued_pipeline(*common_overrides, f"name={name}", *overrides)

    return build_pipeline


@pytest.mark.parametrize(
    ("texts", "override"),
    [(TEXTS[:60], "corpus.validation_share=0.4"), (TEXTS, "corpus.seed=1"), (["\n".join(TEXTS)], "corpus.seed=0")],
    ids=["subset", "other seed", "sectioned"],
)
def test_validation_excludes_training_text_of_parent(trained_pipeline, continue_run, texts, override):
    pipeline = continue_run(trained_pipeline.export(), "child", texts, override)
    validation_sentences = read_sentences(pipeline, "validation")
    assert len(validation_sentences) > 20
    assert not validation_sentences & read_sentences(trained_pipeline, "train")
    assert not validation_sentences & read_sentences(pipeline, "train")


def test_continuing_on_same_corpus_shares_shards(trained_pipeline, make_continued_pipeline):
    pipeline = make_continued_pipeline(f"model.pretrained={trained_pipeline.run.directory}")
    assert pipeline.data.directories["prepare"].name == trained_pipeline.data.directories["prepare"].name


def test_corpus_without_unseen_text_is_rejected_with_working_advice(trained_pipeline, continue_run, tmp_path):
    texts = read_documents(trained_pipeline.data.build_shards(), ["train"])[:20]
    with pytest.raises(UserError, match="was trained on all the text") as error:
        continue_run(trained_pipeline.export(), "child", texts).data.build_shards()
    corpus_override = f"corpus.path=[{tmp_path}/child.jsonl,{str(error.value).split()[-1]}]"
    pipeline = continue_run(trained_pipeline.export(), "child", texts, corpus_override)
    assert pipeline.data.build_dataset().get_validation_batch()[1]
    assert not read_sentences(pipeline, "validation") & read_sentences(trained_pipeline, "train")


def test_validation_excludes_training_text_of_grandparent(trained_pipeline, continue_run):
    other_texts = [text.replace("Doc", "Note").replace("文", "山") for text in TEXTS]
    parent = continue_run(trained_pipeline.export(), "parent", other_texts)
    pipeline = continue_run(parent.export(), "child", TEXTS[:60], "corpus.seed=1")
    assert not read_sentences(pipeline, "validation") & read_sentences(trained_pipeline, "train")


def test_parent_is_searched_without_its_text_shards(make_pipeline, continue_run):
    parent = make_pipeline("train.steps=2")
    export_directory = parent.export()
    trained_sentences = read_sentences(parent, "train")
    shutil.rmtree(parent.data.directories["prepare"])
    pipeline = continue_run(export_directory, "child", TEXTS, "corpus.seed=1")
    assert not read_sentences(pipeline, "validation") & trained_sentences


def test_run_keeps_its_data_after_data_of_parent_is_deleted(make_pipeline, continue_run, tmp_path, capfd):
    export_directory = make_pipeline("train.steps=2").export()
    run_directory = continue_run(export_directory, "child", TEXTS[:60]).pretrain()
    shutil.rmtree(tmp_path / "work/data")
    assert continue_run(export_directory, "child", TEXTS[:60]).pretrain() == run_directory
    with pytest.raises(UserError, match="Run `bertmill examples` with the settings of that run"):
        continue_run(export_directory, "child", TEXTS[:60]).data.build_shards()

    assert "cannot be compared" not in capfd.readouterr().err
    continue_run(export_directory, "other", TEXTS[:60]).data.build_shards()
    assert "cannot be compared" in capfd.readouterr().err

    make_pipeline("train.steps=2").data.build_examples()
    pipeline = continue_run(export_directory, "child", TEXTS[:60])
    assert pipeline.data.build_dataset().directories == pipeline.run.data_directories


def test_replaced_initial_weights_are_noticed_and_copied_ones_are_not(trained_pipeline, continue_run, tmp_path):
    model_directory = tmp_path / "initial"
    shutil.copytree(trained_pipeline.export(), model_directory, ignore=shutil.ignore_patterns("manifest.json"))
    export_directory = continue_run(model_directory, "child", TEXTS).export()
    assert "The initial model may have been trained on" in (export_directory / "README.md").read_text()
    assert "The initial model" not in (trained_pipeline.export() / "README.md").read_text()

    weights_path = model_directory / "model.safetensors"
    weights = weights_path.read_bytes()
    weights_path.write_bytes(weights)
    assert continue_run(model_directory, "child", TEXTS).run_all() == export_directory

    weights_path.write_bytes(weights[:-4] + bytes([weights[-4] ^ 1]) + weights[-3:])
    with pytest.raises(UserError, match=r"The files of model\.pretrained have changed"):
        continue_run(model_directory, "child", TEXTS).run_all()

    shutil.rmtree(model_directory)
    assert continue_run(model_directory, "child", TEXTS).pretrain() == export_directory.parent


def test_parent_is_found_if_runs_directory_is_symlink(make_pipeline, continue_run, tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "work").mkdir(exist_ok=True)
    (tmp_path / "work/runs").symlink_to(tmp_path / "scratch")
    parent = make_pipeline("train.steps=2")
    pipeline = continue_run(parent.export(), "child", TEXTS, "corpus.seed=1")
    assert not read_sentences(pipeline, "validation") & read_sentences(parent, "train")
