import re
import shlex
import shutil
from dataclasses import replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.config.resolution import get_experiment_settings
from bertmill.hub.lineage import RunModel, list_lineage
from bertmill.hub.markdown import format_table
from bertmill.hub.provenance import describe_pretraining
from bertmill.hub.public_names import get_public_name
from bertmill.hub.reproduction import Reproduction
from bertmill.pipeline.pipeline import Pipeline
from bertmill.runs.inheritance import load_run_configs
from bertmill.runs.run import Run
from support.commands import load_final_weights
from support.task_data import generate_reviews, write_table

HOSTILE_TEXT = "a|b <i>`c`</i> $(d) [e](f), 'g' \\${h}"
MARKDOWN = MarkdownIt("commonmark").enable("table")


def split_commands(script, values):
    """Return the arguments of each command in `script`, with each placeholder replaced by its item of `values`."""
    commands = [shlex.split(line)[1:] for line in script.replace("\\\n", "").splitlines()]
    pattern = re.compile(r"\b[A-Z]+_[A-Z_\d]+\b")
    return [[pattern.sub(lambda match: str(values[match[0]]), item) for item in command] for command in commands]


def run_card_commands(card, values, directory, monkeypatch):
    """Run the commands of `card` in the new `directory`, and return their last run."""
    [script] = [token.content for token in MARKDOWN.parse(card) if token.info == "sh"]
    directory.mkdir()
    monkeypatch.chdir(directory)
    for arguments in split_commands(script, values):
        main([*arguments, "workers=1", "wandb.mode=disabled"])
    return Run(directory / "work/runs/reproduction")


def read_card(directory):
    return (directory / "README.md").read_text("utf-8")


def record_run(workdir, *overrides):
    """Return the model of a run that is recorded, but has neither data nor weights."""
    [config] = load_configs([*overrides, f"workdir={workdir}"])
    run = Run.from_config(config)
    run.create_record(config, {"prepare": workdir / "data/prepare/deleted"}, step_count=7)
    return RunModel(run)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["pipeline=modernbert", "train.tokens=2e9"],
        ["pipeline=bert_base_chinese"],
        ["pipeline=fast", "train.hours=2", "model.name=my model", "corpus=web", "corpus.thresholds=[min_words=5]"],
        ["model=lstm", "objective=mlm", "corpus.path=[/a/wiki,/b/news]", "corpus.weights=[3,1]", "train.epochs=2"],
        ["objective=rtd", "objective.masking=word", "objective.dictionary=/a/words.txt", "vocab=bpe"],
        ["objective=mlm", "objective.teacher=/a/teacher", "corpus.dataset=a/b", "corpus.dataset_revision=0123"],
        ["model.pretrained=FacebookAI/roberta-base", "objective=mlm", "vocab.extend=50", "optim.schedule=wsd"],
        [f'corpus.text_column=[null,"{HOSTILE_TEXT}"]', "corpus.dataset_config='null'", f"model.name={HOSTILE_TEXT}"],
    ],
)
def test_command_gives_same_experiment_settings(tmp_path, overrides):
    model = record_run(tmp_path, "corpus.path=/a/wiki", *overrides)
    reproduction = Reproduction()
    reproduction.add_pretraining([model])
    [script] = reproduction.commands
    assert "/a/" not in script
    values = {
        "CORPUS_PATH": "/a/wiki",
        "CORPUS_PATH_2": "/b/news",
        "OBJECTIVE_DICTIONARY": "/a/words.txt",
        "VOCAB_PRETRAINED": "/a/teacher",
    }
    [[_, *arguments]] = split_commands(script, values)
    [config] = load_run_configs([*arguments, f"workdir={tmp_path}"])
    assert get_experiment_settings(config) == model.run.record["experiment"]
    assert config.corpus.dataset_revision == model.config.corpus.dataset_revision


