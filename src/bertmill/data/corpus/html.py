"""Decodes web pages and extracts their main text. A page that cannot be read is counted and skipped."""

__lazy_modules__ = ["resiliparse.extract.html2text", "resiliparse.parse.encoding", "resiliparse.parse.html"]

import codecs
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5
from resiliparse.parse.html import HTMLTree

from bertmill.data.corpus.web_document import WebDocument
from bertmill.data.files.text import read_first_bytes
from bertmill.runtime.errors import UserError

MAX_PAGE_BYTES = 2**24
# The extractor's time grows at least quadratically with the depth.
MAX_HTML_DEPTH = 256

_TOO_DEEP_SELECTOR = ">".join("*" * (MAX_HTML_DEPTH + 1))
_MAX_INVALID_CHARACTER_FRACTION = 0.01
# Browsers decode these charsets as their supersets, and pages rely on that.
_SUPERSET_CODECS = {"gbk": "gb18030", "big5": "big5hkscs", "shift_jis": "cp932", "euc_kr": "cp949"}
# The extractor takes a list with fewer ancestors than this for a menu.
_MIN_LIST_DEPTH = 3


class PageError(Exception):
    """A page that is skipped. The argument is its key in the counters of dropped content."""


def extract_main_text(html: str) -> WebDocument:
    """Return the text of `html` without navigation, footers and markup, with one paragraph on each line.

    The text is empty if elements are nested more than `MAX_HTML_DEPTH` levels deep.
    """
    try:
        # The parser rejects lone surrogates, which JSON strings can contain.
        return _extract_text(html.encode(errors="replace").decode())
    except PageError:
        return WebDocument()


def read_html_file(path: Path, encoding: str | None, counters: Counter[str]) -> Iterator[str]:
    content = read_first_bytes(path, MAX_PAGE_BYTES + 1)
    if len(content) > MAX_PAGE_BYTES:
        raise UserError(f"{path}: an HTML file must be at most {MAX_PAGE_BYTES:,} bytes. Split it, or exclude it.")
    try:
        yield read_page(content, encoding, is_html=True)
    except PageError as error:
        counters[str(error)] += 1


def read_page(content: bytes, encoding: str | None, is_html: bool) -> WebDocument:
    """Return the text of a page, or raise a PageError. `encoding` applies if `content` is not valid UTF-8."""
    text = _decode_page(content, encoding)
    if text.count("\ufffd") + text.count("\0") > max(1, _MAX_INVALID_CHARACTER_FRACTION * len(text)):
        raise PageError("undecodable_pages")
    return _extract_text(text) if is_html else WebDocument(text)


def get_charset_codec(charset: str | None) -> str | None:
    """Return the Python codec for the `charset` that a page declares, or None if it is unknown."""
    codec = map_encoding_to_html5(charset.strip("\"' "), fallback_utf8=False) if charset else None
    return codec and _SUPERSET_CODECS.get(codec, codec)


def _decode_page(content: bytes, encoding: str | None) -> str:
    # A declared charset is often wrong, whereas text in another encoding is almost never valid UTF-8.
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    encoding = encoding or detect_encoding(content, from_html_meta=True) or "utf-8"
    return content.decode(_SUPERSET_CODECS.get(encoding, encoding), "replace").removeprefix("\ufeff")


def _extract_text(html: str) -> WebDocument:
    tree = HTMLTree.parse(html)
    if not tree.body:
        return WebDocument()
    if tree.body.query_selector(_TOO_DEEP_SELECTOR):
        raise PageError("pages_nested_too_deeply")
    _nest_content_lists(tree)
    text = extract_plain_text(tree, main_content=True, list_bullets=False, alt_texts=False)
    return WebDocument("\n".join(filter(None, map(str.strip, text.split("\n")))))


def _nest_content_lists(tree: Any) -> None:
    """Wrap each list without links in `div` elements, so that the extractor keeps it even near the root."""
    for element in list(tree.body.query_selector_all("ul:not(:has(a))")):
        for _ in range(_MIN_LIST_DEPTH):
            wrapper = tree.create_element("div")
            element.parent_node.replace_child(wrapper, element)
            wrapper.append_child(element)
