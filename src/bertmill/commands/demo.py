"""`bertmill demo`: runs the demo recipe, and shows predictions of the resulting models.

The corpus is the prose in Python's documentation and in the docstrings of the installed libraries.
"""

__lazy_modules__ = ["bertmill.predict.command", "bertmill.tasks.base"]

import json
import logging
import re
import shlex
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

from bertmill.config.schema import Config
from bertmill.data.files.writers import Row
from bertmill.pipeline.pipeline import Pipeline
from bertmill.predict.command import iter_predictions
from bertmill.runs.run import read_results
from bertmill.storage.atomic import write_text
from bertmill.tasks.base import Example

logger = logging.getLogger(__name__)

_FILL_MASK_PROMPTS = (
    "Returns the [MASK] of elements in the list.",
    "This method should not [MASK] called directly.",
    "If the file does not [MASK], an error is raised.",
    "Return true if and only [MASK] the graph is connected.",
)
_CLASSIFICATION_TEXTS = (
    "Returns the shortest path between two nodes of the graph.",
    "Computes the gradient of the output tensor on each device.",
    "Factor the polynomial over the field of rational numbers.",
)
_TOP_TOKEN_COUNT = 3

_LIBRARIES = ("torch", "numpy", "sympy", "networkx", "pytorch_lightning", "pyarrow", "huggingface_hub", "wandb", "rich")
_SKIPPED_DIRECTORIES = {"test", "tests", "testing", "site-packages", "idlelib"}
_CODE_PATTERN = re.compile(r">>>|[={}|\\]|--|::|^\s*(def|class|import) ")
_MARKUP_PATTERN = re.compile(r":\w+:(?=`)|[`*~]")
_MIN_WORD_COUNT = 8
_MIN_ALPHABETIC_FRACTION = 0.7


def run_demo(pipeline: Pipeline) -> Path:
    """Run every stage of `pipeline`, show the results on stderr, and return the export directory."""
    config = pipeline.config
    corpus_path = Path(config.workdir, "demo", "python-docs.jsonl")
    if not corpus_path.exists():
        logger.info("demo: collecting prose from the documentation of Python and the installed libraries")
        _write_corpus(corpus_path)
    finetuning_directory = pipeline.finetune()
    export_directory = pipeline.export()
    _print_pretraining_results(pipeline, export_directory)
    _print_finetuning_results(config, finetuning_directory)
    workdir_override = shlex.quote(f"workdir={config.workdir}")
    pretrained_override = shlex.quote(f"model.pretrained={export_directory}")
    _print_to_stderr(
        "\nTry next (in a checkout, after `source .venv/bin/activate`):\n"
        f"  bertmill inspect pipeline=demo {workdir_override}\n"
        "  bertmill run corpus.path=YOUR_TEXT model=bert_mini train.steps=2000\n"
        f"  bertmill finetune {pretrained_override} task.train=YOUR_LABELS.csv\n"
        "\nThe model is in this directory, which transformers loads:"
    )
    return export_directory


def _print_pretraining_results(pipeline: Pipeline, export_directory: Path) -> None:
    run = pipeline.run
    exported_step = run.summary.get("exported_step", run.step_count)
    metrics = run.read_metrics(after_step=exported_step - 1)[0]
    _print_to_stderr(
        f"\nThe MLM loss on held-out text is {metrics['val/mlm_loss']:.2f}. "
        f"The unigram baseline is {metrics['val/unigram_loss']:.2f}.\n"
    )
    rows = _predict_texts(pipeline.config, export_directory, _FILL_MASK_PROMPTS)
    for prompt, row in zip(_FILL_MASK_PROMPTS, rows, strict=True):
        top_tokens = list(row["probabilities"][0].items())[:_TOP_TOKEN_COUNT]
        predictions = ", ".join(f"{token} {probability:.0%}" for token, probability in top_tokens)
        _print_to_stderr(f"  {prompt:<62}{predictions}")


def _print_finetuning_results(config: Config, finetuning_directory: Path) -> None:
    results = read_results(finetuning_directory)
    _print_to_stderr(
        f"\nAfter fine-tuning, it predicts the library of {results['metrics']['accuracy']:.0%} of held-out docstrings. "
        f"The majority-class baseline is {results['baseline']['accuracy']:.0%}.\n"
    )
    rows = _predict_texts(config, finetuning_directory / "model", _CLASSIFICATION_TEXTS)
    for text, row in zip(_CLASSIFICATION_TEXTS, rows, strict=True):
        _print_to_stderr(f"  {text:<62}{row['prediction']} {row['probability']:.0%}")


def _predict_texts(config: Config, model_directory: Path, texts: Sequence[str]) -> Iterator[Row]:
    examples = (Example(row_number, text) for row_number, text in enumerate(texts, 1))
    return iter_predictions(config, model_directory, examples, Counter())


def _print_to_stderr(text: str) -> None:
    """Display `text` without the timestamp of a log line. stdout is reserved for the export directory."""
    print(text, file=sys.stderr, flush=True)


def _write_corpus(path: Path) -> None:
    """Write each docstring's prose paragraphs and library to `path`, as JSON Lines."""
    lines = []
    seen_paragraphs: set[str] = set()
    for library, docstring in _iter_docstrings():
        # Docstrings repeat each other's paragraphs, which would leak from the training set into the validation set.
        paragraphs = [paragraph for paragraph in _iter_prose(docstring) if paragraph not in seen_paragraphs]
        if paragraphs:
            seen_paragraphs.update(paragraphs)
            lines.append(json.dumps({"library": library, "text": "\n".join(paragraphs)}) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "".join(lines))


def _iter_docstrings() -> Iterator[tuple[str, str]]:
    """Yield pairs of a library name and a docstring. The source files are read, and never imported."""
    for topic in topics.values():
        yield "python", topic
    library_directories = {"python": Path(sysconfig.get_path("stdlib"))}
    for library in _LIBRARIES:
        spec = find_spec(library)
        if spec and spec.origin:
            library_directories[library] = Path(spec.origin).parent
    for library, directory in library_directories.items():
        for source_path in _iter_source_files(directory):
            source = source_path.read_text("utf-8", errors="ignore")
            for docstring in source.split('"""')[1::2]:
                yield library, docstring


def _iter_source_files(directory: Path) -> Iterator[Path]:
    for path in sorted(directory.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and path.name not in _SKIPPED_DIRECTORIES:
            yield from _iter_source_files(path)


def _iter_prose(docstring: str) -> Iterator[str]:
    """Yield the paragraphs of `docstring` that are complete sentences, without their markup."""
    for paragraph in re.split(r"\n\s*\n", docstring):
        words = _MARKUP_PATTERN.sub("", paragraph).split()
        is_sentence = len(words) >= _MIN_WORD_COUNT and words[0][0].isupper() and words[-1].endswith(".")
        if not is_sentence or _CODE_PATTERN.search(paragraph):
            continue
        if sum(map(str.isalpha, words)) > _MIN_ALPHABETIC_FRACTION * len(words):
            yield " ".join(words)
