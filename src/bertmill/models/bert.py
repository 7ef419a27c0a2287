"""The BERT encoder (Devlin et al., 2019) on packed sequences: post-norm layers with absolute position embeddings.

It also runs RoBERTa, XLM-R and DistilBERT, which differ in the options of `BertConfig`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu

from bertmill.models.attention import compute_self_attention
from bertmill.models.config import BertConfig
from bertmill.models.encoder import EncoderOutput, TransformerEncoder
from bertmill.models.init import INITIALIZER_RANGE, init_truncated_normal
from bertmill.models.ops import apply_dropout
from bertmill.models.packing import PackedBatch

# The amplitude of the position sinusoids, relative to the standard deviation of the token embeddings. At this value,
# neither dominates the other.
_POSITION_AMPLITUDE = 2.0
# The attention logit of the neighbor that a head initially attends to.
_NEIGHBOR_LOGIT = 8.0


class BertEmbeddings(nn.Module):
    """The sum of the word, token type and position embeddings, normalized."""

    STATIC_COMPILED_METHODS = ("forward",)

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        if config.token_type_count:
            self.segments = nn.Embedding(config.token_type_count, config.hidden_size)
        table = torch.zeros(config.position_offset + config.max_positions, config.hidden_size)
        self.positions: Tensor = nn.Parameter(table) if config.learned_positions else nn.Buffer(table)
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.config = config
        self.uses_token_type_ids = config.supports_sentence_pairs

    @torch.no_grad()
    def init_weights(self) -> None:
        if isinstance(self.positions, nn.Parameter):
            init_truncated_normal(self.positions)
        else:
            position_count, hidden_size = self.positions.shape
            sinusoids = _build_sinusoidal_embeddings(position_count, _compute_sinusoidal_frequencies(hidden_size))
            self.positions.copy_(_POSITION_AMPLITUDE * INITIALIZER_RANGE * sinusoids)
        init_truncated_normal(self.tokens.weight)
        if self.config.token_type_count:
            init_truncated_normal(self.segments.weight)

    def forward(self, batch: PackedBatch, dtype: torch.dtype) -> Tensor:
        config = self.config
        embeddings = self.tokens(batch.input_ids)
        if config.token_type_count:
            # In a model without sentence pairs every token has type 0, so one row is broadcast.
            token_types = batch.token_type_ids if self.uses_token_type_ids else batch.token_type_ids.new_zeros(1)
            embeddings = embeddings + self.segments(token_types)
        positions = batch.positions + config.position_offset if config.position_offset else batch.positions
        embeddings = embeddings + embedding(positions, self.positions)
        return apply_dropout(self.norm(embeddings).to(dtype), config.dropout if self.training else 0.0)


class BertLayer(nn.Module):
    """Self-attention and a feed-forward network, each followed by a residual connection and LayerNorm."""

    COMPILED_METHODS = ("apply_output_and_feed_forward",)
    STATIC_COMPILED_METHODS = ("forward",)

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.head_count = config.heads
        self.dropout = config.dropout
        self.has_attention_output_dropout = config.has_attention_output_dropout
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.attention_output = nn.Linear(config.hidden_size, config.hidden_size)
        self.attention_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        self.expand = nn.Linear(config.hidden_size, config.feed_forward_size)
        self.contract = nn.Linear(config.feed_forward_size, config.hidden_size)
        self.output_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)

    def forward(self, hidden_states: Tensor, batch: PackedBatch, is_last_layer: bool) -> Tensor:
        qkv = self.qkv(hidden_states).unflatten(1, (3, self.head_count, -1))
        context = compute_self_attention(qkv, batch, self.dropout if self.training else 0.0, 0, is_last_layer)
        if is_last_layer:
            hidden_states = hidden_states.index_select(0, batch.query_indices)
        return self.apply_output_and_feed_forward(hidden_states, context)

    def apply_output_and_feed_forward(self, hidden_states: Tensor, context: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        dtype = hidden_states.dtype
        attention_output = self.attention_output(context)
        if self.has_attention_output_dropout:
            attention_output = apply_dropout(attention_output, dropout)
        hidden_states = self.attention_norm(hidden_states + attention_output).to(dtype)
        feed_forward_output = apply_dropout(self.contract(gelu(self.expand(hidden_states))), dropout)
        return self.output_norm(hidden_states + feed_forward_output).to(dtype)


class BertEncoder(TransformerEncoder):
    config: BertConfig

    def __init__(self, config: BertConfig, with_pooled_output: bool) -> None:
        super().__init__(config, with_pooled_output)
        self.embeddings = BertEmbeddings(config)
        self.layers = cast(Sequence[BertLayer], nn.ModuleList(BertLayer(config) for _ in range(config.layers)))
        if with_pooled_output:
            self.pooler = nn.Linear(config.hidden_size, config.hidden_size)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings.tokens

    def forward(self, batch: PackedBatch) -> EncoderOutput:
        # The shape is [tokens, hidden_size], and [queries, hidden_size] after the last layer.
        hidden_states = self.embeddings(batch, self.residual_dtype)
        for layer in self.layers:
            run = partial(layer, batch=batch, is_last_layer=layer is self.layers[-1])
            hidden_states = self.run_layer(run, hidden_states)
        pooled_output = self._compute_pooled_output(hidden_states, batch)
        return EncoderOutput(hidden_states.index_select(0, batch.output_indices), pooled_output)

    def _compute_pooled_output(self, hidden_states: Tensor, batch: PackedBatch) -> Tensor | None:
        if self.pooler is None:
            return None
        cls_states = hidden_states.index_select(0, batch.cls_indices)
        if self.config.has_pooler_dropout:
            cls_states = apply_dropout(cls_states, self.dropout_probability)
        return getattr(torch, self.config.pooler_activation)(self.pooler(cls_states))

    @torch.no_grad()
    def init_local_attention(self, embedding_std: float) -> None:
        """Make each key read its position's sinusoids, and each query read them rotated to a neighbor's position."""
        amplitude = _POSITION_AMPLITUDE * embedding_std
        frequencies = self._reserve_position_dimensions(amplitude)
        size = 2 * len(frequencies)
        # This is the dot product of a position's sinusoids with themselves, after the embedding LayerNorm.
        variance = self.embeddings.tokens.weight.square().mean() + self.embeddings.positions.square().mean()
        self_similarity = len(frequencies) * amplitude**2 / variance
        gain = math.sqrt(_NEIGHBOR_LOGIT * math.sqrt(self.config.head_size) / self_similarity)
        for head in self.amplify_local_attention_heads():
            head.query_weight[:size, :size] = gain * _build_shift_matrix(frequencies, head.offset)
            head.key_weight[:size, :size] = gain * torch.eye(size)

    def _reserve_position_dimensions(self, amplitude: float) -> Tensor:
        """Leave only position sinusoids in the first head_size embedding dimensions, and return their frequencies."""
        config = self.config
        frequency_count = config.hidden_size // max(config.heads, 2) // 2
        self.embeddings.tokens.weight[:, : 2 * frequency_count] = 0
        self.embeddings.segments.weight.zero_()
        if config.learned_positions:
            # The wavelengths range from 2.5 to 250 tokens.
            frequencies = 2.5 * 100 ** -torch.linspace(0, 1, frequency_count)
        else:
            frequencies = _compute_sinusoidal_frequencies(config.hidden_size)
        sinusoids = _build_sinusoidal_embeddings(config.max_positions, frequencies)
        self.embeddings.positions.zero_()
        self.embeddings.positions[:, : 2 * len(frequencies)] = amplitude * sinusoids
        return frequencies[:frequency_count]


def _compute_sinusoidal_frequencies(hidden_size: int) -> Tensor:
    """Return the frequencies of Vaswani et al. (2017)."""
    return 10_000 ** -(torch.arange(0, hidden_size, 2) / hidden_size)


def _build_sinusoidal_embeddings(position_count: int, frequencies: Tensor) -> Tensor:
    """Return [position_count, 2 * frequencies], with the sine and cosine of each frequency interleaved."""
    angles = torch.arange(position_count)[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def _build_shift_matrix(frequencies: Tensor, offset: int) -> Tensor:
    """Return the rotation that maps the sinusoids of any position to those of that position plus `offset`."""
    sin = (frequencies * offset).sin()
    cos = (frequencies * offset).cos()
    return torch.block_diag(*torch.stack([cos, sin, -sin, cos], dim=-1).view(-1, 2, 2))
