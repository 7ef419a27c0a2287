"""The transformers format of DistilBERT (Sanh et al., 2019): BERT without token types, under other names."""

from pathlib import Path
from typing import Any, ClassVar

from bertmill.data.vocab.template import DISTILBERT_TEMPLATE
from bertmill.hub.family import TransformersFamily
from bertmill.models.config import DistilBertConfig, EncoderConfig


class DistilBertFamily(TransformersFamily):
    model_type = "distilbert"
    class_prefix = "DistilBert"
    input_template = DISTILBERT_TEMPLATE
    fixed_config: ClassVar = {"activation": "gelu", "tie_word_embeddings": True}
    size_keys: ClassVar = TransformersFamily.size_keys | {
        "layers": "n_layers",
        "hidden_size": "dim",
        "heads": "n_heads",
        "feed_forward_size": "hidden_dim",
    }
    base_model_prefix = "distilbert"
    base_model_modules = ("embeddings.", "transformer.")
    layer_prefix = "distilbert.transformer.layer"
    layer_modules: ClassVar = {
        "qkv": ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
        "attention_output": ["attention.out_lin"],
        "attention_norm": ["sa_layer_norm"],
        "expand": ["ffn.lin1"],
        "contract": ["ffn.lin2"],
        "output_norm": ["output_layer_norm"],
    }
    other_modules: ClassVar = {
        "encoder.embeddings.tokens": "distilbert.embeddings.word_embeddings",
        "encoder.embeddings.positions": "distilbert.embeddings.position_embeddings.weight",
        "encoder.embeddings.norm": "distilbert.embeddings.LayerNorm",
        # In transformers, this layer belongs to the sequence classification head.
        "encoder.pooler": "pre_classifier",
        "mlm.transform": "vocab_transform",
        "mlm.norm": "vocab_layer_norm",
        "mlm.bias": "vocab_projector.bias",
    }
    # The two are tied, and a checkpoint may hold either.
    key_aliases: ClassVar = {"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"}
    task_head_modules: ClassVar = {"QuestionAnswering": "qa_outputs"}

    def parse_config(self, hf_config: dict[str, Any], directory: Path, dropout: float) -> EncoderConfig:
        return DistilBertConfig(
            **self.parse_sizes(hf_config),
            learned_positions=not hf_config.get("sinusoidal_pos_embds"),
            dropout=dropout,
            token_type_count=0,
        )

    def format_config(self, config: EncoderConfig, special_token_ids: dict[str, int]) -> dict[str, Any]:
        return super().format_config(config, special_token_ids) | {
            "sinusoidal_pos_embds": not config.learned_positions,
            **dict.fromkeys(("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"), config.dropout),
        }
