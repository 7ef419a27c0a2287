"""The tokenizers of RoBERTa, XLM-R and DistilBERT, from the import to features and exports, against transformers."""

import json
import os
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pytest
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers

from bertmill.data.examples.word_boundaries import find_word_starts
from bertmill.data.vocab import token_text
from bertmill.data.vocab.hf_settings import SETTINGS_FILE_NAMES
from bertmill.data.vocab.stage import compute_coverage_statistics
from bertmill.data.vocab.template import BERT_TEMPLATE, DISTILBERT_TEMPLATE, ROBERTA_TEMPLATE
from bertmill.data.vocab.tokenizer import VOCABULARY_FILE_NAMES, import_tokenizer, save_tokenizer
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example
from bertmill.tasks.features import InputBuilder, collate_features
from bertmill.tasks.question_answering import Answer, QuestionAnsweringTask
from bertmill.tasks.token_classification import TokenClassificationTask
from support.tiny_tokenizers import TOKENIZER_BUILDERS, TRAINING_TEXTS, build_roberta_tokenizer, list_unigram_pieces

HUB_NAMES = ["FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilbert-base-uncased"]
TRANSFORMERS_4_DIRECTORY = Path(sys.prefix, "transformers4")
PRINT_IDS_SCRIPT = """
import json, sys, transformers
for directory in sys.argv[2:]:
    print(json.dumps(dict(transformers.AutoTokenizer.from_pretrained(directory)(*json.loads(sys.argv[1])))))
"""
TEXT_PAIR = ["The <mask> grinds  the grain, [MASK].", " Ｍill 中国人民\u00a0😀 café\t"]
FRAGMENTS = [
    *[
        "the",
        "The",
        "mill",
        "doesn't",
        "'s",
        "10",
        "café",
        "e\u0301",
        "Мельница",
        "中国",
        "人民",
        "。",
        "龘",
        "한국어",
        "Ａ",
    ],
    *[" ", " ", " ", "  ", "\t", "\r", "\u00a0", "\u3000", "\u2003", "\u0085", "\u200b", "\x00", "\x1c", "\u0301"],
    *[".", ",", "(", "’", "▁", "Ġ", "😀", "👩\u200d💻", "[SEP]", "[MASK]", "<", "s>"],
]
ROBERTA_SPECIAL_TOKENS = ROBERTA_TEMPLATE.special_tokens


def generate_lines(fragments):
    return st.lists(st.sampled_from(fragments), max_size=12).map("".join)


@dataclass
class TokenizerCase:
    name: str
    directory: Path
    vocabulary: Vocabulary
    reference: transformers.PreTrainedTokenizerBase

    def __repr__(self):
        return self.name


def load_case(name, directory):
    template = DISTILBERT_TEMPLATE if "distilbert" in name else ROBERTA_TEMPLATE
    vocabulary = Vocabulary(import_tokenizer(directory, template), template)
    return TokenizerCase(name, directory, vocabulary, transformers.AutoTokenizer.from_pretrained(directory))


def download_case(name):
    return load_case(name, Path(snapshot_download(name, allow_patterns=[*VOCABULARY_FILE_NAMES, *SETTINGS_FILE_NAMES])))


@pytest.fixture(scope="module")
def tiny_cases(tmp_path_factory):
    cases = {}
    for name, build_tokenizer in TOKENIZER_BUILDERS.items():
        directory = tmp_path_factory.mktemp(name)
        build_tokenizer().save_pretrained(directory)
        cases[name] = load_case(name, directory)
    return cases


@pytest.fixture(
    scope="module", params=[*TOKENIZER_BUILDERS, *(pytest.param(name, marks=pytest.mark.slow) for name in HUB_NAMES)]
)
def case(request, tiny_cases):
    return tiny_cases.get(request.param) or download_case(request.param)


def encode_documents(vocabulary, documents):
    shard = vocabulary.cached_tokenizer.encode_all(documents)
    return [shard.tokens[start:stop].tolist() for start, stop in pairwise(shard.documents)]


def encode_plain_text(reference, texts):
    return reference(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]


def encode_pair_without_token_types(reference):
    """Return the model inputs of TEXT_PAIR. The Hub's DistilBERT tokenizer adds token types that its model lacks."""
    return dict(reference(*TEXT_PAIR, return_token_type_ids=False))


