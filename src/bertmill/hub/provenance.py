"""Describes, in Markdown for a model card, the corpus and the initial weights of a pretraining run."""

from contextlib import suppress
from pathlib import Path

from bertmill.config.registry import ENCODERS
from bertmill.config.schema import Config, CorpusConfig
from bertmill.data.corpus.cleaning.funnel import read_funnels
from bertmill.data.corpus.cleaning.settings import CleaningSteps
from bertmill.hub.lineage import RunModel
from bertmill.hub.markdown import format_code
from bertmill.hub.public_names import get_public_name, is_local_path, list_public_source_names
from bertmill.runs.recorded_settings import UNREADABLE_RECORD_ERRORS
from bertmill.storage.atomic import MANIFEST, read_json


def describe_pretraining(model: RunModel) -> dict[str, str]:
    """Return the facts about the run of `model`, by title."""
    config = model.config
    shards_directory = model.run.data_directories["prepare"]
    facts = {"Corpus": _describe_sources(config.corpus, model.dataset_revision)}
    # The data may have been deleted since the run finished.
    with suppress(*UNREADABLE_RECORD_ERRORS):
        facts["Corpus size"] = _describe_size(shards_directory)
    facts["Cleaning"] = _describe_cleaning(config.corpus, shards_directory)
    if config.model.pretrained:
        facts["Base model"] = describe_source(config.model.pretrained)
    facts["Initialization"] = _describe_initialization(model)
    if config.objective.teacher:
        facts["Teacher"] = describe_source(config.objective.teacher)
    elif config.vocab.pretrained and not config.model.pretrained:
        facts["Vocabulary"] = describe_source(config.vocab.pretrained)
    step_count = f"{model.run.step_count:,}"
    facts["Objective"] = format_code(config.objective._target_ or config.objective.name)
    facts["Steps"] = step_count if model.step is None else f"{model.step:,} of {step_count}"
    return facts


def describe_source(source: str) -> str:
    """Return a publishable name for `source`, which is a Hub name or a path."""
    if is_local_path(source):
        return f"{format_code(get_public_name(source))} (local)"
    return f"{format_code(source)} from the Hugging Face Hub"


def describe_dataset(dataset: str, details: dict[str, str | None]) -> str:
    """Return the name of `dataset`, followed by those `details` that are set, such as its revision."""
    parts = [f"{name} {format_code(value)}" for name, value in details.items() if value]
    return ", ".join([describe_source(dataset), *parts])


def _describe_sources(corpus: CorpusConfig, revision: str | None) -> str:
    sources = [f"{format_code(name)} (local)" for name in list_public_source_names(corpus)]
    if corpus.dataset:
        details = {"config": corpus.dataset_config, "split": corpus.dataset_split, "revision": revision}
        sources.append(describe_dataset(corpus.dataset, details))
    if corpus.weights:
        sources = [f"{source}, weight {weight:g}" for source, weight in zip(sources, corpus.weights, strict=True)]
    return "; ".join(sources)


def _describe_size(shards_directory: Path) -> str:
    counts = read_json(shards_directory / MANIFEST)["counts"]
    return "; ".join(
        f"{counts[split]['documents']:,} documents with {counts[split]['characters']:,} characters for {purpose}"
        for split, purpose in (("train", "training"), ("validation", "validation"))
    )


def _describe_cleaning(corpus: CorpusConfig, shards_directory: Path) -> str:
    steps = CleaningSteps.from_config(corpus, is_web=False)
    web_steps = CleaningSteps.from_config(corpus, is_web=True)
    funnels = read_funnels(shards_directory)
    parts = [_describe_cleaning_steps(steps)]
    # A corpus that was prepared without a funnel has no web pages.
    if web_steps != steps and not web_steps.is_empty and (funnels or not shards_directory.exists()):
        parts.append(f"for any web pages: {_describe_cleaning_steps(web_steps)}")
    if corpus.thresholds:
        parts.append(f"thresholds {', '.join(map(format_code, corpus.thresholds))}")
    if corpus.decontaminate:
        names = (format_code(get_public_name(path)) for path in corpus.decontaminate)
        parts.append(f"decontamination against {', '.join(names)}")
    if funnels:
        kept_count = sum(funnel.kept_count for funnel in funnels)
        parts.append(f"{kept_count:,} of {sum(funnel.document_count for funnel in funnels):,} documents were kept")
    return "; ".join(parts)


def _describe_cleaning_steps(steps: CleaningSteps) -> str:
    parts = ["exact and MinHash deduplication" if steps.removes_near_duplicates else "exact deduplication"]
    if steps.languages:
        parts.append(f"language filter ({', '.join(map(format_code, steps.languages))})")
    if steps.filter_names:
        parts.append(f"quality filters ({', '.join(map(format_code, steps.filter_names))})")
    return ", ".join(parts)


def _describe_initialization(model: RunModel) -> str:
    config = model.config
    if config.train.branch_from:
        return f"the weights and the optimizer state at step {model.run.branch_step:,} of the parent run"
    if not config.model.pretrained:
        return f"{_describe_new_weights(config)} ({format_code(f'model.init={config.model.init}')})"
    if not config.vocab.extend:
        return "the weights of the base model"
    # A run that is still training has no summary, and a small corpus may yield fewer tokens than requested.
    added_count = model.run.summary.get("extension", {}).get("added_tokens")
    count_text = f"up to {config.vocab.extend:,}" if added_count is None else f"{added_count:,}"
    return (
        f"the weights of the base model, with {count_text} tokens from the corpus added to its vocabulary, each "
        "initialized from the embeddings of its old pieces"
    )


def _describe_new_weights(config: Config) -> str:
    if config.model.init == "normal":
        return "random weights"
    parts = []
    if config.model.init == "vectors" and config.objective.teacher:
        parts.append("token embeddings projected from those of the teacher")
    elif config.model.init == "vectors":
        parts.append("token embeddings from co-occurrence counts in the corpus (PPMI)")
    if ENCODERS[config.model.kind].is_transformer:
        parts.append("attention to neighboring tokens")
    # A user's objective need not have an output bias.
    if not config.objective._target_:
        parts.append("an output bias from token frequencies")
    return ", ".join([*parts, "otherwise random"]) if parts else "random weights"
