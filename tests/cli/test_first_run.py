"""Tests scripts/first-run.sh, which `make run` executes after the build."""

import socket
import subprocess

import pytest

from support.models import make_scripted_model
from support.programs import ROOT, find_program

DEFAULT_REPOSITORY, FALLBACK_REPOSITORY = "LiquidAI/LFM2.5-350M-GGUF", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def first_run(hub, environment):
    hub.repositories[FALLBACK_REPOSITORY] = {"smol-Q8_0.gguf": make_scripted_model("Noted.").read_bytes()}

    def run_script(*flags, **variables):
        command = [ROOT / "scripts/first-run.sh", find_program("runnel"), "Hi", *flags]
        return subprocess.run(
            command, env=environment | variables, input="", capture_output=True, text=True, timeout=60
        )

    return run_script


def test_first_run_prefers_default_model(hub, first_run):
    hub.repositories[DEFAULT_REPOSITORY] = {"LFM2.5-350M-Q8_0.gguf": make_scripted_model("Hello.").read_bytes()}
    result = first_run()
    assert (result.returncode, result.stdout) == (0, "Hello.\n") and FALLBACK_REPOSITORY not in result.stderr


def test_first_run_reports_error_and_fallback_when_default_model_is_unavailable(first_run):
    result = first_run("--temp", "0")
    assert (result.returncode, result.stdout) == (0, "Noted.\n")
    error_line, fallback_line = result.stderr.splitlines()[:2]
    assert DEFAULT_REPOSITORY in error_line and FALLBACK_REPOSITORY in fallback_line


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["-hf", DEFAULT_REPOSITORY], {}),
        ([f"--hf-repo={DEFAULT_REPOSITORY}"], {}),
        ([], {"LLAMA_ARG_HF_REPO": DEFAULT_REPOSITORY}),
        (["--typo"], {}),
    ],
)
def test_first_run_skips_fallback_when_model_is_specified_or_flag_is_invalid(hub, first_run, flags, variables):
    result = first_run(*flags, **variables)
    assert (result.returncode, result.stdout, hub.downloads) == (1, "", [])


def test_first_run_suggests_local_model_when_hub_is_unreachable(first_run):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        result = first_run(HF_ENDPOINT=f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}")
    assert result.returncode == 1 and 'make run ARGS="-m ' in result.stderr and FALLBACK_REPOSITORY not in result.stderr
