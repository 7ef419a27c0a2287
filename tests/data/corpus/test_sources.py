"""The prepare stage on tables, dumps, datasets, large files and many files. test_prepare.py covers the text formats."""

import csv
import gzip
import io
import json
import textwrap
from collections import Counter
from dataclasses import replace
from xml.sax.saxutils import escape

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertmill.data.corpus import ingest, readers
from bertmill.data.corpus.hub_dataset import split_dataset
from bertmill.data.corpus.plain_text import split_documents
from bertmill.data.files.delimited import read_delimited_records
from bertmill.data.files.records import read_json_records
from bertmill.data.files.text import ParseError, TextFile
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runtime.errors import UserError
from support.corpus_data import generate_documents, write_corpus
from support.corpus_samples import (
    BLOCKS,
    EXPECTED_DOCUMENTS,
    JSON_LINES,
    LINES,
    WIKIEXTRACTOR_TEXT,
    read_counts,
    read_documents,
)

TEXTS = LINES.splitlines()
ROWS = list(enumerate(TEXTS))
RECORDS = [{"id": index, "title": "T", "prose": text} for index, text in ROWS]
FIELDS = st.text('ab ,;\t"\n山', min_size=1).filter(lambda field: field == field.strip())


def format_table(rows, **dialect):
    output = io.StringIO()
    csv.writer(output, **dialect).writerows(rows)
    return output.getvalue()


def serialize_records(write_table, **options):
    sink = pa.BufferOutputStream()
    write_table(pa.Table.from_pylist(RECORDS), sink, **options)
    return sink.getvalue().to_pybytes()


def format_page(text, namespace=0, extra_elements=""):
    return f"<page>\n<ns>{namespace}</ns>{extra_elements}\n<revision><text>{escape(text)}</text></revision>\n</page>\n"


def add_wiki_markup(text):
    body = text.replace("Doc", "'''Doc'''").replace("line", "[[Line (text)|line]]<ref>Source</ref>")
    return "{{Infobox|a=b}}\n== Heading ==\n[[File:x.png|thumb|Caption]]" + body + "\n[[Category:Mills]]"


def format_dump(texts):
    talk_page = format_page("Talk.", namespace=1)
    redirect_page = format_page("#REDIRECT", extra_elements="<redirect/>")
    articles = "".join(format_page(add_wiki_markup(text)) for text in texts)
    return f"<mediawiki>\n{talk_page}{redirect_page}{articles}</mediawiki>"


DUMP = format_dump(TEXTS)
MULTILINE_TABLE = format_table([("id", "text"), *enumerate(EXPECTED_DOCUMENTS)])
FILE_CONTENTS = {
    "a.csv": format_table([("id", "text"), *ROWS]),
    "semicolons.csv": format_table(
        [("Mill texts", ""), (), ("ID", " Text "), *ROWS[:5], ("", ""), *ROWS[5:]], delimiter=";"
    ),
    "titled.csv": "Export, 2024, final\n\n" + format_table([("id", "prose"), *ROWS]),
    "headless.tsv": format_table(ROWS, delimiter="\t"),
    "tabs.txt": format_table(ROWS, delimiter="\t"),
    "one-column.csv": format_table([["text"], *([text] for text in TEXTS)]),
    "breaks.csv.gz": gzip.compress(MULTILINE_TABLE.encode("utf-16"), mtime=0),
    "list.json": json.dumps(RECORDS),
    "strings.json": json.dumps(TEXTS, indent=2),
    "object.json": json.dumps({"version": "1", "train": RECORDS[:9], "test": RECORDS[9:]}, indent=1),
    "columns.json": json.dumps({"title": ["T"] * 40, "text": TEXTS}),
    "annotated.json": json.dumps({"words": ["w"] * 99, "text": TEXTS}),
    "sole.csv": format_table([["评论"], *([text] for text in TEXTS)]),
    "lines.json": JSON_LINES,
    "a.parquet": serialize_records(pq.write_table),
    "a.arrow": serialize_records(pa.feather.write_feather),
    "dump.xml": DUMP,
}
SPLITTABLE_FILE_CONTENTS = {
    "a.txt": BLOCKS.replace("\n", "\r\n"),
    "b.txt": LINES.encode("gb18030"),
    "a.jsonl": JSON_LINES,
    "wiki": WIKIEXTRACTOR_TEXT,
    "a.xml": DUMP,
    "a.parquet": serialize_records(pq.write_table, row_group_size=3),
}


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_prepare_reads_same_documents_from_every_structured_format(prepare_file, file_name):
    shard_directory = prepare_file(file_name, FILE_CONTENTS[file_name])
    assert sorted(read_documents(shard_directory)) == EXPECTED_DOCUMENTS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", "\x1b[32m¤§¶ €€ ▒▒▒ Untidy text from the web ±±\x1b[0m"),
        ("latin-1", "Le meunier a déjà moulu le blé, près de la rivière où l'on pêche."),
        ("cp950", "恒裏磨坊主人每天早上把小麥磨成麵粉，然後送到村裡的市場。"),
        ("gbk", "磨坊主人每天早上把小麦磨成面粉，然后送到村里的市场。"),
    ],
)
def test_prepare_detects_encoding(prepare_file, encoding, text):
    content = "".join(f"{index} {text}\n" for index in range(40))
    detected_directory = prepare_file("a.txt", content.encode(encoding), "corpus.layout=lines")
    reference_directory = prepare_file("b.txt", content, "corpus.layout=lines", "corpus.encoding=utf-8")
    assert read_documents(detected_directory) == read_documents(reference_directory)


