import pytest


@pytest.fixture
def stub_command(tmp_path, monkeypatch):
    """Return a function that installs a stub, and returns the path of the file that logs its arguments."""
    stub_directory = tmp_path / "bin"
    stub_directory.mkdir()
    monkeypatch.setenv("PATH", str(stub_directory))

    def stub_command(name, script=""):
        log_path = tmp_path / f"{name}.log"
        (stub_directory / name).write_text(f'#!/bin/sh\necho "$*" >> {log_path}\n{script}\n')
        (stub_directory / name).chmod(0o755)
        return log_path

    return stub_command
