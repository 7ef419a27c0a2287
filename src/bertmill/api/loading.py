"""`bertmill.load`: a saved model, for use from Python."""

__lazy_modules__ = ["bertmill.pretrain.export"]

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from torch import Tensor

from bertmill.config.plugins import allow_only_targets, list_allowed_targets
from bertmill.config.registry import CUSTOM_OBJECTIVE, MLM_NSP_OBJECTIVE, MLM_OBJECTIVE
from bertmill.config.schema import ObjectiveConfig
from bertmill.finetune.task_model import FinetunedModel, detect_task_class, load_input_builder
from bertmill.hub.download import resolve_model_path
from bertmill.hub.family import read_encoder_config, read_objective_name
from bertmill.hub.model_files import read_hf_config
from bertmill.hub.serialization import load_pretrained
from bertmill.models.heads import EncoderWithHeads
from bertmill.models.init import skip_init
from bertmill.models.packing import PackedBatch
from bertmill.objectives.base import build_objective, convert_objective
from bertmill.predict.predictors import compute_embeddings
from bertmill.pretrain.export import export_latest_step, export_step
from bertmill.runs.step_exports import find_pretraining_run, parse_checkpoint_path
from bertmill.runtime.errors import UserError
from bertmill.tasks.features import InputBuilder, collate_features, select_all_outputs


@dataclass(frozen=True)
class LoadedModel:
    """An input longer than the model was trained on raises ValueError, unless the method gets `truncate=True`."""

    network: EncoderWithHeads
    input_builder: InputBuilder
    labels: list[str] | None = None
    missing_heads: frozenset[str] = frozenset()  # The heads that `compute_logits` needs, and that have random weights.
    skipped_target: str | None = None  # The `objective._target_` that has the heads, if it was not imported.

    def encode(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, *, truncate: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """Return each text's hidden states [tokens, hidden_size], and the sentence embeddings [texts, hidden_size]."""
        batch = self._collate_texts(texts, pairs, truncate)
        hidden_states, embeddings = compute_embeddings(self.network.encoder, batch)
        return list(hidden_states.split(batch.lengths.tolist())), embeddings

    def __call__(
        self, texts: Sequence[str], pairs: Sequence[str] | None = None, *, truncate: bool = False
    ) -> list[Tensor]:
        """Return each text's logits: [outputs] from a sequence-level head, and otherwise [tokens, outputs]."""
        if self.skipped_target:
            raise UserError(
                f"The logits need the class {self.skipped_target!r}, which is imported only if you name it. If you "
                "trust that code, list it in the `targets` of bertmill.load. encode() does not need it."
            )
        if self.missing_heads:
            raise UserError(
                f"The model has no {min(self.missing_heads).upper()} head, so it has no logits. Call encode() for its "
                "hidden states and sentence embeddings, or fine-tune it."
            )
        batch = self._collate_texts(texts, pairs, truncate)
        logits = self.network.compute_logits(batch)
        return list(logits if self.network.is_pooled else logits.split(batch.lengths.tolist()))

    def _collate_texts(self, texts: Sequence[str], pairs: Sequence[str] | None, truncate: bool) -> PackedBatch:
        if isinstance(texts, str) or isinstance(pairs, str) or not len(texts):
            raise ValueError("Expected a list of one or more strings for `texts`, and for `pairs` if it is given.")
        second_texts: Sequence[str | None] = list(pairs) if pairs else [None] * len(texts)
        counters = Counter[str]()
        all_features = self.input_builder.encode_truncated(
            list(texts), second_texts, counters, parse_special_tokens=True
        )
        if counters["truncated_texts"] and not truncate:
            raise ValueError(
                f"The maximum length of {self.input_builder.max_length} tokens is exceeded by "
                f"{counters['truncated_texts']} of {len(texts)} inputs. Split them, or pass truncate=True."
            )
        batch = collate_features([select_all_outputs(features) for features in all_features])
        return batch.to(self.network.encoder.get_input_embeddings().weight.device)


def _resolve_model_directory(path: Path) -> Path:
    key = "bertmill.load"
    run = find_pretraining_run(path)
    if run and not run.export_directory.exists():
        path = run.get_checkpoint_directory(export_latest_step(key, run))
    elif checkpoint := parse_checkpoint_path(path):
        export_step(key, *checkpoint)
    return resolve_model_path(key, str(path), weights=True)


def load(source: str | PathLike, max_length: int | None, targets: Sequence[str]) -> LoadedModel:
    """Load the model in an export, run, checkpoint or fine-tuning directory, or on the Hub, with gradients disabled.

    An unfinished run stands for its latest checkpoint.
    `max_length` is the maximum number of tokens per input. It defaults to the length that the model was trained on.
    `targets` has the import paths of the `_target_` classes that the model may import.
    """
    with allow_only_targets([targets] if isinstance(targets, str) else targets):
        return _load_directory(_resolve_model_directory(Path(source).expanduser()), max_length)


def _load_directory(directory: Path, max_length: int | None) -> LoadedModel:
    if detect_task_class(directory):
        finetuned = FinetunedModel.load(directory, max_length)
        return LoadedModel(finetuned.model.requires_grad_(False), finetuned.input_builder, finetuned.task.labels)
    input_builder = load_input_builder(directory, max_length)
    objective = ObjectiveConfig(name=read_objective_name(directory) or MLM_NSP_OBJECTIVE)
    hf_config = read_hf_config(directory)
    skipped_target = None
    if (target := hf_config.get("objective_target")) in list_allowed_targets():
        objective = replace(objective, _target_=target, params=hf_config.get("objective_params", {}))
    elif target or objective.name == CUSTOM_OBJECTIVE:
        skipped_target = target
        objective = ObjectiveConfig(name=MLM_OBJECTIVE)
    with skip_init():
        model = build_objective(read_encoder_config(directory, dropout=0), objective)
    missing_heads = load_pretrained(model, directory)
    if "pooler" in missing_heads:
        # The output of a randomly initialized pooler is meaningless.
        model = convert_objective(model, MLM_OBJECTIVE)
    logit_heads = frozenset(missing_heads - {"pooler", "nsp"})
    return LoadedModel(
        model.eval().requires_grad_(False), input_builder, missing_heads=logit_heads, skipped_target=skipped_target
    )