def test_delimited_reader_preserves_unescaped_quotes_in_tsv():
    data_lines = ['1\t"Go," he said', '2\t"Unclosed', '3\ta 5" nail']

    # The first quote occurs after the lines from which the dialect is detected.
    lines = ["0\ttext"] * 600 + data_lines
    records = [record for _, record in read_delimited_records(iter(lines), [], Counter())]
    assert records[-2]["2"] == '"Unclosed'

    lines = ["id\ttext", *data_lines]
    texts = [record["text"] for _, record in read_delimited_records(iter(lines), ["text"], Counter())]
    assert texts == [line[2:] for line in data_lines]


@given(st.lists(st.tuples(FIELDS, FIELDS), min_size=1), st.sampled_from(",;\t"))
def test_delimited_reader_round_trips_csv_writer_output(rows, delimiter):
    lines = format_table([("id", "text"), *rows], delimiter=delimiter, lineterminator="\n").split("\n")
    try:
        records = list(read_delimited_records(iter(lines), ["text"], Counter()))
    except ParseError as error:
        assert delimiter == "\t"
        assert all(line.count("\t") == 1 for line in lines if line.strip())
        assert "could enclose one field" in error.message
    else:
        assert [tuple(record.values()) for _, record in records] == rows


def test_delimited_reader_rejects_tsv_quotes_that_are_valid_in_both_readings():
    with pytest.raises(ParseError, match="could enclose one field"):
        list(read_delimited_records(iter(["id\ttext", '"a\tb', 'c"\td']), ["text"], Counter()))


