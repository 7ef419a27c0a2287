"""Streams the records of an XML file, which may lack a root element and contain unescaped ampersands.

The parser never sees a DTD or an entity reference, so it cannot expand an entity or open another file or a URL.
"""

import html
import re
from collections.abc import Collection, Iterator
from itertools import islice
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from bertmill.data.files.text import ParseError, TextFile

MAX_XML_DEPTH = 100
MAX_XML_RECORD_CHARACTERS = 2**25

_SAMPLE_CHUNK_COUNT = 16
_PROLOG = re.compile(r"(\s+|<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*(\[.*?\]\s*)?>)*", re.DOTALL | re.IGNORECASE)
_FORBIDDEN_CHARACTER = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_CHARACTER_REFERENCE = re.compile(r"&#?[A-Za-z0-9]{1,32};")
# This element encloses the content of the file.
_WRAPPER_TAG = "bertmill-file"


def read_xml_sample(file: TextFile) -> Element:
    """Return an element that encloses the elements in the first million characters of `file`."""
    parser = _RecordParser([_WRAPPER_TAG])
    for chunk in islice(_iter_sanitized_chunks(file), _SAMPLE_CHUNK_COUNT):
        parser.feed(chunk)
    return parser.open_elements[0]


def read_xml_records(file: TextFile, record_tags: Collection[str]) -> Iterator[tuple[int, Element | None]]:
    """Yield each outermost element in `record_tags` with its line number, and None for each text outside them."""
    parser = _RecordParser(record_tags)
    for chunk in _iter_sanitized_chunks(file):
        yield from parser.feed(chunk)
    parser.close()


def unescape_text(text: str) -> str:
    """Resolve the character references and HTML entities in the `text` of an element or an attribute."""
    return _CHARACTER_REFERENCE.sub(lambda match: html.unescape(match[0]), text)


def _iter_sanitized_chunks(file: TextFile) -> Iterator[str]:
    for index, chunk in enumerate(file.iter_chunks()):
        content = _FORBIDDEN_CHARACTER.sub("", chunk).replace("&", "&amp;")
        yield _remove_prolog(content) if index == 0 else content


def _remove_prolog(text: str) -> str:
    def keep_line_breaks(prolog: re.Match[str]) -> str:
        if "<!ENTITY" in prolog[0]:
            raise ParseError(1, "the DOCTYPE declares entities, which are not expanded. Expand them, or exclude it.")
        return "\n" * prolog[0].count("\n")

    return _PROLOG.sub(keep_line_breaks, text, count=1)


class _RecordParser:
    """Builds the elements of one record at a time, and discards all others."""

    def __init__(self, record_tags: Collection[str]) -> None:
        self.open_elements: list[Element] = []
        self._record_tags = record_tags
        self._record: Element | None = None
        self._record_line_number = 1
        self._pending_length = 0
        self._results: list[tuple[int, Element | None]] = []
        self._builder = TreeBuilder()
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        # With deferral, the elements that follow a long token could still be unparsed at the end of the file.
        self._parser.SetReparseDeferralEnabled(False)
        self._parser.StartElementHandler = self._start_element
        self._parser.EndElementHandler = self._end_element
        self._parser.CharacterDataHandler = self._skip_text
        self.feed(f"<{_WRAPPER_TAG}>")

    def feed(self, chunk: str) -> list[tuple[int, Element | None]]:
        """Parse `chunk`, and return the results for the elements that end in it."""
        self._pending_length += len(chunk)
        if self._pending_length > MAX_XML_RECORD_CHARACTERS:
            raise ParseError(
                self._record_line_number, f"an XML record must be under {MAX_XML_RECORD_CHARACTERS:,} characters."
            )
        self._results = []
        try:
            self._parser.Parse(chunk)
        except expat.ExpatError as error:
            raise ParseError(
                error.lineno,
                f"not valid XML ({expat.ErrorString(error.code)}). If the file is plain text, set corpus.layout.",
            ) from None
        return self._results

    def close(self) -> None:
        if len(self.open_elements) == 1:
            self.feed(f"</{_WRAPPER_TAG}>")
        if self.open_elements:
            raise ParseError(self._parser.CurrentLineNumber, "the XML is truncated: an element has no end tag.")

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self.open_elements) > MAX_XML_DEPTH:
            raise ParseError(self._parser.CurrentLineNumber, f"XML may be nested {MAX_XML_DEPTH} levels deep.")
        element = self._builder.start(tag, attributes)
        self.open_elements.append(element)
        if self._record is None and tag in self._record_tags:
            self._record = element
            self._record_line_number = self._parser.CurrentLineNumber
            self._parser.CharacterDataHandler = self._builder.data

    def _skip_text(self, text: str) -> None:
        if text.strip():
            self._results.append((self._parser.CurrentLineNumber, None))

    def _end_element(self, tag: str) -> None:
        self._builder.end(tag)
        element = self.open_elements.pop()
        if element is self._record:
            self._results.append((self._record_line_number, element))
            self._record = None
            self._parser.CharacterDataHandler = self._skip_text
        elif self._record is not None:
            return
        self._pending_length = 0
        if self.open_elements:
            self.open_elements[-1].remove(element)
