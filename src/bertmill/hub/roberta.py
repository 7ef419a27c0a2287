"""The transformers format of RoBERTa (Liu et al., 2019) and of XLM-R (Conneau et al., 2020)."""

from pathlib import Path
from typing import Any, ClassVar

from bertmill.data.vocab.template import ROBERTA_TEMPLATE
from bertmill.hub.bert import BertFamily
from bertmill.hub.family import UnsupportedModelError
from bertmill.models.config import EncoderConfig, RobertaConfig, XLMRobertaConfig

# The values that transformers assumes where config.json lacks the key.
_DEFAULT_PAD_TOKEN_ID = 1
_DEFAULT_TOKEN_TYPE_COUNT = 2


class RobertaFamily(BertFamily):
    model_type = "roberta"
    class_prefix = "Roberta"
    config_class: ClassVar[type[RobertaConfig]] = RobertaConfig
    input_template = ROBERTA_TEMPLATE
    fixed_config: ClassVar = {key: value for key, value in BertFamily.fixed_config.items() if key != "type_vocab_size"}
    base_model_prefix = "roberta"
    layer_prefix = "roberta.encoder.layer"
    other_modules: ClassVar = {
        "encoder.embeddings.tokens": "roberta.embeddings.word_embeddings",
        "encoder.embeddings.segments": "roberta.embeddings.token_type_embeddings",
        "encoder.embeddings.positions": "roberta.embeddings.position_embeddings.weight",
        "encoder.embeddings.norm": "roberta.embeddings.LayerNorm",
        # The sequence classification head has this layer of its own, and ignores the untrained `roberta.pooler`.
        "encoder.pooler": "classifier.dense",
        "mlm.transform": "lm_head.dense",
        "mlm.norm": "lm_head.layer_norm",
        "mlm.bias": "lm_head.bias",
    }
    # Each pair is tied, and a checkpoint may hold either.
    key_aliases: ClassVar = {
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }
    task_head_modules: ClassVar = BertFamily.task_head_modules | {"SequenceClassification": "classifier.out_proj"}

    def parse_config(self, hf_config: dict[str, Any], directory: Path, dropout: float) -> EncoderConfig:
        sizes = self.parse_sizes(hf_config)
        pad_token_id = hf_config.get("pad_token_id", _DEFAULT_PAD_TOKEN_ID)
        if type(pad_token_id) is not int or not 0 <= pad_token_id < sizes["max_positions"] - 1:
            raise UnsupportedModelError(f"a pad_token_id from 0 to {sizes['max_positions'] - 2}", repr(pad_token_id))
        token_type_count = hf_config.get("type_vocab_size", _DEFAULT_TOKEN_TYPE_COUNT)
        if type(token_type_count) is not int or token_type_count < 1:
            raise UnsupportedModelError("a positive integer for type_vocab_size", repr(token_type_count))
        # Position ids start after pad_token_id, so 514 embeddings cover 512 tokens.
        position_offset = pad_token_id + 1
        sizes["max_positions"] -= position_offset
        return self.config_class(
            **sizes,
            norm_eps=hf_config.get("layer_norm_eps", RobertaConfig.norm_eps),
            dropout=dropout,
            position_offset=position_offset,
            token_type_count=token_type_count,
        )

    def format_config(self, config: EncoderConfig, special_token_ids: dict[str, int]) -> dict[str, Any]:
        assert isinstance(config, RobertaConfig)
        return super().format_config(config, special_token_ids) | {
            "max_position_embeddings": config.position_offset + config.max_positions,
            "type_vocab_size": config.token_type_count,
            "pad_token_id": config.position_offset - 1,
            "bos_token_id": special_token_ids["cls_token"],
            "eos_token_id": special_token_ids["sep_token"],
        }


class XLMRobertaFamily(RobertaFamily):
    model_type = "xlm-roberta"
    class_prefix = "XLMRoberta"
    config_class = XLMRobertaConfig