def test_text_column_decides_whether_first_row_is_header(prepare_file):
    content = format_table([["Splendid"], *([text] for text in TEXTS)])
    with pytest.raises(UserError, match="line 1: this row could be a header or data"):
        prepare_file("a.csv", content)
    assert read_counts(prepare_file("a.csv", content, "corpus.text_column=1"))["documents_read"] == len(TEXTS) + 1
    assert read_counts(prepare_file("a.csv", content, "corpus.text_column=Splendid"))["documents_read"] == len(TEXTS)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("a.csv", format_table([("left", "right"), *zip(TEXTS, TEXTS[::-1], strict=True)]), "text_column.*left, right"),
        ("a.csv", FILE_CONTENTS["a.csv"] + "7,one,too many\n", "a.csv, line 42: expected 2 fields, got 3"),
        ("a.csv", FILE_CONTENTS["a.csv"] + '7,"Never closed\n8,More\n', "a.csv, line 42: unbalanced or .* quote"),
        ("a.json", FILE_CONTENTS["list.json"][:-99], "a.json, record 40: not valid JSON"),
        ("a.json", FILE_CONTENTS["object.json"][:-99], r"a.json, line \d+: not valid JSON"),
        ("a.parquet", FILE_CONTENTS["a.parquet"][:-99], "a.parquet cannot be read"),
        ("a.xml", DUMP[:-40], "is truncated"),
        ("a.xml", "<notes>Other XML</notes>", "convert"),
        ("a.tgz", "", "a.tgz cannot be read"),
        ("a.7z", "", "convert"),
        ("a.xml", DUMP.replace("<page>\n", "<page>"), "line 2"),
        ("a.pdf", "%PDF", "convert"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_prepare_reports_cause_of_invalid_structured_file(prepare_file, file_name, content, expected_message):
    with pytest.raises(UserError, match=expected_message):
        prepare_file(file_name, content)


def test_text_column_accepts_name_or_column_number(prepare_file):
    rows = [(text[::-1], text) for text in TEXTS]
    named_directory = prepare_file("a.csv", format_table([("a", "b"), *rows]), "corpus.text_column=B")
    numbered_directory = prepare_file("b.csv", format_table(rows), "corpus.text_column=2")
    assert sorted(read_documents(named_directory)) == EXPECTED_DOCUMENTS
    assert sorted(read_documents(numbered_directory)) == EXPECTED_DOCUMENTS


def test_prepare_joins_list_of_lines_into_one_document(prepare_file):
    list_directory = prepare_file("a.json", json.dumps({"title": "Mill", "text": TEXTS}))
    string_directory = prepare_file("b.json", json.dumps({"title": "Mill", "text": "\n".join(TEXTS)}))
    assert read_documents(list_directory) == read_documents(string_directory)


def test_json_reader_rejects_columns_of_unequal_length(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"text": ["a", "b"], "labels": ["x", "y", "z"]}))
    with pytest.raises(UserError, match="“text” has 2, “labels” has 3"):
        list(read_json_records(TextFile.open(path, None, "task.encoding"), ["text", "labels"]))


def test_split_documents_keeps_markdown_headings_and_list_items_on_separate_lines():
    lines = ["# Mills", "The wheel", "turns.", "- one", "  more", "- two", "", "水流", "很急。", "\u3000\u3000轮转。"]
    expected = "# Mills\nThe wheel turns.\n- one more\n- two\n水流很急。\n轮转。"
    assert list(split_documents(lines, "wrapped")) == [expected]


def test_prepare_reads_indented_paragraphs_as_one_document(prepare_file):
    shard_directory = prepare_file("a.txt", textwrap.indent(LINES, "\u3000\u3000"))
    assert read_counts(shard_directory)["documents_read"] == 1


def test_prepare_reads_one_document_per_short_file_and_lists_ignored_files(make_pipeline, tmp_path):
    corpus_directory = tmp_path / "many"
    (corpus_directory / "deep").mkdir(parents=True)
    for index, sentences in enumerate(generate_documents(40)):
        content = " ".join(sentences[:3]) + "\n" + " ".join(sentences[3:])
        (corpus_directory / "deep" / f"{index}.txt").write_text(content)
    for file_name in (".DS_Store", "Thumbs.db", "README.md", "cover.PNG"):
        (corpus_directory / file_name).write_bytes(bytes(range(256)))

    shard_directory = make_pipeline(f"corpus.path={corpus_directory}").data.build_shards()

    assert sorted(read_documents(shard_directory)) == EXPECTED_DOCUMENTS
    assert read_counts(shard_directory)["stray_files"] == [".DS_Store", "README.md", "Thumbs.db", "cover.PNG"]


def test_prepare_reads_dataset_saved_to_disk(make_pipeline, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path / "saved")
    shard_directory = make_pipeline("corpus.path=", f"corpus.dataset={tmp_path}/saved").data.build_shards()
    assert sorted(read_documents(shard_directory)) == EXPECTED_DOCUMENTS