def split_words(vocabulary, document, dictionary=()):
    shard = vocabulary.cached_tokenizer.encode([document])
    word_offsets = np.flatnonzero(find_word_starts(shard, vocabulary, dictionary))
    return [vocabulary.tokenizer.decode(word.tolist()).strip() for word in np.split(shard.tokens, word_offsets[1:])]


def test_import_matches_transformers(case):
    encoding = case.vocabulary.tokenizer.encode(*TEXT_PAIR)
    expected = case.reference(*TEXT_PAIR, return_offsets_mapping=True)
    assert encoding.ids == expected["input_ids"]
    assert encoding.offsets == expected["offset_mapping"]
    for key in BERT_TEMPLATE.special_tokens_map:
        assert getattr(case.vocabulary, f"{key}_id") == getattr(case.reference, f"{key}_id")


def test_export_matches_original_in_transformers(case, tmp_path):
    save_tokenizer(case.vocabulary.tokenizer, tmp_path, case.vocabulary.template)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert dict(exported(*TEXT_PAIR)) == encode_pair_without_token_types(case.reference)
    assert isinstance(case.reference, type(exported))
    assert import_tokenizer(tmp_path).to_str() == case.vocabulary.tokenizer.to_str()


@pytest.mark.skipif(not TRANSFORMERS_4_DIRECTORY.exists(), reason="`make test` installs transformers 4")
@pytest.mark.parametrize("source", ["tiny", pytest.param("hub", marks=pytest.mark.slow)])
def test_exports_have_same_ids_in_transformers_4(tiny_cases, tmp_path, source):
    build_roberta_tokenizer(add_prefix_space=True).save_pretrained(tmp_path)
    cases = (
        [*tiny_cases.values(), load_case("prefixed", tmp_path)] if source == "tiny" else map(download_case, HUB_NAMES)
    )
    expected_by_directory = {}
    for index, case in enumerate(cases):
        directory = tmp_path / str(index)
        directory.mkdir()
        save_tokenizer(case.vocabulary.tokenizer, directory, case.vocabulary.template)
        expected_by_directory[directory] = encode_pair_without_token_types(case.reference)
    command = [sys.executable, "-c", PRINT_IDS_SCRIPT, json.dumps(TEXT_PAIR), *expected_by_directory]
    environment = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4_DIRECTORY), "USE_TORCH": "0"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert list(map(json.loads, process.stdout.splitlines())) == list(expected_by_directory.values())


def test_export_that_roberta_class_would_change_uses_generic_class(tiny_cases, tmp_path):
    tokenizer = import_tokenizer(tiny_cases["roberta"].directory)
    tokenizer.normalizer = normalizers.Lowercase()
    save_tokenizer(tokenizer, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path)(*TEXT_PAIR)["input_ids"]
        == tokenizer.encode(*TEXT_PAIR).ids
    )


@pytest.mark.parametrize("file_name", ["", "vocab.json"])
@pytest.mark.parametrize(("prefix", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_vocab_json_with_merges_matches_tokenizer_json(tiny_cases, tmp_path, file_name, prefix, newline):
    case = tiny_cases["roberta"]
    case.vocabulary.tokenizer.model.save(str(tmp_path))
    for path in tmp_path.iterdir():
        path.write_text(prefix + path.read_text("utf-8"), "utf-8", newline=newline)
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    assert import_tokenizer(tmp_path / file_name).encode(*TEXT_PAIR).ids == case.reference(*TEXT_PAIR)["input_ids"]


def test_special_tokens_come_from_vocabulary_in_any_family(tiny_cases):
    assert Vocabulary(tiny_cases["roberta"].vocabulary.tokenizer, BERT_TEMPLATE).template == ROBERTA_TEMPLATE
    assert Vocabulary(tiny_cases["distilbert"].vocabulary.tokenizer, ROBERTA_TEMPLATE).template == DISTILBERT_TEMPLATE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "XLMRobertaTokenizerFast"}, "expects a Unigram model, but tokenizer.json has a BPE model"),
        ({"tokenizer_class": "RobertaTokenizer", "cls_token": "</s>"}, "expected cls_token=<s>, got </s>"),
    ],
)
def test_contradictory_settings_are_rejected(tiny_cases, tmp_path, settings, message):
    save_tokenizer(tiny_cases["roberta"].vocabulary.tokenizer, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message):
        import_tokenizer(tmp_path)


