"""A branch has its parent's vocabulary and, for an unchanged corpus, its data directories."""

import os
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from bertmill.config.loading import load_configs
from bertmill.config.resolution import resolve_config
from bertmill.data.corpus import splits
from bertmill.data.examples.store import WindowStore
from bertmill.data.vocab import stage as vocab_stage
from bertmill.pipeline.data_stages import ExamplesStage
from bertmill.pipeline.graph import build_stages
from bertmill.pipeline.lineage import list_parent_runs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError
from support.corpus_data import generate_documents, write_corpus, write_json_lines
from support.corpus_samples import read_counts, read_documents
from support.recorded_runs import read_files, read_sentences, record_run


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "mixed.jsonl")


@pytest.fixture
def parent(make_pipeline):
    return record_run(make_pipeline("name=parent"))


def make_branch(run, name="branch", workdir=None, seq_len=None, **corpus_settings):
    """Return the pipeline of a branch that has the recorded settings of `run`, except for the arguments."""
    config = run.config
    config = replace(
        config,
        name=name,
        workdir=str(workdir or run.directory.parents[1]),
        corpus=replace(config.corpus, **corpus_settings),
        examples=replace(config.examples, seq_len=seq_len or config.examples.seq_len),
        train=replace(config.train, branch_from=str(run.directory)),
    )
    return Pipeline(resolve_config(config))


def list_directory_names(pipeline):
    return {name: directory.name for name, directory in pipeline.data.directories.items()}


def test_new_length_needs_only_an_index_after_corpus_and_shards_are_deleted(parent, corpus):
    directories = parent.run.data_directories
    assert make_branch(parent.run).data.directories == directories
    corpus.unlink()
    shutil.rmtree(directories["prepare"])

    branch = make_branch(parent.run, seq_len=64)
    stages = build_stages([ExamplesStage(branch.data)])
    assert [stage.name for stage in stages if not stage.is_complete()] == ["prepare", "examples"]
    dataset = branch.data.build_dataset()
    assert dataset.directories | {"examples": directories["examples"]} == directories
    assert dataset.get_validation_batch()[0].seq_len == 64
    assert not directories["prepare"].exists()

    shutil.rmtree(directories["tokens"])
    with pytest.raises(UserError, match=f"The branch needs {directories['prepare']}, which was deleted"):
        make_branch(parent.run).data.build_dataset()


def test_deleted_data_of_parent_is_rebuilt_from_its_corpus(parent, tmp_path):
    expected_files = read_files(tmp_path / "work/data")
    shutil.rmtree(tmp_path / "work/data")
    make_branch(parent.run).data.build_dataset()
    assert read_files(tmp_path / "work/data") == expected_files


@pytest.mark.parametrize("supports_links", [True, False])
def test_branch_in_another_workdir_outlives_workdir_of_parent(parent, corpus, tmp_path, monkeypatch, supports_links):
    def reject_link(*_):
        raise OSError("Invalid cross-device link")

    if not supports_links:
        monkeypatch.setattr(os, "link", reject_link)
    corpus.unlink()
    branch = make_branch(parent.run, workdir=tmp_path / "other")
    assert [stage.name for stage in build_stages([ExamplesStage(branch.data)])] == ["vocab", "examples"]
    directories = record_run(branch).run.data_directories
    assert list_directory_names(branch) == {name: path.name for name, path in parent.run.data_directories.items()}
    assert read_files(directories["tokens"]) == read_files(parent.run.data_directories["tokens"])

    shutil.rmtree(tmp_path / "work")
    resumed_branch = Pipeline(branch.config)
    assert resumed_branch.data.restore_recorded_data(branch.run) == directories
    assert resumed_branch.data.build_dataset().directories == directories


def test_changed_corpus_keeps_vocabulary_and_excludes_training_text_of_ancestors(parent, corpus, tmp_path, monkeypatch):
    monkeypatch.delattr(vocab_stage, "train_vocabulary")
    other_corpus = write_corpus(tmp_path / "other.jsonl", seed=1)
    child = record_run(make_branch(parent.run, "child", path=[str(other_corpus)]))
    assert list_directory_names(make_branch(child.run, "sibling")) == list_directory_names(child)

    grandchild = record_run(make_branch(child.run, "grandchild", path=[str(corpus)], seed=1))
    assert read_files(grandchild.data.directories["vocab"])[Path("tokenizer.json")] == (
        (parent.data.directories["vocab"] / "tokenizer.json").read_bytes()
    )
    validation_sentences = read_sentences(grandchild, "validation")
    assert len(validation_sentences) > 20
    assert not validation_sentences & read_sentences(parent, "train")

    shutil.rmtree(parent.run.directory)
    shutil.rmtree(child.run.directory)
    assert Pipeline(grandchild.config).data.directories == grandchild.run.data_directories


