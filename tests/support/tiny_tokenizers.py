"""Tiny tokenizers in the formats of RoBERTa, XLM-R and DistilBERT, saved by transformers."""

import json
import math
import string
from collections import Counter

import transformers
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from bertmill.data.vocab.template import BERT_TEMPLATE

TRAINING_TEXTS = [
    "The mill grinds the grain, and the miller sells the flour in Paris.",
    "It doesn't stop at night.  The café opens at 10 (or 11)!",
    "Мельница работает. 中国，人民，喜欢，北京大学。我们，在，学习，他们，在，工作。",
]
_LEADING_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


def build_roberta_tokenizer(texts=TRAINING_TEXTS, **options):
    """Return a byte-level BPE tokenizer in which, as in RoBERTa, <mask> is last and absorbs its leading space."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=_LEADING_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    # Runs of whitespace get tokens too, so that a wrong split between two spaces changes the ids.
    tokenizer.train_from_iterator([*texts, *["   a \u00a0 \u3000\t b"] * 3], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return transformers.RobertaTokenizer(
        vocab=model["vocab"] | {"<mask>": len(model["vocab"])},
        merges=list(map(tuple, model["merges"])),
        mask_token=AddedToken("<mask>", lstrip=True, special=True),
        **options,
    )


def list_unigram_pieces(texts=TRAINING_TEXTS):
    """Return characters and frequent substrings with their scores, between special tokens in the order of XLM-R."""
    words = [f"▁{word}" for text in texts for word in text.split()]
    counts = Counter(
        word[start : start + length] for word in words for length in (2, 4) for start in range(0, len(word) - 1, 2)
    )
    counts = Counter(dict(counts.most_common(120)))
    counts.update([*"".join(words), *string.ascii_letters, *string.digits, *string.punctuation])
    # The scores are multiples of 1/64, so their sums are exact.
    pieces = [(piece, round(64 * math.log(count / counts.total())) / 64) for piece, count in counts.items()]
    return [*((token, 0.0) for token in _LEADING_TOKENS), *pieces, ("<mask>", 0.0)]


def build_xlm_roberta_tokenizer(texts=TRAINING_TEXTS, **options):
    return transformers.XLMRobertaTokenizer(vocab=list_unigram_pieces(texts), **options)


def build_distilbert_tokenizer(texts=TRAINING_TEXTS):
    characters = sorted(set("".join(texts).lower().replace(" ", "") + string.ascii_lowercase))
    tokens = [*characters, *BERT_TEMPLATE.special_tokens, "the", "mill", *(f"##{item}" for item in characters)]
    return transformers.DistilBertTokenizer(vocab={token: token_id for token_id, token in enumerate(tokens)})


TOKENIZER_BUILDERS = {
    "roberta": build_roberta_tokenizer,
    "xlm-roberta": build_xlm_roberta_tokenizer,
    "distilbert": build_distilbert_tokenizer,
}
