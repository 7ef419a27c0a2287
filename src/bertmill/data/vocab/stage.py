"""The vocab stage: trains a vocabulary on the training split, or imports one and may extend it.

It then measures the vocabulary's coverage of the validation split for each script: the [UNK] (out-of-vocabulary) rate
and the number of tokens per word (fertility).
"""

import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models

from bertmill.config.schema import VocabConfig
from bertmill.data.corpus.shards import list_shard_paths, read_row_groups
from bertmill.data.files.text import HAN_PATTERN
from bertmill.data.vocab.extension import extend_tokenizer, validate_extensible
from bertmill.data.vocab.tokenizer import compute_tokenizer_digests, import_tokenizer, save_tokenizer
from bertmill.data.vocab.trainers import train_vocabulary
from bertmill.data.vocab.vocabulary import VERSION, Vocabulary
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import sample_permutation, sample_uniform
from bertmill.runtime.logs import Progress
from bertmill.storage.artifacts import Artifact, Counts
from bertmill.storage.atomic import read_manifest

logger = logging.getLogger(__name__)

# Sample sizes are in compressed Parquet bytes, which track the information content of a text in any language.
_TRAINING_SAMPLE_BYTES = 32_000_000  # This is about 90 MB of English.
_EXTENSION_SAMPLE_BYTES = 8_000_000
_COVERAGE_SAMPLE_BYTES = 1_000_000
# The limit keeps the sampling of a terabyte corpus from reading all of it.
_MAX_SAMPLED_SHARDS_PER_SOURCE = 256

_WARNING_UNKNOWN_RATE = 0.01
_MAX_UNKNOWN_RATE = 0.2
_WARNING_TOKENS_PER_WORD = 3
# Only a script with more than this fraction of the tokens triggers the warning about tokens per word.
_MAIN_SCRIPT_FRACTION = 0.05
# A script with less than this fraction of the tokens is reported as "Other".
_MIN_SCRIPT_FRACTION = 0.001
_HAN_CHARACTER = re.compile(HAN_PATTERN)


def plan_trained_vocabulary(shards: Artifact, vocab: VocabConfig, thread_count: int) -> Artifact:
    """Return the artifact of a vocabulary that is trained on the training split of `shards`."""
    settings = {"kind": vocab.kind, "size": vocab.size, "lowercase": vocab.lowercase}
    hint = f"Add more text or, if the vocabulary has reached vocab.size={vocab.size}, increase vocab.size."
    train_tokenizer = partial(_train_tokenizer, shards, vocab, thread_count)
    build = partial(_build_vocabulary, shards, train_tokenizer, hint, is_character_level=vocab.kind == "char")
    return Artifact(shards.root, "vocab", VERSION, settings, build, _format_summary, [shards])


def plan_imported_vocabulary(shards: Artifact, tokenizer_path: Path) -> Artifact:
    """Return the artifact of the pretrained vocabulary at `tokenizer_path`, which is a file or a directory."""
    # The import happens during planning, so that an invalid tokenizer fails before any stage runs.
    tokenizer = import_tokenizer(tokenizer_path)
    digests = compute_tokenizer_digests(tokenizer_path)
    hint = "Use a pretrained vocabulary for this language, or train your own."
    build = partial(_build_vocabulary, shards, lambda: tokenizer, hint, is_character_level=False)
    return Artifact(shards.root, "vocab", VERSION, {"kind": "imported"}, build, _format_summary, [shards], digests)


def plan_extended_vocabulary(shards: Artifact, model_directory: Path, token_count: int) -> Artifact:
    """Return the artifact of the vocabulary in `model_directory`, with up to `token_count` tokens from `shards`."""
    base_vocabulary = Vocabulary(import_tokenizer(model_directory))
    validate_extensible(base_vocabulary.tokenizer)
    return replace(
        plan_imported_vocabulary(shards, model_directory),
        settings={"kind": "imported", "extend": token_count},
        build=partial(_build_extended_vocabulary, shards, base_vocabulary, token_count),
    )


def sample_documents(shards: Artifact, split_name: str, target_bytes: int) -> Iterator[str]:
    """Yield a random sample of about `target_bytes` Parquet bytes, drawn from all parts of every source."""
    seed = shards.settings["seed"]
    probabilities = _compute_sampling_probabilities(shards, split_name, target_bytes)
    with Progress("sampling", len(probabilities)) as progress:
        for path, probability in probabilities.items():
            for group_index, row_group in enumerate(read_row_groups(path)):
                random_values = sample_uniform(seed, int(path.stem), group_index, np.arange(len(row_group)))
                yield from (row_group[row_index] for row_index in np.flatnonzero(random_values < probability))
            progress.advance()


