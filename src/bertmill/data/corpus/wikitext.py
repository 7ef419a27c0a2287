"""Converts the wikitext of an article to plain text.

References, templates, tables and links are most of the markup. They are resolved first, in MediaWiki's order, because
a node tree for them is slow to build. `mwparserfromhell` strips the rest: tags, external links and entities.
"""

__lazy_modules__ = ["mwparserfromhell"]

import re
from collections.abc import Callable

import mwparserfromhell

# MediaWiki does not parse the content of these elements as wikitext.
_LITERAL_TAGS = "nowiki|pre|source|syntaxhighlight"
_NON_PROSE_TAGS = "references|gallery|imagemap|math|chem|ce|hiero|score|timeline|graph|mapframe|maplink|includeonly"
_COMMENT_OR_UNPARSED_ELEMENT = re.compile(
    rf"<(?:!--.*?(?:-->|\Z)|(?P<tag>(?P<literal_tag>{_LITERAL_TAGS})|{_NON_PROSE_TAGS})"
    r"(?:\s[^<>]*)?(?<!/)>(?P<content>.*?)</(?P=tag)\s*>)",
    re.DOTALL | re.IGNORECASE,
)
_MARKUP_CHARACTER = re.compile(r"[{}\[\]|<>'=*:!_()]|^[#;]", re.MULTILINE)

# Each pattern matches an opening delimiter, which sets the group "open", or a closing delimiter. In a run of an odd
# number of braces or brackets, the unpaired one belongs to other markup, as in `-{{{name}}}-`.
_REFERENCE_DELIMITER = re.compile(r"<(?:(?P<open>ref)(?:\s[^<>]*)?(?<!/)|/ref\s*)>", re.IGNORECASE)
_TEMPLATE_DELIMITER = re.compile(r"\{\{(?P<open>)(?=(?:\{\{)*+(?!\{))|\}\}")
_HTML_TABLE_DELIMITER = re.compile(r"<(?:(?P<open>table)(?:\s[^<>]*)?|/table\s*)>", re.IGNORECASE)
_TABLE_DELIMITER = re.compile(r"\n[ \t:]*(?:(?P<open>\{\|)|\|\})")
_CONVERSION_DELIMITER = re.compile(r"-\{(?P<open>)|\}-")
_LINK_DELIMITER = re.compile(r"\[\[(?P<open>)(?!\[)|\]\](?=(?:\]\])*+(?!\]))")

_TEMPLATE_PARAMETER = re.compile(r"\{\{\{(?<![-{]\{\{\{)[^{}|]*\|?([^{}]*)\}\}\}")
_FILE_NAMESPACES = "file|image|文件|档案|檔案|图像|圖像|图片|圖片"
# Matches the targets of category links and of file links, whose namespace has another name in each language.
_NON_PROSE_TARGET = re.compile(
    rf"(?:{_FILE_NAMESPACES}|category|分类|分類)\s*:|(?!media:)\w+:.*\.(?:jpe?g|png|svg|gif)$", re.IGNORECASE
)
_INTERLANGUAGE_TARGET = re.compile(r"(?:[a-z]{2,3}(?:-[a-z]+)*|simple):")

_VARIANT = r"zh(?:-[a-z]{2,4})?"
# Simplified Chinese is preferred. A rule without any of these variants gives its first text.
_PREFERRED_VARIANTS = ("zh-cn", "zh-hans", "zh-sg", "zh-my", "zh")
_CONVERSION_FLAGS = re.compile(rf"(?:[\s;]*(?:[-+ADHNRT]|(?i:{_VARIANT}))(?=[\s;|]))*[\s;]*\|")
# Matches the start of `zh-cn:text`, or of the unidirectional `source=>zh-cn:text`.
_VARIANT_LABEL = re.compile(rf"(?:^|;)(?:[^;]*?=>)?\s*({_VARIANT})\s*:", re.IGNORECASE)