def test_added_source_leaves_examples_of_earlier_source_unchanged(make_pipeline, corpus, tmp_path, monkeypatch):
    # As in a large corpus, a second source halves the validation text of the first one.
    monkeypatch.setattr(splits, "_MAX_VALIDATION_BYTES", 5000)
    monkeypatch.setattr(splits, "_MIN_SHARD_BYTES", 20_000)
    parent = record_run(make_pipeline("name=parent", "objective.masking=word"))
    old_validation_sentence = min(read_sentences(parent, "validation"))
    duplicate_text = " ".join(generate_documents()[0])
    texts = [" ".join(sentences).replace("Doc", "Note") for sentences in generate_documents(60, 1, chinese_fraction=0)]
    texts = [*(f"{text} {old_validation_sentence}" for text in texts), duplicate_text]
    # The parent's shards come first even if its source does not.
    paths = [str(write_json_lines(tmp_path / "notes.jsonl", texts)), str(corpus)]
    branch = record_run(make_branch(parent.run, path=paths))

    for name in ("prepare", "tokens", "words", "examples"):
        parent_directory = parent.data.directories[name]
        for path in parent_directory.glob("*/*"):
            assert path.samefile(branch.data.directories[name] / path.relative_to(parent_directory))
    parent_store = WindowStore(parent.data.directories, "examples", "train", 0)
    assert len(WindowStore(branch.data.directories, "examples", "train", 1)) == len(parent_store)
    counts = read_counts(branch.data.directories["prepare"])
    assert set(counts["validation"]["shard_sources"]) == {0, 1}
    assert counts["dropped"]["duplicate_documents"] == 1
    assert counts["train"]["documents"] == len(read_documents(branch.data.directories["prepare"], ["train"]))
    assert not read_sentences(branch, "validation") & read_sentences(branch, "train")

    # Removing the source again, or rebuilding the branch's data, gives the same shards.
    reduced_branch = make_branch(branch.run, "reduced", path=[str(corpus)])
    assert read_documents(reduced_branch.data.build_shards()) == read_documents(parent.data.build_shards())
    expected_files = read_files(branch.data.directories["prepare"])
    shutil.rmtree(branch.data.directories["prepare"])
    assert read_files(Pipeline(branch.config).data.build_shards()) == expected_files


def test_edited_corpus_is_prepared_again(parent, corpus, capfd):
    write_corpus(corpus, seed=1)
    assert make_branch(parent.run).data.directories["tokens"] != parent.run.data_directories["tokens"]
    assert "The corpus files have changed" in capfd.readouterr().err


def test_missing_new_source_is_rejected(parent, corpus, tmp_path):
    with pytest.raises(UserError, match=r"missing\.txt does not exist"):
        make_branch(parent.run, path=[str(corpus), str(tmp_path / "missing.txt")]).data.build_dataset()


def test_lineage_follows_branches_in_moved_workdir(parent, tmp_path):
    record_run(make_branch(parent.run))
    runs_directory = (tmp_path / "work").rename(tmp_path / "moved") / "runs"
    for model_path in ("checkpoints/step-00000001", "exports/step-00000001"):
        config = load_configs([f"model.pretrained={runs_directory}/branch/{model_path}"])[0]
        assert list_parent_runs(config) == [Run(runs_directory / "branch"), Run(runs_directory / "parent")]


def test_branch_of_released_run_keeps_its_directories_until_text_changes(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "release/1a935a9.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = Run(tmp_path / "work/runs/bert_tiny-english-65f3639c")
    paths = [tmp_path / "english.jsonl", tmp_path / "chinese.jsonl"]
    sources = list(map(str, paths))
    branch = record_run(make_branch(run, path=sources))
    assert branch.run.data_directories == run.data_directories

    paths[0].touch()
    for parent_run in (run, branch.run):
        assert make_branch(parent_run, "touched", path=sources).data.directories == run.data_directories
    write_corpus(paths[0])
    assert make_branch(run, "edited", path=sources).data.directories["tokens"] != run.data_directories["tokens"]
