"""Writes small RoBERTa, XLM-R and DistilBERT directories with transformers: random weights, and a tokenizer."""

import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from support.corpus_data import HAN_CHARACTERS
from support.hf_models import TOKENS

MODEL_TYPES = ["roberta", "xlm-roberta", "distilbert"]
MAX_LENGTH = 64
_ROBERTA_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


def build_hf_tokenizer(model_type):
    if model_type == "distilbert":
        return transformers.DistilBertTokenizer(vocab={token: token_id for token_id, token in enumerate(TOKENS)})
    if model_type == "roberta":
        merges = [("Ġ", letter) for letter in string.ascii_lowercase]
        tokens = [*_ROBERTA_SPECIAL_TOKENS, *sorted(ByteLevel.alphabet()), *map("".join, merges), "<mask>"]
        vocab = {token: token_id for token_id, token in enumerate(tokens)}
        return transformers.RobertaTokenizer(vocab=vocab, merges=merges)
    characters = dict.fromkeys(f"▁{string.ascii_letters}{string.digits}.,?。{HAN_CHARACTERS}")
    pieces = [*characters, *(f"▁{letter}" for letter in string.ascii_lowercase)]
    vocab = [(token, 0.0) for token in _ROBERTA_SPECIAL_TOKENS] + [(piece, -1.0) for piece in pieces]
    return transformers.XLMRobertaTokenizer(vocab=[*vocab, ("<mask>", 0.0)])


def save_hf_model(directory, model_type, head_type="MaskedLM", **options):
    """Save a model whose config.json has `options`, and return it in evaluation mode."""
    tokenizer = build_hf_tokenizer(model_type)
    if model_type == "distilbert":
        sizes = {"dim": 16, "n_heads": 2, "n_layers": 2, "hidden_dim": 24, "max_position_embeddings": MAX_LENGTH}
    else:
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 24}
        sizes |= {"max_position_embeddings": MAX_LENGTH + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **sizes | options)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head_type}").from_config(config)
    # With the initial biases and norms, a parameter under the wrong key would not change the logits.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model.eval()
