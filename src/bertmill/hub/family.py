"""The ModelFamily interface: how one `model_type` maps to and from config.json and checkpoint keys.

This module and the families do not import torch, so a model can be checked before any work starts.
"""

import re
from abc import ABC, abstractmethod
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

from bertmill.config.registry import (
    MLM_NSP_OBJECTIVE,
    MLM_OBJECTIVE,
    MODEL_FAMILIES,
    NATIVE_MODEL_TYPE,
    OBJECTIVES,
)
from bertmill.data.vocab.template import BERT_TEMPLATE, InputTemplate
from bertmill.hub.model_files import PRETRAINED_KEY, read_hf_config
from bertmill.models.config import EncoderConfig
from bertmill.runtime.errors import UserError

# The configs of the first BERT releases have no model_type.
_DEFAULT_MODEL_TYPE = "bert"


class UnsupportedModelError(UserError):
    """`key` is the setting that names the model. A family omits it, and `read_encoder_config` supplies it."""

    def __init__(self, expected: str, actual: str, key: str = "The model") -> None:
        super().__init__(expected, actual, key)

    def __str__(self) -> str:
        expected, actual, key = self.args
        return f"{key} is not supported: expected {expected}, got {actual}."


class ModelFamily(ABC):
    """A subclass is registered in `MODEL_FAMILIES`. A head type is the suffix of a class name, such as "MaskedLM"."""

    library_name: ClassVar[str]  # The library that loads this format.
    input_template: ClassVar[InputTemplate] = BERT_TEMPLATE

    @abstractmethod
    def get_architecture_name(self, config: EncoderConfig, head_type: str) -> str:
        """Return the entry of `architectures` in config.json, such as BertForMaskedLM."""

    @abstractmethod
    def parse_config(self, hf_config: dict[str, Any], directory: Path, dropout: float) -> EncoderConfig:
        """Convert the contents of the config.json in `directory`, or raise a UserError if they are not supported."""

    @abstractmethod
    def format_config(self, config: EncoderConfig, special_token_ids: dict[str, int]) -> dict[str, Any]:
        """Return the contents of config.json. `special_token_ids` has keys such as "pad_token"."""

    def format_objective(self, objective_name: str) -> dict[str, Any]:
        """Return the keys of config.json that record the pretraining objective."""
        return {"objective": objective_name}

    def map_parameter_name(self, name: str, head_type: str | None) -> list[str]:
        """Return the checkpoint keys of parameter `name`: several if it fuses tensors along dimension 0."""
        return [name]

    def normalize_hf_key(self, key: str) -> str:
        """Convert a key of an older or a headless checkpoint to the form that `map_parameter_name` returns."""
        return key


