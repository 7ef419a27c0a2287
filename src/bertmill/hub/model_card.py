"""Renders model cards. A card is meant to be published, so it must contain no local path and no training text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

import yaml

from bertmill.hub.family import get_model_family
from bertmill.hub.lineage import RunModel
from bertmill.hub.markdown import format_code_block, format_table
from bertmill.hub.provenance import describe_pretraining
from bertmill.hub.public_names import is_local_path
from bertmill.hub.reproduction import Reproduction
from bertmill.models.config import EncoderConfig

_USAGE_EXAMPLES = {
    "transformers": 'from transformers import {architecture}\n\nmodel = {architecture}.from_pretrained("PATH_OR_NAME")',
    "bertmill": 'import bertmill\n\nmodel = bertmill.load("PATH_OR_NAME")',
}


@dataclass(frozen=True)
class ModelCard:
    """`summary`, `notes`, `metrics_note` and `finetuning_facts` are Markdown. All other strings are escaped."""

    config: EncoderConfig
    head_type: str
    summary: str  # Completes a sentence whose subject is bertmill.
    lineage: Sequence[RunModel]  # The pretraining runs that the weights come from, oldest first.
    metrics: Mapping[str, str]
    metrics_note: str  # Says whether the model may have been trained on the text of `metrics`.
    settings: Mapping[str, object]
    reproduction: Reproduction
    notes: Sequence[str] = ()
    pipeline_tag: str | None = None
    finetuning_facts: Mapping[str, str] = field(default_factory=dict)
    finetuning_base_model: str | None = None
    finetuning_dataset: str | None = None

    def render(self) -> str:
        config = self.config
        family = get_model_family(config)
        architecture = family.get_architecture_name(config, self.head_type)
        blocks = [
            f"---\n{self._format_front_matter(family.library_name)}---",
            f"# {architecture}",
            f"It has {config.layers} layers, a hidden size of {config.hidden_size} and a vocabulary of "
            f"{config.vocab_size:,} tokens.\nbertmill {version('bertmill')} {self.summary}.\n"
            "It reflects its training data, including errors and biases.",
            *self.notes,
            format_code_block(_USAGE_EXAMPLES[family.library_name].format(architecture=architecture), "python"),
            *self._format_training_sections(),
            "## Metrics",
            self.metrics_note,
            format_table("Metric", self.metrics),
            "## Reproduction",
            *_format_reproduction(self.reproduction),
            "## Settings",
            format_table("Key", self.settings),
        ]
        return "\n\n".join(blocks) + "\n"

    def _format_front_matter(self, library_name: str) -> str:
        metadata: dict[str, object] = {"library_name": library_name, "tags": [self.config.kind, "bertmill"]}
        if self.pipeline_tag and library_name == "transformers":
            metadata["pipeline_tag"] = self.pipeline_tag
        configs = [model.config for model in self.lineage]
        if base_models := _select_hub_names([self.finetuning_base_model, *(item.model.pretrained for item in configs)]):
            metadata["base_model"] = base_models[0]
        if datasets := _select_hub_names([*(item.corpus.dataset for item in configs), self.finetuning_dataset]):
            metadata["datasets"] = datasets
        return yaml.safe_dump(metadata, sort_keys=False)

    def _format_training_sections(self) -> list[str]:
        blocks = []
        for number, model in enumerate(self.lineage, start=1):
            suffix = f", run {number} of {len(self.lineage)}" if len(self.lineage) > 1 else ""
            blocks += [f"## Pretraining{suffix}", _format_facts(describe_pretraining(model))]
        if self.finetuning_facts:
            blocks += ["## Fine-tuning", _format_facts(self.finetuning_facts)]
        return blocks


def _select_hub_names(sources: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(source for source in sources if source and not is_local_path(source)))


def _format_facts(facts: Mapping[str, str]) -> str:
    return "\n".join(f"- **{title}:** {description}" for title, description in facts.items())


def _format_reproduction(reproduction: Reproduction) -> list[str]:
    blocks = [format_code_block("\n".join(reproduction.commands), "sh")]
    if reproduction.placeholders:
        items = (f"- `{name}`: {description}" for name, description in reproduction.placeholders.items())
        blocks += ["Replace these placeholders:", "\n".join(items)]
    return blocks