@given(data=st.data())
def test_cached_tokenizer_matches_transformers(case, data):
    # Even with split_special_tokens, XLMRobertaTokenizer turns a literal "<s>" into the special token.
    is_unigram = "xlm" in case.name
    fragments = (
        [fragment for fragment in FRAGMENTS if fragment != "s>"]
        if is_unigram
        else [*FRAGMENTS, *ROBERTA_SPECIAL_TOKENS]
    )
    documents = data.draw(st.lists(generate_lines(fragments), min_size=1, max_size=5))
    assert encode_documents(case.vocabulary, documents) == encode_plain_text(case.reference, documents)


@pytest.fixture(scope="module")
def unigram_without_special_pieces():
    pieces = [
        (f"{piece} " if piece in ROBERTA_SPECIAL_TOKENS else piece, score) for piece, score in list_unigram_pieces()
    ]
    return transformers.XLMRobertaTokenizer(vocab=pieces)


@given(text=generate_lines(["the", " ", "中", "😀", *ROBERTA_SPECIAL_TOKENS]))
def test_literal_special_token_is_plain_text_in_unigram(tiny_cases, unigram_without_special_pieces, text):
    vocabulary = tiny_cases["xlm-roberta"].vocabulary
    expected_ids = encode_plain_text(unigram_without_special_pieces, [text])
    assert encode_documents(vocabulary, [text]) == expected_ids
    assert [encoding.ids for encoding in InputBuilder(vocabulary, 64).encode([text])] == expected_ids


def test_sentences_are_tokenized_as_in_running_text(case):
    documents = [
        "The mill grinds.\nThe miller sells.\n한국어 (or 11)!",
        "我们在学习。\n他们在工作。\n𪚥人民。\nThe mill.",
    ]
    texts = ["The mill grinds. The miller sells. 한국어 (or 11)!", "我们在学习。他们在工作。𪚥人民。 The mill."]
    assert encode_documents(case.vocabulary, documents) == encode_plain_text(case.reference, texts)
    assert len(case.vocabulary.cached_tokenizer.encode(documents).sentences) == 8


@pytest.mark.parametrize("name", ["roberta", "xlm-roberta"])
def test_word_starts_follow_text(tiny_cases, name, monkeypatch):
    vocabulary = tiny_cases[name].vocabulary
    document = "The millers (café) Мельница!\n我们喜欢北京大学"
    expected_words = ["The", "millers", "(", "café", ")", "Мельница", "!", "我们", "喜欢", "北京大学"]
    assert split_words(vocabulary, document) == expected_words
    monkeypatch.setattr(token_text, "_CHUNK_TOKENS", 3)
    assert split_words(vocabulary, document) == expected_words
    assert split_words(vocabulary, "我们喜欢北京大学", dictionary=("我们喜欢",)) == ["我们喜欢", "北京大学"]


@given(text=generate_lines(FRAGMENTS))
def test_byte_level_word_never_starts_inside_character(tiny_cases, text):
    vocabulary = tiny_cases["roberta"].vocabulary
    assert "\ufffd" not in "".join(split_words(vocabulary, text))


def test_printable_tokens_show_spaces_and_bytes(tiny_cases):
    vocabulary = tiny_cases["roberta"].vocabulary
    [token_ids] = encode_documents(vocabulary, ["a the\x1b😀"])
    tokens = [vocabulary.printable_tokens[token_id] for token_id in token_ids]
    assert tokens == ["a", "▁the", r"\x1b", r"\xf0", r"\x9f", r"\x98", r"\x80"]


def test_coverage_counts_han_characters_as_words(tiny_cases):
    vocabulary = tiny_cases["roberta"].vocabulary
    [token_ids] = encode_documents(vocabulary, ["中国人民"])
    assert (
        compute_coverage_statistics(vocabulary, ["中国人民"])["scripts"]["Han"]["tokens_per_word"] == len(token_ids) / 4
    )


@pytest.mark.parametrize("max_length", [9, 16, 200])
def test_truncated_pairs_match_transformers(case, max_length):
    texts = [*TRAINING_TEXTS, "a"]
    for text_pairs in (texts[::-1], [None] * len(texts)):
        features = InputBuilder(case.vocabulary, max_length).encode_truncated(texts, text_pairs, Counter())
        expected = case.reference(
            texts, text_pairs[0] and text_pairs, truncation=True, max_length=max_length, return_token_type_ids=True
        )
        assert [sequence.input_ids.tolist() for sequence in features] == expected["input_ids"]
        expected_type_ids = np.concatenate(expected["token_type_ids"]).tolist()
        assert collate_features(features).token_type_ids.tolist()[: len(expected_type_ids)] == expected_type_ids


