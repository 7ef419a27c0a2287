"""Finds command-line overrides that would have no effect, which are reported as errors."""

from collections.abc import Iterator

from bertmill.config.registry import ENCODERS, OBJECTIVES
from bertmill.config.schema import Config

_VOCABULARY_KEYS = {"vocab", "vocab.kind", "vocab.size", "vocab.lowercase"}
_SHARED_ENCODER_KEYS = {"model.kind", "model.hidden_size", "model.max_positions", "model.init"}
_PRETRAINING_KEYS = {
    "train.steps",
    "train.tokens",
    "train.epochs",
    "train.max_epochs",
    "objective.teacher",
    "optim.name",
    "optim.schedule",
    "optim.decay_fraction",
    "phases",
    "train.hours",
    "train.eval_every",
    "optim.warmup_steps",
    "examples.seq_len",
}


def find_unused_overrides(config: Config, override_keys: set[str]) -> str | None:
    """Return an error message if `config` does not use some of `override_keys`, and otherwise None."""
    for unused_keys, message_template in _iter_unused_keys(config, override_keys):
        if keys := unused_keys & override_keys:
            return message_template.format(", ".join(sorted(keys)))
    return None


def _iter_unused_keys(config: Config, override_keys: set[str]) -> Iterator[tuple[set[str], str]]:
    """Yield sets of keys that `config` does not use, each with the template of its error message."""
    kind = config.model.kind
    architecture_keys = {key for spec in ENCODERS.values() for key in spec.keys}
    if config.model.pretrained:
        yield (
            architecture_keys | _SHARED_ENCODER_KEYS | _VOCABULARY_KEYS,
            "model.pretrained determines the architecture and the vocabulary. Remove {}.",
        )
    if config.objective.teacher:
        yield _VOCABULARY_KEYS, "The vocabulary must be that of objective.teacher. Remove {}."
    if config.vocab.extend and config.objective.teacher:
        yield {"vocab.extend"}, "The vocabulary must be that of objective.teacher. Remove {}."
    if config.vocab.extend and not (config.corpus.is_configured and config.has_pretraining):
        yield {"vocab.extend"}, "{} applies only to pretraining on a corpus. Set corpus.path, or remove it."
    if config.vocab.pretrained:
        yield _VOCABULARY_KEYS, "vocab.pretrained is used unchanged. Remove {}."
    yield architecture_keys - ENCODERS[kind].keys, f"A {kind} model does not use {{}}. Remove the override."
    if config.corpus.validation_path:
        yield {"corpus.validation_share"}, "corpus.validation_path is the validation text. Remove {}."
    for budget_name in ("hours", "tokens", "epochs"):
        if getattr(config.train, budget_name):
            key = f"train.{budget_name}"
            yield {"train.steps"}, f"{key} determines the step count. Remove {{}}, or set {key}=null."
    if "wsd" not in {config.optim.schedule, *(phase.schedule for phase in config.phase_configs)}:
        yield {"optim.decay_fraction"}, "{} applies only to optim.schedule=wsd. Set that, or remove it."
    if not OBJECTIVES[config.objective.name].uses_masking:
        masking_keys = {key for key in override_keys if key.startswith("objective.")}
        masking_keys -= {key for key in masking_keys if key.split(".")[1] in ("name", "_target_", "params")}
        yield masking_keys, f"objective={config.objective.name} does not mask tokens. Remove {{}}."
    if config.task.is_configured and not config.corpus.is_configured:
        yield (
            _PRETRAINING_KEYS,
            "Remove {}: without a corpus, there is no pretraining. "
            "Fine-tuning uses task.epochs and task.max_length, and is evaluated after each epoch.",
        )
