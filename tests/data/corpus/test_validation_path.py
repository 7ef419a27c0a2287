"""`corpus.validation_path` is scored whole, and is kept out of the training text."""

import json

import pytest

from bertmill.cli.main import main
from bertmill.data.corpus import splits
from bertmill.runtime.errors import UserError
from support.corpus_data import generate_documents, write_corpus, write_json_lines
from support.corpus_samples import read_counts, read_documents
from support.recorded_runs import read_files

DOCUMENTS = generate_documents()
HELD_OUT_DOCUMENTS = [
    [sentence.replace("Doc", "Note") for sentence in sentences]
    for sentences in generate_documents(20, 1, chinese_fraction=0)
]


@pytest.fixture
def tiny_overrides(tiny_overrides):
    return [override for override in tiny_overrides if not override.startswith("corpus.validation_share")]


@pytest.fixture
def validation_path(tmp_path):
    return write_json_lines(tmp_path / "held_out.jsonl", map(" ".join, HELD_OUT_DOCUMENTS))


@pytest.fixture
def evaluate(tmp_path, capsys):
    def run_evaluate(model_directory, *overrides):
        main(
            ["evaluate", f"model.pretrained={model_directory}", f"workdir={tmp_path}/scoring", "workers=1", *overrides]
        )
        return json.loads(capsys.readouterr().out)

    return run_evaluate


def test_only_training_text_is_dropped(make_pipeline, tmp_path):
    shared_sentence = DOCUMENTS[3][1]
    validation_documents = [*HELD_OUT_DOCUMENTS, HELD_OUT_DOCUMENTS[0], [shared_sentence], [shared_sentence]]
    path = write_json_lines(tmp_path / "held_out.jsonl", map(" ".join, validation_documents))
    directory = make_pipeline(f"corpus.validation_path={path}").data.build_shards()

    assert read_documents(directory, ["validation"]) == list(map("\n".join, validation_documents))
    expected_documents = [[sentence for sentence in document if sentence != shared_sentence] for document in DOCUMENTS]
    assert read_documents(directory, ["train"]) == list(map("\n".join, expected_documents))
    assert read_counts(directory)["dropped"] == {"training_sentences_also_in_validation": 1}


def test_every_token_is_scored_whatever_the_corpus(make_pipeline, corpus, validation_path, tmp_path):
    extra_path = write_json_lines(tmp_path / "extra.jsonl", ["The old mill turns. " * 100])
    overrides = [f"corpus.validation_path=[{validation_path},{extra_path}]", "train.eval_examples=2"]
    pipeline = make_pipeline(*overrides)
    other_corpus = write_corpus(tmp_path / "other.jsonl", count=5, seed=2)
    mixed_pipeline = make_pipeline(*overrides, f"corpus.path=[{corpus},{other_corpus}]", "corpus.weights=[0,1]")
    assert read_files(pipeline.data.build_shards() / "validation") == (
        read_files(mixed_pipeline.data.build_shards() / "validation")
    )

    dataset = mixed_pipeline.data.build_dataset()
    stream, example_indices = dataset.get_validation_batch()
    vocabulary = dataset.vocabulary
    special_token_ids = {vocabulary.cls_token_id, vocabulary.sep_token_id}
    token_ids = [
        token_id for token_id in stream.get_unmasked_tokens(example_indices) if token_id not in special_token_ids
    ]
    texts = [*map(" ".join, HELD_OUT_DOCUMENTS), "The old mill turns. " * 100]
    assert sorted(token_ids) == sorted(vocabulary.tokenizer.encode(" ".join(texts), add_special_tokens=False).ids)
    batches = dataset.get_validation_batches_by_source()
    assert list(batches) == ["held_out", "extra"]
    assert sum(len(indices) for _, indices in batches.values()) == len(example_indices)


def test_validation_file_inside_corpus_directory_is_skipped(make_pipeline, tmp_path, capfd):
    (tmp_path / "texts").mkdir()
    corpus_path = write_corpus(tmp_path / "texts/train.jsonl")
    path = write_json_lines(tmp_path / "texts/valid.jsonl", map(" ".join, HELD_OUT_DOCUMENTS))
    (tmp_path / "link.jsonl").symlink_to(path)
    pipeline = make_pipeline(f"corpus.path={tmp_path}/texts", f"corpus.validation_path={tmp_path}/link.jsonl")
    assert [file.path for file in pipeline.data.sources.files[0]] == [corpus_path]
    assert "skipping the files of corpus.validation_path" in capfd.readouterr().err


def test_edited_validation_text_changes_fingerprint(make_pipeline, validation_path):
    directory = make_pipeline(f"corpus.validation_path={validation_path}").data.directories["prepare"]
    write_json_lines(validation_path, ["Another text."])
    assert make_pipeline(f"corpus.validation_path={validation_path}").data.directories["prepare"] != directory


def test_unusable_validation_text_is_rejected(make_pipeline, corpus, validation_path, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_WHOLE_VALIDATION_BYTES", 100_000)
    messages_by_path = {
        tmp_path / "missing.txt": r"corpus\.validation_path: .*missing\.txt does not exist",
        write_json_lines(tmp_path / "empty.jsonl", [" "]): r"corpus\.validation_path: there is no text",
        corpus: "covers every file",
        write_corpus(tmp_path / "copy.jsonl"): "leaves too few to train on",
        write_corpus(tmp_path / "large.jsonl", count=300): "expected at most 100,000",
    }
    for path, message in messages_by_path.items():
        with pytest.raises(UserError, match=message):
            make_pipeline(f"corpus.validation_path={path}").data.build_shards()
    with pytest.raises(UserError, match=r"corpus\.path is not set"):
        make_pipeline(f"corpus.validation_path={validation_path}", "corpus.path=[]").pretrain()


def test_training_text_of_initial_model_is_reported_and_kept(
    trained_pipeline, make_continued_pipeline, tmp_path, capfd
):
    document = read_documents(trained_pipeline.data.build_shards(), ["train"])[0].split("\n")[0]
    path = write_json_lines(tmp_path / "held_out.jsonl", [document, "An unseen sentence."])
    pipeline = make_continued_pipeline(
        f"model.pretrained={trained_pipeline.export()}", f"corpus.validation_path={path}"
    )
    assert read_documents(pipeline.data.build_shards(), ["validation"]) == [document, "An unseen sentence."]
    assert "were trained on 1 of the 2 distinct sentences" in capfd.readouterr().err


def test_evaluate_without_corpus_matches_training(make_pipeline, evaluate, validation_path):
    override = f"corpus.validation_path={validation_path}"
    pipeline = make_pipeline(override, "train.steps=2", "train.eval_examples=2")
    metrics = evaluate(pipeline.export(), override, "examples.seq_len=48", "train.precision=fp32")
    assert "val/unigram_loss" not in metrics
    for name in ("val/mlm_loss", "val/nsp_loss"):
        assert metrics[name] == pytest.approx(pipeline.run.last_row[name], rel=1e-5)


def test_evaluate_scores_single_sentence(trained_pipeline, evaluate, tmp_path):
    (tmp_path / "sentence.txt").write_text("The stone mill")
    metrics = evaluate(trained_pipeline.export(), f"corpus.validation_path={tmp_path}/sentence.txt")
    assert (metrics["tokens"], metrics["mlm_targets"], metrics["nsp_targets"]) == (5, 1, 0)
    assert metrics["val/mlm_loss"] > 0
    assert "val/nsp_loss" not in metrics
