"""Classes for `model._target_` and `objective._target_` that have parameters."""

from torch import nn

from bertmill.models.bert import BertEncoder
from bertmill.objectives.language_modeling import MaskedLMObjective
from support import toy_objective
from support.toy_encoder import BigramEncoder


class ConvolutionEncoder(BigramEncoder):
    """It has a layer that only torch knows how to initialize."""

    def __init__(self, config, with_pooled_output, scale=1.0, groups=1):
        super().__init__(config, with_pooled_output)
        self.scale = scale
        self.convolution = nn.Conv1d(config.hidden_size, config.hidden_size, 1, groups=groups)

    def forward(self, batch):
        output = super().forward(batch)
        update = self.convolution(output.hidden_states[:, :, None])[:, :, 0]
        return output._replace(hidden_states=output.hidden_states + self.scale * update)


class DerivedBertEncoder(BertEncoder):
    pass


class DetectionObjective(toy_objective.DetectionObjective):
    collator_class = toy_objective.DetectionCollator

    def __init__(self, encoder_config, config, temperature=1.0):
        super().__init__(encoder_config, config)
        self.temperature = temperature

    def compute_logits(self, batch):
        return super().compute_logits(batch) / self.temperature


class ScaledMLMObjective(MaskedLMObjective):
    def __init__(self, encoder_config, config, scale):
        super().__init__(encoder_config, config)
        self.scale = scale

    def forward(self, batch):
        return {name: self.scale * loss for name, loss in super().forward(batch).items()}
