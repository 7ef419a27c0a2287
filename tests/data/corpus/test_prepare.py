"""The prepare stage on text formats: encodings, layouts, sentence splitting, deduplication and error messages."""

import bz2
import gzip
import json
import lzma
import os
import textwrap
from itertools import chain

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertmill.data.corpus import deduplication, ingest, splits
from bertmill.data.corpus.plain_text import split_documents, split_sentences
from bertmill.data.corpus.sections import split_into_sections
from bertmill.data.corpus.shards import SPLITS
from bertmill.data.files.text import TextFile
from bertmill.runtime.errors import UserError
from support.corpus_data import generate_documents, write_json_lines
from support.corpus_samples import (
    BLOCKS,
    EXPECTED_DOCUMENTS,
    JSON_LINES,
    LINES,
    WIKIEXTRACTOR_JSON,
    WIKIEXTRACTOR_TEXT,
    read_counts,
    read_documents,
)

FILE_CONTENTS = {
    "blocks.txt": BLOCKS,
    "lines.txt": LINES,
    "spaced.txt": LINES.replace("\n", "\n \n"),
    "records.jsonl": JSON_LINES,
    "wiki_00": WIKIEXTRACTOR_TEXT,
    "wiki_01": WIKIEXTRACTOR_JSON,
    "crlf.txt": BLOCKS.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr.txt": BLOCKS.replace("\n", "\r"),
    "utf16.jsonl": JSON_LINES.encode("utf-16"),
    "nfd.txt": BLOCKS.replace("é", "e\u0301").replace(" line", "\xa0line"),
    "bare-utf16.txt": BLOCKS.encode("utf-16-le"),
    "indented.txt": textwrap.indent(BLOCKS, "\u3000"),
    "gbk.txt": BLOCKS.encode("gb18030"),
    "a.txt.gz": gzip.compress(BLOCKS.encode(), mtime=0),
    "wiki_02.bz2": bz2.compress(WIKIEXTRACTOR_TEXT.encode()),
    "a.JSONL.xz": lzma.compress(JSON_LINES.encode()),
    "a.jsonl.zst": pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
}
GZIP_CONTENT = FILE_CONTENTS["a.txt.gz"]
ZSTD_CONTENT = FILE_CONTENTS["a.jsonl.zst"]


def join_without_whitespace(texts):
    return "".join("".join(texts).split())


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_prepare_reads_same_documents_from_every_text_format(prepare_file, file_name):
    shard_directory = prepare_file(file_name, FILE_CONTENTS[file_name])
    assert sorted(read_documents(shard_directory)) == EXPECTED_DOCUMENTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "gb18030"])
@pytest.mark.parametrize("prefix_length", range(3))
def test_text_file_detects_encoding_of_file_longer_than_sample(tmp_path, monkeypatch, encoding, prefix_length):
    monkeypatch.setattr("bertmill.data.files.text._ENCODING_SAMPLE_BYTES", 4096)
    sentences = chain.from_iterable(generate_documents(40, chinese_fraction=1))
    # The prefix moves the end of the sample to different bytes of a multibyte character.
    text = "x" * prefix_length + "\n".join(sentences)
    path = tmp_path / "a"
    path.write_bytes(text.encode(encoding))
    assert list(TextFile.open(path, None).iter_lines()) == text.split("\n")


def test_prepare_unwraps_hard_wrapped_book(prepare_file):
    sentences = list(chain.from_iterable(generate_documents(60, chinese_fraction=0)))
    paragraphs = [" ".join(sentences[start : start + 9]) for start in range(0, len(sentences), 9)]
    book = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in paragraphs)
    shard_directory = prepare_file("book.txt", book)
    prepared_sentences = "\n".join(read_documents(shard_directory)).split("\n")
    assert sorted(prepared_sentences) == sorted(sentences)
    assert read_counts(shard_directory)["documents_cut_into_sections"] == 1


def test_split_documents_unwraps_chinese_without_inserting_space():
    assert list(split_documents(["磨坊的", "轮子。"], "wrapped")) == ["磨坊的轮子。"]


@given(st.lists(st.text("ab 。.山")), st.sampled_from(["blocks", "lines", "file", "wrapped"]))
def test_split_documents_preserves_text_in_every_layout(lines, layout):
    assert join_without_whitespace(split_documents(lines, layout)) == join_without_whitespace(lines)


@given(st.text("Ab .!?\"'()。！”山\n"), st.integers(1, 5))
def test_sentence_and_section_splitting_preserve_text(text, section_count):
    expected = join_without_whitespace([text])
    assert join_without_whitespace(split_sentences(text)) == expected
    assert join_without_whitespace(split_into_sections(text, section_count)) == expected


def test_split_sentences_handles_abbreviations_chinese_and_line_breaks():
    text = "Dr. Lee paid $3.50 in the U.S. today. Was it fair? 他说：“好！”我们走吧。Heading\nEnd."
    assert split_sentences(text) == [
        "Dr. Lee paid $3.50 in the U.S. today.",
        "Was it fair?",
        "他说：“好！”",
        "我们走吧。",
        "Heading",
        "End.",
    ]


