"""Adds to a pretrained vocabulary the tokens that shorten a corpus most (`vocab.extend`).

Each new token is a run of old tokens within one word, its pieces. It becomes part of the tokenizer's model. An entry of
`added_tokens` would instead be matched before pre-tokenization, and so also inside other words.
"""

import heapq
import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models

from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.vocab.merges import NO_TOKEN, PairIndex
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError

_CHUNK_CHARACTERS = 2_000_000
# WordPiece and Unigram tokens are selected from this many merges for each token, plus the minimum.
_CANDIDATES_PER_TOKEN = 4
_MIN_CANDIDATE_COUNT = 1000
# A Unigram token scores this much above its pieces for each token that it saves. It therefore replaces its pieces, but
# does not move a boundary between other tokens.
_UNIGRAM_SCORE_BONUS = 1e-6


@dataclass
class _Candidate:
    token: str
    # The ids of the two merged tokens. The candidates are numbered consecutively after the old tokens.
    pair: tuple[int, int]
    # The number of occurrences that no longer candidate covers.
    count: int


def validate_extensible(tokenizer: Tokenizer) -> None:
    """Raise a UserError unless the model of `tokenizer` joins tokens by concatenating their strings."""
    model = tokenizer.model
    is_subword_model = isinstance(model, models.WordPiece | models.BPE | models.Unigram)
    if not is_subword_model or tokenizer.token_to_id("<0x00>") is not None:
        description = "byte fallback" if is_subword_model else f"a {type(model).__name__} model"
        raise UserError(
            "vocab.extend needs a WordPiece, BPE or Unigram tokenizer without byte fallback, but that of "
            f"model.pretrained has {description}. Remove vocab.extend."
        )


def extend_tokenizer(vocabulary: Vocabulary, texts: Iterable[str], token_count: int) -> Tokenizer:
    """Return a copy of the tokenizer with up to `token_count` more tokens. Every old token keeps its id."""
    state = json.loads(vocabulary.tokenizer.to_str())
    model = state["model"]
    words = _count_split_words(vocabulary, texts)
    prefix = model.get("continuing_subword_prefix") or ""
    if model["type"] == "BPE":
        # BPE reaches a token only through its merges, so each intermediate token is needed.
        candidates = _learn_candidates(vocabulary.tokens, words, prefix, token_count)
        tokens = vocabulary.tokens + [candidate.token for candidate in candidates]
        model["merges"] += [[tokens[token_id] for token_id in candidate.pair] for candidate in candidates]
    else:
        candidate_count = _MIN_CANDIDATE_COUNT + _CANDIDATES_PER_TOKEN * token_count
        is_allowed = _separates_punctuation if model["type"] == "Unigram" else None
        candidates = _learn_candidates(vocabulary.tokens, words, prefix, candidate_count, is_allowed)
        tokens = vocabulary.tokens + _prune_candidates(candidates, len(vocabulary), token_count)
    # The old added tokens are entered too: `tokenizers` would otherwise renumber them to follow the new tokens.
    if model["type"] == "Unigram":
        model["vocab"] += _score_unigram_tokens(vocabulary, model["vocab"], tokens)
    else:
        model["vocab"] = {token: token_id for token_id, token in enumerate(tokens)}
    return Tokenizer.from_str(json.dumps(state))


def list_pieces(base_vocabulary: Vocabulary, vocabulary: Vocabulary) -> list[list[int]]:
    """Return the old token ids that each new token of `vocabulary`, an extension of `base_vocabulary`, stands for."""
    new_tokens = vocabulary.tokens[len(base_vocabulary) :]
    base_model = base_vocabulary.tokenizer.model
    if not isinstance(base_model, models.BPE):
        return [[piece.id for piece in base_model.tokenize(token)] for token in new_tokens]
    # Tokenizing a token would treat it as a whole word, which may have a prefix or a suffix.
    merges = json.loads(vocabulary.tokenizer.to_str())["model"]["merges"]
    pieces = {token: [token_id] for token_id, token in enumerate(base_vocabulary.tokens)}
    for token, (left_token, right_token) in zip(new_tokens, merges[len(merges) - len(new_tokens) :], strict=True):
        pieces[token] = pieces[left_token] + pieces[right_token]
    return [pieces[token] for token in new_tokens]


