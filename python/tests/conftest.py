import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command():
    """Runs the `dryserve` command that the wheel installed."""

    def run(line, **options):
        program = Path(sys.executable).with_name("dryserve")
        return subprocess.run([program, *line.split()], capture_output=True, text=True, **options)

    return run