_LINE_BREAK = re.compile(r"</?br\b[^<>]*>", re.IGNORECASE)
# Matches a heading, a row of a table that a template opens or closes, and a file link that is not closed.
_NON_PROSE_LINE = re.compile(
    rf"\n(?:=.*=[ \t]*(?=\n|\Z)|[ \t]*(?:[|!]|\{{\|).*)|\[\[(?i:{_FILE_NAMESPACES}):.*",
)
_LIST_MARKER = re.compile(r"\n[*#:;]+")
# `mwparserfromhell` keeps a tag that has no counterpart, so the common ones are removed before it runs.
_FORMATTING_TAG = re.compile(
    r"</?(?:ref|references|div|span|center|font|small|big|blockquote|poem|sub|sup|p|onlyinclude|noinclude)"
    r"(?:\s[^<>]*|/)?>",
    re.IGNORECASE,
)
_BEHAVIOR_SWITCH = re.compile(r"__(?:(?:NO|FORCE)?TOC|NO[CT]C|NO[A-Z]{5,}|DISAMBIG|INDEX)__")
# A removed template, such as a pronunciation, leaves empty parentheses or a separator at their start.
_EMPTY_PARENTHESES = re.compile(r" \([ ,;]*\)|（[ ，；、,;]*）")
_LEADING_SEPARATOR = re.compile(r"([(（]) *[,;，；][ ,;，；]*")


def strip_markup(wikitext: str) -> str:
    """Return the prose of `wikitext`, without headings, tables, templates, references, images and categories."""
    # The patterns for whole lines start with a newline, which is faster to search for than the start of a line.
    text = _COMMENT_OR_UNPARSED_ELEMENT.sub(_resolve_unparsed_element, f"\n{wikitext}")
    text = _TEMPLATE_PARAMETER.sub(r"\1", text)
    for delimiter in (_REFERENCE_DELIMITER, _TEMPLATE_DELIMITER, _HTML_TABLE_DELIMITER, _TABLE_DELIMITER):
        text = _replace_nested(text, delimiter, lambda _content: "")
    text = _replace_nested(text, _CONVERSION_DELIMITER, _resolve_conversion)
    text = _replace_nested(text, _LINK_DELIMITER, _resolve_link)
    text = re.sub("''+", "", text)
    for pattern in (_NON_PROSE_LINE, _FORMATTING_TAG, _BEHAVIOR_SWITCH, _EMPTY_PARENTHESES):
        text = pattern.sub("", text)
    text = _LEADING_SEPARATOR.sub(r"\1", text)
    text = _LINE_BREAK.sub("\n", _LIST_MARKER.sub("\n", text))
    return mwparserfromhell.parse(text, skip_style_tags=True).strip_code()


def _resolve_unparsed_element(match: re.Match[str]) -> str:
    """Return the content of a literal element with its markup escaped as entities, or "" for any other match."""
    if not match["literal_tag"]:
        return ""
    return _MARKUP_CHARACTER.sub(lambda character: f"&#{ord(character[0])};", match["content"])


def _replace_nested(text: str, delimiter: re.Pattern[str], resolve_content: Callable[[str], str]) -> str:
    """Replace each pair of delimiters, innermost first, with `resolve_content` of the text between them.

    A delimiter without a counterpart is kept, so that it cannot remove the rest of the article.
    """
    pieces = []
    open_indices = []
    offset = 0
    for match in delimiter.finditer(text):
        pieces.append(text[offset : match.start()])
        offset = match.end()
        if match["open"] is not None:
            open_indices.append(len(pieces))
            pieces.append(match[0])
        elif open_indices:
            open_index = open_indices.pop()
            pieces[open_index:] = [resolve_content("".join(pieces[open_index + 1 :]))]
        else:
            pieces.append(match[0])
    return "".join(pieces) + text[offset:]


def _resolve_link(content: str) -> str:
    """Return the text that the link `[[content]]` displays in a sentence."""
    target, _, label = content.partition("|")
    if "\n" in target.strip():
        return content
    if ":" not in target:
        return label or target
    target = target.strip()
    if _NON_PROSE_TARGET.match(target) or (not label and _INTERLANGUAGE_TARGET.match(target)):
        return ""
    return label or target.removeprefix(":")


def _resolve_conversion(content: str) -> str:
    """Return the text that the language conversion markup `-{content}-` displays."""
    flags = set[str]()
    if match := _CONVERSION_FLAGS.match(content):
        flags = set(re.findall(r"[^\s;|]+", match[0]))
        content = content[match.end() :]
    # These flags add a hidden rule, remove a rule, set the page title, and name a variant.
    if flags & {"H", "-", "T", "N"} and not flags & {"A", "R"}:
        return ""
    prefix, *variants_and_texts = _VARIANT_LABEL.split(content.rstrip().removesuffix(";"))
    if "R" in flags or prefix.strip() or not variants_and_texts:
        return content
    texts = dict(zip(map(str.lower, variants_and_texts[::2]), variants_and_texts[1::2], strict=True))
    variant = next(variant for variant in (*_PREFERRED_VARIANTS, *texts) if variant in texts)
    return texts[variant].strip()
