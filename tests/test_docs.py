"""Runs the manual's examples in a home directory that has small substitutes for the files and Hub models they name."""

import bz2
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from bertmill.cli.main import main
from bertmill.config.loading import load_configs
from bertmill.runs import inheritance
from support.corpus_data import write_corpus
from support.task_data import TASK_GENERATORS, generate_reviews, write_json_lines, write_table
from support.web_data import generate_pages, write_wet_file

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [*sorted(REPOSITORY_ROOT.glob("README*.md")), *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
RELEASED_MANUAL = REPOSITORY_ROOT / "tests/release/manual.md"
FILE_HEADER_PATTERN = re.compile(r"# (\S+); \w+ it with: (.*)")
# For a command that needs a Hub dataset, only the config is validated.
HUB_DATASET_MARKERS = ("corpus.dataset=", "pipeline=glue")
# These arguments keep the commands of other programs short and offline.
EXTRA_ARGUMENTS = {"torchrun": "train.steps=2 train.batch_size=4 model.layers=1 strategy=ddp", "wandb": "--dry-run"}


def extract_code_blocks(language):
    text = "".join(page.read_text("utf-8") for page in [RELEASED_MANUAL, *PAGES])
    return list(dict.fromkeys(re.findall(rf"```{language}\n(.*?)```", text, re.S)))


def extract_shell_commands():
    lines = [re.sub(r" +# .*", "", line) for block in extract_code_blocks("sh") for line in block.splitlines()]
    return [line for line in dict.fromkeys(lines) if not line.startswith("make ")]


def shrink_config(config):
    train = replace(config.train, steps=4 if config.train.branch_from else 2)
    return replace(
        config,
        workers=1,
        model=replace(config.model, layers=1, hidden_size=16, heads=2, feed_forward_size=16, state_size=8),
        train=replace(train, tokens=None, hours=None, batch_size=4, micro_batch_size=None, eval_examples=4),
        task=replace(config.task, epochs=1, seeds=1, max_examples=16),
        optim=replace(config.optim, warmup_steps=0),
        wandb=replace(config.wandb, mode="offline" if config.name == "NAME" else "disabled"),
    )


def load_tiny_configs(*arguments, **options):
    """Validate the configs as the manual gives them, then shrink them so that each run takes about a second."""
    return [shrink_config(config) for config in load_configs(*arguments, **options)]


def run_command(command):
    arguments = shlex.split(command)[1:]
    if any(marker in command for marker in HUB_DATASET_MARKERS):
        arguments += ["--cfg", "job"]
    elif arguments[0] == "submit":
        arguments += ["--dry-run"]
    with pytest.MonkeyPatch.context() as patch:
        if arguments[0] in ("run", "pretrain", "finetune"):
            patch.setattr(inheritance, "load_configs", load_tiny_configs)
        main(arguments)


def run_file_example(block, capsys):
    """Write `block` to the file that its first line names, and run the command on that line."""
    file_name, command = FILE_HEADER_PATTERN.match(block).groups()
    path = Path(file_name).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(block)
    importlib.invalidate_caches()
    run_command(command.replace("...", "corpus.path=~/wiki"))
    assert capsys.readouterr().out.strip()


def write_input_files(directory):
    for seed, name in enumerate(["wiki/a.jsonl", "enwiki/a.jsonl", "notes/a.jsonl", "news/a.jsonl", "语料/a.txt"]):
        (directory / name).parent.mkdir()
        write_corpus(directory / name, count=60, seed=seed)
    for name in ("reviews", "train", "dev", "评论"):
        write_table(directory / f"{name}.csv", generate_reviews(30, name))
    write_json_lines(directory / "squad.json", TASK_GENERATORS["qa"](30))
    (directory / "train.conll").write_text("".join(f"Ada B-PER\nsells O\nbread{index} O\n\n" for index in range(30)))
    pages = generate_pages(30)
    write_wet_file(directory / "crawl.warc.wet", pages)
    write_json_lines(directory / "pages.jsonl", pages)
    chats = [json.dumps({"messages": [{"role": "user", "content": page}]}) for page in pages]
    (directory / "chats.jsonl").write_text("\n".join(chats))
    (directory / "news.csv").write_text("title,content\n" + "".join(f'{page[:20]},"{page}"\n' for page in pages))
    articles = "".join(f"<page>\n<revision><text>{page}</text></revision>\n</page>\n" for page in pages)
    dump = bz2.compress(f"<mediawiki>\n{articles}</mediawiki>\n".encode())
    (directory / "enwiki-latest-pages-articles-multistream.xml.bz2").write_bytes(dump)
    (directory / "lines.txt").write_text("The mill turns.\nThe baker sells bread.\n")


@pytest.fixture(scope="module")
def home_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("home")
    write_input_files(directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setattr(sys, "path", list(sys.path))
        patch.setenv("HOME", str(directory))
        patch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
        run_command("bertmill run corpus.path=~/wiki model=bert_mini name=NAME")
        run_command("bertmill pretrain corpus.path=~/wiki model=lstm")
        shutil.copytree("work/runs/NAME/export", "google-bert/bert-base-uncased")
        task_overrides_by_model = {
            "FINETUNED": "task.train=dev.csv",
            "dslim/bert-base-NER": "task=tag task.train=train.conll",
        }
        for model_name, task_overrides in task_overrides_by_model.items():
            run_command(f"bertmill finetune model.pretrained=work/runs/NAME name=temporary {task_overrides}")
            shutil.copytree(next(directory.glob("work/runs/temporary/finetune/*/")), model_name)
            shutil.rmtree("work/runs/temporary")
        shutil.copytree("work", "other/work")
        yield directory


@pytest.mark.parametrize("command", extract_shell_commands())
def test_shell_command_succeeds(home_directory, command, capsys):
    """The commands run in page order, because some use the output of an earlier one."""
    if command.startswith("bertmill "):
        run_command(command)
        assert capsys.readouterr().out.strip()
        return
    program = command.split()[0]
    command = f"{command.replace('WORKDIR', 'work')} {EXTRA_ARGUMENTS[program]}"
    command = command.replace("--standalone", "--standalone --local-addr=127.0.0.1")
    completed_process = subprocess.run(
        command, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=200
    )
    assert completed_process.returncode == 0, completed_process.stderr


@pytest.mark.parametrize("block", extract_code_blocks("python"), ids=lambda block: block.split("\n\n")[1][:50])
def test_python_example_runs(home_directory, block, capsys):
    """A block that begins with a file name is a module, which its command imports."""
    if FILE_HEADER_PATTERN.match(block):
        run_file_example(block, capsys)
    else:
        exec(block, {})


@pytest.mark.parametrize("block", extract_code_blocks("yaml"), ids=lambda block: block.split()[1])
def test_yaml_example_runs_with_its_command(home_directory, block, capsys):
    run_file_example(block, capsys)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file_name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_page = page.parent / file_name if file_name else page
        headings = re.findall("^#+ (.*)", target_page.read_text("utf-8"), re.M)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors
