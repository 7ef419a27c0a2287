"""Reads the documents of XML files.

PubMed, JATS and Sogou have their own rules. In any other file, a repeated element is a record whose children and
attributes are its columns.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from bertmill.data.corpus.columns import TextExtractor
from bertmill.data.files.formats import FileSample
from bertmill.data.files.text import ParseError, TextFile
from bertmill.data.files.xml_records import read_xml_records, read_xml_sample, unescape_text

_PARAGRAPH_TAGS = ("p", "para", "paragraph")
_JATS_LINE_TAGS = {"p", "title", "term", "verse-line"}
_JATS_NON_PROSE_TAGS = {
    *("table-wrap", "table", "array", "disp-formula", "tex-math", "fig", "supplementary-material"),
    *("ref-list", "fn", "label", "object-id", "code", "preformat"),
}
# This noncharacter is invalid in XML, so it can mark the position of a removed citation.
_CITATION_MARK = "\uffff"
_CITATIONS = rf"{_CITATION_MARK}(?:[ ,;–-]*{_CITATION_MARK})*"
_CITATION_GROUP = re.compile(rf" ?(?:\[ ?{_CITATIONS} ?\]|\( ?{_CITATIONS} ?\)|{_CITATIONS})")


@dataclass(frozen=True)
class _Schema:
    signature: re.Pattern[str]
    record_tags: tuple[str, ...]
    # The function returns the title and the paragraphs of a record.
    extract_text: Callable[[Element], tuple[str, list[str]]]


def read_xml_documents(sample: FileSample, extractor: TextExtractor, counters: Counter[str]) -> Iterator[str]:
    """Yield the documents in the file of `sample`, and count the dropped records and texts in `counters`."""
    file = sample.file
    schema = next((schema for schema in _SCHEMAS if schema.signature.search(sample.text)), None)
    if schema and not extractor.corpus.text_columns:
        for _, record in _iter_records(file, schema.record_tags, counters):
            title, paragraphs = schema.extract_text(record)
            if any(paragraphs):
                yield "\n".join(filter(None, [title, *paragraphs]))
            else:
                counters["xml_records_without_body"] += 1
    else:
        elements = _iter_records(file, schema.record_tags if schema else [_detect_record_tag(file)], counters)
        records = ((line_number, _extract_columns(element)) for line_number, element in elements)
        yield from extractor.extract_texts(records, counters)


def _iter_records(file: TextFile, tags: Collection[str], counters: Counter[str]) -> Iterator[tuple[int, Element]]:
    for line_number, element in read_xml_records(file, tags):
        if element is None:
            counters["xml_texts_outside_records"] += 1
        else:
            yield line_number, element


def _extract_pubmed_text(record: Element) -> tuple[str, list[str]]:
    paragraphs = list(map(_join_words, record.iterfind(".//Abstract/AbstractText")))
    return _join_words(record.find(".//ArticleTitle")), paragraphs


def _extract_sogou_text(record: Element) -> tuple[str, list[str]]:
    # Sogou's corpora separate paragraphs with this private use character.
    return _join_words(record.find("contenttitle")), _join_words(record.find("content")).split("\ue40c")


def _extract_jats_text(record: Element) -> tuple[str, list[str]]:
    sections = [*record.iterfind("front/article-meta/abstract"), *record.iterfind("body")]
    text = unescape_text("\0".join("".join(_iter_jats_text(section)) for section in sections))
    paragraphs = [_CITATION_GROUP.sub("", " ".join(paragraph.split())).strip() for paragraph in text.split("\0")]
    return _join_words(record.find("front/article-meta/title-group/article-title")), paragraphs


def _iter_jats_text(element: Element) -> Iterator[str]:
    """Yield the prose in `element`, with a NUL character before and after each paragraph."""
    if element.tag == "xref" and element.get("ref-type") in ("bibr", "fn"):
        yield _CITATION_MARK
    elif element.tag not in _JATS_NON_PROSE_TAGS:
        separator = "\0" if element.tag in _JATS_LINE_TAGS else ""
        yield separator + (element.text or "")
        for child in element:
            yield from _iter_jats_text(child)
            yield child.tail or ""
        yield separator


def _join_words(element: Element | None) -> str:
    return "" if element is None else " ".join(unescape_text("".join(element.itertext())).split())


_SCHEMAS = (
    _Schema(re.compile(r"<Pubmed(Book)?Article[\s>]"), ("PubmedArticle", "PubmedBookArticle"), _extract_pubmed_text),
    _Schema(
        re.compile(r"<article-meta[\s>]|<!DOCTYPE article\s[^<>]*NLM|<article(\s[^<>]*)?>\s*<body>\s*<sec\b"),
        ("article",),
        _extract_jats_text,
    ),
    _Schema(re.compile(r"</docno>\s*<contenttitle>"), ("doc",), _extract_sogou_text),
)


def _detect_record_tag(file: TextFile) -> str:
    """Return the tag of the outermost repeated element that holds most of the text, or else that of the root."""
    wrapper = read_xml_sample(file)
    total_size = _count_characters(wrapper)
    parents = [wrapper]
    while parents:
        sizes = Counter[str]()
        for parent in parents:
            tag_counts = Counter(child.tag for child in parent)
            for child in parent:
                if tag_counts[child.tag] > 1 and child.tag.lower() not in _PARAGRAPH_TAGS:
                    sizes[child.tag] += _count_characters(child)
        for tag, size in sizes.most_common(1):
            if 2 * size > total_size:
                return tag
        parents = [child for parent in parents if not _has_direct_text(parent) for child in parent]
    if len(wrapper) == 1 and len(wrapper[0]):
        return wrapper[0].tag
    raise ParseError(
        1,
        "found no XML element that is repeated for each document. Set corpus.layout if the file is plain text, "
        "or convert it to JSON Lines.",
    )


def _count_characters(element: Element) -> int:
    attribute_values = (value for descendant in element.iter() for value in descendant.attrib.values())
    return sum(len(text.strip()) for text in [*element.itertext(), *attribute_values])


def _extract_columns(record: Element) -> dict[str, str]:
    texts = defaultdict(list, {name: [value] for name, value in record.attrib.items()})
    for element in [record] if _has_direct_text(record) or not len(record) else record:
        texts[element.tag].append(_extract_lines(element))
    return {name: unescape_text("\n".join(values)) for name, values in texts.items()}


def _extract_lines(element: Element) -> str:
    """Return the text of `element`. Its children are separate lines, unless they are within running text."""
    if _has_direct_text(element) or element.tag.lower() in _PARAGRAPH_TAGS:
        return _extract_running_text(element).strip()
    return "\n".join(filter(None, map(_extract_lines, element)))


def _extract_running_text(element: Element) -> str:
    text = (element.text or "") + "".join(_extract_running_text(child) + (child.tail or "") for child in element)
    return f"\n{text}\n" if element.tag.lower() in (*_PARAGRAPH_TAGS, "br", "div", "li") else text


def _has_direct_text(element: Element) -> bool:
    return any(text and text.strip() for text in [element.text, *(child.tail for child in element)])
