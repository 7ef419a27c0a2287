"""Detects markup and annotation formats, which would otherwise be read as plain text.

Each test requires a file signature, or a pattern that dominates the text. Prose that mentions a tag passes.
"""

import re

from bertmill.data.files.formats import FileSample

_SAMPLE_CHARACTER_COUNT = 20_000
_MIN_TAGGED_WORD_COUNT = 10
_OPENING_TAG = r"<[A-Za-z][\w:.-]*(\s[^<>]*)?/?>"
_DECLARATION = re.compile(r"<\?xml\s[^<>]*>\s*<|<!doctype\s[^<>]*(>\s*<|\[)", re.IGNORECASE)
_HTML_START = re.compile(
    r"(<\?xml[^<>]*>\s*|<!--(?>.*?-->)\s*)*<(!doctype\s+html|html|head|body|meta|div|p|h[1-6])[\s>]",
    re.IGNORECASE | re.DOTALL,
)
_SIGNATURES = {
    "WebVTT": re.compile(r"WEBVTT.*\n"),
    "ASS": re.compile(r"\[Script Info\]\s*\n"),
    "WARC": re.compile(r"WARC/\d\.\d+\n"),
    "PDF": re.compile(r"%PDF-\d"),
    "RTF": re.compile(r"\{\\rtf\d"),
}
# Matches an opening tag that is followed by a line break or by another tag.
_ROOT_TAG = re.compile(rf"{_OPENING_TAG}\s*[\n<]")
_LEADING_TAG = re.compile(rf"{_OPENING_TAG}|</\w+>")
_SUBTITLE_TIMING = re.compile(r"[\d:]+[,.]\d+ *(-->|,) *\d+:[\d:]+[,.]\d+")
_TAGGED_WORD = re.compile(r"[^/]+/([A-Za-z][\w$+*\]-]{0,7}|[^\w/]{1,2})")


def detect_markup(sample: FileSample, is_markdown: bool) -> str | None:
    """Return the name of the markup format of `sample`, or None if it is plain text."""
    text = sample.text[:_SAMPLE_CHARACTER_COUNT].lstrip()
    for name, signature in _SIGNATURES.items():
        if signature.match(text):
            return name

    lines = list(filter(None, map(str.strip, text.split("\n"))))
    # Markdown often starts with a block of HTML.
    has_root_tag = not is_markdown and _ROOT_TAG.match(text)
    is_tagged = "</" in sample.text and (has_root_tag or 2 * sum(map(_is_enclosed_in_tags, lines)) > len(lines))
    if is_tagged or _DECLARATION.match(text):
        return "HTML" if _HTML_START.match(text) else "XML"
    # A cue has a number, a timing line and a few lines of text.
    if 8 * sum(1 for line in lines if _SUBTITLE_TIMING.match(line)) > len(lines):
        return "SRT"
    if text.count("/") >= _MIN_TAGGED_WORD_COUNT:
        words = text.split()
        if 4 * sum(1 for word in words if _TAGGED_WORD.fullmatch(word)) > 3 * len(words):
            return "word/tag"
    return None


def is_markup(text: str) -> bool:
    """Return whether `text`, the value of a field, is an XML or HTML document or fragment."""
    text = text.strip()
    return "</" in text and bool(_is_enclosed_in_tags(text) or _DECLARATION.match(text))


def _is_enclosed_in_tags(text: str) -> bool:
    return text.endswith(">") and bool(_LEADING_TAG.match(text))