def _compute_sampling_probabilities(shards: Artifact, split_name: str, target_bytes: int) -> dict[Path, float]:
    """Return the path of each shard to read, with the probability of sampling each of its documents."""
    seed = shards.settings["seed"]
    source_indices = read_manifest(shards.directory, shards.version)["counts"][split_name]["shard_sources"]
    shard_paths = list_shard_paths(shards.directory, split_name)
    paths_by_source: defaultdict[int, list[Path]] = defaultdict(list)
    for source_index, path in zip(source_indices, shard_paths, strict=True):
        paths_by_source[source_index].append(path)
    shard_bytes = {path: path.stat().st_size for path in shard_paths}
    total_bytes = sum(shard_bytes.values())

    probabilities: dict[Path, float] = {}
    for source_index, paths in paths_by_source.items():
        # A small source is oversampled, so that the vocabulary covers its script.
        min_fraction = 1 / 4 / len(paths_by_source)
        source_bytes = sum(shard_bytes[path] for path in paths)
        source_fraction = max(source_bytes / total_bytes, min_fraction)
        selected_indices = sample_permutation(len(paths), seed, source_index)[:_MAX_SAMPLED_SHARDS_PER_SOURCE]
        selected_paths = [paths[index] for index in sorted(selected_indices)]
        selected_bytes = sum(shard_bytes[path] for path in selected_paths)
        probabilities |= dict.fromkeys(selected_paths, source_fraction * target_bytes / selected_bytes)
    return probabilities


def _train_tokenizer(shards: Artifact, vocab: VocabConfig, thread_count: int) -> Tokenizer:
    os.environ.setdefault("RAYON_NUM_THREADS", str(thread_count))
    texts = sample_documents(shards, "train", _TRAINING_SAMPLE_BYTES)
    return train_vocabulary(vocab.kind, texts, vocab.size, vocab.lowercase)


def _build_vocabulary(
    shards: Artifact,
    create_tokenizer: Callable[[], Tokenizer],
    hint: str,
    output_directory: Path,
    *,
    is_character_level: bool,
) -> Counts:
    """Save the tokenizer in `output_directory`, and return its coverage statistics.

    `hint` is the suggested fix that ends each error or warning about low coverage.
    """
    vocabulary = Vocabulary(create_tokenizer())
    save_tokenizer(vocabulary.tokenizer, output_directory)
    validation_texts = list(sample_documents(shards, "validation", _COVERAGE_SAMPLE_BYTES))
    statistics = compute_coverage_statistics(vocabulary, validation_texts)
    _check_unknown_rate(statistics, hint, is_word_level=isinstance(vocabulary.tokenizer.model, models.WordLevel))
    if not is_character_level:
        _check_tokens_per_word(statistics, hint)
    return statistics


def _build_extended_vocabulary(
    shards: Artifact, base_vocabulary: Vocabulary, token_count: int, output_directory: Path
) -> Counts:
    """Save the extended tokenizer, and return its coverage statistics, with the token counts under "extension"."""
    texts = sample_documents(shards, "train", _EXTENSION_SAMPLE_BYTES)
    vocabulary = Vocabulary(extend_tokenizer(base_vocabulary, texts, token_count), base_vocabulary.template)
    added_count = len(vocabulary) - len(base_vocabulary)
    if added_count < token_count:
        logger.warning(
            f"vocab: only {added_count:,} of the vocab.extend={token_count} tokens were added, because no other run of "
            "tokens occurs twice within a word. For a BERT tokenizer, each Han character is a word."
        )
    extension: Counts = {"added_tokens": added_count}
    for split_name in ("train", "validation"):
        documents = list(sample_documents(shards, split_name, _COVERAGE_SAMPLE_BYTES))
        extension[f"{split_name}_tokens"] = {
            "before": len(base_vocabulary.cached_tokenizer.encode(documents).tokens),
            "after": len(vocabulary.cached_tokenizer.encode(documents).tokens),
        }
    hint = "Use a pretrained model for this language, or train your own."
    statistics = _build_vocabulary(
        shards, lambda: vocabulary.tokenizer, hint, output_directory, is_character_level=False
    )
    return statistics | {"extension": extension}


