"""Types command lines and tabs into interactive shells, in which `bertmill` is a function that logs its arguments."""

import os
import pty
import shutil
import subprocess
import tty
from contextlib import suppress

import pytest

from bertmill.cli.main import main

HOSTILE_NAME = "mine $(touch executed) 'a'"
# Maps the keystrokes to the resulting arguments. A final "@" shows whether the shell has appended a space.
EXPECTED_ARGUMENTS = {
    "fine\t@": ["finetune", "@"],
    "-cd run -m pret\t": ["-cd", "run", "-m", "pretrain"],
    "submit --dr\t": ["submit", "--dry-run"],
    "run --dr\t": ["run", "--dr"],
    "clean --include ch\t": ["clean", "--include", "checkpoints"],
    "run --cfg \t": ["run", "--cfg", "job"],
    "run --config-dir conf\t@": ["run", "--config-dir", "configs/@"],
    "run tra\tbatch\t8": ["run", "train.batch_size=8"],
    "run pipe\tbert_base_c\t": ["run", "pipeline=bert_base_chinese"],
    "run seed=1 model=bert_m\t@": ["run", "seed=1", "model=bert_mini", "@"],
    "run model=bert_\t@": ["run", "model=bert_@"],
    "run task=mu\t corpus=w\t": ["run", "task=multilabel", "corpus=web"],
    "run optim.schedule=w\t task.freeze=t\t": ["run", "optim.schedule=wsd", "task.freeze=true"],
    "run corpus.path=\tm\t@": ["run", "corpus.path=configs/model/@"],
    "run task.train=~/data/re\t": ["run", "task.train=HOME/data/reviews 1.csv"],
    'run task.train="../data/re\t': ["run", "task.train=../data/reviews 1.csv"],
    "run train.steps=c\t": ["run", "train.steps=c"],
    "run model=min\t": ["run", f"model={HOSTILE_NAME}"],
    "status ../da\t@": ["status", "../data/@"],
    "completion z\t": ["completion", "zsh"],
}
SHELL_COMMANDS = {"bash": ["bash", "--norc", "--noprofile", "-i"], "zsh": ["zsh", "--no-rcs", "-i"]}


def type_into_shell(shell, lines, home_directory):
    controller_fd, terminal_fd = pty.openpty()
    # Without this, the terminal would edit the input before the shell reads it.
    tty.setraw(terminal_fd)
    environment = {"PATH": os.environ["PATH"], "HOME": str(home_directory), "TERM": "xterm", "INPUTRC": os.devnull}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
    command = ["timeout", "--signal=KILL", "60", *SHELL_COMMANDS[shell]]
    with subprocess.Popen(command, cwd=home_directory / "project", env=environment, start_new_session=True, **streams):
        os.close(terminal_fd)
        with os.fdopen(controller_fd, "r+b", buffering=0) as controller:
            controller.write("\n".join([*lines, "exit", ""]).encode())
            # Reading raises an error once the shell has exited.
            with suppress(OSError):
                controller.readall()


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash", "source ~/_bertmill"),
        ("zsh", "autoload compinit; compinit -uD; source ~/_bertmill"),
        ("zsh", "fpath+=(~); autoload compinit; compinit -uD"),
    ],
)
def test_shell_completes_commands_options_keys_values_and_paths(shell, setup, tmp_path, capsys):
    if not shutil.which(shell):
        pytest.skip(f"requires {shell}")
    for name in (f"project/configs/model/{HOSTILE_NAME}.yaml", "data/reviews 1.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    main(["completion", shell, "--config-dir", str(tmp_path / "project/configs")])
    (tmp_path / "_bertmill").write_text(capsys.readouterr().out)

    function = """bertmill() { printf '%s|' "$@" >> ~/log; echo >> ~/log; }"""
    type_into_shell(shell, [setup, function, *(f"bertmill {keys}" for keys in EXPECTED_ARGUMENTS)], tmp_path)
    lines = (tmp_path / "log").read_text().replace(str(tmp_path), "HOME").replace("~", "HOME").splitlines()
    assert dict(zip(EXPECTED_ARGUMENTS, (line.split("|")[:-1] for line in lines), strict=True)) == EXPECTED_ARGUMENTS
    assert not (tmp_path / "project/executed").exists()
