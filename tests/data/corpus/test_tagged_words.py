"""Part-of-speech corpora in word/tag notation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertmill.data.corpus.tagged_words import remove_tags
from support.corpus_samples import read_corpus_file


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[河西/ns  磨坊/n]nt  的/u  [老/a  水车/n]/nz  。/w", "河西磨坊的老水车。"),
        ("他/r  为{wei4}/p  Old/nx  Mill/nx  磨/v  1/2/m  袋/q  [/w  麦/Ng  ]/w  //w", "他为Old Mill磨1/2袋[麦]/"),
        ("[ The/DT miller/NN ] 's/POS 1\\/2/CD ,/, ''/'' -LRB-/-LRB- ./.", "The miller 's 1/2 , '' -LRB- ."),
        ("\tThe/at-tl Mill's/nn$-tl isn't/bez* --/-- old/jj ./.-hl", "The Mill's isn't -- old ."),
    ],
)
def test_remove_tags_restores_words(line, expected):
    assert list(remove_tags([line])) == [expected]


@given(st.lists(st.text("水车/。１", min_size=1).map("磨{}".format), min_size=1))
def test_remove_tags_round_trips_chinese_words(words):
    assert list(remove_tags(["  ".join(f"{word}/n" for word in words)])) == ["".join(words)]


@pytest.mark.parametrize("encoding", ["utf-8", "gbk"])
def test_article_id_delimits_documents(tmp_path, encoding):
    line_ids = [f"20010101-01-{article:03}-{paragraph:03}" for article in range(3) for paragraph in range(2)]
    content = "".join(f"{line_id}/m  河水/n  推动/v  水车/n  。/w  \n" for line_id in line_ids)
    assert read_corpus_file(tmp_path / "a.txt", content.encode(encoding))[0] == ["河水推动水车。\n河水推动水车。"] * 3


def test_blank_line_delimits_documents_without_ids(tmp_path):
    content = "The/DT wheel/NN turns/VBZ ./.\nIt/PRP creaks/VBZ ./.\n\n" * 3
    assert read_corpus_file(tmp_path / "a.txt", content)[0] == ["The wheel turns .\nIt creaks ."] * 3