def test_split_words_match_transformers(case):
    words = ["The", "millers", ",", "café", "中国", "😀", "doesn't"]
    example = Example(1, words, label=["O"] * len(words))
    [sequence] = TokenClassificationTask(["O"]).build_features([example], InputBuilder(case.vocabulary, 64), Counter())
    reference = transformers.AutoTokenizer.from_pretrained(case.directory, add_prefix_space=True)
    expected = reference(words, is_split_into_words=True)
    assert sequence.input_ids.tolist() == expected["input_ids"]
    assert sequence.output_indices.tolist() == [expected.word_ids().index(index) for index in range(len(words))]


def test_question_windows_match_transformers(case):
    passage = " ".join(TRAINING_TEXTS)
    input_builder = InputBuilder(case.vocabulary, 32)
    task = QuestionAnsweringTask(["start", "end"])
    features = task.build_features([Example(1, "Who?", passage)], input_builder, Counter())
    overlap = len(features[0].metadata.offset_mapping) // 2
    expected = case.reference(
        "Who?",
        passage,
        truncation="only_second",
        max_length=32,
        stride=overlap,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    assert [sequence.input_ids.tolist() for sequence in features] == expected["input_ids"]
    for sequence, offsets in zip(features, expected["offset_mapping"], strict=True):
        assert list(map(tuple, sequence.metadata.offset_mapping.tolist())) == offsets[sequence.segment_a_length : -1]


@pytest.mark.parametrize("answer", ["Paris", "the grain", "10", "北京大学"])
def test_answer_is_decoded_from_its_own_targets(case, answer):
    passage = "They grind the grain in Paris, at 10 (or 11). 我们喜欢北京大学。"
    example = Example(1, "Where?", passage, [Answer(answer, passage.index(answer))])
    task = QuestionAnsweringTask(["start", "end"], allows_no_answer=False)
    features = task.build_features([example], InputBuilder(case.vocabulary, 128), Counter())
    [target] = task.build_targets(example, features, Counter())
    logits = np.zeros((len(features[0].input_ids), 2))
    logits[target, [0, 1]] = 10
    row = task.decode_outputs(example, features, [logits])
    assert (row["prediction"], row["start"]) == (answer, passage.index(answer))


@pytest.mark.parametrize("objective", ["mlm", "mlm_nsp"])
def test_pretraining_examples_have_roberta_layout(tiny_cases, make_continued_pipeline, objective):
    case = tiny_cases["roberta"]
    overrides = [f"vocab.pretrained={case.directory}", f"objective={objective}", "objective.masking=word"]
    dataset = make_continued_pipeline(*overrides).data.build_dataset()
    stream, _ = dataset.get_train_batch(1)
    example_indices = range(stream.example_count)
    batch = stream.collate_examples(example_indices)
    assert not batch.token_type_ids.any()
    assert batch.lengths.max() == stream.seq_len
    assert batch.count_targets() == stream.count_targets(example_indices)
    assert dataset.sizes.token_counts[stream.seq_len].sum() == pytest.approx(len(batch.input_ids))

    token_ids = stream.get_unmasked_tokens(example_indices)
    layouts = set()
    for example_ids in np.split(token_ids, np.cumsum(batch.lengths)[:-1]):
        symbols = np.where(case.vocabulary.is_maskable[example_ids], -1, example_ids)
        layouts.add(tuple(symbols[np.r_[True, (symbols[1:] >= 0) | (symbols[:-1] >= 0)]].tolist()))
    assert layouts == ({(0, -1, 2)} if objective == "mlm" else {(0, -1, 2), (0, -1, 2, 2, -1, 2)})
    # One epoch has every token of the corpus once.
    expected_counts = np.load(dataset.directories["tokens"] / "token_counts.npy")
    assert np.bincount(token_ids, minlength=len(expected_counts))[4:].tolist() == expected_counts[4:].tolist()


@pytest.mark.slow
def test_cached_tokenizer_matches_transformers_on_real_text(case, real_data):
    with (real_data / "tasks/chnsenticorp/dev.tsv").open(encoding="utf-8") as file:
        texts = [line.rstrip("\n") for line in islice(file, 1000)]
    book = (real_data / "formats/gutenberg_11-0_bom_crlf.txt").read_text("utf-8-sig")
    texts += book.split("\n") + (real_data / "formats/sanguo.gbk.txt").read_text("gb18030").split("\n")[:300]
    assert encode_documents(case.vocabulary, texts) == encode_plain_text(case.reference, texts)
