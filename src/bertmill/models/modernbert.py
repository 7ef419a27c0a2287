"""The ModernBERT encoder (Warner et al., 2024) on packed sequences.

It has pre-norm layers with rotary position embeddings (RoPE), GeGLU, and alternating global and sliding-window
attention. It has no biases and no token type embeddings.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm

from bertmill.models.attention import compute_self_attention
from bertmill.models.config import ModernBertConfig
from bertmill.models.encoder import EncoderOutput, TransformerEncoder, pool_hidden_states
from bertmill.models.ops import apply_dropout
from bertmill.models.packing import PackedBatch

# The norm of the component that all token embeddings share, relative to the mean norm of an embedding.
_SHARED_COMPONENT_NORM = 0.5
# The amount that the highest RoPE frequency adds to the attention logit of the chosen neighbor.
_NEIGHBOR_LOGIT = 3.0


class ModernBertLayer(nn.Module):
    """Self-attention with RoPE and a GeGLU feed-forward network, each pre-normalized and with a residual connection."""

    COMPILED_METHODS = ("project_qkv", "apply_output_and_feed_forward")
    STATIC_COMPILED_METHODS = ("forward",)

    def __init__(self, config: ModernBertConfig, layer_index: int) -> None:
        super().__init__()
        self.head_count = config.heads
        self.dropout = config.dropout
        self.window_size = config.get_window_size(layer_index)
        self.rope_theta = config.local_theta if self.window_size else config.global_theta
        # The first layer's input has just been normalized.
        self.attention_norm = _build_norm(config) if layer_index else nn.Identity()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=False)
        self.attention_output = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.feed_forward_norm = _build_norm(config)
        self.expand = nn.Linear(config.hidden_size, 2 * config.feed_forward_size, bias=False)
        self.contract = nn.Linear(config.feed_forward_size, config.hidden_size, bias=False)

    def forward(
        self, hidden_states: Tensor, batch: PackedBatch, rotary_cos_sin: tuple[Tensor, Tensor], is_last_layer: bool
    ) -> Tensor:
        qkv = self.project_qkv(hidden_states, *rotary_cos_sin)
        dropout = self.dropout if self.training else 0.0
        context = compute_self_attention(qkv, batch, dropout, self.window_size, is_last_layer)
        if is_last_layer:
            hidden_states = hidden_states.index_select(0, batch.query_indices)
        return self.apply_output_and_feed_forward(hidden_states, context)

    def project_qkv(self, hidden_states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Return [tokens, 3, heads, head_size]: the rotated query and key, and the value."""
        projections = self.qkv(self.attention_norm(hidden_states)).unflatten(1, (3, self.head_count, -1))
        query_and_key, value = projections.split([2, 1], dim=1)
        return torch.cat([_apply_rotary_embeddings(query_and_key, cos, sin), value], dim=1)

    def apply_output_and_feed_forward(self, hidden_states: Tensor, context: Tensor) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        hidden_states = hidden_states + apply_dropout(self.attention_output(context), dropout)
        activations, gate = self.expand(self.feed_forward_norm(hidden_states)).chunk(2, dim=1)
        return hidden_states + self.contract(apply_dropout(gelu(activations) * gate, dropout))


