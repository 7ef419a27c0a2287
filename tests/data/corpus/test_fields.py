"""Nested fields and lists of text columns, in every record format."""

import csv
import io
import json
import re
import shlex
from collections import Counter
from unittest.mock import Mock

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus import hub_dataset
from bertmill.data.corpus.fields import collect_fields, iter_field_values
from bertmill.runtime.errors import UserError
from support.corpus_samples import LINES, read_corpus_file, read_counts

TEXTS = LINES.splitlines()
REPLIES = [text[::-1] for text in TEXTS]
TITLES = [f"Mill {index}" for index in range(len(TEXTS))]
CHATS = [
    {"title": title, "messages": [{"role": "user", "content": text}, {"role": "miller", "content": reply}]}
    for title, text, reply in zip(TITLES, TEXTS, REPLIES, strict=True)
]
NESTED_FORMATS = ["json", "jsonl", "parquet", "arrow", "hub"]
FORMATS = [*NESTED_FORMATS, "csv", "tsv"]


def join_columns(*columns):
    return list(map("\n".join, zip(*columns, strict=True)))


def serialize_records(records, format_name):
    if format_name == "json":
        return json.dumps(records)
    if format_name == "jsonl":
        return "".join(json.dumps(record) + "\n" for record in records)
    if format_name in ("csv", "tsv"):
        output = io.StringIO()
        writer = csv.writer(output, delimiter="," if format_name == "csv" else "\t")
        writer.writerows([records[0], *(record.values() for record in records)])
        return output.getvalue()
    sink = pa.BufferOutputStream()
    write_table = pq.write_table if format_name == "parquet" else pa.feather.write_feather
    write_table(records if isinstance(records, pa.Table) else pa.Table.from_pylist(records), sink)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def read_records(tmp_path, monkeypatch):
    """Return a function that stores records in a format, and returns the documents that the reader finds in them."""

    def store_and_read(records, format_name="jsonl", **settings):
        if format_name == "hub":
            monkeypatch.setattr(hub_dataset, "_load_streaming_dataset", lambda *_: Mock(shard=lambda *_: records))
            part = hub_dataset.DatasetPart("main", shard_index=0, shard_count=1)
            return list(part.read_documents(CorpusConfig(**settings), Counter(), Counter()))
        return read_corpus_file(tmp_path / f"a.{format_name}", serialize_records(records, format_name), **settings)[0]

    return store_and_read


@pytest.mark.parametrize("format_name", NESTED_FORMATS)
def test_reader_detects_and_selects_nested_field(read_records, format_name):
    assert read_records(CHATS, format_name) == join_columns(TEXTS, REPLIES)
    assert read_records(CHATS, format_name, text_column="Messages.content") == join_columns(TEXTS, REPLIES)
    documents = read_records(CHATS, format_name, text_column=["title", "messages.content"])
    assert documents == join_columns(TITLES, TEXTS, REPLIES)


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("text_column", [["heading", "prose"], ["3", "1"], ["Heading", "1", "prose"]], ids="-".join)
def test_reader_joins_columns_in_configured_order(read_records, format_name, text_column):
    records = [{"prose": text, "id": index, "heading": TITLES[index]} for index, text in enumerate(TEXTS)]
    assert read_records(records, format_name, text_column=text_column) == join_columns(TITLES, TEXTS)


@pytest.mark.parametrize("format_name", FORMATS)
def test_file_layout_joins_sentence_rows(read_records, format_name):
    records = [{"id": index, "sentence": text} for index, text in enumerate(TEXTS)]
    assert read_records(records, format_name, layout="file") == ["\n".join(TEXTS)]


def test_literal_column_name_takes_precedence_over_nested_field(read_records):
    assert read_records([{"a": {"b": "Nested"}, "a.b": "Literal"}], text_column="a.b") == ["Literal"]
    assert read_records([{"a.b": {"c.d": "Nested"}}], text_column="a.b.c.d") == ["Nested"]


def test_reader_selects_key_of_parquet_map(read_records):
    table = pa.table({"names": pa.array([[("en", "Mill"), ("zh", "磨坊")]], pa.map_(pa.string(), pa.string()))})
    assert read_records(table, "parquet", text_column="names.zh") == ["磨坊"]


def test_reader_accepts_content_as_string_or_parts_and_counts_other_items(tmp_path):
    parts = [{"type": "text", "text": REPLIES[0]}, {"type": "image"}]
    messages = [{"content": TEXTS[0]}, {"content": None}, {"content": parts}, {"tool": "search"}]
    content = serialize_records([{"messages": messages}, {"messages": []}, {"messages": None}], "jsonl")
    documents, format_counts, dropped_counts = read_corpus_file(tmp_path / "a.jsonl", content)
    assert documents == [f"{TEXTS[0]}\n{REPLIES[0]}", "", ""]
    assert format_counts == {"JSON Lines (column “messages.content.text”)": 1}
    assert dropped_counts == {"nested_items_without_the_text_field": 2}