def test_prepare_counts_all_dropped_content(make_pipeline, tmp_path):
    corpus_directory = tmp_path / "语料 (1)"
    corpus_directory.mkdir()
    lines = LINES.splitlines()
    write_json_lines(corpus_directory / "a.jsonl", [*lines, "", None])
    write_json_lines(corpus_directory / "b.jsonl", [f" {line}\n" for line in lines[:7]])
    (corpus_directory / ".DS_Store").write_bytes(bytes(100))

    shard_directory = make_pipeline(f"corpus.path={corpus_directory}").data.build_shards()

    counts = read_counts(shard_directory)
    assert counts["dropped"] == {"duplicate_documents": 7, "empty_documents": 2, "stray_files": 1}
    assert counts["documents_read"] == 49
    assert sorted(read_documents(shard_directory)) == EXPECTED_DOCUMENTS
    assert read_documents(shard_directory, ["validation"])


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.jsonl", '{"text": "Fine."}\n{"text": "Torn', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"title": "x", "prose": "y"}', "line 1.*corpus.text_column.*title, prose"),
        ("a.jsonl", '{"text": 3}', "not a string"),
        ("wiki_00", WIKIEXTRACTOR_TEXT[:-10], "is truncated"),
        ("a.txt.gz", GZIP_CONTENT[:-200], "a.txt.gz cannot be read"),
        ("a.zst", ZSTD_CONTENT[:30] + bytes(300), "a.zst cannot be read"),
        ("b.gz", GZIP_CONTENT[:50] + b"\xff" * 90 + GZIP_CONTENT[140:], "b.gz cannot be read"),
        ("b.zst", BLOCKS, "b.zst cannot be read"),
        ("a.bin", bytes(range(256)) * 40, "not a text file"),
        ("a.txt", "\n\n", "no text"),
        ("a.txt", "One sentence.", "too small to hold out a validation split"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_prepare_reports_cause_of_invalid_text_file(prepare_file, file_name, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        prepare_file(file_name, content)


def test_prepare_rejects_json_array_record_over_length_limit(prepare_file, monkeypatch):
    monkeypatch.setattr("bertmill.data.files.records.MAX_LINE_CHARACTERS", 300_000)
    with pytest.raises(UserError, match=r"record 9: .* under 300,000 characters"):
        prepare_file("a.json", json.dumps(["long " * 10_000] * 8 + ["long " * 200_000]))


def test_prepare_rejects_line_over_length_limit(prepare_file, monkeypatch):
    monkeypatch.setattr("bertmill.data.files.text.MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match=r"line 2: .* under 100 characters"):
        prepare_file("a.txt", "Short.\n" + "long " * 50)


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.txt"])
def test_file_discovery_excludes_workdir_inside_corpus_directory(make_pipeline, tmp_path, pattern):
    file_name = os.fsdecode("语料.txt".encode("gbk"))
    (tmp_path / file_name).write_text(BLOCKS)
    first_vocab_directory = make_pipeline(f"corpus.path={tmp_path}{pattern}").data.build_vocab()
    second_vocab_directory = make_pipeline(f"corpus.path={tmp_path}{pattern}").data.build_vocab()
    assert first_vocab_directory == second_vocab_directory


def test_prepare_output_is_independent_of_chunk_sizes(make_pipeline, tmp_path, monkeypatch):
    lines = [" ".join(sentences) for sentences in generate_documents(300)]
    # Each file repeats half of the previous file.
    for file_index in range(6):
        start = 40 * file_index
        write_json_lines(tmp_path / f"{file_index}.jsonl", lines[start : start + 80])
    corpus_override = f"corpus.path={tmp_path}/*.jsonl"
    reference_directory = make_pipeline(corpus_override).data.build_shards()

    monkeypatch.setattr(ingest, "_READ_TASK_BYTES", 1000)
    monkeypatch.setattr(deduplication, "_BUCKET_BYTES", 800)
    monkeypatch.setattr(splits, "_DOCUMENT_CHUNK_SIZE", 7)
    chunked_directory = make_pipeline(corpus_override, f"workdir={tmp_path}/other").data.build_shards()

    assert read_documents(chunked_directory) == read_documents(reference_directory)
    assert read_counts(chunked_directory) == read_counts(reference_directory)
    assert read_counts(chunked_directory)["dropped"] == {"duplicate_documents": 200}
    assert len(set(read_documents(chunked_directory))) == 280


def test_layout_detection_ignores_single_blank_line(prepare_file):
    lines = [" ".join(sentences) for sentences in generate_documents(120)]
    shard_directory = prepare_file("a.txt", "\n".join([*lines[:50], "", *lines[50:]]))
    assert len(read_documents(shard_directory)) == 120


def test_shard_directory_loads_with_datasets_library(make_pipeline, tmp_path):
    import datasets

    shard_directory = make_pipeline().data.build_shards()
    dataset = datasets.load_dataset(str(shard_directory), cache_dir=str(tmp_path / "cache"))
    expected = {split: read_documents(shard_directory, [split]) for split in SPLITS}
    assert {split: list(dataset[split]["text"]) for split in dataset} == expected


def test_prepare_reads_same_real_articles_from_gzip_and_zstd(make_pipeline, real_data):
    gzip_directory = make_pipeline(f"corpus.path={real_data}/formats/wiki_en_zh.jsonl.gz").data.build_shards()
    zstd_directory = make_pipeline(f"corpus.path={real_data}/formats/wiki_en_zh.jsonl.zst").data.build_shards()
    assert read_documents(gzip_directory) == read_documents(zstd_directory)
    assert read_counts(gzip_directory)["documents_read"] == 200