class ModernBertEncoder(TransformerEncoder):
    STATIC_COMPILED_METHODS = ("embed_tokens",)

    def __init__(self, config: ModernBertConfig, with_pooled_output: bool) -> None:
        super().__init__(config, with_pooled_output)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.input_norm = _build_norm(config)
        layers = (ModernBertLayer(config, layer_index) for layer_index in range(config.layers))
        self.layers = cast(Sequence[ModernBertLayer], nn.ModuleList(layers))
        self.output_norm = _build_norm(config)
        self.pools_all_tokens = with_pooled_output and not config.uses_cls_pooling

    def get_input_embeddings(self) -> nn.Embedding:
        return self.tokens

    def set_rope_theta(self, rope_theta: float) -> None:
        """Change the RoPE base of the global attention layers, as for context extension."""
        self.config = replace(self.config, global_theta=rope_theta)
        for layer in self.layers:
            if not layer.window_size:
                layer.rope_theta = rope_theta

    def embed_tokens(self, input_ids: Tensor) -> Tensor:
        return apply_dropout(self.input_norm(self.tokens(input_ids)).to(self.residual_dtype), self.dropout_probability)

    def forward(self, batch: PackedBatch) -> EncoderOutput:
        hidden_states = self.embed_tokens(batch.input_ids)
        rope_thetas = {layer.rope_theta for layer in self.layers}
        rotary_embeddings = {theta: self._compute_rotary_embeddings(batch.positions, theta) for theta in rope_thetas}
        for layer in self.layers:
            run = partial(
                layer,
                batch=batch,
                rotary_cos_sin=rotary_embeddings[layer.rope_theta],
                is_last_layer=layer is self.layers[-1] and not self.pools_all_tokens,
            )
            hidden_states = self.run_layer(run, hidden_states)
        hidden_states = self.output_norm(hidden_states)
        if self.pools_all_tokens:
            means = pool_hidden_states(hidden_states, batch, "mean")
            return EncoderOutput(hidden_states.index_select(0, batch.query_indices[batch.output_indices]), means)
        pooled_output = hidden_states.index_select(0, batch.cls_indices) if self.with_pooled_output else None
        return EncoderOutput(hidden_states.index_select(0, batch.output_indices), pooled_output)

    @torch.no_grad()
    def init_weights(self) -> None:
        super().init_weights()
        # This scaling keeps the variance of the residual stream independent of the number of layers.
        for layer in self.layers:
            for projection in (layer.attention_output, layer.contract):
                projection.weight.div_(math.sqrt(2 * len(self.layers)))

    @torch.no_grad()
    def init_local_attention(self, embedding_std: float) -> None:
        """Give all embeddings a shared component. Queries and keys read it, so only RoPE distinguishes the tokens."""
        hidden_size = self.config.hidden_size
        embeddings = self.tokens.weight
        direction = embeddings.new_ones(hidden_size) * hidden_size**-0.5
        # The signs alternate, because LayerNorm would remove a constant.
        direction[1::2] *= -1
        shared_norm = _SHARED_COMPONENT_NORM * embeddings.norm(dim=1).mean()
        embeddings += (shared_norm - embeddings @ direction)[:, None] * direction
        # The dot product of this vector with a normalized hidden state is about 1.
        readout = direction / (layer_norm(embeddings, embeddings.shape[1:]) @ direction).mean()
        for head in self.amplify_local_attention_heads():
            frequencies = self._compute_rotary_frequencies(head.layer.rope_theta, embeddings.device)
            # High frequencies distinguish adjacent positions, and low frequencies keep the attention local.
            amplitudes = (_NEIGHBOR_LOGIT * math.sqrt(self.config.head_size) * frequencies.sqrt()).sqrt().repeat(2)
            for weight, offset in ((head.query_weight, head.offset), (head.key_weight, 0)):
                angles = offset * frequencies
                weight += torch.outer(amplitudes * torch.cat([angles.cos(), angles.sin()]), readout)

    def _compute_rotary_frequencies(self, rope_theta: float, device: torch.device) -> Tensor:
        head_size = self.config.head_size
        return 1 / rope_theta ** (torch.arange(0, head_size, 2, device=device) / head_size)

    def _compute_rotary_embeddings(self, position_ids: Tensor, rope_theta: float) -> tuple[Tensor, Tensor]:
        """Return the cosines and the signed sines, each [tokens, 1, 1, head_size]."""
        angles = position_ids[:, None, None, None] * self._compute_rotary_frequencies(rope_theta, position_ids.device)
        cos = angles.cos()
        sin = angles.sin()
        return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def _apply_rotary_embeddings(projection: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate the pairs that the two halves of each head form. The roll and the signed `sin` implement rotate_half."""
    swapped_halves = projection.roll(projection.shape[-1] // 2, -1)
    return torch.addcmul(projection * cos, swapped_halves, sin).to(projection.dtype)


def _build_norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.norm_eps, bias=False)
