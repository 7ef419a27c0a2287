"""Restores the text of part-of-speech corpora in `word/tag` notation, such as People's Daily and the Brown corpus."""

import re
from collections.abc import Iterable, Iterator

from bertmill.data.corpus.plain_text import detect_layout
from bertmill.data.files.text import HAN_PATTERN

# People's Daily starts each line with DATE-PAGE-ARTICLE-PARAGRAPH.
_LINE_ID = re.compile(r"\s*(?P<article_id>\d{4,8}(-\d+){2})-\d+(/m)?(\s|$)")
# Brackets enclose a compound, and are followed by its tag. Braces enclose the pinyin of an ambiguous character.
_TAGGED_WORD = re.compile(
    r"(\[(?!/))*+(?P<word>.+?)(\{\w+\})?(?<!\\)/([A-Za-z-][A-Za-z\d$+*|%-]*|[^\w/\]]{1,2}(-[a-z]+)*)(\]/?[A-Za-z]*)*"
)
_HAN_CHARACTER = re.compile(HAN_PATTERN)
_SPACE_IN_CHINESE = re.compile("(?<![A-Za-z0-9]) | (?![A-Za-z0-9])")


def detect_tagged_layout(sample_lines: list[str], is_short_file_among_many: bool) -> str:
    """Return the plain text layout of the lines that `remove_tags` yields for a file."""
    if any(map(_LINE_ID.match, sample_lines)):
        return "blocks"
    return detect_layout(list(remove_tags(sample_lines)), is_short_file_among_many)


def remove_tags(lines: Iterable[str]) -> Iterator[str]:
    """Yield `lines` without IDs and tags, and an additional blank line wherever the article ID changes."""
    article_id = None
    for line in lines:
        id_match = _LINE_ID.match(line)
        if id_match and id_match["article_id"] != article_id:
            article_id = id_match["article_id"]
            yield ""
        tokens = line[id_match.end() if id_match else 0 :].split()
        # The Penn Treebank encloses noun phrases in separate brackets.
        text = " ".join(_remove_tag(token) for token in tokens if token not in ("[", "]"))
        if text or not id_match:
            yield _SPACE_IN_CHINESE.sub("", text) if _HAN_CHARACTER.search(text) else text


def _remove_tag(token: str) -> str:
    match = _TAGGED_WORD.fullmatch(token)
    return match["word"].replace("\\/", "/") if match else token