def _check_unknown_rate(statistics: Counts, hint: str, is_word_level: bool) -> None:
    unknown_rate = statistics["unknown_rate"]
    if unknown_rate > _MAX_UNKNOWN_RATE and not is_word_level:
        scripts = statistics["scripts"]
        worst_script = max(scripts, key=lambda script: scripts[script]["share"] * scripts[script]["unknown_rate"])
        raise UserError(
            f"The vocabulary maps {unknown_rate:.0%} of the validation tokens to [UNK], mostly in the script "
            f"{worst_script}; expected at most {_MAX_UNKNOWN_RATE:.0%}. {hint}"
        )
    if unknown_rate > _WARNING_UNKNOWN_RATE:
        logger.warning(
            f"vocab: {unknown_rate:.1%} of the validation tokens are [UNK]; expected at most "
            f"{_WARNING_UNKNOWN_RATE:.0%}. {hint}"
        )


def _check_tokens_per_word(statistics: Counts, hint: str) -> None:
    for script, coverage in statistics["scripts"].items():
        tokens_per_word = coverage["tokens_per_word"]
        if tokens_per_word > _WARNING_TOKENS_PER_WORD and coverage["share"] > _MAIN_SCRIPT_FRACTION:
            logger.warning(
                f"vocab: {script} words are split almost into characters, at {tokens_per_word:.1f} tokens per word; "
                f"expected at most {_WARNING_TOKENS_PER_WORD}. {hint}"
            )


def _format_summary(statistics: Counts) -> str:
    script_summaries = []
    for script, coverage in statistics["scripts"].items():
        if script in ("Digits", "Punctuation", "Other"):
            continue
        unit = "character" if script == "Han" else "word"
        script_summaries.append(
            f"{script} {coverage['unknown_rate']:.2%} and {coverage['tokens_per_word']:.2f} tokens per {unit}"
        )
    overall_summary = f"{statistics['size']:,} tokens; {statistics['unknown_rate']:.3%} [UNK] on the validation text"
    summary = f"{overall_summary}: {'; '.join(script_summaries)}"
    return f"{summary}. {_format_extension(statistics['extension'])}" if "extension" in statistics else summary


def _format_extension(extension: Counts) -> str:
    train_fraction, validation_fraction = (
        (counts["before"] - counts["after"]) / max(counts["before"], 1)
        for counts in (extension["train_tokens"], extension["validation_tokens"])
    )
    return (
        f"{extension['added_tokens']:,} new tokens shorten the training text by {train_fraction:.1%}, and the "
        f"validation text by {validation_fraction:.1%}"
    )


def compute_coverage_statistics(vocabulary: Vocabulary, texts: list[str]) -> Counts:
    """Return the size of `vocabulary`, its [UNK] rate on `texts`, and statistics for each script.

    A script has its fraction of the tokens, its [UNK] rate and its tokens per word. Each Han character is a word.
    """
    counters_by_script: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for piece, frequency, token_ids in vocabulary.cached_tokenizer.count_pieces(texts):
        if token_ids:
            first_alphanumeric = next(filter(str.isalnum, piece), ".")
            counters = counters_by_script[_detect_script(first_alphanumeric)]
            # With RoBERTa or XLM-R, a piece can be a whole Chinese sentence.
            words = _HAN_CHARACTER.sub(r" \g<0> ", piece) if vocabulary.finds_words_in_text else piece
            counters["words"] += frequency * len(words.split())
            counters["tokens"] += frequency * len(token_ids)
            counters["unknown"] += frequency * token_ids.count(vocabulary.unk_token_id)
    totals = sum(counters_by_script.values(), Counter[str]())

    min_token_count = _MIN_SCRIPT_FRACTION * totals["tokens"]
    rare_scripts = [script for script, counters in counters_by_script.items() if counters["tokens"] < min_token_count]
    for script in rare_scripts:
        rare_counters = counters_by_script.pop(script)
        counters_by_script["Other"].update(rare_counters)

    scripts = {}
    for script, counters in sorted(counters_by_script.items(), key=lambda item: -item[1]["tokens"]):
        scripts[script] = {
            "share": counters["tokens"] / totals["tokens"],
            "unknown_rate": counters["unknown"] / counters["tokens"],
            "tokens_per_word": counters["tokens"] / max(counters["words"], 1),
        }
    unknown_rate = totals["unknown"] / max(totals["tokens"], 1)
    return {"size": len(vocabulary), "unknown_rate": unknown_rate, "scripts": scripts}


@cache
def _detect_script(character: str) -> str:
    if not character.isalpha():
        return "Digits" if character.isalnum() else "Punctuation"
    script = unicodedata.name(character, "Other").removeprefix("FULLWIDTH ").split()[0]
    return "Han" if script == "CJK" else script.title()
