"""Builds the inputs of cleaning.py from the Wikipedia samples in BERTMILL_DATA."""

import json
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import batched
from pathlib import Path

import rjieba

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.readers import FilePart
from bertmill.data.files.discovery import find_files
from running import get_corpus_path

_PAGE_PARAGRAPHS = 8
_DAMAGED_FRACTION = 0.4
_COPIED_FRACTION = 0.1
_UNCHANGED_WORD_COUNT = 60
_WORD_OR_GAP = re.compile(r"\w+|\W+")

Damage = Callable[[list[str], float, random.Random], list[str]]


@cache
def read_articles(language: str) -> list[str]:
    files, _ = find_files("corpus.path", str(get_corpus_path(language)), Path())
    parts = (FilePart(file, source_has_many_files=False) for file in files)
    texts = (text for part in parts for text in part.read_documents(CorpusConfig(), Counter(), Counter()))
    return list(dict.fromkeys(filter(None, map(str.strip, texts))))


def split_pieces(text: str, language: str) -> list[str]:
    """Return the words of `text` and what lies between them."""
    return rjieba.cut(text) if language == "zh" else _WORD_OR_GAP.findall(text)


def write_json_lines(texts: Iterable[str], directory: Path, file_count: int = 8) -> float:
    """Write `texts` to `file_count` consecutive files, with their indices as IDs, and return the size in MB."""
    lines = [json.dumps({"id": str(index), "text": text}, ensure_ascii=False) for index, text in enumerate(texts)]
    directory.mkdir(parents=True)
    for file_index, chunk in enumerate(batched(lines, -(-len(lines) // file_count))):
        (directory / f"{file_index:03d}.jsonl").write_text("\n".join(chunk) + "\n", "utf-8")
    return sum(path.stat().st_size for path in directory.iterdir()) / 1e6


def generate_pages(language: str, megabytes: float, seed: int) -> list[str]:
    """Return runs of paragraphs, of which some are damaged to a random degree, and some are edited copies."""
    generator = random.Random(seed)
    paragraphs_by_article = (filter(str.strip, article.split("\n")) for article in read_articles(language))
    sources = [list(page) for paragraphs in paragraphs_by_article for page in batched(paragraphs, _PAGE_PARAGRAPHS)]
    generator.shuffle(sources)
    pages: list[str] = []
    total_bytes = 0
    while sources and total_bytes < megabytes * 1e6:
        if pages and generator.random() < _COPIED_FRACTION:
            page = f"{generator.choice(pages)} ({len(pages)})."
        else:
            lines = sources.pop()
            if generator.random() < _DAMAGED_FRACTION:
                lines = generator.choice(_DAMAGES)(lines, generator.random(), generator)
            page = generator.choice(["\n", "\n\n"]).join(lines)
        pages.append(page)
        total_bytes += len(page.encode())
    return pages


def generate_distinct_copies(language: str, copy_count: int) -> Iterator[str]:
    """Yield copies of the articles in which words of equal length are permuted, so that none is a near-duplicate."""
    documents = [split_pieces(article, language) for article in read_articles(language)]
    word_counts = Counter(piece for pieces in documents for piece in pieces if piece.isalpha())
    groups = defaultdict(list)
    for word, count in word_counts.most_common()[_UNCHANGED_WORD_COUNT:]:
        groups[len(word), word.isascii(), word.islower(), count.bit_length()].append(word)
    for copy_index in range(copy_count):
        generator = random.Random(copy_index)
        replacements = {}
        for words in groups.values():
            replacements.update(zip(words, generator.sample(words, len(words)), strict=True))
        yield from ("".join(map(replacements.get, pieces, pieces)) for pieces in documents)


def _decorate_lines(template: str) -> Damage:
    return lambda lines, degree, generator: [
        template.format(line) if generator.random() < 1.3 * degree else line for line in lines
    ]


def _append_lines(*choices: str) -> Damage:
    return lambda lines, degree, generator: [*lines, *generator.choices(choices, k=int(40 * degree**2))]


def _repeat_lines(lines: list[str], degree: float, generator: random.Random) -> list[str]:
    return [*lines, *generator.choices(lines, k=int(len(lines) * degree))]


def _repeat_phrase(lines: list[str], degree: float, generator: random.Random) -> list[str]:
    return [*lines, generator.choice(lines)[: generator.randint(8, 60)] * int(1 + 40 * degree)]


def _add_numbers(lines: list[str], degree: float, generator: random.Random) -> list[str]:
    return [*lines, " | ".join(f"{1000 * generator.random():.1f}" for _ in range(int(1 + 60 * degree)))]


def _wrap_lines(lines: list[str], degree: float, _generator: random.Random) -> list[str]:
    return ["".join(characters) for line in lines for characters in batched(line, int(10 + 300 * degree**2))]


_DAMAGES: list[Damage] = [
    _decorate_lines("- {}"),
    _decorate_lines("{} Read more..."),
    _decorate_lines("{} #news #history #facts #today"),
    _append_lines("Home", "Log in", "Share this", "Contact us", "Next »", "Privacy", "© 2024", "Search", "Top"),
    _repeat_lines,
    _repeat_phrase,
    _add_numbers,
    _wrap_lines,
    lambda lines, degree, _: ["\n".join(lines)[: int(20 + 800 * degree)]],
    lambda lines, _degree, _: [line.upper() for line in lines],
    lambda lines, _degree, _: [line.replace(" ", "") for line in lines],
]
