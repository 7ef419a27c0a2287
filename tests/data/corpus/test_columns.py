"""The selection of the text column in records, and of the field in a JSON object."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bertmill.data.corpus.web_document import WebDocument
from bertmill.runtime.errors import UserError
from support.corpus_samples import LINES, read_corpus_file, read_counts

TEXTS = LINES.splitlines()
OTHER_TEXTS = [text[::-1] for text in TEXTS]
RECORDS = [{"text": text} for text in TEXTS]


def generate_values(template):
    return [template.format(index) for index in range(len(TEXTS))]


def format_json_lines(**columns):
    rows = zip(*columns.values(), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)


@pytest.mark.parametrize("text_column", ["text", "Content", "passage"])
def test_reader_selects_prose_beside_metadata_and_reports_column(tmp_path, text_column):
    content = format_json_lines(
        id=generate_values("<urn:uuid:{:036}>"),
        url=generate_values("https://example.com/" + "磨坊" * 30 + "/{}"),
        title=generate_values("Mill {} has a title that is longer than the titles of most other articles"),
        date=generate_values("2024-01-01 00:00:{:02}"),
        author=generate_values("A. Miller {}"),
        license=generate_values("This text may be copied by anyone who credits its author"),
        **{text_column: TEXTS},
    )
    documents, format_counts, _ = read_corpus_file(tmp_path / "a.jsonl", content)
    assert documents == TEXTS
    assert format_counts == {f"JSON Lines (column “{text_column}”)": 1}


@pytest.mark.parametrize(
    "columns",
    [
        {"document": generate_values("report_{}.pdf"), "passage": TEXTS},
        {"text": generate_values("Teaser {}"), "body": TEXTS},
        {"text": TEXTS, "translation": OTHER_TEXTS},
        {"answer": [text * 9 for text in TEXTS], "question": generate_values("Who has repaired the wheel of mill {}?")},
        {"en": generate_values("The wheel of mill {} turns very slowly."), "zh": generate_values("轮{}很慢。")},
    ],
    ids="-".join,
)
def test_reader_rejects_two_plausible_columns_until_one_is_set(tmp_path, columns):
    path = tmp_path / "a.jsonl"
    content = format_json_lines(**columns)
    with pytest.raises(UserError, match=f"corpus.text_column to one of: {', '.join(columns)}") as error:
        read_corpus_file(path, content)
    for name, values in columns.items():
        assert f"“{name}” has “{values[0][:20]}" in str(error.value)
        assert read_corpus_file(path, content, text_column=name)[0] == values
    assert f"'corpus.text_column=[{','.join(columns)}]'" in str(error.value)
    expected_documents = list(map("\n".join, zip(*columns.values(), strict=True)))
    assert read_corpus_file(path, content, text_column=list(columns))[0] == expected_documents


def test_reader_rejects_parallel_text_until_column_or_layout_is_set(tmp_path):
    path = tmp_path / "a.txt"
    lines = [f"{text}\t{other_text}" for text, other_text in zip(TEXTS, OTHER_TEXTS, strict=True)]
    with pytest.raises(UserError, match=r"corpus\.text_column"):
        read_corpus_file(path, "\n".join(lines))
    assert read_corpus_file(path, "\n".join(lines), text_column="2")[0] == OTHER_TEXTS
    assert read_corpus_file(path, "\n".join(lines), layout="lines")[0] == lines


def test_reader_rejects_only_column_without_prose(tmp_path):
    with pytest.raises(UserError, match="cannot detect the text column"):
        read_corpus_file(tmp_path / "a.jsonl", format_json_lines(url=generate_values("https://example.com/{}")))


def test_reader_detects_table_by_header_without_suffix(tmp_path):
    content = "id,text\n" + "".join(f"{index},{text}\n" for index, text in enumerate(TEXTS))
    assert read_corpus_file(tmp_path / "a.txt", content)[0] == TEXTS


@pytest.mark.parametrize("text_column", [None, "page"])
def test_reader_extracts_main_text_of_html_column(tmp_path, text_column):
    pages = [f"<html><body><nav>Home</nav><p>{text}</p></body></html>" for text in TEXTS[1:]]
    content = format_json_lines(page=["Plain\ntext", *pages])
    documents, format_counts, _ = read_corpus_file(tmp_path / "a.jsonl", content, text_column=text_column)
    assert documents == ["Plain\ntext", *TEXTS[1:]]
    assert {type(document) for document in documents} == {WebDocument}
    assert format_counts == {"JSON Lines (column “page” as HTML)": 1}


def test_lines_layout_preserves_html_column(tmp_path):
    pages = [f"<p>{text}</p>" for text in TEXTS]
    documents, _, _ = read_corpus_file(tmp_path / "a.jsonl", format_json_lines(text=pages), layout="lines")
    assert documents == pages
    assert {type(document) for document in documents} == {str}


@pytest.mark.parametrize(
    ("root", "dropped_count"),
    [
        ({"text": TEXTS}, 0),
        ({"source": "The mill", "text": TEXTS}, 0),
        ({"source": "The mill", "passages": TEXTS, "tags": ["a", "b"]}, 2),
        ({"content": "Notes on the mill, 2024", "articles": RECORDS}, 0),
        ({"articles": RECORDS, "notes": ["First edition"]}, 1),
        ({"articles": [*RECORDS[1:], TEXTS[0]], "count": 40}, 0),
        ({"id": dict(enumerate(range(40))), "passage": dict(enumerate(TEXTS))}, 0),
        ({f"id{index}": record for index, record in enumerate(RECORDS)}, 0),
    ],
    ids=lambda value: "-".join(value)[:24] if isinstance(value, dict) else None,
)
def test_reader_finds_documents_in_json_object_and_counts_other_items(tmp_path, root, dropped_count):
    documents, _, dropped_counts = read_corpus_file(tmp_path / "a.json", json.dumps(root))
    assert sorted(documents) == sorted(TEXTS)
    assert dropped_counts.total() == dropped_count


@pytest.mark.parametrize(
    ("root", "expected_documents"),
    [
        ({"articles": RECORDS, "extra": OTHER_TEXTS[:30]}, {"articles": TEXTS, "extra": OTHER_TEXTS[:30]}),
        ({"text": TEXTS, "extra": OTHER_TEXTS}, {"text": TEXTS, "extra": OTHER_TEXTS}),
        (
            {"title": "歌", "verses": ["河水推磨", "老翁担水"], "pinyin": ["hé shuǐ tuī mò", "lǎo wēng dān shuǐ"]},
            {"verses": ["河水推磨\n老翁担水"], "pinyin": ["hé shuǐ tuī mò\nlǎo wēng dān shuǐ"]},
        ),
    ],
)
def test_reader_rejects_two_plausible_json_lists_until_one_is_set(tmp_path, root, expected_documents):
    path = tmp_path / "a.json"
    with pytest.raises(UserError, match=r"corpus\.text_column to one of") as error:
        read_corpus_file(path, json.dumps(root))
    for name, expected in expected_documents.items():
        assert f"“{name}” has" in str(error.value)
        assert read_corpus_file(path, json.dumps(root), text_column=name)[0] == expected


def test_file_layout_joins_rows_and_counts_empty_ones(tmp_path):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"line": ["The wheel turns.", None, "The flour falls."]}), sink)
    result = read_corpus_file(tmp_path / "a.parquet", sink.getvalue().to_pybytes(), layout="file")
    documents, format_counts, dropped_counts = result
    assert documents == ["The wheel turns.\nThe flour falls."]
    assert format_counts == {"parquet (column “line”, rows joined)": 1}
    assert dropped_counts == {"empty_documents": 1}


def test_prepare_prints_and_stores_selected_column(prepare_file, caplog):
    with caplog.at_level("INFO", "bertmill"):
        shard_directory = prepare_file("a.jsonl", format_json_lines(passage=TEXTS))
    assert read_counts(shard_directory)["files"] == {"JSON Lines (column “passage”)": 1}
    assert "column “passage”" in caplog.text
