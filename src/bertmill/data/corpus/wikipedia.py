"""Reads Wikipedia articles from WikiExtractor output and from MediaWiki XML dumps."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from bertmill.data.corpus.wikitext import strip_markup
from bertmill.data.files.text import ParseError

ARTICLE_START = re.compile(r'<doc id="[^"]*".* title="(.*)">\s*$')
DUMP_START = re.compile(r"\s*(<\?xml.*?>\s*)?<mediawiki")

# MediaWiki limits a page to 2 MB. The limit here bounds the memory that an unterminated element takes.
_MAX_ARTICLE_CHARACTERS = 2**24
_ARTICLE_NAMESPACE = "0"


def read_wikiextractor_articles(lines: Iterable[str], counters: Counter[str]) -> Iterator[str]:
    """Yield the text of each <doc> element in `lines`, and count the dropped lines in `counters`."""
    title = None
    body_lines: list[str] = []
    body_length = 0
    line_number = 0
    for line_number, line in enumerate(lines, 1):
        if line.startswith("<doc ") and (match := ARTICLE_START.match(line)):
            if title is not None:
                raise ParseError(line_number, f"the article “{title}” has no closing </doc>. Extract the file again.")
            title = match[1]
            body_lines = []
            body_length = 0
        elif title is None:
            counters["lines_outside_articles"] += 1 if line.strip() else 0
        elif line.strip() == "</doc>":
            yield clean_wikiextractor_text(title, "\n".join(body_lines), counters)
            title = None
        else:
            body_lines.append(line)
            body_length += len(line) + 1
            if body_length > _MAX_ARTICLE_CHARACTERS:
                raise ParseError(
                    line_number - len(body_lines),
                    f"the article “{title}” has no closing </doc> within the limit of "
                    f"{_MAX_ARTICLE_CHARACTERS:,} characters. Extract the file again.",
                )
    if title is not None:
        raise ParseError(line_number, f"the article “{title}” is truncated. Extract the file again.")


def clean_wikiextractor_text(title: str, text: str, counters: Counter[str]) -> str:
    """Return `text` with its HTML entities unescaped, and without its first line if that line equals `title`.

    WikiExtractor escapes HTML and repeats the title as the first line, which is not a sentence of the article.
    """
    text = html.unescape(text).strip()
    first_line, _, body = text.partition("\n")
    if first_line.strip() != html.unescape(title).strip():
        return text
    counters["title_lines"] += 1
    return body


def read_dump_articles(lines: Iterable[str], counters: Counter[str]) -> Iterator[str]:
    """Yield the plain text of each article in the `lines` of a dump, and count the other pages in `counters`.

    A dump has <page> and </page> on separate lines, so any sequence of complete pages can be parsed independently.
    """
    page_lines: list[str] = []
    page_length = 0
    line_number = 0
    for line_number, line in enumerate(lines, 1):
        if page_lines or line.strip() == "<page>":
            page_lines.append(line)
            page_length += len(line) + 1
            if page_length > _MAX_ARTICLE_CHARACTERS:
                raise ParseError(
                    line_number - len(page_lines) + 1,
                    f"the page has no closing </page> within the limit of {_MAX_ARTICLE_CHARACTERS:,} characters. "
                    "Use a pages-articles dump, which has one revision of each page.",
                )
        elif "<page>" in line:
            raise ParseError(line_number, "expected <page> on a separate line, as in MediaWiki dumps.")
        if page_lines and line.strip() == "</page>":
            page = _parse_page(page_lines, line_number)
            page_lines = []
            page_length = 0
            is_article = page.findtext("ns", _ARTICLE_NAMESPACE) == _ARTICLE_NAMESPACE
            if is_article and page.find("redirect") is None:
                yield strip_markup(page.findtext("revision[last()]/text") or "")
            else:
                counters["redirects_and_other_pages"] += 1
    if page_lines:
        raise ParseError(line_number, "the dump is truncated. Download it again.")


def _parse_page(page_lines: list[str], last_line_number: int) -> ElementTree.Element:
    try:
        return ElementTree.fromstring("\n".join(page_lines))
    except ElementTree.ParseError as error:
        line_number = last_line_number - len(page_lines) + error.position[0]
        raise ParseError(line_number, "not valid XML. Download the dump again.") from None
