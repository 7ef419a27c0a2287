"""`bertmill evaluate` for a pretrained model: computes its validation metrics on a corpus or on held-out text."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bertmill.config.registry import MLM_OBJECTIVE
from bertmill.config.schema import Config
from bertmill.data.examples.dataset import PretrainingDataset
from bertmill.distributed.device import DeviceSetup
from bertmill.hub.family import read_objective_name
from bertmill.objectives.base import convert_objective
from bertmill.pretrain.embedding_extension import extend_embeddings
from bertmill.pretrain.model_builders import load_pretrained_model
from bertmill.pretrain.workload import PretrainingWorkload
from bertmill.runtime.errors import UserError

logger = logging.getLogger(__name__)

_NSP_HEADS = {"nsp", "pooler"}


def evaluate_pretrained_model(
    config: Config, model_directory: Path, build_dataset: Callable[[Config], PretrainingDataset]
) -> dict[str, float]:
    """Return the validation metrics of the model in `model_directory`, and the counts that they are based on."""
    device_setup = DeviceSetup.from_config(config.train)
    config = _replace_objective(config, read_objective_name(model_directory) or config.objective.name)
    model, missing_heads = load_pretrained_model(config, model_directory)
    if required_heads := missing_heads - _NSP_HEADS:
        raise UserError(
            f"model.pretrained cannot be evaluated without its {min(required_heads).upper()} head. "
            "Set it to a model that has one."
        )
    if missing_heads:
        # The model was not trained on sentence pairs, which would worsen its metrics.
        config = _replace_objective(config, MLM_OBJECTIVE)
        model = convert_objective(model, MLM_OBJECTIVE)
    if config.corpus.is_configured:
        dataset = build_dataset(config)
    else:
        config = _limit_length(config, model.encoder.config.max_positions)
        # The data of a config that takes no step has no training split.
        directories = build_dataset(replace(config, train=replace(config.train, steps=0))).directories
        dataset = PretrainingDataset(directories, config)
    if config.vocab.extend:
        model = extend_embeddings(model, model_directory, dataset.vocabulary)
    metrics = PretrainingWorkload(model.to(device_setup.device).eval(), dataset, device_setup).evaluate()
    if not config.corpus.is_configured:
        # This baseline needs the token frequencies of a training split.
        metrics.pop("unigram_loss", None)
    stream, example_indices = dataset.get_validation_batch()
    counts = stream.count_targets(example_indices)
    return {
        **{f"val/{name}": value for name, value in metrics.items()},
        "tokens": counts.tokens,
        f"{config.objective.metric_prefix}_targets": counts.token_targets,
        "nsp_targets": counts.nsp_targets,
    }


def _limit_length(config: Config, max_positions: int) -> Config:
    """Return `config` with a single sequence length, which is at most `max_positions`."""
    seq_len = config.examples.seq_len
    if seq_len > max_positions:
        logger.info(f"evaluate: using examples.seq_len={max_positions}, which is the model's maximum.")
        seq_len = max_positions
    examples = replace(config.examples, seq_len=seq_len, long_share=0)
    return replace(config, examples=examples, phases=[])


def _replace_objective(config: Config, name: str) -> Config:
    return replace(config, objective=replace(config.objective, name=name))
