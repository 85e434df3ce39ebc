"""Tests shell completion by sending Tab to real shells."""

import re
import shutil

import pexpect
import pytest

from support.programs import find_program

# For each shell: the flags that skip user configuration, and the documented command that loads the script.
SHELLS = {
    "bash": (["--norc", "--noprofile"], 'eval "$(runnel completion bash)"'),
    "zsh": (["--no-rcs"], 'autoload -U compinit && compinit -u -D; eval "$(runnel completion zsh)"'),
    "fish": (["--no-config"], "runnel completion fish | source"),
}
EXPECTED_COMPLETIONS = {
    "runnel perp": "runnel perplexity",
    "runnel serve -m x --models-p": "runnel serve -m x --models-preset",
    "runnel run --image-resample bic": "runnel run --image-resample bicubic",
    "runnel quantize -t 2 in out BF": "runnel quantize -t 2 in out BF16",
    "runnel run -m my-mo": "runnel run -m my-model.gguf",
    "runnel run -hf acme/T:Q": "runnel run -hf acme/T:Q8_0",
    "runnel pull ": "runnel pull acme/T:Q8_0",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_values(shell, run_runnel, hub, environment, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    hub.repositories["acme/T"] = {"T-Q8_0.gguf": b"weights"}
    run_runnel("pull", "acme/T")
    (tmp_path / "my-model.gguf").touch()
    flags, setup = SHELLS[shell]
    variables = {"PATH": f"{find_program('runnel').parent}:/usr/bin:/bin", "HOME": str(tmp_path), "TERM": "vt100"}
    child = pexpect.spawn(shutil.which(shell), flags, env=environment | variables, cwd=tmp_path, timeout=60)
    # After Tab, Ctrl-A prepends `echo` so that the completed line is written to a file.
    for keys in [setup, *(f"{prefix}\t\x01echo \x05 >> lines" for prefix in EXPECTED_COMPLETIONS)]:
        child.sendline(f"{keys}; echo rea''dy")
        child.expect_exact("ready")
    child.close()
    assert (tmp_path / "lines").read_text().splitlines() == list(EXPECTED_COMPLETIONS.values())


def test_completion_lists_same_commands_and_flags_as_help(run_runnel):
    commands = run_runnel("--complete", "").stdout.decode().split()
    assert commands == re.findall(r"^  (\w+)", run_runnel("--help").stdout.decode(), re.MULTILINE)
    for command in commands:
        declarations = re.findall(r"^  (-.*?)(?:  |$)", run_runnel(command, "--help").stdout.decode(), re.MULTILINE)
        names = {word for line in declarations for word in re.split("[ ,]+", line) if word.startswith("-")}
        assert set(run_runnel("--complete", command, "-").stdout.decode().split()) == names
