"""Segments plain text into documents, and documents into sentences.

The layout determines only the document boundaries: every layout preserves every word. Sentence splitting handles
English and Chinese without language identification.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise

import sentencex
from rich.cells import cell_len

from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.files.text import HAN_PATTERN

# A longer document is read in chunks, to bound memory usage.
DOCUMENT_CHUNK_CHARACTERS = 1_000_000
SENTENCE_END = re.compile(r"""[.!?。！？…]["'”’」』)）\]]*$""")

_MIN_WRAP_WIDTH = 30
_MAX_WRAP_WIDTH = 130
_IDEOGRAPHIC_SPACE = "\u3000"
_CHINESE_CHARACTER = f"(?:{HAN_PATTERN}|[\u3000-\u303f\uff00-\uffef“”‘’])"
_CHINESE_LINE_BREAK = re.compile(f"(?<={_CHINESE_CHARACTER})\n(?={_CHINESE_CHARACTER})")
_MARKDOWN_LINE_BREAK = re.compile(r"^(#+ .*)$\n?|\n(?=[-*+] |\d{1,2}\. |[|#]|```)", re.MULTILINE)
_CHINESE_SENTENCE_OR_LINE = re.compile("[^。！？\n]*[。！？]+[”’」』）》】]*|.+")
_INTERNAL_TERMINATOR = re.compile("[.!?।؟։].")


def detect_layout(sample_lines: list[str], is_short_file_among_many: bool) -> str:
    """Return the value of `corpus.layout` that best fits `sample_lines`, the first lines of a file."""
    lines = [line.strip() for line in sample_lines]
    continued_lines = [line for line, next_line in pairwise(lines) if line and next_line]
    if _is_hard_wrapped(continued_lines):
        return "wrapped"

    block_lengths = [len(list(block)) for block in _iter_blocks(lines)]
    block_count = len(block_lengths)
    non_blank_line_count = sum(block_lengths)
    is_double_spaced = block_count > 1 and block_lengths.count(1) > 0.9 * block_count
    has_incidental_blank_lines = block_count <= 3 and non_blank_line_count > 50 * block_count
    if block_count > 1 and not is_double_spaced and not has_incidental_blank_lines:
        return "blocks"

    # Indented lines are the paragraphs of one document, as in Chinese books.
    indents = (_IDEOGRAPHIC_SPACE, "  ", "\t")
    indented_line_count = sum(line.startswith(indents) for line in sample_lines if line.strip())
    if indented_line_count > non_blank_line_count / 2 or is_short_file_among_many:
        return "file"

    sentence_count = len(split_sentences("\n".join(lines)))
    if sentence_count >= 1.5 * non_blank_line_count:
        return "lines"
    return "file" if is_double_spaced else "blocks"


def _is_hard_wrapped(continued_lines: list[str]) -> bool:
    """Return whether most of `continued_lines` extend to a common margin and end in mid-sentence."""
    if not continued_lines:
        return False
    widths = [cell_len(line[: 2 * _MAX_WRAP_WIDTH]) for line in continued_lines]
    # The margin is the 90th percentile of the display widths.
    margin = sorted(widths)[len(widths) * 9 // 10]
    wrapped_line_count = sum(
        width > 0.75 * margin and not SENTENCE_END.search(line)
        for width, line in zip(widths, continued_lines, strict=True)
    )
    return _MIN_WRAP_WIDTH <= margin <= _MAX_WRAP_WIDTH and wrapped_line_count > len(continued_lines) / 2


def split_documents(lines: Iterable[str], layout: str) -> Iterator[str]:
    """Return an iterator over the documents in `lines`, with the boundaries that `layout` defines."""
    stripped_lines = map(str.strip, lines)
    match layout:
        case "lines":
            return filter(None, stripped_lines)
        case "blocks":
            return _join_blocks(stripped_lines)
        case "file":
            return _join_in_chunks(filter(None, stripped_lines))
        case _:
            paragraphs = _join_blocks(_separate_indented_paragraphs(lines))
            return _join_in_chunks(map(_unwrap_paragraph, paragraphs))


def _separate_indented_paragraphs(lines: Iterable[str]) -> Iterator[str]:
    """Yield the stripped `lines`, with a blank line before each one that starts with an ideographic space.

    Chinese books start a paragraph with that indent, and often without a blank line.
    """
    for line in lines:
        if line.startswith(_IDEOGRAPHIC_SPACE):
            yield ""
        yield line.strip()


def _iter_blocks(lines: Iterable[str]) -> Iterator[Iterator[str]]:
    """Return an iterator over the runs of consecutive non-empty `lines`."""
    return (block for has_text, block in groupby(lines, bool) if has_text)


def _join_blocks(lines: Iterable[str]) -> Iterator[str]:
    for block in _iter_blocks(lines):
        yield from _join_in_chunks(block)


def _join_in_chunks(lines: Iterable[str]) -> Iterator[str]:
    return map("\n".join, chunk_by_size(lines, DOCUMENT_CHUNK_CHARACTERS))


def _unwrap_paragraph(paragraph: str) -> str:
    """Remove the line breaks in `paragraph`, except those that delimit Markdown headings, list items and table rows."""
    segments = filter(None, _MARKDOWN_LINE_BREAK.split(paragraph))
    return "\n".join(map(unwrap_lines, segments))


def unwrap_lines(text: str) -> str:
    """Replace each line break in `text` with a space, or with nothing between two Chinese characters."""
    return _CHINESE_LINE_BREAK.sub("", text).replace("\n", " ")


def split_sentences(text: str) -> list[str]:
    """Return the sentences in `text`. A line break always ends a sentence."""
    has_chinese_terminator = "。" in text or "！" in text or "？" in text
    segments = _CHINESE_SENTENCE_OR_LINE.findall(text) if has_chinese_terminator else text.split("\n")
    sentences = []
    for segment in segments:
        # Most Chinese segments contain no other terminator, so they can skip the slower segmenter.
        if _INTERNAL_TERMINATOR.search(segment):
            sentences += sentencex.segment("en", segment)
        else:
            sentences.append(segment)
    return list(filter(None, map(str.strip, sentences)))
