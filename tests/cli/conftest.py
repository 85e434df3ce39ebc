"""Runs `runnel` with a temporary cache and a mock Hub, so that no test can reach the real Hub."""

import subprocess

import pytest

from support.hub import run_mock_hub
from support.programs import find_program


@pytest.fixture
def hub():
    with run_mock_hub() as mock_hub:
        yield mock_hub


@pytest.fixture
def environment(hub, tmp_path):
    return hub.make_environment(tmp_path / "hf")


@pytest.fixture
def run_runnel(environment):
    def run(*arguments, input=b"", variables=None, **options):
        return subprocess.run(
            [find_program("runnel"), *map(str, arguments)],
            input=input,
            env=environment | (variables or {}),
            timeout=60,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
        )

    return run
