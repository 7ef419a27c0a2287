"""A complete third-party encoder: each token is mixed with its predecessor through one dense layer."""

import torch
from torch import nn

from bertmill.config.registry import EncoderSpec
from bertmill.models.encoder import Encoder, EncoderOutput, pool_hidden_states

SPEC = EncoderSpec(f"{__name__}:BigramEncoder")


class BigramEncoder(Encoder):
    def __init__(self, config, with_pooled_output):
        super().__init__(config, with_pooled_output)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.mixer = nn.Linear(2 * config.hidden_size, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size)

    def get_input_embeddings(self):
        return self.tokens

    def forward(self, batch):
        embeddings = self.tokens(batch.input_ids)
        previous_embeddings = embeddings.roll(1, 0) * (batch.positions > 0)[:, None]
        hidden_states = self.norm(self.mixer(torch.cat([embeddings, previous_embeddings], dim=1))).tanh()
        pooled_output = pool_hidden_states(hidden_states, batch, "mean")
        return EncoderOutput(hidden_states[batch.query_indices[batch.output_indices]], pooled_output)
