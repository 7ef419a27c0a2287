"""`bertmill predict`: streams rows through a model in chunks, so that memory use is independent of the file size."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from bertmill.config.schema import Config, PredictConfig
from bertmill.data.files.chunking import chunk_by_size
from bertmill.data.files.writers import Row, write_json_lines, write_rows
from bertmill.distributed.device import DeviceSetup
from bertmill.finetune.inference import ForwardFunction, format_prediction, predict_examples
from bertmill.finetune.task_model import FinetunedModel, detect_task_class, load_input_builder
from bertmill.models.heads import TaskModel
from bertmill.predict.predictors import PREDICTORS, EncoderPredictor, FillMaskPredictor
from bertmill.runtime.errors import UserError
from bertmill.runtime.logs import Progress, format_counters
from bertmill.tasks.base import Example, Predictor, Task
from bertmill.tasks.features import InputBuilder
from bertmill.tasks.readers import describe_columns, open_table, read_examples
from bertmill.tasks.table import Table
from bertmill.training.graphed_inference import GraphedInference

logger = logging.getLogger(__name__)

_CHARACTER_CHUNK_SIZE = 200_000
# Added to the size of each row, so that a chunk of empty rows is also bounded.
_ROW_OVERHEAD_CHARACTERS = 20
# A smaller input does not amortize the capture of CUDA graphs.
_EAGER_CHUNK_COUNT = 32


def run_prediction(config: Config, model_directory: Path) -> Path | None:
    """Write the predictions to `predict.output` and return its path, or write them to stdout and return None."""
    predict_config = config.predict
    counters = Counter[str]()
    # All pretrained-encoder predictors parse their input in the same way.
    predictor_class = _resolve_task_class(predict_config, model_directory) or FillMaskPredictor
    examples = _read_input_examples(config, predictor_class, counters)
    rows = iter_predictions(config, model_directory, examples, counters)
    if predict_config.has_matrix_output:
        rows = _reject_skipped_rows(rows, counters)

    output_path = Path(predict_config.output) if predict_config.output else None
    if output_path:
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_rows(output_path, rows, overwrite=False)
    else:
        write_json_lines(sys.stdout, rows)

    # For a single text, the row count alone is not worth a log line.
    nonzero_counters = +counters
    if predict_config.input or len(nonzero_counters) > 1:
        logger.info(f"predict: {format_counters(counters)}")
    return output_path


def iter_predictions(
    config: Config, model_directory: Path, examples: Iterator[Example], counters: Counter[str]
) -> Iterator[Row]:
    """Yield one output row for each of `examples`, in order, and update `counters`."""
    first_example = next(examples)
    device_setup = DeviceSetup.for_inference(config.train)
    predictor, model, input_builder = _load_predictor(config, model_directory, first_example)
    model.to(device_setup.device)
    chunks = chunk_by_size(chain([first_example], examples), _CHARACTER_CHUNK_SIZE, _count_characters)
    forward: ForwardFunction = model
    with Progress("predicting", None, enabled=bool(config.predict.output)) as progress:
        for chunk_index, chunk in enumerate(chunks):
            if chunk_index == _EAGER_CHUNK_COUNT and device_setup.allows_graphs and model.can_use_static_shapes:
                forward = GraphedInference(model, predictor.is_pooled, device_setup)
            features = predictor.build_features(chunk, input_builder, counters)
            predictions = predict_examples(forward, predictor, chunk, features, device_setup)
            yield from map(format_prediction, chunk, predictions)
            counters["rows"] += len(chunk)
            progress.advance(len(chunk))


def _reject_skipped_rows(rows: Iterator[Row], counters: Counter[str]) -> Iterator[Row]:
    """Yield `rows`, and raise an error as soon as `counters` shows that the reader skipped an input row."""
    for row in rows:
        for counter_name in ("blank_rows", "repeated_headers"):
            if counters[counter_name]:
                raise UserError(
                    f"predict.input has {counter_name.replace('_', ' ')}, so the rows of the .npy matrix would not "
                    "align with the input rows. Remove them, or set predict.output to a .jsonl file, which records "
                    "each row number."
                )
        yield row


def _resolve_task_class(predict_config: PredictConfig, model_directory: Path) -> type[Task] | None:
    """Return the task of a fine-tuned model, or None for a pretrained encoder or an explicit `predict.mode`."""
    return detect_task_class(model_directory) if predict_config.mode == "auto" else None


def _load_predictor(
    config: Config, model_directory: Path, first_example: Example
) -> tuple[Predictor | Task, TaskModel | EncoderPredictor, InputBuilder]:
    if _resolve_task_class(config.predict, model_directory):
        finetuned_model = FinetunedModel.load(model_directory, config.task.max_length)
        finetuned_model.validate_pairing(first_example.text_pair is not None)
        return finetuned_model.task, finetuned_model.model, finetuned_model.input_builder

    input_builder = load_input_builder(model_directory, config.task.max_length)
    mode = _resolve_mode(config.predict, first_example, input_builder.vocabulary.template.mask_token)
    predictor = PREDICTORS[mode](model_directory, input_builder)
    # A pretrained-encoder predictor is also the model.
    return predictor, predictor, input_builder


def _read_input_examples(config: Config, predictor_class: Any, counters: Counter[str]) -> Iterator[Example]:
    """Return the rows of `predict.input`, or the single example in `predict.text` and `predict.text_pair`."""
    predict_config = config.predict
    task_config = replace(config.task, name=predictor_class.name)
    if predict_config.input:
        column_names = predictor_class.column_aliases.get_candidate_names(task_config)
        table = open_table(Path(predict_config.input), task_config, column_names, counters, is_labeled=False)
    else:
        record = {"text": predict_config.text}
        task_config = replace(task_config, text="text", text_pair=None)
        if predict_config.text_pair is not None:
            record["text_pair"] = predict_config.text_pair
            task_config = replace(task_config, text_pair="text_pair")
        table = Table("predict.text", "row", iter([(1, record)]))

    columns, examples = read_examples(table, predictor_class, task_config, False, counters, keep_label=False)
    if predict_config.input:
        logger.info(f"predict: {describe_columns(columns)}")
    return examples


def _resolve_mode(predict_config: PredictConfig, first_example: Example, mask_token: str) -> str:
    """Return `predict.mode`, inferring `auto` from `first_example`. Raise an error if the example does not fit it."""
    mode = predict_config.mode
    has_pair = first_example.text_pair is not None
    if mode == "auto":
        if has_pair:
            return "pair"
        return "fill" if "[MASK]" in first_example.text or mask_token in first_example.text else "vectors"
    if mode == "pair" and not has_pair:
        raise UserError("predict.mode=pair expects two texts, got one. Set predict.text_pair.")
    if mode != "pair" and has_pair:
        raise UserError(f"predict.mode={mode} expects one text, got two. For a table, set task.text to its column.")
    return mode


def _count_characters(example: Example) -> int:
    text = example.text if isinstance(example.text, str) else "".join(example.text)
    return _ROW_OVERHEAD_CHARACTERS + len(text) + len(example.text_pair or "")
