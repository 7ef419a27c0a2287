"""Finds a `model.name` that names a model config which is not selected. The key is only a label, and sets no size."""

from bertmill.config.composition import list_composed_configs
from bertmill.config.overrides import ConfigGroups
from bertmill.config.schema import ModelConfig


def find_model_name_error(
    model: ModelConfig, overrides: list[str], groups: ConfigGroups, defaults_version: int
) -> str | None:
    """Return an error message if the name of `model`, which Hydra composed from `overrides`, is misleading."""
    options_by_name = {_normalize_name(option): option for option in groups["model"]}
    option = options_by_name.get(_normalize_name(model.name))
    if option is None or model.pretrained or _is_model_selected(option, overrides, defaults_version):
        return None
    return (
        f"model.name={model.name} only labels the run, whose model would have {model.layers} layers and hidden size "
        f"{model.hidden_size}. Remove model.name and use model={option} or, in a recipe, "
        f"`defaults: [override /model: {option}]`. To label this model, choose a name that no model config has."
    )


def _is_model_selected(option: str, overrides: list[str], defaults_version: int) -> bool:
    """Return whether the config `model/option` is composed, directly or through another file's defaults list."""
    model_overrides = [override for override in overrides if override.startswith("model=")]
    # This spares most commands a second pass over the defaults lists.
    if model_overrides[-1:] == [f"model={option}"]:
        return True
    return f"model/{option}" in list_composed_configs(overrides, defaults_version)


def _normalize_name(name: str) -> str:
    return name.lower().replace("-", "_")
