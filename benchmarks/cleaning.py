"""Cleaning in `bertmill prepare`: its speed beside datatrove, its accuracy, and its growth with the corpus.

    python benchmarks/cleaning.py [agreement] [duplicates] [growth]

`suite.py cleaning` measures the speed. datatrove is installed into .venv/datatrove on first use.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from bertmill.data.corpus.shards import list_shard_paths, read_row_groups
from running import Result, TimedProcess, run_bertmill, run_program
from web_samples import generate_distinct_copies, generate_pages, read_articles, split_pieces, write_json_lines

PEER_ENVIRONMENT = Path(sys.prefix, "datatrove")
# datatrove 0.10 hashes strings, which xxhash 4 does not accept.
PEER_PACKAGES = ["datatrove[io]==0.10.1", "spacy", "jieba", "nltk", "regex", "tokenizers", "orjson", "xxhash<4"]
FILTERS_OVERRIDE = "corpus.filters=[gopher_quality,gopher_repetition,fineweb_quality]"
LANGUAGES = ("en", "zh")
# A longer document would be split into sections.
MAX_ARTICLE_BYTES = 150_000


def run_datatrove(language: str, input_directory: Path, output_directory: Path, *flags: str) -> TimedProcess:
    python = PEER_ENVIRONMENT / "bin" / "python"
    installation_marker = PEER_ENVIRONMENT / "installed"
    if not installation_marker.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_ENVIRONMENT], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
        installation_marker.touch()
    script = Path(__file__).with_name("datatrove_peer.py")
    return run_program(python, script, language, input_directory, output_directory, *flags)


def read_datatrove_ids(output_directory: Path) -> set[int]:
    lines = chain.from_iterable(path.read_bytes().splitlines() for path in (output_directory / "kept").iterdir())
    return {int(json.loads(line)["id"]) for line in lines}


def find_kept_texts(texts: list[str], directory: Path, *overrides: str) -> list[bool]:
    """Return whether each of the distinct `texts`, which are in `directory`/corpus, remains after `prepare`."""
    validation_path = directory / "validation.txt"
    validation_path.write_text("Nothing is held out.")
    overrides += (f"corpus.path={directory}/corpus", f"corpus.validation_path={validation_path}")
    process = run_bertmill("prepare", f"workdir={directory}/work", *overrides)
    row_groups = chain.from_iterable(map(read_row_groups, list_shard_paths(Path(process.output), "train")))
    kept_keys = set(map(compute_text_key, chain.from_iterable(row_groups)))
    return [compute_text_key(text) in kept_keys for text in texts]


def compute_text_key(text: str) -> str:
    return "".join(unicodedata.normalize("NFC", text).split())


def run_benchmark(options: argparse.Namespace, scratch_directory: Path) -> Iterator[Result]:
    for language in options.languages:
        for target_megabytes in (3, 30 * options.scale):
            directory = scratch_directory / f"{language}-{target_megabytes}"
            megabytes = write_json_lines(generate_pages(language, target_megabytes, seed=0), directory / "corpus")
            overrides = [f"corpus.path={directory}/corpus", f"workdir={directory}/work", "corpus.deduplication=minhash"]
            process = run_bertmill("prepare", FILTERS_OVERRIDE, *overrides)
            reference = run_datatrove(language, directory / "corpus", directory / "datatrove")
            counts = json.loads(Path(process.output, "manifest.json").read_text())["counts"]
            note = (
                f"{counts['train']['documents'] + counts['validation']['documents']:,} vs. "
                f"{len(read_datatrove_ids(directory / 'datatrove')):,} documents remain; "
                f"{process.peak_megabytes:.0f} vs. {reference.peak_megabytes:.0f} MB"
            )
            case = f"filters and MinHash on {megabytes:.0f} MB of {language}"
            yield Result(case, "datatrove", process.seconds, reference.seconds, "s", 5, note)


def measure_agreement(language: str, directory: Path) -> str:
    pages = list({compute_text_key(page): page for page in generate_pages(language, 10, seed=1)}.values())
    write_json_lines(pages, directory / "corpus")
    run_datatrove(language, directory / "corpus", directory / "datatrove", "--filters-only")
    reference_ids = read_datatrove_ids(directory / "datatrove")
    decisions = find_kept_texts(pages, directory, FILTERS_OVERRIDE)
    counts = Counter((is_kept, index in reference_ids) for index, is_kept in enumerate(decisions))
    return (
        f"{(counts[True, True] + counts[False, False]) / len(pages):.2%} of {len(pages):,} decisions agree. Both keep "
        f"{counts[True, True]:,}, only bertmill {counts[True, False]:,}, and only datatrove {counts[False, True]:,}."
    )


def collect_shingles(pieces: list[str]) -> set[tuple[str, ...]]:
    words = [piece.lower() for piece in pieces if piece[0].isalnum()]
    return {tuple(words[start : start + 5]) for start in range(max(len(words) - 4, 1))}


def compute_jaccard(shingles: set, other_shingles: set) -> float:
    return len(shingles & other_shingles) / len(shingles | other_shingles)


def edit_article(article: str, language: str, generator: random.Random) -> str | None:
    """Replace, insert and delete random words. Return None unless the Jaccard similarity is from 0.89 to 0.91."""
    pieces = split_pieces(article, language)
    shingles = collect_shingles(pieces)
    word_indices = [index for index, piece in enumerate(pieces) if piece[0].isalnum()]
    words = [pieces[index] for index in word_indices]
    # An edit changes about five shingles.
    for index in generator.sample(word_indices, round(len(shingles) / 90)):
        other_word = generator.choice(words)
        pieces[index] = generator.choice(["", other_word, f"{pieces[index]} {other_word}"])
    copy = "".join(pieces)
    return copy if 0.89 <= compute_jaccard(shingles, collect_shingles(split_pieces(copy, language))) <= 0.91 else None


def measure_duplicate_removal(language: str, directory: Path) -> str:
    generator = random.Random(0)
    articles_by_key = {compute_text_key(article): article for article in read_articles(language)}
    articles = [article for article in articles_by_key.values() if len(article.encode()) < MAX_ARTICLE_BYTES]
    originals = generator.sample(articles, min(len(articles), 6000))
    copies = list(filter(None, (edit_article(article, language, generator) for article in originals)))
    write_json_lines([*articles, *copies], directory / "corpus")
    decisions = find_kept_texts([*articles, *copies], directory, "corpus.deduplication=minhash")

    # Wikipedia has near-duplicates of its own, so each dropped article is compared with all the others.
    dropped_shingles = {
        index: collect_shingles(split_pieces(articles[index], language))
        for index in range(len(articles))
        if not decisions[index]
    }
    indices_by_shingle = defaultdict(list)
    for index, shingles in dropped_shingles.items():
        for shingle in shingles:
            indices_by_shingle[shingle].append(index)
    similarities = dict.fromkeys(dropped_shingles, 0.0)
    for other_index, article in enumerate(articles if dropped_shingles else []):
        shingles = collect_shingles(split_pieces(article, language))
        shared_counts = Counter(index for shingle in shingles for index in indices_by_shingle.get(shingle, ()))
        for index, count in shared_counts.items():
            if other_index < index:
                similarity = count / (len(shingles) + len(dropped_shingles[index]) - count)
                similarities[index] = max(similarities[index], similarity)
    unrelated_counts = ", ".join(
        f"{sum(similarity < limit for similarity in similarities.values())} below {limit}" for limit in (0.7, 0.6, 0.5)
    )
    return (
        f"{decisions[len(articles) :].count(False):,} of {len(copies):,} copies are dropped. So are "
        f"{len(similarities):,} of {len(articles):,} articles. Their similarity to an earlier one: {unrelated_counts}."
    )


def measure_growth(language: str, directory: Path) -> str:
    descriptions = []
    for copy_count in (1, 10):
        megabytes = write_json_lines(generate_distinct_copies(language, copy_count), directory / "corpus")
        for stage in ("prepare", "vocab"):
            process = run_bertmill(stage, "corpus=web", f"corpus.path={directory}/corpus", f"workdir={directory}/work")
            descriptions.append(
                f"{stage} on {megabytes:.0f} MB: {process.seconds:.1f} s, {process.peak_megabytes:.0f} MB"
            )
            if stage == "prepare":
                counts = json.loads(Path(process.output, "manifest.json").read_text())["counts"]
                descriptions[-1] += f", {counts['train']['documents']:,} documents"
        shutil.rmtree(directory)
    return "; ".join(descriptions)


MEASUREMENTS = {"agreement": measure_agreement, "duplicates": measure_duplicate_removal, "growth": measure_growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", choices=MEASUREMENTS)
    parser.add_argument("--languages", nargs="+", default=LANGUAGES, choices=LANGUAGES)
    options = parser.parse_args()
    for name in options.names or MEASUREMENTS:
        for language in options.languages:
            with tempfile.TemporaryDirectory() as directory:
                print(f"{name}, {language}: {MEASUREMENTS[name](language, Path(directory))}", flush=True)


if __name__ == "__main__":
    main()
