"""Escapes text, such as run names and settings, so that Markdown and LaTeX display it literally."""

import re

_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]<>|&~$#@]
    | (?<![^\W_])_ | _(?![^\W_])  # An underscore within a word is not emphasis.
    | :(?=//) | (?<=www)\.        # An autolink.
    | ^[-+](?=\s) | (?<=\d)[.)](?=\s)  # A list marker.
    """,
    re.VERBOSE,
)

# Each replacement compiles in both the OT1 and the T1 font encoding, with no package.
_LATEX_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # The braces prevent ligatures such as `''`, and optional arguments of a preceding `\\`.
    **{character: f"{{{character}}}" for character in "[]*`'"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "–": r"\textendash{}",
    "“": r"\textquotedblleft{}",
    "”": r"\textquotedblright{}",
}
# Printable ASCII, and the Latin-1 letters that OT1 has.
_PDFLATEX_CHARACTERS = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")


def replace_control_characters(text: str) -> str:
    """Return `text` on one line, with a space for each character that is not printable."""
    return "".join(character if character.isprintable() else " " for character in text)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", replace_control_characters(text))


def escape_latex(text: str) -> str:
    r"""Return LaTeX for `text`. A character that pdfLaTeX lacks becomes `\unicodechar{CHARACTER}{CODE POINT}`."""
    escaped_text = "".join(map(_escape_latex_character, replace_control_characters(text)))
    escaped_text = re.sub(r"(?<!\S)-(?=\d)", "$-$", escaped_text)  # A minus sign.
    return re.sub(r"-(?=-)", "-{}", escaped_text)  # Consecutive hyphens would form a dash.


def _escape_latex_character(character: str) -> str:
    if character in _LATEX_REPLACEMENTS:
        return _LATEX_REPLACEMENTS[character]
    if _PDFLATEX_CHARACTERS.match(character):
        return character
    return rf"\unicodechar{{{character}}}{{{ord(character):04X}}}"
