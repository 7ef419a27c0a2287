"""A bag-of-words encoder: the baseline that every other encoder should beat."""

import torch
from torch import nn

from bertmill.models.config import EncoderConfig
from bertmill.models.encoder import Encoder, EncoderOutput, pool_hidden_states
from bertmill.models.ops import apply_dropout
from bertmill.models.packing import PackedBatch


class BagOfWordsEncoder(Encoder):
    """The pooled output is a dense layer over the mean embedding. A hidden state adds the token's embedding to it."""

    def __init__(self, config: EncoderConfig, with_pooled_output: bool) -> None:
        super().__init__(config, with_pooled_output)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.tokens

    def forward(self, batch: PackedBatch) -> EncoderOutput:
        # The embeddings are initialized small, and no LayerNorm follows to rescale them.
        embeddings = self.tokens(batch.input_ids) * self.config.hidden_size**0.5
        embeddings = apply_dropout(embeddings, self.dropout_probability)
        pooled_output = self.dense(pool_hidden_states(embeddings, batch, "mean")).tanh()
        token_indices = batch.query_indices[batch.output_indices]
        example_indices = torch.cumsum(batch.positions == 0, 0)[token_indices] - 1
        hidden_states = embeddings[token_indices] + pooled_output[example_indices]
        return EncoderOutput(hidden_states, pooled_output)

    def estimate_flops(self, batch: PackedBatch) -> float:
        return 2.0 * len(batch.cls_indices) * self.config.matmul_parameter_count
