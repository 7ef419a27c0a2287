"""Reads the pages of WARC files, and of Common Crawl's WET files, which hold extracted text in the same format."""

__lazy_modules__ = ["fastwarc.warc"]

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fastwarc.warc import ArchiveIterator, WarcRecord, WarcRecordType

from bertmill.data.corpus.html import MAX_PAGE_BYTES, PageError, get_charset_codec, read_page
from bertmill.data.corpus.web_document import WebDocument
from bertmill.data.files.text import add_file_context, open_decompressed
from bertmill.runtime.errors import UserError

_HTML_MEDIA_TYPES = ("text/html", "application/xhtml+xml")
_HTTP_OK = 200


def read_warc_pages(path: Path, counters: Counter[str]) -> Iterator[str]:
    """Yield the text of each page at `path`, and count every other record in `counters`, by reason."""
    with add_file_context(path), open_decompressed(path) as stream:
        for record_number, record in enumerate(ArchiveIterator(stream, parse_http=False, stream_detect=False), 1):
            block = record.reader.read(MAX_PAGE_BYTES + 1)
            # The iterator itself stops without an error at the end of a truncated file.
            actual_length = len(block) + record.consume()
            if not record.headers.get("Content-Length") or actual_length != record.content_length:
                raise UserError(
                    f"{path}, record {record_number:,}: the file is truncated or corrupt, because the record does not "
                    "match its Content-Length. Download it again, or exclude it."
                )
            try:
                yield _read_record(record, block)
            except PageError as error:
                counters[str(error)] += 1


def _read_record(record: WarcRecord, block: bytes) -> WebDocument:
    if record.record_type not in (WarcRecordType.response, WarcRecordType.resource, WarcRecordType.conversion):
        raise PageError("warc_records_without_page")
    if len(block) > MAX_PAGE_BYTES:
        raise PageError("oversized_pages")
    if record.is_http:
        return _read_response(block, record.headers.get("WARC-Identified-Payload-Type"))
    return read_page(block, None, _is_html(record.headers.get("Content-Type")))


def _read_response(block: bytes, identified_type: str | None) -> WebDocument:
    """Return the page in the HTTP response `block`. The crawler's `identified_type` overrides the server's."""
    # A decoding error in a record of the iterator would also end the iteration, so this record is a copy.
    response = WarcRecord()
    response.set_bytes_content(block)
    response.is_http = True
    try:
        response.parse_http(auto_decode="all")
        if response.http_headers.status_code != _HTTP_OK:
            raise PageError("unsuccessful_responses")
        is_html = _is_html(identified_type or response.http_content_type)
        content = response.reader.read(MAX_PAGE_BYTES + 1)
    except OSError:
        raise PageError("malformed_responses") from None
    if len(content) > MAX_PAGE_BYTES:
        raise PageError("oversized_pages")
    return read_page(content, get_charset_codec(response.http_charset), is_html)


def _is_html(content_type: str | None) -> bool:
    """Return True for HTML and False for plain text. Raise a PageError for any other `content_type`."""
    media_type = (content_type or "").partition(";")[0].strip().lower()
    if media_type not in (*_HTML_MEDIA_TYPES, "text/plain"):
        raise PageError("records_of_other_media_types")
    return media_type in _HTML_MEDIA_TYPES
