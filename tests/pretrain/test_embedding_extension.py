"""Continued pretraining with `vocab.extend`, against transformers."""

import pytest
import torch
import transformers

from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.inheritance import load_run_configs
from bertmill.runtime.errors import UserError
from support.commands import load_final_weights
from support.corpus_data import write_corpus
from support.corpus_samples import read_documents
from support.hf_families import MODEL_TYPES, save_hf_model
from support.hf_models import save_hf_bert

TEXT = "The miller grinds unbreakable grain, 山水 quickly."


@pytest.fixture
def make_extended_pipeline(make_continued_pipeline, tmp_path):
    corpus_path = write_corpus(tmp_path / "corpus.jsonl", count=30, chinese_fraction=0)
    overrides = [f"corpus.path={corpus_path}", "objective=mlm", "vocab.extend=12", "train.steps=4"]
    return lambda *extra: make_continued_pipeline(*overrides, f"model.pretrained={tmp_path / 'base'}", *extra)


def load_hf_model(directory):
    model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained(directory, output_loading_info=True)
    assert not loading_info["missing_keys"]
    return model, transformers.AutoTokenizer.from_pretrained(directory)


@pytest.mark.parametrize("model_type", ["bert", *MODEL_TYPES])
def test_export_has_same_ids_and_mean_embeddings_in_transformers(make_extended_pipeline, tmp_path, model_type, capsys):
    if model_type == "bert":
        # Its embedding matrix is padded.
        save_hf_bert(tmp_path / "base")
    else:
        save_hf_model(tmp_path / "base", model_type)
    pipeline = make_extended_pipeline("optim.lr=0")
    model, tokenizer = load_hf_model(pipeline.run_all())
    base_model, base_tokenizer = load_hf_model(tmp_path / "base")
    assert model.config.vocab_size == len(tokenizer) == len(base_tokenizer) + 12
    assert tokenizer.mask_token_id == base_tokenizer.mask_token_id
    assert tokenizer(TEXT).input_ids == pipeline.data.build_dataset().vocabulary.tokenizer.encode(TEXT).ids

    old_ids = slice(len(base_tokenizer))
    base_head = base_model.get_output_embeddings()
    head = model.get_output_embeddings()
    for tensor, base_tensor in [(head.weight, base_head.weight), (head.bias, base_head.bias)]:
        assert torch.equal(tensor[old_ids], base_tensor[old_ids])
        for token_id in range(len(base_tokenizer), len(tokenizer)):
            pieces = base_tokenizer.backend_tokenizer.model.tokenize(tokenizer.convert_ids_to_tokens(token_id))
            torch.testing.assert_close(tensor[token_id], base_tensor[[piece.id for piece in pieces]].mean(0))

    documents = read_documents(pipeline.data.build_shards(), ["train"])
    texts = [document.replace("\n", " ") for document in documents]
    before, after = (
        sum(map(len, hf_tokenizer(texts, add_special_tokens=False).input_ids))
        for hf_tokenizer in (base_tokenizer, tokenizer)
    )
    assert after < 0.9 * before
    assert pipeline.run.summary["extension"]["train_tokens"] == {"before": before, "after": after}
    assert f"12 new tokens shorten the training text by {1 - after / before:.1%}" in capsys.readouterr().err


def test_extended_run_resumes_branches_and_extends_again(make_extended_pipeline, tmp_path):
    save_hf_bert(tmp_path / "base")
    pipeline = make_extended_pipeline("train.keep_every=2", "name=first")
    run = pipeline.run
    pipeline.pretrain()
    weights = load_final_weights(run)
    run.final_checkpoint.rename(tmp_path / "final")
    for overrides in (["name=first"], [f"train.branch_from={run.get_checkpoint_directory(2)}"]):
        continued = Pipeline(load_run_configs([*overrides, f"workdir={pipeline.config.workdir}"])[0])
        continued.run_all()
        torch.testing.assert_close(load_final_weights(continued.run), weights, rtol=0, atol=0)
    assert pipeline.evaluate()["val/mlm_loss"] == pytest.approx(run.read_metrics(-1)[0]["val/mlm_loss"])

    second = make_extended_pipeline(f"model.pretrained={run.directory}")
    model, tokenizer = load_hf_model(second.run_all())
    _, first_tokenizer = load_hf_model(run.export_directory)
    assert model.config.vocab_size == len(first_tokenizer) + 12
    assert first_tokenizer.get_vocab().items() < tokenizer.get_vocab().items()
    assert tokenizer(TEXT).input_ids == second.data.build_dataset().vocabulary.tokenizer.encode(TEXT).ids


def test_extension_without_pretrained_model_is_rejected(make_pipeline):
    with pytest.raises(UserError, match=r"vocab\.extend=5 .* model\.pretrained, which is not set"):
        make_pipeline("vocab.extend=5").run_all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [(["task.train=a.csv"], "only to pretraining"), (["corpus.path=a", "objective.teacher=b"], "objective.teacher")],
)
def test_unused_extension_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        load_configs(["model.pretrained=a/b", "vocab.extend=5", *overrides])
