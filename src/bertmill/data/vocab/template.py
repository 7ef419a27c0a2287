"""The input template of a model family: its special tokens, its sequence layout and its token types."""

from dataclasses import dataclass, replace
from typing import cast

from tokenizers import Tokenizer, pre_tokenizers, processors


@dataclass(frozen=True)
class InputTemplate:
    """Lays out an input as `[CLS] A [SEP]` or `[CLS] A [SEP] B [SEP]`. The defaults are those of BERT."""

    pad_token: str = "[PAD]"
    unk_token: str = "[UNK]"
    cls_token: str = "[CLS]"
    sep_token: str = "[SEP]"
    mask_token: str = "[MASK]"
    uses_token_type_ids: bool = True
    pair_separator_count: int = 1  # The number of `sep_token`s between A and B.
    second_token_type_id: int = 1  # The token type of B and of the final `sep_token`.

    @property
    def special_tokens_map(self) -> dict[str, str]:
        """The special tokens under their keys in tokenizer_config.json, in the id order of a trained vocabulary."""
        return {
            "pad_token": self.pad_token,
            "unk_token": self.unk_token,
            "cls_token": self.cls_token,
            "sep_token": self.sep_token,
            "mask_token": self.mask_token,
        }

    @property
    def special_tokens(self) -> list[str]:
        return list(self.special_tokens_map.values())

    @property
    def model_input_names(self) -> list[str]:
        if self.uses_token_type_ids:
            return ["input_ids", "token_type_ids", "attention_mask"]
        return ["input_ids", "attention_mask"]

    @property
    def has_bert_tokens(self) -> bool:
        return self.special_tokens == BERT_TEMPLATE.special_tokens

    def count_special_tokens(self, is_pair: bool) -> int:
        """Return the number of tokens that the layout adds, as `num_special_tokens_to_add` does in transformers."""
        return 2 + self.pair_separator_count if is_pair else 2

    def build_post_processor(self, tokenizer: Tokenizer) -> processors.PostProcessor:
        """Return the post-processor that makes `tokenizer` produce this layout."""
        cls_entry = (self.cls_token, cast(int, tokenizer.token_to_id(self.cls_token)))
        sep_entry = (self.sep_token, cast(int, tokenizer.token_to_id(self.sep_token)))
        pre_tokenizer = tokenizer.pre_tokenizer
        if self.pair_separator_count == 2 and isinstance(pre_tokenizer, pre_tokenizers.ByteLevel):
            # This class also removes the leading space of a token from its character offsets.
            return processors.RobertaProcessing(sep_entry, cls_entry, add_prefix_space=pre_tokenizer.add_prefix_space)
        separators = " ".join([self.sep_token] * self.pair_separator_count)
        type_id = self.second_token_type_id
        return processors.TemplateProcessing(
            single=f"{self.cls_token} $A {self.sep_token}",
            pair=f"{self.cls_token} $A {separators} $B:{type_id} {self.sep_token}:{type_id}",
            special_tokens=[cls_entry, sep_entry],
        )


# The vocabularies that bertmill trains have this template.
BERT_TEMPLATE = InputTemplate()
DISTILBERT_TEMPLATE = InputTemplate(uses_token_type_ids=False)
# `<s> A </s></s> B </s>`, in RoBERTa and XLM-R.
ROBERTA_TEMPLATE = InputTemplate(
    pad_token="<pad>",
    unk_token="<unk>",
    cls_token="<s>",
    sep_token="</s>",
    mask_token="<mask>",
    uses_token_type_ids=False,
    pair_separator_count=2,
    second_token_type_id=0,
)
TEMPLATES = (BERT_TEMPLATE, ROBERTA_TEMPLATE)


def resolve_template(tokenizer: Tokenizer, family_template: InputTemplate = BERT_TEMPLATE) -> InputTemplate:
    """Return the template for `tokenizer` in a model whose family has `family_template`.

    Any family can have any vocabulary, so the special tokens and the layout are those that `tokenizer` has. Token types
    are used only if the family uses them too. Raise a ValueError if `tokenizer` lacks a special token.
    """
    missing_tokens = {
        template: [token for token in template.special_tokens if tokenizer.token_to_id(token) is None]
        for template in TEMPLATES
    }
    template = min(TEMPLATES, key=lambda template: len(missing_tokens[template]))
    if missing_tokens[template]:
        raise ValueError(f"it is missing {', '.join(missing_tokens[template])}.")
    return replace(template, uses_token_type_ids=template.uses_token_type_ids and family_template.uses_token_type_ids)