def test_reader_requires_one_of_the_listed_columns_in_each_record(read_records):
    records = [{"title": "A", "text": "B"}, {"text": "C"}, {"title": None, "text": "D"}]
    assert read_records(records, text_column=["title", "text"]) == ["A\nB", "C", "D"]
    with pytest.raises(UserError, match="line 4: missing field “title”"):
        read_records([*records, {"body": "E"}], text_column=["title", "text"])


@pytest.mark.parametrize(
    ("text_column", "expected_message"),
    [
        ("messages", r"“messages” is not a string .* one of: messages\.content, messages\.role\.$"),
        ("messages.value", r"no column “messages\.value”.* one of: messages\.content, title, messages\.role\.$"),
        (["title", "body"], r"no column “body”.* one of: messages\.content, "),
    ],
)
def test_reader_offers_dotted_names_for_invalid_column(read_records, text_column, expected_message):
    with pytest.raises(UserError, match=expected_message):
        read_records(CHATS, text_column=text_column)


def test_reader_rejects_object_in_text_field_after_sample(read_records):
    records = [*CHATS * 3, {"messages": [{"content": [{"text": "Part"}]}]}]
    with pytest.raises(UserError, match=r"line 121: .*not a string .* one of: messages\.content\.text\.$"):
        read_records(records)


def test_detection_ignores_small_nested_field_with_conventional_name(read_records):
    records = [{"passage": text, "entities": [{"text": "A mill"}], "meta": {"note": text[1:]}} for text in TEXTS]
    assert read_records(records) == TEXTS


def test_detection_rejects_prose_that_is_spread_over_many_keys(read_records):
    records = [{"text": text, "sections": {title: text}} for title, text in zip(TITLES, TEXTS, strict=True)]
    with pytest.raises(UserError, match=r"one of: text, sections\.Mill"):
        read_records(records)


@pytest.mark.parametrize("names", [("en", "zh"), ("原文", "译文"), ("source text", "reply, revised")], ids="-".join)
def test_offered_list_of_competing_fields_is_valid_override(prepare_file, names):
    records = [{"pair": dict(zip(names, texts, strict=True))} for texts in zip(TEXTS, REPLIES, strict=True)]
    content = serialize_records(records, "jsonl")
    with pytest.raises(UserError, match="more than one column") as error:
        prepare_file("a.jsonl", content)
    [override] = shlex.split(re.search("one document, set (.*)[.]$", str(error.value))[1])
    expected_description = f"JSON Lines (columns “pair.{names[0]}”, “pair.{names[1]}”)"
    assert read_counts(prepare_file("a.jsonl", content, override))["files"] == {expected_description: 1}


@pytest.mark.parametrize(
    ("root", "text_column", "expected_documents"),
    [
        ({"version": 1, "data": CHATS}, None, join_columns(TEXTS, REPLIES)),
        ({"version": 1, "data": CHATS}, "messages.content", join_columns(TEXTS, REPLIES)),
        ({"data": CHATS, "test": CHATS}, "data.messages.content", join_columns(TEXTS, REPLIES)),
        ({"title": "All", "data": CHATS}, ["title", "messages.content"], join_columns(TITLES, TEXTS, REPLIES)),
        (dict(zip(TITLES, CHATS, strict=True)), "messages.content", join_columns(TEXTS, REPLIES)),
        (CHATS[0], ["title", "messages.content"], join_columns(TITLES, TEXTS, REPLIES)[:1]),
        ({"en": TEXTS, "zh": REPLIES}, ["zh", "en"], join_columns(REPLIES, TEXTS)),
        ({"en": dict(enumerate(TEXTS)), "zh": dict(enumerate(REPLIES))}, ["zh", "en"], join_columns(REPLIES, TEXTS)),
        ({"verses": ["A", "B"], "notes": ["C"]}, ["verses", "notes"], ["A\nB\nC"]),
        ({"title": "A", "verses": ["B", "C"]}, ["title", "verses"], ["A\nB\nC"]),
        ({"article": {"title": "A", "body": "B"}}, ["article.title", "article.body"], ["A\nB"]),
    ],
)
def test_reader_resolves_nested_and_listed_names_in_json_object(read_records, root, text_column, expected_documents):
    assert read_records(root, "json", text_column=text_column) == expected_documents


@settings(max_examples=30)
@given(
    st.recursive(
        st.none() | st.text("ab", min_size=1, max_size=3),
        lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(["x", "y", "text"]), values),
        max_leaves=10,
    )
)
def test_collected_paths_cover_every_string(value):
    record = {"root": value}
    values = [item for path in collect_fields([record]) for item in iter_field_values(record, path, Counter())]
    expected_strings = re.findall('"([ab]+)"', json.dumps(value))
    assert sorted(item for item in values if isinstance(item, str)) == sorted(expected_strings)
