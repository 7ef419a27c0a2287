"""Loads and saves model directories, as `from_pretrained` and `save_pretrained` do in transformers."""

import pickle
import shlex
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor

from bertmill.data.vocab.template import resolve_template
from bertmill.data.vocab.tokenizer import save_tokenizer
from bertmill.hub.family import format_hf_config, get_model_family
from bertmill.hub.model_files import PRETRAINED_KEY, require_weights_files
from bertmill.models.config import EncoderConfig
from bertmill.models.heads import EncoderWithHeads
from bertmill.models.init import init_module_weights
from bertmill.runs.run import EXPORT_VERSION
from bertmill.runtime.errors import UserError
from bertmill.storage.atomic import (
    MODEL_CARD,
    commit_directory,
    get_staging_directory,
    verify_model_files,
    write_json,
    write_text,
)
from bertmill.storage.tensors import load_tensors, save_tensors

_POOLER_MODULE = "encoder.pooler"
_TASK_HEAD_MODULE = "head"
# The pickled magic number that begins a file in the format of torch.save before torch 1.6.
_LEGACY_TORCH_PREFIX = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def load_pretrained(
    model: EncoderWithHeads, directory: Path, head_type: str | None = None, key: str = PRETRAINED_KEY
) -> set[str]:
    """Copy the weights in `directory` into `model`, and return the missing heads, which are initialized randomly.

    The task head is loaded only if `head_type` is given; otherwise it counts as missing. `key` is the setting
    that names the model.
    """
    verify_model_files(directory)
    family = get_model_family(model.encoder.config)
    stored_weights: dict[str, Tensor] = {}
    for path in require_weights_files(directory, key):
        stored_weights |= _read_weights(path, key)
    # A tied tensor may be stored under an alias too, which does not replace it.
    stored_weights = {family.normalize_hf_key(name): tensor for name, tensor in stored_weights.items()} | stored_weights
    missing_heads = {}
    for name, tensor in model.state_dict().items():
        hf_names = family.map_parameter_name(name, head_type)
        head_name = _get_head_name(name)
        is_skipped = head_name == _TASK_HEAD_MODULE and head_type is None
        if not is_skipped and all(hf_name in stored_weights for hf_name in hf_names):
            for hf_name, destination in zip(hf_names, _split_fused_tensor(tensor, len(hf_names)), strict=True):
                if stored_weights[hf_name].shape != destination.shape:
                    raise UserError(
                        f"{key}: {hf_name} in {directory} has the shape {list(stored_weights[hf_name].shape)}, "
                        f"but config.json implies {list(destination.shape)}."
                    )
                destination.copy_(stored_weights[hf_name])
        elif head_name:
            missing_heads[head_name.removeprefix("encoder.")] = model.get_submodule(head_name)
        else:
            raise UserError(f"{key}: the weights in {directory} are missing {hf_names[0]}.")
    for head in missing_heads.values():
        init_module_weights(head)
    return set(missing_heads)


def _split_fused_tensor(tensor: Tensor, part_count: int) -> tuple[Tensor, ...]:
    """Return `part_count` views of `tensor` along dimension 0. A scalar has no such dimension, and is one part."""
    return tensor.chunk(part_count) if part_count > 1 else (tensor,)


def _get_head_name(parameter_name: str) -> str | None:
    """Return the head module that holds a parameter, or None for the encoder. The pooler counts as a head."""
    if parameter_name.startswith(f"{_POOLER_MODULE}."):
        return _POOLER_MODULE
    module_name = parameter_name.partition(".")[0]
    return None if module_name == "encoder" else module_name


def _read_weights(path: Path, key: str) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return load_tensors(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError):
        _reject_legacy_weights(path, key)
        raise UserError(f"{key}: the weights in {path} are corrupt, or contain more than tensors.") from None


def _reject_legacy_weights(path: Path, key: str) -> None:
    """Raise a UserError that says how to convert `path`, if it is in the format before torch 1.6."""
    with path.open("rb") as file:
        if file.read(len(_LEGACY_TORCH_PREFIX)) != _LEGACY_TORCH_PREFIX:
            return
    script = "import sys, torch; torch.save(torch.load(sys.argv[1], 'cpu', weights_only=False), sys.argv[1])"
    raise UserError(
        f"{key}: {path} is in the format before torch 1.6, which cannot be loaded without running its "
        f'code. If you trust the file, convert it in place: python -c "{script}" {shlex.quote(str(path))}'
    ) from None


def convert_to_hf_weights(weights: dict[str, Tensor], config: EncoderConfig, head_type: str) -> dict[str, Tensor]:
    """Return copies of `weights` under their checkpoint keys, with fused tensors split."""
    family = get_model_family(config)
    hf_weights = {}
    for name, tensor in weights.items():
        keys = family.map_parameter_name(name, head_type)
        for key, chunk in zip(keys, _split_fused_tensor(tensor, len(keys)), strict=True):
            hf_weights[key] = chunk.clone()
    return hf_weights


def save_pretrained(
    directory: Path,
    weights: dict[str, Tensor],
    config: EncoderConfig,
    head_type: str,
    tokenizer: Tokenizer,
    *,
    model_card: str,
    extra_config: dict[str, Any],
    model_max_length: int,
) -> None:
    """Atomically write the weights, config.json with `extra_config`, the tokenizer and the card to `directory`."""
    template = resolve_template(tokenizer, get_model_family(config).input_template)
    token_to_id = tokenizer.get_vocab()
    special_token_ids = {key: token_to_id[token] for key, token in template.special_tokens_map.items()}
    staging_directory = get_staging_directory(directory)
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    save_tensors(convert_to_hf_weights(weights, config, head_type), staging_directory / "model.safetensors")
    write_json(staging_directory / "config.json", format_hf_config(config, head_type, special_token_ids) | extra_config)
    save_tokenizer(tokenizer, staging_directory, template, model_max_length)
    write_text(staging_directory / MODEL_CARD, model_card)
    commit_directory(directory, {"format_version": EXPORT_VERSION})
