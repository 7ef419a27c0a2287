"""Marks the documents that are cleaned by default."""

HTML_SUFFIXES = (".html", ".htm", ".xhtml", ".shtml")
WEB_SUFFIXES = (".warc", ".wet", *HTML_SUFFIXES)


class WebDocument(str):
    """The text of a web page. A reader yields this type for WARC, WET and HTML, and `str` for curated text."""

    __slots__ = ()
