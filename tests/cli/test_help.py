import re
import shlex
from argparse import Namespace
from pathlib import Path

import pytest

from bertmill.cli.command_table import COMMANDS
from bertmill.cli.parser import parse_arguments
from bertmill.config.loading import list_config_groups
from bertmill.config.registry import TASKS
from bertmill.config.schema import KEY_TYPES

DEFAULT_ARGUMENTS = {
    "overrides": [],
    "multirun": False,
    "cfg": None,
    "config_dir": None,
    "config": None,
    "dry_run": False,
    "delete": False,
    "include": [],
    "frozen": None,
    "share": None,
}


def get_help_text(command_line, capsys):
    with pytest.raises(SystemExit) as exit_info:
        parse_arguments(shlex.split(command_line))
    assert exit_info.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_command_help_has_only_its_options_and_existing_keys(command, capsys):
    text = get_help_text(f"{command} --help", capsys)
    assert text.startswith(f"usage: bertmill {command} ")
    assert ("\n  --dry-run" in text) == (command == "submit")
    assert ("\n  --delete" in text) == (command == "clean")
    assert "--share" not in text
    groups = list_config_groups(None)
    sections = "|".join({key.partition(".")[0] for key in KEY_TYPES})
    keys = re.findall(rf"\b(?:{sections})\.[a-z_]+|(?<= )[a-z_.]+(?==)", text)
    assert set(keys) - {"vocab.txt"} <= {*KEY_TYPES, *groups}
    examples = text.partition("examples:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert parse_arguments(shlex.split(example.partition(" > ")[0])[1:]).command == command


@pytest.mark.parametrize(
    ("command_line", "expected_usage"),
    [
        ("--help", "COMMAND"),
        ("unknown -h", "COMMAND"),
        ("-h vocab", "vocab"),
        ("--config-dir run export name=a --he", "export"),
        ("status run --help --unknown", "status"),
    ],
)
def test_help_finds_command_at_any_position(command_line, expected_usage, capsys):
    assert get_help_text(command_line, capsys).startswith(f"usage: bertmill {expected_usage} ")


def test_program_help_names_commands_tasks_and_families(capsys):
    text = get_help_text("--help", capsys)
    names = [*COMMANDS, *TASKS, "pipeline=adapt", "corpus=web", "RoBERTa", "XLM-R", "DistilBERT"]
    assert [name for name in names if name not in text] == []


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("run", {}),
        ("-m run a=1 -c job b=2", {"multirun": True, "cfg": "job", "overrides": ["a=1", "b=2"]}),
        ("run --conf configs --multi", {"config_dir": Path("configs"), "multirun": True}),
        ("run -cd=configs --config a.yaml", {"config_dir": Path("configs"), "config": Path("a.yaml")}),
        ("run --frozen a.json --share reading --dry", {"frozen": Path("a.json"), "share": "reading", "dry_run": True}),
        ("--include data run --inc exports --del", {"include": ["data", "exports"], "delete": True}),
    ],
)
def test_parse_arguments_accepts_intermixed_abbreviated_and_hidden_options(command_line, expected):
    assert parse_arguments(command_line.split()) == Namespace(command="run", **DEFAULT_ARGUMENTS | expected)


@pytest.mark.parametrize("command_line", ["completion", "completion fish", "completion bash zsh"])
def test_completion_requires_one_known_shell(command_line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(command_line.split())
    assert "bash or zsh" in capsys.readouterr().err