def test_prepare_streams_dataset_by_shard(make_pipeline, tmp_path, monkeypatch):
    """`datasets` streams a local directory like a Hub dataset, so only the revision lookup is bypassed."""
    dataset_directory = tmp_path / "hub"
    dataset_directory.mkdir()
    for shard_index in range(2):
        table = pa.Table.from_pylist(RECORDS[shard_index::2])
        pq.write_table(table, dataset_directory / f"train-{shard_index}.parquet")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    config = make_pipeline("corpus.path=", "corpus.dataset_revision=main").config
    corpus_config = replace(config.corpus, dataset=str(dataset_directory))

    shard_directory = Pipeline(replace(config, corpus=corpus_config)).data.build_shards()

    assert sorted(read_documents(shard_directory)) == EXPECTED_DOCUMENTS
    assert read_counts(shard_directory)["files"] == {"streamed (column “prose”)": 2}
    with pytest.raises(UserError, match="dataset_split"):
        split_dataset(replace(corpus_config, dataset_split="absent"), "main")


@pytest.mark.parametrize("file_name", SPLITTABLE_FILE_CONTENTS)
def test_prepare_output_is_unchanged_when_file_is_split_into_parts(
    prepare_file, make_pipeline, tmp_path, monkeypatch, file_name
):
    reference_directory = prepare_file(file_name, SPLITTABLE_FILE_CONTENTS[file_name])
    monkeypatch.setattr(readers, "PART_BYTES", 4000)
    pipeline = make_pipeline(f"corpus.path={tmp_path / file_name}", f"workdir={tmp_path}/other")
    file = pipeline.data.sources.files[0][0]
    assert len(readers.split_file(file, pipeline.config.corpus, source_has_many_files=False)) > 1

    shard_directory = pipeline.data.build_shards()

    assert read_documents(shard_directory) == read_documents(reference_directory)
    assert read_counts(shard_directory) == read_counts(reference_directory)


def test_parse_error_in_file_part_reports_absolute_line_number(prepare_file, monkeypatch):
    monkeypatch.setattr(readers, "PART_BYTES", 4000)
    with pytest.raises(UserError, match="line 321: not valid JSON"):
        prepare_file("a.jsonl", JSON_LINES * 4 + "{torn\n" + JSON_LINES)


def test_prepare_reuses_completed_read_tasks_after_corrupt_file_is_fixed(make_pipeline, tmp_path, monkeypatch):
    read_file_names = []
    original_read_documents = readers.FilePart.read_documents

    def record_and_read_documents(part, *args):
        read_file_names.append(part.file.name)
        return original_read_documents(part, *args)

    monkeypatch.setattr(ingest, "_READ_TASK_BYTES", 1000)
    monkeypatch.setattr(readers.FilePart, "read_documents", record_and_read_documents)
    write_corpus(tmp_path / "1.jsonl")
    (tmp_path / "2.jsonl").write_text(JSON_LINES * 4 + "{torn")
    with pytest.raises(UserError, match=r"2\.jsonl"):
        make_pipeline(f"corpus.path={tmp_path}/*.jsonl").data.build_shards()

    write_corpus(tmp_path / "2.jsonl", seed=1)
    shard_directory = make_pipeline(f"corpus.path={tmp_path}/*.jsonl").data.build_shards()

    assert read_counts(shard_directory)["documents_read"] == 240
    assert read_file_names == ["1.jsonl", "2.jsonl", "2.jsonl"]


def test_prepare_detects_formats_of_real_files(make_pipeline, real_data):
    def prepare_path(relative_path):
        return make_pipeline(f"corpus.path={real_data}/{relative_path}").data.build_shards()

    parquet_documents = read_documents(prepare_path("formats/wiki_en_zh.parquet"))
    assert parquet_documents == read_documents(prepare_path("formats/wiki_en_zh.jsonl.gz"))

    expected_format_counts = {
        "formats/sanguo.gbk.txt": {"text (wrapped) in gb18030": 1},
        "formats/gutenberg_11-0_bom_crlf.txt": {"text (wrapped)": 1},
        "formats/sample_text.txt": {"text (blocks)": 1},
        "formats/wikiextractor_json_wiki_00": {"JSON Lines (column “text”)": 1},
        "corpora/books": {"text (wrapped)": 8},
    }
    for relative_path, format_counts in expected_format_counts.items():
        assert read_counts(prepare_path(relative_path))["files"] == format_counts