class TransformersFamily(ModelFamily):
    """The base of the families that transformers loads, which differ mostly in these tables."""

    library_name = "transformers"
    model_type: ClassVar[str]
    class_prefix: ClassVar[str]
    # The config values that the encoder implements. Any other value describes a different architecture.
    fixed_config: ClassVar[dict[str, Any]]
    # Maps attributes of EncoderConfig to keys of a transformers config.
    size_keys: ClassVar[dict[str, str]] = {
        "vocab_size": "vocab_size",
        "layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "heads": "num_attention_heads",
        "feed_forward_size": "intermediate_size",
        "max_positions": "max_position_embeddings",
    }
    base_model_prefix: ClassVar[str]
    base_model_modules: ClassVar[tuple[str, ...]]  # The key prefixes in a checkpoint that has no head.
    layer_prefix: ClassVar[str]
    layer_modules: ClassVar[dict[str, list[str]]]
    other_modules: ClassVar[dict[str, str]]
    key_aliases: ClassVar[dict[str, str]]
    task_head_modules: ClassVar[dict[str, str]] = {}  # For the head types whose module is not named "classifier".

    def get_architecture_name(self, config: EncoderConfig, head_type: str) -> str:
        return f"{self.class_prefix}For{head_type}" if head_type else f"{self.class_prefix}Model"

    def parse_sizes(self, hf_config: dict[str, Any]) -> dict[str, Any]:
        """Check `fixed_config`, and return the EncoderConfig arguments that all of these families share."""
        for key, expected in self.fixed_config.items():
            if hf_config.get(key, expected) != expected:
                raise UnsupportedModelError(f"{key}={expected}", hf_config[key])
        for key in self.size_keys.values():
            if type(hf_config.get(key)) is not int or hf_config[key] < 1:
                actual = repr(hf_config[key]) if key in hf_config else "a config.json without that key"
                raise UnsupportedModelError(f"a positive integer for {key}", actual)
        sizes = {attribute: hf_config[key] for attribute, key in self.size_keys.items()}
        if sizes["hidden_size"] % sizes["heads"]:
            raise UnsupportedModelError(
                f"a {self.size_keys['hidden_size']} that is a multiple of {self.size_keys['heads']}={sizes['heads']}",
                sizes["hidden_size"],
            )
        return sizes

    def format_config(self, config: EncoderConfig, special_token_ids: dict[str, int]) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            **self.fixed_config,
            **{key: getattr(config, attribute) for attribute, key in self.size_keys.items()},
            "pad_token_id": special_token_ids["pad_token"],
        }

    def format_objective(self, objective_name: str) -> dict[str, Any]:
        # The architecture name implies the objectives that transformers has heads for.
        if objective_name in (MLM_OBJECTIVE, MLM_NSP_OBJECTIVE):
            return {}
        return super().format_objective(objective_name)

    def map_parameter_name(self, name: str, head_type: str | None) -> list[str]:
        if match := re.fullmatch(r"encoder\.layers\.(\d+)\.(\w+)\.(\w+)", name):
            layer_index, module, parameter = match.groups()
            return [f"{self.layer_prefix}.{layer_index}.{key}.{parameter}" for key in self.layer_modules[module]]
        modules = self.other_modules | {"head": self.task_head_modules.get(str(head_type), "classifier")}
        for module, key in modules.items():
            if name == module or name.startswith(f"{module}."):
                return [key + name.removeprefix(module)]
        # A head that transformers does not have keeps its name.
        return [name]

    def normalize_hf_key(self, key: str) -> str:
        for alias, replacement in self.key_aliases.items():
            key = key.replace(alias, replacement)
        return f"{self.base_model_prefix}.{key}" if key.startswith(self.base_model_modules) else key


def get_model_family(config: EncoderConfig) -> ModelFamily:
    """Return the family in whose format an encoder with `config` is saved."""
    return resolve_name(MODEL_FAMILIES[config.model_type])()


def format_hf_config(config: EncoderConfig, head_type: str, special_token_ids: dict[str, int]) -> dict[str, Any]:
    family = get_model_family(config)
    architectures = [family.get_architecture_name(config, head_type)]
    return {"architectures": architectures} | family.format_config(config, special_token_ids)


def read_encoder_config(directory: Path, dropout: float, key: str = PRETRAINED_KEY) -> EncoderConfig:
    """Return the config of the model in `directory`, which the setting `key` names, with the given `dropout`."""
    hf_config = read_hf_config(directory, key)
    model_type = str(hf_config.get("model_type", _DEFAULT_MODEL_TYPE))
    if model_type not in MODEL_FAMILIES:
        supported_types = [name for name in MODEL_FAMILIES if name != NATIVE_MODEL_TYPE]
        raise UnsupportedModelError(f"model_type={' or '.join(supported_types)}", model_type, key)
    family: ModelFamily = resolve_name(MODEL_FAMILIES[model_type])()
    try:
        return family.parse_config(hf_config, directory, dropout)
    except UnsupportedModelError as error:
        expected, actual, _ = error.args
        raise UnsupportedModelError(expected, actual, key) from None


def read_objective_name(directory: Path, key: str = PRETRAINED_KEY) -> str | None:
    """Return the objective that the model in `directory` was pretrained with, if its config.json records one."""
    hf_config = read_hf_config(directory, key)
    name = hf_config.get("objective")
    if isinstance(name, str) and name in OBJECTIVES:
        return name
    # A third-party config may use the key for another purpose.
    if name is None or hf_config.get("model_type") != NATIVE_MODEL_TYPE:
        return None
    raise UnsupportedModelError(f"objective={' or '.join(OBJECTIVES)}", name, key)
