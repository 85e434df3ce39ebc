import subprocess

import pytest

from support.hub import run_mock_hub
from support.programs import find_program
from support.pull_helpers import CONTENT, FILE, REPO


@pytest.fixture
def hub():
    with run_mock_hub() as mock_hub:
        mock_hub.repositories[REPO] = {FILE: CONTENT, "README.md": b"# Tiny"}
        yield mock_hub


@pytest.fixture
def hf_home(tmp_path):
    return tmp_path / "mes modèles"


@pytest.fixture
def run_pull(hub, hf_home):
    def run(*arguments, preexec_fn=None, **variables):
        return subprocess.run(
            [find_program("runnel"), "pull", *arguments],
            env=hub.make_environment(hf_home, **variables),
            capture_output=True,
            text=True,
            timeout=30,
            preexec_fn=preexec_fn,
        )

    return run
