"""SRT, WebVTT and ASS files."""

import pytest

from bertmill.data.corpus import subtitles
from bertmill.runtime.errors import UserError
from support.corpus_samples import read_corpus_file

WEBVTT = """WEBVTT
Kind: captions

NOTE The first scene

opening
00:01.000 --> 00:02.000 align:start
<v Ann>The<00:01.200><c> wheel</c><00:01.500> turns

NOTE A comment

second-cue
00:02.000 --> 00:03.000
The wheel turns
day &amp; night.
"""
ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:02.00,0:00:03.00,Default,,0,0,0,,day & night.
Comment: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,Check the timing.
Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9
Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\an8}The wheel\\Nturns
"""


def format_srt(cues, interval_seconds=1):
    starts = range(0, len(cues) * interval_seconds, interval_seconds)
    return "".join(
        f"{start + 1}\n00:00:{start:02},000 --> 00:00:{start:02},900\n{cue}\n\n"
        for start, cue in zip(starts, cues, strict=True)
    )


@pytest.mark.parametrize(
    ("file_name", "content", "expected_dropped"),
    [
        ("a.vtt", WEBVTT, {"repeated_subtitle_lines": 1}),
        ("a.ass", ASS, {"subtitle_cues_without_speech": 2}),
        (
            "a.srt",
            format_srt(["<i>The wheel</i>\nturns", "day & night.", "[creaks]"]),
            {"subtitle_cues_without_speech": 1},
        ),
    ],
    ids=["vtt", "ass", "srt"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_subtitles_yield_spoken_text(tmp_path, file_name, content, expected_dropped, newline):
    documents, _, dropped = read_corpus_file(tmp_path / file_name, content.replace("\n", newline))
    assert (documents, dropped) == (["The wheel turns day & night."], expected_dropped)


@pytest.mark.parametrize(
    ("cues", "expected"),
    [
        (["- Is it\n- No.", "ANN: (sighs) Go.", "♪ La la ♪", "Go."], "Is it\nNo.\nGo.\nGo."),
        (["I thought...", "...it turned.", "Well...", "Go."], "I thought... ...it turned.\nWell...\nGo."),
        (["水车转了", "一整天。", "好。"], "水车转了一整天。\n好。"),
        (["水车转了", "如果下雨，", "我们就回家"], "水车转了\n如果下雨，我们就回家"),
        (["水车转了\nThe wheel turned", "一整天\nall day."], "水车转了\nThe wheel turned all day.\n一整天"),
    ],
)
def test_subtitles_join_only_continued_sentences(tmp_path, cues, expected):
    assert read_corpus_file(tmp_path / "a.srt", format_srt(cues))[0] == [expected]


def test_pause_ends_sentence(tmp_path):
    assert read_corpus_file(tmp_path / "a.srt", format_srt(["The mill", "Go."], 9))[0] == ["The mill\nGo."]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [("The mill turns.", "found no SRT cue"), (format_srt(["Go."] * 9), "must be under 99 characters")],
    ids=["no cue", "limit"],
)
def test_invalid_subtitles_are_rejected(tmp_path, monkeypatch, content, expected_message):
    monkeypatch.setattr(subtitles, "MAX_SUBTITLE_CHARACTERS", 99)
    with pytest.raises(UserError, match=f"a.srt, line .*{expected_message}"):
        read_corpus_file(tmp_path / "a.srt", content)