def _count_split_words(vocabulary: Vocabulary, texts: Iterable[str]) -> Counter[tuple[int, ...]]:
    """Return the token ids and the frequency of each word of `texts` that has several tokens, none of them special."""
    tokenizer = vocabulary.tokenizer
    string_counts = Counter[str]()
    for chunk in chunk_by_size(texts, _CHUNK_CHARACTERS):
        for string, count, string_ids in vocabulary.cached_tokenizer.count_pieces(chunk):
            if len(string_ids) > 1:
                string_counts[string.removesuffix("\n")] += count
    # Depending on the tokenizer, such a string may be a whole line.
    word_counts = Counter[str]()
    for string, count in string_counts.items():
        normalized = tokenizer.normalizer.normalize_str(string) if tokenizer.normalizer else string
        spans = tokenizer.pre_tokenizer.pre_tokenize_str(normalized) if tokenizer.pre_tokenizer else [(normalized, ())]
        for word, _ in spans:
            word_counts[word] += count

    model = tokenizer.model
    split_words = Counter[tuple[int, ...]]()
    for word, count in word_counts.items():
        token_ids = [token.id for token in model.tokenize(word)]
        if len(token_ids) > 1 and vocabulary.is_maskable[token_ids].all():
            split_words[tuple(token_ids)] += count
    return split_words


def _separates_punctuation(token: str) -> bool:
    """Return whether the Unigram `token` is all punctuation or has none. Its pre-tokenizer splits only at spaces."""
    return len({unicodedata.category(character)[0] in "PS" for character in token.removeprefix("▁")}) == 1


def _learn_candidates(
    old_tokens: list[str],
    words: Counter[tuple[int, ...]],
    continuation_prefix: str,
    max_count: int,
    is_allowed: Callable[[str], bool] | None = None,
) -> list[_Candidate]:
    """Merge the most frequent pair of tokens in `words`, up to `max_count` times, and return the merged tokens.

    A token that exists already, or that `is_allowed` rejects, is not created.
    """
    token_ids = np.array([NO_TOKEN, *(token_id for word in words for token_id in (*word, NO_TOKEN))], np.int32)
    weights = np.repeat([0, *words.values()], [1, *(len(word) + 1 for word in words)])
    pair_index = PairIndex(token_ids, weights, len(old_tokens))
    tokens = list(old_tokens)
    distinct_tokens = set(tokens)

    def join_pair(pair: tuple[int, int]) -> str:
        return tokens[pair[0]] + tokens[pair[1]].removeprefix(continuation_prefix)

    def can_merge(pair: tuple[int, int]) -> bool:
        token = join_pair(pair)
        return token not in distinct_tokens and (is_allowed is None or is_allowed(token))

    candidates: list[_Candidate] = []
    while len(candidates) < max_count and (pair := pair_index.merge_most_frequent_pair(can_merge)):
        candidate = _Candidate(join_pair(pair), pair, pair_index.last_merge_count)
        for token_id in pair:
            if token_id >= len(old_tokens):
                candidates[token_id - len(old_tokens)].count -= candidate.count
        candidates.append(candidate)
        tokens.append(candidate.token)
        distinct_tokens.add(candidate.token)
    return candidates


def _prune_candidates(candidates: list[_Candidate], first_id: int, token_count: int) -> list[str]:
    """Drop the candidate that saves the fewest tokens until at most `token_count` remain, and each saves some.

    Return those, with the greatest saving first. `first_id` is the token id of the first candidate.
    """
    retained = dict(enumerate(candidates, first_id))

    def list_parts(token_id: int) -> list[int]:
        """Return the old and retained tokens that would replace the candidate `token_id`."""
        parts = []
        for part_id in candidates[token_id - first_id].pair:
            parts += [part_id] if part_id < first_id or part_id in retained else list_parts(part_id)
        return parts

    def compute_saving(token_id: int) -> int:
        return retained[token_id].count * (len(list_parts(token_id)) - 1)

    # Dropping a candidate only raises the savings of others, so a queued saving is a lower bound.
    queue = sorted((compute_saving(token_id), -token_id) for token_id in retained)
    while queue and (len(retained) > token_count or queue[0][0] == 0):
        queued_saving, negated_id = heapq.heappop(queue)
        token_id = -negated_id
        if (saving := compute_saving(token_id)) > queued_saving:
            heapq.heappush(queue, (saving, negated_id))
            continue
        dropped_count = retained.pop(token_id).count
        for part_id in list_parts(token_id):
            if part_id >= first_id:
                retained[part_id].count += dropped_count
    return [retained[token_id].token for token_id in sorted(retained, key=compute_saving, reverse=True)]


def _score_unigram_tokens(vocabulary: Vocabulary, entries: list[list[Any]], tokens: list[str]) -> list[list[Any]]:
    """Return an entry of the token and its log probability for each of `tokens` that follows the model's `entries`."""
    scores = [score for _, score in entries]
    min_score = min(scores)
    new_entries = [[token, min_score] for token in vocabulary.tokens[len(entries) :]]
    model = vocabulary.tokenizer.model
    for token in tokens[len(vocabulary) :]:
        piece_scores = [scores[piece.id] for piece in model.tokenize(token)]
        new_entries.append([token, sum(piece_scores) + _UNIGRAM_SCORE_BONUS * (len(piece_scores) - 1)])
    return new_entries
