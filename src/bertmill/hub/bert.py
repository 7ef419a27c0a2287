"""The transformers format of BERT."""

from pathlib import Path
from typing import Any, ClassVar

from bertmill.hub.family import TransformersFamily
from bertmill.models.config import BertConfig, EncoderConfig


class BertFamily(TransformersFamily):
    model_type = "bert"
    class_prefix = "Bert"
    fixed_config: ClassVar = {
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "type_vocab_size": 2,
        "tie_word_embeddings": True,
        "is_decoder": False,
    }
    base_model_prefix = "bert"
    base_model_modules = ("embeddings.", "encoder.", "pooler.")
    layer_prefix = "bert.encoder.layer"
    layer_modules: ClassVar = {
        "qkv": ["attention.self.query", "attention.self.key", "attention.self.value"],
        "attention_output": ["attention.output.dense"],
        "attention_norm": ["attention.output.LayerNorm"],
        "expand": ["intermediate.dense"],
        "contract": ["output.dense"],
        "output_norm": ["output.LayerNorm"],
    }
    other_modules: ClassVar = {
        "encoder.embeddings.tokens": "bert.embeddings.word_embeddings",
        "encoder.embeddings.segments": "bert.embeddings.token_type_embeddings",
        "encoder.embeddings.positions": "bert.embeddings.position_embeddings.weight",
        "encoder.embeddings.norm": "bert.embeddings.LayerNorm",
        "encoder.pooler": "bert.pooler.dense",
        "mlm.transform": "cls.predictions.transform.dense",
        "mlm.norm": "cls.predictions.transform.LayerNorm",
        "mlm.bias": "cls.predictions.bias",
        "nsp": "cls.seq_relationship",
    }
    key_aliases: ClassVar = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
    task_head_modules: ClassVar = {"QuestionAnswering": "qa_outputs"}

    def parse_config(self, hf_config: dict[str, Any], directory: Path, dropout: float) -> EncoderConfig:
        norm_eps = hf_config.get("layer_norm_eps", BertConfig.norm_eps)
        return BertConfig(**self.parse_sizes(hf_config), norm_eps=norm_eps, dropout=dropout)

    def format_config(self, config: EncoderConfig, special_token_ids: dict[str, int]) -> dict[str, Any]:
        return super().format_config(config, special_token_ids) | {
            "layer_norm_eps": config.norm_eps,
            "hidden_dropout_prob": config.dropout,
            "attention_probs_dropout_prob": config.dropout,
        }
