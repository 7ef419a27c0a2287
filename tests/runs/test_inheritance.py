"""Commands that start from stored settings: --config, train.branch_from, name= alone, and continued pretraining."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from bertmill.cli.main import main
from bertmill.config import defaults
from bertmill.config.loading import load_configs
from bertmill.config.resolution import get_experiment_settings
from bertmill.runs.inheritance import load_run_configs
from bertmill.runs.resume import save_config_snapshot
from bertmill.runs.run import Run
from bertmill.runtime.errors import UserError

COMMAND = "model=bert_tiny corpus.path=wiki"
PHASES = "phases=[{name:stable,tokens:1e5},{name:decay,steps:7}]"


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    (directory / "wiki").mkdir(parents=True)
    monkeypatch.chdir(directory)
    return directory


def load_config(arguments, **options):
    [config] = load_run_configs(arguments.split(), **options)
    return config


def record_run(arguments, step_count=57):
    """Record a started run. `step_count` stands for what the data or the hardware determines."""
    config = load_config(arguments)
    step_count = step_count if config.has_deferred_step_count else config.train.steps
    Run.from_config(config).create_record(config, {"prepare": Path(config.workdir, "data/prepare/0")}, step_count)
    return config


def record_submission(arguments):
    config = load_config(arguments)
    directory = config.run_directory / f"slurm/{len(Run.from_config(config).list_submissions()) + 1:03d}"
    directory.mkdir(parents=True)
    save_config_snapshot(config, directory / "config.json")
    return config


def copy_config_file(config):
    return Path(shutil.copy(config.run_directory / "config.yaml", "colleague.yaml"))


@pytest.mark.parametrize(
    "arguments", ["", "train.steps=30 optim.lr=0.1", "train.hours=1", "train.max_epochs=2 optim.warmup_steps=3", PHASES]
)
def test_config_file_and_name_reproduce_command(arguments):
    config = record_run(f"{COMMAND} {arguments}")
    assert load_config("", config_file=copy_config_file(config)) == config
    assert load_config(f"name={config.name}") == config


def test_record_beside_config_file_resolves_ambiguous_values():
    config = record_run(f"{COMMAND} train.steps=57 train.max_epochs=40 optim.warmup_steps=5")
    assert load_config("", config_file=config.run_directory / "config.yaml") == config


@pytest.mark.parametrize(
    ("original", "overrides", "equivalent"),
    [
        ("train.steps=30 model.init=normal name=a", "model=lstm train.steps=90", "model.init=normal"),
        ("model=modern_mini objective=mlm", "model=bert_mini train.epochs=2", "objective=mlm"),
        ("train.hours=1 seed=3", "pipeline=bert_base workdir=mine", "seed=3"),
        ("objective=rtd", "objective=mlm", ""),
        ("objective.teacher=a/b", "objective.teacher=c/d", ""),
        ("train.steps=30", PHASES, ""),
        (PHASES, "phases.decay.steps=9", PHASES),
        ("corpus.path=[a,b] corpus.weights=[1,2]", "corpus.path=c name=lr-${train.batch_size}", ""),
    ],
)
def test_override_of_config_file_derives_values_again(original, overrides, equivalent):
    config_file = copy_config_file(record_run(f"{COMMAND} {original}"))
    expected_command = f"corpus.path=wiki {equivalent} {overrides}"
    if "pipeline=" not in overrides:
        expected_command = f"model=bert_tiny {expected_command}"
    assert load_config(overrides, config_file=config_file) == load_config(expected_command)


def test_config_file_drops_derived_phase_steps_and_sweeps():
    config = record_run(f"{COMMAND} {PHASES}")
    config_file = copy_config_file(config)
    config_file.write_text(config_file.read_text().replace("- name: stable\n", "- name: stable\n  steps: 50\n"))
    configs = load_run_configs(["seed=0,1"], sweep=True, config_file=config_file)
    assert configs[0] == config
    assert configs[1].name != config.name


def test_config_file_is_literal_and_omits_site_settings(monkeypatch, caplog):
    monkeypatch.setenv("PRIVATE", "value")
    config = record_run(rf"{COMMAND} task.label=\${{oc.env:PRIVATE}} cluster.setup=rm wandb.entity=lab train.nodes=8")
    config_file = copy_config_file(config)
    reproduced_config = load_config("task.text=${task.label}", config_file=config_file)
    assert reproduced_config.task.label == reproduced_config.task.text == "${oc.env:PRIVATE}"
    assert reproduced_config.cluster.setup == []
    assert reproduced_config.wandb.entity is None
    assert "cluster.setup, train.nodes, wandb.entity" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [a]", "unknown key defaults"),
        ("seed: 1", "model.kind is missing"),
        ("model: {kind: bert, layers: many}", "model.layers must be an integer"),
        ("model: {kind: bert}\noptim: {beta2: 1, schedule: wsd}", "optim.beta2=1.0 is out of range"),
        ("model: {kind: bert, name: !!python/object/apply:pathlib.Path ['${oc.env:HOME}']}", "unsupported type"),
    ],
)
def test_invalid_config_file_is_reported(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(SystemExit, match=f"bad.yaml: .*{message}"):
        main(["run", "--config", "bad.yaml"])


@pytest.mark.parametrize("option", ["--config", "--conf"])
def test_abbreviation_of_config_dir_still_applies(option, capsys):
    Path("configs/pipeline").mkdir(parents=True)
    Path("configs/pipeline/mine.yaml").write_text("seed: 5")
    record_run(f"{COMMAND} name=mine")
    main(["run", option, "configs", "pipeline=mine", "name=mine", "--cfg", "job"])
    output = capsys.readouterr().out
    assert "\nseed: 5\n" in output
    assert "name: bert_tiny" in output


def test_branch_inherits_resolved_settings():
    parent_command = f"{COMMAND} model.layers=1 name=trunk train.tokens=1e5 export.step=3 cluster.account=lab"
    parent = record_run(parent_command)
    branch = load_config("train.branch_from=trunk train.steps=40")
    assert branch.model == parent.model
    assert branch.cluster.account == "lab"
    assert (branch.train.steps, branch.train.tokens, branch.optim.warmup_steps) == (40, None, 5)
    assert branch.export.step is None
    repeated_branch = load_config(f"{parent_command} train.branch_from=trunk train.steps=40")
    assert replace(repeated_branch, export=branch.export) == branch
    assert load_config("train.branch_from=work/runs/trunk workdir=other").cluster.account is None


def test_branch_without_budget_has_step_count_of_parent():
    record_run(f"{COMMAND} name=trunk")
    record_run("train.branch_from=trunk/checkpoints/step-00000010 train.skip_batches=4 name=first")
    train = load_config("train.branch_from=first model.dropout=0.2 seed=1").train
    assert (train.steps, train.max_epochs, train.skip_batches) == (57, None, 0)


@pytest.mark.parametrize(
    "override", ["model=lstm", "vocab.size=99", "objective=mlm", "model.pretrained=a/b", "optim.name=muon"]
)
def test_branch_rejects_other_model(override):
    record_run(f"{COMMAND} name=trunk")
    with pytest.raises(UserError, match="A branch keeps the architecture"):
        load_config(f"train.branch_from=trunk {override}")


def test_branch_keeps_weights_that_are_ambiguous():
    record_run(f"{COMMAND} name=trunk corpus.path=[a,b] corpus.weights=[1,2]")
    with pytest.raises(UserError, match="one non-negative number for each source"):
        load_config("train.branch_from=trunk corpus.path=[a,b,c]")


def test_branch_resumes_after_parent_is_deleted():
    parent = record_run(f"{COMMAND} name=trunk")
    command = "train.branch_from=trunk train.steps=90 name=longer"
    branch = record_run(command)
    shutil.rmtree(parent.run_directory)
    assert load_config("name=longer") == load_config(command) == branch


def test_name_resumes_latest_submission_after_move(project_directory, monkeypatch):
    record_submission(f"{COMMAND} name=mine cluster.account=old")
    config = record_submission("name=mine cluster.account=new task.train=wiki")
    assert load_config("name=mine", command="submit") == config
    record_run(f"{COMMAND} name=mine")
    monkeypatch.chdir(shutil.move(project_directory, project_directory.with_name("moved")))
    moved_config = load_config("name=mine train.devices=2")
    assert moved_config.corpus.path == [moved_config.task.train] == [str(Path("wiki").absolute())]
    assert (moved_config.cluster.account, moved_config.train.devices) == ("new", 2)
    run = Run.from_config(moved_config)
    run.validate_same_experiment(moved_config)
    with pytest.raises(UserError, match=r"started with seed=0 \(now 1\)"):
        run.validate_same_experiment(load_config("name=mine seed=1"))


def test_name_resumes_submitted_finetuning():
    config = record_submission("model.pretrained=a/b task.train=a.csv name=tuned")
    assert load_config("name=tuned", command="submit") == config


def test_name_is_not_expanded_for_commands_that_use_the_model():
    config = record_run(f"{COMMAND} name=mine")
    assert not load_config("name=mine", command="predict").corpus.is_configured
    Run.from_config(config).export_directory.mkdir()
    assert not load_config("name=mine task.train=a.csv").corpus.is_configured


def test_continued_pretraining_keeps_dropout_of_parent(monkeypatch):
    parent = record_run(f"{COMMAND} name=trunk model.dropout=0.2")
    Run.from_config(parent).export_directory.mkdir()
    pretrained = "model.pretrained=./work/runs/trunk/export"
    command = f"{COMMAND} {pretrained}"
    assert load_config(f"{command} model.dropout=0.1").model.dropout == 0.1
    assert load_config(f"{pretrained} task.train=a.csv").task.dropout == 0.1

    [earlier_config] = load_configs(f"{command} seed=1".split())
    with monkeypatch.context() as patch:
        change_index = defaults.CHANGED_DEFAULTS.index(defaults.INHERITED_DROPOUT_CHANGE)
        patch.setattr(defaults, "CHANGED_DEFAULTS", defaults.CHANGED_DEFAULTS[:change_index])
        Run.from_config(earlier_config).create_record(earlier_config, {}, 1)
    assert get_experiment_settings(load_config(f"{command} seed=1")) == get_experiment_settings(earlier_config)
    shutil.rmtree(earlier_config.run_directory)

    config = record_run(command)
    assert config.model.dropout == 0.2
    assert load_config(f"{command} train.branch_from={config.name}").model.dropout == 0.2
    shutil.rmtree(parent.run_directory)
    assert load_config(command) == config


def test_copied_export_and_checkpoint_have_dropout_of_their_run(trained_pipeline):
    for directory in (trained_pipeline.run.export_directory, trained_pipeline.run.final_checkpoint):
        copied_directory = shutil.copytree(directory, Path(directory.name).absolute())
        assert load_config(f"corpus.path=wiki model.pretrained={copied_directory}").model.dropout == 0
