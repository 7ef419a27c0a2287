"""Reads the spoken text of an SRT, WebVTT or ASS file as one document."""

__lazy_modules__ = ["pysubs2"]

import html
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pysubs2

from bertmill.data.corpus.plain_text import SENTENCE_END, unwrap_lines
from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.files.text import HAN_PATTERN, ParseError

MAX_SUBTITLE_CHARACTERS = 2**24

_LIBRARY_FORMATS = {"SRT": "srt", "WebVTT": "vtt", "ASS": "ass"}
_WEBVTT_CUE = re.compile(r"^[\d:.]+[ \t]+-->.*(?:\n.+)*", re.MULTILINE)
_WEBVTT_WORD_TIMING = re.compile(r"<[\d:.]+>")
# Matches a description of a sound, or lyrics.
_NON_SPEECH = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|（[^（）]*）|【[^【】]*】|[♪♫][^♪♫]*[♪♫]?")
# Matches a dash or a speaker's name in capitals, either of which starts a new turn.
_TURN_START = re.compile(r"([-–—]+(?!\d)\s*|>>\s*)?([A-Z][A-Z\d .'#]{1,30}:(\s+|$))?")
_HAN_CHARACTER = re.compile(HAN_PATTERN)
_MAX_PAUSE_MILLISECONDS = 2000
# If fewer lines end a sentence, the subtitles omit punctuation, and its absence does not indicate a continuation.
_MIN_PUNCTUATED_FRACTION = 0.2


@dataclass(frozen=True, slots=True)
class _SpokenLine:
    text: str
    start_ms: int
    end_ms: int
    starts_turn: bool
    is_chinese: bool


def read_subtitles(format_name: str, lines: Iterable[str], counters: Counter[str]) -> Iterator[str]:
    """Yield the document in `lines`, and count the cues without speech and the repeated lines in `counters`."""
    first_lines = next(chunk_by_size(lines, MAX_SUBTITLE_CHARACTERS, lambda line: len(line) + 1))
    text = "\n".join(first_lines)
    if len(text) + 1 >= MAX_SUBTITLE_CHARACTERS:
        raise ParseError(len(first_lines), f"a subtitle file must be under {MAX_SUBTITLE_CHARACTERS:,} characters.")
    yield _join_sentences(list(_iter_spoken_lines(_parse_cues(text, format_name), counters)))


def _parse_cues(text: str, format_name: str) -> "list[pysubs2.SSAEvent]":
    if format_name == "WebVTT":
        # The library would take cue identifiers, comments and word timings for text or for cues.
        text = _WEBVTT_WORD_TIMING.sub("", "\n\n".join(_WEBVTT_CUE.findall(text)))
    try:
        # The library warns about every spoken line that contains a time.
        with warnings.catch_warnings(action="ignore"):
            cues = pysubs2.SSAFile.from_string(text, _LIBRARY_FORMATS[format_name]).events
    except (pysubs2.Pysubs2Error, ValueError) as error:
        raise ParseError(1, f"not valid {format_name} subtitles ({error}).") from None
    if not cues and format_name == "SRT":
        raise ParseError(1, "found no SRT cue. If the file is plain text, set corpus.layout.")
    return sorted(cues, key=lambda cue: cue.start)


def _iter_spoken_lines(cues: "list[pysubs2.SSAEvent]", counters: Counter[str]) -> Iterator[_SpokenLine]:
    previous_end_by_text: dict[str, int] = {}
    for cue in cues:
        speech = _NON_SPEECH.sub("", html.unescape(cue.plaintext)) if cue.is_text else ""
        has_speech = False
        for raw_line in speech.splitlines():
            line = " ".join(raw_line.split())
            text = _TURN_START.sub("", line, count=1)
            if not text:
                continue
            has_speech = True
            # Scrolling captions and layered effects show one line in several cues that touch or overlap.
            if cue.start <= previous_end_by_text.get(text, -1):
                counters["repeated_subtitle_lines"] += 1
            else:
                yield _SpokenLine(text, cue.start, cue.end, text != line, bool(_HAN_CHARACTER.search(text)))
            previous_end_by_text[text] = cue.end
        counters["subtitle_cues_without_speech"] += not has_speech


def _join_sentences(lines: list[_SpokenLine]) -> str:
    """Return the text of `lines` with each sentence on one line. The languages of bilingual cues are kept apart."""
    line_counts = Counter(line.is_chinese for line in lines)
    punctuated_counts = Counter(line.is_chinese for line in lines if SENTENCE_END.search(line.text))
    sentences: list[list[_SpokenLine]] = []
    last_sentences: dict[bool, list[_SpokenLine]] = {}
    for line in lines:
        sentence = last_sentences.get(line.is_chinese)
        is_punctuated = punctuated_counts[line.is_chinese] >= _MIN_PUNCTUATED_FRACTION * line_counts[line.is_chinese]
        if sentence and _is_continuation(sentence[-1], line, is_punctuated):
            sentence.append(line)
        else:
            last_sentences[line.is_chinese] = [line]
            sentences.append(last_sentences[line.is_chinese])
    return "\n".join(unwrap_lines("\n".join(line.text for line in sentence)) for sentence in sentences)


def _is_continuation(previous: _SpokenLine, line: _SpokenLine, is_punctuated: bool) -> bool:
    if line.starts_turn or line.start_ms - previous.end_ms > _MAX_PAUSE_MILLISECONDS:
        return False
    if previous.text.endswith(("...", "…")):
        return line.text.startswith(("...", "…")) or line.text[0].islower()
    return previous.text.endswith((",", "，", "、")) or (is_punctuated and not SENTENCE_END.search(previous.text))
