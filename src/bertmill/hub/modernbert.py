"""The transformers format of ModernBERT. It reads the config keys of transformers 4 and 5, and writes those of 4."""

from pathlib import Path
from typing import Any, ClassVar

from bertmill.data.vocab.template import InputTemplate
from bertmill.hub.family import TransformersFamily, UnsupportedModelError
from bertmill.models.config import EncoderConfig, ModernBertConfig


class ModernBertFamily(TransformersFamily):
    model_type = "modernbert"
    class_prefix = "ModernBert"
    input_template = InputTemplate(uses_token_type_ids=False)
    fixed_config: ClassVar = {
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "norm_bias": False,
        "attention_bias": False,
        "mlp_bias": False,
        "classifier_bias": False,
        "decoder_bias": True,
        "tie_word_embeddings": True,
    }
    base_model_prefix = "model"
    base_model_modules = ("embeddings.", "layers.", "final_norm.")
    layer_prefix = "model.layers"
    layer_modules: ClassVar = {
        "attention_norm": ["attn_norm"],
        "qkv": ["attn.Wqkv"],
        "attention_output": ["attn.Wo"],
        "feed_forward_norm": ["mlp_norm"],
        "expand": ["mlp.Wi"],
        "contract": ["mlp.Wo"],
    }
    other_modules: ClassVar = {
        "encoder.tokens": "model.embeddings.tok_embeddings",
        "encoder.input_norm": "model.embeddings.norm",
        "encoder.output_norm": "model.final_norm",
        "mlm.transform": "head.dense",
        "mlm.norm": "head.norm",
        "mlm.bias": "decoder.bias",
        "neck.transform": "head.dense",
        "neck.norm": "head.norm",
    }
    # The two are tied, and a checkpoint may hold either.
    key_aliases: ClassVar = {"decoder.weight": "model.embeddings.tok_embeddings.weight"}

    def parse_config(self, hf_config: dict[str, Any], directory: Path, dropout: float) -> EncoderConfig:
        sizes = self.parse_sizes(hf_config)
        global_every = _parse_global_interval(hf_config)
        local_theta = _parse_rope_theta(
            hf_config, "sliding_attention", "local_rope_theta", ModernBertConfig.local_theta
        )
        global_theta = _parse_rope_theta(
            hf_config, "full_attention", "global_rope_theta", ModernBertConfig.global_theta
        )
        return ModernBertConfig(
            **sizes,
            dropout=dropout,
            norm_eps=hf_config.get("norm_eps", ModernBertConfig.norm_eps),
            window=hf_config.get("local_attention", 2 * ModernBertConfig.window) // 2,
            global_every=global_every,
            local_theta=local_theta or global_theta,
            global_theta=global_theta,
            pooling=hf_config.get("classifier_pooling", "cls"),
        )

    def format_config(self, config: EncoderConfig, special_token_ids: dict[str, int]) -> dict[str, Any]:
        return super().format_config(config, special_token_ids) | {
            "norm_eps": config.norm_eps,
            "local_attention": 2 * config.window,
            "global_attn_every_n_layers": config.global_every,
            "local_rope_theta": config.local_theta,
            "global_rope_theta": config.global_theta,
            "classifier_pooling": config.pooling,
            "embedding_dropout": config.dropout,
            "attention_dropout": config.dropout,
            "mlp_dropout": config.dropout,
            "classifier_dropout": config.dropout,
            "cls_token_id": special_token_ids["cls_token"],
            "bos_token_id": special_token_ids["cls_token"],
            "sep_token_id": special_token_ids["sep_token"],
            "eos_token_id": special_token_ids["sep_token"],
        }


def _parse_global_interval(hf_config: dict[str, Any]) -> int:
    layer_types = hf_config.get("layer_types")
    if not layer_types:
        return hf_config.get("global_attn_every_n_layers", ModernBertConfig.global_every)
    global_indices = [index for index, layer_type in enumerate(layer_types) if layer_type == "full_attention"]
    interval = global_indices[1] if len(global_indices) > 1 else len(layer_types)
    if global_indices != list(range(0, len(layer_types), interval)):
        raise UnsupportedModelError("global attention layers at even intervals from layer 0", f"{global_indices}")
    return interval


def _parse_rope_theta(hf_config: dict[str, Any], layer_type: str, version_4_key: str, default: float) -> float:
    rope_parameters = (hf_config.get("rope_parameters") or {}).get(layer_type) or {}
    if hf_config.get("rope_scaling") or rope_parameters.get("rope_type", "default") != "default":
        raise UnsupportedModelError("RoPE that is not rescaled", f"{hf_config.get('rope_scaling') or rope_parameters}")
    return rope_parameters.get("rope_theta", hf_config.get(version_4_key, default))
