"""Encoder configurations: everything that is needed to build an encoder, with one subclass for each architecture.

This module does not import torch, so sizes can be checked and estimated before any work starts.
"""

from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, ClassVar

from bertmill.config.registry import ENCODERS, NATIVE_MODEL_TYPE
from bertmill.config.schema import ModelConfig

# Maps each key of the stored `shape` object to its attribute. The object is also hashed into the directory name of a
# fine-tuning from random initialization, so write a new key only if it differs from the released behavior.
_STORED_KEYS = {
    "vocab_size": "vocab_size",
    "layers": "layers",
    "hidden_size": "hidden_size",
    "heads": "heads",
    "feed_forward_size": "feed_forward_size",
    "max_positions": "max_positions",
    "learned_positions": "learned_positions",
    "norm_eps": "norm_eps",
    "dropout": "dropout",
    "kind": "kind",
    "state_size": "state_size",
    "recurrent_gain": "recurrent_gain",
    "window": "window",
    "global_every": "global_every",
    "local_theta": "local_theta",
    "global_theta": "global_theta",
    "pooling": "pooling",
}
# Only a BertVariantConfig stores these, together with its "model_type".
_STORED_VARIANT_KEYS = {"position_offset": "position_offset", "token_type_count": "token_type_count"}


@dataclass(frozen=True)
class EncoderConfig:
    """The sizes of an encoder. Every architecture stores all the fields, and reads the ones that apply to it."""

    vocab_size: int
    layers: int  # num_hidden_layers
    hidden_size: int  # The size of the token embeddings and of the output hidden states.
    heads: int  # num_attention_heads
    feed_forward_size: int  # intermediate_size
    max_positions: int = 512  # max_position_embeddings
    learned_positions: bool = True
    norm_eps: float = 1e-12  # layer_norm_eps
    dropout: float = 0.0
    kind: str = field(kw_only=True)
    state_size: int = 512  # The hidden size of a recurrent layer, in each direction.
    recurrent_gain: float = 0.6  # The initial spectral radius of a recurrent matrix.
    window: int = 64  # The number of tokens on each side that a sliding-window layer attends to.
    global_every: int = 3  # global_attn_every_n_layers
    local_theta: float = 10_000.0  # The RoPE base (rope_theta) of sliding-window layers.
    global_theta: float = 160_000.0  # The RoPE base of global layers.
    pooling: str = "mean"  # classifier_pooling: "mean" or "cls".
    target: str | None = None  # The import path of the user's Encoder, from `model._target_`.
    params: dict[str, Any] = field(default_factory=dict, hash=False)  # The keyword arguments of that class.

    has_head_bias: ClassVar[bool] = True  # Whether the prediction head transform has biases.
    has_task_transform: ClassVar[bool] = False  # Whether a task head is preceded by that transform.

    @staticmethod
    def from_model_config(model: ModelConfig, vocab_size: int) -> "EncoderConfig":
        """Return an instance of the subclass that is registered for `model.kind`."""
        return _get_config_class(model.kind)(
            vocab_size=vocab_size,
            layers=model.layers,
            hidden_size=model.hidden_size,
            heads=model.heads,
            feed_forward_size=model.feed_forward_size,
            max_positions=model.max_positions,
            learned_positions=model.positions == "learned",
            dropout=model.dropout,
            kind=model.kind,
            state_size=model.state_size,
            recurrent_gain=model.recurrent_gain,
            window=model.window,
            global_every=model.global_every,
            target=model._target_,
            params=model.params,
        )

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "EncoderConfig":
        """Restore the output of `to_dict`, as an instance of the subclass that is registered for its kind."""
        arguments = {attribute: stored[key] for key, attribute in _STORED_KEYS.items()}
        arguments |= {"target": stored.get("_target_"), "params": stored.get("params", {})}
        if "model_type" in stored:
            arguments |= {attribute: stored[key] for key, attribute in _STORED_VARIANT_KEYS.items()}
            return _BERT_VARIANTS[stored["model_type"]](**arguments)
        return _get_config_class(stored["kind"])(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Return the `shape` object of a checkpoint manifest or of a baseline's config.json."""
        stored = {key: getattr(self, attribute) for key, attribute in _STORED_KEYS.items()}
        return stored | {"_target_": self.target, "params": self.params} if self.target else stored

    @property
    def model_type(self) -> str:
        """The key in MODEL_FAMILIES of the format that the model is exported in."""
        # transformers would load a subclass of a bundled encoder as that encoder, and compute something else.
        return NATIVE_MODEL_TYPE if self.target else ENCODERS[self.kind].model_type

    @property
    def supports_sentence_pairs(self) -> bool:
        """Whether the model has the token types and the head that next sentence prediction needs."""
        return ENCODERS[self.kind].supports_sentence_pairs

    @property
    def is_causal(self) -> bool:
        return ENCODERS[self.kind].is_causal

    @property
    def uses_cls_pooling(self) -> bool:
        """Whether the pooled output is computed from the hidden state of [CLS] alone."""
        return False

    @property
    def matmul_parameter_count(self) -> int:
        """The number of parameters in the weight matrices, apart from the embeddings."""
        return self.hidden_size**2

    @property
    def activations_per_token(self) -> int:
        """An estimate of the number of 16-bit values that one layer saves for each token for the backward pass."""
        return 24 * self.hidden_size

    @property
    def estimated_parameter_count(self) -> int:
        return self.hidden_size * self.vocab_size + self.matmul_parameter_count


def _get_config_class(kind: str) -> type[EncoderConfig]:
    return resolve_name(ENCODERS[kind].config)


@dataclass(frozen=True)
class TransformerConfig(EncoderConfig):
    feed_forward_matrix_count: ClassVar[int] = 2

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def matmul_parameter_count(self) -> int:
        attention_size = 4 * self.hidden_size
        feed_forward_size = self.feed_forward_matrix_count * self.feed_forward_size
        return self.layers * self.hidden_size * (attention_size + feed_forward_size)

    def get_window_size(self, layer_index: int) -> int:
        """Return the number of tokens on each side that the layer attends to, or 0 for global attention."""
        return 0


@dataclass(frozen=True)
class BertConfig(TransformerConfig):
    kind: str = field(default="bert", kw_only=True)
    position_offset: int = 0  # The unused rows at the start of the position embeddings, beyond `max_positions`.
    token_type_count: int = 2  # type_vocab_size

    pooler_activation: ClassVar[str] = "tanh"  # The name of a torch function.
    has_pooler_dropout: ClassVar[bool] = False  # Whether dropout precedes the pooler.
    has_attention_output_dropout: ClassVar[bool] = True

    @property
    def uses_cls_pooling(self) -> bool:
        return True


class BertVariantConfig(BertConfig):
    """A pretrained architecture that runs on the BERT encoder, with one token type or none, and without NSP."""

    supports_sentence_pairs = False

    def to_dict(self) -> dict[str, Any]:
        options = {key: getattr(self, attribute) for key, attribute in _STORED_VARIANT_KEYS.items()}
        return super().to_dict() | {"model_type": self.model_type} | options


class RobertaConfig(BertVariantConfig):
    model_type = "roberta"
    has_pooler_dropout = True


class XLMRobertaConfig(RobertaConfig):
    model_type = "xlm-roberta"


class DistilBertConfig(BertVariantConfig):
    model_type = "distilbert"
    pooler_activation = "relu"
    has_attention_output_dropout = False


_BERT_VARIANTS: dict[str, type[BertVariantConfig]] = {
    "roberta": RobertaConfig,
    "xlm-roberta": XLMRobertaConfig,
    "distilbert": DistilBertConfig,
}


@dataclass(frozen=True)
class ModernBertConfig(TransformerConfig):
    norm_eps: float = 1e-5
    kind: str = field(default="modernbert", kw_only=True)

    has_head_bias = False
    has_task_transform = True
    feed_forward_matrix_count = 3  # GeGLU has a gate matrix.

    @property
    def uses_cls_pooling(self) -> bool:
        return self.pooling == "cls"

    def get_window_size(self, layer_index: int) -> int:
        return self.window if layer_index % self.global_every else 0


@dataclass(frozen=True)
class RNNConfig(EncoderConfig):
    """A tanh RNN. A recurrent encoder is bidirectional unless its registry entry is causal."""

    kernel_name: ClassVar[str] = "rnn_tanh"  # The torch function that runs one layer.
    gate_count: ClassVar[int] = 1  # The number of matrices that this function expects stacked.

    @property
    def direction_count(self) -> int:
        return 1 if self.is_causal else 2

    @property
    def output_size(self) -> int:
        """The size of a layer's output, with the directions concatenated."""
        return self.direction_count * self.state_size

    @property
    def matmul_parameter_count(self) -> int:
        total_input_size = self.hidden_size + (self.layers - 1) * self.output_size + self.layers * self.state_size
        return self.output_size * (self.gate_count * total_input_size + self.hidden_size)

    @property
    def activations_per_token(self) -> int:
        return 12 * self.gate_count * self.output_size


class GRUConfig(RNNConfig):
    kernel_name = "gru"
    gate_count = 3


class LSTMConfig(RNNConfig):
    kernel_name = "lstm"
    gate_count = 4
