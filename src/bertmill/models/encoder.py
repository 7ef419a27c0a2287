"""The Encoder interface, which is all that heads, objectives and tasks know about an architecture."""

import math
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import cycle
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertmill.config.plugins import import_target
from bertmill.config.registry import ENCODERS
from bertmill.models.config import EncoderConfig, TransformerConfig
from bertmill.models.init import init_module_weights
from bertmill.models.packing import PackedBatch

# With model.init=neighbours or vectors, each head of the first layers attends to one of these relative positions.
_LOCAL_ATTENTION_OFFSETS = (-1, 1, -2, 2)
_LOCAL_ATTENTION_LAYER_COUNT = 2
# This gain on the value and output projections makes their result comparable to the residual stream.
_LOCAL_ATTENTION_GAIN = 2.5
_GAIN_REFERENCE_HIDDEN_SIZE = 256  # The gain was tuned at this hidden size.


class EncoderOutput(NamedTuple):
    hidden_states: Tensor  # [outputs, hidden_size]: last_hidden_state, for the tokens in `batch.output_indices`.
    pooled_output: Tensor | None  # [examples, hidden_size]: pooler_output, if the encoder computes one.


class Encoder(nn.Module):
    """Maps a PackedBatch to an EncoderOutput. The output for an example does not depend on the other examples.

    A subclass is registered in `ENCODERS` or named by `model._target_`, and implements `forward` and
    `get_input_embeddings`. If `with_pooled_output` is true, it must return a pooled output.
    """

    supports_static_shapes = False  # Whether `forward` accepts a static batch, so that CUDA graphs can replay it.
    is_causal = False  # Whether no output of a `_target_` class depends on a later token. Others use `ENCODERS`.

    def __init__(self, config: EncoderConfig, with_pooled_output: bool) -> None:
        super().__init__()
        self.config = config
        self.with_pooled_output = with_pooled_output
        self.pooler: nn.Linear | None = None
        self.gradient_checkpointing = False
        self.residual_dtype = torch.float32  # The dtype of a transformer's hidden states between layers.

    @property
    def dropout_probability(self) -> float:
        return self.config.dropout if self.training else 0.0

    def get_input_embeddings(self) -> nn.Embedding:
        raise NotImplementedError

    def init_weights(self) -> None:
        """Apply the random initialization that the architecture was published with."""
        for child in self.children():
            init_module_weights(child)

    def init_local_attention(self, embedding_std: float) -> None:
        """Make the first layers attend to neighboring tokens, given the token embeddings' standard deviation.

        A randomly initialized transformer stays near the unigram loss until it has learned this. The default does
        nothing, because an encoder without attention has the bias by design or cannot have it.
        """

    def run_layer[Output](self, layer: Callable[..., Output], *inputs: Tensor) -> Output:
        """Call `layer` on `inputs`, with activation checkpointing if `gradient_checkpointing` is enabled."""
        if self.gradient_checkpointing and self.training:
            # Only the reentrant variant works with ZeRO-3, which frees a layer's weights after use.
            return checkpoint(layer, *inputs, use_reentrant=True)
        return layer(*inputs)

    def estimate_flops(self, batch: PackedBatch) -> float:
        """Return the matmul FLOPs of a forward pass over `batch`."""
        return 2.0 * len(batch.input_ids) * self.config.matmul_parameter_count


def build_encoder(config: EncoderConfig, with_pooled_output: bool) -> Encoder:
    """Return an instance of `config.target`, or else of the Encoder that is registered for `config.kind`."""
    if config.target:
        return build_target("model", config.target, config.params, config, with_pooled_output)
    return resolve_name(ENCODERS[config.kind].encoder)(config, with_pooled_output)


def build_target(section: str, target: str, params: dict[str, Any], *arguments: object) -> Any:
    """Return an instance of the `_target_` class of `section`, with torch's default initialization.

    `init_module_weights` knows only the layers of the bundled models, so `skip_init` would leave any other, such as a
    convolution, uninitialized.
    """
    with torch._C.DisableTorchFunction():
        # The class must not change the `params` that a checkpoint records.
        return import_target(section, target)(*arguments, **deepcopy(params))


def pool_hidden_states(hidden_states: Tensor, batch: PackedBatch, reduction: str) -> Tensor:
    """Reduce `hidden_states` [tokens, size] to one vector for each example. `reduction` is "mean" or "max"."""
    offsets = batch.layout.cu_seqlens[: len(batch.cls_indices) + 1]
    # The initial value is the mean of an empty filler sequence. Validating the offsets would synchronize with a GPU.
    initial_value = 0.0 if reduction == "mean" else None
    return torch.segment_reduce(hidden_states.float(), reduction, offsets=offsets, initial=initial_value, unsafe=True)


class AttentionHead(NamedTuple):
    layer: Any
    query_weight: Tensor  # [head_size, hidden_size]: a view of the layer's fused projection.
    key_weight: Tensor
    offset: int  # The relative position that the head should attend to.


class TransformerEncoder(Encoder):
    """The base of BERT and ModernBERT. The last layer computes only `batch.query_indices`, unless all are pooled."""

    config: TransformerConfig
    layers: Sequence[Any]
    pools_all_tokens = False
    supports_static_shapes = True

    def estimate_flops(self, batch: PackedBatch) -> float:
        assert batch.query_layout
        config = self.config
        lengths = batch.layout.lengths
        qkv_size = 3 * config.hidden_size**2
        multiplication_count = 0
        for layer_index in range(config.layers):
            computes_all_tokens = layer_index < config.layers - 1 or self.pools_all_tokens
            query_counts = lengths if computes_all_tokens else batch.query_layout.lengths
            window_size = config.get_window_size(layer_index)
            key_counts = lengths.clip(max=2 * window_size + 1) if window_size else lengths
            query_costs = (
                config.matmul_parameter_count // config.layers - qkv_size + 2 * config.hidden_size * key_counts
            )
            multiplication_count += int(lengths.sum()) * qkv_size + int(query_counts @ query_costs)
        return 2.0 * multiplication_count

    def amplify_local_attention_heads(self) -> Iterator[AttentionHead]:
        """Scale up the attention output of the first layers, and yield their heads for `init_local_attention`."""
        offsets = cycle(_LOCAL_ATTENTION_OFFSETS)
        gain = _LOCAL_ATTENTION_GAIN * math.sqrt(_GAIN_REFERENCE_HIDDEN_SIZE / self.config.hidden_size)
        for layer in list(self.layers)[:_LOCAL_ATTENTION_LAYER_COUNT]:
            query_weights, key_weights, value_weights = layer.qkv.weight.unflatten(0, (3, self.config.heads, -1))
            value_weights.mul_(gain)
            layer.attention_output.weight.mul_(gain)
            for query_weight, key_weight in zip(query_weights, key_weights, strict=True):
                yield AttentionHead(layer, query_weight, key_weight, next(offsets))