def test_command_hides_paths_and_secrets_in_params(tmp_path):
    config = record_run(tmp_path, "corpus.path=/a/wiki").config
    params = {"api_key": "abc", "table": "~/table.npy", "max_tokens": 3, "mode": "a b", "sizes": [1, 2]}
    reproduction = Reproduction()
    reproduction.add_command("run", config, {"model.params": params})
    assert shlex.split(reproduction.commands[0].replace("\\\n", ""))[2:] == [
        "model.params.api_key='MODEL_PARAMS_API_KEY'",
        "model.params.table='MODEL_PARAMS_TABLE'",
        "model.params.max_tokens=3",
        "model.params.mode='a b'",
        "model.params.sizes=[1,2]",
    ]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.init=normal"], "random weights (`model.init=normal`)"),
        (["model.init=neighbours"], "attention to neighboring tokens, an output bias"),
        (["model.init=neighbours", "model=lstm"], "an output bias from token frequencies"),
        ([], "token embeddings from co-occurrence counts"),
        (["objective.teacher=a/b"], "token embeddings projected from those of the teacher"),
        (["objective.teacher=a/b", "model.init=normal"], "random weights"),
        (["model.pretrained=a/b", "vocab.extend=1000"], "the weights of the base model, with up to 1,000 tokens"),
    ],
)
def test_initialization_follows_settings(tmp_path, overrides, expected):
    facts = describe_pretraining(record_run(tmp_path, "corpus.path=/a/wiki", *overrides))
    assert facts["Initialization"].startswith(expected)


def test_corpus_facts_name_hub_dataset_and_cleaning(tmp_path):
    overrides = ["corpus.dataset=a/b", "corpus.dataset_revision=0123", "corpus=web", "corpus.decontaminate=/a/dev.tsv"]
    facts = describe_pretraining(record_run(tmp_path, *overrides))
    assert facts["Corpus"] == "`a/b` from the Hugging Face Hub, split `train`, revision `0123`"
    assert facts["Cleaning"].startswith("exact and MinHash deduplication, language filter (`en`, `zh`), quality")
    assert facts["Cleaning"].endswith("decontamination against `dev.tsv`")


@pytest.mark.parametrize(("parent_year", "expected_names"), [(2001, ["first", "second"]), (2003, ["second"])])
def test_lineage_omits_run_that_replaced_parent(tmp_path, parent_year, expected_names):
    parent = record_run(tmp_path, "corpus.path=/a/wiki", "name=first")
    child = record_run(tmp_path, "corpus.path=/a/b", f"model.pretrained={parent.run.export_directory}", "name=second")
    for model, year in ((parent, parent_year), (child, 2002)):
        (model.run.directory / "starts.jsonl").write_text(f'{{"time": "{year}-01-01T00:00:00+00:00"}}\n')
    assert [model.config.name for model in list_lineage(child)] == expected_names


def test_card_of_branch_step_reproduces_weights(make_pipeline, corpus, tmp_path, monkeypatch):
    parent = make_pipeline("train.steps=4", "train.keep_every=2", "optim.weight_decay=0.2", "name=first")
    parent.pretrain()
    workdir_override = f"workdir={parent.config.workdir}"
    # The branch restores a default, which it would otherwise inherit from its parent.
    overrides = [
        "train.branch_from=first/checkpoints/step-2",
        "train.steps=5",
        "optim.weight_decay=0.01",
        "name=second",
    ]
    branch = Pipeline(load_run_configs([*overrides, "name=second", workdir_override])[0])
    branch.pretrain()
    main(["export", "name=second", "export.step=5", workdir_override])
    card = read_card(branch.run.directory / "exports/step-00000005")
    assert "**Initialization:** token embeddings from co-occurrence counts" in card
    assert "**Initialization:** the weights and the optimizer state at step 2 of the parent run" in card
    assert re.search(r"\*\*Corpus size:\*\* [\d,]+ documents with [\d,]+ characters for training", card)
    assert str(tmp_path.parent) not in card

    run = run_card_commands(card, {"CORPUS_PATH": corpus}, tmp_path / "other", monkeypatch)
    weights = load_final_weights(run)
    assert all(weights[name].equal(expected) for name, expected in load_final_weights(branch.run).items())
    assert (run.directory / "exports/step-00000005").exists()

    moved_directory = parent.run.directory.rename(tmp_path / "moved")
    reproduction = Reproduction()
    reproduction.add_pretraining(list_lineage(RunModel(branch.run)))
    moved_directory.rename(parent.run.directory)
    checkpoint = branch.config.train.branch_from
    [[_, *arguments]] = split_commands(*reproduction.commands, {"CORPUS_PATH": corpus, "TRAIN_BRANCH_FROM": checkpoint})
    assert get_experiment_settings(load_run_configs(arguments)[0]) == branch.run.record["experiment"]


