"""Shared helpers for the tests of `runnel pull`."""

import random
import re
import subprocess
from pathlib import Path

from support.hub import MockHub
from support.programs import find_program

REPO = "acme/Tiny-GGUF"
FILE = "Tiny-Q4_K_M.gguf"
CONTENT = random.Random(0).randbytes(1_300_000)


def get_pulled_paths(result: subprocess.CompletedProcess[str]) -> list[Path]:
    assert result.returncode == 0, result.stderr
    return [Path(line) for line in result.stdout.splitlines()]


def get_error_line(result: subprocess.CompletedProcess[str]) -> str:
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr.splitlines()[-1]


def find_cached_fallback(hub: MockHub, hf_home: Path, **variables: str) -> Path:
    """Returns the cached file that `run` opens after a failed update, from the resulting invalid-model error."""
    command = [str(find_program("runnel")), "run", "-hf", REPO, "Hello."]
    result = subprocess.run(
        command, env=hub.make_environment(hf_home, **variables), capture_output=True, text=True, timeout=30
    )
    assert "using the cached copy" in result.stderr
    return Path(re.findall(rf"{re.escape(str(hf_home))}.*?\.gguf", get_error_line(result))[0])
