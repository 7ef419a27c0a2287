"""What a pretrained encoder predicts without a task: masked tokens (fill-mask), next sentences and embeddings."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from bertmill.config.registry import MLM_NSP_OBJECTIVE, MLM_OBJECTIVE, OBJECTIVES
from bertmill.config.schema import ObjectiveConfig
from bertmill.data.examples.sentence_pairs import IS_NEXT
from bertmill.data.files.writers import Row
from bertmill.data.vocab.template import BERT_TEMPLATE
from bertmill.hub.family import read_encoder_config, read_objective_name
from bertmill.hub.serialization import load_pretrained
from bertmill.models.encoder import Encoder, TransformerEncoder, pool_hidden_states
from bertmill.models.init import skip_init
from bertmill.models.packing import PackedBatch
from bertmill.objectives.base import build_objective
from bertmill.objectives.language_modeling import MaskedLMWithNSPObjective
from bertmill.runtime.errors import UserError
from bertmill.tasks.base import Example, normalize_texts, softmax
from bertmill.tasks.columns import SENTENCE_COLUMNS, ColumnAliases, Columns
from bertmill.tasks.features import InputBuilder, InputFeatures, select_all_outputs

_TOP_K = 5


def compute_embeddings(encoder: Encoder, batch: PackedBatch) -> tuple[Tensor, Tensor]:
    """Return the hidden states and the sentence embeddings of `batch`, which must have every token as an output.

    A sentence embedding is the mean hidden state, or the pooled output of a baseline that computes one without a
    pooler. The pooled output that a head uses is ignored, because pretraining may not have trained it.
    """
    hidden_states, pooled_output = encoder(batch)
    if pooled_output is None or encoder.pooler or isinstance(encoder, TransformerEncoder):
        return hidden_states, pool_hidden_states(hidden_states, batch, "mean")
    return hidden_states, pooled_output


class EncoderPredictor(nn.Module):
    """Serves as both the model and its Predictor."""

    column_aliases: ClassVar[ColumnAliases] = ColumnAliases(SENTENCE_COLUMNS, ["label"])
    is_pooled: ClassVar[bool] = True
    objective_name: ClassVar[str] = MLM_OBJECTIVE  # The objective whose heads are loaded.
    required_heads: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, directory: Path, input_builder: InputBuilder) -> None:
        super().__init__()
        encoder_config = read_encoder_config(directory, dropout=0)
        with skip_init():
            self.model = build_objective(encoder_config, ObjectiveConfig(name=self.objective_name))
        if missing_heads := load_pretrained(self.model, directory) & self.required_heads:
            raise UserError(
                f"model.pretrained has no {min(missing_heads).upper()} head, which predict.mode={self.name} needs. "
                "Set predict.mode to another value."
            )
        self.can_use_static_shapes = self.model.can_use_static_shapes
        self.eval()

    @staticmethod
    def parse_example(example: Example, record: dict[str, Any], columns: Columns, counters: Counter[str]) -> Example:
        return normalize_texts(example, columns)

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]:
        texts = [example.text for example in examples]
        text_pairs = [example.text_pair for example in examples]
        return input_builder.encode_truncated(texts, text_pairs, counters, parse_special_tokens=True)


class FillMaskPredictor(EncoderPredictor):
    name: ClassVar[str] = "fill"
    is_pooled = False
    required_heads = frozenset(["mlm"])

    def __init__(self, directory: Path, input_builder: InputBuilder) -> None:
        super().__init__(directory, input_builder)
        # Rounding reorders the top token ids, so a CUDA graph could not be checked against eager mode.
        self.can_use_static_shapes = False
        self._tokens = input_builder.vocabulary.display_tokens
        # A causal model predicts each token at the position before it.
        is_causal = OBJECTIVES[read_objective_name(directory) or self.objective_name].is_causal
        self._output_offset = -1 if is_causal else 0

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]:
        """Split a long text into several windows instead of truncating it, so that every mask is filled."""
        vocabulary = input_builder.vocabulary
        capacity = input_builder.get_capacity(is_pair=False)
        # [MASK] is accepted for every model, beside the model's own mask token.
        mask_token = vocabulary.template.mask_token
        texts = [example.text.replace(BERT_TEMPLATE.mask_token, mask_token) for example in examples]
        encodings = input_builder.encode(texts, parse_special_tokens=True)
        all_features = []
        for example_index, encoding in enumerate(encodings):
            token_ids = encoding.ids
            counters["texts_without_a_mask"] += vocabulary.mask_token_id not in token_ids
            counters["texts_in_several_windows"] += len(token_ids) > capacity
            for start in range(0, max(len(token_ids), 1), capacity):
                features = input_builder.add_special_tokens(example_index, token_ids[start : start + capacity])
                mask_indices = np.flatnonzero(features.input_ids == vocabulary.mask_token_id)
                all_features.append(features._replace(output_indices=mask_indices + self._output_offset))
        return all_features

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return [masks, 2 * top_k]: the most probable token ids, followed by their probabilities."""
        logits = self.model.compute_logits(batch)[:, : len(self._tokens)]
        probabilities, token_ids = logits.float().softmax(1).topk(_TOP_K)
        return torch.cat([token_ids, probabilities], dim=1)

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        distributions = []
        for row in np.concatenate(outputs).tolist():
            candidates = zip(row[:_TOP_K], row[_TOP_K:], strict=True)
            distributions.append(
                {self._tokens[int(token_id)]: round(probability, 6) for token_id, probability in candidates}
            )
        best_tokens = [next(iter(distribution)) for distribution in distributions]
        return {"prediction": best_tokens, "probabilities": distributions}


class NextSentencePredictor(EncoderPredictor):
    name: ClassVar[str] = "pair"
    objective_name = MLM_NSP_OBJECTIVE
    required_heads = frozenset(["nsp", "pooler"])
    model: MaskedLMWithNSPObjective

    def forward(self, batch: PackedBatch) -> Tensor:
        return self.model.compute_nsp_logits(batch)

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        next_probability = float(softmax(outputs[0][0])[IS_NEXT])
        return {
            "prediction": "continues" if next_probability >= 0.5 else "random",
            "probability": round(max(next_probability, 1 - next_probability), 6),
        }


class EmbeddingPredictor(EncoderPredictor):
    name: ClassVar[str] = "vectors"

    def build_features(
        self, examples: Sequence[Example], input_builder: InputBuilder, counters: Counter[str]
    ) -> list[InputFeatures]:
        return [select_all_outputs(features) for features in super().build_features(examples, input_builder, counters)]

    def forward(self, batch: PackedBatch) -> Tensor:
        return compute_embeddings(self.model.encoder, batch)[1]

    def decode_outputs(self, example: Example, features: list[InputFeatures], outputs: list[np.ndarray]) -> Row:
        return {"vector": outputs[0][0]}


# Maps each value of predict.mode to its predictor.
PREDICTORS: dict[str, type[FillMaskPredictor | NextSentencePredictor | EmbeddingPredictor]] = {
    "fill": FillMaskPredictor,
    "pair": NextSentencePredictor,
    "vectors": EmbeddingPredictor,
}
