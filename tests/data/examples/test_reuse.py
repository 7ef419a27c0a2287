"""A build that reuses earlier token stores tokenizes only new text, and equals a build from nothing."""

import shutil

import pytest

from bertmill.config.loading import load_configs
from bertmill.data.corpus import splits
from bertmill.data.vocab.cached_tokenizer import CachedTokenizer
from bertmill.pipeline.data_stages import DataStages
from bertmill.storage.executor import TOKENIZE_PASS, ArrayTask
from support.corpus_data import generate_documents, write_json_lines
from support.corpus_samples import read_documents
from support.recorded_runs import read_files

# The first document has no token, so the token store omits it.
OLD_TEXTS = ["\u200b", *(" ".join(sentences) for sentences in generate_documents())]
NEW_TEXTS = [" ".join(sentences).replace("Doc", "Note") for sentences in generate_documents(30, 1, chinese_fraction=0)]


@pytest.fixture
def plan_data(trained_pipeline, tmp_path, monkeypatch):
    """Return a function that plans the data of the named sources with a fixed vocabulary."""
    # As in a large corpus, a second source halves the validation text of the first, which moves its shard boundaries.
    monkeypatch.setattr(splits, "_MAX_VALIDATION_BYTES", 5000)
    monkeypatch.setattr(splits, "_MIN_SHARD_BYTES", 20_000)
    write_json_lines(tmp_path / "old.jsonl", OLD_TEXTS)
    write_json_lines(tmp_path / "new.jsonl", NEW_TEXTS)

    def create_stages(source_names, *overrides, array_task=None):
        paths = ",".join(f"{tmp_path}/{name}.jsonl" for name in source_names)
        common_overrides = [f"vocab.pretrained={trained_pipeline.export()}", "corpus.validation_share=0.1", "workers=1"]
        [config] = load_configs([*common_overrides, f"corpus.path=[{paths}]", f"workdir={tmp_path}/work", *overrides])
        return DataStages(config, array_task)

    return create_stages


@pytest.fixture
def tokenized_documents(monkeypatch):
    documents = []
    encode_all = CachedTokenizer.encode_all
    monkeypatch.setattr(
        CachedTokenizer, "encode_all", lambda tokenizer, texts: documents.extend(texts) or encode_all(tokenizer, texts)
    )
    return documents


def test_job_array_tokenizes_only_added_source(plan_data, tokenized_documents, tmp_path):
    old_directories = plan_data(["old"]).build_dataset().directories
    old_documents = set(read_documents(old_directories["prepare"]))
    shutil.rmtree(old_directories["prepare"])
    tokenized_documents.clear()
    for task_index in range(2):
        array_task = ArrayTask(TOKENIZE_PASS, task_index, task_count=2)
        plan_data(["old", "new"], array_task=array_task).run_array_task("tokens")
    directories = plan_data(["old", "new"]).build_dataset().directories

    new_documents = [text for text in read_documents(directories["prepare"]) if text not in old_documents]
    assert len(new_documents) == len(NEW_TEXTS)
    assert sorted(text for text in tokenized_documents if text.strip("\u200b")) == sorted(new_documents)
    shutil.rmtree(old_directories["tokens"])
    expected_directories = plan_data(["old", "new"], f"workdir={tmp_path}/fresh").build_dataset().directories
    for name, expected_directory in expected_directories.items():
        assert read_files(directories[name]) == read_files(expected_directory)


def test_corrupt_store_and_other_tokenizer_are_not_reused(plan_data, trained_pipeline, tmp_path):
    tokens = (trained_pipeline.export() / "vocab.txt").read_text().splitlines()
    (tmp_path / "vocab.txt").write_text("\n".join(reversed(tokens)))
    plan_data(["old"], f"vocab.pretrained={tmp_path}/vocab.txt").build_dataset()
    corrupt_path = plan_data(["old"]).build_dataset().directories["tokens"] / "train/000000.tokens.npy"
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-200] + bytes(200))

    directories = plan_data(["old", "new"]).build_dataset().directories
    expected_directories = plan_data(["old", "new"], f"workdir={tmp_path}/fresh").build_dataset().directories
    assert read_files(directories["tokens"]) == read_files(expected_directories["tokens"])


@pytest.mark.parametrize("kind", ["bpe", "word"])
def test_saved_vocabulary_is_recognized_after_import(make_pipeline, make_continued_pipeline, kind):
    directories = make_pipeline(f"vocab={kind}", "objective.masking=word").data.build_dataset().directories
    pipeline = make_continued_pipeline(f"vocab.pretrained={directories['vocab']}", "objective.masking=word")
    imported_directories = pipeline.data.build_dataset().directories
    for name in ("tokens", "words", "examples"):
        assert imported_directories[name] != directories[name]
        for path in directories[name].glob("*/*.npy"):
            assert path.samefile(imported_directories[name] / path.relative_to(directories[name]))


def test_continuing_from_export_in_another_workdir_tokenizes_nothing(
    trained_pipeline, make_continued_pipeline, tokenized_documents
):
    pipeline = make_continued_pipeline(f"model.pretrained={trained_pipeline.export()}")
    directories = pipeline.data.build_dataset().directories
    assert not tokenized_documents
    for name in ("prepare", "tokens", "examples"):
        assert read_files(directories[name] / "train") == read_files(trained_pipeline.data.directories[name] / "train")
