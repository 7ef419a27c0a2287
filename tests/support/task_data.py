"""Synthetic task data that a tiny model learns in seconds, in the vocabulary of corpus_data.py."""

import csv
import json
import random

from support.corpus_data import WORDS

LOCATION_WORDS = ["river", "bridge", "village", "market"]
PERSON_WORDS = ["miller", "baker"]
TOPIC_WORDS = ["bridge", "cold", "village"]
# These words carry no information about any label.
FILLER_WORDS = [word for word in WORDS if word not in (*LOCATION_WORDS, *PERSON_WORDS, "warm", "cold")]


def sample_filler_words(rng, min_count=3, max_count=9):
    return rng.choices(FILLER_WORDS, k=rng.randint(min_count, max_count))


def generate_reviews(count, seed=0):
    """Yield `count` classification rows. A "good" text contains "warm", and a "bad" one contains "cold"."""
    rng = random.Random(seed)
    for _ in range(count):
        words = sample_filler_words(rng)
        label = rng.choice(["good", "bad"])
        words.insert(rng.randrange(len(words)), "warm" if label == "good" else "cold")
        yield {"text": " ".join(words), "label": label}


def generate_topics(count, seed=0):
    """Yield `count` multi-label rows. The labels are the `TOPIC_WORDS` in the text, of which there may be none."""
    rng = random.Random(seed)
    for _ in range(count):
        labels = sorted(rng.sample(TOPIC_WORDS, rng.randint(0, 2)))
        words = sample_filler_words(rng, 3, 5) + labels
        rng.shuffle(words)
        yield {"text": " ".join(words), "labels": labels}


def generate_prices(count, seed=0):
    """Yield `count` regression rows, whose score is linear in the frequency of "warm" in the second sentence."""
    rng = random.Random(seed)
    for _ in range(count):
        warm_count = rng.randint(0, 4)
        yield {
            "sentence1": " ".join(sample_filler_words(rng)),
            "sentence2": " ".join(["warm"] * warm_count + ["cold"] * (4 - warm_count)),
            "score": 200_000 + 50_000 * warm_count,
        }


def generate_tagged_sentences(count, seed=0):
    """Yield `count` NER rows, each with a one-word person and a two-word location."""
    rng = random.Random(seed)
    for _ in range(count):
        tagged_words = [(word, "O") for word in sample_filler_words(rng)]
        person = rng.choice(PERSON_WORDS)
        tagged_words.insert(rng.randrange(len(tagged_words)), (person, "B-PER"))
        tagged_words += [("old", "O"), (rng.choice(LOCATION_WORDS), "B-LOC"), ("cold", "I-LOC")]
        yield {"tokens": [word for word, _ in tagged_words], "ner_tags": [tag for _, tag in tagged_words]}


def generate_questions(count, seed=0):
    """Yield `count` question answering rows, of which a quarter are unanswerable.

    The answer is the location word in the passage, which may span several windows.
    """
    rng = random.Random(seed)
    for index in range(count):
        prefix = " ".join(sample_filler_words(rng, 1, 40)) + " "
        if index % 4 == 0:
            location = ""
            answers = {"text": [], "answer_start": []}
        else:
            location = rng.choice(LOCATION_WORDS)
            answers = {"text": [location], "answer_start": [len(prefix)]}
        suffix = " ".join(sample_filler_words(rng, 1, 20))
        yield {"question": "the one", "context": f"{prefix}{location} {suffix}", "answers": answers}


TASK_GENERATORS = {
    "classify": generate_reviews,
    "multilabel": generate_topics,
    "regress": generate_prices,
    "tag": generate_tagged_sentences,
    "qa": generate_questions,
}


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def write_table(path, rows, header=True, encoding="utf-8", **csv_options):
    """Write `rows` to `path` as a delimited file, and return `path`. `csv_options` are passed to `csv.writer`."""
    rows = list(rows)
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.writer(file, **csv_options)
        if header:
            writer.writerow(rows[0].keys())
        writer.writerows(row.values() for row in rows)
    return path


def read_json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line]
