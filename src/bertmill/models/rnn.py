"""Recurrent encoders, causal or bidirectional, on torch's fused kernels. h' and c' are the previous states.

rnn:   h = tanh(W h' + U x + b)
gru:   r, z = σ(W h' + U x + b);  h = z h' + (1 - z) tanh(r W h' + U x + b)
lstm:  i, f, g, o = W h' + U x + b;  c = σ(f) c' + σ(i) tanh(g);  h = σ(o) tanh(c)
"""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from bertmill.models.config import RNNConfig
from bertmill.models.encoder import Encoder, EncoderOutput, pool_hidden_states
from bertmill.models.ops import apply_dropout
from bertmill.models.packing import PackedBatch

# Flattening the weights for cuDNN, as nn.LSTM does, would move them out of ZeRO's flat buffers.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")

# A smaller time chunk is not worth a separate kernel call.
_MIN_CHUNK_STEPS = 8
_MIN_CHUNK_EXAMPLES = 4
# A time chunk ends when less than this fraction of its examples is unfinished.
_MIN_ACTIVE_FRACTION = 0.75

_FORGET_GATE_BIAS = 1.0
_MAX_EXTRA_FORGET_GATE_BIAS = 4.0


class TimeMajorLayout:
    """Converts packed sequences to and from the time-major padded tensors that recurrent kernels take.

    A PackedSequence would disable torch's fused CPU kernel. Time is therefore divided into a few chunks, each a padded
    batch of the examples that extend into it. Padding only follows the end of an example, where it has no effect.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        ends = np.cumsum(lengths)
        starts = ends - lengths
        order = np.argsort(-lengths, kind="stable")
        sorted_lengths = lengths[order]
        self.time_chunks: list[tuple[int, int]] = []  # The number of steps and of examples in each chunk.
        chunk_token_indices = []
        chunk_masks = []
        first_step = 0
        while example_count := int((sorted_lengths > first_step).sum()):
            end_step = sorted_lengths[0]
            # On a GPU the time depends on the number of steps and not on the batch size, so one chunk is fastest.
            if device.type == "cpu" and example_count > _MIN_CHUNK_EXAMPLES:
                threshold_length = sorted_lengths[int(_MIN_ACTIVE_FRACTION * example_count)]
                end_step = min(max(threshold_length, first_step + _MIN_CHUNK_STEPS), end_step)
            steps = np.arange(first_step, end_step)[:, None]
            example_indices = order[:example_count]
            positions = np.minimum(steps, lengths[example_indices] - 1)
            chunk_token_indices.append((starts[example_indices] + positions).ravel())
            chunk_masks.append((steps < lengths[example_indices]).ravel())
            self.time_chunks.append((len(steps), example_count))
            first_step = end_step
        token_indices = np.concatenate(chunk_token_indices)
        unpadded_indices = np.flatnonzero(np.concatenate(chunk_masks))
        padded_indices = unpadded_indices[np.argsort(token_indices[unpadded_indices])]
        reversed_indices = np.repeat(starts + ends - 1, lengths) - np.arange(ends[-1])
        self._token_indices = torch.from_numpy(token_indices).to(device)
        self._padded_indices = torch.from_numpy(padded_indices).to(device)
        self._reversed_indices = torch.from_numpy(reversed_indices).to(device)
        self.last_token_indices = torch.from_numpy(ends - 1).to(device)

    def pad_sequences(self, packed: Tensor) -> list[Tensor]:
        """Return one [steps, examples, features] tensor for each time chunk of `packed` [tokens, features]."""
        sizes = [step_count * example_count for step_count, example_count in self.time_chunks]
        chunks = packed.index_select(0, self._token_indices).split(sizes)
        return [chunk.unflatten(0, shape) for chunk, shape in zip(chunks, self.time_chunks, strict=True)]

    def unpad_sequences(self, chunks: list[Tensor]) -> Tensor:
        return torch.cat([chunk.flatten(0, 1) for chunk in chunks]).index_select(0, self._padded_indices)

    def reverse_sequences(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, self._reversed_indices)


class RNNLayer(nn.Module):
    """One recurrent layer in one direction."""

    def __init__(self, config: RNNConfig, input_size: int) -> None:
        super().__init__()
        self.kernel = getattr(torch, config.kernel_name)
        self.is_lstm = self.kernel is torch.lstm
        self.state_size = config.state_size
        self.recurrent_gain = config.recurrent_gain
        gate_size = config.gate_count * config.state_size
        self.from_input = nn.Parameter(torch.zeros(gate_size, input_size))  # U, or weight_ih
        self.from_state = nn.Parameter(torch.zeros(gate_size, config.state_size))  # W, or weight_hh
        self.bias = nn.Parameter(torch.zeros(gate_size))

    @torch.no_grad()
    def init_weights(self) -> None:
        """Initialize W with a spectral radius near `recurrent_gain`, and open the forget gates of an LSTM."""
        # The gates of an LSTM initially halve the signal.
        input_gain = 2 if self.is_lstm else 1
        self.from_input.normal_(std=input_gain * self.from_input.shape[1] ** -0.5)
        self.from_state.normal_(std=self.recurrent_gain * self.state_size**-0.5)
        if self.is_lstm:
            # A few units get a forget bias that retains hundreds of tokens. Their input and output gates start nearly
            # closed; otherwise they would dominate the recent tokens, and the model would stay at the unigram loss.
            input_gate_bias, forget_gate_bias, _, output_gate_bias = self.bias.chunk(4)
            extra_bias = _MAX_EXTRA_FORGET_GATE_BIAS * torch.linspace(0, 1, self.state_size) ** 8
            forget_gate_bias.copy_(_FORGET_GATE_BIAS + extra_bias)
            input_gate_bias.copy_(-extra_bias)
            output_gate_bias.copy_(-extra_bias)

    def forward(self, inputs: Tensor, layout: TimeMajorLayout) -> Tensor:
        """Map `inputs` [tokens, input_size] to hidden states [tokens, state_size]."""
        weights = [self.from_input, self.from_state, self.bias, torch.zeros_like(self.bias)]
        # The options are has_biases, num_layers, dropout, train, bidirectional and batch_first.
        options = (True, 1, 0.0, torch.is_grad_enabled(), False, False)
        zeros = inputs.new_zeros(1, layout.time_chunks[0][1], self.state_size)
        states = [zeros, zeros] if self.is_lstm else [zeros]
        outputs = []
        for chunk in layout.pad_sequences(inputs):
            states = [state[:, : chunk.shape[1]].contiguous() for state in states]
            output, *states = self.kernel(chunk, states if self.is_lstm else states[0], weights, *options)
            outputs.append(output)
        return layout.unpad_sequences(outputs)


class RNNEncoder(Encoder):
    """The pooled output is the last hidden state if the encoder is causal, and is max-pooled if it is bidirectional."""

    def __init__(self, config: RNNConfig, with_pooled_output: bool) -> None:
        super().__init__(config, with_pooled_output)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.segments = nn.Embedding(2, config.hidden_size)
        self.input_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        layers = nn.ModuleList()
        for layer_index in range(config.layers):
            input_size = config.output_size if layer_index else config.hidden_size
            layers.append(nn.ModuleList(RNNLayer(config, input_size) for _ in range(config.direction_count)))
        self.layers = cast(Sequence[Sequence[RNNLayer]], layers)
        # The LM head is tied to the token embeddings, so the output must have their size.
        self.projection = nn.Linear(config.output_size, config.hidden_size)
        self.output_norm = nn.LayerNorm(config.hidden_size, config.norm_eps)
        if with_pooled_output and not config.is_causal:
            self.pooler = nn.Linear(config.output_size, config.hidden_size)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.tokens

    @torch.no_grad()
    def init_weights(self) -> None:
        super().init_weights()
        # A token type embedding is the same at every step, so it would accumulate in the cell states.
        self.segments.weight.zero_()

    def forward(self, batch: PackedBatch) -> EncoderOutput:
        layout = TimeMajorLayout(batch.layout.lengths, batch.input_ids.device)
        dropout = self.dropout_probability
        hidden_states = self.input_norm(self.tokens(batch.input_ids) + self.segments(batch.token_type_ids))
        # Rounding errors accumulate along a sequence, and the kernels' support for 16-bit types is inconsistent.
        with torch.autocast(hidden_states.device.type, enabled=False):
            for directions in self.layers:
                inputs = apply_dropout(hidden_states.float(), dropout)
                hidden_states = self.run_layer(partial(_run_directions, directions, layout), inputs)
        token_indices = batch.query_indices[batch.output_indices]
        example_count = len(batch.cls_indices)
        selected_indices = torch.cat([token_indices, layout.last_token_indices[:example_count]])
        selected_states = apply_dropout(hidden_states.index_select(0, selected_indices), dropout)
        projected_states = self.output_norm(self.projection(selected_states))
        outputs, last_states = projected_states.split([len(token_indices), example_count])
        if self.pooler:
            maxima = pool_hidden_states(hidden_states, batch, "max")
            return EncoderOutput(outputs, self.pooler(maxima).tanh())
        return EncoderOutput(outputs, last_states if self.config.is_causal else None)


def _run_directions(directions: Sequence[RNNLayer], layout: TimeMajorLayout, inputs: Tensor) -> Tensor:
    """Run one layer. The backward direction reads each sequence reversed within its length, so padding stays last."""
    forward_states = directions[0](inputs, layout)
    if len(directions) == 1:
        return forward_states
    backward_states = layout.reverse_sequences(directions[1](layout.reverse_sequences(inputs), layout))
    return torch.cat([forward_states, backward_states], dim=1)
