"""XML records."""

from xml.sax.saxutils import escape, quoteattr

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertmill.data.files import text, xml_records
from bertmill.runtime.errors import UserError
from support.corpus_samples import LINES, read_corpus_file

TEXTS = LINES.splitlines()
CHINESE = "磨坊主人每天早上把小麦磨成面粉，然后送到村里的市场。"
PUBMED = """<?xml version="1.0" encoding="utf-8"?>
<!DOCTYPE PubmedArticleSet SYSTEM "pubmed.dtd">
<PubmedArticleSet><PubmedArticle><MedlineCitation><PMID>1</PMID><Article>
<ArticleTitle>Flour and CO<sub>2</sub>.</ArticleTitle>
<Abstract><AbstractText Label="AIM">We ground <i>rye</i>
 (p &lt; 0.05).</AbstractText><AbstractText>It took 5 &#xb5;s.</AbstractText>
<CopyrightInformation>The Mill</CopyrightInformation></Abstract></Article></MedlineCitation></PubmedArticle>
<PubmedArticle><MedlineCitation><Article><ArticleTitle>No abstract.</ArticleTitle></Article></MedlineCitation>
</PubmedArticle><DeleteCitation><PMID>3</PMID></DeleteCitation></PubmedArticleSet>"""
JATS = """<!DOCTYPE article PUBLIC "-//NLM//DTD JATS//EN" "article.dtd">
<article><front><article-meta><title-group><article-title>On mills</article-title></title-group>
<contrib>A. Miller</contrib><abstract><p>Mills&nbsp;turn.</p></abstract></article-meta></front>
<body><sec><label>1</label><title>Wheels</title><p>Wheels are
old [<xref ref-type="bibr">1</xref>, <xref ref-type="bibr">2</xref>]. See <xref ref-type="fig">Figure 1</xref>
<table-wrap><table><td>7</td></table></table-wrap> and <ext-link xlink:href="a">the map</ext-link>.</p></sec></body>
<back><ref-list><title>References</title></ref-list></back></article>"""


def format_sogou(title, content):
    return f"<doc>\n<url>a?b=1&c=2</url>\n<docno>1</docno>\n<contenttitle>{title}</contenttitle>\n" + (
        f"<content>{content}</content>\n</doc>\n"
    )


def test_pubmed_yields_title_and_abstract(tmp_path):
    documents, _, dropped = read_corpus_file(tmp_path / "a.xml", PUBMED)
    assert documents == ["Flour and CO2.\nWe ground rye (p < 0.05).\nIt took 5 µs."]
    assert dropped == {"xml_records_without_body": 1, "xml_texts_outside_records": 1}


def test_jats_yields_prose_without_citations_and_tables(tmp_path):
    documents, _, _ = read_corpus_file(tmp_path / "a.nxml", JATS)
    assert documents == ["On mills\nMills turn.\nWheels\nWheels are old. See Figure 1 and the map."]


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
def test_sogou_accepts_bare_ampersands_and_control_characters(tmp_path, encoding):
    content = format_sogou("磨坊", f"{CHINESE}\ue40cR&D\x07&copy=1") * 9 + format_sogou("无正文", "")
    documents, _, dropped = read_corpus_file(tmp_path / "a.dat", content.encode(encoding))
    assert (documents, dropped) == ([f"磨坊\n{CHINESE}\nR&D&copy=1"] * 9, {"xml_records_without_body": 1})


def test_text_column_overrides_schema(tmp_path):
    documents, _, _ = read_corpus_file(tmp_path / "a.dat", format_sogou("磨坊", CHINESE), text_column="contenttitle")
    assert documents == ["磨坊"]


@pytest.mark.parametrize(
    "format_record",
    [
        lambda text: f"<item><id>1</id><story>{text}</story></item>",
        lambda text: f"<item><text>\n<p>{text}</p>\n</text></item>",
        lambda text: f'<review id="1"><![CDATA[{text}]]></review>',
        lambda text: f'<row Id="1" Body={quoteattr(text)} />',
    ],
)
@pytest.mark.parametrize("template", ["{}", "<feed><meta><a/><a/></meta><items>{}</items></feed>"])
def test_repeated_element_is_record(tmp_path, format_record, template):
    content = template.format("\n".join(map(format_record, TEXTS)))
    assert read_corpus_file(tmp_path / "a.xml", content)[0] == TEXTS


def test_root_with_paragraphs_is_one_document(tmp_path):
    content = f"<story><id>1</id><p>{TEXTS[0]}</p><p>{TEXTS[1]}</p></story>"
    assert read_corpus_file(tmp_path / "a.xml", content)[0] == ["\n".join(TEXTS[:2])]


@given(st.lists(st.text("a&<>;#山", min_size=1).map("The mill {} turns.".format), min_size=2), st.integers(1, 30))
def test_escaped_text_round_trips_at_any_chunk_size(tmp_path_factory, texts, chunk_size):
    path = tmp_path_factory.getbasetemp() / "round_trip.xml"
    path.write_text("".join(f"<a>{escape(value)}</a>" for value in texts), "utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK_CHARACTERS", chunk_size)
        records = list(xml_records.read_xml_records(text.TextFile.open(path, "utf-8"), ["a"]))
    assert [xml_records.unescape_text(record.text) for _, record in records] == texts


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (PUBMED[:-19], "truncated"),
        (format_sogou("磨坊", CHINESE) + "<!-- a", "truncated"),
        (format_sogou("磨坊", CHINESE) + "<do", "line 7: not valid XML"),
        (PUBMED.replace("</i>", ""), "line 6: not valid XML .mismatched tag"),
        ('<!DOCTYPE a [<!ENTITY b "mill">]><a><text>&b;</text></a>', "declares entities"),
        ("<a>" * 200, "nested 100 levels"),
        (format_sogou("磨坊", "a" * 200_000), "line 1: an XML record must be under 99,999 characters"),
    ],
    ids=lambda value: value[:12],
)
def test_invalid_xml_is_rejected(tmp_path, monkeypatch, content, expected_message):
    monkeypatch.setattr(xml_records, "MAX_XML_RECORD_CHARACTERS", 99_999)
    with pytest.raises(UserError, match=f"a.xml, .*{expected_message}"):
        read_corpus_file(tmp_path / "a.xml", content)
