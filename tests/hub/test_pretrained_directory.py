"""A third-party model directory gives the token ids of transformers, or one error before any work."""

import json
import shlex
import shutil
import sys
from fnmatch import fnmatch

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertmill
from bertmill.data.vocab.tokenizer import compute_tokenizer_digests, import_tokenizer, save_tokenizer
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.hub import download
from bertmill.hub.family import TransformersFamily
from bertmill.hub.identity import compute_model_fingerprint
from bertmill.runtime.errors import UserError
from support.hf_models import TOKENS, save_hf_bert, write_files
from support.task_data import generate_reviews, write_json_lines

TEXT = "The Sluice-gate [E1] café SLUICE mills 山水 [unused1] [e1] sluicegate"
NEXT_ID = len(TOKENS)
# The keys of the bert_config.json of the first BERT releases, apart from dropout and initialization.
BERT_CONFIG_KEYS = {*TransformersFamily.size_keys.values(), "hidden_act", "type_vocab_size"}
MECAB_CONFIG = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}


@pytest.fixture
def model_directory(tmp_path):
    return save_hf_bert(tmp_path / "model")


@pytest.mark.parametrize("has_tokenizer_json", [False, True])
@pytest.mark.parametrize(
    "files",
    [
        {},
        {"tokenizer_config.json": {"do_lower_case": False}},
        {"tokenizer_config.json": {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False}},
        {"added_tokens.json": {"sluice-gate": NEXT_ID + 1, "sluice": NEXT_ID}},
        {
            "added_tokens.json": {"[E1]": NEXT_ID, "[MASK]": TOKENS.index("[MASK]")},
            "special_tokens_map.json": {"additional_special_tokens": ["[E1]", "[unused1]"]},
        },
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    NEXT_ID: {"content": "sluice", "single_word": True, "normalized": True},
                    NEXT_ID + 1: {"content": "[E1]", "special": True, "normalized": False},
                },
                "additional_special_tokens": ["[E1]"],
            },
            "added_tokens.json": {"mills": NEXT_ID},
        },
    ],
    ids=["defaults", "cased", "options", "added_tokens", "markers", "added_tokens_decoder"],
)
def test_imported_and_reexported_tokenizer_match_transformers(model_directory, tmp_path, files, has_tokenizer_json):
    if has_tokenizer_json:
        import_tokenizer(model_directory / "vocab.txt").save(str(model_directory / "tokenizer.json"))
    write_files(model_directory, files)
    expected_ids = transformers.AutoTokenizer.from_pretrained(model_directory)(TEXT, add_special_tokens=False).input_ids
    tokenizer = import_tokenizer(model_directory)
    assert Vocabulary(tokenizer).cached_tokenizer.encode([TEXT]).tokens.tolist() == expected_ids

    export_directory = tmp_path / "export"
    export_directory.mkdir()
    save_tokenizer(tokenizer, export_directory)
    assert transformers.AutoTokenizer.from_pretrained(export_directory)(TEXT).input_ids[1:-1] == expected_ids
    assert import_tokenizer(export_directory).encode(TEXT).ids[1:-1] == expected_ids


def test_tokenizer_digests_change_only_with_settings_that_take_effect(model_directory):
    write_files(model_directory, {"tokenizer_config.json": {"do_lower_case": False}})
    digests = compute_tokenizer_digests(model_directory)
    # One for vocab.txt and one for tokenizer_config.json, as in the names of released artifacts.
    assert len(digests) == 2
    write_files(model_directory, {"special_tokens_map.json": {"mask_token": "[MASK]"}})
    assert compute_tokenizer_digests(model_directory) == digests
    write_files(model_directory, {"added_tokens.json": {"sluice": NEXT_ID}})
    assert compute_tokenizer_digests(model_directory) != digests


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer_config.json": MECAB_CONFIG}, "BertJapaneseTokenizer with word_tokenizer_type=mecab"),
        ({"config.json": {"tokenizer_class": "RoFormerTokenizer"}}, "got RoFormerTokenizer"),
        ({"tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["code.Own", None]}}}, "custom code"),
        ({"tokenizer_config.json": {"mask_token": "<mask>"}}, "got <mask>"),
        ({"added_tokens.json": {"sluice": NEXT_ID + 2}}, f"declared with id {NEXT_ID + 2}"),
        ({"vocab.txt": "\n".join([*TOKENS, "Mill"])}, "do_lower_case is not set"),
        ({"config.json": {"vocab_size": 8}}, f"has {NEXT_ID} tokens, but config.json has vocab_size=8"),
        ({"config.json": {"model_type": "deberta-v2"}}, "got deberta-v2"),
        ({"config.json": {"hidden_size": "8"}}, "positive integer for hidden_size"),
        ({"config.json": {"num_attention_heads": 3}}, "multiple of num_attention_heads=3"),
    ],
)
def test_unsupported_model_is_rejected_before_download_or_work(
    model_directory, make_continued_pipeline, tmp_path, monkeypatch, files, message
):
    write_files(model_directory, files)
    source = f"model.pretrained={model_directory}"
    task = f"task.train={write_json_lines(tmp_path / 'train.jsonl', generate_reviews(20))}"
    for overrides in ([source], [source, task, "task.init=random"]):
        with pytest.raises(UserError, match=message):
            make_continued_pipeline(*overrides).run_all()
    assert not (tmp_path / "work").exists()

    snapshot_directory = mock_hub(monkeypatch, model_directory)
    with pytest.raises(UserError, match=message):
        bertmill.load("owner/name")
    assert not (snapshot_directory / "model.safetensors").exists()


