"""Selects the reader of a text file. Formats are detected from the content, because many files have no suffix."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.columns import TextExtractor, get_candidate_column_names
from bertmill.data.corpus.html import read_html_file
from bertmill.data.corpus.json_documents import read_json_documents
from bertmill.data.corpus.markup import detect_markup
from bertmill.data.corpus.plain_text import detect_layout, split_documents
from bertmill.data.corpus.subtitles import read_subtitles
from bertmill.data.corpus.tagged_words import detect_tagged_layout, remove_tags
from bertmill.data.corpus.wikipedia import ARTICLE_START, DUMP_START, read_dump_articles, read_wikiextractor_articles
from bertmill.data.corpus.xml_documents import read_xml_documents
from bertmill.data.files.delimited import read_delimited_records
from bertmill.data.files.discovery import FileInfo, get_content_suffix
from bertmill.data.files.formats import TABLE_SUFFIXES, FileSample, check_supported_format
from bertmill.data.files.header import COMMON_COLUMN_NAMES
from bertmill.data.files.records import read_json_lines_records
from bertmill.data.files.text import TextFile
from bertmill.runtime.errors import UserError

_MARKUP_BY_SUFFIX = {".xml": "XML", ".nxml": "XML", ".srt": "SRT", ".vtt": "WebVTT", ".ass": "ASS", ".ssa": "ASS"}
_HEADER_ROW = re.compile(r'"?\w+"?([,;|\t]"?\w+"?)+')
_LINE_BOUNDARY = rb"\n"
_BLANK_LINE_BOUNDARY = rb"\n\r?\n"
_LAYOUT_BOUNDARIES = {"lines": _LINE_BOUNDARY, "blocks": _BLANK_LINE_BOUNDARY}


@dataclass(frozen=True)
class TextFormat:
    # The name is a key in the manifest.
    name: str
    # The reader takes the lines of a file part and the counters of dropped content.
    read_documents: Callable[[Iterator[str], Counter[str]], Iterator[str]]
    # A document starts after each match of this pattern in the file's bytes. With None, the file cannot be split.
    boundary_pattern: bytes | None = None


def open_text_file(
    file: FileInfo, extractor: TextExtractor, source_has_many_files: bool
) -> tuple[TextFile, TextFormat]:
    check_supported_format(file.path, allowed_suffixes=[".xml", ".html", ".htm"])
    text_file = TextFile.open(file.path, extractor.corpus.encoding)
    with text_file.add_line_context():
        return text_file, _detect_format(text_file, extractor, source_has_many_files)


def _detect_format(file: TextFile, extractor: TextExtractor, source_has_many_files: bool) -> TextFormat:
    corpus = extractor.corpus
    suffix = get_content_suffix(file.path)
    sample = FileSample.from_file(file)
    if suffix in TABLE_SUFFIXES or _is_table(sample, corpus):
        return TextFormat("table", partial(_read_table_documents, extractor))
    if DUMP_START.match(sample.text):
        return TextFormat("MediaWiki dump", read_dump_articles, rb"</page>\r?\n")
    if any(map(ARTICLE_START.match, islice(sample.lines, 20))):
        return TextFormat("WikiExtractor", read_wikiextractor_articles, rb"\n</doc>\r?\n")
    if sample.json_format == "JSON":
        return TextFormat("JSON", lambda _lines, counters: read_json_documents(file, extractor, counters))
    if sample.json_format:
        # The column is selected at the start of the file, so that all parts use the same one.
        extractor.select_column(read_json_lines_records(file.iter_lines()))
        return TextFormat("JSON Lines", partial(_read_json_lines_documents, extractor), _LINE_BOUNDARY)

    if corpus.layout != "auto":
        return _create_plain_format(corpus.layout)
    is_markdown = suffix in (".md", ".markdown")
    markup = detect_markup(sample, is_markdown) or (_MARKUP_BY_SUFFIX.get(suffix) if sample.text.strip() else None)
    is_short_file_among_many = source_has_many_files and sample.is_complete
    match markup:
        case None:
            return _create_plain_format(
                "wrapped" if is_markdown else detect_layout(sample.lines, is_short_file_among_many)
            )
        case "HTML":
            return TextFormat(markup, lambda _lines, counters: read_html_file(file.path, file.encoding, counters))
        case "XML":
            return TextFormat(markup, lambda _lines, counters: read_xml_documents(sample, extractor, counters))
        case "SRT" | "WebVTT" | "ASS":
            return TextFormat(f"{markup} subtitles", partial(read_subtitles, markup))
        case "word/tag":
            layout = detect_tagged_layout(sample.lines, is_short_file_among_many)
            return TextFormat(
                f"word/tag text ({layout})",
                lambda lines, _counters: split_documents(remove_tags(lines), layout),
                _LAYOUT_BOUNDARIES.get(layout),
            )
        case "WARC":
            raise UserError(f"{file.path} is a WARC file that was saved again as text. Use the original file.")
    raise UserError(
        f"{file.path} contains {markup}, a format that is not supported. Convert it to plain text or JSON Lines, "
        "or exclude it. If it is plain text, set corpus.layout to lines, blocks, file or wrapped."
    )


def _create_plain_format(layout: str) -> TextFormat:
    return TextFormat(
        f"text ({layout})", lambda lines, _counters: split_documents(lines, layout), _LAYOUT_BOUNDARIES.get(layout)
    )


def _is_table(sample: FileSample, corpus: CorpusConfig) -> bool:
    """Return whether a file without a table's suffix has tab-separated columns, or a header that names the text."""
    if sample.json_format:
        return False
    first_line = sample.lines[0].lower()
    header_names = re.findall(r"\w+", first_line) if _HEADER_ROW.fullmatch(first_line) else []
    names_text_column = any(name in header_names for name in get_candidate_column_names(corpus))
    if corpus.layout != "auto" and not corpus.text_columns:
        # This layout also joins the rows of a table. The others declare plain text.
        return corpus.layout == "file" and names_text_column
    has_usual_names = len(COMMON_COLUMN_NAMES.intersection(header_names)) > 1
    return names_text_column or has_usual_names or sample.has_columns(min_row_count=10)


def _read_table_documents(extractor: TextExtractor, lines: Iterator[str], counters: Counter[str]) -> Iterator[str]:
    corpus = extractor.corpus
    column_names = get_candidate_column_names(corpus)
    records = read_delimited_records(
        lines, column_names, counters, keep_every_row=True, configured_columns=corpus.text_columns
    )
    return extractor.extract_texts(records, counters)


def _read_json_lines_documents(extractor: TextExtractor, lines: Iterator[str], counters: Counter[str]) -> Iterator[str]:
    return extractor.extract_texts(read_json_lines_records(lines), counters)
