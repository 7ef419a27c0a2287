"""`vocab.extend`: which tokens are added, and how the extended tokenizer splits text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from bertmill.data.vocab.extension import extend_tokenizer, list_pieces, validate_extensible
from bertmill.data.vocab.template import BERT_TEMPLATE, ROBERTA_TEMPLATE
from bertmill.data.vocab.trainers import train_vocabulary
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError
from support.hf_families import build_hf_tokenizer

KINDS = ["distilbert", "roberta", "xlm-roberta", "bpe"]


def build_vocabulary(kind, added_tokens=()):
    if kind == "bpe":
        tokenizer = train_vocabulary("bpe", ["the mill ox foxes ab 山水"], vocab_size=400, lowercase=True)
    else:
        tokenizer = build_hf_tokenizer(kind).backend_tokenizer
    tokenizer.add_tokens(list(added_tokens))
    return Vocabulary(tokenizer, ROBERTA_TEMPLATE if "roberta" in kind else BERT_TEMPLATE)


def extend_vocabulary(vocabulary, texts, token_count):
    return Vocabulary(extend_tokenizer(vocabulary, texts, token_count), vocabulary.template)


def encode_text(vocabulary, text):
    return vocabulary.tokenizer.encode(text, add_special_tokens=False).ids


VOCABULARIES = {kind: build_vocabulary(kind) for kind in KINDS}


@pytest.mark.parametrize(
    ("kind", "expected_tokens"),
    [
        # These save 5 × 6, 9 × 2 and 10 × 1 tokens.
        ("distilbert", ["aspirin", "dog", "ox"]),
        ("xlm-roberta", ["▁aspirin", "▁dog", "▁ox"]),
        # A merge saves one token at each occurrence.
        ("roberta", ["Ġox", "og", "Ġdog"]),
    ],
)
def test_tokens_with_greatest_saving_are_added(kind, expected_tokens):
    base = VOCABULARIES[kind]
    vocabulary = extend_vocabulary(base, ["a" + " aspirin" * 5 + " dog" * 9 + " ox" * 10 + " cut cut"], 3)
    assert vocabulary.tokens == base.tokens + expected_tokens


def test_shared_suffix_becomes_continuation_token():
    base = VOCABULARIES["distilbert"]
    vocabulary = extend_vocabulary(base, ["azole bzole czole dzole"], 5)
    assert vocabulary.tokens[len(base) :] == ["##zole"]
    assert vocabulary.tokenizer.encode("millzole", add_special_tokens=False).tokens == ["mill", "##zole"]


@pytest.mark.parametrize("kind", KINDS)
def test_new_word_does_not_match_inside_other_word(kind):
    base = VOCABULARIES[kind]
    vocabulary = extend_vocabulary(base, ["a ox ox"], 1)
    assert encode_text(vocabulary, " ox") == [len(base)]
    assert encode_text(vocabulary, " foxes") == encode_text(base, " foxes")


@pytest.mark.parametrize("kind", KINDS)
def test_word_is_not_joined_with_punctuation(kind):
    base = VOCABULARIES[kind]
    vocabulary = extend_vocabulary(base, ["a ox? ox?"], 5)
    assert len(vocabulary) == len(base) + 1
    assert encode_text(vocabulary, " ox") == [len(base)]


@pytest.mark.parametrize("kind", KINDS)
def test_added_tokens_keep_their_ids(kind):
    base = build_vocabulary(kind, added_tokens=["[E1]", "covid"])
    vocabulary = extend_vocabulary(base, ["a ox ox"], 1)
    reloaded = Vocabulary(Tokenizer.from_str(vocabulary.tokenizer.to_str()), base.template)
    assert reloaded.tokens[:-1] == base.tokens
    assert encode_text(reloaded, "[E1]covid ox") == [len(base) - 2, len(base) - 1, len(base)]


@pytest.mark.parametrize("kind", KINDS)
@given(words=st.lists(st.text("abm山水€", min_size=1, max_size=6), max_size=12), token_count=st.integers(1, 8))
def test_new_tokens_stand_for_runs_of_old_tokens(kind, words, token_count):
    base = VOCABULARIES[kind]
    text = "".join(f" {word}" for word in words * 2)
    vocabulary = extend_vocabulary(base, [text], token_count)
    assert vocabulary.tokens[: len(base)] == base.tokens
    assert len(vocabulary) <= len(base) + token_count
    pieces = [[token_id] for token_id in range(len(base))] + list_pieces(base, vocabulary)
    assert all(len(piece_ids) > 1 and base.is_maskable[piece_ids].all() for piece_ids in pieces[len(base) :])
    token_ids = encode_text(vocabulary, text)
    assert [piece_id for token_id in token_ids for piece_id in pieces[token_id]] == encode_text(base, text)


@pytest.mark.parametrize(("kind", "expected_length"), [("distilbert", 2), ("roberta", 1), ("xlm-roberta", 1)])
def test_chinese_word_is_added_unless_each_character_is_a_word(kind, expected_length):
    vocabulary = extend_vocabulary(VOCABULARIES[kind], ["山水\n山水"], 5)
    assert len(encode_text(vocabulary, "山水")) == expected_length


def test_word_level_model_is_rejected():
    with pytest.raises(UserError, match="has a WordLevel model"):
        validate_extensible(train_vocabulary("word", ["the mill"], vocab_size=20, lowercase=True))


def test_byte_fallback_is_rejected():
    state = json.loads(VOCABULARIES["xlm-roberta"].tokenizer.to_str())
    state["model"]["vocab"].append(["<0x00>", 0.0])
    state["model"]["byte_fallback"] = True
    with pytest.raises(UserError, match="has byte fallback"):
        validate_extensible(Tokenizer.from_str(json.dumps(state)))
