"""Tests of the WordPiece, BPE, word-level and character-level vocabularies, and of their coverage statistics."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from bertmill.cli.main import main
from bertmill.config.schema import VOCABULARY_KINDS
from bertmill.data.corpus.shards import list_shard_paths
from bertmill.data.vocab.stage import compute_coverage_statistics, sample_documents
from bertmill.data.vocab.trainers import train_vocabulary
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.storage.atomic import read_manifest
from support.commands import run_cli_subprocess
from support.corpus_data import generate_documents, read_shard, write_corpus

TRAINING_TEXTS = ["\n".join(sentences) for sentences in generate_documents()]
SAMPLE_TEXT = "The Miller's CAFÉ grinds 山水 がっ unbreakable millstones."
TRANSFORMERS_4_DIRECTORY = Path(sys.prefix, "transformers4")  # The Makefile installs it there.
TRANSFORMERS_4_SCRIPT = """
import json
import sys

import transformers

assert transformers.__version__.startswith("4.")
text, *directories = sys.argv[1:]
tokenizers = [transformers.AutoTokenizer.from_pretrained(directory) for directory in directories]
print(json.dumps([dict(tokenizer(text, text)) for tokenizer in tokenizers]))
"""


def tokenize_text(kind, text):
    vocabulary = Vocabulary(train_vocabulary(kind, TRAINING_TEXTS, 400, lowercase=True))
    token_ids = vocabulary.cached_tokenizer.encode([text]).tokens
    return " ".join(vocabulary.tokens[token_id] for token_id in token_ids)


def test_train_vocabulary_gives_expected_tokens_for_each_kind():
    assert tokenize_text("wordpiece", "Mills 山水.") == "mill ##s 山 水 ."
    assert tokenize_text("bpe", "Mill 山水.") == "mill</w> 山</w> 水</w> .</w>"
    assert tokenize_text("word", "Mill mills 山水") == "mill [UNK] 山 水"
    assert tokenize_text("char", "Mill 山") == "m ##i ##l ##l 山"


def test_bpe_training_stops_at_vocab_size_or_when_no_pair_occurs_twice():
    assert train_vocabulary("bpe", TRAINING_TEXTS, 200, lowercase=True).get_vocab_size() == 200
    token_to_id = train_vocabulary("bpe", ["wheel wheel grain 山"], 5000, lowercase=True).get_vocab()
    assert "wheel</w>" in token_to_id
    assert "山</w>" in token_to_id
    assert not {"gr", "ra", "ai", "in</w>", "山"} & token_to_id.keys()


def test_vocab_stage_writes_identical_bytes_in_every_process(tiny_overrides, tmp_path):
    arguments = ["vocab", "--multirun", *tiny_overrides, f"vocab={','.join(VOCABULARY_KINDS)}"]
    directories_by_process = []
    for worker_count in (1, 2, 3):
        process = run_cli_subprocess(*arguments, f"workdir={tmp_path}/{worker_count}", f"workers={worker_count}")
        directories_by_process.append(process.stdout.split())
    for directories in zip(*directories_by_process, strict=True):
        for file_name in ("tokenizer.json", "vocab.txt"):
            assert len({Path(directory, file_name).read_bytes() for directory in directories}) == 1


def test_exported_tokenizer_of_each_kind_gives_same_ids_in_transformers_4_and_5(make_pipeline):
    expected_encodings = {}
    for kind in VOCABULARY_KINDS:
        for lowercase in (True, False):
            pipeline = make_pipeline(
                f"vocab={kind}", f"vocab.lowercase={lowercase}", "objective.masking=word", "train.steps=2"
            )
            vocabulary = pipeline.data.build_dataset().vocabulary
            segment_ids = [*vocabulary.cached_tokenizer.encode([SAMPLE_TEXT]).tokens.tolist(), vocabulary.sep_token_id]
            expected_encodings[str(pipeline.export())] = {
                "input_ids": [vocabulary.cls_token_id, *segment_ids, *segment_ids],
                "token_type_ids": [0] + [0] * len(segment_ids) + [1] * len(segment_ids),
                "attention_mask": [1] * (2 * len(segment_ids) + 1),
            }
    for export_directory, expected in expected_encodings.items():
        hf_tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
        assert dict(hf_tokenizer(SAMPLE_TEXT, SAMPLE_TEXT)) == expected

    if not TRANSFORMERS_4_DIRECTORY.exists():
        pytest.skip("transformers 5 matches, but version 4 is not installed; `make test` installs it")
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4_DIRECTORY), "USE_TORCH": "0"}
    command = [sys.executable, "-c", TRANSFORMERS_4_SCRIPT, SAMPLE_TEXT, *expected_encodings]
    completed_process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert completed_process.returncode == 0, completed_process.stderr
    assert json.loads(completed_process.stdout) == list(expected_encodings.values())


def test_coverage_statistics_are_reported_per_script():
    vocabulary = Vocabulary(train_vocabulary("wordpiece", TRAINING_TEXTS, 400, lowercase=True))
    statistics = compute_coverage_statistics(vocabulary, ["mill mills 山水龘山 мир."])
    assert statistics["unknown_rate"] == 2 / 9
    assert statistics["scripts"]["Latin"] == {"share": 3 / 9, "unknown_rate": 0, "tokens_per_word": 1.5}
    assert statistics["scripts"]["Han"] == {"share": 4 / 9, "unknown_rate": 0.25, "tokens_per_word": 1}
    assert statistics["scripts"]["Cyrillic"]["unknown_rate"] == 1


def test_sample_documents_is_deterministic_and_oversamples_small_source(make_pipeline, tmp_path):
    large_path = write_corpus(tmp_path / "large.jsonl", count=3000, chinese_fraction=0)
    small_path = write_corpus(tmp_path / "small.jsonl", count=20, chinese_fraction=1)
    pipeline = make_pipeline(f"corpus.path=[{large_path},{small_path}]")
    shard_paths = list_shard_paths(pipeline.data.build_shards(), "train")
    shards = pipeline.data.artifacts["prepare"]
    target_bytes = shard_paths[0].stat().st_size // 10
    documents = list(sample_documents(shards, "train", target_bytes))
    assert documents == list(sample_documents(shards, "train", target_bytes))
    assert 150 < sum(document.startswith("Doc") for document in documents) < 400
    assert sum(document.startswith("文") for document in documents) > len(read_shard(shard_paths[1])) / 2


def test_compare_and_inspect_print_tokenized_text(tiny_overrides, capsys):
    main(["compare", *tiny_overrides, "inspect.text=Mill. 山"])
    output = capsys.readouterr().out
    assert "Han: tokens per character" in output
    assert "bpe  mill</w> .</w> 山</w>" in output
    assert "char  m ##i ##l ##l . 山" in output
    main(["inspect", *tiny_overrides, "vocab=char", "inspect.text=Mill"])
    assert "m ##i ##l ##l\n" in capsys.readouterr().out


@pytest.mark.parametrize("languages", [["en"], ["zh"], ["en", "zh"]], ids=str)
def test_vocab_stage_on_wikipedia_has_low_unknown_rate(make_continued_pipeline, real_data, languages):
    sources = ",".join(f"{real_data}/corpora/{language}-wikipedia/wiki_0*" for language in languages)
    vocab_directory = make_continued_pipeline(f"corpus.path=[{sources}]").data.build_vocab()
    assert read_manifest(vocab_directory, 1)["counts"]["unknown_rate"] < 0.001
