"""The examples stage. The corpus is tokenized once, and each sequence length adds only a small index of windows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertmill.data.corpus.shards import SPLITS, get_shard_path, is_released_directory, read_arrow_row_groups
from bertmill.data.examples import reuse, store
from bertmill.data.examples.windows import find_windows
from bertmill.data.examples.word_boundaries import find_word_starts
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint, hash_keys
from bertmill.storage.artifacts import Artifact, Counts
from bertmill.storage.atomic import MANIFEST, read_json, write_array, write_json
from bertmill.storage.executor import SCRATCH, TOKENIZE_PASS, WorkerPool

logger = logging.getLogger(__name__)

# The file names of completion markers contain these values.
_SEGMENT_PASS = "segmenting"
_INDEX_PASS = "indexing"

# A worker loads the vocabulary once, not once for each shard.
_load_vocabulary = lru_cache(maxsize=1)(Vocabulary.load)


class _ShardId(NamedTuple):
    split_name: str
    shard_index: int


def plan_tokens(shards: Artifact, vocab: Artifact, workers: WorkerPool) -> Artifact:
    """Return the artifact of the token store, which is `shards` tokenized with `vocab`."""
    build = partial(_build_tokens, shards.search_roots, shards.directory, vocab.directory, workers)
    return Artifact(shards.root, "tokens", store.VERSION, {}, build, _format_tokens_summary, [shards, vocab])


def plan_words(tokens: Artifact, vocab: Artifact, dictionary: tuple[str, ...], workers: WorkerPool) -> Artifact:
    """Return the artifact of the word boundaries in `tokens`. `dictionary` has additional Chinese words."""
    settings = {"dictionary": compute_fingerprint(dictionary)}
    build = partial(_build_words, tokens.search_roots, tokens.directory, vocab.directory, settings, dictionary, workers)
    return Artifact(tokens.root, "words", store.VERSION, settings, build, _format_words_summary, [tokens, vocab])


def plan_window_index(
    tokens: Artifact,
    vocab: Artifact,
    seq_len: int,
    uses_sentence_pairs: bool,
    short_seq_probability: float,
    seed: int,
    workers: WorkerPool,
) -> Artifact:
    """Return the artifact of the window index, which divides `tokens` into examples of at most `seq_len` tokens."""
    settings = {"seq_len": seq_len, "pairs": uses_sentence_pairs, "short_share": short_seq_probability, "seed": seed}
    build = partial(_build_index, tokens.search_roots, tokens.directory, vocab.directory, settings, workers)
    return Artifact(tokens.root, "examples", store.VERSION, settings, build, _format_index_summary, [tokens, vocab])


def _read_shard_sources(input_directory: Path) -> Counts:
    """Return initial manifest counts, which list the source index of each shard of each split in `input_directory`."""
    input_counts = read_json(input_directory / MANIFEST)["counts"]
    return {split_name: {"shard_sources": input_counts[split_name]["shard_sources"]} for split_name in SPLITS}


def _process_shards(
    pass_name: str,
    process_shard: Callable[[_ShardId], Any],
    counts: Counts,
    workers: WorkerPool,
    output_directory: Path,
) -> Iterator[tuple[str, Any]]:
    """Run `process_shard` on every shard that `counts` lists, and return the split name and the result of each."""
    jobs = {
        f"{split_name}-{shard_index}": _ShardId(split_name, shard_index)
        for split_name in SPLITS
        for shard_index in range(len(counts[split_name]["shard_sources"]))
    }
    results = workers.run_jobs(pass_name, process_shard, jobs, output_directory)
    split_names = [shard_id.split_name for shard_id in jobs.values()]
    return zip(split_names, results, strict=True)


def _build_tokens(
    roots: Sequence[Path], shards_directory: Path, vocab_directory: Path, workers: WorkerPool, output_directory: Path
) -> Counts:
    counts = _read_shard_sources(shards_directory)
    # The token store of released shards must have exactly the released files, so it has no document hashes.
    saves_hashes = not is_released_directory(shards_directory)
    stores = reuse.find_reusable_directories(roots, "tokens", {}, vocab_directory) if saves_hashes else []
    tokenize_shard = partial(_tokenize_shard, shards_directory, vocab_directory, stores, saves_hashes, output_directory)
    results = _process_shards(TOKENIZE_PASS, tokenize_shard, counts, workers, output_directory)
    frequencies = {split_name: np.zeros(1, np.int64) for split_name in SPLITS}
    for split_name, shard_frequencies in results:
        # The addition is not in place, because the first one broadcasts to the vocabulary size.
        frequencies[split_name] = frequencies[split_name] + shard_frequencies
    write_array(output_directory / "token_counts.npy", frequencies["train"])
    for split_name in SPLITS:
        counts[split_name]["tokens"] = int(frequencies[split_name].sum())
    if saves_hashes:
        reuse.write_hash_samples(output_directory, counts)
    _log_reused_documents(shards_directory, output_directory)
    return counts


def _log_reused_documents(shards_directory: Path, output_directory: Path) -> None:
    """Log the count that the jobs left in the scratch directory. The manifest must not depend on what was reused."""
    if reused_count := sum(map(read_json, (output_directory / SCRATCH).glob("reused-*.json"))):
        text_counts = read_json(shards_directory / MANIFEST)["counts"]
        document_count = sum(text_counts[split_name].get("documents", 0) for split_name in SPLITS)
        logger.info(f"tokens: reused {reused_count:,} of {document_count:,} documents from earlier token stores")


def _tokenize_shard(
    shards_directory: Path,
    vocab_directory: Path,
    stores: Sequence[Path],
    saves_hashes: bool,
    output_directory: Path,
    shard_id: _ShardId,
) -> list[int]:
    """Save the tokens of one shard, from `stores` where possible, and return the frequency of each token id in it."""
    vocabulary = _load_vocabulary(vocab_directory)
    row_groups = list(read_arrow_row_groups(get_shard_path(shards_directory, *shard_id)))
    hashes = reuse.hash_documents(row_groups)
    lookup = reuse.DocumentLookup(stores, hashes)
    if lookup.link_identical_shard(output_directory, shard_id):
        shard = store.memory_map_shard(output_directory, *shard_id)
        reused_count = len(hashes)
    else:
        shard, reused_count = lookup.encode(row_groups, vocabulary.cached_tokenizer)
        store.save_tokenized_shard(output_directory, *shard_id, shard.drop_empty_documents())
        if saves_hashes:
            store.save_array(output_directory, *shard_id, reuse.HASHES, hashes[np.diff(shard.documents) > 0])
    if reused_count:
        write_json(
            output_directory / SCRATCH / f"reused-{shard_id.split_name}-{shard_id.shard_index}.json", reused_count
        )
    return np.bincount(shard.tokens, minlength=len(vocabulary)).tolist()


def _build_words(
    roots: Sequence[Path],
    tokens_directory: Path,
    vocab_directory: Path,
    settings: dict[str, Any],
    dictionary: tuple[str, ...],
    workers: WorkerPool,
    output_directory: Path,
) -> Counts:
    counts = _read_shard_sources(tokens_directory)
    reusable_directories = reuse.find_reusable_directories(roots, "words", settings, vocab_directory)
    segment_shard = partial(
        _segment_shard, tokens_directory, vocab_directory, dictionary, reusable_directories, output_directory
    )
    results = _process_shards(_SEGMENT_PASS, segment_shard, counts, workers, output_directory)
    return {"words": sum(word_count for _, word_count in results)}


def _segment_shard(
    tokens_directory: Path,
    vocab_directory: Path,
    dictionary: tuple[str, ...],
    reusable_directories: Sequence[Path],
    output_directory: Path,
    shard_id: _ShardId,
) -> int:
    """Save the word starts of one shard as a bit array, and return its number of words."""
    tokenized_shard = reuse.StoredShard(tokens_directory, *shard_id)
    if not reuse.link_derived_array(reusable_directories, tokenized_shard, "word_starts", output_directory):
        shard = store.memory_map_shard(tokens_directory, *shard_id)
        is_word_start = find_word_starts(shard, _load_vocabulary(vocab_directory), dictionary)
        store.save_array(output_directory, *shard_id, "word_starts", np.packbits(is_word_start))
    return int(np.bitwise_count(store.memory_map_array(output_directory, *shard_id, "word_starts")).sum())


def _build_index(
    roots: Sequence[Path],
    tokens_directory: Path,
    vocab_directory: Path,
    settings: dict[str, Any],
    workers: WorkerPool,
    output_directory: Path,
) -> Counts:
    counts = _read_shard_sources(tokens_directory)
    reusable_directories = reuse.find_reusable_directories(roots, "examples", settings, vocab_directory)
    index_shard = partial(
        _index_shard, tokens_directory, vocab_directory, settings, reusable_directories, output_directory
    )
    results = _process_shards(_INDEX_PASS, index_shard, counts, workers, output_directory)
    for split_name in SPLITS:
        counts[split_name] |= {"examples": 0, "pairs": 0, "examples_by_shard": []}
    for split_name, (example_count, pair_count) in results:
        counts[split_name]["examples"] += example_count
        counts[split_name]["pairs"] += pair_count
        counts[split_name]["examples_by_shard"].append(example_count)
    # The default of 1 is omitted, so that the manifests of BERT's template stay as released.
    if settings["pairs"] and (separator_count := _load_vocabulary(vocab_directory).template.pair_separator_count) != 1:
        counts["train"]["pair_separator_count"] = separator_count

    train_count = counts["train"]["examples"]
    validation_count = counts["validation"]["examples"]
    if not counts["train"]["shard_sources"]:
        # `evaluate` may have validation text and no corpus.
        if validation_count == 0:
            raise UserError("corpus.validation_path has no token of this vocabulary. Set it to files with text.")
        return counts
    if train_count == 0 or validation_count == 0:
        raise UserError(
            f"The corpus has too little text: expected at least one example in each split, got {train_count:,} for "
            f"training and {validation_count:,} for validation. Add more text."
        )
    if settings["pairs"] and counts["train"]["pairs"] == 0:
        raise UserError(
            "Next sentence prediction requires a document with at least two sentences, but the training split has "
            "none. Set objective=mlm or, if consecutive lines belong to one document, corpus.layout=file."
        )
    return counts


def _index_shard(
    tokens_directory: Path,
    vocab_directory: Path,
    settings: dict[str, Any],
    reusable_directories: Sequence[Path],
    output_directory: Path,
    shard_id: _ShardId,
) -> tuple[int, int]:
    """Save the windows of one shard, and return the number of windows and the number that are sentence pairs."""
    tokenized_shard = reuse.StoredShard(tokens_directory, *shard_id)
    if reuse.link_derived_array(reusable_directories, tokenized_shard, "windows", output_directory):
        windows = store.memory_map_array(output_directory, *shard_id, "windows")
    else:
        windows = find_windows(
            store.memory_map_shard(tokens_directory, *shard_id),
            _load_vocabulary(vocab_directory),
            seq_len=settings["seq_len"],
            uses_sentence_pairs=settings["pairs"],
            short_seq_probability=settings["short_share"],
            seed=hash_keys(settings["seed"], SPLITS.index(shard_id.split_name), shard_id.shard_index)[0],
        )
        store.save_array(output_directory, *shard_id, "windows", windows)
    pair_count = int(np.count_nonzero(windows["length"][:, 1]))
    return len(windows), pair_count


def _format_tokens_summary(counts: Counts) -> str:
    return f"{counts['train']['tokens']:,} for training and {counts['validation']['tokens']:,} for validation"


def _format_words_summary(counts: Counts) -> str:
    return f"{counts['words']:,} found"


def _format_index_summary(counts: Counts) -> str:
    example_count = counts["train"]["examples"]
    if not example_count:
        return f"{counts['validation']['examples']:,} for validation"
    pair_fraction = counts["train"]["pairs"] / example_count
    return f"{example_count:,} for training, {pair_fraction:.0%} of them sentence pairs"
