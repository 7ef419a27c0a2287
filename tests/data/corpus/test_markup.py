"""Files that are text but not prose."""

import json

import pytest

from bertmill.data.corpus.web_document import WEB_SUFFIXES
from bertmill.runtime.errors import UserError
from support.corpus_samples import LINES, read_corpus_file

TEXTS = LINES.splitlines()
MARKUP_CASES = {
    "news.dat": ("".join(f"<doc>\n<url>u</url>\n<content>{text}</content>\n</doc>\n" for text in TEXTS), "XML"),
    "article.nxml": (f'<!DOCTYPE article PUBLIC "a.dtd">\n<article><p>{LINES}</p></article>', "XML"),
    "declared.txt": (f'<?xml version="1.0"?>\n<a><b>{LINES}</b></a>', "XML"),
    "trec": (f"<DOC>\n<TEXT>\n{LINES}</TEXT>\n</DOC>\n", "XML"),
    "paragraphs.txt": ("".join(f"<p>{text}</p>\n" for text in TEXTS), "HTML"),
    "page.html": (f"<p>{TEXTS[0]}", "HTML"),
    "crawl.wet": (
        "WARC/1.0\r\nWARC-Type: conversion\r\nContent-Type: text/plain\r\nContent-Length: 5\r\n\r\nMill.",
        "WET",
    ),
    "film.srt": ("".join(f"1\n00:00:01,000 --> 00:00:02,000\n{text}\n\n" for text in TEXTS), "subtitles"),
    "film.vtt": (f"WEBVTT\n\n00:01.000 --> 00:02.000\n{TEXTS[0]}\n", "subtitles"),
    "chinese.txt": ("2001-01-001/m  河水/n  推动/v  水车/n  。/w\n" * 9, "word/tag"),
    "english.txt": ("The/DT wheel/NN turns/VBZ ,/, slowly/RB ./.\n" * 9, "word/tag"),
}


@pytest.mark.parametrize("file_name", MARKUP_CASES)
def test_reader_detects_markup_unless_layout_is_set(tmp_path, file_name):
    content, format_name = MARKUP_CASES[file_name]
    documents, [description], _ = read_corpus_file(tmp_path / file_name, content)
    assert format_name in description
    assert documents
    assert not any(marker in document for document in documents for marker in ("<", "/", "-->"))
    if file_name.endswith(WEB_SUFFIXES):
        assert read_corpus_file(tmp_path / file_name, content, layout="lines")[0] == documents
        file_name += ".txt"
    documents, _, _ = read_corpus_file(tmp_path / file_name, content, layout="lines")
    assert documents == [line.strip() for line in content.splitlines() if line.strip()]


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("a.txt", "<html> is the root element, and </html> closes it.\nA paragraph starts with <p>.\n"),
        ("a.txt", "<!DOCTYPE html> selects standards mode.\n"),
        ("a.txt", f"An example:\n<ul>\n<li>One</li>\n</ul>\n{LINES}"),
        ("a.txt", "<unk> sold the mill to <unk>\n" * 20),
        ("a.txt", "<miller> is the wheel turning?\n<baker> yes\n" * 20),
        ("a.txt", "The input/output ratio and/or the speed in km/h is low.\n" * 20),
        ("a.txt", f"A cue is timed like this:\n00:00:01,000 --> 00:00:02,000\n{LINES}"),
        ("a.txt", f'["Go," he said.]\n{LINES}'),
        ("a.md", f'<p align="center">\n<img src="a.png">\n</p>\n\n{LINES}'),
    ],
    ids=lambda value: value[:12],
)
def test_reader_accepts_prose_that_mentions_markup(tmp_path, file_name, content):
    documents, _, _ = read_corpus_file(tmp_path / file_name, content)
    assert "".join("".join(documents).split()) == "".join(content.split())


@pytest.mark.parametrize("file_name", ["a.txt", "a.csv", "a.jsonl", "a.jsonl.gz", "a.parquet", "a.arrow"])
@pytest.mark.parametrize("settings", [{}, {"layout": "lines", "encoding": "utf-8"}])
def test_reader_rejects_git_lfs_pointer(tmp_path, file_name, settings):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 1234\n"
    with pytest.raises(UserError, match=f"{file_name} is a Git LFS pointer: its content was not downloaded"):
        read_corpus_file(tmp_path / file_name, pointer, **settings)


@pytest.mark.parametrize("indent", [None, 1, "\t"])
@pytest.mark.parametrize("items", [TEXTS, [{"text": text} for text in TEXTS]], ids=["strings", "records"])
def test_reader_detects_json_without_suffix(tmp_path, items, indent):
    documents, _, _ = read_corpus_file(tmp_path / "a.txt", json.dumps(items, indent=indent))
    assert documents == TEXTS


def test_reader_rejects_unsupported_markup(tmp_path):
    with pytest.raises(UserError, match=r"a\.txt contains RTF.* set corpus\.layout"):
        read_corpus_file(tmp_path / "a.txt", "{\\rtf1 Mill.}")
