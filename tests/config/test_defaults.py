"""Pins the defaults, so that adding a key or changing a default cannot rename or alter an existing run.

initial_defaults.json has each default as it was first released. Add new keys and files to it, but never change a value.
"""

import json
from pathlib import Path

from omegaconf import OmegaConf

from bertmill.config.defaults import BASELINE_VALUES, CHANGED_DEFAULTS, SCHEMA_SOURCE, UNSET, ChangedDefault
from bertmill.config.loading import load_configs
from bertmill.config.registry import ENCODERS
from bertmill.config.resolution import flatten_config, get_experiment_settings
from bertmill.config.schema import Config, TrainConfig
from bertmill.finetune import plan
from bertmill.runtime.resources import get_resource_directory

INITIAL_DEFAULTS_PATH = Path(__file__).with_name("initial_defaults.json")
INITIAL_DEFAULTS = json.loads(INITIAL_DEFAULTS_PATH.read_text("utf-8"))


def flatten_dict(values, prefix=""):
    flat_values = {}
    for name, value in values.items():
        if isinstance(value, dict):
            flat_values |= flatten_dict(value, f"{prefix}{name}.")
        else:
            flat_values[prefix + name] = value
    return flat_values


def read_current_defaults():
    """Return the defaults of the schema and of each bundled YAML file, by source and dotted key."""
    defaults = {SCHEMA_SOURCE: flatten_config(Config())}
    for directory in map(get_resource_directory, ["conf", "pipelines"]):
        for path in directory.rglob("*.yaml"):
            source = path.relative_to(directory.parent).as_posix()
            defaults[source] = flatten_dict(OmegaConf.to_container(OmegaConf.load(path)))
    return defaults


def format_value(value):
    return "UNSET" if value is UNSET else repr(value)


def find_unrecorded_changes(current_defaults, changes, baseline_values=BASELINE_VALUES):
    """Yield an instruction for each difference between `current_defaults` and the initial ones with `changes`."""
    expected_defaults = {source: dict(values) for source, values in INITIAL_DEFAULTS.items()}
    expected_defaults[SCHEMA_SOURCE] = baseline_values | expected_defaults[SCHEMA_SOURCE]
    for change in changes:
        previous_value = expected_defaults[change.source].get(change.key, UNSET)
        if change.old_value != previous_value:
            yield f"Set the old value of {change.key} in {change.source} to {format_value(previous_value)}."
        expected_defaults[change.source][change.key] = change.new_value
    for source in expected_defaults.keys() - current_defaults.keys():
        yield f"Restore {source}: the commands of existing runs name it."
    for source, values in current_defaults.items():
        if source not in expected_defaults:
            yield f"Add {json.dumps({source: values})} to {INITIAL_DEFAULTS_PATH.name}."
            continue
        for key in values | expected_defaults[source]:
            old_value = expected_defaults[source].get(key, UNSET)
            new_value = values.get(key, UNSET)
            if source == SCHEMA_SOURCE and old_value is UNSET:
                yield f'Add {json.dumps({key: new_value})} to "{source}" in {INITIAL_DEFAULTS_PATH.name}.'
            elif old_value != new_value:
                entry = f"ChangedDefault({source!r}, {key!r}, {format_value(old_value)}, {format_value(new_value)})"
                yield f"Append {entry} to CHANGED_DEFAULTS in config/defaults.py."


def test_baseline_values_cover_every_hashed_key():
    hashed_keys = {key for key in flatten_config(Config()) if key.startswith("task.")}
    for config in (Config(), Config(train=TrainConfig(hours=1))):
        hashed_keys |= get_experiment_settings(config).keys()
    missing_keys = sorted(hashed_keys - BASELINE_VALUES.keys())
    assert not missing_keys, (
        f"Add {missing_keys} to BASELINE_VALUES in config/defaults.py, each with the value that reproduces the "
        "behavior from before the key existed."
    )