def mock_hub(monkeypatch, model_directory):
    """Serve `model_directory` under every Hub name, and return the directory that receives the downloads."""
    snapshot_directory = model_directory.with_name("snapshot")
    snapshot_directory.mkdir()

    def copy_files(repository_id, allow_patterns):
        for path in model_directory.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot_directory)
        return snapshot_directory

    monkeypatch.setattr(download, "snapshot_download", copy_files)
    monkeypatch.setattr(download, "_download_files", download._download_files.__wrapped__)
    return snapshot_directory


def test_hub_download_includes_added_tokens(model_directory, monkeypatch):
    write_files(model_directory, {"added_tokens.json": {"sluice": NEXT_ID}})
    mock_hub(monkeypatch, model_directory)
    [hidden_states], _ = bertmill.load("owner/name").encode(["sluice"])
    assert len(hidden_states) == 3


def assert_logits_match(model, hf_model):
    input_ids = [TOKENS.index(token) for token in ("[CLS]", "the", "mill", "[SEP]")]
    torch.testing.assert_close(model(["the mill"])[0], hf_model(torch.tensor([input_ids])).logits[0])


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_bert_config_json_loads(model_directory, monkeypatch, is_on_hub):
    hf_model = transformers.BertForMaskedLM.from_pretrained(model_directory)
    config_path = model_directory / "config.json"
    sizes = {key: value for key, value in json.loads(config_path.read_text()).items() if key in BERT_CONFIG_KEYS}
    config_path.unlink()
    write_files(model_directory, {"bert_config.json": sizes})
    mock_hub(monkeypatch, model_directory)
    assert_logits_match(bertmill.load("owner/name" if is_on_hub else model_directory), hf_model)
    fingerprint = compute_model_fingerprint(model_directory)
    write_files(model_directory, {"bert_config.json": {"num_attention_heads": 1}})
    assert compute_model_fingerprint(model_directory) != fingerprint


@pytest.fixture
def sharded_directory(model_directory):
    hf_model = transformers.BertForMaskedLM.from_pretrained(model_directory)
    directory = shutil.copytree(
        model_directory, model_directory.with_name("sharded"), ignore=shutil.ignore_patterns("*.safetensors")
    )
    hf_model.save_pretrained(directory, max_shard_size="2KB")
    assert len(list(directory.glob("*.safetensors"))) > 2
    return directory


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_sharded_safetensors_load(sharded_directory, monkeypatch, is_on_hub):
    mock_hub(monkeypatch, sharded_directory)
    model = bertmill.load("owner/name" if is_on_hub else sharded_directory)
    assert_logits_match(model, transformers.BertForMaskedLM.from_pretrained(sharded_directory))


def test_damaged_shard_changes_fingerprint_and_is_reported(sharded_directory):
    fingerprint = compute_model_fingerprint(sharded_directory)
    shard_path = max(sharded_directory.glob("*.safetensors"))
    shard_path.write_bytes(shard_path.read_bytes()[:-4])
    assert compute_model_fingerprint(sharded_directory) != fingerprint
    with pytest.raises(UserError, match=f"{shard_path.name} are corrupt"):
        bertmill.load(sharded_directory)
    shard_path.unlink()
    with pytest.raises(UserError, match=f"is missing {shard_path.name}"):
        bertmill.load(sharded_directory)


@pytest.mark.parametrize("weight_map", [None, {}, {"weight": 1}, {"weight": "../model/model.safetensors"}], ids=str)
def test_invalid_weights_index_is_rejected(sharded_directory, weight_map):
    write_files(sharded_directory, {"model.safetensors.index.json": {"weight_map": weight_map}})
    with pytest.raises(UserError, match=r"index\.json is corrupt"):
        bertmill.load(sharded_directory)


@pytest.mark.parametrize(
    "hf_config",
    [{"model_type": "albert"}, {"hidden_act": "relu"}, {"vocab_size": 8}, {"num_hidden_layers": 2}],
    ids=str,
)
def test_teacher_error_names_its_key_and_keeps_its_path(tmp_path, make_continued_pipeline, hf_config):
    directory = save_hf_bert(tmp_path / "model.pretrained")
    write_files(directory, {"config.json": hf_config})
    with pytest.raises(UserError, match=r"^objective\.teacher") as error:
        make_continued_pipeline(f"objective.teacher={directory}").pretrain()
    assert str(tmp_path / "objective.teacher") not in str(error.value)


def test_legacy_weights_load_after_suggested_conversion(model_directory, monkeypatch):
    expected = bertmill.load(model_directory)(["the mill"])
    weights = load_file(model_directory / "model.safetensors")
    torch.save(weights, model_directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"before torch 1\.6") as error:
        bertmill.load(model_directory)
    script, path = shlex.split(str(error.value).partition("python -c ")[2])
    monkeypatch.setattr(sys, "argv", ["-c", path])
    exec(script)
    torch.testing.assert_close(bertmill.load(model_directory)(["the mill"]), expected)