@pytest.mark.parametrize("init", ["pretrained", "random"])
def test_card_of_finetuned_model_reproduces_weights(make_pipeline, corpus, tmp_path, monkeypatch, init):
    train_path = tmp_path / "<b>reviews`.csv"
    write_table(train_path, generate_reviews(20, "train"))
    task_overrides = [f"task.train={train_path}", "task.epochs=1", f"task.init={init}", "seed=3"]
    pipeline = make_pipeline("train.steps=2", *task_overrides)
    pipeline.run_all()
    [model_directory] = pipeline.run.directory.glob("finetune/*/model")
    card = read_card(model_directory)
    assert ("**Corpus:** `mixed` (local)" in card) == (init == "pretrained")
    assert "train <code>&lt;b&gt;reviews`.csv</code> (local), dev held out" in MARKDOWN.render(card)
    assert str(tmp_path.parent) not in card

    run_card_commands(card, {"CORPUS_PATH": corpus, "TASK_TRAIN": train_path}, tmp_path / "other", monkeypatch)
    [weights_path] = (tmp_path / "other").glob("work/runs/*/finetune/*/model/model.safetensors")
    assert weights_path.read_bytes() == (model_directory / "model.safetensors").read_bytes()


def test_front_matter_names_hub_model_and_dataset(make_pipeline, make_continued_pipeline, tmp_path, monkeypatch):
    shutil.copytree(make_pipeline("train.steps=1").run_all(), tmp_path / "owner/base")
    pipeline = make_continued_pipeline("model.pretrained=owner/base", "train.steps=1")
    # A relative directory is resolved like a Hub name once the config has been loaded.
    monkeypatch.chdir(tmp_path)
    pipeline.pretrain()
    config = pipeline.run.config
    hub_config = replace(config, corpus=replace(config.corpus, dataset="no: #1"))
    monkeypatch.setattr(RunModel, "config", hub_config)
    card = read_card(pipeline.export())
    front_matter = yaml.safe_load(card.split("---\n")[1])
    assert (front_matter["base_model"], front_matter["datasets"]) == ("owner/base", ["no: #1"])
    assert "**Base model:** `owner/base` from the Hugging Face Hub" in card


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/ada/runs/small/checkpoints/step-00000002", "small"),
        ("/home/ada", "unnamed"),
        ("/home/ada/export", "unnamed"),
        ("/Users/ada/Ada_notes.txt", "unnamed"),
        ("/scratch/grace-notes.txt", "unnamed"),
        ("/home/ada/adapted", "adapted"),
    ],
)
def test_public_name_has_no_user_name(path, expected, monkeypatch):
    monkeypatch.setenv("LOGNAME", "grace")
    assert get_public_name(path) == expected


@given(st.text("ab_*`|\\<>&[]()#!~.:/ \n", min_size=1, max_size=12).filter(str.split))
def test_table_cell_stays_text(text):
    tokens = [token for token in MARKDOWN.parse(format_table("Key", {"key": text})) if token.type == "inline"]
    [cell] = tokens[-1].children
    assert len(tokens) == 4
    assert cell.type in ("text", "code_inline")
    assert cell.content == " ".join(text.split())
