"""HTML, WARC and WET files."""

import gzip
import zlib

import pytest
from compression import zstd

from bertmill.data.corpus import html, warc
from bertmill.data.corpus.web_document import WebDocument
from bertmill.runtime.errors import UserError
from support.corpus_samples import LINES, read_corpus_file, read_counts, read_documents

CHINESE = "磨坊主人每天早上把小麦磨成面粉，然后送到村里的市场。"
PAGE = """<!DOCTYPE html><html><head><title>Site</title><script>var a;</script></head><body>
<nav><a href="/">Home</a></nav><ul><li><a href="/a">News</a></li><li><a href="/b">Shop</a></li></ul>
<h1>The mill</h1><p>The wheel
turns <a href="/river">by the river</a> &amp; <b>sl</b>owly.<img src="a.png" alt="A photo"></p>
<ul><li>Wheat is ground.</li><li>Rye is stored.</li></ul><footer>Copyright</footer></body></html>"""
PAGE_TEXT = "The mill\nThe wheel turns by the river & slowly.\nWheat is ground.\nRye is stored."


def format_record(block, record_type="response", content_type="application/http; msgtype=response"):
    header = f"WARC/1.0\r\nWARC-Type: {record_type}\r\nContent-Type: {content_type}\r\nContent-Length: {len(block)}"
    return header.encode() + b"\r\n\r\n" + block + b"\r\n\r\n"


def format_response(body, *headers, status="200 OK", content_type="text/html"):
    lines = [f"HTTP/1.1 {status}", f"Content-Type: {content_type}", *headers]
    return format_record("\r\n".join(lines).encode() + b"\r\n\r\n" + body)


def encode_chunked(body):
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (body[:9], body[9:], b""))


RESPONSE = format_response(PAGE.encode())


@pytest.mark.parametrize("file_name", ["a.html", "a.HTM", "page"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_html_file_yields_main_text(tmp_path, file_name, encoding):
    [document], _, _ = read_corpus_file(tmp_path / file_name, PAGE.encode(encoding))
    assert document == PAGE_TEXT
    assert isinstance(document, WebDocument)


@pytest.mark.parametrize(
    ("markup", "expected"), [("", ""), ("<frameset>", ""), ("<p>a\ud800", "a?"), ("<div>" * 300 + "Deep.", "")]
)
def test_extract_main_text_accepts_degenerate_input(markup, expected):
    assert html.extract_main_text(markup) == expected


def test_html_file_over_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(html, "MAX_PAGE_BYTES", 99)
    with pytest.raises(UserError, match=r"a\.html: an HTML file must be at most 99 bytes"):
        read_corpus_file(tmp_path / "a.html", PAGE)


@pytest.mark.parametrize(
    ("file_name", "compress"), [("a.warc", bytes), ("a.warc.gz", gzip.compress), ("a.warc.zst", zstd.compress)]
)
def test_warc_decodes_transfer_and_content_encodings(tmp_path, file_name, compress):
    page = PAGE.encode()
    records = [
        RESPONSE,
        format_response(encode_chunked(page), "Transfer-Encoding: chunked"),
        format_response(zlib.compress(page), "Content-Encoding: deflate"),
        format_response(encode_chunked(gzip.compress(page)), "Transfer-Encoding: chunked", "Content-Encoding: gzip"),
        format_response(PAGE_TEXT.encode(), content_type="Text/Plain; charset=utf-8"),
        format_record(page, "resource", "text/html"),
    ]
    documents, formats, dropped = read_corpus_file(tmp_path / file_name, b"".join(map(compress, records)))
    assert (documents, formats, dropped) == ([PAGE_TEXT] * 6, {"WARC": 1}, {})
    assert all(isinstance(document, WebDocument) for document in documents)


@pytest.mark.parametrize(
    ("head", "encoding", "content_type"),
    [
        ("", "gb18030", 'text/html; charset="GB2312"'),
        ('<meta charset="gbk">', "gb18030", "text/html"),
        ("", "gb18030", "text/html; charset=unknown"),
        ("", "utf-8", "text/html; charset=iso-8859-1"),
    ],
)
def test_warc_decodes_charset(tmp_path, head, encoding, content_type):
    text = f"{CHINESE * 3}𠀀"
    response = format_response(f"{head}<p>{text}".encode(encoding), content_type=content_type)
    assert read_corpus_file(tmp_path / "a.warc", response)[0] == [text]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (format_record(b"GET / HTTP/1.1\r\n\r\n", "request"), "warc_records_without_page"),
        (format_response(b"<p>Gone.", status="404 Not Found"), "unsuccessful_responses"),
        (format_record(b"no status line"), "unsuccessful_responses"),
        (format_response(b"\x89PNG", content_type="image/png"), "records_of_other_media_types"),
        (format_response(b"<p>Not gzip.", "Content-Encoding: gzip"), "malformed_responses"),
        (format_response(b"<p>No chunks.", "Transfer-Encoding: chunked"), "malformed_responses"),
        (format_response(CHINESE.encode("gbk"), content_type="text/html; charset=utf-8"), "undecodable_pages"),
        (format_response(b"<div>" * 300), "pages_nested_too_deeply"),
        (format_response(b"a" * 9000), "oversized_pages"),
        (format_response(gzip.compress(b"a" * 9000), "Content-Encoding: gzip"), "oversized_pages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_warc_counts_skipped_record_and_continues(tmp_path, monkeypatch, record, reason):
    monkeypatch.setattr(warc, "MAX_PAGE_BYTES", 5000)
    documents, _, dropped = read_corpus_file(tmp_path / "a.warc", RESPONSE + record + RESPONSE)
    assert (documents, dropped) == ([PAGE_TEXT] * 2, {reason: 1})


@pytest.mark.parametrize(
    ("file_name", "compress"), [("a.warc", bytes), ("a.warc.gz", gzip.compress), ("a.warc.zst", zstd.compress)]
)
def test_warc_truncated_within_record_is_rejected(tmp_path, file_name, compress):
    record = compress(RESPONSE)
    for length in range(3, len(record) - 4, 13):
        with pytest.raises(UserError, match=file_name):
            read_corpus_file(tmp_path / file_name, record * 2 + record[:length])


def test_prepare_reads_wet_pages(prepare_file):
    texts = LINES.splitlines()
    records = [format_record(text.encode(), "conversion", "text/plain") for text in texts]
    header = format_record(b"software: crawler", "warcinfo", "application/warc-fields")
    directory = prepare_file("a.warc.wet.gz", gzip.compress(b"".join([header, *records])), "corpus=curated")
    assert sorted(document.replace("\n", " ") for document in read_documents(directory)) == sorted(texts)
    assert read_counts(directory)["files"] == {"WET": 1}
    assert read_counts(directory)["dropped"]["warc_records_without_page"] == 1
