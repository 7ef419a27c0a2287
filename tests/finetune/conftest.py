from functools import cache

import pytest

from bertmill.config.loading import load_configs
from bertmill.pipeline.pipeline import Pipeline
from support.task_data import TASK_GENERATORS, write_json_lines

SPLIT_SIZES = {"train": 320, "dev": 40, "test": 30}


@pytest.fixture(scope="session")
def get_task_overrides(trained_pipeline, tmp_path_factory):
    """A function that writes a task's data once, and returns the overrides that fine-tune `trained_pipeline` on it."""
    directory = tmp_path_factory.mktemp("tasks")

    @cache
    def get_overrides(task_name):
        data_overrides = []
        for split_name, example_count in SPLIT_SIZES.items():
            seed = example_count
            rows = TASK_GENERATORS[task_name](example_count, seed)
            path = write_json_lines(directory / f"{task_name}-{split_name}.jsonl", rows)
            data_overrides.append(f"task.{split_name}={path}")
        epoch_count = {"multilabel": 16, "qa": 10}.get(task_name, 4)
        return [
            *data_overrides,
            f"task={task_name}",
            f"model.pretrained={trained_pipeline.run.directory}",
            f"workdir={directory}",
            "wandb.mode=disabled",
            "task.lr=5e-3",
            "task.batch_size=16",
            f"task.epochs={epoch_count}",
            "task.max_length=40",
            "train.precision=fp32",
        ]

    return get_overrides


@pytest.fixture(scope="session")
def make_finetuning_pipeline(get_task_overrides):
    def make_pipeline(task_name, *overrides):
        return Pipeline(load_configs([*get_task_overrides(task_name), *overrides])[0])

    return make_pipeline
