"""Gives a pretrained model an embedding for each token that `vocab.extend` added."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from bertmill.data.vocab.extension import list_pieces
from bertmill.data.vocab.vocabulary import Vocabulary
from bertmill.hub.vocabulary import load_model_vocabulary
from bertmill.models.heads import LMHead
from bertmill.models.init import skip_init
from bertmill.objectives.base import Objective, build_objective


@torch.no_grad()
def extend_embeddings(model: Objective, model_directory: Path, vocabulary: Vocabulary) -> Objective:
    """Return a copy of `model` for `vocabulary`, which extends that of `model_directory`.

    The embedding and the MLM bias of a new token are the means of those of its pieces.
    """
    base_vocabulary = load_model_vocabulary(model_directory)
    base_config = model.encoder.config
    # A padded embedding matrix has unused rows, which the new tokens take first.
    encoder_config = replace(base_config, vocab_size=max(base_config.vocab_size, len(vocabulary)))
    with skip_init():
        extended_model = build_objective(encoder_config, model.config)
    base_weights = model.state_dict()
    for name, tensor in extended_model.state_dict().items():
        tensor[tuple(map(slice, base_weights[name].shape))] = base_weights[name]

    pieces = list_pieces(base_vocabulary, vocabulary)
    for tensor in _list_token_tensors(extended_model):
        for token_id, piece_ids in enumerate(pieces, len(base_vocabulary)):
            tensor[token_id] = tensor[piece_ids].mean(0)
    return extended_model


def _list_token_tensors(model: Objective) -> list[Tensor]:
    """Return the parameters of `model` that have a row for each token id."""
    embeddings = [encoder.get_input_embeddings().weight for encoder in model.list_encoders()]
    return embeddings + [module.bias for module in model.modules() if isinstance(module, LMHead)]
