"""Loads the vocabulary of a model directory, and checks it against config.json without reading the weights."""

from pathlib import Path

from bertmill.data.vocab.tokenizer import import_tokenizer
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.hub.family import get_model_family, read_encoder_config
from bertmill.hub.model_files import PRETRAINED_KEY
from bertmill.runtime.errors import UserError


def load_model_vocabulary(directory: Path, key: str = PRETRAINED_KEY) -> Vocabulary:
    """Return the vocabulary of the model in `directory`. Raise a UserError if a token id has no embedding."""
    encoder_config = read_encoder_config(directory, dropout=0, key=key)
    template = get_model_family(encoder_config).input_template
    vocabulary = Vocabulary(import_tokenizer(directory, template), template)
    # The reverse is valid: the embedding matrix is often padded.
    if len(vocabulary) > encoder_config.vocab_size:
        raise UserError(
            f"{key}: the tokenizer in {directory} has {len(vocabulary):,} tokens, but config.json has "
            f"vocab_size={encoder_config.vocab_size}. Restore the tokenizer files that the model was trained with."
        )
    return vocabulary
