"""The conversion of wikitext to plain text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertmill.data.corpus.wikitext import strip_markup


@pytest.mark.parametrize(
    ("wikitext", "expected_text"),
    [
        ("The '''mill''' has [[Water wheel|a wheel]] and [[gear]]s.", "The mill has a wheel and gears."),
        ("A{{outer|{{inner|a=[[b]]}}|c}}B{{{1|C}}}{{{{name}}|d}}", "ABC"),
        ('A<ref name="a/b" />B<REF name=c>{{cite|d}}</REF >C<references/>', "ABC"),
        ("<blockquote>A<ref>Source</ref></blockquote>[[b|B<ref>[[c]]</ref>]]", "AB"),
        ("A<ref>Note<ref>Source</ref> here</ref>B{{efn|<ref>}}</ref>}}C", "ABC"),
        ("A<!-- {{ <ref> -->B<math>x^{{2}</math>C{{d}}<!-- unclosed", "ABC"),
        ("<nowiki>{{a}} [[b]] <ref></nowiki> <pre>f (); ''</pre>", "{{a}} [[b]] <ref> f (); ''"),
        ("A\n<div>\n{| class=x\n| a\n:{|\n| b\n|}\ntext\n|}\n</div>B", "A\n\nB"),
        ("A\n{{table start}}\n|-\n! a\n| b\n|}\nB<table><tr><td><table></table>c</table>", "A\n\nB"),
        ("A\n== Heading ==\n__NOTOC__* B\n#: C<br />D", "A\n B\n C\nD"),
        ("<center>[[image:a.png|thumb|250px|A [[b]] [http://example.org c]]]</center>A", "A"),
        ("[[File:a.ogg|thumb|[[b]]]]A[[Datei:b.JPG|mini|Bild]]\n[[File:c.png|thumb|Unclosed]\nB", "A\n\nB"),
        ("A[[Category:Mills|*]][[fr:Moulin]][[zh-yue:磨坊]]", "A"),
        ("[[:Category:Mills]], [[wikt:mill|mill]], [[Mills: A History]]", "Category:Mills, mill, Mills: A History"),
        ("[http://example.org The [[mill]]] &amp; <u>wheel</u>[http://example.org]", "The mill & wheel"),
        ("Mill ({{IPA|a}}; {{b}}) and Wheel ({{IPA|c}}; born 1900) call f().", "Mill and Wheel (born 1900) call f()."),
        ("A {{unclosed [[b]] {{c}}\nD<ref>E", "A {{unclosed b \nDE"),
        ("磨坊（{{lang-en|mill}}）是建筑（{{a}}，旧称磨房）。", "磨坊是建筑（旧称磨房）。"),
    ],
)
def test_strip_markup_keeps_only_prose(wikitext, expected_text):
    assert strip_markup(wikitext) == expected_text


@pytest.mark.parametrize("namespace", ["File", "IMAGE", "文件", "档案", "檔案", "图像", "圖像", "分类", "分類"])
def test_strip_markup_drops_file_and_category_links(namespace):
    assert strip_markup(f"<small>[[{namespace}:磨坊.tif|缩略图|右|250像素|[[水车]]图]]</small>磨坊") == "磨坊"


@pytest.mark.parametrize(
    ("markup", "expected_text"),
    [
        ("-{于}-", "于"),
        ("-{}-", ""),
        ("-{zh-hans:计算机;zh-hant:電腦}-", "计算机"),
        ("-{ zh-TW : 軟體 ; zh-CN : 软件 ; }-", "软件"),
        ("-{zh-hk:巴士;zh-tw:公車}-", "巴士"),
        ("-{zh-cn:a;b:c;zh-tw:d}-", "a;b:c"),
        ("-{A|zh-cn:博客;zh-tw:部落格;}-", "博客"),
        ("-{A|巨集=>zh-tw:巨集;巨集=>zh-cn:宏}-", "宏"),
        ("-{H|zh-cn:博客;zh-tw:部落格}-", ""),
        ("-{T|zh-cn:标题;zh-tw:標題}-", ""),
        ("-{-|zh-cn:博客;zh-tw:部落格}-", ""),
        ("-{A;T|zh-cn:标题;zh-tw:標題}-", "标题"),
        ("-{N|zh-cn}-", ""),
        ("-{R|zh-cn:原样}-", "zh-cn:原样"),
        ("-{zh;zh-hans;zh-hant|韩国}-", "韩国"),
        ("-{时间:正午}-", "时间:正午"),
        ("-{zh-cn:-{后}-门;zh-tw:後門}-", "后门"),
        ("-{[[水车|水轮]]}-", "水轮"),
        ("[[软件|-{A|zh-cn:软件;zh-tw:軟體}-]]", "软件"),
        ("-{{{lang|en|mill}}}-", ""),
        ("{{lang|ja|-{水車}-}}", ""),
    ],
)
def test_strip_markup_resolves_language_conversion(markup, expected_text):
    assert strip_markup(f"前{markup}后") == f"前{expected_text}后"


HIDDEN_MARKUP = st.recursive(
    st.just(""),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{{{{a|{}{}}}}}", "<ref>a{}b{}</ref>", "[[File:a|{}b{}]]", "-{{H|a{}{}}}-"]),
        inner,
        inner,
    ),
    max_leaves=8,
)


@settings(max_examples=50)
@given(HIDDEN_MARKUP)
def test_strip_markup_drops_hidden_markup_at_any_nesting(markup):
    assert strip_markup(f"The [[mill|mi{markup}ll]]{markup} turns.") == "The mill turns."
