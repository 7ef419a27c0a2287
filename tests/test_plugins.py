"""`model._target_` and `objective._target_` load the user's classes, and only those that the user names."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bertmill
from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.config.plugins import allow_only_targets
from bertmill.models.config import EncoderConfig
from bertmill.models.encoder import build_encoder
from bertmill.models.init import skip_init
from bertmill.runs.inheritance import load_run_configs
from bertmill.runs.run import Run, read_results
from support.commands import TINY_OVERRIDES, assert_identical, load_final_weights
from support.task_data import generate_reviews, write_table
from support.toy_plugins import ConvolutionEncoder

ENCODER = "support.toy_plugins.ConvolutionEncoder"
OBJECTIVE = "support.toy_plugins.DetectionObjective"
SCALED_OBJECTIVE = "support.toy_plugins.ScaledMLMObjective"
PLUGIN_OVERRIDES = [
    f"model._target_={ENCODER}",
    "model.params={scale:0.5,groups:2}",
    f"objective._target_={OBJECTIVE}",
    "objective.params.temperature=2",
]
TRAINING_OVERRIDES = ["train.steps=60", "train.checkpoint_every=25", "optim.lr=1e-2", "model.init=normal", "name=toy"]


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with allow_only_targets([]):
        yield


@pytest.fixture(scope="module")
def trained_run(corpus, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("plugins")
    overrides = [*TINY_OVERRIDES, *TRAINING_OVERRIDES, *PLUGIN_OVERRIDES, f"corpus.path={corpus}", f"workdir={workdir}"]
    main(["run", *overrides])
    return Run(workdir / "runs/toy")


@pytest.fixture
def copied_run(trained_run, tmp_path):
    shutil.copytree(trained_run.directory.parents[1], tmp_path / "work")
    return Run(tmp_path / "work/runs/toy")


def test_targets_train_and_resume_by_name(trained_run, copied_run, tmp_path):
    assert trained_run.last_row["val/custom_loss"] < 0.1
    shutil.rmtree(copied_run.final_checkpoint)
    shutil.rmtree(copied_run.export_directory)
    main(["run", "name=toy", f"workdir={tmp_path / 'work'}"])
    assert_identical(copied_run, trained_run)


def test_load_restores_classes_params_and_weights(trained_run):
    network = bertmill.load(trained_run.directory, targets=[ENCODER, OBJECTIVE]).network
    assert (network.temperature, network.encoder.scale, network.encoder.convolution.groups) == (2, 0.5, 2)
    torch.testing.assert_close(network.state_dict(), load_final_weights(trained_run), rtol=0, atol=0)


def test_load_without_objective_target_encodes_but_has_no_logits(trained_run):
    model = bertmill.load(trained_run.directory, targets=[ENCODER])
    expected = bertmill.load(trained_run.directory, targets=[ENCODER, OBJECTIVE]).encode(["the mill"])
    torch.testing.assert_close(model.encode(["the mill"]), expected)
    with pytest.raises(bertmill.UserError, match=f"The logits need the class '{OBJECTIVE}'"):
        model(["the mill"])


def test_finetune_predict_and_compare(copied_run, tmp_path, capsys):
    workdir = f"workdir={tmp_path / 'work'}"
    train_path = write_table(tmp_path / "train.csv", generate_reviews(320))
    main(
        [
            "finetune",
            "name=toy",
            workdir,
            f"task.train={train_path}",
            "task.lr=2e-2",
            "task.epochs=8",
            "wandb.mode=disabled",
        ]
    )
    directory = Path(capsys.readouterr().out.splitlines()[-1])
    assert read_results(directory)["metrics"]["accuracy"] > 0.9
    assert bertmill.load(directory, targets=[ENCODER]).network.encoder.scale == 0.5

    predict_command = ["predict", f"model.pretrained={directory}", "predict.text=good", workdir]
    main([*predict_command, f"model._target_={ENCODER}"])
    assert "prediction" in json.loads(capsys.readouterr().out)
    with pytest.raises(SystemExit, match=f"which is {ENCODER}, got"):
        main([*predict_command, "model._target_=support.toy_encoder.BigramEncoder"])
    main(["compare", workdir])
    assert "toy" in capsys.readouterr().out


def test_recorded_target_is_not_imported_unless_named(copied_run, tmp_path, monkeypatch):
    (tmp_path / "foreign_module.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for path in (copied_run.export_directory / "config.json", copied_run.directory / "config.yaml"):
        path.write_text(path.read_text().replace("support.toy_plugins", "foreign_module"))
    # A downloaded model has only these files.
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(copied_run.export_directory / name, model_directory)

    message = r"'foreign_module\.ConvolutionEncoder', which is imported only if you name it"
    with pytest.raises(bertmill.UserError, match=message):
        bertmill.load(model_directory, targets=[ENCODER])
    for arguments in (
        ["predict", f"model.pretrained={model_directory}", "predict.text=a"],
        ["run", "--config", str(copied_run.directory)],
    ):
        with pytest.raises(SystemExit, match=message):
            main([*arguments, f"workdir={tmp_path / 'other'}"])
    assert "foreign_module" not in sys.modules


def test_config_file_keeps_types_of_params(trained_run, tmp_path):
    overrides = [f"model._target_={ENCODER}", f"objective._target_={OBJECTIVE}", f"workdir={tmp_path}"]
    [config] = load_run_configs(overrides, config_file=trained_run.directory / "config.yaml")
    assert (config.model, config.objective) == (trained_run.config.model, trained_run.config.objective)


def test_branch_inherits_targets_and_merges_params(trained_run):
    overrides = ["train.branch_from=toy", "train.steps=70", f"workdir={trained_run.directory.parents[1]}"]
    [config] = load_run_configs([*overrides, "model.params.scale=0.5", "objective.params.temperature=3"])
    assert (config.model._target_, config.model.params) == (ENCODER, {"scale": 0.5, "groups": 2})
    assert config.objective.params == {"temperature": 3}


def test_subclass_of_bundled_class_keeps_its_traits(make_pipeline):
    encoder = "support.toy_plugins:DerivedBertEncoder"
    pipeline = make_pipeline(
        f"model._target_={encoder}", f"objective._target_={SCALED_OBJECTIVE}", "objective.params.scale=1"
    )
    export_directory = pipeline.run_all()
    assert (pipeline.config.model.kind, pipeline.config.objective.name) == ("bert", "mlm")
    assert pipeline.run.last_row["val/mlm_loss"] < pipeline.run.last_row["val/unigram_loss"]
    assert pipeline.config.name.startswith("DerivedBertEncoder-")
    assert json.loads((export_directory / "config.json").read_text())["model_type"] == "bertmill"
    assert type(bertmill.load(export_directory, targets=[encoder]).network.encoder).__name__ == "DerivedBertEncoder"


def test_target_keeps_default_initialization_of_torch():
    [config] = load_configs([f"model._target_={ENCODER}", "model.hidden_size=8"])
    encoder_config = EncoderConfig.from_model_config(config.model, vocab_size=20)
    torch.manual_seed(0)
    expected = ConvolutionEncoder(encoder_config, False).convolution.weight
    torch.manual_seed(0)
    with skip_init():
        encoder = build_encoder(encoder_config, False)
    assert torch.equal(encoder.convolution.weight, expected)


def test_params_are_swept_and_change_run_name(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text(f"_target_: {ENCODER}\nparams:\n  groups: 2\n")
    configs = load_configs(["model=mine", "model.params.scale=1,2"], tmp_path, sweep=True)
    assert [config.model.params for config in configs] == [{"groups": 2, "scale": 1}, {"groups": 2, "scale": 2}]
    assert configs[0].name != configs[1].name


def test_submitted_script_finds_target_without_inherited_environment(tiny_overrides, capsys):
    main(["submit", "--dry-run", *tiny_overrides, *PLUGIN_OVERRIDES])
    [export_line] = {line for line in capsys.readouterr().out.splitlines() if "PYTHONPATH" in line}
    python_path = subprocess.check_output(["bash", "-c", f"{export_line}\nprintenv PYTHONPATH"], env={}, text=True)
    assert python_path == f"{Path(__file__).parent}\n"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model._target_=Encoder"], "Expected MODULE.CLASS"),
        (["model._target_=missing_module.Encoder"], "No module named 'missing_module'"),
        (["model._target_=support.toy_plugins.Missing"], "has no attribute 'Missing'"),
        (["model._target_=__main__.Encoder"], "%%writefile"),
        ([f"model._target_={OBJECTIVE}"], "must be a subclass of bertmill.models.encoder.Encoder"),
        ([f"model._target_={ENCODER}", "model.params.scael=1"], "unexpected keyword argument 'scael'"),
        ([f"model._target_={ENCODER}", "model.params.scale=nan"], "finite numbers"),
        ([f"model._target_={ENCODER}", "model.params=3"], "must be a mapping"),
        ([f"model._target_={ENCODER}", "objective=causal"], "see the token that it must predict"),
        ([f"objective._target_={SCALED_OBJECTIVE}"], "missing a required argument: 'scale'"),
        (["objective.params.scale=1"], "Set objective._target_"),
        (["model.kind=custom"], "Set model._target_"),
    ],
)
def test_invalid_target_settings_are_rejected(overrides, message):
    with pytest.raises(bertmill.UserError, match=message):
        load_configs(overrides)