def test_baseline_values_equal_initial_defaults():
    for key in BASELINE_VALUES.keys() & INITIAL_DEFAULTS[SCHEMA_SOURCE].keys():
        assert BASELINE_VALUES[key] == INITIAL_DEFAULTS[SCHEMA_SOURCE][key], f"Changing {key} renames existing runs."


def test_changed_defaults_record_every_change():
    instructions = list(find_unrecorded_changes(read_current_defaults(), CHANGED_DEFAULTS))
    assert not instructions, "\n".join(instructions)


def test_find_unrecorded_changes_names_entries_that_resolve_them():
    defaults = {source: dict(values) for source, values in INITIAL_DEFAULTS.items()}
    defaults[SCHEMA_SOURCE] |= {"optim.beta2": 0.95, "optim.example": "new"}
    defaults["conf/model/bert_mini.yaml"]["init"] = "normal"
    baseline_values = {"optim.example": "old"}
    instructions = find_unrecorded_changes(defaults, [], baseline_values)
    assert [instruction.partition(" to ")[0] for instruction in instructions] == [
        "Append ChangedDefault('schema', 'optim.beta2', 0.98, 0.95)",
        "Append ChangedDefault('schema', 'optim.example', 'old', 'new')",
        "Append ChangedDefault('conf/model/bert_mini.yaml', 'init', UNSET, 'normal')",
    ]
    changes = [
        ChangedDefault("schema", "optim.beta2", 0.98, 0.95),
        ChangedDefault("schema", "optim.example", "old", "new"),
        ChangedDefault("conf/model/bert_mini.yaml", "init", UNSET, "normal"),
    ]
    assert not list(find_unrecorded_changes(defaults, changes, baseline_values))


def test_every_task_key_is_hashed_or_selects_data():
    """A key that is neither would let two different fine-tunings share one directory."""
    data_keys = ["train", "dev", "test", "dataset", "dataset_config", "text", "text_pair", "label", "encoding"]
    # This key schedules other fine-tunings, and does not affect the one of the exported encoder.
    data_keys.append("eval_every")
    task_keys = {key for key in flatten_config(Config()) if key.startswith("task.")}
    assert task_keys == {*plan._TASK_KEYS, *(f"task.{name}" for name in data_keys)}


def test_every_corpus_key_is_hashed_or_identifies_sources(make_pipeline, tmp_path):
    """A key that is neither would reuse stale shards. The weights apply only when examples are sampled."""
    task_path = tmp_path / "dev.txt"
    task_path.write_text("A sentence.")
    cleaning_overrides = ["corpus=web", "corpus.thresholds=min_words=5", f"corpus.decontaminate={task_path}"]
    hashed_names = make_pipeline(*cleaning_overrides).data.artifacts["prepare"].settings
    corpus_keys = {key for key in flatten_config(Config()) if key.startswith("corpus.")}
    source_names = ["path", "validation_path", "dataset_revision", "weights"]
    assert corpus_keys == {f"corpus.{name}" for name in [*hashed_names, *source_names]}


def test_defaults_outside_the_schema_are_unchanged():
    """These are hashed, but CHANGED_DEFAULTS cannot describe them. Turn one into a key before you change it."""
    [config] = load_configs(["corpus.path=wiki", "model.pretrained=owner/name", "train.steps=1000000"])
    assert config.optim.lr == 5e-5
    assert config.optim.warmup_steps == 10_000
    [default_config] = load_configs(["corpus.path=wiki"])
    assert default_config.train.steps == 10_000
    assert default_config.train.max_epochs == 40
    assert config.task.batch_size == 32
    assert config.task.dropout == 0.1
    assert plan._BASE_LEARNING_RATE == 4e-5
    assert plan._FROZEN_LEARNING_RATE == 2e-3
    assert plan._DEFAULT_MAX_LENGTH == 512
    released_factors = {"bert": 1, "modernbert": 1, "bow": 16, "rnn": 1, "lstm": 4, "gru": 4, "bilstm": 4}
    assert {kind: ENCODERS[kind].task_lr_factor for kind in released_factors} == released_factors
