"""`bertmill inspect`: prints corpus statistics, vocabulary coverage and the first training examples.

`bertmill compare` also uses the vocabulary table, with one column for each kind of vocabulary.
"""

import json
from collections.abc import Collection, Iterator
from itertools import count, islice
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from bertmill.config.resolution import get_source_names
from bertmill.data.corpus.cleaning.funnel import FUNNEL_REASONS, read_funnels
from bertmill.data.corpus.shards import get_shard_path, read_row_groups
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.data.examples.sentence_pairs import IGNORE_INDEX, IS_NEXT, NOT_NEXT
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.pretrain.budget_table import describe_budget
from bertmill.report.funnel import print_funnel
from bertmill.storage.atomic import MANIFEST, read_json

_NSP_LABEL_DESCRIPTIONS = {
    IS_NEXT: "segment B follows segment A",
    NOT_NEXT: "segment B is from another document",
    IGNORE_INDEX: "no next-sentence label",
}
# Maps a data stage to the counters of its manifest that are shown.
_STAGE_COUNTERS = {
    "prepare": ("documents", "sentences", "characters"),
    "tokens": ("tokens",),
    "examples": ("examples", "pairs"),
}
_SAMPLE_DOCUMENT_COUNT = 5
_SAMPLE_TARGET_CHARACTERS = 80
_SAMPLE_MAX_CHARACTERS = 320


def print_inspection(dataset: PretrainingDataset) -> None:
    """Print the statistics and the first `inspect.count` examples, or with `inspect.json` only the examples."""
    inspect_config = dataset.config.inspect
    examples = islice(_iter_training_examples(dataset), inspect_config.count)
    if inspect_config.json:
        for example in examples:
            print(json.dumps(example))
        return

    console = Console(highlight=False, markup=False, emoji=False)
    funnels = read_funnels(dataset.directories["prepare"])
    # The funnels have these counts by source.
    _print_corpus_statistics(console, dataset.directories, omitted_reasons=FUNNEL_REASONS if funnels else ())
    source_names = get_source_names(dataset.config.corpus)
    for source_name, funnel in zip(source_names, funnels, strict=False):
        print_funnel(console, source_name, funnel)
    console.print(f"\n{describe_budget(dataset.config, dataset.directories)}\n", soft_wrap=True)
    sentence = inspect_config.text or select_sample_sentence(dataset.directories["prepare"])
    print_vocabularies({"vocabulary": dataset.directories["vocab"]}, sentence)
    console.print("\nEach prediction target is shown as ⟦input token → label⟧.")
    for example_number, example in enumerate(examples, 1):
        token_count = len(example["input_ids"])
        nsp_description = _NSP_LABEL_DESCRIPTIONS[example["next_sentence_label"]]
        console.print(f"\nExample {example_number}: {token_count} tokens, {nsp_description}", style="bold")
        console.print(_highlight_example(example, dataset.vocabulary))


def _iter_training_examples(dataset: PretrainingDataset) -> Iterator[dict]:
    for step in count(1):
        stream, example_indices = dataset.get_train_batch(step)
        yield from stream.collate_examples(example_indices).iter_examples()


def _highlight_example(example: dict, vocabulary: Vocabulary) -> Text:
    styled_tokens = []
    for token_id, label in zip(example["input_ids"], example["labels"], strict=True):
        token = vocabulary.printable_tokens[token_id]
        if label != IGNORE_INDEX:
            styled_tokens.append(Text(f"⟦{token} → {vocabulary.printable_tokens[label]}⟧", "bold yellow"))
        elif vocabulary.is_maskable[token_id]:
            styled_tokens.append(Text(token))
        else:
            styled_tokens.append(Text(token, "cyan"))
    return Text(" ").join(styled_tokens)


def _print_corpus_statistics(
    console: Console, stage_directories: dict[str, Path], omitted_reasons: Collection[str]
) -> None:
    counts_by_stage = {
        stage: read_json(directory / MANIFEST)["counts"]
        for stage, directory in stage_directories.items()
        if directory.exists()
    }
    table = Table("", box=None)
    table.add_column("training", justify="right")
    table.add_column("validation", justify="right")
    for stage, counter_names in _STAGE_COUNTERS.items():
        if stage not in counts_by_stage:
            continue
        counts = counts_by_stage[stage]
        for name in counter_names:
            table.add_row(name, f"{counts['train'][name]:,}", f"{counts['validation'][name]:,}")
    console.print(table)

    dropped_counts = counts_by_stage.get("prepare", {}).get("dropped", {})
    for reason, dropped_count in dropped_counts.items():
        if reason not in omitted_reasons:
            console.print(f"Dropped: {dropped_count:,} {reason.replace('_', ' ')}")


def print_vocabularies(vocab_directories: dict[str, Path], sentence: str | None) -> None:
    """Print each vocabulary's coverage of the validation text, and its tokenization of `sentence`.

    The keys of `vocab_directories` are the column titles.
    """
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(_build_coverage_table(vocab_directories))
    if not sentence:
        return
    console.print(f"\n{sentence}", style="bold")
    for name, directory in vocab_directories.items():
        vocabulary = Vocabulary.load(directory)
        token_ids = vocabulary.cached_tokenizer.encode([sentence]).tokens
        tokenized_sentence = " ".join(vocabulary.printable_tokens[token_id] for token_id in token_ids)
        console.print(f"{name:>10}  {tokenized_sentence}")


def _build_coverage_table(vocab_directories: dict[str, Path]) -> Table:
    coverages = [read_json(directory / MANIFEST)["counts"] for directory in vocab_directories.values()]
    table = Table("", box=None)
    for name in vocab_directories:
        table.add_column(name, justify="right")
    table.add_row("vocabulary size", *(f"{coverage['size']:,}" for coverage in coverages))
    table.add_row("[UNK]", *(f"{coverage['unknown_rate']:.3%}" for coverage in coverages))
    for script in coverages[0]["scripts"]:
        script_coverages = [coverage["scripts"].get(script) for coverage in coverages]
        unknown_rates = [f"{coverage['unknown_rate']:.3%}" if coverage else "" for coverage in script_coverages]
        table.add_row(f"{script}: [UNK]", *unknown_rates)
        if script == "Punctuation":
            continue
        unit = "character" if script == "Han" else "word"
        fertilities = [f"{coverage['tokens_per_word']:.2f}" if coverage else "" for coverage in script_coverages]
        table.add_row(f"{script}: tokens per {unit}", *fertilities)
    return table


def select_sample_sentence(shard_directory: Path) -> str | None:
    """Return a validation sentence of about 80 characters, or None if `shard_directory` was deleted."""
    if not shard_directory.exists():
        return None
    documents = next(read_row_groups(get_shard_path(shard_directory, "validation", 0)))
    sentences = "\n".join(documents[:_SAMPLE_DOCUMENT_COUNT]).split("\n")
    closest_sentence = min(sentences, key=lambda sentence: abs(len(sentence) - _SAMPLE_TARGET_CHARACTERS))
    return closest_sentence[:_SAMPLE_MAX_CHARACTERS]
